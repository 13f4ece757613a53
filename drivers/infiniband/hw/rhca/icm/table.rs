// SPDX-License-Identifier: GPL-2.0

//! A context table. One in ICM is mapped a chunk at a time, while an object needs the chunk.

use super::{chunks::Chunks, commands::UnmapIcm, Area};
use crate::{cmd::Engine, prelude::*};
use core::{fmt, ops::Range};
use prm::profile;

/// The size of a chunk, in a table that is used a few entries at a time.
pub(super) const SMALL_CHUNK: u64 = 64 << 10;
/// The same, in one that is used in bulk.
pub(super) const LARGE_CHUNK: u64 = 256 << 10;

#[pin_data]
pub(super) struct Table {
    #[pin]
    chunks: Mutex<Chunks<Area<UnmapIcm>>>,
    place: profile::Table,
    /// Log2 of the size of a chunk.
    shift: u32,
    engine: Arc<Engine>,
}

impl Table {
    /// Makes a table whose first `reserved` entries are always mapped. One with no `chunk_size` lies
    /// in attached memory, and maps nothing.
    pub(super) fn new(
        engine: &Arc<Engine>,
        place: profile::Table,
        reserved: u32,
        chunk_size: Option<u64>,
    ) -> Result<Pin<KBox<Self>>> {
        let shift = chunk_size.unwrap_or(0).max(PAGE_SIZE as u64).ilog2();
        let count = chunk_size.map_or(0, |_| place.size.div_ceil(1 << shift));
        let (chunks, engine) = (Chunks::new(count.try_into()?)?, engine.clone());
        let init = pin_init!(Self { chunks <- new_mutex!(chunks), place, shift, engine });
        let table = KBox::pin_init(init, GFP_KERNEL)?;
        table.get(0..reserved)?;
        Ok(table)
    }

    /// The chunks that hold `entries`.
    fn span(&self, entries: Range<u32>) -> Range<usize> {
        let offset = |entry| u64::from(entry) * u64::from(self.place.entry_size);
        let end = offset(entries.end).div_ceil(1 << self.shift);
        (offset(entries.start) >> self.shift) as usize..end as usize
    }

    /// Keeps `entries` mapped until they are [`put`](Self::put).
    pub(super) fn get(&self, entries: Range<u32>) -> Result {
        self.chunks.lock().get(self.span(entries), |index| {
            let offset = (index as u64) << self.shift;
            let size = (self.place.size - offset).min(1 << self.shift);
            Area::icm(&self.engine, self.place.base + offset, size)
        })
    }

    pub(super) fn put(&self, entries: Range<u32>) {
        self.chunks.lock().put(self.span(entries));
    }

    /// Writes a line of debugfs about the table, `used` of whose entries are taken.
    pub(super) fn show(&self, name: &str, used: u32, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let chunks = self.chunks.lock();
        let sizes = chunks.mappings().map(|area| area.memory.size());
        let (base, count, size) = (self.place.base, self.place.count, self.place.entry_size);
        let kib = sizes.sum::<usize>() / 1024;
        writeln!(
            f,
            "{name:8} {used:10} {base:#13x} {count:9} {size:5} {kib:11}"
        )
    }

    /// Writes at a byte `offset` in mapped entries. The range must not cross a page boundary.
    pub(super) fn write(&self, offset: u64, bytes: &[u8]) -> Result {
        let chunks = self.chunks.lock();
        let area = chunks.mapping((offset >> self.shift) as usize);
        let within = offset & ((1 << self.shift) - 1);
        area.ok_or(EINVAL)?.memory.write(within as usize, bytes)
    }
}
