// SPDX-License-Identifier: GPL-2.0

//! Each command and each allocation of a probe, of the verbs and of a removal goes wrong in turn.
//!
//! Whether the step then succeeds is the driver's choice. It must leave the kernel and the card
//! clean, and the next probe must work.

use super::debug::{debug_machine, no_leaks};
use crate::check::has;
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier};
use anyhow::{ensure, Context, Result};

/// How long a hung command is waited for.
const PARAMETERS: &str = "cmd_timeout_ms=1500";

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Probe,
    Verbs,
    Removal,
}

#[derive(Clone, Copy, PartialEq)]
enum Mishap {
    /// A fault of the model's, which takes a command's number.
    Command(&'static str),
    Allocation,
}

fn commands(t: &Session<'_>) -> Result<u64> {
    Ok(t.stats(0)?.commands.values().sum())
}

/// The command that writes the card's address to one of the loaded driver's files.
fn offer(t: &Session<'_>, file: &str) -> String {
    let address = t.guest.pci_address(0);
    format!("echo {address} >/sys/bus/pci/drivers/ib_rhca/{file}")
}

/// More than any phase has of commands or allocations.
const NEVER: u64 = 1_000_000;

/// Runs `phase` with its `nth` command or allocation going wrong. Gives how many it had, up to that.
fn run(t: &mut Session<'_>, phase: Phase, mishap: Mishap, nth: u64) -> Result<u64> {
    if phase != Phase::Probe {
        t.busybox(&offer(t, "bind"))?;
    }
    let before = commands(t)?;
    let mut failing = 0;
    match mishap {
        Mishap::Command(kind) => t.guest.model.fault(0, &format!("{kind}:any#{nth}"))?,
        Mishap::Allocation => failing = nth,
    }
    // The shell's own commands count its allocations; verbs-test counts its own.
    let counted = |step| {
        format!("echo {failing} >/proc/self/fail-nth; {step} || true; read -r left </proc/self/fail-nth; echo $left")
    };
    let script = match phase {
        Phase::Probe => counted(offer(t, "bind")),
        Phase::Verbs => format!(
            "verbs-test every-verb --device {} --fail-nth {failing} || true",
            t.device(0)?
        ),
        Phase::Removal => counted(offer(t, "unbind")),
    };
    let output = t.busybox(&script)?;
    let had = match mishap {
        Mishap::Command(_) => commands(t)? - before,
        Mishap::Allocation => nth - output.trim().parse().unwrap_or(0),
    };
    t.guest.model.fault(0, "clear")?;
    t.unbind(0)?;
    t.guest.check(|_| false)?;
    Ok(had)
}

/// Says which allocations count.
///
/// The core makes thousands when it adds or removes a device's files in sysfs, and to the driver
/// their failures are all one. So a probe and a removal count only those that the driver is at most
/// ten calls away from.
///
/// The checkers' own never count: kmemleak's records, and those of DMA debugging, which would turn
/// itself off.
fn choose_allocations(t: &mut Session<'_>, phase: Phase) -> Result<()> {
    let (code, depth) = match phase {
        Phase::Verbs => ("0 ffffffffffffffff", 32),
        _ => (
            r"$(grep '\[ib_rhca]' /tmp/code | cut -c1-16 | sed -n '1p;$p')",
            10,
        ),
    };
    t.sh(&format!(
        "grep -i ' t ' /proc/kallsyms | sort >/tmp/code
        set -- {code} $(grep -A1 ' add_dma_entry$' /tmp/code | cut -c1-16)
        for cache in /sys/kernel/slab/*; do echo 1 >$cache/failslab; done
        echo 0 >/sys/kernel/slab/kmemleak_object/failslab
        cd /sys/kernel/debug; echo Y >failslab/cache-filter; echo 0 >fail_page_alloc/min-order
        for kind in failslab fail_page_alloc; do
            echo 0 >$kind/verbose; echo N >$kind/ignore-gfp-wait; echo {depth} >$kind/stacktrace-depth
            echo 0x$1 >$kind/require-start; echo 0x$2 >$kind/require-end
            echo 0x$3 >$kind/reject-start; echo 0x$4 >$kind/reject-end
        done"
    ))
    .map(drop)
}

/// Tries every place, or `sample` of them.
fn sweep(t: &mut Session<'_>, phase: Phase, mishap: Mishap, sample: Option<usize>) -> Result<()> {
    still_works(t)?;
    if mishap == Mishap::Allocation {
        choose_allocations(t, phase)?;
    }
    let count = run(t, phase, mishap, NEVER)?;
    ensure!(
        (1..NEVER).contains(&count),
        "the phase has {count} places to fail"
    );
    let mut random = fastrand::Rng::with_seed(t.seed);
    let places = match sample {
        None => Vec::from_iter(1..=count),
        Some(size) => Vec::from_iter((0..size).map(|_| random.u64(1..=count))),
    };
    for &nth in &places {
        run(t, phase, mishap, nth)
            .map_err(|error| error.context(format!("at place {nth} of {count}")))?;
    }
    println!("     tried {} of {count} places", places.len());
    still_works(t)
}

fn still_works(t: &mut Session<'_>) -> Result<()> {
    t.bind(t.driver, 0, PARAMETERS)?;
    has(&t.sh("ibv_devinfo")?, &["PORT_(INIT|DOWN)"])?;
    t.unbind(0)
}

/// Each of the `probes` gets one reply that is corrupt.
fn garbage(t: &mut Session<'_>, probes: u32) -> Result<()> {
    still_works(t)?;
    let answers = |name: &String| {
        name.starts_with("QUERY_") || ["MAD_IFC", "SET_ICM_SIZE"].contains(&&**name)
    };
    let queries = Vec::from_iter(t.stats(0)?.commands.into_keys().filter(answers));
    let (mut random, mut refused) = (fastrand::Rng::with_seed(t.seed), 0);
    for _ in 0..probes {
        let spec = format!("garbage:{}", queries[random.usize(..queries.len())]);
        t.guest.model.fault(0, &spec)?;
        match t.busybox(&offer(t, "bind")) {
            Ok(_) => drop(t.busybox("ibv_devinfo -v || true")?),
            Err(_) => refused += 1,
        }
        t.guest.model.fault(0, "clear")?;
        t.unbind(0)
            .and_then(|()| t.guest.check(|_| false))
            .context(spec)?;
    }
    println!("     {refused} of {probes} probes refused the card");
    still_works(t)
}

pub fn suite(name: &'static str) -> Suite {
    use {Mishap::*, Phase::*};
    // One thing happens at a time, and a second processor would only slow the emulation.
    let machine = Machine {
        cpus: 1,
        ..debug_machine(&[name], Stage::Booted)
    };
    let mut suite = Suite::in_guest("sweeps", machine);
    for (step, phase) in [("probe", Probe), ("verbs", Verbs), ("removal", Removal)] {
        let mishaps = [
            ("fail", Command("fail")),
            ("hang", Command("hang")),
            ("no-memory", Allocation),
        ];
        for (what, mishap) in mishaps
            .into_iter()
            .filter(|_| (phase, name) != (Verbs, "connectx5"))
        {
            let mut add = |size, sample, tier| {
                let body = move |t: &mut Session<'_>| sweep(t, phase, mishap, sample);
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
        let body = move |t: &mut Session<'_>| garbage(t, probes);
        suite
            .add(format!("probe-garbage-{size}/{name}"), body)
            .tier(tier)
            .rust_only();
    }
    suite.add(format!("leaks/{name}"), no_leaks).rust_only();
    suite.sampled(1, 6)
}
