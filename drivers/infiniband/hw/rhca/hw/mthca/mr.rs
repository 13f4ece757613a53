// SPDX-License-Identifier: GPL-2.0

//! InfiniHost's MPT entries.

use super::{Chip, Mode, Mthca};
use crate::{
    icm::{MptOps, Mtt, Region},
    prelude::*,
};
use prm::infinihost as layout;

/// The part of a mode that makes keys. See [`MptOps`].
pub(crate) trait KeyMode {
    fn stored_key(chip: Chip, tagged: u32) -> u32;
    fn public_key(stored: u32) -> u32;
}

impl<M: Mode> MptOps for Mthca<M> {
    type MptEntry = layout::Mpt;

    fn stored_key(&self, tagged: u32) -> u32 {
        M::stored_key(self.chip, tagged)
    }

    fn public_key(stored: u32) -> u32 {
        M::public_key(stored)
    }

    fn region_entry(&self, key: u32, region: &Region<'_>) -> Result<layout::Mpt> {
        let (mtt, rights) = (region.mtt, region.rights);
        Ok(layout::Mpt {
            status: layout::MPT_SOFTWARE_OWNS,
            region: true,
            memory_io: true,
            physical: mtt.is_none(),
            local_read: true,
            local_write: rights.local_write,
            remote_read: rights.remote_read,
            remote_write: rights.remote_write,
            atomic: rights.atomic,
            key,
            pd: region.pd,
            start: region.iova,
            length: region.length,
            mtt_address: mtt.map_or(0, |mtt| self.hca.plan.mtt.base + mtt.offset()),
            log_page_size: mtt.map_or(Ok(0), Mtt::log_page_size)?,
            ..Default::default()
        })
    }
}
