// SPDX-License-Identifier: GPL-2.0

//! Owns the stage of bring-up of an InfiniHost or a ConnectX, and the commands that start it, give
//! it ICM and stop it.

use super::{mailbox, ports};
use crate::{
    card::{
        commands::parse,
        function::{
            placement::Placement,
            tables::{Tables, PAGE},
            Function,
        },
        outcome::{require, Outcome},
        transport::{limits::port_number, ports::Node, Transport},
    },
    profile::{firmware, limit, Chip, Profile},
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

/// How far the card has been brought up, and the memory that it has been given for that.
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

impl Boot {
    pub fn require_stage(&self, wanted: Stage) -> Outcome {
        let stage = self.stage;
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
            self.stage >= Stage::Running,
            Order,
            BAD_SYS_STATE,
            "firmware is not running"
        );
        Ok(())
    }

    fn is_open(&self) -> bool {
        self.stage == Stage::Open
    }

    pub fn mapped_bytes(&self, tables: &Tables) -> u64 {
        (self.firmware_pages + self.aux_pages + tables.icm_pages()) * PAGE
    }

    /// Runs `command` if it is one of this module's on this chip.
    pub fn execute(
        &mut self,
        function: &mut Function,
        transport: &mut Transport,
        command: &Hcr,
        result: &mut u64,
    ) -> Option<Outcome> {
        use Chip::{Connectx, Memfree, Tavor};
        Some(match (command.control.opcode, function.profile.chip) {
            (Opcode::NOP, _) => Ok(()),
            (Opcode::QUERY_FW, _) => self.query_fw(function, command),
            (Opcode::QUERY_ADAPTER, _) => {
                mailbox::reply(function, command, function.profile.adapter)
            }
            (Opcode::QUERY_DEV_LIM, Connectx) => self
                .firmware_runs()
                .and_then(|()| mailbox::reply(function, command, function.profile.dev_cap)),
            (Opcode::QUERY_DEV_LIM, _) => self
                .firmware_runs()
                .and_then(|()| mailbox::reply(function, command, function.profile.dev_lim)),
            (Opcode::QUERY_HCA, _) => self.query_hca(function, command),
            (Opcode::INIT_HCA, _) => self.init_hca(function, command),
            (Opcode::CLOSE_HCA, _) => self.close_hca(function, transport, command),
            (Opcode::SYS_EN, Tavor) => self.sys_en(function, result),
            (Opcode::SYS_DIS, Tavor) => self
                .require_stage(Stage::Running)
                .map(|()| *self = Boot::default()),
            (Opcode::QUERY_DDR, Tavor) => self
                .firmware_runs()
                .and_then(|()| mailbox::reply(function, command, attached_memory(function))),
            (Opcode::ENABLE_LAM, Memfree) => self.enable_lam(function, command),
            (Opcode::DISABLE_LAM, Memfree) => self.disable_lam(),
            // ib_mthca sends this for DISABLE_LAM and drops the status. iPXE's list of Arbel's
            // commands lacks it.
            (Opcode::SYS_DIS, Memfree) if self.memory_enabled => self
                .require_stage(Stage::Stopped)
                .and(Err(Status::BAD_OP.into())),
            (Opcode::MAP_FA, Memfree | Connectx) => self.map_fa(function, command),
            (Opcode::RUN_FW, Memfree | Connectx) => self.run_fw(&function.profile),
            (Opcode::UNMAP_FA, Memfree | Connectx) => self.unmap_fa(function),
            (Opcode::SET_ICM_SIZE, Memfree | Connectx) => {
                self.set_icm_size(&function.profile, command, result)
            }
            (Opcode::MAP_ICM_AUX, Memfree | Connectx) => self.map_icm_aux(function, command),
            (Opcode::UNMAP_ICM_AUX, Memfree | Connectx) => self.unmap_icm_aux(function),
            (Opcode::MAP_ICM, Memfree | Connectx) => self.map_icm(function, command),
            (Opcode::UNMAP_ICM, Memfree | Connectx) => {
                self.unmap_icm(&mut function.tables, command)
            }
            (Opcode::MOD_STAT_CFG, Connectx) => {
                self.mod_stat_cfg(function, &transport.node, command)
            }
            (Opcode::QUERY_PORT, Connectx) => self
                .firmware_runs()
                .and_then(|()| ports::query_port(function, &transport.node, command)),
            (Opcode::QUERY_FUNC, Connectx) => self.query_func(function, command),
            (Opcode::SENSE_PORT, Connectx) => {
                ports::sense_port(&function.profile, &transport.node, command)
                    .map(|sensed| *result = sensed)
            }
            _ => return None,
        })
    }

    fn query_fw(&mut self, function: &Function, command: &Hcr) -> Outcome {
        let mut fw = function.profile.infinihost_fw;
        let bar0 = function.config.bar(0);
        fw.error_buffer = fw.error_buffer.wrapping_add(bar0);
        fw.doorbell_base = fw.doorbell_base.wrapping_add(function.config.bar(2));
        match function.profile.chip {
            Chip::Connectx => {
                return mailbox::reply(function, command, function.profile.connectx_fw)
            }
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
                fw.fw_start_or_clear_int = firmware_start(function);
                fw.fw_end = attached_memory(function).end;
            }
        }
        mailbox::reply(function, command, fw)
    }

    fn sys_en(&mut self, function: &mut Function, result: &mut u64) -> Outcome {
        self.require_stage(Stage::Stopped)?;
        if let Some(error) = function.profile.ddr_error {
            *result = u64::from_be_bytes(error.encode());
            return Err(Status::DDR_MEM_ERR.into());
        }
        function.tables.attached_base = attached_memory(function).start;
        self.stage = Stage::Running;
        Ok(())
    }

    fn enable_lam(&mut self, function: &Function, command: &Hcr) -> Outcome {
        self.require_stage(Stage::Stopped)?;
        if function.profile.memory.size_mib == 0 {
            return Err(Status::LAM_NOT_PRE.into());
        }
        self.memory_enabled = true;
        mailbox::reply(function, command, attached_memory(function))
    }

    fn disable_lam(&mut self) -> Outcome {
        self.require_stage(Stage::Stopped)?;
        require!(
            self.memory_enabled,
            Order,
            BAD_SYS_STATE,
            "attached memory is not enabled"
        );
        self.memory_enabled = false;
        Ok(())
    }

    fn map_fa(&mut self, function: &Function, command: &Hcr) -> Outcome {
        self.require_stage(Stage::Stopped)?;
        self.firmware_pages += count_pages(function, command)?;
        Ok(())
    }

    fn run_fw(&mut self, profile: &Profile) -> Outcome {
        self.require_stage(Stage::Stopped)?;
        let (has, needs) = (self.firmware_pages, firmware!(profile, version).fw_pages);
        require!(
            has >= needs.into(),
            Order,
            BAD_SYS_STATE,
            "firmware has {has} of its {needs} pages"
        );
        self.stage = Stage::Running;
        Ok(())
    }

    fn unmap_fa(&mut self, function: &mut Function) -> Outcome {
        require!(
            !self.is_open(),
            Order,
            BAD_SYS_STATE,
            "the card is still open"
        );
        let left = self.aux_pages + function.tables.icm_pages();
        if left > 0 {
            function.monitor.blame(
                Rule::Leak,
                "UNMAP_FA",
                format!("{left} pages of context memory are still mapped"),
            );
        }
        function.tables.forget_icm();
        *self = Boot {
            memory_enabled: self.memory_enabled,
            ..Boot::default()
        };
        Ok(())
    }

    fn set_icm_size(&mut self, profile: &Profile, command: &Hcr, result: &mut u64) -> Outcome {
        self.require_stage(Stage::Running)?;
        let (size, most) = (command.in_param, limit!(profile, max_icm_size));
        require!(
            size > 0 && size <= most,
            Parameter,
            EXCEED_LIM,
            "{size:#x} bytes, with a limit of {most:#x}"
        );
        self.icm_size = size;
        *result = aux_pages(size);
        Ok(())
    }

    fn map_icm_aux(&mut self, function: &Function, command: &Hcr) -> Outcome {
        self.require_stage(Stage::Running)?;
        require!(
            self.icm_size > 0,
            Order,
            BAD_SYS_STATE,
            "SET_ICM_SIZE has not been sent"
        );
        self.aux_pages += count_pages(function, command)?;
        Ok(())
    }

    fn unmap_icm_aux(&mut self, function: &mut Function) -> Outcome {
        self.require_stage(Stage::Running)?;
        let left = function.tables.icm_pages();
        if left > 0 {
            function.monitor.blame(
                Rule::Leak,
                "UNMAP_ICM_AUX",
                format!("{left} pages of context memory are still mapped"),
            );
        }
        function.tables.forget_icm();
        self.aux_pages = 0;
        Ok(())
    }

    fn map_icm(&mut self, function: &mut Function, command: &Hcr) -> Outcome {
        self.firmware_runs()?;
        let (has, needs) = (self.aux_pages, aux_pages(self.icm_size));
        require!(
            has >= needs,
            Order,
            ICM_ERROR,
            "the card has {has} of its {needs} auxiliary pages"
        );
        blocks(function, command)?
            .iter()
            .try_for_each(|block| function.tables.map_icm(block))
    }

    fn unmap_icm(&mut self, tables: &mut Tables, command: &Hcr) -> Outcome {
        self.firmware_runs()?;
        tables.unmap_icm(command.in_param, command.in_modifier.into())
    }

    fn mod_stat_cfg(&mut self, function: &Function, node: &Node, command: &Hcr) -> Outcome {
        self.firmware_runs()?;
        if command.control.op_modifier != QUERY_PORT_GUID {
            return mailbox::input::<connectx::ModStatCfg>(function, command).map(drop);
        }
        let guid = node
            .port(port_number(&function.profile, command.in_modifier >> 8)?)
            .guid(0);
        mailbox::reply(
            function,
            command,
            connectx::PortGuid {
                high: (guid >> 32) as u32,
                low: guid as u32,
            },
        )
    }

    fn query_func(&mut self, function: &Function, command: &Hcr) -> Outcome {
        self.firmware_runs()?;
        let caps = &function.profile.dev_cap;
        let reserved_eqs = (1 << caps.log_reserved_eqs).max(4 * u16::from(caps.reserved_uars));
        mailbox::reply(
            function,
            command,
            connectx::QueryFunc {
                reserved_eqs,
                max_eqs: 1 << caps.log_max_eqs,
                reserved_uars: caps.reserved_uars,
            },
        )
    }

    fn init_hca(&mut self, function: &mut Function, command: &Hcr) -> Outcome {
        self.require_stage(Stage::Running)?;
        let bytes = mailbox::read(function, command, connectx::InitHca::SIZE)?;
        let (placement, room) = match function.profile.chip {
            Chip::Connectx => (
                Placement::connectx(&function.profile, &parse(function, &bytes)?)?,
                0..self.icm_size,
            ),
            Chip::Memfree => (
                Placement::infinihost(&function.profile, &parse(function, &bytes)?)?,
                0..self.icm_size,
            ),
            Chip::Tavor => (
                Placement::infinihost(&function.profile, &parse(function, &bytes)?)?,
                attached_memory(function).start..firmware_start(function),
            ),
        };
        placement.check(room)?;
        function.tables.place(placement)?;
        self.init = bytes;
        self.stage = Stage::Open;
        Ok(())
    }

    /// Whether a ConnectX's INIT_HCA has turned the recoverable error event on.
    pub fn reports_cables(&self) -> bool {
        connectx::InitHca::decode(&self.init).recoverable_error_event
    }

    fn query_hca(&mut self, function: &Function, command: &Hcr) -> Outcome {
        self.firmware_runs()?;
        let init = &self.init;
        match function.profile.chip {
            Chip::Connectx => mailbox::reply(
                function,
                command,
                connectx::InitHca {
                    core_clock_mhz: function.clock_mhz(),
                    ..Layout::decode(init)
                },
            ),
            _ => mailbox::reply(function, command, infinihost::InitHca::decode(init)),
        }
    }

    fn close_hca(
        &mut self,
        function: &mut Function,
        transport: &mut Transport,
        command: &Hcr,
    ) -> Outcome {
        self.require_stage(Stage::Open)?;
        let left = transport.objects(function);
        // iPXE leaves an Arbel its one region, which stands for bus addresses.
        let tolerated = Objects {
            mpt: (function.profile.chip == Chip::Memfree
                && function.tables.physical_pds().next().is_some())
            .into(),
            ..Default::default()
        };
        // The opcode modifier asks for a close in a panic, with no tidying first.
        if left != tolerated && command.control.op_modifier == 0 {
            function.monitor.blame(
                Rule::Leak,
                "CLOSE_HCA",
                format!("the card still owns {left:?}"),
            );
        }
        self.stage = Stage::Running;
        transport.clear();
        function.close();
        transport.node.disable_ports();
        transport.events.update_line(function);
        Ok(())
    }
}

