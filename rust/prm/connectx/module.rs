// SPDX-License-Identifier: GPL-2.0

//! The MAD that reads the EEPROM of a port's cable or transceiver.

use crate::{codes::codes, layout};

/// The most bytes that one [`ModuleInfo`] reads.
pub const MODULE_READ_SIZE: usize = 48;
/// The bytes at one I2C address. No read crosses their end.
pub const MODULE_PAGE_SIZE: u16 = 256;
/// A QSFP shows its further pages in the upper half of those bytes.
pub const MODULE_UPPER_PAGE_SIZE: u16 = 128;
/// The I2C address of every module's identity.
pub const I2C_IDENTITY: u8 = 0x50;
/// The I2C address of an SFP's diagnostics.
pub const I2C_DIAGNOSTICS: u8 = 0x51;

codes! {
    /// A module's first byte, from SFF-8024.
    pub struct ModuleId(u8) {
        /// SFP or SFP+.
        SFP = 0x03,
        /// QSFP.
        QSFP = 0x0c,
        /// QSFP+.
        QSFP_PLUS = 0x0d,
        /// QSFP28.
        QSFP28 = 0x11,
    }
}

codes! {
    /// Why a read failed: the high byte of the MAD's status.
    pub struct ModuleError(u8) {
        /// There is no such port.
        BAD_PORT = 1,
        /// The port takes no modules.
        UNSUPPORTED = 2,
        /// No cable is plugged in.
        NOT_CONNECTED = 3,
        /// The cable has no EEPROM.
        NO_EEPROM = 4,
        /// There is no such page.
        BAD_PAGE = 5,
        /// The size is 0, or the read passes the page's end.
        BAD_RANGE = 6,
        /// Nothing answers at the I2C address.
        BAD_I2C_ADDRESS = 7,
        /// A cable answers when another is selected.
        QSFP_VIOLATION = 8,
        /// The I2C bus stays busy.
        I2C_BUSY = 9,
    }
}

layout! {
    /// The attribute [`MODULE_INFO`](crate::mad::SubnetAttribute::MODULE_INFO), read by MAD_IFC.
    pub struct ModuleInfo[64] {
        /// [`I2C_IDENTITY`] or [`I2C_DIAGNOSTICS`].
        i2c_address: u8 = 0x00[31:24],
        /// The page in the upper half.
        page: u8 = 0x00[23:16],
        /// The first byte to read.
        offset: u16 = 0x00[15:0],
        /// How many.
        size: u16 = 0x04[15:0],
        /// The reply.
        data: [u8; MODULE_READ_SIZE] = 0x10,
    }
}
