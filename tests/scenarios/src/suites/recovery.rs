// SPDX-License-Identifier: GPL-2.0

//! A card dies, or is taken away, under RC and IPoIB traffic. Card 0 is the victim. Card 1 is its
//! peer, and has the subnet manager.

use super::debug::{debug_machine, no_leaks};
use super::stopping::restart;
use super::verbs::{start_traffic, verbs_test};
use crate::check::{find, has};
use crate::session::Session;
use crate::suite::{Stage, Suite, Tier};
use anyhow::{ensure, Result};
use vm::Family;

const IPOIB_CONNECT: &str = include_str!("../../guest/ipoib-connect");
const SA_QUERY: &str = include_str!("../../guest/sa-query");

/// The size of IPoIB's receive queues. In connected mode a buffer has 16 pages, which the sanitizers
/// track one by one.
const RECEIVES: u32 = 16;

/// Has the peer manage the subnet.
fn prepare(t: &mut Session<'_>) -> Result<()> {
    if t.busybox("[ -e /run/opensm.pid ]").is_err() {
        let peer = t.device(1)?;
        let guid = find(&t.sh(&format!("ibstat {peer} 1"))?, r"^Port GUID: (\w+)")?.to_owned();
        t.guest.start_sm(&["--guid", &guid])?;
        t.sh(&format!("modprobe ib_ipoib recv_queue_size={RECEIVES}; echo 1 >/proc/sys/net/ipv4/conf/all/accept_local"))?;
    }
    t.guest.wait_until_active()
}

/// Bound to the victim's link, a ping to the peer's address crosses the fabric.
const PING: &str = "ping -I $(</tmp/link) -s 3000 10.0.0.2";

/// Connects the cards' IPoIB links.
fn connect(t: &mut Session<'_>) -> Result<()> {
    prepare(t)?;
    for card in [1, 0] {
        let (pci, address) = (t.pci(card), format!("10.0.0.{}", card + 1));
        t.script(IPOIB_CONNECT, &[&pci, &address])?;
    }
    t.until(&format!("{PING} -c 1 -W 3")).map(drop)
}

/// Runs `take_away` while the victim sends. The program's messages must have arrived, and its
/// later calls must fail.
fn under_traffic(
    t: &mut Session<'_>,
    take_away: impl FnOnce(&mut Session<'_>) -> Result<()>,
) -> Result<()> {
    connect(t)?;
    let pinger = t.spawn(&format!("exec {PING} -q -i 0.05"));
    let sender = start_traffic(t, "until-removed", 0, 1)?;
    take_away(t)?;
    t.busybox(": >/tmp/removed")?;
    pinger.kill();
    has(
        &t.join(&sender, "until-removed")?,
        &["messages arrived whole"],
    )
}

fn fault(t: &mut Session<'_>, spec: &str) -> Result<()> {
    t.guest.model.fault(0, spec)
}

fn catastrophe(t: &mut Session<'_>) -> Result<()> {
    under_traffic(t, |t| restart(t, 0, |t| fault(t, "catastrophic")))?;
    let buffer = match t.family(0) {
        Family::Mlx5 => "error buffer: .*80000000 0001",
        _ => "error buffer: 00000001 0",
    };
    has(&t.log()?, &["catastrophic error; resetting", buffer])
}

fn unbind(t: &mut Session<'_>) -> Result<()> {
    under_traffic(t, |t| t.unbind(0))?;
    t.bind(t.driver, 0, "")
}

/// IPoIB waits five seconds for a lost send before it closes the connection, and does so in the
/// background. Its queues must outlast that.
fn slow_disconnect(t: &mut Session<'_>) -> Result<()> {
    connect(t)?;
    // No datagram must be lost, or the removal itself would wait as long.
    t.sh(&format!(
        "link=$(</tmp/link); echo 1 >/proc/sys/net/ipv6/conf/$link/disable_ipv6
        ip neighbour change 10.0.0.2 dev $link nud permanent; {PING} -c 3"
    ))?;
    fault(t, "drop-doorbells")?;
    t.attempt(&format!("{PING} -c 1 -W 1"))?;
    fault(t, "clear")?;
    t.unbind(0)?;
    has(&t.log()?, &[r"\d+ sends not completed"])?;
    t.bind(t.driver, 0, "")
}

fn time_out(t: &mut Session<'_>) -> Result<()> {
    let (timeout, device) = (
        "/sys/module/ib_rhca/parameters/cmd_timeout_ms",
        t.device(0)?,
    );
    let query = match t.family(0) {
        Family::Mlx5 => "QUERY_HCA_VPORT_CONTEXT",
        _ => "MAD_IFC",
    };
    let hang = |t: &mut Session<'_>| {
        fault(t, &format!("hang:{query}#all"))?;
        t.sh(&format!("echo 3000 >{timeout}"))?;
        t.until_logged(&format!("{query} failed: timed out; resetting"), |t| {
            t.spawn(&format!("cat /sys/class/infiniband/{device}/ports/1/state"));
            Ok(())
        })?;
        fault(t, "clear")?;
        t.sh(&format!("echo 60000 >{timeout}")).map(drop)
    };
    under_traffic(t, |t| restart(t, 0, hang))
}

