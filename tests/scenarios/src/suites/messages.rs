// SPDX-License-Identifier: GPL-2.0

//! The log names what is really wrong: the parameter, the command and its port, or DMA.

use crate::check::has;
use crate::session::Session;
use crate::suite::{Suite, Tier};
use anyhow::{ensure, Context, Result};

/// A card, the module's parameters, a fault, and the line with which the probe must fail.
const REFUSALS: [(&str, &str, Option<&str>, &str); 7] = [
    ("sinai", "num_qp=-5", None, "num_qp=-5 is out of range"),
    (
        "sinai",
        "num_cq=8388608",
        None,
        "num_cq=8388608 is out of range",
    ),
    ("tavor", "num_mpt=8388608", None, "; lower num_mpt"),
    (
        "connectx3",
        "",
        Some("fail:SET_PORT#all=BAD_SIZE"),
        "port 1: SET_PORT failed: BAD_SIZE",
    ),
    (
        "connectx3",
        "",
        Some("empty:QUERY_FW"),
        "QUERY_FW.*DMA.*IOMMU",
    ),
    ("tavor", "", Some("empty:QUERY_FW"), "QUERY_FW.*DMA.*IOMMU"),
    (
        "tavor",
        "log_mtts_per_seg=-9",
        None,
        "log_mtts_per_seg=-9 is out of range",
    ),
];

/// The parameters that size tables, each with a value that is small and two that are large.
const SIZES: [(&str, [i32; 3]); 8] = [
    ("num_qp", [8, 1 << 23, i32::MAX]),
    ("rdb_per_qp", [1, 128, 129]),
    ("num_cq", [8, 1 << 22, 1 << 24]),
    ("num_srq", [8, 1 << 24, i32::MAX]),
    ("num_mcg", [2, 1 << 16, 1 << 17]),
    ("num_mpt", [32, 1 << 23, 1 << 24]),
    ("num_mtt", [64, 1 << 28, i32::MAX]),
    ("log_mtts_per_seg", [0, 5, 7]),
];

/// Probes the card, and gives the log if that failed.
fn probe(t: &mut Session<'_>, card: usize, parameters: &str) -> Result<Option<String>> {
    let start = t.guest.log_position()?;
    let refused = t.bind(t.driver, card, parameters).is_err();
    t.unload(t.driver, card)?;
    refused.then(|| t.guest.kernel_log(start)).transpose()
}

/// Whatever a table's size, the card starts or the log names the parameter.
fn every_size(t: &mut Session<'_>, card: usize) -> Result<()> {
    for (name, values) in SIZES {
        for value in [-2].into_iter().chain(values) {
            let given = format!("{name}={value}");
            match probe(t, card, &given)? {
                Some(log) => has(
                    &log,
                    &[&format!("{given} is out of range|; (lower|raise) .*{name}")],
                )
                .context(given)?,
                None => ensure!(value >= 0, "{given} was taken"),
            }
        }
    }
    Ok(())
}

fn vectors(t: &mut Session<'_>, card: usize) -> Result<usize> {
    Ok(t.sh(&format!("ls {}/msi_irqs", t.pci(card)))?
        .lines()
        .count())
}

fn replaced_values(t: &mut Session<'_>, card: usize) -> Result<()> {
    t.with_card(card, "msi_x=-1 cmd_timeout_ms=-7", |t| {
        ensure!(
            vectors(t, card)? == 3,
            "each of two processors should have a vector"
        );
        t.sh("echo 0 >/sys/module/ib_rhca/parameters/cmd_timeout_ms; ibv_devinfo")
    })?;
    let log = t.log()?;
    for line in [
        "msi_x=-1 is out of range; using 1",
        "cmd_timeout_ms=-7 is out of range; using 60000",
        "cmd_timeout_ms=0 is out of range; using 60000",
    ] {
        ensure!(log.matches(line).count() == 1, "`{line}` is not there once");
    }
    Ok(())
}

/// Adds the scenarios to a suite whose guest has the six cards, and no driver.
pub fn add(suite: &mut Suite) {
    let cards = suite.cards();
    let place = |name| {
        cards
            .iter()
            .position(|card| card.1 == name)
            .expect("the suite has the card")
    };
    for (name, parameters, fault, line) in REFUSALS {
        let (card, cause) = (place(name), fault.unwrap_or(parameters));
        let refusal = move |t: &mut Session<'_>| {
            fault.map_or(Ok(()), |fault| t.guest.model.fault(card, fault))?;
            let log = probe(t, card, parameters);
            t.guest.model.fault(card, "clear")?;
            has(&log?.context("the probe succeeded")?, &[line])
        };
        let cause = cause.split(['#', '=']).next().unwrap_or(cause);
        suite
            .add(format!("names-{cause}/{name}"), refusal)
            .rust_only();
    }
    let card = place("connectx3");
    suite.add("two-vectors/connectx3", move |t| {
        let count = t.with_card(card, "msi_x=2", |t| vectors(t, card))?;
        ensure!(count == 2, "the card has {count} vectors");
        Ok(())
    });
    suite
        .add("replaced-values/connectx3", move |t| {
            replaced_values(t, card)
        })
        .rust_only();
    for name in super::FORMATS {
        let card = place(name);
        suite
            .add(format!("every-size/{name}"), move |t| every_size(t, card))
            .rust_only()
            .tier(Tier::Soak);
    }
}
