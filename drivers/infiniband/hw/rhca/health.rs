// SPDX-License-Identifier: GPL-2.0

//! Telling a dead card from a live one.

use crate::{
    board::{Board, Chip},
    card::{Card, Watched},
};
use core::fmt;
use kernel::{prelude::*, sync::Arc};
use kext::io::Registers;
use prm::{
    checked::{self, Firmware, Format},
    infinihost::CatastrophicError,
    Layout,
};

pub(crate) const NO_ANSWER: &str = "the card does not answer";
pub(crate) const CATASTROPHIC: &str = "the firmware reports a catastrophic error";

/// Where a family's firmware shows how it is. Displaying it gives a line for the card's vendor.
pub(crate) trait Health: fmt::Display + Send + Sync + 'static {
    /// Gives the cause if the card has died, and logs what is less grave. Must not sleep.
    fn cause_of_death(&self, board: &Board) -> Option<&'static str>;
}

/// Where failing firmware leaves its reason.
pub(crate) struct ErrorBuffer {
    registers: Registers,
    words: usize,
    /// On InfiniHost the first word says what failed.
    has_type: bool,
}

impl ErrorBuffer {
    pub(crate) fn map(board: &Board, place: checked::ErrorBuffer) -> Result<Self> {
        let checked::ErrorBuffer { at, words } = place;
        Ok(Self {
            registers: Registers::map(&board.function, at.bar, at.offset, words as u64 * 4)?,
            words,
            has_type: board.format() != Format::ConnectX,
        })
    }

    pub(crate) fn words(&self) -> impl Iterator<Item = u32> + '_ {
        (0..self.words).filter_map(|word| self.registers.read32(word * 4).ok())
    }

    /// Watches the buffer of an InfiniHost or a ConnectX, if its firmware has one.
    pub(crate) fn watch(card: &Arc<Card>, firmware: &Firmware) -> Result<Option<Watched>> {
        let watch = |place| card.watch(Self::map(card, place)?);
        firmware.errors.map(watch).transpose()
    }
}

impl Health for ErrorBuffer {
    fn cause_of_death(&self, board: &Board) -> Option<&'static str> {
        // ConnectX writes the first word when it dies, and the others may hold anything.
        let watched = match board.chip {
            Chip::ConnectX => 1,
            _ => self.words,
        };
        let words = self.words().take(watched);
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
        self.words().try_for_each(|word| write!(f, " {word:08x}"))?;
        match self.words().next() {
            Some(word) if self.has_type && ![0, u32::MAX].contains(&word) => {
                let CatastrophicError { kind } = Layout::decode(&word.to_be_bytes());
                write!(f, " (type {kind})")
            }
            _ => Ok(()),
        }
    }
}
