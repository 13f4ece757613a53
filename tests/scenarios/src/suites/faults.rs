// SPDX-License-Identifier: GPL-2.0

//! What has gone wrong on real machines, other than what `recovery` and `sweeps` bring about.

use super::debug::{debug_machine, no_leaks};
use super::verbs::{holdings, verbs_test};
use super::{FORMATS, MLX5};
use crate::check::has;
use crate::session::Session;
use crate::suite::{Stage, Suite, Tier};
use anyhow::{ensure, Result};
use std::time::Instant;

const FRAGMENTED_PROBE: &str = include_str!("../../guest/fragmented-probe");

/// The status of a program that SIGKILL has ended.
const KILLED: u8 = 128 + 9;
const QUICK: &str = "cmd_timeout_ms=1500";

pub fn works(t: &mut Session<'_>) -> Result<()> {
    has(&t.sh("ibv_devinfo")?, &["PORT_INIT"])
}

/// With `faults` the probe fails and says `line`. Without them the next one works.
fn refused(t: &mut Session<'_>, card: usize, faults: &[&str], line: &str) -> Result<()> {
    faults
        .iter()
        .try_for_each(|spec| t.guest.model.fault(card, spec))?;
    let bound = t.bind(t.driver, card, QUICK);
    t.guest.model.fault(card, "clear")?;
    t.unload(t.driver, card)?;
    ensure!(bound.is_err(), "the probe succeeded");
    has(&t.log()?, &[line])?;
    t.with_card(card, "", works)
}

/// With `fault` the probe says `line`, and the card works.
fn survived(t: &mut Session<'_>, card: usize, fault: &str, line: &str) -> Result<()> {
    t.guest.model.fault(card, fault)?;
    let result = t.with_card(card, "", works);
    t.guest.model.fault(card, "clear")?;
    result.and(has(&t.log()?, &[line]))
}

fn fragmented(t: &mut Session<'_>, card: usize) -> Result<()> {
    let (driver, address) = (
        t.guest.pci_driver(card, t.driver),
        t.guest.pci_address(card),
    );
    let failed = t.script(FRAGMENTED_PROBE, &[driver, &address])?;
    verbs_test(t, "every-verb", card, card)?;
    t.unload(t.driver, card)?;
    has(&failed, &["^failed: [1-9]"])
}

fn few_translations(t: &mut Session<'_>, card: usize) -> Result<()> {
    t.with_card(card, "num_mtt=8192 log_mtts_per_seg=3", |t| {
        verbs_test(t, "max-mtt", card, card)
    })?;
    let lines = t.log()?.matches("raise num_mtt").count();
    ensure!(lines == 1, "the log names num_mtt {lines} times");
    Ok(())
}

/// Runs a case of `verbs-test` as a user with no rights, and 4 MiB of locked memory.
fn as_nobody(t: &mut Session<'_>, card: usize, case: &str) -> Result<String> {
    let (before, start) = (
        holdings(t, [card; 2])?,
        (Instant::now(), t.log()?.lines().count()),
    );
    let device = t.device(card)?;
    let text = t.sh(&format!(
        "chmod 666 /dev/infiniband/uverbs*; ulimit -l 4096
        setpriv --reuid=65534 --regid=65534 --clear-groups verbs-test {case} --device {device} --seed {}",
        t.seed
    ))?;
    let after = holdings(t, [card; 2])?;
    ensure!(before == after, "before: {before:?}\nafter:  {after:?}");
    // Ten lines in ten seconds, and one that counts the rest.
    let (lines, most) = (
        t.log()?.lines().count() - start.1,
        11 * (start.0.elapsed().as_secs() / 10 + 2),
    );
    ensure!(lines as u64 <= most, "the log gained {lines} lines");
    Ok(text)
}

fn fuzz(t: &mut Session<'_>, card: usize, calls: u32) -> Result<()> {
    t.with_card(card, "", |t| {
        for case in ["bad-replies", "locked-memory"] {
            as_nobody(t, card, case)?;
        }
        print!(
            "     {}",
            as_nobody(t, card, &format!("fuzz --rounds {calls}"))?
        );
        Ok(())
    })
}

