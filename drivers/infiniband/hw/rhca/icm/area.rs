// SPDX-License-Identifier: GPL-2.0

//! Giving host memory to the card: the firmware area, the auxiliary area, and pieces of ICM.

use super::commands::{Map, UnmapFa, UnmapIcm, UnmapIcmAux};
use crate::{
    cmd::{Command, Engine, Loan},
    prelude::*,
};
use prm::{
    checked::Unusable,
    cmd::{MapEntry, Opcode, ICM_PAGE_SHIFT, MAILBOX_SIZE},
    pages,
};

/// Gives `blocks` of memory to the card with `opcode`, at `address` if that is MAP_ICM.
fn map<R: Command>(
    engine: &Arc<Engine>,
    opcode: Opcode,
    blocks: impl Iterator<Item = (u64, u64)>,
    address: Option<u64>,
    reclaim: R,
) -> Result<Loan<R>> {
    let mut entries = KVVec::new();
    pages::map_entries(blocks, address).try_for_each(|entry| entries.push(entry, GFP_KERNEL))?;
    let batches = entries.chunks(MAILBOX_SIZE / MapEntry::SIZE);
    let mut batches = batches.map(|entries| Map { opcode, entries });
    let loan = Loan::give(engine, &batches.next().ok_or(EINVAL)?, reclaim)?;
    batches.try_for_each(|batch| engine.run(&batch).map(drop))?;
    Ok(loan)
}

/// Shows `blocks`, which are `size` bytes and at most a chunk, at `address` in ICM.
pub(crate) fn map_at(
    engine: &Arc<Engine>,
    address: u64,
    size: u64,
    blocks: impl Iterator<Item = (u64, u64)>,
) -> Result<Loan<UnmapIcm>> {
    let pages = (size >> ICM_PAGE_SHIFT).try_into()?;
    let reclaim = UnmapIcm { address, pages };
    map(engine, Opcode::MAP_ICM, blocks, Some(address), reclaim)
}

/// Memory that is the card's alone until `R` takes it back.
pub(crate) struct Area<R: Command> {
    _loan: Loan<R>,
    pub(super) memory: Buffer,
}

impl<R: Command> Area<R> {
    /// Gives the firmware the number of 4 KiB pages that it asked for in `field`.
    fn asked_for(
        engine: &Arc<Engine>,
        (field, value): (&'static str, u64),
        opcode: Opcode,
        reclaim: R,
    ) -> Result<Self> {
        let size = pages::area_size(value, PAGE_SIZE as u64).filter(|&size| size > 0);
        let size = size.ok_or_else(|| engine.card().fail(Unusable { field, value }))?;
        let memory = Buffer::new(&engine.card().function, size.try_into()?)?;
        Ok(Self {
            _loan: map(engine, opcode, memory.blocks(), None, reclaim)?,
            memory,
        })
    }
}

impl Area<UnmapFa> {
    /// The memory in which the firmware runs.
    pub(crate) fn firmware(engine: &Arc<Engine>, pages: u32) -> Result<Self> {
        let asked = ("fw_pages", pages.into());
        Self::asked_for(engine, asked, Opcode::MAP_FA, UnmapFa {})
    }
}

impl Area<UnmapIcmAux> {
    /// The memory in which the firmware keeps track of ICM.
    pub(super) fn auxiliary(engine: &Arc<Engine>, pages: u64) -> Result<Self> {
        let asked = ("aux_pages", pages);
        Self::asked_for(engine, asked, Opcode::MAP_ICM_AUX, UnmapIcmAux {})
    }
}

impl Area<UnmapIcm> {
    /// `size` bytes of ICM at `address`.
    pub(super) fn icm(engine: &Arc<Engine>, address: u64, size: u64) -> Result<Self> {
        let memory = Buffer::new(&engine.card().function, size.try_into()?)?;
        Ok(Self {
            _loan: map_at(engine, address, size, memory.blocks())?,
            memory,
        })
    }
}
