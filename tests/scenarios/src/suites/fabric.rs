// SPDX-License-Identifier: GPL-2.0

//! Two guests on one fabric. The first has the driver under test and the subnet manager; its peer
//! is on the C driver.

use super::host::{command, ends_with};
use super::tools::BAD_DATA;
use crate::check::{find, has, lacks};
use crate::lan::{across, ping, tcp_listener};
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier, ADDRESSES};
use anyhow::{ensure, Result};
use std::path::PathBuf;

pub const NVME_TARGET: &str = include_str!("../../guest/nvme-target");
const NVME_ROUND_TRIP: &str = include_str!("../../guest/nvme-round-trip");

const OWN: &str = ADDRESSES[0];
const PEER: &str = ADDRESSES[1];
const PORT: &str = "/sys/class/infiniband/*/ports/1";

fn number(text: &str, pattern: &str) -> Result<u64> {
    let found = find(text, pattern)?;
    Ok(found
        .strip_prefix("0x")
        .map_or(found.parse(), |digits| u64::from_str_radix(digits, 16))?)
}

fn lid(t: &mut Session<'_>) -> Result<u64> {
    number(&t.sh(&format!("cat {PORT}/lid"))?, "0x.*")
}

fn ipoib(t: &mut Session<'_>, mode: &str, mtu: u32) -> Result<()> {
    let set = format!("ip link set ib0 down; echo {mode} >/sys/class/net/ib0/mode; ip link set ib0 mtu {mtu} up; ip neighbour flush dev ib0");
    t.sh(&set)?;
    t.peer().sh(&set)?;
    ping(t, PEER, mtu - 28)?;
    ping(t.peer(), OWN, mtu - 28)?;
    if mode == "connected" {
        has(
            &t.sh("rdma resource show qp")?,
            &["type RC state RTS.*ib_ipoib"],
        )?;
    }
    // Each end prints the checksum and the length of what went to the server, and of what came back.
    let send = "head -c 8M /dev/urandom | tee /tmp/sent >&3; cksum </tmp/sent";
    let server = format!(
        "python3 -c \"import socket, subprocess
link = socket.create_server(('', 5202)).accept()[0]
subprocess.run('exec 3<&0; head -c 8M | cksum; {send}', shell=True, stdin=link, check=True)\""
    );
    let client = format!("exec 3<>/dev/tcp/{PEER}/5202; {send}; cksum <&3");
    let text = across(t, &server, &tcp_listener(5202), &client)?;
    has(&text, &[r"\A(.* 8388608\n){4}\z"])?;
    let sums = Vec::from_iter(text.lines());
    ensure!(
        sums[..2] == sums[2..],
        "the data changed on its way:\n{text}"
    );
    Ok(())
}

pub fn connection_manager(t: &mut Session<'_>, program: &str) -> Result<()> {
    let listening = "rdma resource show cm_id | grep LISTEN";
    let (server, ready, client, wanted) = match program {
        "rping" => (
            format!("-s -a {PEER} -C 5 -V"),
            listening,
            format!("-c -a {PEER} -C 5 -V -v"),
            "rdma-ping-4",
        ),
        "ucmatose" => (
            "-c 3".into(),
            listening,
            format!("-c 3 -s {PEER}"),
            "data transfers complete",
        ),
        "udaddy" => (
            String::new(),
            listening,
            format!("-s {PEER}"),
            "data transfers complete",
        ),
        // Both ends wait three seconds after joining; the receiver posts its requests before.
        _ => (
            format!("-m 239.1.2.3 -b {PEER}"),
            "rdma resource show qp | grep 'UD state RTS.*mckey'",
            format!("-m 239.1.2.3 -b {OWN} -s"),
            "receiving data transfers\ndata transfers complete",
        ),
    };
    has(
        &across(
            t,
            &format!("{program} {server}"),
            ready,
            &format!("{program} {client}"),
        )?,
        &[wanted],
    )
}

fn diagnostics(t: &mut Session<'_>) -> Result<()> {
    let (own, peer) = (lid(t)?, lid(t.peer())?);
    let topology = t.sh("ibnetdiscover")?;
    has(
        &topology,
        &[
            "^Ca\t(?s:.*)^Ca\t",
            &format!("# lid {own} "),
            &format!("# lid {peer} "),
        ],
    )?;
    let switch = number(&topology, r"^Switch.* lid (\d+) ")?;
    has(
        &t.sh("iblinkinfo")?,
        &[&format!(r"Active/\s+LinkUp\)==>\s+{peer}\s")],
    )?;
    has(
        &t.sh(&format!("ibroute {switch}"))?,
        &[
            &format!(r"^{own:#06x} \d+ "),
            &format!(r"^{peer:#06x} \d+ "),
        ],
    )?;
    has(
        &t.sh(&format!("ibtracert {own} {peer}"))?,
        &["-> switch port", &format!("^To ca .* lid {peer}-")],
    )?;
    let sminfo = format!("sm lid {own} .*SMINFO_MASTER");
    has(&t.sh("sminfo")?, &[&sminfo])?;
    has(&t.peer().sh("sminfo")?, &[&sminfo])?;
    has(
        &t.peer().sh("saquery NodeRecord")?,
        &[&format!(r"lid\.+{own}$"), &format!(r"lid\.+{peer}$")],
    )?;

    t.spawn("ibping --Server");
    let ibping = format!("ibping --flood --count 3 --timeout 2000 {own} | grep ' 3 received'");
    t.peer().until(&ibping).map(drop)
}

