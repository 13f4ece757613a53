// SPDX-License-Identifier: GPL-2.0

//! A program whose device is taken from it.

use crate::rig::Rig;
use crate::Options;
use anyhow::{ensure, Result};
use std::time::Duration;
use verbs::sys::*;
use verbs::Pd;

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
