// SPDX-License-Identifier: GPL-2.0

//! The format `rhca-dump 1`, from which `hcasim import` makes a card profile.

use super::Journal;
use crate::pci::{Card, MEMORY_BAR, REGISTER_BAR, UAR_BAR};
use core::fmt::{self, Display, Formatter};

/// Writes one line of a dump.
pub(crate) fn dump_line(
    f: &mut Formatter<'_>,
    name: &dyn Display,
    modifier: u32,
    bytes: &[u8],
) -> fmt::Result {
    write!(f, "{name} {modifier} ")?;
    bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}"))?;
    writeln!(f)
}

/// What a dump says of the PCI function. It can outlive the binding.
pub(crate) struct Dump {
    device: u16,
    revision: u8,
    bar_sizes: [(u32, u64); 3],
}

impl Dump {
    pub(crate) fn of(card: &Card) -> Self {
        let function = &card.function;
        Self {
            device: function.pci().device_id(),
            revision: function.pci().revision_id(),
            bar_sizes: [REGISTER_BAR, UAR_BAR, MEMORY_BAR].map(|bar| (bar, function.bar(bar).size)),
        }
    }

    /// Writes the part of a dump that needs no running card.
    pub(crate) fn write(&self, journal: &Journal, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "rhca-dump 1")?;
        dump_line(f, &"PCI_DEVICE", 0, &self.device.to_be_bytes())?;
        dump_line(f, &"PCI_REVISION", 0, &[self.revision])?;
        for (bar, size) in self.bar_sizes {
            dump_line(f, &"BAR_SIZE", bar, &size.to_be_bytes())?;
        }
        for reply in journal.replies.lock().iter() {
            dump_line(f, &reply.opcode, reply.modifier, &reply.bytes)?;
        }
        Ok(())
    }
}
