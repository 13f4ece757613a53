// SPDX-License-Identifier: GPL-2.0

//! Entries of the memory protection table (MPT): the keys of regions and windows.

use super::{
    commands::{Hw2SwMpt, Sw2HwMpt},
    IcmFamily, Mtt, Number,
};
use crate::prelude::*;
use prm::cmd::Status;

/// What a region allows beyond local reads.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rights {
    pub(crate) local_write: bool,
    pub(crate) remote_read: bool,
    pub(crate) remote_write: bool,
    pub(crate) atomic: bool,
    pub(crate) bind: bool,
}

/// The memory that an MPT entry shows, and to whom.
pub(crate) struct Region<'a> {
    pub(crate) pd: u32,
    pub(crate) rights: Rights,
    /// Its pages. With none, each address is a DMA address.
    pub(crate) mtt: Option<&'a Mtt>,
    pub(crate) iova: u64,
    pub(crate) length: u64,
}

/// The part of a family that knows its keys and its MPT entries.
pub(crate) trait MptOps: IcmFamily {
    type MptEntry: Layout;

    /// The key that the MPT entry holds, for an index that has a tag in its high bits.
    fn stored_key(&self, tagged: u32) -> u32;

    /// The same key, as WQEs and peers have it.
    fn public_key(stored: u32) -> u32;

    fn region_entry(&self, stored_key: u32, region: &Region<'_>) -> Result<Self::MptEntry>;
}

/// A place in the MPT. Dropping it takes its entry back from the card.
pub(crate) struct Mpt {
    number: Number,
    /// Its tag keeps a peer with an old key out of the next region that has this index.
    pub(crate) stored_key: u32,
    is_on_card: bool,
}

impl Mpt {
    /// Takes a place, and gives the card nothing yet.
    pub(crate) fn reserve(hw: &impl MptOps) -> Result<Self> {
        let hca = hw.hca();
        let (number, tag) = hca.pools.mpts.alloc_tagged()?;
        let tagged = (u32::from(tag) << hca.plan.mpt.log_count()) | number.value;
        Ok(Self {
            number,
            stored_key: hw.stored_key(tagged),
            is_on_card: false,
        })
    }

    /// Takes a place, and gives the card the entry for `region`.
    pub(crate) fn for_region(hw: &impl MptOps, region: &Region<'_>) -> Result<Self> {
        let mut mpt = Self::reserve(hw)?;
        mpt.give(hw.region_entry(mpt.stored_key, region)?)?;
        Ok(mpt)
    }

    pub(crate) fn give(&mut self, entry: impl Layout) -> Result {
        let index = self.number.value;
        self.number.engine().run(&Sw2HwMpt { index, entry })?;
        self.is_on_card = true;
        Ok(())
    }

    /// Takes the entry back from the card. This fails only while a window is bound to the region.
    pub(crate) fn withdraw(&mut self) -> Result {
        self.take_back(true)
    }

    /// A refusal that is not tolerated stops the card, which then gives up all that it has.
    fn take_back(&mut self, tolerate_windows: bool) -> Result {
        if self.is_on_card {
            let index = self.number.value;
            match self.number.engine().try_run(&Hw2SwMpt { index }) {
                Err(failure) if tolerate_windows && failure.is(Status::REG_BOUND) => {
                    return Err(failure.errno)
                }
                Err(failure) => self.number.engine().state.stop(failure),
                Ok(_) => {}
            }
            self.is_on_card = false;
        }
        Ok(())
    }
}

impl Drop for Mpt {
    fn drop(&mut self) {
        // It tolerates no refusal, so it returns no error.
        let _ = self.take_back(false);
    }
}
