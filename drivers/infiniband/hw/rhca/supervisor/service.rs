// SPDX-License-Identifier: GPL-2.0

//! The steps from a reset chip to registered devices, and the rules for restarting a card and for
//! changing the types of its ports.

use super::{
    clients::{Clients, Supervised},
    controls::PortTypes,
    watchdog::{ResetDuty, Watchdog},
};
use crate::{
    cmd::{Engine, Journal},
    debugfs,
    hw::vpi::{PortChoices, PortType},
    params,
    pci::Card,
    prelude::*,
    Folder,
};
use kernel::{
    sync::UniqueArc,
    time::{Instant, Monotonic},
};
use rdma::name::Place;

/// The restarts that a card gets, unless it then runs for [`PROBATION`].
const MAX_RESTARTS: u32 = 5;
const PROBATION: Delta = Delta::from_secs(600);

/// How often a port that follows its cable is sensed, while it has no link.
const SENSE_PERIOD: Delta = Delta::from_secs(3);

/// This takes some 5 KiB of the stack, which must be free again before the clients are made: they
/// run commands from deep inside the InfiniBand core.
#[inline(never)]
fn start_firmware<F: Supervised>(
    watchdog: &Watchdog,
    journal: &Arc<Journal>,
    chip: F::Chip,
) -> Result<Arc<F>> {
    let room = UniqueArc::new_uninit(GFP_KERNEL)?;
    Ok(room
        .write(F::start(watchdog.state(), journal, chip)?)
        .into())
}

/// The firmware, its interrupts and its clients.
struct Stack<F: Supervised> {
    // In teardown order.
    _folder: Folder,
    /// `None` if they could not be made again after a change of the ports' types.
    clients: Option<Clients<F>>,
    _duty: ResetDuty,
    _ports: F::Ports,
    interrupts: F::Interrupts,
    hw: Arc<F>,
}

impl<F: Supervised> Stack<F> {
    fn new(
        watchdog: &Watchdog,
        journal: &Arc<Journal>,
        chip: F::Chip,
        types: &mut Option<Arc<PortTypes>>,
        place: &mut Place,
    ) -> Result<Self> {
        let hw = start_firmware::<F>(watchdog, journal, chip)?;
        match (hw.vpi(), &types) {
            (Some(vpi), Some(types)) => types.set(vpi.choose_types(Some(types.get()))),
            (Some(vpi), None) => {
                let card = hw.engine().card();
                *types = Some(PortTypes::new(
                    card,
                    vpi.type_files(),
                    vpi.choose_types(None),
                )?);
            }
            (None, _) => {}
        }
        let interrupts = F::start_interrupts(&hw)?;
        let ports = hw.start_ports()?;
        let duty = watchdog.reset_duty();
        let clients = Clients::new(&hw, &interrupts, types.as_deref(), place)?;
        Ok(Self {
            _folder: debugfs::show(&hw)?,
            clients: Some(clients),
            _duty: duty,
            _ports: ports,
            interrupts,
            hw,
        })
    }

    /// Readies the clients for their removal.
    fn prepare_removal(&self, place: &mut Place) {
        let state = &self.hw.engine().state;
        // Otherwise the first command would wait on dead firmware.
        state.check_health();
        state.await_quiet();
        if let Some(ib) = self
            .clients
            .as_ref()
            .and_then(|clients| clients.ib.as_ref())
        {
            ib.prepare_removal(place);
        }
    }

    /// Has the ports run what `choices` says. If that changes a type, all clients are made again.
    fn apply(&mut self, types: &PortTypes, choices: PortChoices, place: &mut Place) -> Result {
        let is_same = types.get().map(|old| old.runs) == choices.map(|new| new.runs);
        types.set(choices);
        let Some(vpi) = self.hw.vpi().filter(|_| !is_same) else {
            return Ok(());
        };
        self.prepare_removal(place);
        self.clients = None;
        let clients = vpi
            .switch_types(&choices)
            .and_then(|()| Clients::new(&self.hw, &self.interrupts, Some(types), place));
        // The restart that follows will try these types again.
        let stop = |_: &Error| {
            self.hw
                .engine()
                .state
                .stop("a port's type could not be changed")
        };
        self.clients = Some(clients.inspect_err(stop)?);
        place.release_namespace();
        Ok(())
    }
}

