// SPDX-License-Identifier: GPL-2.0

//! Polling and arming a kernel CQ. Only making one, attaching a QP to it and dropping it may sleep.

use super::{DataPath, WorkQueues};
use crate::{
    ib::{
        completion::failed,
        flush::{Flushable, Flusher},
    },
    prelude::*,
    queue::{ArmRequest, CqReader, Ring, Taken},
};
use kernel::rbtree::{RBTree, RBTreeNode};
use prm::wqe::Syndrome;
use rdma::{
    cq::{Completions, Status},
    event::{CqHandle, QpEvent},
};

struct PollState<F: DataPath> {
    reader: CqReader<F::Cqes>,
    /// How many events the CQ had had when it was last armed. It is armed until the next.
    armed_at: Option<u32>,
    /// The QPs that complete here, by QPN.
    qps: RBTree<u32, Arc<WorkQueues<F>>>,
}

impl<F: DataPath> PollState<F> {
    /// Whether polling this CQ of a quiet card would flush a request.
    fn can_flush(&self, cqn: u32) -> bool {
        self.qps.values().any(|queues| queues.can_abandon(cqn))
    }
}

#[pin_data]
pub(crate) struct Poller<F: DataPath> {
    #[pin]
    state: SpinLockIrq<PollState<F>>,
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
            armed_at: None,
            qps: RBTree::new(),
        };
        let init = pin_init!(Self { state <- new_spinlock_irq!(state), handle, cqn, records });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Takes the CQEs of `queues`, until the result is dropped.
    fn attach(self: &Arc<Self>, queues: &Arc<WorkQueues<F>>) -> Result<Attachment<F>> {
        let node = RBTreeNode::new(queues.setup.qpn, queues.clone(), GFP_KERNEL)?;
        let _replaced = self.state.lock().qps.insert(node);
        Ok(Attachment {
            poller: self.clone(),
            qpn: queues.setup.qpn,
        })
    }

    pub(crate) fn poll(&self, hw: &F, out: &mut Completions<'_>) -> Result {
        let PollState { reader, qps, .. } = &mut *self.state.lock();
        let freed = reader.read(|cqe| {
            if out.is_full() {
                return Ok(Taken::No);
            }
            let mut polled = F::parse_cqe(cqe);
            let queues = qps.get(&polled.qpn);
            // Once its WQE is retired, the next may take its place.
            queues.inspect(|queues| F::complete(cqe, &mut polled, queues, out));
            let Some((queues, (id, offset))) =
                queues.and_then(|queues| Some((queues, queues.retire(&polled)?)))
            else {
                hw.engine().card().warn_ratelimited(format_args!(
                    "dropped a completion for no request of QPN {:06x}",
                    polled.qpn
                ));
                return Ok(Taken::Whole);
            };
            out.push(&queues.handle, id, &polled.completion);
            match offset.filter(|_| polled.completion.status != Status::Success) {
                Some(offset) if F::flush_next_wqe(cqe, &queues.memory, offset)? => {
                    Ok(Taken::InPart)
                }
                _ if out.is_full() => Ok(Taken::Last),
                _ => Ok(Taken::Whole),
            }
        })?;
        if hw.engine().state.is_quiet() {
            // Owners wait for their requests before they let go of the device.
            for queues in qps.values() {
                while !out.is_full() {
                    let Some((id, is_send)) = queues.abandon(self.cqn) else {
                        break;
                    };
                    out.push(&queues.handle, id, &failed(Syndrome::FLUSHED, 0, is_send));
                }
            }
        }
        self.update(hw, reader.consumer_index(), freed)
    }

    /// Tells the card of CQEs that have been freed.
    #[inline]
    fn update(&self, hw: &F, consumer: u32, freed: u32) -> Result {
        let update = || hw.update_cq(self.cqn, &self.records, consumer, freed);
        match freed {
            0 => Ok(()),
            _ => hw.engine().state.unless_stopped(update).unwrap_or(Ok(())),
        }
    }

    pub(crate) fn arm(&self, hw: &F, flusher: &Flusher, solicited_only: bool) -> Result {
        let (mut state, past_events) = (self.state.lock(), self.handle.completions());
        state.armed_at = Some(past_events);
        let request = ArmRequest::new(state.reader.consumer_index(), past_events, solicited_only);
        flusher.ring_doorbell(|| hw.arm_cq(self.cqn, &self.records, request))
    }

    fn awaiting_last_wqe(&self) -> Option<Arc<WorkQueues<F>>> {
        let state = self.state.lock();
        let mut qps = state.qps.values();
        qps.find(|queues| queues.awaits_last_wqe()).cloned()
    }

    /// Disarms the CQ of a quiet card if polling would give something. Returns whether it did.
    fn take_notification(&self) -> bool {
        let mut state = self.state.lock();
        let is_armed = state.armed_at == Some(self.handle.completions());
        let is_due = is_armed && (state.reader.has_cqe() || state.can_flush(self.cqn));
        state.armed_at.take_if(|_| is_due).is_some()
    }

    fn purge(&self, hw: &F, qpn: u32) -> Result {
        let PollState { reader, qps, .. } = &mut *self.state.lock();
        let freed = reader.purge(|cqe| {
            let polled = F::parse_cqe(cqe);
            if let (true, Some(queues)) = (polled.qpn == qpn, qps.get(&qpn)) {
                queues.discard(&polled);
            }
            polled.qpn == qpn
        })?;
        self.update(hw, reader.consumer_index(), freed)
    }
}

impl<F: DataPath> Flushable for Poller<F> {
    fn raise_due_events(&self) {
        // The handlers may poll, so they run without the lock.
        while let Some(queues) = self.awaiting_last_wqe() {
            queues.handle.event(QpEvent::LastWqe);
        }
        if self.take_notification() {
            self.handle.completion();
        }
    }

    fn has_requests(&self) -> bool {
        self.state.lock().can_flush(self.cqn)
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
            // It fails only if a CQE's owner bit flips back. Polling drops what is left then.
            let _ = poller.purge(hw, *qpn);
        }
    }
}

impl<F: DataPath> Drop for Attachment<F> {
    fn drop(&mut self) {
        // The entry is dropped after the lock.
        let _entry = self.poller.state.lock().qps.remove_node(&self.qpn);
    }
}
