// SPDX-License-Identifier: GPL-2.0

//! What happens between a card's death and its restart, and what must not happen then.

use super::client;
use super::verbs::{start_traffic, verbs_test};
use crate::check::{has, lacks};
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier};
use anyhow::{ensure, Result};
use std::time::{Duration, Instant};
use vm::KernelChoice;

const STAY_STOPPED: &str = "internal_err_reset=0";
const DEATH: &str = "catastrophic error; resetting";

fn fault(t: &mut Session<'_>, card: usize, spec: &str) -> Result<()> {
    t.guest.model.fault(card, spec)
}

/// Runs `cause`, and waits until the card has been registered again under its name.
pub fn restart(
    t: &mut Session<'_>,
    card: usize,
    cause: impl FnOnce(&mut Session<'_>) -> Result<()>,
) -> Result<()> {
    let line = format!(
        "{}: {}: firmware",
        t.guest.pci_address(card),
        t.device(card)?
    );
    t.until_logged(&line, cause)
}

pub fn kill_and_restart(t: &mut Session<'_>, card: usize) -> Result<()> {
    restart(t, card, |t| fault(t, card, "catastrophic"))
}

/// Waits until the card has been sent more than `count` of `command`.
fn until_sent(t: &mut Session<'_>, card: usize, command: &str, count: u64) -> Result<()> {
    t.until(&format!(
        "hcactl stats --json | jq -e '.[{card}].commands.{command} > {count}'"
    ))
    .map(drop)
}

fn sent(t: &Session<'_>, card: usize, command: &str) -> Result<u64> {
    Ok(*t.stats(card)?.commands.get(command).unwrap_or(&0))
}

/// The card is stopped while the core frees the CQ of its MAD layer. The card must be bound.
pub fn stop_while_freeing_a_cq(t: &mut Session<'_>, card: usize) -> Result<()> {
    t.until_logged("HW2SW_CQ failed: INTERNAL_ERR; resetting", |t| {
        fault(t, card, "fail:HW2SW_CQ")?;
        t.unbind(card)
    })
}

/// KASAN sees that only if the work runs late enough, so the core's tracepoints must tell.
fn freed_cq(t: &mut Session<'_>, card: usize) -> Result<()> {
    for _ in 0..3 {
        t.bind(t.driver, card, "")?;
        let trace = t.traced(&["rdma_core/cq_free", "rdma_core/cq_schedule"], |t| {
            stop_while_freeing_a_cq(t, card)
        })?;
        has(&trace, &["cq_free: cq.id=0"])?;
        lacks(&trace, "cq_free: cq.id=0(?s:.*)cq_schedule: cq.id=0")?;
    }
    t.unload(t.driver, card)
}

/// The card dies while a process makes a CQ. It must be bound, and is left stopped.
pub fn half_made_cq(t: &mut Session<'_>, card: usize) -> Result<()> {
    let set = |t: &mut Session<'_>, reset: u32, timeout: u32| {
        t.busybox(&format!(
            "cd /sys/module/ib_rhca/parameters; echo {reset} >internal_err_reset; echo {timeout} >cmd_timeout_ms"
        ))
    };
    set(t, 0, 2000)?;
    fault(t, card, "hang:SW2HW_CQ#2")?;
    let result = verbs_test(t, "no-events", card, card);
    // Writing 1 restarts a card that was left stopped.
    let restarted = restart(t, card, |t| set(t, 1, 60000).map(drop));
    result.and(restarted)?;
    has(
        &t.log()?,
        &["SW2HW_CQ failed: timed out(?s:.*)stays stopped"],
    )
}

/// A kernel client drains its QPs after the card has died. The card must be bound.
pub fn drain(t: &mut Session<'_>, card: usize, kernel: &KernelChoice) -> Result<()> {
    client::load(t, kernel, "")?;
    let result = kill_and_restart(t, card);
    t.sh("rmmod test_client").and(result)?;
    let lines = [
        "at the stop: 1 notified, 1 flushed",
        "after a post: 0 notified",
        "after arming: 1 notified, 1 flushed",
        "last WQE from elsewhere",
        "the idle CQ: 0 notified",
        "a send: 1 flushed to its CQ, 0 to the other",
    ];
    has(&t.log()?, &lines)
}

