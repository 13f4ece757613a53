// SPDX-License-Identifier: GPL-2.0

//! Each command and each allocation of a probe, of the verbs and of a removal goes wrong in turn.
//!
//! Whether the step then succeeds is the driver's choice. The fault must have struck, the kernel and
//! the card must be left clean, and the next probe must work.

use super::debug::{debug_machine, no_leaks};
use crate::check::{find, has};
use crate::lan;
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier};
use anyhow::{bail, ensure, Context, Result};

const CHOOSE_ALLOCATIONS: &str = include_str!("../../guest/choose-allocations");

/// How long a hung command is waited for.
const PARAMETERS: &str = "cmd_timeout_ms=1500";

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Probe,
    Verbs,
    /// An Ethernet interface is opened, given another MTU, and closed.
    Interface,
    Removal,
}

#[derive(Clone, Copy, PartialEq)]
enum Mishap {
    /// A fault of the model's, which takes a command's number.
    Command(&'static str),
    Allocation,
}

/// The card's commands and its injected faults, at one moment.
fn counts(t: &Session<'_>, card: usize) -> Result<(u64, u64)> {
    let stats = t.stats(card)?;
    Ok((stats.commands.values().sum(), stats.faults_injected))
}

/// The command that writes the card's address to one of the loaded driver's files.
fn offer(t: &Session<'_>, card: usize, file: &str) -> String {
    t.sysfs_command(t.driver, card, file)
}

/// More than any phase has of commands or allocations.
const NEVER: u64 = 1_000_000;

/// What became of a fault.
#[derive(Debug)]
enum Outcome {
    /// The model or the kernel has counted it, and the step failed or did not.
    Struck { failed: bool },
    /// The phase succeeded, and had only so many commands or allocations.
    Beyond(u64),
}

/// Runs `phase` with its `nth` command or allocation going wrong.
fn run(
    t: &mut Session<'_>,
    card: usize,
    phase: Phase,
    mishap: Mishap,
    nth: u64,
) -> Result<Outcome> {
    if phase != Phase::Probe {
        t.busybox(&offer(t, card, "bind"))?;
    }
    let is_ethernet = t.guest.cards()[card].name.ends_with("-en");
    let link = format!("{}/net/*", t.pci(card));
    if is_ethernet && matches!(phase, Phase::Verbs | Phase::Removal) {
        lan::up(t, (card, 1), "lan0", &[])?;
    }
    let (before, injected) = counts(t, card)?;
    let mut failing = 0;
    match mishap {
        Mishap::Command(kind) => t.guest.model.fault(card, &format!("{kind}:any#{nth}"))?,
        Mishap::Allocation => failing = nth,
    }
    // The shell's own commands count its allocations; verbs-test counts its own.
    let counted = |step| {
        format!("echo {failing} >/proc/self/fail-nth; {step} || failed=failed; read -r left </proc/self/fail-nth; echo $left $failed")
    };
    let script = match phase {
        Phase::Probe => counted(offer(t, card, "bind")),
        Phase::Verbs => format!(
            "verbs-test every-verb --device {} --fail-nth {failing} || echo failed",
            t.device(card)?
        ),
        // 0x1003 has IFF_UP.
        Phase::Interface => format!(
            "cd {link}; {}",
            counted("echo 0x1003 >flags && echo 9000 >mtu && echo 0x1002 >flags".into())
        ),
        Phase::Removal => counted(offer(t, card, "unbind")),
    };
    let output = t.busybox(&script)?;
    let failed = output.contains("failed");
    let (struck, had) = match mishap {
        Mishap::Command(_) => {
            let (commands, faults) = counts(t, card)?;
            (faults > injected, commands - before)
        }
        Mishap::Allocation => {
            let left: u64 = find(&output, r"^\d+")?.parse()?;
            (left == 0, nth - left)
        }
    };
    t.guest.model.fault(card, "clear")?;
    t.unbind(card)?;
    t.guest.check()?;
    if struck {
        return Ok(Outcome::Struck { failed });
    }
    ensure!(had < nth, "the fault did not strike in {had} places");
    ensure!(!failed, "the step failed with no fault");
    Ok(Outcome::Beyond(had))
}

/// Says which allocations count.
///
/// The core makes thousands when it adds or removes a device's files in sysfs, and to the driver
/// their failures are all one. So a probe and a removal count only those that the driver is at most
/// ten calls away from.
fn choose_allocations(t: &mut Session<'_>, phase: Phase) -> Result<()> {
    let which = match phase {
        Phase::Verbs => "all",
        Phase::Probe | Phase::Interface | Phase::Removal => "driver",
    };
    t.script(CHOOSE_ALLOCATIONS, &[which]).map(drop)
}

/// Has the guest's last card send frames to all the others, until the scenario ends.
fn broadcast(t: &mut Session<'_>) -> Result<()> {
    let card = t.guest.cards().len() - 1;
    lan::ensure_bound(t, card)?;
    lan::up(t, (card, 1), "lan1", &["10.0.0.3/24"])?;
    t.spawn_program(&["ping", "-qb", "-i", "0.2", "-s", "3000", "10.0.0.255"]);
    Ok(())
}

/// Tries every place, or `sample` of them.
fn sweep(
    t: &mut Session<'_>,
    card: usize,
    phase: Phase,
    mishap: Mishap,
    sample: Option<usize>,
) -> Result<()> {
    still_works(t, card)?;
    if t.guest.cards()[card].name.ends_with("-en") {
        broadcast(t)?;
    }
    if mishap == Mishap::Allocation {
        choose_allocations(t, phase)?;
    }
    let count = match run(t, card, phase, mishap, NEVER)? {
        Outcome::Beyond(count @ 1..) => count,
        outcome => bail!("the phase has no places to fail, or no end: {outcome:?}"),
    };
    let (mut struck, mut failures) = (0, 0);
    // A phase is shorter when the kernel's caches are warm, so a late place may be gone. The last
    // one that is left takes its turn.
    let mut strike = |t: &mut Session<'_>, mut nth: u64| loop {
        match run(t, card, phase, mishap, nth)
            .with_context(|| format!("at place {nth} of {count}"))?
        {
            Outcome::Struck { failed } => {
                (struck, failures) = (struck + 1, failures + u32::from(failed));
                return Ok(());
            }
            Outcome::Beyond(had) if had > count / 2 => nth = had,
            Outcome::Beyond(had) => bail!("the phase had {count} places, and now has {had}"),
        }
    };
    let mut random = fastrand::Rng::with_seed(t.seed);
    match sample {
        // The late places have most to undo, so they come first.
        None => (1..=count)
            .rev()
            .try_for_each(|nth| t.part(nth, |t| strike(t, nth))),
        Some(size) => (0..size).try_for_each(|_| strike(t, random.u64(1..=count))),
    }?;
    println!("     {struck} faults struck among {count} places, and {failures} failed the step");
    still_works(t, card)
}

