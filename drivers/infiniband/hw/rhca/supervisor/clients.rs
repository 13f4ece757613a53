// SPDX-License-Identifier: GPL-2.0

//! The clients of a running card: the netdevs of its Ethernet ports, and its InfiniBand device.

use super::controls::PortTypes;
use crate::{
    hw::{vpi::MAX_PORTS, Family},
    ib::{Client, IbFamily},
    prelude::*,
};
use rdma::name::Place;

/// A family, with its clients.
pub(crate) trait Supervised: IbFamily {}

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
    pub(super) ib: Client<F>,
    _census: Census<F>,
}

impl<F: Supervised> Clients<F> {
    pub(super) fn new(
        hw: &Arc<F>,
        interrupts: &F::Interrupts,
        types: Option<&PortTypes>,
        place: &mut Place,
    ) -> Result<Self> {
        let census = Census {
            own_objects: hw.objects(),
            hw: hw.clone(),
        };
        let handles = [const { None }; MAX_PORTS];
        #[cfg_attr(not(ethernet), expect(unused_mut))]
        let mut ib = Client::new(hw, interrupts, &handles, place)?;
        #[cfg(ethernet)]
        for (_, port) in types
            .iter()
            .flat_map(|types| types.ports_that_run(crate::hw::vpi::PortType::InfiniBand))
        {
            ib.show_in(port)?;
        }
        Ok(Self {
            ib,
            _census: census,
        })
    }
}
