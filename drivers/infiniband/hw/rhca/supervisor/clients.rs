// SPDX-License-Identifier: GPL-2.0

//! The clients of a running card: the netdevs of its Ethernet ports, and its InfiniBand device.

use super::controls::PortTypes;
#[cfg(ethernet)]
use crate::{en::Netdevs, hw::vpi::PortType};
use crate::{
    hw::{vpi::MAX_PORTS, Family},
    ib::{Client, IbFamily},
    prelude::*,
};
use rdma::name::Place;

/// A family, with its clients.
pub(crate) trait Supervised: IbFamily {
    /// Makes the netdevs of a card's Ethernet ports. `devlink_port` finds a port by its number.
    #[cfg(ethernet)]
    fn start_netdevs(
        _: &Arc<Self>,
        _: &Self::Interrupts,
        _devlink_port: impl Fn(u8) -> Option<net::devlink::Port>,
    ) -> Result<Netdevs> {
        Ok(Netdevs::default())
    }
}

/// Checks, when it is dropped, that the clients have given all their objects back.
struct Census<F: Family> {
    /// The objects that the card had before its clients came.
    own_objects: u32,
    hw: Arc<F>,
}

impl<F: Family> Drop for Census<F> {
    fn drop(&mut self) {
        // The InfiniBand core destroys only the objects of processes, and the firmware cannot be shut
        // down around the others.
        if let left @ 1.. = self.hw.objects().saturating_sub(self.own_objects) {
            self.hw.engine().state.stop(format_args!(
                "the kernel's clients have left {left} of their objects behind"
            ));
        }
    }
}

pub(super) struct Clients<F: Supervised> {
    // In teardown order. The InfiniBand device holds the netdevs of its RoCE ports.
    /// `None` if the card has only Ethernet ports, and its firmware refused what the device needs.
    pub(super) ib: Option<Client<F>>,
    #[cfg(ethernet)]
    _netdevs: Netdevs,
    _census: Census<F>,
}

impl<F: Supervised> Clients<F> {
    pub(super) fn new(
        hw: &Arc<F>,
        interrupts: &F::Interrupts,
        #[cfg_attr(not(ethernet), expect(unused_variables))] types: Option<&PortTypes>,
        place: &mut Place,
    ) -> Result<Self> {
        let census = Census {
            own_objects: hw.objects(),
            hw: hw.clone(),
        };
        #[cfg(ethernet)]
        let netdevs = F::start_netdevs(hw, interrupts, |number| {
            let mut ports = types?.ports_that_run(PortType::Ethernet);
            ports.find_map(|(nth, port)| (nth == number).then(|| port.clone()))
        })?;
        #[cfg(ethernet)]
        let handles: [_; MAX_PORTS] = core::array::from_fn(|nth| netdevs.handle(nth as u8 + 1));
        #[cfg(not(ethernet))]
        let handles = [const { None::<kext::netdev::Handle> }; MAX_PORTS];
        let is_ethernet_only = handles.iter().filter(|handle| handle.is_some()).count()
            == hw.vpi().map_or(MAX_PORTS, |vpi| vpi.type_files().len());
        #[cfg_attr(not(ethernet), expect(unused_mut))]
        let mut ib = match Client::new(hw, interrupts, &handles, place) {
            // `mlx4_en` too outlives a failed `mlx4_ib`, and the owner may want no more.
            Err(error)
                if is_ethernet_only && error != ENOMEM && !hw.engine().state.is_stopped() =>
            {
                hw.engine()
                    .card()
                    .warn(format_args!("going on without an RDMA device"));
                None
            }
            result => Some(result?),
        };
        #[cfg(ethernet)]
        for (_, port) in types
            .iter()
            .flat_map(|types| types.ports_that_run(PortType::InfiniBand))
        {
            ib.as_mut().ok_or(ENODEV)?.show_in(port)?;
        }
        Ok(Self {
            ib,
            #[cfg(ethernet)]
            _netdevs: netdevs,
            _census: census,
        })
    }
}
