// SPDX-License-Identifier: GPL-2.0

//! The registers of a UAR, and the doorbell records in host memory that go with them.
//!
//! UAR n is page n of BAR 0. A page is 4 KiB under `uar_4k`, and otherwise as large as
//! `log_uar_page_size` says.

use crate::layout;

/// The offset of the [`CqDoorbell`].
pub const CQ_DOORBELL: usize = 0x20;
/// The offset of the [`EqDoorbell`] that also arms the EQ.
pub const EQ_ARM_DOORBELL: usize = 0x40;
/// The offset of the [`EqDoorbell`] that only frees entries.
pub const EQ_UPDATE_DOORBELL: usize = 0x48;
/// The offset of the first BlueFlame register.
///
/// A register has two halves, which are used in turn. A send's doorbell is the first 8 bytes of its
/// last WQE, or that whole WQE, written to a half.
pub const BLUEFLAME: usize = 0x800;
/// The BlueFlame registers in a UAR.
pub const BLUEFLAME_REGISTERS: u32 = 4;
/// Those of them that drivers give to QPs.
pub const ORDINARY_BLUEFLAME_REGISTERS: u32 = 2;

layout! {
    /// Frees an EQ's entries.
    pub struct EqDoorbell[4] {
        /// The EQ.
        eqn: u8 = 0x00[31:24],
        /// The entries consumed.
        consumer: u32 = 0x00[23:0],
    }

    /// A request for a completion event.
    pub struct CqArm[4] {
        /// The events that the CQ has had, modulo 4.
        sequence: u8 = 0x00[29:28],
        /// Only for a solicited or failed completion.
        solicited: bool = 0x00[24],
        /// The entries consumed.
        consumer: u32 = 0x00[23:0],
    }

    /// Arms a CQ. The request goes into the [`CqRecord`] first.
    pub struct CqDoorbell[8] {
        /// The request.
        arm: CqArm = 0x00,
        /// The CQ.
        cqn: u32 = 0x04[23:0],
    }

    /// A CQ's doorbell record.
    pub struct CqRecord[8] {
        /// The entries consumed.
        consumer: u32 = 0x00[23:0],
        /// The last request.
        arm: CqArm = 0x04,
    }

    /// The doorbell record of a QP or an SQ. An SRQ's is the first word alone.
    pub struct QueueRecord[8] {
        /// The receive WQEs posted.
        receives: u16 = 0x00[15:0],
        /// The blocks of send WQEs posted.
        sends: u16 = 0x04[15:0],
    }
}