fn still_works(t: &mut Session<'_>, card: usize) -> Result<()> {
    t.bind(t.driver, card, PARAMETERS)?;
    has(&t.sh("ibv_devinfo")?, &["PORT_(INIT|DOWN)"])?;
    t.unbind(card)
}

/// Each of the `probes` gets one reply that is corrupt.
fn garbage(t: &mut Session<'_>, card: usize, probes: u64) -> Result<()> {
    let mut queries = Vec::new();
    let before = t.stats(card)?.commands;
    t.bind(t.driver, card, PARAMETERS)?;
    t.busybox("ibv_devinfo -v")?;
    let after = t.stats(card)?.commands;
    t.unbind(card)?;
    for (name, count) in after {
        let count = count - before.get(&name).unwrap_or(&0);
        let answers = name.starts_with("QUERY_") || ["MAD_IFC", "SET_ICM_SIZE"].contains(&&*name);
        queries.extend((answers && count > 0).then_some((name, count)));
    }
    let (mut tried, mut refused) = (0, 0);
    let mut probe = |t: &mut Session<'_>| {
        let mut random = fastrand::Rng::with_seed(t.seed);
        let (name, count) = &queries[random.usize(..queries.len())];
        let spec = format!("garbage:{name}#{}", random.u64(1..=*count));
        let injected = t.stats(card)?.faults_injected;
        t.guest.model.fault(card, &spec)?;
        match t.busybox(&offer(t, card, "bind")) {
            Ok(_) => drop(t.busybox("ibv_devinfo -v || true")?),
            Err(_) => refused += 1,
        }
        tried += 1;
        t.guest.model.fault(card, "clear")?;
        t.unbind(card)
            .and_then(|()| t.guest.check())
            .context(spec.clone())?;
        ensure!(
            t.stats(card)?.faults_injected > injected,
            "{spec} did not strike"
        );
        Ok(())
    };
    (1..=probes).try_for_each(|number| t.part(number, &mut probe))?;
    println!("     {refused} of {tried} probes refused the card");
    still_works(t, card)
}

