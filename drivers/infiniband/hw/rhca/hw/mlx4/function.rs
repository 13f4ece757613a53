// SPDX-License-Identifier: GPL-2.0

//! ConnectX as a PCI function: its reset, its ownership word and its health check.

use crate::{
    pci::{Card, ErrorBuffer, Health, Reset},
    prelude::*,
};
use core::fmt;
use kernel::time::delay::fsleep;
use prm::regs;

pub(super) struct ResetMethod;

impl Reset for ResetMethod {
    fn reset(&self, card: &Card) -> Result {
        card.prepare_reset()?;
        // A reset must not interrupt a write to the flash. Reading 0 takes the semaphore, and the
        // reset frees it again.
        let take = || Ok(card.registers.read32(regs::FLASH_SEMAPHORE)? == 0);
        let otherwise = "the flash semaphore stays taken, so the card cannot be reset";
        card.wait_in_reset(take, otherwise)?;
        card.reset_by_register()?;
        card.restore_config(None)
    }
}

/// Holds the ownership word, which tells the card's other functions to leave it alone.
pub(crate) struct Ownership(Arc<Card>);

impl Ownership {
    pub(super) fn take(card: &Arc<Card>) -> Result<Self> {
        // Reading the word takes it.
        if card.registers.read32(regs::OWNER)? != 0 {
            if card.function.has_siblings() {
                card.error("another function owns the card");
                return Err(EBUSY);
            }
            // Only this function can own it, so its last driver did not get to let go.
            card.warn(format_args!("taking the card over from an earlier kernel"));
        }
        Ok(Self(card.clone()))
    }
}

impl Drop for Ownership {
    fn drop(&mut self) {
        if self.0.registers.write32(regs::OWNER, 0).is_ok() {
            // `mlx4_core` waits this long too, before the next owner can come.
            fsleep(Card::RESET_QUIET);
        }
    }
}

pub(super) struct Errors(pub(super) ErrorBuffer);

impl Health for Errors {
    fn cause_of_death(&self, _: &Card) -> Option<&'static str> {
        // The firmware writes the first word when it dies. The others may hold anything.
        self.0.check_zero(1)
    }
}

impl fmt::Display for Errors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
