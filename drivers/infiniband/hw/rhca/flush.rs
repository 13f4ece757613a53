// SPDX-License-Identifier: GPL-2.0

//! Standing in for the interrupts of a quiet card.
//!
//! The kernel's clients wait for their work requests before they let go of a device. So polling a CQ
//! of a quiet card flushes them, and this notifies the owners who would otherwise not poll. It does
//! so from a work item, as no verb may call its caller's handlers.

use crate::registry::{Listed, Registry};
use kernel::{
    prelude::*,
    static_lock_class,
    sync::{
        atomic::{Acquire, Atomic, Release},
        Arc,
    },
    time::Delta,
};
use kext::work::{Task, Work};

/// A kernel CQ.
pub(crate) trait Flushable: Send + Sync {
    /// Raises the events that the card would have raised by now for the CQ and its QPs.
    fn raise_due_events(&self);

    /// Whether polling the CQ would still flush a request.
    fn has_requests(&self) -> bool;
}

struct Round {
    cqs: Arc<Registry<dyn Flushable>>,
    started: Atomic<bool>,
}

impl Task for Round {
    fn run(&self) -> Option<Delta> {
        let mut next = self.started.load(Acquire).then_some(0);
        loop {
            let (cqn, cq) = self.cqs.first_from(next?)?;
            cq.raise_due_events();
            next = cqn.checked_add(1);
        }
    }
}

pub(crate) struct Flusher(Pin<KBox<Work<Round>>>);

impl Flusher {
    pub(crate) fn new() -> Result<Self> {
        let round = Round {
            cqs: Registry::new()?,
            started: Atomic::new(false),
        };
        Work::new(round, static_lock_class!()).map(Self)
    }

    /// Looks after `cq`, until the result is dropped.
    pub(crate) fn list(&self, cqn: u32, cq: Arc<dyn Flushable>) -> Result<Listed<dyn Flushable>> {
        self.0.task().cqs.list(cqn, cq)
    }

    /// Says that the card is quiet.
    pub(crate) fn start(&self) {
        self.0.task().started.store(true, Release);
        self.wake();
    }

    #[inline]
    pub(crate) fn is_started(&self) -> bool {
        self.0.task().started.load(Acquire)
    }

    /// Whether the owners have polled for all their requests.
    pub(crate) fn is_done(&self) -> bool {
        let cqs = &self.0.task().cqs;
        let mut all = core::iter::successors(cqs.first_from(0), |(cqn, _)| {
            cqs.first_from(cqn.checked_add(1)?)
        });
        !all.any(|(_, cq)| cq.has_requests())
    }

    /// Says that an event may be due. Works in any context, and under the owner's locks.
    pub(crate) fn wake(&self) {
        self.0.schedule(Delta::ZERO);
    }

    /// Notifies nobody any more. The owner of a CQ that is left may have been unloaded.
    pub(crate) fn disable(&self) {
        self.0.disable();
    }
}
