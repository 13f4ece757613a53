// SPDX-License-Identifier: GPL-2.0

//! Where the events of a ring go: completions to NAPI, and failures to the port's alarm.

use crate::{
    hw::mlx4::ethernet::{
        cq::{CqDoorbell, CqPoller},
        Wire,
    },
    icm::IcmFamily,
    pci::Card,
    prelude::*,
    queue::{CqOwner, QueueOwner},
};
use core::fmt::Display;
use kext::irq::Running;
use net::{counter::Counter, napi};
use prm::event::EventType;

/// Says that a port must be started again. It can be raised in any context.
pub(super) struct Alarm {
    is_raised: Atomic<bool>,
    port: u8,
    /// It outlives the card's interrupts, so none of those drops the last reference.
    card: Arc<Card>,
}

impl Alarm {
    pub(super) fn new(wire: &Wire) -> Result<Arc<Self>> {
        let this = Self {
            is_raised: Atomic::new(false),
            port: wire.port,
            card: wire.hw().hca().state().card.clone(),
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }

    /// Logs a fault that the port can live with.
    pub(super) fn warn(&self, fault: impl Display) {
        let port = self.port;
        self.card
            .warn_ratelimited(format_args!("port {port}: {fault}"));
    }

    /// Only the first `cause` is logged.
    #[cold]
    pub(super) fn raise(&self, cause: impl Display) {
        if !self.is_raised.xchg(true, Relaxed) {
            self.warn(format_args!("{cause}; starting the port again"));
        }
    }

    pub(super) fn is_raised(&self) -> bool {
        self.is_raised.load(Relaxed)
    }

    pub(super) fn clear(&self) {
        self.is_raised.store(false, Relaxed);
    }
}

impl QueueOwner for Alarm {
    fn event(&self, kind: EventType) {
        use EventType as E;
        if let E::WQ_CATASTROPHIC | E::WQ_INVALID_REQUEST | E::WQ_ACCESS_ERROR = kind {
            self.raise(format_args!("a ring's QP has failed with event {kind}"));
        }
    }
}

/// The owner of a ring's CQ.
pub(super) struct Wake {
    /// How many events the CQ has had, which arming it must say.
    events: Counter,
    trigger: Arc<napi::Trigger>,
    alarm: Arc<Alarm>,
}

impl Wake {
    pub(super) fn new(trigger: Arc<napi::Trigger>, alarm: &Arc<Alarm>) -> Result<Arc<Self>> {
        let this = Self {
            events: Counter::default(),
            trigger,
            alarm: alarm.clone(),
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }
}

impl CqOwner for Wake {
    fn completion(&self, running: Running<'_>) {
        self.events.add(1u32);
        self.trigger.fire(running);
    }

    fn error(&self) {
        self.alarm.raise("a ring's CQ has failed");
    }
}

/// Arms a ring's CQ.
pub(super) struct Interrupt {
    doorbell: CqDoorbell,
    wake: Arc<Wake>,
}

impl Interrupt {
    pub(super) fn new(cq: &CqPoller, wake: Arc<Wake>) -> Self {
        let doorbell = cq.doorbell.clone();
        Self { doorbell, wake }
    }
}

impl napi::Interrupt for Interrupt {
    fn arm(&self, position: u32) {
        self.doorbell.arm(position, self.wake.events.get() as u32);
    }
}
