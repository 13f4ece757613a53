// SPDX-License-Identifier: GPL-2.0

//! Owns the MPT (keys, regions and windows) and the MTT (the pages behind them).
//!
//! Both tables are read from context memory at each use, because drivers write to them directly.

use super::{page_list::PageList, placement::Kind, tables::Tables};
use crate::{
    card::outcome::{require, Outcome},
    memory::Denied,
    profile::{Chip, Family},
};
use prm::{
    cmd::MTT_PRESENT,
    connectx::{self, FastRegisterSegment, Mpt, MPT_FREE, MPT_SOFTWARE_OWNS, MPT_VALID},
    infinihost,
    wqe::BindSegment,
    Layout,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::{ops::Range, sync::Arc};

pub const MTT_ENTRY: u64 = 8;
const PAGE_SIZES: Range<u32> = 9..64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    LocalRead,
    LocalWrite,
    RemoteRead,
    RemoteWrite,
    Atomic,
}

/// On whose behalf a key is used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Owner {
    pub pd: u32,
    pub qpn: u32,
    /// It may use the reserved L_Key.
    pub privileged: bool,
}

/// A run of bytes whose rights have been checked.
#[derive(Clone, Copy, Debug)]
pub enum Span {
    Bus(u64),
    /// It starts `offset` bytes into the pages listed at `mtt` in context memory.
    Paged {
        mtt: u64,
        shift: u32,
        offset: u64,
    },
    /// It starts `offset` bytes into an mlx5 key.
    Mkey {
        index: u32,
        offset: u64,
    },
}

/// The memory of a queue.
#[derive(Clone, Debug)]
pub enum Buffer {
    /// InfiniHost reaches it through a region.
    Region { lkey: u32, pd: u32, start: u64 },
    /// ConnectX has its pages.
    Pages(Span),
    /// mlx5 was given them in the command that made the queue.
    Listed(Arc<PageList>),
}

#[derive(Default)]
pub struct Regions {
    owned: FxHashSet<u32>,
    /// MPT entries given back by HW2SW_MPT. A ConnectX driver can hand one over again by editing it.
    released: FxHashSet<u32>,
    /// For each bound window, the address in its region at which it starts.
    bound: FxHashMap<u32, u64>,
}

impl Regions {
    pub fn owns(&self, index: u32) -> bool {
        self.owned.contains(&index)
    }

    pub fn count(&self) -> usize {
        self.owned.len()
    }
}

impl Tables {
    /// A work request's key, in the form that the MPT holds.
    fn stored_key(&self, key: u32) -> u32 {
        if self.chip == Chip::Tavor {
            key
        } else {
            key.rotate_right(8)
        }
    }

    fn mpt_address(&self, index: u32) -> u64 {
        self.placement
            .mpt_base
            .wrapping_add(u64::from(index) * self.placement.mpt_entry)
    }

    pub fn mpt_bytes(&self, index: u32) -> Result<[u8; Mpt::SIZE], Denied> {
        let mut bytes = [0; Mpt::SIZE];
        self.read_context(self.mpt_address(index), &mut bytes)?;
        Ok(bytes)
    }

    /// An MPT entry that the card owns, in ConnectX's form, and its index. `key` is as the MPT holds it.
    pub fn entry(&self, key: u32) -> Result<(u32, Mpt), Denied> {
        let index = self.placement.index(Kind::Mpt, key);
        if !self.regions.owned.contains(&index) {
            return Err(Denied);
        }
        let bytes = self.mpt_bytes(index)?;
        let mut mpt = Mpt::decode(&bytes);
        if self.chip != Chip::Connectx {
            let own = infinihost::Mpt::decode(&bytes);
            mpt.log_page_size = u32::from(own.log_page_size) + 12;
            mpt.mtt_address = own.mtt_address.wrapping_sub(self.placement.mtt_base);
            mpt.bound_to_qp = false;
            mpt.len64 = false;
        }
        Ok((index, mpt))
    }

