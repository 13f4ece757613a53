// SPDX-License-Identifier: GPL-2.0

//! What monitors and administrators' scripts read: counters, warnings and the names of interrupts.

use super::verbs::verbs_test;
use crate::check::has;
use crate::differences::same;
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier};
use anyhow::{ensure, Context, Result};
use std::collections::BTreeMap;

const CARDS: [&str; 5] = [
    "connectx3",
    "connectx3-diagnostics",
    "tests/scenarios/profiles/used-connectx5.toml",
    "sinai",
    "connectx2",
];
const PLAIN: usize = 0;
const BY_PORT: usize = 1;
const MLX5: usize = 2;
const SINAI: usize = 3;

/// A counter, and what is added to it. `None` is a count above 0 that depends on time.
type Growth = (&'static str, Option<u64>);

/// Cases of `verbs-test`, and what each adds to the counters of its requester and its responder.
const ERRORS: [(&str, &[Growth]); 7] = [
    (
        "local-errors",
        &[
            ("sq_num_lpe", Some(6)),
            ("rq_num_lpe", Some(1)),
            ("sq_num_roe", Some(1)),
        ],
    ),
    (
        "remote-errors",
        &[
            ("sq_num_rae", Some(18)),
            ("rq_num_rae", Some(18)),
            ("sq_num_rire", Some(1)),
            ("rq_num_rire", Some(1)),
        ],
    ),
    (
        "short-receive",
        &[("rq_num_lle", Some(1)), ("sq_num_rire", Some(1))],
    ),
    (
        "rnr",
        &[
            ("sq_num_rree", Some(2)),
            ("sq_num_rnr", None),
            ("rq_num_rnr", None),
        ],
    ),
    (
        "retry-exhaustion",
        &[
            ("sq_num_tree", Some(2)),
            ("sq_num_to", Some(6)),
            ("sq_num_wrfe", Some(2)),
        ],
    ),
    (
        "flush",
        &[("rq_num_wrfe", Some(10)), ("sq_num_wrfe", Some(11))],
    ),
    ("cq-overrun", &[("num_cqovf", Some(1))]),
];

/// Runs `script` in the folder of the card's RDMA device.
fn in_device(t: &mut Session<'_>, card: usize, script: &str) -> Result<String> {
    t.sh(&format!(
        "cd -P {}/infiniband/*; shopt -s nullglob; {script}",
        t.pci(card)
    ))
}

/// Every file in the card's `hw_counters` folders, by its path.
fn hw_counters(t: &mut Session<'_>, card: usize) -> Result<BTreeMap<String, u64>> {
    let script = "for file in {.,ports/*}/hw_counters/lifespan*; do echo 0 >$file; done; \
        grep -H . {.,ports/*}/hw_counters/*";
    let text = in_device(t, card, script)?;
    let counts = text.lines().map(|line| {
        let (path, count) = line.split_once(':').context("a line has no count")?;
        Ok((path.into(), count.parse()?))
    });
    counts.collect()
}

fn files(t: &mut Session<'_>, card: usize) -> Result<String> {
    let text = in_device(t, card, "find . -path '*counters/*' | sort")?;
    let count = |folder| text.lines().filter(|line| line.starts_with(folder)).count();
    let found = ["./hw_", "./ports/1/hw_", "./ports/2/hw_"].map(count);
    // Each folder has `lifespan` besides.
    let expected = [[26, 24, 0], [26, 24, 24], [0, 11, 0], [0; 3], [24, 0, 0]][card];
    ensure!(found == expected, "the folders have {found:?} files");
    let device = t.device(card)?;
    let shown = t.attempt(&format!("rdma statistic show link {device}/1"))?;
    ensure!((shown.status == 0) == (expected[1] > 0), "{}", shown.stderr);
    Ok(text + &shown.stdout + &shown.stderr)
}

/// One card is both requester and responder, so its first port has all that the card has.
fn errors(t: &mut Session<'_>) -> Result<()> {
    let mut before = hw_counters(t, BY_PORT)?;
    for (case, expected) in ERRORS {
        verbs_test(t, case, BY_PORT, BY_PORT)?;
        let after = hw_counters(t, BY_PORT)?;
        for &(name, wanted) in expected {
            let grown = |folder| {
                let path = format!("{folder}/hw_counters/{name}");
                Some(after.get(&path)? - before.get(&path)?)
            };
            let counts = [".", "ports/1", "ports/2"].map(grown);
            let count = wanted.or(counts[0].filter(|&count| count > 0));
            let by_port = count.filter(|_| name != "num_cqovf");
            ensure!(
                count.is_some() && counts == [count, by_port, by_port.and(Some(0))],
                "{case}: {name} of the card and its ports grew by {counts:?}, not by {wanted:?}"
            );
        }
        before = after;
    }
    let device = t.device(BY_PORT)?;
    let shown = t.sh(&format!("rdma statistic show link {device}/1"))?;
    has(&shown, &[" sq_num_lpe 6 ", " rq_num_rae 18 "])
}

fn errors_between_cards(t: &mut Session<'_>) -> Result<()> {
    let counts = |t: &mut Session<'_>| -> Result<_> {
        let all = [hw_counters(t, PLAIN)?, hw_counters(t, BY_PORT)?];
        Ok(all.map(|all| {
            ["rq_num_lle", "sq_num_rire"].map(|name| all[&format!("./hw_counters/{name}")])
        }))
    };
    let [[a, b], [c, d]] = counts(t)?;
    verbs_test(t, "short-receive", BY_PORT, PLAIN)?;
    let after = counts(t)?;
    ensure!(
        after == [[a + 1, b], [c, d + 1]],
        "the counts are {after:?}"
    );
    Ok(())
}

