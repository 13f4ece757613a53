// SPDX-License-Identifier: GPL-2.0

//! The mlx5 generation: a card that can be started, queried and stopped, and has no data path.
//!
//! Its registers are here. [`queue`] carries commands to [`firmware`], which makes [`objects`]
//! and reads [`counters`].

mod counters;
mod firmware;
mod objects;
mod queue;

pub use objects::PagedRing;
pub use queue::Queued;

use super::Card;
use crate::stats::{Objects, Rule};
use prm::{
    mlx5::{self, Health, HealthCounter, NicInterface, QueueAddress, Readiness},
    Layout,
};
use std::time::Duration;

const PAGE: u64 = 1 << mlx5::PAGE_SHIFT;
/// The pages of BAR 0 below this one are firmware's.
const FIRST_UAR: u32 = 16;
/// How long firmware takes to start on a new command queue.
const START_TIME: Duration = Duration::from_millis(5);
/// [`Health::syndrome`] after an internal error.
const INTERNAL_ERROR: u8 = 1;

/// What the PCI function has been given and told since it started.
#[derive(Default)]
pub struct Function {
    /// The [`QueueAddress`], as the driver has written it.
    queue: [u8; QueueAddress::SIZE],
    firmware: firmware::Firmware,
    objects: objects::Numbers,
}

impl Function {
    pub fn mapped_bytes(&self) -> u64 {
        self.firmware.pages.len() as u64 * PAGE
    }

    /// The objects that only this generation has, and its keys.
    pub fn objects(&self) -> Objects {
        Objects {
            pd: self.objects.pds.len(),
            uar: self.objects.uars.len(),
            counter_set: self.objects.counter_sets.len(),
            mpt: self.objects.keys.len(),
            ..Default::default()
        }
    }
}

impl Card {
    fn queue_address(&self) -> QueueAddress {
        let shape = self.profile.mlx5.command_queue;
        QueueAddress {
            page: QueueAddress::decode(&self.state.mlx5.queue).page,
            interface_mode: match self.state.nic_disabled {
                true => NicInterface::DISABLED,
                false => shape.interface_mode,
            },
            ..shape
        }
    }

    pub(super) fn read_mlx5_register(&self, offset: usize) -> u32 {
        let failed = self.state.catastrophic;
        let health = Health {
            rfr: failed,
            syndrome: match failed || self.faults.firmware_assert {
                true => INTERNAL_ERROR,
                false => 0,
            },
        };
        let readiness = Readiness {
            initializing: self.now < self.ready_at,
        };
        let last_beat = self.faults.health_stalled_at.unwrap_or(self.now);
        let beats = HealthCounter {
            count: match failed {
                true => 0,
                false => (last_beat - self.started).as_millis() as u32,
            },
        };
        let registers: [(usize, &[u8]); 6] = [
            (mlx5::REVISION, &self.profile.mlx5.revision.encode()),
            (mlx5::QUEUE_ADDRESS, &self.queue_address().encode()),
            (mlx5::READINESS, &readiness.encode()),
            (mlx5::HEALTH, &health.encode()),
            (mlx5::CLOCK, &self.ticks().to_be_bytes()),
            (mlx5::HEALTH_COUNTER, &beats.encode()),
        ];
        let word = registers
            .iter()
            .find_map(|(start, bytes)| bytes.get(offset.checked_sub(*start)?..)?.first_chunk());
        word.map_or(0, |word| u32::from_be_bytes(*word))
    }

    pub(super) fn write_mlx5_bar(&mut self, offset: u64, data: &[u8]) {
        const QUEUE_ADDRESS_LOW: usize = mlx5::QUEUE_ADDRESS + 4;
        if offset / PAGE >= FIRST_UAR.into() {
            if self.hears_doorbells() {
                self.write_mlx5_uar(offset, data);
            }
            return;
        }
        match (offset as usize, <[u8; 4]>::try_from(data)) {
            (mlx5::QUEUE_ADDRESS, Ok(high)) => self.state.mlx5.queue[..4].copy_from_slice(&high),
            (QUEUE_ADDRESS_LOW, Ok(low)) => self.start_function(low),
            (mlx5::COMMAND_DOORBELL, Ok(slots)) => self.ring_commands(u32::from_be_bytes(slots)),
            _ => self.violation(
                Rule::Register,
                None,
                format!("a write of {data:02x?} at {offset:#x} in BAR 0"),
            ),
        }
    }

    /// A new command queue starts the function afresh, whatever its last driver left.
    fn start_function(&mut self, low: [u8; 4]) {
        if self.now < self.ready_at {
            let detail = "the queue's address was written while firmware was initialising";
            return self.violation(Rule::AfterReset, None, detail.into());
        }
        let mut queue = self.state.mlx5.queue;
        queue[4..].copy_from_slice(&low);
        let plain = QueueAddress {
            page: QueueAddress::decode(&queue).page,
            ..Default::default()
        };
        if plain.encode() != queue {
            let detail = format!("the queue's address {queue:02x?} is not that of a page");
            return self.violation(Rule::Register, None, detail);
        }
        self.state = super::State {
            catastrophic: self.state.catastrophic,
            nic_disabled: self.state.nic_disabled,
            ..Default::default()
        };
        self.state.mlx5.queue = queue;
        self.ready_at = self.now + START_TIME;
    }
}
