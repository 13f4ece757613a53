// SPDX-License-Identifier: GPL-2.0

//! What the scenarios of Ethernet ports share: interfaces, their counters, and traffic.

use crate::check::{find, has};
use crate::session::Session;
use crate::suite::{Machine, Stage, ADDRESSES};
use anyhow::{ensure, Context, Result};
use std::collections::BTreeMap;

const ETHERNET_UP: &str = include_str!("../guest/ethernet-up");
pub const ECHO_FILE: &str = include_str!("../guest/echo-file");
const GID_INDEX: &str = include_str!("../guest/gid-index");

/// One set for all these guests, so that they share a root.
pub const PACKAGES: &[&str] = &["ethtool", "linuxptp"];

pub const CONNECTX2: &str = "connectx2-en";
pub const CONNECTX3: &str = "connectx3-en";
pub const PRO: &str = "connectx3-pro-en";
pub const VPI: &str = "connectx3-vpi";

/// The addresses of `lan0` in a guest and in its peer.
pub const OWN: &str = ADDRESSES[0];
pub const PEER: &str = ADDRESSES[1];
pub const VLAN_PEER: &str = "10.0.100.2";
pub const OWN6: &str = "fd00::1";
pub const PEER6: &str = "fd00::2";

/// A guest whose scenarios bind the cards that they need.
pub fn machine(cards: &[&'static str], peer: Option<&'static str>) -> Machine {
    Machine {
        peer,
        packages: PACKAGES,
        ..Machine::new(cards, Stage::Booted)
    }
}

pub fn exists(t: &mut Session<'_>, link: &str) -> bool {
    t.busybox(&format!("[ -e /sys/class/net/{link} ]")).is_ok()
}

/// Gives `card` to the driver, unless it has one.
pub fn ensure_bound(t: &mut Session<'_>, card: usize) -> Result<()> {
    match t.busybox(&format!("[ -e {}/driver ]", t.pci(card))) {
        Ok(_) => Ok(()),
        Err(_) => t.bind(t.driver, card, ""),
    }
}

/// Brings the interface of a card's port up, under the name `link`. The card must be bound.
pub fn up(
    t: &mut Session<'_>,
    (card, port): (usize, u8),
    link: &str,
    addresses: &[&str],
) -> Result<()> {
    let (pci, port) = (t.pci(card), port.to_string());
    t.script(ETHERNET_UP, &[&[&pci, &port, link], addresses].concat())
        .map(drop)
}

/// Makes `port` of the first card `lan0`, with the addresses of `host` 1 or 2.
pub fn join(t: &mut Session<'_>, port: u8, host: u8) -> Result<()> {
    let addresses = [format!("10.0.0.{host}/24"), format!("fd00::{host}/64")];
    up(t, (0, port), "lan0", &[&addresses[0], &addresses[1]])
}

/// Gives both guests their `lan0`, and the peer an echo server, unless they have those.
pub fn connect(t: &mut Session<'_>, port: u8) -> Result<()> {
    if !exists(t.peer(), "lan0") {
        join(t.peer(), port, 2)?;
        t.peer()
            .sh("setsid -f /busybox nc -ll -p 7 -e /usr/bin/cat &>/dev/null </dev/null")?;
        t.peer().until(&tcp_listener(7))?;
    }
    if !exists(t, "lan0") {
        ensure_bound(t, 0)?;
        join(t, port, 1)?;
    }
    Ok(())
}

/// Runs `body`, and then `undo` whatever became of that. Later scenarios use the same guests.
pub fn undoing<T>(
    t: &mut Session<'_>,
    body: impl FnOnce(&mut Session<'_>) -> Result<T>,
    undo: impl FnOnce(&mut Session<'_>) -> Result<()>,
) -> Result<T> {
    let result = body(t);
    let undone = undo(t);
    result.and_then(|value| undone.map(|()| value))
}

pub fn on_both(t: &mut Session<'_>, script: &str) -> Result<()> {
    t.sh(script)?;
    t.peer().sh(script).map(drop)
}

/// The commands that put `host` 1 or 2 on a VLAN.
pub fn add_vlan(id: u32, host: u8) -> String {
    format!(
        "ip link add link lan0 name vlan{id} up type vlan id {id}
        ip address add 10.0.{}.{host}/24 dev vlan{id}",
        id % 256
    )
}

/// Runs `body` with both guests on VLAN 100.
pub fn with_vlan(
    t: &mut Session<'_>,
    body: impl FnOnce(&mut Session<'_>) -> Result<()>,
) -> Result<()> {
    t.sh(&add_vlan(100, 1))?;
    t.peer().sh(&add_vlan(100, 2))?;
    undoing(t, body, |t| on_both(t, "ip link delete vlan100"))
}

/// The command for `count` pings, whose output [`all_answered`] checks. `target` may start with options.
///
/// Without a deadline, ping would give its last requests only twice the longest round trip so far.
pub fn pings(count: u32, target: &str) -> String {
    format!("ping -c {count} -i 0.05 -w 60 {target}")
}

/// With a deadline ping sends until it has enough replies, so these must be to its first requests.
pub fn all_answered(output: &str, count: u32) -> Result<()> {
    (1..=count).try_for_each(|number| has(output, &[&format!("icmp_seq={number} ttl=")]))
}

/// Five pings with `bytes` of data must be answered. `target` may start with options.
pub fn ping(t: &mut Session<'_>, target: &str, bytes: u32) -> Result<()> {
    // The first packets may go while the path is being resolved.
    t.until(&format!("ping -c 1 -W 2 {target}"))?;
    all_answered(&t.sh(&pings(5, &format!("-M do -s {bytes} {target}")))?, 5)
}

/// Runs `server` on the peer, and `client` here once `ready` succeeds there. Returns the output of
/// both.
pub fn across(t: &mut Session<'_>, server: &str, ready: &str, client: &str) -> Result<String> {
    let job = t.peer().spawn(server);
    t.peer().until(ready)?;
    Ok(t.sh(client)? + &t.peer().join(&job, server)?)
}

pub fn tcp_listener(port: u16) -> String {
    format!("ss -Hltn 'sport = {port}' | grep .")
}

/// A file goes to the peer's echo server, and must come back with the same checksum.
pub fn echo(t: &mut Session<'_>, address: &str, mebibytes: u32) -> Result<()> {
    let sums = t.script(ECHO_FILE, &[address, &mebibytes.to_string()])?;
    let sum = find(&sums, &format!(r"^\d+ {}$", mebibytes << 20))?;
    ensure!(sums.lines().eq([sum; 2]), "sent and received:\n{sums}");
    Ok(())
}

/// Counters by name.
pub struct Counters(BTreeMap<String, i64>);

impl Counters {
    /// Takes the lines of `script`'s output that have a name and then a number.
    fn read(t: &mut Session<'_>, script: &str) -> Result<Self> {
        let entry = |line: &str| {
            let mut words = line.split([' ', ':']).filter(|word| !word.is_empty());
            Some((words.next()?.into(), words.next()?.parse().ok()?))
        };
        Ok(Self(t.sh(script)?.lines().filter_map(entry).collect()))
    }

    /// Those of `ethtool -S`, and the standard ones.
    pub fn of_link(t: &mut Session<'_>, link: &str) -> Result<Self> {
        let script = format!("ethtool -S {link}; cd /sys/class/net/{link}/statistics; grep . *");
        Self::read(t, &script)
    }

    /// Those of the kernel's protocols.
    pub fn of_stack(t: &mut Session<'_>) -> Result<Self> {
        Self::read(t, "nstat --ignore --zeros --noupdate")
    }

    pub fn since(mut self, before: &Self) -> Self {
        for (name, count) in &mut self.0 {
            *count -= before.0.get(name).unwrap_or(&0);
        }
        self
    }

    pub fn get(&self, name: &str) -> Result<i64> {
        let count = self.0.get(name).copied();
        count.with_context(|| format!("there is no counter {name}"))
    }

    /// Fails unless each of `names`, which spaces separate, is in `range`.
    pub fn expect(
        &self,
        names: &str,
        range: impl std::ops::RangeBounds<i64> + std::fmt::Debug,
    ) -> Result<()> {
        for name in names.split(' ') {
            let count = self.get(name)?;
            ensure!(range.contains(&count), "{name} is {count}, not {range:?}");
        }
        Ok(())
    }
}

/// What `work` adds to the counters of `link`.
pub fn counted(
    t: &mut Session<'_>,
    link: &str,
    work: impl FnOnce(&mut Session<'_>) -> Result<()>,
) -> Result<Counters> {
    let before = Counters::of_link(t, link)?;
    work(t)?;
    Ok(Counters::of_link(t, link)?.since(&before))
}

/// TCP would hide wrong checksums by sending again. So neither guest may ever have seen one.
pub fn no_bad_checksums(t: &mut Session<'_>) -> Result<()> {
    let errors = "IpInHdrErrors TcpInCsumErrors UdpInCsumErrors Udp6InCsumErrors";
    Counters::of_stack(t)?.expect(errors, 0..=0)?;
    Counters::of_stack(t.peer())?
        .expect(errors, 0..=0)
        .context("on the peer")
}

/// The kinds of address from which a GID is made, as patterns for sysfs's form of it.
pub const LINK_LOCAL: &str = "^fe80";
pub const IPV4: &str = "^(0000:){5}ffff:0a00";
pub const IPV6: &str = "^fd00";

/// Waits for a GID of this RoCE `version` and `kind`, and gives its index. `folder` is a card's or
/// an RDMA device's in sysfs.
pub fn gid_index(t: &mut Session<'_>, folder: &str, version: u8, kind: &str) -> Result<u8> {
    let index = t.script(GID_INDEX, &[folder, &version.to_string(), kind])?;
    Ok(index.trim().parse()?)
}
