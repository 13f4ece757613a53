// SPDX-License-Identifier: GPL-2.0

//! The InfiniBand device of an mlx5 card, as libmlx5 expects it. It has no verb that makes an object.

mod counters;

use super::{events::DeviceEvents, IbFamily};
use crate::{
    hw::{
        mlx5::{commands::QuerySpeed, Mlx5},
        Family,
    },
    pci::REGISTER_BAR,
    prelude::*,
};
use core::fmt;
use prm::{
    checked::{printable, Version},
    mlx5::{self as hw, link_mode, EthernetCaps},
};
use rdma::{
    attr::{DeviceAttr, DeviceCaps, Guid, PortAttr, Speed},
    context::Udata,
    device::{Builder, Driver, Identity, Label, LinkLayer},
    mmap::{IoPage, MapMode, MmapEntries},
    name::Provider,
};
use rhca_uapi::mlx5 as abi;

/// A CQE has 63 bits of the clock.
const TIMESTAMP_MASK: u64 = u64::MAX >> 1;
/// A larger page would show processes more than the clock.
const MAY_MAP_CLOCK: bool = PAGE_SIZE == 1 << hw::PAGE_SHIFT;

// PortInfo's codes.
const MTU_4096: u8 = 5;
const ONE_LANE: u8 = 1;
const FOUR_LANES: u8 = 2;

/// Each Ethernet rate as an InfiniBand width and speed.
const RATES: [(u32, u8, Speed); 7] = [
    (link_mode::GBPS_1, ONE_LANE, Speed::SDR),
    (link_mode::GBPS_10, ONE_LANE, Speed::QDR),
    (link_mode::GBPS_25, ONE_LANE, Speed::EDR),
    (link_mode::GBPS_40, FOUR_LANES, Speed::QDR),
    (link_mode::GBPS_50, ONE_LANE, Speed::HDR),
    (link_mode::GBPS_56, FOUR_LANES, Speed::FDR),
    (link_mode::GBPS_100, FOUR_LANES, Speed::EDR),
];

static PROVIDER: Provider = Provider::new(c"mlx5_%d", abi::DRIVER_ID);

/// What the core calls.
pub(crate) struct Mlx5Device {
    hw: Arc<Mlx5>,
}

impl IbFamily for Mlx5 {
    type Device = Mlx5Device;

    fn new_device(
        hw: &Arc<Self>,
        (): &(),
        _: &Arc<DeviceEvents>,
    ) -> Result<(Identity, Mlx5Device)> {
        let identity = Identity {
            provider: &PROVIDER,
            abi_version: abi::VERSION,
            node_guid: Guid(hw.vport.node_guid),
            node_desc: hw.description.text,
            // Each port of these cards is a PCI function.
            ports: 1,
            comp_vectors: 0,
            local_dma_lkey: 0,
        };
        Ok((identity, Mlx5Device { hw: hw.clone() }))
    }

    fn install_verbs(&self, mut builder: Builder<Mlx5Device>) -> Builder<Mlx5Device> {
        if self.general.vport_counters {
            builder = builder.agents();
        }
        builder.counters(false, self.counter_set.is_some())
    }

    fn announce(&self, name: &dyn fmt::Display) {
        let (card, version) = (self.engine().card(), self.version);
        card.info(format_args!("{name}: firmware {version}; queries only"));
    }
}

