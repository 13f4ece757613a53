// SPDX-License-Identifier: GPL-2.0

//! Protection domains, memory regions and memory windows.

use super::{reply_number, user_mr::UserRegion, Verbs};
use crate::{
    card::Card,
    cmd::commands::Hw2SwMpt,
    context::User,
    hca::Hca,
    icm::{Number, Pool},
    mtt::{Mtt, Run},
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};
use kext::dma::Buffer;
use prm::{
    cmd::{cap, Status, MTT_PRESENT},
    connectx::bmme,
};
use rdma::{
    context::Udata,
    mr::{Access, Keyed, Memory, MemoryExtensions, Rereg, UserRange, WindowType},
    umem::Umem,
};

/// The pages of a fast registration. Their list must not reach the end of a 4 KiB page.
pub(crate) const MAX_FAST_PAGES: u32 = 511;

/// What a protection entry covers.
#[derive(Clone, Copy)]
pub(crate) enum Shape {
    /// Every DMA address, as itself.
    Physical,
    Pages {
        run: Run,
        iova: u64,
        length: u64,
    },
    /// Nothing yet. A work request will fill up to `pages` of `run`.
    Fast {
        run: Run,
        pages: u32,
    },
    Window(WindowType),
}

/// A protection entry, with its key as the card stores it.
pub(crate) struct Protection {
    pub(crate) index: u32,
    pub(crate) key: u32,
    pub(crate) pd: u32,
    pub(crate) access: Access,
    pub(crate) shape: Shape,
}

/// The members that both families' entries have for a region, added to `$rest`.
macro_rules! region_entry {
    ($type:ident, $protection:ident, $rest:expr) => {{
        use rdma::mr::Access;
        use $crate::verbs::mr::Shape;

        let (start, length) = match $protection.shape {
            Shape::Pages { iova, length, .. } => (iova, length),
            Shape::Physical => (0, u64::MAX),
            _ => (0, 0),
        };
        $type {
            region: true,
            memory_io: true,
            physical: matches!($protection.shape, Shape::Physical),
            local_read: true,
            local_write: $protection.access.has(Access::LOCAL_WRITE),
            remote_read: $protection.access.has(Access::REMOTE_READ),
            remote_write: $protection.access.has(Access::REMOTE_WRITE),
            atomic: $protection.access.has(Access::REMOTE_ATOMIC),
            key: $protection.key,
            pd: $protection.pd,
            start,
            length,
            ..$rest
        }
    }};
}
pub(crate) use region_entry;

/// The part of a family that protects memory.
pub(crate) trait MemoryHal {
    /// Makes a key from an index that has a tag in its high bits. Gives it as the card stores it,
    /// and as work requests have it.
    fn keys(&self, tagged: u32) -> (u32, u32) {
        (tagged, tagged.rotate_left(8))
    }

    /// Checks the driver's data in a process's call to register memory.
    fn check_user_mr(&self, data: Udata<'_>) -> Result {
        data.read_nothing()
    }

    /// Gives the card an entry, until HW2SW_MPT takes it back.
    fn give_mpt(&self, hca: &Hca, entry: &Protection) -> Result;
}

/// A place in the protection table. Its owner must [`free`](Self::free) it.
pub(super) struct Entry {
    index: u32,
    /// Keeps a peer with an old key out of the index's next region.
    tag: u16,
    /// The card has it.
    given: bool,
}

impl Entry {
    pub(super) fn new(hca: &Hca) -> Result<Self> {
        let (index, tag) = hca.pools.mpts.acquire()?;
        Ok(Self {
            index,
            tag,
            given: false,
        })
    }

    /// See [`MemoryHal::keys`].
    pub(super) fn keys(&self, hca: &Hca) -> (u32, u32) {
        let tag = u32::from(self.tag) << hca.plan.mpt.log_count();
        hca.family.keys(tag | self.index)
    }

    pub(super) fn give(&mut self, hca: &Hca, pd: u32, access: Access, shape: Shape) -> Result {
        let entry = Protection {
            index: self.index,
            key: self.keys(hca).0,
            pd,
            access,
            shape,
        };
        hca.family.give_mpt(hca, &entry)?;
        self.given = true;
        Ok(())
    }

    /// Takes it from the card, which refuses while a window is bound to it.
    pub(super) fn withdraw(&mut self, card: &Card) -> Result {
        self.reclaim(card, Some(Status::REG_BOUND))
    }

    fn reclaim(&mut self, card: &Card, excuse: Option<Status>) -> Result {
        if self.given {
            card.reclaim(&Hw2SwMpt { index: self.index }, excuse)?;
            self.given = false;
        }
        Ok(())
    }

    pub(super) fn free(&mut self, card: &Card, pool: &Pool) {
        // With no excuse it cannot fail.
        let _ = self.reclaim(card, None);
        pool.release(self.index);
    }
}

/// A protection entry that the card has, for the kernel or for a window.
pub(crate) struct Region {
    entry: Entry,
    pub(crate) key: u32,
    pool: Arc<Pool>,
    card: Arc<Card>,
}

impl Region {
    pub(crate) fn new(hca: &Hca, pd: u32, access: Access, shape: Shape) -> Result<Self> {
        let entry = Entry::new(hca)?;
        let mut region = Self {
            key: entry.keys(hca).1,
            entry,
            pool: hca.pools.mpts.clone(),
            card: hca.card.clone(),
        };
        region.entry.give(hca, pd, access, shape)?;
        Ok(region)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.entry.free(&self.card, &self.pool);
    }
}

