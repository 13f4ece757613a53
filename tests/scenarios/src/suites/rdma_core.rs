// SPDX-License-Identifier: GPL-2.0

//! rdma-core's own test suite, as Debian ships it.

use crate::lan;
use crate::session::Session;
use crate::suite::{Judge, Machine, Stage, Suite, Tier};
use anyhow::{ensure, Result};
use regex_lite::Regex;
use std::collections::BTreeMap;

/// Some tests pick their flags at random and skip if those are refused, so Python is seeded.
/// Its cycle collector is off, as that can free a pyverbs queue after its context, and crash.
const RUN: &str = "cp -r /usr/share/doc/rdma-core/tests /tmp; cd /tmp; gunzip tests/*.gz; \
    mkdir seed; echo 'import gc, random; gc.disable(); random.seed(1)' >seed/sitecustomize.py; \
    ulimit -n 4096; PYTHONPATH=seed PYTHONHASHSEED=1 python3 tests/run_tests.py --verbose --port 1 --dev";

/// It does not wait for the completions that it counts on, so its outcome depends on the host's load.
const RACY: &str = "test_cq.CQTest.test_resize_cq";

/// These need `mlx5_ib`'s own ioctl methods.
const MLX5_IOCTLS: [&str; 3] = [
    "test_dv_query_port",
    "test_alloc_uar",
    "test_imported_rc_ex_rdma_write",
];

/// These make RC, UC or UD QPs, which `mlx5_ib` allows on Ethernet although it has no RoCE to offer.
const NEEDS_ROCE: &str = "test_(create|query)_(rc|uc|ud)_qp|test_prefer_obj_on_huge";

/// Each test's outcome in unittest's verbose output: `ok`, `skipped`, `FAIL` or `ERROR`.
fn outcomes(text: &str) -> BTreeMap<&str, &str> {
    let start = Regex::new(r"(?m)^test\w* \(tests\.([\w.]+)\)").expect("a valid pattern");
    // What a test prints comes between its name and its outcome.
    let outcome =
        Regex::new(r"(?m)(?:\.\.\. |^)(ok$|skipped|FAIL$|ERROR$)").expect("a valid pattern");
    let tests = start.captures_iter(text).filter_map(|found| {
        let name = found.get(1)?;
        Some((
            name.as_str(),
            outcome.captures(&text[name.end()..])?.get(1)?.as_str(),
        ))
    });
    tests.collect()
}

fn run(t: &mut Session<'_>, card: &str) -> Result<String> {
    if card == lan::PRO {
        lan::join(t, 1, 1)?;
        lan::gid_index(t, &t.pci(0), 2, lan::IPV6)?;
    }
    let device = t.device(0)?;
    let text = t.attempt(&format!("{RUN} {device} 2>&1"))?.stdout;
    let saved = vm::top().join(format!("build/rdma-core-{card}-{:?}.log", t.driver).to_lowercase());
    std::fs::write(&saved, &text)?;
    ensure!(
        text.contains("\nRan "),
        "the suite did not finish; see {}",
        saved.display()
    );
    let outcomes = outcomes(&text);
    let count = |wanted| {
        outcomes
            .values()
            .filter(|&&outcome| outcome == wanted)
            .count()
    };
    let (passed, skipped) = (count("ok"), count("skipped"));
    println!(
        "     {card}: {passed} ok, {skipped} skipped, {} failing; see {}",
        outcomes.len() - passed - skipped,
        saved.display()
    );
    ensure!(passed > 0, "no test passed");
    Ok(text)
}

fn no_worse_without_roce(c: &str, rust: &str) -> Result<()> {
    no_worse(&Regex::new(NEEDS_ROCE)?.replace_all(c, "not a test"), rust)
}

fn no_worse(c: &str, rust: &str) -> Result<()> {
    let rust = outcomes(rust);
    let mut lost = outcomes(c);
    lost.remove(RACY);
    lost.retain(|name, _| !MLX5_IOCTLS.iter().any(|test| name.ends_with(test)));
    lost.retain(|name, outcome| *outcome == "ok" && rust.get(name) != Some(&"ok"));
    ensure!(
        lost.is_empty(),
        "these pass only on the C driver:\n{}",
        Vec::from_iter(lost.into_keys()).join("\n")
    );
    Ok(())
}

pub fn suite(card: &'static str) -> Suite {
    // An Ethernet port has no subnet.
    let (stage, judge): (_, Judge) = match card {
        "connectx5" => (Stage::Loaded, no_worse_without_roce),
        lan::PRO => (Stage::Loaded, no_worse),
        _ => (Stage::Subnet, no_worse),
    };
    let mut suite = Suite::in_guest("rdma-core", Machine::new(&[card], stage));
    suite
        .compare(card, judge, move |t| run(t, card))
        .tier(Tier::Soak)
        .minutes(40);
    suite
}

#[cfg(test)]
mod tests {
    use super::no_worse;

    #[test]
    fn a_pass_that_becomes_a_skip_is_worse() {
        let c = "test_a (tests.t.T.test_a)\nIts purpose ... noise\nok\ntest_b (tests.t.T.test_b) ... ERROR\n";
        assert!(no_worse(c, &c.replace("ERROR", "ok")).is_ok());
        assert!(no_worse(c, &c.replace("\nok", "\nskipped 'no'")).is_err());
    }
}
