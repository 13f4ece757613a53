// SPDX-License-Identifier: GPL-2.0

//! RoCE between two guests. The first has the driver under test, and its peer is on the C driver or
//! on Soft-RoCE.

use super::fabric::{connection_manager, nvme};
use super::host::{command, ends_with};
use super::tools::BAD_DATA;
use super::verbs::{self, Case};
use crate::check::{has, lacks};
use crate::lan::{self, across, undoing, CONNECTX3, IPV4, IPV6, LINK_LOCAL, PRO};
use crate::lan::{OWN, PEER, PEER6};
use crate::session::Session;
use crate::suite::{Machine, Suite, Tier};
use anyhow::{ensure, Context, Result};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU16, Ordering};
use vm::Driver;

/// The guest's other card, which `verbs-test` needs in the same process.
const SECOND: usize = 1;

/// These need an alternate path, which the core allows only on InfiniBand, or groups that no IP
/// address stands for.
const INFINIBAND_ONLY: [&str; 3] = ["bounds", "path-migration", "multicast"];

/// The cases of `verbs-test` for a RoCE port.
fn cases() -> impl Iterator<Item = Case> {
    let cases = verbs::cases("connectx3").into_iter();
    cases.filter(|case| !INFINIBAND_ONLY.contains(&case.name))
}

/// Has the connection manager of a guest's first card use this RoCE `version`.
fn choose_version(t: &mut Session<'_>, version: u8) -> Result<()> {
    let mode = if version == 1 {
        "IB/RoCE v1"
    } else {
        "RoCE v2"
    };
    let device = t.device(0)?;
    t.sh(&format!(
        "modprobe rdma_ucm; cd /sys/kernel; mountpoint -q config || mount -t configfs none config
        mkdir -p config/rdma_cm/{device}; echo '{mode}' >config/rdma_cm/{device}/ports/1/default_roce_mode
        rmdir config/rdma_cm/{device}"
    ))
    .map(drop)
}

fn connect(t: &mut Session<'_>, version: u8) -> Result<()> {
    if t.busybox(&format!("grep {version} /run/roce-version"))
        .is_ok()
    {
        return Ok(());
    }
    lan::connect(t, 1)?;
    choose_version(t, version)?;
    choose_version(t.peer(), version)?;
    lan::ping(t, PEER, 56)?;
    t.busybox(&format!("echo {version} >/run/roce-version"))
        .map(drop)
}

/// The options that pick a device and its GID, for a program here and for one on the peer.
struct Ends([String; 2]);

impl Ends {
    /// Those of the guests' first cards. `option` is the one that takes a GID index.
    fn of_cards(t: &mut Session<'_>, option: &str, version: u8, kind: &str) -> Result<Self> {
        let end = |t: &mut Session<'_>| -> Result<_> {
            let index = lan::gid_index(t, &t.pci(0), version, kind)?;
            Ok(format!("-d {} {option} {index}", t.device(0)?))
        };
        Ok(Self([end(t)?, end(t.peer())?]))
    }

    /// Runs `program` as the peer's server and as our client, and gives the output of both.
    fn run(&self, t: &mut Session<'_>, program: &str) -> Result<String> {
        // A port that was just used may still be in TIME_WAIT.
        static NEXT_PORT: AtomicU16 = AtomicU16::new(19000);
        let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
        let [client, server] = self
            .0
            .each_ref()
            .map(|end| format!("{program} {end} -p {port}"));
        across(
            t,
            &server,
            &lan::tcp_listener(port),
            &format!("{client} {PEER}"),
        )
    }

    fn pingpong(&self, t: &mut Session<'_>, kind: &str) -> Result<()> {
        let (options, wanted) = match kind {
            "xsrq" => ("", "success"),
            "srq" => ("", "^30 iters in"),
            "ud" => ("-c -s 1000", "^30 iters in"),
            _ => ("-c -s 12288", "^30 iters in"),
        };
        let text = self.run(t, &format!("ibv_{kind}_pingpong -e -n 30 {options}"))?;
        has(&text, &[wanted])?;
        lacks(&text, BAD_DATA)
    }

    fn perftest(&self, t: &mut Session<'_>, program: &str) -> Result<()> {
        let (option, size) = match program.starts_with("atomic") {
            true => ("", 8),
            false => ("-s 65536", 65536),
        };
        let text = self.run(t, &format!("ib_{program} -F -n 5 {option}"))?;
        has(&text, &[&format!(r"^ {size}\s+5\s+\d")])
    }
}

