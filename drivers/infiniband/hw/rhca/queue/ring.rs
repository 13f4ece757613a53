// SPDX-License-Identifier: GPL-2.0

//! Rings that the card fills with entries of one size: the memory of EQs and CQs.

use crate::prelude::*;
use core::marker::PhantomData;
use kernel::sync::barrier::{dma_mb, Read};
use prm::{event::Eqe, layout::Value};

/// An EQE or a CQE of 32 bytes.
pub(crate) type Entry = [u8; Eqe::SIZE];

/// The entries of a kind of ring. Their owner bit lies in their last word.
pub(crate) trait RingFormat: Send + Sync + Unpin + 'static {
    /// If true, the card writes the parity of its pass over the ring, and the driver writes nothing.
    /// If false, the card clears the bit, and the driver sets it to give the entry back.
    const IS_PASS_PARITY: bool;

    type Entry: Value + AsRef<[u8]> + AsMut<[u8]>;

    fn owner(entry: &Self::Entry) -> bool;

    fn set_owner(entry: &mut Self::Entry, owner: bool);

    /// An entry that the card has yet to write.
    fn empty() -> Self::Entry {
        let mut entry = Self::Entry::ZERO;
        Self::set_owner(&mut entry, true);
        entry
    }
}

/// The format of [`Entry`]s.
pub(crate) struct ShortEntries<const IS_PASS_PARITY: bool>;
pub(crate) type OwnerFlag = ShortEntries<false>;
pub(crate) type PassParity = ShortEntries<true>;

impl<const IS_PASS_PARITY: bool> RingFormat for ShortEntries<IS_PASS_PARITY> {
    const IS_PASS_PARITY: bool = IS_PASS_PARITY;

    type Entry = Entry;

    #[inline]
    fn owner(entry: &Entry) -> bool {
        Eqe::decode(entry).owner
    }

    #[inline]
    fn set_owner(entry: &mut Entry, owner: bool) {
        Eqe {
            owner,
            ..Eqe::decode(entry)
        }
        .encode_into(entry);
    }
}

/// Its indexes are not reduced to the ring's size. They wrap at 2^32.
pub(crate) struct Ring<O> {
    pub(crate) memory: Arc<Buffer>,
    /// The number of entries: a power of two.
    pub(crate) size: u32,
    /// The size of a slot. One that is twice as long as an entry has that in its second half.
    stride: usize,
    _format: PhantomData<O>,
}

impl<O: RingFormat> Ring<O> {
    const LAST_WORD: usize = size_of::<O::Entry>() - size_of::<u32>();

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
            _format: PhantomData,
        };
        (0..size).try_for_each(|index| ring.mark_empty(index))?;
        Ok(ring)
    }

    fn offset(&self, index: u32) -> usize {
        ((index & (self.size - 1)) as usize + 1) * self.stride - size_of::<O::Entry>()
    }

    /// The owner bit of an entry that the card has written.
    fn filled(&self, index: u32) -> bool {
        O::IS_PASS_PARITY && index & self.size != 0
    }

    #[inline]
    fn mark_empty(&self, index: u32) -> Result {
        let (entry, offset) = (O::empty(), self.offset(index) + Self::LAST_WORD);
        self.memory
            .write(offset, &entry.as_ref()[Self::LAST_WORD..])
    }

    /// The entry at `index`, if the card has written it.
    #[inline(always)]
    pub(crate) fn peek(&self, index: u32) -> Result<Option<O::Entry>> {
        let (mut entry, offset, last) = (O::Entry::ZERO, self.offset(index), Self::LAST_WORD);
        self.memory
            .read(offset + last, &mut entry.as_mut()[last..])?;
        if O::owner(&entry) != self.filled(index) {
            return Ok(None);
        }
        dma_mb(Read);
        self.memory.read(offset, &mut entry.as_mut()[..last])?;
        Ok(Some(entry))
    }

    /// Replaces an entry that the card has written.
    pub(crate) fn replace(&self, index: u32, mut entry: O::Entry) -> Result {
        O::set_owner(&mut entry, self.filled(index));
        self.memory.write(self.offset(index), entry.as_ref())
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
