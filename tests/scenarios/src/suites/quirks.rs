// SPDX-License-Identifier: GPL-2.0

//! What real cards do, or are documented to do, that ordinary work does not meet.

use super::subnet::{new_lid, new_partition, new_prefix};
use super::verbs::verbs_test;
use crate::check::{find, has, lacks};
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier};
use anyhow::{ensure, Result};
use vm::Driver;

const CARDS: [&str; 7] = [
    "tests/scenarios/profiles/unequal-ports.toml",
    "connectx3-secure",
    "tests/scenarios/profiles/sl-to-vl-events.toml",
    "tavor",
    "sinai",
    "tavor-no-inta",
    "tests/scenarios/profiles/suggests-ethernet.toml",
];
/// The subnet manager runs on it, as a secure host cannot set up its own port.
const DUAL: usize = 0;
const SECURE: usize = 1;
const SECURE_WITH_EVENTS: usize = 2;
const TAVOR: usize = 3;
const SINAI: usize = 4;
const NO_INTA: usize = 5;
const SUGGESTS_ETHERNET: usize = 6;

fn no_inta(t: &mut Session<'_>) -> Result<()> {
    t.with_card(NO_INTA, "", |t| has(&t.sh("ibv_devinfo")?, &["PORT_INIT"]))?;
    if t.driver == Driver::Rust {
        let bound = t.bind(t.driver, NO_INTA, "msi_x=0");
        t.unload(t.driver, NO_INTA)?;
        ensure!(bound.is_err(), "the card was bound with INTx");
        has(&t.log()?, &["inta_pin 0xff, so the card needs MSI-X"])?;
    }
    Ok(())
}

fn suggests_ethernet(t: &mut Session<'_>) -> Result<()> {
    for (parameters, layer) in [("", "Ethernet"), ("port_type_array=1", "InfiniBand")] {
        t.with_card(SUGGESTS_ETHERNET, parameters, |t| {
            has(&t.sh("ibv_devinfo")?, &[&format!(r"link_layer:\s+{layer}")])
        })?;
    }
    Ok(())
}

/// Tavor's cause register shows that an interrupt is its own, even if the queues are empty.
fn empty_interrupt(t: &mut Session<'_>) -> Result<()> {
    t.with_card(TAVOR, "msi_x=0", |t| {
        let irq = t.sh(&format!("cat {}/irq", t.pci(TAVOR)))?;
        let exit = format!("irq={} ret=", irq.trim());
        let trace = t.traced(&["irq/irq_handler_exit"], |t| {
            t.sh(&format!("hcactl --card {TAVOR} fault empty-interrupt"))?;
            t.until(&format!("grep '{exit}' /sys/kernel/tracing/trace"))
                .map(drop)
        })?;
        has(&trace, &[&format!("{exit}handled")])
    })?;
    has(&t.log()?, &["(?i)no bridge found"])
}

fn error_type(t: &mut Session<'_>) -> Result<()> {
    t.with_card(TAVOR, "internal_err_reset=0", |t| {
        let fault = format!("hcactl --card {TAVOR} fault catastrophic=DDR_DATA");
        t.until_logged("error buffer:", |t| t.sh(&fault).map(drop))
    })?;
    has(&t.log()?, &[r"error buffer: 04000001 .*\(type DDR_DATA\)"])
}

/// Gives the driver the cards up to [`SINAI`] and starts their subnet, unless that has been done.
fn start_subnet(t: &mut Session<'_>) -> Result<()> {
    if t.device(SINAI).is_err() {
        (DUAL..=SINAI).try_for_each(|card| t.bind(t.driver, card, ""))?;
        let log = t.log()?;
        let secure = |card| format!("{}: .*secure.host mode", t.guest.pci_address(card));
        has(&log, &[&secure(SECURE)])?;
        lacks(&log, &secure(DUAL))?;
        t.guest.start_sm(&[])?;
    }
    Ok(())
}

