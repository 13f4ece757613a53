// SPDX-License-Identifier: GPL-2.0

//! The firmware's 4 KiB pages, on a host whose pages may be larger.

use crate::cmd::{MapEntry, ICM_PAGE_SHIFT};

/// The most memory that the firmware may ask for in one area: 1 GiB. Real cards take under 10 MiB.
const MAX_AREA: u64 = 1 << 30;

/// The bytes, in whole host pages, that hold `pages` of the firmware's. `None` if that is absurd.
pub fn area_size(pages: u64, page_size: u64) -> Option<u64> {
    let bytes = pages.checked_mul(1 << ICM_PAGE_SHIFT)?;
    bytes
        .checked_next_multiple_of(page_size)
        .filter(|&size| size <= MAX_AREA)
}

/// The entries of a MAP command for blocks of host memory, each an address and a length.
///
/// The firmware takes only runs that are a power of two long and aligned to their length. With
/// `icm` the entries map consecutive context memory from that address on. What is left of a block
/// after its last whole firmware page is skipped.
pub fn map_entries(
    blocks: impl Iterator<Item = (u64, u64)>,
    mut icm: Option<u64>,
) -> impl Iterator<Item = MapEntry> {
    let mut blocks = blocks;
    let (mut address, mut left) = (0u64, 0u64);
    core::iter::from_fn(move || loop {
        let aligned = (address | icm.unwrap_or(0)).trailing_zeros();
        let log = left.checked_ilog2().unwrap_or(0).min(aligned).min(31);
        let Some(log_pages) = log.checked_sub(ICM_PAGE_SHIFT) else {
            (address, left) = blocks.next()?;
            continue;
        };
        let entry = MapEntry {
            icm_address: icm.unwrap_or(0),
            page: address >> ICM_PAGE_SHIFT,
            log_pages: log_pages as u8,
        };
        address = address.wrapping_add(1 << log);
        icm = icm.map(|icm| icm.wrapping_add(1 << log));
        left -= 1 << log;
        return Some(entry);
    })
}
