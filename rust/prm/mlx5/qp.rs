// SPDX-License-Identifier: GPL-2.0

//! QPs, their transitions, and multicast groups.
//!
//! A QP's buffer holds the receive queue, then the send queue.

use crate::{
    codes::codes,
    layout,
    qp::{Migration, QpState},
};

/// [`QpContext::atomic_mode`]: as InfiniBand defines atomics.
pub const ATOMIC_MODE_IB: u8 = 1;
/// [`QpContext::atomic_mode`]: masked atomics too, of 8 bytes.
pub const ATOMIC_MODE_CX: u8 = 2;
/// [`QpContext::atomic_mode`]: any of up to 8 bytes.
pub const ATOMIC_MODE_8_BYTES: u8 = 3;
/// [`QpContext::offload_mode`]: checksums and LSO for IPoIB.
pub const OFFLOAD_IPOIB: u8 = 1;
/// The payload of QUERY_QP's reply: [`QpParameters`], and room for an extension.
pub const QUERY_QP_REPLY_SIZE: usize = 0x1c0;
/// What a static rate is above InfiniBand's code for it. 0 is the port's own rate.
pub const STATIC_RATE_OFFSET: u8 = 5;

codes! {
    /// A QP's transport.
    pub struct Service(u8) {
        /// Reliable connection.
        RC = 0x0,
        /// Unreliable connection.
        UC = 0x1,
        /// Unreliable datagram.
        UD = 0x2,
        /// Extended reliable connection, at either end.
        XRC = 0x3,
        /// A port's QP0. It sends as UD does, and has a number like any other QP.
        QP0 = 0x7,
        /// A port's QP1, likewise.
        QP1 = 0x8,
        /// It only executes UMRs.
        UMR = 0xc,
    }
}

codes! {
    /// Where a QP's receive WQEs are.
    pub struct ReceiveQueueType(u8) {
        /// In its own buffer.
        OWN = 0,
        /// In an SRQ. XRC QPs have this too.
        SRQ = 1,
        /// It has none.
        NONE = 3,
    }
}

