// SPDX-License-Identifier: GPL-2.0

//! The contexts of an InfiniHost's objects.

use crate::{
    layout,
    qp::{CommonContext, Route},
};

/// Bytes in a multicast entry.
pub const MGM_ENTRY_SIZE: usize = 0x100;
/// Bytes in a responder's record of a read or atomic.
pub const RDB_ENTRY_SIZE: usize = 0x20;
/// Bytes in an MPT entry on Tavor, which does not report it.
pub const TAVOR_MPT_ENTRY_SIZE: usize = 0x40;
/// [`EqContext::state`] of a new EQ on Tavor.
pub const TAVOR_EQ_ARMED: u8 = 1;
/// [`EqContext::state`] of a new EQ on a mem-free card.
pub const MEMFREE_EQ_ARMED: u8 = 9;
/// [`Mpt::status`] in SW2HW_MPT, and of an entry that the card has given back.
pub const MPT_SOFTWARE_OWNS: u8 = 0xf;

layout! {
    /// A memory region.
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
        /// Log2 of a page in 4 KiB.
        log_page_size: u8 = 0x04[4:0],
        /// The key, with the index in the low bits. Tavor's WQEs give it as it is, and
        /// mem-free ones rotated left by 8.
        key: u32 = 0x08[31:0],
        /// Mem-free: a fast registration may give remote access.
        remote_access: bool = 0x0c[28],
        /// The protection domain.
        pd: u32 = 0x0c[23:0],
        /// The first address.
        start: u64 = 0x10[63:0],
        /// The length.
        length: u64 = 0x18[63:0],
        /// A window's region.
        lkey: u32 = 0x20[31:0],
        /// The windows bound to a region.
        window_count: u32 = 0x24[31:0],
        /// The most windows.
        window_count_limit: u32 = 0x28[31:0],
        /// The first MTT entry's address in card or context memory.
        mtt_address: u64 = 0x2c[63:0],
        /// Mem-free: the number of MTT entries.
        mtt_size: u32 = 0x34[31:0],
    }

    /// An event queue.
    pub struct EqContext[0x40] {
        /// 0 while all is well.
        status: u8 = 0x00[31:28],
        /// Set.
        hardware_owns: bool = 0x00[24],
        /// `start` is an address in the region `lkey`.
        translate: bool = 0x00[18],
        /// Do not check for overflow.
        ignore_overrun: bool = 0x00[17],
        /// Whether it is armed.
        state: u8 = 0x00[11:8],
        /// The ring's address.
        start: u64 = 0x04[63:0],
        /// Log2 of its entries.
        log_size: u8 = 0x0c[28:24],
        /// Tavor: the UAR of its doorbell.
        uar: u32 = 0x0c[23:0],
        /// Tavor: the protection domain.
        tavor_pd: u32 = 0x10[23:0],
        /// The interrupt pin, or 128 plus the MSI-X vector.
        intr: u8 = 0x14[7:0],
        /// Mem-free: the protection domain.
        memfree_pd: u32 = 0x18[23:0],
        /// The ring's region.
        lkey: u32 = 0x1c[31:0],
        /// The events consumed.
        consumer_index: u32 = 0x28[31:0],
        /// The events written.
        producer_index: u32 = 0x2c[31:0],
    }

    /// A completion queue. RESIZE_CQ takes `start`, `log_size` and `lkey` in the same places.
    pub struct CqContext[0x40] {
        /// 0 while all is well, 9 after an overflow.
        status: u8 = 0x00[31:28],
        /// `start` is an address in the region `lkey`.
        translate: bool = 0x00[18],
        /// Do not check for overflow.
        ignore_overrun: bool = 0x00[17],
        /// Whether it is armed.
        state: u8 = 0x00[11:8],
        /// The ring's address.
        start: u64 = 0x04[63:0],
        /// Log2 of its entries.
        log_size: u8 = 0x0c[28:24],
        /// The UAR of its doorbell.
        uar: u32 = 0x0c[23:0],
        /// Tavor: the EQ for its errors.
        error_eqn: u8 = 0x10[7:0],
        /// The EQ for its completions.
        eqn: u8 = 0x14[7:0],
        /// The protection domain.
        pd: u32 = 0x18[23:0],
        /// The ring's region.
        lkey: u32 = 0x1c[31:0],
        /// The producer index at the last event.
        last_notified_index: u32 = 0x20[31:0],
        /// The producer index at the last solicited entry.
        solicited_index: u32 = 0x24[31:0],
        /// The entries consumed.
        consumer_index: u32 = 0x28[31:0],
        /// The entries written.
        producer_index: u32 = 0x2c[31:0],
        /// Its number.
        cqn: u32 = 0x30[23:0],
        /// Mem-free: the doorbell record of its consumer index.
        ci_record: u32 = 0x34[31:0],
        /// Mem-free: the doorbell record that arms it.
        arm_record: u32 = 0x38[31:0],
    }

    /// A shared receive queue on Tavor.
    pub struct TavorSrqContext[0x20] {
        /// The high half of its WQEs' addresses.
        wqe_base: u32 = 0x00[31:0],
        /// A WQE's size in 16 bytes.
        wqe_size: u32 = 0x04[31:0],
        /// 0 while all is well.
        state: u8 = 0x08[31:28],
        /// The protection domain.
        pd: u32 = 0x08[23:0],
        /// The buffer's region.
        lkey: u32 = 0x0c[31:0],
        /// The UAR of its doorbell.
        uar: u32 = 0x10[23:0],
        /// The armed limit.
        limit: u16 = 0x14[31:16],
        /// The requests that it holds.
        wqe_count: u16 = 0x14[15:0],
    }

    /// A shared receive queue on a mem-free card.
    pub struct MemfreeSrqContext[0x30] {
        /// 0 while all is well.
        state: u8 = 0x00[31:28],
        /// Log2 of its WQEs.
        log_size: u8 = 0x00[27:24],
        /// Its number.
        srqn: u32 = 0x00[23:0],
        /// The buffer's region.
        lkey: u32 = 0x04[31:0],
        /// Its doorbell record.
        record: u32 = 0x08[31:0],
        /// Log2 of a WQE in 16 bytes.
        log_stride: u8 = 0x0c[31:29],
        /// The UAR of its doorbell record.
        uar: u32 = 0x0c[23:0],
        /// The buffer's address.
        wqe_base: u64 = 0x10[63:0],
        /// The EQ for its events.
        eqn: u8 = 0x18[31:24],
        /// The protection domain.
        pd: u32 = 0x18[23:0],
        /// The armed limit.
        limit: u16 = 0x1c[31:16],
        /// The requests that it holds.
        wqe_count: u16 = 0x1c[15:0],
        /// The requests consumed.
        wqe_counter: u16 = 0x20[15:0],
    }

    /// A QP's path.
    pub struct QpPath[0x20] {
        /// What both families have.
        route: Route = 0x00,
        /// The port.
        port: u8 = 0x00[25:24],
        /// The RNR retries; 7 is without end.
        rnr_retry: u8 = 0x04[31:29],
        /// The service level.
        sl: u8 = 0x0c[31:28],
    }

    /// A queue pair.
    pub struct QpContext[0x100] {
        /// What both families have.
        common: CommonContext = 0x00,
        /// A WQE may ask for an event. Drivers always set this.
        wqe_events: bool = 0x00[8],
        /// Tavor: the schedule queue.
        tavor_sched_queue: u8 = 0x04[3:0],
        /// Log2 of the receive WQEs.
        log_rq_size: u8 = 0x08[22:19],
        /// Log2 of one in 16 bytes.
        log_rq_stride: u8 = 0x08[18:16],
        /// Log2 of the send WQEs.
        log_sq_size: u8 = 0x08[14:11],
        /// Log2 of one in 16 bytes.
        log_sq_stride: u8 = 0x08[10:8],
        /// Mem-free: the schedule queue.
        memfree_sched_queue: u8 = 0x08[3:0],
        /// The primary path.
        primary: QpPath = 0x20,
        /// The alternate path.
        alternate: QpPath = 0x40,
        /// The protection domain.
        pd: u32 = 0x64[23:0],
        /// The high half of its WQEs' addresses.
        wqe_base: u32 = 0x68[31:0],
        /// The buffer's region.
        wqe_lkey: u32 = 0x6c[31:0],
        /// Log2 of the packets between requests for an ACK.
        ack_request_frequency: u8 = 0x70[31:28],
        /// Log2 of the packets in flight.
        flight_limit: u8 = 0x70[27:24],
        /// It may send reads.
        send_read: bool = 0x70[15],
        /// It may send writes.
        send_write: bool = 0x70[14],
        /// It may send atomics.
        send_atomic: bool = 0x70[13],
        /// Send without regard to end-to-end credits.
        ignore_credits: bool = 0x70[4],
        /// Every send completes with an entry.
        signal_all_sends: bool = 0x70[3],
        /// Mem-free: the send queue's offset in the buffer.
        send_wqe_base: u32 = 0x80[31:0],
        /// Mem-free: the send queue's doorbell record.
        send_record: u32 = 0x84[31:0],
        /// Every receive completes with an entry.
        signal_all_receives: bool = 0x90[3],
        /// The low half of the address of its responder's records.
        rdb_address: u32 = 0x98[31:0],
        /// Mem-free: the receive queue's offset in the buffer.
        receive_wqe_base: u32 = 0xa0[31:0],
        /// Mem-free: the receive queue's doorbell record.
        receive_record: u32 = 0xa4[31:0],
    }
}
