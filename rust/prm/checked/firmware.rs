// SPDX-License-Identifier: GPL-2.0

//! QUERY_FW, QUERY_DDR, QUERY_ADAPTER and QUERY_HCA.

use super::{limits::INFINIHOST_EQS, power, require, Checked, Format};
use crate::{cmd, connectx, infinihost};
use core::fmt;

/// The most commands that a driver has in flight, however many the firmware allows.
const MAX_COMMANDS: u32 = 256;

/// All known firmware has this many words in its error buffer.
const MAX_ERROR_WORDS: u32 = 16;

/// A firmware version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u16, pub u16, pub u16);

impl From<Version> for u64 {
    fn from(Version(major, minor, subminor): Version) -> Self {
        (u64::from(major) << 32) | (u64::from(minor) << 16) | u64::from(subminor)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// Where a register lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Location {
    /// The BAR.
    pub bar: u32,
    /// The offset in it.
    pub offset: u64,
}

/// Where dying firmware leaves its reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ErrorBuffer {
    /// Its first word.
    pub at: Location,
    /// The words that are worth reading: at least one, and all inside the BAR.
    pub words: usize,
}

impl ErrorBuffer {
    fn new(at: Location, words: u32, bar_size: u64) -> Option<Self> {
        let words = words.min(MAX_ERROR_WORDS);
        (words > 0 && lies_in(at.offset, u64::from(words) * 4, bar_size)).then_some(Self {
            at,
            words: words as usize,
        })
    }
}

/// Whether commands can be posted through a doorbell page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CommandDoorbells {
    /// The firmware does not offer it.
    #[default]
    Absent,
    /// The words at this address do not lie aligned in one page.
    CrossPage(u64),
    /// It can be done.
    Present {
        /// The page's offset in BAR 2.
        page: u64,
        /// Each word's offset in the page.
        words: [usize; cmd::DOORBELL_WORDS],
    },
}

/// What QUERY_FW says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Firmware {
    /// The version.
    pub version: Version,
    /// How many commands may be in flight: a power of two.
    pub commands: u32,
    /// The 4 KiB pages of host memory that it needs; 0 on Tavor.
    pub pages: u32,
    /// The 64-bit register that lowers INTx.
    pub clear_interrupt: Location,
    /// The error buffer, if it lies in a BAR.
    pub errors: Option<ErrorBuffer>,
}

/// Whether `len` aligned bytes at `offset` lie in a BAR of `size` bytes.
fn lies_in(offset: u64, len: u64, size: u64) -> bool {
    offset % 4 == 0 && offset.checked_add(len).is_some_and(|end| end <= size)
}

/// An InfiniHost reports addresses as it sees them, so only the offset in the BAR of `size` counts.
fn within(address: u64, size: u64) -> u64 {
    address & size.wrapping_sub(1)
}

impl CommandDoorbells {
    /// From an InfiniHost's reply, given the size of BAR 2 and of the host's pages.
    pub fn new(raw: &infinihost::QueryFw, uar_bar: u64, page_size: u64) -> Self {
        if !raw.command_doorbells {
            return Self::Absent;
        }
        let base = within(raw.doorbell_base, uar_bar);
        let first = base & page_size.wrapping_sub(1);
        let words = core::array::from_fn(|word| {
            let bytes = [0, 1].map(|byte| raw.doorbell_offsets[word * 2 + byte]);
            (first as usize).saturating_add(u16::from_be_bytes(bytes).into())
        });
        match words.iter().all(|&word| lies_in(word as u64, 4, page_size)) {
            true => Self::Present {
                page: base - first,
                words,
            },
            false => Self::CrossPage(raw.doorbell_base),
        }
    }
}

/// The offsets in BAR 0 of the registers that run a mem-free card's EQs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemfreeEqRegisters {
    /// The register that arms EQs.
    pub arm: u64,
    /// The first of their consumer indexes.
    pub consumer: u64,
}

impl MemfreeEqRegisters {
    /// Checks a mem-free card's reply, given the size of BAR 0.
    pub fn new(raw: &infinihost::QueryFw, bar: u64) -> Checked<Self> {
        let fits = |len| move |address| lies_in(within(address, bar), len, bar);
        let indexes = u64::from(INFINIHOST_EQS) * crate::regs::MEMFREE_EQ_CI_STRIDE as u64;
        Ok(Self {
            arm: within(require!(raw.eq_arm_base, fits(8))?, bar),
            consumer: within(require!(raw.eq_set_ci_base, fits(indexes))?, bar),
        })
    }
}

macro_rules! common {
    ($raw:ident) => {
        Firmware {
            version: Version(
                $raw.version.major,
                $raw.version.minor,
                $raw.version.subminor,
            ),
            commands: power!($raw.log_max_commands, 0..=16)?.min(MAX_COMMANDS),
            ..Firmware::default()
        }
    };
}

