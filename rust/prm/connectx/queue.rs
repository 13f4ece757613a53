// SPDX-License-Identifier: GPL-2.0

//! A ConnectX's WQEs, CQEs and doorbell records.

use crate::{
    codes::codes,
    layout,
    layout::{Place, Value},
    packet::Mac,
    wqe::{DatagramSegment, MlxRoute, SendOpcode, Syndrome},
};

pub use crate::wqe::{ReceiveRecord, SrqNextSegment};

/// The opcode of the last entry in a resized CQ's old ring.
pub const CQE_RESIZE: u8 = 0x16;
/// The opcode of a failed request's completion.
pub const CQE_ERROR: u8 = 0x1e;
/// The boundary that no inline segment crosses.
pub const INLINE_ALIGN: usize = 64;
/// Starts each 64 bytes but the first of a send WQE that is not posted yet.
pub const STAMP: u32 = 0xffff_ffff;
/// The DLID in the address vector of a RoCE multicast.
pub const ROCE_MULTICAST_LID: u16 = 0xc000;
/// The shortest Ethernet frame that a send WQE may hold. The card pads it.
pub const MIN_SEND_FRAME: usize = 17;

codes! {
    /// What a receive's completion reports.
    pub struct ReceiveOpcode(u8) {
        /// An RDMA write with immediate data.
        RDMA_WRITE_IMM = 0,
        /// A send.
        SEND = 1,
        /// A send with immediate data.
        SEND_IMM = 2,
        /// A send with invalidate.
        SEND_INVALIDATE = 3,
    }
}

/// Whether a send completes with a CQE. The field has two bits, and the manual defines only 0b00 and
/// 0b11.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signaled(pub bool);

impl Value for Signaled {
    const ZERO: Self = Self(false);
    const BITS: usize = 2;

    #[inline(always)]
    fn read(bytes: &[u8], place: Place) -> Self {
        Self(place.get(bytes) == place.max())
    }

    #[inline(always)]
    fn write(&self, bytes: &mut [u8], place: Place) {
        place.set(bytes, u64::from(self.0) * place.max());
    }
}

