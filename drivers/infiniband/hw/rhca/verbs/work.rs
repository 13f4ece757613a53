// SPDX-License-Identifier: GPL-2.0

//! The work queues of a kernel queue pair, and which of their requests are outstanding.

use super::{
    poll::{Position, Reaped},
    qp::Setup,
    recv::{Receives, SharedQueue},
};
use crate::{hca::Hca, queue::Backing, record::RecordWriter};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        new_spinlock_irq, Arc, SpinLockIrq,
    },
};
use kext::dma::Buffer;
use rdma::{event::QpHandle, qp_attr::QpType};

/// The requests that one doorbell announces. No card takes more.
pub(super) const MAX_BATCH: u8 = 255;

/// Where a work queue's descriptors lie. It is smaller than 256 MiB.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shape {
    /// The descriptors. In the kernel this is a power of two, or 0.
    pub(crate) count: u32,
    /// Log2 of the size of each.
    pub(crate) shift: u32,
    /// Where the first lies in the queue's memory.
    pub(crate) offset: u32,
    /// The requests that may be outstanding.
    pub(crate) max_wr: u32,
    pub(crate) max_sge: u32,
}

impl Shape {
    pub(crate) fn size(&self) -> u32 {
        self.count << self.shift
    }

    pub(crate) fn log_count(&self) -> u8 {
        self.count.checked_ilog2().unwrap_or(0) as u8
    }

    /// Log2 of a descriptor's size in 16-byte units.
    pub(crate) fn log_stride(&self) -> u8 {
        self.shift.saturating_sub(4) as u8
    }

    /// The descriptor that a running `counter` stands at.
    pub(crate) fn index(&self, counter: u32) -> u32 {
        counter & self.count.saturating_sub(1)
    }

    /// That descriptor's offset in the queue's memory.
    pub(crate) fn at(&self, counter: u32) -> u32 {
        self.offset + (self.index(counter) << self.shift)
    }

    /// The descriptor that a completion names.
    pub(super) fn find(&self, position: Position) -> u32 {
        self.index(match position {
            // Some firmware gives the offset -1 for the last receive, which this takes care of.
            Position::Offset(offset) => offset.wrapping_sub(self.offset) >> self.shift,
            Position::Index(index) => index.into(),
        })
    }
}

/// Requests that a doorbell has yet to announce.
#[derive(Clone, Copy)]
pub(crate) struct Batch<F> {
    /// The counter, or in a shared queue the index, of the first.
    pub(crate) start: u32,
    /// What the card must be told about the first.
    pub(crate) first: F,
    pub(crate) count: u8,
}

/// Posts each of `requests`, and rings for them in batches. `post` is told whether its request
/// starts a batch, and gives the request's place and what the card must know of it.
#[inline]
pub(super) fn in_batches<F>(
    mut post: impl FnMut(bool) -> Result<Option<(u32, F)>>,
    ring: impl Fn(&Batch<F>) -> Result,
) -> Result {
    loop {
        let Some((start, first)) = post(true)? else {
            return Ok(());
        };
        let mut batch = Batch {
            start,
            first,
            count: 1,
        };
        let mut more = Ok(true);
        while batch.count < MAX_BATCH && more == Ok(true) {
            more = post(false).map(|posted| posted.is_some());
            batch.count += u8::from(more == Ok(true));
        }
        // What came before a bad request is still posted.
        ring(&batch)?;
        if !more? {
            return Ok(());
        }
    }
}

/// The ids of the requests between two running counters. One thread at a time adds, and one retires.
pub(super) struct Outstanding {
    head: Atomic<u32>,
    tail: Atomic<u32>,
    ids: KVVec<Atomic<u64>>,
    shape: Shape,
}

impl Outstanding {
    fn new(shape: Shape) -> Result<Self> {
        let mut ids = KVVec::with_capacity(shape.count as usize, GFP_KERNEL)?;
        (0..shape.count).try_for_each(|_| ids.push(Atomic::new(0), GFP_KERNEL))?;
        Ok(Self {
            head: Atomic::new(0),
            tail: Atomic::new(0),
            ids,
            shape,
        })
    }

    /// The counter of the next request, if there is room for one with `sges` entries.
    #[inline]
    pub(super) fn next(&self, sges: usize) -> Result<u32> {
        let head = self.head.load(Relaxed);
        if head.wrapping_sub(self.tail.load(Acquire)) >= self.shape.max_wr {
            return Err(ENOMEM);
        }
        (sges <= self.shape.max_sge as usize)
            .then_some(head)
            .ok_or(EINVAL)
    }

