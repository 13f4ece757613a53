// SPDX-License-Identifier: GPL-2.0

//! The two work queues of a kernel QP: posting to them, and retiring their WQEs. Only making and
//! dropping them may sleep.

use super::{
    post::{post, post_receives},
    segments::data_segments,
    DataPath, Device, SharedQueue,
};
use crate::{
    ib::{completion::PolledCqe, qp_state::QpSetup},
    prelude::*,
    queue::{Batch, Outstanding, QpLayout, RecvQueue, SendQueue, SendSlot},
};
use kext::{lock::IrqLock, new_irq_lock};
use rdma::{
    event::QpHandle,
    qp::QueuePairs,
    wr::{RecvList, RecvWr, SendList, SendWr},
};

/// What the card must be told of a send WQE of the family `F`.
pub(crate) type Summary<F> = <<F as DataPath>::Sq as SendQueue>::Summary;

#[pin_data]
pub(crate) struct WorkQueues<F: DataPath> {
    #[pin]
    send_lock: IrqLock<F::SendState>,
    #[pin]
    recv_lock: IrqLock<()>,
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
            send_lock <- new_irq_lock!(F::SendState::default()),
            recv_lock <- new_irq_lock!(()),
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
        self.send_lock.with(|_, _| self.sends.clear());
        self.recv_lock.with(|(), _| self.receives.clear());
        self.in_error.store(false, Relaxed);
        self.handle.forget_last_wqe();
        self.sq.clear()?;
        self.rq.clear()
    }

    /// Changes what the family keeps for the send queue.
    pub(crate) fn update_send_state(&self, update: impl FnOnce(&mut F::SendState)) {
        self.send_lock.with(|state, _| update(state));
    }

    /// Posts `requests`. `write` is given each with its counter and its slot. It writes all of its WQE but
    /// the words that hand that to the card, and fills the summary in.
    #[inline(always)]
    pub(crate) fn post_send<'a, T: QueuePairs>(
        &self,
        device: &impl Device,
        requests: &mut SendList<'a, T>,
        write: impl Fn(
            &mut F::SendState,
            (u32, SendSlot<'_>),
            (&SendWr<'_, T::Mr, T::Ah>, &SendList<'a, T>),
            &mut Summary<F>,
        ) -> Result,
    ) -> Result {
        self.send_lock.with(
            #[inline(always)]
            |state, section| {
                post(
                    (device, section),
                    requests,
                    #[inline(always)]
                    move |list, plain, batch| {
                        list.with_next(
                            plain,
                            #[inline(always)]
                            |request, list| {
                                let counter = self.sends.next(request.sges.count())?;
                                let (slot, mut wqe) = (self.sq.slot(counter), Default::default());
                                write(state, (counter, slot), (request, list), &mut wqe)?;
                                self.sends.add(counter, request.id);
                                self.sq.publish(slot, counter, &wqe, batch.count == 0)?;
                                batch.add(counter, wqe);
                                Ok(())
                            },
                        )
                    },
                    #[inline(always)]
                    move |doorbells, batch| self.sq.ring_doorbell(doorbells, batch),
                )
            },
        )
    }

    #[inline(always)]
    pub(crate) fn post_recv(&self, device: &impl Device, requests: &mut RecvList<'_>) -> Result {
        self.recv_lock.with(
            #[inline(always)]
            |(), section| {
                post_receives(
                    (device, section),
                    requests,
                    #[inline(always)]
                    move |request, batch| self.add_receive(request, batch),
                    #[inline(always)]
                    move |doorbells, batch| {
                        self.rq
                            .ring_doorbell(doorbells, batch, self.receives.total())
                    },
                )
            },
        )
    }

    #[inline(always)]
    fn add_receive(&self, request: &RecvWr<'_>, batch: &mut Batch<u8>) -> Result {
        let counter = self.receives.next(request.sges.count())?;
        let wqe = self.rq.wqes().slots.at(counter);
        let size = F::Rq::scatter(wqe, data_segments(request.sges))? as u8;
        self.receives.add(counter, request.id);
        self.rq.publish(counter.wrapping_sub(1), wqe, size)?;
        batch.add(counter, size);
        Ok(())
    }

    /// Retires the send that a CQE names by `reference`, and returns its id.
    #[inline(always)]
    pub(crate) fn retire_send(&self, reference: u32) -> Option<u64> {
        Some(self.sends.retire(Some(self.sq.counter_of(reference)))?.0)
    }

    /// Retires the receive that a CQE names by `reference`, and returns its id.
    #[inline(always)]
    pub(crate) fn retire_receive(&self, reference: u32) -> Option<u64> {
        match &self.srq {
            Some(srq) => srq.retire(reference),
            None => Some(self.receives.retire(self.rq.counter_of(reference))?.0),
        }
    }

    /// Retires the WQE that a CQE names. Returns its id, and unless it was in an SRQ its offset.
    pub(crate) fn retire(&self, cqe: &PolledCqe) -> Option<(u64, Option<usize>)> {
        let QpLayout { send, recv } = self.setup.layout;
        let ((id, counter), layout) = match (cqe.is_send, &self.srq) {
            (true, _) => (self.sends.retire(Some(self.sq.counter_of(cqe.wqe)))?, send),
            (false, None) => (self.receives.retire(self.rq.counter_of(cqe.wqe))?, recv),
            (false, Some(srq)) => return Some((srq.retire(cqe.wqe)?, None)),
        };
        Some((id, Some(layout.at(counter) as usize)))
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
