// SPDX-License-Identifier: GPL-2.0

//! The firmware command engine: slots, time-outs, loans and tracing, over a [`Transport`].
//!
//! A command is a type that implements [`Command`]. [`Engine::run`] posts it and waits: by polling
//! until the EQs work, and for an event afterwards. Signals do not end the wait.

mod command;
mod dump;
mod engine;
mod error;
mod journal;
mod loan;
mod mailbox;
mod slots;
mod transport;

pub(crate) use command::{commands, Args, Boxed, Bytes, Command, Done, Refusal, Reply};
pub(crate) use dump::{dump_line, Dump};
pub(crate) use engine::{Engine, EventMode};
pub(crate) use error::{Cause, Code, Failure, Outcome};
pub(crate) use journal::Journal;
pub(crate) use loan::Loan;
pub(crate) use mailbox::{Framing, Inbox, Mailboxes, Message};
pub(crate) use transport::{poll, unless_stopped, Ticket, Transport};
