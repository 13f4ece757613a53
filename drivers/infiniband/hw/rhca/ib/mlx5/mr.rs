// SPDX-License-Identifier: GPL-2.0

//! mlx5's protection domains (PDs), memory regions and windows.
//!
//! A process's region gets its pages in the command that makes its key. So the driver needs no pool
//! of keys, and a key never outlives its region.

use super::{
    context::{list_pages, User},
    umr, Mlx5Device,
};
use crate::{
    hw::mlx5::{Kind, Mkey, Mlx5, Object, PageList},
    ib::{
        pinned::{check_range, Pinned},
        reply_number,
    },
    prelude::*,
};
use kernel::page::PAGE_SHIFT;
use prm::mlx5::{self as hw, AccessMode, MkeyContext, MttEntry};
use rdma::{
    context::Udata,
    mr::{Access, Keyed, Memory, MemoryExtensions, Rereg, UserRange, WindowType},
};
use rhca_uapi::mlx5 as abi;

/// The room for a key's translations is a multiple of so many octwords.
const ROOM_UNIT: u32 = (hw::TRANSLATION_ALIGN / hw::OCTWORD) as u32;
/// An [`MttEntry`] lacks so many low bits of its address.
const MTT_ADDRESS_SHIFT: u32 = 8;

/// The pages of a region's next fast registration, which a UMR gives the card.
pub(super) struct FastPages {
    pub(super) memory: Buffer,
    len: Atomic<u32>,
    capacity: u32,
}

impl FastPages {
    /// The bytes that their list has.
    #[inline(always)]
    pub(super) fn size(&self) -> usize {
        self.len.read_once() as usize * MttEntry::SIZE
    }
}

enum Backing {
    User {
        memory: Pinned,
        access: Access,
    },
    Fast(KBox<FastPages>),
    /// All DMA addresses.
    Dma,
}

pub(crate) struct Mr {
    // In teardown order.
    mkey: Mkey,
    backing: Backing,
}

impl Mr {
    /// It fails for a region that is not for fast registration.
    #[inline(always)]
    pub(super) fn fast_pages(&self) -> Result<&FastPages> {
        match &self.backing {
            Backing::Fast(pages) => Ok(pages),
            _ => Err(EINVAL),
        }
    }
}

impl Keyed for Mr {
    fn key(&self) -> u32 {
        self.mkey.key()
    }
}

impl Keyed for Mkey {
    fn key(&self) -> u32 {
        Mkey::key(self)
    }
}

/// A key's context that has only its rights.
#[inline(always)]
pub(super) fn rights(access: Access) -> MkeyContext {
    MkeyContext {
        atomic: access.has(Access::REMOTE_ATOMIC),
        remote_write: access.has(Access::REMOTE_WRITE),
        remote_read: access.has(Access::REMOTE_READ),
        local_write: access.has(Access::LOCAL_WRITE),
        local_read: true,
        ..Default::default()
    }
}

/// The context of a key that gives no access until a UMR fills its `room` for translations.
fn free_key(pd: &Object, access_mode: AccessMode, room: u32) -> MkeyContext {
    MkeyContext {
        free: true,
        umr_enabled: true,
        access_mode,
        pd: pd.number,
        translation_octwords: room.max(1).next_multiple_of(ROOM_UNIT),
        ..Default::default()
    }
}

fn pin(hw: &Mlx5, user: &User<'_>, range: UserRange, access: Access) -> Result<Pinned> {
    check_range(range)?;
    Ok(Pinned::new(
        hw.card(),
        user.memory.pin(range.start, range.length, access)?,
    ))
}

/// Makes a key that shows `memory` as `range`.
fn user_key(
    hw: &Mlx5,
    pd: &Object,
    memory: &mut Pinned,
    range: UserRange,
    access: Access,
) -> Result<Mkey> {
    let context = MkeyContext {
        pd: pd.number,
        start: range.iova,
        length: range.length,
        ..rights(access)
    };
    Mkey::with_pages(
        hw,
        context,
        list_pages(memory, PageList::SIZES, range.iova)?,
    )
}

impl Memory for Mlx5Device {
    type Pd = Object;
    type Mr = Mr;

    fn alloc_pd(&self, user: Option<User<'_>>) -> Result<Object> {
        user.as_ref()
            .map_or(Ok(()), |user| user.data.read_nothing())?;
        let pd = self.hw.alloc(Kind::Pd)?;
        user.map_or(Ok(()), |user| reply_number(user.data, pd.number))?;
        Ok(pd)
    }

    fn get_dma_mr(&self, pd: &Object, access: Access) -> Result<Mr> {
        let context = MkeyContext {
            access_mode: AccessMode::PHYSICAL,
            whole_space: true,
            pd: pd.number,
            ..rights(access)
        };
        Ok(Mr {
            mkey: Mkey::new(&self.hw, context)?,
            backing: Backing::Dma,
        })
    }