layout! {

    /// The doorbell record of a CQ.
    pub struct CqRecord[8] {
        /// The entries consumed.
        consumer_index: u32 = 0x00[23:0],
        /// Arming: as in the doorbell.
        sequence: u8 = 0x04[29:28],
        /// Arming: as in the doorbell.
        command: u8 = 0x04[26:24],
        /// Arming: the consumer index then.
        arm_index: u32 = 0x04[23:0],
    }

    /// The third word of a send request.
    pub struct SendFlags[4] {
        /// XRC: the SRQ at the far end.
        remote_srq: u32 = 0x00[31:8],
        /// Wait for all earlier requests.
        strong_order: bool = 0x00[7],
        /// Fill in the TCP or UDP checksum.
        l4_checksum: bool = 0x00[5],
        /// Fill in the IPv4 checksum.
        ip_checksum: bool = 0x00[4],
        /// Write a completion.
        signaled: Signaled = 0x00[3:2],
        /// Ask for a solicited event. In an Ethernet frame: add no ICRC.
        solicited: bool = 0x00[1],
        /// It does not leave the card.
        force_loopback: bool = 0x00[0],
    }

    /// The third and fourth words of a send request on QP0 or QP1.
    pub struct MlxFlags[8] {
        /// What both families have.
        route: MlxRoute = 0x00,
        /// Write a completion.
        signaled: Signaled = 0x00[3:2],
        /// It does not leave the card.
        force_loopback: bool = 0x00[0],
    }

    /// The first segment of a send request. Write the first word last. On QP0 and QP1
    /// [`MlxFlags`] are its second half.
    pub struct ControlSegment[16] {
        /// The parity of the pass over the ring that wrote it.
        owner: bool = 0x00[31],
        /// BlueFlame: the requests posted before it.
        blueflame_counter: u16 = 0x00[23:8],
        /// Its LSO segment passes 64 bytes.
        big_lso_header: bool = 0x00[6],
        /// Its operation.
        opcode: SendOpcode = 0x00[4:0],
        /// BlueFlame: the QP.
        blueflame_qpn: u32 = 0x04[31:8],
        /// Wait for earlier reads and atomics.
        fence: bool = 0x04[6],
        /// Its size in 16 bytes.
        size: u8 = 0x04[5:0],
        /// Its flags.
        flags: SendFlags = 0x08,
        /// The immediate data, or the key to invalidate.
        immediate: u32 = 0x0c[31:0],
    }

    /// What the [`ControlSegment`] of an Ethernet frame has in place of `blueflame_qpn`. Of a RoCE
    /// packet on QP1 only the tag's priority is given.
    pub struct SendVlan[16] {
        /// The priority and the VLAN.
        tag: u16 = 0x04[31:16],
        /// Insert the tag as one of 802.1ad.
        insert_service: bool = 0x04[15],
        /// Insert the tag.
        insert: bool = 0x04[14],
    }

    /// What the [`ControlSegment`] of a frame may have if it carries a tunnel.
    pub struct SendTunnel[16] {
        /// Fill in the inner IPv4 checksum.
        inner_ip_checksum: bool = 0x00[28],
        /// Fill in the inner TCP or UDP checksum.
        inner_l4_checksum: bool = 0x00[27],
    }

    /// What the [`ControlSegment`] of a frame that may loop back, or of a RoCE packet on QP1, has in
    /// place of `remote_srq` and `immediate`.
    pub struct SendDestination[16] {
        /// The first two bytes of the destination's MAC.
        mac_high: u16 = 0x08[31:16],
        /// The other four.
        mac_low: u32 = 0x0c[31:0],
    }

    /// A datagram's destination on an Ethernet port. The top three bits of the address vector's
    /// `sl` are the priority, and its `dlid` is [`ROCE_MULTICAST_LID`] or 0.
    pub struct RoceDatagramSegment[48] {
        /// What InfiniBand has too.
        datagram: DatagramSegment = 0x00,
        /// Tag the packet.
        tagged: bool = 0x00[29],
        /// The priority and the VLAN; all ones from the kernel for none.
        tag: u16 = 0x28[31:16],
        /// The destination.
        dmac: Mac = 0x2a,
    }

    /// Precedes the headers of an LSO send, which are padded to 16 bytes with it.
    pub struct LsoSegment[4] {
        /// The most payload in a packet.
        mss: u16 = 0x00[31:16],
        /// The headers' length.
        header_size: u16 = 0x00[15:0],
    }

    /// Registers a region.
    pub struct FastRegisterSegment[48] {
        /// Allow atomics.
        atomic: bool = 0x00[31],
        /// Allow remote writes.
        remote_write: bool = 0x00[30],
        /// Allow remote reads.
        remote_read: bool = 0x00[29],
        /// Allow local writes.
        local_write: bool = 0x00[28],
        /// Allow local reads.
        local_read: bool = 0x00[27],
        /// The region's new key.
        key: u32 = 0x04[31:0],
        /// The bus address of its MTT entries, aligned to 64 bytes.
        page_list: u64 = 0x08[63:0],
        /// Its first address.
        start: u64 = 0x10[63:0],
        /// Its length.
        length: u64 = 0x18[63:0],
        /// Not used with pages.
        offset: u32 = 0x20[31:0],
        /// Log2 of a page in bytes.
        log_page_size: u32 = 0x24[31:0],
    }

    /// Invalidates a key.
    pub struct InvalidateSegment[32] {
        /// The key.
        key: u32 = 0x08[31:0],
    }

    /// A completion. In a 64-byte entry it is the second half.
    pub struct Cqe[32] {
        /// Ethernet: the same as `tagged`, for a tag of 802.1ad.
        service_tagged: bool = 0x00[30],
        /// Ethernet: the frame had a VLAN tag, which is in [`CqeEthernet`] even if it was kept.
        tagged: bool = 0x00[29],
        /// The QP.
        qpn: u32 = 0x00[23:0],
        /// The immediate data, the key invalidated, an Ethernet frame's RSS hash, or else the P_Key
        /// index.
        immediate: u32 = 0x04[31:0],
        /// The packet had a GRH.
        grh: bool = 0x08[31],
        /// The low bits of its DLID.
        path_bits: u8 = 0x08[30:24],
        /// The sender's QP; with XRC, the SRQ.
        remote_qpn: u32 = 0x08[23:0],
        /// The service level.
        sl: u8 = 0x0c[31:28],
        /// Ethernet: the VLAN.
        vlan: u16 = 0x0c[27:16],
        /// The SLID.
        remote_lid: u16 = 0x0c[15:0],
        /// The IP header is sound.
        ip_ok: bool = 0x10[28],
        /// It is UDP.
        udp: bool = 0x10[27],
        /// It is TCP.
        tcp: bool = 0x10[26],
        /// It has IPv4 options.
        ipv4_options: bool = 0x10[25],
        /// It is IPv6.
        ipv6: bool = 0x10[24],
        /// It is an IPv4 fragment.
        ipv4_fragment: bool = 0x10[23],
        /// It is IPv4.
        ipv4: bool = 0x10[22],
        /// The frame's FCS is wrong.
        bad_fcs: bool = 0x10[4],
        /// The TCP or UDP checksum is right.
        l4_checksum_ok: bool = 0x10[2],
        /// The length.
        byte_count: u32 = 0x14[31:0],
        /// The request's counter; in an SRQ, its index.
        wqe_index: u16 = 0x18[31:16],
        /// 0xffff if the TCP or UDP checksum is right.
        checksum: u16 = 0x18[15:0],
        /// The parity of the pass over the ring that wrote it.
        owner: bool = 0x1c[7],
        /// It is a send's.
        is_send: bool = 0x1c[6],
        /// A [`SendOpcode`], a [`ReceiveOpcode`], [`CQE_RESIZE`] or [`CQE_ERROR`].
        opcode: u8 = 0x1c[4:0],
    }

    /// What a [`Cqe`] on an Ethernet port has in place of the SL, the SLID and, with RoCE, the IP
    /// flags.
    pub struct CqeEthernet[32] {
        /// The priority and the VLAN.
        tag: u16 = 0x0c[31:16],
        /// RoCE: the sender.
        smac: Mac = 0x0e,
    }

    /// What a failed request's [`Cqe`] has in place of `checksum`.
    pub struct CqeError[32] {
        /// The card's own reason.
        vendor_error: u8 = 0x18[15:8],
        /// Why.
        syndrome: Syndrome = 0x18[7:0],
    }

    /// What a [`Cqe`] with a time stamp has in place of the SL and SLID.
    pub struct CqeTimestamp[32] {
        /// Bits 47:16 of the clock, less one if `low` is 0.
        high: u32 = 0x0c[31:0],
        /// Bits 15:0.
        low: u16 = 0x1c[23:8],
    }
}
