// SPDX-License-Identifier: GPL-2.0

//! PCI configuration space.

use anyhow::{ensure, Result};
use serde::Deserialize;

const VENDOR: u16 = 0x15b3;
const COMMAND: usize = 0x04;
const MEMORY_AND_MASTER: u16 = 0x6;
const INTX_DISABLE: u16 = 1 << 10;
pub const FIRST_BAR: usize = 0x10;
const FIRST_EXTENDED: usize = 0x100;
const SIZE: usize = 0x1000;
/// In the Express capability: the device control register, and its bit that resets the function.
const DEVICE_CONTROL: usize = 8;
const FUNCTION_RESET: u32 = 1 << 15;
/// Vital product data: a name, then the end tag.
const VPD: &[u8] = b"\x82\x06\x00hcasim\x78";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Capability {
    Pm,
    Vpd,
    Msi,
    Msix,
    Pcix,
    Express,
    /// Mellanox's gateway to the chip's address spaces.
    Vendor,
    Ari,
    Serial,
    Aer,
}

impl Capability {
    /// Its id, its length, and whether it is an extended one.
    fn shape(self) -> (u8, usize, bool) {
        match self {
            Self::Pm => (0x01, 8, false),
            Self::Vpd => (0x03, 8, false),
            Self::Msi => (0x05, 16, false),
            Self::Pcix => (0x07, 8, false),
            Self::Vendor => (0x09, 0x18, false),
            Self::Express => (0x10, 0x3c, false),
            Self::Msix => (0x11, 12, false),
            Self::Aer => (0x01, 0x2c, true),
            Self::Serial => (0x03, 12, true),
            Self::Ari => (0x0e, 8, true),
        }
    }
}

/// The `[pci]` section of a profile.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pci {
    pub device: u16,
    pub revision: u8,
    #[serde(default = "Pci::default_class")]
    pub class: u32,
    pub link_generation: u8,
    /// It has PCI Express's function level reset.
    #[serde(default)]
    pub function_reset: bool,
    /// The command register's INTx Disable bit does not hold the line down.
    #[serde(default)]
    pub ignores_intx_disable: bool,
    #[serde(default = "Pci::default_register_bar_mib")]
    pub register_bar_mib: u16,
    /// 0 if the UARs are in BAR 0.
    #[serde(default = "Pci::default_uar_bar_mib")]
    pub uar_bar_mib: u16,
    /// Attached memory is behind BAR 4.
    #[serde(default)]
    pub memory_bar: bool,
    pub msix_vectors: u16,
    pub msix_table: u32,
    pub msix_pba: u32,
    /// In list order, each with its offset.
    pub capabilities: Vec<(Capability, usize)>,
}

impl Pci {
    /// InfiniBand.
    fn default_class() -> u32 {
        0x0c_0600
    }

    fn default_register_bar_mib() -> u16 {
        1
    }

    fn default_uar_bar_mib() -> u16 {
        8
    }

    pub fn check(&self) -> Result<()> {
        for &(capability, offset) in &self.capabilities {
            let (_, len, extended) = capability.shape();
            let room = match extended {
                true => FIRST_EXTENDED..=SIZE - len,
                false => 0x40..=FIRST_EXTENDED - len,
            };
            ensure!(
                room.contains(&offset) && offset % 4 == 0,
                "`pci.capabilities`: {capability:?} must lie at a multiple of 4 from {:#x} to {:#x}", room.start(), room.end()
            );
        }
        ensure!(
            (1..=2048).contains(&self.msix_vectors),
            "`pci.msix_vectors` must be from 1 to 2048"
        );
        let table_end = u64::from(self.msix_table) + 16 * u64::from(self.msix_vectors);
        ensure!(
            table_end.max(u64::from(self.msix_pba) + 256) <= self.register_bar_size()
                && (self.msix_table | self.msix_pba) % 8 == 0,
            "`pci.msix_table` and `pci.msix_pba` must lie at multiples of 8 in BAR 0"
        );
        ensure!(
            self.register_bar_mib.is_power_of_two(),
            "`pci.register_bar_mib` must be a power of two"
        );
        ensure!(
            self.uar_bar_mib.is_power_of_two() || self.uar_bar_mib == 0,
            "`pci.uar_bar_mib` must be 0 or a power of two"
        );
        ensure!(self.class >> 24 == 0, "`pci.class` has 24 bits");
        ensure!(
            (1..=4).contains(&self.link_generation),
            "`pci.link_generation` must be from 1 to 4"
        );
        Ok(())
    }

    fn find(&self, wanted: Capability) -> Option<usize> {
        let found = self.capabilities.iter().find(|(c, _)| *c == wanted);
        found.map(|&(_, offset)| offset)
    }

    pub fn register_bar_size(&self) -> u64 {
        u64::from(self.register_bar_mib) << 20
    }

    pub fn express(&self) -> bool {
        self.find(Capability::Express).is_some()
    }

    pub fn config_size(&self) -> u64 {
        (if self.express() { SIZE } else { FIRST_EXTENDED }) as u64
    }
}

/// A function's configuration space.
pub struct Config {
    bytes: Vec<u8>,
    writable: Vec<u8>,
    msix: Option<usize>,
    vpd: Option<usize>,
    express: Option<usize>,
    uar_bar: bool,
}