/// rping checks its data, and uses sends, reads and writes.
fn rping(t: &mut Session<'_>, address: &str) -> Result<()> {
    let program = format!("rping -a {address} -C 5 -V");
    let listening = "rdma resource show cm_id | grep LISTEN";
    let text = across(
        t,
        &format!("{program} -s"),
        listening,
        &format!("{program} -c -v"),
    )?;
    has(&text, &["rdma-ping-4"])
}

/// The same with the peer as the client.
fn rping_to_us(t: &mut Session<'_>) -> Result<()> {
    let program = format!("rping -a {OWN} -C 5 -V");
    let server = t.spawn(&format!("{program} -s"));
    t.until("rdma resource show cm_id | grep LISTEN")?;
    has(&t.peer().sh(&format!("{program} -c -v"))?, &["rdma-ping-4"])?;
    t.join(&server, &program).map(drop)
}

fn capture_file(name: &str) -> PathBuf {
    vm::top().join(format!("build/{name}.pcap"))
}

fn with_capture(name: &str, machine: Machine) -> Machine {
    Machine {
        fabric: vec![format!("--capture={}", capture_file(name).display())],
        ..machine
    }
}

/// Runs `work`, and gives tshark's line for each of its RoCE packets: protocols, VLAN and summary.
fn captured(
    t: &mut Session<'_>,
    name: &str,
    work: impl FnOnce(&mut Session<'_>) -> Result<()>,
) -> Result<String> {
    let start = std::time::UNIX_EPOCH.elapsed()?.as_secs_f64();
    work(t)?;
    // The model answers only once it has written the capture.
    t.guest.stats()?;
    let filter = format!("frame.time_epoch >= {start} && (infiniband || udp.port == 4791)");
    let mut tshark = command(&["tshark", "-Tfields", "-Y", &filter]);
    // RoCE v2 has no UDP checksum, even over IPv6.
    tshark.arg("-oudp.ignore_ipv6_zero_checksum:TRUE");
    let fields = [
        "frame.protocols",
        "vlan.id",
        "_ws.col.info",
        "_ws.malformed",
    ];
    tshark.args(fields.map(|field| format!("-e{field}")));
    let packets = ends_with(0, tshark.arg("-r").arg(capture_file(name)))?.stdout;
    // Wireshark guesses at a protocol within payloads, and may find that one malformed.
    lacks(&packets, "(?i)malformed packet: infiniband")?;
    Ok(packets)
}

/// Every packet must start with `protocols`, and they must include all of an rping.
fn check_rping_packets(packets: &str, protocols: &str) -> Result<()> {
    let other = packets.lines().find(|line| !line.starts_with(protocols));
    ensure!(other.is_none(), "{other:?} is not {protocols}");
    let kinds = [
        "CM: ConnectRequest",
        "CM: ConnectReply",
        "CM: ReadyToUse",
        "RC Send Only",
        "RC RDMA Read Request",
        "RC RDMA Read Response",
        "RC RDMA Write",
        "RC Acknowledge",
    ];
    has(packets, &kinds)
}

/// How tshark names the layers of a RoCE packet, after those of Ethernet.
fn layers(version: u8, address: &str) -> &'static str {
    match (version, address.contains(':')) {
        (1, _) => "ethertype:infiniband",
        (_, false) => "ethertype:ip:udp:infiniband",
        (_, true) => "ethertype:ipv6:udp:infiniband",
    }
}

fn rping_on_the_wire(t: &mut Session<'_>, capture: &str, version: u8) -> Result<()> {
    for address in [PEER, PEER6] {
        let packets = captured(t, capture, |t| rping(t, address))?;
        check_rping_packets(&packets, &format!("erf:eth:{}", layers(version, address)))?;
    }
    rping_to_us(t)
}

/// A VLAN's address becomes a GID, whose packets carry the tag. The GID goes with the address.
fn vlan(t: &mut Session<'_>, capture: &str, version: u8) -> Result<()> {
    const GID: &str = "ffff:0a00:6401$";
    let tagged = |t: &mut Session<'_>| {
        lan::gid_index(t, &t.pci(0), version, GID)?;
        lan::ping(t, lan::VLAN_PEER, 56)?;
        let packets = captured(t, capture, |t| rping(t, lan::VLAN_PEER))?;
        let protocols = format!("erf:eth:ethertype:vlan:{}", layers(version, PEER));
        check_rping_packets(&packets, &protocols)?;
        let other = packets.lines().find(|line| !line.contains("\t100\t"));
        ensure!(other.is_none(), "{other:?} is not on VLAN 100");
        Ends::of_cards(t, "-g", version, "ffff:0a00:64")?.pingpong(t, "ud")
    };
    lan::with_vlan(t, tagged)?;
    let gids = format!("{}/infiniband/*/ports/1/gids/?", t.pci(0));
    t.until(&format!("! grep '{GID}' {gids}")).map(drop)
}

