// SPDX-License-Identifier: GPL-2.0

//! Two guests at the far ends of a fat tree, under OpenSM, and the faults that can be aimed at it.

use super::host::{command, ends_with, programs, scratch};
use crate::check::{find, has, lacks};
use crate::lan::ping;
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier, ADDRESSES, HOPS, TOPOLOGY};
use anyhow::{ensure, Context, Result};
use regex_lite::Regex;
use serde_json::Value;
use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

const PEER: &str = ADDRESSES[1];
const STOP_SM: &str = "[[ ! -e /run/opensm.pid ]] ||
    { sm=$(</run/opensm.pid); kill $sm; while [[ -e /proc/$sm ]]; do sleep 0.1; done; }";

/// Runs `hcasim topology`, which must end with `status`. Gives all that it prints.
pub fn hcasim_topology(status: u8, arguments: &[&str]) -> Result<String> {
    let mut hcasim = Command::new(programs()?.join("hcasim"));
    let output = ends_with(status, hcasim.arg("topology").args(arguments))?;
    Ok(output.stdout + &output.stderr)
}

fn lid(t: &mut Session<'_>) -> Result<u16> {
    let text = t.sh("echo $(($(cat /sys/class/infiniband/*/ports/1/lid)))")?;
    Ok(text.trim().parse()?)
}

fn topology_file(t: &Session<'_>) -> Result<String> {
    Ok(fs::read_to_string(t.guest.model.dir.path().join(TOPOLOGY))?)
}

/// Runs `hcactl` on the host, for a node.
fn control(t: &Session<'_>, node: &str, arguments: &[&str]) -> Result<String> {
    t.guest
        .model
        .control(&[&["--node", node], arguments].concat())
}

/// The nodes' records, without the LIDs, which are the subnet manager's choice.
fn records(text: &str) -> Result<BTreeSet<String>> {
    let text = Regex::new(r"lid \d+")?.replace_all(text, "lid");
    let records = text.trim_end().split("\n\n").skip(1);
    Ok(records.map(String::from).collect())
}

/// `ibnetdiscover` prints what went in, and the model reads that again.
fn discover(t: &mut Session<'_>) -> Result<()> {
    let found = t.peer().sh("ibnetdiscover --timeout 2000")?;
    let path = t.guest.model.dir.path().join("discovered");
    fs::write(&path, &found)?;
    let again = hcasim_topology(0, &["show", &path.to_string_lossy()])?;
    let given = records(&topology_file(t)?)?;
    ensure!(given.len() > 16, "only {} nodes went in", given.len());
    for text in [found, again] {
        let seen = records(&text)?;
        let differing = Vec::from_iter(given.symmetric_difference(&seen).take(4));
        ensure!(differing.is_empty(), "only one side has {differing:#?}");
    }
    Ok(())
}