impl Firmware {
    /// Checks an InfiniHost's reply. `bars` has the sizes of BARs 0, 2 and 4.
    pub fn infinihost(raw: &infinihost::QueryFw, format: Format, bars: [u64; 3]) -> Checked<Self> {
        let mut firmware = common!(raw);
        let errors = Location {
            bar: 0,
            offset: within(raw.error_buffer, bars[0]),
        };
        firmware.errors = ErrorBuffer::new(errors, raw.error_buffer_words, bars[0]);
        if format == Format::Tavor {
            firmware.clear_interrupt.offset = crate::regs::TAVOR_CLEAR_INT as u64;
        } else {
            let version = raw.version;
            let fits = |address| lies_in(within(address, bars[0]), 8, bars[0]);
            firmware.pages = require!(version.fw_pages, |pages| pages > 0)?.into();
            firmware.clear_interrupt.offset =
                within(require!(raw.fw_start_or_clear_int, fits)?, bars[0]);
        }
        Ok(firmware)
    }

    /// Checks a ConnectX's reply. `bars` has the sizes of BARs 0, 2 and 4.
    pub fn connectx(raw: &connectx::QueryFw, bars: [u64; 3]) -> Checked<Self> {
        let version = raw.version;
        let size = |bar: u8| bars.get(usize::from(bar)).copied().unwrap_or(0);
        let at = |bar: u8, offset| Location {
            bar: u32::from(bar) * 2,
            offset,
        };
        // Revision 2 describes its ports in another way.
        require!(raw.interface_revision, |revision| revision == 3)?;
        let clear = require!(raw.clear_int, |offset| lies_in(
            offset,
            8,
            size(raw.clear_int_bar)
        ))?;
        Ok(Self {
            pages: require!(version.fw_pages, |pages| pages > 0)?.into(),
            clear_interrupt: at(raw.clear_int_bar, clear),

            errors: ErrorBuffer::new(
                at(raw.error_buffer_bar, raw.error_buffer),
                raw.error_buffer_words,
                size(raw.error_buffer_bar),
            ),
            ..common!(raw)
        })
    }

    /// Where a ConnectX's clock is, if its 8 bytes lie in a BAR.
    pub fn clock(raw: &connectx::QueryFw, bars: [u64; 3]) -> Option<Location> {
        let size = *bars.get(usize::from(raw.clock_bar))?;
        lies_in(raw.clock, 8, size).then_some(Location {
            bar: u32::from(raw.clock_bar) * 2,
            offset: raw.clock,
        })
    }

    /// The clock's rate in kHz, from QUERY_HCA. It is 0 if there is no clock.
    pub fn clock_khz(raw: &connectx::InitHca) -> u32 {
        u32::from(raw.core_clock_mhz) * 1000
    }
}

/// The memory in which a card's context tables must fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// Its first address.
    pub start: u64,
    /// Its size in bytes. The sum with `start` does not overflow.
    pub size: u64,
}

impl Memory {
    /// Tavor's attached memory below the firmware, from QUERY_DDR.
    pub fn attached(raw: &infinihost::QueryDdr, firmware: &infinihost::QueryFw) -> Checked<Self> {
        let top = firmware.fw_start_or_clear_int;
        let start = require!(raw.start, |start| start < top && start % 4096 == 0)?;
        require!(raw.end, |end| end >= top)?;
        Ok(Self {
            start,
            size: top - start,
        })
    }
}

/// What QUERY_ADAPTER says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Adapter {
    /// The bit for INTx in the register that lowers it: below 64. A board on which INTA is not
    /// wired has none, and works only with MSI-X.
    pub inta_pin: Checked<u8>,
    /// Tavor: the hardware revision.
    pub revision: u32,
    board_id: [u8; 64],
}

impl Adapter {
    /// Checks the reply.
    pub fn new(raw: &cmd::QueryAdapter) -> Self {
        let signature2 = u16::from_be_bytes([raw.board_id[14], raw.board_id[15]]);
        let mut board_id = [0; 64];
        if [raw.signature1, signature2] == [cmd::TOPSPIN_SIGNATURE; 2] {
            board_id[..63].copy_from_slice(&raw.topspin_board_id[..63]);
        } else {
            board_id[..16].copy_from_slice(&raw.board_id);
            board_id.chunks_exact_mut(4).for_each(<[u8]>::reverse);
        }
        Self {
            inta_pin: require!(raw.inta_pin, |pin| pin < 64),
            revision: raw.revision_id,
            board_id,
        }
    }

    /// The board's id.
    pub fn board_id(&self) -> impl Iterator<Item = char> + '_ {
        printable(&self.board_id)
    }
}

/// Text from a card, up to its first zero, with `?` for a byte that cannot be printed.
pub fn printable(bytes: &[u8]) -> impl Iterator<Item = char> + '_ {
    let text = bytes.iter().take_while(|&&byte| byte != 0);
    text.map(|&byte| match byte {
        b' '..=b'~' => byte.into(),
        _ => '?',
    })
}
