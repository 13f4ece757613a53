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
    io::poll::read_poll_timeout,
    prelude::*,
    static_lock_class,
    sync::{
        atomic::{Acquire, Atomic, Release},
        new_mutex, Arc, Mutex, MutexGuard,
    },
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
/// How long a sleep waits for the device's clients to let go, before it is called off.
const SLEEP_TIMEOUT: Delta = Delta::from_secs(60);
const SLEEP_POLL: Delta = Delta::from_millis(20);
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
    /// The card was taken down for a reset or a sleep, and is to be started after it.
    paused: bool,
    /// The PCI core is resetting or suspending the function.
    held: bool,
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
        let service = Service::new(&watchdog, &mut self.place).inspect_err(|_| {
            // With no memory for it there is no dump.
            let _ = debugfs::show_refused(watchdog.card());
        })?;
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
        self.paused = true;
    }

    fn resume(&mut self) {
        if self.paused && !self.held {
            self.paused = false;
            self.retry = self.start().is_err();
        }
    }

    /// Gives the card and its PCI function up for good.
    fn release(&mut self) {
        self.take_down();
        if let Some(board) = self
            .board
            .as_ref()
            .filter(|board| board.function.keeps_memory())
        {
            // Earlier resets have failed, and this is the last chance to get that memory back.
            let _ = board.reset(|| ());
        }
        self.ownership = None;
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

// The stages of a sleep.
const AWAKE: u32 = 0;
const ANNOUNCED: u32 = 1;
const ASLEEP: u32 = 2;

#[pin_data]
struct Watch {
    #[pin]
    state: Mutex<State>,
    sleep: Atomic<u32>,
}

impl Task for Watch {
    fn run(&self) -> Option<Delta> {
        let mut state = self.state.lock();
        if self.sleep.load(Acquire) != AWAKE {
            state.pause();
            let _ = self.sleep.cmpxchg(ANNOUNCED, ASLEEP, Release);
            return None;
        }
        state.resume();
        state.look().map(|()| PERIOD)
    }
}

struct Watcher(Pin<KBox<Work<Watch>>>);

impl Watcher {
    fn enter(&self, stage: u32) {
        self.0.task().sleep.store(stage, Release);
        self.0.schedule(Delta::ZERO);
    }
}

/// The device must go before tasks are frozen and its children suspended. Otherwise SRP would wait
/// for a suspended disk, and the NFS server for a frozen thread.
impl Sleeper for Watcher {
    fn sleep(&self) -> Result {
        self.enter(ANNOUNCED);
        let stage = || Ok(self.0.task().sleep.load(Acquire));
        read_poll_timeout(stage, |&stage| stage == ASLEEP, SLEEP_POLL, SLEEP_TIMEOUT)
            .map(drop)
            .map_err(|_| {
                self.wake();
                EBUSY
            })
    }

    fn wake(&self) {
        self.enter(AWAKE);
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
            paused: false,
            held: false,
            board: Some(board),
        };
        state.start()?;
        let watch = pin_init!(Watch {
            state <- new_mutex!(state),
            sleep: Atomic::new(AWAKE),
        });
        let work = Work::new(watch, static_lock_class!())?;
        work.schedule(PERIOD);
        Notifier::new(Watcher(work)).map(Self)
    }

    fn work(&self) -> &Work<Watch> {
        &self.0.sleeper().0
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.work().task().state.lock()
    }
}

impl Lifecycle for Supervisor {
    fn failed(&self) {
        let mut state = self.state();
        if let Some(running) = &state.running {
            running.watchdog.card().stop("the PCI bus reports an error");
        }
        // The ownership word cannot be given back over a bus that has failed.
        state.take_down();
        (state.paused, state.held) = (true, true);
    }

    fn pause(&self) {
        let mut state = self.state();
        state.pause();
        state.held = true;
    }

    fn resume(&self) {
        let mut state = self.state();
        state.held = false;
        if self.work().task().sleep.load(Acquire) == AWAKE {
            state.resume();
        }
        self.work().schedule(PERIOD);
    }

    fn shutdown(&self) {
        self.state().release();
    }
}
