// SPDX-License-Identifier: GPL-2.0

//! Cards, links and machines that are unusual, but not broken.

use super::debug::{debug_machine, no_leaks};
use super::faults::works;
use super::verbs::verbs_test;
use crate::check::{find, has};
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier};
use anyhow::{ensure, Result};

fn clock(t: &mut Session<'_>, card: usize, wanted: &str) -> Result<()> {
    t.with_card(card, "", |t| has(&t.sh("ibv_devinfo -v")?, &[wanted]))
}

type Oddity = fn(&mut Session<'_>, usize) -> Result<()>;

const ODDITIES: [(&str, Oddity); 5] = [
    ("tests/scenarios/profiles/no-srq.toml", |t, card| {
        t.with_card(card, "", |t| {
            has(&t.sh("ibv_devinfo -v")?, &[r"max_srq:\s+0$"])?;
            has(
                &t.attempt("ibv_srq_pingpong")?.stderr,
                &["Couldn't create SRQ"],
            )
        })
    }),
    ("tests/scenarios/profiles/ethernet-port.toml", |t, card| {
        t.with_card(card, "", |t| {
            let ports = r"port:\s+1$(?s:.*)PORT_INIT(?s:.*)InfiniBand\s+port:\s+2$(?s:.*)Ethernet";
            has(&t.sh("ibv_devinfo")?, &[ports])?;
            has(
                &t.sh(&format!("cat {}/net/*/dev_port", t.pci(card)))?,
                &[r"\A1$"],
            )
        })
    }),
    ("tests/scenarios/profiles/clock-changes.toml", |t, card| {
        clock(t, card, r"hca_core_clock:\s+316000kHZ")
    }),
    ("tests/scenarios/profiles/clock-stops.toml", |t, card| {
        clock(t, card, "core clock not supported")
    }),
    ("tests/scenarios/profiles/high-bars.toml", |t, card| {
        let bars = t.sh(&format!("sed -n 3p {}/resource", t.pci(card)))?;
        let start = u64::from_str_radix(find(&bars, r"^0x(\w+)")?, 16)?;
        ensure!(start >> 32 != 0, "BAR 2 is at {start:#x}");
        t.with_card(card, "", |t| {
            verbs_test(t, "every-verb", card, card).and_then(|_| works(t))
        })
    }),
];

fn cards() -> Suite {
    let mut suite = Suite::in_guest(
        "oddities",
        debug_machine(&ODDITIES.map(|odd| odd.0), Stage::Booted),
    );
    for (card, (file, body)) in ODDITIES.into_iter().enumerate() {
        let name = find(file, r"([\w-]+)\.toml").expect("a profile's path");
        suite.add(name, move |t| body(t, card)).rust_only();
    }
    suite.add("leaks", no_leaks).checks_leaks();
    suite
}

/// The links that no shipped card has: a profile, and its rate as sysfs gives it.
const LINKS: [(&str, &str); 5] = [
    (
        "tests/scenarios/profiles/1x-sdr.toml",
        "2.5 Gb/sec (1X SDR)",
    ),
    ("tests/scenarios/profiles/4x-sdr.toml", "10 Gb/sec (4X SDR)"),
    ("tests/scenarios/profiles/8x-ddr.toml", "40 Gb/sec (8X DDR)"),
    (
        "tests/scenarios/profiles/12x-qdr.toml",
        "120 Gb/sec (12X QDR)",
    ),
    ("tests/scenarios/profiles/4x-fdr.toml", "56 Gb/sec (4X FDR)"),
];

fn links() -> Suite {
    let machine = Machine::new(&LINKS.map(|link| link.0), Stage::Loaded);
    let mut suite = Suite::in_guest("oddities", machine);
    suite.add("link-rates", |t| {
        for (card, (_, rate)) in LINKS.into_iter().enumerate() {
            let device = t.device(card)?;
            let text = t.sh(&format!(
                "cat /sys/class/infiniband/{device}/ports/1/rate; ibstat {device} 1"
            ))?;
            // ibstat leaves the fraction out.
            let ibstat = format!(r"^Rate: {}\b", find(rate, r"\d+")?);
            has(&text, &[&regex_lite::escape(rate), &ibstat])?;
        }
        Ok(())
    });
    suite
}

/// A ConnectX gets an event queue for each port and processor. The debug kernel takes too few.
fn many_processors() -> Suite {
    let machine = Machine {
        cpus: 17,
        ..Machine::new(&["connectx3-dual"], Stage::Subnet)
    };
    let mut suite = Suite::in_guest("oddities", machine);
    let body = |t: &mut Session<'_>| {
        let queues = t.stats(0)?.objects["eq"];
        ensure!(queues > 32, "the card has {queues} event queues");
        verbs_test(t, "cq-notify", 0, 0).map(drop)
    };
    suite.add("many-eqs", body).tier(Tier::Soak).minutes(5);
    suite
}

pub fn suites() -> [Suite; 3] {
    [
        cards().sampled(1, 6),
        links().sampled(12, 6),
        many_processors(),
    ]
}
