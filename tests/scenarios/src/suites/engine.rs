// SPDX-License-Identifier: GPL-2.0

//! The command engine when the firmware is late, refuses, or reports nonsense. The C drivers do
//! not survive all of this, so it runs on the Rust driver alone.

use super::FORMATS;
use crate::check::{find, has, lacks};
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier};
use anyhow::{ensure, Result};
use std::time::{Duration, Instant};
use vm::Family;

/// Sends one MAD_IFC.
const QUERY: &str = "cat /sys/class/infiniband/*/ports/1/state";
const LATE_EVENT: &str = "late or stray";

fn late_command(t: &mut Session<'_>, card: usize) -> Result<()> {
    let timeout = "/sys/module/ib_rhca/parameters/cmd_timeout_ms";
    t.with_card(card, "", |t| {
        t.guest.model.fault(card, "late:MAD_IFC=3000")?;
        let late = t.attempt(&format!(
            "echo 200 >{timeout}; trap 'echo 60000 >{timeout}' EXIT; {QUERY}"
        ))?;
        has(&late.stderr, &["timed out"])?;
        t.until(&format!("{QUERY} | grep INIT"))?;
        has(
            &t.log()?,
            &["MAD_IFC failed: timed out; resetting(?s:.*)restarting the card"],
        )
    })
}

fn killed_caller(t: &mut Session<'_>, card: usize) -> Result<()> {
    t.with_card(card, "", |t| {
        let before = t.stats(card)?.faults_injected;
        let deadline = Instant::now() + Duration::from_secs(60);
        t.guest.model.fault(card, "late:MAD_IFC=3000")?;
        let query = t.spawn(&format!("echo $$ >/tmp/caller; exec {QUERY}"));
        while t.stats(card)?.faults_injected == before {
            ensure!(Instant::now() < deadline, "the query sent no MAD_IFC");
            t.sh("sleep 0.1")?;
        }
        t.sh("kill -KILL $(</tmp/caller) || true; while [[ -e /proc/$(</tmp/caller) ]]; do sleep 0.1; done")?;
        t.guest.wait(&query)?;
        // The process has ended, so its command has been answered, and that was no stray event.
        let stats = t.stats(card)?;
        ensure!(stats.posted.values().sum::<u64>() == stats.completed.values().sum::<u64>(), "the command was abandoned");
        ensure!(has(&t.log()?, &[LATE_EVENT]).is_err(), "the event was not waited for");
        Ok(())
    })
}

/// A refused HW2SW_CQ stops the card while a send that can never complete is outstanding.
fn refused_reclaim(t: &mut Session<'_>, card: usize) -> Result<()> {
    t.with_card(card, "internal_err_reset=0", |t| {
        t.guest.model.fault(card, "drop-doorbells")?;
        let sender = t.spawn("echo $$ >/tmp/sender; exec smpquery -t 100 -D nodeinfo 0,1");
        t.until("grep -s ib_unregister_mad_agent /proc/$(</tmp/sender)/stack")?;

        t.guest.model.fault(card, "fail:HW2SW_CQ")?;
        // It makes its queues, finds that the port has no LID, and ends.
        has(&t.attempt("ibv_rc_pingpong")?.stderr, &["local LID"])?;
        ensure!(t.guest.wait(&sender)?.status != 0, "the switch answered");
        has(&t.log()?, &["HW2SW_CQ failed: .*resetting the card"])?;
        has(&t.sh(QUERY)?, &["DOWN"])
    })?;
    t.guest.model.fault(card, "clear")?;
    t.with_card(card, "", |t| has(&t.sh(QUERY)?, &["INIT"]))
}

