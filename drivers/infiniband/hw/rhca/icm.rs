// SPDX-License-Identifier: GPL-2.0

//! Context memory (ICM): host memory that the card uses for its own tables.
//!
//! A table is mapped a chunk at a time, while an object needs the chunk. It keeps the chunk that
//! was emptied last, as the next object will most likely lie there. Tavor has its tables in attached
//! memory, so there they map nothing.

use crate::{
    alloc::Ids,
    card::Card,
    cmd::{
        commands::{Map, UnmapIcm},
        Command, Loan,
    },
};
use core::{fmt, ops::Range};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};
use kext::dma::Buffer;
use prm::{
    checked::{Format, Unusable},
    cmd::{MapEntry, Opcode, ICM_PAGE_SHIFT, MAILBOX_SIZE},
    pages, profile, Layout,
};

/// The chunks of a table that is used a few entries at a time, and of one that is used in bulk.
const SMALL_CHUNK: u64 = 64 << 10;
pub(crate) const LARGE_CHUNK: u64 = 256 << 10;

/// Gives `blocks` of memory to the card with `opcode`, at `address` if that is MAP_ICM.
fn map<R: Command>(
    card: &Arc<Card>,
    opcode: Opcode,
    blocks: impl Iterator<Item = (u64, u64)>,
    address: Option<u64>,
    reclaim: R,
) -> Result<Loan<R>> {
    let mut entries = KVVec::new();
    pages::map_entries(blocks, address).try_for_each(|entry| entries.push(entry, GFP_KERNEL))?;
    let mut batches = entries
        .chunks(MAILBOX_SIZE / MapEntry::SIZE)
        .map(|entries| Map { opcode, entries });
    let loan = card.lend(&batches.next().ok_or(EINVAL)?, reclaim)?;
    batches.try_for_each(|batch| card.run(&batch).map(drop))?;
    Ok(loan)
}

/// Shows `blocks`, which are `size` bytes and at most a chunk, at `address` in context memory.
pub(crate) fn map_at(
    card: &Arc<Card>,
    address: u64,
    size: u64,
    blocks: impl Iterator<Item = (u64, u64)>,
) -> Result<Loan<UnmapIcm>> {
    let pages = (size >> ICM_PAGE_SHIFT).try_into()?;
    map(
        card,
        Opcode::MAP_ICM,
        blocks,
        Some(address),
        UnmapIcm { address, pages },
    )
}

/// Memory that is the card's alone until `R` takes it back.
pub(crate) struct Area<R: Command> {
    _loan: Loan<R>,
    memory: Buffer,
}

impl<R: Command> Area<R> {
    /// Gives the firmware the number of 4 KiB `pages` that it asked for.
    pub(crate) fn new(
        card: &Arc<Card>,
        opcode: Opcode,
        pages: Unusable,
        reclaim: R,
    ) -> Result<Self> {
        let size = pages::area_size(pages.value, PAGE_SIZE as u64).filter(|&size| size > 0);
        let memory = Buffer::new(
            &card.function,
            size.ok_or_else(|| card.refuse(pages))?.try_into()?,
        )?;
        Ok(Self {
            _loan: map(card, opcode, memory.blocks(), None, reclaim)?,
            memory,
        })
    }
}

struct Chunk {
    area: Area<UnmapIcm>,
    users: u64,
}

struct Chunks {
    all: KVVec<Option<KBox<Chunk>>>,
    /// The only one that may be mapped with no user.
    spare: usize,
}

impl Chunks {
    fn release(&mut self, span: Range<usize>) {
        for index in span {
            let Some(Some(chunk)) = self.all.get_mut(index) else {
                continue;
            };
            chunk.users = chunk.users.saturating_sub(1);
            if chunk.users == 0 && index != self.spare {
                if let Some(old) = self.all.get_mut(core::mem::replace(&mut self.spare, index)) {
                    old.take_if(|chunk| chunk.users == 0);
                }
            }
        }
    }
}

/// A context table.
#[pin_data]
pub(crate) struct Table {
    #[pin]
    chunks: Mutex<Chunks>,
    place: profile::Table,
    /// Log2 of the size of a chunk.
    shift: u32,
    card: Arc<Card>,
}

impl Table {
    /// Makes a table whose first `reserved` entries are always mapped.
    pub(crate) fn new(
        card: &Arc<Card>,
        place: profile::Table,
        reserved: u32,
        chunk_size: u64,
    ) -> Result<Pin<KBox<Self>>> {
        let shift = chunk_size.max(PAGE_SIZE as u64).trailing_zeros();
        let count = if card.format() == Format::Tavor {
            0
        } else {
            place.size.div_ceil(1 << shift)
        };
        let mut all = KVVec::with_capacity(count.try_into()?, GFP_KERNEL)?;
        (0..count).try_for_each(|_| all.push(None, GFP_KERNEL))?;
        let chunks = Chunks { all, spare: 0 };
        let table = KBox::pin_init(
            pin_init!(Self { chunks <- new_mutex!(chunks), place, shift, card: card.clone() }),
            GFP_KERNEL,
        )?;
        table.get(0..reserved)?;
        Ok(table)
    }

    /// The chunks that hold `entries`, of the `count` that there are.
    fn span(&self, entries: Range<u32>, count: usize) -> Range<usize> {
        let offset = |entry| u64::from(entry) * u64::from(self.place.entry_size);
        let end = (offset(entries.end).div_ceil(1 << self.shift) as usize).min(count);
        ((offset(entries.start) >> self.shift) as usize).min(end)..end
    }

