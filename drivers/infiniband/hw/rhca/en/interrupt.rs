// SPDX-License-Identifier: GPL-2.0

//! Where the events of a ring go: completions to NAPI, and failures to the port's alarm.

use crate::{
    hw::mlx4::ethernet::cq::{CqDoorbell, CqPoller},
    prelude::*,
    queue::{CqOwner, QueueOwner},
};
use net::{counter::Counter, napi};
use prm::event::EventType;

/// Says that a port must be started again. It can be raised in any context.
pub(super) struct Alarm(Atomic<bool>);

impl Alarm {
    pub(super) fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self(Atomic::new(false)), GFP_KERNEL)?)
    }

    #[cold]
    pub(super) fn raise(&self) {
        self.0.store(true, Relaxed);
    }

    pub(super) fn is_raised(&self) -> bool {
        self.0.load(Relaxed)
    }

    pub(super) fn clear(&self) {
        self.0.store(false, Relaxed);
    }
}

impl QueueOwner for Alarm {
    fn event(&self, kind: EventType) {
        use EventType as E;
        if let E::WQ_CATASTROPHIC | E::WQ_INVALID_REQUEST | E::WQ_ACCESS_ERROR = kind {
            self.raise();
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
    fn completion(&self) {
        self.events.add(1u32);
        self.trigger.fire();
    }

    fn error(&self) {
        self.alarm.raise();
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
