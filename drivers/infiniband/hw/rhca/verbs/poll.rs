// SPDX-License-Identifier: GPL-2.0

//! Polling the kernel's completion queues. Only making and attaching may sleep.

use super::work::Queues;
use crate::{
    flush::Flushable,
    hca::Hca,
    record::{Record, RecordWriter},
    ring::Ring,
};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};
use prm::wqe::{SendOpcode, Syndrome};
use rdma::{
    cq::{Completion, CompletionFlags, Completions, Opcode, Status},
    event::{CqHandle, QpEvent},
};

/// How a completion names its request.
#[derive(Clone, Copy)]
pub(crate) enum Position {
    /// By its offset in the queue's memory.
    Offset(u32),
    /// By its index. It means nothing for a receive queue of its own, which completes in order.
    Index(u16),
}

/// A completion entry, in either family.
pub(crate) struct Reaped {
    pub(crate) qpn: u32,
    pub(crate) is_send: bool,
    pub(crate) position: Position,
    pub(crate) completion: Completion,
}

/// A successful receive that says nothing more.
pub(crate) const RECEIVED: Completion = Completion {
    status: Status::Success,
    vendor_error: 0,
    opcode: Opcode::Recv,
    flags: CompletionFlags::NONE,
    length: 0,
    extra: 0,
    source_qpn: 0,
    source_lid: 0,
    sl: 0,
    path_bits: 0,
    pkey_index: 0,
};

pub(crate) fn failed(syndrome: Syndrome, vendor_error: u8, is_send: bool) -> Completion {
    let status = match syndrome {
        Syndrome::LOCAL_LENGTH => Status::LocalLength,
        Syndrome::LOCAL_QP_OPERATION => Status::LocalQpOperation,
        Syndrome::LOCAL_PROTECTION => Status::LocalProtection,
        Syndrome::FLUSHED => Status::Flushed,
        Syndrome::WINDOW_BIND => Status::WindowBind,
        Syndrome::BAD_RESPONSE => Status::BadResponse,
        Syndrome::LOCAL_ACCESS => Status::LocalAccess,
        Syndrome::REMOTE_INVALID_REQUEST => Status::RemoteInvalidRequest,
        Syndrome::REMOTE_ACCESS => Status::RemoteAccess,
        Syndrome::REMOTE_OPERATION => Status::RemoteOperation,
        Syndrome::RETRY_EXCEEDED => Status::RetriesExceeded,
        Syndrome::RNR_RETRY_EXCEEDED => Status::RnrRetriesExceeded,
        Syndrome::REMOTE_ABORTED => Status::RemoteAbort,
        _ => Status::General,
    };
    Completion {
        status,
        vendor_error,
        opcode: if is_send { Opcode::Send } else { Opcode::Recv },
        ..RECEIVED
    }
}

pub(crate) fn sent(operation: SendOpcode, byte_count: u32) -> Completion {
    let (opcode, length) = match operation {
        SendOpcode::SEND | SendOpcode::SEND_IMM | SendOpcode::SEND_INVALIDATE => (Opcode::Send, 0),
        SendOpcode::RDMA_WRITE | SendOpcode::RDMA_WRITE_IMM => (Opcode::Write, 0),
        SendOpcode::RDMA_READ => (Opcode::Read, byte_count),
        SendOpcode::COMPARE_SWAP => (Opcode::CompareSwap, 8),
        SendOpcode::FETCH_ADD => (Opcode::FetchAdd, 8),
        SendOpcode::MASKED_COMPARE_SWAP => (Opcode::MaskedCompareSwap, 8),
        SendOpcode::MASKED_FETCH_ADD => (Opcode::MaskedFetchAdd, 8),
        SendOpcode::LSO => (Opcode::Lso, 0),
        SendOpcode::FAST_REGISTER => (Opcode::Register, 0),
        SendOpcode::LOCAL_INVALIDATE => (Opcode::LocalInvalidate, 0),
        _ => {
            return Completion {
                status: Status::General,
                opcode: Opcode::Send,
                ..RECEIVED
            }
        }
    };
    let immediate = matches!(operation, SendOpcode::SEND_IMM | SendOpcode::RDMA_WRITE_IMM);
    Completion {
        opcode,
        length,
        flags: CompletionFlags::IMMEDIATE.when(immediate),
        ..RECEIVED
    }
}

struct State {
    consumer: u32,
    /// How many notifications there had been when the CQ was last armed. It is armed until the next.
    armed_at: Option<u32>,
    /// The queue pairs that complete here.
    qps: RBTree<u32, Arc<Queues>>,
}

#[pin_data]
pub(crate) struct Poller {
    #[pin]
    state: SpinLockIrq<State>,
    ring: Ring,
    handle: Arc<CqHandle>,
    pub(crate) cqn: u32,
    /// The consumer and arm records.
    pub(crate) records: [RecordWriter; 2],
}

impl Poller {
    pub(super) fn new(
        cqn: u32,
        ring: Ring,
        records: &[Record; 2],
        handle: Arc<CqHandle>,
    ) -> Result<Arc<Self>> {
        let state = State {
            consumer: 0,
            armed_at: None,
            qps: RBTree::new(),
        };
        let records = records.each_ref().map(Record::writer);
        Arc::pin_init(
            pin_init!(Self { state <- new_spinlock_irq!(state), ring, handle, cqn, records }),
            GFP_KERNEL,
        )
    }

