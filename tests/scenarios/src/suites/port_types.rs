// SPDX-License-Identifier: GPL-2.0

//! Which of a VPI card's ports run InfiniBand and which Ethernet, and changes of that.

use crate::check::has;
use crate::lan::{self, ping, PEER, VPI};
use crate::session::Session;
use crate::suite::{Suite, Tier};
use anyhow::{ensure, Context, Result};

const SENSING: &str = "tests/scenarios/profiles/sensing.toml";
const CHOOSING: [&str; 4] = [VPI, SENSING, lan::CONNECTX3, "connectx3"];
const IPOIB_PEER: &str = "10.0.9.2";

/// Waits until each port has its type in sysfs, in devlink, in the verbs and among the interfaces.
fn expect_types(t: &mut Session<'_>, card: usize, types: &[&str]) -> Result<()> {
    let (pci, address) = (t.pci(card), t.guest.pci_address(card));
    for (port, shown) in (1..).zip(types) {
        // A sensing port says `auto (eth)`.
        let (kind, layer) = match shown.contains("eth") {
            true => ("eth", "Ethernet"),
            false => ("ib", "InfiniBand"),
        };
        t.until(&format!(
            "grep -sx {layer} {pci}/infiniband/*/ports/{port}/link_layer &&
            devlink port show pci/{address}/{port} | grep 'type {kind} '"
        ))
        .with_context(|| format!("port {port} is not {shown}"))?;
        let file = t.busybox(&format!("cat {pci}/mlx4_port{port}"))?;
        ensure!(
            file.trim() == *shown,
            "mlx4_port{port} has {file:?}, not {shown}"
        );
    }
    let interfaces = t.sh(&format!("cat {pci}/net/*/type 2>/dev/null || true"))?;
    let count = interfaces.lines().filter(|&kind| kind == "1").count();
    let wanted = types.iter().filter(|shown| shown.contains("eth")).count();
    ensure!(count == wanted, "{count} Ethernet interfaces, not {wanted}");
    Ok(())
}

fn by_sysfs(t: &Session<'_>, card: usize, port: u8, kind: &str) -> String {
    format!("echo {kind} >{}/mlx4_port{port}", t.pci(card))
}

fn by_devlink(t: &Session<'_>, card: usize, port: u8, kind: &str) -> String {
    let address = t.guest.pci_address(card);
    format!("devlink port set pci/{address}/{port} type {kind}")
}

/// The peer has the subnet manager, as a change of type takes our device away.
fn both_networks(t: &mut Session<'_>) -> Result<()> {
    let ipoib = |t: &mut Session<'_>, host: u8| {
        t.sh(&format!(
            "modprobe ib_ipoib; ip address replace 10.0.9.{host}/24 dev ib0; ip link set ib0 up"
        ))
    };
    if !lan::exists(t.peer(), "ib0") {
        t.peer().guest.start_sm(&[])?;
        ipoib(t.peer(), 2)?;
    }
    lan::connect(t, 2)?;
    ipoib(t, 1)?;
    t.peer().sh("ip neighbour flush all")?;
    ping(t, IPOIB_PEER, 2016)?;
    ping(t, PEER, 1472)
}

/// A file goes over each network while pings cross the other.
fn at_once(t: &mut Session<'_>) -> Result<()> {
    both_networks(t)?;
    expect_types(t, 0, &["ib", "eth"])?;
    for (link, address, other) in [("lan0", PEER, IPOIB_PEER), ("ib0", IPOIB_PEER, PEER)] {
        let pings = t.spawn(&lan::pings(40, other));
        let before = t.busybox(&format!("cat /sys/class/net/{link}/statistics/rx_bytes"))?;
        lan::echo(t, address, 4)?;
        t.sh(&format!(
            "(($(</sys/class/net/{link}/statistics/rx_bytes) > {} + (4 << 20)))",
            before.trim()
        ))?;
        lan::all_answered(&t.join(&pings, "ping")?, 40)?;
    }
    Ok(())
}

