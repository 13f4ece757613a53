// SPDX-License-Identifier: GPL-2.0

//! Traffic between the guests, with and without each offload.

use super::MLX5;
use crate::check::{has, lacks};
use crate::lan::{self, counted, echo, on_both, ping, undoing, Counters};
use crate::lan::{with_vlan, OWN, OWN6, PEER, PEER6, VLAN_PEER};
use crate::session::Session;
use anyhow::{ensure, Context, Result};
use std::sync::atomic::{AtomicU16, Ordering};

const GENEVE_END: &str = include_str!("../../../guest/geneve-end");

fn with_mtu(
    t: &mut Session<'_>,
    mtu: u32,
    body: impl FnOnce(&mut Session<'_>) -> Result<()>,
) -> Result<()> {
    let set = |t: &mut Session<'_>, mtu| {
        on_both(t, &format!("ip link set lan0 mtu {mtu}"))?;
        ping(t, PEER, mtu - 28)?;
        ping(t, PEER6, mtu - 48)
    };
    undoing(t, |t| set(t, mtu).and_then(|()| body(t)), |t| set(t, 1500))
}

/// The sizes are on both sides of the limits of a short frame, an inline WQE and a page.
pub fn pings(t: &mut Session<'_>) -> Result<()> {
    with_mtu(t, 9000, |t| {
        let text = t.sh(&format!(
            "for size in 0 2 3 18 19 62 63 214 215 1472 2006 2007 4054 4055 8150 8151 8972; do
                ping -c 1 -W 20 -M do -p 0123456789abcd -s $size {PEER}; done"
        ))?;
        lacks(&text, "wrong data|BAD CHECKSUM|truncated")?;
        ping(t.peer(), OWN, 8972)?;
        ping(t.peer(), OWN6, 8952)
    })
}

/// A second of iperf3 in both directions at once. Data must arrive at both ends.
fn iperf_run(t: &mut Session<'_>, address: &str, options: &str) -> Result<()> {
    static NEXT_PORT: AtomicU16 = AtomicU16::new(5201);
    let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
    let server = format!("iperf3 --server --one-off --port {port} >/dev/null");
    let client =
        format!("iperf3 --client {address} --port {port} --time 1 --bidir --json {options}");
    let text = lan::across(t, &server, &lan::tcp_listener(port), &client)?;
    let report: serde_json::Value = serde_json::from_str(&text)?;
    for sum in ["sum_received", "sum_received_bidir_reverse"] {
        let sum = &report["end"][sum];
        ensure!(
            sum["bytes"].as_u64() > Some(0),
            "`{client}` moved nothing: {sum} {}",
            report["error"]
        );
    }
    Ok(())
}

pub fn iperf(t: &mut Session<'_>, mtu: u32) -> Result<()> {
    with_mtu(t, mtu, |t| {
        for address in [PEER, PEER6] {
            iperf_run(t, address, "")?;
            iperf_run(
                t,
                address,
                &format!("--udp --bitrate 10M --length {}", mtu - 48),
            )?;
        }
        lan::no_bad_checksums(t)
    })
}

pub fn file(t: &mut Session<'_>) -> Result<()> {
    echo(t, PEER, 64)?;
    lan::no_bad_checksums(t)
}

/// Each feature's name for `ethtool -K` and for `-k`, and the counter that stands still without it.
const OFFLOADS: [(&str, &str, Option<&str>); 8] = [
    ("tx", "tx-checksumming", Some("tx_chksum_offload")),
    ("sg", "scatter-gather", Some("tso_packets")),
    ("tso", "tcp-segmentation-offload", Some("tso_packets")),
    ("gro", "generic-receive-offload", None),
    ("rxvlan", "rx-vlan-offload", None),
    ("txvlan", "tx-vlan-offload", None),
    ("rxhash", "receive-hashing", None),
    ("rx", "rx-checksumming", Some("rx_csum_good")),
];

