// SPDX-License-Identifier: GPL-2.0

//! What both families' queue pair contexts share.

use crate::{codes::codes, layout};

/// Where the context lies in a QP command's mailbox, after [`QpOptions`].
pub const QP_CONTEXT_OFFSET: usize = 8;

codes! {
    /// A QP's state.
    pub struct QpState(u8) {
        /// Reset.
        RESET = 0,
        /// Init.
        INIT = 1,
        /// Ready to Receive.
        RTR = 2,
        /// Ready to Send.
        RTS = 3,
        /// Send Queue Error.
        SQ_ERROR = 4,
        /// Send Queue Drained.
        SQD = 5,
        /// Error.
        ERROR = 6,
        /// On the way to Send Queue Drained.
        DRAINING = 7,
    }
}

codes! {
    /// A QP's transport.
    pub struct Service(u8) {
        /// Reliable connection.
        RC = 0,
        /// Unreliable connection.
        UC = 1,
        /// Unreliable datagram.
        UD = 3,
        /// Extended reliable connection; ConnectX only.
        XRC = 6,
        /// Software builds the headers: QP0 and QP1.
        MLX = 7,
    }
}

codes! {
    /// A QP's path migration state.
    pub struct Migration(u8) {
        /// Ready to migrate.
        ARMED = 0,
        /// An alternate path is loaded.
        REARM = 1,
        /// No alternate path is in force.
        MIGRATED = 3,
    }
}

layout! {
    /// The start of a QP command's mailbox: which optional attributes it sets.
    pub struct QpOptions[8] {
        /// ConnectX: the counter set.
        counter_index: bool = 0x00[20],
        /// The schedule queue, which on ConnectX holds the port and the SL.
        sched_queue: bool = 0x00[16],
        /// InfiniHost: the primary path's RNR retries.
        infinihost_rnr_retry: bool = 0x00[15],
        /// The primary path's time-out.
        ack_timeout: bool = 0x00[14],
        /// The RNR retries; on InfiniHost, the alternate path's.
        rnr_retry: bool = 0x00[13],
        /// The retries.
        retry_count: bool = 0x00[12],
        /// InfiniHost: the port.
        port: bool = 0x00[11],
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

    /// The part of a QP's path that InfiniHost and ConnectX have in the same places.
    pub struct Route[0x20] {
        /// The P_Key's index.
        pkey_index: u8 = 0x00[6:0],
        /// Send a GRH.
        grh: bool = 0x04[23],
        /// The low bits of the SLID.
        path_bits: u8 = 0x04[22:16],
        /// The DLID.
        dlid: u16 = 0x04[15:0],
        /// The wait for an ACK, as an exponent of 4.096 µs; 0 is without end.
        ack_timeout: u8 = 0x08[31:27],
        /// The source GID.
        gid_index: u8 = 0x08[22:16],
        /// The rate.
        static_rate: u8 = 0x08[15:8],
        /// The GRH's hop limit.
        hop_limit: u8 = 0x08[7:0],
        /// The GRH's traffic class.
        traffic_class: u8 = 0x0c[27:20],
        /// The GRH's flow label.
        flow_label: u32 = 0x0c[19:0],
        /// The DGID.
        dgid: [u8; 16] = 0x10,
    }

    /// The part of a QP's context that InfiniHost and ConnectX have in the same places.
    pub struct CommonContext[0xb8] {
        /// The state.
        state: QpState = 0x00[31:28],
        /// The transport.
        service: Service = 0x00[19:16],
        /// The path migration state.
        migration: Migration = 0x00[12:11],
        /// The path MTU, as InfiniBand codes it.
        mtu: u8 = 0x08[31:29],
        /// Log2 of the longest message.
        log_max_message: u8 = 0x08[28:24],
        /// The UAR of its doorbells.
        uar: u32 = 0x0c[23:0],
        /// Its number.
        qpn: u32 = 0x10[23:0],
        /// Its peer's number.
        remote_qpn: u32 = 0x14[23:0],
        /// Log2 of the reads and atomics outstanding.
        log_max_requester: u8 = 0x70[23:21],
        /// The retries.
        retry_count: u8 = 0x70[18:16],
        /// The next PSN to send.
        next_send_psn: u32 = 0x78[23:0],
        /// The CQ for sends.
        send_cqn: u32 = 0x7c[23:0],
        /// The last PSN acknowledged.
        last_acked_psn: u32 = 0x88[23:0],
        /// The send sequence number.
        ssn: u32 = 0x8c[23:0],
        /// Log2 of the reads and atomics being answered.
        log_max_responder: u8 = 0x90[23:21],
        /// Allow reads.
        remote_read: bool = 0x90[15],
        /// Allow writes.
        remote_write: bool = 0x90[14],
        /// Allow atomics.
        remote_atomic: bool = 0x90[13],
        /// Send no end-to-end credits, as with an SRQ.
        no_credits: bool = 0x90[4],
        /// The wait that an RNR NAK asks for.
        min_rnr_timer: u8 = 0x94[28:24],
        /// The next PSN expected.
        next_receive_psn: u32 = 0x94[23:0],
        /// The CQ for receives.
        receive_cqn: u32 = 0x9c[23:0],
        /// The Q_Key.
        qkey: u32 = 0xa8[31:0],
        /// It receives from an SRQ.
        use_srq: bool = 0xac[24],
        /// That SRQ.
        srqn: u32 = 0xac[23:0],
        /// The message sequence number.
        msn: u32 = 0xb0[23:0],
        /// The receives consumed; not on Tavor.
        rq_wqe_counter: u16 = 0xb4[31:16],
        /// The sends consumed; not on Tavor.
        sq_wqe_counter: u16 = 0xb4[15:0],
    }

    /// Where a datagram goes.
    pub struct AddressVector[32] {
        /// ConnectX: it does not leave the card.
        force_loopback: bool = 0x00[31],
        /// The port.
        port: u8 = 0x00[25:24],
        /// The protection domain.
        pd: u32 = 0x00[23:0],
        /// Send a GRH.
        grh: bool = 0x04[23],
        /// The low bits of the SLID.
        path_bits: u8 = 0x04[22:16],
        /// The DLID.
        dlid: u16 = 0x04[15:0],
        /// The source GID; InfiniHost counts on from port 1's table into port 2's.
        gid_index: u8 = 0x08[23:16],
        /// InfiniHost: 3, for 2 KiB.
        max_message: u8 = 0x08[13:12],
        /// The rate, as the family codes it.
        static_rate: u8 = 0x08[11:8],
        /// The GRH's hop limit.
        hop_limit: u8 = 0x08[7:0],
        /// The service level.
        sl: u8 = 0x0c[31:28],
        /// The GRH's traffic class.
        traffic_class: u8 = 0x0c[27:20],
        /// The GRH's flow label.
        flow_label: u32 = 0x0c[19:0],
        /// The DGID. Without a GRH, InfiniHost needs its last byte to be 2.
        dgid: [u8; 16] = 0x10,
    }
}