    /// The PDs that have a region of bus addresses, which only a driver can make.
    pub fn physical_pds(&self) -> impl Iterator<Item = u32> + '_ {
        let owned = self.regions.owned.iter();
        let entries = owned.filter_map(|&index| self.entry(index).ok());
        entries.filter_map(|(_, mpt)| mpt.physical.then_some(mpt.pd))
    }

    /// The MPT entry of a key that is in force in `pd`.
    fn valid_entry(&self, key: u32, pd: u32) -> Result<(u32, Mpt), Denied> {
        let found = self.entry(key)?;
        let (_, mpt) = &found;
        (mpt.status == MPT_VALID && mpt.key == key && mpt.pd == pd)
            .then_some(found)
            .ok_or(Denied)
    }

    fn store(&mut self, index: u32, mpt: Mpt) -> Result<(), Denied> {
        self.write_context(self.mpt_address(index), &mpt.encode())
    }

    /// Checks that `key` gives `owner` the right to `access` a range.
    pub fn resolve(
        &self,
        owner: Owner,
        key: u32,
        access: Access,
        address: u64,
        len: u64,
    ) -> Result<Span, Denied> {
        let local = matches!(access, Access::LocalRead | Access::LocalWrite);
        if local && owner.privileged && key == self.reserved_lkey {
            return Ok(Span::Bus(address));
        }
        if self.family == Family::Mlx5 {
            return self.mkeys.resolve(owner, key, access, address, len);
        }
        let (index, mpt) = self.valid_entry(self.stored_key(key), owner.pd)?;
        let allowed = match access {
            Access::LocalRead => mpt.local_read,
            Access::LocalWrite => mpt.local_write,
            Access::RemoteRead => mpt.remote_read,
            Access::RemoteWrite => mpt.remote_write,
            Access::Atomic => mpt.atomic,
        };
        let offset = offset_in(&mpt, address, len)
            .filter(|_| allowed)
            .ok_or(Denied)?;
        if mpt.region {
            return self.span(&mpt, offset);
        }
        if local || (mpt.bound_to_qp && mpt.qpn != owner.qpn) {
            return Err(Denied);
        }
        let start = self.regions.bound.get(&index).ok_or(Denied)?;
        let (_, region) = self.valid_entry(mpt.lkey, owner.pd)?;
        self.span(
            &region,
            offset_in(&region, start.wrapping_add(offset), len).ok_or(Denied)?,
        )
    }

    fn span(&self, region: &Mpt, offset: u64) -> Result<Span, Denied> {
        let shift = region.log_page_size;
        if region.physical {
            Ok(Span::Bus(region.start.wrapping_add(offset)))
        } else if PAGE_SIZES.contains(&shift) {
            let mtt = self.placement.mtt_base.wrapping_add(region.mtt_address);
            Ok(Span::Paged {
                mtt,
                shift,
                offset: offset.wrapping_add(region.start & ((1 << shift) - 1)),
            })
        } else {
            Err(Denied)
        }
    }

    /// The buffer of a ConnectX queue, which starts `offset` bytes into its first page.
    pub fn ring(&self, ring: connectx::Ring, offset: u64) -> Outcome<Buffer> {
        let (mtt, shift) = (
            self.placement.mtt_base.wrapping_add(ring.mtt_address),
            u32::from(ring.log_page_size) + 12,
        );
        require!(
            PAGE_SIZES.contains(&shift) && mtt % MTT_ENTRY == 0,
            Parameter,
            BAD_PARAM,
            "{ring:x?}"
        );
        self.require_mapped(mtt, "the queue's first translation")?;
        Ok(Buffer::Pages(Span::Paged { mtt, shift, offset }))
    }

    /// Calls `copy` with the bus address of each piece of a range, and its place in the range.
    fn walk(
        &self,
        span: Span,
        at: u64,
        len: usize,
        write: bool,
        mut copy: impl FnMut(u64, Range<usize>) -> Result<(), Denied>,
    ) -> Result<(), Denied> {
        let (mtt, shift, offset) = match span {
            Span::Bus(address) => return copy(address.wrapping_add(at), 0..len),
            Span::Mkey { index, offset } => {
                return self
                    .mkeys
                    .walk(index, offset.wrapping_add(at), len, write, &mut copy)
            }
            Span::Paged { mtt, shift, offset } => (mtt, shift, offset.wrapping_add(at)),
        };
        let mut done = 0;
        while done < len {
            let at = offset.wrapping_add(done as u64);
            let mut entry = [0; MTT_ENTRY as usize];
            self.read_context(mtt.wrapping_add((at >> shift) * MTT_ENTRY), &mut entry)?;
            self.recorder.note("mtt", "entry", &entry);
            let entry = u64::from_be_bytes(entry);
            if entry & MTT_PRESENT == 0 {
                return Err(Denied);
            }
            let into = at & ((1 << shift) - 1);
            let count = ((1 << shift) - into).min((len - done) as u64) as usize;
            copy(
                (entry & !(MTT_ENTRY - 1)).wrapping_add(into),
                done..done + count,
            )?;
            done += count;
        }
        Ok(())
    }

    pub fn read(&self, span: Span, at: u64, data: &mut [u8]) -> Result<(), Denied> {
        self.walk(span, at, data.len(), false, |address, part| {
            self.read_bus(address, &mut data[part])
        })
    }

    pub fn write(&self, span: Span, at: u64, data: &[u8]) -> Result<(), Denied> {
        self.walk(span, at, data.len(), true, |address, part| {
            self.memory.write(address, &data[part])
        })
    }

    /// Calls `copy` with the bus address of each piece of part of a queue, and its place in that
    /// part.
    fn walk_queue(
        &self,
        buffer: &Buffer,
        access: Access,
        at: u64,
        len: usize,
        copy: impl FnMut(u64, Range<usize>) -> Result<(), Denied>,
    ) -> Result<(), Denied> {
        let write = access == Access::LocalWrite;
        match *buffer {
            Buffer::Listed(ref pages) => pages.walk(at, len, copy),
            Buffer::Pages(span) => self.walk(span, at, len, write, copy),
            Buffer::Region { lkey, pd, start } => {
                let owner = Owner {
                    pd,
                    ..Owner::default()
                };
                let span = self.resolve(owner, lkey, access, start.wrapping_add(at), len as u64)?;
                self.walk(span, 0, len, write, copy)
            }
        }
    }

    pub fn read_queue(&self, buffer: &Buffer, at: u64, data: &mut [u8]) -> Result<(), Denied> {
        self.walk_queue(
            buffer,
            Access::LocalRead,
            at,
            data.len(),
            |address, part| self.read_bus(address, &mut data[part]),
        )
    }

    pub fn write_queue(&self, buffer: &Buffer, at: u64, data: &[u8]) -> Result<(), Denied> {
        self.walk_queue(
            buffer,
            Access::LocalWrite,
            at,
            data.len(),
            |address, part| self.memory.write(address, &data[part]),
        )
    }

    /// Takes a window off its region, if it is bound to one.
    pub fn unbind(&mut self, index: u32, window: &Mpt) -> Result<(), Denied> {
        if self.regions.bound.remove(&index).is_none() {
            return Ok(());
        }
        let (index, region) = self.entry(window.lkey)?;
        self.store(
            index,
            Mpt {
                window_count: region.window_count.saturating_sub(1),
                ..region
            },
        )
    }

    pub fn bind(&mut self, owner: Owner, bind: &BindSegment) -> Result<(), Denied> {
        let key = self.stored_key(bind.new_rkey);
        let (index, old) = self.entry(key)?;
        // A type 2 window must be invalidated before it is bound again.
        let wanted = if bind.type2 { MPT_FREE } else { MPT_VALID };
        let fits = !old.region
            && old.pd == owner.pd
            && old.bound_to_qp == bind.type2
            && old.status == wanted;
        if self.chip != Chip::Connectx || !fits || (bind.zero_based && !bind.type2) {
            return Err(Denied);
        }
        let lkey = self.stored_key(bind.lkey);
        if bind.length > 0 {
            let (_, region) = self.valid_entry(lkey, owner.pd)?;
            let writable = region.local_write || !(bind.remote_write || bind.atomic);
            offset_in(&region, bind.address, bind.length)
                .filter(|_| region.region && region.bind && writable)
                .ok_or(Denied)?;
        }
        self.unbind(index, &old)?;
        if bind.length > 0 {
            let (region_index, region) = self.entry(lkey)?;
            self.store(
                region_index,
                Mpt {
                    window_count: region.window_count + 1,
                    ..region
                },
            )?;
            self.regions.bound.insert(index, bind.address);
        }
        let window = Mpt {
            status: MPT_VALID,
            key,
            lkey,
            qpn: owner.qpn,
            start: if bind.zero_based { 0 } else { bind.address },
            length: bind.length,
            remote_read: bind.remote_read,
            remote_write: bind.remote_write,
            atomic: bind.atomic,
            ..old
        };
        self.store(index, window)
    }

    pub fn fast_register(
        &mut self,
        owner: Owner,
        request: &FastRegisterSegment,
    ) -> Result<(), Denied> {
        let key = self.stored_key(request.key);
        let (index, old) = self.entry(key)?;
        let remote = request.remote_read || request.remote_write || request.atomic;
        let shift = request.log_page_size;
        let fits = old.region && old.fast_register && old.status == MPT_FREE && old.pd == owner.pd;
        if !fits || (remote && !old.remote_access) || !PAGE_SIZES.contains(&shift) {
            return Err(Denied);
        }
        let pages = (request.start & ((1 << shift) - 1))
            .saturating_add(request.length)
            .div_ceil(1 << shift);
        if pages > u64::from(old.mtt_size) {
            return Err(Denied);
        }
        let mtt = self.placement.mtt_base.wrapping_add(old.mtt_address);
        for at in (0..pages).map(|page| page * MTT_ENTRY) {
            let mut entry = [0; MTT_ENTRY as usize];
            self.memory
                .read(request.page_list.wrapping_add(at), &mut entry)?;
            self.recorder.note("mtt", "page-list", &entry);
            self.write_context(mtt.wrapping_add(at), &entry)?;
        }
        let region = Mpt {
            status: MPT_VALID,
            key,
            start: request.start,
            length: request.length,
            log_page_size: shift,
            local_read: request.local_read,
            local_write: request.local_write,
            remote_read: request.remote_read,
            remote_write: request.remote_write,
            atomic: request.atomic,
            ..old
        };
        self.store(index, region)
    }

    /// Frees a fast region or a type 2 window. One that is free already stays so.
    pub fn invalidate(&mut self, owner: Owner, key: u32, remote: bool) -> Result<(), Denied> {
        if self.family == Family::Mlx5 {
            // There a local invalidation is a UMR.
            return self.mkeys.invalidate_remotely(owner, key);
        }
        let key = self.stored_key(key);
        let (index, mpt) = self.entry(key)?;
        let allowed = if remote {
            mpt.remote_invalidate
        } else {
            mpt.local_invalidate
        };
        let kind_fits = if mpt.region {
            mpt.fast_register && mpt.window_count == 0
        } else {
            mpt.bound_to_qp
        };
        let key_fits = mpt.status == MPT_FREE
            || (mpt.key == key && (mpt.region || !remote || mpt.qpn == owner.qpn));
        if self.chip != Chip::Connectx || !(allowed && kind_fits && key_fits && mpt.pd == owner.pd)
        {
            return Err(Denied);
        }
        self.unbind(index, &mpt)?;
        self.store(
            index,
            Mpt {
                status: MPT_FREE,
                ..mpt
            },
        )
    }

    /// Changes who owns an MPT entry, in the card's books and in the entry's first bits.
    pub fn hand_over(
        &mut self,
        index: u32,
        mut bytes: [u8; Mpt::SIZE],
        status: u8,
    ) -> Result<(), Denied> {
        bytes[0] = (status << 4) | bytes[0] & 0xf;
        self.write_context(self.mpt_address(index), &bytes)?;
        let owned = status != MPT_SOFTWARE_OWNS;
        let regions = &mut self.regions;
        let (from, to) = match owned {
            true => (&mut regions.released, &mut regions.owned),
            false => (&mut regions.owned, &mut regions.released),
        };
        from.remove(&index);
        to.insert(index);
        self.set_live(Kind::Mpt, index, owned);
        Ok(())
    }

    /// Nothing is cached, so this only notices the entries that the driver has made valid in place.
    pub fn sync_tpt(&mut self) -> Outcome {
        for index in Vec::from_iter(self.regions.released.iter().copied()) {
            let Ok(bytes) = self.mpt_bytes(index) else {
                continue;
            };
            let mpt = Mpt::decode(&bytes);
            if mpt.status == MPT_VALID
                && mpt.region
                && self.placement.index(Kind::Mpt, mpt.key) == index
            {
                self.recorder.note("mpt", "edited", &bytes);
                self.hand_over(index, bytes, MPT_VALID)?;
            }
        }
        Ok(())
    }
}

/// Where a range starts in a region or window, if all of it is inside.
fn offset_in(mpt: &Mpt, address: u64, len: u64) -> Option<u64> {
    let offset = address.checked_sub(mpt.start)?;
    (offset.checked_add(len)? <= mpt.length || mpt.len64).then_some(offset)
}
