// SPDX-License-Identifier: GPL-2.0

//! The host's accesses to configuration space and the BARs.

use super::Card;
use crate::{
    pci::FIRST_BAR,
    profile::{firmware, limit, Chip, Family},
    stats::Rule,
};
use prm::{
    cmd::{Hcr, DOORBELL_WORDS, HCR_BASE},
    connectx::ControlSegment,
    infinihost::CatastrophicError,
    regs::{self, ConnectxEqDoorbell, ConnectxSendDoorbell, CqDoorbell, TavorEqDoorbell},
    Layout,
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
        let in_reset = self.profile.family != Family::Mlx5 && self.now < self.quiet_until;
        match self.faults.vanished || in_reset {
            true => data.fill(0xff),
            false => self.config.read(offset, data),
        }
    }

    pub fn write_config(&mut self, offset: u64, data: &[u8]) {
        let recorder = &self.tables.recorder;
        recorder.note("config", format_args!("{offset:#x}"), data);
        self.config.write(offset, data);
        if self.config.take_reset() && !self.faults.vanished {
            // QEMU answers reads of the BARs itself, so a guest sees no need to restore them.
            let mut bars = [0; 6 * 4];
            self.config.read(FIRST_BAR as u64, &mut bars);
            self.reset();
            self.config.write(FIRST_BAR as u64, &bars);
        }
        self.update_line();
    }

    pub fn read_bar(&mut self, bar: u32, offset: u64, data: &mut [u8]) {
        self.stats.mmio_reads += 1;
        self.stats.reset_accesses += u64::from(self.now < self.quiet_until);
        data.fill(0);
        match bar {
            _ if self.faults.vanished => data.fill(0xff),
            4 if self.profile.chip != Chip::Connectx => {
                if let Some(bytes) = self.tables.attached(offset, data.len()) {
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
        let recorder = &self.tables.recorder;
        recorder.note("write", format_args!("{bar}/{offset:#x}"), data);
        self.stats.mmio_writes += 1;
        self.stats.reset_accesses += u64::from(self.now < self.quiet_until);
        let clear_int = self.clear_int().word_at(bar, offset as usize, 8);
        match bar {
            _ if self.faults.vanished => {}
            0 if self.profile.family == Family::Mlx5 => self.write_mlx5_bar(offset, data),
            _ if bar == 0 || clear_int.is_some() => match (<[u8; 4]>::try_from(data), clear_int) {
                (Ok(bytes), Some(word)) if offset % 4 == 0 => {
                    self.clear_interrupt(u64::from(u32::from_be_bytes(bytes)) << (32 - 32 * word))
                }
                (Ok(bytes), None) if offset % 4 == 0 => {
                    self.write_register(offset as usize, u32::from_be_bytes(bytes))
                }
                _ => self.violation(
                    Rule::Register,
                    None,
                    format!(
                        "a write of {} bytes at {offset:#x} in BAR {bar}",
                        data.len()
                    ),
                ),
            },
            2 if self.hears_doorbells() => self.write_uar(offset, data),
            4 => {
                if let Some(bytes) = self.tables.attached_mut(offset, data.len()) {
                    bytes.copy_from_slice(data);
                }
            }
            _ => {}
        }
        self.note_stray_dma(None);
    }

    /// The register that lowers INTx.
    fn clear_int(&self) -> Location {
        let fw = &self.profile.connectx_fw;
        match self.profile.chip {
            Chip::Tavor => Location::reported(0, regs::TAVOR_CLEAR_INT as u64),
            Chip::Memfree => {
                Location::reported(0, self.profile.infinihost_fw.fw_start_or_clear_int)
            }
            Chip::Connectx => Location::reported(fw.clear_int_bar, fw.clear_int),
        }
    }

    /// Reads a word that may be in one of the registers whose places QUERY_FW gives.
    fn read_reported_register(&self, bar: u32, offset: usize) -> u32 {
        let fw = &self.profile.connectx_fw;
        let errors = Location::reported(fw.error_buffer_bar, firmware!(self.profile, error_buffer));
        let error_bytes = 4 * firmware!(self.profile, error_buffer_words) as usize;
        if self.state.catastrophic && errors.word_at(bar, offset, error_bytes) == Some(0) {
            let kind = self.state.error_type;
            return u32::from_be_bytes(CatastrophicError { kind }.encode()) | ERROR_DETAIL;
        }
        let clock = Location::reported(fw.clock_bar, fw.clock);
        match clock.word_at(bar, offset, 8) {
            Some(word) if clock != Location::default() => (self.ticks() >> (32 - 32 * word)) as u32,
            _ => 0,
        }
    }

    fn read_register(&mut self, bar: u32, offset: usize) -> u32 {
        match (self.profile.chip, offset) {
            _ if bar != 0 => self.read_reported_register(bar, offset),
            _ if self.profile.family == Family::Mlx5 => self.read_mlx5_register(offset),
            _ if HCR.contains(&offset) => self.read_hcr(offset - HCR_BASE),
            (Chip::Connectx, regs::OWNER) => std::mem::replace(&mut self.state.owned, true).into(),
            (Chip::Connectx, regs::FLASH_SEMAPHORE) => {
                std::mem::replace(&mut self.state.flash_locked, true).into()
            }
            (Chip::Tavor, regs::TAVOR_ECR) => self.state.events.cause,
            _ => self.read_reported_register(bar, offset),
        }
    }

    fn write_register(&mut self, offset: usize, value: u32) {
        let chip = self.profile.chip;
        let fw = &self.profile.infinihost_fw;
        let set_ci = word_in(
            offset,
            fw.eq_set_ci_base,
            MEMFREE_EQS * regs::MEMFREE_EQ_CI_STRIDE,
        );
        let arm = word_in(offset, fw.eq_arm_base, 8) == Some(regs::MEMFREE_EQ_ARM / 4);

        match (chip, offset, set_ci) {
            _ if HCR.contains(&offset) => self.write_hcr(offset - HCR_BASE, value),
            (_, regs::RESET, ..) if value == regs::RESET_VALUE => self.reset(),
            (Chip::Connectx, regs::RESET, ..) if value == RESET_EITHER_ORDER => self.reset(),
            (Chip::Connectx, regs::OWNER, ..) => self.state.owned = value != 0,
            (Chip::Connectx, regs::FLASH_SEMAPHORE, ..) => self.state.flash_locked = value != 0,
            (Chip::Tavor, regs::TAVOR_ECR_CLEAR, ..) => self.state.events.cause &= !value,
            (Chip::Memfree, ..) if arm => {
                (0..MEMFREE_EQS as u32)
                    .filter(|eqn| (value >> eqn) & 1 != 0)
                    .for_each(|eqn| self.arm_eq(eqn));
            }
            (Chip::Memfree, _, Some(word)) if word % 2 == 0 => {
                self.set_eq_consumer(word as u32 / 2, value)
            }
            _ => self.violation(
                Rule::Register,
                None,
                format!("a write of {value:#x} at {offset:#x} in BAR 0"),
            ),
        }
    }

    /// A write to BAR 2. Processes can make these, so nothing here is a violation.
    fn write_uar(&mut self, address: u64, data: &[u8]) {
        if self.write_command_doorbell(address, data) {
            return;
        }
        let chip = self.profile.chip;
        let shift = self.tables.placement.uar_shift;
        let uar_area = 1u64 << (20 + limit!(self.profile, log_uar_area_mib)).min(63);
        if let Some(address) = address.checked_sub(uar_area) {
            return self.write_blueflame(
                (address >> shift) as u32,
                address & ((1 << shift) - 1),
                data,
            );
        }
        let (uar, offset) = (
            (address >> shift) as u32,
            (address & ((1 << shift) - 1)) as usize,
        );

        if chip == Chip::Connectx && data.len() == 4 {
            let eqs = regs::CONNECTX_EQS_PER_UAR;
            let slot = (0..eqs).find(|slot| {
                offset == regs::CONNECTX_EQ_DOORBELL + slot * regs::CONNECTX_EQ_DOORBELL_STRIDE
            });
            if let Some(slot) = slot {
                let (eqn, doorbell) = (
                    uar.wrapping_mul(eqs as u32) + slot as u32,
                    ConnectxEqDoorbell::decode(data),
                );
                self.set_eq_consumer(eqn, doorbell.consumer_index);
                if doorbell.arm {
                    self.arm_eq(eqn);
                }
                return;
            }
            if offset == regs::CONNECTX_SEND_DOORBELL {
                self.stats.doorbells.send += 1;
                return self.ring_connectx_send(uar, ConnectxSendDoorbell::decode(data).qpn);
            }
        }

        // The rest have 64 bits, which a 32-bit host writes in halves.
        let half = &mut self.state.latches.doorbell_half;
        let (offset, words) = match (data.len(), offset % 8) {
            (8, 0) => (offset, data.to_vec()),
            (4, 0) => return *half = Some((address, data.to_vec())),
            (4, 4) => match half.take().filter(|(at, _)| at + 4 == address) {
                Some((_, first)) => (offset - 4, [&first, data].concat()),
                None => return self.stats.doorbells.ignored += 1,
            },
            _ => return self.stats.doorbells.ignored += 1,
        };
        match (chip, offset) {
            (_, regs::CQ_DOORBELL) => self.ring_cq(uar, CqDoorbell::decode(&words)),
            (Chip::Tavor | Chip::Memfree, regs::SEND_DOORBELL) => {
                self.ring_infinihost_send(uar, &words)
            }
            (Chip::Tavor, regs::RECEIVE_DOORBELL) => self.ring_receive(uar, Layout::decode(&words)),
            (Chip::Tavor, regs::TAVOR_EQ_DOORBELL) => {
                self.ring_tavor_eq(uar, TavorEqDoorbell::decode(&words))
            }
            _ => self.stats.doorbells.ignored += 1,
        }
    }

    /// Takes a write that is part of a command doorbell. The words may all share one offset.
    fn write_command_doorbell(&mut self, address: u64, data: &[u8]) -> bool {
        let fw = &self.profile.infinihost_fw;
        let words = &mut self.state.latches.doorbell;
        let next = 2 * (words.len() / 4);
        let offset = u16::from_be_bytes([fw.doorbell_offsets[next], fw.doorbell_offsets[next + 1]]);
        if !fw.command_doorbells
            || data.len() != 4
            || address != fw.doorbell_base.wrapping_add(offset.into())
        {
            return false;
        }
        words.extend(data);
        if words.len() == 4 * DOORBELL_WORDS {
            let command = Hcr::decode(&std::mem::take(words));
            self.post_by_doorbell(command);
        }
        true
    }

    /// A request written to a BlueFlame register is in its queue too, so the write that names the
    /// QP serves as a doorbell.
    fn write_blueflame(&mut self, uar: u32, offset: u64, data: &[u8]) {
        let caps = &self.profile.dev_cap;
        let into = (offset % (1u64 << caps.log_blueflame_size).div_ceil(2)) as usize;
        if caps.blueflame && into <= 4 && into + data.len() >= 8 {
            let start = [&[0; 4][..into], data].concat();
            self.stats.doorbells.blueflame += 1;
            self.ring_connectx_send(uar, ControlSegment::decode(&start).blueflame_qpn);
        }
    }
}