/// The card invents events and completions while objects come and go.
fn nonsense(t: &mut Session<'_>, card: usize, events: u32) -> Result<()> {
    t.with_card(card, "", |t| {
        let (device, idle) = (t.device(card)?, t.stats(card)?.objects["cq"]);
        let user = t.spawn(&format!(
            "exec verbs-test fuzz --rounds 1000000 --device {device} --seed {}",
            t.seed
        ));
        t.until(&format!(
            "hcactl stats --json | jq -e '.[{card}].objects.cq > {idle}'"
        ))?;
        t.guest
            .model
            .fault(card, &format!("random-events={events}"))?;
        t.guest
            .model
            .fault(card, &format!("random-completions={}", events / 100))?;
        t.until(&format!(
            "hcactl stats --json | jq -e '.[{card}].noise_left == 0'"
        ))?;
        user.kill();
        let ended = t.guest.wait(&user)?;
        ensure!(ended.status == KILLED, "the fuzzer did not last: {ended:?}");
        has(&t.log()?, &["event 0x"])
    })
}

/// What applies to a card that has no ICM, no INTx and no command register.
pub fn mlx5() -> Suite {
    let mut suite = Suite::in_guest("faults", debug_machine(&[MLX5], Stage::Booted));
    type Case = fn(&mut Session<'_>) -> Result<()>;
    let cases: [(&str, Tier, Case); 6] = [
        ("fuzz-sample", Tier::Always, |t| fuzz(t, 0, 2000)),
        ("fuzz-all", Tier::Soak, |t| {
            (1..=20).try_for_each(|part| t.part(part, |t| fuzz(t, 0, 10_000)))
        }),
        ("fuzz-20000", Tier::Soak, |t| fuzz(t, 0, 20_000)),
        ("nonsense-sample", Tier::OneIn(2), |t| nonsense(t, 0, 3000)),
        ("fragmented", Tier::OneIn(4), |t| fragmented(t, 0)),
        ("no-interrupts", Tier::OneIn(4), |t| {
            refused(t, 0, &["drop-msix"], "CREATE_EQ failed: timed out")
        }),
    ];
    for (case, tier, body) in cases {
        let minutes = if tier == Tier::Soak { 120 } else { 5 };
        suite
            .add(format!("{case}/{MLX5}"), body)
            .tier(tier)
            .minutes(minutes)
            .rust_only();
    }
    suite.add(format!("leaks/{MLX5}"), no_leaks).checks_leaks();
    suite.sampled(1, 12)
}

pub fn suite() -> Suite {
    let mut suite = Suite::in_guest("faults", debug_machine(&FORMATS, Stage::Booted));
    for (card, name) in suite.cards() {
        let mut add = |case: &str, tier, body: fn(&mut Session<'_>, usize) -> Result<()>| {
            let scenario = suite.add(format!("{case}/{name}"), move |t| body(t, card));
            scenario
                .tier(tier)
                .minutes(if tier == Tier::Soak { 120 } else { 5 })
                .rust_only();
        };
        let rare = Tier::OneIn(10);
        add("no-msi-x", rare, |t, card| {
            survived(t, card, "drop-msix", "falling back to INTx")
        });
        add("no-interrupts", rare, |t, card| {
            refused(t, card, &["drop-msix", "drop-intx"], "no INTx interrupt")
        });
        add("stuck-register", rare, |t, card| {
            refused(t, card, &["stuck:NOP"], "the go bit stays set")
        });
        add("stuck-at-once", rare, |t, card| {
            refused(t, card, &["stuck:QUERY_FW"], "QUERY_FW failed: timed out")
        });
        // A mem-free card arms its event queues in BAR 0.
        if name != "sinai" {
            add("lost-doorbells", rare, |t, card| {
                refused(t, card, &["drop-doorbells"], r"doorbell page \(BAR 2\)")
            });
        }
        if name == "connectx3" {
            add("no-clock-rate", rare, |t, card| {
                t.guest.model.fault(card, "fail:QUERY_HCA#all")?;
                let text = t.with_card(card, "", |t| t.sh("ibv_devinfo -v"));
                t.guest.model.fault(card, "clear")?;
                has(&text?, &["core clock not supported"])
            });
            add("left-owned", rare, |t, card| {
                survived(t, card, "owned", "taking the card over")
            });
        }
        add("fragmented", rare, fragmented);
        add("few-translations", rare, few_translations);
        add("fuzz-sample", Tier::OneIn(3), |t, card| fuzz(t, card, 2000));
        add("fuzz-all", Tier::Soak, |t, card| {
            (1..=20).try_for_each(|part| t.part(part, |t| fuzz(t, card, 10_000)))
        });
        add("nonsense-sample", Tier::OneIn(3), |t, card| {
            nonsense(t, card, 3000)
        });
        add("nonsense-all", Tier::Soak, |t, card| {
            (1..=10).try_for_each(|part| t.part(part, |t| nonsense(t, card, 10_000)))
        });
    }
    suite.add("leaks", no_leaks).checks_leaks();
    suite.sampled(1, 4)
}
