// SPDX-License-Identifier: GPL-2.0

//! The commands that start and stop a card, and that give it memory.

use super::{
    commands::{require, Outcome},
    placement::Placement,
    tables::PAGE,
    Card,
};
use crate::{
    profile::{firmware, limit, Chip},
    stats::{Objects, Rule},
};
use prm::{
    cmd::{Hcr, MapEntry, Opcode, Status},
    connectx, infinihost, Layout,
};

/// Where attached memory that has no BAR lies, as the card sees it.
const HIDDEN_MEMORY: u64 = 0xf0_0000_0000;
/// The pages that one page of auxiliary memory lists.
const AUX_FAN_OUT: u64 = 512;
/// The largest block in a mapping.
const MAX_LOG_PAGES: u8 = 20;
/// MOD_STAT_CFG's opcode modifier that reads a port's GUID.
const QUERY_PORT_GUID: u8 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Only the boot code runs.
    #[default]
    Stopped,
    /// After SYS_EN or RUN_FW.
    Running,
    /// After INIT_HCA.
    Open,
}

#[derive(Default)]
pub struct Boot {
    stage: Stage,
    memory_enabled: bool,
    firmware_pages: u64,
    aux_pages: u64,
    icm_size: u64,
    /// INIT_HCA's mailbox.
    init: Vec<u8>,
}

fn aux_pages(icm_size: u64) -> u64 {
    let leaves = icm_size.div_ceil(PAGE * AUX_FAN_OUT);
    leaves + leaves.div_ceil(AUX_FAN_OUT) + 1
}

impl Card {
    pub(super) fn stage(&self, wanted: Stage) -> Outcome {
        let stage = self.state.boot.stage;
        require!(
            stage == wanted,
            Order,
            BAD_SYS_STATE,
            "the card is {stage:?}, not {wanted:?}"
        );
        Ok(())
    }

    fn firmware_runs(&self) -> Outcome {
        require!(
            self.state.boot.stage >= Stage::Running,
            Order,
            BAD_SYS_STATE,
            "firmware is not running"
        );
        Ok(())
    }

    pub(super) fn is_open(&self) -> bool {
        self.state.boot.stage == Stage::Open
    }

    pub(super) fn mapped_bytes(&self) -> u64 {
        let boot = &self.state.boot;
        (boot.firmware_pages + boot.aux_pages + self.tables.icm_pages()) * PAGE
    }

    /// Runs `command` if it is one of this module's on this chip.
    pub(super) fn boot_command(&mut self, command: &Hcr, result: &mut u64) -> Option<Outcome> {
        use Chip::{Connectx, Memfree, Tavor};
        Some(match (command.control.opcode, self.profile.chip) {
            (Opcode::NOP, _) => Ok(()),
            (Opcode::QUERY_FW, _) => self.query_fw(command),
            (Opcode::QUERY_ADAPTER, _) => self.reply(command, self.profile.adapter),
            (Opcode::QUERY_DEV_LIM, Connectx) => self
                .firmware_runs()
                .and_then(|()| self.reply(command, self.profile.dev_cap)),
            (Opcode::QUERY_DEV_LIM, _) => self
                .firmware_runs()
                .and_then(|()| self.reply(command, self.profile.dev_lim)),
            (Opcode::QUERY_HCA, _) => self.query_hca(command),
            (Opcode::INIT_HCA, _) => self.init_hca(command),
            (Opcode::CLOSE_HCA, _) => self.close_hca(command),
            (Opcode::SYS_EN, Tavor) => self.sys_en(result),
            (Opcode::SYS_DIS, Tavor) => self
                .stage(Stage::Running)
                .map(|()| self.state.boot = Boot::default()),
            (Opcode::QUERY_DDR, Tavor) => self
                .firmware_runs()
                .and_then(|()| self.reply(command, self.attached_memory())),
            (Opcode::ENABLE_LAM, Memfree) => self.enable_lam(command),
            (Opcode::DISABLE_LAM, Memfree) => self.disable_lam(),
            // ib_mthca sends this for DISABLE_LAM and drops the status. iPXE's list of Arbel's
            // commands lacks it.
            (Opcode::SYS_DIS, Memfree) if self.state.boot.memory_enabled => {
                self.stage(Stage::Stopped).and(Err(Status::BAD_OP.into()))
            }
            (Opcode::MAP_FA, Memfree | Connectx) => self.map_fa(command),
            (Opcode::RUN_FW, Memfree | Connectx) => self.run_fw(),
            (Opcode::UNMAP_FA, Memfree | Connectx) => self.unmap_fa(),
            (Opcode::SET_ICM_SIZE, Memfree | Connectx) => self.set_icm_size(command, result),
            (Opcode::MAP_ICM_AUX, Memfree | Connectx) => self.map_icm_aux(command),
            (Opcode::UNMAP_ICM_AUX, Memfree | Connectx) => self.unmap_icm_aux(),
            (Opcode::MAP_ICM, Memfree | Connectx) => self.map_icm(command),
            (Opcode::UNMAP_ICM, Memfree | Connectx) => self.unmap_icm(command),
            (Opcode::MOD_STAT_CFG, Connectx) => self.mod_stat_cfg(command),
            (Opcode::QUERY_PORT, Connectx) => {
                self.firmware_runs().and_then(|()| self.query_port(command))
            }
            (Opcode::QUERY_FUNC, Connectx) => self.query_func(command),
            (Opcode::SENSE_PORT, Connectx) => self
                .port_number(command.in_modifier)
                .map(|_| *result = connectx::PORT_TYPE_IB),
            _ => return None,
        })
    }

