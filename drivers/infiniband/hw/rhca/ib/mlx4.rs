// SPDX-License-Identifier: GPL-2.0

//! ConnectX's part of the InfiniBand device, as libmlx4 expects it. This file has its attributes, and
//! what a process may map.

mod context;
mod counters;
mod cq;
mod mr;
mod port;
mod qp;
mod qp_context;
mod roce;
mod send;

use super::{
    pinned::UserPages,
    record_pages::{RecordPages, UserRecord},
    verbs::{uar_page, DeviceVerbs, IbDevice, PortVerbs, Verbs},
};
use crate::{
    hw::mlx4::{commands::SetNode, Mlx4, SHORT_STRIDE},
    icm::{CqOps, IcmFamily, Number},
    prelude::*,
    queue::{CONTROL_SIZE, WQE_UNIT},
};
use context::Context;
use core::fmt;
use prm::{checked::Location, cmd::cap, connectx::bmme, wqe::RemoteSegment};
use rdma::{
    attr::{DeviceAttr, DeviceCaps, KernelCaps, Moderation},
    context::Udata,
    device::{Builder, NodeDesc},
    mmap::{IoPage, MapMode, MmapEntries},
    name::Provider,
};
use rhca_uapi::mlx4 as abi;

/// A CQE has 48 bits of the clock.
const TIMESTAMP_MASK: u64 = (1 << 48) - 1;
/// The longest WQE of an RDMA read.
const MAX_READ_WQE_SIZE: u32 = 512;
const MAX_READ_SGE: u32 =
    (MAX_READ_WQE_SIZE - CONTROL_SIZE - RemoteSegment::SIZE as u32) / WQE_UNIT;
/// What the specification calls the memory management extensions.
const EXTENSIONS: u32 = bmme::LOCAL_INVALIDATE | bmme::REMOTE_INVALIDATE | bmme::FAST_REGISTER;
/// The first revision of the chip has no LSO.
const REVISION_A0: u32 = 0xa0;

static PROVIDER: Provider = Provider::new(c"mlx4_%d", abi::DRIVER_ID);

/// The clock, if processes may read it. On some cards that would hang the card.
fn mappable_clock(hw: &Mlx4) -> Option<Location> {
    hw.clock.filter(|_| hw.features.may_map_clock)
}

/// The same, if its rate is known too.
fn user_clock(hw: &Mlx4) -> Option<Location> {
    mappable_clock(hw).filter(|_| hw.clock_khz() != 0)
}

fn extended_reply(hw: &Mlx4, data: Udata<'_>) -> Result {
    if data.input_len() > 0 {
        let request: abi::QueryDevice = data.read()?;
        if request.comp_mask != 0 || request.reserved != 0 {
            return Err(EINVAL);
        }
    }
    if data.output_len() == 0 {
        return Ok(());
    }
    data.reply::<abi::QueryDeviceResp>(|reply| {
        let clock = user_clock(hw).map(|clock| clock.offset % PAGE_SIZE as u64);
        let has_clock =
            reply.optional(|r| &mut r.hca_core_clock_offset, clock.unwrap_or(0)) && clock.is_some();
        reply.optional(|r| &mut r.max_inl_recv_sz, hw.features.max_inline_receive);
        reply.optional(|r| &mut r.rss_caps, Default::default());
        reply.optional(|r| &mut r.tso_caps, roce::tso_caps(hw));
        let mask = u32::from(has_clock) * abi::RESP_CORE_CLOCK_OFFSET;
        reply.mandatory(|r| &mut r.comp_mask, mask)?;
        reply.response_length(|r| &mut r.response_length)
    })
}

fn context_reply(hw: &Mlx4, data: Udata<'_>) -> Result {
    let (qp_tab_size, blueflame) = (hw.hca().plan.qp.count, hw.features.blueflame);
    if hw.abi_version() == abi::VERSION_NO_DEV_CAPS {
        let whole = abi::ContextRespV3 {
            qp_tab_size,
            bf_reg_size: blueflame.size,
            bf_regs_per_page: blueflame.per_page,
        };
        return data.reply(|reply| reply.mandatory(|r| r, whole));
    }
    let whole = abi::ContextResp {
        dev_caps: abi::DEV_CAP_LARGE_CQE,
        qp_tab_size,
        bf_reg_size: blueflame.size,
        bf_regs_per_page: blueflame.per_page,
        cqe_size: hw.cqe_stride().try_into()?,
    };
    data.reply(|reply| reply.mandatory(|r| r, whole))
}

impl DeviceVerbs for Mlx4 {
    type Context = Context;
    type UserRing = UserPages;
    type UserRecords = Option<UserRecord>;

