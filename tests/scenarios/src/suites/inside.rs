// SPDX-License-Identifier: GPL-2.0

//! Seeing inside the driver: tracepoints, debugfs, the `rdma` tool, and a card's dump.

use super::host::{command, ends_with, scratch};
use super::verbs::start_traffic;
use super::{tables, FORMATS};
use crate::check::{find, has};
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier};
use anyhow::{ensure, Result};

fn folder(t: &Session<'_>, card: usize) -> String {
    format!("/sys/kernel/debug/rhca-{}", t.guest.pci_address(card))
}

fn tracepoints(t: &mut Session<'_>, card: usize) -> Result<()> {
    let (device, address) = (t.device(card)?, t.guest.pci_address(card));
    t.guest.model.fault(card, "fail:SW2HW_CQ=EXCEED_LIM")?;
    let trace = t.sh(&format!(
        "cd /sys/kernel/tracing; mountpoint -q . || mount -t tracefs none .; cd .
        echo >trace; echo 1 >events/rhca/enable; ! ibv_rc_pingpong -d {device}
        echo 0 >events/rhca/enable; grep {address} trace"
    ))?;
    let token = find(&trace, r"rhca_command_post: \S+ SW2HW_CQ token=(\w+) ")?;
    has(
        &trace,
        &[
            &format!(
                r"rhca_command_done: \S+ SW2HW_CQ token={token} ns=[1-9]\d+ status=EXCEED_LIM$"
            ),
            r"rhca_command_done: .* status=OK$",
            r"rhca_event: \S+ COMMAND eqn=\d+ ",
        ],
    )
}

fn debugfs(t: &mut Session<'_>, card: usize) -> Result<()> {
    let folder = folder(t, card);
    let queue_pairs = |t: &mut Session<'_>| -> Result<u32> {
        Ok(find(&t.sh(&format!("cat {folder}/icm"))?, r"^qp +(\d+) ")?.parse()?)
    };
    let before = queue_pairs(t)?;
    let traffic = start_traffic(t, "endless", card, card)?;
    ensure!(
        queue_pairs(t)? > before,
        "no more than {before} QPs are shown"
    );
    let device = t.device(card)?;
    has(
        &t.sh("rdma dev; rdma link; rdma resource; rdma resource show qp")?,
        &[
            &format!(r"^\d+: {device}: node_type ca .*fw \d"),
            &format!(r"^link {device}/1 .* state ACTIVE"),
            &format!(r"^\d+: {device}: pd [1-9]\d* cq [1-9]"),
            &format!(r"^link {device}/1 lqpn .* type RC state RTS .* comm verbs-test"),
        ],
    )?;
    traffic.kill();
    t.guest.wait(&traffic)?;
    let text = t.sh(&format!("cd {folder}; cat commands slots limits"))?;
    let posted = t.stats(card)?.commands["SW2HW_MPT"];
    has(
        &text,
        &[
            &format!(r"^ +{posted} +0 +\d+ SW2HW_MPT$"),
            r"^ +15 0x\w+ free$",
            r"max_qp_wr: [1-9]",
        ],
    )
}

/// The kernel calls into the module when the file is closed, even after the card has gone.
fn open_file_pins_module(t: &mut Session<'_>) -> Result<()> {
    let (folder, users) = (folder(t, 0), "cat /sys/module/ib_rhca/refcnt");
    let counts = t.sh(&format!(
        "{users}; exec 3<{folder}/slots; {users}; exec 3<&-; {users}"
    ))?;
    let counts: Vec<u32> = counts.lines().map(str::parse).collect::<Result<_, _>>()?;
    ensure!(
        matches!(counts[..], [before, open, after] if open == before + 1 && after == before),
        "the module's users before, during and after: {counts:?}"
    );
    Ok(())
}

fn parameters(t: &mut Session<'_>) -> Result<()> {
    let described = t.sh("modinfo --parameters ib_rhca")?;
    t.sh("ls /sys/module/ib_rhca/parameters")?
        .lines()
        .try_for_each(|name| has(&described, &[&format!(r"^{name}: ?\w+\W+\w+")]))
}

pub fn suite() -> Suite {
    let mut suite = Suite::in_guest("inside", Machine::new(&FORMATS, Stage::Subnet));
    for (card, name) in suite.cards() {
        let trace = move |t: &mut Session<'_>| tracepoints(t, card);
        suite.add(format!("tracepoints/{name}"), trace).rust_only();
        let files = move |t: &mut Session<'_>| debugfs(t, card);
        suite.add(format!("debugfs/{name}"), files).rust_only();
        let entries = move |t: &mut Session<'_>| tables::entries(t, card);
        suite.add(format!("entries/{name}"), entries).rust_only();
        // Tavor has no ICM, and on ConnectX the region's 256 MiB would have to be cleared.
        if name == "sinai" {
            let chunks = move |t: &mut Session<'_>| tables::chunks(t, card);
            suite.add(format!("chunks/{name}"), chunks).rust_only();
        }
    }
    suite.add("open-file", open_file_pins_module).rust_only();
    suite.add("modinfo", parameters).rust_only();
    suite
        .add("reload", |t| {
            let value = t.sh("reload num_cq=4096; cat /sys/module/ib_rhca/parameters/num_cq")?;
            has(&value, &["^4096$"])?;
            has(&t.sh("ibv_devinfo -v")?, &[r"max_cq:\s+3968$"])
        })
        .rust_only();
    suite
}

/// Dumps cards, some unlike any shipped one, and boots the profiles that are made of the dumps.
fn round_trip() -> Result<()> {
    let dir = scratch("dumps")?;
    let run = |cards: &[String], script: &str| -> Result<Vec<String>> {
        let mut vm = command(&["scripts/vm", "--share"]);
        vm.arg(&dir)
            .args(cards.iter().flat_map(|card| ["--card", card]));
        let script = format!("ibv_devinfo -v; {script}");
        let text = ends_with(0, vm.args(["--", "sh", "-ec", &script]))?.stdout;
        let lines = text
            .lines()
            .filter(|line| !line.contains("_guid:") && !line.contains("GID["));
        Ok(lines.map(String::from).collect())
    };
    let cards = [
        "tavor-topspin",
        "tavor-hidden",
        "arbel-lam",
        "sinai",
        "connectx2",
        "connectx3-dual",
        "tests/scenarios/profiles/unusual.toml",
    ];
    let save = "n=0; for card in /sys/kernel/debug/rhca-*; do cat $card/dump >/share/$n; n=$((n + 1)); done";
    let real = run(&cards.map(String::from), save)?;
    let import = |card: usize| {
        let dump = dir.join(card.to_string());
        let text = ends_with(
            0,
            command(&["scripts/program", "hcasim", "import"]).arg(&dump),
        )?
        .stdout;
        std::fs::write(dump.with_extension("toml"), text)?;
        Ok(dump.with_extension("toml").display().to_string())
    };
    let copies = run(
        &(0..cards.len()).map(import).collect::<Result<Vec<_>>>()?,
        "",
    )?;
    let differing = real.iter().zip(&copies).find(|(real, copy)| real != copy);
    ensure!(
        real == copies && real.len() > 50 * cards.len(),
        "the card and its copy differ: {differing:?}"
    );
    Ok(())
}

pub fn dumps() -> Suite {
    let mut suite = Suite::on_host("inside");
    suite.host("dumps", |_| round_trip()).tier(Tier::OneIn(6));
    suite
}