    fn attached_memory(&self) -> infinihost::QueryDdr {
        let given = self.profile.ddr;
        let start = match (given.start, self.profile.pci.memory_bar) {
            (0, true) => self.config.bar(4),
            (0, false) => HIDDEN_MEMORY,
            (start, _) => start,
        };
        let end = match given.end {
            0 => start
                .wrapping_add(self.profile.memory.bytes())
                .wrapping_sub(1),
            end => end,
        };
        infinihost::QueryDdr {
            start,
            end,
            ..given
        }
    }

    /// Where Tavor firmware begins in attached memory.
    fn firmware_start(&self) -> u64 {
        self.attached_memory()
            .end
            .wrapping_add(1)
            .wrapping_sub(u64::from(self.profile.memory.firmware_kib) << 10)
    }

    fn query_fw(&mut self, command: &Hcr) -> Outcome {
        let mut fw = self.profile.infinihost_fw;
        let bar0 = self.config.bar(0);
        fw.error_buffer = fw.error_buffer.wrapping_add(bar0);
        fw.doorbell_base = fw.doorbell_base.wrapping_add(self.config.bar(2));
        match self.profile.chip {
            Chip::Connectx => return self.reply(command, self.profile.connectx_fw),
            Chip::Memfree => {
                for address in [
                    &mut fw.fw_start_or_clear_int,
                    &mut fw.eq_arm_base,
                    &mut fw.eq_set_ci_base,
                ] {
                    *address = address.wrapping_add(bar0);
                }
            }
            Chip::Tavor => {
                self.firmware_runs()?;
                fw.fw_start_or_clear_int = self.firmware_start();
                fw.fw_end = self.attached_memory().end;
            }
        }
        self.reply(command, fw)
    }

    fn sys_en(&mut self, result: &mut u64) -> Outcome {
        self.stage(Stage::Stopped)?;
        if let Some(error) = self.profile.ddr_error {
            *result = u64::from_be_bytes(error.encode());
            return Err(Status::DDR_MEM_ERR.into());
        }
        self.tables.attached_base = self.attached_memory().start;
        self.state.boot.stage = Stage::Running;
        Ok(())
    }

    fn enable_lam(&mut self, command: &Hcr) -> Outcome {
        self.stage(Stage::Stopped)?;
        if self.profile.memory.size_mib == 0 {
            return Err(Status::LAM_NOT_PRE.into());
        }
        self.state.boot.memory_enabled = true;
        self.reply(command, self.attached_memory())
    }

