// SPDX-License-Identifier: GPL-2.0

//! The InfiniBand device: a client of a running card, which serves the kernel's InfiniBand core.
//!
//! [`verbs`] is the device of the families whose objects the driver numbers. [`mthca`] and [`mlx4`]
//! supply their parts of it, and [`mlx5`] has a device of its own. The other modules are libraries.

mod ah;
mod completion;
mod counters;
mod datapath;
mod events;
mod flush;
mod mlx4;
mod mlx5;
mod mthca;
mod pinned;
mod ports;
mod qp_state;
mod record_pages;
mod verbs;

use crate::{hw::Family, pci::StopListener, prelude::*, util::Listed};
use core::fmt::Display;
use events::DeviceEvents;
use kext::netdev::Handle;
use rdma::{
    context::Udata,
    device::{Builder, Driver, Identity, Registration},
    name::Place,
};

/// A family that has an InfiniBand device.
pub(crate) trait IbFamily: Family {
    type Device: Driver;

    /// Makes the device of a running card. `netdevs` has that of each Ethernet port, from port 1 on.
    fn new_device(
        hw: &Arc<Self>,
        interrupts: &Self::Interrupts,
        events: &Arc<DeviceEvents>,
        netdevs: &[Option<Handle>],
    ) -> Result<(Identity, Self::Device)>;

    /// Installs the verbs that the card has.
    fn install_verbs(&self, builder: Builder<Self::Device>) -> Builder<Self::Device>;

    /// Does what is left once the device has been registered as `name`, and logs that.
    fn registered(&self, name: &dyn Display) -> Result;
}

/// What must be done once the device has been unregistered, or could not be registered.
struct Aftercare {
    events: Arc<DeviceEvents>,
    _listening: Listed<dyn StopListener>,
}

impl Drop for Aftercare {
    fn drop(&mut self) {
        // The owner of a CQ that is left may be unloaded at any time.
        self.events.flusher.disable();
    }
}

/// A registered device. Dropping it makes all its users leave, for which they need commands and
/// interrupts, or else a reset.
pub(crate) struct Client<F: IbFamily> {
    // In teardown order.
    device: Registration<F::Device>,
    aftercare: Aftercare,
}

impl<F: IbFamily> Client<F> {
    pub(crate) fn new(
        hw: &Arc<F>,
        interrupts: &F::Interrupts,
        netdevs: &[Option<Handle>],
        place: &mut Place,
    ) -> Result<Self> {
        let state = &hw.engine().state;
        let events = DeviceEvents::new(state)?;
        let aftercare = Aftercare {
            _listening: state.listen(events.clone())?,
            events,
        };
        let (identity, device) = F::new_device(hw, interrupts, &aftercare.events, netdevs)?;
        let (pci, handle) = (state.card.function.pci(), aftercare.events.handle.clone());
        let mut builder =
            Builder::new(crate::this_module(), pci, &identity, place, handle, device)?;
        for (port, netdev) in (1..=identity.ports).zip(netdevs) {
            if let Some(netdev) = netdev {
                builder = builder.netdev(port, netdev)?;
            }
        }
        let device = hw.install_verbs(builder).register(place)?;
        hw.registered(&device.name())?;
        Ok(Self { device, aftercare })
    }

    /// Has devlink show `port` as an InfiniBand port of this device.
    #[cfg(ethernet)]
    pub(crate) fn show_in(&mut self, port: &net::devlink::Port) -> Result {
        self.device.show_in(port)
    }

    /// Readies the device's users for its removal, and notes in `place` where they found it.
    pub(crate) fn prepare_removal(&self, place: &mut Place) {
        self.aftercare.events.flusher.await_flush();
        self.device.note_place(place);
    }
}

/// Tells a process the number of its new object.
fn reply_number(data: Udata<'_>, number: u32) -> Result {
    data.reply::<rhca_uapi::NumberResp>(|reply| reply.mandatory(|r| &mut r.number, number))
}
