// SPDX-License-Identifier: GPL-2.0

//! How the kernel tells a card of work: the doorbells in its UAR, and doorbell records in host memory.

use crate::{prelude::*, util::Ids};
use kernel::sync::barrier::{dma_mb, Write};
use kext::io::Registers;

pub(crate) const RECORD_SIZE: u32 = 8;
pub(crate) const RECORD_PAGE_SIZE: u32 = 4096;
pub(crate) const RECORDS_PER_PAGE: u32 = RECORD_PAGE_SIZE / RECORD_SIZE;

/// The UAR of the kernel's queues.
pub(crate) struct Doorbells(pub(crate) Registers);

impl Doorbells {
    #[inline]
    pub(crate) fn ring32(&self, offset: usize, doorbell: [u8; 4]) -> Result {
        self.0.write32(offset, u32::from_be_bytes(doorbell))
    }

    #[inline]
    pub(crate) fn ring64(&self, offset: usize, doorbell: [u8; 8]) -> Result {
        self.0.write64(offset, u64::from_be_bytes(doorbell))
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
        Ok(Record {
            page,
            offset: (place * self.stride) as usize,
            id,
            pool: self.clone(),
        })
    }
}

#[inline]
fn write_word(page: &Buffer, offset: usize, word: usize, record: &[u8]) -> Result {
    let start = word * size_of::<u32>();
    let bytes = record.get(start..start + size_of::<u32>()).ok_or(EINVAL)?;
    dma_mb(Write);
    page.write(offset + start, bytes)
}

/// One word of a [`Record`], for a queue that shares the record with another.
pub(crate) struct RecordWord {
    page: Arc<Buffer>,
    offset: usize,
    word: usize,
}

impl RecordWord {
    /// See [`Record::write_word`].
    #[inline]
    pub(crate) fn write(&self, record: &[u8]) -> Result {
        write_word(&self.page, self.offset, self.word, record)
    }
}

/// A doorbell record of the kernel's. It can be written in any context, but dropping it may sleep.
pub(crate) struct Record<L: Unpin> {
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

    /// Writes word 0 or 1 of `record`, after all earlier writes to the queue.
    #[inline]
    pub(crate) fn write_word(&self, word: usize, record: &[u8]) -> Result {
        write_word(&self.page, self.offset, word, record)
    }

    /// Word 0 or 1 alone. It must not be written once the record has been dropped.
    pub(crate) fn word(&self, word: usize) -> RecordWord {
        RecordWord {
            page: self.page.clone(),
            offset: self.offset,
            word,
        }
    }

    /// Writes both words at once.
    pub(crate) fn write(&self, record: [u8; 8]) -> Result {
        self.page.write64(self.offset, record)
    }
}

impl<L: Unpin> Drop for Record<L> {
    fn drop(&mut self) {
        // The offset lies in the page, so this cannot fail.
        let _ = self.write([0; 8]);
        self.pool.pages.lock().ids.free_and_rewind(self.id);
    }
}
