// SPDX-License-Identifier: GPL-2.0

//! The firmware command engine.
//!
//! A command is a type that implements [`Command`]. [`Card::run`] posts it and waits: by polling
//! until the event queues work, and for an event afterwards. Signals do not end the wait.

pub(crate) mod commands;
mod failure;
mod hcr;
mod journal;
mod mailbox;
mod queue;
mod slots;

pub(crate) use failure::{Cause, Failure, Opcode};
pub(crate) use journal::Raw;
pub(crate) use mailbox::{Done, Inbox, Reply};

use crate::{board::Board, card::Card, params};
use core::fmt;
use hcr::{Doorbells, Hcr};
use journal::Journal;
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex, SetOnce},
    time::{delay::fsleep, Delta, Instant, Monotonic},
};
use mailbox::{Framing, Mailboxes, Message};
use prm::{
    checked::{CommandDoorbells, Firmware, QueueShape},
    cmd::{Status, POLL_TOKEN},
    event::CommandEvent,
};
use queue::Queue;
use slots::Slots;

/// The most slots that an mlx5 card gets. Once it has started, only a port's query needs one.
const QUEUE_SLOTS: u32 = 4;

/// A command's immediate output, or why it has none.
type Outcome = Result<u64, Cause>;

fn outcome(status: Status, immediate: u64) -> Outcome {
    match status {
        Status::OK => Ok(immediate),
        _ => Err(Cause::Status(status, immediate)),
    }
}

/// The registers of a command, other than its mailboxes.
#[derive(Default)]
pub(crate) struct Args {
    /// The immediate input. The command register has room for it or for a mailbox, not both.
    pub(crate) param: u64,
    pub(crate) modifier: u32,
    pub(crate) op_modifier: u8,
}

/// What it means if the firmware refuses the command that ends a [`Loan`].
pub(crate) enum Refusal {
    /// The card still has memory of ours, and so must be reset.
    KeepsMemory,
    /// The loan was of no memory. The failure is logged, and the card goes on.
    Logged,
    /// The same, and nothing is logged.
    Expected,
}

/// A firmware command.
pub(crate) trait Command {
    type Reply: Reply;

    const REFUSAL: Refusal = Refusal::KeepsMemory;

    fn opcode(&self) -> Opcode;

    /// The port that it is about, for the log.
    fn port(&self) -> Option<u8> {
        None
    }

    /// Gives the registers, and fills the input mailbox if the command has one.
    fn input(&self, inbox: &mut Inbox<'_>) -> Result<Args>;

    /// The bytes that the card may write to the output mailbox.
    fn reply_size(&self) -> usize {
        Self::Reply::SIZE
    }
}

/// What only one thread uses at a time.
struct Exclusive {
    hcr: Hcr,
    /// For polled commands.
    mailboxes: Mailboxes,
    /// A polled command timed out, so its mailboxes are the firmware's until the reset.
    retired: bool,
}

#[pin_data]
pub(crate) struct Engine {
    #[pin]
    exclusive: Mutex<Exclusive>,
    #[pin]
    pub(crate) journal: Mutex<Journal>,
    slots: SetOnce<Pin<KBox<Slots<Mailboxes>>>>,
    doorbells: SetOnce<Doorbells>,
    queue: SetOnce<Queue>,
}

impl Engine {
    pub(crate) fn new(board: &Board) -> Result<impl PinInit<Self>> {
        let exclusive = Exclusive {
            hcr: Hcr::new(),
            mailboxes: Mailboxes::new(&board.function, Framing::Flat)?,
            retired: false,
        };
        Ok(pin_init!(Self {
            exclusive <- new_mutex!(exclusive),
            journal <- new_mutex!(Journal::default()),
            slots: SetOnce::new(),
            doorbells: SetOnce::new(),
            queue: SetOnce::new(),
        }))
    }

    /// Waits for a command that is being posted or polled, and keeps others from that.
    pub(crate) fn lock(&self) -> impl Sized + '_ {
        self.exclusive.lock()
    }

    pub(crate) fn show_slots(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.slots.as_ref().map_or(Ok(()), |slots| slots.show(f))
    }

    /// Fails the commands that wait for an event. The card has been stopped.
    pub(crate) fn abort(&self) {
        if let Some(slots) = self.slots.as_ref() {
            slots.abort();
        }
    }
}

