// SPDX-License-Identifier: GPL-2.0

//! Polling and arming a kernel CQ. Only making one, attaching a QP to it and dropping it may sleep.

use super::{DataPath, Device, WorkQueues};
use crate::{
    ib::{completion::failed, flush::Flushable},
    prelude::*,
    queue::{ArmRequest, CqReader, Ring},
};
use kernel::rbtree::{RBTree, RBTreeNode};
use kext::{
    lock::{IrqLock, ReadSection},
    new_irq_lock,
};
use prm::wqe::Syndrome;
use rdma::{
    cq::Completions,
    event::{CqHandle, QpEvent},
};

/// How many QPs of a CQ can be found without a search.
const SHORTCUTS: usize = 16;

struct PollState<F: DataPath> {
    reader: CqReader<F::Cqes>,

    /// The QPs that complete here, by QPN.
    qps: RBTree<u32, Arc<WorkQueues<F>>>,
    /// Some of those, by the low bits of their QPNs.
    shortcuts: [Option<Arc<WorkQueues<F>>>; SHORTCUTS],
}

impl<F: DataPath> PollState<F> {
    /// Whether polling this CQ of a quiet card would flush a request.
    fn can_flush(&self, cqn: u32) -> bool {
        self.qps.values().any(|queues| queues.can_abandon(cqn))
    }

    #[inline(always)]
    fn find(&self, qpn: u32) -> Option<&WorkQueues<F>> {
        match &self.shortcuts[qpn as usize % SHORTCUTS] {
            Some(queues) if queues.setup.qpn == qpn => Some(queues),
            _ => self.search(qpn),
        }
    }

    #[cold]
    #[inline(never)]
    fn search(&self, qpn: u32) -> Option<&WorkQueues<F>> {
        Some(self.qps.get(&qpn)?)
    }

    /// Takes CQEs until `out` is full, or one is not that of a request that has succeeded. Returns whether
    /// it met such a CQE.
    #[inline(always)]
    fn take_successes(&mut self, out: &mut Completions<'_>) -> bool {
        while let Some(place) = self.reader.peek() {
            let cqe = place.read();
            let polled = F::parse_cqe(&cqe);
            let Some(queues) = polled
                .error
                .is_none()
                .then(|| self.find(polled.qpn))
                .flatten()
            else {
                return true;
            };
            // Once a WQE is retired, the next may take its place. So that comes last.
            let is_taken = if polled.is_send {
                out.push(&queues.handle, &F::sent(&cqe, queues), |_| {
                    queues.retire_send(polled.wqe)
                })
            } else {
                let done = F::received(&cqe);
                out.push(&queues.handle, &done, |entry| {
                    F::amend_receive(&place, queues, entry);
                    queues.retire_receive(polled.wqe)
                })
            };
            if !is_taken {
                return true;
            }
            self.reader.advance();
            if out.is_full() {
                break;
            }
        }
        false
    }

    /// Takes the CQE that [`Self::take_successes`] has met.
    fn take_failure(&mut self, hw: &F, out: &mut Completions<'_>) {
        let Some(place) = self.reader.peek() else {
            return;
        };
        let mut cqe = place.read();
        let polled = F::parse_cqe(&cqe);
        let found = self.qps.get(&polled.qpn).zip(polled.error);
        match found.and_then(|found| Some((found, found.0.retire(&polled)?))) {
            Some(((queues, (syndrome, vendor_error)), (id, offset))) => {
                let done = failed(syndrome, vendor_error, polled.is_send);
                out.push(&queues.handle, &done, |_| Some(id));
                let flush_next = |offset| F::flush_next_wqe(&mut cqe, &queues.memory, offset);
                if offset.map(flush_next) == Some(Ok(true)) {
                    return place.replace(cqe);
                }
            }
            None => hw.engine().card().warn_ratelimited(format_args!(
                "dropped a completion for no request of QPN {:06x}",
                polled.qpn
            )),
        }
        self.reader.advance();
    }

    /// Gives up on the requests of a quiet card. Owners wait for them before they let go of the device.
    fn flush(&self, cqn: u32, out: &mut Completions<'_>) {
        for queues in self.qps.values() {
            while !out.is_full() {
                let Some((id, is_send)) = queues.abandon(cqn) else {
                    break;
                };
                out.push(
                    &queues.handle,
                    &failed(Syndrome::FLUSHED, 0, is_send),
                    |_| Some(id),
                );
            }
        }
    }
}

#[pin_data]
pub(crate) struct Poller<F: DataPath> {
    #[pin]
    state: IrqLock<PollState<F>>,
    /// The consumer index that the card has been told. It changes under the lock.
    consumer: Atomic<u32>,

    handle: Arc<CqHandle>,
    cqn: u32,
    records: F::CqRecords,
}

