// SPDX-License-Identifier: GPL-2.0

//! The command interface: posting, running and completing commands.

use super::{boot::Stage, Card};
use crate::{
    fault::Effect,
    memory::Denied,
    profile::{firmware, Chip},
    stats::Rule,
};
use prm::{
    cmd::{Control, Hcr, Opcode, Status, HCR_CONTROL, MAILBOX_SIZE},
    event::{CommandEvent, EventType},
    Layout,
};
use std::time::{Duration, Instant};

const MAILBOX_ALIGN: u64 = 16;

/// Why a command failed.
pub struct Refusal {
    status: Status,
    /// What the driver did wrong. A process can cause the other failures.
    violation: Option<(Rule, String)>,
}

pub type Outcome<T = ()> = Result<T, Refusal>;

impl Refusal {
    pub fn new(rule: Rule, status: Status, detail: String) -> Self {
        Self {
            status,
            violation: Some((rule, detail)),
        }
    }
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self {
            status,
            violation: None,
        }
    }
}

impl From<Denied> for Refusal {
    fn from(_: Denied) -> Self {
        Status::INTERNAL_ERR.into()
    }
}

/// Fails the command with a violation unless the condition holds.
macro_rules! require {
    ($condition:expr, $rule:ident, $status:ident, $($detail:tt)*) => {
        match $condition {
            true => {}
            false => return Err($crate::card::firmware::Refusal::new(
                $crate::stats::Rule::$rule,
                prm::cmd::Status::$status,
                format!($($detail)*),
            )),
        }
    };
}
pub(super) use require;

/// The failure of a command that names an object which the card does not own.
pub fn not_owned(kind: &str, number: u32) -> Refusal {
    Refusal::new(
        Rule::ObjectState,
        Status::BAD_RES_STATE,
        format!("the card does not own {kind} {number:#x}"),
    )
}

struct InFlight {
    command: Hcr,
    /// `None` if it never ends.
    due: Option<Instant>,
    fail: Option<Status>,
}

#[derive(Default)]
pub struct Commands {
    hcr: [u8; Hcr::SIZE],
    /// The words of a command doorbell so far.
    pub doorbell: Vec<u8>,
    /// The first half of a 64-bit doorbell, and where it was written.
    pub doorbell_half: Option<(u64, Vec<u8>)>,
    /// In the order of posting.
    in_flight: Vec<InFlight>,
    /// A fault has struck since the reset, so the driver cannot be blamed for what it leaves behind.
    faulted: bool,
}

impl Commands {
    pub fn next_due(&self) -> Option<Instant> {
        self.in_flight
            .iter()
            .filter_map(|command| command.due)
            .min()
    }
}

impl Card {
    pub(super) fn read_hcr(&self, offset: usize) -> u32 {
        u32::from_be_bytes(std::array::from_fn(|i| self.state.commands.hcr[offset + i]))
    }

    pub(super) fn write_hcr(&mut self, offset: usize, value: u32) {
        let before = Hcr::decode(&self.state.commands.hcr).control;
        if before.go {
            return self.violation(
                Rule::GoBit,
                Some(before.opcode),
                format!("word {} was written before the command ended", offset / 4),
            );
        }
        self.state.commands.hcr[offset..offset + 4].copy_from_slice(&value.to_be_bytes());
        let command = Hcr::decode(&self.state.commands.hcr);
        let control = command.control;
        if offset != HCR_CONTROL || !control.go {
            return;
        }
        self.stats.posted.hcr += 1;
        if self.profile.chip == Chip::Connectx && control.toggle == before.toggle {
            return self.violation(
                Rule::Toggle,
                Some(control.opcode),
                "the toggle bit did not change".into(),
            );
        }
        if self.post(command) && control.event {
            Control {
                go: false,
                ..control
            }
            .encode_into(&mut self.state.commands.hcr[HCR_CONTROL..]);
        }
    }

    pub(super) fn post_by_doorbell(&mut self, command: Hcr) {
        self.stats.posted.doorbell += 1;
        if command.control.go && command.control.event {
            self.post(command);
        } else {
            self.violation(
                Rule::Parameter,
                Some(command.control.opcode),
                "a command doorbell needs the go and event bits".into(),
            );
        }
    }

    /// Queues a command, and says whether the register is free for the next.
    fn post(&mut self, command: Hcr) -> bool {
        let opcode = command.control.opcode;
        *self
            .stats
            .commands
            .entry(self.command_name(opcode))
            .or_default() += 1;
        if self.state.catastrophic {
            return false;
        }
        let in_flight = &self.state.commands.in_flight;
        let by_event = || in_flight.iter().filter(|other| other.command.control.event);
        let slots = 1usize << firmware!(self.profile, log_max_commands).min(16);
        let wrong = if self.now < self.ready_at {
            Some((Rule::AfterReset, "the card is still in reset".into()))
        } else if !self.config.enabled() {
            Some((
                Rule::PciDisabled,
                "the BARs are unset, or bus mastering is off".into(),
            ))
        } else if command.control.event && by_event().count() >= slots {
            Some((
                Rule::CommandSlots,
                format!("{slots} commands are in flight already"),
            ))
        } else if command.control.event
            && by_event().any(|other| other.command.token == command.token)
        {
            Some((
                Rule::CommandSlots,
                format!("token {:#x} is in flight already", command.token),
            ))
        } else {
            None
        };
        if let Some((rule, detail)) = wrong {
            self.violation(rule, Some(opcode), detail);
            return false;
        }

        let longest = match opcode {
            Opcode::MAD_IFC => self.profile.mad_delay_us,
            _ => self.profile.command_delay_us,
        };
        let usual = Duration::from_micros(self.random.u32(0..=longest).into());
        let effect = self.faults.strike(opcode);
        let (delay, fail) = match effect {
            None => (Some(usual), None),
            Some(Effect::Fail(status)) => (Some(usual), Some(status)),
            Some(Effect::Late(delay)) => (Some(delay), None),
            Some(Effect::Hang | Effect::Stuck) => (None, None),
        };
        let commands = &mut self.state.commands;
        if let Some(effect) = effect {
            log!("card{}: fault: {effect:?} strikes {opcode}", self.index);
            self.stats.faults_injected += 1;
            commands.faulted = true;
        }
        commands.in_flight.push(InFlight {
            command,
            due: delay.map(|delay| self.now + delay),
            fail,
        });
        self.stats.max_in_flight = self.stats.max_in_flight.max(commands.in_flight.len());
        effect != Some(Effect::Stuck)
    }