    fn provider() -> &'static Provider {
        &PROVIDER
    }

    fn abi_version(&self) -> u32 {
        match self.cqe_stride() {
            SHORT_STRIDE => abi::VERSION_NO_DEV_CAPS,
            _ => abi::VERSION,
        }
    }

    fn local_dma_lkey(&self) -> u32 {
        self.features.reserved_lkey
    }

    fn hca_type(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        write!(out, "MT{}", self.hca().card().function.pci().device_id())
    }

    fn query_device(&self, attr: DeviceAttr, user: Option<Udata<'_>>) -> Result<DeviceAttr> {
        user.map_or(Ok(()), |data| extended_reply(self, data))?;
        let (hca, clock_khz) = (self.hca(), self.clock_khz());
        let (limits, features) = (&hca.limits, &self.features);
        let type_2 = match features.has_memory(bmme::WINDOW_TYPE_2B) {
            true => DeviceCaps::MEM_WINDOW_2B,
            false => DeviceCaps::MEM_WINDOW_2A,
        };
        let has_infiniband = self.ports().any(|(_, port)| !port.is_ethernet());
        let has_lso = features.log_max_lso != 0
            && limits.has(cap::BIG_LSO_HEADER)
            && attr.hw_ver != REVISION_A0;
        Ok(DeviceAttr {
            device_cap_flags: attr.device_cap_flags
                | DeviceCaps::PATH_MIGRATION.when(limits.has(cap::APM) && has_infiniband)
                | DeviceCaps::RAW_IP_CSUM.when(self.has_ethernet_port())
                | DeviceCaps::UD_IP_CSUM.when(limits.has(cap::IPOIB_CSUM))
                | DeviceCaps::XRC.when(limits.has(cap::XRC))
                | DeviceCaps::MEM_WINDOW.when(limits.has(cap::MEMORY_WINDOW))
                | type_2.when(features.has_memory(bmme::WINDOW_TYPE_2))
                | DeviceCaps::MEM_MGT_EXTENSIONS.when(features.has_memory(EXTENSIONS)),
            kernel_cap_flags: KernelCaps::BLOCK_MULTICAST_LOOPBACK
                | KernelCaps::UD_TSO.when(has_lso)
                | KernelCaps::LOCAL_DMA_LKEY.when(features.has_memory(bmme::RESERVED_LKEY)),
            vendor_part_id: hca.card().function.pci().device_id().into(),
            max_sge_rd: limits.max_sge.min(MAX_READ_SGE),
            max_ah: i32::MAX as u32,
            masked_atomic_cap: attr.atomic_cap,
            max_fast_reg_page_list_len: mr::MAX_FAST_PAGES,
            timestamp_mask: if clock_khz == 0 { 0 } else { TIMESTAMP_MASK },
            hca_core_clock: clock_khz.into(),
            cq_caps: Moderation {
                count: u16::MAX,
                period: u16::MAX,
            },
            ..attr
        })
    }

    fn open_context(
        &self,
        uar: Number,
        data: Udata<'_>,
        pages: &mut MmapEntries<'_>,
    ) -> Result<Context> {
        let (limits, doorbells) = (&self.hca().limits, uar_page(&uar));
        pages.offer(abi::MMAP_UAR, doorbells)?;
        if self.features.blueflame.size != 0 {
            // The BlueFlame pages follow the UARs, in the same order.
            let blueflame = IoPage {
                offset: doorbells.offset + u64::from(limits.uars.max) * PAGE_SIZE as u64,
                mode: MapMode::WriteCombining,
                ..doorbells
            };
            pages.offer(abi::MMAP_BLUEFLAME, blueflame)?;
        }
        if let Some(Location { bar, offset }) = mappable_clock(self) {
            let mode = MapMode::ReadOnly;
            pages.offer(abi::MMAP_CLOCK, IoPage { bar, offset, mode })?;
        }
        context_reply(self, data)?;
        let records = RecordPages::new()?;
        Ok(Context { records, uar })
    }

    fn mmap_offset(&self, asked: usize) -> Result<usize> {
        match asked {
            abi::MMAP_CLOCK if user_clock(self).is_none() => Err(EOPNOTSUPP),
            _ => Ok(asked),
        }
    }

    /// The firmware then sends a trap. Old firmware lacks the command, and only the trap is lost.
    fn describe_node(&self, description: &NodeDesc) {
        let _ = self.hca().engine.try_run(&SetNode { description });
    }
}

impl Verbs for Mlx4 {
    fn install_extras(&self, builder: Builder<IbDevice<Self>>) -> Builder<IbDevice<Self>> {
        let (limits, features) = (&self.hca().limits, &self.features);
        builder
            .counters(true, features.has_port_counters)
            .xrc(limits.has(cap::XRC))
            .roce(self.has_ethernet_port() && self.ethernet_protocol().is_roce())
            .reregistration(true)
            .fast_registration(features.has_memory(bmme::FAST_REGISTER))
            .windows(limits.has(cap::MEMORY_WINDOW) || features.has_memory(bmme::WINDOW_TYPE_2))
    }

    fn after_registration(&self) -> Result {
        roce::set_udp_port(self)
    }
}
