// SPDX-License-Identifier: GPL-2.0

//! Owns the firmware of InfiniHost and ConnectX, which takes its commands through the HCR.
//!
//! The register and the choice of a handler are here. [`boot`] starts and stops the card, and the
//! other modules have the commands for one kind of object each.

mod boot;
mod cq;
mod diagnostics;
pub mod doorbells;
mod eq;
mod ethernet;
mod mailbox;
mod mpt;
mod multicast;
mod ports;
mod qp;
mod srq;

use super::{
    commands::{self, Command, Commands},
    function::Function,
    noise,
    outcome::{struck, unknown_command, Outcome},
    transport::{eq::Events, Transport},
};
use crate::{
    fault::{Effect, Warning},
    profile::{firmware, Chip, Family},
    stats::Rule,
};
use boot::{Boot, Stage};
use mailbox::command_name;
use prm::{
    cmd::{Control, Hcr, Opcode, Status, HCR_CONTROL},
    connectx::{SET_PORT_ETHERNET, WRITE_MCG_DEFAULT},
    event::{self, CableEvent, CommandEvent, EventType, TemperatureEvent},
    Layout,
};

const TOO_HOT: TemperatureEvent = TemperatureEvent {
    current: 112,
    threshold: 105,
};

/// The firmware of an InfiniHost or a ConnectX.
#[derive(Default)]
pub struct Firmware {
    /// The HCR's bytes.
    register: [u8; Hcr::SIZE],
    pub boot: Boot,
}

impl Firmware {
    pub fn read_hcr(&self, offset: usize) -> u32 {
        u32::from_be_bytes(std::array::from_fn(|i| self.register[offset + i]))
    }

    pub fn write_hcr(
        &mut self,
        function: &mut Function,
        commands: &mut Commands,
        offset: usize,
        value: u32,
    ) {
        let before = Hcr::decode(&self.register).control;
        if before.go {
            return function.monitor.violation(
                Rule::GoBit,
                Some(&command_name(&function.profile, before.opcode)),
                format!("word {} was written before the command ended", offset / 4),
            );
        }
        self.register[offset..offset + 4].copy_from_slice(&value.to_be_bytes());
        let command = Hcr::decode(&self.register);
        let control = command.control;
        if offset != HCR_CONTROL || !control.go {
            return;
        }
        function.monitor.stats.posted.hcr += 1;
        if function.profile.chip == Chip::Connectx && control.toggle == before.toggle {
            return function.monitor.violation(
                Rule::Toggle,
                Some(&command_name(&function.profile, control.opcode)),
                "the toggle bit did not change".into(),
            );
        }
        if self.post(function, commands, command) && control.event {
            self.release_hcr(command);
        }
    }

    /// Clears the go bit, unless `command` came by doorbell and the register holds another.
    fn release_hcr(&mut self, command: Hcr) {
        let hcr = &mut self.register;
        if Hcr::decode(hcr) == command {
            Control {
                go: false,
                ..command.control
            }
            .encode_into(&mut hcr[HCR_CONTROL..]);
        }
    }

    fn post_by_doorbell(&mut self, function: &mut Function, commands: &mut Commands, command: Hcr) {
        function.monitor.stats.posted.doorbell += 1;
        if command.control.go && command.control.event {
            self.post(function, commands, command);
        } else {
            function.monitor.violation(
                Rule::Parameter,
                Some(&command_name(&function.profile, command.control.opcode)),
                "a command doorbell needs the go and event bits".into(),
            );
        }
    }

    /// Queues a command, and says whether the register is free for the next.
    fn post(&mut self, function: &mut Function, commands: &mut Commands, command: Hcr) -> bool {
        let Control { opcode, event, .. } = command.control;
        let name = command_name(&function.profile, opcode);
        if !commands::admit(function, &name) {
            return false;
        }
        let tokens = Vec::from_iter(commands.in_flight().filter_map(|other| match other {
            Command::Hcr(other) if other.control.event => Some(other.token),
            _ => None,
        }));
        let slots = 1usize << firmware!(function.profile, log_max_commands).min(16);
        let wrong = if event && tokens.len() >= slots {
            format!("{slots} commands are in flight already")
        } else if event && tokens.contains(&command.token) {
            format!("token {:#x} is in flight already", command.token)
        } else {
            let longest = match opcode {
                Opcode::MAD_IFC => function.profile.mad_delay_us,
                _ => function.profile.command_delay_us,
            };
            let effect = commands.schedule(function, Command::Hcr(command), longest);
            return !matches!(effect, Some(Effect::Stuck | Effect::Busy(_)));
        };
        function
            .monitor
            .violation(Rule::CommandSlots, Some(&name), wrong);
        false
    }

