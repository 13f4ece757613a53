// SPDX-License-Identifier: GPL-2.0

//! The InfiniBand device of an mlx5 card, as libmlx5 expects it. This file makes and registers it.
//!
//! On an InfiniBand port it has all the verbs. On an Ethernet port its only QPs are raw packet QPs
//! that send.

mod ah;
mod clock;
mod context;
mod counters;
mod cq;
mod device;
mod mad;
mod mr;
mod port;
mod qp;
mod qp_context;
mod qp_memory;
mod send;
mod srq;
mod umr;

use super::{events::DeviceEvents, ports::Ports, IbFamily};
use crate::{
    hw::mlx5::{Interrupts, Kind, Mlx5, Object},
    prelude::*,
    queue::{Owners, PortOwner},
    util::Listed,
};
use clock::ClockPage;
use core::fmt;
use port::{Node, PORT};

use qp_context::Placeholders;
use rdma::{
    attr::Guid,
    device::{Builder, Identity},
    name::Provider,
};
use rhca_uapi::mlx5 as abi;

static PROVIDER: Provider = Provider::new(c"mlx5_%d", abi::DRIVER_ID);

/// What the core calls.
pub(crate) struct Mlx5Device {
    node: Node,

    /// Orders changes to the port's capability mask.
    port_change: Pin<KBox<Mutex<()>>>,
    // In teardown order.
    /// `None` on Ethernet.
    placeholders: Option<Placeholders>,
    /// The port's set of queue counters, if the card has any.
    counter_set: Option<Object>,
    /// `None` if the rate of the clock is not known.
    clock: Option<ClockPage>,
    /// `None` on Ethernet, where no network device brings the port up.
    _owned_port: Option<Listed<dyn PortOwner>>,
    ports: Arc<Ports<Mlx5>>,
    owners: Arc<Owners>,
    events: Arc<DeviceEvents>,
    hw: Arc<Mlx5>,
}

impl Mlx5Device {
    fn new(hw: &Arc<Mlx5>, owners: &Arc<Owners>, events: &Arc<DeviceEvents>) -> Result<Self> {
        let (caps, is_infiniband) = (&hw.caps, hw.caps.is_infiniband());
        let limits = [port::limits(caps)];
        let ports = Ports::new(
            hw,
            &events.handle,
            &limits,
            &[],
            caps.general.log_max_message,
        )?;
        let own_port = || owners.ports.list(PORT.into(), ports.clone());
        let mut device = Self {
            node: Node::read(&ports)?,

            port_change: KBox::pin_init(new_mutex!(()), GFP_KERNEL)?,
            placeholders: None,
            counter_set: (caps.general.max_counter_sets > 0)
                .then(|| hw.alloc(Kind::CounterSet))
                .transpose()?,
            clock: (caps.general.clock_khz != 0)
                .then(|| ClockPage::new(hw))
                .transpose()?,
            _owned_port: is_infiniband.then(own_port).transpose()?,
            ports,
            owners: owners.clone(),
            events: events.clone(),
            hw: hw.clone(),
        };
        device.placeholders = is_infiniband
            .then(|| Placeholders::new(&device))
            .transpose()?;
        Ok(device)
    }

    /// What a QP's context names as its set of counters.
    fn counter_set_number(&self) -> u8 {
        self.counter_set.as_ref().map_or(0, |set| set.number as u8)
    }
}

impl IbFamily for Mlx5 {
    type Device = Mlx5Device;

    fn new_device(
        hw: &Arc<Self>,
        interrupts: &Interrupts,
        events: &Arc<DeviceEvents>,
        _: &[Option<kext::netdev::Handle>],
    ) -> Result<(Identity, Mlx5Device)> {
        let device = Mlx5Device::new(hw, &interrupts.owners, events)?;

        let identity = Identity {
            provider: &PROVIDER,
            abi_version: abi::VERSION,
            node_guid: Guid(device.node.guid),
            node_desc: device.description()?,
            ports: device.ports.count(),
            comp_vectors: device.owners.vectors.len().try_into()?,
            local_dma_lkey: 0,
        };
        Ok((identity, device))
    }

    fn install_verbs(&self, mut builder: Builder<Mlx5Device>) -> Builder<Mlx5Device> {
        let (general, is_infiniband) = (&self.caps.general, self.caps.is_infiniband());
        if is_infiniband || general.vport_counters {
            builder = builder.agents();
        }
        builder
            .counters(false, general.max_counter_sets > 0)
            .memory()
            .reregistration(true)
            .completion_queues(general.cq_moderation)
            .queue_pairs()
            .addresses()
            .shared_queues(is_infiniband)
            .xrc(is_infiniband && general.xrc)
            .fast_registration(is_infiniband && !general.fixed_entity_size)
            .windows(is_infiniband && general.memory_windows)
    }

    fn registered(&self, name: &dyn fmt::Display) -> Result {
        self.card()
            .info(format_args!("{name}: firmware {}", self.version));
        Ok(())
    }
}
