// SPDX-License-Identifier: GPL-2.0

//! Owns an mlx5 card's memory keys (MKEYs): their rights, their translations, and what a UMR may
//! change in them.

use super::{
    page_list::walk_pages,
    protection::{Access, Owner, Span},
};
use crate::memory::Denied;
use prm::{
    mlx5::{
        AccessMode, KlmEntry, MkeyContext, MttEntry, UmrControl, ANY_QP, OCTWORD, PAGE_SHIFT,
        TRANSLATION_ALIGN,
    },
    Layout,
};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// The key for bus addresses that firmware has made. Its index is below any that it gives out.
pub const RESERVED_LKEY: u32 = 0x200;
/// The bits of a key below its index.
const VARIANT_BITS: u32 = 8;
/// The bits of an address that an [`MttEntry`] leaves out.
const MTT_ADDRESS_SHIFT: u32 = 8;
/// How deep indirect keys may nest. It also ends a key that names itself.
const MAX_INDIRECTION: u8 = 4;

type Visit<'a> = &'a mut dyn FnMut(u64, Range<usize>) -> Result<(), Denied>;

/// A UMR WQE, but for its translations.
#[derive(Clone, Copy, Debug)]
pub struct Umr {
    pub key: u32,
    pub control: UmrControl,
    pub context: MkeyContext,
}

/// What the UMRs of a QP may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum UmrRights {
    /// The indirect keys of its PD. It may also free the other keys there.
    Indirect,
    /// Any key of its PD. A process must not have this, as it could name any bus address.
    OwnPd,
    /// Any key, and which PD it is in.
    AnyPd,
}

pub struct Mkey {
    pub context: MkeyContext,
    /// The rights in each MTT entry count.
    page_access: bool,
    /// As far as they have been written.
    translations: Vec<u8>,
    /// Where each piece of an indirect key ends in it.
    ends: Vec<u64>,
}

impl Mkey {
    pub fn new(context: MkeyContext, page_access: bool) -> Self {
        Self {
            context,
            page_access,
            translations: Vec::new(),
            ends: Vec::new(),
        }
    }

    /// Writes translations, from the octword `offset` on.
    pub fn load(&mut self, offset: u64, translations: &[u8]) -> Result<(), Denied> {
        if translations.is_empty() {
            return Ok(());
        }
        let room = u64::from(self.context.translation_octwords) * OCTWORD as u64;
        let start = offset * OCTWORD as u64;
        let end = start + translations.len() as u64;
        if end > room.next_multiple_of(TRANSLATION_ALIGN as u64) {
            return Err(Denied);
        }
        let (start, end) = (start as usize, end as usize);
        if self.translations.len() < end {
            self.translations.resize(end, 0);
        }
        self.translations[start..end].copy_from_slice(translations);
        if self.context.access_mode == AccessMode::KLM {
            let pieces = self.translations.chunks(KlmEntry::SIZE);
            let ends = pieces.scan(0, |end, piece| {
                *end += u64::from(KlmEntry::decode(piece).byte_count);
                Some(*end)
            });
            self.ends = ends.collect();
        }
        Ok(())
    }

    fn translation<L: Layout>(&self, index: usize) -> Option<L> {
        self.translations
            .chunks_exact(L::SIZE)
            .nth(index)
            .map(L::decode)
    }

    /// Where a range starts in the key, if all of it is inside.
    fn offset_of(&self, address: u64, len: u64) -> Result<u64, Denied> {
        let offset = address.checked_sub(self.context.start).ok_or(Denied)?;
        let end = offset.checked_add(len).ok_or(Denied)?;
        (self.context.whole_space || end <= self.context.length)
            .then_some(offset)
            .ok_or(Denied)
    }

    fn serves_qp(&self, qpn: u32) -> bool {
        [ANY_QP, qpn].contains(&self.context.qpn)
    }

    /// Whether `owner` may run `umr` on this key.
    fn allows(&self, owner: Owner, rights: UmrRights, umr: &Umr) -> bool {
        let (old, control, mask) = (&self.context, &umr.control, &umr.control.mask);
        let frees = mask.free && umr.context.free;
        let needed = match old.access_mode {
            _ if mask.pd || old.pd != owner.pd => UmrRights::AnyPd,
            AccessMode::KLM => UmrRights::Indirect,
            _ if frees && control.octwords == 0 => UmrRights::Indirect,
            _ => UmrRights::OwnPd,
        };
        let state_fits = match old.free {
            true => !control.fail_if_free,
            false => {
                !control.fail_unless_free
                    && (!control.check_qpn || old.qpn == owner.qpn)
                    && (!frees || old.variant == umr.key as u8)
            }
        };
        old.umr_enabled && rights >= needed && state_fits
    }
}

/// The keys that the card has, by index.
#[derive(Default)]
pub struct Mkeys {
    pub keys: FxHashMap<u32, Mkey>,
}

impl Mkeys {
    /// A key that is in force in `pd`.
    fn valid(&self, key: u32, pd: u32) -> Result<&Mkey, Denied> {
        let found = self.keys.get(&(key >> VARIANT_BITS));
        found
            .filter(|Mkey { context, .. }| {
                !context.free && context.variant == key as u8 && context.pd == pd
            })
            .ok_or(Denied)
    }

