// SPDX-License-Identifier: GPL-2.0

//! Registers at fixed offsets, and the doorbells of a UAR page. All are big-endian.

use crate::{codes::codes, layout, wqe::SendOpcode};

/// BAR 0: writing [`RESET_VALUE`] resets the chip, which then needs a second.
pub const RESET: usize = 0xf0010;
/// See [`RESET`].
pub const RESET_VALUE: u32 = 1;
/// ConnectX BAR 0: a read of 0 takes the lock against flash updates.
pub const FLASH_SEMAPHORE: usize = 0xf03fc;
/// ConnectX BAR 0: a read of 0 takes the card, and a write of 0 gives it back.
pub const OWNER: usize = 0x8069c;
/// Tavor BAR 0: bit n is set once EQ n has fired.
pub const TAVOR_ECR: usize = 0x80704;
/// Tavor BAR 0: clears bits of [`TAVOR_ECR`].
pub const TAVOR_ECR_CLEAR: usize = 0x8070c;
/// Tavor BAR 0: 64 bits; writing bit `inta_pin` lowers INTx. Other chips report the offset.
pub const TAVOR_CLEAR_INT: usize = 0xf00d8;
/// From `eq_arm_base`: writing bit n arms EQ n.
pub const MEMFREE_EQ_ARM: usize = 4;
/// From `eq_set_ci_base`: the step between the EQs' consumer indexes.
pub const MEMFREE_EQ_CI_STRIDE: usize = 8;
/// InfiniHost: an EQ's `intr` for MSI-X vector 0.
pub const INFINIHOST_MSIX_BASE: u8 = 128;

/// InfiniHost UAR: [`TavorSendDoorbell`] or [`MemfreeSendDoorbell`].
pub const SEND_DOORBELL: usize = 0x10;
/// ConnectX UAR: [`ConnectxSendDoorbell`].
pub const CONNECTX_SEND_DOORBELL: usize = 0x14;
/// Tavor UAR: [`TavorReceiveDoorbell`].
pub const RECEIVE_DOORBELL: usize = 0x18;
/// Any UAR: [`CqDoorbell`].
pub const CQ_DOORBELL: usize = 0x20;
/// Tavor UAR: [`TavorEqDoorbell`].
pub const TAVOR_EQ_DOORBELL: usize = 0x28;
/// ConnectX: EQ n has its [`ConnectxEqDoorbell`] in UAR n / 4, at this offset plus 8 * (n % 4).
pub const CONNECTX_EQ_DOORBELL: usize = 0x800;
/// See [`CONNECTX_EQ_DOORBELL`].
pub const CONNECTX_EQS_PER_UAR: usize = 4;
/// See [`CONNECTX_EQ_DOORBELL`].
pub const CONNECTX_EQ_DOORBELL_STRIDE: usize = 8;

codes! {
    /// What a [`TavorEqDoorbell`] asks.
    pub struct TavorEqCommand(u8) {
        /// Advance the consumer index by one.
        INCREMENT_CI = 1,
        /// Interrupt at the next event.
        ARM = 2,
        /// The CQ in `param` may send another event.
        DISARM_CQ = 3,
        /// Set the consumer index, modulo the size.
        SET_CI = 4,
        /// Interrupt at every event.
        ALWAYS_ARM = 5,
    }
}

codes! {
    /// What a [`CqDoorbell`] asks of a Tavor.
    pub struct TavorCqCommand(u8) {
        /// Advance the consumer index by `param` + 1.
        INCREMENT_CI = 1,
        /// Notify of any completion after index `param`; all ones means from now.
        ARM = 2,
        /// The same, for solicited and failed completions.
        ARM_SOLICITED = 3,
        /// Set the consumer index.
        SET_CI = 4,
    }
}

codes! {
    /// What a [`CqDoorbell`] asks of a mem-free card or a ConnectX.
    pub struct CqCommand(u8) {
        /// Notify of a solicited or failed completion at or after index `param`.
        ARM_SOLICITED = 1,
        /// Notify of any completion at or after index `param`.
        ARM = 2,
    }
}

layout! {
    /// Tavor's EQ doorbell.
    pub struct TavorEqDoorbell[8] {
        /// What to do.
        command: TavorEqCommand = 0x00[27:24],
        /// The EQ.
        eqn: u8 = 0x00[5:0],
        /// Depends on the command.
        param: u32 = 0x04[31:0],
    }

    /// ConnectX's EQ doorbell.
    pub struct ConnectxEqDoorbell[4] {
        /// Interrupt when there are events beyond the index.
        arm: bool = 0x00[31],
        /// The events consumed.
        consumer_index: u32 = 0x00[23:0],
    }

    /// The CQ doorbell.
    pub struct CqDoorbell[8] {
        /// One more than the events seen, modulo 4; 0 on Tavor.
        sequence: u8 = 0x00[29:28],
        /// A [`TavorCqCommand`] or a [`CqCommand`].
        command: u8 = 0x00[27:24],
        /// The CQ.
        cqn: u32 = 0x00[23:0],
        /// Depends on the command.
        param: u32 = 0x04[31:0],
    }

    /// Tavor's send doorbell, which describes the first request of a chain.
    pub struct TavorSendDoorbell[8] {
        /// Its offset in the QP's buffer, in 64 bytes.
        address: u32 = 0x00[31:6],
        /// It is fenced.
        fence: bool = 0x00[5],
        /// Its operation.
        opcode: SendOpcode = 0x00[4:0],
        /// The QP.
        qpn: u32 = 0x04[31:8],
        /// Its size in 16 bytes.
        size: u8 = 0x04[5:0],
    }

    /// The mem-free send doorbell, which describes the first request of a chain.
    pub struct MemfreeSendDoorbell[8] {
        /// The requests in the chain.
        count: u8 = 0x00[31:24],
        /// The requests posted before them.
        counter: u16 = 0x00[23:8],
        /// The first is fenced.
        fence: bool = 0x00[5],
        /// Its operation.
        opcode: SendOpcode = 0x00[4:0],
        /// The QP.
        qpn: u32 = 0x04[31:8],
        /// Its size in 16 bytes.
        size: u8 = 0x04[5:0],
    }

    /// ConnectX's send doorbell.
    pub struct ConnectxSendDoorbell[4] {
        /// The QP.
        qpn: u32 = 0x00[31:8],
    }

    /// Tavor's receive doorbell, for a QP or an SRQ.
    pub struct TavorReceiveDoorbell[8] {
        /// The first request's offset in the buffer, in 64 bytes.
        address: u32 = 0x00[31:6],
        /// Its size in 16 bytes; 0 for an SRQ.
        size: u8 = 0x00[5:0],
        /// The QP or SRQ.
        number: u32 = 0x04[31:8],
        /// The requests in the chain; 0 means 256.
        count: u8 = 0x04[7:0],
    }
}
