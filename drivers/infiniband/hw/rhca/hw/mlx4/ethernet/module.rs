// SPDX-License-Identifier: GPL-2.0

//! Reading the EEPROM of a port's cable or transceiver, as one run of bytes.

use super::Wire;
use crate::{icm::commands::MadIfc, prelude::*};
use prm::{
    connectx::{
        ModuleError, ModuleId, ModuleInfo, I2C_DIAGNOSTICS, I2C_IDENTITY, MODULE_PAGE_SIZE,
        MODULE_READ_SIZE, MODULE_UPPER_PAGE_SIZE,
    },
    mad::{Smp, SubnetAttribute},
};

/// The read that starts at `offset`, and takes at most `len` bytes. An SFP's second 256 bytes have
/// another I2C address. A QSFP's further pages all appear in the upper half of its first 256.
fn request(id: ModuleId, offset: u16, len: usize) -> Result<ModuleInfo> {
    let (i2c_address, page, offset) = match offset.checked_sub(MODULE_PAGE_SIZE) {
        None => (I2C_IDENTITY, 0, offset),
        Some(beyond) if id == ModuleId::SFP => (I2C_DIAGNOSTICS, 0, beyond),
        Some(beyond) => (
            I2C_IDENTITY,
            1 + beyond / MODULE_UPPER_PAGE_SIZE,
            MODULE_UPPER_PAGE_SIZE + beyond % MODULE_UPPER_PAGE_SIZE,
        ),
    };
    let room = MODULE_PAGE_SIZE
        .checked_sub(offset)
        .filter(|&room| room > 0);
    Ok(ModuleInfo {
        i2c_address,
        page: page.try_into()?,
        offset,
        size: room.ok_or(EINVAL)?.min(len.min(MODULE_READ_SIZE) as u16),
        ..Default::default()
    })
}

impl Wire {
    fn ask_module(&self, request: &ModuleInfo) -> Result<[u8; MODULE_READ_SIZE]> {
        let smp = Smp {
            data: request.encode(),
            ..Smp::get(SubnetAttribute::MODULE_INFO, 0)
        };
        let reply = self.hw().hca.engine.run(&MadIfc {
            port: self.port,
            mad: &smp.encode(),
            source: None,
            ignore: 0,
        })?;
        let reply = Smp::decode(&reply.0);
        let status = reply.header.status.0;
        match ModuleError((status >> u8::BITS) as u8) {
            _ if status == 0 => Ok(ModuleInfo::decode(&reply.data).data),
            // A passive cable has no diagnostics.
            ModuleError::BAD_I2C_ADDRESS if request.i2c_address == I2C_DIAGNOSTICS => {
                Ok([0; MODULE_READ_SIZE])
            }
            ModuleError::NOT_CONNECTED | ModuleError::NO_EEPROM => Err(ENODEV),
            _ => Err(EIO),
        }
    }

    /// The kind of module, and the revision of its standard.
    pub(crate) fn module_id(&self) -> Result<(ModuleId, u8)> {
        let [id, revision, ..] = self.ask_module(&request(ModuleId::SFP, 0, 2)?)?;
        Ok((ModuleId(id), revision))
    }

    pub(crate) fn read_module(&self, mut offset: u16, mut bytes: &mut [u8]) -> Result {
        let (id, _) = self.module_id()?;
        while !bytes.is_empty() {
            let request = request(id, offset, bytes.len())?;
            let (now, later) = bytes.split_at_mut(request.size.into());
            let read = now.iter_mut().zip(self.ask_module(&request)?);
            read.for_each(|(to, byte)| *to = byte);
            (bytes, offset) = (later, offset.checked_add(request.size).ok_or(EINVAL)?);
        }
        Ok(())
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_ethernet_module)]
mod tests {
    use super::*;

    #[test]
    fn a_read_stays_within_its_page() {
        let at = |id, offset| {
            let read = request(id, offset, 100).ok()?;
            Some((read.i2c_address, read.page, read.offset, read.size))
        };
        assert_eq!(at(ModuleId::SFP, 240), Some((0x50, 0, 240, 16)));
        assert_eq!(at(ModuleId::SFP, 256), Some((0x51, 0, 0, 48)));
        assert_eq!(at(ModuleId::SFP, 512), None);
        assert_eq!(at(ModuleId::QSFP, 400), Some((0x50, 2, 144, 48)));
        assert_eq!(at(ModuleId::QSFP, 639), Some((0x50, 3, 255, 1)));
    }
}