fn software_parsing(caps: &EthernetCaps) -> abi::SwParsingCaps {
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

fn extended_reply(hw: &Mlx5, data: Udata<'_>) -> Result {
    // The request has no member yet, so all of it must be zero.
    data.read::<()>()?;
    if data.output_len() == 0 {
        return Ok(());
    }
    data.reply::<abi::QueryDeviceResp>(|reply| {
        reply.optional(|r| &mut r.tso_caps, Default::default());
        reply.optional(|r| &mut r.rss_caps, Default::default());
        reply.optional(|r| &mut r.cqe_comp_caps, Default::default());
        reply.optional(|r| &mut r.packet_pacing_caps, Default::default());
        reply.optional(|r| &mut r.mlx5_ib_support_multi_pkt_send_wqes, 0);
        reply.optional(|r| &mut r.flags, 0);
        reply.optional(|r| &mut r.sw_parsing_caps, software_parsing(&hw.ethernet));
        reply.response_length(|r| &mut r.response_length)
    })
}

impl Driver for Mlx5Device {
    type Context = ();

    fn query_device(&self, user: Option<Udata<'_>>) -> Result<DeviceAttr> {
        user.map_or(Ok(()), |data| extended_reply(&self.hw, data))?;
        let pci = self.hw.engine().card().function.pci();
        let khz = self.hw.general.clock_khz;
        Ok(DeviceAttr {
            fw_ver: self.hw.version.into(),
            sys_image_guid: Guid(self.hw.vport.system_image_guid),
            vendor_id: self.hw.adapter.vendor_id,
            vendor_part_id: pci.device_id().into(),
            hw_ver: pci.revision_id().into(),
            device_cap_flags: DeviceCaps::SYS_IMAGE_GUID,
            max_pkeys: 1,
            timestamp_mask: if khz == 0 { 0 } else { TIMESTAMP_MASK },
            hca_core_clock: khz.into(),
            ..Default::default()
        })
    }

    fn link_layer(&self, _port: u8) -> LinkLayer {
        LinkLayer::Ethernet
    }

    /// No network device brings the port up.
    fn query_port(&self, port: u8) -> Result<PortAttr> {
        let active = match self.hw.engine().state.is_stopped() {
            true => 0,
            false => self.hw.engine().run(&QuerySpeed { port })?.active,
        };
        let rate = RATES.into_iter().find(|rate| rate.0 & active != 0);
        let (_, active_width, active_speed) = rate.unwrap_or((0, FOUR_LANES, Speed::QDR));
        Ok(PortAttr {
            max_mtu: MTU_4096,
            active_mtu: 0,
            pkey_tbl_len: 1,
            max_msg_sz: 1u32
                .checked_shl(self.hw.general.log_max_message.into())
                .ok_or(EIO)?,
            active_width,
            active_speed,
            ..PortAttr::disabled()
        })
    }

    fn query_pkey(&self, _port: u8, _index: u16) -> Result<u16> {
        Ok(prm::mad::DEFAULT_PKEY)
    }

    fn label(&self, label: Label, out: &mut dyn fmt::Write) -> fmt::Result {
        let (pci, Version(major, minor, subminor)) =
            (self.hw.engine().card().function.pci(), self.hw.version);
        match label {
            Label::FwVer => write!(out, "{major}.{minor}.{subminor:04}"),
            Label::HcaType => write!(out, "MT{}", pci.device_id()),
            Label::HwRev => write!(out, "{:x}", pci.revision_id()),
            Label::BoardId => {
                printable(&self.hw.adapter.board_id).try_for_each(|letter| out.write_char(letter))
            }
        }
    }

    /// The context has no UAR, and its limits on queues are 0.
    fn alloc_context(&self, data: Udata<'_>, pages: &mut MmapEntries<'_>) -> Result {
        let request: abi::ContextReq = data.read_at_least(abi::MIN_CONTEXT_REQ)?;
        // libmlx5 asks for DEVX, and then again without.
        if request.flags != 0 || request.comp_mask != 0 {
            return Err(EOPNOTSUPP);
        }
        if MAY_MAP_CLOCK {
            let clock = IoPage {
                bar: REGISTER_BAR,
                offset: hw::CLOCK as u64,
                mode: MapMode::ReadOnly,
            };
            pages.offer(abi::MMAP_CLOCK, clock)?;
        }
        data.reply::<abi::ContextResp>(|reply| {
            let offset = (hw::CLOCK % PAGE_SIZE) as u64;
            let has_clock = reply.optional(|r| &mut r.hca_core_clock_offset, offset);
            let mask = u32::from(has_clock && MAY_MAP_CLOCK) * abi::RESP_CORE_CLOCK_OFFSET;
            reply.mandatory(|r| &mut r.cache_line_size, kext::system::cache_line_size())?;
            reply.mandatory(|r| &mut r.num_ports, 1)?;
            reply.optional(|r| &mut r.comp_mask, mask);
            reply.optional(|r| &mut r.cmds_supp_uhw, abi::UHW_QUERY_DEVICE);
            reply.response_length(|r| &mut r.response_length)
        })
    }

    fn mmap_offset(&self, asked: usize) -> Result<usize> {
        match asked {
            _ if self.hw.engine().state.is_stopped() => Err(EIO),
            abi::MMAP_CLOCK if MAY_MAP_CLOCK => Ok(asked),
            _ => Err(EOPNOTSUPP),
        }
    }
}
