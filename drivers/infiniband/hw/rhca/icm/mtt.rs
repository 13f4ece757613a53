// SPDX-License-Identifier: GPL-2.0

//! The memory translation table (MTT), which lists the pages of regions and queues.

use super::table::{Table, LARGE_CHUNK};
use crate::{cmd::Engine, pci::Card, prelude::*, util::Buddy};
use core::fmt;
use prm::{
    cmd::{ICM_PAGE_SHIFT, MTT_PRESENT},
    profile::{self, Plan},
};

pub(crate) const MTT_ENTRY_SIZE: usize = size_of::<u64>();
/// The bytes that are written at once. Runs are aligned, so this never crosses a page.
const BATCH: usize = 2048;

/// Writes to an MTT that lies in attached memory.
pub(crate) trait MttWriter: Send + Sync {
    /// Writes `entries` at a byte `offset` in the table.
    fn write(&self, offset: u64, entries: &[u8]) -> Result;
}

#[pin_data]
pub(crate) struct MttTable {
    #[pin]
    segments: Mutex<Buddy>,
    table: Pin<KBox<Table>>,
    place: profile::Table,
    /// `None` if the table lies in ICM.
    writer: Option<KBox<dyn MttWriter>>,
    /// The log has said that the table is full.
    warned: Atomic<bool>,
    card: Arc<Card>,
}

impl MttTable {
    pub(super) fn new(
        engine: &Arc<Engine>,
        plan: &Plan,
        writer: Option<KBox<dyn MttWriter>>,
    ) -> Result<Arc<Self>> {
        let (place, reserved) = (plan.mtt, plan.reserved_mtt_segments);
        let mut segments = Buddy::new(place.log_count().into())?;
        segments.alloc(order(reserved))?;
        let chunk_size = writer.is_none().then_some(LARGE_CHUNK);
        let table = Table::new(engine, place, reserved, chunk_size)?;
        let init = pin_init!(Self {
            segments <- new_mutex!(segments),
            table,
            place,
            writer,
            warned: Atomic::new(false),
            card: engine.state.card.clone(),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Takes entries for `pages` pages, and leaves them as they are.
    pub(crate) fn reserve(self: &Arc<Self>, pages: usize, page_shift: u32) -> Result<Mtt> {
        let per_segment = self.place.entry_size as usize / MTT_ENTRY_SIZE;
        let segments = pages.div_ceil(per_segment.max(1));
        let segments = u32::try_from(segments.max(1)).map_err(|_| ENOMEM)?;
        let order = order(segments);
        let first = self.segments.lock().alloc(order).inspect_err(|_| {
            if !self.warned.xchg(true, Relaxed) {
                self.card.warn(format_args!(
                    "no room for {pages} more MTT entries; raise num_mtt or log_mtts_per_seg"
                ));
            }
        })?;
        // Only the part that is used needs ICM behind it.
        self.table
            .get(first..first + segments)
            .inspect_err(|_| self.segments.lock().free(first, order))?;
        Ok(Mtt {
            table: self.clone(),
            first,
            segments,
            page_shift,
        })
    }

    /// Takes entries, and fills them with the pages of a kernel queue.
    pub(crate) fn list_buffer(self: &Arc<Self>, memory: &Buffer) -> Result<Mtt> {
        let shift = memory.page_shift();
        let pages = memory
            .blocks()
            .flat_map(|(address, len)| (address..address + len).step_by(1 << shift));
        self.list(pages, memory.size() >> shift, shift)
    }

    /// Takes entries and fills them with the DMA addresses of `count` `pages`.
    pub(crate) fn list(
        self: &Arc<Self>,
        pages: impl Iterator<Item = u64>,
        count: usize,
        page_shift: u32,
    ) -> Result<Mtt> {
        let mtt = self.reserve(count, page_shift)?;
        let mut pages = pages.take(count);
        let size = count.saturating_mul(MTT_ENTRY_SIZE).min(BATCH);
        let mut batch = KVec::from_elem(0, size, GFP_KERNEL)?;
        let mut offset = mtt.offset();
        loop {
            let mut len = 0;
            for (entry, page) in batch.chunks_exact_mut(MTT_ENTRY_SIZE).zip(&mut pages) {
                entry.copy_from_slice(&(page | MTT_PRESENT).to_be_bytes());
                len += MTT_ENTRY_SIZE;
            }
            if len == 0 {
                break;
            }
            self.write(offset, batch.get(..len).ok_or(EINVAL)?)?;
            offset += len as u64;
        }
        // An entry that was not written would still show an earlier owner's page.
        match offset - mtt.offset() == (count * MTT_ENTRY_SIZE) as u64 {
            true => Ok(mtt),
            false => Err(EINVAL),
        }
    }

    pub(crate) fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let free = self.segments.lock().available();
        self.table.show("mtt", self.place.count - free, f)
    }

    fn write(&self, offset: u64, entries: &[u8]) -> Result {
        match &self.writer {
            Some(writer) => writer.write(offset, entries),
            None => self.table.write(offset, entries),
        }
    }
}

/// Log2 of the size of the block that holds this many segments.
fn order(segments: u32) -> u32 {
    u64::from(segments).next_power_of_two().trailing_zeros()
}

/// A run of MTT entries. Dropping it frees them.
pub(crate) struct Mtt {
    table: Arc<MttTable>,
    first: u32,
    segments: u32,
    /// Log2 of the size of each page.
    pub(crate) page_shift: u32,
}

impl Mtt {
    pub(crate) fn card(&self) -> &Card {
        &self.table.card
    }

    /// The byte offset of its first entry in the table.
    pub(crate) fn offset(&self) -> u64 {
        u64::from(self.first) * u64::from(self.table.place.entry_size)
    }

    /// Log2 of the size of each page, in the 4 KiB units that most contexts have it in.
    pub(crate) fn log_page_size(&self) -> Result<u8> {
        let log = self.page_shift.checked_sub(ICM_PAGE_SHIFT).ok_or(EINVAL)?;
        Ok(log.try_into()?)
    }
}

impl Drop for Mtt {
    fn drop(&mut self) {
        let mtt = &self.table;
        mtt.table.put(self.first..self.first + self.segments);
        mtt.segments.lock().free(self.first, order(self.segments));
    }
}
