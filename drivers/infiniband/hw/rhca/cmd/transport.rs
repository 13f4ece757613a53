// SPDX-License-Identifier: GPL-2.0

//! The way in which a command reaches a family's firmware.

use super::{Cause, Code, Framing, Mailboxes, Message, Outcome};
use crate::{pci::CardState, prelude::*};
use kernel::time::{delay::fsleep, Instant, Monotonic};

const FIRST_PAUSE_MICROS: i64 = 20;
const LONGEST_PAUSE_MICROS: i64 = 5000;

/// What tells a command from the others that are in flight.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    /// The index of its slot.
    pub(crate) slot: usize,
    pub(crate) token: u16,
    /// It is to complete by an event. Otherwise the engine calls [`Transport::poll`].
    pub(crate) by_event: bool,
}

/// Posts commands to a card, and knows the codes of its firmware.
///
/// A transport touches registers only inside [`unless_stopped`], so that a reset can wait for it.
pub(crate) trait Transport: Send + Sync {
    /// How its mailboxes lie in memory.
    fn framing(&self) -> Framing {
        Framing::FLAT
    }

    /// Hands a command to the firmware. After an error it has not been posted. The engine makes one
    /// such call at a time.
    fn post(&self, message: &Message, mailboxes: &Mailboxes, ticket: Ticket) -> Result<(), Cause>;

    /// The outcome of a polled command, or `None` while it runs. After an error the card may
    /// still have it.
    fn poll(&self, message: &Message, ticket: Ticket) -> Result<Option<Outcome>, Cause>;

    /// The errno that programs get for `status` from the family's C driver.
    fn errno(&self, status: Code) -> Error;

    /// What the family's manual calls `opcode`, for the log.
    fn name(&self, opcode: Code) -> Code {
        opcode
    }

    /// Whether the reply to `opcode` belongs in the card's dump.
    fn is_dumped(&self, _opcode: Code) -> bool {
        false
    }
}

/// Runs `access`, which must not sleep, unless the card is stopped.
pub(crate) fn unless_stopped<T>(
    state: &CardState,
    access: impl FnOnce() -> Result<T>,
) -> Result<T, Cause> {
    Ok(state.unless_stopped(access).ok_or(Cause::Stopped)??)
}

/// Sleeps, a little longer each time, until `check` gives a value or the card is stopped.
pub(crate) fn poll<T>(
    state: &CardState,
    timeout: Delta,
    mut check: impl FnMut() -> Result<Option<T>, Cause>,
) -> Result<T, Cause> {
    let start = Instant::<Monotonic>::now();
    let mut micros = FIRST_PAUSE_MICROS;
    loop {
        // Read the time first, so that being preempted cannot look like a time-out.
        let expired = start.elapsed() > timeout;
        if state.is_stopped() {
            return Err(Cause::Stopped);
        }
        match check()? {
            Some(value) => return Ok(value),
            None if expired => return Err(Cause::Timeout),
            None => fsleep(Delta::from_micros(micros)),
        }
        micros = (micros * 2).min(LONGEST_PAUSE_MICROS);
    }
}
