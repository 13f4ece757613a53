// SPDX-License-Identifier: GPL-2.0

//! The instructions, atomic operations and MMIO accesses of each operation of the kernel's data path.
//! The guest has one card for each driver.

use crate::counting::{Call, Counter, Window, SIDES};
use crate::lan;
use crate::report::{Counts, Row};
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier};
use crate::suites::{client, MLX5};
use anyhow::{ensure, Context, Result};
use regex_lite::Regex;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use vm::KernelChoice;

/// Each operation's median window for both drivers.
type Operations = BTreeMap<String, [Call; 2]>;

/// The share of its count by which a second run may differ.
const AGREEMENT: f64 = 0.01;

/// The operations that miss their bounds, and the ratio that each must not pass.
const MISSES: [(&str, &str, f64); 11] = [
    ("tavor", "poll_cq: 16 CQEs", 1.0),
    ("tavor", "post_send: UD", 0.98),
    ("tavor", "post_srq_recv: list of 16", 1.0),
    ("tavor", "req_notify_cq", 2.8),
    ("sinai", "interrupt: all", 1.13),
    ("sinai", "poll_cq: 16 CQEs", 1.0),
    ("sinai", "req_notify_cq", 1.54),
    ("connectx3", "post_srq_recv: list of 16", 1.02),
    ("connectx3", "req_notify_cq", 1.86),
    ("connectx5-ib", "poll_cq: 16 CQEs", 0.92),
    ("connectx3-en", "TSO send", 1.02),
];

fn bound(operation: &str) -> f64 {
    match operation.starts_with("po") {
        true => 0.9,
        false => 1.0,
    }
}