    /// Checks that `key` gives `owner` the right to `access` a range. The keys that an indirect key
    /// names are checked as they are reached.
    pub fn resolve(
        &self,
        owner: Owner,
        key: u32,
        access: Access,
        address: u64,
        len: u64,
    ) -> Result<Span, Denied> {
        let mkey = self.valid(key, owner.pd)?;
        let allowed = match access {
            Access::LocalRead => mkey.context.local_read,
            Access::LocalWrite => mkey.context.local_write,
            Access::RemoteRead => mkey.context.remote_read,
            Access::RemoteWrite => mkey.context.remote_write,
            Access::Atomic => mkey.context.atomic,
        };
        if !allowed || !mkey.serves_qp(owner.qpn) {
            return Err(Denied);
        }
        Ok(Span::Mkey {
            index: key >> VARIANT_BITS,
            offset: mkey.offset_of(address, len)?,
        })
    }

    /// Calls `copy` with the bus address of each piece of the `len` bytes at `offset` in a key, and
    /// its place among them.
    pub fn walk(
        &self,
        index: u32,
        offset: u64,
        len: usize,
        write: bool,
        copy: Visit<'_>,
    ) -> Result<(), Denied> {
        let mkey = self.keys.get(&index).ok_or(Denied)?;
        self.walk_key(mkey, offset, len, write, MAX_INDIRECTION, copy)
    }

    fn walk_key(
        &self,
        mkey: &Mkey,
        offset: u64,
        len: usize,
        write: bool,
        depth: u8,
        copy: Visit<'_>,
    ) -> Result<(), Denied> {
        let context = &mkey.context;
        let shift = u32::from(context.log_page_size);
        match context.access_mode {
            AccessMode::PHYSICAL => copy(context.start.wrapping_add(offset), 0..len),
            AccessMode::MTT if shift >= PAGE_SHIFT => {
                let page = |index| {
                    let entry: MttEntry = mkey.translation(index)?;
                    let allowed = !mkey.page_access || if write { entry.write } else { entry.read };
                    (allowed && entry.address != 0).then_some(entry.address << MTT_ADDRESS_SHIFT)
                };
                let first = context.start & ((1 << shift) - 1);
                walk_pages(
                    shift,
                    offset.checked_add(first).ok_or(Denied)?,
                    len,
                    page,
                    copy,
                )
            }
            AccessMode::KLM if depth > 0 => {
                let mut done = 0;
                while done < len {
                    let at = offset.checked_add(done as u64).ok_or(Denied)?;
                    let index = mkey.ends.partition_point(|&end| end <= at);
                    let piece: KlmEntry = mkey.translation(index).ok_or(Denied)?;
                    let left = mkey.ends[index] - at;
                    let count = left.min((len - done) as u64) as usize;
                    let inner = self.valid(piece.key, context.pd)?;
                    if write && !inner.context.local_write {
                        return Err(Denied);
                    }
                    let address = piece
                        .address
                        .wrapping_add(u64::from(piece.byte_count) - left);
                    let start = inner.offset_of(address, count as u64)?;
                    self.walk_key(
                        inner,
                        start,
                        count,
                        write,
                        depth - 1,
                        &mut |address, part| copy(address, done + part.start..done + part.end),
                    )?;
                    done += count;
                }
                Ok(())
            }
            _ => Err(Denied),
        }
    }

    /// Runs a UMR, which brings `translations`.
    pub fn run_umr(
        &mut self,
        owner: Owner,
        rights: UmrRights,
        umr: &Umr,
        translations: &[u8],
    ) -> Result<(), Denied> {
        let mkey = self.keys.get_mut(&(umr.key >> VARIANT_BITS));
        let mkey = mkey
            .filter(|mkey| mkey.allows(owner, rights, umr))
            .ok_or(Denied)?;
        let control = &umr.control;
        let offset = (u64::from(control.offset_high) << u16::BITS) | u64::from(control.offset_low);
        mkey.load(if control.use_offset { offset } else { 0 }, translations)?;
        macro_rules! take {
            ($($selected:ident => $($field:ident)+),*) => {$(
                if control.mask.$selected {
                    $(mkey.context.$field = umr.context.$field;)+
                }
            )*};
        }
        take!(
            free => free,
            atomic => atomic,
            remote_write => remote_write,
            remote_read => remote_read,
            local_write => local_write,
            local_read => local_read,
            qpn => qpn,
            variant => variant,
            remote_invalidate => remote_invalidate,
            pd => pd,
            start => start,
            page_size => log_page_size,
            length => length whole_space
        );
        Ok(())
    }

    /// Frees the key that a send with invalidate names. One that is free already stays so.
    pub fn invalidate_remotely(&mut self, owner: Owner, key: u32) -> Result<(), Denied> {
        let mkey = self.keys.get_mut(&(key >> VARIANT_BITS)).ok_or(Denied)?;
        let context = &mkey.context;
        let named = context.free || (context.variant == key as u8 && mkey.serves_qp(owner.qpn));
        if !(context.remote_invalidate && context.pd == owner.pd && named) {
            return Err(Denied);
        }
        mkey.context.free = true;
        Ok(())
    }
}