    fn map_chunk(&self, index: usize) -> Result<KBox<Chunk>> {
        let offset = (index as u64) << self.shift;
        let size = (self.place.size - offset).min(1 << self.shift);
        let memory = Buffer::new(&self.card.function, size.try_into()?)?;
        let loan = map_at(&self.card, self.place.base + offset, size, memory.blocks())?;
        Ok(KBox::new(
            Chunk {
                area: Area {
                    _loan: loan,
                    memory,
                },
                users: 0,
            },
            GFP_KERNEL,
        )?)
    }

    /// Keeps `entries` mapped until they are [`put`](Self::put).
    pub(crate) fn get(&self, entries: Range<u32>) -> Result {
        let mut chunks = self.chunks.lock();
        let span = self.span(entries, chunks.all.len());
        for index in span.clone() {
            let chunk = chunks.all[index]
                .take()
                .map_or_else(|| self.map_chunk(index), Ok);
            match chunk {
                Ok(chunk) => chunks.all[index].insert(chunk).users += 1,
                Err(error) => {
                    chunks.release(span.start..index);
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    pub(crate) fn put(&self, entries: Range<u32>) {
        let mut chunks = self.chunks.lock();
        let span = self.span(entries, chunks.all.len());
        chunks.release(span);
    }

    /// Writes a line of debugfs about the table, `used` of whose entries are taken.
    pub(crate) fn show(&self, name: &str, used: u32, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let chunks = self.chunks.lock();
        let sizes = chunks
            .all
            .iter()
            .flatten()
            .map(|chunk| chunk.area.memory.size());
        let (place, kib) = (&self.place, sizes.sum::<usize>() / 1024);
        writeln!(
            f,
            "{name:8} {used:10} {:#13x} {:9} {:5} {kib:11}",
            place.base, place.count, place.entry_size
        )
    }

    /// Writes at a byte `offset` in mapped entries. The range must not cross a page boundary.
    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) -> Result {
        let chunks = self.chunks.lock();
        let chunk = chunks
            .all
            .get((offset >> self.shift) as usize)
            .and_then(Option::as_ref);
        chunk
            .ok_or(EINVAL)?
            .area
            .memory
            .write((offset & ((1 << self.shift) - 1)) as usize, bytes)
    }
}

/// The numbers of one kind of object, and the tables in which each has an entry.
#[pin_data]
pub(crate) struct Pool {
    #[pin]
    ids: Mutex<Ids>,
    tables: KVec<Pin<KBox<Table>>>,
}

impl Pool {
    /// Hands out `numbers`. The first `mapped` entries of `places` are always mapped.
    pub(crate) fn new(
        card: &Arc<Card>,
        numbers: Range<u32>,
        places: &[profile::Table],
        mapped: u32,
    ) -> Result<Arc<Self>> {
        let mut tables = KVec::new();
        for &place in places.iter().filter(|place| place.size > 0) {
            // The C drivers always map such a table whole, and firmware may count on that.
            let is_small = place.size <= LARGE_CHUNK;
            let bulk = u64::from(mapped) * u64::from(place.entry_size) >= 4 * LARGE_CHUNK;
            let chunk_size = if bulk || is_small {
                LARGE_CHUNK
            } else {
                SMALL_CHUNK
            };
            tables.push(Table::new(card, place, mapped, chunk_size)?, GFP_KERNEL)?;
        }
        let mut ids = Ids::new(numbers)?;
        // Objects that come and go then stay in the chunks that are mapped anyway.
        if card.format() == Format::MemFree {
            ids.keep_low();
        }
        Arc::pin_init(
            pin_init!(Self { ids <- new_mutex!(ids), tables }),
            GFP_KERNEL,
        )
    }

    pub(crate) fn alloc(self: &Arc<Self>) -> Result<Number> {
        Ok(self.alloc_tagged()?.0)
    }

    /// Gives a number, and a tag that differs from that of its last use.
    pub(crate) fn alloc_tagged(self: &Arc<Self>) -> Result<(Number, u16)> {
        let ((value, tag), pool) = (self.acquire()?, self.clone());
        Ok((Number { pool, value }, tag))
    }

    /// Takes a number that the caller must [`release`](Self::release). Gives it, and a tag that
    /// differs from that of its last use.
    pub(crate) fn acquire(&self) -> Result<(u32, u16)> {
        let (value, lap) = self.ids.lock().alloc()?;
        self.map(value)?;
        Ok((value, lap as u16))
    }

    pub(crate) fn release(&self, value: u32) {
        self.unmap(value, self.tables.len());
    }

    pub(crate) fn used(&self) -> u32 {
        self.ids.lock().used()
    }

    pub(crate) fn show(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let used = self.used();
        let mut tables = self.tables.iter();
        tables.try_for_each(|table| table.show(name, used, f))
    }

    /// Takes a number below those that are handed out.
    pub(crate) fn take(self: &Arc<Self>, value: u32) -> Result<Number> {
        self.ids.lock().take(value)?;
        self.map(value)?;
        Ok(Number {
            pool: self.clone(),
            value,
        })
    }

    /// Maps the entries of a number that has been taken, or frees the number.
    fn map(&self, value: u32) -> Result {
        let mut tables = self.tables.iter().enumerate();
        tables.try_for_each(|(mapped, table)| {
            let result = table.get(value..value + 1);
            result.inspect_err(|_| self.unmap(value, mapped))
        })
    }

    /// Frees a number whose entries are mapped in the first `mapped` tables.
    fn unmap(&self, value: u32, mapped: usize) {
        for table in self.tables.iter().take(mapped) {
            table.put(value..value + 1);
        }
        self.ids.lock().free(value);
    }
}

/// An object's number. Its contexts are mapped for as long as this lives.
pub(crate) struct Number {
    pool: Arc<Pool>,
    pub(crate) value: u32,
}

impl Drop for Number {
    fn drop(&mut self) {
        self.pool.release(self.value);
    }
}
