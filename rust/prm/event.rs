// SPDX-License-Identifier: GPL-2.0

//! Event queue entries (EQEs), which both families share.

use crate::{cmd::Status, codes::codes, layout};

/// Log2 of the most entries in an EQ.
pub const LOG_MAX_EQ_SIZE: u8 = 22;
/// The subtype of a port change to Down.
pub const PORT_DOWN: u8 = 1;
/// The subtype of a port change to Active.
pub const PORT_ACTIVE: u8 = 4;
/// The subtype of a fatal warning that has a [`TemperatureEvent`].
pub const OVERHEATED: u8 = 0;
/// The subtype of a recoverable error that has a [`CableEvent`].
pub const BAD_CABLE: u8 = 1;
/// The subtype of a recoverable error for a cable that the card cannot use. It names no port.
pub const UNSUPPORTED_CABLE: u8 = 2;
/// The syndrome of a CQ that overflowed.
pub const CQ_OVERRUN: u8 = 1;
/// The syndrome of a CQ that could not be written.
pub const CQ_ACCESS_VIOLATION: u8 = 2;

codes! {
    /// What happened. The number is also the type's bit in MAP_EQ's mask.
    pub struct EventType(u8) {
        /// An armed CQ has an entry.
        COMPLETION = 0x00,
        /// A QP moved to its alternate path.
        PATH_MIGRATED = 0x01,
        /// A QP in RTR got its first packet.
        COMM_ESTABLISHED = 0x02,
        /// A send queue has drained.
        SQ_DRAINED = 0x03,
        /// A CQ failed.
        CQ_ERROR = 0x04,
        /// A QP failed.
        WQ_CATASTROPHIC = 0x05,
        /// An end-to-end context failed.
        EEC_CATASTROPHIC = 0x06,
        /// A migration request did not match the alternate path.
        PATH_MIGRATION_FAILED = 0x07,
        /// The card failed.
        LOCAL_CATASTROPHIC = 0x08,
        /// A port became Active or Down.
        PORT_CHANGE = 0x09,
        /// A command ended.
        COMMAND = 0x0a,
        /// Attached memory had an error.
        ECC_DETECTED = 0x0e,
        /// This EQ lost events.
        EQ_OVERFLOW = 0x0f,
        /// A QP got an invalid request.
        WQ_INVALID_REQUEST = 0x10,
        /// A QP got a request that broke access rights.
        WQ_ACCESS_ERROR = 0x11,
        /// An SRQ failed.
        SRQ_CATASTROPHIC = 0x12,
        /// A QP in Error will take no more from its SRQ.
        LAST_WQE_REACHED = 0x13,
        /// An SRQ fell below its limit.
        SRQ_LIMIT = 0x14,
        /// A virtual function posted a command.
        COMM_CHANNEL = 0x18,
        /// Firmware wants the driver to act.
        OPERATION_REQUIRED = 0x1a,
        /// The chip is too hot.
        FATAL_WARNING = 0x1b,
        /// A virtual function was reset.
        FUNCTION_RESET = 0x1c,
        /// The subnet manager changed a port.
        PORT_MANAGEMENT = 0x1d,
        /// A cable is bad.
        RECOVERABLE_ERROR = 0x3e,
    }
}

codes! {
    /// The subtype of a port management event.
    pub struct PortManagement(u8) {
        /// A block of GUIDs changed.
        GUID_INFO = 0x14,
        /// PortInfo changed.
        PORT_INFO = 0x15,
        /// P_Keys changed.
        PKEY_TABLE = 0x16,
        /// The SL-to-VL table changed.
        SL_TO_VL = 0x17,
    }
}

layout! {
    /// An event. In a 64-byte entry it is the second half.
    pub struct Eqe[32] {
        /// What happened.
        kind: EventType = 0x00[23:16],
        /// More about it.
        subtype: u8 = 0x00[7:0],
        /// One of this module's other layouts.
        data: [u8; 24] = 0x04,
        /// InfiniHost: set while the card owns the entry. ConnectX: the parity of the pass over the
        /// ring that wrote it.
        owner: bool = 0x1c[7],
    }

    /// The data of an event about a CQ, QP or SRQ.
    pub struct ObjectEvent[24] {
        /// The object.
        number: u32 = 0x00[23:0],
        /// Why a CQ failed.
        syndrome: u8 = 0x08[7:0],
    }

    /// The data of a command's end.
    pub struct CommandEvent[24] {
        /// The command's token.
        token: u16 = 0x00[15:0],
        /// How it ended.
        status: Status = 0x08[7:0],
        /// Its immediate result.
        out_param: u64 = 0x0c[63:0],
    }

    /// The data of a port change.
    pub struct PortEvent[24] {
        /// The port.
        port: u8 = 0x08[29:28],
    }

    /// The data of a warning that the chip is too hot, in degrees Celsius.
    pub struct TemperatureEvent[24] {
        /// Its temperature.
        current: u16 = 0x00[31:16],
        /// The one at which firmware warns.
        threshold: u16 = 0x00[15:0],
    }

    /// The data of a report of a bad cable.
    pub struct CableEvent[24] {
        /// The port.
        port: u8 = 0x00[7:0],
    }

    /// The data of a port management event. Other subtypes share `port`.
    pub struct PortInfoEvent[24] {
        /// The port.
        port: u8 = 0x00[7:0],
        /// The subnet manager's LID.
        sm_lid: u16 = 0x04[31:16],
        /// The port's LID.
        lid: u16 = 0x04[15:0],
        /// The subnet manager's SL changed.
        sm_sl_changed: bool = 0x08[4],
        /// The subnet manager asks clients to register again.
        client_reregister: bool = 0x08[3],
        /// The LID changed.
        lid_changed: bool = 0x08[2],
        /// The subnet prefix changed.
        gid_prefix_changed: bool = 0x08[1],
        /// The subnet manager's LID changed.
        sm_lid_changed: bool = 0x08[0],
        /// The subnet manager's SL.
        sm_sl: u8 = 0x0c[7:0],
        /// The subnet prefix.
        gid_prefix: u64 = 0x10[63:0],
    }

    /// The data of a change to the GUID or P_Key table.
    pub struct TableEvent[24] {
        /// The port.
        port: u8 = 0x00[7:0],
        /// The first block of 32 entries.
        block: u32 = 0x04[31:0],
        /// One bit for each entry.
        changed: u32 = 0x08[31:0],
    }

    /// The data of a change to the SL-to-VL table.
    pub struct SlToVlEvent[24] {
        /// The port.
        port: u8 = 0x00[7:0],
        /// Four bits for each SL.
        table: [u8; 8] = 0x04,
    }
}
