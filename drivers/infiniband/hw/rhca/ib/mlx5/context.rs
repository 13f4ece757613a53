// SPDX-License-Identifier: GPL-2.0

//! What a process has on an mlx5 card: its UARs and their BlueFlame registers, and its pinned queues.
//!
//! A context gets all its UARs when it is opened. libmlx5 then needs none of `mlx5_ib`'s own ioctl
//! methods.

use super::Mlx5Device;
use crate::{
    hw::mlx5::{Kind, Mlx5, Object, PageList, Uar},
    ib::{
        pinned::Pinned,
        record_pages::{RecordPages, UserRecord},
    },
    pci::REGISTER_BAR,
    prelude::*,
    queue::RECORD_SIZE,
};
use kernel::page::PAGE_SHIFT;
use prm::mlx5::{self as hw, BLUEFLAME_REGISTERS, ORDINARY_BLUEFLAME_REGISTERS as PER_UAR};
use rdma::{
    context::Udata,
    mmap::{IoPage, MapMode, MmapEntries},
    mr::Access,
};
use rhca_uapi::mlx5 as abi;

/// A larger page would show processes more than the clock.
const MAY_MAP_CLOCK: bool = PAGE_SIZE == 1 << hw::PAGE_SHIFT;

/// The process that calls a verb.
pub(super) type User<'a> = rdma::context::User<'a, Context>;

/// How many QPs use each of a context's BlueFlame registers.
///
/// libmlx5 uses register 0 only as a doorbell, and takes a lock to write to those after it. It
/// takes none for the last `dedicated`, so each of those serves one QP.
struct RegisterUse {
    users: KVec<u32>,
    dedicated: usize,
}

impl RegisterUse {
    /// Takes a dedicated register, or else the least used of the shared ones.
    fn take(&mut self) -> usize {
        let first_dedicated = self.users.len().saturating_sub(self.dedicated);
        let all = || self.users.iter().copied().enumerate();
        let free = all().skip(first_dedicated).find(|&(_, users)| users == 0);
        let shared = || {
            all()
                .take(first_dedicated)
                .skip(1)
                .min_by_key(|&(_, users)| users)
        };
        let index = free.or_else(shared).map_or(0, |(index, _)| index);
        if let Some(users) = self.users.get_mut(index) {
            *users += 1;
        }
        index
    }
}

/// A QP's use of a BlueFlame register.
pub(super) struct Register {
    all: Arc<Mutex<RegisterUse>>,
    index: u32,
    pub(super) uar: u32,
}

impl Register {
    /// Its index as libmlx5 counts.
    pub(super) fn user_index(&self) -> u32 {
        self.index / PER_UAR * BLUEFLAME_REGISTERS + self.index % PER_UAR
    }
}

impl Drop for Register {
    fn drop(&mut self) {
        if let Some(users) = self.all.lock().users.get_mut(self.index as usize) {
            *users -= 1;
        }
    }
}

pub(crate) struct Context {
    /// The first UAR of each page. There is at least one.
    uars: KVec<Uar>,
    /// The UARs that the process uses in each page.
    uars_per_page: u32,
    registers: Arc<Mutex<RegisterUse>>,
    records: Arc<RecordPages>,
    /// The domain of its raw packet QPs, if it can have any.
    pub(super) transport_domain: Option<Object>,
    /// Its CQEs name a queue by the index that the process gave.
    has_user_indexes: bool,
}

fn offer_pages(device: &Mlx5Device, uars: &[Uar], pages: &mut MmapEntries<'_>) -> Result {
    let page = |offset, mode| IoPage {
        bar: REGISTER_BAR,
        offset,
        mode,
    };
    for (index, uar) in uars.iter().enumerate() {
        pages.offer(
            abi::MMAP_UAR_UNCACHED + index,
            page(uar.offset, MapMode::Uncached),
        )?;
        if blueflame_size(&device.hw) != 0 {
            pages.offer(
                abi::MMAP_UAR_COMBINING + index,
                page(uar.offset, MapMode::WriteCombining),
            )?;
        }
    }
    if MAY_MAP_CLOCK {
        pages.offer(abi::MMAP_CLOCK, page(hw::CLOCK as u64, MapMode::ReadOnly))?;
    }
    match &device.clock {
        Some(clock) => pages.offer_info(abi::MMAP_CLOCK_INFO, clock.page()),
        None => Ok(()),
    }
}

/// The size of a register that takes whole WQEs, or 0 if the card has none.
fn blueflame_size(hw: &Mlx5) -> u32 {
    u32::from(hw.caps.general.blueflame) * hw.caps.limits.blueflame_size
}