/// Runs `measure` twice, records what it found, and saves the traces.
fn judge(
    t: &mut Session<'_>,
    card: &'static str,
    mut measure: impl FnMut(&mut Session<'_>, &Counter) -> Result<Operations>,
) -> Result<()> {
    let counter = Counter::new(t)?;
    let (first, second) = (measure(t, &counter)?, measure(t, &counter)?);
    let (mut traces, mut faults) = (String::new(), Vec::new());
    for (operation, calls) in &second {
        let mut counts = <[Counts; 2]>::default();
        for (side, call) in calls.iter().enumerate() {
            let (driver, count) = (SIDES[side], call.instructions());
            let before = first[operation][side].instructions();
            if count == 0 || before.abs_diff(count) as f64 > AGREEMENT * count as f64 {
                faults.push(format!(
                    "{operation} took {driver:?} {before}, and then {count}"
                ));
            }
            counts[side].insert("atomics", call.atomics.len() as f64);
            counts[side].insert("mmio", call.mmio as f64);
            writeln!(
                traces,
                "== {operation}, {driver:?}: {count}\n{}",
                counter.trace(call)
            )?;
        }
        for (name, c) in &counts[0] {
            if counts[1][name] > *c {
                faults.push(format!(
                    "{operation} has {} {name}, and in C {c}",
                    counts[1][name]
                ));
            }
        }
        let pair = calls.each_ref().map(|call| call.instructions() as f64);
        let row = Row::new(card, operation, "instr", &[pair], bound(operation));
        let miss = MISSES
            .iter()
            .find(|miss| (miss.0, miss.1) == (card, operation.as_str()));
        let is_too_high = row.ratio > miss.map_or(row.bound, |miss| miss.2);
        row.with_counts(counts).record();
        if is_too_high {
            faults.push(format!("{operation} takes {pair:?} instructions"));
        }
    }
    let file = vm::top().join(format!("build/instructions-{card}.txt"));
    std::fs::write(&file, traces)?;
    ensure!(
        faults.is_empty(),
        "{}\nsee {}",
        faults.join("\n"),
        file.display()
    );
    Ok(())
}

fn bind_both(t: &mut Session<'_>) -> Result<()> {
    (0..2).try_for_each(|side| t.bind(SIDES[side], side, ""))
}

/// No two of the vectors may always change the same word atomically.
fn share_no_lock(vectors: &[Vec<Vec<Call>>]) -> Result<()> {
    let mut seen = BTreeSet::new();
    for windows in vectors {
        let words = |calls: &Vec<Call>| BTreeSet::from_iter(Call::sum(calls).atomics);
        let always = windows.iter().map(words).reduce(|all, these| &all & &these);
        let always = always.filter(|words| !words.is_empty());
        for word in always.context("a vector took no lock")? {
            ensure!(seen.insert(word), "two vectors share the lock at {word:#x}");
        }
    }
    Ok(())
}

fn verbs(t: &mut Session<'_>, card: &'static str) -> Result<()> {
    bind_both(t)?;
    t.guest.start_sm(&["--sweep", "0"])?;
    let module = client::build(&KernelChoice::Stock, "test_requests")?;
    let logged = Regex::new(r"(\d+) windows of (.*)")?;
    judge(t, card, |t, counter| {
        let mut operations = Operations::new();
        for side in 0..2 {
            let (position, lid) = (t.guest.log_position()?, client::lid(t, side)?);
            client::insert(t, &module, &format!("costs={lid}"))?;
            t.busybox("rmmod test_requests")?;
            let log = t.guest.kernel_log(position)?;
            let parts = logged.captures_iter(&log).map(|found| found.extract().1);
            let parts = parts.map(|[count, name]| Ok((count.parse::<usize>()?, name)));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            let all = counter.take(parts.iter().map(|part| part.0).sum())?;
            let mut all = all
                .into_iter()
                .map(|mut both| std::mem::take(&mut both[side]));

            let mut vectors = Vec::new();
            let mut add = |name: &str, calls: &mut dyn Iterator<Item = Call>| {
                operations.entry(name.into()).or_default()[side] = Call::median(calls);
            };
            for (count, name) in parts {
                let windows = Vec::from_iter(all.by_ref().take(count));
                match name {
                    "a vector" => vectors.push(windows),
                    "a send and its interrupt" => {
                        let after_send = |calls: &Vec<Call>| Call::sum(calls.iter().skip(1));
                        add("interrupt: all", &mut windows.iter().map(after_send));
                        let calls = windows.iter().flatten();
                        add(
                            "interrupt: to the handler",
                            &mut calls.filter_map(Call::until_handler),
                        );
                    }
                    _ => add(name, &mut windows.iter().map(Call::sum)),
                }
            }
            if SIDES[side] == vm::Driver::Rust {
                // An InfiniHost has one vector.
                ensure!(
                    vectors.is_empty() != card.starts_with("connectx"),
                    "{} vectors",
                    vectors.len()
                );
                share_no_lock(&vectors)?;
            }
        }
        Ok(operations)
    })
}

/// Each driver sends to the other, so a window has a send of one and a receive of the other.
fn ethernet(t: &mut Session<'_>, card: &'static str) -> Result<()> {
    const TIMES: usize = 41;
    t.busybox("echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6")?;
    bind_both(t)?;
    for side in 0..2 {
        lan::up(t, (side, 1), &format!("lan{side}"), &[])?;
        t.sh(&format!(
            "cd {}/msi_irqs; for irq in *; do echo 0 >/proc/irq/$irq/smp_affinity_list; done",
            t.pci(side)
        ))?;
    }
    judge(t, card, |t, counter| {
        let mut operations = Operations::new();
        for (kind, frames, names) in [
            (
                "small",
                1,
                ["64-byte frame: send", "64-byte frame: receive"],
            ),
            ("tso", 16, ["TSO send", "GRO burst"]),
        ] {
            for (from, to) in [(0, 1), (1, 0)] {
                // The interrupt comes with the last frame of a burst.
                t.sh(&format!(
                    "ethtool -C lan{to} adaptive-rx off rx-usecs 65535 rx-frames {frames}
                    taskset 1 counted-frames lan{from} lan{to} {kind} {TIMES}"
                ))?;
                let windows = counter.take(TIMES)?;
                for (name, side) in names.into_iter().zip([from, to]) {
                    // For the Rust driver the stack chooses the queue, and that is not counted either.
                    let counts = |call: &&Call| !counter.is_of(call, "mlx4_en_select_queue");
                    let sums = windows
                        .iter()
                        .map(|both: &Window| Call::sum(both[side].iter().filter(counts)));
                    operations.entry(name.into()).or_default()[side] = Call::median(sums);
                }
            }
        }
        Ok(operations)
    })
}

pub fn suites() -> [Suite; 5] {
    ["tavor", "sinai", "connectx3", MLX5, lan::CONNECTX3].map(|card| {
        let (machine, body): (_, fn(&mut Session<'_>, _) -> _) = match card {
            lan::CONNECTX3 => (lan::machine(&[card; 2], None), ethernet),
            // So many give a ConnectX four completion vectors.
            _ => (
                Machine {
                    cpus: 4,
                    ..Machine::new(&[card; 2], Stage::Booted)
                },
                verbs,
            ),
        };
        let machine = Machine {
            counts_instructions: true,
            ..machine
        };
        let mut suite = Suite::in_guest("bench", machine);
        let tier = if card == "connectx3" {
            Tier::Always
        } else {
            Tier::Bench
        };
        let scenario = suite.add(format!("instructions/{card}"), move |t| body(t, card));
        scenario.tier(tier).minutes(10).rust_only();
        suite
    })
}