pub fn offloads(t: &mut Session<'_>) -> Result<()> {
    for address in [PEER, PEER6] {
        let before = Counters::of_stack(t)?;
        let counts = counted(t, "lan0", |t| echo(t, address, 2))?;
        counts.expect("rx_csum_good tx_chksum_offload tso_packets", 1..)?;
        let merged = Counters::of_stack(t)?.since(&before);
        let received = merged.get("IpInReceives")? + merged.get("Ip6InReceives")?;
        counts
            .expect("rx_packets", received + 20..)
            .context("GRO")?;
    }
    with_vlan(t, |t| {
        for (option, name, counter) in OFFLOADS {
            let set = |t: &mut Session<'_>, state| {
                let text = t.sh(&format!(
                    "ethtool -K lan0 {option} {state}; ethtool -k lan0"
                ))?;
                has(&text, &[&format!("^{name}: {state}")])
            };
            let without = |t: &mut Session<'_>| {
                set(t, "off")?;
                let counts = counted(t, "lan0", |t| echo(t, VLAN_PEER, 1))?;
                counter.map_or(Ok(()), |counter| counts.expect(counter, 0..=0))
            };
            undoing(t, without, |t| set(t, "on")).context(format!("{option} off"))?;
        }
        Ok(())
    })?;
    lan::no_bad_checksums(t)
}

/// Many flows use both receive queues and both send queues, and one flow keeps to one queue.
pub fn queues(t: &mut Session<'_>) -> Result<()> {
    // Each redirection is a new socket, with a port of its own.
    let flows = |address| format!("for _ in {{1..30}}; do echo >/dev/udp/{address}/9; done");
    for (own, peer) in [(OWN, PEER), (OWN6, PEER6)] {
        ping(t, peer, 56)?;
        let counts = counted(t, "lan0", |t| {
            t.peer().sh(&flows(own))?;
            for cpu in 0..2 {
                t.sh(&format!("taskset -cp {cpu} $$; {}", flows(peer)))?;
            }
            Ok(())
        })?;
        counts.expect("rx0_packets rx1_packets tx0_packets tx1_packets", 3..)?;
    }
    let counts = counted(t, "lan0", |t| echo(t, PEER, 1))?;
    let queues = [counts.get("rx0_packets")?, counts.get("rx1_packets")?];
    ensure!(
        queues[0].min(queues[1]) < 20,
        "one flow's packets were spread as {queues:?}"
    );
    Ok(())
}

/// The counters agree with a known amount of traffic, but for a few frames of the neighbours' own.
pub fn statistics(t: &mut Session<'_>) -> Result<()> {
    let (pings, frame) = (50, 1042);
    let counts = counted(t, "lan0", |t| {
        t.sh(&format!("ping -qA -c {pings} -w 60 -s 1000 {PEER}"))
            .map(drop)
    })?;
    counts.expect("rx_packets tx_packets", pings..pings + 20)?;
    counts.expect("rx_bytes tx_bytes", pings * frame..(pings + 20) * frame)?;
    counts.expect("rx_errors tx_errors rx_dropped tx_dropped", 0..=0)?;
    // Only a driver that reports its sends to the kernel's byte queue limits moves a limit from 0.
    has(
        &t.sh("cat /sys/class/net/lan0/queues/tx-*/byte_queue_limits/limit")?,
        &["^[1-9]"],
    )?;

    // The port's own counters are read in the background.
    let before = Counters::of_link(t, "lan0")?.get("multicast")?;
    t.peer().sh("ping -q -c 10 -i 0.02 -w 60 ff02::1%lan0")?;
    t.until(&format!(
        "(($(</sys/class/net/lan0/statistics/multicast) >= {before} + 5))"
    ))
    .map(drop)
}

/// Waits until the peer's counter `name` has grown by `count` since `before`, and gives all of them.
fn peer_counts(t: &mut Session<'_>, before: &Counters, name: &str, count: i64) -> Result<Counters> {
    let wanted = before.get(name)? + count;
    t.peer().until(&format!(
        "read -r _ count _ < <(nstat -asz {name} | grep -v '#'); ((count >= {wanted}))"
    ))?;
    Ok(Counters::of_stack(t.peer())?.since(before))
}

