// SPDX-License-Identifier: GPL-2.0

//! The host command register (HCR), through which InfiniHost and ConnectX take commands.

use crate::{
    cmd::{poll, unless_stopped, Cause, Code, Message, Outcome, Ticket},
    params,
    pci::CardState,
    prelude::*,
};
use prm::cmd::{self, Control, Opcode, Status, HCR_BASE, HCR_CONTROL, HCR_OUT_PARAM};

const WORD: usize = size_of::<u32>();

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

/// The errno of a `status` on which the two C drivers agree. Otherwise `own` gives it.
pub(crate) fn errno(status: Code, own: impl FnOnce(Status) -> Error) -> Error {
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
        status => own(status),
    }
}

/// Whether `opcode` is one of the queries that describe a card.
pub(crate) fn is_dumped(opcode: Code) -> bool {
    matches!(
        Opcode(opcode.value),
        Opcode::QUERY_FW
            | Opcode::QUERY_DDR
            | Opcode::ENABLE_LAM
            | Opcode::QUERY_DEV_LIM
            | Opcode::QUERY_PORT
            | Opcode::QUERY_ADAPTER
            | Opcode::QUERY_HCA
    )
}

/// The words of the HCR for a command. The last one starts it.
pub(crate) fn words(
    message: &Message,
    ticket: Ticket,
    toggle: bool,
) -> [u32; cmd::Hcr::SIZE / WORD] {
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

/// The register. With `HAS_TOGGLE`, a bit that flips with each command shows when the card has taken it.
pub(crate) struct Hcr<const HAS_TOGGLE: bool> {
    /// The toggle bit of the last command.
    toggle: Atomic<bool>,
    pub(crate) state: Arc<CardState>,
}

impl<const HAS_TOGGLE: bool> Hcr<HAS_TOGGLE> {
    pub(crate) fn new(state: &Arc<CardState>) -> Self {
        Self {
            toggle: Atomic::new(false),
            state: state.clone(),
        }
    }

    fn read(&self, offset: usize) -> Result<u32, Cause> {
        let registers = &self.state.card.registers;
        unless_stopped(&self.state, || registers.read32(HCR_BASE + offset))
    }

    /// The control word, if the register is the driver's.
    fn idle_control(&self) -> Result<Option<Control>, Cause> {
        let word = self.read(HCR_CONTROL)?;
        let control = Control::decode(&word.to_be_bytes());
        let was_taken = !HAS_TOGGLE || control.toggle == self.toggle.load(Relaxed);
        match word {
            u32::MAX => Err(Cause::Gone),
            _ => Ok((was_taken && !control.go).then_some(control)),
        }
    }

    /// See [`Transport::post`](crate::cmd::Transport::post).
    pub(crate) fn post(&self, message: &Message, ticket: Ticket) -> Result<(), Cause> {
        // Firmware that is slow to run a command is as slow to take it.
        match poll(&self.state, params::command_timeout(), || {
            self.idle_control()
        }) {
            Err(Cause::Timeout) => return Err(Cause::Busy),
            idle => idle?,
        };
        let toggle = HAS_TOGGLE && !self.toggle.load(Relaxed);
        self.toggle.store(toggle, Relaxed);
        let registers = &self.state.card.registers;
        unless_stopped(&self.state, || {
            let mut words = (HCR_BASE..)
                .step_by(WORD)
                .zip(words(message, ticket, toggle));
            words.try_for_each(|(offset, word)| registers.write32(offset, word))
        })
    }

    /// See [`Transport::poll`](crate::cmd::Transport::poll).
    pub(crate) fn poll(&self, message: &Message) -> Result<Option<Outcome>, Cause> {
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
}