/// Each counter is read from the agent and from sysfs, around a known amount of traffic.
fn counters(t: &mut Session<'_>) -> Result<()> {
    const BYTES: u64 = 20 * 65536;
    t.sh("perfquery -x --Reset_only; perfquery --Reset_only")?;
    let program = "ibv_rc_pingpong -n 20 -s 65536 -e -c";
    let client = format!("{program} {PEER}");
    lacks(
        &across(t, program, &tcp_listener(18515), &client)?,
        BAD_DATA,
    )?;
    let text = t.sh(&format!("cd {PORT}/counters; grep . port_{{xmit,rcv}}_data; perfquery -x; grep . port_{{xmit,rcv}}_data | sed 's/^/later /'"))?;
    for (agent, file) in [
        ("PortXmitData", "port_xmit_data"),
        ("PortRcvData", "port_rcv_data"),
    ] {
        let words = number(&text, &format!(r"^{agent}:\.+(\d+)"))?;
        let sysfs = number(&text, &format!(r"^{file}:(\d+)"))?
            ..=number(&text, &format!(r"^later {file}:(\d+)"))?;
        // Headers, acknowledgements and the TCP set-up add a few percent.
        ensure!(
            sysfs.contains(&words) && (BYTES..BYTES * 11 / 10).contains(&(4 * words)),
            "{BYTES} bytes went each way:\n{text}"
        );
    }
    Ok(())
}

fn quality_of_service(t: &mut Session<'_>) -> Result<()> {
    let class = |t: &mut Session<'_>| -> Result<(bool, u64)> {
        let text = t.peer().until("saquery -c")?;
        Ok((
            number(&text, r"Capability mask 2\.+(0x\w+)")? & 2 != 0,
            number(&text, r"Response time value\.+(0x\w+)")?,
        ))
    };
    let without = class(t)?;
    t.sh("printf '%s\\n' 'force_log_flush TRUE' 'qos_sl2vl 0,1,2,3,3,2,1,0,0,0,0,0,0,0,0,0' 'qos_vlarb_low 0:16,1:32,2:48,3:64' >/tmp/qos.conf")?;
    t.guest.start_sm(&["--qos", "--config", "/tmp/qos.conf"])?;
    let with = class(t)?;
    ensure!(
        !without.0 && with == (true, without.1),
        "the QoS bit and response time are {without:?}, and with --qos {with:?}"
    );
    let own = lid(t)?;
    let tables = t
        .peer()
        .sh(&format!("smpquery sl2vl {own}; smpquery vlarb {own}"))?;
    has(
        &tables,
        &[
            r"\| 0\| 1\| 2\| 3\| 3\| 2\| 1\| 0\|",
            r"WEIGHT: \|0x10\|0x20\|0x30\|0x40\|",
        ],
    )?;
    t.guest.start_sm(&[])?;
    ping(t, PEER, 56)
}

fn cable(t: &mut Session<'_>) -> Result<()> {
    t.spawn("exec ibv_asyncwatch >/tmp/events");
    t.until("grep -s 'async event FD' /tmp/events")?;
    t.sh("hcactl link 1 down")?;
    t.until(&format!(
        "grep DOWN {PORT}/state && grep 0 /sys/class/net/ib0/carrier && grep PORT_ERR /tmp/events"
    ))?;
    ensure!(
        t.attempt(&format!("ping -c 1 -W 1 {PEER}"))?.status != 0,
        "a ping crossed a pulled cable"
    );
    t.sh("hcactl link 1 up")?;
    ping(t, PEER, 56)?;
    t.until("grep PORT_ACTIVE /tmp/events").map(drop)
}

const REMOVE_TARGET: &str = "cd /sys/kernel/config/nvmet; rm ports/1/subsystems/disk1
    rmdir ports/1 subsystems/disk1/namespaces/1 subsystems/disk1; rmmod brd";

/// One guest writes to the other's disk and reads it back. The target's own checksum agrees too.
pub fn nvme(t: &mut Session<'_>, mebibytes: u32, we_are_target: bool) -> Result<()> {
    fn side<'a, 'b>(t: &'a mut Session<'b>, own: bool) -> &'a mut Session<'b> {
        if own {
            t
        } else {
            t.peer()
        }
    }
    let address = if we_are_target { OWN } else { PEER };
    side(t, we_are_target).script(NVME_TARGET, &["1", address])?;
    let dd = format!("dd bs=1M count={mebibytes} status=none");
    let mut sums =
        side(t, !we_are_target).script(NVME_ROUND_TRIP, &[address, &mebibytes.to_string()])?;
    sums += &side(t, we_are_target).sh(&format!("{dd} if=/dev/ram0 | cksum; {REMOVE_TARGET}"))?;
    let sum = find(&sums, &format!(r"^\d+ {}$", mebibytes << 20))?;
    ensure!(
        sums.lines().eq([sum; 3]),
        "written, read back and stored:\n{sums}"
    );
    Ok(())
}

