// SPDX-License-Identifier: GPL-2.0

//! How the kernel tells a card of work: the doorbells in its UAR, and doorbell records in host memory.

use crate::{pci::CardState, prelude::*, util::Ids};
use kext::{dma::Fixed, io::Registers, lock::ReadSection, ordering::dma_wmb};

pub(crate) const RECORD_SIZE: u32 = 8;
pub(crate) const RECORD_PAGE_SIZE: u32 = 4096;
pub(crate) const RECORDS_PER_PAGE: u32 = RECORD_PAGE_SIZE / RECORD_SIZE;

/// The part of a UAR that has its doorbells.
const DOORBELLS_SIZE: usize = 4096;

/// The UAR of the kernel's queues. No doorbell may be rung once the card has been stopped.
pub(crate) struct Doorbells {
    uar: Registers<DOORBELLS_SIZE>,
    pub(crate) state: Arc<CardState>,
}

impl Doorbells {
    pub(crate) fn new(uar: Registers<DOORBELLS_SIZE>, state: &Arc<CardState>) -> Self {
        let state = state.clone();
        Self { uar, state }
    }

    /// Whether doorbells may be rung until the end of `section`.
    #[inline(always)]
    pub(crate) fn are_open(&self, section: ReadSection<'_>) -> bool {
        self.state.runs_during(section)
    }

    #[inline(always)]
    pub(crate) fn ring32(&self, offset: usize, doorbell: [u8; 4]) -> Result {
        self.uar.write32(offset, u32::from_be_bytes(doorbell))
    }

    #[inline(always)]
    pub(crate) fn ring64(&self, offset: usize, doorbell: [u8; 8]) -> Result {
        self.uar.write64(offset, u64::from_be_bytes(doorbell))
    }

    /// The same for a caller that has not asked [`Self::are_open`]. Returns whether they were.
    #[inline(always)]
    pub(crate) fn try_ring64(&self, offset: usize, doorbell: [u8; 8]) -> Result<bool> {
        self.uar
            .write64_unless(offset, u64::from_be_bytes(doorbell), self.state.stop_flag())
    }
}

struct Pages<L> {
    ids: Ids,
    /// They stay until the card is taken down.
    pages: KVec<(L, Arc<Buffer>)>,
}

/// The allocator of the kernel's doorbell records. It keeps them dense. `L` is what makes the card
/// see one of its pages.
#[pin_data]
pub(crate) struct RecordPool<L> {
    #[pin]
    pages: Mutex<Pages<L>>,
    /// Each page is filled from its end.
    downward: bool,
    /// The bytes from one record to the next.
    stride: u32,
}

impl<L: Unpin> RecordPool<L> {
    /// Makes a pool whose records touch one another.
    pub(crate) fn new(count: u32, downward: bool) -> Result<Arc<Self>> {
        Self::with(count, downward, RECORD_SIZE)
    }

    /// Makes a pool whose records are `stride` bytes apart, which is a power of two up to a page.
    pub(crate) fn spaced(count: u32, stride: u32) -> Result<Arc<Self>> {
        Self::with(count, false, stride)
    }

    fn with(count: u32, downward: bool, stride: u32) -> Result<Arc<Self>> {
        let pages = Pages {
            ids: Ids::new(0..count)?,
            pages: KVec::new(),
        };
        let init = pin_init!(Self { pages <- new_mutex!(pages), downward, stride });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Takes a record, which is zero. `new_page` makes the pool's page of that number if it is needed.
    pub(crate) fn alloc(
        self: &Arc<Self>,
        new_page: impl FnOnce(u32) -> Result<(L, Arc<Buffer>)>,
    ) -> Result<Record<L>> {
        let Pages { ids, pages } = &mut *self.pages.lock();
        let id = ids.alloc()?.0;
        let per_page = RECORD_PAGE_SIZE / self.stride;
        let nth = id / per_page;
        let page = || {
            // The lowest free id is taken, so its page is at most the next one.
            if nth as usize == pages.len() {
                pages.push(new_page(nth)?, GFP_KERNEL)?;
            }
            Ok(pages.get(nth as usize).ok_or(EINVAL)?.1.clone())
        };
        let page = page().inspect_err(|_: &Error| ids.free_and_rewind(id))?;
        let place = match self.downward {
            true => per_page - 1 - id % per_page,
            false => id % per_page,
        };
        let offset = (place * self.stride) as usize;
        let words = RecordWords::new(&page, offset).inspect_err(|_| ids.free_and_rewind(id))?;
        Ok(Record {
            words,
            page,
            offset,
            id,
            pool: self.clone(),
        })
    }
}

/// The two words of a [`Record`].
pub(crate) struct RecordWords(Fixed<[u8; RECORD_SIZE as usize]>);

impl RecordWords {
    fn new(page: &Arc<Buffer>, offset: usize) -> Result<Self> {
        Fixed::new(page, offset).map(Self)
    }

    /// Writes word 0 or 1 of `record`, after all earlier writes to the queue.
    #[inline(always)]
    pub(crate) fn write(&self, word: usize, record: &[u8]) -> Result {
        let start = word * size_of::<u32>();
        let bytes = record.get(start..start + size_of::<u32>()).ok_or(EINVAL)?;
        dma_wmb();
        self.0.slot().write(start, bytes)
    }
}

/// A doorbell record of the kernel's. It can be written in any context, but dropping it may sleep.
pub(crate) struct Record<L: Unpin> {
    words: RecordWords,
    page: Arc<Buffer>,
    offset: usize,
    /// Its number in its pool.
    pub(crate) id: u32,
    pool: Arc<RecordPool<L>>,
}

impl<L: Unpin> Record<L> {
    pub(crate) fn dma_address(&self) -> Result<u64> {
        self.page.dma_address(self.offset)
    }

    /// See [`RecordWords::write`].
    #[inline(always)]
    pub(crate) fn write_word(&self, word: usize, record: &[u8]) -> Result {
        self.words.write(word, record)
    }

    /// For a second queue that shares it. They must not be written once the record has been dropped.
    pub(crate) fn share(&self) -> Result<RecordWords> {
        RecordWords::new(&self.page, self.offset)
    }

    /// Writes both words at once.
    #[inline(always)]
    pub(crate) fn write(&self, record: [u8; 8]) -> Result {
        self.words.0.slot().write(0, &record)
    }
}

impl<L: Unpin> Drop for Record<L> {
    fn drop(&mut self) {
        // The offset lies in the page, so this cannot fail.
        let _ = self.write([0; 8]);
        self.pool.pages.lock().ids.free_and_rewind(self.id);
    }
}
