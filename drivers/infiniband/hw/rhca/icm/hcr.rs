// SPDX-License-Identifier: GPL-2.0

//! The host command register (HCR), through which InfiniHost and ConnectX take commands.

use crate::{
    cmd::{poll, unless_stopped, Cause, Code, Mailboxes, Message, Outcome, Ticket, Transport},
    params,
    pci::CardState,
    prelude::*,
};
use prm::cmd::{self, Control, Opcode, Status, HCR_BASE, HCR_CONTROL, HCR_OUT_PARAM};

const WORD: usize = size_of::<u32>();

/// The words of the HCR. The last one starts the command.
pub(crate) type Words = [u32; cmd::Hcr::SIZE / WORD];

/// How a family's HCR differs from the other's.
pub(crate) trait Dialect: Send + Sync {
    /// Whether a bit that flips with each command shows when the card has taken it.
    const HAS_TOGGLE: bool;

    /// The errno of a status on which the two C drivers do not agree.
    fn errno(status: Status) -> Error;

    /// What the family's manual calls `opcode`.
    fn name(opcode: Opcode) -> Option<&'static str> {
        opcode.name()
    }

    /// May post a command that completes by event without the HCR. Returns whether it did.
    fn bypass(&self, _words: Words) -> Result<bool> {
        Ok(false)
    }
}

impl From<Opcode> for Code {
    fn from(opcode: Opcode) -> Self {
        Self::new(opcode.0, opcode.name())
    }
}

impl From<Status> for Code {
    fn from(status: Status) -> Self {
        Self::new(status.0, status.name())
    }
}

pub(crate) fn outcome(status: Status, immediate: u64) -> Outcome {
    match status {
        Status::OK => Ok(immediate),
        _ => Err(Cause::Status(status.into(), immediate)),
    }
}

/// The errno that programs get for `status` from the C driver of the family `D`.
pub(crate) fn errno<D: Dialect>(status: Code) -> Error {
    match Status(status.value as u8) {
        Status::INTERNAL_ERR => EIO,
        Status::BAD_OP => EPERM,
        Status::BAD_PARAM | Status::BAD_QP_STATE => EINVAL,
        Status::BAD_SYS_STATE => ENXIO,
        Status::BAD_RESOURCE | Status::BAD_RES_STATE | Status::BAD_INDEX => EBADF,
        Status::RESOURCE_BUSY | Status::REG_BOUND => EBUSY,
        Status::EXCEED_LIM | Status::BAD_SIZE => ENOMEM,
        Status::BAD_NVMEM | Status::BAD_SEG_PARAM => EFAULT,
        Status::LAM_NOT_PRE => EAGAIN,
        status => D::errno(status),
    }
}

/// The queries that describe a card.
const DUMPED: [Opcode; 7] = [
    Opcode::QUERY_FW,
    Opcode::QUERY_DDR,
    Opcode::ENABLE_LAM,
    Opcode::QUERY_DEV_LIM,
    Opcode::QUERY_PORT,
    Opcode::QUERY_ADAPTER,
    Opcode::QUERY_HCA,
];

fn words(message: &Message, ticket: Ticket, toggle: bool) -> Words {
    let bytes = cmd::Hcr {
        in_param: message.args.param | message.inbox.address,
        in_modifier: message.args.modifier,
        out_param: message.outbox.address,
        token: ticket.token,
        control: Control {
            go: true,
            event: ticket.by_event,
            toggle,
            op_modifier: message.args.op_modifier,
            opcode: Opcode(message.opcode.value),
            ..Default::default()
        },
    }
    .encode();
    core::array::from_fn(|word| {
        u32::from_be_bytes(core::array::from_fn(|byte| bytes[word * WORD + byte]))
    })
}

/// The register.
pub(crate) struct Hcr<D> {
    pub(crate) dialect: D,
    /// The toggle bit of the last command.
    toggle: Atomic<bool>,
    state: Arc<CardState>,
}

impl<D: Dialect> Hcr<D> {
    pub(crate) fn new(state: &Arc<CardState>, dialect: D) -> Result<Arc<Self>> {
        let hcr = Self {
            dialect,
            toggle: Atomic::new(false),
            state: state.clone(),
        };
        Ok(Arc::new(hcr, GFP_KERNEL)?)
    }

    fn read(&self, offset: usize) -> Result<u32, Cause> {
        let registers = &self.state.card.registers;
        unless_stopped(&self.state, || registers.read32(HCR_BASE + offset))
    }

    /// The control word, if the register is the driver's.
    fn idle_control(&self) -> Result<Option<Control>, Cause> {
        let word = self.read(HCR_CONTROL)?;
        let control = Control::decode(&word.to_be_bytes());
        let was_taken = !D::HAS_TOGGLE || control.toggle == self.toggle.load(Relaxed);
        match word {
            u32::MAX => Err(Cause::Gone),
            _ => Ok((was_taken && !control.go).then_some(control)),
        }
    }
}

impl<D: Dialect> Transport for Hcr<D> {
    fn post(&self, message: &Message, _: &Mailboxes, ticket: Ticket) -> Result<(), Cause> {
        let (state, registers) = (&self.state, &self.state.card.registers);
        let bypass = || self.dialect.bypass(words(message, ticket, false));
        if ticket.by_event && unless_stopped(state, bypass)? {
            return Ok(());
        }
        // Firmware that is slow to run a command is as slow to take it.
        match poll(state, params::command_timeout(), || self.idle_control()) {
            Err(Cause::Timeout) => return Err(Cause::Busy),
            idle => idle?,
        };
        let toggle = D::HAS_TOGGLE && !self.toggle.load(Relaxed);
        self.toggle.store(toggle, Relaxed);
        let offsets = (HCR_BASE..).step_by(WORD);
        let mut writes = offsets.zip(words(message, ticket, toggle));
        unless_stopped(state, || {
            writes.try_for_each(|(offset, word)| registers.write32(offset, word))
        })
    }

    fn poll(&self, message: &Message, _: Ticket) -> Result<Option<Outcome>, Cause> {
        let Some(control) = self.idle_control()? else {
            return Ok(None);
        };
        let half = |offset| self.read(HCR_OUT_PARAM + offset).map(u64::from);
        let immediate = match message.outbox.len {
            0 => (half(0)? << 32) | half(WORD)?,
            _ => 0,
        };
        Ok(Some(outcome(control.status, immediate)))
    }

    fn errno(&self, status: Code) -> Error {
        errno::<D>(status)
    }

    fn name(&self, opcode: Code) -> Code {
        Code::new(opcode.value, D::name(Opcode(opcode.value)))
    }

    fn is_dumped(&self, opcode: Code) -> bool {
        DUMPED.contains(&Opcode(opcode.value))
    }
}