fn slow_client(t: &mut Session<'_>, card: usize) -> Result<()> {
    client::load(t, &KernelChoice::Stock, "linger=14")?;
    let result = kill_and_restart(t, card);
    t.sh("rmmod test_client").and(result)?;
    has(
        &t.log()?,
        &[r"has waited \d+ s for test_client_remove \[test_client]"],
    )
}

/// A process goes on ringing while its card dies, and while a verb of another's stops it.
fn doorbells(t: &mut Session<'_>, card: usize) -> Result<()> {
    let device = t.device(card)?;
    let destroy_a_cq = format!("! ibv_rc_pingpong -d {device}");
    for (spec, script) in [("catastrophic", ":"), ("fail:HW2SW_CQ", &destroy_a_cq)] {
        let ringer = start_traffic(t, "doorbells", card, card)?;
        let before = t.stats(card)?;
        restart(t, card, |t| {
            fault(t, card, spec).and_then(|()| t.sh(script).map(drop))
        })?;
        t.busybox(": >/tmp/removed")?;
        t.join(&ringer, "doorbells")?;
        let after = t.stats(card)?;
        ensure!(after.resets > before.resets, "the chip was not reset");
        let accesses = after.reset_accesses - before.reset_accesses;
        ensure!(
            accesses == 0,
            "after {spec}, {accesses} accesses met a reset"
        );
    }
    Ok(())
}

fn kept_memory(t: &mut Session<'_>, card: usize) -> Result<()> {
    fault(t, card, "fail:HW2SW_MPT")?;
    verbs_test(t, "kept-memory", card, card)?;
    has(&t.log()?, &["HW2SW_MPT failed: INTERNAL_ERR; resetting"])
}

/// Commands that fail because the card has been stopped are not why it was.
fn first_cause(t: &mut Session<'_>, card: usize) -> Result<()> {
    let device = t.device(card)?;
    for _ in 0..3 {
        let before = sent(t, card, "MAD_IFC")?;
        let readers = t.spawn(&format!(
            "exec verbs-test state-readers --device {device} --seconds 60"
        ));
        until_sent(t, card, "MAD_IFC", before + 200)?;
        kill_and_restart(t, card)?;
        t.guest.wait(&readers)?;
    }
    let log = t.log()?;
    ensure!(
        log.matches(DEATH).count() == 3 && log.matches("; resetting").count() == 3,
        "another cause was given"
    );
    Ok(())
}

fn dies_in_probe(t: &mut Session<'_>, card: usize) -> Result<()> {
    let before = sent(t, card, "INIT_HCA")?;
    fault(t, card, "hang:INIT_HCA")?;
    let (address, driver) = (
        t.guest.pci_address(card),
        t.guest.pci_driver(card, t.driver),
    );
    let probe = t.spawn(&format!(
        "echo 0 >/sys/bus/pci/drivers_autoprobe; modprobe ib_rhca; echo {address} >/sys/bus/pci/drivers/{driver}/bind"
    ));
    until_sent(t, card, "INIT_HCA", before)?;
    let start = Instant::now();
    fault(t, card, "catastrophic")?;
    ensure!(t.guest.wait(&probe)?.status != 0, "the probe succeeded");
    let took = start.elapsed();
    t.unload(t.driver, card)?;
    ensure!(took.as_secs() < 50, "the probe waited for its time-out");
    has(&t.log()?, &[DEATH])
}

/// Another card of the family is bound while the first is away.
fn name_is_kept(t: &mut Session<'_>, first: usize, second: usize) -> Result<()> {
    let name = t.device(first)?;
    fault(t, first, "late:QUERY_FW=8000")?;
    t.until_logged("restarting the card", |t| fault(t, first, "catastrophic"))?;
    t.bind(t.driver, second, "")?;
    let other = t.device(second)?;
    t.until(&format!("ls {}/infiniband | grep .", t.pci(first)))?;
    let now = t.device(first)?;
    ensure!(now == name, "{name} came back as {now}, beside {other}");
    Ok(())
}

