// SPDX-License-Identifier: GPL-2.0

//! Watching a card throughout its run, and resetting it when it has been stopped.
//!
//! This has a work item of its own, because the supervisor may be waiting for the card: in a probe,
//! or for a client that waits for its requests to be flushed.

use crate::{board::Board, card::Card};
use kernel::{
    prelude::*,
    static_lock_class,
    sync::{new_mutex, Arc, Mutex},
    time::{Delta, Instant, Monotonic},
};
use kext::work::{Task, Work};

/// How soon a stopped card is reset.
const PERIOD: Delta = Delta::from_millis(500);
/// How often the card's health is checked. It leaves time to do so within five seconds.
const HEALTH_PERIOD: Delta = Delta::from_secs(4);

#[pin_data]
struct Watch {
    #[pin]
    checked: Mutex<Instant<Monotonic>>,
    /// Whether a [`ResetDuty`] lives. It is held during the reset.
    #[pin]
    may_reset: Mutex<bool>,
    card: Arc<Card>,
}

struct Tick(Arc<Watch>);

impl Task for Tick {
    fn run(&self) -> Option<Delta> {
        let Watch {
            checked,
            may_reset,
            card,
        } = &*self.0;
        let mut checked = checked.lock();
        if checked.elapsed() >= HEALTH_PERIOD {
            *checked = Instant::now();
            card.check_health();
        }
        let may_reset = may_reset.lock();
        if *may_reset {
            card.reset_if_stopped();
        }
        Some(PERIOD)
    }
}

/// Owns a card's run. Dropping it ends the run, with a reset if the card has been stopped.
pub(crate) struct Watchdog(Pin<KBox<Work<Tick>>>);

impl Watchdog {
    /// Starts a run.
    pub(crate) fn new(board: &Arc<Board>) -> Result<Self> {
        let card = Card::new(board)?;
        let watched = card.clone();
        let watch = pin_init!(Watch {
            checked <- new_mutex!(Instant::now()),
            may_reset <- new_mutex!(false),
            card: watched,
        });
        let work = Arc::pin_init(watch, GFP_KERNEL)
            .and_then(|watch| Work::new(Tick(watch), static_lock_class!()))
            .inspect_err(|_| card.finish())?;
        work.schedule(PERIOD);
        Ok(Self(work))
    }

    pub(crate) fn card(&self) -> &Arc<Card> {
        &self.0.task().0.card
    }

    /// Has the card reset as soon as it is stopped, until the result is dropped. That is for as long
    /// as the device has users. Before and after, interrupt vectors come and go, which a reset
    /// would disturb.
    pub(crate) fn reset_duty(&self) -> ResetDuty {
        let watch = self.0.task().0.clone();
        *watch.may_reset.lock() = true;
        ResetDuty(watch)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.0.disable();
        self.card().finish();
    }
}

/// See [`Watchdog::reset_duty`].
pub(crate) struct ResetDuty(Arc<Watch>);

impl Drop for ResetDuty {
    fn drop(&mut self) {
        let mut may_reset = self.0.may_reset.lock();
        *may_reset = false;
        // Until then the card may hold INTx up, so it must still have its handler.
        self.0.card.reset_if_stopped();
    }
}
