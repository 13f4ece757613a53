// SPDX-License-Identifier: GPL-2.0

//! The mailboxes and modifiers of the commands that set up a ConnectX's Ethernet ports.

use crate::{codes::codes, layout, packet::Mac};

/// The PCI device ids of the ConnectX and ConnectX-2 cards that have only Ethernet ports.
pub const ETHERNET_ONLY_IDS: [u16; 6] = [0x6368, 0x6372, 0x6750, 0x675a, 0x6764, 0x676e];

/// SET_PORT's opcode modifier for an Ethernet port. Its input modifier is a [`SetPortModifier`].
pub const SET_PORT_ETHERNET: u8 = 1;
/// The entries in a port's MAC table, in its VLAN table and in its GID table. SET_PORT always
/// takes a whole table.
pub const PORT_TABLE_ENTRIES: usize = 128;
/// The VLAN index of a frame with no tag.
pub const NO_VLAN_INDEX: u8 = 0;
/// The VLAN index of a frame whose VLAN is not in the table.
pub const VLAN_MISS_INDEX: u8 = 1;
/// The first entry of the VLAN table that can hold a VLAN.
pub const FIRST_VLAN_INDEX: u8 = 2;
/// [`PortGeneral::roce_mode`] that allows both versions.
pub const ROCE_V1_AND_V2: u8 = 2;
/// [`RoceAddress::version`] of a RoCE v2 GID. A v1 GID has 0.
pub const GID_ROCE_V2: u8 = 2;
/// CONFIG_DEV's opcode modifier that writes a [`ConfigDev`].
pub const CONFIG_DEV_SET: u8 = 0;
/// The one that reads it.
pub const CONFIG_DEV_GET: u8 = 1;
/// The bytes of SET_VLAN_FLTR's mailbox; see [`vlan_filter_bit`]. The input modifier is the port.
pub const VLAN_FILTER_SIZE: usize = 512;
/// MGID_HASH's opcode modifier for a [`SteeringKey`].
pub const HASH_ETHERNET: u8 = 1;
/// WRITE_MCG's opcode modifier that lists the QPs for frames that match no entry. Its input
/// modifier is a [`DefaultSteering`].
pub const WRITE_MCG_DEFAULT: u8 = 1;
/// [`Mgm::protocol`](crate::cmd::Mgm::protocol) of InfiniBand and RoCE groups.
pub const PROTOCOL_IB: u8 = 0;
/// [`Mgm::protocol`](crate::cmd::Mgm::protocol) of an entry with a [`SteeringKey`].
pub const PROTOCOL_ETHERNET: u8 = 1;

/// The byte of SET_VLAN_FLTR's mailbox that admits `vlan`, and the mask of its bit. The mailbox is
/// one big-endian number, with a bit for each VLAN.
pub const fn vlan_filter_bit(vlan: u16) -> (usize, u8) {
    let vlan = vlan as usize % (VLAN_FILTER_SIZE * 8);
    (VLAN_FILTER_SIZE - 1 - vlan / 8, 1 << (vlan % 8))
}

codes! {
    /// What SET_PORT sets on an Ethernet port.
    pub struct PortSetting(u8) {
        /// [`PortGeneral`].
        GENERAL = 0x0,
        /// [`RqpCalc`].
        RQP_CALC = 0x1,
        /// A table of [`MacEntry`].
        MAC_TABLE = 0x2,
        /// A table of [`VlanEntry`].
        VLAN_TABLE = 0x3,
        /// A table of GIDs, on a card that has only RoCE v1.
        GID_TABLE = 0x5,
        /// A table of [`RoceAddress`], on a card that has RoCE v2.
        ROCE_ADDRESSES = 0xd,
    }
}

codes! {
    /// SET_MCAST_FLTR's opcode modifier. The input modifier is the port, and the input parameter
    /// is a [`MulticastFilterEntry`].
    pub struct MulticastFilter(u8) {
        /// Add the address.
        ADD = 0,
        /// Admit every multicast frame.
        DISABLE = 1,
        /// Admit only the addresses added.
        ENABLE = 2,
    }
}

codes! {
    /// An Ethernet link's speed.
    pub struct EthernetSpeed(u8) {
        /// 10 Gb/s over four lanes.
        XAUI_10G = 0x00,
        /// 10 Gb/s over one lane.
        XFI_10G = 0x01,
        /// 1 Gb/s.
        SPEED_1G = 0x02,
        /// 100 Mb/s.
        SPEED_100M = 0x04,
        /// 20 Gb/s.
        SPEED_20G = 0x08,
        /// Any other, or no link.
        OTHER = 0x0f,
        /// 56 Gb/s.
        SPEED_56G = 0x20,
        /// 40 Gb/s.
        SPEED_40G = 0x40,
    }
}

impl EthernetSpeed {
    /// The speed in Mb/s, if it is known. Bit 4 is no part of the code.
    pub const fn mbps(self) -> Option<u32> {
        Some(match Self(self.0 & !0x10) {
            Self::SPEED_100M => 100,
            Self::SPEED_1G => 1_000,
            Self::XAUI_10G | Self::XFI_10G => 10_000,
            Self::SPEED_20G => 20_000,
            Self::SPEED_40G => 40_000,
            Self::SPEED_56G => 56_000,
            _ => return None,
        })
    }
}