    /// A command's name in its family's manual.
    pub(super) fn command_name(&self, opcode: Opcode) -> String {
        let alias = crate::fault::CONNECTX_NAMES
            .iter()
            .find(|(_, known)| *known == opcode);
        let alias = alias.filter(|_| self.profile.chip == Chip::Connectx);
        alias.map_or_else(|| opcode.to_string(), |(name, _)| name.to_string())
    }

    pub(super) fn run_commands(&mut self) {
        while let Some(due) = self
            .state
            .commands
            .next_due()
            .filter(|&due| due <= self.now)
        {
            let in_flight = &mut self.state.commands.in_flight;
            let place = in_flight
                .iter()
                .position(|command| command.due == Some(due))
                .unwrap_or(0);
            let InFlight { command, fail, .. } = in_flight.remove(place);
            self.stats.out_of_order += u64::from(place > 0);
            self.run_command(command, fail);
        }
    }

    fn run_command(&mut self, command: Hcr, fail: Option<Status>) {
        let control = command.control;
        if self.log_commands {
            log!(
                "card{}: {} op_modifier={} in_modifier={:#x} in_param={:#x} out_param={:#x} token={:#x} {}",
                self.index, self.command_name(control.opcode), control.op_modifier, command.in_modifier,
                command.in_param, command.out_param, command.token, if control.event { "event" } else { "polled" },
            );
        }
        let mut out_param = 0;
        let outcome = match fail {
            Some(status) => Err(status.into()),
            None => self.execute(&command, &mut out_param),
        };
        let status = outcome
            .as_ref()
            .map_or_else(|refusal| refusal.status, |()| Status::OK);
        if let Err(Refusal {
            violation: Some((rule, detail)),
            ..
        }) = outcome
        {
            self.blame(rule, control.opcode, detail);
        }
        self.note_stray_dma(Some(control.opcode));
        if self.log_commands {
            log!("card{}:   => {status} {out_param:#x}", self.index);
        }

        if control.event {
            self.stats.completed.event += 1;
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
            self.state.commands.hcr = Hcr {
                out_param,
                control,
                ..command
            }
            .encode();
        }
    }

    /// Records a command's violation, unless it follows from a command that a fault made fail.
    pub(super) fn blame(&mut self, rule: Rule, opcode: Opcode, detail: String) {
        let consequence = matches!(
            rule,
            Rule::Leak | Rule::Order | Rule::ObjectState | Rule::IcmInUse
        );
        if consequence && self.state.commands.faulted {
            log!(
                "card{}: after a fault: {rule:?} {opcode}: {detail}",
                self.index
            );
        } else {
            self.violation(rule, Some(opcode), detail);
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
            Opcode::SET_NODE if connectx => Self::set_node,
            // The model keeps none of these counters and options, so they read as zero.
            Opcode::DIAG_RPRT | Opcode::QUERY_IF_STAT | Opcode::CONFIG_DEV if connectx => {
                |card, command| match command.out_param {
                    0 => Ok(()),
                    _ => card.write_mailbox(command, &[0; MAILBOX_SIZE]),
                }
            }
            _ => {
                return Err(Refusal::new(
                    Rule::UnknownCommand,
                    Status::BAD_OP,
                    "this firmware has no such command".into(),
                ))
            }
        };
        self.stage(Stage::Open)?;
        handler(self, command)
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
        Ok(bytes)
    }

    pub(super) fn write_mailbox(&self, command: &Hcr, bytes: &[u8]) -> Outcome {
        check_mailbox(command.out_param)?;
        Ok(self.tables.memory.write(command.out_param, bytes)?)
    }

    /// Decodes a structure that the driver wrote, in which no reserved bit may be set.
    pub(super) fn parse<L: Layout>(&self, bytes: &[u8]) -> Outcome<L> {
        let value = L::decode(bytes);
        if self.log_commands {
            log!("card{}:   in {value:x?}", self.index);
        }
        let known = value.encode();
        for (word, (given, known)) in bytes.chunks(4).zip(known.as_ref().chunks(4)).enumerate() {
            let extra = given
                .iter()
                .zip(known)
                .fold(0, |bits, (a, b)| (bits << 8) | u32::from(a ^ b));
            require!(
                extra == 0,
                ReservedField,
                BAD_PARAM,
                "bits {extra:#010x} of the word at {:#x}",
                4 * word
            );
        }
        Ok(value)
    }

    pub(super) fn input<L: Layout>(&self, command: &Hcr) -> Outcome<L> {
        self.parse(&self.read_mailbox(command, L::SIZE)?)
    }

    pub(super) fn reply<L: Layout>(&self, command: &Hcr, value: L) -> Outcome {
        if self.log_commands {
            log!("card{}:   out {value:x?}", self.index);
        }
        self.write_mailbox(command, value.encode().as_ref())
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
