// SPDX-License-Identifier: GPL-2.0

//! Rings that the card fills with 32-byte entries: event queues and completion queues.

use crate::hca::Hca;
use kernel::{
    prelude::*,
    sync::{
        barrier::{dma_mb, Read},
        Arc,
    },
};
use kext::dma::Buffer;
use prm::{checked::Format, event::Eqe, Layout};

pub(crate) type Entry = [u8; 32];

/// The word that ends every kind of entry, and holds its owner bit.
const LAST_WORD: usize = 28;

fn owner(entry: &Entry) -> bool {
    Eqe::decode(entry).owner
}

fn set_owner(entry: &mut Entry, owner: bool) {
    Eqe {
        owner,
        ..Eqe::decode(entry)
    }
    .encode_into(entry);
}

/// Indexes count up for ever, and wrap at 2^32.
pub(crate) struct Ring {
    pub(crate) memory: Arc<Buffer>,
    /// A power of two.
    pub(crate) size: u32,
    /// 32 or 64. A long slot has its entry in its second half.
    stride: usize,
    /// The owner bit is the parity of the lap, as on ConnectX. Otherwise it is set for the card.
    by_lap: bool,
}

impl Ring {
    pub(crate) fn new(hca: &Hca, size: u32, stride: usize) -> Result<Self> {
        let memory = Buffer::new(&hca.card.function, size as usize * stride)?;
        let ring = Self {
            memory: Arc::new(memory, GFP_KERNEL)?,
            size,
            stride,
            by_lap: hca.card.format() == Format::ConnectX,
        };
        (0..size).try_for_each(|index| ring.mark_empty(index))?;
        Ok(ring)
    }

    fn offset(&self, index: u32) -> usize {
        ((index & (self.size - 1)) as usize + 1) * self.stride - size_of::<Entry>()
    }

    /// The owner bit of an entry that the card has written.
    fn filled(&self, index: u32) -> bool {
        self.by_lap && index & self.size != 0
    }

    #[inline]
    fn mark_empty(&self, index: u32) -> Result {
        let mut entry = [0; 32];
        set_owner(&mut entry, true);
        self.memory
            .write(self.offset(index) + LAST_WORD, &entry[LAST_WORD..])
    }

    /// The entry at `index`, if the card has written it.
    #[inline(always)]
    pub(crate) fn peek(&self, index: u32) -> Result<Option<Entry>> {
        let (mut entry, offset) = ([0; 32], self.offset(index));
        self.memory
            .read(offset + LAST_WORD, &mut entry[LAST_WORD..])?;
        if owner(&entry) != self.filled(index) {
            return Ok(None);
        }
        dma_mb(Read);
        self.memory.read(offset, &mut entry[..LAST_WORD])?;
        Ok(Some(entry))
    }

    /// Replaces an entry that the card has written.
    pub(crate) fn replace(&self, index: u32, mut entry: Entry) -> Result {
        set_owner(&mut entry, self.filled(index));
        self.memory.write(self.offset(index), &entry)
    }

    /// Readies an entry for the card, which may use it once it is told the consumer index.
    #[inline]
    pub(crate) fn release(&self, index: u32) -> Result {
        if self.by_lap {
            Ok(())
        } else {
            self.mark_empty(index)
        }
    }
}
