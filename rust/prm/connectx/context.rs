// SPDX-License-Identifier: GPL-2.0

//! The contexts of a ConnectX's objects.

use crate::{
    layout,
    packet::Mac,
    qp::{CommonContext, Route},
};

/// [`EqContext::state`] of a new EQ.
pub const EQ_ARMED: u8 = 9;
/// [`Mpt::status`] of a plain region in SW2HW_MPT, and of an entry that the card has given back.
pub const MPT_SOFTWARE_OWNS: u8 = 0xf;
/// [`Mpt::status`] of a fast region or type 2 window that maps nothing now.
pub const MPT_FREE: u8 = 3;
/// [`Mpt::status`] of an entry in force.
pub const MPT_VALID: u8 = 0;
/// The opcode modifier with which MODIFY_CQ resizes.
pub const MODIFY_CQ_RESIZE: u8 = 0;
/// The opcode modifier with which MODIFY_CQ sets moderation.
pub const MODIFY_CQ_MODERATE: u8 = 1;
/// A static rate is InfiniBand's code plus this, or 0 for the port's rate.
pub const STATIC_RATE_OFFSET: u8 = 5;
/// [`QpPath::link_type`] on an Ethernet port.
pub const LINK_ETHERNET: u8 = 1;
/// [`QpContext::roce_mode`] for RoCE v2. It is 0 for v1.
pub const QP_ROCE_V2: u8 = 2;
/// The [`CommonContext::mtu`] of a QP that carries Ethernet frames.
pub const ETHERNET_QP_MTU: u8 = 7;
/// The [`CommonContext::log_max_message`] of such a QP in the kernel.
pub const ETHERNET_QP_LOG_MAX_MESSAGE: u8 = 31;
/// Where the [`RssContext`] lies in a [`QpContext`], over the end of the primary path and all after it.
pub const RSS_CONTEXT_OFFSET: usize = 0x3c;
/// The bytes of a Toeplitz key.
pub const RSS_KEY_SIZE: usize = 40;

/// The [`QpContext::log_rq_size`] and [`QpContext::log_rq_stride`] of a QP with no receive queue.
/// With [`QpContext::no_rq`] their byte reads as a stride of -4, which is all that cards have been sent.
pub const NO_RQ_SHAPE: (u8, u8) = (15, 4);