/// Tavor flushes a run of requests with one entry. IPoIB complains if it does not get all back.
fn kernel_flush(t: &mut Session<'_>) -> Result<()> {
    connect(t)?;
    // In connected mode IPoIB counts a send when it completes, even with an error.
    let completed = |t: &mut Session<'_>| -> Result<u64> {
        Ok(
            t.sh("cat /sys/class/net/$(</tmp/link)/statistics/tx_bytes")?
                .trim()
                .parse()?,
        )
    };
    // Otherwise the pings might wait for their neighbour, and never be posted.
    t.sh("ip neighbour change 10.0.0.2 dev $(</tmp/link) nud permanent")?;
    t.sh("hcactl --card 1 link 1 down")?;
    let before = completed(t)?;
    t.attempt(&format!("{PING} -c 20 -l 20 -W 1"))?;
    t.sh("link=$(</tmp/link); ip link set $link down; ip link set $link up; hcactl --card 1 link 1 up")?;
    // The subnet manager does not notice that its own link is back.
    t.sh("kill -HUP $(</run/opensm.pid)")?;
    let log = t.log()?;
    ensure!(
        !log.contains("not completed") && !log.contains("dropped a completion"),
        "requests were lost"
    );
    let bytes = completed(t)? - before;
    ensure!(
        bytes > 2 * 3000,
        "no run of sends was flushed, but {bytes} bytes"
    );
    Ok(())
}

/// The administrator's name for the device lasts too.
fn renamed(t: &mut Session<'_>) -> Result<()> {
    let device = t.device(0)?;
    t.sh(&format!("rdma dev set {device} name ibp1s0"))?;
    restart(t, 0, |t| fault(t, "catastrophic"))?;
    t.sh(&format!("rdma dev set ibp1s0 name {device}"))
        .map(drop)
}

fn overrun_then_death(t: &mut Session<'_>) -> Result<()> {
    prepare(t)?;
    verbs_test(t, "cq-overrun", 0, 0)?;
    restart(t, 0, |t| fault(t, "catastrophic"))?;
    has(
        &t.log()?,
        &["CQ overrun(?s:.*)catastrophic error(?s:.*)restarting the card"],
    )
}

fn vanishes_during_unbind(t: &mut Session<'_>) -> Result<()> {
    under_traffic(t, |t| {
        fault(t, "vanish")?;
        t.sh(&format!(
            "echo {} >{}/driver/unbind",
            t.guest.pci_address(0),
            t.pci(0)
        ))
        .map(drop)
    })?;
    fault(t, "clear")?;
    t.bind(t.driver, 0, "")
}

fn pci_removal(t: &mut Session<'_>) -> Result<()> {
    under_traffic(t, |t| {
        t.sh(&format!("echo 1 >{}/remove", t.pci(0))).map(drop)
    })?;
    t.sh("echo 0 >/sys/bus/pci/drivers_autoprobe; echo 1 >/sys/bus/pci/rescan")?;
    t.bind(t.driver, 0, "")
}

/// The root port reports a fatal error, and its bus is reset.
fn pci_error(t: &mut Session<'_>) -> Result<()> {
    // struct aer_error_inj: bus, slot, function, then a malformed TLP.
    let inject = format!(
        "modprobe aer_inject; port=$(basename $(realpath {}/..))
        python3 -c \"import struct, sys; sys.stdout.buffer.write(struct.pack('3B7I', 0, 0x${{port:8:2}}, 0, 1 << 18, *[0] * 6))\" >/dev/aer_inject",
        t.pci(0)
    );
    under_traffic(t, |t| restart(t, 0, |t| t.sh(&inject).map(drop)))?;
    has(&t.log()?, &["the PCI bus reports an error"])
}

/// Ends with the driver bound again, and its count of restarts at 0.
fn stays_down(t: &mut Session<'_>, faults: &[&str], line: &str) -> Result<()> {
    t.until_logged(line, |t| faults.iter().try_for_each(|spec| fault(t, spec)))?;
    revive(t)
}

