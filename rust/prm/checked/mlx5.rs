// SPDX-License-Identifier: GPL-2.0

//! What an mlx5 card asks of the host.

use super::{power, require, Checked};
use crate::{mlx5, Layout};

/// The command queue, which fits in a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueShape {
    /// The number of entries: a power of two, up to 32.
    pub entries: u32,
    /// The bytes from one to the next.
    pub stride: usize,
}

impl QueueShape {
    /// Checks the start of the initialisation segment.
    pub fn new(revision: &mlx5::Revision, raw: &mlx5::QueueAddress) -> Checked<Self> {
        require!(revision.interface, |interface| interface
            == u64::from(mlx5::INTERFACE_REVISION))?;
        let entries = power!(raw.log_entries, 0..=u64::from(mlx5::LOG_MAX_ENTRIES))?;
        let strides =
            u64::from(mlx5::Entry::SIZE.ilog2())..=u64::from(mlx5::PAGE_SHIFT - entries.ilog2());
        let stride = power!(raw.log_stride, strides)? as usize;
        Ok(Self { entries, stride })
    }
}

/// The number in QUERY_PAGES's reply. While it starts, firmware has none to spare.
pub fn wanted_pages(raw: &mlx5::Pages) -> Checked<usize> {
    Ok(
        require!(raw.count, |count| crate::pages::area_size(count, 1)
            .is_some())? as usize,
    )
}