impl Context {
    pub(super) fn open(
        device: &Mlx5Device,
        data: Udata<'_>,
        pages: &mut MmapEntries<'_>,
    ) -> Result<Self> {
        let (hw, general) = (&*device.hw, &device.hw.caps.general);
        let request: abi::ContextReq = data.read_at_least(abi::MIN_CONTEXT_REQ)?;
        // libmlx5 asks for DEVX, and then again without.
        if request.flags != 0 || request.comp_mask != 0 {
            return Err(EOPNOTSUPP);
        }
        let uars_per_page = match request.lib_caps & abi::LIB_4K_UARS {
            0 => 1,
            _ => hw.caps.uars_per_page(),
        };
        let per_page = uars_per_page * PER_UAR;
        let page_count = request.total_num_bfregs.div_ceil(per_page) as usize;
        if request.total_num_bfregs > abi::MAX_UARS as u32 * PER_UAR {
            return Err(ENOMEM);
        }
        let (registers, dedicated) = (
            page_count * per_page as usize,
            request.num_low_latency_bfregs as usize,
        );
        if dedicated >= registers {
            return Err(EINVAL);
        }

        let mut uars = KVec::with_capacity(page_count, GFP_KERNEL)?;
        for _ in 0..page_count {
            uars.push(hw.alloc_uar()?, GFP_KERNEL)?;
        }
        let users = KVec::from_elem(0, registers, GFP_KERNEL)?;
        let sends_raw = !hw.caps.is_infiniband() && general.log_max_transport_domains != 0;
        let context = Self {
            uars,
            uars_per_page,
            registers: Arc::pin_init(new_mutex!(RegisterUse { users, dedicated }), GFP_KERNEL)?,
            records: RecordPages::new()?,
            transport_domain: sends_raw
                .then(|| hw.alloc(Kind::TransportDomain))
                .transpose()?,
            has_user_indexes: general.cqe_version == 1 && request.max_cqe_version >= 1,
        };
        context.reply(device, data)?;
        offer_pages(device, &context.uars, pages)?;
        Ok(context)
    }

    fn reply(&self, device: &Mlx5Device, data: Udata<'_>) -> Result {
        let limits = &device.hw.caps.limits;
        let registers = self.uars.len() as u32 * self.uars_per_page * PER_UAR;
        let log_uar_size = match device.hw.caps.general.uar_4k {
            true => hw::PAGE_SHIFT,
            false => PAGE_SHIFT as u32,
        };
        data.reply::<abi::ContextResp>(|reply| {
            reply.mandatory(|r| &mut r.qp_tab_size, limits.qps)?;
            reply.mandatory(|r| &mut r.bf_reg_size, blueflame_size(&device.hw))?;
            reply.mandatory(|r| &mut r.tot_bfregs, registers)?;
            reply.mandatory(|r| &mut r.cache_line_size, kext::system::cache_line_size())?;
            reply.mandatory(|r| &mut r.max_sq_desc_sz, limits.send_wqe_size.try_into()?)?;
            reply.mandatory(
                |r| &mut r.max_rq_desc_sz,
                limits.receive_wqe_size.try_into()?,
            )?;
            reply.mandatory(|r| &mut r.max_send_wqebb, limits.queue_size)?;
            reply.mandatory(|r| &mut r.max_recv_wr, limits.queue_size)?;
            reply.mandatory(|r| &mut r.max_srq_recv_wr, limits.srq_size)?;
            reply.mandatory(|r| &mut r.num_ports, device.ports.count().into())?;

            let offset = if MAY_MAP_CLOCK {
                (hw::CLOCK % PAGE_SIZE) as u64
            } else {
                0
            };
            let has_clock = reply.optional(|r| &mut r.hca_core_clock_offset, offset);
            let mask = u32::from(has_clock && MAY_MAP_CLOCK) * abi::RESP_CORE_CLOCK_OFFSET;
            let min_inline = device
                .node
                .min_inline
                .map_or(0, |mode| abi::INLINE_MODE_NONE + mode);
            let clock_versions = u8::from(device.clock.is_some()) * abi::CLOCK_INFO_V1;
            reply.optional(|r| &mut r.comp_mask, mask);
            reply.optional(|r| &mut r.cqe_version, self.has_user_indexes.into());
            reply.optional(|r| &mut r.cmds_supp_uhw, abi::UHW_QUERY_DEVICE);
            reply.optional(|r| &mut r.eth_min_inline, min_inline);
            reply.optional(|r| &mut r.clock_info_versions, clock_versions);
            reply.optional(|r| &mut r.log_uar_size, log_uar_size);
            reply.optional(|r| &mut r.num_uars_per_page, self.uars_per_page);
            reply.response_length(|r| &mut r.response_length)
        })
    }

