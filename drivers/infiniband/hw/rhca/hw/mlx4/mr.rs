// SPDX-License-Identifier: GPL-2.0

//! ConnectX's MPT entries: regions, regions for fast registration, and windows.

use super::Mlx4;
use crate::{
    icm::{Mpt, MptOps, Mtt, Region},
    prelude::*,
};
use prm::{
    cmd::ICM_PAGE_SHIFT,
    connectx::{self as layout, MPT_FREE, MPT_SOFTWARE_OWNS},
};

/// The part of an entry that lets a WQE at either end invalidate it.
fn invalidatable(key: u32, pd: u32) -> layout::Mpt {
    layout::Mpt {
        local_invalidate: true,
        remote_invalidate: true,
        key,
        pd,
        ..Default::default()
    }
}

impl MptOps for Mlx4 {
    type MptEntry = layout::Mpt;

    fn stored_key(&self, tagged: u32) -> u32 {
        tagged
    }

    /// The byte that a consumer may change is the highest in the MPT, and the lowest elsewhere.
    fn public_key(stored: u32) -> u32 {
        stored.rotate_left(u8::BITS)
    }

    fn region_entry(&self, key: u32, region: &Region<'_>) -> Result<layout::Mpt> {
        let rights = region.rights;
        Ok(layout::Mpt {
            status: MPT_SOFTWARE_OWNS,
            region: true,
            memory_io: true,
            physical: region.mtt.is_none(),
            local_read: true,
            local_write: rights.local_write,
            remote_read: rights.remote_read,
            remote_write: rights.remote_write,
            atomic: rights.atomic,
            bind: rights.bind,
            start: region.iova,
            length: region.length,
            mtt_address: region.mtt.map_or(0, Mtt::offset),
            log_page_size: region.mtt.map_or(ICM_PAGE_SHIFT, |mtt| mtt.page_shift),
            ..invalidatable(key, region.pd)
        })
    }
}

impl Mlx4 {
    /// Makes a region that a WQE will register, with up to `pages` entries of `mtt` and all its rights.
    pub(crate) fn fast_region(&self, pd: u32, mtt: &Mtt, pages: u32) -> Result<Mpt> {
        let mut mpt = Mpt::reserve(self)?;
        mpt.give(layout::Mpt {
            status: MPT_FREE,
            region: true,
            memory_io: true,
            fast_register: true,
            remote_access: true,
            mtt_address: mtt.offset(),
            mtt_size: pages,
            ..invalidatable(mpt.stored_key, pd)
        })?;
        Ok(mpt)
    }

    /// Makes a window. One of type 2 is `bound_to_qp`, and one of type 1 only to its PD.
    pub(crate) fn window(&self, pd: u32, bound_to_qp: bool) -> Result<Mpt> {
        let mut mpt = Mpt::reserve(self)?;
        let key = mpt.stored_key;
        mpt.give(match bound_to_qp {
            true => layout::Mpt {
                status: MPT_FREE,
                bound_to_qp,
                ..invalidatable(key, pd)
            },
            false => layout::Mpt {
                key,
                pd,
                ..Default::default()
            },
        })?;
        Ok(mpt)
    }
}