fn mlx5_counters(t: &mut Session<'_>) -> Result<String> {
    let text = in_device(t, MLX5, "grep . ports/1/{,hw_}counters/*")?;
    has(
        &text,
        &[
            "/symbol_error:1001$",
            "/port_rcv_data:15000000501$",
            "/port_xmit_packets:7000000303$",
            "/out_of_buffer:25$",
        ],
    )?;
    Ok(text)
}

/// node_exporter gives up on all cards if it cannot read one of these.
fn exporter_files(t: &mut Session<'_>) -> Result<()> {
    let script =
        "cd /sys/class/infiniband; cat */{fw_ver,board_id,hca_type} mlx5_*/ports/1/hw_counters/*; \
        for port in */ports/*; do cat $port/{state,phys_state,rate,counters/*}; done";
    t.sh(script).map(drop)
}

fn warnings(t: &mut Session<'_>) -> Result<()> {
    // The first card's firmware has no event for cables.
    t.guest.model.fault(PLAIN, "bad-cable=1")?;
    for (card, fault, text) in [
        (PLAIN, "overheat", "112"),
        (BY_PORT, "bad-cable=2", "cable"),
        (BY_PORT, "unsupported-cable", "nsupported cable"),
    ] {
        t.until_logged(text, |t| t.guest.model.fault(card, fault))?;
    }
    let ([plain, by_port], log) = (
        [PLAIN, BY_PORT].map(|card| t.guest.pci_address(card)),
        t.log()?,
    );
    has(
        &log,
        &[
            &format!("{plain}: (Temperature .* 105 .* 112|the card is overheating: it is at 112 .* is 105)$"),
            &format!("{by_port}: (Bad cable detected on port 2|port 2: bad cable)$"),
        ],
    )?;
    ensure!(
        has(&log, &[&format!("{plain}: .*cable")]).is_err(),
        "the first card reported a cable"
    );
    Ok(())
}

fn interrupts(t: &mut Session<'_>) -> Result<String> {
    let text = t.sh(r"grep -oE '\S+@\S+$' /proc/interrupts | grep -v mlx5 | sort")?;
    let [plain, sinai] = [PLAIN, SINAI].map(|card| t.guest.pci_address(card));
    has(
        &text,
        &[
            &format!("^mlx4-2@{plain}$"),
            &format!("^ib_mthca-comp@pci:{sinai}$"),
        ],
    )?;
    Ok(text)
}

