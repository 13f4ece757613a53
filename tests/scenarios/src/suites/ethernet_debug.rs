// SPDX-License-Identifier: GPL-2.0

//! An Ethernet port is changed, stopped or taken away under traffic, on the debug kernel. Card 0 is
//! the victim, with `lan0`. Card 1 has `lan1`, and sends to it.

use super::debug::no_leaks;
use super::roce::{add_second_card, verbs_command};
use super::sleep::{self, Sleep};
use super::stopping::kill_and_restart;
use super::verbs::start_job;
use crate::check::has;
use crate::lan::{self, Counters, IPV4, OWN, PRO};
use crate::session::Session;
use crate::suite::{Machine, Suite};
use anyhow::{ensure, Context, Result};
use vm::KernelChoice;

const FAIL_WITHIN: &str = include_str!("../../guest/fail-within");
const HOLD_DATAGRAMS: &str = include_str!("../../guest/hold-datagrams");

/// How many allocations [`failing`] makes fail.
const FAILURES: i64 = 3;
const TAKE_PAGE: &str = "rust_helper_page_pool_take";

/// Bound to the victim's interface, this crosses the switch.
const FAR: &str = "-I lan0 10.0.0.3";

fn connect(t: &mut Session<'_>) -> Result<()> {
    lan::ensure_bound(t, 0)?;
    lan::join(t, 1, 1)?;
    add_second_card(t, t.driver)?;
    lan::ping(t, FAR, 1472)
}

/// Waits until `lan0` has received and sent another 20 kB.
fn flows(t: &mut Session<'_>) -> Result<()> {
    t.busybox(
        "cd /sys/class/net/lan0/statistics
        for count in rx_bytes tx_bytes; do
            end=$(($(cat $count) + 20000)); until [ $(cat $count) -gt $end ]; do sleep 0.2; done
        done",
    )
    .map(drop)
}