impl<F: DataPath> Poller<F> {
    pub(crate) fn new(
        cqn: u32,
        ring: Ring<F::Cqes>,
        records: F::CqRecords,
        handle: Arc<CqHandle>,
    ) -> Result<Arc<Self>> {
        let state = PollState {
            reader: CqReader::new(ring),

            qps: RBTree::new(),
            shortcuts: Default::default(),
        };
        let init = pin_init!(Self {
            state <- new_irq_lock!(state),
            consumer: Atomic::new(0),

            handle,
            cqn,
            records,
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Takes the CQEs of `queues`, until the result is dropped.
    fn attach(self: &Arc<Self>, queues: &Arc<WorkQueues<F>>) -> Result<Attachment<F>> {
        let node = RBTreeNode::new(queues.setup.qpn, queues.clone(), GFP_KERNEL)?;
        let _replaced = self.state.with(|state, _| {
            let shortcut = &mut state.shortcuts[queues.setup.qpn as usize % SHORTCUTS];
            (shortcut.replace(queues.clone()), state.qps.insert(node))
        });
        Ok(Attachment {
            poller: self.clone(),
            qpn: queues.setup.qpn,
        })
    }

    /// `out` has room for at least one completion.
    #[inline(always)]
    pub(crate) fn poll(&self, hw: &Arc<F>, out: &mut Completions<'_>) {
        self.state.with(
            #[inline(always)]
            |state, section| {
                let has_met_failure = state.take_successes(out);
                if has_met_failure || !hw.doorbells().are_open(section) {
                    return out.apart(|out| self.poll_slowly(hw, state, out, section));
                }
                self.update(hw, state, true)
            },
        )
    }

    /// Goes on with a poll that has met a failure, or a stopped card.
    #[cold]
    #[inline(never)]
    fn poll_slowly(
        &self,
        hw: &F,
        state: &mut PollState<F>,
        out: &mut Completions<'_>,
        section: ReadSection<'_>,
    ) {
        // A broken card could write CQEs for no request for ever.
        while !out.is_full() && self.freed(state) < state.reader.size && state.take_successes(out) {
            state.take_failure(hw, out);
        }
        if hw.doorbells().state.is_quiet() {
            state.flush(self.cqn, out);
        }
        self.update(hw, state, hw.doorbells().are_open(section))
    }

    /// How many CQEs the card has not heard of.
    #[inline(always)]
    fn freed(&self, state: &PollState<F>) -> u32 {
        state
            .reader
            .consumer_index()
            .wrapping_sub(self.consumer.read_once())
    }

    /// Tells the card of CQEs that have been freed, if it `is_running`.
    #[inline(always)]
    fn update(&self, hw: &F, state: &PollState<F>, is_running: bool) {
        let (consumer, freed) = (state.reader.consumer_index(), self.freed(state));
        if freed == 0 {
            return;
        }
        self.consumer.write_once(consumer);
        if is_running {
            // The record and the doorbell lie in their pages, so this cannot fail.
            let _ = hw.update_cq(self.cqn, &self.records, consumer, freed);
        }
    }

    /// It takes no lock. A poll that races with it may bring an event for a CQE that has been taken.
    #[inline(always)]
    pub(crate) fn arm(&self, hw: &F, device: &impl Device, solicited_only: bool) -> Result {
        let past_events = self.handle.completions();

        let request = ArmRequest::new(self.consumer.read_once(), past_events, solicited_only);
        // The flusher sees that the handle is armed after this wakes it, or after the grace period that
        // makes the card quiet.
        if !hw.arm_cq(self.cqn, &self.records, request)? {
            device.flusher().wake();
        }
        Ok(())
    }

    fn awaiting_last_wqe(&self) -> Option<Arc<WorkQueues<F>>> {
        self.state.with(|state, _| {
            state
                .qps
                .values()
                .find(|queues| queues.awaits_last_wqe())
                .cloned()
        })
    }

    /// Whether the CQ of a quiet card is armed, and polling would give something.
    fn is_due(&self) -> bool {
        self.handle.is_armed()
            && self
                .state
                .with(|state, _| state.reader.peek().is_some() || state.can_flush(self.cqn))
    }

    fn purge(&self, hw: &F, qpn: u32) {
        self.state.with(|state, section| {
            state.reader.purge(|cqe| {
                let polled = F::parse_cqe(cqe);
                if let (true, Some(queues)) = (polled.qpn == qpn, state.qps.get(&qpn)) {
                    queues.discard(&polled);
                }
                polled.qpn == qpn
            });
            self.update(hw, state, hw.doorbells().are_open(section))
        })
    }
}

impl<F: DataPath> Flushable for Poller<F> {
    fn raise_due_events(&self) {
        // The handlers may poll, so they run without the lock.
        while let Some(queues) = self.awaiting_last_wqe() {
            queues.handle.event(QpEvent::LastWqe);
        }
        if self.is_due() {
            self.handle.late_completion();
        }
    }

    fn has_requests(&self) -> bool {
        self.state.with(|state, _| state.can_flush(self.cqn))
    }
}

/// Ties a kernel QP to a CQ.
struct Attachment<F: DataPath> {
    poller: Arc<Poller<F>>,
    qpn: u32,
}

/// Ties a kernel QP to its one or two CQs.
pub(crate) struct Attachments<F: DataPath>([Option<Attachment<F>>; 2]);

impl<F: DataPath> Attachments<F> {
    pub(crate) fn new(
        queues: &Arc<WorkQueues<F>>,
        sends: &Arc<Poller<F>>,
        receives: &Arc<Poller<F>>,
    ) -> Result<Self> {
        let first = sends.attach(queues)?;
        let second = (!Arc::ptr_eq(sends, receives)).then(|| receives.attach(queues));
        Ok(Self([Some(first), second.transpose()?]))
    }

    /// Removes the CQEs of a QP that is in reset, and so gets no more.
    pub(crate) fn purge(&self, hw: &F) {
        for Attachment { poller, qpn } in self.0.iter().flatten() {
            poller.purge(hw, *qpn);
        }
    }
}

impl<F: DataPath> Drop for Attachment<F> {
    fn drop(&mut self) {
        // The entry is dropped after the lock.
        let _entry = self.poller.state.with(|state, _| {
            let shortcut = &mut state.shortcuts[self.qpn as usize % SHORTCUTS];
            (
                shortcut.take_if(|queues| queues.setup.qpn == self.qpn),
                state.qps.remove_node(&self.qpn),
            )
        });
    }
}
