// SPDX-License-Identifier: GPL-2.0

//! The command register of InfiniHost and ConnectX, its mailboxes, and the commands that it takes.

use super::{
    boot::Stage,
    commands::{require, struck, unknown_command, Command, Outcome},
    Card,
};
use crate::{
    fault::Effect,
    profile::{firmware, Chip},
    stats::Rule,
};
use prm::{
    cmd::{Control, Hcr, Opcode, Status, HCR_CONTROL, MAILBOX_SIZE},
    event::{CommandEvent, EventType},
    Layout,
};

const MAILBOX_ALIGN: u64 = 16;

/// What the host has written, and the card has yet to act on.
#[derive(Default)]
pub struct Latches {
    hcr: [u8; Hcr::SIZE],
    /// The words of a command doorbell so far.
    pub doorbell: Vec<u8>,
    /// The first half of a 64-bit doorbell, and where it was written.
    pub doorbell_half: Option<(u64, Vec<u8>)>,
}

impl Card {
    pub(super) fn read_hcr(&self, offset: usize) -> u32 {
        u32::from_be_bytes(std::array::from_fn(|i| self.state.latches.hcr[offset + i]))
    }

    pub(super) fn write_hcr(&mut self, offset: usize, value: u32) {
        let before = Hcr::decode(&self.state.latches.hcr).control;
        if before.go {
            return self.violation(
                Rule::GoBit,
                Some(&self.command_name(before.opcode)),
                format!("word {} was written before the command ended", offset / 4),
            );
        }
        self.state.latches.hcr[offset..offset + 4].copy_from_slice(&value.to_be_bytes());
        let command = Hcr::decode(&self.state.latches.hcr);
        let control = command.control;
        if offset != HCR_CONTROL || !control.go {
            return;
        }
        self.stats.posted.hcr += 1;
        if self.profile.chip == Chip::Connectx && control.toggle == before.toggle {
            return self.violation(
                Rule::Toggle,
                Some(&self.command_name(control.opcode)),
                "the toggle bit did not change".into(),
            );
        }
        if self.post(command) && control.event {
            self.release_hcr(command);
        }
    }

    /// Clears the go bit, unless `command` came by doorbell and the register holds another.
    fn release_hcr(&mut self, command: Hcr) {
        let hcr = &mut self.state.latches.hcr;
        if Hcr::decode(hcr) == command {
            Control {
                go: false,
                ..command.control
            }
            .encode_into(&mut hcr[HCR_CONTROL..]);
        }
    }

    pub(super) fn post_by_doorbell(&mut self, command: Hcr) {
        self.stats.posted.doorbell += 1;
        if command.control.go && command.control.event {
            self.post(command);
        } else {
            self.violation(
                Rule::Parameter,
                Some(&self.command_name(command.control.opcode)),
                "a command doorbell needs the go and event bits".into(),
            );
        }
    }

    /// Queues a command, and says whether the register is free for the next.
    fn post(&mut self, command: Hcr) -> bool {
        let Control { opcode, event, .. } = command.control;
        let name = self.command_name(opcode);
        if !self.admit_command(&name) {
            return false;
        }
        let tokens = Vec::from_iter(self.state.commands.in_flight().filter_map(
            |other| match other {
                Command::Hcr(other) if other.control.event => Some(other.token),
                _ => None,
            },
        ));
        let slots = 1usize << firmware!(self.profile, log_max_commands).min(16);
        let wrong = if event && tokens.len() >= slots {
            format!("{slots} commands are in flight already")
        } else if event && tokens.contains(&command.token) {
            format!("token {:#x} is in flight already", command.token)
        } else {
            let longest = match opcode {
                Opcode::MAD_IFC => self.profile.mad_delay_us,
                _ => self.profile.command_delay_us,
            };
            let effect = self.schedule(Command::Hcr(command), longest);
            return !matches!(effect, Some(Effect::Stuck | Effect::Busy(_)));
        };
        self.violation(Rule::CommandSlots, Some(&name), wrong);
        false
    }

    /// A command's name in its family's manual.
    pub(super) fn command_name(&self, opcode: Opcode) -> String {
        let alias = opcode
            .connectx_name()
            .filter(|_| self.profile.chip == Chip::Connectx);
        alias.map_or_else(|| opcode.to_string(), str::to_owned)
    }

