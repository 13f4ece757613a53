// SPDX-License-Identifier: GPL-2.0

//! Owns the pages of an mlx5 queue, and the cutting of a range at the ends of pages.

use crate::memory::Denied;
use std::ops::Range;

/// Calls `copy` with the bus address of each piece of the `len` bytes at `offset`, and its place
/// among them. `page` gives the address of each page of 2^`shift` bytes.
pub fn walk_pages(
    shift: u32,
    offset: u64,
    len: usize,
    page: impl Fn(usize) -> Option<u64>,
    mut copy: impl FnMut(u64, Range<usize>) -> Result<(), Denied>,
) -> Result<(), Denied> {
    let mut done = 0;
    while done < len {
        let at = offset.checked_add(done as u64).ok_or(Denied)?;
        let into = at & ((1 << shift) - 1);
        let count = ((1 << shift) - into).min((len - done) as u64) as usize;
        let start = usize::try_from(at >> shift).ok().and_then(&page);
        copy(start.ok_or(Denied)?.wrapping_add(into), done..done + count)?;
        done += count;
    }
    Ok(())
}

#[derive(Debug)]
pub struct PageList {
    /// Their bus addresses.
    pub pages: Vec<u64>,
    /// Log2 of the size of each.
    pub shift: u32,
    /// Where the queue starts in the first.
    pub offset: u64,
}

impl PageList {
    /// As [`walk_pages`], for the `len` bytes at `at` in the queue.
    pub fn walk(
        &self,
        at: u64,
        len: usize,
        copy: impl FnMut(u64, Range<usize>) -> Result<(), Denied>,
    ) -> Result<(), Denied> {
        let page = |index: usize| self.pages.get(index).copied();
        walk_pages(self.shift, self.offset + at, len, page, copy)
    }
}
