// SPDX-License-Identifier: GPL-2.0

//! Owns the decoding of the host's accesses to configuration space and the BARs.

use super::{function::Function, Card};
use crate::{
    pci::FIRST_BAR,
    profile::{firmware, Chip, Family, Profile},
    stats::Rule,
};
use prm::{
    cmd::{Hcr, HCR_BASE},
    infinihost::CatastrophicError,
    regs, Layout,
};

const HCR: std::ops::Range<usize> = HCR_BASE..HCR_BASE + Hcr::SIZE;
/// What iPXE resets a ConnectX with: [`regs::RESET_VALUE`] in both byte orders.
const RESET_EITHER_ORDER: u32 = regs::RESET_VALUE | regs::RESET_VALUE.swap_bytes();
const MEMFREE_EQS: usize = 32;
/// The error buffer's first word after an error, but for its type.
const ERROR_DETAIL: u32 = 0x0000_0001;

/// The word of a register of `len` bytes at `base` that `offset` names.
fn word_in(offset: usize, base: u64, len: usize) -> Option<usize> {
    let into = (offset as u64)
        .checked_sub(base)
        .filter(|&into| into < len as u64)?;
    Some(into as usize / 4)
}

/// Where a register lies.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Location {
    bar: u32,
    offset: u64,
}

impl Location {
    /// QUERY_FW gives a BAR as half its number.
    fn reported(half_bar: u8, offset: u64) -> Self {
        Self {
            bar: 2 * u32::from(half_bar),
            offset,
        }
    }

    /// The word that an access names, if the register has `len` bytes.
    fn word_at(self, bar: u32, offset: usize, len: usize) -> Option<usize> {
        word_in(offset, self.offset, len).filter(|_| bar == self.bar)
    }
}

impl Card {
    pub fn read_config(&mut self, offset: u64, data: &mut [u8]) {
        // iPXE takes a chip that answers again to be ready.
        let in_reset = self.function.profile.family != Family::Mlx5
            && self.function.now < self.function.quiet_until;
        match self.function.faults.vanished || in_reset {
            true => data.fill(0xff),
            false => self.function.config.read(offset, data),
        }
    }

    pub fn write_config(&mut self, offset: u64, data: &[u8]) {
        let recorder = &self.function.tables.recorder;
        recorder.note("config", format_args!("{offset:#x}"), data);
        self.function.config.write(offset, data);
        if self.function.config.take_reset() && !self.function.faults.vanished {
            // QEMU answers reads of the BARs itself, so a guest sees no need to restore them.
            let mut bars = [0; 6 * 4];
            self.function.config.read(FIRST_BAR as u64, &mut bars);
            self.reset();
            self.function.config.write(FIRST_BAR as u64, &bars);
        }
        self.transport.events.update_line(&mut self.function);
    }

    pub fn read_bar(&mut self, bar: u32, offset: u64, data: &mut [u8]) {
        self.function.monitor.stats.mmio_reads += 1;
        self.function.monitor.stats.reset_accesses +=
            u64::from(self.function.now < self.function.quiet_until);
        data.fill(0);
        match bar {
            _ if self.function.faults.vanished => data.fill(0xff),
            4 if self.function.profile.chip != Chip::Connectx => {
                if let Some(bytes) = self.function.tables.attached(offset, data.len()) {
                    data.copy_from_slice(bytes);
                }
            }
            _ => {
                // A wider or narrower read sees the words that it covers.
                let (first, skip) = (offset as usize & !3, offset as usize & 3);
                let words = (first..).step_by(4).take((skip + data.len()).div_ceil(4));
                let bytes = words.flat_map(|at| self.read_register(bar, at).to_be_bytes());
                data.iter_mut()
                    .zip(bytes.skip(skip))
                    .for_each(|(to, from)| *to = from);
            }
        }
    }

    pub fn write_bar(&mut self, bar: u32, offset: u64, data: &[u8]) {
        let recorder = &self.function.tables.recorder;
        recorder.note("write", format_args!("{bar}/{offset:#x}"), data);
        self.function.monitor.stats.mmio_writes += 1;
        self.function.monitor.stats.reset_accesses +=
            u64::from(self.function.now < self.function.quiet_until);
        let clear_int = clear_int(&self.function.profile).word_at(bar, offset as usize, 8);
        match bar {
            _ if self.function.faults.vanished => {}
            0 if self.function.profile.family == Family::Mlx5 => self.mlx5.write_bar(
                &mut self.function,
                &mut self.transport,
                &mut self.commands,
                offset,
                data,
            ),
            _ if bar == 0 || clear_int.is_some() => match (<[u8; 4]>::try_from(data), clear_int) {
                (Ok(bytes), Some(word)) if offset % 4 == 0 => {
                    self.transport.events.clear_interrupt(
                        &mut self.function,
                        u64::from(u32::from_be_bytes(bytes)) << (32 - 32 * word),
                    )
                }
                (Ok(bytes), None) if offset % 4 == 0 => {
                    self.write_register(offset as usize, u32::from_be_bytes(bytes))
                }
                _ => self.function.monitor.violation(
                    Rule::Register,
                    None,
                    format!(
                        "a write of {} bytes at {offset:#x} in BAR {bar}",
                        data.len()
                    ),
                ),
            },
            2 if self.function.hears_doorbells() => self.doorbells.write_uar(
                &mut self.function,
                &mut self.transport,
                &mut self.commands,
                &mut self.hcr,
                offset,
                data,
            ),
            4 => {
                if let Some(bytes) = self.function.tables.attached_mut(offset, data.len()) {
                    bytes.copy_from_slice(data);
                }
            }
            _ => {}
        }
        self.function.note_stray_dma(None);
    }

