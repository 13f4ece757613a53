// SPDX-License-Identifier: GPL-2.0

//! ConnectX's memory management extensions: re-registration, fast registration and windows.

use crate::{
    hw::mlx4::{commands::SyncTpt, Mlx4},
    ib::verbs::{IbDevice, Mr, MrVerbs, User},
    icm::{IcmFamily, Mpt, MptOps, Mtt, Number, MTT_ENTRY_SIZE},
    prelude::*,
};
use prm::{
    cmd::{cap, MTT_PRESENT},
    connectx::bmme,
};
use rdma::{
    context::Udata,
    mr::{Access, Keyed, MemoryExtensions, Rereg, WindowType},
};

/// The pages of a fast registration. Their list must not reach the end of a 4 KiB page.
pub(super) const MAX_FAST_PAGES: u32 = 511;

/// The pages of a region's next fast registration, which the card copies into the MTT.
pub(crate) struct PageList {
    mtt: Mtt,
    memory: Buffer,
    /// The DMA address of `memory`.
    pub(super) address: u64,
    len: Atomic<u32>,
    capacity: u32,
}

#[inline(always)]
pub(super) fn page_list(mr: &Mr<Mlx4>) -> Result<&PageList> {
    match mr {
        Mr::Kernel(region) => region.pages.as_ref().ok_or(EINVAL),
        Mr::User(_) => Err(EINVAL),
    }
}

pub(crate) struct Window(Mpt);

impl Keyed for Window {
    fn key(&self) -> u32 {
        Mlx4::public_key(self.0.stored_key)
    }
}

impl MrVerbs for Mlx4 {
    const HAS_REREGISTRATION: bool = true;

    type FastPages = Option<PageList>;
    /// Its rights, which a re-registration may leave as they are.
    type RegionState = Access;

    fn check_reg_mr(data: Udata<'_>) -> Result {
        data.read_nothing()
    }

    fn region_state(
        _: &Self::Context,
        _key: u32,
        _iova: u64,
        _: &Arc<Number>,
        access: Access,
    ) -> Result<Access> {
        Ok(access)
    }
}

impl MemoryExtensions for IbDevice<Mlx4> {
    type Mw = Window;

    fn rereg_user_mr(
        &self,
        mr: &mut Mr<Mlx4>,
        change: Rereg<'_, Arc<Number>>,
        user: User<'_, Mlx4>,
    ) -> Result {
        user.data.read_nothing()?;
        let sync = || self.hw.hca().run(&SyncTpt {});
        let Mr::User(region) = mr else {
            return Err(EINVAL);
        };
        let access = change.access.unwrap_or(region.state);
        region.change(&self.hw, change, access, user.memory, sync)?;
        region.state = access;
        Ok(())
    }

    fn alloc_mr(&self, pd: &Arc<Number>, capacity: u32) -> Result<Mr<Mlx4>> {
        if !(1..=MAX_FAST_PAGES).contains(&capacity) {
            return Err(EINVAL);
        }
        let (hca, pages) = (self.hw.hca(), capacity.next_power_of_two());
        let memory = hca.buffer(capacity as usize * MTT_ENTRY_SIZE)?;
        let list = PageList {
            address: memory.dma_address(0)?,
            memory,
            mtt: hca.pools.mtts.reserve(pages as usize, 0)?,
            len: Atomic::new(0),
            capacity,
        };
        let mpt = self.hw.fast_region(pd.value, &list.mtt, pages)?;
        Mr::kernel(mpt, Some(list))
    }

    fn clear_pages(mr: &Mr<Mlx4>) {
        if let Ok(list) = page_list(mr) {
            list.len.store(0, Relaxed);
        }
    }

    fn add_page(mr: &Mr<Mlx4>, address: u64) -> Result {
        let list = page_list(mr)?;
        let index = list.len.load(Relaxed);
        if index >= list.capacity {
            return Err(ENOMEM);
        }
        list.len.store(index + 1, Relaxed);
        let entry = (address | MTT_PRESENT).to_be_bytes();
        list.memory.write64(index as usize * MTT_ENTRY_SIZE, entry)
    }

    fn alloc_mw(
        &self,
        pd: &Arc<Number>,
        kind: WindowType,
        data: Option<Udata<'_>>,
    ) -> Result<Window> {
        data.map_or(Ok(()), Udata::read_nothing)?;

        let is_supported = match kind {
            WindowType::One => self.hw.hca().limits.has(cap::MEMORY_WINDOW),
            WindowType::Two => self.hw.features.has_memory(bmme::WINDOW_TYPE_2),
        };
        if !is_supported {
            return Err(EOPNOTSUPP);
        }
        Ok(Window(self.hw.window(pd.value, kind == WindowType::Two)?))
    }
}
