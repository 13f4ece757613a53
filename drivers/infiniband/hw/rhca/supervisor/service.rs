// SPDX-License-Identifier: GPL-2.0

//! The steps from a reset chip to a registered device, and the rules for restarting a card.

use super::watchdog::{ResetDuty, Watchdog};
use crate::{
    cmd::{Engine, Journal},
    debugfs,
    ib::{Client, IbFamily},
    params,
    pci::Card,
    prelude::*,
    Folder,
};
use kernel::time::{Instant, Monotonic};
use rdma::name::Place;

/// The restarts that a card gets, unless it then runs for [`PROBATION`].
const MAX_RESTARTS: u32 = 5;
const PROBATION: Delta = Delta::from_secs(600);

/// The firmware, its interrupts and its client.
struct Stack<F: IbFamily> {
    // In teardown order.
    _folder: Folder,
    client: Client<F>,
    _duty: ResetDuty,
    _interrupts: F::Interrupts,
    hw: Arc<F>,
}

impl<F: IbFamily> Stack<F> {
    fn new(
        watchdog: &Watchdog,
        journal: &Arc<Journal>,
        chip: F::Chip,
        place: &mut Place,
    ) -> Result<Self> {
        let hw = Arc::new(F::start(watchdog.state(), journal, chip)?, GFP_KERNEL)?;
        let interrupts = F::start_interrupts(&hw)?;
        let duty = watchdog.reset_duty();
        let client = Client::new(&hw, &interrupts, place)?;
        Ok(Self {
            _folder: debugfs::show(&hw)?,
            client,
            _duty: duty,
            _interrupts: interrupts,
            hw,
        })
    }
}

/// One start of a card.
struct Running<F: IbFamily> {
    // In teardown order.
    stack: Stack<F>,
    watchdog: Watchdog,
    /// Its mailboxes and its queue stay until the watchdog has turned bus mastering off.
    _engine: Arc<Engine>,
    since: Instant<Monotonic>,
    /// The log has said that the card stays stopped.
    left_stopped: bool,
}

/// A card, whether or not it is running.
pub(super) struct Service<F: IbFamily> {
    running: Option<Running<F>>,
    ownership: Option<F::Ownership>,
    /// The name and the namespace that its device comes back in.
    place: Place,
    /// The last start failed, and another is due.
    retry: bool,
    restarts: u32,
    /// The card was taken down for a reset or a sleep, and is to be started after it.
    is_paused: bool,
    /// The PCI core is resetting or suspending the function.
    pub(super) is_held: bool,
    chip: F::Chip,
    /// `None` once the function has been released.
    card: Option<Arc<Card>>,
}

impl<F: IbFamily> Service<F> {
    /// Starts the card.
    pub(super) fn new(card: Arc<Card>, chip: F::Chip) -> Result<Self> {
        let mut service = Self {
            running: None,
            ownership: None,
            place: Place::default(),
            retry: false,
            restarts: 0,
            is_paused: false,
            is_held: false,
            chip,
            card: Some(card),
        };
        service.start()?;
        Ok(service)
    }

    fn start(&mut self) -> Result {
        let card = self.card.as_ref().ok_or(ENODEV)?;
        if self.ownership.is_none() {
            self.ownership = Some(F::take_ownership(card)?);
        }
        let (watchdog, journal) = (Watchdog::new(card)?, Journal::new()?);
        let stack = Stack::<F>::new(&watchdog, &journal, self.chip, &mut self.place);
        if stack.is_err() && F::HAS_DUMP {
            // With no memory for it there is no dump.
            let _ = debugfs::show_refused(card, journal);
        }
        let stack = stack?;
        self.running = Some(Running {
            _engine: stack.hw.engine().clone(),
            stack,
            watchdog,
            since: Instant::now(),
            left_stopped: false,
        });
        self.place.release_namespace();
        Ok(())
    }

    fn take_down(&mut self) {
        self.retry = false;
        if let Some(running) = self.running.take() {
            let state = running.watchdog.state();
            // Otherwise the first command would wait on dead firmware.
            state.check_health();
            state.await_quiet();
            running.stack.client.prepare_removal(&mut self.place);
        }
    }

    /// Takes the card down until the PCI core has reset it.
    pub(super) fn bus_failed(&mut self) {
        if let Some(Running { watchdog, .. }) = &self.running {
            watchdog.state().stop("the PCI bus reports an error");
        }
        // The ownership stays, as it cannot be given back over a bus that has failed.
        self.take_down();
        (self.is_paused, self.is_held) = (true, true);
    }

    /// Stops the firmware, and lets go of the card. It may lose power, or meet another kernel.
    pub(super) fn pause(&mut self) {
        self.take_down();
        self.ownership = None;
        self.is_paused = true;
    }

    pub(super) fn resume(&mut self) {
        if self.is_paused && !self.is_held {
            self.is_paused = false;
            self.retry = self.start().is_err();
        }
    }

    /// Gives the card and its PCI function up for good.
    pub(super) fn release(&mut self) {
        self.take_down();
        let Some(card) = self.card.take() else {
            return;
        };
        if card.function.keeps_memory() {
            // Earlier resets have failed, and this is the last chance to get that memory back.
            let _ = card.reset();
        }
        self.ownership = None;
        self.place = Place::default();
        card.function.release();
    }

    /// Restarts the card if it has been stopped. Returns false if the card needs no more watching.
    pub(super) fn restart_if_stopped(&mut self) -> bool {
        let Some(card) = self.card.clone() else {
            return false;
        };
        match &mut self.running {
            Some(running) if !running.watchdog.state().is_stopped() => {
                if running.since.elapsed() > PROBATION {
                    self.restarts = 0;
                }
                return true;
            }
            Some(running) if params::INTERNAL_ERR_RESET.get() == 0 => {
                if !core::mem::replace(&mut running.left_stopped, true) {
                    running.watchdog.state().await_quiet();
                    card.error("the card stays stopped, as internal_err_reset is 0");
                }
                return true;
            }
            None if !self.retry => return false,
            _ => {}
        }
        self.take_down();
        if self.restarts == MAX_RESTARTS {
            self.place.release_namespace();
            card.error(format_args!(
                "giving up after {MAX_RESTARTS} restarts; bind the driver again to retry"
            ));
            return false;
        }
        self.restarts += 1;
        card.warn(format_args!(
            "restarting the card, try {} of {MAX_RESTARTS}",
            self.restarts
        ));
        self.retry = self.start().is_err();
        true
    }
}

impl<F: IbFamily> Drop for Service<F> {
    fn drop(&mut self) {
        self.release();
    }
}
