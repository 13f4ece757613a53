// SPDX-License-Identifier: GPL-2.0

//! Which frames a port admits, and the interfaces that depend on it: VLANs, bridges and bonds.

use super::traffic::with_other_card;
use super::SECOND;
use crate::check::has;
use crate::lan::{self, add_vlan, echo, ping, undoing, with_vlan, OWN, PEER, VLAN_PEER};
use crate::session::Session;
use anyhow::{ensure, Context, Result};

/// Addresses that no interface has.
const STRANGER: &str = "02:00:00:00:00:77";
const GROUP: &str = "01:00:5e:01:02:03";

/// How many frames a probe has, and the bytes of each. The neighbours' own frames are far shorter.
const PROBES: u64 = 8;
const PROBE_SIZE: u64 = 1400;

/// Sends frames to `mac` from the peer's interface `from`, and says whether the card passed them to
/// `link`. The switch has not learnt that address, so it floods them.
fn admits(t: &mut Session<'_>, link: &str, from: &str, mac: &str) -> Result<bool> {
    let received = |t: &mut Session<'_>| -> Result<u64> {
        let text = t.busybox(&format!("cat /sys/class/net/{link}/statistics/rx_bytes"))?;
        Ok(text.trim().parse()?)
    };
    let before = received(t)?;
    // The last ping follows the probes through the card.
    t.peer().sh(&format!(
        "ip route replace 10.9.9.9 dev {from}; ip neighbour replace 10.9.9.9 lladdr {mac} dev {from}
        for _ in {{1..{PROBES}}}; do printf %{PROBE_SIZE}s >/dev/udp/10.9.9.9/9; done
        ping -c 1 -w 60 {}",
        if link == "lan0" { OWN } else { "10.0.1.1" }
    ))?;
    Ok(received(t)? - before > PROBES * PROBE_SIZE / 2)
}

/// Runs `change`, after which the card must come to admit frames for `mac`, or to refuse them.
/// A driver sets its filters in the background.
fn expect(t: &mut Session<'_>, link: &str, change: &str, mac: &str, admitted: bool) -> Result<()> {
    expect_from(t, link, change, ("lan0", mac), admitted)
}

fn expect_from(
    t: &mut Session<'_>,
    link: &str,
    change: &str,
    (from, mac): (&str, &str),
    admitted: bool,
) -> Result<()> {
    t.sh(change)?;
    let start = std::time::Instant::now();
    while admits(t, link, from, mac)? != admitted {
        ensure!(
            start.elapsed().as_secs() < 20,
            "after `{change}`, frames from {from} to {mac} are {}",
            if admitted { "refused" } else { "admitted" }
        );
    }
    Ok(())
}

pub fn unicast(t: &mut Session<'_>, link: &str) -> Result<()> {
    for (change, admitted) in [
        ("true".into(), false),
        (format!("bridge fdb add {STRANGER} dev {link} self"), true),
        (format!("bridge fdb del {STRANGER} dev {link} self"), false),
        (format!("ip link set {link} promisc on"), true),
        (format!("ip link set {link} promisc off"), false),
    ] {
        expect(t, link, &change, STRANGER, admitted)?;
    }
    // With more addresses than the port's table holds, the last must still get its frames.
    let many = |verb| {
        format!("printf 'fdb {verb} 02:00:00:00:01:%02x dev {link} self\\n' {{0..139}} | bridge -batch -")
    };
    expect(t, link, &many("add"), "02:00:00:00:01:8b", true)?;
    expect(t, link, &many("del"), "02:00:00:00:01:8b", false)
}

pub fn multicast(t: &mut Session<'_>, link: &str) -> Result<()> {
    for (change, admitted) in [
        ("true".into(), false),
        (format!("ip maddress add {GROUP} dev {link}"), true),
        (format!("ip maddress del {GROUP} dev {link}"), false),
        (format!("ip link set {link} allmulticast on"), true),
        (format!("ip link set {link} allmulticast off"), false),
        (format!("ip link set {link} promisc on"), true),
        (format!("ip link set {link} promisc off"), false),
    ] {
        expect(t, link, &change, GROUP, admitted)?;
    }
    Ok(())
}

pub fn without_b0(t: &mut Session<'_>, card: usize) -> Result<()> {
    with_other_card(t, (card, 1), |t| {
        unicast(t, "lan1")?;
        multicast(t, "lan1")
    })
}

