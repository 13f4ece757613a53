// SPDX-License-Identifier: GPL-2.0

//! Checking the health of a running card, and resetting it when it has been stopped.
//!
//! This has a work item of its own, because the supervisor may be waiting for the card: in a probe,
//! or for a client that waits for its requests to be flushed.

use crate::{
    pci::{Card, CardState},
    prelude::*,
};
use kernel::{
    static_lock_class,
    time::{Instant, Monotonic},
};
use kext::work::{Task, Work};

/// How soon a stopped card is reset.
const PERIOD: Delta = Delta::from_millis(500);
/// How often the card's health is checked. A death is then noticed within five seconds.
const HEALTH_PERIOD: Delta = Delta::from_secs(4);

#[pin_data]
struct Watch {
    #[pin]
    checked: Mutex<Instant<Monotonic>>,
    /// Whether a [`ResetDuty`] lives. The lock is held during the reset.
    #[pin]
    may_reset: Mutex<bool>,
    state: Arc<CardState>,
}

struct Tick(Arc<Watch>);

impl Task for Tick {
    fn run(&self) -> Option<Delta> {
        let (state, mut checked) = (&self.0.state, self.0.checked.lock());
        if checked.elapsed() >= HEALTH_PERIOD {
            *checked = Instant::now();
            state.check_health();
        }
        let may_reset = self.0.may_reset.lock();
        if *may_reset {
            state.reset_if_stopped();
        }
        Some(PERIOD)
    }
}

/// Owns a [`CardState`]. Dropping it ends the use of the card, with a reset if the card has been stopped.
pub(super) struct Watchdog(Pin<KBox<Work<Tick>>>);

impl Watchdog {
    /// Resets the card, and begins to watch it.
    pub(super) fn new(card: &Arc<Card>) -> Result<Self> {
        let state = CardState::new(card)?;
        let watched = state.clone();
        let watch = pin_init!(Watch {
            checked <- new_mutex!(Instant::now()),
            may_reset <- new_mutex!(false),
            state: watched,
        });
        let work = Arc::pin_init(watch, GFP_KERNEL)
            .and_then(|watch| Work::new(Tick(watch), static_lock_class!()))
            .inspect_err(|_| state.finish())?;
        work.schedule(PERIOD);
        Ok(Self(work))
    }

    pub(super) fn state(&self) -> &Arc<CardState> {
        &self.0.task().0.state
    }

    /// Has the card reset as soon as it is stopped, until the result is dropped. That is for as long
    /// as the device has users. Before and after, interrupt vectors come and go, which a reset
    /// would disturb.
    pub(super) fn reset_duty(&self) -> ResetDuty {
        let watch = self.0.task().0.clone();
        *watch.may_reset.lock() = true;
        ResetDuty(watch)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.0.disable();
        self.state().finish();
    }
}

/// See [`Watchdog::reset_duty`].
pub(super) struct ResetDuty(Arc<Watch>);

impl Drop for ResetDuty {
    fn drop(&mut self) {
        let mut may_reset = self.0.may_reset.lock();
        *may_reset = false;
        // Reset now, while the INTx handler still exists: a stopped card may hold the line up.
        self.0.state.reset_if_stopped();
    }
}