impl Config {
    /// The space as it is after a reset.
    pub fn new(pci: &Pci, serial: u64) -> Self {
        let mut config = Self {
            bytes: vec![0; SIZE],
            writable: vec![0; SIZE],
            msix: pci.find(Capability::Msix),
            vpd: pci.find(Capability::Vpd),
            express: pci.find(Capability::Express),
            uar_bar: pci.uar_bar_mib != 0,
        };
        let id = (u32::from(pci.device) << 16) | u32::from(VENDOR);
        config.define(0x00, id, 0);
        config.define(COMMAND, 0x0010_0000, 0x0546);
        config.define(0x08, (pci.class << 8) | u32::from(pci.revision), 0);
        config.define(0x0c, 0, 0xffff);
        for (bar, present) in [(0, true), (2, config.uar_bar), (4, pci.memory_bar)] {
            if present {
                // All are 64 bits wide, and all but the first are prefetchable.
                config.define(
                    FIRST_BAR + 4 * bar,
                    if bar == 0 { 0x4 } else { 0xc },
                    0xfff0_0000,
                );
                config.define(FIRST_BAR + 4 * bar + 4, 0, !0);
            }
        }
        config.define(0x2c, id, 0);
        config.define(0x3c, 0x0100, 0xff);

        let mut link = 0x34;
        let mut last_extended = None;
        for &(capability, at) in &pci.capabilities {
            config.add(pci, capability, at, serial);
            let (id, _, extended) = capability.shape();
            if extended {
                config.define(at, (1 << 16) | u32::from(id), 0);
                if let Some(last) = last_extended.replace(at) {
                    config.define(last, config.word(last) | ((at as u32) << 20), 0);
                }
            } else {
                config.bytes[at] = id;
                config.bytes[link] = at as u8;
                link = at + 1;
            }
        }
        config
    }

    /// Fills in all of a capability but its id and link.
    fn add(&mut self, pci: &Pci, capability: Capability, at: usize, serial: u64) {
        let generation = u32::from(pci.link_generation);
        let link = (8 << 4) | generation;
        let resets = u32::from(pci.function_reset);
        let words: &[(u32, u32)] = match capability {
            Capability::Pm => &[(0x0002_0000, 0), (0x8, 0x3)],
            Capability::Vpd => &[(0, 0xffff_0000)],
            Capability::Msi => &[(0x0080_0000, 0x0071_0000), (0, !3), (0, !0), (0, 0xffff)],
            Capability::Msix => &[
                (u32::from(pci.msix_vectors - 1) << 16, 0xc000_0000),
                (pci.msix_table, 0),
                (pci.msix_pba, 0),
            ],
            Capability::Pcix => &[(0, 0x007f_0000), (0x0063_0000, 0)],
            Capability::Express => &[
                (generation.min(2) << 16, 0),
                (0x8001 | (resets << 28), 0),
                (0x2000, 0x7fff | (resets * FUNCTION_RESET)),
                (link, 0),
                (link << 16, 0xcb),
            ],
            // Its length, a choice of space that is never valid, a ticket and a semaphore.
            Capability::Vendor => &[(0x0018_0000, 0), (0, 0xffff), (1, 0), (0, !0)],
            Capability::Serial => &[(0, 0), (serial as u32, 0), ((serial >> 32) as u32, 0)],
            Capability::Aer => &[
                (0, 0),
                (0, 0),
                (0, !0),
                (0x0006_2010, !0),
                (0, 0),
                (0x2000, !0),
            ],
            Capability::Ari => &[],
        };
        for (i, &(value, writable)) in words.iter().enumerate() {
            self.define(at + 4 * i, value, writable);
        }
        if capability == Capability::Express && generation > 1 {
            // The speeds that the link supports.
            self.define(at + 0x2c, (2 << generation) - 2, 0);
        }
    }

    fn define(&mut self, at: usize, value: u32, writable: u32) {
        self.bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
        self.writable[at..at + 4].copy_from_slice(&writable.to_le_bytes());
    }

    fn word(&self, at: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|i| self.bytes[at + i]))
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0xff);
        let bytes = self.bytes.iter().skip(offset as usize);
        data.iter_mut()
            .zip(bytes)
            .for_each(|(to, from)| *to = *from);
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) {
        let bytes = self.bytes.iter_mut().zip(&self.writable);
        for ((byte, mask), new) in bytes.skip(offset as usize).zip(data) {
            *byte = *byte & !mask | new & mask;
        }
        if let Some(vpd) = self.vpd.filter(|vpd| offset == *vpd as u64 + 2) {
            // The flag flips when the access is done. Writes are dropped.
            let address = ((self.word(vpd) >> 16) & 0x7fff) as usize;
            self.bytes[vpd + 3] ^= 0x80;
            for i in 0..4 {
                self.bytes[vpd + 4 + i] = VPD.get(address + i).copied().unwrap_or(0);
            }
        }
    }

    /// Whether the host has asked for a function level reset since the last call.
    pub fn take_reset(&mut self) -> bool {
        let Some(at) = self.express.map(|express| express + DEVICE_CONTROL) else {
            return false;
        };
        let control = self.word(at);
        self.bytes[at..at + 4].copy_from_slice(&(control & !FUNCTION_RESET).to_le_bytes());
        control & FUNCTION_RESET != 0
    }

    /// The bus address of BAR 0, 2 or 4.
    pub fn bar(&self, bar: usize) -> u64 {
        let at = FIRST_BAR + 4 * bar;
        (u64::from(self.word(at + 4)) << 32) | u64::from(self.word(at) & !0xf)
    }

    /// Whether the card decodes its BARs and may do DMA.
    pub fn enabled(&self) -> bool {
        let command = self.word(COMMAND) as u16;
        command & MEMORY_AND_MASTER == MEMORY_AND_MASTER
            && self.bar(0) != 0
            && (self.bar(2) != 0 || !self.uar_bar)
    }

    pub fn intx_disabled(&self) -> bool {
        self.word(COMMAND) as u16 & INTX_DISABLE != 0
    }

    pub fn msix_enabled(&self) -> bool {
        self.msix.is_some_and(|at| self.word(at) >> 31 != 0)
    }
}
