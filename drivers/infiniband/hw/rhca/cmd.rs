// SPDX-License-Identifier: GPL-2.0

//! The firmware command engine.
//!
//! A command is a type that implements [`Command`]. [`Card::run`] posts it and waits: by polling
//! until the event queues work, and for an event afterwards. Signals do not end the wait.

pub(crate) mod commands;
mod failure;
mod hcr;
mod mailbox;
mod slots;

pub(crate) use failure::{Cause, Failure};
pub(crate) use mailbox::{Done, Inbox, Reply};

use crate::{card::Card, params};
use hcr::{Doorbells, Hcr, Message};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        new_mutex, Arc, Mutex, SetOnce,
    },
    time::Delta,
};
use kext::pci::Function;
use mailbox::Mailboxes;
use prm::{
    checked::{CommandDoorbells, Firmware},
    cmd::{Opcode, Status, POLL_TOKEN},
    event::CommandEvent,
};
use slots::{Outcome, Slots};

/// The registers of a command, other than its mailboxes.
#[derive(Default)]
pub(crate) struct Args {
    /// The input, of a command that has no input mailbox.
    pub(crate) param: u64,
    pub(crate) modifier: u32,
    pub(crate) op_modifier: u8,
}

/// A firmware command.
pub(crate) trait Command {
    type Reply: Reply;

    fn opcode(&self) -> Opcode;

    /// Gives the registers, and fills the input mailbox if the command has one.
    fn input(&self, inbox: &mut Inbox<'_>) -> Result<Args>;
}

/// What only one thread uses at a time.
struct Exclusive {
    hcr: Hcr,
    /// For polled commands.
    mailboxes: Mailboxes,
    /// A polled command timed out, so its mailboxes are the firmware's for good.
    retired: bool,
}

#[pin_data]
pub(crate) struct Engine {
    #[pin]
    exclusive: Mutex<Exclusive>,
    slots: SetOnce<Pin<KBox<Slots<Mailboxes>>>>,
    doorbells: SetOnce<Doorbells>,
    /// No more work is given to the card.
    stopped: Atomic<bool>,
    /// The card has been reset since, so what it had will never complete.
    quiet: Atomic<bool>,
}

impl Engine {
    pub(crate) fn new(function: &Function) -> Result<impl PinInit<Self>> {
        let exclusive = Exclusive {
            hcr: Hcr::new(),
            mailboxes: Mailboxes::new(function)?,
            retired: false,
        };
        Ok(pin_init!(Self {
            exclusive <- new_mutex!(exclusive),
            slots: SetOnce::new(),
            doorbells: SetOnce::new(),
            stopped: Atomic::new(false),
            quiet: Atomic::new(false),
        }))
    }
}

impl Card {
    /// Sets up the slots and the doorbells that the firmware offers. Commands stay polled.
    pub(crate) fn prepare_events(&self, firmware: &Firmware) -> Result {
        self.engine
            .slots
            .populate(Slots::new(firmware.commands, || {
                Mailboxes::new(&self.function)
            })?);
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
        let outcome = Outcome {
            status: event.status,
            immediate: event.out_param,
        };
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

    /// Runs a command whose failure the caller looks into.
    pub(crate) fn try_run<C: Command>(&self, command: &C) -> Result<C::Reply, Failure> {
        self.run_within(command, params::command_timeout())
    }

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
        let prepare = |mailboxes: &mut Mailboxes| mailboxes.prepare(command);
        let result = self
            .execute(&prepare, &mut read, timeout)
            .and_then(|()| reply.ok_or(Cause::Driver(EINVAL)));
        result.map_err(|cause| Failure {
            opcode: command.opcode(),
            cause,
        })
    }

