// SPDX-License-Identifier: GPL-2.0

//! Owns the PCI function: its configuration space, DMA, interrupts, clock, resets and health.
//!
//! Every other part of a card reaches the host through it. [`tables`] and [`protection`] translate
//! ICM addresses and keys, [`mkeys`] and [`page_list`] do so on mlx5, and [`monitor`] keeps the
//! violations.

pub mod mkeys;
pub mod monitor;
pub mod page_list;
pub mod placement;
pub mod protection;
pub mod tables;

use crate::{
    fabric::Options,
    fault::Faults,
    interrupts::Interrupts,
    memory::Memory,
    pci::Config,
    profile::{Family, Profile},
    recorder::Recorder,
    stats::Rule,
};
use monitor::Monitor;
use prm::infinihost::ErrorType;
use std::time::{Duration, Instant};
use tables::Tables;

/// How long after a reset commands are refused. A driver must wait a second, but it counts from
/// its write, and the model from when that write arrives.
const RESET_TIME: Duration = Duration::from_millis(750);
/// The same on mlx5. It outlasts the wait that PCI Express asks for, so a driver must poll.
const MLX5_RESET_TIME: Duration = Duration::from_millis(150);
/// How much of that the function decodes nothing. PCI Express asks for a wait of 100 ms.
const MLX5_QUIET_TIME: Duration = Duration::from_millis(75);

/// Whether firmware has failed, and how.
#[derive(Default)]
pub struct Health {
    /// Firmware has died, and has filled the error buffer.
    pub catastrophic: bool,
    pub error_type: ErrorType,
    /// mlx5's interface state reads DISABLED.
    pub nic_disabled: bool,
}

/// A card as its host's bus sees it.
pub struct Function {
    pub profile: Profile,
    pub config: Config,
    pub interrupts: Interrupts,
    /// DMA, by bus address or through ICM, the MPT and the MTT.
    pub tables: Tables,
    pub monitor: Monitor,
    pub faults: Faults,
    pub health: Health,
    pub random: fastrand::Rng,
    pub now: Instant,
    pub started: Instant,
    /// When the last reset is over.
    pub ready_at: Instant,
    /// When the BARs may be used again.
    pub quiet_until: Instant,
    /// A port has been brought up since the reset, which can change the clock.
    pub clock_changed: bool,
    /// ConnectX's ownership word.
    pub owned: bool,
    /// ConnectX's flash semaphore.
    pub flash_locked: bool,
}

impl Function {
    pub fn new(
        index: usize,
        profile: Profile,
        guid: u64,
        options: &Options,
        recorder: &Recorder,
        now: Instant,
    ) -> Self {
        Self {
            config: Config::new(&profile.pci, guid),
            interrupts: Interrupts::new(profile.pci.msix_vectors),
            tables: Tables::new(&profile, Memory::default(), recorder.for_card(index)),
            monitor: Monitor::new(index, &profile.name, options.log_commands),
            faults: Faults::default(),
            health: Health::default(),
            random: fastrand::Rng::with_seed(options.seed ^ index as u64),
            now,
            started: now,
            ready_at: now,
            quiet_until: now,
            clock_changed: false,
            owned: false,
            flash_locked: false,
            profile,
        }
    }

    /// Forgets all that a driver has set. The faults, the statistics and the bus stay.
    pub fn power_on(&mut self, guid: u64) {
        self.config = Config::new(&self.profile.pci, guid);
        self.tables = Tables::new(
            &self.profile,
            std::mem::take(&mut self.tables.memory),
            self.tables.recorder.clone(),
        );
        self.interrupts.reset();
        self.monitor.restart();
        self.health = Health::default();
        (self.ready_at, self.quiet_until) = (self.now, self.now);
        (self.clock_changed, self.owned, self.flash_locked) = (false, false, false);
    }

    /// Starts the time for which a reset keeps the card from answering.
    pub fn begin_reset(&mut self) {
        let (quiet, ready) = match self.profile.family {
            Family::Mlx5 => (MLX5_QUIET_TIME, MLX5_RESET_TIME),
            _ => (RESET_TIME, RESET_TIME),
        };
        self.quiet_until = self.now + quiet;
        self.ready_at = self.now + ready;
        self.faults.vanished |= self.faults.dead_reset;
        self.monitor.stats.resets += 1;
    }

    /// Clears what CLOSE_HCA clears.
    pub fn close(&mut self) {
        self.tables.close();
        self.monitor.misled = false;
        self.health = Health::default();
        self.flash_locked = false;
    }

    /// Without bus mastering a card can do nothing either.
    pub fn is_dead(&self) -> bool {
        self.health.catastrophic || self.faults.vanished || !self.config.enabled()
    }

    pub fn hears_doorbells(&self) -> bool {
        !self.faults.drop_doorbells && !self.health.catastrophic
    }

    pub fn note_stray_dma(&mut self, command: Option<&str>) {
        if let Some(address) = self.tables.memory.take_stray() {
            self.monitor.violation(
                Rule::StrayDma,
                command,
                format!("no memory at bus address {address:#x}"),
            );
        }
    }

    /// The free-running clock.
    pub fn ticks(&self) -> u64 {
        let khz = match self.profile.family {
            Family::Mlx5 => self.profile.mlx5.hca_cap.clock_khz,
            _ => u32::from(self.clock_mhz()) * 1000,
        };
        ((self.now - self.started).as_nanos() * u128::from(khz) / 1_000_000) as u64
    }

    pub fn clock_mhz(&self) -> u16 {
        match self.clock_changed {
            true => self.profile.clock_mhz_after_init_port,
            false => self.profile.clock_mhz,
        }
    }
}
