// SPDX-License-Identifier: GPL-2.0

//! InfiniBand and RoCE packet headers. The driver builds them for QP0 and QP1.

use crate::{codes::codes, layout};

/// [`Lrh::next_header`] when the BTH follows.
pub const NEXT_BTH: u8 = 2;
/// [`Lrh::next_header`] when a GRH follows.
pub const NEXT_GRH: u8 = 3;
/// [`Grh::version`].
pub const GRH_VERSION: u8 = 6;
/// [`Grh::next_header`].
pub const GRH_NEXT_BTH: u8 = 0x1b;
/// The BTH opcode of a datagram.
pub const UD_SEND_ONLY: u8 = 0x64;
/// The BTH opcode of a datagram with immediate data.
pub const UD_SEND_ONLY_IMM: u8 = 0x65;
/// The invariant CRC, which the lengths in the LRH and GRH count.
pub const ICRC_SIZE: usize = 4;
/// The Q_Key of QP1.
pub const GSI_QKEY: u32 = 0x8001_0000;
/// The UDP port of RoCE v2.
pub const ROCE_V2_PORT: u16 = 4791;
/// UDP's number in an IP header.
pub const IP_PROTOCOL_UDP: u8 = 17;
/// The frame check sequence, which ends an Ethernet frame.
pub const FCS_SIZE: usize = 4;

/// An Ethernet address.
pub type Mac = [u8; 6];

codes! {
    /// What follows an Ethernet header or a VLAN tag.
    pub struct EtherType(u16) {
        /// An IPv4 header.
        IPV4 = 0x0800,
        /// A [`VlanHeader`].
        VLAN = 0x8100,
        /// An IPv6 header, which is laid out as a [`Grh`].
        IPV6 = 0x86dd,
        /// A [`VlanHeader`] of 802.1ad.
        SERVICE_VLAN = 0x88a8,
        /// A [`Grh`]: RoCE v1.
        ROCE = 0x8915,
    }
}

layout! {
    /// The Ethernet header.
    pub struct EthernetHeader[14] {
        /// The destination.
        dmac: Mac = 0x00,
        /// The source.
        smac: Mac = 0x06,
        /// What follows.
        ether_type: EtherType = 0x0a[15:0],
    }

    /// What follows [`EtherType::VLAN`].
    pub struct VlanHeader[4] {
        /// The priority.
        priority: u8 = 0x00[31:29],
        /// The frame may be dropped first.
        drop_eligible: bool = 0x00[28],
        /// The VLAN.
        vlan: u16 = 0x00[27:16],
        /// What follows.
        ether_type: EtherType = 0x00[15:0],
    }

    /// The IPv4 header, without options.
    pub struct Ipv4Header[20] {
        /// 4.
        version: u8 = 0x00[31:28],
        /// The header's length in 4 bytes.
        words: u8 = 0x00[27:24],
        /// The traffic class.
        tos: u8 = 0x00[23:16],
        /// The length from here on.
        length: u16 = 0x00[15:0],
        /// The same in all fragments of a packet.
        id: u16 = 0x04[31:16],
        /// Do not fragment it.
        dont_fragment: bool = 0x04[14],
        /// More fragments follow.
        more_fragments: bool = 0x04[13],
        /// A fragment's place in 8 bytes.
        fragment_offset: u16 = 0x04[12:0],
        /// The routers that it may pass.
        ttl: u8 = 0x08[31:24],
        /// What follows.
        protocol: u8 = 0x08[23:16],
        /// The header's checksum.
        checksum: u16 = 0x08[15:0],
        /// The source.
        source: [u8; 4] = 0x0c,
        /// The destination.
        destination: [u8; 4] = 0x10,
    }

    /// The UDP header.
    pub struct UdpHeader[8] {
        /// The source port.
        source: u16 = 0x00[31:16],
        /// The destination port.
        destination: u16 = 0x00[15:0],
        /// The length from here on.
        length: u16 = 0x04[31:16],
        /// The checksum; 0 in RoCE v2.
        checksum: u16 = 0x04[15:0],
    }

    /// The local route header.
    pub struct Lrh[8] {
        /// The virtual lane.
        vl: u8 = 0x00[31:28],
        /// 0.
        version: u8 = 0x00[27:24],
        /// The service level.
        sl: u8 = 0x00[23:20],
        /// What follows.
        next_header: u8 = 0x00[17:16],
        /// The destination.
        dlid: u16 = 0x00[15:0],
        /// The length from here through the ICRC, in 4 bytes.
        words: u16 = 0x04[26:16],
        /// The source.
        slid: u16 = 0x04[15:0],
    }

    /// The global route header.
    pub struct Grh[40] {
        /// [`GRH_VERSION`].
        version: u8 = 0x00[31:28],
        /// The traffic class.
        traffic_class: u8 = 0x00[27:20],
        /// The flow label.
        flow_label: u32 = 0x00[19:0],
        /// The bytes after this header, through the ICRC.
        payload_length: u16 = 0x04[31:16],
        /// [`GRH_NEXT_BTH`].
        next_header: u8 = 0x04[15:8],
        /// The routers that it may pass.
        hop_limit: u8 = 0x04[7:0],
        /// The source.
        sgid: [u8; 16] = 0x08,
        /// The destination.
        dgid: [u8; 16] = 0x18,
    }

    /// The base transport header.
    pub struct Bth[12] {
        /// The transport in the top three bits, then the operation.
        opcode: u8 = 0x00[31:24],
        /// Raise a solicited event.
        solicited: bool = 0x00[23],
        /// The sender's migration state is Migrated.
        migrated: bool = 0x00[22],
        /// The bytes that pad the payload to a whole word.
        pad: u8 = 0x00[21:20],
        /// 0.
        version: u8 = 0x00[19:16],
        /// The partition.
        pkey: u16 = 0x00[15:0],
        /// The destination QP.
        qpn: u32 = 0x04[23:0],
        /// Acknowledge it.
        ack_request: bool = 0x08[31],
        /// The packet sequence number.
        psn: u32 = 0x08[23:0],
    }

    /// The datagram header.
    pub struct Deth[8] {
        /// The Q_Key.
        qkey: u32 = 0x00[31:0],
        /// The sender's QP.
        source_qpn: u32 = 0x04[23:0],
    }

    /// The RDMA header.
    pub struct Reth[16] {
        /// The remote address.
        address: u64 = 0x00[63:0],
        /// Its key.
        rkey: u32 = 0x08[31:0],
        /// The whole message's length.
        length: u32 = 0x0c[31:0],
    }

    /// The atomic header.
    pub struct AtomicEth[28] {
        /// The remote address.
        address: u64 = 0x00[63:0],
        /// Its key.
        rkey: u32 = 0x08[31:0],
        /// The value to store or add.
        swap_add: u64 = 0x0c[63:0],
        /// The value to expect.
        compare: u64 = 0x14[63:0],
    }

    /// The acknowledgement header.
    pub struct Aeth[4] {
        /// 0 is an ACK, 1 an RNR NAK and 3 a NAK.
        kind: u8 = 0x00[30:29],
        /// The credits, the RNR timer or the NAK's reason.
        code: u8 = 0x00[28:24],
        /// The messages completed.
        msn: u32 = 0x00[23:0],
    }
}
