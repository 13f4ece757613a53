// SPDX-License-Identifier: GPL-2.0

//! Protection domains, memory regions and memory windows.

use super::{reply_number, Verbs};
use crate::{
    cmd::{
        commands::{Hw2SwMpt, SyncTpt},
        Loan,
    },
    context::User,
    hca::Hca,
    icm::Number,
    mtt::Mtt,
    registry::Listed,
};
use kernel::{prelude::*, sync::Arc};
use kext::dma::Buffer;
use prm::{
    checked::Format,
    cmd::{cap, Status, MTT_PRESENT},
    connectx::bmme,
};
use rdma::{
    mr::{Access, Keyed, Memory, MemoryExtensions, Rereg, UserRange, WindowType},
    umem::{Pinner, Umem},
};

/// The pages of a fast registration. Their list must not reach the end of a 4 KiB page.
pub(crate) const MAX_FAST_PAGES: u32 = 511;

/// What a protection entry covers.
#[derive(Clone, Copy)]
pub(crate) enum Shape<'a> {
    /// Every DMA address, as itself.
    Physical,
    Pages {
        mtt: &'a Mtt,
        iova: u64,
        length: u64,
    },
    /// Nothing yet. A work request will fill up to `pages` of `mtt`.
    Fast {
        mtt: &'a Mtt,
        pages: u32,
    },
    Window(WindowType),
}

/// A protection entry, with its key as the card stores it.
pub(crate) struct Protection<'a> {
    pub(crate) index: u32,
    pub(crate) key: u32,
    pub(crate) pd: u32,
    pub(crate) access: Access,
    pub(crate) shape: Shape<'a>,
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

    fn give_mpt(&self, hca: &Hca, entry: &Protection<'_>) -> Result<Loan<Hw2SwMpt>>;
}

/// A protection entry that the card has.
pub(crate) struct Region {
    // In teardown order.
    loan: Loan<Hw2SwMpt>,
    number: Number,
    stored_key: u32,
    pub(crate) key: u32,
}

impl Region {
    pub(crate) fn new(hca: &Hca, pd: u32, access: Access, shape: Shape<'_>) -> Result<Self> {
        let number = hca.pools.mpts.alloc()?;
        // The tag keeps a peer with an old key out of the index's next region.
        let tag = u32::from(number.lap) << hca.plan.mpt.log_count();
        let (stored_key, key) = hca.family.keys(tag | number.value);
        let loan = hca.family.give_mpt(
            hca,
            &Protection {
                index: number.value,
                key: stored_key,
                pd,
                access,
                shape,
            },
        )?;
        Ok(Self {
            loan,
            number,
            stored_key,
            key,
        })
    }

    /// Takes the entry from the card, which refuses while a window is bound to it.
    fn withdraw(&mut self) -> Result {
        self.loan.reclaim(Some(Status::REG_BOUND))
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

/// A process's memory behind a region.
struct Pinned {
    mtt: Mtt,
    umem: Umem,
    range: UserRange,
}

impl Pinned {
    fn new(hca: &Hca, memory: Pinner<'_>, range: UserRange, access: Access) -> Result<Self> {
        if range.length == 0 || range.iova.checked_add(range.length - 1).is_none() {
            return Err(EINVAL);
        }
        // A region that can be changed may be made writable later, if its memory is.
        let eager = hca.card.format() == Format::ConnectX && !access.writes();
        let pin = |access| memory.pin(range.start, range.length, access);
        let mut umem = if eager {
            pin(access | Access::LOCAL_WRITE).or_else(|_| pin(access))
        } else {
            pin(access)
        }?;
        Ok(Self {
            mtt: translate(hca, &mut umem, range.iova)?,
            umem,
            range,
        })
    }

    fn shape(&self) -> Shape<'_> {
        Shape::Pages {
            mtt: &self.mtt,
            iova: self.range.iova,
            length: self.range.length,
        }
    }
}

enum Behind {
    Nothing,
    User(Pinned),
    Fast { _mtt: Mtt, list: Buffer, pages: u32 },
}

pub(crate) struct Mr {
    // In teardown order. The key must be unlisted before its number can be used again.
    _listed: Option<Listed<Number>>,
    region: Region,
    behind: Behind,
    pd: u32,
    access: Access,
}

impl Mr {
    fn boxed(self) -> Result<KBox<Self>> {
        Ok(KBox::new(self, GFP_KERNEL)?)
    }

