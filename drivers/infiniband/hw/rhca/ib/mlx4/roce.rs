// SPDX-License-Identifier: GPL-2.0

//! ConnectX's Ethernet ports, as the verbs see them: their attributes, GIDs and counters, and the parts
//! of a path and of an address vector that RoCE has.

use crate::{
    hw::mlx4::{
        commands::{QueryCounterSet, QueryPort, SetConfig},
        tables::{mac_number, Held},
        Mlx4,
    },
    ib::{counters::WORD, ports::Ports, qp_state::Transition, verbs::IbDevice},
    icm::IcmFamily,
    prelude::*,
};
use core::net::Ipv6Addr;
use kext::netdev::Handle;
use prm::{
    cmd::Opcode,
    connectx::{self as hw, EthernetSpeed, QpPath},
    mad::PortCountersExtended,
    qp::AddressVector,
    wqe::DatagramSegment,
};
use rdma::{
    ah::AhAttr,
    attr::{PortAttr, Speed},
    qp_attr::QpType,
    roce::{self, EthernetRoute, Framing, Gid, Roce, PRIORITY_SHIFT},
};
use rhca_uapi::mlx4 as abi;

// PortInfo's codes for the widths of a link.
const WIDTH_1X: u8 = 1;
const WIDTH_4X: u8 = 2;
/// PortInfo's code for two VLs, which `mlx4_ib` reports.
const TWO_VLS: u8 = 2;
/// An SL has the Ethernet priority in its low bits.
const PRIORITY_MASK: u8 = 7;

const VLAN_ID_MASK: u16 = 0xfff;
/// What a datagram segment has for the tag of a packet with none.
const NO_TAG: u16 = 0xffff;

pub(super) fn port_attributes(hw: &Mlx4, port: u8, netdev: &Handle) -> Result<PortAttr> {
    let hca = hw.hca();
    // An error would make a monitor drop the other cards' readings too.
    let (attr, speed) = match hca.state().is_stopped() {
        true => (PortAttr::disabled(), EthernetSpeed::OTHER),
        false => {
            let link = hca.engine.run(&QueryPort { port })?;
            (
                PortAttr::of_netdev(netdev, link.link_up),
                link.ethernet_speed,
            )
        }
    };
    let (active_width, active_speed) = match speed {
        EthernetSpeed::SPEED_56G => (WIDTH_4X, Speed::FDR),
        EthernetSpeed::SPEED_40G => (WIDTH_4X, Speed::QDR),
        _ => (WIDTH_1X, Speed::QDR),
    };
    Ok(PortAttr {
        active_width,
        active_speed,
        gid_tbl_len: hw.port(port)?.offer.limits.gids,
        pkey_tbl_len: 1,
        max_msg_sz: 1 << hca.limits.log_max_message,
        max_vl_num: TWO_VLS,
        ..attr
    })
}

pub(super) fn traffic(hw: &Mlx4, port: u8) -> Result<PortCountersExtended> {
    let modifier = hw.verbs_counter(port).ok_or(EOPNOTSUPP)?.into();
    let counts = hw.hca().engine.run(&QueryCounterSet { modifier })?;
    if counts.mode != 0 {
        return Err(EOPNOTSUPP);
    }
    Ok(PortCountersExtended {
        port,
        transmit_words: counts.tx_bytes / WORD,
        receive_words: counts.rx_bytes / WORD,
        transmit_packets: counts.tx_frames,
        receive_packets: counts.rx_frames,
        ..Default::default()
    })
}

/// What raw packet QPs can segment.
pub(super) fn tso_caps(hw: &Mlx4) -> abi::TsoCaps {
    match hw.features.log_max_lso != 0 && hw.has_ethernet_port() {
        true => abi::TsoCaps {
            max_tso: 1u32
                .checked_shl(hw.features.log_max_lso.into())
                .unwrap_or(0),
            supported_qpts: 1 << u32::from(QpType::RawPacket),
        },
        false => Default::default(),
    }
}

/// Tells a card that has RoCE v2 which UDP port that uses.
pub(super) fn set_udp_port(hw: &Mlx4) -> Result {
    let config = hw::ConfigDev {
        set_roce_v2_port: true,
        roce_v2_port: roce::UDP_PORT,
        ..Default::default()
    };
    match hw.features.has_roce_v2 && hw.has_ethernet_port() {
        true => hw.hca().run(&SetConfig { config }),
        false => Ok(()),
    }
}

/// libmlx4 puts the core's indexes in its address vectors, so the card's table has the same.
impl Roce for IbDevice<Mlx4> {
    fn set_gid(&self, port: u8, index: u16, gid: Option<Gid>) -> Result {
        let Gid { gid, framing } = gid.unwrap_or_default();
        let address = hw::RoceAddress {
            gid,
            ipv6: framing == Framing::V2Ipv6,
            version: if framing.is_v2() { hw::GID_ROCE_V2 } else { 0 },
        };
        self.hw.set_gid(port, index, address)
    }
}

