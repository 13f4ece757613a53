// SPDX-License-Identifier: GPL-2.0

//! Objects that could outlive what they point to: across namespaces, a stop, and an unbind.

use super::debug::{debug_machine, no_leaks};
use super::verbs::verbs_test;
use super::{client, stopping};
use crate::check::{find, has};
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite};
use anyhow::{ensure, Result};
use vm::{Family, KernelChoice};

/// The card's own agent reports a new node description, which must reach OpenSM.
fn forwards_traps(t: &mut Session<'_>) -> Result<()> {
    t.guest.start_sm(&["-D", "7", "-d2"])?;
    t.sh("echo moved >$(echo /sys/class/infiniband/*)/node_desc
        until grep -q 'Received Generic Notice .* num:144' /var/log/opensm.log; do sleep 0.2; done
        sm=$(</run/opensm.pid); kill $sm; while [[ -e /proc/$sm ]]; do sleep 0.2; done")
        .map(drop)
}

/// The device goes to a container's namespace, dies there, and comes home when that is deleted.
fn namespace(t: &mut Session<'_>, card: usize) -> Result<()> {
    let device = t.device(card)?;
    let listed = |t: &mut Session<'_>, prefix: &str| {
        t.until(&format!("{prefix} rdma dev | grep -w {device}"))
            .map(drop)
    };
    t.sh(&format!(
        "rdma system set netns exclusive; ip netns add box; rdma dev set {device} netns box"
    ))?;
    t.until_logged(&format!(": {device}: firmware"), |t| {
        t.guest.model.fault(card, "catastrophic")
    })?;
    listed(t, "ip netns exec box")?;
    t.sh("ip netns delete box")?;
    listed(t, "")?;
    // InfiniHost's firmware is not told of a new description.
    if t.family(card) == Family::ConnectX {
        forwards_traps(t)?;
    }
    t.sh(&format!(
        "ip netns add box; rdma dev set {device} netns box"
    ))?;
    t.unbind(card)?;
    t.sh("ip netns delete box")?;
    t.bind(t.driver, card, "")
}

fn leave_without_memory(t: &mut Session<'_>, card: usize) -> Result<()> {
    let before = t.stats(card)?.resets;
    t.busybox("cd /sys/kernel/debug/failslab; echo N >ignore-gfp-wait; echo 0 >verbose")?;
    verbs_test(t, "leave-without-memory", card, card)?;
    ensure!(
        t.stats(card)?.resets == before && !t.log()?.contains("resetting"),
        "the card was reset"
    );
    Ok(())
}

/// Under the debug kernel's checkers.
pub fn checked(name: &'static str) -> Suite {
    let mut suite = Suite::in_guest("lifetimes", debug_machine(&[name], Stage::Loaded));
    type Case = fn(&mut Session<'_>, usize) -> Result<()>;
    let cases: [(&str, Case); 5] = [
        ("leave-without-memory", leave_without_memory),
        ("half-made-cq", stopping::half_made_cq),
        ("drain", |t, card| {
            stopping::drain(t, card, &KernelChoice::Debug)
        }),
        ("namespace", namespace),
        ("freed-cq", stopping::stop_while_freeing_a_cq),
    ];
    for (case, body) in cases {
        suite
            .add(format!("{case}/{name}"), move |t| body(t, 0))
            .rust_only();
    }
    suite.add(format!("leaks/{name}"), no_leaks).checks_leaks();
    suite.sampled(1, if name == "tavor" { 12 } else { 4 })
}

/// With runtime power management allowed, the PCI core suspends a function as soon as it is unbound.
fn runtime_suspend(t: &mut Session<'_>, card: usize) -> Result<()> {
    t.bind(t.driver, card, "")?;
    t.sh(&format!("echo auto >{}/power/control", t.pci(card)))?;
    let events = ["rpm/rpm_suspend", "rhca/rhca_command_post"];
    let trace = t.traced(&events, |t| t.unbind(card));
    t.sh(&format!("echo on >{}/power/control", t.pci(card)))?;
    t.unload(t.driver, card)?;
    let (trace, address) = (trace?, t.guest.pci_address(card));
    let later = find(&trace, &format!("rpm_suspend: {address}(?s:.*)"))?;
    has(&trace, &["CLOSE_HCA"])?;
    ensure!(
        !later.contains("rhca_command"),
        "commands followed:\n{later}"
    );
    Ok(())
}

fn leaked_cq(t: &mut Session<'_>, card: usize) -> Result<()> {
    t.bind(t.driver, card, "")?;
    client::load(t, &KernelChoice::Stock, "leak=1")?;
    t.sh("rmmod test_client")?;
    t.unbind(card)?;
    has(&t.log()?, &["have left 1 of their objects behind"])?;
    let address = t.guest.pci_address(card);
    has(&t.sh(&format!("lspci -vvs {address}"))?, &["BusMaster-"])?;
    t.with_card(card, "", |t| has(&t.sh("ibv_devinfo")?, &["PORT_INIT"]))
}

/// These need tracepoints, or leak on purpose.
pub fn unbinding() -> Suite {
    let machine = Machine::new(&["connectx3"], Stage::Booted);
    let mut suite = Suite::in_guest("unbinding", machine);
    suite
        .add("runtime-suspend", |t| runtime_suspend(t, 0))
        .rust_only();
    suite.add("leaked-cq", |t| leaked_cq(t, 0)).rust_only();
    suite.sampled(1, 4)
}