    fn reg_user_mr(
        &self,
        pd: &Object,
        range: UserRange,
        access: Access,
        user: User<'_>,
    ) -> Result<Mr> {
        user.data.read_nothing()?;
        let mut memory = pin(&self.hw, &user, range, access)?;
        Ok(Mr {
            mkey: user_key(&self.hw, pd, &mut memory, range, access)?,
            backing: Backing::User { memory, access },
        })
    }

    fn dereg_mr(&self, mr: &mut Mr) -> Result {
        mr.mkey.destroy()?;
        if !matches!(mr.backing, Backing::User { .. }) {
            // Its owner is about to free the memory.
            self.hw.state().await_quiet();
        }
        Ok(())
    }
}

impl MemoryExtensions for Mlx5Device {
    type Mw = Mkey;

    /// With new memory the region gets a new key. After a failure it is as it was.
    fn rereg_user_mr(&self, mr: &mut Mr, change: Rereg<'_, Object>, user: User<'_>) -> Result {
        user.data.read_nothing()?;
        let Backing::User { memory, access } = &mut mr.backing else {
            return Err(EINVAL);
        };
        let new_access = change.access.unwrap_or(*access);
        let range = UserRange {
            start: change.start.unwrap_or(0),
            length: change.length,
            iova: change.iova,
        };
        let pin_new = |_| pin(&self.hw, &user, range, new_access);
        let mut new_memory = change.start.map(pin_new).transpose()?;
        let shown = new_memory.as_mut().unwrap_or(memory);
        if new_access.writes() && !shown.umem()?.is_writable() {
            return Err(EACCES);
        }

        let is_fixed = self.hw.caps.general.fixed_atomic_access
            && new_access.has(Access::REMOTE_ATOMIC) != access.has(Access::REMOTE_ATOMIC);
        if change.start.is_none() && !is_fixed {
            let wanted = MkeyContext {
                pd: change.pd.number,
                ..rights(new_access)
            };
            umr::change_key(self, mr.mkey.key(), wanted)?;
            *access = new_access;
            return Ok(());
        }

        let mkey = user_key(&self.hw, change.pd, shown, range, new_access)?;
        mr.mkey.destroy()?;
        (mr.mkey, *access) = (mkey, new_access);
        if let Some(new) = new_memory {
            *memory = new;
        }
        Ok(())
    }

    fn alloc_mr(&self, pd: &Object, capacity: u32) -> Result<Mr> {
        if !(1..=self.hw.caps.limits.fast_pages).contains(&capacity) {
            return Err(EINVAL);
        }
        let (function, size) = (&self.hw.card().function, capacity as usize * MttEntry::SIZE);
        let pages = FastPages {
            memory: Buffer::aligned(function, size, prm::mlx5::TRANSLATION_POINTER_ALIGN)?,
            len: Atomic::new(0),
            capacity,
        };
        let backing = Backing::Fast(KBox::new(pages, GFP_KERNEL)?);
        let context = MkeyContext {
            log_page_size: PAGE_SHIFT as u8,
            ..free_key(pd, AccessMode::MTT, capacity)
        };
        let mkey = Mkey::new(&self.hw, context)?;
        Ok(Mr { mkey, backing })
    }

    fn clear_pages(mr: &Mr) {
        if let Ok(pages) = mr.fast_pages() {
            pages.len.store(0, Relaxed);
        }
    }

    fn add_page(mr: &Mr, address: u64) -> Result {
        let pages = mr.fast_pages()?;
        let (index, offset) = (pages.len.load(Relaxed), pages.size());
        if index >= pages.capacity {
            return Err(ENOMEM);
        }
        pages.len.store(index + 1, Relaxed);
        let entry = MttEntry {
            address: address >> MTT_ADDRESS_SHIFT,
            write: true,
            read: true,
        };
        pages.memory.write64(offset, entry.encode())
    }

    /// libmlx5 binds either type of window by a UMR.
    fn alloc_mw(&self, pd: &Object, kind: WindowType, data: Option<Udata<'_>>) -> Result<Mkey> {
        let request: abi::AllocMw =
            data.map_or(Ok(Default::default()), |data| data.read_at_least(0))?;
        if request.comp_mask != 0 || request.reserved1 != 0 || request.reserved2 != 0 {
            return Err(EOPNOTSUPP);
        }
        let context = MkeyContext {
            remote_invalidate: kind == WindowType::Two,
            ..free_key(pd, AccessMode::KLM, request.num_klms.into())
        };
        Mkey::new(&self.hw, context)
    }
}