/// Runs `body` with the card bound. Neither that nor the unbinding may reset the card.
fn without_reset<T>(
    t: &mut Session<'_>,
    card: usize,
    parameters: &str,
    body: impl FnOnce(&mut Session<'_>) -> Result<T>,
) -> Result<T> {
    let result = t.with_card(card, parameters, |t| Ok((t.stats(card)?.resets, body(t)?)));
    t.guest.model.fault(card, "clear")?;
    let (resets, value) = result?;
    ensure!(t.stats(card)?.resets == resets, "the card was reset");
    lacks(&t.log()?, "resetting")?;
    Ok(value)
}

/// An unprivileged user's 200 threads read a port's state for `seconds`, and each command takes
/// `late` milliseconds. Gives the mean and the worst wait.
fn crowd(t: &mut Session<'_>, card: usize, late: u32, seconds: u32) -> Result<(u64, u64)> {
    without_reset(t, card, "cmd_timeout_ms=2000", |t| {
        let (device, before) = (t.device(card)?, t.stats(card)?.commands["MAD_IFC"]);
        t.guest
            .model
            .fault(card, &format!("late:MAD_IFC#all={late}"))?;
        let text = t.sh(&format!(
            "setpriv --reuid=65534 --regid=65534 --clear-groups verbs-test state-readers --device {device} --seconds {seconds}"
        ))?;
        print!("     {text}");
        let number = |pattern| -> Result<u64> { Ok(find(&text, pattern)?.parse()?) };
        let (reads, commands) = (
            number(r"(\d+) reads")?,
            t.stats(card)?.commands["MAD_IFC"] - before,
        );
        ensure!(commands >= reads, "{reads} reads sent {commands} commands");
        Ok((number(r"mean (\d+)")?, number(r"worst (\d+)")?))
    })
}

fn long_queue(t: &mut Session<'_>, card: usize) -> Result<()> {
    let (_, worst) = crowd(t, card, 400, 0)?;
    ensure!(worst > 2000, "nobody waited past the time-out");
    Ok(())
}

fn fair_queue(t: &mut Session<'_>, card: usize) -> Result<()> {
    let (mean, worst) = crowd(t, card, 50, 30)?;
    ensure!(worst <= 3 * mean, "a thread was passed over");
    Ok(())
}

/// Starved firmware keeps the go bit for 15 s, while a second command waits to be posted.
fn busy_register(t: &mut Session<'_>, card: usize) -> Result<()> {
    without_reset(t, card, "", |t| {
        t.guest.model.fault(card, "busy:MAD_IFC=15000")?;
        let both = format!("{QUERY} & {QUERY}; wait $!; echo $SECONDS");
        has(&t.sh(&both)?, &["INIT\n.*INIT\n(1[4-9]|[2-9].)$"])
    })
}

/// The commands that undo what lent the card no memory are refused.
fn refused_undoing(t: &mut Session<'_>, card: usize) -> Result<()> {
    let commands = match t.family(card) {
        Family::InfiniHost => &["CLOSE_IB", "CONF_SPECIAL_QP", "MAP_EQ"][..],
        Family::ConnectX => &["CLOSE_PORT", "CONF_SPECIAL_QP", "MAP_EQ"],
        Family::Mlx5 => &["DEALLOC_Q_COUNTER"],
    };
    without_reset(t, card, "", |t| {
        let fail = |command| t.guest.model.fault(card, &format!("fail:{command}"));
        commands.iter().try_for_each(fail)
    })?;
    let log = t.log()?;
    let failed = |command| has(&log, &[&format!("{command} .*failed")]);
    commands.iter().try_for_each(failed)
}

/// The model's Arbel refuses the SYS_DIS that turns its attached memory off.
fn refused_sys_dis(t: &mut Session<'_>, card: usize) -> Result<()> {
    without_reset(t, card, "", |_| Ok(()))?;
    ensure!(
        t.stats(card)?.commands.contains_key("SYS_DIS"),
        "no SYS_DIS was sent"
    );
    lacks(&t.log()?, "SYS_DIS")
}

/// ConnectX's first two queries of a port are for its capability mask and its SL-to-VL table.
fn refused_port_queries(t: &mut Session<'_>, card: usize) -> Result<()> {
    for nth in [1, 2] {
        t.guest.model.fault(card, &format!("fail:MAD_IFC#{nth}"))?;
        t.with_card(card, "", |t| has(&t.sh(QUERY)?, &["INIT"]))?;
    }
    has(&t.log()?, &["MAD_IFC .*failed(?s:.*)MAD_IFC .*failed"])
}

fn refused_probe(t: &mut Session<'_>, card: usize, parameters: &str, line: &str) -> Result<()> {
    ensure!(
        t.bind(t.driver, card, parameters).is_err(),
        "the probe succeeded"
    );
    t.unload(t.driver, card)?;
    has(&t.log()?, &[line])
}

pub fn suite() -> Suite {
    let [tavor, sinai, connectx] = FORMATS;
    let cards = [
        tavor,
        sinai,
        connectx,
        "sinai-absurd-limit",
        "arbel-lam",
        "connectx5",
    ];
    let mut suite = Suite::in_guest("engine", Machine::new(&cards, Stage::Booted));
    suite
        .add("late-command", |t| late_command(t, 1))
        .rust_only();
    suite
        .add("killed-caller", |t| killed_caller(t, 0))
        .rust_only();
    // The other two arm their event queues by doorbell, so there the fault would stall commands.
    suite
        .add("refused-reclaim", |t| refused_reclaim(t, 1))
        .rust_only();
    type Case = fn(&mut Session<'_>, usize) -> Result<()>;
    let alive: [(&str, usize, Tier, Case); 9] = [
        ("long-queue", 1, Tier::Always, long_queue),
        ("fair-queue/sinai", 1, Tier::Soak, fair_queue),
        ("fair-queue/connectx3", 2, Tier::Soak, fair_queue),
        ("busy-register", 0, Tier::OneIn(3), busy_register),
        ("refused-undoing/tavor", 0, Tier::OneIn(3), refused_undoing),
        (
            "refused-undoing/connectx3",
            2,
            Tier::Always,
            refused_undoing,
        ),
        (
            "refused-undoing/connectx5",
            5,
            Tier::OneIn(3),
            refused_undoing,
        ),
        ("refused-sys-dis", 4, Tier::OneIn(3), refused_sys_dis),
        (
            "refused-port-queries",
            2,
            Tier::OneIn(3),
            refused_port_queries,
        ),
    ];
    for (case, card, tier, body) in alive {
        suite
            .add(case, move |t| body(t, card))
            .tier(tier)
            .rust_only();
    }
    suite
        .add("bad-parameter", |t| {
            refused_probe(t, 2, "num_qp=16", "num_qp=16 is out of range")
        })
        .rust_only();
    suite
        .add("absurd-limit", |t| {
            refused_probe(t, 3, "", "unusable log_max_requester_per_qp 0x20")
        })
        .rust_only();
    suite
}
