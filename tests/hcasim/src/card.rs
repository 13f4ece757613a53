// SPDX-License-Identifier: GPL-2.0

//! One adapter.
//!
//! [`registers`] takes the host's accesses, and [`firmware`] its commands, which make the objects in
//! [`eq`], [`cq`], [`srq`] and [`qp`]. [`transport`] runs the QPs. All of them reach memory through
//! [`tables`] and [`protection`].
//!
//! [`mlx5`] has that generation's registers and firmware. It shares [`commands`] and [`eq`].

mod boot;
mod commands;
mod cq;
mod diagnostics;
mod eq;
mod firmware;
mod kernel_queues;
mod limits;
mod mlx5;
mod multicast;
mod noise;
mod placement;
mod ports;
mod protection;
mod qp;
mod receive_queue;
mod recording;
mod registers;
pub(crate) mod reserved;
mod secure_host;
mod send_queue;
mod srq;
mod tables;
mod transport;

use crate::{
    fabric::{Next, Options},
    fault::{Fault, Faults},
    interrupts::Interrupts,
    memory::Memory,
    packet::Packet,
    pci::Config,
    profile::{Family, Profile},
    recorder::Recorder,
    stats::{Objects, Rule, Stats, Violation, MAX_VIOLATIONS},
};
use prm::infinihost::ErrorType;
use rustc_hash::FxHashMap;
use std::{
    collections::{BTreeSet, VecDeque},
    time::{Duration, Instant},
};

/// The first card's node GUID. Each card's ports and system image take the numbers after its own.
const FIRST_GUID: u64 = 0x0002_c903_0000_1000;

/// How long after a reset commands are refused. A driver must wait a second, but it counts from
/// its write, and the model from when that write arrives.
const RESET_TIME: Duration = Duration::from_millis(750);
/// The same on mlx5. It outlasts the wait that PCI Express asks for, so a driver must poll.
const MLX5_RESET_TIME: Duration = Duration::from_millis(150);
/// How much of that the function decodes nothing. PCI Express asks for a wait of 100 ms.
const MLX5_QUIET_TIME: Duration = Duration::from_millis(75);

/// An object that wants to be looked at again later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Qp(u32),
    Cq(u32),
}

/// What a reset clears. Objects are kept by their index in their table.
#[derive(Default)]
struct State {
    boot: boot::Boot,
    commands: commands::Commands,
    latches: firmware::Latches,
    mlx5: mlx5::Function,
    /// ConnectX's ownership word and flash semaphore.
    owned: bool,
    flash_locked: bool,
    /// Firmware has died, and has filled the error buffer.
    catastrophic: bool,
    error_type: ErrorType,
    /// mlx5's interface state reads DISABLED.
    nic_disabled: bool,
    /// Firmware has lied, so the driver cannot be blamed for what it does.
    misled: bool,
    /// That of the last command to end by event.
    last_token: u16,
    events: eq::Events,
    errors: diagnostics::Errors,
    cqs: FxHashMap<u32, cq::Cq>,
    srqs: FxHashMap<u32, srq::Srq>,
    qps: FxHashMap<u32, Box<qp::Qp>>,
    /// The numbers of port 1's QP0 and QP1. Port 2's follow them.
    special_qps: [u32; 2],
    /// The UAR of QP0 and QP1, which no process has.
    kernel_uar: Option<u32>,
    groups: multicast::Groups,
    /// The QPs that have work.
    runnable: VecDeque<u32>,
    timers: BTreeSet<(Instant, Timer)>,
    /// Packets that the card has sent to itself, each with its port.
    looped: VecDeque<(u8, Packet)>,
}

pub struct Card {
    pub profile: Profile,
    pub(crate) now: Instant,
    pub(crate) interrupts: Interrupts,
    /// Packets on their way to the switch, each with its port.
    pub(crate) output: Vec<(u8, Packet)>,
    index: usize,
    log_commands: bool,
    random: fastrand::Rng,
    started: Instant,
    /// When the last reset is over.
    ready_at: Instant,
    /// When the BARs may be used again.
    quiet_until: Instant,
    config: Config,
    faults: Faults,
    stats: Stats,
    tables: tables::Tables,
    node: ports::Node,
    state: State,
}

impl Card {
    pub(crate) fn new(
        index: usize,
        profile: Profile,
        options: &Options,
        recorder: &Recorder,
        now: Instant,
    ) -> Self {
        let guid = match profile.node_guid() {
            0 => FIRST_GUID + 0x10 * index as u64,
            guid => guid,
        };
        Self {
            now,
            interrupts: Interrupts::new(profile.pci.msix_vectors),
            output: Vec::new(),
            index,
            log_commands: options.log_commands,
            random: fastrand::Rng::with_seed(options.seed ^ index as u64),
            started: now,
            ready_at: now,
            quiet_until: now,
            config: Config::new(&profile.pci, guid),
            faults: Faults::default(),
            stats: Stats {
                name: profile.name.clone(),
                ..Default::default()
            },
            tables: tables::Tables::new(&profile, Memory::default(), recorder.for_card(index)),
            node: ports::Node::new(&profile, guid),
            state: State::default(),
            profile,
        }
    }

    pub fn memory(&mut self) -> &mut Memory {
        &mut self.tables.memory
    }

