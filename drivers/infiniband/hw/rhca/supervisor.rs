// SPDX-License-Identifier: GPL-2.0

//! Keeping a card in service: starting it, starting it again when it has died, changing the types of
//! its ports, and taking it down for a sleep or a reset of its PCI function.

mod clients;
mod controls;
mod service;
mod watchdog;

pub(crate) use clients::Supervised;

use crate::prelude::*;
use controls::Controls;
use kernel::{io::poll::read_poll_timeout, static_lock_class, sync::MutexGuard};
use kext::{
    driver::Lifecycle,
    pci::Function,
    sleep::{Notifier, Sleeper},
    work::{Task, Work},
};
use service::Service;

/// How soon a stopped card is restarted.
const PERIOD: Delta = Delta::from_secs(1);
/// How long a sleep waits for the device's clients to let go, before it is called off.
const SLEEP_TIMEOUT: Delta = Delta::from_secs(60);
const SLEEP_POLL: Delta = Delta::from_millis(20);

// The stages of a sleep.
const AWAKE: u32 = 0;
const ANNOUNCED: u32 = 1;
const ASLEEP: u32 = 2;

struct Watch<F: Supervised> {
    service: Arc<Mutex<Service<F>>>,
    sleep: Atomic<u32>,
}

impl<F: Supervised> Task for Watch<F> {
    fn run(&self) -> Option<Delta> {
        let mut service = self.service.lock();
        if self.sleep.load(Acquire) != AWAKE {
            service.pause();
            let _ = self.sleep.cmpxchg(ANNOUNCED, ASLEEP, Release);
            return None;
        }
        service.resume();
        service.follow_cables();
        service.restart_if_stopped().then_some(PERIOD)
    }
}

struct Watcher<F: Supervised>(Pin<KBox<Work<Watch<F>>>>);

impl<F: Supervised> Watcher<F> {
    fn enter(&self, stage: u32) {
        self.0.task().sleep.store(stage, Release);
        self.0.schedule(Delta::ZERO);
    }
}

/// The device must go before tasks are frozen and its children suspended. Otherwise SRP would wait
/// for a suspended disk, and the NFS server for a frozen thread.
impl<F: Supervised> Sleeper for Watcher<F> {
    fn sleep(&self) -> Result {
        self.enter(ANNOUNCED);
        let stage = || Ok(self.0.task().sleep.load(Acquire));
        let asleep = read_poll_timeout(stage, |&stage| stage == ASLEEP, SLEEP_POLL, SLEEP_TIMEOUT);
        asleep.map(drop).inspect_err(|_| self.wake()).or(Err(EBUSY))
    }

    fn wake(&self) {
        self.enter(AWAKE);
    }
}

/// A card that the driver is bound to.
struct Supervisor<F: Supervised> {
    // In teardown order.
    _controls: Option<Controls<F>>,
    notifier: Pin<KBox<Notifier<Watcher<F>>>>,
}

/// Starts a card of the family `F`, and looks after it until the result is shut down.
#[inline(never)]
pub(crate) fn supervise<F: Supervised>(
    function: Arc<Function>,
    chip: F::Chip,
) -> Result<KBox<dyn Lifecycle>> {
    let card = F::attach(function, chip)?;
    let service = Service::<F>::new(card.clone(), chip)?;
    let types = service.lock().port_types();
    let watch = Watch {
        service: service.clone(),
        sleep: Atomic::new(AWAKE),
    };
    let work = Work::new(watch, static_lock_class!())?;
    work.schedule(PERIOD);
    let supervisor = Supervisor {
        notifier: Notifier::new(Watcher(work))?,
        _controls: types
            .map(|types| Controls::new(&card, &service, &types))
            .transpose()?,
    };
    Ok(KBox::new(supervisor, GFP_KERNEL)?)
}

impl<F: Supervised> Supervisor<F> {
    fn work(&self) -> &Work<Watch<F>> {
        &self.notifier.sleeper().0
    }

    fn service(&self) -> MutexGuard<'_, Service<F>> {
        self.work().task().service.lock()
    }
}

impl<F: Supervised> Lifecycle for Supervisor<F> {
    fn failed(&self) {
        self.service().bus_failed();
    }

    fn pause(&self) {
        let mut service = self.service();
        service.pause();
        service.is_held = true;
    }

    fn resume(&self) {
        let mut service = self.service();
        service.is_held = false;
        if self.work().task().sleep.load(Acquire) == AWAKE {
            service.resume();
        }
        self.work().schedule(PERIOD);
    }

    fn shutdown(&self) {
        self.service().release();
    }
}
