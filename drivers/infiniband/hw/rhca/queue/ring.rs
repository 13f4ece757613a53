// SPDX-License-Identifier: GPL-2.0

//! Rings that the card fills with 32-byte entries: the memory of EQs and CQs.

use crate::prelude::*;
use core::marker::PhantomData;
use kernel::sync::barrier::{dma_mb, Read};
use prm::event::Eqe;

/// An EQE or a CQE.
pub(crate) type Entry = [u8; Eqe::SIZE];

/// The word that ends every kind of entry, and holds its owner bit.
const LAST_WORD: usize = Eqe::SIZE - size_of::<u32>();

/// What the owner bit of an entry means.
pub(crate) trait OwnerBit: Send + Sync + Unpin + 'static {
    const IS_PASS_PARITY: bool;
}

/// The card clears the bit when it writes an entry, and the driver sets it to give the entry back.
pub(crate) struct OwnerFlag;

impl OwnerBit for OwnerFlag {
    const IS_PASS_PARITY: bool = false;
}

/// The card writes the parity of its pass over the ring, and the driver writes nothing.
pub(crate) struct PassParity;

impl OwnerBit for PassParity {
    const IS_PASS_PARITY: bool = true;
}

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

/// Its indexes are not reduced to the ring's size. They wrap at 2^32.
pub(crate) struct Ring<O> {
    pub(crate) memory: Arc<Buffer>,
    /// The number of entries: a power of two.
    pub(crate) size: u32,
    /// 32 or 64. A slot of 64 bytes has its entry in its second half.
    stride: usize,
    _owner_bit: PhantomData<O>,
}

impl<O: OwnerBit> Ring<O> {
    /// Makes an empty ring in the memory that `allocate` gives for a number of bytes.
    pub(crate) fn new(
        size: u32,
        stride: usize,
        allocate: impl FnOnce(usize) -> Result<Buffer>,
    ) -> Result<Self> {
        let ring = Self {
            memory: Arc::new(allocate(size as usize * stride)?, GFP_KERNEL)?,
            size,
            stride,
            _owner_bit: PhantomData,
        };
        (0..size).try_for_each(|index| ring.mark_empty(index))?;
        Ok(ring)
    }

    fn offset(&self, index: u32) -> usize {
        ((index & (self.size - 1)) as usize + 1) * self.stride - size_of::<Entry>()
    }

    /// The owner bit of an entry that the card has written.
    fn filled(&self, index: u32) -> bool {
        O::IS_PASS_PARITY && index & self.size != 0
    }

    #[inline]
    fn mark_empty(&self, index: u32) -> Result {
        let mut entry = Entry::default();
        set_owner(&mut entry, true);
        self.memory
            .write(self.offset(index) + LAST_WORD, &entry[LAST_WORD..])
    }

    /// The entry at `index`, if the card has written it.
    #[inline(always)]
    pub(crate) fn peek(&self, index: u32) -> Result<Option<Entry>> {
        let (mut entry, offset) = (Entry::default(), self.offset(index));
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
        if O::IS_PASS_PARITY {
            Ok(())
        } else {
            self.mark_empty(index)
        }
    }
}