/// The port's MTU follows the interface's.
fn mtu(t: &mut Session<'_>, version: u8) -> Result<()> {
    let set = |t: &mut Session<'_>, mtu: u32, active: u32| {
        lan::on_both(t, &format!("ip link set lan0 mtu {mtu}"))?;
        lan::ping(t, PEER, mtu - 28)?;
        let device = t.device(0)?;
        let text = t.sh(&format!("ibv_devinfo -d {device} -i 1"))?;
        has(&text, &[&format!(r"active_mtu:\s+{active} ")])
    };
    let jumbo = |t: &mut Session<'_>| {
        set(t, 9000, 4096)?;
        let ends = Ends::of_cards(t, "-g", version, IPV4)?;
        let text = ends.run(t, "ibv_rc_pingpong -e -n 30 -c -s 12288 -m 4096")?;
        has(&text, &["^30 iters in"]).and(lacks(&text, BAD_DATA))
    };
    undoing(t, jumbo, |t| set(t, 1500, 1024))
}

/// Gives the second card to `driver`, as `lan1` on the first one's network.
pub fn add_second_card(t: &mut Session<'_>, driver: Driver) -> Result<()> {
    if !lan::exists(t, "lan1") {
        t.bind(driver, SECOND, "")?;
        lan::up(t, (SECOND, 1), "lan1", &["10.0.0.3/24 metric 100"])?;
    }
    Ok(())
}

/// The command for a case of `verbs-test` between two cards, with GIDs of this version and kind.
pub fn verbs_command(
    t: &mut Session<'_>,
    case: &str,
    [card, peer]: [usize; 2],
    (version, kind): (u8, &str),
) -> Result<String> {
    let index = lan::gid_index(t, &t.pci(card), version, kind)?;
    let peer_index = lan::gid_index(t, &t.pci(peer), version, kind)?;
    ensure!(
        index == peer_index,
        "the GIDs have the indexes {index} and {peer_index}"
    );
    Ok(format!(
        "{} --gid-index {index}",
        verbs::command(t, case, card, peer)?
    ))
}

/// Each case runs with our card as the requester, and those of data also with it as the responder.
fn verbs_case(t: &mut Session<'_>, case: Case, version: u8) -> Result<()> {
    add_second_card(t, Driver::C)?;
    let mut runs = vec![([0, SECOND], IPV4)];
    if case.hostile || ["time-stamps", "odd-iova"].contains(&case.name) {
        runs = vec![([0, 0], IPV4)];
    } else if verbs::DATA.contains(&case.name) {
        runs.extend([([SECOND, 0], LINK_LOCAL), ([0, 0], IPV4)]);
    }
    for (cards, kind) in runs {
        let command = verbs_command(t, case.name, cards, (version, kind))?;
        t.sh(&command).context(format!("cards {cards:?}"))?;
    }
    Ok(())
}

type Body = Box<dyn Fn(&mut Session<'_>) -> Result<()> + Sync>;

fn add_version(suite: &mut Suite, card: &'static str, version: u8) {
    let mut add = |name: &str, tier, body: Body| {
        let body = move |t: &mut Session<'_>| connect(t, version).and_then(|()| body(t));
        let scenario = suite.add(format!("v{version}-{name}/{card}"), body);
        // mlx4_ib picks a region's page size by the address of the memory, not by its iova.
        scenario.tier(tier).rust_only =
            name == "odd-iova" || cases().any(|case| case.hostile && case.name == name);
    };
    let (always, often, rarely) = (Tier::Always, Tier::OneIn(4), Tier::OneIn(12));
    add(
        "rping",
        always,
        Box::new(move |t| rping_on_the_wire(t, card, version)),
    );
    add("vlan", always, Box::new(move |t| vlan(t, card, version)));
    add("mtu", often, Box::new(move |t| mtu(t, version)));
    for program in ["ucmatose", "udaddy", "mckey"] {
        add(
            program,
            often,
            Box::new(move |t| connection_manager(t, program)),
        );
    }
    for (kind, address) in [
        ("rc", IPV4),
        ("uc", LINK_LOCAL),
        ("ud", IPV6),
        ("srq", IPV6),
        ("xsrq", IPV4),
    ] {
        let body =
            move |t: &mut Session<'_>| Ends::of_cards(t, "-g", version, address)?.pingpong(t, kind);
        add(&format!("pingpong-{kind}"), rarely, Box::new(body));
    }
    for program in ["send", "write", "read", "atomic"] {
        let body = move |t: &mut Session<'_>| {
            let ends = Ends::of_cards(t, "-x", version, IPV4)?;
            ends.perftest(t, &format!("{program}_bw"))?;
            ends.perftest(t, &format!("{program}_lat"))
        };
        add(&format!("perftest-{program}"), rarely, Box::new(body));
    }
    add("nvme-host", often, Box::new(|t| nvme(t, 8, false)));
    add("nvme-target", rarely, Box::new(|t| nvme(t, 8, true)));
    for case in cases() {
        let tier = Tier::core_or_one_in(["rc-data", "ud-data"].contains(&case.name), 12);
        add(
            case.name,
            tier,
            Box::new(move |t| verbs_case(t, case, version)),
        );
    }
}

