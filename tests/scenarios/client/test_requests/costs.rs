// SPDX-License-Identifier: GPL-2.0

//! The operations of the data path whose instructions are counted. After the windows of each, the log
//! says how many they were, and of what.

use crate::{
    marker::counted,
    objects::{until_called, Ah, Cq, Domain, FastRegion, Request, Srq, QKEY},
    Pair, SIGNALED, SOURCE, TARGET,
};
use kernel::prelude::*;
use rdma_bindings as c;

const TIMES: usize = 21;
const LIST: usize = 16;
const VECTORS: u32 = 4;

/// `round` has one window.
fn repeat(name: &str, mut round: impl FnMut() -> Result) -> Result {
    (0..TIMES).try_for_each(|_| round())?;
    pr_info!("{TIMES} windows of {name}\n");
    Ok(())
}

impl Pair<'_> {
    fn message(&self) -> Request {
        Request::new(c::IB_WR_SEND, &[self.domain.entry(SOURCE, 64)])
    }

    /// A list of which only the last is signalled.
    fn messages(&self, count: usize) -> Result<KVec<Request>> {
        let mut list = KVec::from_elem(self.message(), count - 1, GFP_KERNEL)?;
        list.push(self.message().with_flags(SIGNALED), GFP_KERNEL)?;
        Ok(list)
    }

    fn make_room(&self, count: usize) -> Result {
        let scatter = [self.domain.entry(TARGET, 0x100)];
        self.receiver.receive(&scatter, count, 0)
    }

    /// Takes the completion of a list, and those of its `receives`.
    fn finish(&self, receives: usize) -> Result {
        self.cqs[0].wait()?;
        (0..receives).try_for_each(|_| self.cqs[1].wait().map(drop))
    }

    fn count_sends(&self, name: &str, list: &mut [Request], receives: usize) -> Result {
        repeat(name, || {
            self.make_room(receives)?;
            counted(|| self.sender.send(list))?;
            self.finish(receives)
        })
    }

    fn count_receives(&self, name: &str, count: usize) -> Result {
        repeat(name, || {
            counted(|| self.make_room(count))?;
            self.sender.send(&mut self.messages(count)?)?;
            self.finish(count)
        })
    }

    /// An RC send completes after its receive.
    fn count_polls(&self, name: &str, count: usize) -> Result {
        repeat(name, || {
            self.make_room(count.max(1))?;
            self.sender.send(&mut self.messages(count.max(1))?)?;
            self.finish(usize::from(count == 0))?;
            counted(|| self.cqs[1].take(count))
        })
    }

    /// Sends a message, and waits until the armed CQ of either end has called its handler.
    fn interrupt(&self) -> Result {
        until_called(|| self.sender.send(&mut self.messages(1)?))
    }

    fn count_notifications(&self) -> Result {
        let [sends, receives] = self.cqs;
        repeat("poll_cq: one send CQE", || {
            self.make_room(1)?;
            sends.arm(c::IB_CQ_NEXT_COMP)?;
            self.interrupt()?;
            receives.wait()?;
            counted(|| sends.take(1))
        })?;
        repeat("req_notify_cq", || {
            self.make_room(1)?;
            counted(|| receives.arm(c::IB_CQ_NEXT_COMP))?;
            self.interrupt()?;
            self.finish(1)
        })?;
        repeat("a send and its interrupt", || {
            self.make_room(1)?;
            receives.arm(c::IB_CQ_NEXT_COMP)?;
            counted(|| {
                self.interrupt()?;
                // The handler may have run on another processor, which has yet to arm its EQ.
                kernel::sync::rcu::synchronize_rcu();
                Ok::<_, Error>(())
            })?;
            self.finish(1)
        })
    }

    fn count_registrations(&self) -> Result {
        let region = FastRegion::new(self.domain, 4)?;
        let access = c::IB_ACCESS_LOCAL_WRITE | c::IB_ACCESS_REMOTE_WRITE;
        repeat("post_send: registration and send", || {
            let (register, key) = region.registration(SOURCE, 0x2000, access)?;
            self.make_room(1)?;
            counted(|| {
                self.sender
                    .send(&mut [register, self.message().with_flags(SIGNALED)])
            })?;
            self.finish(1)?;
            let invalidate = Request::new(c::IB_WR_LOCAL_INV, &[]).invalidating(key);
            self.sender.send(&mut [invalidate.with_flags(SIGNALED)])?;
            self.finish(0)
        })
    }
}

/// Each window has all of a message's way through one completion vector.
fn vectors(domain: &Domain) -> Result {
    let mut cqs = KVec::new();
    for vector in 0..VECTORS {
        let cq = || Cq::on_vector(domain, vector);
        cqs.push([cq()?, cq()?], GFP_KERNEL)?;
    }
    // All are there at once, so that none has the addresses of another.
    let mut pairs = KVec::new();
    for cqs in &cqs {
        pairs.push(
            Pair::new(domain, cqs, c::IB_QPT_RC, None, |_| {})?,
            GFP_KERNEL,
        )?;
    }
    pairs.iter().try_for_each(|pair| {
        repeat("a vector", || {
            counted(|| {
                pair.make_room(1)?;
                pair.cqs[1].arm(c::IB_CQ_NEXT_COMP)?;
                pair.interrupt()?;
                pair.finish(1)
            })
        })
    })
}

pub(crate) fn run(domain: &Domain) -> Result {
    let cqs = [Cq::new(domain)?, Cq::new(domain)?];
    let (srq, ah) = (
        Srq::new(domain)?,
        Ah::new(domain, domain.pd(), domain.lid()?, false)?,
    );
    let pair = |kind, srq| Pair::new(domain, &cqs, kind, srq, |_| {});
    let (rc, ud) = (pair(c::IB_QPT_RC, None)?, pair(c::IB_QPT_UD, None)?);
    let shared = pair(c::IB_QPT_RC, Some(&srq))?;

    rc.count_sends("post_send: RC", &mut rc.messages(1)?, 1)?;
    let datagram = ud.message().to(&ah, ud.receiver.number(), QKEY);
    ud.count_sends("post_send: UD", &mut [datagram.with_flags(SIGNALED)], 1)?;
    rc.count_sends("post_send: list of 16", &mut rc.messages(LIST)?, LIST)?;
    if domain.has_fast_registration() {
        rc.count_registrations()?;
    }
    rc.count_receives("post_recv: one", 1)?;
    rc.count_receives("post_recv: list of 16", LIST)?;
    shared.count_receives("post_srq_recv: one", 1)?;
    shared.count_receives("post_srq_recv: list of 16", LIST)?;
    rc.count_polls("poll_cq: empty", 0)?;
    rc.count_polls("poll_cq: one receive CQE", 1)?;
    rc.count_polls("poll_cq: 16 CQEs", LIST)?;
    rc.count_notifications()?;
    match domain.vectors() >= VECTORS {
        true => vectors(domain),
        false => Ok(()),
    }
}