/// Runs `disturb` while TCP goes both ways and card 1 sends pings. Afterwards those must be
/// answered again, and RoCE must work.
fn under_traffic(
    t: &mut Session<'_>,
    disturb: impl FnOnce(&mut Session<'_>) -> Result<()>,
) -> Result<()> {
    connect(t)?;
    let server = t.spawn("exec iperf3 --server --one-off --bind-dev lan1 >/dev/null");
    t.until(&lan::tcp_listener(5201))?;
    // This kernel takes milliseconds for a frame, so more would leave no time for anything else.
    let jobs = [
        server,
        t.spawn("exec iperf3 --client 10.0.0.3 --bind-dev lan0 --bidir --bitrate 200K --length 8K --time 0 >/dev/null"),
        t.spawn(&format!("exec ping -q -I lan1 -i 0.5 -s 3000 {OWN}")),
    ];
    t.until("ss -Htni state established | grep -E 'bytes_acked:[0-9]{5}'")?;
    disturb(t)?;
    // Their sockets are bound to interfaces that may have gone.
    for job in jobs {
        job.kill();
        t.guest.wait(&job)?;
    }
    connect(t)?;
    // The answer to a ping stays within the guest, so the other direction needs its own.
    lan::ping(t, &format!("-I lan1 {OWN}"), 1472)?;
    let command = verbs_command(t, "rc-data", [0, 1], (2, IPV4))?;
    t.sh(&format!("{command} --rounds 10")).map(drop)
}

/// The same for what takes the device away, with a program that sends RoCE as well.
fn taken_away(
    t: &mut Session<'_>,
    take_away: impl FnOnce(&mut Session<'_>) -> Result<()>,
) -> Result<()> {
    under_traffic(t, |t| {
        let command = verbs_command(t, "until-removed", [0, 1], (2, IPV4))?;
        let sender = start_job(t, &command)?;
        take_away(t)?;
        t.busybox(": >/tmp/removed")?;
        has(&t.join(&sender, &command)?, &["messages arrived whole"])
    })
}

/// Each of `changes` is made under traffic, which must go on.
fn changes(t: &mut Session<'_>, changes: &[&str]) -> Result<()> {
    under_traffic(t, |t| {
        changes.iter().try_for_each(|change| {
            t.sh(change)?;
            flows(t).context(format!("after `{change}`"))
        })
    })
}

fn recovery(t: &mut Session<'_>) -> Result<()> {
    taken_away(t, |t| kill_and_restart(t, 0))?;
    has(&t.log()?, &["catastrophic error; resetting"])
}

/// Runs `work`, in which [`FAILURES`] allocations must fail. See the script for the arguments. `work` gets
/// the file that counts them down.
fn failing(
    t: &mut Session<'_>,
    (function, depth, cache): (&str, &str, &str),
    work: impl FnOnce(&mut Session<'_>, &str) -> Result<String>,
) -> Result<()> {
    let counter = t.script(
        FAIL_WITHIN,
        &[function, depth, &FAILURES.to_string(), cache],
    )?;
    let counter = counter.trim();
    let result = work(t, counter);
    let left = t.busybox(&format!("cat {counter}; echo 0 >{counter}"))?;
    result?;
    has(&left, &["^0$"]).context("too few allocations have failed")
}

/// Each allocation that fails on the way of a received frame costs at most that frame.
fn no_memory(t: &mut Session<'_>) -> Result<()> {
    connect(t)?;
    // The stack's own allocations lie deeper than these.
    for place in [
        ("rust_helper_napi_deliver", "8", "skbuff_head_cache"),
        (TAKE_PAGE, "12", ""),
    ] {
        let before = [Counters::of_link(t, "lan0")?, Counters::of_link(t, "lan1")?];
        failing(t, place, |t, counter| t.script(HOLD_DATAGRAMS, &[counter]))?;
        let mut dropped = 0;
        for (link, before) in ["lan0", "lan1"].into_iter().zip(&before) {
            let counts = Counters::of_link(t, link)?.since(before);
            counts.expect("tx_timeout rx_errors", 0..=0)?;
            dropped += counts.get("rx_dropped")?;
        }
        println!(
            "     {}: {FAILURES} failures dropped {dropped} frames",
            place.0
        );
        ensure!(
            (1..=FAILURES).contains(&dropped),
            "that is none, or too many"
        );
        lan::ping(t, FAR, 1472)?;
    }
    Ok(())
}

/// An interface opens though its page pool at times finds no page, or no room to note a mapping. A pool
/// that may sleep does so for that room with bottom halves disabled, which the kernel reports.
fn opens_short_of_memory(t: &mut Session<'_>) -> Result<()> {
    connect(t)?;
    let reopen =
        |t: &mut Session<'_>, _: &str| t.busybox("ip link set lan0 down; ip link set lan0 up");
    failing(t, (TAKE_PAGE, "12", ""), reopen)?;
    failing(t, (TAKE_PAGE, "16", "radix_tree_node"), reopen)?;
    connect(t)
}

fn wrong_length(t: &mut Session<'_>) -> Result<()> {
    under_traffic(t, |t| {
        let counts = lan::counted(t, "lan0", |t| {
            [0, 4097, u32::MAX].into_iter().try_for_each(|length| {
                t.guest.model.fault(0, &format!("bad-length={length}"))?;
                flows(t)
            })
        })?;
        counts.expect("rx_length_errors", 3..=3)
    })
}

fn suspend(t: &mut Session<'_>) -> Result<()> {
    sleep::leave_9p(t, &["ip", "ping", "iperf3", "ss", "grep"])?;
    under_traffic(t, |t| {
        let position = t.guest.log_position()?;
        for card in sleep::sleep(t, Sleep::Suspend)? {
            ensure!(
                card.mapped_bytes == 0,
                "a card slept with the host's memory"
            );
        }
        for card in 0..2 {
            sleep::until_registered(t, card, position)?;
        }
        lan::up(t, (1, 1), "lan1", &["10.0.0.3/24 metric 100"])
    })
}

type Body = fn(&mut Session<'_>) -> Result<()>;

const CASES: [(&str, Body); 9] = [
    ("mtu", |t| {
        changes(
            t,
            &["ip link set lan0 mtu 9000", "ip link set lan0 mtu 1500"],
        )
    }),
    ("rings", |t| {
        changes(
            t,
            &[
                "ethtool -G lan0 rx 256 tx 128",
                "ethtool -G lan0 rx 512 tx 512",
            ],
        )
    }),
    ("channels", |t| {
        changes(
            t,
            &["ethtool -L lan0 rx 1 tx 1", "ethtool -L lan0 rx 2 tx 2"],
        )
    }),
    ("wrong-length", wrong_length),
    ("no-memory", no_memory),
    ("open-no-memory", opens_short_of_memory),
    ("unbind", |t| taken_away(t, |t| t.unbind(0))),
    ("recovery", recovery),
    // The guest keeps few of its programs, so this comes last.
    ("sleep", suspend),
];

fn suite(name: &str, iommu: bool) -> Suite {
    let machine = Machine {
        kernel: KernelChoice::Debug,
        arguments: sleep::ARGUMENTS,
        iommu,
        ..lan::machine(&[PRO, PRO], None)
    };
    let mut suite = Suite::in_guest(name, machine);
    for (case, body) in CASES {
        let body = move |t: &mut Session<'_>| {
            body(t)?;
            let strict = format!("[ $(cat {}/iommu_group/type) = DMA ]", t.pci(0));
            ensure!(
                t.busybox(&strict).is_ok() == iommu,
                "the IOMMU is not as asked"
            );
            Ok(())
        };
        suite.add(format!("{case}/{PRO}"), body).rust_only();
    }
    let leaks = |t: &mut Session<'_>| {
        (0..2).try_for_each(|card| t.unbind(card))?;
        no_leaks(t)
    };
    suite.add(format!("leaks/{PRO}"), leaks).checks_leaks();
    suite
}

pub fn suites() -> [Suite; 2] {
    [
        suite("ethernet-debug", false).in_soak(),
        suite("ethernet-iommu", true).in_soak(),
    ]
}
