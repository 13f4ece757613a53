// SPDX-License-Identifier: GPL-2.0

//! Running a command: choosing its mailboxes, posting it, and waiting for its outcome.

use super::{
    poll, slots::Slots, Cause, Command, Failure, Journal, Mailboxes, Message, Outcome, Ticket,
    Transport,
};
use crate::{
    params,
    pci::{Card, CardState, StopListener},
    prelude::*,
    util::Listed,
};
use core::fmt;
use kernel::{
    sync::SetOnce,
    time::{Instant, Monotonic},
};
use prm::cmd::POLL_TOKEN;

/// The mailboxes for lone commands: those that are polled one at a time while the slots are closed.
struct Lone {
    mailboxes: Mailboxes,
    /// A command timed out, so the mailboxes are the firmware's until the reset.
    retired: bool,
}

/// The slots, which hear when the card is stopped.
type ListeningSlots = (Listed<dyn StopListener>, Arc<Slots<Mailboxes>>);

type Prepare<'a> = &'a dyn Fn(&mut Mailboxes) -> Result<Message>;
type ReadReply<'a> = &'a mut dyn FnMut(&Mailboxes, u64) -> Result;

#[pin_data]
pub(crate) struct Engine {
    /// Held while any command is posted, and until a lone command has ended.
    #[pin]
    posting: Mutex<Lone>,
    slots: SetOnce<ListeningSlots>,

    transport: Arc<dyn Transport>,
    journal: Arc<Journal>,
    pub(crate) state: Arc<CardState>,
}