    fn read_register(&mut self, bar: u32, offset: usize) -> u32 {
        match (self.function.profile.chip, offset) {
            _ if bar != 0 => read_reported_register(&self.function, bar, offset),
            _ if self.function.profile.family == Family::Mlx5 => {
                self.mlx5.read_register(&self.function, offset)
            }
            _ if HCR.contains(&offset) => self.hcr.read_hcr(offset - HCR_BASE),
            (Chip::Connectx, regs::OWNER) => {
                std::mem::replace(&mut self.function.owned, true).into()
            }
            (Chip::Connectx, regs::FLASH_SEMAPHORE) => {
                std::mem::replace(&mut self.function.flash_locked, true).into()
            }
            (Chip::Tavor, regs::TAVOR_ECR) => self.transport.events.cause,
            _ => read_reported_register(&self.function, bar, offset),
        }
    }

    fn write_register(&mut self, offset: usize, value: u32) {
        let chip = self.function.profile.chip;
        let fw = &self.function.profile.infinihost_fw;
        let set_ci = word_in(
            offset,
            fw.eq_set_ci_base,
            MEMFREE_EQS * regs::MEMFREE_EQ_CI_STRIDE,
        );
        let arm = word_in(offset, fw.eq_arm_base, 8) == Some(regs::MEMFREE_EQ_ARM / 4);

        match (chip, offset, set_ci) {
            _ if HCR.contains(&offset) => self.hcr.write_hcr(
                &mut self.function,
                &mut self.commands,
                offset - HCR_BASE,
                value,
            ),
            (_, regs::RESET, ..) if value == regs::RESET_VALUE => self.reset(),
            (Chip::Connectx, regs::RESET, ..) if value == RESET_EITHER_ORDER => self.reset(),
            (Chip::Connectx, regs::OWNER, ..) => self.function.owned = value != 0,
            (Chip::Connectx, regs::FLASH_SEMAPHORE, ..) => self.function.flash_locked = value != 0,
            (Chip::Tavor, regs::TAVOR_ECR_CLEAR, ..) => self.transport.events.cause &= !value,
            (Chip::Memfree, ..) if arm => {
                (0..MEMFREE_EQS as u32)
                    .filter(|eqn| (value >> eqn) & 1 != 0)
                    .for_each(|eqn| self.transport.events.arm_eq(&mut self.function, eqn));
            }
            (Chip::Memfree, _, Some(word)) if word % 2 == 0 => self
                .transport
                .events
                .set_eq_consumer(&mut self.function, word as u32 / 2, value),
            _ => self.function.monitor.violation(
                Rule::Register,
                None,
                format!("a write of {value:#x} at {offset:#x} in BAR 0"),
            ),
        }
    }
}

/// The register that lowers INTx.
fn clear_int(profile: &Profile) -> Location {
    let fw = &profile.connectx_fw;
    match profile.chip {
        Chip::Tavor => Location::reported(0, regs::TAVOR_CLEAR_INT as u64),
        Chip::Memfree => Location::reported(0, profile.infinihost_fw.fw_start_or_clear_int),
        Chip::Connectx => Location::reported(fw.clear_int_bar, fw.clear_int),
    }
}

/// Reads a word that may be in one of the registers whose places QUERY_FW gives.
fn read_reported_register(function: &Function, bar: u32, offset: usize) -> u32 {
    let fw = &function.profile.connectx_fw;
    let errors = Location::reported(
        fw.error_buffer_bar,
        firmware!(function.profile, error_buffer),
    );
    let error_bytes = 4 * firmware!(function.profile, error_buffer_words) as usize;
    if function.health.catastrophic && errors.word_at(bar, offset, error_bytes) == Some(0) {
        let kind = function.health.error_type;
        return u32::from_be_bytes(CatastrophicError { kind }.encode()) | ERROR_DETAIL;
    }
    let clock = Location::reported(fw.clock_bar, fw.clock);
    match clock.word_at(bar, offset, 8) {
        Some(word) if clock != Location::default() => (function.ticks() >> (32 - 32 * word)) as u32,
        _ => 0,
    }
}