codes! {
    /// What a port's CQEs say about checksums.
    pub struct ChecksumMode(u8) {
        /// `checksum` is 0xffff for sound TCP and UDP, and means nothing for other protocols.
        TCP_UDP = 0,
        /// For other protocols it is the sum of what follows the IP header.
        ANY_PROTOCOL = 1,
        /// The same, and `l4_checksum_ok` is reported.
        ANY_PROTOCOL_AND_FLAG = 2,
        /// `l4_checksum_ok` is reported, and `ip_ok` for every protocol.
        FLAGS = 3,
    }
}

layout! {
    /// SET_PORT's input modifier for an Ethernet port.
    pub struct SetPortModifier[4] {
        /// What the mailbox holds.
        setting: PortSetting = 0x00[15:8],
        /// The port.
        port: u8 = 0x00[7:0],
    }

    /// One direction's flow control.
    pub struct Pause[4] {
        /// Pause frames stop the whole link. Clear if `priorities` is not 0.
        global: bool = 0x00[31],
        /// PFC: one bit for each priority.
        priorities: u8 = 0x00[23:16],
    }

    /// A port's frame size, flow control and RoCE versions.
    pub struct PortGeneral[0x24] {
        /// Use `user_mac`.
        set_user_mac: bool = 0x00[14],
        /// Use `user_mtu`.
        set_user_mtu: bool = 0x00[13],
        /// Use `ignore_fcs`.
        set_ignore_fcs: bool = 0x00[9],
        /// Use `roce_mode`.
        set_roce_mode: bool = 0x00[4],
        /// Use `tx_pause`.
        set_tx_pause: bool = 0x00[2],
        /// Use `rx_pause`.
        set_rx_pause: bool = 0x00[1],
        /// Use `frame_size`.
        set_frame_size: bool = 0x00[0],
        /// [`ROCE_V1_AND_V2`].
        roce_mode: u8 = 0x04[30:28],
        /// Receive frames whose FCS is wrong.
        ignore_fcs: bool = 0x04[24],
        /// The longest frame, with its tags and FCS.
        frame_size: u16 = 0x04[15:0],
        /// The pause frames that the port sends.
        tx_pause: Pause = 0x08,
        /// The pause frames that it obeys.
        rx_pause: Pause = 0x0c,
        /// The interface's MTU, for firmware to report.
        user_mtu: u16 = 0x18[15:0],
        /// The interface's address, for firmware to report.
        user_mac: Mac = 0x1e,
    }

    /// A0 steering: a frame goes to `base_qpn` plus its destination's index in the MAC table.
    pub struct RqpCalc[0x1c] {
        /// The QP of the table's first entry.
        base_qpn: u32 = 0x00[23:0],
        /// Log2 of the MAC table's entries.
        log_macs: u8 = 0x04[23:16],
        /// [`NO_VLAN_INDEX`].
        no_vlan_index: u8 = 0x0c[22:16],
        /// [`VLAN_MISS_INDEX`].
        vlan_miss_index: u8 = 0x0c[6:0],
        /// Unicast frames that match no entry go to `promiscuous_qpn`.
        promiscuous: bool = 0x14[31],
        /// That QP.
        promiscuous_qpn: u32 = 0x14[23:0],
        /// Multicast frames that match no group go to `multicast_qpn`. For firmware without B0
        /// multicast steering.
        multicast_default: bool = 0x18[31],
        /// All multicast frames go to `multicast_qpn`. For firmware with it.
        multicast_direct: bool = 0x18[30],
        /// That QP.
        multicast_qpn: u32 = 0x18[23:0],
    }

    /// An entry of a port's MAC table.
    pub struct MacEntry[8] {
        /// It is in use.
        valid: bool = 0x00[31],
        /// The address.
        mac: Mac = 0x02,
    }

    /// An entry of a port's VLAN table.
    pub struct VlanEntry[4] {
        /// It is in use.
        valid: bool = 0x00[31],
        /// The VLAN.
        vlan: u16 = 0x00[11:0],
    }

    /// An entry of a port's GID table, on a card that has RoCE v2.
    pub struct RoceAddress[32] {
        /// The GID; zero in a free entry.
        gid: [u8; 16] = 0x00,
        /// RoCE v2: it is not an IPv4 address.
        ipv6: bool = 0x18[8],
        /// 0, or [`GID_ROCE_V2`].
        version: u8 = 0x18[7:0],
    }

    /// SET_MCAST_FLTR's input parameter.
    pub struct MulticastFilterEntry[8] {
        /// Empty the filter first.
        clear: bool = 0x00[31],
        /// The address.
        mac: Mac = 0x02,
    }

    /// B0 steering: what a multicast entry has in place of a GID.
    pub struct SteeringKey[16] {
        /// The port.
        port: u8 = 0x04[23:16],
        /// The address is a unicast one.
        unicast: bool = 0x04[1],
        /// The frames' destination.
        mac: Mac = 0x0a,
    }

    /// The input modifier that goes with [`WRITE_MCG_DEFAULT`].
    pub struct DefaultSteering[4] {
        /// The port.
        port: u8 = 0x00[23:16],
        /// The list is for unicast frames, not multicast ones.
        unicast: bool = 0x00[1],
    }

    /// CONFIG_DEV's input and reply.
    pub struct ConfigDev[0x84] {
        /// Use `roce_v2_port`.
        set_roce_v2_port: bool = 0x00[3],
        /// The UDP port of RoCE v2.
        roce_v2_port: u16 = 0x14[15:0],
        /// Port 2's checksums.
        checksum_mode2: ChecksumMode = 0x80[6:4],
        /// Port 1's checksums.
        checksum_mode1: ChecksumMode = 0x80[2:0],
    }
}