/// Unbinding waits for a reader whose command is in flight.
fn read_during_unbind(t: &mut Session<'_>) -> Result<()> {
    for (card, command, file) in [
        (BY_PORT, "DIAG_RPRT", "sq_num_lpe"),
        (MLX5, "QUERY_Q_COUNTER", "out_of_buffer"),
    ] {
        let path = format!("ports/1/hw_counters/{file}");
        let (count, struck) = (hw_counters(t, card)?[&path], t.stats(card)?.faults_injected);
        t.guest.model.fault(card, &format!("late:{command}=1500"))?;
        // A second read would find the file gone.
        let reader = t.spawn(&format!("head -n1 {}/infiniband/*/{path}", t.pci(card)));
        for _ in 0..300 {
            if t.stats(card)?.faults_injected > struck {
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        ensure!(
            t.stats(card)?.faults_injected > struck,
            "{command} was not sent"
        );
        t.unbind(card)?;
        has(&t.join(&reader, "the reader")?, &[&format!("^{count}$")])?;
    }
    Ok(())
}

fn read_when_stopped(t: &mut Session<'_>) -> Result<()> {
    hw_counters(t, PLAIN)?;
    t.sh(
        "cd /sys/module/ib_rhca/parameters; echo 0 >internal_err_reset; echo 300 >cmd_timeout_ms",
    )?;
    let read = format!("cat {}/infiniband/*/hw_counters/sq_num_lpe", t.pci(PLAIN));
    t.guest.model.fault(PLAIN, "hang:DIAG_RPRT")?;
    has(&t.attempt(&read)?.stderr, &["timed out"])?;
    let sent = t.stats(PLAIN)?.commands;
    has(&t.sh(&read)?, &["^0$"])?;
    ensure!(
        t.stats(PLAIN)?.commands == sent,
        "the stopped card got a command"
    );
    t.unbind(PLAIN)
}

pub fn suite() -> Suite {
    let mut suite = Suite::in_guest("monitors", Machine::new(&CARDS, Stage::Subnet));
    for (card, name) in [
        "connectx3",
        "connectx3-diagnostics",
        "connectx5",
        "sinai",
        "connectx2",
    ]
    .into_iter()
    .enumerate()
    {
        suite.compare(format!("files/{name}"), same, move |t| files(t, card));
    }
    suite.add("errors", errors);
    suite.add("errors-between-cards", errors_between_cards);
    suite.compare("mlx5-counters", same, mlx5_counters);
    suite.add("exporter-files", exporter_files);
    suite.add("warnings", warnings);
    suite.compare("interrupts", same, interrupts);
    // These take cards away, so they come last.
    suite
        .add("read-during-unbind", read_during_unbind)
        .rust_only();
    suite
        .add("read-when-stopped", read_when_stopped)
        .rust_only();
    suite.sampled(4, 4)
}

fn scrape(t: &mut Session<'_>) -> Result<String> {
    let exporter = t.spawn(
        "exec prometheus-node-exporter --collector.disable-defaults --collector.infiniband \
         --web.listen-address=127.0.0.1:9100",
    );
    let page = t.until(
        r"{ printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3; } 3<>/dev/tcp/127.0.0.1/9100",
    )?;
    exporter.kill();
    t.guest.wait(&exporter)?;
    has(
        &page,
        &[r#"^node_scrape_collector_success\{collector="infiniband"\} 1$"#],
    )?;
    Ok(page)
}

fn beside_stopped_cards(t: &mut Session<'_>) -> Result<()> {
    t.sh("echo 0 >/sys/module/ib_rhca/parameters/internal_err_reset")?;
    for card in (0..CARDS.len()).filter(|&card| card != PLAIN) {
        t.until_logged("stays stopped", |t| {
            t.guest.model.fault(card, "catastrophic")
        })?;
    }
    let (live, dead) = (t.device(PLAIN)?, t.device(BY_PORT)?);
    let state =
        |device, id| format!(r#"^node_infiniband_state_id\{{device="{device}",port="1"\}} {id}$"#);
    has(&scrape(t)?, &[&state(live, 2), &state(dead, 1)])
}

fn exporter_series(t: &mut Session<'_>) -> Result<String> {
    let page = scrape(t)?;
    for card in 0..CARDS.len() {
        let device = t.device(card)?;
        has(
            &page,
            &[&format!(
                r#"^node_infiniband_state_id\{{device="{device}",port="1"\}} \d$"#
            )],
        )?;
    }
    has(
        &page,
        &[r#"^node_infiniband_link_downed_total\{device="mlx5_0",port="1"\} 3$"#],
    )?;
    let series = page
        .lines()
        .filter(|line| line.starts_with("node_infiniband_"));
    Ok(Vec::from_iter(series).join("\n"))
}

/// With no subnet manager nothing is sent, so both drivers must give the same values.
pub fn exporter() -> Suite {
    let machine = Machine {
        packages: &["prometheus-node-exporter"],
        ..Machine::new(&CARDS, Stage::Loaded)
    };
    let mut suite = Suite::in_guest("exporter", machine);
    suite
        .compare("series", same, exporter_series)
        .tier(Tier::Soak);
    suite
        .add("stopped-cards", beside_stopped_cards)
        .tier(Tier::Soak)
        .rust_only();
    suite
}