fn attached_memory(function: &Function) -> infinihost::QueryDdr {
    let given = function.profile.ddr;
    let start = match (given.start, function.profile.pci.memory_bar) {
        (0, true) => function.config.bar(4),
        (0, false) => HIDDEN_MEMORY,
        (start, _) => start,
    };
    let end = match given.end {
        0 => start
            .wrapping_add(function.profile.memory.bytes())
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
fn firmware_start(function: &Function) -> u64 {
    attached_memory(function)
        .end
        .wrapping_add(1)
        .wrapping_sub(u64::from(function.profile.memory.firmware_kib) << 10)
}

/// The blocks in a mapping command's mailbox. Each must be memory that the card can reach.
fn blocks(function: &Function, command: &Hcr) -> Outcome<Vec<MapEntry>> {
    let bytes = mailbox::read(
        function,
        command,
        command.in_modifier as usize * MapEntry::SIZE,
    )?;
    let blocks = bytes.chunks(MapEntry::SIZE).map(|bytes| {
        let block: MapEntry = parse(function, bytes)?;
        let (address, pages) = (block.page * PAGE, 1u64 << block.log_pages);
        require!(
            block.log_pages <= MAX_LOG_PAGES && block.page % pages == 0,
            Parameter,
            BAD_PARAM,
            "the block at {address:#x} is not aligned to its {pages} pages"
        );
        for end in [address, address + (pages * PAGE - 1)] {
            function.tables.memory.read(end, &mut [0])?;
        }
        Ok(block)
    });
    blocks.collect()
}

fn count_pages(function: &Function, command: &Hcr) -> Outcome<u64> {
    Ok(blocks(function, command)?
        .iter()
        .map(|block| 1u64 << block.log_pages)
        .sum())
}
