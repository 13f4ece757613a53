// SPDX-License-Identifier: GPL-2.0

//! InfiniHost's part of the InfiniBand device, as libmthca expects it. This file has its attributes,
//! and what a process has when it has the device open.

mod cq;
mod memfree;
mod port;
mod qp;
mod qp_context;
mod send;
mod tavor;

use super::verbs::{uar_page, DeviceVerbs, MrVerbs, User, UserQueue, Verbs};
use crate::{
    hw::mthca::{Chip, Mode, Mthca, QpRecords, QueueMemory},
    icm::{Hca, IcmFamily, Number},
    prelude::*,
    queue::{Entry, QpLayout},
    util::{Listed, Registry},
};
use core::fmt;
use prm::{cmd::cap, infinihost::QpContext, mad::NodeInfo};
use rdma::{
    attr::{DeviceAttr, DeviceCaps},
    context::Udata,
    mmap::MmapEntries,
    mr::Access,
    name::Provider,
};
use rhca_uapi::mthca as abi;

/// The only page that a process can map.
const MMAP_UAR: usize = 0;

static PROVIDER: Provider = Provider::matched_by_pci_id(c"mthca%d", abi::DRIVER_ID);

/// What the verbs must know of each of InfiniHost's two modes.
pub(crate) trait VerbsMode: Mode {
    const HAS_CHECKSUM_OFFLOAD: bool;
    /// See [`SrqVerbs::ROUNDS_USER_QUEUES`](super::verbs::srq::SrqVerbs::ROUNDS_USER_QUEUES).
    const ROUNDS_USER_QUEUES: bool;

    /// The pages of doorbell records that a process has shown the card.
    type RecordPages: Send + Sync;

    fn new_record_pages() -> Result<Self::RecordPages>;

    /// Takes the doorbell record `index`, which a process has in its page at `address`.
    fn user_record(
        hca: &Hca,
        user: &User<'_, Mthca<Self>>,
        address: u64,
        index: u32,
    ) -> Result<Self::RecordIndex>;

    /// The `hw_rev` label.
    fn revision(hca: &Hca, node: &NodeInfo) -> u32;

    /// The code of a rate that is `wanted` times 2.5 Gb/s, below a port's `full` rate.
    fn rate_code(wanted: u32, full: u32) -> u8;

    /// The rate of `code` in multiples of 2.5 Gb/s. `offered` has a bit for each code that the card has.
    fn rate_multiple(code: u8, full: u32, offered: u16) -> u32;

    /// The part of a QP's context that depends on the mode.
    fn own_qp_context(
        layout: &QpLayout,
        records: QpRecords<Self::RecordIndex>,
        sched_queue: u8,
    ) -> QpContext;

    /// See [`CqVerbs::flush_next_wqe`](super::verbs::cq::CqVerbs::flush_next_wqe).
    fn flush_next_wqe(cqe: &mut Entry, queue: &Buffer, offset: usize) -> Result<bool>;
}

pub(crate) struct Context<M: VerbsMode> {
    /// The PDs of the process's regions that start at address 0, by key. Only those can hold its queues.
    queue_regions: Arc<Registry<Number>>,
    // In teardown order.
    record_pages: M::RecordPages,
    uar: Number,
}

/// Takes the region `lkey` of a process's queue, which must be the process's own and in the domain `pd`.
/// `records` takes its doorbell records.
fn user_queue<M: VerbsMode, R>(
    user: &User<'_, Mthca<M>>,
    lkey: u32,
    pd: u32,
    records: impl FnOnce() -> Result<R>,
) -> Result<(QueueMemory<R>, UserQueue<Mthca<M>>)> {
    let owner = user.context.queue_regions.find(lkey);
    let queue = UserQueue {
        ring: owner.filter(|owner| owner.value == pd).ok_or(EINVAL)?,
        _records: user.context.clone(),
    };
    let (uar, records) = (user.context.uar.value, records()?);
    let memory = QueueMemory {
        lkey,
        pd,
        uar,
        records,
    };
    Ok((memory, queue))
}

impl<M: VerbsMode> DeviceVerbs for Mthca<M> {
    type Context = Arc<Context<M>>;
    /// The PD of the queue's region. If its number were used again, the queue could reach its next
    /// owner's regions.
    type UserRing = Arc<Number>;
    type UserRecords = Arc<Context<M>>;

    fn provider() -> &'static Provider {
        &PROVIDER
    }

    fn abi_version(&self) -> u32 {
        abi::VERSION
    }

    fn hca_type(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        out.write_str(match self.chip {
            Chip::Tavor => "MT23108",
            Chip::ArbelCompat => "MT25208 (MT23108 compat mode)",
            Chip::Arbel => "MT25208",
            Chip::Sinai => "MT25204",
        })
    }

    fn revision(&self, node: &NodeInfo) -> u32 {
        M::revision(self.hca(), node)
    }

    fn query_device(&self, attr: DeviceAttr, user: Option<Udata<'_>>) -> Result<DeviceAttr> {
        if let Some(data) = user {
            // The driver's part is empty in both directions.
            data.read_nothing()?;
            data.reply::<()>(|_| Ok(()))?;
        }
        let limits = &self.hca().limits;
        Ok(DeviceAttr {
            device_cap_flags: attr.device_cap_flags
                | DeviceCaps::PATH_MIGRATION.when(self.hca().limits.has(cap::APM))
                | DeviceCaps::RAW_MULTICAST.when(limits.has(cap::RAW_MULTICAST))
                | DeviceCaps::UD_IP_CSUM
                    .when(M::HAS_CHECKSUM_OFFLOAD && limits.has(cap::IPOIB_CSUM)),
            ..attr
        })
    }

    fn open_context(
        &self,
        uar: Number,
        data: Udata<'_>,
        pages: &mut MmapEntries<'_>,
    ) -> Result<Self::Context> {
        let plan = &self.hca().plan;
        pages.offer(MMAP_UAR, uar_page(&uar))?;
        data.reply::<abi::ContextResp>(|reply| {
            reply.mandatory(|r| &mut r.qp_tab_size, plan.qp.count)?;
            reply.mandatory(|r| &mut r.uarc_size, plan.uarc.entry_size)
        })?;
        let context = Context {
            queue_regions: Registry::new()?,
            record_pages: M::new_record_pages()?,
            uar,
        };
        Ok(Arc::new(context, GFP_KERNEL)?)
    }

    /// `ib_mthca` gives the UAR at any offset.
    fn mmap_offset(&self, _asked: usize) -> Result<usize> {
        Ok(MMAP_UAR)
    }
}

impl<M: VerbsMode> MrVerbs for Mthca<M> {
    const HAS_REREGISTRATION: bool = false;

    type FastPages = ();
    /// Its entry among the regions that can hold a queue, which are those at address 0.
    type RegionState = Option<KBox<Listed<Number>>>;

    fn check_reg_mr(data: Udata<'_>) -> Result {
        // Old providers pass nothing.
        match data.read_at_least::<abi::RegMr>(0)?.mr_attrs & !abi::MR_DMASYNC {
            0 => Ok(()),
            _ => Err(EOPNOTSUPP),
        }
    }

    fn region_state(
        context: &Self::Context,
        key: u32,
        iova: u64,
        pd: &Arc<Number>,
        _: Access,
    ) -> Result<Self::RegionState> {
        if iova != 0 {
            return Ok(None);
        }
        let listed = context.queue_regions.list(key, pd.clone())?;
        Ok(Some(KBox::new(listed, GFP_KERNEL)?))
    }
}

impl<M: VerbsMode> Verbs for Mthca<M> {}
