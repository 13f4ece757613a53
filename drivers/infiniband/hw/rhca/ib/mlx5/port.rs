// SPDX-License-Identifier: GPL-2.0

//! The port of an mlx5 function. It is queried in one of three ways, which the firmware decides.

use super::Mlx5Device;
use crate::{
    hw::{
        mlx5::{
            commands::{
                MadIfc, ModifyHcaVport, QueryGid, QueryHcaVport, QueryPkey, QueryVport,
                ReadRegister, WriteRegister,
            },
            Capabilities, Mlx5,
        },
        Family,
    },
    ib::ports::{PortAgent, Ports},
    prelude::*,
};
use prm::{
    checked::PortLimits,
    mad::{MadStatus, NodeInfo, PortInfo, Smp, SmpData, SubnetAttribute, DEFAULT_PKEY},
    mlx5::{self as hw, link_mode, InlineMode, Register},
};
use rdma::{
    attr::{PortAttr, PortChange, Speed},
    device::NodeDesc,
};

/// Each port of these cards is a PCI function.
pub(super) const PORT: u8 = 1;

// PortInfo's codes.
pub(super) const MTU_256: u8 = 1;
pub(super) const MTU_4096: u8 = 5;
const ONE_LANE: u8 = 1;
const TWO_LANES: u8 = 16;
const FOUR_LANES: u8 = 2;
const EIGHT_LANES: u8 = 4;
const TWELVE_LANES: u8 = 8;

/// In PortInfo's CapabilityMask.
const HAS_CAPABILITY_MASK2: u32 = 1 << 15;

/// The widths of an InfiniBand link, in the order of PTYS's bits.
const WIDTHS: [u8; 5] = [ONE_LANE, TWO_LANES, FOUR_LANES, EIGHT_LANES, TWELVE_LANES];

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

enum Method {
    /// InfiniBand: the subnet management agent is asked.
    Agent,
    /// InfiniBand with `ib_virt`: there are commands and registers.
    Vport,
    Ethernet,
}

fn method(caps: &Capabilities) -> Method {
    match (caps.is_infiniband(), caps.general.ib_virt) {
        (true, false) => Method::Agent,
        (true, true) => Method::Vport,
        (false, _) => Method::Ethernet,
    }
}

pub(super) fn limits(caps: &Capabilities) -> PortLimits {
    let (gids, pkeys) = match caps.is_infiniband() {
        true => (caps.limits.gids, caps.limits.pkeys),
        false => (0, 1),
    };
    PortLimits {
        gids,
        pkeys,
        mtu: MTU_4096,
        width: FOUR_LANES,
        vls: 0,
    }
}

/// Names entry `index` of a table of `port`, for the vport commands.
fn entry(hw: &Mlx5, port: u8, index: u16) -> hw::VportQuery {
    hw::VportQuery {
        port: hw.vport(port),
        index,
    }
}

fn query_vport(hw: &Mlx5, port: u8) -> Result<hw::HcaVportContext> {
    hw.engine().run(&QueryHcaVport {
        which: entry(hw, port, 0),
    })
}

fn read<L: Layout>(hw: &Mlx5, register: Register, which: L) -> Result<L> {
    hw.engine().run(&ReadRegister { register, which })
}

fn link_modes(hw: &Mlx5, port: u8, protocols: u8) -> Result<hw::PortSpeed> {
    read(
        hw,
        Register::PTYS,
        hw::PortSpeed {
            port,
            protocols,
            ..Default::default()
        },
    )
}

/// What the function says of itself when it starts.
pub(super) struct Node {
    pub(super) guid: u64,
    pub(super) system_image_guid: u64,
    /// The host may send subnet management packets.
    pub(super) has_smi: bool,
    /// On Ethernet, the card's code for the headers that a send must have inline.
    pub(super) min_inline: Option<u8>,
}