impl Keyed for Region {
    fn key(&self) -> u32 {
        self.key
    }
}

/// Lists `umem` in pages that are as large as its address `iova` allows.
pub(crate) fn translate(hca: &Hca, umem: &mut Umem, iova: u64) -> Result<Mtt> {
    let sizes = !(hca.limits.min_page_size.max(4096) - 1);
    let pages = umem.pages(sizes as usize, iova)?;
    let (count, shift) = (pages.len(), pages.shift());
    hca.pools.mtts.list(pages, count, shift)
}

/// What a fast registration shows.
struct PageList {
    _mtt: Mtt,
    memory: Buffer,
    len: Atomic<u32>,
    capacity: u32,
}

pub(crate) struct KernelRegion {
    // In teardown order.
    region: Region,
    pages: Option<PageList>,
}

pub(crate) enum Mr {
    User(UserRegion),
    Kernel(KBox<KernelRegion>),
}

// With the core's part, that fills a slab of 256 bytes.
kernel::static_assert!(size_of::<Mr>() <= 40);

impl Mr {
    fn kernel(region: Region, pages: Option<PageList>) -> Result<Self> {
        let region = KBox::new(KernelRegion { region, pages }, GFP_KERNEL)?;
        Ok(Self::Kernel(region))
    }

    fn pages(&self) -> Result<&PageList> {
        match self {
            Self::Kernel(region) => region.pages.as_ref().ok_or(EINVAL),
            Self::User(_) => Err(EINVAL),
        }
    }

    /// The DMA address of the page list for a fast registration.
    pub(crate) fn page_list(&self) -> Result<u64> {
        self.pages()?.memory.dma_address(0)
    }
}

impl Keyed for Mr {
    fn key(&self) -> u32 {
        match self {
            Self::User(region) => region.key(),
            Self::Kernel(kernel) => kernel.region.key,
        }
    }
}

impl Memory for Verbs {
    type Pd = Arc<Number>;
    type Mr = Mr;

    fn alloc_pd(&self, user: Option<User<'_>>) -> Result<Arc<Number>> {
        user.as_ref()
            .map_or(Ok(()), |user| user.data.read_nothing())?;
        let pd = Arc::new(self.hca.pools.pds.alloc()?, GFP_KERNEL)?;
        user.map_or(Ok(()), |user| reply_number(user.data, pd.value))?;
        Ok(pd)
    }

    fn get_dma_mr(&self, pd: &Arc<Number>, access: Access) -> Result<Mr> {
        let region = Region::new(&self.hca, pd.value, access, Shape::Physical)?;
        Mr::kernel(region, None)
    }

    fn reg_user_mr(
        &self,
        pd: &Arc<Number>,
        range: UserRange,
        access: Access,
        user: User<'_>,
    ) -> Result<Mr> {
        self.hca.family.check_user_mr(user.data)?;
        UserRegion::new(pd, range, access, user).map(Mr::User)
    }

    fn dereg_mr(&self, mr: &mut Mr) -> Result {
        match mr {
            Mr::User(region) => region.withdraw(),
            Mr::Kernel(kernel) => {
                kernel.region.entry.withdraw(&self.hca.card)?;
                // Its owner is about to free the memory.
                self.hca.card.await_quiet();
                Ok(())
            }
        }
    }
}

impl MemoryExtensions for Verbs {
    type Mw = Region;

    fn rereg_user_mr(&self, mr: &mut Mr, change: Rereg<'_, Arc<Number>>, user: User<'_>) -> Result {
        user.data.read_nothing()?;
        match mr {
            Mr::User(region) => region.change(change, user.memory),
            Mr::Kernel(_) => Err(EINVAL),
        }
    }

    fn alloc_mr(&self, pd: &Arc<Number>, capacity: u32) -> Result<Mr> {
        if !(1..=MAX_FAST_PAGES).contains(&capacity) {
            return Err(EINVAL);
        }
        let (hca, pages) = (&self.hca, capacity.next_power_of_two());
        let memory = Buffer::new(&hca.card.function, capacity as usize * 8)?;
        let mtt = hca.pools.mtts.reserve(pages as usize, 0)?;
        let shape = Shape::Fast {
            run: mtt.run(),
            pages,
        };
        let region = Region::new(hca, pd.value, Access::NONE, shape)?;
        let list = PageList {
            _mtt: mtt,
            memory,
            len: Atomic::new(0),
            capacity,
        };
        Mr::kernel(region, Some(list))
    }

    fn clear_pages(mr: &Mr) {
        if let Ok(list) = mr.pages() {
            list.len.store(0, Relaxed);
        }
    }

    fn add_page(mr: &Mr, address: u64) -> Result {
        let list = mr.pages()?;
        let index = list.len.load(Relaxed);
        if index >= list.capacity {
            return Err(ENOMEM);
        }
        list.len.store(index + 1, Relaxed);
        list.memory
            .write64(index as usize * 8, (address | MTT_PRESENT).to_be_bytes())
    }

    fn alloc_mw(&self, pd: &Arc<Number>, kind: WindowType) -> Result<Region> {
        let supported = match kind {
            WindowType::One => self.hca.limits.has(cap::MEMORY_WINDOW),
            WindowType::Two => self.hca.limits.has_memory(bmme::WINDOW_TYPE_2),
        };
        if !supported {
            return Err(EOPNOTSUPP);
        }
        Region::new(&self.hca, pd.value, Access::NONE, Shape::Window(kind))
    }
}