fn between_cards(card: &'static str, versions: &[u8]) -> Suite {
    let machine = with_capture(card, lan::machine(&[card, card], Some(card)));
    let mut suite = Suite::in_guest("roce", machine);
    for &version in versions {
        add_version(&mut suite, card, version);
    }
    suite
}

/// The peer's card only carries frames, and `rdma_rxe` makes and checks the packets, ICRCs included.
fn soft_roce() -> Suite {
    const NAME: &str = "soft-roce";
    const RXE: &str = "/sys/class/infiniband/rxe0";
    let connect = |t: &mut Session<'_>| {
        lan::connect(t, 1)?;
        choose_version(t, 2)?;
        t.peer().sh(&format!(
            "[[ ! -e {RXE} ]] || exit 0
            rmmod mlx4_ib; modprobe -a rdma_rxe rdma_ucm; rdma link add rxe0 type rxe netdev lan0"
        ))?;
        lan::ping(t, PEER, 56)
    };
    let ends = |t: &mut Session<'_>, option: &str, kind: &str| -> Result<_> {
        let own = lan::gid_index(t, &t.pci(0), 2, kind)?;
        let soft = lan::gid_index(t.peer(), RXE, 2, kind)?;
        let device = t.device(0)?;
        Ok(Ends([
            format!("-d {device} {option} {own}"),
            format!("-d rxe0 {option} {soft}"),
        ]))
    };
    let mut suite = Suite::in_guest(
        NAME,
        with_capture(NAME, lan::machine(&[PRO], Some(CONNECTX3))),
    );
    suite.add(format!("rping/{PRO}"), move |t| {
        connect(t)?;
        rping_on_the_wire(t, NAME, 2)
    });
    suite.add(format!("pingpong/{PRO}"), move |t| {
        connect(t)?;
        [("rc", IPV4), ("uc", IPV6), ("ud", IPV4), ("ud", IPV6)]
            .into_iter()
            .try_for_each(|(kind, address)| ends(t, "-g", address)?.pingpong(t, kind))
    });
    suite.add(format!("perftest/{PRO}"), move |t| {
        connect(t)?;
        let ends = ends(t, "-x", IPV4)?;
        ["write_bw", "read_bw", "atomic_bw"]
            .into_iter()
            .try_for_each(|program| ends.perftest(t, program))
    });
    suite
}

/// Reliable traffic survives a switch that loses and reorders frames.
fn lossy() -> Suite {
    let machine = Machine {
        fabric: vec!["--drop=1".into(), "--delay=1".into()],
        ..lan::machine(&[PRO, PRO], None)
    };
    let mut suite = Suite::in_guest("lossy", machine);
    suite.add(format!("data/{PRO}"), |t| {
        t.bind(t.driver, 0, "")?;
        lan::join(t, 1, 1)?;
        add_second_card(t, t.driver)?;
        for version in [1, 2] {
            let command = verbs_command(t, "rc-data", [0, SECOND], (version, IPV4))?;
            t.sh(&command)?;
        }
        ensure!(t.stats(0)?.packets["retries"] > 0, "nothing was sent again");
        Ok(())
    });
    suite
}

pub fn suites() -> [Suite; 4] {
    [
        between_cards(PRO, &[2, 1])
            .with_core("v2-.*|v1-ud-data/.*", 3)
            .sampled(12, 1),
        between_cards(CONNECTX3, &[1]).sampled(12, 6),
        soft_roce().sampled(12, 4),
        lossy().sampled(12, 12),
    ]
}