impl Node {
    pub(super) fn read(ports: &Ports<Mlx5>) -> Result<Self> {
        let hw = &*ports.hw;
        let infiniband = |guid, system_image_guid, has_smi| Self {
            guid,
            system_image_guid,
            has_smi,
            min_inline: None,
        };
        Ok(match method(&hw.caps) {
            Method::Agent => {
                let node = NodeInfo::decode(&ports.query(PORT, SubnetAttribute::NODE_INFO, 0)?);
                infiniband(node.node_guid, node.system_image_guid, true)
            }
            Method::Vport => {
                let vport = query_vport(hw, PORT)?;
                if vport.grh_required {
                    return Err(hw.card().fail("the port requires a GRH on every packet"));
                }
                infiniband(vport.node_guid, vport.system_image_guid, vport.has_smi)
            }
            Method::Ethernet => {
                let vport = hw.engine().run(&QueryVport {})?;
                let min_inline = match hw.caps.ethernet.inline_mode {
                    InlineMode::BY_VPORT => vport.min_inline_mode,
                    mode => (mode != InlineMode::NOT_REQUIRED).into(),
                };
                Self {
                    guid: vport.node_guid,
                    system_image_guid: vport.system_image_guid,
                    has_smi: false,
                    min_inline: Some(min_inline),
                }
            }
        })
    }
}

impl PortAgent for Mlx5 {
    type PortState = ();

    fn new_port_state() {}

    fn query_agent(&self, port: u8, attribute: SubnetAttribute, modifier: u32) -> Result<SmpData> {
        let command = MadIfc {
            port,
            mad: &Smp::get(attribute, modifier).encode(),
            ignore: hw::MAD_IGNORE_MKEY | hw::MAD_IGNORE_BKEY,
        };
        let reply = Smp::decode(&self.engine().run(&command)?.0);
        (reply.header.status == MadStatus::OK)
            .then_some(reply.data)
            .ok_or(EIO)
    }

    fn speed(ports: &Ports<Self>, port: u8, info: &PortInfo) -> Result<Speed> {
        ports.extended_speed(port, info)
    }
}

/// PortInfo's code for an MTU of so many `bytes`.
fn mtu_code(bytes: u16) -> u8 {
    let doublings = (bytes / 256).checked_ilog2().unwrap_or(0) as u8;
    (MTU_256 + doublings).min(MTU_4096)
}

/// `base` has what does not change.
fn vport_attributes(hw: &Mlx5, port: u8, base: PortAttr) -> Result<PortAttr> {
    let vport = query_vport(hw, port)?;
    let link = link_modes(hw, port, hw::PROTOCOL_INFINIBAND)?;
    let mtu = read(
        hw,
        Register::PMTU,
        hw::PortMtu {
            port,
            ..Default::default()
        },
    )?;
    let lanes = read(
        hw,
        Register::PVLC,
        hw::PortLanes {
            port,
            ..Default::default()
        },
    )?;
    let width = WIDTHS.get(link.ib_width.trailing_zeros() as usize);
    Ok(PortAttr {
        state: vport.vport_state,
        phys_state: vport.physical_state,
        max_mtu: mtu_code(mtu.max),
        active_mtu: mtu_code(mtu.operational),
        port_cap_flags: vport.capabilities,
        port_cap_flags2: if vport.capabilities & HAS_CAPABILITY_MASK2 != 0 {
            vport.capabilities2 as u16
        } else {
            0
        },
        bad_pkey_cntr: vport.pkey_violations,
        qkey_viol_cntr: vport.qkey_violations,
        lid: vport.lid,
        lmc: vport.lmc,
        sm_lid: vport.sm_lid,
        sm_sl: vport.sm_sl,
        // The register counts 1, 2, 4, 8 or 15 lanes, and PortInfo numbers those.
        max_vl_num: (lanes.supported.next_power_of_two().ilog2() + 1) as u8,
        subnet_timeout: vport.subnet_timeout,
        init_type_reply: vport.init_type_reply,
        active_width: width.copied().unwrap_or(FOUR_LANES),
        active_speed: link.ib_speed.try_into().map_or(Speed::SDR, Speed),
        ..base
    })
}

