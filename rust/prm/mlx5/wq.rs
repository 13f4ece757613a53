// SPDX-License-Identifier: GPL-2.0

//! Work queues that are objects of their own: RMPs, XRC SRQs, and Ethernet's SQs with their TISes.

use crate::{codes::codes, layout};

/// [`WorkQueue::kind`] of an RMP: each WQE names the next.
pub const WQ_LINKED_LIST: u8 = 0;
/// [`WorkQueue::kind`] of an SQ.
pub const WQ_CYCLIC: u8 = 1;
/// ARM_XRC_SRQ's modifier.
pub const ARM_XRC_SRQ_LIMIT: u16 = 1;
/// [`XrcSrqContext::state`] once it has failed. Until then it is 0.
pub const XRC_SRQ_ERROR: u8 = 1;

codes! {
    /// The state of an RMP or an SQ.
    pub struct QueueState(u8) {
        /// An SQ is made in this state.
        RESET = 0,
        /// An RMP is made in this one.
        READY = 1,
        /// It has failed.
        ERROR = 3,
    }
}

layout! {
    /// The ring of an RMP or an SQ.
    pub struct WorkQueue[0xc0] {
        /// [`WQ_LINKED_LIST`] or [`WQ_CYCLIC`].
        kind: u8 = 0x00[31:28],
        /// WQEs are signed.
        wq_signature: bool = 0x00[27],
        /// 1 to pad a write to the end of its cache line.
        end_padding: u8 = 0x00[26:25],
        /// Where the ring starts in its first page, in 64ths of a page.
        page_offset: u8 = 0x04[20:16],
        /// An event comes when fewer WQEs than this are left; 0 for none.
        limit: u16 = 0x04[15:0],
        /// The protection domain.
        pd: u32 = 0x08[23:0],
        /// The UAR of an SQ's doorbells.
        uar: u32 = 0x0c[23:0],
        /// The bus address of its [`QueueRecord`](super::QueueRecord).
        record: u64 = 0x10[63:0],
        /// The entries consumed.
        consumed: u32 = 0x18[31:0],
        /// The entries posted.
        posted: u32 = 0x1c[31:0],
        /// Log2 of an entry's size in bytes.
        log_stride: u8 = 0x20[19:16],
        /// Log2 of its pages' size in 4 KiB.
        log_page_size: u8 = 0x20[12:8],
        /// Log2 of the number of entries.
        log_size: u8 = 0x20[4:0],
    }

    /// MODIFY_RMP and MODIFY_SQ.
    pub struct ModifyQueue[8] {
        /// The state that it is in.
        state: QueueState = 0x00[31:28],
        /// The queue.
        number: u32 = 0x00[23:0],
    }

    /// The payload of CREATE_RMP, which the ring's pages follow; of MODIFY_RMP; and of QUERY_RMP's
    /// reply.
    pub struct RmpParameters[0x100] {
        /// MODIFY_RMP sets the limit.
        set_limit: bool = 0x04[0],
        /// The state.
        state: QueueState = 0x10[23:20],
        /// Its WQEs are a ring, and do not name the next.
        cyclic: bool = 0x14[31],
        /// The ring.
        wq: WorkQueue = 0x40,
    }

    /// The payload of CREATE_XRC_SRQ, which the ring's pages follow, and of QUERY_XRC_SRQ's reply.
    pub struct XrcSrqContext[0x100] {
        /// 0, or [`XRC_SRQ_ERROR`].
        state: u8 = 0x00[31:28],
        /// Log2 of the number of WQEs.
        log_size: u8 = 0x00[27:24],
        /// WQEs are signed.
        wq_signature: bool = 0x04[31],
        /// It may use the reserved L_Key.
        reserved_lkey: bool = 0x04[28],
        /// Log2 of a WQE's size in 16 bytes.
        log_stride: u8 = 0x04[26:24],
        /// The XRC domain.
        xrcd: u32 = 0x04[23:0],
        /// Where the ring starts in its first page, in 64ths of a page.
        page_offset: u8 = 0x08[31:26],
        /// The CQ for receives.
        cqn: u32 = 0x08[23:0],
        /// Log2 of its pages' size in 4 KiB.
        log_page_size: u8 = 0x10[29:24],
        /// What its CQEs carry.
        user_index: u32 = 0x10[23:0],
        /// The protection domain.
        pd: u32 = 0x18[23:0],
        /// An event comes when fewer WQEs than this are left; 0 for none.
        limit: u16 = 0x1c[31:16],
        /// The WQEs consumed.
        consumed: u16 = 0x1c[15:0],
        /// The bus address of its doorbell record.
        record: u64 = 0x28[63:0],
    }

    /// ARM_XRC_SRQ.
    pub struct ArmXrcSrq[8] {
        /// The SRQ.
        number: u32 = 0x00[23:0],
        /// Its limit.
        limit: u16 = 0x04[15:0],
    }

    /// The payload of CREATE_TIS and MODIFY_TIS.
    pub struct TisParameters[0xb0] {
        /// MODIFY_TIS sets the priority.
        set_priority: bool = 0x04[0],
        /// The Ethernet priority, times two.
        priority: u8 = 0x10[19:16],
        /// The transport domain.
        transport_domain: u32 = 0x34[23:0],
    }

    /// The payload of CREATE_SQ, which the ring's pages follow; of MODIFY_SQ; and of QUERY_SQ's
    /// reply.
    pub struct SqParameters[0x100] {
        /// It may use the reserved L_Key.
        reserved_lkey: bool = 0x10[31],
        /// It may register memory by bus addresses.
        fast_register: bool = 0x10[29],
        /// In Error it flushes its WQEs.
        flush_in_error: bool = 0x10[28],
        /// The headers that its WQEs have inline: 0 for none, 1 for Ethernet's.
        min_inline_mode: u8 = 0x10[26:24],
        /// The state; in MODIFY_SQ, the new one.
        state: QueueState = 0x10[23:20],
        /// Its WQEs may say where their headers are.
        allow_swp: bool = 0x10[18],
        /// The clock of its time stamps: 0 for free-running, 1 for the default.
        timestamp_format: u8 = 0x10[5:4],
        /// What its CQEs carry.
        user_index: u32 = 0x14[23:0],
        /// The CQ.
        cqn: u32 = 0x18[23:0],
        /// The number of TISes: 1.
        tis_count: u16 = 0x30[31:16],
        /// The TIS.
        tisn: u32 = 0x3c[23:0],
        /// The ring.
        wq: WorkQueue = 0x40,
    }
}
