// SPDX-License-Identifier: GPL-2.0

//! Keeping a card in service: starting it, starting it again when it has died, and taking it down for
//! a sleep or a reset of its PCI function.

mod service;
mod watchdog;

use crate::{ib::IbFamily, prelude::*};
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

#[pin_data]
struct Watch<F: IbFamily> {
    #[pin]
    service: Mutex<Service<F>>,
    sleep: Atomic<u32>,
}

impl<F: IbFamily> Task for Watch<F> {
    fn run(&self) -> Option<Delta> {
        let mut service = self.service.lock();
        if self.sleep.load(Acquire) != AWAKE {
            service.pause();
            let _ = self.sleep.cmpxchg(ANNOUNCED, ASLEEP, Release);
            return None;
        }
        service.resume();
        service.restart_if_stopped().then_some(PERIOD)
    }
}

struct Watcher<F: IbFamily>(Pin<KBox<Work<Watch<F>>>>);

impl<F: IbFamily> Watcher<F> {
    fn enter(&self, stage: u32) {
        self.0.task().sleep.store(stage, Release);
        self.0.schedule(Delta::ZERO);
    }
}

/// The device must go before tasks are frozen and its children suspended. Otherwise SRP would wait
/// for a suspended disk, and the NFS server for a frozen thread.
impl<F: IbFamily> Sleeper for Watcher<F> {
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
struct Supervisor<F: IbFamily>(Pin<KBox<Notifier<Watcher<F>>>>);

/// Starts a card of the family `F`, and looks after it until the result is shut down.
pub(crate) fn supervise<F: IbFamily>(
    function: Arc<Function>,
    chip: F::Chip,
) -> Result<KBox<dyn Lifecycle>> {
    let service = Service::<F>::new(F::attach(function, chip)?, chip)?;
    let watch = pin_init!(Watch {
        service <- new_mutex!(service),
        sleep: Atomic::new(AWAKE),
    });
    let work = Work::new(watch, static_lock_class!())?;
    work.schedule(PERIOD);
    let supervisor = Supervisor(Notifier::new(Watcher(work))?);
    Ok(KBox::new(supervisor, GFP_KERNEL)?)
}

impl<F: IbFamily> Supervisor<F> {
    fn work(&self) -> &Work<Watch<F>> {
        &self.0.sleeper().0
    }

    fn service(&self) -> MutexGuard<'_, Service<F>> {
        self.work().task().service.lock()
    }
}

impl<F: IbFamily> Lifecycle for Supervisor<F> {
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