    fn disable_lam(&mut self) -> Outcome {
        self.stage(Stage::Stopped)?;
        require!(
            self.state.boot.memory_enabled,
            Order,
            BAD_SYS_STATE,
            "attached memory is not enabled"
        );
        self.state.boot.memory_enabled = false;
        Ok(())
    }

    /// The blocks in a mapping command's mailbox. Each must be memory that the card can reach.
    fn blocks(&self, command: &Hcr) -> Outcome<Vec<MapEntry>> {
        let bytes = self.read_mailbox(command, command.in_modifier as usize * MapEntry::SIZE)?;
        let blocks = bytes.chunks(MapEntry::SIZE).map(|bytes| {
            let block: MapEntry = self.parse(bytes)?;
            let (address, pages) = (block.page * PAGE, 1u64 << block.log_pages);
            require!(
                block.log_pages <= MAX_LOG_PAGES && block.page % pages == 0,
                Parameter,
                BAD_PARAM,
                "the block at {address:#x} is not aligned to its {pages} pages"
            );
            for end in [address, address + (pages * PAGE - 1)] {
                self.tables.memory.read(end, &mut [0])?;
            }
            Ok(block)
        });
        blocks.collect()
    }

    fn count_pages(&self, command: &Hcr) -> Outcome<u64> {
        Ok(self
            .blocks(command)?
            .iter()
            .map(|block| 1u64 << block.log_pages)
            .sum())
    }

    fn map_fa(&mut self, command: &Hcr) -> Outcome {
        self.stage(Stage::Stopped)?;
        self.state.boot.firmware_pages += self.count_pages(command)?;
        Ok(())
    }

    fn run_fw(&mut self) -> Outcome {
        self.stage(Stage::Stopped)?;
        let (has, needs) = (
            self.state.boot.firmware_pages,
            firmware!(self.profile, version).fw_pages,
        );
        require!(
            has >= needs.into(),
            Order,
            BAD_SYS_STATE,
            "firmware has {has} of its {needs} pages"
        );
        self.state.boot.stage = Stage::Running;
        Ok(())
    }

    fn unmap_fa(&mut self) -> Outcome {
        require!(
            !self.is_open(),
            Order,
            BAD_SYS_STATE,
            "the card is still open"
        );
        let left = self.state.boot.aux_pages + self.tables.icm_pages();
        if left > 0 {
            self.blame(
                Rule::Leak,
                "UNMAP_FA",
                format!("{left} pages of context memory are still mapped"),
            );
        }
        self.tables.forget_icm();
        self.state.boot = Boot {
            memory_enabled: self.state.boot.memory_enabled,
            ..Boot::default()
        };
        Ok(())
    }

    fn set_icm_size(&mut self, command: &Hcr, result: &mut u64) -> Outcome {
        self.stage(Stage::Running)?;
        let (size, most) = (command.in_param, limit!(self.profile, max_icm_size));
        require!(
            size > 0 && size <= most,
            Parameter,
            EXCEED_LIM,
            "{size:#x} bytes, with a limit of {most:#x}"
        );
        self.state.boot.icm_size = size;
        *result = aux_pages(size);
        Ok(())
    }

    fn map_icm_aux(&mut self, command: &Hcr) -> Outcome {
        self.stage(Stage::Running)?;
        require!(
            self.state.boot.icm_size > 0,
            Order,
            BAD_SYS_STATE,
            "SET_ICM_SIZE has not been sent"
        );
        self.state.boot.aux_pages += self.count_pages(command)?;
        Ok(())
    }

    fn unmap_icm_aux(&mut self) -> Outcome {
        self.stage(Stage::Running)?;
        let left = self.tables.icm_pages();
        if left > 0 {
            self.blame(
                Rule::Leak,
                "UNMAP_ICM_AUX",
                format!("{left} pages of context memory are still mapped"),
            );
        }
        self.tables.forget_icm();
        self.state.boot.aux_pages = 0;
        Ok(())
    }

    fn map_icm(&mut self, command: &Hcr) -> Outcome {
        self.firmware_runs()?;
        let (has, needs) = (
            self.state.boot.aux_pages,
            aux_pages(self.state.boot.icm_size),
        );
        require!(
            has >= needs,
            Order,
            ICM_ERROR,
            "the card has {has} of its {needs} auxiliary pages"
        );
        self.blocks(command)?
            .iter()
            .try_for_each(|block| self.tables.map_icm(block))
    }