    /// Logs a failure, and gives its errno.
    pub(crate) fn report(&self, failure: Failure) -> Error {
        if !matches!(failure.cause, Cause::Stopped | Cause::Driver(_)) {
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
        let mut finish = |mailboxes: &Mailboxes, Outcome { status, immediate }| match status {
            Status::OK => Ok(read(mailboxes, immediate)?),
            _ => Err(Cause::Status(status, immediate)),
        };
        self.check_running()?;

        if let Some(mut claim) = self
            .engine
            .slots
            .as_ref()
            .map_or(Ok(None), |slots| slots.claim(timeout))?
        {
            let message = prepare(claim.mailboxes()?)?;
            let outcome = claim.run(timeout, |token| {
                let mut exclusive = self.engine.exclusive.lock();
                self.check_running()?;
                match self
                    .engine
                    .doorbells
                    .as_ref()
                    .filter(|_| params::FW_CMD_DOORBELL.get() != 0)
                {
                    Some(doorbells) => doorbells.post(&message, token),
                    None => exclusive.hcr.post(self, &message, token, true, timeout),
                }
            })?;
            return finish(claim.mailboxes()?, outcome);
        }

        let mut exclusive = self.engine.exclusive.lock();
        self.check_running()?;
        if exclusive.retired {
            return Err(Cause::NoSlot);
        }
        let message = prepare(&mut exclusive.mailboxes)?;
        exclusive
            .hcr
            .post(self, &message, POLL_TOKEN, false, timeout)?;
        let outcome = exclusive
            .hcr
            .outcome(self, &message, timeout)
            .inspect_err(|_| exclusive.retired = true)?;
        finish(&exclusive.mailboxes, outcome)
    }

    fn check_running(&self) -> Result<(), Cause> {
        match self.engine.stopped.load(Relaxed) {
            true => Err(Cause::Stopped),
            false => Ok(()),
        }
    }

    /// Fails once the card is being stopped, when no doorbell may be rung.
    #[inline]
    pub(crate) fn accepts_work(&self) -> Result {
        self.check_running().map_err(|_| EIO)
    }

    /// Whether the card has been stopped, and will complete nothing more.
    #[inline]
    pub(crate) fn is_quiet(&self) -> bool {
        self.engine.quiet.load(Acquire)
    }

    /// Ends all DMA, so that memory which the card may own can be freed. Every command fails from
    /// here on, until the driver is bound again.
    pub(crate) fn stop(&self, failure: Failure) {
        self.engine.stopped.store(true, Relaxed);
        let _exclusive = self.engine.exclusive.lock();
        if !self.is_quiet() {
            self.refuse(format_args!(
                "{failure}; resetting the card to get its memory back"
            ));
            // A reset that fails has said so, and has still turned bus mastering off.
            let _ = self.reset();
            if let Some(slots) = self.engine.slots.as_ref() {
                slots.abort();
            }
            self.engine.quiet.store(true, Release);
            self.listeners.card_stopped();
        }
    }

    /// Runs a command that gives the card memory. If it fails, the card does not have the memory.
    pub(crate) fn give<C: Command>(&self, command: &C) -> Result<C::Reply, Failure> {
        self.try_run(command).inspect_err(|&failure| {
            if matches!(failure.cause, Cause::Timeout | Cause::Gone | Cause::Stopped) {
                self.stop(failure);
            }
        })
    }

    /// As [`Self::give`], and logs a failure.
    pub(crate) fn hand(&self, command: &impl Command) -> Result {
        self.give(command)
            .map(drop)
            .map_err(|failure| self.report(failure))
    }

    /// Runs `give`, and `reclaim` when the result is dropped.
    pub(crate) fn lend<R: Command>(
        self: &Arc<Self>,
        give: &impl Command,
        reclaim: R,
    ) -> Result<Loan<R>> {
        self.hand(give)?;
        Ok(Loan::new(self, reclaim))
    }
}

/// Something that the card has, and the command `R` that takes it back.
pub(crate) struct Loan<R: Command> {
    /// `None` once it is back.
    card: Option<Arc<Card>>,
    reclaim: R,
}

impl<R: Command> Loan<R> {
    pub(crate) fn new(card: &Arc<Card>, reclaim: R) -> Self {
        Self {
            card: Some(card.clone()),
            reclaim,
        }
    }

    /// Takes it back now. The card may refuse with the status `excuse`, and then keeps it.
    pub(crate) fn reclaim(&mut self, excuse: Option<Status>) -> Result {
        let Some(card) = &self.card else {
            return Ok(());
        };
        if let Err(failure) = card.try_run(&self.reclaim) {
            if excuse.is_some_and(|status| failure.is(status)) {
                return Err(failure.errno(card.format()));
            }
            card.stop(failure);
        }
        self.card = None;
        Ok(())
    }
}

impl<R: Command> Drop for Loan<R> {
    fn drop(&mut self) {
        // With no excuse it cannot fail.
        let _ = self.reclaim(None);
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