/// One start of a card.
struct Running<F: Supervised> {
    // In teardown order.
    stack: Stack<F>,
    watchdog: Watchdog,
    /// Its mailboxes and its queue stay until the watchdog has turned bus mastering off.
    _engine: Arc<Engine>,
    since: Instant<Monotonic>,
    /// When its ports were last sensed.
    sensed: Instant<Monotonic>,
    /// The log has said that the card stays stopped.
    left_stopped: bool,
}

/// A card, whether or not it is running.
pub(super) struct Service<F: Supervised> {
    running: Option<Running<F>>,
    ownership: Option<F::Ownership>,
    /// Made by the first start, if the card's ports have types.
    types: Option<Arc<PortTypes>>,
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

impl<F: Supervised> Service<F> {
    /// Starts the card.
    pub(super) fn new(card: Arc<Card>, chip: F::Chip) -> Result<Arc<Mutex<Self>>> {
        let mut service = Self {
            running: None,
            ownership: None,
            types: None,
            place: Place::default(),
            retry: false,
            restarts: 0,
            is_paused: false,
            is_held: false,
            chip,
            card: Some(card),
        };
        service.start()?;
        service.share()
    }

    /// The copies that this makes stay out of the frame from which the card is started.
    #[inline(never)]
    fn share(self) -> Result<Arc<Mutex<Self>>> {
        Arc::pin_init(new_mutex!(self), GFP_KERNEL)
    }

    fn start(&mut self) -> Result {
        let card = self.card.as_ref().ok_or(ENODEV)?;
        if self.ownership.is_none() {
            self.ownership = Some(F::take_ownership(card)?);
        }
        let (watchdog, journal) = (Watchdog::new(card)?, Journal::new()?);
        let stack = Stack::<F>::new(
            &watchdog,
            &journal,
            self.chip,
            &mut self.types,
            &mut self.place,
        );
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
            sensed: Instant::now(),
            left_stopped: false,
        });
        self.place.release_namespace();
        Ok(())
    }

    fn take_down(&mut self) {
        self.retry = false;
        if let Some(running) = self.running.take() {
            running.stack.prepare_removal(&mut self.place);
        }
    }

    pub(super) fn port_types(&self) -> Option<Arc<PortTypes>> {
        self.types.clone()
    }

    /// Serves a user who asks a type of `port`, or with `None` that it follow its cable.
    pub(super) fn ask_port_type(&mut self, port: u8, asked: Option<PortType>) -> Result {
        let (running, types) = self
            .running
            .as_mut()
            .zip(self.types.as_ref())
            .ok_or(ENODEV)?;
        let (hw, mut choices) = (running.stack.hw.clone(), types.get());
        let vpi = hw
            .vpi()
            .filter(|_| !hw.engine().state.is_stopped())
            .ok_or(ENODEV)?;
        vpi.check_offered(port, asked)?;
        choices
            .get_mut(usize::from(port).wrapping_sub(1))
            .ok_or(EINVAL)?
            .asked = asked;
        // If the card cannot mix types, this waits for the same to be asked of the other port.
        types.set(choices);
        running
            .stack
            .apply(types, vpi.resolve(choices)?, &mut self.place)
    }

    /// Changes the type of each port that follows its cable, if that leads elsewhere now.
    pub(super) fn follow_cables(&mut self) {
        let Some((running, types)) = self.running.as_mut().zip(self.types.as_ref()) else {
            return;
        };
        let hw = running.stack.hw.clone();
        if running.sensed.elapsed() < SENSE_PERIOD || hw.engine().state.is_stopped() {
            return;
        }
        running.sensed = Instant::now();
        if let Some(choices) = hw.vpi().map(|vpi| vpi.sense_types(types.get())) {
            // A failure stops the card, which logs it.
            let _ = running.stack.apply(types, choices, &mut self.place);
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

impl<F: Supervised> Drop for Service<F> {
    fn drop(&mut self) {
        self.release();
    }
}