/// The links on the way to the peer by `ibtracert`, named as in a capture.
fn route(t: &mut Session<'_>) -> Result<Vec<String>> {
    let (own, peer) = (lid(t)?, lid(t.peer())?);
    let text = t.sh(&format!("ibtracert --timeout 2000 {own} {peer}"))?;
    has(&text, &[&format!("^To ca .* lid {peer}-")])?;
    let mut from = find(&text, r#"^From ca .*"(.*)""#)?.to_owned();
    let hop = Regex::new(r#"(?m)^\[(\d+)\] -> .*\}\[(\d+)\] .*"(.*)""#)?;
    let links = hop.captures_iter(&text).map(|hop| {
        let from = std::mem::replace(&mut from, hop[3].into());
        format!("{from}[{}] -> {}[{}]", &hop[1], &hop[3], &hop[2])
    });
    Ok(links.collect())
}

/// A ping crosses the `length` links that `ibtracert` names.
fn trace(t: &mut Session<'_>, length: usize) -> Result<()> {
    ping(t, PEER, 1400)?;
    let (route, peer) = (route(t)?, lid(t.peer())?);
    let filter = format!("infiniband.lrh.dlid == {peer} && icmp.type == 8 && ip.len == 1428");
    let mut tshark = command(&[
        "tshark",
        "-Tfields",
        "-eframe.interface_name",
        "-Y",
        &filter,
    ]);
    let capture = t.guest.model.dir.path().join(HOPS);
    let captured = ends_with(0, tshark.arg("-r").arg(capture))?.stdout;
    let captured = Vec::from_iter(captured.lines());
    let start = captured.iter().rposition(|hop| hop.starts_with("host0["));
    let last = &captured[start.context("the capture has no ping")?..];
    ensure!(
        route.len() == length && last == route,
        "ibtracert gives {route:#?}, and the capture {last:#?}"
    );
    println!("     {}", route.join(", "));
    Ok(())
}

/// A count of the packets of both guests' cards.
fn packets(t: &Session<'_>, name: &str) -> Result<u64> {
    let cards = t.guest.model.stats()?;
    Ok(cards.iter().map(|card| card.packets[name]).sum())
}

/// `rping` checks each byte that it reads and writes. Its ACK time-out follows the subnet's, which
/// is set to 8.6 s, and OpenSM sweeps only when a trap tells it to.
fn spine_off(t: &mut Session<'_>) -> Result<()> {
    const PINGS: u32 = 400;
    t.sh("printf '%s\\n' 'force_log_flush TRUE' 'subnet_timeout 21' >/tmp/patient.conf")?;
    t.guest
        .start_sm(&["--config", "/tmp/patient.conf", "--sweep", "0"])?;
    ping(t, PEER, 56)?;
    let before = route(t)?.join("\n");
    let spine = find(&before, r"spine\d+")?;
    let rping = format!("rping -a {PEER} -C {PINGS} -S 3000 -V");
    let server = t.peer().spawn(&format!("{rping} -s"));
    t.peer().until("rdma resource show cm_id | grep LISTEN")?;
    let (sent, retries) = (packets(t, "sent")?, packets(t, "retries")?);
    let client = t.spawn(&format!("{rping} -c -v | cut -c -30"));
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(60);
    while packets(t, "sent")? < sent + 200 {
        ensure!(std::time::Instant::now() < deadline, "rping sends nothing");
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    control(t, spine, &["power", "off"])?;

    let pings = t.join(&client, "rping -c")?;
    t.peer().join(&server, "rping -s")?;
    let whole = pings.matches("ping data: rdma-ping-").count();
    ensure!(whole == PINGS as usize, "{whole} pings came back");
    let (after, retries) = (route(t)?.join("\n"), packets(t, "retries")? - retries);
    ensure!(retries > 0, "nothing was sent again");
    let other = find(&after, r"spine\d+")?;
    ensure!(other != spine, "the route is still\n{after}");
    println!("     from {spine} to {other}, with {retries} retries");

    control(t, spine, &["power", "on"])?;
    let active = "iblinkinfo --line --switches-only | grep -c";
    t.until(&format!("{active} 'Active.*\"{spine}\" (' | grep -x 4"))
        .map(drop)
}

/// Each fault is given from the guest, and seen by the stock tools.
fn link_faults(t: &mut Session<'_>) -> Result<()> {
    t.guest.start_sm(&["--sweep", "0"])?;
    t.sh("ibqueryerrors --clear-errors >/dev/null || true")?;
    let link = |host| format!("iblinkinfo --line --switches-only | grep '\"{host}\" ('");
    t.sh("hcactl --node leaf1 degrade 1 --width 1x --speed DDR")?;
    t.until(&format!("{} | grep '1X *5.0 Gbps *Active'", link("host4")))?;
    t.sh("hcactl --node host5 link 1 down; hcactl --node host5 link 1 up")?;
    t.until(&format!("{} | grep Active", link("host5")))?;
    t.sh("hcactl --node host8 degrade 1 --symbol-errors 100")?;

    // The peer's own link: its driver shows the rate, and its traffic meets the faults.
    t.sh("hcactl --card 1 degrade 1 --speed SDR")?;
    let port = "cd /sys/class/infiniband/*/ports/1";
    t.peer().until(&format!(
        "{port}; grep '^10 Gb/sec (4X' rate && grep ACTIVE state"
    ))?;
    ping(t, PEER, 56)?;
    t.sh("hcactl --card 1 degrade 1 --delay-ms 150")?;
    let late = t.sh(&format!("ping -c 1 -W 20 {PEER}"))?;
    let time: u32 = find(&late, r"time=(\d+)")?.parse()?;
    ensure!(time >= 300, "{late}");
    t.sh("hcactl --card 1 degrade 1 --delay-ms 0 --loss 100")?;
    let lost = t.attempt(&format!("ping -c 3 -i 0.2 -W 1 {PEER}"))?;
    has(&lost.stdout, &["3 packets transmitted, 0 received"])?;
    t.sh("hcactl --card 1 degrade 1 --loss 0")?;
    let counted = t
        .peer()
        .sh(&format!("{port}; cat counters/port_rcv_errors"))?;
    ensure!(counted.trim().parse::<u32>()? >= 3, "{counted} errors");

    let errors = t.sh("ibqueryerrors --threshold-file /dev/null || true")?;
    let of = |node: &str, port: u8, counter: &str| {
        format!(r#"^Errors for .*"{node}"\n(?: .*\n)*? .* port {port}: .*\[{counter} == [1-9]"#)
    };
    let counts = [
        of("leaf1", 1, "LinkDownedCounter"),
        of("leaf1", 2, "LinkDownedCounter"),
        of("leaf2", 1, "SymbolErrorCounter"),
        of("host8", 1, "SymbolErrorCounter"),
        of("leaf3", 4, "PortXmitWait"),
        of("host15", 1, "PortRcvErrors"),
    ];
    counts.iter().try_for_each(|count| has(&errors, &[count]))?;
    lacks(&errors, r#"Errors for .*"host9""#)?;
    let noisy = find(&errors, r#""host8"\n +GUID (\w+)"#)?;
    has(
        &t.sh(&format!("perfquery --Guid {noisy} 1"))?,
        &[r"^SymbolErrorCounter:\.+[1-9]\d*00$"],
    )?;

    t.sh("for node in host4 host8 host15; do hcactl --node $node restore 1; done")?;
    t.until(&format!("{} | grep '4X *10.0 Gbps *Active'", link("host4")))?;
    ping(t, PEER, 56)
}

/// The names of the switches.
fn switches(t: &Session<'_>) -> Result<Vec<String>> {
    let file = topology_file(t)?;
    let lines = file.lines().filter(|line| line.starts_with("Switch"));
    let names = lines.filter_map(|line| line.split('"').nth(3));
    Ok(names.map(String::from).collect())
}

/// Fails unless each link of each switch is in `state`.
pub fn all_links_are(t: &Session<'_>, state: &str) -> Result<()> {
    for switch in switches(t)? {
        let ports: Vec<Value> = serde_json::from_str(&control(t, &switch, &["ports"])?)?;
        let other = ports.iter().find(|port| port["state"] != state);
        ensure!(other.is_none(), "{switch} has {other:?}");
    }
    Ok(())
}

/// Makes every switch forget what a subnet manager has told it.
fn power_cycle(t: &Session<'_>) -> Result<()> {
    for switch in switches(t)? {
        control(t, &switch, &["power", "off"])?;
        control(t, &switch, &["power", "on"])?;
    }
    all_links_are(t, "INIT")
}

/// OpenSM brings a cold subnet up with `engine` alone.
fn engine(t: &mut Session<'_>, engine: &str) -> Result<()> {
    t.sh(STOP_SM)?;
    power_cycle(t)?;
    let engines = format!("{engine},no_fallback");
    t.guest
        .start_sm(&["--routing_engine", &engines, "--sweep", "0"])?;
    let log = t.sh("cat /var/log/opensm.log")?;
    has(&log, &[&format!(" {engine} tables configured on all sw")])?;
    lacks(&log, "No routing engine|Falling back|falling back")?;
    all_links_are(t, "ACTIVE")?;

    let ipoib = |address| {
        format!("modprobe ib_ipoib; ip address replace {address}/24 dev ib0; ip link set ib0 up")
    };
    t.sh(&ipoib(ADDRESSES[0]))?;
    t.peer().sh(&ipoib(PEER))?;
    trace(t, 6)
}

/// Each mistake gets one line with its cause, and no guest boots.
fn mistakes() -> Result<()> {
    let path = scratch("topology")?.join("tree");
    let (file, tree) = (
        path.to_string_lossy(),
        hcasim_topology(0, &["fat-tree", "8"])?,
    );
    fs::write(&path, tree.replacen("[1]\t", "[9]\t", 1))?;
    let vm = |arguments: &[&str], cause: &str| {
        let mut vm = command(&["scripts/vm", "--driver", "c"]);
        let output = ends_with(125, vm.args(arguments).args(["--", "true"]))?;
        has(&output.stderr, &[cause])
    };
    vm(&["--topology", &file], "tree: line 10: there is no port 9")?;
    fs::write(&path, tree)?;
    vm(&["--topology", &file, "--place", "host8"], "no node has 'h")?;
    vm(&["--place", "host0"], "--place needs --topology")?;
    for (arguments, cause) in [
        (&["fat-tree", "49000"][..], "49151 LIDs"),
        (&["fat-tree", "99", "--ports", "8"], "at most 32 hosts"),
        (&["torus", "4x1"], "at least 2 switches"),
    ] {
        has(&hcasim_topology(2, arguments)?, &[cause])?;
    }
    Ok(())
}

/// A card with two ports takes a place with one link, in a torus.
fn by_hand() -> Result<()> {
    let path = scratch("torus")?.join("torus");
    fs::write(&path, hcasim_topology(0, &["torus", "3x3"])?)?;
    let mut vm = command(&["scripts/vm", "--driver", "c", "--card", "connectx3-dual"]);
    vm.args(["--sm", "--place", "host4", "--topology"])
        .arg(path);
    let output = ends_with(0, vm.args(["--", "sh", "-c", "ibstat; ibswitches"]))?;
    let seen = [
        r"Node GUID: 0x0002c90300100040$",
        r"Port 1:\s+State: Active",
        r"Port 2:\s+State: Down",
        r"(?:^Switch.*\n){9}",
    ];
    has(&output.stdout, &seen)
}

fn machine(topology: &'static [&'static str], last: &str, stage: Stage) -> Machine {
    Machine {
        peer: Some("connectx3"),
        topology,
        hops: true,
        fabric: vec!["--place=host0".into(), format!("--place={last}")],
        ..Machine::new(&["connectx3"], stage)
    }
}

pub fn suites() -> [Suite; 3] {
    let mut host = Suite::on_host("topology");
    host.host("mistakes", |_| mistakes());
    host.host("torus", |_| by_hand()).tier(Tier::OneIn(4));

    let tree = &["fat-tree", "16", "--ports", "8"];
    let mut small = Suite::in_guest("topology", machine(tree, "host15", Stage::Ip));
    small.add("discover", discover);
    small.add("trace", |t| trace(t, 4));
    small.add("link-faults", link_faults);
    small.add("spine-off", spine_off).minutes(3);

    let tree = &["fat-tree", "1024", "--levels", "3"];
    let mut large = Suite::in_guest("fat-tree", machine(tree, "host1023", Stage::Loaded));
    for name in ["minhop", "updn", "ftree"] {
        large.add(name, move |t| engine(t, name)).minutes(15);
    }
    large.add("discover", discover).minutes(15);
    [host, small.sampled(12, 3), large.in_soak()]
}
