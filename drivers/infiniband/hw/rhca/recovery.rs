// SPDX-License-Identifier: GPL-2.0

//! Keeping a card in service: starting it, and starting it again when it has died.

use crate::{
    board::{Board, Chip, Ownership},
    debugfs,
    eq::Events,
    hca::Hca,
    mlx5::Mlx5,
    params, verbs,
    watchdog::{ResetDuty, Watchdog},
};
use kernel::{
    debugfs::Scope,
    prelude::*,
    static_lock_class,
    sync::{new_mutex, Arc, Mutex, MutexGuard},
    time::{Delta, Instant, Monotonic},
};
use kext::{
    driver::Lifecycle,
    sleep::{Notifier, Sleeper},
    work::{Task, Work},
};
use rdma::{device::Registration, name::Place};

/// How soon a stopped card is restarted.
const PERIOD: Delta = Delta::from_secs(1);
/// The restarts that a card gets, unless it then runs for [`PROBATION`].
const MAX_RESTARTS: u32 = 5;
const PROBATION: Delta = Delta::from_secs(600);

/// Stops the card if the kernel's clients leave objects on it. The core destroys only those of
/// processes, and the firmware cannot be shut down around the others.
struct LeakCheck {
    hca: Arc<Hca>,
    own_objects: u32,
}

impl LeakCheck {
    fn new(hca: &Arc<Hca>) -> Self {
        Self {
            hca: hca.clone(),
            own_objects: hca.pools.objects(),
        }
    }
}

impl Drop for LeakCheck {
    fn drop(&mut self) {
        if let left @ 1.. = self.hca.pools.objects().saturating_sub(self.own_objects) {
            self.hca.card.stop(format_args!(
                "the kernel's clients have left {left} of their objects behind"
            ));
        }
    }
}

/// A registered device, with all that it needs. The members are in teardown order: the core's users
/// still need commands and interrupts while they leave, or else a reset.
enum Service {
    Verbs {
        device: Registration<verbs::Verbs>,
        _leaks: LeakCheck,
        _duty: ResetDuty,
        _events: Events,
        hca: Arc<Hca>,
    },
    Queries {
        device: Registration<Mlx5>,
        _duty: ResetDuty,
    },
}

impl Service {
    fn new(watchdog: &Watchdog, place: &mut Place) -> Result<Self> {
        let card = watchdog.card();
        if card.chip == Chip::Mlx5 {
            let (mlx5, duty) = (Mlx5::start(card)?, watchdog.reset_duty());
            return Ok(Self::Queries {
                device: mlx5.register(place)?,
                _duty: duty,
            });
        }
        let hca = Hca::new(card.clone())?;
        let events = Events::new(&hca)?;
        let (duty, leaks) = (watchdog.reset_duty(), LeakCheck::new(&hca));
        Ok(Self::Verbs {
            device: verbs::register(hca.clone(), events.numbers()?, place)?,
            _leaks: leaks,
            _duty: duty,
            _events: events,
            hca,
        })
    }

    fn hca(&self) -> Option<&Arc<Hca>> {
        match self {
            Self::Verbs { hca, .. } => Some(hca),
            Self::Queries { .. } => None,
        }
    }

    fn note_place(&self, place: &mut Place) {
        match self {
            Self::Verbs { device, .. } => device.note_place(place),
            Self::Queries { device, .. } => device.note_place(place),
        }
    }
}

struct Running {
    // In teardown order.
    _folder: Pin<KBox<Scope<debugfs::Shown>>>,
    service: Service,
    watchdog: Watchdog,
    since: Instant<Monotonic>,
    /// The log has said that the card stays stopped.
    left_stopped: bool,
}

struct State {
    running: Option<Running>,
    ownership: Option<Ownership>,
    place: Place,
    /// The last start failed, and another is due.
    retry: bool,
    restarts: u32,
    /// The PCI core is resetting the card, and the machine is going to sleep. Neither allows a start.
    in_reset: bool,
    asleep: bool,
    /// `None` once the function has been released.
    board: Option<Arc<Board>>,
}

