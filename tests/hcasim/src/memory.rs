// SPDX-License-Identifier: GPL-2.0

//! The guest memory that a card can reach. All raw access is here.

use std::{
    cell::Cell,
    collections::{hash_map::Entry, BTreeMap, HashMap},
    fs::File,
    io,
    ops::Range,
    os::unix::fs::MetadataExt,
    sync::{
        atomic::{fence, Ordering},
        Arc,
    },
};
use vm_memory::{FileOffset, MmapRegion, VolatileMemory, VolatileSlice};

/// An access that could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Denied;

#[derive(Clone)]
struct Window {
    len: u64,
    ram: Arc<MmapRegion>,
    offset: u64,
    writable: bool,
}

/// A card's view of the bus.
#[derive(Default)]
pub struct Memory {
    /// Behind an IOMMU each page comes as its own window, so each file is mapped only once.
    files: HashMap<(u64, u64), Arc<MmapRegion>>,
    windows: BTreeMap<u64, Window>,
    stray: Cell<Option<u64>>,
}

impl Memory {
    /// Shows `len` bytes from `offset` in `file` at the bus address `address`.
    pub fn map_file(
        &mut self,
        address: u64,
        len: u64,
        file: File,
        offset: u64,
        writable: bool,
    ) -> io::Result<()> {
        let meta = file.metadata()?;
        let ram = match self.files.entry((meta.dev(), meta.ino())) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                let ram = MmapRegion::from_file(FileOffset::new(file, 0), meta.len() as usize);
                new.insert(Arc::new(ram.map_err(io::Error::other)?)).clone()
            }
        };
        self.map(address, len, ram, offset, writable);
        Ok(())
    }

    /// Shows `len` bytes from `offset` in `ram` at the bus address `address`.
    pub fn map(
        &mut self,
        address: u64,
        len: u64,
        ram: Arc<MmapRegion>,
        offset: u64,
        writable: bool,
    ) {
        self.unmap(address, len);
        let len = len
            .min(u64::MAX - address)
            .min((ram.len() as u64).saturating_sub(offset));
        if len > 0 {
            self.windows.insert(
                address,
                Window {
                    len,
                    ram,
                    offset,
                    writable,
                },
            );
        }
    }

    /// Withdraws a range, and keeps the parts of windows that lie outside it.
    pub fn unmap(&mut self, address: u64, len: u64) {
        let end = address.saturating_add(len);
        let below = self.windows.range(..end).rev();
        let hit = below.take_while(|(start, window)| *start + window.len > address);
        for (start, window) in Vec::from_iter(hit.map(|(start, window)| (*start, window.clone()))) {
            self.windows.remove(&start);
            if start + window.len > end {
                let cut = end - start;
                let tail = Window {
                    len: window.len - cut,
                    offset: window.offset + cut,
                    ..window.clone()
                };
                self.windows.insert(end, tail);
            }
            if start < address {
                self.windows.insert(
                    start,
                    Window {
                        len: address - start,
                        ..window
                    },
                );
            }
        }
    }

    /// Calls `copy` on each contiguous piece of a range, with its place in the range.
    fn pieces(
        &self,
        address: u64,
        len: usize,
        write: bool,
        mut copy: impl FnMut(VolatileSlice<'_>, Range<usize>),
    ) -> Result<(), Denied> {
        let mut done = 0;
        while done < len {
            let at = address.wrapping_add(done as u64);
            let slice = self
                .windows
                .range(..=at)
                .next_back()
                .and_then(|(start, window)| {
                    let left = window
                        .len
                        .checked_sub(at - start)
                        .filter(|&left| left > 0)?;
                    let count = left.min((len - done) as u64) as usize;
                    let slice = window
                        .ram
                        .get_slice((window.offset + (at - start)) as usize, count);
                    slice.ok().filter(|_| window.writable || !write)
                });
            let Some(slice) = slice else {
                self.stray.set(Some(at));
                return Err(Denied);
            };
            let count = slice.len();
            copy(slice, done..done + count);
            done += count;
        }
        Ok(())
    }

    /// Reads memory. No later read is made before this one.
    pub fn read(&self, address: u64, data: &mut [u8]) -> Result<(), Denied> {
        self.pieces(address, data.len(), false, |slice, range| {
            slice.copy_to(&mut data[range]);
        })?;
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Writes memory. The last byte appears last, because that is the one that software polls.
    pub fn write(&self, address: u64, data: &[u8]) -> Result<(), Denied> {
        self.pieces(address, data.len(), true, |slice, range| {
            let (body, last) = data[range].split_at(slice.len() - 1);
            slice.copy_from(body);
            fence(Ordering::Release);
            if let Ok(end) = slice.offset(body.len()) {
                end.copy_from(last);
            }
        })
    }

    /// The address of the last access that was denied since the last call.
    pub fn take_stray(&self) -> Option<u64> {
        self.stray.take()
    }
}