    /// The DMA address of the page list for a fast registration.
    pub(crate) fn page_list(&self) -> Result<u64> {
        match &self.behind {
            Behind::Fast { list, .. } => list.dma_address(0),
            _ => Err(EINVAL),
        }
    }
}

impl Keyed for Mr {
    fn key(&self) -> u32 {
        self.region.key
    }
}

impl Memory for Verbs {
    type Pd = Arc<Number>;
    // In one allocation with the core's part, it would spill into a slab of twice the size.
    type Mr = KBox<Mr>;

    fn alloc_pd(&self, user: Option<User<'_>>) -> Result<Arc<Number>> {
        let pd = Arc::new(self.hca.pools.pds.alloc()?, GFP_KERNEL)?;
        user.map_or(Ok(()), |user| reply_number(user.data, pd.value))?;
        Ok(pd)
    }

    fn get_dma_mr(&self, pd: &Arc<Number>, access: Access) -> Result<Self::Mr> {
        let region = Region::new(&self.hca, pd.value, access, Shape::Physical)?;
        Mr {
            _listed: None,
            region,
            behind: Behind::Nothing,
            pd: pd.value,
            access,
        }
        .boxed()
    }

    fn reg_user_mr(
        &self,
        pd: &Arc<Number>,
        range: UserRange,
        access: Access,
        user: User<'_>,
    ) -> Result<Self::Mr> {
        let pinned = Pinned::new(&self.hca, user.memory, range, access)?;
        let region = Region::new(&self.hca, pd.value, access, pinned.shape())?;
        let may_hold_queue = range.iova == 0 && self.hca.card.format() != Format::ConnectX;
        let listed = may_hold_queue
            .then(|| user.context.queue_keys.list(region.key, pd.clone()))
            .transpose()?;
        Mr {
            _listed: listed,
            region,
            behind: Behind::User(pinned),
            pd: pd.value,
            access,
        }
        .boxed()
    }

    fn dereg_mr(&self, mr: &mut Self::Mr) -> Result {
        mr.region.withdraw()
    }
}

impl MemoryExtensions for Verbs {
    type Mw = Region;

    fn rereg_user_mr(
        &self,
        mr: &mut Self::Mr,
        change: Rereg<'_, Arc<Number>>,
        user: User<'_>,
    ) -> Result {
        let mr = &mut **mr;
        let Behind::User(old) = &mut mr.behind else {
            return Err(EINVAL);
        };
        let (hca, region) = (&self.hca, &mut mr.region);
        let (pd, access) = (
            change.pd.map_or(mr.pd, |pd| pd.value),
            change.access.unwrap_or(mr.access),
        );
        let new = change
            .range
            .map(|range| Pinned::new(hca, user.memory, range, access))
            .transpose()?;
        if access.writes() && !new.as_ref().unwrap_or(old).umem.is_writable() {
            return Err(EACCES);
        }

        // If the card refuses the new entry, the region is left with none, and can only be freed.
        region.withdraw()?;
        if let Some(new) = new {
            *old = new;
        }
        let entry = Protection {
            index: region.number.value,
            key: region.stored_key,
            pd,
            access,
            shape: old.shape(),
        };
        hca.card.run(&SyncTpt {})?;
        region.loan = hca.family.give_mpt(hca, &entry)?;
        (mr.pd, mr.access) = (pd, access);
        Ok(())
    }

    fn alloc_mr(&self, pd: &Arc<Number>, pages: u32) -> Result<Self::Mr> {
        if !(1..=MAX_FAST_PAGES).contains(&pages) {
            return Err(EINVAL);
        }
        let list = Buffer::new(&self.hca.card.function, pages as usize * 8)?;
        let mtt = self
            .hca
            .pools
            .mtts
            .reserve(pages.next_power_of_two() as usize, 0)?;
        let shape = Shape::Fast {
            mtt: &mtt,
            pages: pages.next_power_of_two(),
        };
        let region = Region::new(&self.hca, pd.value, Access::NONE, shape)?;
        Mr {
            _listed: None,
            region,
            behind: Behind::Fast {
                _mtt: mtt,
                list,
                pages,
            },
            pd: pd.value,
            access: Access::NONE,
        }
        .boxed()
    }

    fn set_page(mr: &Self::Mr, index: u32, address: u64) -> Result {
        match &mr.behind {
            Behind::Fast { list, pages, .. } if index < *pages => {
                list.write64(index as usize * 8, (address | MTT_PRESENT).to_be_bytes())
            }
            _ => Err(ENOMEM),
        }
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