impl Card {
    fn make_slots(&self, count: u32, framing: Framing) -> Result {
        let slots = Slots::new(count, || Mailboxes::new(&self.function, framing))?;
        self.engine.slots.populate(slots);
        Ok(())
    }

    /// Makes all commands go through a queue in host memory.
    pub(crate) fn use_queue(&self, shape: QueueShape) -> Result {
        self.make_slots(shape.entries.min(QUEUE_SLOTS), Framing::Chained)?;
        self.engine.queue.populate(Queue::new(self, shape)?);
        self.engine
            .slots
            .as_ref()
            .map(|slots| slots.open())
            .ok_or(EINVAL)
    }

    /// Sets up the slots and the doorbells that the firmware offers. Commands stay polled.
    pub(crate) fn prepare_events(&self, firmware: &Firmware) -> Result {
        self.make_slots(firmware.commands, Framing::Flat)?;
        match firmware.doorbells {
            CommandDoorbells::Absent => {}
            CommandDoorbells::CrossPage(base) => {
                self.warn(format_args!(
                    "command doorbells at {base:#x} cross a page boundary; using the HCR"
                ));
            }
            CommandDoorbells::Present { page, words } => {
                self.engine
                    .doorbells
                    .populate(Doorbells::new(&self.function, page, words)?);
            }
        }
        Ok(())
    }

    /// Makes commands wait for events, until the result is dropped.
    pub(crate) fn use_events(self: &Arc<Self>) -> Result<EventMode> {
        self.engine.slots.as_ref().ok_or(EINVAL)?.open();
        Ok(EventMode(self.clone()))
    }

