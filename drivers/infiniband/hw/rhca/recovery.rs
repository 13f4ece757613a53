// SPDX-License-Identifier: GPL-2.0

//! Keeping a card in service: starting it, watching it, and starting it again when it has died.

use crate::{
    board::{Board, Chip},
    card::Card,
    debugfs,
    eq::Events,
    hca::Hca,
    mlx5::Mlx5,
    params, verbs,
};
use kernel::{
    debugfs::Scope,
    prelude::*,
    static_lock_class,
    sync::{new_mutex, Arc, Mutex},
    time::{Delta, Instant, Monotonic},
};
use kext::{
    driver::Lifecycle,
    work::{Task, Work},
};
use rdma::device::{Name, Registration};

/// How soon a stopped card is noticed.
const PERIOD: Delta = Delta::from_secs(1);
/// How often a card's error buffer is read.
const HEALTH_PERIOD: Delta = Delta::from_secs(5);
/// The restarts that a card gets, unless it then runs for [`PROBATION`].
const MAX_RESTARTS: u32 = 5;
const PROBATION: Delta = Delta::from_secs(600);

/// A registered device, with all that it needs.
enum Service {
    Verbs {
        hca: Arc<Hca>,
        // In teardown order: the core's users still need commands and interrupts while they leave.
        device: Registration<verbs::Verbs>,
        _events: Events,
    },
    Queries(Registration<Mlx5>),
}

impl Service {
    fn new(card: &Arc<Card>, former: Option<&Name>) -> Result<Self> {
        if card.chip == Chip::Mlx5 {
            return Mlx5::start(card)?.register(former).map(Self::Queries);
        }
        let hca = Hca::new(card.clone())?;
        let events = Events::new(&hca)?;
        Ok(Self::Verbs {
            device: verbs::register(hca.clone(), events.numbers()?, former)?,
            hca,
            _events: events,
        })
    }

    fn hca(&self) -> Option<&Arc<Hca>> {
        match self {
            Self::Verbs { hca, .. } => Some(hca),
            Self::Queries(_) => None,
        }
    }

    fn name(&self) -> Name {
        match self {
            Self::Verbs { device, .. } => device.name(),
            Self::Queries(device) => device.name(),
        }
    }
}

struct Running {
    _folder: Pin<KBox<Scope<debugfs::Shown>>>,
    service: Service,
    card: Arc<Card>,
    since: Instant<Monotonic>,
    checked: Instant<Monotonic>,
}

impl Running {
    fn is_well(&mut self) -> bool {
        if self.checked.elapsed() >= HEALTH_PERIOD {
            self.checked = Instant::now();
            self.card.check_health();
        }
        !self.card.is_stopped()
    }
}

struct State {
    running: Option<Running>,
    /// What the device was last called.
    name: Option<Name>,
    /// The last start failed, and another is due.
    retry: bool,
    restarts: u32,
    /// `None` after shutdown.
    board: Option<Arc<Board>>,
}

impl State {
    fn start(&mut self) -> Result {
        let card = Card::new(self.board.as_ref().ok_or(ENODEV)?)?;
        let service = Service::new(&card, self.name.as_ref())?;
        self.running = Some(Running {
            _folder: debugfs::show(&card, service.hca())?,
            service,
            card,
            since: Instant::now(),
            checked: Instant::now(),
        });
        Ok(())
    }

    fn take_down(&mut self) {
        self.retry = false;
        if let Some(running) = self.running.take() {
            // Otherwise the first command would wait out its time-out on dead firmware.
            running.card.check_health();
            self.name = Some(running.service.name());
        }
    }

    /// Gives whether there is a reason to look again.
    fn look(&mut self) -> Option<()> {
        let board = self.board.clone()?;
        let well = self.running.as_mut().is_some_and(Running::is_well);
        match &self.running {
            Some(running) if well => {
                if running.since.elapsed() > PROBATION {
                    self.restarts = 0;
                }
                return Some(());
            }
            None if !self.retry => return None,
            _ => {}
        }
        if self.running.is_some() && params::INTERNAL_ERR_RESET.get() == 0 {
            board.refuse("the card stays stopped, as internal_err_reset is 0");
            return None;
        }
        self.take_down();
        if self.restarts == MAX_RESTARTS {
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
        self.take_down();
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

/// A card that the driver is bound to.
pub(crate) struct Supervisor(Pin<KBox<Work<Watch>>>);

impl Supervisor {
    pub(crate) fn new(board: Arc<Board>) -> Result<Self> {
        let mut state = State {
            running: None,
            name: None,
            retry: false,
            restarts: 0,
            board: Some(board),
        };
        state.start()?;
        let watch = pin_init!(Watch { state <- new_mutex!(state) });
        let work = Work::new(watch, static_lock_class!())?;
        work.schedule(PERIOD);
        Ok(Self(work))
    }

    fn state(&self) -> &Mutex<State> {
        &self.0.task().state
    }
}

impl Lifecycle for Supervisor {
    fn failed(&self) {
        let mut state = self.state().lock();
        if let Some(running) = &state.running {
            running.card.stop("the PCI bus reports an error");
        }
        state.take_down();
    }

    fn pause(&self) {
        self.state().lock().take_down();
    }

    fn resume(&self) {
        let mut state = self.state().lock();
        if state.running.is_none() {
            state.retry = state.start().is_err();
        }
        self.0.schedule(PERIOD);
    }

    fn shutdown(&self) {
        let mut state = self.state().lock();
        state.take_down();
        state.board = None;
    }
}
