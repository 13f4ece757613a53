// SPDX-License-Identifier: GPL-2.0

//! The two work queues of a kernel QP: posting to them, and retiring their WQEs. Only making and
//! dropping them may sleep.

use super::{segments::data_segments, DataPath, SharedQueue};
use crate::{
    ib::{completion::PolledCqe, flush::Flusher, qp_state::QpSetup},
    prelude::*,
    queue::{in_batches, Doorbells, Outstanding, RecvQueue, SendQueue},
};
use rdma::{
    event::QpHandle,
    qp::QueuePairs,
    wr::{RecvList, SendList, SendWr},
};

#[pin_data]
pub(crate) struct WorkQueues<F: DataPath> {
    #[pin]
    send_lock: SpinLockIrq<F::SendState>,
    #[pin]
    recv_lock: SpinLockIrq<()>,
    sends: Outstanding,
    receives: Outstanding,
    pub(crate) sq: F::Sq,
    rq: F::Rq,
    srq: Option<Arc<SharedQueue<F::SrqQueue>>>,
    pub(crate) memory: Arc<Buffer>,
    pub(crate) handle: Arc<QpHandle>,
    pub(crate) setup: QpSetup,
    /// Its owner has asked for the error state.
    pub(crate) in_error: Atomic<bool>,
    /// It is on a RoCE port.
    pub(crate) on_ethernet: Atomic<bool>,
}

impl<F: DataPath> WorkQueues<F> {
    pub(crate) fn new(
        setup: &QpSetup,
        (memory, sq, rq): (Arc<Buffer>, F::Sq, F::Rq),
        srq: Option<Arc<SharedQueue<F::SrqQueue>>>,
        handle: Arc<QpHandle>,
    ) -> Result<Arc<Self>> {
        let init = try_pin_init!(Self {
            send_lock <- new_spinlock_irq!(F::SendState::default()),
            recv_lock <- new_spinlock_irq!(()),
            sends: Outstanding::new(setup.layout.send)?,
            receives: Outstanding::new(setup.layout.recv)?,
            sq,
            rq,
            srq,
            memory,
            handle,
            setup: *setup,
            in_error: Atomic::new(false),
            on_ethernet: Atomic::new(false),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Empties both queues, which the card does not have now.
    pub(crate) fn clear(&self) -> Result {
        {
            let (_send, _recv) = (self.send_lock.lock(), self.recv_lock.lock());
            self.sends.clear();
            self.receives.clear();
        }
        self.in_error.store(false, Relaxed);
        self.handle.forget_last_wqe();
        self.sq.clear()?;
        self.rq.clear()
    }

    /// Changes what the family keeps for the send queue.
    pub(crate) fn update_send_state(&self, update: impl FnOnce(&mut F::SendState)) {
        update(&mut self.send_lock.lock());
    }

    /// Posts `requests`. `write` is given each with its counter, and writes all of its WQE but the words
    /// that hand that to the card.
    #[inline(always)]
    pub(crate) fn post_send<'a, T: QueuePairs>(
        &self,
        doorbells: &Doorbells,
        flusher: &Flusher,
        requests: &mut SendList<'a, T>,
        write: impl Fn(
            &mut F::SendState,
            u32,
            &SendWr<'a, T::Mr, T::Ah>,
            &SendList<'a, T>,
        ) -> Result<<F::Sq as SendQueue>::Summary>,
    ) -> Result {
        let state = &mut *self.send_lock.lock();
        let post = |starts_batch| {
            let Some(request) = requests.next().transpose()? else {
                return Ok(None);
            };
            let counter = self.sends.next(request.sges.len())?;
            let wqe = write(state, counter, &request, requests)?;
            self.sends.add(counter, request.id)?;
            self.sq.publish(counter, &wqe, starts_batch)?;
            Ok(Some((counter, wqe)))
        };
        in_batches(post, |batch| {
            flusher.ring_doorbell(|| self.sq.ring_doorbell(doorbells, batch))
        })
    }

    pub(crate) fn post_recv(
        &self,
        doorbells: &Doorbells,
        flusher: &Flusher,
        requests: &mut RecvList<'_>,
    ) -> Result {
        let _guard = self.recv_lock.lock();
        let post = |_| {
            let Some(request) = requests.next().transpose()? else {
                return Ok(None);
            };
            let counter = self.receives.next(request.sges.len())?;
            let list = data_segments(request.sges);
            let size = self.rq.wqes().scatter(counter, list)?;
            self.receives.add(counter, request.id)?;
            self.rq.publish(counter.wrapping_sub(1), counter, size)?;
            Ok(Some((counter, size)))
        };
        in_batches(post, |batch| {
            let total = batch.start.wrapping_add(batch.count.into());
            flusher.ring_doorbell(|| self.rq.ring_doorbell(doorbells, batch, total))
        })
    }

    /// Retires the WQE that a CQE names. Returns its id, and unless it was in an SRQ its offset.
    #[inline(always)]
    pub(crate) fn retire(&self, cqe: &PolledCqe) -> Option<(u64, Option<usize>)> {
        let (id, offset) = match (cqe.is_send, &self.srq) {
            (true, _) => self.sends.retire(Some(self.sq.index_of(cqe.wqe)))?,
            (false, None) => self.receives.retire(self.rq.index_of(cqe.wqe))?,
            (false, Some(srq)) => return Some((srq.retire(cqe.wqe)?, None)),
        };
        Some((id, Some(offset)))
    }

    /// Drops a CQE that will not be polled. An SRQ must get its WQE back.
    pub(crate) fn discard(&self, cqe: &PolledCqe) {
        if let (false, Some(srq)) = (cqe.is_send, &self.srq) {
            srq.retire(cqe.wqe);
        }
    }

    /// Whether its owner has yet to hear that it takes no more from its SRQ.
    pub(crate) fn awaits_last_wqe(&self) -> bool {
        self.srq.is_some() && self.in_error.load(Relaxed) && !self.handle.had_last_wqe()
    }

    /// The queues that are flushed to `cqn` on a quiet card, and whether each is the send queue.
    ///
    /// As after any failed send, a datagram QP keeps its receives until it is in the error
    /// state. IPoIB collects its last sends only while it waits for receives.
    fn flushed_to(&self, cqn: u32) -> impl Iterator<Item = (&Outstanding, bool)> {
        let keeps_receives = self.setup.kind.is_datagram() && !self.in_error.load(Relaxed);
        let sends = (self.setup.send_cqn == cqn).then_some((&self.sends, true));
        let receives =
            (self.setup.recv_cqn == cqn && !keeps_receives).then_some((&self.receives, false));
        [sends, receives].into_iter().flatten()
    }

    /// Gives up on the oldest request that would complete on `cqn`. Returns its id, and whether it is
    /// a send.
    pub(crate) fn abandon(&self, cqn: u32) -> Option<(u64, bool)> {
        self.flushed_to(cqn)
            .find_map(|(queue, is_send)| Some((queue.retire(None)?.0, is_send)))
    }

    /// Whether [`Self::abandon`] would find a request.
    pub(crate) fn can_abandon(&self, cqn: u32) -> bool {
        self.flushed_to(cqn).any(|(queue, _)| !queue.is_empty())
    }
}