    pub fn run_hcr(
        &mut self,
        function: &mut Function,
        transport: &mut Transport,
        command: Hcr,
        effect: Option<Effect>,
    ) {
        let control = command.control;
        if function.monitor.log_commands {
            log!(
                "card{}: {} op_modifier={} in_modifier={:#x} in_param={:#x} out_param={:#x} token={:#x} {}",
                function.monitor.index, command_name(&function.profile, control.opcode), control.op_modifier, command.in_modifier,
                command.in_param, command.out_param, command.token, if control.event { "event" } else { "polled" },
            );
        }
        let name = command_name(&function.profile, control.opcode);
        mailbox::record_command(function, &name, &command);
        let mut out_param = 0;
        let outcome = struck(effect)
            .and_then(|()| self.execute(function, transport, &command, &mut out_param));
        let status = Status(commands::judge(function, &name, outcome));
        if [Opcode::MAP_ICM, Opcode::UNMAP_ICM].contains(&control.opcode) {
            function.tables.record_icm(&function.tables.placement);
        }
        if effect == Some(Effect::Garbage) {
            noise::corrupt_hcr(function, &command, &mut out_param);
        }
        if function.monitor.log_commands {
            log!(
                "card{}:   => {status} {out_param:#x}",
                function.monitor.index
            );
        }

        if control.event {
            if matches!(effect, Some(Effect::Busy(_))) {
                self.release_hcr(command);
            }
            function.monitor.stats.completed.event += 1;
            transport.events.last_token = command.token;
            transport.events.raise(
                function,
                EventType::COMMAND,
                0,
                CommandEvent {
                    token: command.token,
                    status,
                    out_param,
                }
                .encode(),
            );
        } else {
            function.monitor.stats.completed.polled += 1;
            let control = Control {
                go: false,
                status,
                ..control
            };
            self.register = Hcr {
                out_param,
                control,
                ..command
            }
            .encode();
        }
    }