    /// Adds the request that [`Self::next`] gave `counter` for, before the card can see it.
    #[inline]
    pub(super) fn add(&self, counter: u32, id: u64) -> Result {
        self.ids
            .get(self.shape.index(counter) as usize)
            .ok_or(EINVAL)?
            .store(id, Relaxed);
        self.head.store(counter.wrapping_add(1), Release);
        Ok(())
    }

    /// Retires all requests up to descriptor `index`, or just the oldest. Gives the last one's id
    /// and offset, or `None` if it is not outstanding.
    #[inline]
    fn retire(&self, index: Option<u32>) -> Option<(u64, usize)> {
        let tail = self.tail.load(Relaxed);
        let skipped = index.map_or(0, |index| self.shape.index(index.wrapping_sub(tail)));
        if skipped >= self.head.load(Acquire).wrapping_sub(tail) {
            return None;
        }
        let counter = tail.wrapping_add(skipped);
        let id = self
            .ids
            .get(self.shape.index(counter) as usize)?
            .load(Relaxed);
        self.tail.store(counter.wrapping_add(1), Release);
        Some((id, self.shape.at(counter) as usize))
    }

    fn is_empty(&self) -> bool {
        self.head.load(Acquire) == self.tail.load(Relaxed)
    }

    fn clear(&self) {
        self.head.store(0, Relaxed);
        self.tail.store(0, Relaxed);
    }
}

/// What QP0 and QP1 put in the headers that they build.
#[derive(Default)]
pub(super) struct Special {
    pub(super) pkey_index: u16,
    pub(super) qkey: u32,
    pub(super) psn: u32,
}

#[pin_data]
pub(crate) struct Queues {
    #[pin]
    pub(super) send_lock: SpinLockIrq<Special>,
    #[pin]
    pub(super) recv_lock: SpinLockIrq<()>,
    pub(super) sends: Outstanding,
    pub(super) receives: Outstanding,
    pub(super) recv: Receives,
    pub(super) srq: Option<Arc<SharedQueue>>,
    pub(super) handle: Arc<QpHandle>,
    /// Where its sends complete, and where its receives do.
    cqns: [u32; 2],
    pub(super) kind: QpType,
    /// Its owner has asked for the error state.
    pub(super) in_error: Atomic<bool>,
    /// The port of QP0 or QP1.
    pub(super) port: u8,
    pub(super) signal_all: bool,
    pub(crate) qpn: u32,
    pub(crate) memory: Arc<Buffer>,
    /// InfiniHost: the key of `memory`.
    pub(crate) lkey: u32,
    pub(crate) send: Shape,
    pub(crate) send_record: RecordWriter,
    /// InfiniHost: room beside each send, for what the card does not take in the descriptor.
    pub(crate) side: Shape,
}