    fn unmap_icm(&mut self, command: &Hcr) -> Outcome {
        self.firmware_runs()?;
        self.tables
            .unmap_icm(command.in_param, command.in_modifier.into())
    }

    fn mod_stat_cfg(&mut self, command: &Hcr) -> Outcome {
        self.firmware_runs()?;
        if command.control.op_modifier != QUERY_PORT_GUID {
            return self.input::<connectx::ModStatCfg>(command).map(drop);
        }
        let guid = self
            .port(self.port_number(command.in_modifier >> 8)?)
            .guid(0);
        self.reply(
            command,
            connectx::PortGuid {
                high: (guid >> 32) as u32,
                low: guid as u32,
            },
        )
    }

    fn query_func(&mut self, command: &Hcr) -> Outcome {
        self.firmware_runs()?;
        let caps = &self.profile.dev_cap;
        let reserved_eqs = (1 << caps.log_reserved_eqs).max(4 * u16::from(caps.reserved_uars));
        self.reply(
            command,
            connectx::QueryFunc {
                reserved_eqs,
                max_eqs: 1 << caps.log_max_eqs,
                reserved_uars: caps.reserved_uars,
            },
        )
    }

    fn init_hca(&mut self, command: &Hcr) -> Outcome {
        self.stage(Stage::Running)?;
        let bytes = self.read_mailbox(command, connectx::InitHca::SIZE)?;
        let (placement, room) = match self.profile.chip {
            Chip::Connectx => (
                Placement::connectx(&self.profile, &self.parse(&bytes)?)?,
                0..self.state.boot.icm_size,
            ),
            Chip::Memfree => (
                Placement::infinihost(&self.profile, &self.parse(&bytes)?)?,
                0..self.state.boot.icm_size,
            ),
            Chip::Tavor => (
                Placement::infinihost(&self.profile, &self.parse(&bytes)?)?,
                self.attached_memory().start..self.firmware_start(),
            ),
        };
        placement.check(room)?;
        self.tables.place(placement)?;
        self.state.boot.init = bytes;
        self.state.boot.stage = Stage::Open;
        Ok(())
    }

    /// Whether a ConnectX's INIT_HCA has turned the recoverable error event on.
    pub(super) fn reports_cables(&self) -> bool {
        connectx::InitHca::decode(&self.state.boot.init).recoverable_error_event
    }

    fn query_hca(&mut self, command: &Hcr) -> Outcome {
        self.firmware_runs()?;
        let init = &self.state.boot.init;
        match self.profile.chip {
            Chip::Connectx => self.reply(
                command,
                connectx::InitHca {
                    core_clock_mhz: self.clock_mhz(),
                    ..Layout::decode(init)
                },
            ),
            _ => self.reply(command, infinihost::InitHca::decode(init)),
        }
    }

    fn close_hca(&mut self, command: &Hcr) -> Outcome {
        self.stage(Stage::Open)?;
        let left = self.objects();
        // iPXE leaves an Arbel its one region, which stands for bus addresses.
        let tolerated = Objects {
            mpt: (self.profile.chip == Chip::Memfree && self.tables.has_physical_region()).into(),
            ..Default::default()
        };
        // The opcode modifier asks for a close in a panic, with no tidying first.
        if left != tolerated && command.control.op_modifier == 0 {
            self.blame(
                Rule::Leak,
                "CLOSE_HCA",
                format!("the card still owns {left:?}"),
            );
        }
        let state = std::mem::take(&mut self.state);
        let boot = Boot {
            stage: Stage::Running,
            ..state.boot
        };
        self.state = super::State {
            boot,
            commands: state.commands,
            latches: state.latches,
            owned: state.owned,
            ..Default::default()
        };
        self.tables.close();
        self.node
            .ports
            .iter_mut()
            .for_each(|port| port.enabled = false);
        self.update_line();
        Ok(())
    }
}
