// SPDX-License-Identifier: GPL-2.0

//! The numbers of one kind of object. Taking a number maps its entries in the context tables.

use super::table::{Table, LARGE_CHUNK, SMALL_CHUNK};
use crate::{cmd::Engine, prelude::*, util::Ids};
use core::{fmt, ops::Range};
use prm::profile;

/// A table of which this much is always mapped gets large chunks, to save commands at probe.
const BULK: u64 = 4 * LARGE_CHUNK;

/// Where a card has its context tables.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Residence {
    AttachedMemory,
    Icm,
    /// In ICM, with numbers kept low. Objects that come and go then stay in chunks that are mapped.
    DenseIcm,
}

#[pin_data]
pub(crate) struct Pool {
    #[pin]
    ids: Mutex<Ids>,
    /// Each number has an entry in each of these.
    tables: KVec<Pin<KBox<Table>>>,
    engine: Arc<Engine>,
}

impl Pool {
    /// Hands out `numbers`. The first `mapped` entries of the tables at `places` are always mapped.
    pub(crate) fn new(
        engine: &Arc<Engine>,
        residence: Residence,
        numbers: Range<u32>,
        places: &[profile::Table],
        mapped: u32,
    ) -> Result<Arc<Self>> {
        let mut tables = KVec::new();
        for &place in places.iter().filter(|place| place.size > 0) {
            // The C drivers map a table of up to `LARGE_CHUNK` whole, and firmware may count on that.
            let is_small = place.size <= LARGE_CHUNK;
            let is_bulk = u64::from(mapped) * u64::from(place.entry_size) >= BULK;
            let size = match is_bulk || is_small {
                true => LARGE_CHUNK,
                false => SMALL_CHUNK,
            };
            let is_in_icm = residence != Residence::AttachedMemory;
            let table = Table::new(engine, place, mapped, is_in_icm.then_some(size))?;
            tables.push(table, GFP_KERNEL)?;
        }
        let mut ids = Ids::new(numbers)?;
        if residence == Residence::DenseIcm {
            ids.keep_low();
        }
        let init = pin_init!(Self { ids <- new_mutex!(ids), tables, engine: engine.clone() });
        Arc::pin_init(init, GFP_KERNEL)
    }

    pub(crate) fn alloc(self: &Arc<Self>) -> Result<Number> {
        Ok(self.alloc_tagged()?.0)
    }

    /// Returns a number, and a tag that differs from the one that it had last time.
    pub(crate) fn alloc_tagged(self: &Arc<Self>) -> Result<(Number, u16)> {
        let (value, tag) = self.ids.lock().alloc()?;
        Ok((self.map(value)?, tag as u16))
    }

    /// Takes `count` numbers in a row, of which the first is a multiple of `align`.
    pub(crate) fn alloc_run(self: &Arc<Self>, count: u32, align: u32) -> Result<KVec<Number>> {
        let mut numbers = KVec::with_capacity(count as usize, GFP_KERNEL)?;
        let first = self.ids.lock().alloc_run(count, align)?;
        let mut run = first..first + count;
        let mapped = run.try_for_each(|value| Ok(numbers.push(self.map(value)?, GFP_KERNEL)?));
        // These are the numbers after one that failed.
        run.for_each(|value| self.ids.lock().free(value));
        mapped.map(|()| numbers)
    }

    /// Keeps an aligned row of `count` numbers from being handed out for as long as the pool lives,
    /// and returns the first.
    #[cfg(ethernet)]
    pub(crate) fn set_aside(&self, count: u32) -> Result<u32> {
        self.ids.lock().set_aside(count)
    }

    /// Takes a number that the caller has set aside.
    #[cfg(ethernet)]
    pub(crate) fn take_set_aside(self: &Arc<Self>, value: u32) -> Result<Number> {
        self.map_as(value, true)
    }

    /// Takes a number below those that are handed out.
    pub(crate) fn take(self: &Arc<Self>, value: u32) -> Result<Number> {
        self.ids.lock().take(value)?;
        self.map(value)
    }

    pub(crate) fn used(&self) -> u32 {
        self.ids.lock().used()
    }

    pub(crate) fn show(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let used = self.used();
        let mut tables = self.tables.iter();
        tables.try_for_each(|table| table.show(name, used, f))
    }

    /// Maps the entries of a number that has been taken, or frees the number.
    fn map(self: &Arc<Self>, value: u32) -> Result<Number> {
        self.map_as(value, false)
    }

    fn map_as(self: &Arc<Self>, value: u32, is_set_aside: bool) -> Result<Number> {
        for (mapped, table) in self.tables.iter().enumerate() {
            let result = table.get(value..value + 1);
            result.inspect_err(|_| self.unmap(value, mapped, is_set_aside))?;
        }
        let pool = self.clone();
        Ok(Number {
            pool,
            value,
            is_set_aside,
        })
    }

    /// Frees a number whose entries are mapped in the first `mapped` tables.
    fn unmap(&self, value: u32, mapped: usize, is_set_aside: bool) {
        for table in self.tables.iter().take(mapped) {
            table.put(value..value + 1);
        }
        if !is_set_aside {
            self.ids.lock().free(value);
        }
    }
}

/// An object's number. Its contexts are mapped for as long as this lives.
pub(crate) struct Number {
    pool: Arc<Pool>,
    pub(crate) value: u32,
    is_set_aside: bool,
}

impl Number {
    pub(super) fn engine(&self) -> &Engine {
        &self.pool.engine
    }
}

impl Drop for Number {
    fn drop(&mut self) {
        self.pool
            .unmap(self.value, self.pool.tables.len(), self.is_set_aside);
    }
}
