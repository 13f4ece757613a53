// SPDX-License-Identifier: GPL-2.0

//! Standing in for the interrupts of a quiet card.
//!
//! The kernel's clients wait for their work requests before they let go of a device. So polling a CQ
//! of a quiet card flushes them, and this notifies the owners who would otherwise not poll. It does
//! so from a work item, as no verb may call its caller's handlers.

use crate::{
    pci::CardState,
    prelude::*,
    util::{Listed, Registry},
};
use kernel::{io::poll::read_poll_timeout, static_lock_class};
use kext::work::{Task, Work};

/// How long the kernel's clients get to poll for their flushed requests. Some poll only when they post.
const FLUSH_TIMEOUT: Delta = Delta::from_secs(2);
const FLUSH_POLL: Delta = Delta::from_millis(10);

/// A kernel CQ.
pub(super) trait Flushable: Send + Sync {
    /// Raises the events that the card would have raised by now for the CQ and its QPs.
    fn raise_due_events(&self);

    /// Whether polling the CQ would still flush a request.
    fn has_requests(&self) -> bool;
}

struct Round {
    cqs: Arc<Registry<dyn Flushable>>,
    state: Arc<CardState>,
}

impl Task for Round {
    fn run(&self) -> Option<Delta> {
        if self.state.is_quiet() {
            self.cqs.values().for_each(|cq| cq.raise_due_events());
        }
        None
    }
}

pub(crate) struct Flusher(Pin<KBox<Work<Round>>>);

impl Flusher {
    pub(super) fn new(state: &Arc<CardState>) -> Result<Self> {
        let round = Round {
            cqs: Registry::new()?,
            state: state.clone(),
        };
        Work::new(round, static_lock_class!()).map(Self)
    }

    /// Looks after `cq`, until the result is dropped.
    pub(super) fn list(&self, cqn: u32, cq: Arc<dyn Flushable>) -> Result<Listed<dyn Flushable>> {
        self.0.task().cqs.list(cqn, cq)
    }

    /// Says that an event may be due. Works in any context, and under the owner's locks.
    #[cold]
    pub(super) fn wake(&self) {
        self.0.schedule(Delta::ZERO);
    }

    /// If the card is quiet, lets the kernel's clients see their requests fail before the device goes.
    ///
    /// An NVMe host that is removed first ignores the failures. It sends a shutdown command, and
    /// waits a minute for the answer.
    pub(super) fn await_flush(&self) {
        let Round { cqs, state } = self.0.task();
        if state.is_quiet() {
            let is_done = || Ok(!cqs.values().any(|cq| cq.has_requests()));
            // The requests that are left are flushed when their owners leave.
            let _ = read_poll_timeout(is_done, |&done| done, FLUSH_POLL, FLUSH_TIMEOUT);
        }
    }

    /// Notifies nobody any more.
    pub(super) fn disable(&self) {
        self.0.disable();
    }
}
