// SPDX-License-Identifier: GPL-2.0

//! Owns the EEPROM of a ConnectX port's cable: a metre of copper, with SFP+ plugs up to 10 Gb/s and
//! QSFP+ plugs above.

use prm::{
    connectx::{
        ModuleError, ModuleId, ModuleInfo, QueryPort, I2C_DIAGNOSTICS, I2C_IDENTITY,
        MODULE_PAGE_SIZE, MODULE_READ_SIZE, MODULE_UPPER_PAGE_SIZE,
    },
    mad::{MadHeader, MadStatus, Method, Smp},
    Layout,
};

type Page = [u8; MODULE_PAGE_SIZE as usize];

const UPPER: usize = MODULE_UPPER_PAGE_SIZE as usize;
const QSFP_PAGES: u8 = 4;
const COPPER_PIGTAIL: u8 = 0x21;
/// A QSFP's status: it has no further pages.
const FLAT_MEMORY: u8 = 4;

/// The 96 bytes of identity, which SFF-8472 and SFF-8436 lay out alike but for `own`.
fn identity(id: ModuleId, own: &[(usize, u8)], serial: u64) -> [u8; 96] {
    let mut bytes = [0; 96];
    // The nominal rate of a lane is in 100 Mb/s, and the length in metres.
    for &(at, value) in [(0, id.0), (2, COPPER_PIGTAIL), (12, 103), (18, 1)]
        .iter()
        .chain(own)
    {
        bytes[at] = value;
    }
    // The vendor, the part, its revision, the serial number and the date.
    let serial = format!("{serial:016X}");
    for (place, text) in [
        (20..36, "hcasim"),
        (40..56, "MODEL-DAC-1M"),
        (56..58, "A1"),
        (68..84, &serial),
        (84..92, "260101"),
    ] {
        let len = place.len();
        bytes[place].copy_from_slice(format!("{text:len$}").as_bytes());
    }
    for covered in [0..63, 64..95] {
        let sum = bytes[covered.clone()].iter().map(|&byte| u32::from(byte));
        bytes[covered.end] = sum.sum::<u32>() as u8;
    }
    bytes
}

fn page(port: &QueryPort, serial: u64, request: &ModuleInfo) -> Result<Page, ModuleError> {
    let is_sfp = !port.infiniband && port.ethernet_speed.mbps() <= Some(10_000);
    let mut page = [0; MODULE_PAGE_SIZE as usize];
    match (request.i2c_address, request.page) {
        (I2C_IDENTITY, 0) if is_sfp => {
            // It is defined by its serial id, and is a passive cable.
            let own = [(1, 4), (8, 4), (58, b' '), (59, b' '), (60, 1)];
            let bytes = identity(ModuleId::SFP, &own, serial);
            page[..bytes.len()].copy_from_slice(&bytes);
        }
        // It has no diagnostics.
        (I2C_DIAGNOSTICS, 0) if is_sfp => {}
        (I2C_IDENTITY, number @ ..QSFP_PAGES) if !is_sfp => {
            (page[0], page[2]) = (ModuleId::QSFP_PLUS.0, FLAT_MEMORY);
            if number == 0 {
                // It is 40GBASE-CR4, without equalisation.
                let bytes = identity(ModuleId::QSFP_PLUS, &[(3, 8), (19, 0xa0)], serial);
                page[UPPER..][..bytes.len()].copy_from_slice(&bytes);
            }
        }
        (I2C_IDENTITY, _) => return Err(ModuleError::BAD_PAGE),
        _ => return Err(ModuleError::BAD_I2C_ADDRESS),
    }
    Ok(page)
}

/// Answers a Get of [`ModuleInfo`]. A cable that is plugged in has a `serial` number.
pub fn answer(port: &QueryPort, serial: Option<u64>, request: &Smp) -> Smp {
    let mut info = ModuleInfo::decode(&request.data);
    let (start, len) = (usize::from(info.offset), usize::from(info.size));
    let read = serial.ok_or(ModuleError::NOT_CONNECTED).and_then(|serial| {
        let page = page(port, serial, &info)?;
        let bytes = page.get(start..start + len);
        let bytes = bytes.filter(|_| (1..=MODULE_READ_SIZE).contains(&len));
        let bytes = bytes.ok_or(ModuleError::BAD_RANGE)?;
        info.data[..len].copy_from_slice(bytes);
        Ok(())
    });
    let header = MadHeader {
        method: Method::GET_RESPONSE,
        status: MadStatus(read.err().map_or(0, |error| u16::from(error.0) << 8)),
        ..request.header
    };
    Smp {
        header,
        data: info.encode(),
        ..*request
    }
}
