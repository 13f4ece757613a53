// SPDX-License-Identifier: GPL-2.0

//! A program whose card dies, or whose device is taken from it.

use crate::rig::Rig;
use crate::Options;
use anyhow::{ensure, Result};
use std::time::{Duration, Instant};
use verbs::sys::*;
use verbs::{page_size, Buffer, Channel, Context, Cq, Mr, Pd};

/// Whoever removes the device makes this file afterwards.
const REMOVED: &str = "/tmp/removed";

/// Sends until the device-fatal event. Gives the number of messages, each of which has arrived.
fn send_until_fatal(rig: &Rig, pair: &(verbs::Qp, verbs::Qp)) -> Result<u64> {
    for id in 0.. {
        pair.1.receive(id, &rig.landing(id))?;
        pair.0.send(rig.message(id))?;
        while rig
            .a
            .cq
            .poll()?
            .is_none_or(|done| done.status != IBV_WC_SUCCESS)
        {
            if rig.a.context.next_event(Duration::from_millis(2))? == Some(IBV_EVENT_DEVICE_FATAL) {
                return Ok(id);
            }
        }
        rig.b.cq.success(id)?;
        rig.verify()?;
        if id == 3 {
            println!("traffic is flowing");
        }
    }
    unreachable!("the ids do not run out")
}

/// Holds the device open and mapped throughout its removal, and uses it afterwards. The peer must
/// be another card.
pub fn until_removed(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let pair = rig.reliable()?;
    let member = rig.a.datagram_qp()?;
    member.set_member(
        crate::multicast::random_group(),
        crate::multicast::LID,
        true,
    )?;
    let sent = send_until_fatal(&rig, &pair)?;
    while std::fs::remove_file(REMOVED).is_err() {
        std::thread::sleep(Duration::from_millis(100));
    }
    // This writes to what was the doorbell page.
    pair.0.send(rig.message(sent + 1))?;
    ensure!(
        Pd::new(&rig.a.context).is_err(),
        "the removed device made a domain"
    );
    println!("{sent} messages arrived whole");
    // The kernel has destroyed the objects already.
    std::mem::forget((pair, member, rig));
    Ok(())
}

/// Rings a doorbell every few milliseconds, whatever becomes of the device.
pub fn doorbells(options: &Options) -> Result<()> {
    let cq = Cq::new(&Context::open(Some(&options.device))?, 1)?;
    println!("ringing");
    while std::fs::remove_file(REMOVED).is_err() {
        cq.arm(false)?;
        std::thread::sleep(Duration::from_millis(5));
    }
    // The kernel has destroyed it already.
    std::mem::forget(cq);
    Ok(())
}

/// The card must die at its second SW2HW_CQ, and stay stopped. Neither the CQ that was made nor the
/// one that was not may be notified.
pub fn no_events(options: &Options) -> Result<()> {
    let context = Context::open(Some(&options.device))?;
    let channel = Channel::new(&context)?;
    let _made = Cq::notifying(&context, 1, Some(&channel), 0)?;
    let second = Cq::notifying(&context, 1, Some(&channel), 0);
    ensure!(second.is_err(), "the card did not die");
    context.expect_event(IBV_EVENT_DEVICE_FATAL)?;
    ensure!(
        !channel.notified(Duration::from_secs(3))?,
        "a CQ that was never armed was notified"
    );
    Ok(())
}

/// The card must refuse its next HW2SW_MPT, and stay stopped. The region's pages must then stay pinned
/// until the reset is over, which takes a second.
pub fn kept_memory(options: &Options) -> Result<()> {
    let pinned = || crate::proc_number("/proc/self/status", "VmPin:");
    let pd = Pd::new(&Context::open(Some(&options.device))?)?;
    let mr = Mr::new(&pd, &Buffer::new(8 * page_size())?, 0)?;
    ensure!(pinned()? > 0, "nothing is pinned");
    let start = Instant::now();
    drop(mr);
    while pinned()? > 0 {
        ensure!(start.elapsed().as_secs() < 60, "the pages stay pinned");
        std::thread::sleep(Duration::from_millis(20));
    }
    let kept = start.elapsed();
    ensure!(kept.as_secs() > 0, "the pages were unpinned after {kept:?}");
    Ok(())
}
