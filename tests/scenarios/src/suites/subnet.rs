// SPDX-License-Identifier: GPL-2.0

//! What a subnet manager changes must reach programs and the kernel's caches.

use crate::check::{find, has};
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite};
use anyhow::Result;

/// Runs `change`, and waits for `events` on `card` and for its port's `file` to match `value`.
fn seen(
    t: &mut Session<'_>,
    card: usize,
    change: impl FnOnce(&mut Session<'_>) -> Result<()>,
    events: &[&str],
    (file, value): (&str, &str),
) -> Result<()> {
    let device = t.device(card)?;
    t.sh("rm -f /tmp/events")?;
    t.spawn(&format!("exec ibv_asyncwatch -d {device} >/tmp/events"));
    t.until("grep -s 'async event FD' /tmp/events")?;
    change(t)?;
    for event in events {
        t.until(&format!("grep IBV_EVENT_{event} /tmp/events"))?;
    }
    let file = format!("/sys/class/infiniband/{device}/ports/1/{file}");
    t.until(&format!("grep '{value}' {file}")).map(drop)
}

/// The card's port GUID or LID, as OpenSM takes them.
fn port(t: &mut Session<'_>, card: usize, what: &str) -> Result<String> {
    let device = t.device(card)?;
    let text = t.sh(&format!("ibstat {device} 1"))?;
    Ok(find(&text, &format!(r"^{what}: (\w+)"))?.into())
}

pub fn new_lid(t: &mut Session<'_>, card: usize) -> Result<()> {
    let (guid, lid) = (port(t, card, "Port GUID")?, 0x50 + card);
    let change = |t: &mut Session<'_>| {
        // OpenSM writes this file when it ends.
        t.sh(&format!(
            "sm=$(</run/opensm.pid); kill $sm; while [[ -e /proc/$sm ]]; do sleep 0.1; done
            sed -i 's/^{guid} .*/{guid} {lid:#06x} {lid:#06x}/' /var/cache/opensm/guid2lid"
        ))?;
        t.guest.start_sm(&[])
    };
    let events = ["LID_CHANGE", "CLIENT_REREGISTER"];
    seen(t, card, change, &events, ("lid", &format!("^{lid:#x}$")))
}

pub fn new_partition(t: &mut Session<'_>, card: usize) -> Result<()> {
    let pkey = 0x8120 + card;
    let change = |t: &mut Session<'_>| {
        t.sh(&format!(
            "printf '%s : ALL=full;\\n' Default=0x7fff New={pkey:#x} >/tmp/partitions"
        ))?;
        t.guest.start_sm(&["--Pconfig", "/tmp/partitions"])
    };
    let table = ("pkeys/*", &*format!("{pkey:#x}"));
    seen(t, card, change, &["PKEY_CHANGE"], table)
}

/// The core takes the GID event for its cache, which sysfs shows, and does not pass it on.
pub fn new_prefix(t: &mut Session<'_>, card: usize) -> Result<()> {
    let last = card + 1;
    let change = |t: &mut Session<'_>| {
        t.sh(&format!(
            "{{ cat /run/opensm.conf; echo subnet_prefix 0xfe80{last:012x}; }} >/tmp/prefix.conf"
        ))?;
        t.guest.start_sm(&["--config", "/tmp/prefix.conf"])
    };
    let gid = ("gids/0", &*format!("^fe80:0000:0000:{last:04x}:"));
    seen(t, card, change, &[], gid)
}

fn new_manager(t: &mut Session<'_>, card: usize) -> Result<()> {
    let (own, other) = (port(t, card, "Port GUID")?, port(t, 1 - card, "Port GUID")?);
    t.guest.start_sm(&["--guid", &own])?;
    let lid: u16 = port(t, 1 - card, "Base lid")?.parse()?;
    let change = |t: &mut Session<'_>| t.guest.start_sm(&["--guid", &other]);
    let sm_lid = ("sm_lid", &*format!("^{lid:#x}$"));
    seen(t, card, change, &["SM_CHANGE"], sm_lid)
}

/// A port gets more LIDs, or fewer, and keeps its first.
fn new_lmc(t: &mut Session<'_>, card: usize) -> Result<()> {
    let device = t.device(card)?;
    for lmc in [1, 0] {
        let set = format!("ibportstate -C {device} -D 0 1 lmc {lmc}");
        let count = ("lid_mask_count", &*format!("^{lmc}$"));
        seen(t, card, |t| t.sh(&set).map(drop), &["LID_CHANGE"], count)?;
    }
    Ok(())
}

fn class_port_info(t: &mut Session<'_>, card: usize) -> Result<()> {
    let device = t.device(card)?;
    let text = t.sh(&format!("perfquery -x -C {device}"))?;
    has(&text, &["CapMask2: 0x4000001\\b", "^PortXmitData:"])
}

pub fn suite() -> Suite {
    let cards = ["sinai-mask2", "connectx3-mask2"];
    let mut suite = Suite::in_guest("subnet", Machine::new(&cards, Stage::Subnet));
    for (card, name) in ["sinai", "connectx3"].into_iter().enumerate() {
        suite.add(format!("mask2/{name}"), move |t| class_port_info(t, card));
        suite.add(format!("lid/{name}"), move |t| new_lid(t, card));
        suite.add(format!("pkey/{name}"), move |t| new_partition(t, card));
        // The C drivers raise no event for these.
        suite
            .add(format!("prefix/{name}"), move |t| new_prefix(t, card))
            .rust_only();
        suite
            .add(format!("manager/{name}"), move |t| new_manager(t, card))
            .rust_only();
    }
    // `ib_mthca` raises no event for this, and a ConnectX-3's events are its firmware's.
    suite.add("lmc/sinai", |t| new_lmc(t, 0)).rust_only();
    suite
        .with_core("lmc/sinai|(lid|pkey)/connectx3", 4)
        .sampled(12, 1)
}