/// Each card, and after it a variant with shorter tables, if they are long. The sweeps with
/// hundreds of probes use that: it takes the same paths, with fewer rounds in the loops.
pub const CARDS: [&[&str]; 5] = [
    &["tavor", "tests/scenarios/profiles/lean-tavor.toml"],
    &["sinai", "tests/scenarios/profiles/lean-sinai.toml"],
    &["connectx3", "tests/scenarios/profiles/lean-connectx3.toml"],
    &["connectx5"],
    &[super::MLX5],
];

pub fn suite(cards: &[&'static str]) -> Suite {
    suite_with("sweeps", cards, cards.len() - 1, false)
}

/// An Ethernet port gets frames from a second card all the while.
pub fn ethernet(iommu: bool) -> Suite {
    let name = if iommu { "sweeps-iommu" } else { "sweeps" };
    suite_with(name, &[lan::PRO, lan::CONNECTX2], 0, iommu).in_soak()
}

fn suite_with(suite: &str, cards: &[&'static str], lean: usize, iommu: bool) -> Suite {
    use {Mishap::*, Phase::*};
    let name = cards[0];
    // One thing happens at a time, and a second processor would only slow the emulation.
    let machine = Machine {
        cpus: 1,
        iommu,
        ..debug_machine(cards, Stage::Booted)
    };
    let mut suite = Suite::in_guest(suite, machine);
    let mut phases = vec![("probe", Probe), ("verbs", Verbs), ("removal", Removal)];
    phases.extend(name.ends_with("-en").then_some(("interface", Interface)));
    for (step, phase) in phases {
        let mishaps = [
            ("fail", Command("fail"), 0),
            ("hang", Command("hang"), 0),
            ("no-memory", Allocation, lean),
        ];
        for (what, mishap, card) in mishaps
            .into_iter()
            .filter(|_| (phase, name) != (Verbs, "connectx5"))
        {
            let mut add = |size, sample, tier| {
                let body = move |t: &mut Session<'_>| sweep(t, card, phase, mishap, sample);
                suite
                    .add(format!("{step}-{what}-{size}/{name}"), body)
                    .tier(tier)
                    .rust_only();
            };
            add("sample", Some(2), Tier::OneIn(3));
            add("all", None, Tier::Soak);
        }
    }
    for (size, probes, tier) in [("sample", 3, Tier::Always), ("all", 200, Tier::Soak)] {
        let body = move |t: &mut Session<'_>| garbage(t, lean, probes);
        suite
            .add(format!("probe-garbage-{size}/{name}"), body)
            .tier(tier)
            .rust_only();
    }
    suite.add(format!("leaks/{name}"), no_leaks).checks_leaks();
    suite.sampled(1, 12)
}
