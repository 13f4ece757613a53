// SPDX-License-Identifier: GPL-2.0

//! Owns the parts of one adapter, and passes the host's accesses, packets and time to them.
//!
//! A part owns its state, and its methods are given the other parts that they need. From the
//! bottom:
//!
//! - [`function`] is the PCI function: configuration space, DMA, interrupts and health.
//! - [`transport`] is the data path: EQs, CQs, SRQs, QPs, multicast groups and ports.
//! - [`hcr`] is the firmware of InfiniHost and ConnectX, and [`mlx5`] that of mlx5. They make the
//!   transport's objects, and keep their commands in flight in [`commands`].
//! - [`registers`] decodes the BARs.

mod commands;
mod function;
mod hcr;
mod mlx5;
mod noise;
mod outcome;
mod registers;
pub(crate) mod reserved;
mod transport;

use crate::{
    agent::Port,
    fabric::{FarEnd, Next, Options},
    fault::Fault,
    interrupts::Interrupts,
    memory::Memory,
    packet::Packet,
    profile::Profile,
    recorder::Recorder,
    stats::Stats,
};
use commands::{Command, Commands};
use function::Function;
use hcr::{doorbells::Doorbells, Firmware};
use mlx5::Mlx5;
use std::time::Instant;
use transport::Transport;

/// The first card's node GUID. Each card's ports and system image take the numbers after its own.
const FIRST_GUID: u64 = 0x0002_c903_0000_1000;

/// The node GUID of card `index`.
pub(crate) fn node_guid(index: usize, profile: &Profile) -> u64 {
    match profile.node_guid() {
        0 => FIRST_GUID + 0x10 * index as u64,
        guid => guid,
    }
}

/// One adapter.
pub struct Card {
    function: Function,
    transport: Transport,
    commands: Commands,
    doorbells: Doorbells,
    hcr: Firmware,
    mlx5: Mlx5,
}

impl Card {
    pub(crate) fn new(
        index: usize,
        profile: Profile,
        options: &Options,
        recorder: &Recorder,
        now: Instant,
    ) -> Self {
        let guid = node_guid(index, &profile);
        Self {
            transport: Transport::new(&profile, guid),
            function: Function::new(index, profile, guid, options, recorder, now),
            commands: Commands::default(),
            doorbells: Doorbells::default(),
            hcr: Firmware::default(),
            mlx5: Mlx5::default(),
        }
    }

    pub fn profile(&self) -> &Profile {
        &self.function.profile
    }

    /// Lets a test change the profile of a card that exists.
    #[cfg(test)]
    pub(crate) fn profile_mut(&mut self) -> &mut Profile {
        &mut self.function.profile
    }

    pub fn memory(&mut self) -> &mut Memory {
        &mut self.function.tables.memory
    }

    pub(crate) fn interrupts(&mut self) -> &mut Interrupts {
        &mut self.function.interrupts
    }

    pub(crate) fn set_time(&mut self, now: Instant) {
        self.function.now = now;
    }

    /// Takes the packets that are on their way to the switch, each with its port.
    pub(crate) fn take_output(&mut self) -> Vec<(u8, Packet)> {
        std::mem::take(&mut self.transport.node.output)
    }

    /// Takes the frames that are on their way to the Ethernet switch, each with its port.
    pub(crate) fn take_frames(&mut self) -> Vec<(u8, Vec<u8>)> {
        std::mem::take(&mut self.transport.node.frames)
    }

    /// Takes a frame from the link on a port.
    pub(crate) fn receive_frame(&mut self, port: u8, frame: &[u8]) {
        self.transport
            .receive_frame(&mut self.function, port, frame);
    }

    /// Tells a port where its cable leads, if it has one.
    pub(crate) fn plug(&mut self, port: u8, cable: Option<FarEnd>) {
        self.transport.node.card_port_mut(port).cable = cable;
    }

    pub(crate) fn set_ethernet_link(&mut self, port: u8, up: bool) {
        let Transport { node, events, .. } = &mut self.transport;
        node.set_ethernet_link(&mut self.function, events, port, up);
    }

    /// Takes a packet from the link on a port.
    pub(crate) fn receive(&mut self, port: u8, packet: Packet) {
        self.transport.receive(&mut self.function, port, packet);
    }

    pub(crate) fn port_mut(&mut self, port: u8) -> &mut Port {
        self.transport.node.port_mut(port)
    }

    /// Whether a port would have a link.
    pub(crate) fn wants_link(&self, port: u8) -> bool {
        self.transport.node.wants_link(&self.function, port)
    }

