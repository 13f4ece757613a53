// SPDX-License-Identifier: GPL-2.0

//! Completion queues and shared receive queues.

use crate::rig::*;
use crate::{same, Options};
use anyhow::{ensure, Context, Result};
use std::ops::Range;
use std::time::{Duration, Instant};
use verbs::sys::*;
use verbs::{Channel, Cq, Qp, Srq, StampedCq};

const SOON: Duration = Duration::from_secs(30);
const A_WHILE: Duration = Duration::from_millis(100);

/// A connection whose receiver completes on `cq`, and takes its requests from `srq` if given.
pub fn receiving_on(rig: &Rig, cq: &Cq, srq: Option<&Srq>) -> Result<(Qp, Qp)> {
    rig.join(
        IBV_QPT_RC,
        (rig.a.qp(IBV_QPT_RC)?, rig.b.qp_on(IBV_QPT_RC, cq, srq)?),
        |_| {},
    )
}

/// Delivers messages, and leaves the receiver's completions where they are.
pub fn deliver(rig: &Rig, (a, b): &(Qp, Qp), ids: Range<u64>) -> Result<()> {
    for id in ids {
        b.receive(id, &rig.landing(id))?;
        a.send(rig.message(id))?;
        rig.a.cq.success(id)?;
    }
    Ok(())
}

fn collect(cq: &Cq, mut ids: Range<u64>) -> Result<()> {
    ids.try_for_each(|id| cq.success(id).map(drop))
}

pub fn overrun(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let cq = Cq::new(&rig.b.context, 4)?;
    let (a, b) = receiving_on(&rig, &cq, None)?;
    let ids = 0..cq.capacity() as u64 + 4;
    ids.clone()
        .try_for_each(|id| b.receive(id, &rig.landing(id)))?;
    a.send_all(ids.map(|id| rig.message(id)).collect())?;
    rig.b.context.expect_event(IBV_EVENT_CQ_ERR)
}

pub fn resize(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let cq = Cq::new(&rig.b.context, 7)?;
    let pair = receiving_on(&rig, &cq, None)?;
    let mut next = 0;
    for entries in [40, 300, 15, 2000, 7, 63] {
        // Move the ring on, then leave completions in it across the resize.
        let (passing, waiting) = (fastrand::u64(..6), fastrand::u64(1..6));
        deliver(&rig, &pair, next..next + passing)?;
        collect(&cq, next..next + passing)?;
        next += passing;
        deliver(&rig, &pair, next..next + waiting)?;
        cq.resize(entries)
            .with_context(|| format!("ibv_resize_cq to {entries}"))?;
        ensure!(
            (entries..2 * entries).contains(&cq.capacity()),
            "{} entries for {entries}",
            cq.capacity()
        );
        // The entry that marks the resize takes one place.
        let end = next + entries.min(50) as u64 - 1;
        deliver(&rig, &pair, next + waiting..end)?;
        collect(&cq, next..end).with_context(|| format!("after a resize to {entries}"))?;
        next = end;
    }
    ensure!(
        cq.resize(rig.b.context.attributes()?.orig_attr.max_cqe + 1)
            .is_err(),
        "resized beyond max_cqe"
    );
    cq.expect_none()?;
    rig.verify()
}

pub fn notify(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let vectors = rig.b.context.vectors();
    ensure!(vectors > 0, "there is no completion vector");
    for vector in 0..vectors {
        let channel = Channel::new(&rig.b.context)?;
        let cq = Cq::notifying(&rig.b.context, 32, Some(&channel), vector)?;
        let pair = receiving_on(&rig, &cq, None)?;
        // More rounds than the two-bit sequence number of the arming doorbell counts.
        for id in 0..6 {
            cq.arm(false)?;
            deliver(&rig, &pair, id..id + 1)?;
            ensure!(
                channel.notified(SOON)?,
                "vector {vector}: no notification {id}"
            );
            cq.success(id)?;
        }
        deliver(&rig, &pair, 6..7)?;
        cq.success(6)?;
        ensure!(
            !channel.notified(A_WHILE)?,
            "vector {vector}: notified while not armed"
        );

        cq.arm(true)?;
        deliver(&rig, &pair, 7..8)?;
        ensure!(
            !channel.notified(A_WHILE)?,
            "vector {vector}: notified of an unsolicited message"
        );
        pair.1.receive(8, &rig.landing(8))?;
        pair.0.send(rig.message(8).solicited())?;
        ensure!(
            channel.notified(SOON)?,
            "vector {vector}: no notification of a solicited message"
        );
        rig.a.cq.success(8)?;
        collect(&cq, 7..9)?;
    }
    rig.verify()
}

