// SPDX-License-Identifier: GPL-2.0

//! The guest sleeps. Its cards must be stopped meanwhile, and work afterwards.

use super::verbs::verbs_test;
use crate::check::{find, has};
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier};
use anyhow::{ensure, Result};
use std::time::Duration;
use vm::{Driver, Stats};

/// A card that is not on the InfiniBand fabric.
const ETHERNET: &str = "connectx5";

const LEAVE_9P: &str = include_str!("../../guest/leave-9p");

/// All that the scenarios and the harness run once the guest has slept.
const PROGRAMS: [&str; 12] = [
    "bash",
    "cat",
    "env",
    "ibv_devinfo",
    "ls",
    "opensm",
    "rm",
    "setsid",
    "sleep",
    "tail",
    "timeout",
    "verbs-test",
];

/// The longest that going to sleep, or waking, may take. A command's time-out is longer.
const LIMIT: Duration = Duration::from_secs(50);

#[derive(Clone, Copy)]
pub enum Sleep {
    /// ACPI's S3, which resets every device.
    Suspend,
    /// Hibernation as far as the freezing of the devices, and back after five seconds.
    Hibernate,
}

fn starts(stats: &Stats) -> u64 {
    stats.commands.get("INIT_HCA").copied().unwrap_or(0)
}

/// Readies the guest for sleep. Afterwards it has only [`PROGRAMS`] and `more`.
pub fn leave_9p(t: &mut Session<'_>, more: &[&str]) -> Result<()> {
    t.script(LEAVE_9P, &[&PROGRAMS, more].concat()).map(drop)
}

/// Waits until the driver has registered the card again, after the log's `position`.
pub fn until_registered(t: &mut Session<'_>, card: usize, position: usize) -> Result<()> {
    t.until(&format!("compgen -G '{}/infiniband_verbs/*'", t.pci(card)))?;
    if t.driver == Driver::Rust {
        let registered = format!(
            "{}: {}: firmware",
            t.guest.pci_address(card),
            t.device(card)?
        );
        t.guest.wait_for_log(position, &registered, LIMIT)?;
    }
    Ok(())
}

/// Puts the guest to sleep and wakes it. Returns the model's counts from in between.
pub fn sleep(t: &mut Session<'_>, kind: Sleep) -> Result<Vec<Stats>> {
    let position = t.guest.log_position()?;
    let (script, awake) = match kind {
        Sleep::Suspend => (
            "echo none >pm_test; echo deep >mem_sleep; echo mem >state",
            "PM: suspend exit",
        ),
        Sleep::Hibernate => (
            "echo devices >pm_test; echo disk >state",
            "hibernation exit",
        ),
    };
    let job = t.spawn(&format!("cd /sys/power; {script}"));
    let asleep;
    match kind {
        Sleep::Suspend => {
            t.guest.wait_until_suspended(LIMIT)?;
            asleep = t.guest.stats()?;
            t.guest.wake()?;
        }
        Sleep::Hibernate => {
            t.guest
                .wait_for_log(position, "hibernation debug: Waiting", LIMIT)?;
            asleep = t.guest.stats()?;
        }
    }
    if let Err(error) = t.guest.wait_for_log(position, awake, LIMIT) {
        return Err(t.guest.give_up(error));
    }
    t.guest.reconnect()?;
    t.join(&job, script)?;
    Ok(asleep)
}

/// Moves data between each card and the next, and queries those that can do no more.
fn exercise(t: &mut Session<'_>) -> Result<()> {
    let (queried, cabled): (Vec<_>, Vec<_>) =
        (0..t.guest.cards().len()).partition(|&card| t.guest.cards()[card].name == ETHERNET);
    t.guest.start_sm(&[])?;
    for (&card, &peer) in cabled.iter().zip(cabled.iter().cycle().skip(1)) {
        verbs_test(t, "rc-data", card, peer)?;
    }
    for card in queried {
        let (device, before) = (t.device(card)?, t.stats(card)?.commands);
        has(
            &t.sh(&format!("ibv_devinfo -v -d {device}"))?,
            &[r"hca_core_clock:\s+156250kHZ$", r"link_layer:\s+Ethernet$"],
        )?;
        ensure!(t.stats(card)?.commands != before, "the card was not asked");
    }
    Ok(())
}

