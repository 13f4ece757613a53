// SPDX-License-Identifier: GPL-2.0

//! What each card looks like to programs once it is probed.

use super::{query, verbs::verbs_test, CARDS};
use crate::check::{find, has};
use crate::differences::same;
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite};
use anyhow::{ensure, Result};

fn devinfo(t: &mut Session<'_>, card: usize, name: &str) -> Result<String> {
    let device = t.device(card)?;
    let text = t.sh(&format!("ibv_devinfo -v -d {device}"))?;
    has(
        &text,
        &[
            r"^hca_id:\s+(mthca|mlx4_)\d$",
            r"state:\s+PORT_INIT",
            r"GID\[  0\]:\s+fe80",
        ],
    )?;
    if name.starts_with("connectx3") {
        has(
            &text,
            &[
                r"completion timestamp_mask:\s+0x0000ffffffffffff$",
                r"hca_core_clock:\s+427000kHZ$",
            ],
        )?;
    } else if !name.starts_with("connectx") {
        has(
            &text,
            &[
                "completion_timestamp_mask not supported",
                "core clock not supported",
            ],
        )?;
    }
    Ok(text)
}

fn sysfs(t: &mut Session<'_>, card: usize) -> Result<String> {
    let files = "fw_ver hca_type hw_rev board_id node_{type,guid,desc} sys_image_guid \
        ports/*/{state,phys_state,rate,lid,lid_mask_count,sm_lid,cap_mask,link_layer} \
        ports/*/{gids,pkeys}/* ../../infiniband_verbs/*/abi_version";
    let text = t.sh(&format!(
        "cd -P {}/infiniband/*; grep . {files}",
        t.pci(card)
    ))?;
    has(
        &text,
        &[
            r"^fw_ver:\d+\.\d+\.\d+$",
            r"^hca_type:MT\d+",
            "^hw_rev:[0-9a-f]+$",
            r"^board_id:\w+$",
        ],
    )?;
    Ok(text)
}

fn clock(t: &mut Session<'_>, card: usize, may_map: bool) -> Result<()> {
    let device = t.device(card)?;
    let command = format!("hca-clock -d {device}");
    if may_map {
        let rate: u32 = find(&t.sh(&command)?, r"^measured rate:\s+(\d+) kHz")?.parse()?;
        ensure!(
            rate.abs_diff(427_000) < 4270,
            "the clock runs at {rate} kHz"
        );
        return Ok(());
    }
    has(
        &t.attempt(&command)?.stderr,
        &["ibv_query_rt_values_ex: Operation not supported"],
    )
}

fn port_threads(t: &mut Session<'_>, card: usize) -> Result<()> {
    let before = t.stats(card)?.commands["MAD_IFC"];
    verbs_test(t, "port-threads", card, card)?;
    let after = t.stats(card)?;
    let asked = after.commands["MAD_IFC"] - before;
    ensure!(
        asked >= 32 * 20,
        "only {asked} queries reached the firmware"
    );
    ensure!(
        after.max_in_flight > 1,
        "no two commands were ever in flight"
    );
    Ok(())
}

pub fn suite() -> Suite {
    let cards = [&CARDS[..], &["connectx3-private-clock"]].concat();
    let mut suite = Suite::in_guest("devices", Machine::new(&cards, Stage::Loaded));
    for (card, name) in suite.cards() {
        suite.compare(format!("devinfo/{name}"), same, move |t| {
            devinfo(t, card, name)
        });
        suite.compare(format!("sysfs/{name}"), same, move |t| sysfs(t, card));
        suite.compare(format!("mappings/{name}"), same, move |t| {
            verbs_test(t, "mappings", card, card)
        });
        suite.add(format!("contexts/{name}"), move |t| {
            verbs_test(t, "contexts", card, card).map(drop)
        });
        query::add(&mut suite, card, name);
        if name.starts_with("connectx3") {
            suite.add(format!("clock/{name}"), move |t| {
                clock(t, card, name == "connectx3")
            });
        }
        if super::FORMATS.contains(&name) || name == "arbel" {
            suite.add(format!("port-threads/{name}"), move |t| {
                port_threads(t, card)
            });
        }
    }
    suite.with_core(".*/(sinai|connectx3)|(devinfo|sysfs)/tavor", 6)
}
