// SPDX-License-Identifier: GPL-2.0

//! InfiniHost as a PCI function: its reset and its health check.

use super::Chip;
use crate::{
    pci::{Card, ErrorBuffer, Health, Reset},
    prelude::*,
};
use core::fmt;
use kext::pci::{Function, SavedConfig};
use prm::infinihost::CatastrophicError;

/// The PCI id of a Tavor's own bridge is the card's plus this.
const BRIDGE_ID_OFFSET: u16 = 2;

pub(super) struct ResetMethod {
    /// A Tavor's reset clears its bridge too.
    bridge: Option<SavedConfig>,
}

impl ResetMethod {
    pub(super) fn new(function: &Function, chip: Chip) -> Result<Self> {
        if chip != Chip::Tavor {
            return Ok(Self { bridge: None });
        }
        let id = function.pci().device_id().wrapping_add(BRIDGE_ID_OFFSET);
        let bridge = function.save_bridge_config(id)?;
        if bridge.is_none() {
            dev_warn!(
                function.device(),
                "no bridge found; if the card has one, it will not come back from its reset\n"
            );
        }
        Ok(Self { bridge })
    }
}

impl Reset for ResetMethod {
    fn reset(&self, card: &Card) -> Result {
        // A bridge that came back too late from an earlier reset has no bus numbers.
        if let Some(bridge) = &self.bridge {
            bridge.restore_if_cleared();
        }
        card.prepare_reset()?;
        card.reset_by_register()?;
        card.restore_config(self.bridge.as_ref())
    }
}

pub(super) struct Errors(pub(super) ErrorBuffer);

impl Health for Errors {
    fn cause_of_death(&self, _: &Card) -> Option<&'static str> {
        self.0.check_zero(usize::MAX)
    }
}

impl fmt::Display for Errors {
    /// The first word says what failed.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)?;
        let word = self.0.words().next().unwrap_or(0);
        if word == 0 || word == u32::MAX {
            return Ok(());
        }
        let error = CatastrophicError::decode(&word.to_be_bytes());
        write!(f, " (type {})", error.kind)
    }
}