fn names(t: &mut Session<'_>) -> Result<Vec<String>> {
    (0..t.guest.cards().len())
        .map(|card| t.device(card))
        .collect()
}

fn scenario(t: &mut Session<'_>, kind: Sleep) -> Result<()> {
    if t.busybox("[ -e /memory ]").is_err() {
        leave_9p(t, &[])?;
        // So a subnet manager has the ports open during each sleep.
        t.guest.start_sm(&[])?;
    }
    let (named, before) = (names(t)?, t.guest.stats()?);
    let position = t.guest.log_position()?;
    let asleep = sleep(t, kind)?;
    for (card, (before, asleep)) in before.iter().zip(&asleep).enumerate() {
        let stops = |stats: &Stats| -> u64 {
            let counts = ["CLOSE_HCA", "TEARDOWN_HCA"].map(|name| stats.commands.get(name));
            counts.into_iter().flatten().sum()
        };
        ensure!(
            stops(asleep) == stops(before) + 1 && starts(asleep) == starts(before),
            "card {card} was not stopped during the sleep"
        );
        ensure!(
            asleep.mapped_bytes == 0 && asleep.objects.values().all(|&count| count == 0),
            "card {card} slept with {} bytes of the host's, and {:?}",
            asleep.mapped_bytes,
            asleep.objects
        );
    }

    // A driver may start its cards in the background.
    for card in 0..named.len() {
        until_registered(t, card, position)?;
    }
    let renamed = names(t)?;
    ensure!(renamed == named, "{named:?} woke as {renamed:?}");
    exercise(t)?;
    for (card, (before, after)) in before.iter().zip(t.guest.stats()?).enumerate() {
        let count = starts(&after) - starts(before);
        ensure!(count == 1, "card {card} was started {count} times");
    }
    let log = t.log()?;
    let trouble = find(
        &log,
        "(?i)^.*(timed? ?out|resetting|returns -|PM:.*failed).*",
    )
    .ok();
    ensure!(trouble.is_none(), "the kernel logged {trouble:?}");
    Ok(())
}

/// For another suite's last scenario: the guest hibernates and wakes, and keeps few of its programs.
pub fn hibernate(t: &mut Session<'_>) -> Result<()> {
    leave_9p(t, &[])?;
    sleep(t, Sleep::Hibernate).map(drop)
}

/// The harness follows the console while the devices are stopped.
pub const ARGUMENTS: &str = "no_console_suspend";

fn machine(cards: &[&'static str]) -> Machine {
    Machine {
        arguments: ARGUMENTS,
        ..Machine::new(cards, Stage::Loaded)
    }
}

pub fn suites() -> [Suite; 2] {
    let cards = ["tavor", "sinai", "connectx3", super::MLX5, ETHERNET];
    let mut all = Suite::in_guest("sleep", machine(&cards));
    // Of the C drivers for InfiniBand, only mlx4 handles a sleep.
    let mut judged = Suite::in_guest("sleep", machine(&["connectx3"]));
    for (name, kind, tier) in [
        ("suspend", Sleep::Suspend, Tier::Always),
        ("hibernate", Sleep::Hibernate, Tier::OneIn(3)),
    ] {
        all.add(format!("{name}/five-cards"), move |t| scenario(t, kind))
            .rust_only()
            .tier(tier);
        judged
            .add(format!("{name}/connectx3"), move |t| scenario(t, kind))
            .tier(Tier::Soak);
    }
    [all.sampled(1, 2), judged]
}
