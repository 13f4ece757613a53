// SPDX-License-Identifier: GPL-2.0

//! The memory translation table, which lists the pages of regions and queues.

use crate::{
    alloc::Buddy,
    board::MEMORY_BAR,
    card::Card,
    cmd::commands::WriteMtt,
    icm::{Table, LARGE_CHUNK},
};
use core::fmt;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex, Arc, Mutex,
    },
};
use kext::io::Registers;
use prm::{
    checked::Format,
    cmd::MTT_PRESENT,
    profile::{self, Plan},
};

const ENTRY_SIZE: usize = 8;
/// The bytes that are written at once. Runs are aligned, so this never crosses a page.
const BATCH: usize = 2048;

/// How entries reach the table.
enum Route {
    /// It lies in host memory.
    Icm,
    /// It lies in attached memory that a BAR shows.
    Bar(Registers),
    /// It lies in hidden attached memory.
    Command,
}

#[pin_data]
pub(crate) struct MttTable {
    #[pin]
    segments: Mutex<Buddy>,
    table: Pin<KBox<Table>>,
    place: profile::Table,
    route: Route,
    /// The log has said that the table is full.
    warned: Atomic<bool>,
    card: Arc<Card>,
}

impl MttTable {
    pub(crate) fn new(card: &Arc<Card>, plan: &Plan) -> Result<Arc<Self>> {
        let (place, reserved) = (plan.mtt, plan.reserved_mtt_segments);
        let mut segments = Buddy::new(place.log_count().into())?;
        segments.alloc(reserved.next_power_of_two().trailing_zeros())?;
        let table = Table::new(card, place, reserved, LARGE_CHUNK)?;

        let bar = card.function.bar(MEMORY_BAR).size;
        let offset = place.base & bar.wrapping_sub(1);
        let route = match card.format() {
            Format::Tavor if offset.saturating_add(place.size) <= bar => Route::Bar(
                Registers::map(&card.function, MEMORY_BAR, offset, place.size)?,
            ),
            Format::Tavor => Route::Command,
            _ => Route::Icm,
        };
        Arc::pin_init(
            pin_init!(Self { segments <- new_mutex!(segments), table, place, route, warned: Atomic::new(false), card: card.clone() }),
            GFP_KERNEL,
        )
    }

    /// Takes entries for `pages` pages, and leaves them as they are.
    pub(crate) fn reserve(self: &Arc<Self>, pages: usize, page_shift: u32) -> Result<Mtt> {
        let segments = pages.div_ceil(self.place.entry_size as usize / ENTRY_SIZE);
        let segments = u32::try_from(segments.max(1)).map_err(|_| ENOMEM)?;
        let order = order(segments);
        let first = self.segments.lock().alloc(order).inspect_err(|_| {
            if !self.warned.xchg(true, Relaxed) {
                self.card.warn(format_args!(
                    "no room for {pages} more translation entries; raise num_mtt or log_mtts_per_seg"
                ));
            }
        })?;
        // Only the part that is used needs memory behind it.
        self.table
            .get(first..first + segments)
            .inspect_err(|_| self.segments.lock().free(first, order))?;
        Ok(Mtt {
            table: self.clone(),
            run: Run {
                first,
                segments,
                page_shift,
            },
        })
    }

    /// Gives back what [`Mtt::into_run`] gave.
    pub(crate) fn release(&self, run: Run) {
        if run.segments > 0 {
            self.table.put(run.first..run.first + run.segments);
            self.segments.lock().free(run.first, order(run.segments));
        }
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
        let mut batch =
            KVec::from_elem(0, count.saturating_mul(ENTRY_SIZE).min(BATCH), GFP_KERNEL)?;
        let mut offset = mtt.offset();
        loop {
            let mut len = 0;
            for (entry, page) in batch.chunks_exact_mut(ENTRY_SIZE).zip(&mut pages) {
                entry.copy_from_slice(&(page | MTT_PRESENT).to_be_bytes());
                len += ENTRY_SIZE;
            }
            if len == 0 {
                break;
            }
            self.write(offset, batch.get(..len).ok_or(EINVAL)?)?;
            offset += len as u64;
        }
        // An entry that was not written would still show an earlier owner's page.
        match offset - mtt.offset() == (count * ENTRY_SIZE) as u64 {
            true => Ok(mtt),
            false => Err(EINVAL),
        }
    }

    pub(crate) fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let free = self.segments.lock().available();
        self.table.show("mtt", self.place.count - free, f)
    }

    fn write(&self, offset: u64, entries: &[u8]) -> Result {
        match &self.route {
            Route::Icm => self.table.write(offset, entries),
            Route::Bar(bar) => entries
                .chunks_exact(ENTRY_SIZE)
                .zip((offset as usize..).step_by(ENTRY_SIZE))
                .try_for_each(|(entry, offset)| {
                    let entry = u64::from_be_bytes(entry.try_into().map_err(|_| EINVAL)?);
                    self.card
                        .unless_stopped(|| bar.write64(offset, entry))
                        .ok_or(EIO)?
                }),
            Route::Command => {
                let command = WriteMtt {
                    address: self.place.base + offset,
                    entries,
                };
                self.card.run(&command).map(drop)
            }
        }
    }
}

/// Log2 of the size of the block that holds this many segments.
fn order(segments: u32) -> u32 {
    u64::from(segments).next_power_of_two().trailing_zeros()
}

/// Where a run of translation entries lies. The default one is empty.
#[derive(Clone, Copy, Default)]
pub(crate) struct Run {
    first: u32,
    segments: u32,
    /// Log2 of the size of each page.
    pub(crate) page_shift: u32,
}

impl Run {
    /// The offset in the `table`, by which ConnectX names the run.
    pub(crate) fn offset(self, table: &profile::Table) -> u64 {
        u64::from(self.first) * u64::from(table.entry_size)
    }
}

/// Owns a run of translation entries.
pub(crate) struct Mtt {
    table: Arc<MttTable>,
    run: Run,
}

impl Mtt {
    pub(crate) fn run(&self) -> Run {
        self.run
    }

    /// See [`Run::offset`].
    pub(crate) fn offset(&self) -> u64 {
        self.run.offset(&self.table.place)
    }

    /// Leaves it to the caller to [`release`](MttTable::release) the run.
    pub(crate) fn into_run(mut self) -> Run {
        core::mem::take(&mut self.run)
    }
}

impl Drop for Mtt {
    fn drop(&mut self) {
        self.table.release(self.run);
    }
}
