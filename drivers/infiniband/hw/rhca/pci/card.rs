// SPDX-License-Identifier: GPL-2.0

//! The PCI function that the driver is bound to: BAR 0, the steps of a reset, and the log.

use crate::{params, prelude::*};
use core::fmt::{Arguments, Display};
use kernel::{io::poll::read_poll_timeout, time::delay::fsleep};
use kext::{
    io::Registers,
    pci::{Function, SavedConfig},
};
use prm::regs;

/// The BAR with the chip's own registers.
pub(crate) const REGISTER_BAR: u32 = 0;
/// The BAR with the UARs, which are the doorbell pages.
pub(crate) const UAR_BAR: u32 = 2;
/// The BAR that shows attached memory, unless the firmware hides it.
pub(crate) const MEMORY_BAR: u32 = 4;

/// The least size of [`REGISTER_BAR`].
pub(crate) const REGISTER_BAR_SIZE: u64 = 1 << 20;
const RESET_TIMEOUT: Delta = Delta::from_secs(10);
const RESET_POLL: Delta = Delta::from_millis(10);

/// How a family resets its chips. It is built from the steps that [`Card`] offers.
pub(crate) trait Reset: Send + Sync + 'static {
    /// Resets the chip, and restores its configuration space.
    fn reset(&self, card: &Card) -> Result;
}

/// A card that the driver is bound to. It lasts through all resets.
#[pin_data]
pub(crate) struct Card {
    /// The start of [`REGISTER_BAR`].
    pub(crate) registers: Registers,
    /// Set from the start of a reset until the card is used again.
    #[pin]
    is_reset: SpinLockIrq<bool>,
    method: KBox<dyn Reset>,
    config: SavedConfig,
    pub(crate) function: Arc<Function>,
}

impl Card {
    /// A chip must be left alone for this long after a reset.
    pub(crate) const RESET_QUIET: Delta = Delta::from_secs(1);

    /// Takes a function that must have BAR 0, and each of `other_bars`. Maps `mapped` bytes of BAR 0.
    pub(crate) fn new(
        function: Arc<Function>,
        mapped: u64,
        other_bars: &[u32],
        method: impl Reset,
    ) -> Result<Arc<Self>> {
        let device = function.device();
        let lacks_one = other_bars.iter().any(|&bar| function.bar(bar).size == 0);
        if function.bar(REGISTER_BAR).size < REGISTER_BAR_SIZE || lacks_one {
            dev_err!(device, "BAR 0 or BAR 2 is missing or too small\n");
            return Err(ENODEV);
        }
        if params::TUNE_PCI.get() != 0 && function.maximise_reads().is_err() {
            dev_warn!(device, "could not raise the size of DMA reads\n");
        }
        let registers = Registers::map(&function, REGISTER_BAR, 0, mapped)?;
        let config = function.save_config()?;
        let method: KBox<dyn Reset> = KBox::new(method, GFP_KERNEL)?;
        let init = pin_init!(Self {
            registers,
            is_reset <- new_spinlock_irq!(false),
            method,
            config,
            function,
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// The sizes of BARs 0, 2 and 4.
    pub(crate) fn bar_sizes(&self) -> [u64; 3] {
        [
            REGISTER_BAR_SIZE,
            self.function.bar(UAR_BAR).size,
            self.function.bar(MEMORY_BAR).size,
        ]
    }

    /// Resets the chip. Bus mastering is off afterwards, even if this fails. Memory that was kept for
    /// the card is freed, unless its firmware may still be running.
    pub(crate) fn reset(&self) -> Result {
        let result = self.method.reset(self);
        *self.is_reset.lock() = true;
        result
    }

    /// Allows DMA and [`Self::unless_reset`] again, after a reset.
    pub(super) fn resume(&self) {
        *self.is_reset.lock() = false;
        self.function.set_master(true);
    }

    /// Runs `access`, unless a reset has begun. None begins meanwhile. Works in any context.
    pub(crate) fn unless_reset<T>(&self, access: impl FnOnce() -> T) -> Option<T> {
        let is_reset = self.is_reset.lock();
        (!*is_reset).then(access)
    }

    /// The first step of a reset: ends DMA, and makes sure that the registers can be reached.
    pub(crate) fn prepare_reset(&self) -> Result {
        self.function.set_master(false);
        if !self.config.is_present() {
            self.function.free_kept_memory();
            return Err(self.fail("the card does not answer, so it cannot be reset"));
        }
        // An earlier reset that timed out may have ended since, and cleared the BARs.
        self.config.restore_if_cleared();
        Ok(())
    }

    /// Resets the chip through its reset register.
    pub(crate) fn reset_by_register(&self) -> Result {
        {
            let mut is_reset = self.is_reset.lock();
            *is_reset = true;
            self.registers.write32(regs::RESET, regs::RESET_VALUE)?;
        }
        fsleep(Self::RESET_QUIET);
        self.function.free_kept_memory();
        Ok(())
    }

    /// Resets the function by FLR.
    pub(crate) fn reset_by_flr(&self) -> Result {
        *self.is_reset.lock() = true;
        let result = self.function.reset();
        result.map_err(|_| self.fail("the function-level reset failed"))?;
        self.function.free_kept_memory();
        Ok(())
    }

    /// Waits, as a step of a reset, until `is_done`. Logs `otherwise` after a time-out.
    pub(crate) fn wait_in_reset(
        &self,
        is_done: impl FnMut() -> Result<bool>,
        otherwise: &str,
    ) -> Result {
        let result = read_poll_timeout(is_done, |&done| done, RESET_POLL, RESET_TIMEOUT);
        result.map(drop).map_err(|_| self.fail(otherwise))
    }

    /// The last step of a reset: restores the `bridge` above the card, if given, and then the card.
    pub(crate) fn restore_config(&self, bridge: Option<&SavedConfig>) -> Result {
        for config in [bridge, Some(&self.config)].into_iter().flatten() {
            let is_back = || Ok(config.is_present());
            self.wait_in_reset(is_back, "the card did not come back from reset")?;
            config.restore();
        }
        Ok(())
    }

    /// Logs why the card cannot be used, and returns the errno for a probe that fails.
    pub(crate) fn fail(&self, reason: impl Display) -> Error {
        self.error(reason);
        ENODEV
    }

    pub(crate) fn error(&self, message: impl Display) {
        dev_err!(self.function.device(), "{}\n", format_args!("{message}"));
    }

    pub(crate) fn info(&self, message: Arguments<'_>) {
        dev_info!(self.function.device(), "{}\n", message);
    }

    pub(crate) fn warn(&self, message: Arguments<'_>) {
        dev_warn!(self.function.device(), "{}\n", message);
    }

    /// Logs what a user or the card could repeat without end.
    pub(crate) fn warn_ratelimited(&self, message: Arguments<'_>) {
        if kext::system::may_log() {
            self.warn(message);
        }
    }
}