impl State {
    fn start(&mut self) -> Result {
        let board = self.board.as_ref().ok_or(ENODEV)?;
        if self.ownership.is_none() {
            self.ownership = Some(Ownership::take(board)?);
        }
        let watchdog = Watchdog::new(board)?;
        let service = Service::new(&watchdog, &mut self.place)?;
        self.running = Some(Running {
            _folder: debugfs::show(watchdog.card(), service.hca())?,
            service,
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
            let card = running.watchdog.card();
            // Otherwise the first command would wait on dead firmware.
            card.check_health();
            card.await_quiet();
            card.await_flush();
            running.service.note_place(&mut self.place);
        }
    }

    /// Stops the firmware, and lets go of the card. It may lose power, or meet another kernel.
    fn pause(&mut self) {
        self.take_down();
        self.ownership = None;
    }

    fn resume(&mut self) {
        if self.running.is_none() && !self.in_reset && !self.asleep {
            self.retry = self.start().is_err();
        }
    }

    /// Gives the card and its PCI function up for good.
    fn release(&mut self) {
        self.pause();
        self.place = Place::default();
        if let Some(board) = self.board.take() {
            board.function.release();
        }
    }

    /// Restarts the card if it has been stopped. Gives whether there is a reason to look again.
    fn look(&mut self) -> Option<()> {
        let board = self.board.clone()?;
        match &mut self.running {
            Some(running) if !running.watchdog.card().is_stopped() => {
                if running.since.elapsed() > PROBATION {
                    self.restarts = 0;
                }
                return Some(());
            }
            Some(running) if params::INTERNAL_ERR_RESET.get() == 0 => {
                if !core::mem::replace(&mut running.left_stopped, true) {
                    running.watchdog.card().await_quiet();
                    board.refuse("the card stays stopped, as internal_err_reset is 0");
                }
                return Some(());
            }
            None if !self.retry => return None,
            _ => {}
        }
        self.take_down();
        if self.restarts == MAX_RESTARTS {
            self.place.release_namespace();
            board.refuse(format_args!(
                "giving up after {MAX_RESTARTS} restarts; bind the driver again to retry"
            ));
            return None;
        }
        self.restarts += 1;
        board.warn(format_args!(
            "restarting the card, try {} of {MAX_RESTARTS}",
            self.restarts
        ));
        self.retry = self.start().is_err();
        Some(())
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.release();
    }
}

#[pin_data]
struct Watch {
    #[pin]
    state: Mutex<State>,
}

impl Task for Watch {
    fn run(&self) -> Option<Delta> {
        self.state.lock().look().map(|()| PERIOD)
    }
}

struct Watcher(Pin<KBox<Work<Watch>>>);

impl Watcher {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.task().state.lock()
    }

    fn resume(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state();
        change(&mut state);
        state.resume();
        self.0.schedule(PERIOD);
    }
}

/// The device must go before tasks are frozen and its children suspended. Otherwise SRP would wait
/// for a suspended disk, and the NFS server for a frozen thread.
impl Sleeper for Watcher {
    fn sleep(&self) {
        let mut state = self.state();
        state.asleep = true;
        state.pause();
    }

    fn wake(&self) {
        self.resume(|state| state.asleep = false);
    }
}

/// A card that the driver is bound to.
pub(crate) struct Supervisor(Pin<KBox<Notifier<Watcher>>>);

impl Supervisor {
    pub(crate) fn new(board: Arc<Board>) -> Result<Self> {
        let mut state = State {
            running: None,
            ownership: None,
            place: Place::default(),
            retry: false,
            restarts: 0,
            in_reset: false,
            asleep: false,
            board: Some(board),
        };
        state.start()?;
        let watch = pin_init!(Watch { state <- new_mutex!(state) });
        let work = Work::new(watch, static_lock_class!())?;
        work.schedule(PERIOD);
        Notifier::new(Watcher(work)).map(Self)
    }

    fn watcher(&self) -> &Watcher {
        self.0.sleeper()
    }
}

impl Lifecycle for Supervisor {
    fn failed(&self) {
        let mut state = self.watcher().state();
        if let Some(running) = &state.running {
            running.watchdog.card().stop("the PCI bus reports an error");
        }
        state.in_reset = true;
        state.take_down();
    }

    fn pause(&self) {
        let mut state = self.watcher().state();
        state.in_reset = true;
        state.pause();
    }

    fn resume(&self) {
        self.watcher().resume(|state| state.in_reset = false);
    }

    /// The card still runs only if it was bound after the sleep had been announced.
    fn suspend(&self) {
        self.watcher().sleep();
    }

    fn shutdown(&self) {
        self.watcher().state().release();
    }
}
