// SPDX-License-Identifier: GPL-2.0

//! The command engine when the firmware is late, refuses, or reports nonsense. The C drivers do
//! not survive all of this, so it runs on the Rust driver alone.

use super::FORMATS;
use crate::check::has;
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite};
use anyhow::{ensure, Result};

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
        let sent = |t: &Session<'_>| t.stats(card).map(|stats| stats.commands["MAD_IFC"]);
        let before = sent(t)?;
        t.guest.model.fault(card, "late:MAD_IFC=3000")?;
        let query = t.spawn(&format!("echo $$ >/tmp/caller; exec {QUERY}"));
        while sent(t)? == before {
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
        ensure!(t.attempt(QUERY)?.status != 0, "the stopped card answered");
        Ok(())
    })?;
    t.guest.model.fault(card, "clear")?;
    t.with_card(card, "", |t| has(&t.sh(QUERY)?, &["INIT"]))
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
    let cards = [tavor, sinai, connectx, "sinai-absurd-limit"];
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
