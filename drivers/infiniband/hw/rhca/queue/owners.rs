// SPDX-License-Identifier: GPL-2.0

//! The owners of a card's queues and ports, as its interrupt handlers find them.
//!
//! An interrupt may hold the last reference to the owner of anything but a CQ, so dropping one must not
//! sleep.

use crate::{pci::Card, prelude::*, util::Registry};
use kext::irq::{Directory, Entry, Line, Running};
use prm::event::{Eqe, EventType, CQ_OVERRUN};

/// The events that go to the owner of a QP.
pub(crate) const QP_EVENTS: [EventType; 8] = [
    EventType::PATH_MIGRATED,
    EventType::PATH_MIGRATION_FAILED,
    EventType::COMM_ESTABLISHED,
    EventType::SQ_DRAINED,
    EventType::WQ_CATASTROPHIC,
    EventType::WQ_INVALID_REQUEST,
    EventType::WQ_ACCESS_ERROR,
    EventType::LAST_WQE_REACHED,
];

/// Whoever a CQ delivers to. Events come in interrupt context.
pub(crate) trait CqOwner: Send + Sync {
    /// Its completion events will come from the handler of `line`.
    fn tie(&self, _line: &Arc<Line>) {}

    /// The CQ was armed, and has a new CQE.
    fn completion(&self, running: Running<'_>);

    /// The CQ has overflowed, or could not be written.
    fn error(&self);
}

/// The owner of a QP or an SRQ. It is called in interrupt context.
pub(crate) trait QueueOwner: Send + Sync {
    fn event(&self, kind: EventType);
}

/// What a card says has happened to a port.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PortChange {
    Active,
    Down,
    Lid,
    Pkeys,
    Guids,
    /// The subnet manager asks clients to register again.
    Reregister,
}

/// The owner of a port. Both calls come in interrupt context.
pub(crate) trait PortOwner: Send + Sync {
    fn changed(&self, port: u8, change: PortChange);

    /// The firmware reports what the subnet manager has changed.
    fn management_event(&self, port: u8, eqe: &Eqe);
}

/// An EQ for completion events, and its interrupt.
pub(crate) struct CompletionVector {
    pub(crate) eqn: u8,
    pub(crate) line: Arc<Line>,
}

/// A CQ's place among the [`Owners`]. Dropping it waits for its vector's handler.
pub(crate) type ListedCq = Entry<dyn CqOwner>;

/// Where a card's events go. An object is listed here for as long as the card has it.
pub(crate) struct Owners {
    /// The EQ for asynchronous events.
    pub(crate) async_eqn: u8,
    pub(crate) vectors: KVec<CompletionVector>,
    /// Completion events find their owners here with no lock.
    cqs: Arc<Directory<dyn CqOwner>>,
    /// By index in the QP table.
    pub(crate) qps: Arc<Registry<dyn QueueOwner>>,
    pub(crate) srqs: Arc<Registry<dyn QueueOwner>>,
    /// By port number, from 1.
    pub(crate) ports: Arc<Registry<dyn PortOwner>>,
    /// The same for the InfiniBand device on Ethernet ports, whose owners are their netdevs.
    pub(crate) roce_ports: Arc<Registry<dyn PortOwner>>,
}

impl Owners {
    /// For a card whose CQNs lie below `cqns`.
    pub(crate) fn new(
        async_eqn: u8,
        vectors: KVec<CompletionVector>,
        cqns: u32,
    ) -> Result<Arc<Self>> {
        let owners = Self {
            async_eqn,
            vectors,
            cqs: Directory::new(cqns)?,
            qps: Registry::new()?,
            srqs: Registry::new()?,
            ports: Registry::new()?,
            roce_ports: Registry::new()?,
        };
        Ok(Arc::new(owners, GFP_KERNEL)?)
    }

    /// Logs a CQ's error event, and tells its owner.
    pub(crate) fn cq_failed(&self, card: &Card, cqn: u32, syndrome: u8) {
        let fault = match syndrome {
            CQ_OVERRUN => "overrun",
            _ => "access violation",
        };
        card.warn_ratelimited(format_args!("CQ {fault}: CQ {cqn:#x} has failed"));
        self.cqs.with(cqn, |cq| cq.error());
    }

    /// Sends the events of a CQ on `vector` to `owner`, until the result is dropped.
    pub(crate) fn list_cq(
        &self,
        cqn: u32,
        vector: &CompletionVector,
        owner: Arc<dyn CqOwner>,
    ) -> Result<ListedCq> {
        owner.tie(&vector.line);
        self.cqs.list(cqn, &vector.line, owner)
    }

    /// Passes a completion event on, if it has come on its CQ's vector.
    #[inline(always)]
    pub(crate) fn cq_completed(&self, cqn: u32, running: Running<'_>) {
        if let Some(cq) = self.cqs.get(cqn, running) {
            cq.completion(running);
        }
    }
}
