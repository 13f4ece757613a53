// SPDX-License-Identifier: GPL-2.0

//! What needs the debug kernel: KUnit, and runs under KASAN, lockdep, DMA debugging and kmemleak.

use super::{verbs, FORMATS, MLX5};
use crate::check::{has, lacks};
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier};
use anyhow::{ensure, Result};
use vm::KernelChoice;

const IPOIB_FLUSH: &str = include_str!("../../guest/ipoib-flush");

pub fn debug_machine(cards: &[&'static str], stage: Stage) -> Machine {
    Machine {
        kernel: KernelChoice::Debug,
        ..Machine::new(cards, stage)
    }
}

/// The cases in `ktap`: whether each passed, and its suite and name. A skipped one is left out.
fn cases(ktap: &str) -> Vec<(bool, String)> {
    let (mut suite, mut cases) = ("", Vec::new());
    for line in ktap.lines() {
        // A case's result is indented, and a suite's is not.
        let words: Vec<_> = line.split_whitespace().collect();
        match words[..] {
            ["#", "Subtest:", name] => suite = name,
            ["ok", _, name] if line.starts_with(' ') => {
                cases.push((true, format!("{suite}.{name}")))
            }
            ["not", "ok", _, name, ..] => cases.push((false, format!("{suite}.{name}"))),
            _ => {}
        }
    }
    cases
}

fn run_kunit(t: &mut Session<'_>) -> Result<()> {
    let filter = t.options.filter.clone();
    let job = t.spawn_program(&[
        "sh",
        "-c",
        r#"printf %s "$0" >/sys/module/kunit/parameters/filter_glob"#,
        &filter,
    ]);
    ensure!(t.guest.wait(&job)?.status == 0, "cannot set the filter");
    t.sh("echo 0 >/sys/bus/pci/drivers_autoprobe; modprobe ib_rhca")?;
    let log = t.log()?;
    let ktap: String = log
        .lines()
        .map(|line| {
            line.split_once("] ")
                .map_or(line, |(_, text)| text)
                .to_owned()
                + "\n"
        })
        .collect();
    let saved = vm::top().join("build/kunit.ktap");
    std::fs::write(&saved, &ktap)?;

    let cases = cases(&ktap);
    for (passed, name) in &cases {
        println!("     {} {name}", if *passed { "ok  " } else { "FAIL" });
    }
    println!(
        "     {} KUnit cases; their KTAP is in {}",
        cases.len(),
        saved.display()
    );
    ensure!(!cases.is_empty(), "no case matches '{filter}'");
    ensure!(cases.iter().all(|case| case.0), "a case failed:\n{ktap}");
    t.sh("rmmod ib_rhca").map(drop)
}

pub fn kunit() -> Suite {
    let machine = Machine {
        build: &["RHCA_KUNIT=1"],
        ..debug_machine(&["sinai"], Stage::Booted)
    };
    let mut suite = Suite::in_guest("kunit", machine);
    suite.add("suites", run_kunit).rust_only();
    suite
}

/// kmemleak reports only what is five seconds old, and has not changed between two scans.
pub fn no_leaks(t: &mut Session<'_>) -> Result<()> {
    let leaks = t.sh("cd /sys/kernel/debug; echo scan >kmemleak; sleep 5; echo scan >kmemleak; cat kmemleak; echo clear >kmemleak")?;
    ensure!(leaks.is_empty(), "kmemleak found:\n{leaks}");
    // Either checker turns itself off when it runs out of room, and then reports nothing.
    has(
        &t.sh("cat /proc/lockdep_stats /sys/kernel/debug/dma-api/disabled")?,
        &[r"debug_locks:\s+1$", "^N$"],
    )
}

/// A probe is slow on this kernel, so this is left to `make soak`.
pub fn cycles(name: &'static str) -> Suite {
    let mut suite = Suite::in_guest("cycles", debug_machine(&[name], Stage::Booted));
    let ten_times = |t: &mut Session<'_>| {
        for round in 0..10 {
            let parameters = if round % 3 == 2 { "msi_x=0" } else { "" };
            t.with_card(0, parameters, |t| {
                has(&t.sh("ibv_devinfo")?, &["PORT_INIT"])
            })?;
        }
        no_leaks(t)
    };
    suite
        .add(format!("ten/{name}"), ten_times)
        .tier(Tier::Soak)
        .rust_only();
    suite
}

/// Tavor flushes a run of WQEs with one CQE, of which the driver must make a completion for each.
/// IPoIB unmaps a buffer when it gets that, and says so if it has to give up waiting.
fn kernel_flush(t: &mut Session<'_>, card: usize) -> Result<()> {
    let (pci, address) = (t.pci(card), t.guest.pci_address(card));
    let returned = t.script(IPOIB_FLUSH, &[&pci, &address])?;
    lacks(&t.log()?, "not completed|dropped a completion")?;
    has(&returned, &["^16$"])
}

/// Traffic, errors and hostile commands, with the cards in a ring.
pub fn traffic() -> Suite {
    let cards = [&FORMATS[..], &[MLX5]].concat();
    let mut suite = Suite::in_guest("debug", debug_machine(&cards, Stage::Subnet));
    for (card, name) in suite.cards() {
        let peer = (card + 1) % cards.len();
        for case in verbs::cases(name) {
            let tier = if case.hostile || case.name == "rc-data" {
                Tier::Always
            } else {
                Tier::Soak
            };
            // A case for ConnectX needs that card at both ends.
            let peer = if name.starts_with("connectx") {
                card
            } else {
                peer
            };
            let body =
                move |t: &mut Session<'_>| verbs::verbs_test(t, case.name, card, peer).map(drop);
            suite
                .add(format!("{}/{name}", case.name), body)
                .tier(tier)
                .rust_only();
        }
        suite
            .add(format!("killed/{name}"), move |t| {
                verbs::killed(t, card, peer)
            })
            .rust_only();
    }
    suite
        .add("kernel-flush/tavor", |t| kernel_flush(t, 0))
        .rust_only();
    // It takes the guest's subnet and driver away, so it comes last.
    suite
        .add("unload", |t| {
            t.sh("sm=$(</run/opensm.pid); kill $sm; while [[ -e /proc/$sm ]]; do sleep 0.2; done")?;
            t.unload(t.driver, 0)?;
            no_leaks(t)
        })
        .checks_leaks();
    suite
        .with_core("rc-data/.*|.*/connectx3|kernel-flush/tavor", 3)
        .sampled(1, 2)
}

#[cfg(test)]
mod tests {
    #[test]
    fn ktap_gives_cases_but_not_suites_or_skips() {
        let ktap = "KTAP version 1\n1..1\n    # Subtest: rhca_a\n    1..3\n    ok 1 wraps\n    \
            not ok 2 stale\n    ok 3 later # SKIP\n# rhca_a: pass:1\nok 1 rhca_a\n";
        assert_eq!(
            super::cases(ktap),
            [
                (true, "rhca_a.wraps".into()),
                (false, "rhca_a.stale".into())
            ]
        );
    }
}