fn srq_keys(t: &mut Session<'_>) -> Result<()> {
    let keys = verbs_test(t, "srq-keys", SINAI, TAVOR)?;
    // `ib_mthca` uses one index again and again.
    match t.driver {
        Driver::C => Ok(()),
        _ => has(&keys, &["^0x.0000100$"]),
    }
}

fn fresh_qpns(t: &mut Session<'_>) -> Result<()> {
    let numbers = verbs_test(t, "fresh-qpns", SINAI, TAVOR)?;
    // The table has 2^16 QPs. `ib_mthca` sets bits above that only when it has been through all.
    match t.driver {
        Driver::C => Ok(()),
        _ => has(&numbers, &["^0x([^0].|.[^0])....$"]),
    }
}

/// The driver chooses the VL of QP1's packets, and refuses an SL that the table drops.
fn sl_to_vl(t: &mut Session<'_>) -> Result<()> {
    let manager = t.device(DUAL)?;
    let lid = find(&t.sh(&format!("ibstat {manager} 1"))?, r"Base lid: (\d+)")?.to_owned();
    let query = |t: &mut Session<'_>, card| {
        Ok::<_, anyhow::Error>(format!("perfquery -t 1000 -C {} {lid} 1", t.device(card)?))
    };
    let queries = [query(t, SECURE_WITH_EVENTS)?, query(t, SECURE)?];
    t.sh(&queries.join(";"))?;
    let refused = |query| format!("{{ {query} 2>&1 || true; }} | grep 'Invalid argument'");

    t.sh(&format!(
        "{{ cat /run/opensm.conf; echo qos TRUE; echo qos_ca_sl2vl 15{}; }} >/tmp/qos.conf",
        ",0".repeat(15)
    ))?;
    t.guest.start_sm(&["--config", "/tmp/qos.conf"])?;
    t.until(&refused(&queries[0]))?;
    // With no event, a driver reads the table when the port becomes Active.
    t.sh(&format!(
        "hcactl --card {SECURE} link 1 down; hcactl --card {SECURE} link 1 up"
    ))?;
    t.guest.wait_until_active()?;
    t.until(&refused(&queries[1])).map(drop)
}

type Body = fn(&mut Session<'_>) -> Result<()>;

const ON_A_SUBNET: [(&str, Body); 8] = [
    ("srq-keys", srq_keys),
    ("fresh-qpns", fresh_qpns),
    ("bounds", |t| verbs_test(t, "bounds", DUAL, DUAL).map(drop)),
    ("gid-index", |t| {
        verbs_test(t, "gid-index", TAVOR, SINAI).map(drop)
    }),
    ("pkey-after-migration", |t| {
        verbs_test(t, "pkey-after-migration", TAVOR, DUAL).map(drop)
    }),
    ("secure-host/data", |t| {
        verbs_test(t, "rc-data", SECURE, DUAL).map(drop)
    }),
    ("secure-host/lid", |t| new_lid(t, SECURE)),
    ("secure-host/pkey", |t| new_partition(t, SECURE)),
];

/// These take long, and leave the subnet changed.
const SAMPLED: [(&str, Body); 2] = [
    ("secure-host/prefix", |t| new_prefix(t, SECURE)),
    ("secure-host/sl-to-vl", sl_to_vl),
];

pub fn suite() -> Suite {
    let mut suite = Suite::in_guest("quirks", Machine::new(&CARDS, Stage::Booted));
    suite.add("no-inta", no_inta);
    suite.add("suggests-ethernet", suggests_ethernet);
    suite.add("empty-interrupt", empty_interrupt);
    suite.add("error-type", error_type).rust_only();
    for (name, body) in ON_A_SUBNET {
        suite.add(name, move |t| start_subnet(t).and_then(|()| body(t)));
    }
    for (name, body) in SAMPLED {
        let scenario = suite.add(name, move |t| start_subnet(t).and_then(|()| body(t)));
        scenario.tier(Tier::OneIn(3));
    }
    suite
        .with_core(
            "srq-keys|fresh-qpns|bounds|gid-index|pkey-after-migration",
            4,
        )
        .sampled(12, 1)
}
