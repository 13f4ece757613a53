// SPDX-License-Identifier: GPL-2.0

//! How failing firmware is noticed, and the buffer in which it leaves its reason.

use super::Card;
use crate::prelude::*;
use core::fmt;
use kext::io::Registers;
use prm::checked;

pub(crate) const NO_ANSWER: &str = "the card does not answer";
pub(crate) const CATASTROPHIC: &str = "the firmware reports a catastrophic error";

/// A family's health check. Displaying it gives a line for the card's vendor.
pub(crate) trait Health: fmt::Display + Send + Sync + 'static {
    /// Returns the cause if the card has died, and logs what is less grave. Must not sleep.
    fn cause_of_death(&self, card: &Card) -> Option<&'static str>;
}

/// The registers in which failing firmware leaves its reason.
pub(crate) struct ErrorBuffer {
    registers: Registers,
    words: usize,
}

impl ErrorBuffer {
    pub(crate) fn map(card: &Card, place: checked::ErrorBuffer) -> Result<Self> {
        let checked::ErrorBuffer { at, words } = place;
        let size = (words * size_of::<u32>()) as u64;
        Ok(Self {
            registers: Registers::map(&card.function, at.bar, at.offset, size)?,
            words,
        })
    }

    pub(crate) fn words(&self) -> impl Iterator<Item = u32> + '_ {
        (0..self.words).filter_map(|word| self.registers.read32(word * size_of::<u32>()).ok())
    }

    /// The cause of death, for firmware that keeps the first `count` words at zero while it lives.
    pub(crate) fn check_zero(&self, count: usize) -> Option<&'static str> {
        let words = self.words().take(count);
        match words.fold((0, u32::MAX), |(any, all), word| (any | word, all & word)) {
            (0, _) => None,
            (_, u32::MAX) => Some(NO_ANSWER),
            _ => Some(CATASTROPHIC),
        }
    }
}

impl fmt::Display for ErrorBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("error buffer:")?;
        self.words().try_for_each(|word| write!(f, " {word:08x}"))
    }
}
