// SPDX-License-Identifier: GPL-2.0

//! The attributes of an mlx5 device, and the operations that every device has.

use super::{context::Context, Mlx5Device};
use crate::{
    hw::{
        mlx5::{commands::WriteRegister, Capabilities},
        Family,
    },
    prelude::*,
    queue::{CONTROL_SIZE, WQE_UNIT},
};
use core::fmt;
use prm::{
    checked::{printable, Version},
    mlx5::{self as hw, Register},
    wqe::RemoteSegment,
};
use rdma::{
    attr::{
        AtomicCap, DeviceAttr, DeviceCaps, Guid, KernelCaps, Moderation, PortAttr, PortChange,
        RawPacketCaps,
    },
    context::Udata,
    device::{Driver, Label, NodeDesc, Protocol},
    mmap::MmapEntries,
};
use rhca_uapi::mlx5 as abi;

/// A CQE has 63 bits of the clock.
const TIMESTAMP_MASK: u64 = u64::MAX >> 1;
/// A CQ's context has twelve bits for its period.
const MAX_CQ_PERIOD: u16 = 0xfff;
/// The longest WQE of an RDMA read.
const MAX_READ_WQE_SIZE: u32 = 512;
/// The room that libmlx5 leaves for each send of an RC QP with one gather entry.
const USUAL_WQE_SIZE: u32 = 256;

/// The entries in the gather list of an RDMA write or read whose WQE has `size` bytes.
fn gather_entries(size: u32) -> u32 {
    size.saturating_sub(CONTROL_SIZE + RemoteSegment::SIZE as u32) / WQE_UNIT
}

pub(super) fn max_send_sge(caps: &Capabilities) -> u32 {
    gather_entries(caps.limits.send_wqe_size.min(MAX_READ_WQE_SIZE))
}

pub(super) fn max_recv_sge(caps: &Capabilities) -> u32 {
    caps.limits.receive_wqe_size / WQE_UNIT
}

/// An SRQ's WQE has one segment before its scatter list.
pub(super) fn max_srq_sge(caps: &Capabilities) -> u32 {
    max_recv_sge(caps).saturating_sub(1)
}

/// Adds to `attr` what only a device with an InfiniBand port has.
fn infiniband_attributes(caps: &Capabilities, attr: DeviceAttr) -> DeviceAttr {
    let (general, limits) = (&caps.general, &caps.limits);
    let windows = DeviceCaps::MEM_WINDOW | DeviceCaps::MEM_WINDOW_2B;
    let largest = |count: u32| count.min(i32::MAX as u32);
    DeviceAttr {
        device_cap_flags: attr.device_cap_flags
            | DeviceCaps::PORT_ACTIVE_EVENT
            | DeviceCaps::RNR_NAK
            | DeviceCaps::BAD_PKEY_COUNTER.when(general.bad_pkey_counter)
            | DeviceCaps::BAD_QKEY_COUNTER.when(general.bad_qkey_counter)
            | DeviceCaps::PATH_MIGRATION.when(general.apm)
            | DeviceCaps::XRC.when(general.xrc)
            | DeviceCaps::UD_IP_CSUM.when(general.ipoib_offloads)
            | DeviceCaps::MEM_MGT_EXTENSIONS.when(!general.fixed_entity_size)
            | windows.when(general.memory_windows),
        kernel_cap_flags: KernelCaps::UD_TSO.when(general.ipoib_offloads)
            | KernelCaps::BLOCK_MULTICAST_LOOPBACK.when(general.block_multicast_loopback),

        max_sge_rd: gather_entries(MAX_READ_WQE_SIZE),
        max_ah: i32::MAX as u32,
        max_qp_rd_atom: limits.max_responder,
        max_res_rd_atom: largest(limits.max_responder * limits.qps),
        max_qp_init_rd_atom: limits.max_requester,
        atomic_cap: AtomicCap::HCA.when(caps.has_atomics()),
        max_mw: u32::from(general.memory_windows) * limits.mkeys,
        max_mcast_grp: limits.groups,
        max_mcast_qp_attach: general.max_qps_per_group,
        max_total_mcast_qp_attach: largest(limits.groups.saturating_mul(general.max_qps_per_group)),
        max_srq: limits.srqs,
        max_srq_wr: limits.srq_size - 1,
        max_srq_sge: max_srq_sge(caps),
        max_fast_reg_page_list_len: limits.fast_pages,
        max_pkeys: limits.pkeys,
        local_ca_ack_delay: general.local_ca_ack_delay,
        ..attr
    }
}

/// The same for an Ethernet port.
fn ethernet_attributes(caps: &Capabilities, attr: DeviceAttr) -> DeviceAttr {
    let has_checksums = caps.ethernet.csum_cap;
    DeviceAttr {
        device_cap_flags: attr.device_cap_flags | DeviceCaps::RAW_IP_CSUM.when(has_checksums),
        raw_packet_caps: RawPacketCaps::IP_CSUM.when(has_checksums),
        max_pkeys: 1,
        ..attr
    }
}

fn software_parsing(caps: &hw::EthernetCaps) -> abi::SwParsingCaps {
    if !caps.swp {
        return abi::SwParsingCaps::default();
    }
    abi::SwParsingCaps {
        sw_parsing_offloads: abi::SW_PARSING
            | (u32::from(caps.swp_csum) * abi::SW_PARSING_CSUM)
            | (u32::from(caps.swp_lso) * abi::SW_PARSING_LSO),
        supported_qpts: abi::RAW_PACKET_QPS,
    }
}