/// No network device brings the port up.
fn ethernet_attributes(hw: &Mlx5, port: u8, base: PortAttr) -> Result<PortAttr> {
    let active = match hw.state().is_stopped() {
        true => 0,
        false => link_modes(hw, port, hw::PROTOCOL_ETHERNET)?.active,
    };
    let rate = RATES.into_iter().find(|rate| rate.0 & active != 0);
    let (_, active_width, active_speed) = rate.unwrap_or((0, FOUR_LANES, Speed::QDR));
    Ok(PortAttr {
        max_mtu: MTU_4096,
        active_mtu: 0,
        active_width,
        active_speed,
        ..base
    })
}

impl Mlx5Device {
    pub(super) fn port_attributes(&self, port: u8) -> Result<PortAttr> {
        let (hw, limits) = (&*self.hw, self.ports.get(port)?.limits);
        let base = PortAttr {
            gid_tbl_len: limits.gids,
            pkey_tbl_len: limits.pkeys,
            // The field has five bits.
            max_msg_sz: 1 << hw.caps.general.log_max_message,
            ..PortAttr::disabled()
        };
        match method(&hw.caps) {
            Method::Agent => self.ports.attributes(port),
            // An error would make a monitor drop the other cards' readings too.
            Method::Vport if hw.state().is_stopped() => Ok(base),
            Method::Vport => vport_attributes(hw, port, base),
            Method::Ethernet => ethernet_attributes(hw, port, base),
        }
    }

    pub(super) fn description(&self) -> Result<NodeDesc> {
        match method(&self.hw.caps) {
            Method::Agent => self.ports.query(PORT, SubnetAttribute::NODE_DESCRIPTION, 0),
            _ => Ok(read(
                &self.hw,
                Register::NODE_DESCRIPTION,
                hw::NodeDescription::default(),
            )?
            .text),
        }
    }

    pub(super) fn gid(&self, port: u8, index: u16) -> Result<[u8; 16]> {
        let which = entry(&self.hw, port, index);
        match method(&self.hw.caps) {
            Method::Agent => self.ports.gid(port, index),
            Method::Vport => Ok(self.hw.engine().run(&QueryGid { which })?.encode()),
            Method::Ethernet => Err(EOPNOTSUPP),
        }
    }

    pub(super) fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        let which = entry(&self.hw, port, index);
        match method(&self.hw.caps) {
            Method::Agent => self.ports.pkey(port, index),
            Method::Vport => Ok(self.hw.engine().run(&QueryPkey { which })?.pkey),
            Method::Ethernet => Ok(DEFAULT_PKEY),
        }
    }

    /// Changes the bits of PortInfo's CapabilityMask that say which agents the host runs.
    pub(super) fn change_capabilities(&self, port: u8, change: &PortChange) -> Result {
        let (hw, _guard) = (&*self.hw, self.port_change.lock());
        match method(&hw.caps) {
            Method::Agent => {
                let old = self.ports.port_info(port)?.capability_mask;
                let capabilities = (old | change.set_caps) & !change.clear_caps;
                let command = WriteRegister {
                    register: Register::PCAP,
                    contents: hw::PortCapabilities { port, capabilities },
                };
                hw.engine().run(&command).map(drop)
            }
            Method::Vport => {
                let selected = change.set_caps | change.clear_caps;
                if selected & !query_vport(hw, port)?.capabilities_select != 0 {
                    return Err(EINVAL);
                }
                let change = hw::HcaVportContext {
                    capabilities: change.set_caps | !change.clear_caps,
                    capabilities_select: selected,
                    ..Default::default()
                };
                let which = entry(hw, port, 0);
                hw.engine().run(&ModifyHcaVport { which, change }).map(drop)
            }
            // The CM sets its bit on every port.
            Method::Ethernet => Ok(()),
        }
    }
}