impl Engine {
    pub(crate) fn new(
        state: &Arc<CardState>,
        journal: &Arc<Journal>,
        transport: Arc<dyn Transport>,
    ) -> Result<Arc<Self>> {
        let lone = Lone {
            mailboxes: Mailboxes::new(&state.card.function, transport.framing())?,
            retired: false,
        };
        let init = pin_init!(Self {
            posting <- new_mutex!(lone),
            slots: SetOnce::new(),

            transport,
            journal: journal.clone(),
            state: state.clone(),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    pub(crate) fn card(&self) -> &Card {
        &self.state.card
    }

    pub(crate) fn journal(&self) -> &Journal {
        &self.journal
    }

    fn slots(&self) -> Option<&Slots<Mailboxes>> {
        self.slots.as_ref().map(|(_, slots)| &**slots)
    }

    /// Makes `count` slots, which is a power of two. They are not used until they are opened.
    pub(crate) fn make_slots(&self, count: u32) -> Result {
        let (function, framing) = (&self.card().function, self.transport.framing());
        let slots = Slots::new(count, || Mailboxes::new(function, framing))?;
        self.slots
            .populate((self.state.listen(slots.clone())?, slots));
        Ok(())
    }

    /// Opens the slots for commands that wait for events, until the result is dropped.
    pub(crate) fn use_events(self: &Arc<Self>) -> Result<EventMode> {
        self.slots().ok_or(EINVAL)?.open();
        Ok(EventMode(self.clone()))
    }

    pub(crate) fn show_slots(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.slots().map_or(Ok(()), |slots| slots.show(f))
    }

    /// Finishes the command with this `token`, if it is still waited for. Works in any context.
    pub(crate) fn complete(&self, token: u16, outcome: Outcome) {
        let finish = |slots: &Slots<_>| slots.finish(token, outcome);
        if !self.slots().is_some_and(finish) {
            self.card().warn_ratelimited(format_args!(
                "ignored a late or stray command event, token {token:#x}"
            ));
        }
    }

    /// Runs a command, and logs a failure.
    pub(crate) fn run<C: Command>(&self, command: &C) -> Result<C::Reply> {
        self.try_run(command)
            .map_err(|failure| self.report(failure))
    }

    /// Runs a command whose failure the caller looks into. If the firmware does not answer, the
    /// card is stopped. So after any failure the card cannot reach what the command offered it.
    pub(crate) fn try_run<C: Command>(&self, command: &C) -> Result<C::Reply, Failure> {
        self.run_within(command, params::command_timeout())
            .inspect_err(|failure| self.stop_if_silent(failure))
    }

    /// As [`Self::run`], with the start of the output mailbox copied to `reply`. Returns the immediate
    /// output.
    pub(crate) fn run_into(&self, command: &impl Command, reply: &mut [u8]) -> Result<u64> {
        let mut output = 0;
        let mut read = |mailboxes: &Mailboxes, immediate| {
            output = immediate;
            mailboxes.read_reply(reply)
        };
        self.run_reading(command, &mut read, params::command_timeout())
            .inspect_err(|failure| self.stop_if_silent(failure))
            .map_err(|failure| self.report(failure))?;
        Ok(output)
    }

    fn stop_if_silent(&self, failure: &Failure) {
        if failure.cause.is_silence() {
            // Firmware that has died says why, and that makes a better message than the time-out.
            self.state.check_health();
            self.state.stop(failure);
        }
    }

    /// Runs a command, and leaves a time-out to the caller.
    pub(crate) fn run_within<C: Command>(
        &self,
        command: &C,
        timeout: Delta,
    ) -> Result<C::Reply, Failure> {
        let mut reply = None;
        let mut read = |mailboxes: &Mailboxes, immediate| {
            reply = Some(mailboxes.reply(immediate)?);
            Ok(())
        };
        self.run_reading(command, &mut read, timeout)?;
        reply.ok_or_else(|| self.failure(command, EINVAL.into()))
    }

    fn run_reading(
        &self,
        command: &impl Command,
        read: ReadReply<'_>,
        timeout: Delta,
    ) -> Result<(), Failure> {
        let prepare = |mailboxes: &mut Mailboxes| mailboxes.prepare(&self.card().function, command);
        self.execute(&prepare, read, timeout)
            .map_err(|cause| self.failure(command, cause))
    }

    fn failure(&self, command: &impl Command, cause: Cause) -> Failure {
        Failure {
            opcode: self.transport.name(command.opcode()),
            port: command.port(),
            cause,
            errno: cause.errno(|status| self.transport.errno(status)),
        }
    }

    /// Logs a failure, and returns its errno.
    pub(crate) fn report(&self, failure: Failure) -> Error {
        if !self.state.is_stopped() && !matches!(failure.cause, Cause::Driver(_)) {
            self.card().warn_ratelimited(format_args!("{failure}"));
        }
        failure.errno
    }

    fn execute(
        &self,
        prepare: Prepare<'_>,
        read: ReadReply<'_>,
        timeout: Delta,
    ) -> Result<(), Cause> {
        self.check_running()?;
        let Some(mut claim) = self.slots().map_or(Ok(None), Slots::claim)? else {
            return self.execute_alone(prepare, read, timeout);
        };
        self.check_running()?;
        let message = prepare(claim.mailboxes_mut()?)?;
        let (mailboxes, (slot, token)) = (claim.mailboxes()?, claim.place()?);
        let ticket = Ticket {
            slot,
            token,
            by_event: true,
        };
        let post = || {
            let _guard = self.posting.lock();
            self.check_running()?;
            self.transport.post(&message, mailboxes, ticket)
        };
        let outcome = self.observe(&message, token, || claim.run(timeout, |_| post()));
        let result =
            outcome.and_then(|immediate| self.finish(&message, mailboxes, immediate, read));
        if !result.is_err_and(Cause::is_silence) {
            claim.mailboxes_mut()?.shrink();
        }
        result
    }

    fn execute_alone(
        &self,
        prepare: Prepare<'_>,
        read: ReadReply<'_>,
        timeout: Delta,
    ) -> Result<(), Cause> {
        let Lone { mailboxes, retired } = &mut *self.posting.lock();
        self.check_running()?;
        if *retired {
            return Err(Cause::NoSlot);
        }
        let message = prepare(mailboxes)?;
        let ticket = Ticket {
            slot: 0,
            token: POLL_TOKEN,
            by_event: false,
        };
        let immediate = self.observe(&message, ticket.token, || {
            self.transport.post(&message, mailboxes, ticket)?;
            self.poll(&message, ticket, timeout)
                .inspect_err(|_| *retired = true)?
        })?;
        self.finish(&message, mailboxes, immediate, read)
    }

    /// Waits for a polled command. After the outer error the card may still have it.
    fn poll(&self, message: &Message, ticket: Ticket, timeout: Delta) -> Result<Outcome, Cause> {
        poll(&self.state, timeout, || {
            self.transport.poll(message, ticket)
        })
    }

    /// Hands out the reply of a command that has succeeded.
    fn finish(
        &self,
        message: &Message,
        mailboxes: &Mailboxes,
        immediate: u64,
        read: ReadReply<'_>,
    ) -> Result<(), Cause> {
        if message.outbox.len > 0 && self.transport.is_dumped(message.opcode) {
            // With no memory for it, the dump lacks this reply.
            let _ = self.journal.keep(message, mailboxes);
        }
        Ok(read(mailboxes, immediate)?)
    }

    /// Traces and counts the `run` of a command.
    fn observe(&self, message: &Message, token: u16, run: impl FnOnce() -> Outcome) -> Outcome {
        let (opcode, device) = (message.opcode, self.card().function.device());
        rhca_trace::command_post(device, &opcode, token, message.args.modifier);
        let start = Instant::<Monotonic>::now();
        let outcome = run();
        let time = start.elapsed();
        match &outcome {
            Ok(_) => rhca_trace::command_done(device, &opcode, token, &"OK", time),
            Err(cause) => rhca_trace::command_done(device, &opcode, token, cause, time),
        }
        self.journal.count(opcode, outcome.is_err(), time);
        outcome
    }

    fn check_running(&self) -> Result<(), Cause> {
        match self.state.is_stopped() {
            true => Err(Cause::Stopped),
            false => Ok(()),
        }
    }
}

/// While this lives, commands wait for events. Dropping it waits for those in flight.
pub(crate) struct EventMode(Arc<Engine>);

impl Drop for EventMode {
    fn drop(&mut self) {
        if let Some(slots) = self.0.slots() {
            slots.close(params::command_timeout());
        }
    }
}
