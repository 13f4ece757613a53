// SPDX-License-Identifier: GPL-2.0

//! Whether a card is running, stopped or quiet. Each start of the card has a new [`CardState`].
//!
//! Stopping a card takes two steps, because any verb may find that the card has died, and no verb
//! can take the UARs away from the processes that have mapped them:
//!
//! 1. [`CardState::stop`] turns bus mastering off and fails all commands. The card is now *stopped*.
//!    Memory that it may own is kept from then on, even when its owner is destroyed.
//! 2. [`CardState::reset_if_stopped`] revokes the mappings, resets the chip, and frees that memory.
//!    The card is now *quiet*: it will complete nothing more.

use super::{Card, Health};
use crate::{
    prelude::*,
    util::{Listed, Registry},
};
use core::fmt;
use kernel::{
    io::poll::read_poll_timeout,
    sync::{rcu::synchronize_rcu, SetOnce},
};
use kext::lock::ReadSection;

/// How long a process that is stuck in a verb can keep the kernel's clients waiting for the reset.
const QUIET_TIMEOUT: Delta = Delta::from_secs(10);
const QUIET_POLL: Delta = Delta::from_millis(10);

/// A higher layer that must act when the card is stopped.
pub(crate) trait StopListener: Send + Sync {
    /// The card has been stopped, perhaps from inside a verb.
    fn stopped(&self);

    /// The chip is about to be reset, so no process may reach its registers any more.
    fn before_reset(&self) {}

    /// The card has become quiet.
    fn quiet(&self) {}
}

#[pin_data]
pub(crate) struct CardState {
    listeners: Arc<Registry<dyn StopListener>>,
    next_listener: Atomic<u32>,
    health: SetOnce<KBox<dyn Health>>,
    /// True while `health` may be asked.
    is_watched: Atomic<bool>,
    /// No command is posted and no doorbell is rung any more.
    stopped: Atomic<bool>,
    /// Held by the one caller of [`Self::stop`] that does the work.
    #[pin]
    stopping: Mutex<()>,
    /// [`Self::reset_if_stopped`] has done its work.
    was_reset: Atomic<bool>,
    quiet: Atomic<bool>,
    pub(crate) card: Arc<Card>,
}

impl CardState {
    /// Resets the chip, as a boot ROM or an earlier start may have left it running, and allows DMA.
    /// The caller must [`finish`](Self::finish) the result.
    pub(crate) fn new(card: &Arc<Card>) -> Result<Arc<Self>> {
        card.reset()?;
        let listeners = Registry::new()?;
        let init = pin_init!(Self {
            listeners,
            next_listener: Atomic::new(0),
            health: SetOnce::new(),
            is_watched: Atomic::new(false),
            stopped: Atomic::new(false),
            stopping <- new_mutex!(()),
            was_reset: Atomic::new(false),
            quiet: Atomic::new(false),
            card: card.clone(),
        });
        let state = Arc::pin_init(init, GFP_KERNEL)?;
        card.resume();
        Ok(state)
    }

    /// Tells `listener` of a stop, after those who came earlier, until the result is dropped.
    pub(crate) fn listen(
        &self,
        listener: Arc<dyn StopListener>,
    ) -> Result<Listed<dyn StopListener>> {
        let number = self.next_listener.fetch_add(1, Relaxed);
        self.listeners.list(number, listener)
    }

    /// Makes [`Self::check_health`] ask `health`, until the result is dropped. That must be only while
    /// the firmware runs, as nothing says what its registers hold at other times.
    pub(crate) fn watch(self: &Arc<Self>, health: impl Health) -> Result<Watched> {
        self.health.populate(KBox::new(health, GFP_KERNEL)?);
        self.is_watched.store(true, Relaxed);
        Ok(Watched(self.clone()))
    }

    fn health(&self) -> Option<&dyn Health> {
        let health = self.health.as_ref()?;
        self.is_watched.load(Relaxed).then_some(&**health)
    }

    /// Stops the card if it has died.
    pub(crate) fn check_health(&self) {
        let cause = self.unless_stopped(|| self.health()?.cause_of_death(&self.card));
        if let Some(Some(cause)) = cause {
            self.stop(cause);
        }
    }

    #[inline]
    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped.load(Acquire)
    }

    #[inline(always)]
    pub(crate) fn is_quiet(&self) -> bool {
        self.quiet.load_acquire()
    }

    /// Whether the card has not been stopped. If so, no reset starts before the end of the section.
    #[inline(always)]
    pub(crate) fn runs_during(&self, _: ReadSection<'_>) -> bool {
        !self.stopped.read_once()
    }

    /// For an access that makes that test in a section of its own.
    #[inline(always)]
    pub(crate) fn stop_flag(&self) -> &Atomic<bool> {
        &self.stopped
    }

    /// Runs `access`, which must not sleep, unless the card is stopped. No reset starts meanwhile.
    #[inline]
    pub(crate) fn unless_stopped<T>(&self, access: impl FnOnce() -> T) -> Option<T> {
        let _guard = kernel::sync::rcu::read_lock();
        self.runs_during(ReadSection::assume()).then(access)
    }

    /// Ends all DMA, and fails every command from here on. Only the first `cause` is logged.
    ///
    /// Every user loses their connections. So the cause must show that the card is dead, or that it
    /// will not give memory back, and must be nothing that an unprivileged user can bring about.
    pub(crate) fn stop(&self, cause: impl fmt::Display) {
        if self.is_stopped() {
            return;
        }
        let _guard = self.stopping.lock();
        if self.is_stopped() {
            return;
        }
        self.card.function.keep_memory();
        self.stopped.store(true, Release);
        self.card.function.set_master(false);
        self.card.error(format_args!("{cause}; resetting the card"));
        if let Some(health) = self.health() {
            self.card.error(health);
        }
        self.listeners.values().for_each(|each| each.stopped());
    }

    /// Does the second step of stopping, if that is due. One thread at a time may call it, from
    /// outside any verb, while no interrupt vector is being set up or freed.
    pub(crate) fn reset_if_stopped(&self) {
        if !self.is_stopped() || self.was_reset.xchg(true, Relaxed) {
            return;
        }
        self.listeners.values().for_each(|each| each.before_reset());
        // Wait for `stop` to finish, and for every section that found the card running.
        drop(self.stopping.lock());
        synchronize_rcu();
        // A reset that fails has logged that, and bus mastering is still off.
        let _ = self.card.reset();
        self.become_quiet();
    }

    fn become_quiet(&self) {
        self.quiet.store(true, Release);
        self.listeners.values().for_each(|each| each.quiet());
    }

    /// If the card is stopped, waits until a kernel client may free what it has shown the card.
    ///
    /// A process that is stuck in a verb delays the reset, and may be waiting for a disk that this
    /// client serves. So after [`QUIET_TIMEOUT`], bus mastering being off has to be enough.
    pub(crate) fn await_quiet(&self) {
        if self.is_stopped() {
            let quiet = || Ok(self.is_quiet());
            if read_poll_timeout(quiet, |&quiet| quiet, QUIET_POLL, QUIET_TIMEOUT).is_err() {
                self.become_quiet();
            }
        }
    }

    /// Ends the use of the card. Whatever still refers to this state finds it stopped.
    pub(crate) fn finish(&self) {
        self.reset_if_stopped();
        self.stopped.store(true, Release);
        // The function may next be powered down or given to another driver.
        self.card.function.set_master(false);
    }
}

/// See [`CardState::watch`].
pub(crate) struct Watched(Arc<CardState>);

impl Drop for Watched {
    fn drop(&mut self) {
        self.0.is_watched.store(false, Relaxed);
    }
}