    /// Puts the card as it is when the machine starts.
    pub fn power_on(&mut self) {
        self.config = Config::new(&self.profile.pci, self.node.guid);
        self.tables = tables::Tables::new(
            &self.profile,
            std::mem::take(&mut self.tables.memory),
            self.tables.recorder.clone(),
        );
        self.node = ports::Node::new(&self.profile, self.node.guid);
        self.state = State::default();
        self.interrupts.reset();
        self.output.clear();
        self.ready_at = self.now;
        self.quiet_until = self.now;
    }

    /// The reset that a driver asks for.
    fn reset(&mut self) {
        let owned = self.state.owned;
        self.power_on();
        self.state.owned = owned;
        let (quiet, ready) = match self.profile.family {
            Family::Mlx5 => (MLX5_QUIET_TIME, MLX5_RESET_TIME),
            _ => (RESET_TIME, RESET_TIME),
        };
        self.quiet_until = self.now + quiet;
        self.ready_at = self.now + ready;
        self.faults.vanished |= self.faults.dead_reset;
        self.stats.resets += 1;
    }

    pub fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::Command(trigger) => self.faults.triggers.push(trigger),
            Fault::DropMsix => self.faults.drop_msix = true,
            Fault::DropIntx => self.faults.drop_intx = true,
            Fault::DropDoorbells => self.faults.drop_doorbells = true,
            Fault::DeadReset => self.faults.dead_reset = true,
            Fault::EmptyInterrupt => self.interrupt_for_nothing(),
            Fault::Catastrophic(kind) => {
                (self.state.catastrophic, self.state.error_type) = (true, kind);
            }
            Fault::FirmwareAssert => self.faults.firmware_assert = true,
            Fault::StallHealth => {
                self.faults.health_stalled_at.get_or_insert(self.now);
            }
            Fault::NicDisabled => self.state.nic_disabled = true,
            Fault::Warning(warning) => self.warn(warning),
            Fault::Vanish => self.faults.vanished = true,
            Fault::Owned => self.state.owned = true,
            Fault::RandomEvents(count) => self.faults.random_events = count,
            Fault::RandomCompletions(count) => self.faults.random_completions = count,
            Fault::Clear => {
                // A card that comes back to the bus has been reset.
                if std::mem::take(&mut self.faults).vanished {
                    self.power_on();
                }
            }
        }
    }

    /// Without bus mastering a card can do nothing either.
    fn is_dead(&self) -> bool {
        self.state.catastrophic || self.faults.vanished || !self.config.enabled()
    }

    fn hears_doorbells(&self) -> bool {
        !self.faults.drop_doorbells && !self.state.catastrophic
    }

    fn objects(&self) -> Objects {
        let mlx5 = self.state.mlx5.objects();
        Objects {
            eq: self.state.events.count(),
            cq: self.state.cqs.len(),
            qp: self.state.qps.len(),
            srq: self.state.srqs.len(),
            mpt: self.tables.regions.count() + mlx5.mpt,
            mcg: self.count_groups(),
            ..mlx5
        }
    }

    pub fn stats(&self) -> Stats {
        Stats {
            objects: self.objects(),
            noise_left: u64::from(self.faults.random_events)
                + u64::from(self.faults.random_completions),
            mapped_bytes: self.mapped_bytes() + self.state.mlx5.mapped_bytes(),
            ..self.stats.clone()
        }
    }

    fn violation(&mut self, rule: Rule, command: Option<&str>, detail: String) {
        if self.state.misled {
            log!("card{}: after a lie: {rule:?}: {detail}", self.index);
        } else if self.stats.violations.len() < MAX_VIOLATIONS {
            let opcode = command.unwrap_or_default().to_owned();
            log!("card{}: violation: {rule:?} {opcode}: {detail}", self.index);
            self.stats.violations.push(Violation {
                rule,
                opcode,
                detail,
            });
        }
    }

    fn note_stray_dma(&mut self, command: Option<&str>) {
        if let Some(address) = self.tables.memory.take_stray() {
            self.violation(
                Rule::StrayDma,
                command,
                format!("no memory at bus address {address:#x}"),
            );
        }
    }

    /// The free-running clock.
    fn ticks(&self) -> u64 {
        let khz = match self.profile.family {
            Family::Mlx5 => self.profile.mlx5.hca_cap.clock_khz,
            _ => u32::from(self.clock_mhz()) * 1000,
        };
        ((self.now - self.started).as_nanos() * u128::from(khz) / 1_000_000) as u64
    }

    pub(crate) fn next(&self) -> Next {
        let state = &self.state;
        if self.is_dead() {
            Next::Idle
        } else if self.is_noisy()
            || !(state.runnable.is_empty() && state.looped.is_empty() && self.output.is_empty())
        {
            Next::Now
        } else {
            let timer = state.timers.first().map(|&(time, _)| time);
            let first = timer.into_iter().chain(state.commands.next_due()).min();
            first.map_or(Next::Idle, Next::At)
        }
    }

    /// Does a bounded piece of whatever work is due.
    pub(crate) fn step(&mut self) {
        if self.is_dead() {
            return;
        }
        self.run_commands();
        while let Some(&(time, timer)) = self
            .state
            .timers
            .first()
            .filter(|(time, _)| *time <= self.now)
        {
            self.state.timers.remove(&(time, timer));
            match timer {
                Timer::Qp(index) => self.qp_timer(index),
                Timer::Cq(index) => self.cq_timer(index),
            }
        }
        self.run_next_qp();
        self.make_noise();
        while let Some((port, packet)) = self.state.looped.pop_front() {
            self.accept(port, packet);
        }
        self.note_stray_dma(None);
    }
}