    pub(crate) fn is_ethernet(&self, port: u8) -> bool {
        self.transport.node.card_port(port).is_ethernet
    }

    pub(crate) fn set_link(&mut self, port: u8, up: bool) {
        self.transport
            .node
            .set_link(&mut self.function, &mut self.transport.events, port, up);
    }

    /// Puts the card as it is when the machine starts.
    pub fn power_on(&mut self) {
        let guid = self.transport.node.guid;
        self.function.power_on(guid);
        self.transport = Transport::new(&self.function.profile, guid);
        self.commands = Commands::default();
        self.doorbells = Doorbells::default();
        self.hcr = Firmware::default();
        self.mlx5 = Mlx5::default();
    }

    /// The reset that a driver asks for. The ownership word outlasts it.
    fn reset(&mut self) {
        let owned = self.function.owned;
        self.power_on();
        self.function.owned = owned;
        self.function.begin_reset();
    }

    /// Runs the commands that are due, each in the firmware that it was posted to.
    fn run_commands(&mut self) {
        while let Some((command, effect)) = self.commands.take_due(&mut self.function) {
            match command {
                Command::Hcr(command) => {
                    self.hcr
                        .run_hcr(&mut self.function, &mut self.transport, command, effect)
                }
                Command::Queued(command) => mlx5::run_queued(
                    &mut self.function,
                    &mut self.transport,
                    &mut self.mlx5.firmware,
                    command,
                    effect,
                ),
            }
        }
    }

    pub fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::Command(trigger) => self.function.faults.triggers.push(trigger),
            Fault::DropMsix => self.function.faults.drop_msix = true,
            Fault::DropIntx => self.function.faults.drop_intx = true,
            Fault::DropDoorbells => self.function.faults.drop_doorbells = true,
            Fault::BadLength(len) => self.function.faults.bad_length = Some(len),
            Fault::StallSends => self.transport.stall_rings(&mut self.function, true),
            Fault::DeadReset => self.function.faults.dead_reset = true,
            Fault::EmptyInterrupt => self
                .transport
                .events
                .interrupt_spuriously(&mut self.function),
            Fault::Catastrophic(kind) => {
                (
                    self.function.health.catastrophic,
                    self.function.health.error_type,
                ) = (true, kind);
            }
            Fault::FirmwareAssert => self.function.faults.firmware_assert = true,
            Fault::StallHealth => {
                self.function
                    .faults
                    .health_stalled_at
                    .get_or_insert(self.function.now);
            }
            Fault::NicDisabled => self.function.health.nic_disabled = true,
            Fault::Warning(warning) => {
                self.hcr
                    .warn(&mut self.function, &mut self.transport.events, warning)
            }
            Fault::Vanish => self.function.faults.vanished = true,
            Fault::Owned => self.function.owned = true,
            Fault::RandomEvents(count) => self.function.faults.random_events = count,
            Fault::RandomCompletions(count) => self.function.faults.random_completions = count,
            Fault::Clear => {
                self.transport.stall_rings(&mut self.function, false);
                // A card that comes back to the bus has been reset.
                if std::mem::take(&mut self.function.faults).vanished {
                    self.power_on();
                }
            }
        }
    }

    pub fn stats(&self) -> Stats {
        Stats {
            objects: self.mlx5.firmware.objects(&self.function, &self.transport),
            noise_left: u64::from(self.function.faults.random_events)
                + u64::from(self.function.faults.random_completions),
            mapped_bytes: self.hcr.boot.mapped_bytes(&self.function.tables)
                + self.mlx5.firmware.mapped_bytes(),
            ..self.function.monitor.stats.clone()
        }
    }

    pub(crate) fn next(&self) -> Next {
        if self.function.is_dead() {
            Next::Idle
        } else if noise::is_noisy(&self.function, &self.transport) || self.transport.has_work() {
            Next::Now
        } else {
            let timer = self.transport.next_timer().map(|(time, _)| time);
            let first = timer.into_iter().chain(self.commands.next_due()).min();
            first.map_or(Next::Idle, Next::At)
        }
    }

    /// Does a bounded piece of whatever work is due.
    pub(crate) fn step(&mut self) {
        if self.function.is_dead() {
            return;
        }
        self.run_commands();
        self.transport.run_timers(&mut self.function);
        self.transport.run_next_qp(&mut self.function);
        noise::make_noise(&mut self.function, &mut self.transport);
        self.transport.run_loopback(&mut self.function);
        self.function.note_stray_dma(None);
    }
}