/// Events go on coming while the card is stopped, and some chips ignore INTx Disable.
fn intx(t: &mut Session<'_>, card: usize) -> Result<()> {
    let before = t.stats(card)?;
    restart(t, card, |t| {
        fault(t, card, "fail:HW2SW_CQ")?;
        let (user, start) = (t.spawn("! ibv_rc_pingpong"), Instant::now());
        while t.stats(card)?.resets == before.resets {
            ensure!(start.elapsed().as_secs() < 60, "the card was not reset");
            fault(t, card, "random-events=1")?;
            std::thread::sleep(Duration::from_millis(2));
        }
        fault(t, card, "clear")?;
        t.join(&user, "ibv_rc_pingpong").map(drop)
    })?;
    let after = t.stats(card)?;
    ensure!(after.interrupts > before.interrupts, "no interrupt came");
    let unheeded = after.intx_while_disabled - before.intx_while_disabled;
    ensure!(
        unheeded == 0,
        "INTx was raised {unheeded} times while disabled"
    );
    lacks(&t.log()?, "nobody cared")
}

/// mlx5 firmware survives most of what it reports.
fn mlx5_health(t: &mut Session<'_>, card: usize) -> Result<()> {
    let before = t.stats(card)?.resets;
    t.until_logged("health counter has stopped", |t| {
        fault(t, card, "firmware-assert")?;
        fault(t, card, "stall-health")
    })?;
    has(&t.sh("ibv_devinfo")?, &["PORT_DOWN"])?;
    ensure!(t.stats(card)?.resets == before, "the card was reset");
    let lines = t.log()?.matches("and goes on").count();
    ensure!(lines == 1, "the syndrome was logged {lines} times");
    fault(t, card, "clear")?;
    restart(t, card, |t| fault(t, card, "nic-disabled"))?;
    kill_and_restart(t, card)?;
    has(&t.log()?, &["has disabled the function; resetting", DEATH])
}

type Case = fn(&mut Session<'_>, usize) -> Result<()>;

pub fn suite() -> Suite {
    let cards = ["connectx3", "tavor", "sinai", "connectx5"];
    let mut suite = Suite::in_guest("stopping", Machine::new(&cards, Stage::Booted));
    let rare = Tier::OneIn(8);
    // Each runs with the card bound, given these parameters. It has a tier for the first card.
    let cases: [(&str, &str, Tier, Case); 7] = [
        ("doorbells", "", Tier::Always, doorbells),
        ("kept-memory", STAY_STOPPED, Tier::Always, kept_memory),
        ("half-made-cq", "", rare, half_made_cq),
        ("drain", "", Tier::Always, |t, card| {
            drain(t, card, &KernelChoice::Stock)
        }),
        ("first-cause", "", rare, first_cause),
        ("slow-client", "", rare, slow_client),
        ("intx", "msi_x=0", rare, intx),
    ];
    for (card, name) in suite.cards().into_iter().take(3) {
        let tier = |first| if card == 0 { first } else { Tier::Soak };
        for (case, parameters, first, body) in cases {
            let body = move |t: &mut Session<'_>| t.with_card(card, parameters, |t| body(t, card));
            suite
                .add(format!("{case}/{name}"), body)
                .tier(tier(first))
                .rust_only();
        }
        let unbound: [(_, Case); 2] = [("freed-cq", freed_cq), ("dies-in-probe", dies_in_probe)];
        for (case, body) in unbound {
            let body = move |t: &mut Session<'_>| body(t, card);
            suite
                .add(format!("{case}/{name}"), body)
                .tier(tier(Tier::Always))
                .rust_only();
        }
    }
    let names = |t: &mut Session<'_>| t.with_card(2, "", |t| name_is_kept(t, 2, 1));
    suite
        .add("name-is-kept", names)
        .tier(Tier::OneIn(3))
        .rust_only();
    let health = |t: &mut Session<'_>| t.with_card(3, "", |t| mlx5_health(t, 3));
    suite
        .add("health/connectx5", health)
        .tier(Tier::OneIn(3))
        .rust_only();
    suite
}
