// SPDX-License-Identifier: GPL-2.0

//! Completion queues and their entries (CQEs).

use crate::{
    codes::codes,
    layout,
    wqe::{SendOpcode, Syndrome},
};

/// MODIFY_CQ's modifier for moderation.
pub const MODERATE_CQ: u16 = 0;
/// MODIFY_CQ's modifier for a new ring, whose pages follow the context.
pub const RESIZE_CQ: u16 = 1;
/// [`ModifyCq::fields`] under [`MODERATE_CQ`]: the period.
pub const CQ_PERIOD: u32 = 1 << 0;
/// [`ModifyCq::fields`] under [`MODERATE_CQ`]: the count.
pub const CQ_MAX_COUNT: u32 = 1 << 1;
/// [`ModifyCq::fields`] under [`RESIZE_CQ`]: the size, the page offset and the page size.
pub const CQ_RING: u32 = 0b111;
/// The `user_index` of a queue that has none, such as the kernel's.
pub const NO_USER_INDEX: u32 = 0xff_ffff;
/// [`CqContext::status`] after an overrun.
pub const CQ_STATUS_OVERRUN: u8 = 0x9;
/// [`CqContext::status`] after a write failed.
pub const CQ_STATUS_WRITE_FAILED: u8 = 0xa;

codes! {
    /// The bytes from one CQE to the next. A [`Cqe`] is the last 64 of them.
    pub struct CqeStride(u8) {
        /// 64.
        BYTES_64 = 0,
        /// 128.
        BYTES_128 = 1,
        /// 128, all of which are written.
        PADDED_128 = 2,
    }
}

codes! {
    /// What a CQE reports.
    pub struct CqeOpcode(u8) {
        /// A send WQE.
        REQUESTER = 0,
        /// An RDMA write with immediate data arrived.
        RDMA_WRITE_IMM = 1,
        /// A send arrived.
        SEND = 2,
        /// A send with immediate data arrived.
        SEND_IMM = 3,
        /// A send with invalidate arrived.
        SEND_INVALIDATE = 4,
        /// The last entry of the old ring. Later ones are in the new ring, from the next index.
        RESIZE = 5,
        /// A send WQE failed: [`ErrorCqe`].
        REQUESTER_ERROR = 13,
        /// A receive WQE failed: [`ErrorCqe`].
        RESPONDER_ERROR = 14,
        /// Nothing. A driver fills a new ring with it.
        INVALID = 15,
    }
}

layout! {
    /// A CQ.
    pub struct CqContext[0x40] {
        /// 0 unless it has failed.
        status: u8 = 0x00[31:28],
        /// The size of an entry.
        stride: CqeStride = 0x00[23:21],
        /// Every CQE is written to the first entry.
        collapsed: bool = 0x00[20],
        /// Entries that were not consumed are overwritten.
        ignore_overrun: bool = 0x00[17],
        /// Whether it is armed, in a reply.
        state: u8 = 0x00[11:8],
        /// Where the ring starts in its first page, in 64ths of a page.
        page_offset: u8 = 0x08[11:6],
        /// Log2 of the number of entries.
        log_size: u8 = 0x0c[28:24],
        /// The UAR of its doorbell.
        uar: u32 = 0x0c[23:0],
        /// The microseconds for which an event may be held back.
        period: u16 = 0x10[27:16],
        /// The completions for which it may be held back.
        max_count: u16 = 0x10[15:0],
        /// The EQ of its completion events.
        eqn: u32 = 0x14[31:0],
        /// Log2 of its pages' size in 4 KiB.
        log_page_size: u8 = 0x18[28:24],
        /// The entries consumed.
        consumer: u32 = 0x28[23:0],
        /// The entries written.
        producer: u32 = 0x2c[23:0],
        /// The bus address of its [`CqRecord`](super::CqRecord).
        record: u64 = 0x38[63:0],
    }

    /// The payload of CREATE_CQ and MODIFY_CQ, which a ring's pages follow, and of QUERY_CQ's
    /// reply.
    pub struct CreateCq[0x100] {
        /// The CQ.
        context: CqContext = 0x00,
    }

    /// MODIFY_CQ.
    pub struct ModifyCq[8] {
        /// The CQ.
        cqn: u32 = 0x00[23:0],
        /// Which fields of the context count.
        fields: u32 = 0x04[31:0],
    }

    /// The end of every CQE.
    pub struct CqeTail[8] {
        /// A send WQE's operation.
        send_opcode: SendOpcode = 0x00[31:24],
        /// The QP or SQ.
        qpn: u32 = 0x00[23:0],
        /// The WQE: its first block in a send queue, its count in a receive queue, or its index in
        /// an SRQ.
        wqe_counter: u16 = 0x04[31:16],
        /// What it reports.
        opcode: CqeOpcode = 0x04[7:4],
        /// 1 or 2 if the data lies in the CQE's first 32 or 64 bytes, and 3 if it is compressed.
        format: u8 = 0x04[3:2],
        /// The sender asked for an event.
        solicited: bool = 0x04[1],
        /// The parity of the pass over the ring that wrote it.
        owner: bool = 0x04[0],
    }

    /// A completion.
    pub struct Cqe[0x40] {
        /// The low bits of a datagram's DLID.
        path_bits: u8 = 0x10[22:16],
        /// The sum of an IP packet's words.
        checksum: u16 = 0x14[31:16],
        /// The SLID.
        slid: u16 = 0x14[15:0],
        /// Not 0 if a GRH came with it.
        grh: u8 = 0x18[29:28],
        /// The service level.
        sl: u8 = 0x18[27:24],
        /// The QP that sent a datagram.
        source_qpn: u32 = 0x18[23:0],
        /// The TCP or UDP checksum is right.
        l4_ok: bool = 0x1c[26],
        /// The IP header's checksum is right.
        l3_ok: bool = 0x1c[25],
        /// The link header is right.
        l2_ok: bool = 0x1c[24],
        /// The kind of transport header: 0 for none, 1 for TCP, 2 for UDP.
        l4_type: u8 = 0x1c[22:20],
        /// The kind of network header: 0 for none, 1 for IPv6, 2 for IPv4.
        l3_type: u8 = 0x1c[19:18],
        /// The `user_index` of the QP, SQ or XRC SRQ. If that is [`NO_USER_INDEX`], or under CQE
        /// version 0, the SRQ's number or 0.
        user_index: u32 = 0x20[23:0],
        /// The immediate data or the invalidated key. Otherwise a datagram's P_Key, in the low
        /// half.
        immediate: u32 = 0x24[31:0],
        /// The bytes received or read.
        byte_count: u32 = 0x2c[31:0],
        /// The card's clock.
        timestamp: u64 = 0x30[63:0],
        /// The WQE and the outcome.
        tail: CqeTail = 0x38,
    }

    /// A completion with an error.
    pub struct ErrorCqe[0x40] {
        /// As in a [`Cqe`].
        user_index: u32 = 0x20[23:0],
        /// Tells the vendor more.
        vendor_syndrome: u8 = 0x34[15:8],
        /// Why.
        syndrome: Syndrome = 0x34[7:0],
        /// The WQE and the outcome.
        tail: CqeTail = 0x38,
    }
}