fn revive(t: &mut Session<'_>) -> Result<()> {
    let answer = t.attempt(&format!("cat {}/infiniband/*/ports/1/state", t.pci(0)))?;
    ensure!(
        answer.status != 0 || answer.stdout.contains("DOWN"),
        "the dead card answered"
    );
    fault(t, "clear")?;
    t.unbind(0)?;
    t.bind(t.driver, 0, "")
}

fn turned_off(t: &mut Session<'_>) -> Result<()> {
    let switch = "/sys/module/ib_rhca/parameters/internal_err_reset";
    connect(t)?;
    t.sh(&format!("echo 0 >{switch}"))?;
    let result = t.until_logged("the card stays stopped", |t| fault(t, "catastrophic"));
    let stopped = result
        .and_then(|()| repeats_no_mad(t))
        .and_then(|()| keeps_receives(t));
    let revived = revive(t);
    t.sh(&format!("echo 1 >{switch}"))?;
    stopped.and(revived)
}

/// If IPoIB had no receives to wait for when its link goes down, it would not collect its last
/// sends, and later free a queue pair after its domain.
fn keeps_receives(t: &mut Session<'_>) -> Result<()> {
    let count = format!(
        "grep -c '{} .*DMA_FROM_DEVICE' /sys/kernel/debug/dma-api/dump",
        t.guest.pci_address(0)
    );
    let returned = t.sh(&format!(
        "before=$({count}); ip link set $(</tmp/link) down; echo $((before - $({count})))"
    ))?;
    has(&returned, &[&format!("^{RECEIVES}$")])
}

/// QP1 takes a request and refuses to repeat it. Were it refused at once, the CM would not tell its
/// users that their connections have ended; were it repeated, they would wait for minutes.
fn repeats_no_mad(t: &mut Session<'_>) -> Result<()> {
    let status = t.script(SA_QUERY, &[&t.pci(0)])?;
    has(&status, &["timed out"])
}

/// As many deaths as one binding survives. Then the card must have given all memory back.
fn five(t: &mut Session<'_>) -> Result<()> {
    t.unbind(0)?;
    t.bind(t.driver, 0, "")?;
    (0..5).try_for_each(|_| catastrophe(t))?;
    unbind(t)
}

fn fifty(t: &mut Session<'_>) -> Result<()> {
    (1..=50).try_for_each(|round| t.part(round, |t| catastrophe(t).and_then(|()| unbind(t))))
}

type Case = fn(&mut Session<'_>) -> Result<()>;

/// Each of the driver's bindings gets five restarts, so the order matters.
const CASES: [(&str, Tier, Case); 15] = [
    ("catastrophe", Tier::Always, catastrophe),
    ("time-out", Tier::OneIn(8), time_out),
    ("kernel-flush", Tier::OneIn(8), kernel_flush),
    ("renamed", Tier::OneIn(8), renamed),
    ("overrun-then-death", Tier::OneIn(8), overrun_then_death),
    ("unbind", Tier::Always, unbind),
    ("slow-disconnect", Tier::OneIn(8), slow_disconnect),
    (
        "vanishes-during-unbind",
        Tier::OneIn(8),
        vanishes_during_unbind,
    ),
    ("pci-removal", Tier::OneIn(8), pci_removal),
    ("pci-error", Tier::OneIn(8), pci_error),
    ("turned-off", Tier::OneIn(8), turned_off),
    ("dead-reset", Tier::OneIn(8), |t| {
        stays_down(
            t,
            &["dead-reset", "catastrophic"],
            "giving up after 5 restarts",
        )
    }),
    ("keeps-dying", Tier::OneIn(8), |t| {
        stays_down(
            t,
            &["fail:INIT_HCA#all", "catastrophic"],
            "giving up after 5 restarts",
        )
    }),
    ("five", Tier::Soak, five),
    ("fifty", Tier::Soak, fifty),
];

pub fn suite(name: &'static str) -> Suite {
    let mut suite = Suite::in_guest("recovery", debug_machine(&[name, "sinai"], Stage::Loaded));
    // Only a root port takes an injected error, and Tavor is behind a PCI bridge.
    for (case, tier, body) in CASES
        .into_iter()
        .filter(|case| (case.0, name) != ("pci-error", "tavor"))
    {
        suite
            .add(format!("{case}/{name}"), body)
            .tier(tier)
            .rust_only();
    }
    suite.add(format!("leaks/{name}"), no_leaks).checks_leaks();
    suite.sampled(1, if name == "connectx3" { 1 } else { 12 })
}