    pub(super) fn run_hcr(&mut self, command: Hcr, effect: Option<Effect>) {
        let control = command.control;
        if self.log_commands {
            log!(
                "card{}: {} op_modifier={} in_modifier={:#x} in_param={:#x} out_param={:#x} token={:#x} {}",
                self.index, self.command_name(control.opcode), control.op_modifier, command.in_modifier,
                command.in_param, command.out_param, command.token, if control.event { "event" } else { "polled" },
            );
        }
        let name = self.command_name(control.opcode);
        self.record_command(&name, &command);
        let mut out_param = 0;
        let outcome = struck(effect).and_then(|()| self.execute(&command, &mut out_param));
        let status = Status(self.judge(&name, outcome));
        if [Opcode::MAP_ICM, Opcode::UNMAP_ICM].contains(&control.opcode) {
            self.tables.record_icm(&self.tables.placement);
        }
        if effect == Some(Effect::Garbage) {
            self.corrupt_hcr(&command, &mut out_param);
        }
        if self.log_commands {
            log!("card{}:   => {status} {out_param:#x}", self.index);
        }

        if control.event {
            if matches!(effect, Some(Effect::Busy(_))) {
                self.release_hcr(command);
            }
            self.stats.completed.event += 1;
            self.state.last_token = command.token;
            self.raise(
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
            self.stats.completed.polled += 1;
            let control = Control {
                go: false,
                status,
                ..control
            };
            self.state.latches.hcr = Hcr {
                out_param,
                control,
                ..command
            }
            .encode();
        }
    }

    /// Runs a command. `result` is its immediate output.
    fn execute(&mut self, command: &Hcr, result: &mut u64) -> Outcome {
        let opcode = command.control.opcode;
        let connectx = self.profile.chip == Chip::Connectx;
        if let Some(outcome) = self.boot_command(command, result) {
            return outcome;
        }
        let handler: fn(&mut Self, &Hcr) -> Outcome = match opcode {
            Opcode::SW2HW_MPT => Self::sw2hw_mpt,
            Opcode::HW2SW_MPT => Self::hw2sw_mpt,
            Opcode::QUERY_MPT => Self::query_mpt,
            Opcode::WRITE_MTT => Self::write_mtt,
            Opcode::SYNC_TPT => Self::sync_tpt,
            Opcode::MAP_EQ => Self::map_eq,
            Opcode::SW2HW_EQ => Self::sw2hw_eq,
            Opcode::HW2SW_EQ | Opcode::QUERY_EQ => Self::read_eq,
            Opcode::SW2HW_CQ => Self::sw2hw_cq,
            Opcode::HW2SW_CQ | Opcode::QUERY_CQ => Self::read_cq,
            Opcode::RESIZE_CQ => Self::modify_cq,
            Opcode::SW2HW_SRQ => Self::sw2hw_srq,
            Opcode::HW2SW_SRQ | Opcode::QUERY_SRQ => Self::read_srq,
            Opcode::ARM_SRQ => Self::arm_srq,
            Opcode::RST2INIT_QP => Self::create_qp,
            Opcode::INIT2INIT_QP
            | Opcode::INIT2RTR_QP
            | Opcode::RTR2RTS_QP
            | Opcode::RTS2RTS_QP
            | Opcode::SQERR2RTS_QP
            | Opcode::RTS2SQD_QP
            | Opcode::SQD2SQD_QP
            | Opcode::SQD2RTS_QP => Self::modify_qp,
            Opcode::TO_ERR_QP => Self::qp_to_error,
            Opcode::TO_RST_QP => Self::qp_to_reset,
            Opcode::QUERY_QP => Self::query_qp,
            Opcode::CONF_SPECIAL_QP => Self::conf_special_qp,
            Opcode::INIT_IB => Self::init_port,
            Opcode::CLOSE_IB => Self::close_port,
            Opcode::SET_IB => Self::set_port,
            Opcode::MAD_IFC => Self::mad_ifc,
            Opcode::READ_MGM => Self::read_mgm,
            Opcode::WRITE_MGM => Self::write_mgm,
            Opcode::MGID_HASH => {
                return self
                    .stage(Stage::Open)
                    .and_then(|()| self.mgid_hash(command, result))
            }
            Opcode::MAD_DEMUX if self.profile.dev_cap.mad_demux => Self::mad_demux,
            Opcode::SET_NODE if connectx => Self::set_node,
            Opcode::DIAG_RPRT if connectx => Self::diag_rprt,
            Opcode::QUERY_IF_STAT if connectx => |card, command| {
                card.check_counter_set(command.in_modifier as u8)?;
                card.reply_with_zeros(command)
            },
            Opcode::CONFIG_DEV if connectx => |card, command| card.reply_with_zeros(command),
            _ => return Err(unknown_command()),
        };
        self.stage(Stage::Open)?;
        handler(self, command)
    }

    /// For the counters and options that the model does not keep.
    fn reply_with_zeros(&self, command: &Hcr) -> Outcome {
        match command.out_param {
            0 => Ok(()),
            _ => self.write_mailbox(command, &[0; MAILBOX_SIZE]),
        }
    }

    pub(super) fn read_mailbox(&self, command: &Hcr, len: usize) -> Outcome<Vec<u8>> {
        require!(
            len <= MAILBOX_SIZE,
            Parameter,
            BAD_PARAM,
            "{len} bytes do not fit in a mailbox"
        );
        check_mailbox(command.in_param)?;
        let mut bytes = vec![0; len];
        self.tables.memory.read(command.in_param, &mut bytes)?;
        self.record_mailbox(command, &bytes);
        Ok(bytes)
    }

    pub(super) fn write_mailbox(&self, command: &Hcr, bytes: &[u8]) -> Outcome {
        check_mailbox(command.out_param)?;
        Ok(self.tables.memory.write(command.out_param, bytes)?)
    }

    pub(super) fn input<L: Layout>(&self, command: &Hcr) -> Outcome<L> {
        self.parse(&self.read_mailbox(command, L::SIZE)?)
    }

    pub(super) fn reply<L: Layout>(&self, command: &Hcr, value: L) -> Outcome {
        self.write_mailbox(command, self.output(value).as_ref())
    }

    /// Gives a context back, unless the opcode modifier says that it is not wanted.
    pub(super) fn reply_if_wanted<L: Layout>(&self, command: &Hcr, value: L) -> Outcome {
        match command.control.op_modifier & 1 {
            0 => self.reply(command, value),
            _ => Ok(()),
        }
    }
}

fn check_mailbox(address: u64) -> Outcome {
    require!(
        address != 0 && address % MAILBOX_ALIGN == 0,
        Parameter,
        BAD_PARAM,
        "the mailbox is at {address:#x}"
    );
    Ok(())
}