fn segmentation(caps: &hw::EthernetCaps) -> abi::TsoCaps {
    match caps.max_lso_cap {
        0 => abi::TsoCaps::default(),
        // The field has five bits.
        log => abi::TsoCaps {
            max_tso: 1 << log,
            supported_qpts: abi::RAW_PACKET_QPS,
        },
    }
}

fn extended_reply(caps: &Capabilities, data: Udata<'_>) -> Result {
    // The request has no member yet, so all of it must be zero.
    data.read_nothing()?;
    if data.output_len() == 0 {
        return Ok(());
    }
    let ethernet = match caps.is_infiniband() {
        true => hw::EthernetCaps::default(),
        false => caps.ethernet,
    };
    data.reply::<abi::QueryDeviceResp>(|reply| {
        reply.optional(|r| &mut r.tso_caps, segmentation(&ethernet));
        reply.optional(|r| &mut r.rss_caps, Default::default());
        reply.optional(|r| &mut r.cqe_comp_caps, Default::default());
        reply.optional(|r| &mut r.packet_pacing_caps, Default::default());
        reply.optional(|r| &mut r.mlx5_ib_support_multi_pkt_send_wqes, 0);
        reply.optional(|r| &mut r.flags, 0);
        reply.optional(|r| &mut r.sw_parsing_caps, software_parsing(&ethernet));
        reply.response_length(|r| &mut r.response_length)
    })
}

impl Driver for Mlx5Device {
    type Context = Context;

    fn query_device(&self, user: Option<Udata<'_>>) -> Result<DeviceAttr> {
        let (caps, pci) = (&self.hw.caps, self.hw.card().function.pci());
        user.map_or(Ok(()), |data| extended_reply(caps, data))?;

        let (limits, khz) = (&caps.limits, caps.general.clock_khz);
        let moderation = Moderation {
            count: u16::MAX,
            period: MAX_CQ_PERIOD,
        };
        let attr = DeviceAttr {
            fw_ver: self.hw.version.into(),
            sys_image_guid: Guid(self.node.system_image_guid),
            vendor_id: self.hw.adapter.vendor_id,
            vendor_part_id: pci.device_id().into(),
            hw_ver: pci.revision_id().into(),
            device_cap_flags: DeviceCaps::SYS_IMAGE_GUID,
            max_mr_size: u64::MAX,
            page_size_cap: !u64::from(limits.min_page_size - 1),
            max_qp: limits.qps,
            max_qp_wr: (limits.queue_size << hw::LOG_BLOCK_SIZE) / USUAL_WQE_SIZE,
            max_send_sge: max_send_sge(caps),
            // A process is told only the lower of the two, so this is needed with no receive queue too.
            max_recv_sge: max_recv_sge(caps),
            max_cq: limits.cqs,
            max_cqe: limits.max_cqes,
            max_mr: limits.mkeys,
            max_pd: limits.pds,
            timestamp_mask: if khz == 0 { 0 } else { TIMESTAMP_MASK },
            hca_core_clock: khz.into(),
            cq_caps: if caps.general.cq_moderation {
                moderation
            } else {
                Moderation::default()
            },
            ..Default::default()
        };
        Ok(match caps.is_infiniband() {
            true => infiniband_attributes(caps, attr),
            false => ethernet_attributes(caps, attr),
        })
    }

    fn protocol(&self, _port: u8) -> Protocol {
        match self.hw.caps.is_infiniband() {
            true => Protocol::InfiniBand,
            false => Protocol::RawEthernet,
        }
    }

    fn query_port(&self, port: u8) -> Result<PortAttr> {
        self.port_attributes(port)
    }

    fn query_gid(&self, port: u8, index: u16) -> Result<[u8; 16]> {
        self.gid(port, index)
    }

    fn query_pkey(&self, port: u8, index: u16) -> Result<u16> {
        self.pkey(port, index)
    }

    fn modify_port(&self, port: u8, change: PortChange) -> Result {
        self.change_capabilities(port, &change)
    }

    /// The firmware's agent answers with it from then on.
    fn set_node_desc(&self, &text: &NodeDesc) -> Result {
        let command = WriteRegister {
            register: Register::NODE_DESCRIPTION,
            contents: hw::NodeDescription { text },
        };
        self.hw.engine().run(&command).map(drop)
    }

    fn label(&self, label: Label, out: &mut dyn fmt::Write) -> fmt::Result {
        let (pci, Version(major, minor, subminor)) =
            (self.hw.card().function.pci(), self.hw.version);
        match label {
            Label::FwVer => write!(out, "{major}.{minor}.{subminor:04}"),
            Label::HcaType => write!(out, "MT{}", pci.device_id()),
            Label::HwRev => write!(out, "{:x}", pci.revision_id()),
            Label::BoardId => {
                printable(&self.hw.adapter.board_id).try_for_each(|letter| out.write_char(letter))
            }
        }
    }

    fn alloc_context(&self, data: Udata<'_>, pages: &mut MmapEntries<'_>) -> Result<Context> {
        Context::open(self, data, pages)
    }

    fn mmap_offset(&self, asked: usize) -> Result<usize> {
        match self.hw.state().is_stopped() {
            true => Err(EIO),
            false => Context::mmap_offset(self, asked),
        }
    }
}
