// SPDX-License-Identifier: GPL-2.0

//! The netdevs of a ConnectX's Ethernet ports, which are a client of the running card.
//!
//! # Locks
//!
//! The RTNL comes before a port's mutex, and that before all of the card's locks. The work items take
//! only the port's mutex, and leave a restart to the network core's own work. Sending and receiving
//! take no lock of the driver's.

mod ethtool;
mod filters;
mod interrupt;
mod moderation;
mod port;
mod running;
mod rx;
mod statistics;
mod tx;

use crate::{
    cmd::Loan,
    hw::mlx4::{
        ethernet::{ClockRegister, Ethernet, Wire},
        Mlx4,
    },
    icm::{commands::CloseIb, IcmFamily},
    prelude::*,
    queue::{Owners, PortChange, PortOwner},
    this_module,
    util::Listed,
};
use kernel::{static_lock_class, sync::rcu::synchronize_rcu};
use kext::work::{Task, Work};
use net::{
    device::{Device, Registration},
    devlink, ptp, Handle,
};
use port::Port;
use prm::event::Eqe;

/// How often an interface that is up reads the card's counters and adapts its moderation.
const TICK: Delta = Delta::from_millis(250);

/// What a work item does for an interface.
struct Job {
    run: fn(&Port, &Device) -> Option<Delta>,
    port: Arc<Port>,
    device: Handle,
}

impl Task for Job {
    fn run(&self) -> Option<Delta> {
        (self.run)(&self.port, Device::of(&self.device))
    }
}

/// Asks about a link when the card says that it has changed.
struct LinkWatch(Pin<KBox<Work<Job>>>);

impl PortOwner for LinkWatch {
    fn changed(&self, _: u8, _: PortChange) {
        self.0.schedule(Delta::ZERO);
    }

    fn management_event(&self, _: u8, _: &Eqe) {}
}

/// One interface.
struct Netdev {
    number: u8,
    // In teardown order.
    listed: Option<Listed<dyn PortOwner>>,
    _link: Arc<LinkWatch>,
    _tick: Pin<KBox<Work<Job>>>,
    registration: Registration<Port>,
    /// The port is open from the start, so that its link can be up before the interface is.
    _open: Loan<CloseIb>,
}

impl Netdev {
    /// Registers the interface of a port. `clock` is made if the card has one and it is still `None`.
    fn new(
        wire: Wire,
        devlink_port: Option<devlink::Port>,
        clock: &mut Option<ptp::Registration>,
    ) -> Result<Self> {
        let settings = port::prepare(&wire)?;
        let open = wire.open()?;
        if clock.is_none() {
            // Its rate is known only once a port is open.
            *clock = match register_clock(&wire.card) {
                Err(error) if error != ENOMEM => {
                    let card = wire.hw().hca().card();
                    card.warn(format_args!("going on without a PTP clock: {error:?}"));
                    None
                }
                result => result?,
            };
        }
        let port = Port::new(wire.clone(), settings, clock.as_ref())?;
        let registration = Registration::new(port.setup(devlink_port)?, port.clone())?;
        let job = |run| Job {
            run,
            port: port.clone(),
            device: registration.handle(),
        };
        let tick = job(|port, device| {
            port.tick(device);
            Some(TICK)
        });
        let tick = Work::new(tick, static_lock_class!())?;
        let link = job(|port, device| {
            port.link_changed(device);
            None
        });
        let link = LinkWatch(Work::new(link, static_lock_class!())?);
        let link = Arc::new(link, GFP_KERNEL)?;
        let listed = wire
            .card
            .owners
            .ports
            .list(wire.port.into(), link.clone())?;
        // The interface may be up already, and have missed an event.
        link.0.schedule(Delta::ZERO);
        tick.schedule(TICK);
        Ok(Self {
            number: wire.port,
            listed: Some(listed),
            _link: link,
            _tick: tick,
            registration,
            _open: open,
        })
    }
}

impl Drop for Netdev {
    fn drop(&mut self) {
        // Dropping the link's work sleeps, so no interrupt may have the last reference to it.
        self.listed = None;
        synchronize_rcu();
    }
}

impl ptp::Source for ClockRegister {
    fn read(&self) -> Result<u64> {
        self.cycles()
    }
}

fn register_clock(card: &Ethernet) -> Result<Option<ptp::Registration>> {
    let register = |source| {
        let clock = ptp::Clock::new(source, card.hw.clock_khz())?;
        let parent = card.hw.hca().card().function.device();
        ptp::Registration::new(clock, "mlx4 ptp", parent, this_module())
    };
    card.clock()?.map(register).transpose()
}

/// A card's interfaces. Dropping it unregisters them, and waits for every [`Handle`] to them.
#[derive(Default)]
pub(crate) struct Netdevs {
    // In teardown order.
    netdevs: KVec<Netdev>,
    clock: Option<ptp::Registration>,
}

impl Netdevs {
    /// Makes an interface for each Ethernet port. `devlink_port` finds a port by its number.
    pub(crate) fn start(
        hw: &Arc<Mlx4>,
        owners: &Arc<Owners>,
        devlink_port: impl Fn(u8) -> Option<devlink::Port>,
    ) -> Result<Self> {
        let mut this = Self::default();
        if !hw.has_ethernet_port() {
            return Ok(this);
        }
        let card = Ethernet::new(hw, owners)?;
        for (port, _) in hw.ports().filter(|(_, port)| port.is_ethernet()) {
            let card = card.clone();
            let netdev = Netdev::new(Wire { card, port }, devlink_port(port), &mut this.clock)?;
            this.netdevs.push(netdev, GFP_KERNEL)?;
        }
        Ok(this)
    }

    /// A reference to the interface of a port, if it has one.
    pub(crate) fn handle(&self, port: u8) -> Option<Handle> {
        let netdev = self.netdevs.iter().find(|netdev| netdev.number == port)?;
        Some(netdev.registration.handle())
    }
}
