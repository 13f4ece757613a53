// SPDX-License-Identifier: GPL-2.0

//! One run of a chip, from a reset until it is stopped or given up.

use crate::{
    board::{Board, Chip},
    cmd::Engine,
    registry::Listeners,
};
use core::{fmt, ops::Deref};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        rcu::synchronize_rcu,
        Arc, SetOnce,
    },
};
use kext::io::Registers;
use prm::checked::ErrorBuffer;

/// Where dying firmware leaves its reason.
struct Errors {
    registers: Registers,
    words: usize,
    /// How many of them show whether the firmware has died.
    watched: usize,
    is_fatal: fn(&[u8]) -> bool,
}

impl Errors {
    fn read(&self) -> impl Iterator<Item = u32> + '_ {
        (0..self.words).filter_map(|word| self.registers.read32(word * 4).ok())
    }

    fn cause(&self) -> Option<&'static str> {
        let mut bytes = [0; 64];
        for (to, word) in bytes
            .chunks_exact_mut(4)
            .take(self.watched)
            .zip(self.read())
        {
            to.copy_from_slice(&word.to_be_bytes());
        }
        match bytes
            .iter()
            .take(self.watched * 4)
            .all(|&byte| byte == u8::MAX)
        {
            true => Some("the card does not answer"),
            false => (self.is_fatal)(&bytes).then_some("the firmware reports a catastrophic error"),
        }
    }
}

impl fmt::Display for Errors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("error buffer:")?;
        self.read().try_for_each(|word| write!(f, " {word:08x}"))
    }
}

/// A chip that has been reset, and may do DMA.
#[pin_data(PinnedDrop)]
pub(crate) struct Card {
    #[pin]
    pub(crate) engine: Engine,
    pub(crate) listeners: Listeners,
    errors: SetOnce<Errors>,
    /// Nothing more is written to the chip.
    stopped: Atomic<bool>,
    /// It has been reset since, so what it had will never complete.
    quiet: Atomic<bool>,
    board: Arc<Board>,
}

impl Deref for Card {
    type Target = Board;

    fn deref(&self) -> &Board {
        &self.board
    }
}

impl Card {
    /// Resets the chip, as a boot ROM or an earlier run may have left it going.
    pub(crate) fn new(board: &Arc<Board>) -> Result<Arc<Self>> {
        let (engine, listeners) = (Engine::new(board)?, Listeners::new()?);
        let init = pin_init!(Self {
            engine <- engine,
            listeners,
            errors: SetOnce::new(),
            stopped: Atomic::new(false),
            quiet: Atomic::new(false),
            board: board.clone(),
        });
        let card = Arc::pin_init(init, GFP_KERNEL)?;
        card.reset()?;
        card.function.set_master(true);
        Ok(card)
    }

    /// Starts to watch the error buffer, whose bytes `is_fatal` judges.
    pub(crate) fn watch(
        &self,
        ErrorBuffer { at, words }: ErrorBuffer,
        is_fatal: fn(&[u8]) -> bool,
    ) -> Result {
        let registers = Registers::map(&self.function, at.bar, at.offset, words as u64 * 4)?;
        self.errors.populate(Errors {
            registers,
            words,
            watched: if self.chip == Chip::ConnectX {
                1
            } else {
                words
            },
            is_fatal,
        });
        Ok(())
    }

    /// Stops the card if it has died. Returns whether it still runs.
    pub(crate) fn check_health(&self) -> bool {
        if let Some(Some(cause)) = self.unless_stopped(|| self.errors.as_ref()?.cause()) {
            self.stop(cause);
        }
        !self.is_stopped()
    }

    #[inline]
    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped.load(Relaxed)
    }

    /// Whether the card has been stopped, and will complete nothing more.
    #[inline]
    pub(crate) fn is_quiet(&self) -> bool {
        self.quiet.load(Acquire)
    }

    /// Runs `access`, which must not sleep, unless the card is stopped. No reset starts meanwhile.
    #[inline]
    pub(crate) fn unless_stopped<T>(&self, access: impl FnOnce() -> T) -> Option<T> {
        let _guard = kernel::sync::rcu::read_lock();
        (!self.is_stopped()).then(access)
    }

    /// Rings a `doorbell` for new requests. On a stopped card they are flushed instead.
    #[inline]
    pub(crate) fn announce(&self, doorbell: impl FnOnce() -> Result) -> Result {
        self.unless_stopped(doorbell).unwrap_or_else(|| {
            self.listeners.wake_pollers();
            Ok(())
        })
    }

    /// Ends all DMA, so that memory which the card may own can be freed. Every command fails from
    /// here on.
    pub(crate) fn stop(&self, cause: impl fmt::Display) {
        if self.is_quiet() {
            return;
        }
        // The handler of a stopped card cannot lower the line.
        self.function.mask_intx();
        self.stopped.store(true, Relaxed);
        let _no_commands = self.engine.lock();
        if self.is_quiet() {
            return;
        }
        self.refuse(format_args!("{cause}; resetting the card"));
        if let Some(errors) = self.errors.as_ref() {
            self.refuse(errors);
        }
        synchronize_rcu();
        // A reset that fails has said so, and has still turned bus mastering off.
        let _ = self.reset();
        self.quiet.store(true, Release);
        self.engine.abort();
        self.listeners.device.fatal();
        self.listeners.wake_pollers();
    }
}

#[pinned_drop]
impl PinnedDrop for Card {
    fn drop(self: Pin<&mut Self>) {
        // The firmware may still write to the mailboxes of commands that timed out.
        self.function.set_master(false);
    }
}