/// Port 2 changes its type `count` times, by sysfs and by devlink in turn, and with no reset.
fn changes(t: &mut Session<'_>, count: usize) -> Result<()> {
    both_networks(t)?;
    let before = t.stats(0)?;
    for change in 0..count {
        let kind = ["ib", "eth"][change % 2];
        let way = [by_sysfs, by_devlink, by_devlink, by_sysfs][change % 4];
        t.sh(&way(t, 0, 2, kind))?;
        expect_types(t, 0, &["ib", kind])?;
        if kind == "eth" {
            lan::join(t, 2, 1)?;
            ping(t, PEER, 56)?;
        }
    }
    both_networks(t)?;
    let after = t.stats(0)?;
    ensure!(after.resets == before.resets, "the card was reset");
    for kind in ["qp", "cq", "mpt"] {
        let counts = [&before, &after].map(|stats| stats.objects[kind]);
        ensure!(
            counts[0] == counts[1],
            "the count of {kind} went {counts:?}"
        );
    }
    Ok(())
}

fn parameter(t: &mut Session<'_>) -> Result<()> {
    for (card, array, types) in [
        (0, "1,1", &["ib", "ib"][..]),
        (0, "2,2", &["eth", "eth"]),
        (0, "2,1", &["eth", "ib"]),
        // One value stands for both ports.
        (0, "2", &["eth", "eth"]),
        (3, "2", &["eth"]),
    ] {
        let parameters = format!("port_type_array={array}");
        t.with_card(card, &parameters, |t| expect_types(t, card, types))
            .context(parameters)?;
    }
    Ok(())
}

/// A port with one type keeps it, whatever is asked.
fn refusals(t: &mut Session<'_>) -> Result<()> {
    const CARD: usize = 2;
    let types = vec!["eth"; t.guest.cards()[CARD].ports.into()];
    t.with_card(CARD, "port_type_array=1,1", |t| {
        expect_types(t, CARD, &types)?;
        for (change, error) in [
            (by_sysfs(t, CARD, 1, "ib"), "not supported"),
            (by_sysfs(t, CARD, 1, "auto"), "not supported"),
            (by_devlink(t, CARD, 1, "ib"), "not supported"),
            (by_sysfs(t, CARD, 1, "ethernet"), "Invalid argument"),
            (by_sysfs(t, CARD, 1, ""), "Invalid argument"),
        ] {
            has(&t.attempt(&change)?.stderr, &[error]).context(change)?;
        }
        expect_types(t, CARD, &types)
    })
}

/// What the port senses overrides the parameter. It follows its cable until it is given a type.
fn sensing(t: &mut Session<'_>) -> Result<()> {
    const CARD: usize = 1;
    let plug = |t: &mut Session<'_>, port: u8, kind: &str| {
        t.sh(&format!("hcactl --card {CARD} cable {port} {kind}"))
    };
    plug(t, 1, "ib")?;
    plug(t, 2, "eth")?;
    t.with_card(CARD, "port_type_array=2,1", |t| {
        expect_types(t, CARD, &["auto (ib)", "auto (eth)"])?;
        plug(t, 2, "ib")?;
        expect_types(t, CARD, &["auto (ib)", "auto (ib)"])?;
        t.sh(&by_sysfs(t, CARD, 2, "ib"))?;
        plug(t, 2, "eth")?;
        plug(t, 1, "eth")?;
        expect_types(t, CARD, &["auto (eth)", "ib"])?;
        t.sh(&by_devlink(t, CARD, 2, "auto"))?;
        expect_types(t, CARD, &["auto (eth)", "auto (eth)"])
    })
}

/// A type that was set lasts through a recovery.
fn remembered(t: &mut Session<'_>) -> Result<()> {
    t.with_card(0, "", |t| {
        t.sh(&by_sysfs(t, 0, 1, "eth"))?;
        expect_types(t, 0, &["eth", "eth"])?;
        super::stopping::kill_and_restart(t, 0)?;
        expect_types(t, 0, &["eth", "eth"])
    })
}

pub fn suites() -> [Suite; 2] {
    let mut running = Suite::in_guest("port-types", lan::machine(&[VPI], Some(VPI)));
    running.add(format!("at-once/{VPI}"), at_once);
    running.add(format!("two-changes/{VPI}"), |t| changes(t, 2));
    running
        .add(format!("ten-changes/{VPI}"), |t| changes(t, 10))
        .tier(Tier::OneIn(3));

    let mut choosing = Suite::in_guest("port-types", lan::machine(&CHOOSING, None));
    choosing.add("parameter", parameter).tier(Tier::OneIn(2));
    choosing.add("refusals", refusals);
    choosing.add("sensing", sensing);
    choosing.add("remembered", remembered).rust_only();
    [running.sampled(12, 3), choosing.sampled(12, 3)]
}