    /// Takes the completions of `queues`, until the result is dropped.
    pub(super) fn attach(self: &Arc<Self>, queues: &Arc<Queues>) -> Result<Attachment> {
        let node = RBTreeNode::new(queues.qpn, queues.clone(), GFP_KERNEL)?;
        let _replaced = self.state.lock().qps.insert(node);
        Ok(Attachment {
            poller: self.clone(),
            qpn: queues.qpn,
        })
    }

    pub(super) fn poll(&self, hca: &Hca, out: &mut Completions<'_>) -> Result {
        let State { consumer, qps, .. } = &mut *self.state.lock();
        let start = *consumer;
        // A bad entry gives no completion, so the room in `out` does not bound this.
        while !out.is_full() && consumer.wrapping_sub(start) < self.ring.size {
            let Some(mut entry) = self.ring.peek(*consumer)? else {
                break;
            };
            let reaped = hca.family.parse_cqe(&entry);
            match qps
                .get(&reaped.qpn)
                .and_then(|queues| Some((queues, queues.retire(hca, &reaped)?)))
            {
                Some((queues, (id, descriptor))) => {
                    out.push(&queues.handle, id, &reaped.completion);
                    if let Some(offset) =
                        descriptor.filter(|_| reaped.completion.status != Status::Success)
                    {
                        let mut link = [0; 8];
                        queues.memory.read(offset, &mut link)?;
                        if hca.family.flush_next(&mut entry, &link) {
                            self.ring.replace(*consumer, entry)?;
                            continue;
                        }
                    }
                }
                None => hca.card.complain(format_args!(
                    "dropped a completion for no request of QPN {:06x}",
                    reaped.qpn
                )),
            }
            self.ring.release(*consumer)?;
            *consumer = consumer.wrapping_add(1);
        }
        if hca.card.is_quiet() {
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
        self.update(hca, start, *consumer)
    }

    fn update(&self, hca: &Hca, old: u32, new: u32) -> Result {
        let tell = |freed| {
            hca.card
                .unless_stopped(|| hca.family.update_cq(hca, self, new, freed))
        };
        match new.wrapping_sub(old) {
            0 => Ok(()),
            freed => tell(freed).unwrap_or(Ok(())),
        }
    }

    pub(super) fn arm(&self, hca: &Hca, solicited_only: bool) -> Result {
        let (mut state, notified) = (self.state.lock(), self.handle.completions());
        state.armed_at = Some(notified);
        let sequence = (notified.wrapping_add(1) % 4) as u8;
        hca.card.announce(|| {
            hca.family
                .arm_cq(hca, self, state.consumer, sequence, solicited_only)
        })
    }

    fn awaiting_last_wqe(&self) -> Option<Arc<Queues>> {
        let state = self.state.lock();
        let mut qps = state.qps.values();
        qps.find(|queues| queues.awaits_last_wqe()).cloned()
    }

    /// Disarms the CQ of a quiet card if polling would give something. Returns whether it did.
    fn take_notification(&self) -> bool {
        let mut state = self.state.lock();
        let is_due = state.armed_at == Some(self.handle.completions())
            && (matches!(self.ring.peek(state.consumer), Ok(Some(_)))
                || state
                    .qps
                    .values()
                    .any(|queues| queues.can_abandon(self.cqn)));
        state.armed_at.take_if(|_| is_due).is_some()
    }

    /// Removes the completions of a queue pair that is in reset, and so gets no more.
    fn purge(&self, hca: &Hca, qpn: u32) -> Result {
        let State { consumer, qps, .. } = &mut *self.state.lock();
        let (start, mut waiting) = (*consumer, 0);
        while waiting < self.ring.size && self.ring.peek(start.wrapping_add(waiting))?.is_some() {
            waiting += 1;
        }

        // The entries that stay move towards the card, over those that go.
        let mut removed = 0;
        for index in (0..waiting).rev().map(|nth| start.wrapping_add(nth)) {
            let entry = self.ring.peek(index)?.ok_or(EIO)?;
            let reaped = hca.family.parse_cqe(&entry);
            if reaped.qpn == qpn {
                removed += 1;
                // A shared receive queue must get its request back.
                qps.get(&qpn)
                    .filter(|queues| queues.srq.is_some() && !reaped.is_send)
                    .map(|queues| queues.retire(hca, &reaped));
            } else if removed > 0 {
                self.ring.replace(index.wrapping_add(removed), entry)?;
            }
        }
        (0..removed).try_for_each(|nth| self.ring.release(start.wrapping_add(nth)))?;
        *consumer = start.wrapping_add(removed);
        self.update(hca, start, *consumer)
    }
}

impl Flushable for Poller {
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
        let state = self.state.lock();
        let mut qps = state.qps.values();
        qps.any(|queues| queues.can_abandon(self.cqn))
    }
}

/// Ties a kernel queue pair to a completion queue.
pub(super) struct Attachment {
    poller: Arc<Poller>,
    qpn: u32,
}

impl Attachment {
    pub(super) fn purge(&self, hca: &Hca) -> Result {
        self.poller.purge(hca, self.qpn)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // The entry is dropped after the lock.
        let _entry = self.poller.state.lock().qps.remove_node(&self.qpn);
    }
}
