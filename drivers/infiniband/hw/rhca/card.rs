// SPDX-License-Identifier: GPL-2.0

//! One run of a chip, from a reset until it is stopped or given up.
//!
//! Stopping a card has two halves, because any verb may find that the card has died, and no verb can
//! take the doorbell pages away from the processes that have mapped them:
//!
//! 1. [`Card::stop`] turns bus mastering off and fails all commands. Memory that the card may own is
//!    kept from then on, even when its owner is destroyed.
//! 2. [`Card::reset_if_stopped`] revokes the mappings, resets the chip, and frees that memory. The
//!    card is then *quiet*, and the kernel's outstanding work requests are flushed.

use crate::{board::Board, cmd::Engine, flush::Flusher, health::Health, registry::Listeners};
use core::{fmt, ops::Deref};
use kernel::{
    io::poll::read_poll_timeout,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        new_mutex, new_spinlock_irq,
        rcu::synchronize_rcu,
        Arc, Mutex, SetOnce, SpinLockIrq,
    },
    time::Delta,
};

/// How long a process that is stuck in a verb can keep the kernel's clients waiting for the reset.
const QUIET_TIMEOUT: Delta = Delta::from_secs(10);
/// How long the kernel's clients get to poll for their flushed requests. Some poll only when they post.
const FLUSH_TIMEOUT: Delta = Delta::from_secs(2);
const QUIET_POLL: Delta = Delta::from_millis(10);

/// A chip that has been reset, and may do DMA.
#[pin_data]
pub(crate) struct Card {
    #[pin]
    pub(crate) engine: Engine,
    pub(crate) listeners: Listeners,
    pub(crate) flusher: Flusher,
    health: SetOnce<KBox<dyn Health>>,
    /// A [`Watched`] lives.
    is_watched: Atomic<bool>,
    /// No command is posted and no doorbell is rung any more.
    stopped: Atomic<bool>,
    /// Held by the one caller of [`Card::stop`] that does the work.
    #[pin]
    stopping: Mutex<()>,
    /// The reset that ends this run has begun.
    #[pin]
    was_reset: SpinLockIrq<bool>,
    board: Arc<Board>,
}

impl Deref for Card {
    type Target = Board;

    fn deref(&self) -> &Board {
        &self.board
    }
}

impl Card {
    /// Resets the chip, as a boot ROM or an earlier run may have left it going. The caller must
    /// [`finish`](Self::finish) the result.
    pub(crate) fn new(board: &Arc<Board>) -> Result<Arc<Self>> {
        board.reset(|| ())?;
        let (engine, listeners, flusher) =
            (Engine::new(board)?, Listeners::new()?, Flusher::new()?);
        let init = pin_init!(Self {
            engine <- engine,
            listeners,
            flusher,
            health: SetOnce::new(),
            is_watched: Atomic::new(false),
            stopped: Atomic::new(false),
            stopping <- new_mutex!(()),
            was_reset <- new_spinlock_irq!(false),
            board: board.clone(),
        });
        let card = Arc::pin_init(init, GFP_KERNEL)?;
        card.function.set_master(true);
        Ok(card)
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
        if let Some(Some(cause)) = self.unless_stopped(|| self.health()?.cause_of_death(self)) {
            self.stop(cause);
        }
    }

    #[inline]
    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped.load(Acquire)
    }

    /// Whether the card has been stopped, and will complete nothing more.
    #[inline]
    pub(crate) fn is_quiet(&self) -> bool {
        self.stopped.load(Relaxed) && self.flusher.is_started()
    }

    /// Runs `access`, which must not sleep, unless the card is stopped. No reset starts meanwhile.
    #[inline]
    pub(crate) fn unless_stopped<T>(&self, access: impl FnOnce() -> T) -> Option<T> {
        let _guard = kernel::sync::rcu::read_lock();
        (!self.stopped.load(Relaxed)).then(access)
    }

    /// The same, up to the very write that resets a stopped card.
    pub(crate) fn unless_reset<T>(&self, access: impl FnOnce() -> T) -> Option<T> {
        let was_reset = self.was_reset.lock();
        (!*was_reset).then(access)
    }

    /// Rings a `doorbell` for new WQEs, or to arm a CQ. On a stopped card the flusher answers it.
    #[inline]
    pub(crate) fn announce(&self, doorbell: impl FnOnce() -> Result) -> Result {
        self.unless_stopped(doorbell).unwrap_or_else(|| {
            self.flusher.wake();
            Ok(())
        })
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
        self.function.keep_memory();
        self.stopped.store(true, Release);
        self.function.set_master(false);
        self.refuse(format_args!("{cause}; resetting the card"));
        if let Some(health) = self.health() {
            self.refuse(health);
        }
        self.engine.abort();
        self.listeners.device.fatal();
    }

    /// Does the second half of [`Self::stop`], if that is due. One thread at a time may call it, from
    /// outside any verb, while no interrupt vector is being set up or freed.
    pub(crate) fn reset_if_stopped(&self) {
        if !self.is_stopped() || *self.was_reset.lock() {
            return;
        }
        self.listeners.device.revoke_mappings();
        // Wait for all in the kernel who may be at the registers.
        drop(self.stopping.lock());
        drop(self.engine.lock());
        synchronize_rcu();
        let begin = || {
            let mut was_reset = self.was_reset.lock();
            *was_reset = true;
            was_reset
        };
        // A reset that fails has said so, and bus mastering is still off.
        let _ = self.reset(begin);
        drop(begin());
        self.flusher.start();
    }

    /// If the card is stopped, waits until a kernel client may free what it has shown the card.
    ///
    /// A process can hold the reset up, and may itself be waiting for such a client's storage. After
    /// [`QUIET_TIMEOUT`], bus mastering being off has to be enough.
    pub(crate) fn await_quiet(&self) {
        if self.is_stopped() {
            let quiet = || Ok(self.is_quiet());
            if read_poll_timeout(quiet, |&quiet| quiet, QUIET_POLL, QUIET_TIMEOUT).is_err() {
                self.flusher.start();
            }
        }
    }

    /// If the card is quiet, lets the kernel's clients see their requests fail before the device goes.
    ///
    /// An NVMe host that is removed first ignores the failures. It sends a shutdown command, and
    /// waits a minute for the answer.
    pub(crate) fn await_flush(&self) {
        if self.is_quiet() {
            let done = || Ok(self.flusher.is_done());
            // The requests that are left are flushed when their owners leave.
            let _ = read_poll_timeout(done, |&done| done, QUIET_POLL, FLUSH_TIMEOUT);
        }
    }

    /// Ends the run. Whatever still refers to the card afterwards finds it stopped.
    pub(crate) fn finish(&self) {
        self.flusher.disable();
        self.reset_if_stopped();
        self.stopped.store(true, Release);
        // The firmware may still write to the mailbox of a NOP that timed out.
        self.function.set_master(false);
    }
}

/// See [`Card::watch`].
pub(crate) struct Watched(Arc<Card>);

impl Drop for Watched {
    fn drop(&mut self) {
        self.0.is_watched.store(false, Relaxed);
    }
}