layout! {
    /// A memory region or window.
    pub struct Mpt[0x40] {
        /// Who owns it.
        status: u8 = 0x00[31:28],
        /// Set in a region.
        memory_io: bool = 0x00[17],
        /// Windows may be bound to it.
        bind: bool = 0x00[15],
        /// Allow atomics.
        atomic: bool = 0x00[14],
        /// Allow remote writes.
        remote_write: bool = 0x00[13],
        /// Allow remote reads.
        remote_read: bool = 0x00[12],
        /// Allow local writes.
        local_write: bool = 0x00[11],
        /// Allow local reads.
        local_read: bool = 0x00[10],
        /// Its addresses are bus addresses.
        physical: bool = 0x00[9],
        /// It is a region, not a window.
        region: bool = 0x00[8],
        /// The QP that a type 2 window is bound to.
        qpn: u32 = 0x04[31:8],
        /// It is a type 2 window.
        bound_to_qp: bool = 0x04[7],
        /// The key, with the index in the low bits. WQEs give it rotated left by 8.
        key: u32 = 0x08[31:0],
        /// Fast registration may allow remote access.
        remote_access: bool = 0x0c[28],
        /// Fast registration is allowed.
        fast_register: bool = 0x0c[27],
        /// A peer may invalidate it.
        remote_invalidate: bool = 0x0c[25],
        /// A WQE may invalidate it.
        local_invalidate: bool = 0x0c[24],
        /// The protection domain.
        pd: u32 = 0x0c[23:0],
        /// The first address.
        start: u64 = 0x10[63:0],
        /// The length.
        length: u64 = 0x18[63:0],
        /// A window's region.
        lkey: u32 = 0x20[31:0],
        /// The windows bound to a region.
        window_count: u32 = 0x24[23:0],
        /// Bit 64 of `length`: the region covers every address.
        len64: bool = 0x28[22],
        /// The first MTT entry's byte offset in the MTT.
        mtt_address: u64 = 0x2c[39:0],
        /// The MTT entries that fast registration may use.
        mtt_size: u32 = 0x34[31:0],
        /// Log2 of a page in bytes.
        log_page_size: u32 = 0x38[20:0],
        /// Not used with pages.
        first_byte_offset: u32 = 0x3c[20:0],
    }

    /// Where a queue's pages are listed.
    pub struct Ring[8] {
        /// Log2 of a page in 4 KiB.
        log_page_size: u8 = 0x00[61:56],
        /// The first MTT entry's byte offset in the MTT.
        mtt_address: u64 = 0x00[39:0],
    }

    /// An event queue.
    pub struct EqContext[0x40] {
        /// 0 while all is well.
        status: u8 = 0x00[31:28],
        /// Do not check for overflow.
        ignore_overrun: bool = 0x00[17],
        /// Whether it is armed.
        state: u8 = 0x00[11:8],
        /// The ring's offset in its first page, in 32 bytes.
        page_offset: u8 = 0x08[11:5],
        /// Log2 of its entries.
        log_size: u8 = 0x0c[28:24],
        /// Moderation: microseconds.
        period: u16 = 0x10[31:16],
        /// Moderation: events.
        max_count: u16 = 0x10[15:0],
        /// The MSI-X vector; 0 with INTx.
        intr: u16 = 0x14[9:0],
        /// The ring's pages.
        ring: Ring = 0x18,
        /// The events consumed.
        consumer_index: u32 = 0x28[23:0],
        /// The events written.
        producer_index: u32 = 0x2c[23:0],
    }

    /// A completion queue.
    pub struct CqContext[0x40] {
        /// 0 while all is well, 9 after an overflow.
        status: u8 = 0x00[31:28],
        /// Entries carry the time.
        timestamps: bool = 0x00[19],
        /// Every entry is written to the first slot.
        collapsed: bool = 0x00[18],
        /// Do not check for overflow.
        ignore_overrun: bool = 0x00[17],
        /// Whether it is armed.
        state: u8 = 0x00[11:8],
        /// The ring's offset in its first page, in 32 bytes.
        page_offset: u8 = 0x08[11:5],
        /// Log2 of its entries.
        log_size: u8 = 0x0c[28:24],
        /// The UAR of its doorbell.
        uar: u32 = 0x0c[23:0],
        /// Moderation: the longest wait for an event, in microseconds.
        period: u16 = 0x10[31:16],
        /// Moderation: the entries that end the wait.
        max_count: u16 = 0x10[15:0],
        /// The EQ for its completions.
        eqn: u8 = 0x14[7:0],
        /// The ring's pages.
        ring: Ring = 0x18,
        /// The producer index at the last event.
        last_notified_index: u32 = 0x20[23:0],
        /// The producer index at the last solicited entry.
        solicited_index: u32 = 0x24[23:0],
        /// The entries consumed.
        consumer_index: u32 = 0x28[23:0],
        /// The entries written.
        producer_index: u32 = 0x2c[23:0],
        /// The bus address of its [`super::CqRecord`].
        record: u64 = 0x38[63:0],
    }

    /// A shared receive queue.
    pub struct SrqContext[0x40] {
        /// 0 while all is well.
        state: u8 = 0x00[31:28],
        /// Log2 of its WQEs.
        log_size: u8 = 0x00[27:24],
        /// Its number.
        srqn: u32 = 0x00[23:0],
        /// Log2 of a WQE in 16 bytes.
        log_stride: u8 = 0x04[26:24],
        /// Its XRC domain.
        xrcd: u16 = 0x04[15:0],
        /// The buffer's offset in its first page, in 64 bytes.
        page_offset: u8 = 0x08[31:26],
        /// XRC: the CQ for its completions.
        cqn: u32 = 0x08[23:0],
        /// The buffer's pages.
        ring: Ring = 0x10,
        /// The protection domain.
        pd: u32 = 0x18[23:0],
        /// The armed limit.
        limit: u16 = 0x1c[31:16],
        /// The requests that it holds.
        wqe_count: u16 = 0x1c[15:0],
        /// The requests consumed.
        wqe_counter: u16 = 0x20[15:0],
        /// The bus address of its [`super::ReceiveRecord`].
        record: u64 = 0x28[63:0],
    }

    /// A QP's path.
    pub struct QpPath[0x2c] {
        /// What both families have.
        route: Route = 0x00,
        /// RoCE: tag the packets with the VLAN at `vlan_index`.
        tagged: bool = 0x00[30],
        /// Ethernet: refuse multicast frames that this function sent.
        check_multicast_source: bool = 0x00[25],
        /// Ethernet: tell the sender by its counter set, not by its MAC.
        source_by_counter: bool = 0x00[23],
        /// The counter set.
        counter_index: u8 = 0x04[31:24],
        /// 0, or [`LINK_ETHERNET`]. With RoCE, the route's `path_bits` are the source's index in
        /// the MAC table.
        link_type: u8 = 0x08[26:24],
        /// Set in every schedule queue but QP0's.
        sched_high: bool = 0x20[31],
        /// Clear for port 1, set for port 2.
        port_index: bool = 0x20[30],
        /// The service level; 15 for QP0. On Ethernet, twice the priority.
        sl: u8 = 0x20[29:26],
        /// 3.
        sched_low: u8 = 0x20[25:24],
        /// RoCE: the index in the VLAN table.
        vlan_index: u8 = 0x20[22:16],
        /// RoCE: set on QP1, whose source address the card must leave as software wrote it.
        any_smac: bool = 0x20[15],
        /// Ethernet: tags get the priority in `sl`.
        force_priority: bool = 0x20[14],
        /// RoCE: set with `tagged`.
        force_vlan: bool = 0x20[11],
        /// RoCE: the destination.
        dmac: Mac = 0x26,
    }

    /// A queue pair.
    pub struct QpContext[0xf8] {
        /// What both families have.
        common: CommonContext = 0x00,
        /// It has no queues, and spreads frames over other QPs by its [`RssContext`].
        rss: bool = 0x00[13],
        /// The protection domain.
        pd: u32 = 0x04[23:0],
        /// Reserved, but part of what drivers send for a QP with no receive queue. See [`NO_RQ_SHAPE`].
        no_rq: bool = 0x08[23],
        /// Log2 of the receive WQEs.
        log_rq_size: u8 = 0x08[22:19],
        /// Log2 of one in 16 bytes.
        log_rq_stride: u8 = 0x08[18:16],
        /// Do not read ahead in the send queue.
        no_prefetch: bool = 0x08[15],
        /// Log2 of the send WQEs.
        log_sq_size: u8 = 0x08[14:11],
        /// Log2 of one in 16 bytes.
        log_sq_stride: u8 = 0x08[10:8],
        /// 0, or [`QP_ROCE_V2`].
        roce_mode: u8 = 0x08[7:6],
        /// The reserved L_Key may be used.
        reserved_lkey: bool = 0x08[4],
        /// The primary path.
        primary: QpPath = 0x18,
        /// The alternate path.
        alternate: QpPath = 0x44,
        /// Log2 of the packets between requests for an ACK.
        ack_request_frequency: u8 = 0x70[31:28],
        /// The RNR retries; 7 is without end.
        rnr_retry: u8 = 0x70[15:13],
        /// It may register regions.
        fast_register: bool = 0x70[11],
        /// RoCE v2: the UDP source port.
        roce_entropy: u16 = 0x80[31:16],
        /// Where the queues start in their first page, in 64 bytes.
        page_offset: u8 = 0x90[11:6],
        /// It sends on its own port, even while the ports are remapped.
        fixed_port: bool = 0x90[3],
        /// The XRC domain.
        xrcd: u16 = 0x98[15:0],
        /// The bus address of its [`super::ReceiveRecord`].
        record: u64 = 0xa0[63:0],
        /// Ethernet: leave the VLAN tag in the frames received.
        keep_vlan: bool = 0xc0[30],
        /// Ethernet: leave the FCS after them, and count it in their length.
        keep_fcs: bool = 0xc0[29],
        /// Short messages may be written into the receive WQE.
        inline_receive: bool = 0xc0[25],
        /// The buffer's pages. The queue with the larger stride comes first, and the send queue if
        /// they are equal.
        ring: Ring = 0xc8,
    }

    /// How an RSS QP spreads frames: to `base_qpn` plus the low bits of their hash.
    pub struct RssContext[0x38] {
        /// Log2 of the QPs.
        log_qps: u8 = 0x00[27:24],
        /// The first, a multiple of their number.
        base_qpn: u32 = 0x00[23:0],
        /// The QP for frames that are not hashed.
        default_qpn: u32 = 0x04[23:0],
        /// Hash by Toeplitz, not by XOR.
        toeplitz: bool = 0x08[8],
        /// Hash IPv4 addresses.
        ipv4: bool = 0x08[5],
        /// And the ports of TCP over IPv4.
        tcp_ipv4: bool = 0x08[4],
        /// Hash IPv6 addresses.
        ipv6: bool = 0x08[3],
        /// And the ports of TCP over IPv6.
        tcp_ipv6: bool = 0x08[2],
        /// And the ports of UDP over IPv4.
        udp_ipv4: bool = 0x08[1],
        /// And the ports of UDP over IPv6.
        udp_ipv6: bool = 0x08[0],
        /// The Toeplitz key.
        key: [u8; RSS_KEY_SIZE] = 0x0c,
        /// `base_qpn` for UDP, if its ports are hashed.
        udp_base_qpn: u32 = 0x34[23:0],
    }
}
