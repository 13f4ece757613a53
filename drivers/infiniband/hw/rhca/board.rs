// SPDX-License-Identifier: GPL-2.0

//! The chip as a PCI function: ownership, reset and the log.

use crate::params;
use core::fmt::{Arguments, Display};
use kernel::{
    io::poll::read_poll_timeout,
    prelude::*,
    sync::Arc,
    time::{delay::fsleep, Delta},
};
use kext::{
    io::Registers,
    pci::{Function, SavedConfig},
};
use prm::{checked::Format, regs};

/// The BAR with the chip's own registers.
pub(crate) const REGISTER_BAR: u32 = 0;
/// The BAR with the UARs, which are the doorbell pages.
pub(crate) const UAR_BAR: u32 = 2;
/// The BAR that shows attached memory, unless the firmware hides it.
pub(crate) const MEMORY_BAR: u32 = 4;

const REGISTER_BAR_SIZE: u64 = 1 << 20;
/// A chip must be left alone for this long after a reset.
const RESET_QUIET: Delta = Delta::from_secs(1);
const RESET_TIMEOUT: Delta = Delta::from_secs(10);
const RESET_POLL: Delta = Delta::from_millis(10);

/// What the PCI id says about a card.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Chip {
    Tavor,
    ArbelCompat,
    Arbel,
    Sinai,
    ConnectX,
    Mlx5,
}

impl Chip {
    /// The format of its queues. mlx5 has none here, and is closest to ConnectX.
    pub(crate) fn format(self) -> Format {
        match self {
            Self::Tavor | Self::ArbelCompat => Format::Tavor,
            Self::Arbel | Self::Sinai => Format::MemFree,
            Self::ConnectX | Self::Mlx5 => Format::ConnectX,
        }
    }
}

/// A chip that the driver is bound to.
pub(crate) struct Board {
    pub(crate) chip: Chip,
    /// All of [`REGISTER_BAR`].
    pub(crate) registers: Registers,
    /// Tavor's reset clears its bridge too.
    bridge_config: Option<SavedConfig>,
    config: SavedConfig,
    pub(crate) function: Arc<Function>,
}

impl Board {
    pub(crate) fn new(function: Arc<Function>, chip: Chip) -> Result<Arc<Self>> {
        let has_uars = chip == Chip::Mlx5 || function.bar(UAR_BAR).size > 0;
        if function.bar(REGISTER_BAR).size < REGISTER_BAR_SIZE || !has_uars {
            dev_err!(
                function.device(),
                "BAR 0 or BAR 2 is missing or too small\n"
            );
            return Err(ENODEV);
        }
        if params::TUNE_PCI.get() != 0 && function.maximise_reads().is_err() {
            dev_warn!(function.device(), "could not raise the size of DMA reads\n");
        }
        let registers = Registers::map(&function, REGISTER_BAR, 0, REGISTER_BAR_SIZE)?;
        let config = function.save_config()?;
        let bridge_config = match chip {
            Chip::Tavor => {
                function.save_bridge_config(function.pci().device_id().wrapping_add(2))?
            }
            _ => None,
        };
        if chip == Chip::Tavor && bridge_config.is_none() {
            dev_warn!(
                function.device(),
                "no bridge found; if the card has one, it will not come back from its reset\n"
            );
        }
        let board = Self {
            chip,
            registers,
            bridge_config,
            config,
            function,
        };
        Ok(Arc::new(board, GFP_KERNEL)?)
    }

    pub(crate) fn format(&self) -> Format {
        self.chip.format()
    }

    /// The sizes of BARs 0, 2 and 4.
    pub(crate) fn bar_sizes(&self) -> [u64; 3] {
        [
            REGISTER_BAR_SIZE,
            self.function.bar(UAR_BAR).size,
            self.function.bar(MEMORY_BAR).size,
        ]
    }

    /// Resets the chip. Bus mastering is off afterwards, even if this fails. Kept memory is freed
    /// unless the firmware is still there.
    ///
    /// What `begin` gives is held across the write that starts the reset.
    pub(crate) fn reset<G>(&self, begin: impl FnOnce() -> G) -> Result {
        // A bridge that came back too late from an earlier reset has no bus numbers.
        if let Some(bridge) = &self.bridge_config {
            bridge.restore_if_cleared();
        }
        self.function.set_master(false);
        if !self.config.is_present() {
            self.function.free_kept_memory();
            return Err(self.refuse("the card does not answer, so it cannot be reset"));
        }
        // An earlier reset that outlasted our patience has cleared the BARs.
        self.config.restore_if_cleared();
        if self.chip == Chip::ConnectX {
            // A reset must not interrupt a write to the flash. It frees the semaphore again.
            let semaphore = || self.registers.read32(regs::FLASH_SEMAPHORE);
            read_poll_timeout(semaphore, |&taken| taken == 0, RESET_POLL, RESET_TIMEOUT).map_err(
                |_| self.refuse("the flash semaphore stays taken, so the card cannot be reset"),
            )?;
        }
        if self.chip == Chip::Mlx5 {
            drop(begin());
            self.function
                .reset()
                .map_err(|_| self.refuse("the function-level reset failed"))?;
        } else {
            let guard = begin();
            self.registers.write32(regs::RESET, regs::RESET_VALUE)?;
            drop(guard);
            fsleep(RESET_QUIET);
        }
        self.function.free_kept_memory();
        for config in [self.bridge_config.as_ref(), Some(&self.config)]
            .into_iter()
            .flatten()
        {
            read_poll_timeout(
                || Ok(config.is_present()),
                |&present| present,
                RESET_POLL,
                RESET_TIMEOUT,
            )
            .map_err(|_| self.refuse("the card did not come back from reset"))?;
            config.restore();
        }
        Ok(())
    }

    /// Logs why the card cannot be used, and gives the error for it.
    pub(crate) fn refuse(&self, reason: impl Display) -> Error {
        dev_err!(self.function.device(), "{}\n", format_args!("{reason}"));
        ENODEV
    }

    pub(crate) fn info(&self, message: Arguments<'_>) {
        dev_info!(self.function.device(), "{}\n", message);
    }

    pub(crate) fn warn(&self, message: Arguments<'_>) {
        dev_warn!(self.function.device(), "{}\n", message);
    }

    /// Logs what a user or the card could repeat without end.
    pub(crate) fn complain(&self, message: Arguments<'_>) {
        if kext::system::may_log() {
            self.warn(message);
        }
    }
}

/// ConnectX's ownership word, which tells the card's other functions to leave it alone.
pub(crate) struct Ownership(Arc<Board>);

impl Ownership {
    pub(crate) fn take(board: &Arc<Board>) -> Result<Self> {
        // Reading the word takes it.
        if board.chip == Chip::ConnectX && board.registers.read32(regs::OWNER)? != 0 {
            if board.function.has_siblings() {
                board.refuse("another function owns the card");
                return Err(EBUSY);
            }
            // Only this function can own it, so its last driver did not get to let go.
            board.warn(format_args!("taking the card over from an earlier kernel"));
        }
        Ok(Self(board.clone()))
    }
}

impl Drop for Ownership {
    fn drop(&mut self) {
        if self.0.chip == Chip::ConnectX && self.0.registers.write32(regs::OWNER, 0).is_ok() {
            // Real cards have always had this long before their next owner came.
            fsleep(RESET_QUIET);
        }
    }
}
