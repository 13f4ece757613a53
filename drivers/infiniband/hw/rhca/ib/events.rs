// SPDX-License-Identifier: GPL-2.0

//! Passing a card's events on to the core's users.

use super::flush::Flusher;
use crate::{
    pci::{CardState, StopListener},
    prelude::*,
    queue::{CqOwner, QueueOwner},
};
use kext::irq::{Line, Running};
use prm::event::EventType;
use rdma::event::{CqHandle, DeviceHandle, QpEvent, QpHandle, SrqEvent, SrqHandle};

/// How the users of a device hear of its card.
pub(crate) struct DeviceEvents {
    pub(super) handle: Arc<DeviceHandle>,
    pub(super) flusher: Flusher,
}

impl DeviceEvents {
    pub(super) fn new(state: &Arc<CardState>) -> Result<Arc<Self>> {
        let events = Self {
            handle: DeviceHandle::new()?,
            flusher: Flusher::new(state)?,
        };
        Ok(Arc::new(events, GFP_KERNEL)?)
    }
}

impl StopListener for DeviceEvents {
    fn stopped(&self) {
        self.handle.fatal();
    }

    fn before_reset(&self) {
        self.handle.revoke_mappings();
    }

    fn quiet(&self) {
        self.flusher.wake();
    }
}

impl CqOwner for CqHandle {
    fn tie(&self, line: &Arc<Line>) {
        CqHandle::tie(self, line);
    }

    fn completion(&self, running: Running<'_>) {
        CqHandle::completion(self, running);
    }

    fn error(&self) {
        CqHandle::error(self);
    }
}

impl QueueOwner for QpHandle {
    fn event(&self, kind: EventType) {
        let event = match kind {
            EventType::PATH_MIGRATED => QpEvent::Migrated,
            EventType::PATH_MIGRATION_FAILED => QpEvent::MigrationFailed,
            EventType::COMM_ESTABLISHED => QpEvent::Established,
            EventType::SQ_DRAINED => QpEvent::Drained,
            EventType::WQ_CATASTROPHIC => QpEvent::Fatal,
            EventType::WQ_INVALID_REQUEST => QpEvent::RequestError,
            EventType::WQ_ACCESS_ERROR => QpEvent::AccessError,
            EventType::LAST_WQE_REACHED => QpEvent::LastWqe,
            _ => return,
        };
        QpHandle::event(self, event);
    }
}

impl QueueOwner for SrqHandle {
    fn event(&self, kind: EventType) {
        let event = match kind {
            EventType::SRQ_LIMIT => SrqEvent::Limit,
            _ => SrqEvent::Error,
        };
        SrqHandle::event(self, event);
    }
}