pub fn moderation(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let channel = Channel::new(&rig.b.context)?;
    let cq = Cq::notifying(&rig.b.context, 32, Some(&channel), 0)?;
    let pair = receiving_on(&rig, &cq, None)?;
    let longest = rig.b.context.attributes()?.cq_mod_caps.max_cq_period;
    let (count, microseconds) = (4, longest.min(60_000));
    cq.moderate(count as u16, microseconds)
        .context("ibv_modify_cq")?;
    // The card's clock and this one need not agree exactly.
    let period = Duration::from_micros(microseconds.into()) * 9 / 10;

    // The time from before the first of so many completions until after their notification.
    let notification = |completions: u64| -> Result<Duration> {
        (0..completions).try_for_each(|id| pair.1.receive(id, &rig.landing(id)))?;
        let messages = (0..completions).map(|id| rig.message(id)).collect();
        cq.arm(false)?;
        let start = Instant::now();
        pair.0.send_all(messages)?;
        ensure!(channel.notified(SOON)?, "no notification of {completions}");
        let waited = start.elapsed();
        collect(&rig.a.cq, 0..completions)?;
        collect(&cq, 0..completions)?;
        Ok(waited)
    };
    let waited = notification(1)?;
    ensure!(waited >= period, "notified after only {waited:?}");

    // Only the count can bring a notification before the period. A busy host can hide that in any
    // one round, but it cannot make a round look early.
    let deadline = Instant::now() + SOON;
    while notification(count)? >= period {
        ensure!(Instant::now() < deadline, "the count never ends the period");
    }
    Ok(())
}

pub fn time_stamps(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let attributes = rig.b.context.attributes()?;
    let (mask, kilohertz) = (
        attributes.completion_timestamp_mask,
        attributes.hca_core_clock,
    );
    let cq = StampedCq::new(&rig.b.context, 32)?;
    let pair = receiving_on(&rig, cq.cq(), None)?;

    // Each stamp was taken between two known moments, so no delay can fail the comparison.
    let mut stamps = Vec::new();
    for id in 0..10 {
        let before = Instant::now();
        deliver(&rig, &pair, id..id + 1)?;
        let stamp = cq.next_stamp()?;
        same!(stamp & mask, stamp);
        stamps.push((before, stamp, Instant::now()));
        std::thread::sleep(Duration::from_millis(50));
    }
    for (earlier, later) in stamps
        .iter()
        .zip(&stamps[1..])
        .chain([(&stamps[0], &stamps[9])])
    {
        let seconds = (later.1.wrapping_sub(earlier.1) & mask) as f64 / kilohertz as f64 / 1e3;
        let possible =
            (later.0 - earlier.2).as_secs_f64() * 0.99..(later.2 - earlier.0).as_secs_f64() * 1.01;
        ensure!(
            possible.contains(&seconds),
            "stamps {:#x} and {:#x} are {seconds} s apart, not {possible:?}",
            earlier.1,
            later.1
        );
    }
    Ok(())
}

pub fn shared(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let srq = Srq::new(&rig.b.pd, 16, 2)?;
    let pairs = [(); 3].map(|()| receiving_on(&rig, &rig.b.cq, Some(&srq)));
    let pairs = pairs.into_iter().collect::<Result<Vec<_>>>()?;
    let post = |id| {
        let slot = Rig::slot(id);
        let cut = fastrand::usize(slot.start + 1..slot.end);
        srq.receive(id, &rig.b.sges(&[slot.start..cut, cut..slot.end]))
    };
    (0..10).try_for_each(post)?;
    for id in 0..options.rounds {
        let (a, b) = &pairs[fastrand::usize(..pairs.len())];
        a.send(rig.message(id))?;
        rig.a.cq.success(id)?;
        same!(rig.b.cq.success(id)?.qp_num, b.number);
        rig.verify().with_context(|| format!("round {id}"))?;
        post(id + 10)?;
    }
    pairs[0].1.enter(IBV_QPS_ERR)?;
    rig.b.context.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED)?;
    // The shared requests belong to the other queue pairs too, and are not flushed.
    rig.b.cq.expect_none()
}

pub fn shared_limit(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let srq = Srq::new(&rig.b.pd, 16, 1)?;
    let (a, _b) = receiving_on(&rig, &rig.b.cq, Some(&srq))?;
    let consume = |mut ids: Range<u64>| {
        ids.try_for_each(|id| {
            a.send(rig.message(id))?;
            rig.a
                .cq
                .success(id)
                .and_then(|_| rig.b.cq.success(id))
                .map(drop)
        })
    };
    (0..10).try_for_each(|id| srq.receive(id, &rig.landing(id)))?;
    ensure!(
        srq.arm(2 * srq.query()?.max_wr).is_err(),
        "a limit above the size was accepted"
    );
    srq.arm(5)?;
    same!(srq.query()?.srq_limit, 5);

    consume(0..5)?;
    same!(rig.b.context.next_event(A_WHILE)?, None);
    consume(5..6)?;
    rig.b.context.expect_event(IBV_EVENT_SRQ_LIMIT_REACHED)?;
    same!(srq.query()?.srq_limit, 0);
    consume(6..10)?;
    same!(rig.b.context.next_event(A_WHILE)?, None);
    rig.verify()
}