fn two_guests(name: &'static str) -> Suite {
    let mut suite = Suite::in_guest(
        "fabric",
        Machine {
            peer: Some(name),
            ..Machine::new(&[name], Stage::Ip)
        },
    );
    suite.add(format!("ipoib-connected/{name}"), |t| {
        ipoib(t, "connected", 65520)
    });
    suite.add(format!("ipoib-datagram/{name}"), |t| {
        ipoib(t, "datagram", 2044)
    });
    for program in ["rping", "ucmatose", "udaddy", "mckey"] {
        suite.add(format!("{program}/{name}"), move |t| {
            connection_manager(t, program)
        });
    }
    suite.add(format!("diagnostics/{name}"), diagnostics);
    suite.add(format!("counters/{name}"), counters);
    if name.starts_with("connectx") {
        for (role, we_are_target) in [("host", false), ("target", true)] {
            suite.add(format!("nvme-{role}/{name}"), move |t| {
                nvme(t, 8, we_are_target)
            });
            suite
                .add(format!("nvme-{role}-256M/{name}"), move |t| {
                    nvme(t, 256, we_are_target)
                })
                .tier(Tier::Soak)
                .minutes(10);
        }
    }
    suite
        .add(format!("qos/{name}"), quality_of_service)
        .tier(Tier::OneIn(2));
    suite
        .add(format!("cable/{name}"), cable)
        .tier(Tier::OneIn(2));
    let osmtest = |t: &mut Session<'_>| {
        has(
            &t.peer()
                .sh("osmtest -f c -t 2000 && osmtest -f a -t 2000")?,
            &[r#"TEST "All Validations" PASS"#],
        )
    };
    suite
        .add(format!("osmtest/{name}"), osmtest)
        .tier(Tier::Soak)
        .minutes(10);
    suite.with_core("(ipoib-datagram|rping|nvme-host)/.*", 3)
}

fn capture_file() -> PathBuf {
    vm::top().join("build/lossy.pcap")
}

/// Reliable traffic survives a fabric that loses and reorders packets, and Wireshark can read it.
fn lossy() -> Suite {
    let fabric = vec![
        "--drop=1".into(),
        "--delay=1".into(),
        format!("--capture={}", capture_file().display()),
    ];
    let mut suite = Suite::in_guest(
        "lossy",
        Machine {
            fabric,
            ..Machine::new(&["sinai", "connectx3"], Stage::Subnet)
        },
    );
    for (card, name) in suite.cards() {
        suite.add(format!("data/{name}"), move |t| {
            for case in ["rc-data", "atomics", "chains"] {
                super::verbs::verbs_test(t, case, card, 1 - card)?;
            }
            ensure!(
                t.stats(card)?.packets["retries"] > 0,
                "nothing was sent again"
            );
            let mut tshark = command(&[
                "tshark",
                "-Tfields",
                "-eframe.protocols",
                "-e_ws.col.info",
                "-e_ws.malformed",
                "-r",
            ]);
            let packets = ends_with(0, tshark.arg(capture_file()))?.stdout;
            has(
                &packets,
                &[
                    "SubnGet",
                    "RC Send",
                    "RC RDMA Write",
                    "RC RDMA Read Response",
                    "RC Acknowledge",
                    "RC Fetch Add",
                ],
            )?;
            // Wireshark guesses at a protocol within random payloads, and may find that one malformed.
            let bad = |packet: &&str| {
                let packet = packet.to_lowercase();
                !packet.contains(":infiniband") || packet.contains("malformed packet: infiniband")
            };
            let bad = packets.lines().find(bad);
            ensure!(bad.is_none(), "tshark cannot read {bad:?}");
            Ok(())
        });
    }
    suite
}

/// Runs each of the tutorial's commands that needs no keyboard.
fn tutorial() -> Suite {
    let mut suite = Suite::on_host("tutorial");
    suite.host("commands", |_| {
        let page = std::fs::read_to_string(vm::top().join("Documentation/tutorial.rst"))?
            .replace("\\\n", "");
        let commands = page
            .lines()
            .filter_map(|line| line.strip_prefix("    $ scripts/"));
        let mut output = String::new();
        for line in commands {
            output +=
                &ends_with(0, &mut command(&["sh", "-c", &format!("scripts/{line}")]))?.stdout;
        }
        has(
            &output,
            &[
                "State: Active",
                "3 packets transmitted, 3 received",
                "ping data: rdma-ping-2",
                "/1: type eth",
            ],
        )
    });
    suite.sampled(1, 3)
}

pub fn suites() -> [Suite; 5] {
    [
        two_guests("connectx3").sampled(12, 1),
        two_guests("sinai").sampled(12, 6),
        two_guests(super::MLX5).sampled(12, 6),
        lossy().sampled(12, 4),
        tutorial(),
    ]
}
