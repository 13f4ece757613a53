// SPDX-License-Identifier: GPL-2.0

//! WQE segments, opcodes and completion syndromes that both families share.

use crate::{codes::codes, layout, qp::AddressVector};

/// Ends a scatter list that does not fill its WQE.
pub const INVALID_LKEY: u32 = 0x100;
/// What Mellanox's own driver and illumos end a list with on Tavor.
pub const TAVOR_INVALID_LKEY: u32 = 1;

codes! {
    /// A send request's operation. InfiniHost has the sends, writes, read and plain atomics.
    pub struct SendOpcode(u8) {
        /// Nothing.
        NOP = 0x00,
        /// Send with invalidate.
        SEND_INVALIDATE = 0x01,
        /// RDMA write.
        RDMA_WRITE = 0x08,
        /// RDMA write with immediate data.
        RDMA_WRITE_IMM = 0x09,
        /// Send.
        SEND = 0x0a,
        /// Send with immediate data.
        SEND_IMM = 0x0b,
        /// A TCP send that the card segments.
        LSO = 0x0e,
        /// RDMA read.
        RDMA_READ = 0x10,
        /// Atomic compare and swap.
        COMPARE_SWAP = 0x11,
        /// Atomic fetch and add.
        FETCH_ADD = 0x12,
        /// Compare and swap of chosen bits.
        MASKED_COMPARE_SWAP = 0x14,
        /// Fetch and add in separate fields.
        MASKED_FETCH_ADD = 0x15,
        /// Bind a memory window.
        BIND_WINDOW = 0x18,
        /// Register a region.
        FAST_REGISTER = 0x19,
        /// Invalidate a key.
        LOCAL_INVALIDATE = 0x1b,
    }
}

codes! {
    /// Why a WQE failed.
    pub struct Syndrome(u8) {
        /// The message did not fit.
        LOCAL_LENGTH = 0x01,
        /// The request is malformed.
        LOCAL_QP_OPERATION = 0x02,
        /// The end-to-end context failed.
        LOCAL_EEC_OPERATION = 0x03,
        /// An L_Key does not allow it.
        LOCAL_PROTECTION = 0x04,
        /// The QP is in an error state.
        FLUSHED = 0x05,
        /// A memory management request failed.
        WINDOW_BIND = 0x06,
        /// The response makes no sense.
        BAD_RESPONSE = 0x10,
        /// An incoming write with immediate data broke access rights.
        LOCAL_ACCESS = 0x11,
        /// The responder found it invalid.
        REMOTE_INVALID_REQUEST = 0x12,
        /// The R_Key does not allow it.
        REMOTE_ACCESS = 0x13,
        /// The responder failed.
        REMOTE_OPERATION = 0x14,
        /// No answer came.
        RETRY_EXCEEDED = 0x15,
        /// The responder stayed unready.
        RNR_RETRY_EXCEEDED = 0x16,
        /// The reliable datagram domains differ.
        LOCAL_RDD_VIOLATION = 0x20,
        /// The responder refused a reliable datagram.
        REMOTE_INVALID_RD_REQUEST = 0x21,
        /// The requester gave up.
        REMOTE_ABORTED = 0x22,
        /// There is no such end-to-end context.
        INVALID_EECN = 0x23,
        /// The end-to-end context is in the wrong state.
        INVALID_EEC_STATE = 0x24,
    }
}

layout! {
    /// A scatter or gather entry.
    pub struct DataSegment[16] {
        /// Clear; see [`InlineSegment`].
        inline: bool = 0x00[31],
        /// The length. On InfiniHost 0 means 2 GiB.
        byte_count: u32 = 0x00[30:0],
        /// The region.
        lkey: u32 = 0x04[31:0],
        /// The address in it.
        address: u64 = 0x08[63:0],
    }

    /// Precedes data inside a request. On ConnectX none crosses a 64-byte boundary.
    pub struct InlineSegment[4] {
        /// Set.
        inline: bool = 0x00[31],
        /// The length.
        byte_count: u16 = 0x00[9:0],
    }

    /// The target of an RDMA or atomic operation.
    pub struct RemoteSegment[16] {
        /// The address.
        address: u64 = 0x00[63:0],
        /// The region or window.
        rkey: u32 = 0x08[31:0],
    }

    /// An atomic's operands. A masked compare and swap has a second one, of masks.
    pub struct AtomicSegment[16] {
        /// The value to store or add.
        swap_add: u64 = 0x00[63:0],
        /// The value to expect; in a masked add, the top bit of each field.
        compare: u64 = 0x08[63:0],
    }

    /// A datagram's destination, on a mem-free card or a ConnectX.
    pub struct DatagramSegment[48] {
        /// The path.
        av: AddressVector = 0x00,
        /// The QP.
        qpn: u32 = 0x20[23:0],
        /// Its Q_Key; with the top bit set, the sender's own.
        qkey: u32 = 0x24[31:0],
    }

    /// Binds a memory window.
    pub struct BindSegment[32] {
        /// Allow atomics.
        atomic: bool = 0x00[31],
        /// Allow writes.
        remote_write: bool = 0x00[30],
        /// Allow reads.
        remote_read: bool = 0x00[29],
        /// ConnectX: it is a type 2 window.
        type2: bool = 0x04[31],
        /// ConnectX: its addresses start at 0.
        zero_based: bool = 0x04[30],
        /// The window's new key.
        new_rkey: u32 = 0x08[31:0],
        /// The region.
        lkey: u32 = 0x0c[31:0],
        /// The start in the region.
        address: u64 = 0x10[63:0],
        /// The length.
        length: u64 = 0x18[63:0],
    }

    /// The doorbell record of a receive queue or SRQ.
    pub struct ReceiveRecord[4] {
        /// The requests posted.
        counter: u16 = 0x00[15:0],
    }

    /// The first segment of an SRQ's request.
    pub struct SrqNextSegment[16] {
        /// The request after it.
        next_index: u16 = 0x00[15:0],
    }

    /// What a send WQE of QP0 or QP1 repeats of its headers, in its third and fourth words.
    pub struct MlxRoute[8] {
        /// Send on VL 15.
        vl15: bool = 0x00[17],
        /// Leave the header's SLID as it is. Otherwise the card ORs the port's LID into it.
        keep_slid: bool = 0x00[16],
        /// The rate.
        static_rate: u8 = 0x00[15:12],
        /// The service level.
        sl: u8 = 0x00[11:8],
        /// The DLID.
        dlid: u16 = 0x04[31:16],
    }
}