pub fn vlan(t: &mut Session<'_>) -> Result<()> {
    with_vlan(t, |t| {
        ping(t, VLAN_PEER, 1472)?;
        echo(t, VLAN_PEER, 2)
    })?;
    // The last VLAN is at the other end of the filter.
    t.peer().sh(&add_vlan(4094, 2))?;
    let filtered = |t: &mut Session<'_>| {
        let mac = t.sh("cat /sys/class/net/lan0/address")?;
        let probe = ("vlan4094", mac.trim());
        expect_from(t, "lan0", "true", probe, false)?;
        expect_from(t, "lan0", &add_vlan(4094, 1), probe, true)?;
        expect_from(t, "lan0", "ip link delete vlan4094", probe, false)
    };
    undoing(t, filtered, |t| {
        t.peer().sh("ip link delete vlan4094").map(drop)
    })?;
    lan::no_bad_checksums(t)
}

pub fn new_address(t: &mut Session<'_>) -> Result<()> {
    let old = t.sh("cat /sys/class/net/lan0/address")?;
    let set = |t: &mut Session<'_>, mac: &str| {
        t.sh(&format!("ip link set lan0 address {mac}"))?;
        t.peer().sh("ip neighbour flush dev lan0")?;
        ping(t.peer(), OWN, 56)?;
        has(&t.peer().sh(&format!("ip neighbour show {OWN}"))?, &[mac])
    };
    let changed = |t: &mut Session<'_>| {
        set(t, "02:00:00:00:00:55")?;
        expect(t, "lan0", "true", old.trim(), false)
    };
    undoing(t, changed, |t| set(t, old.trim()))
}

/// Puts `lan0` back as the other scenarios expect it.
fn rejoin(t: &mut Session<'_>, master: &str) -> Result<()> {
    t.sh(&format!("ip link delete {master}"))?;
    lan::join(t, 1, 1)?;
    t.peer().sh("ip neighbour flush dev lan0")?;
    ping(t, PEER, 56)
}

/// The bridge has a MAC address of its own, and a host behind it has another.
pub fn bridge(t: &mut Session<'_>) -> Result<()> {
    let bridged = |t: &mut Session<'_>| {
        t.sh(&format!(
            "ip address flush dev lan0; ip netns add inner
            ip link add br0 address 02:00:00:00:00:88 up type bridge; ip link set lan0 master br0
            ip link add outer up master br0 type veth peer name inner netns inner
            ip address add {OWN}/24 dev br0
            ip -n inner address add 10.0.0.3/24 dev inner; ip -n inner link set inner up"
        ))?;
        ping(t, PEER, 1472)?;
        ping(t.peer(), "10.0.0.3", 1472)?;
        echo(t, PEER, 2)
    };
    undoing(t, bridged, |t| {
        t.sh("ip netns delete inner")?;
        rejoin(t, "br0")
    })
}

/// The bond loses one card's cable, and then the other's.
pub fn bond(t: &mut Session<'_>) -> Result<()> {
    let bonded = |t: &mut Session<'_>| {
        lan::ensure_bound(t, SECOND)?;
        lan::up(t, (SECOND, 1), "lan1", &[])?;
        t.sh(&format!(
            "ip address flush dev lan0; ip link add bond type bond mode active-backup miimon 100
            for link in lan0 lan1; do ip link set $link down; ip link set $link master bond; done
            ip address add {OWN}/24 dev bond; ip link set bond up"
        ))?;
        for (card, other) in [(0, "lan1"), (SECOND, "lan0")] {
            ping(t, PEER, 56)?;
            t.until(&format!(
                "grep up /sys/class/net/{other}/bonding_slave/mii_status"
            ))?;
            let failed_over = |t: &mut Session<'_>| {
                t.sh(&format!("hcactl --card {card} link 1 down"))?;
                t.until(&format!(
                    "grep {other} /sys/class/net/bond/bonding/active_slave"
                ))?;
                ping(t.peer(), OWN, 1472)?;
                echo(t, PEER, 1)
            };
            let plug = |t: &mut Session<'_>| t.sh(&format!("hcactl --card {card} link 1 up"));
            undoing(t, failed_over, |t| plug(t).map(drop))
                .with_context(|| format!("failing over to {other}"))?;
        }
        Ok(())
    };
    undoing(t, bonded, |t| {
        let rejoined = rejoin(t, "bond");
        t.unbind(SECOND).and(rejoined)
    })
}