layout! {
    /// A QP's path.
    pub struct AddressPath[0x2c] {
        /// Packets do not leave the card.
        force_loopback: bool = 0x00[31],
        /// The P_Key's index.
        pkey_index: u16 = 0x00[15:0],
        /// Send a GRH.
        grh: bool = 0x04[23],
        /// The low bits of the SLID.
        path_bits: u8 = 0x04[22:16],
        /// The DLID.
        dlid: u16 = 0x04[15:0],
        /// The wait for an ACK, as an exponent of 4.096 µs; 0 is without end.
        ack_timeout: u8 = 0x08[31:27],
        /// The source GID.
        gid_index: u8 = 0x08[23:16],
        /// The rate; see [`STATIC_RATE_OFFSET`].
        static_rate: u8 = 0x08[11:8],
        /// The GRH's hop limit.
        hop_limit: u8 = 0x08[7:0],
        /// The GRH's traffic class.
        traffic_class: u8 = 0x0c[27:20],
        /// The GRH's flow label.
        flow_label: u32 = 0x0c[19:0],
        /// The DGID.
        dgid: [u8; 16] = 0x10,
        /// The service level.
        sl: u8 = 0x24[27:24],
        /// The port, from 1.
        port: u8 = 0x24[23:16],
    }

    /// A QP. CREATE_QP sets its queues, and each transition some of the rest.
    pub struct QpContext[0xe8] {
        /// The state, in a reply.
        state: QpState = 0x00[31:28],
        /// The transport.
        service: Service = 0x00[23:16],
        /// The path migration state.
        migration: Migration = 0x00[12:11],
        /// 1 to pad a write to the end of its cache line.
        end_padding: u8 = 0x00[3:2],
        /// WQEs are signed.
        wq_signature: bool = 0x04[31],
        /// It does not receive its own multicasts.
        block_multicast_loopback: bool = 0x04[30],
        /// A hint to the scheduler.
        latency_sensitive: bool = 0x04[28],
        /// The protection domain.
        pd: u32 = 0x04[23:0],
        /// The path MTU, as InfiniBand codes it.
        mtu: u8 = 0x08[31:29],
        /// Log2 of the longest message.
        log_max_message: u8 = 0x08[28:24],
        /// Log2 of the receive WQEs.
        log_rq_size: u8 = 0x08[22:19],
        /// Log2 of a receive WQE's size in 16 bytes.
        log_rq_stride: u8 = 0x08[18:16],
        /// It has no send queue.
        no_sq: bool = 0x08[15],
        /// Log2 of the send queue's blocks.
        log_sq_size: u8 = 0x08[14:11],
        /// The clock of its time stamps: 0 for free-running, 1 for the default.
        timestamp_format: u8 = 0x08[7:6],
        /// It may use the reserved L_Key.
        reserved_lkey: bool = 0x08[4],
        /// 0, or [`OFFLOAD_IPOIB`].
        offload_mode: u8 = 0x08[3:0],
        /// Its set of queue counters.
        counter_set: u8 = 0x0c[31:24],
        /// The UAR of its doorbells.
        uar: u32 = 0x0c[23:0],
        /// What its CQEs carry.
        user_index: u32 = 0x10[23:0],
        /// Log2 of its pages' size in 4 KiB.
        log_page_size: u8 = 0x14[28:24],
        /// Its peer's number.
        remote_qpn: u32 = 0x14[23:0],
        /// The path.
        primary: AddressPath = 0x18,
        /// The alternate path.
        alternate: AddressPath = 0x44,
        /// Log2 of the packets between requests for an ACK.
        log_ack_request_frequency: u8 = 0x70[31:28],
        /// Log2 of the reads and atomics outstanding.
        log_max_requester: u8 = 0x70[23:21],
        /// The retries.
        retry_count: u8 = 0x70[18:16],
        /// The RNR retries.
        rnr_retry: u8 = 0x70[15:13],
        /// It may register memory by bus addresses.
        fast_register: bool = 0x70[11],
        /// The next PSN to send.
        next_send_psn: u32 = 0x78[23:0],
        /// The CQ for sends.
        send_cqn: u32 = 0x7c[23:0],
        /// The source QP that its datagrams name, if the card lets that be set.
        deth_source_qpn: u32 = 0x80[23:0],
        /// The last PSN acknowledged.
        last_acked_psn: u32 = 0x88[23:0],
        /// The send sequence number.
        ssn: u32 = 0x8c[23:0],
        /// Log2 of the reads and atomics being answered.
        log_max_responder: u8 = 0x90[23:21],
        /// Which atomics it answers; see [`ATOMIC_MODE_IB`].
        atomic_mode: u8 = 0x90[19:16],
        /// Allow reads.
        remote_read: bool = 0x90[15],
        /// Allow writes.
        remote_write: bool = 0x90[14],
        /// Allow atomics.
        remote_atomic: bool = 0x90[13],
        /// Where the buffer starts in its first page, in 64ths of a page.
        page_offset: u8 = 0x90[11:6],
        /// The wait that an RNR NAK asks for.
        min_rnr_timer: u8 = 0x94[28:24],
        /// The next PSN expected.
        next_receive_psn: u32 = 0x94[23:0],
        /// The XRC domain.
        xrcd: u32 = 0x98[23:0],
        /// The CQ for receives.
        receive_cqn: u32 = 0x9c[23:0],
        /// The bus address of its [`QueueRecord`](super::QueueRecord).
        record: u64 = 0xa0[63:0],
        /// The Q_Key.
        qkey: u32 = 0xa8[31:0],
        /// Where its receive WQEs are.
        rq_type: ReceiveQueueType = 0xac[26:24],
        /// Its SRQ.
        srqn: u32 = 0xac[23:0],
        /// The message sequence number.
        msn: u32 = 0xb0[23:0],
        /// The send blocks consumed.
        sq_consumed: u16 = 0xb4[31:16],
        /// The send blocks posted.
        sq_posted: u16 = 0xb4[15:0],
        /// The receives consumed.
        rq_consumed: u32 = 0xb8[31:0],
        /// The receives posted.
        rq_posted: u32 = 0xbc[31:0],
        /// The responses that may be scattered into a CQE: 0x11 up to 32 bytes, 0x22 up to 64.
        scatter_responses: u8 = 0xc4[15:8],
        /// The requests that may be: 1 up to 32 bytes, 2 up to 64.
        scatter_requests: u8 = 0xc4[7:0],
    }

    /// Which optional attributes a transition sets.
    pub struct QpOptions[4] {
        /// The set of queue counters.
        counter_set: bool = 0x00[25],
        /// The CQ for receives.
        receive_cqn: bool = 0x00[19],
        /// The SRQ.
        srqn: bool = 0x00[18],
        /// The port.
        port: bool = 0x00[16],
        /// The port of a bond.
        lag_affinity: bool = 0x00[15],
        /// The primary path's time-out.
        ack_timeout: bool = 0x00[14],
        /// The RNR retries.
        rnr_retry: bool = 0x00[13],
        /// The retries.
        retry_count: bool = 0x00[12],
        /// The path migration state.
        migration: bool = 0x00[10],
        /// The reads and atomics being answered.
        max_responder: bool = 0x00[9],
        /// The reads and atomics outstanding.
        max_requester: bool = 0x00[8],
        /// The primary path's address.
        primary_path: bool = 0x00[7],
        /// The RNR timer.
        min_rnr_timer: bool = 0x00[6],
        /// The Q_Key.
        qkey: bool = 0x00[5],
        /// The P_Key index.
        pkey_index: bool = 0x00[4],
        /// Remote write access.
        remote_write: bool = 0x00[3],
        /// Remote atomic access.
        remote_atomic: bool = 0x00[2],
        /// Remote read access.
        remote_read: bool = 0x00[1],
        /// The whole alternate path.
        alternate_path: bool = 0x00[0],
    }

    /// The payload of CREATE_QP, which the buffer's pages follow; of a transition other than to
    /// Error or Reset; and of QUERY_QP's reply.
    pub struct QpParameters[0x100] {
        /// What a transition sets besides what it must.
        options: QpOptions = 0x00,
        /// The QP.
        context: QpContext = 0x08,
    }

    /// The payload of ATTACH_TO_MCG and DETACH_FROM_MCG, whose inline argument is the QP.
    pub struct MulticastGroup[0x10] {
        /// The group.
        gid: [u8; 16] = 0x00,
    }
}
