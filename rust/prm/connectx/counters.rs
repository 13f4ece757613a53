// SPDX-License-Identifier: GPL-2.0

//! The error counters of DIAG_RPRT.

use crate::layout;

/// DIAG_RPRT's opcode modifier for [`Diagnostics`]. Its input modifier is a port, or 0 for the card.
pub const TRANSPORT_ERRORS: u8 = 2;
/// In [`QueryDevCap::flags3`](super::QueryDevCap::flags3): DIAG_RPRT takes a port, and has
/// [`Diagnostics::rq_num_dup`] and [`Diagnostics::sq_num_to`].
pub const DIAGNOSTICS_BY_PORT: u32 = 1 << 17;

layout! {
    /// DIAG_RPRT's reply. `rq` is the responder, and `sq` the requester.
    pub struct Diagnostics[0x200] {
        /// Receives with a local length error.
        rq_num_lle: u32 = 0x000[31:0],
        /// Sends with one.
        sq_num_lle: u32 = 0x004[31:0],
        /// Receives with a local QP operation error.
        rq_num_lqpoe: u32 = 0x008[31:0],
        /// Sends with one.
        sq_num_lqpoe: u32 = 0x00c[31:0],
        /// Receives with a local protection error.
        rq_num_lpe: u32 = 0x018[31:0],
        /// Sends with one.
        sq_num_lpe: u32 = 0x01c[31:0],
        /// Receives that were flushed.
        rq_num_wrfe: u32 = 0x020[31:0],
        /// Sends that were flushed.
        sq_num_wrfe: u32 = 0x024[31:0],
        /// Memory window binds that failed.
        sq_num_mwbe: u32 = 0x02c[31:0],
        /// Bad responses.
        sq_num_bre: u32 = 0x034[31:0],
        /// Requests that the peer found invalid.
        sq_num_rire: u32 = 0x044[31:0],
        /// Invalid requests from a peer.
        rq_num_rire: u32 = 0x048[31:0],
        /// Requests that broke the peer's access rights.
        sq_num_rae: u32 = 0x04c[31:0],
        /// Requests from a peer that broke access rights.
        rq_num_rae: u32 = 0x050[31:0],
        /// Requests that failed at the peer.
        sq_num_roe: u32 = 0x054[31:0],
        /// Requests that ran out of transport retries.
        sq_num_tree: u32 = 0x05c[31:0],
        /// Requests that ran out of RNR retries.
        sq_num_rree: u32 = 0x064[31:0],
        /// RNR NAKs sent.
        rq_num_rnr: u32 = 0x068[31:0],
        /// RNR NAKs received.
        sq_num_rnr: u32 = 0x06c[31:0],
        /// Requests that came out of sequence.
        rq_num_oos: u32 = 0x100[31:0],
        /// Sequence NAKs received.
        sq_num_oos: u32 = 0x104[31:0],
        /// Datagrams dropped for want of a receive WQE. Only the card has it, not a port.
        rq_num_udsdprd: u32 = 0x118[31:0],
        /// Duplicate requests.
        rq_num_dup: u32 = 0x130[31:0],
        /// ACK time-outs.
        sq_num_to: u32 = 0x134[31:0],
        /// CQ overflows. Only the card has it, not a port.
        num_cqovf: u32 = 0x1a0[31:0],
    }
}
