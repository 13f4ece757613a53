// SPDX-License-Identifier: GPL-2.0

//! Rings that the card fills with entries of one size: the memory of EQs and CQs.

use crate::prelude::*;
use core::ops::Range;
use kext::{
    dma::{Slot, Slots},
    ordering::dma_rmb,
};
use prm::{event::Eqe, layout::Value};

/// An EQE or a CQE of 32 bytes.
pub(crate) type Entry = [u8; Eqe::SIZE];

/// The entries of a kind of ring. Their owner bit lies in their last word.
pub(crate) trait RingFormat: Send + Sync + Unpin + 'static {
    /// If true, the card writes the parity of its pass over the ring, and the driver writes nothing.
    /// If false, the card clears the bit, and the driver sets it to give the entry back.
    const IS_PASS_PARITY: bool;
    /// The bytes at the start of an entry that say nothing to the driver.
    const UNUSED: usize = 0;

    type Entry: Value + AsRef<[u8]> + AsMut<[u8]> + Unpin + 'static;

    fn owner(entry: &Self::Entry) -> bool;

    fn set_owner(entry: &mut Self::Entry, owner: bool);

    /// An entry that the card has yet to write.
    #[inline(always)]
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

    #[inline(always)]
    fn owner(entry: &Entry) -> bool {
        Eqe::decode(entry).owner
    }

    #[inline(always)]
    fn set_owner(entry: &mut Entry, owner: bool) {
        Eqe {
            owner,
            ..Eqe::decode(entry)
        }
        .encode_into(entry);
    }
}

/// Where one entry lies. Its accesses lie within the entry, so they cannot fail.
pub(crate) struct Place<'a, O: RingFormat> {
    slot: Slot<'a, O::Entry>,
    /// The owner bit that the card writes there in this pass.
    filled: bool,
}

impl<'a, O: RingFormat> Place<'a, O> {
    const SIZE: usize = size_of::<O::Entry>();
    const LAST_WORD: usize = Self::SIZE - size_of::<u32>();

    /// `slot` has entry `index` of a ring of `size` entries.
    #[inline(always)]
    pub(super) fn new(slot: Slot<'a, O::Entry>, index: u32, size: u32) -> Self {
        let filled = O::IS_PASS_PARITY && index & size != 0;
        Self { slot, filled }
    }

    /// Itself, if the card has written the entry.
    #[inline(always)]
    pub(super) fn if_filled(self) -> Option<Self> {
        let is_filled = O::owner(&self.part(Self::LAST_WORD..Self::SIZE)) == self.filled;
        is_filled.then(dma_rmb).map(|()| self)
    }

    /// The entry, with zeros in place of all but these `bytes`.
    #[inline(always)]
    pub(crate) fn part(&self, bytes: Range<usize>) -> O::Entry {
        let (mut entry, start) = (O::Entry::ZERO, bytes.start);
        if let Some(part) = entry.as_mut().get_mut(bytes) {
            let _ = self.slot.read(start, part);
        }
        entry
    }

    #[inline(always)]
    pub(crate) fn read(&self) -> O::Entry {
        self.part(O::UNUSED..Self::SIZE)
    }

    /// Replaces an entry that the card has written.
    pub(crate) fn replace(&self, mut entry: O::Entry) {
        O::set_owner(&mut entry, self.filled);
        let _ = self.slot.write(0, entry.as_ref());
    }

    #[inline(always)]
    fn mark_empty(&self) {
        let _ = self
            .slot
            .write(Self::LAST_WORD, &O::empty().as_ref()[Self::LAST_WORD..]);
    }

    /// Readies it for the card, which may use it once it is told the consumer index.
    #[inline(always)]
    pub(crate) fn release(&self) {
        if !O::IS_PASS_PARITY {
            self.mark_empty();
        }
    }
}

/// Its indexes are not reduced to the ring's size. They wrap at 2^32.
pub(crate) struct Ring<O: RingFormat> {
    pub(crate) memory: Arc<Buffer>,
    /// The number of entries: a power of two.
    pub(crate) size: u32,
    pub(super) slots: Slots<O::Entry>,
}

impl<O: RingFormat> Ring<O> {
    /// Makes an empty ring in the memory that `allocate` gives for a number of bytes. If `stride` is
    /// twice an entry's size, each lies in the second half of its slot.
    pub(crate) fn new(
        size: u32,
        stride: usize,
        allocate: impl FnOnce(usize) -> Result<Buffer>,
    ) -> Result<Self> {
        let memory = Arc::new(allocate(size as usize * stride)?, GFP_KERNEL)?;
        let first = stride.checked_sub(size_of::<O::Entry>()).ok_or(EINVAL)?;
        let slots = Slots::new(&memory, first.try_into()?, size, stride.try_into()?)?;
        (0..size).for_each(|index| Place::<O>::new(slots.at(index), index, size).mark_empty());
        Ok(Self {
            memory,
            size,
            slots,
        })
    }

    /// The entry at `index`, if the card has written it.
    #[inline(always)]
    pub(crate) fn peek(&self, index: u32) -> Option<Place<'_, O>> {
        Place::new(self.slots.at(index), index, self.size).if_filled()
    }
}
