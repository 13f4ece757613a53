// SPDX-License-Identifier: GPL-2.0

//! A port's counters. Each layout is a payload, unless it says otherwise.

use crate::layout;

/// [`PortErrors::group`] for the counters that InfiniBand's PortCounters attribute has.
pub const INFINIBAND_COUNTERS: u8 = 0x20;
/// The size of the payload of QUERY_VPORT_COUNTER, which is zeros.
pub const VPORT_COUNTER_QUERY_SIZE: usize = 0x10;

layout! {
    /// The PPCNT register, for the group [`INFINIBAND_COUNTERS`].
    pub struct PortErrors[0x100] {
        /// The port, from 1.
        port: u8 = 0x00[23:16],
        /// Which counters follow.
        group: u8 = 0x00[5:0],
        /// Bad symbols.
        symbol_errors: u16 = 0x08[31:16],
        /// Links retrained.
        link_recoveries: u8 = 0x08[15:8],
        /// Links lost.
        link_downs: u8 = 0x08[7:0],
        /// Bad packets received.
        receive_errors: u16 = 0x0c[31:16],
        /// Packets that came marked as bad.
        remote_physical_errors: u16 = 0x0c[15:0],
        /// Packets with no route.
        switch_relay_errors: u16 = 0x10[31:16],
        /// Packets not sent.
        transmit_discards: u16 = 0x10[15:0],
        /// Packets filtered on the way out.
        transmit_constraint_errors: u8 = 0x14[31:24],
        /// Packets filtered on the way in.
        receive_constraint_errors: u8 = 0x14[23:16],
        /// Bursts of link errors.
        link_integrity_errors: u8 = 0x14[7:4],
        /// Bursts of overruns.
        buffer_overruns: u8 = 0x14[3:0],
        /// SMPs dropped.
        vl15_dropped: u16 = 0x18[15:0],
        /// Ticks spent waiting for credits.
        transmit_wait: u32 = 0x2c[31:0],
    }

    /// The inline arguments of QUERY_VPORT_COUNTER.
    pub struct VportCounterQuery[8] {
        /// The port, if the function has two; otherwise 0.
        port: u8 = 0x00[19:16],
    }

    /// The RDMA traffic in QUERY_VPORT_COUNTER's reply.
    pub struct VportCounters[0x200] {
        /// Unicast packets received.
        unicast_receive_packets: u64 = 0x20[63:0],
        /// Their bytes.
        unicast_receive_bytes: u64 = 0x28[63:0],
        /// Unicast packets sent.
        unicast_transmit_packets: u64 = 0x30[63:0],
        /// Their bytes.
        unicast_transmit_bytes: u64 = 0x38[63:0],
        /// Multicast packets received.
        multicast_receive_packets: u64 = 0x40[63:0],
        /// Their bytes.
        multicast_receive_bytes: u64 = 0x48[63:0],
        /// Multicast packets sent.
        multicast_transmit_packets: u64 = 0x50[63:0],
        /// Their bytes.
        multicast_transmit_bytes: u64 = 0x58[63:0],
    }

    /// The inline result of ALLOC_Q_COUNTER, and the inline argument of DEALLOC_Q_COUNTER.
    pub struct CounterSet[8] {
        /// Its number.
        number: u8 = 0x00[7:0],
    }

    /// QUERY_Q_COUNTER.
    pub struct CounterSetQuery[0x10] {
        /// The set.
        number: u8 = 0x0c[7:0],
    }

    /// The counters in its reply. Some need a capability, which is named before the first of them.
    pub struct QueueCounters[0xf0] {
        /// RDMA writes received.
        rx_write_requests: u32 = 0x00[31:0],
        /// RDMA reads received.
        rx_read_requests: u32 = 0x08[31:0],
        /// Atomics received.
        rx_atomic_requests: u32 = 0x10[31:0],
        /// Requests to connect to a DC target.
        rx_dct_connect: u32 = 0x18[31:0],
        /// Packets dropped for want of a receive WQE.
        out_of_buffer: u32 = 0x20[31:0],
        /// Requests out of sequence; needs `out_of_sequence_counter`.
        out_of_sequence: u32 = 0x28[31:0],
        /// Requests received twice; needs `retransmission_counters`.
        duplicate_request: u32 = 0x30[31:0],
        /// RNR NAKs received.
        rnr_nak_retry_err: u32 = 0x38[31:0],
        /// NAKs for a sequence error received.
        packet_seq_err: u32 = 0x40[31:0],
        /// Responses that skipped a read or an atomic.
        implied_nak_seq_err: u32 = 0x48[31:0],
        /// Waits for an ACK that timed out.
        local_ack_timeout_err: u32 = 0x50[31:0],
        /// Sends that ran out of RNR retries; needs `error_counters`.
        req_rnr_retries_exceeded: u32 = 0x60[31:0],
        /// Receives that were too short.
        resp_local_length_error: u32 = 0x68[31:0],
        /// Receives that ended with an error.
        resp_cqe_error: u32 = 0x80[31:0],
        /// Sends that ended with an error.
        req_cqe_error: u32 = 0x84[31:0],
        /// Sends that the responder found invalid.
        req_remote_invalid_request: u32 = 0x90[31:0],
        /// Sends that the responder's key did not allow.
        req_remote_access_errors: u32 = 0x98[31:0],
        /// Requests received that a key did not allow.
        resp_remote_access_errors: u32 = 0x9c[31:0],
        /// Sends that ran out of retries.
        req_transport_retries_exceeded: u32 = 0xa4[31:0],
        /// Receives flushed.
        resp_cqe_flush_error: u32 = 0xac[31:0],
        /// Sends flushed.
        req_cqe_flush_error: u32 = 0xb0[31:0],
        /// Adaptive retransmissions; this and the rest need no capability.
        roce_adp_retrans: u32 = 0xb8[31:0],
        /// Their time-outs.
        roce_adp_retrans_to: u32 = 0xbc[31:0],
        /// Slow restarts.
        roce_slow_restart: u32 = 0xc0[31:0],
        /// Congestion notifications that they caused.
        roce_slow_restart_cnps: u32 = 0xc4[31:0],
        /// Changes of state to slow restart.
        roce_slow_restart_trans: u32 = 0xc8[31:0],
    }
}
