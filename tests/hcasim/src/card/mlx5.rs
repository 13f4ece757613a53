// SPDX-License-Identifier: GPL-2.0

//! Owns the registers of an mlx5 card.
//!
//! [`queue`] carries each command to [`firmware`] as a [`call`]. Firmware keeps [`pages`] and
//! [`objects`], and has a module for each kind of object. [`doorbells`] decodes the UARs.

mod call;
mod counters;
mod cq;
mod doorbells;
mod eq;
mod firmware;
mod mkey;
mod multicast;
mod objects;
mod pages;
mod ports;
mod qp;
mod queue;
mod sq;
mod srq;

pub use queue::{run_queued, Queued};

use super::{commands::Commands, function::Function, transport::Transport};
use crate::stats::Rule;
use doorbells::Doorbells;
use firmware::Firmware;
use prm::{
    mlx5::{self, Health, HealthCounter, QueueAddress, Readiness},
    Layout,
};
use queue::CommandQueue;
use std::time::Duration;

const PAGE: u64 = 1 << mlx5::PAGE_SHIFT;
/// The pages of BAR 0 below this one are firmware's.
const FIRST_UAR: u32 = 16;
/// How long firmware takes to start on a new command queue.
const START_TIME: Duration = Duration::from_millis(5);
/// [`Health::syndrome`] after an internal error.
const INTERNAL_ERROR: u8 = 1;

/// What an mlx5 function has been given and told since it started.
#[derive(Default)]
pub struct Mlx5 {
    queue: CommandQueue,
    doorbells: Doorbells,
    pub firmware: Firmware,
}

impl Mlx5 {
    pub fn read_register(&self, function: &Function, offset: usize) -> u32 {
        let failed = function.health.catastrophic;
        let health = Health {
            rfr: failed,
            syndrome: match failed || function.faults.firmware_assert {
                true => INTERNAL_ERROR,
                false => 0,
            },
        };
        let readiness = Readiness {
            initializing: function.now < function.ready_at,
        };
        let last_beat = function.faults.health_stalled_at.unwrap_or(function.now);
        let beats = HealthCounter {
            count: match failed {
                true => 0,
                false => (last_beat - function.started).as_millis() as u32,
            },
        };
        let registers: [(usize, &[u8]); 6] = [
            (mlx5::REVISION, &function.profile.mlx5.revision.encode()),
            (
                mlx5::QUEUE_ADDRESS,
                &self.queue.queue_address(function).encode(),
            ),
            (mlx5::READINESS, &readiness.encode()),
            (mlx5::HEALTH, &health.encode()),
            (mlx5::CLOCK, &function.ticks().to_be_bytes()),
            (mlx5::HEALTH_COUNTER, &beats.encode()),
        ];
        let word = registers
            .iter()
            .find_map(|(start, bytes)| bytes.get(offset.checked_sub(*start)?..)?.first_chunk());
        word.map_or(0, |word| u32::from_be_bytes(*word))
    }

    pub fn write_bar(
        &mut self,
        function: &mut Function,
        transport: &mut Transport,
        commands: &mut Commands,
        offset: u64,
        data: &[u8],
    ) {
        const QUEUE_ADDRESS_LOW: usize = mlx5::QUEUE_ADDRESS + 4;
        if offset / PAGE >= FIRST_UAR.into() {
            if function.hears_doorbells() {
                let shift = self.firmware.uar_shift(&function.profile);
                self.doorbells
                    .write_uar(function, transport, offset, shift, data);
            }
            return;
        }
        match (offset as usize, <[u8; 4]>::try_from(data)) {
            (mlx5::QUEUE_ADDRESS, Ok(high)) => self.queue.address[..4].copy_from_slice(&high),
            (QUEUE_ADDRESS_LOW, Ok(low)) => self.start_function(function, transport, commands, low),
            (mlx5::COMMAND_DOORBELL, Ok(slots)) => self.queue.ring_commands(
                function,
                &transport.events,
                commands,
                u32::from_be_bytes(slots),
            ),
            _ => function.monitor.violation(
                Rule::Register,
                None,
                format!("a write of {data:02x?} at {offset:#x} in BAR 0"),
            ),
        }
    }

    /// A new command queue starts the function afresh, whatever its last driver left.
    fn start_function(
        &mut self,
        function: &mut Function,
        transport: &mut Transport,
        commands: &mut Commands,
        low: [u8; 4],
    ) {
        if function.now < function.ready_at {
            let detail = "the queue's address was written while firmware was initialising";
            return function
                .monitor
                .violation(Rule::AfterReset, None, detail.into());
        }
        let mut queue = self.queue.address;
        queue[4..].copy_from_slice(&low);
        let plain = QueueAddress {
            page: QueueAddress::decode(&queue).page,
            ..Default::default()
        };
        if plain.encode() != queue {
            let detail = format!("the queue's address {queue:02x?} is not that of a page");
            return function.monitor.violation(Rule::Register, None, detail);
        }
        firmware::forget_objects(function, transport);
        commands.abandon();
        function.monitor.restart();
        self.firmware = Firmware::default();
        self.queue.address = queue;
        function.ready_at = function.now + START_TIME;
    }
}