pub fn raw_qp(t: &mut Session<'_>) -> Result<()> {
    let (before, device) = (Counters::of_stack(t.peer())?, t.device(0)?);
    t.until(&format!(
        "grep ACTIVE {}/infiniband/*/ports/1/state",
        t.pci(0)
    ))?;
    t.sh(&format!(
        "verbs-test raw-send --device {device} --rounds 30 --seed {}",
        t.seed
    ))?;
    let counts = peer_counts(t, &before, "UdpIgnoredMulti", 30)?;
    counts.expect("UdpIgnoredMulti", 30..=30)?;
    counts.expect("IpInHdrErrors IpExtInTruncatedPkts UdpInErrors", 0..=0)
}

/// Each wrong length costs one of ten pings, and no more.
pub fn wrong_length(t: &mut Session<'_>) -> Result<()> {
    ping(t, PEER, 56)?;
    for length in [0, 13, 9000, u32::MAX] {
        let injected = t.stats(0)?.faults_injected;
        let before = Counters::of_stack(t)?;
        let counts = counted(t, "lan0", |t| {
            t.guest.model.fault(0, &format!("bad-length={length}"))?;
            t.peer().sh(&format!(
                "for _ in {{1..10}}; do echo >/dev/udp/{OWN}/9; done"
            ))?;
            ping(t, PEER, 1472)
        })?;
        ensure!(
            t.stats(0)?.faults_injected > injected,
            "the fault did not strike"
        );
        let arrived = Counters::of_stack(t)?.since(&before);
        counts
            .expect("rx_length_errors", 1..=1)
            .and_then(|()| arrived.expect("UdpNoPorts", 9..=10))
            .with_context(|| format!("with a length of {length}"))?;
    }
    Ok(())
}

/// Runs `body` with another card's port as `lan1`, which has a network of its own with the peer.
pub fn with_other_card(
    t: &mut Session<'_>,
    port: (usize, u8),
    body: impl FnOnce(&mut Session<'_>) -> Result<()>,
) -> Result<()> {
    let connected = |t: &mut Session<'_>| {
        lan::ensure_bound(t, port.0)?;
        lan::up(t, port, "lan1", &["10.0.1.1/24"])?;
        t.peer()
            .sh("ip address replace 10.0.1.2/24 dev lan0; ip neighbour flush dev lan0")?;
        body(t)
    };
    undoing(t, connected, |t| t.unbind(port.0))
}

pub fn other_card(t: &mut Session<'_>, port: (usize, u8)) -> Result<()> {
    with_other_card(t, port, |t| {
        ping(t, "10.0.1.2", 1472)?;
        counted(t, "lan1", |t| echo(t, "10.0.1.2", 4))?.expect("rx_bytes tx_bytes", 4 << 20..)?;
        lan::no_bad_checksums(t)
    })
}

/// The peer's stack takes what an mlx5 card sends with software parsing, and refuses it without.
pub fn tunnel(t: &mut Session<'_>) -> Result<()> {
    t.peer().script(GENEVE_END, &["lan0"])?;
    lan::ensure_bound(t, MLX5)?;
    let program = format!("geneve-send --device {}", t.device(MLX5)?);

    // Nothing listens, so TCP answers each segment that it accepts with a reset.
    let before = Counters::of_stack(t.peer())?;
    t.sh(&program)?;
    let counts = peer_counts(t, &before, "TcpOutRsts", 10)?;
    counts.expect("TcpInSegs TcpOutRsts", 10..=10)?;
    counts.expect("IpInHdrErrors TcpInErrs UdpInErrors", 0..=0)?;

    let before = Counters::of_stack(t.peer())?;
    t.sh(&format!("{program} --offsets none"))?;
    let counts = peer_counts(t, &before, "TcpInCsumErrors", 1)?;
    counts.expect("IpExtInCsumErrors TcpInCsumErrors", 1..=1)?;
    counts.expect("TcpOutRsts", 0..=0)
}