    /// Runs a command. `result` is its immediate output.
    fn execute(
        &mut self,
        function: &mut Function,
        transport: &mut Transport,
        command: &Hcr,
        result: &mut u64,
    ) -> Outcome {
        let (opcode, modifier) = (command.control.opcode, command.control.op_modifier);
        let connectx = function.profile.chip == Chip::Connectx;
        if let Some(outcome) = self.boot.execute(function, transport, command, result) {
            return outcome;
        }
        // The rest need an open card. An unknown command is reported as such at any stage.
        let open = self.boot.require_stage(Stage::Open);
        match opcode {
            Opcode::SW2HW_MPT => open.and_then(|()| mpt::sw2hw_mpt(function, command)),
            Opcode::HW2SW_MPT => open.and_then(|()| mpt::hw2sw_mpt(&mut function.tables, command)),
            Opcode::QUERY_MPT => open.and_then(|()| mpt::query_mpt(&function.tables, command)),
            Opcode::WRITE_MTT => open.and_then(|()| mpt::write_mtt(function, command)),
            Opcode::SYNC_TPT => open.and_then(|()| function.tables.sync_tpt()),
            Opcode::MAP_EQ => open.and_then(|()| eq::map_eq(&mut transport.events, command)),
            Opcode::SW2HW_EQ => {
                open.and_then(|()| eq::sw2hw_eq(function, &mut transport.events, command))
            }
            Opcode::HW2SW_EQ | Opcode::QUERY_EQ => {
                open.and_then(|()| eq::read_eq(function, &mut transport.events, command))
            }
            Opcode::SW2HW_CQ => open.and_then(|()| cq::sw2hw_cq(function, transport, command)),
            Opcode::HW2SW_CQ | Opcode::QUERY_CQ => {
                open.and_then(|()| cq::read_cq(function, &mut transport.cqs, command))
            }
            Opcode::RESIZE_CQ => {
                open.and_then(|()| cq::modify_cq(function, &mut transport.cqs, command))
            }
            Opcode::SW2HW_SRQ => {
                open.and_then(|()| srq::sw2hw_srq(function, &mut transport.srqs, command))
            }
            Opcode::HW2SW_SRQ | Opcode::QUERY_SRQ => {
                open.and_then(|()| srq::read_srq(function, &mut transport.srqs, command))
            }
            Opcode::ARM_SRQ => open.and_then(|()| srq::arm_srq(&mut transport.srqs, command)),
            Opcode::RST2INIT_QP => open.and_then(|()| qp::create_qp(function, transport, command)),
            Opcode::INIT2INIT_QP
            | Opcode::INIT2RTR_QP
            | Opcode::RTR2RTS_QP
            | Opcode::RTS2RTS_QP
            | Opcode::SQERR2RTS_QP
            | Opcode::RTS2SQD_QP
            | Opcode::SQD2SQD_QP
            | Opcode::SQD2RTS_QP => open.and_then(|()| qp::modify_qp(function, transport, command)),
            Opcode::TO_ERR_QP => open.and_then(|()| qp::qp_to_error(function, transport, command)),
            Opcode::TO_RST_QP => open.and_then(|()| qp::qp_to_reset(function, transport, command)),
            Opcode::QUERY_QP => open.and_then(|()| qp::query_qp(function, transport, command)),
            Opcode::CONF_SPECIAL_QP => {
                open.and_then(|()| qp::conf_special_qp(&function.profile, transport, command))
            }
            Opcode::INIT_IB => {
                open.and_then(|()| ports::init_port(function, &mut transport.node, command))
            }
            Opcode::CLOSE_IB => open
                .and_then(|()| ports::close_port(&function.profile, &mut transport.node, command)),
            Opcode::SET_IB if connectx && modifier == SET_PORT_ETHERNET => {
                open.and_then(|()| ethernet::set_port(function, &mut transport.node, command))
            }
            Opcode::SET_IB => {
                open.and_then(|()| ports::set_port(function, &mut transport.node, command))
            }
            Opcode::MAD_IFC => open.and_then(|()| ports::mad_ifc(function, transport, command)),
            Opcode::READ_MGM => open
                .and_then(|()| multicast::read_mgm(&function.tables, &transport.groups, command)),
            Opcode::WRITE_MGM if connectx && modifier == WRITE_MCG_DEFAULT => {
                open?;
                ethernet::write_default_steering(function, &mut transport.node, command)
            }
            Opcode::WRITE_MGM => {
                open.and_then(|()| multicast::write_mgm(function, &mut transport.groups, command))
            }
            Opcode::MGID_HASH => {
                open.and_then(|()| multicast::mgid_hash(function, command, result))
            }
            Opcode::MAD_DEMUX if function.profile.dev_cap.mad_demux => {
                open.and_then(|()| ports::mad_demux(function, &mut transport.node, command))
            }
            Opcode::SET_NODE if connectx => {
                open.and_then(|()| ports::set_node(function, &mut transport.node, command))
            }
            Opcode::DIAG_RPRT if connectx => {
                open.and_then(|()| diagnostics::diag_rprt(function, &transport.errors, command))
            }
            _ if !connectx => Err(unknown_command()),
            Opcode::QUERY_IF_STAT => open
                .and_then(|()| ethernet::query_counter_set(function, &mut transport.node, command)),
            Opcode::CONFIG_DEV => {
                open.and_then(|()| ethernet::config_dev(function, &mut transport.node, command))
            }
            Opcode::SET_VLAN_FLTR => open
                .and_then(|()| ethernet::set_vlan_filter(function, &mut transport.node, command)),
            Opcode::SET_MCAST_FLTR => {
                open?;
                ethernet::set_multicast_filter(function, &mut transport.node, command)
            }
            Opcode::DUMP_ETH_STATS => open
                .and_then(|()| ethernet::dump_statistics(function, &mut transport.node, command)),
            _ => Err(unknown_command()),
        }
    }

    /// Raises the event of `warning`, if this card has it and the driver has turned it on.
    pub fn warn(&mut self, function: &mut Function, events: &mut Events, warning: Warning) {
        if function.profile.family != Family::ConnectX || function.is_dead() {
            return;
        }
        let cable = EventType::RECOVERABLE_ERROR;
        match warning {
            Warning::Overheat => events.raise(
                function,
                EventType::FATAL_WARNING,
                event::OVERHEATED,
                TOO_HOT.encode(),
            ),
            _ if !self.boot.reports_cables() => {}
            Warning::BadCable(port) => events.raise(
                function,
                cable,
                event::BAD_CABLE,
                CableEvent { port }.encode(),
            ),
            Warning::UnsupportedCable => events.raise(
                function,
                cable,
                event::UNSUPPORTED_CABLE,
                Default::default(),
            ),
        }
    }
}