    /// Finishes the command that `event` names, if it is still waited for. Works in any context.
    pub(crate) fn command_event(&self, event: &CommandEvent) {
        let outcome = outcome(event.status, event.out_param);
        if !self
            .engine
            .slots
            .as_ref()
            .is_some_and(|slots| slots.finish(event.token, outcome))
        {
            self.complain(format_args!(
                "ignored a late or stray command event, token {:#x}",
                event.token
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

    /// As [`Self::run`], with the start of the output mailbox copied to `reply`.
    pub(crate) fn run_into(&self, command: &impl Command, reply: &mut [u8]) -> Result {
        let mut read = |mailboxes: &Mailboxes, _| mailboxes.read_reply(reply);
        self.run_reading(command, &mut read, params::command_timeout())
            .inspect_err(|failure| self.stop_if_silent(failure))
            .map_err(|failure| self.report(failure))
    }

    fn stop_if_silent(&self, failure: &Failure) {
        if failure.is_silence() {
            // Firmware that has died says why, and then the command is not to blame.
            self.check_health();
            self.stop(failure);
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
        reply.ok_or(Failure::new(command, self.format(), EINVAL.into()))
    }

    fn run_reading(
        &self,
        command: &impl Command,
        read: &mut dyn FnMut(&Mailboxes, u64) -> Result,
        timeout: Delta,
    ) -> Result<(), Failure> {
        let prepare = |mailboxes: &mut Mailboxes| mailboxes.prepare(command);
        self.execute(&prepare, read, timeout)
            .map_err(|cause| Failure::new(command, self.format(), cause))
    }

    /// Logs a failure, and gives its errno.
    pub(crate) fn report(&self, failure: Failure) -> Error {
        if !self.is_stopped() && !matches!(failure.cause, Cause::Driver(_)) {
            self.complain(format_args!("{failure}"));
        }
        failure.errno(self.format())
    }

    fn execute(
        &self,
        prepare: &dyn Fn(&mut Mailboxes) -> Result<Message>,
        read: &mut dyn FnMut(&Mailboxes, u64) -> Result,
        timeout: Delta,
    ) -> Result<(), Cause> {
        self.check_running()?;
        let mut finish = |message: &Message, mailboxes: &Mailboxes, immediate| {
            if message.outbox.len > 0 {
                let _ = self.engine.journal.lock().keep(message, mailboxes);
            }
            Ok(read(mailboxes, immediate)?)
        };

        if let Some(mut claim) = self
            .engine
            .slots
            .as_ref()
            .map_or(Ok(None), |slots| slots.claim())?
        {
            self.check_running()?;
            let message = prepare(claim.mailboxes()?)?;
            let post = |token| {
                let mut exclusive = self.engine.exclusive.lock();
                self.check_running()?;
                match self
                    .engine
                    .doorbells
                    .as_ref()
                    .filter(|_| params::FW_CMD_DOORBELL.get() != 0)
                {
                    Some(doorbells) => doorbells.post(&message, token),
                    None => exclusive.hcr.post(self, &message, token, true),
                }
            };
            let token = claim.place()?.1;
            let immediate = self.observe(&message, token, || match self.engine.queue.as_ref() {
                Some(queue) => queue.run(self, &mut claim, &message, timeout),
                None => claim.run(timeout, post),
            })?;
            return finish(&message, claim.mailboxes()?, immediate);
        }

        let mut exclusive = self.engine.exclusive.lock();
        self.check_running()?;
        if exclusive.retired {
            return Err(Cause::NoSlot);
        }
        let message = prepare(&mut exclusive.mailboxes)?;
        let immediate = self.observe(&message, POLL_TOKEN, || {
            let Exclusive { hcr, retired, .. } = &mut *exclusive;
            hcr.post(self, &message, POLL_TOKEN, false)?;
            hcr.outcome(self, &message, timeout)
                .inspect_err(|_| *retired = true)?
        })?;
        finish(&message, &exclusive.mailboxes, immediate)
    }

    /// Traces and counts the `run` of a command.
    fn observe(&self, message: &Message, token: u16, run: impl FnOnce() -> Outcome) -> Outcome {
        let (opcode, function) = (message.opcode, &self.function);
        function.trace_post(&opcode, token, message.args.modifier);
        let start = Instant::<Monotonic>::now();
        let outcome = run();
        let time = start.elapsed();
        match &outcome {
            Ok(_) => function.trace_done(&opcode, token, &"OK", time),
            Err(cause) => function.trace_done(&opcode, token, cause, time),
        }
        let mut journal = self.engine.journal.lock();
        journal.count(opcode, outcome.is_err(), time);
        outcome
    }

    /// Sleeps until `look` gives a value, a little longer each time.
    pub(crate) fn poll<T>(
        &self,
        timeout: Delta,
        mut look: impl FnMut() -> Result<Option<T>, Cause>,
    ) -> Result<T, Cause> {
        let start = Instant::<Monotonic>::now();
        let mut micros = 20;
        loop {
            // Read the time first, so that being preempted cannot look like a time-out.
            let expired = start.elapsed() > timeout;
            self.check_running()?;
            match look()? {
                Some(value) => return Ok(value),
                None if expired => return Err(Cause::Timeout),
                None => fsleep(Delta::from_micros(micros)),
            }
            micros = (micros * 2).min(5000);
        }
    }

    fn check_running(&self) -> Result<(), Cause> {
        match self.is_stopped() {
            true => Err(Cause::Stopped),
            false => Ok(()),
        }
    }

    /// Runs `give`, and `reclaim` when the result is dropped.
    pub(crate) fn lend<R: Command>(
        self: &Arc<Self>,
        give: &impl Command,
        reclaim: R,
    ) -> Result<Loan<R>> {
        self.run(give)?;
        Ok(Loan::new(self, reclaim))
    }

    /// Takes memory back. The card may refuse with the status `excuse`, and then keeps it. Any other
    /// failure stops the card, which gives up all that it has.
    pub(crate) fn reclaim(&self, command: &impl Command, excuse: Option<Status>) -> Result {
        if let Err(failure) = self.try_run(command) {
            if excuse.is_some_and(|status| failure.is(status)) {
                return Err(failure.errno(self.format()));
            }
            self.stop(failure);
        }
        Ok(())
    }
}

/// Something that the card has, and the command `R` that takes it back.
pub(crate) struct Loan<R: Command> {
    card: Arc<Card>,
    reclaim: R,
}

impl<R: Command> Loan<R> {
    pub(crate) fn new(card: &Arc<Card>, reclaim: R) -> Self {
        Self {
            card: card.clone(),
            reclaim,
        }
    }
}

impl<R: Command> Drop for Loan<R> {
    fn drop(&mut self) {
        let (card, command) = (&self.card, &self.reclaim);
        match R::REFUSAL {
            // With no excuse it cannot fail.
            Refusal::KeepsMemory => _ = card.reclaim(command, None),
            Refusal::Logged => _ = card.run(command),
            Refusal::Expected => _ = card.try_run(command),
        }
    }
}

/// While this lives, commands wait for events. Dropping it waits for those in flight.
pub(crate) struct EventMode(Arc<Card>);

impl Drop for EventMode {
    fn drop(&mut self) {
        if let Some(slots) = self.0.engine.slots.as_ref() {
            slots.close(params::command_timeout());
        }
    }
}