    /// See [`rdma::device::Driver::mmap_offset`].
    pub(super) fn mmap_offset(device: &Mlx5Device, asked: usize) -> Result<usize> {
        let index = asked % abi::MAX_UARS;
        match asked - index {
            abi::MMAP_UAR if blueflame_size(&device.hw) != 0 => Ok(abi::MMAP_UAR_COMBINING + index),
            abi::MMAP_UAR => Ok(abi::MMAP_UAR_UNCACHED + index),
            abi::MMAP_UAR_COMBINING | abi::MMAP_UAR_UNCACHED => Ok(asked),
            abi::MMAP_CLOCK if MAY_MAP_CLOCK && index == 0 => Ok(asked),
            abi::MMAP_CLOCK_INFO if device.clock.is_some() && index == 0 => Ok(asked),
            _ => Err(EOPNOTSUPP),
        }
    }

    /// The number of UAR `index`. CQs ring on the first.
    pub(super) fn uar(&self, index: u32) -> Result<u32> {
        let first = self.uars.get((index / self.uars_per_page) as usize);
        Ok(first.ok_or(EINVAL)?.number() + index % self.uars_per_page)
    }

    pub(super) fn take_register(&self) -> Result<Register> {
        let index = self.registers.lock().take() as u32;
        let mut register = Register {
            all: self.registers.clone(),
            index,
            uar: 0,
        };
        register.uar = self.uar(index / PER_UAR)?;
        Ok(register)
    }
}

/// The `user_index` in the context of a queue. A process has given its own.
pub(super) fn user_index(hw: &Mlx5, given: Option<(&Context, u32)>) -> Result<u32> {
    match given {
        _ if hw.caps.general.cqe_version != 1 => Ok(0),
        Some((context, index)) if context.has_user_indexes => {
            (index < hw::NO_USER_INDEX).then_some(index).ok_or(EINVAL)
        }
        _ => Ok(hw::NO_USER_INDEX),
    }
}

/// Pins the `size` bytes of a process's ring. One that starts within a page gets the smallest pages.
pub(super) fn pin_ring(
    hw: &Mlx5,
    user: &User<'_>,
    (address, size): (u64, u64),
    access: Access,
) -> Result<(Pinned, PageList)> {
    const SMALLEST: u64 = 1 << hw::PAGE_SHIFT;
    const UNIT: u64 = SMALLEST / 64;
    let offset = address % SMALLEST;
    if offset % UNIT != 0 {
        return Err(EINVAL);
    }
    let sizes = if offset == 0 {
        PageList::SIZES
    } else {
        SMALLEST as usize
    };
    let mut ring = Pinned::new(hw.card(), user.memory.pin(address, size, access)?);
    let mut pages = list_pages(&mut ring, sizes, offset)?;
    pages.offset = (offset / UNIT) as u8;
    Ok((ring, pages))
}

/// Lists `memory` in the largest of the `sizes` of pages that its address `iova` allows.
pub(super) fn list_pages(memory: &mut Pinned, sizes: usize, iova: u64) -> Result<PageList> {
    let pages = memory.umem()?.pages(sizes, iova)?;
    let shift = pages.shift();
    PageList::new(pages, shift)
}

/// Pins a process's doorbell record. Returns its DMA address too.
pub(super) fn pin_record(hw: &Mlx5, user: &User<'_>, address: u64) -> Result<(UserRecord, u64)> {
    user.context
        .records
        .pin(hw.card(), user.memory, address, RECORD_SIZE as usize)
}

#[cfg(kunit)]
#[kunit_tests(rhca_blueflame)]
mod tests {
    use super::*;

    fn taken<const N: usize>(registers: usize, dedicated: usize) -> Result<[usize; N]> {
        let users = KVec::from_elem(0, registers, GFP_KERNEL)?;
        let mut all = RegisterUse { users, dedicated };
        Ok(core::array::from_fn(|_| all.take()))
    }

    #[test]
    fn a_dedicated_register_is_never_shared() -> Result {
        assert_eq!(taken(6, 2)?, [4, 5, 1, 2, 3, 1, 2]);
        assert_eq!(taken(2, 1)?, [1, 0, 0]);
        Ok(())
    }
}
