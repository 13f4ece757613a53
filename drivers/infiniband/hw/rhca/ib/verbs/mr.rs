// SPDX-License-Identifier: GPL-2.0

//! Protection domains (PDs) and memory regions.

use super::{reply_number, DeviceVerbs, IbDevice, User, Verbs};
use crate::{
    ib::pinned::{check_range, UserPages},
    icm::{Mpt, MptOps, Number, Region, Rights},
    prelude::*,
};
use rdma::{
    context::Udata,
    mr::{Access, Keyed, Memory, Rereg, UserRange},
    umem::Pinner,
};

/// The part of a family that registers memory.
pub(crate) trait MrVerbs: MptOps + DeviceVerbs {
    /// Whether a process's region can be changed later.
    const HAS_REREGISTRATION: bool;

    /// What a kernel region has for fast registration. The default is nothing.
    type FastPages: Default + Send + Sync;
    /// What the family keeps for each region of a process.
    type RegionState: Send + Sync;

    /// Checks the driver's data in a process's call to register memory.
    fn check_reg_mr(data: Udata<'_>) -> Result;

    /// The state of a new region of `context`.
    fn region_state(
        context: &Self::Context,
        key: u32,
        iova: u64,
        pd: &Arc<Number>,
        access: Access,
    ) -> Result<Self::RegionState>;
}

fn rights(access: Access) -> Rights {
    Rights {
        local_write: access.has(Access::LOCAL_WRITE),
        remote_read: access.has(Access::REMOTE_READ),
        remote_write: access.has(Access::REMOTE_WRITE),
        atomic: access.has(Access::REMOTE_ATOMIC),
        bind: access.has(Access::MW_BIND),
    }
}

fn pin<F: MrVerbs>(
    hw: &F,
    pinner: Pinner<'_>,
    range: UserRange,
    access: Access,
) -> Result<UserPages> {
    check_range(range)?;
    let pin = |access| pinner.pin(range.start, range.length, access);
    // A region that can be changed may be made writable later, if its memory is.
    let umem = match F::HAS_REREGISTRATION && !access.writes() {
        true => pin(access | Access::LOCAL_WRITE).or_else(|_| pin(access)),
        false => pin(access),
    };
    UserPages::new(hw.hca(), umem?, range.iova)
}

fn region(pd: u32, pages: &UserPages, range: UserRange, access: Access) -> Region<'_> {
    Region {
        pd,
        rights: rights(access),
        mtt: Some(&pages.mtt),
        iova: range.iova,
        length: range.length,
    }
}

/// A region of a process's memory.
pub(crate) struct UserRegion<F: MrVerbs> {
    // In teardown order. The family must forget the key before it can be used again.
    pub(crate) state: F::RegionState,
    mpt: Mpt,
    pages: KBox<UserPages>,
}

impl<F: MrVerbs> UserRegion<F> {
    fn new(
        hw: &F,
        pd: &Arc<Number>,
        range: UserRange,
        access: Access,
        user: &User<'_, F>,
    ) -> Result<Self> {
        let pages = KBox::new(pin(hw, user.memory, range, access)?, GFP_KERNEL)?;
        let mpt = Mpt::for_region(hw, &region(pd.value, &pages, range, access))?;
        let key = F::public_key(mpt.stored_key);
        Ok(Self {
            state: F::region_state(user.context, key, range.iova, pd, access)?,
            mpt,
            pages,
        })
    }

    /// Gives the region a new MPT entry with the same key. `sync` makes the card forget the old one.
    pub(crate) fn change(
        &mut self,
        hw: &F,
        change: Rereg<'_, Arc<Number>>,
        access: Access,
        pinner: Pinner<'_>,
        sync: impl FnOnce() -> Result,
    ) -> Result {
        let range = UserRange {
            start: change.start.unwrap_or(0),
            length: change.length,
            iova: change.iova,
        };
        let pin_new = |_| pin(hw, pinner, range, access);
        let new_pages = change.start.map(pin_new).transpose()?;
        let pages = new_pages.as_ref().unwrap_or(&self.pages);
        if access.writes() && !pages.is_writable() {
            return Err(EACCES);
        }

        // If the card refuses the new entry, the region is left with none, and can only be freed.
        self.mpt.withdraw()?;
        sync()?;
        let region = region(change.pd.value, pages, range, access);
        self.mpt
            .give(hw.region_entry(self.mpt.stored_key, &region)?)?;
        // Swap the pages only after success: on a failure the core keeps the old range.
        if let Some(pages) = new_pages {
            *self.pages = pages;
        }
        Ok(())
    }
}

/// A region of the kernel's: all DMA addresses, or one for fast registration.
pub(crate) struct KernelRegion<F: MrVerbs> {
    // In teardown order.
    mpt: Mpt,
    pub(crate) pages: F::FastPages,
}

pub(crate) enum Mr<F: MrVerbs> {
    User(UserRegion<F>),
    Kernel(KBox<KernelRegion<F>>),
}

impl<F: MrVerbs> Mr<F> {
    pub(crate) fn kernel(mpt: Mpt, pages: F::FastPages) -> Result<Self> {
        let region = KBox::new(KernelRegion { mpt, pages }, GFP_KERNEL)?;
        Ok(Self::Kernel(region))
    }
}

impl<F: MrVerbs> Keyed for Mr<F> {
    fn key(&self) -> u32 {
        F::public_key(match self {
            Self::User(region) => region.mpt.stored_key,
            Self::Kernel(region) => region.mpt.stored_key,
        })
    }
}

impl<F: Verbs> Memory for IbDevice<F> {
    type Pd = Arc<Number>;
    type Mr = Mr<F>;

    fn alloc_pd(&self, user: Option<User<'_, F>>) -> Result<Arc<Number>> {
        user.as_ref()
            .map_or(Ok(()), |user| user.data.read_nothing())?;
        let pd = Arc::new(self.hw.hca().pools.pds.alloc()?, GFP_KERNEL)?;
        user.map_or(Ok(()), |user| reply_number(user.data, pd.value))?;
        Ok(pd)
    }

    fn get_dma_mr(&self, pd: &Arc<Number>, access: Access) -> Result<Mr<F>> {
        let all = Region {
            pd: pd.value,
            rights: rights(access),
            mtt: None,
            iova: 0,
            length: u64::MAX,
        };
        Mr::kernel(Mpt::for_region(&*self.hw, &all)?, Default::default())
    }

    fn reg_user_mr(
        &self,
        pd: &Arc<Number>,
        range: UserRange,
        access: Access,
        user: User<'_, F>,
    ) -> Result<Mr<F>> {
        F::check_reg_mr(user.data)?;
        // With the core's part, that fills a slab of 256 bytes.
        const { assert!(size_of::<Mr<F>>() <= 40) };
        UserRegion::new(&*self.hw, pd, range, access, &user).map(Mr::User)
    }

    fn dereg_mr(&self, mr: &mut Mr<F>) -> Result {
        let state = self.hw.hca().state();
        match mr {
            Mr::User(region) => region.mpt.withdraw(),
            // Its owner is about to free the memory.
            Mr::Kernel(region) => region.mpt.withdraw().map(|()| state.await_quiet()),
        }
    }
}