impl Queues {
    pub(super) fn new(
        setup: &Setup,
        backing: &Backing,
        memory: Arc<Buffer>,
        srq: Option<Arc<SharedQueue>>,
        handle: Arc<QpHandle>,
    ) -> Result<Arc<Self>> {
        let (layout, [recv_record, send_record]) = (&setup.layout, &backing.records);
        let init = try_pin_init!(Self {
            send_lock <- new_spinlock_irq!(Special::default()),
            recv_lock <- new_spinlock_irq!(()),
            sends: Outstanding::new(layout.send)?,
            receives: Outstanding::new(layout.recv)?,
            recv: Receives { number: setup.qpn, shared: false, memory: memory.clone(), shape: layout.recv, record: recv_record.writer() },
            srq,
            handle,
            cqns: [setup.send_cqn, setup.recv_cqn],
            kind: setup.kind,
            in_error: Atomic::new(false),
            port: setup.special_port,
            signal_all: setup.signal_all,
            qpn: setup.qpn,
            memory,
            lkey: backing.mapping.lkey,
            send: layout.send,
            send_record: send_record.writer(),
            side: layout.side,
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Empties both queues, which the card does not have now.
    pub(super) fn clear(&self, hca: &Hca) -> Result {
        {
            let (_send, _recv) = (self.send_lock.lock(), self.recv_lock.lock());
            self.sends.clear();
            self.receives.clear();
        }
        self.in_error.store(false, Relaxed);
        self.handle.forget_last_wqe();
        self.send_record.word(0, &[0; 4])?;
        self.recv.record.word(0, &[0; 4])?;
        (0..self.send.count).try_for_each(|index| hca.family.prepare_send(self, index))?;
        self.recv.prepare(hca)
    }

    /// Whether its owner has yet to hear that it takes no more from its SRQ.
    pub(super) fn awaits_last_wqe(&self) -> bool {
        self.srq.is_some() && self.in_error.load(Relaxed) && !self.handle.had_last_wqe()
    }

    /// The queues that are flushed to `cqn` on a quiet card, and whether each is the send queue.
    ///
    /// As after any failed send, a datagram queue pair keeps its receives until it is in the error
    /// state. IPoIB collects its last sends only while it waits for receives.
    fn flushed_to(&self, cqn: u32) -> impl Iterator<Item = (&Outstanding, bool)> {
        let keeps_receives = self.kind.is_datagram() && !self.in_error.load(Relaxed);
        let [send_cqn, recv_cqn] = self.cqns;
        let sends = (send_cqn == cqn).then_some((&self.sends, true));
        let receives = (recv_cqn == cqn && !keeps_receives).then_some((&self.receives, false));
        [sends, receives].into_iter().flatten()
    }

    /// Gives up on the oldest request that would complete on `cqn`. Gives its id, and whether it is
    /// a send.
    pub(super) fn abandon(&self, cqn: u32) -> Option<(u64, bool)> {
        self.flushed_to(cqn)
            .find_map(|(queue, is_send)| Some((queue.retire(None)?.0, is_send)))
    }

    /// Whether [`Self::abandon`] would find a request.
    pub(super) fn can_abandon(&self, cqn: u32) -> bool {
        self.flushed_to(cqn).any(|(queue, _)| !queue.is_empty())
    }

    /// Retires the request that a completion names. Gives its id, and unless it was on a shared
    /// queue its offset.
    #[inline(always)]
    pub(super) fn retire(&self, hca: &Hca, reaped: &Reaped) -> Option<(u64, Option<usize>)> {
        let (id, offset) = match (reaped.is_send, &self.srq, reaped.position) {
            (true, _, position) => self.sends.retire(Some(self.send.find(position)))?,
            (false, Some(srq), position) => return Some((srq.retire(hca, position)?, None)),
            (false, None, Position::Index(_)) => self.receives.retire(None)?,
            (false, None, position) => {
                self.receives.retire(Some(self.recv.shape.find(position)))?
            }
        };
        Some((id, Some(offset)))
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_work)]
mod tests {
    use super::*;
    use core::cell::Cell;

    fn queue(start: u32) -> Result<Outstanding> {
        let queue = Outstanding::new(Shape {
            count: 8,
            shift: 6,
            offset: 4096,
            max_wr: 6,
            max_sge: 2,
        })?;
        queue.head.store(start, Relaxed);
        queue.tail.store(start, Relaxed);
        Ok(queue)
    }

    #[test]
    fn a_completion_retires_the_unsignaled_requests_before_it() -> Result {
        let queue = queue(u32::MAX - 2)?;
        for id in 0..6 {
            queue.add(queue.next(2)?, id)?;
        }
        assert_eq!(queue.next(0).err(), Some(ENOMEM));
        assert_eq!(queue.retire(Some(1)), Some((4, 4096 + 64)));
        assert_eq!(queue.next(3).err(), Some(EINVAL));
        assert_eq!(queue.retire(None), Some((5, 4096 + 128)));
        Ok(())
    }

    #[test]
    fn a_completion_for_no_request_gives_no_id() -> Result {
        let queue = queue(0)?;
        assert_eq!(queue.retire(None), None);
        queue.add(queue.next(0)?, 7)?;
        assert!((1..8).all(|index| queue.retire(Some(index)).is_none()));
        assert_eq!(queue.retire(Some(0)), Some((7, 4096)));
        assert_eq!(queue.retire(Some(0)), None);
        Ok(())
    }

    #[test]
    fn every_request_before_a_bad_one_is_rung_for() {
        for (good, end) in [
            (0, Ok(None)),
            (255, Ok(None)),
            (600, Ok(None)),
            (0, Err(ENOMEM)),
            (255, Err(ENOMEM)),
            (256, Err(EINVAL)),
        ] {
            let (mut posted, rung) = (0, Cell::new(0));
            let post = |first| {
                assert_eq!(first, posted % 255 == 0);
                posted += 1;
                if posted > good {
                    end
                } else {
                    Ok(Some((posted - 1, ())))
                }
            };
            let result = in_batches(post, |batch| {
                assert_eq!(
                    batch.start,
                    rung.replace(batch.start + u32::from(batch.count))
                );
                Ok(())
            });
            assert_eq!((rung.get(), result), (good, end.map(drop)));
        }
    }
}