/// What a path or an address vector has in its four bits for an SL.
fn sl_field(address: &AhAttr) -> u8 {
    (address.sl & PRIORITY_MASK) << 1
}

/// A VLAN tag with the priority of `address`, and no VLAN.
pub(super) fn priority_tag(address: &AhAttr) -> u16 {
    u16::from(address.sl & PRIORITY_MASK) << PRIORITY_SHIFT
}

/// The priority and the VLAN's id in a `tag`.
pub(super) fn split_tag(tag: u16) -> (u8, u16) {
    ((tag >> PRIORITY_SHIFT) as u8, tag & VLAN_ID_MASK)
}

/// Turns the InfiniBand form of the `vector` of a RoCE `address` into the segment of its sends.
pub(super) fn datagram_segment(
    mut vector: AddressVector,
    address: &AhAttr,
    route: &EthernetRoute,
) -> hw::RoceDatagramSegment {
    let dgid = Ipv6Addr::from(vector.dgid);
    let is_multicast = dgid.to_canonical().is_multicast();
    vector.dlid = if is_multicast {
        hw::ROCE_MULTICAST_LID
    } else {
        0
    };
    (vector.grh, vector.sl) = (false, sl_field(address));
    hw::RoceDatagramSegment {
        datagram: DatagramSegment {
            av: vector,
            ..Default::default()
        },
        tagged: false,
        tag: route.vlan.map_or(NO_TAG, |id| id | priority_tag(address)),
        dmac: route.destination,
    }
}

/// The source addresses and the VLAN of a QP's packets, in the port's tables.
pub(crate) struct PathEntries {
    mac: Held,
    vlan: Option<Held>,
    /// 0 on a UD QP.
    gid_index: u8,
}

/// A connected QP takes both from its GID. A UD QP takes its netdev's address, and each send names a VLAN.
pub(super) fn path_entries(
    ports: &Ports<Mlx4>,
    t: &Transition<'_>,
) -> Result<Option<KBox<PathEntries>>> {
    let netdev = ports.get(t.port).ok().and_then(|port| port.netdev.as_ref());
    let (source, vlan) = match (t.attr.path.and_then(|path| path.ethernet), netdev) {
        (Some(route), _) => (route.source, route.vlan),
        (None, Some(netdev)) if t.setup.kind == QpType::Ud && t.opcode == Opcode::INIT2RTR_QP => {
            (netdev.address(), None)
        }
        _ => return Ok(None),
    };
    let port = ports.hw.port(t.port)?;
    let vlan = vlan.map(|id| port.vlans.hold(id.into())).transpose()?;
    let mac = port.macs.hold(mac_number(source))?;
    let global = t.attr.path.and_then(|path| path.grh);
    let gid_index = global.map_or(0, |route| port.gids.first_copy(route.sgid_index));
    let entries = PathEntries {
        mac,
        vlan,
        gid_index,
    };
    Ok(Some(KBox::new(entries, GFP_KERNEL)?))
}

/// Turns the InfiniBand form of the primary `path` of a QP on an Ethernet port into the right one.
pub(super) fn finish_path(path: &mut QpPath, t: &Transition<'_>, entries: Option<&PathEntries>) {
    if let Some(entries) = entries {
        (path.link_type, path.route.gid_index) = (hw::LINK_ETHERNET, entries.gid_index);
        (path.route.grh, path.route.path_bits) = (true, entries.mac.index);
        (path.tagged, path.force_vlan) = (entries.vlan.is_some(), entries.vlan.is_some());
        path.vlan_index = entries.vlan.as_ref().map_or(0, |vlan| vlan.index);
    }
    if let Some((address, route)) = t.attr.path.and_then(|path| Some((path, path.ethernet?))) {
        (path.sl, path.force_priority, path.dmac) = (sl_field(&address), true, route.destination);
    }
    path.any_smac = t.setup.kind == QpType::Gsi && t.opcode == Opcode::INIT2RTR_QP;
}

/// The same the other way, for the `address` that a query reports.
pub(super) fn finish_reported_address(address: &mut AhAttr, path: &QpPath) {
    address.sl = path.sl >> 1;
    address.ethernet = Some(EthernetRoute {
        destination: path.dmac,
        ..Default::default()
    });
}

/// What INIT2RTR_QP says of the version of RoCE.
pub(super) fn mode(t: &Transition<'_>) -> u8 {
    let route = t.attr.path.and_then(|path| path.ethernet);
    let is_v2 = t.setup.is_v2_gsi || route.is_some_and(|route| route.framing.is_v2());
    if is_v2 {
        hw::QP_ROCE_V2
    } else {
        0
    }
}
