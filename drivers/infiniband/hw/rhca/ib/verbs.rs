// SPDX-License-Identifier: GPL-2.0

//! [`IbDevice`], the InfiniBand device of InfiniHost and ConnectX, and its registration.
//!
//! Each module here implements one group of verbs, and has a trait for the part that a family supplies.

pub(super) mod ah;
pub(super) mod cq;
pub(super) mod device;
pub(super) mod gsi;
mod mad;
pub(super) mod mr;

pub(super) mod port;
pub(super) mod qp;
pub(super) mod send;
pub(super) mod srq;

pub(crate) use cq::CqVerbs;
pub(crate) use device::{uar_page, DeviceVerbs, User, UserQueue};
pub(crate) use gsi::MadHeaders;
pub(crate) use mr::{Mr, MrVerbs};
pub(crate) use port::{reported_path, route, PortVerbs};
pub(crate) use qp::{QpContextVerbs, QpRequest, QpVerbs, UserQp};
pub(crate) use send::{datagram_segment, SendRequest, SendVerbs};
pub(crate) use srq::SrqVerbs;

use super::{
    completion::PolledCqe,
    datapath::{DataPath, WorkQueues},
    events::DeviceEvents,
    ports::Ports,
    reply_number, IbFamily,
};
use crate::{
    hw::Family,
    icm::{CqOps, EqOps, Interrupts, MgmOps, QpOps, SrqOps},
    prelude::*,
    queue::{ring::Place, ArmRequest, Doorbells, Entry, Owners, PortOwner},
    util::Listed,
};
use core::fmt::Display;
use kext::netdev::Handle;
use prm::{
    cmd::cap,
    mad::{NodeInfo, SubnetAttribute},
};
use rdma::{
    attr::Guid,
    cq::Completion,
    device::{Builder, Identity, NodeDesc},
};

/// A family whose device is an [`IbDevice`].
pub(crate) trait Verbs:
    Family<Interrupts = Interrupts<Self>>
    + EqOps
    + MgmOps
    + cq::CqVerbs
    + srq::SrqVerbs
    + qp::QpVerbs
    + send::SendVerbs
{
    /// Installs the verbs that only this family has, as far as this card has them.
    fn install_extras(&self, builder: Builder<IbDevice<Self>>) -> Builder<IbDevice<Self>> {
        builder
    }

    fn after_registration(&self) -> Result {
        Ok(())
    }
}

impl<F: Verbs> DataPath for F {
    type Cqes = F::OwnerBit;
    type CqRecords = <F as CqOps>::CqRecords;
    type Sq = <F as QpOps>::Sq;
    type Rq = <F as QpOps>::Rq;
    type SrqQueue = <F as SrqOps>::SrqQueue;
    type SendState = gsi::SpecialQp;

    #[inline(always)]
    fn parse_cqe(cqe: &Entry) -> PolledCqe {
        <F as CqVerbs>::parse_cqe(cqe)
    }

    #[inline(always)]
    fn sent(cqe: &Entry, _: &WorkQueues<Self>) -> Completion {
        <F as CqVerbs>::sent(cqe)
    }

    #[inline(always)]
    fn received(cqe: &Entry) -> Completion {
        <F as CqVerbs>::received(cqe)
    }

    #[inline(always)]
    fn amend_receive(
        place: &Place<'_, Self::Cqes>,
        queues: &WorkQueues<Self>,
        entry: rdma::cq::Entry<'_>,
    ) {
        if F::HAS_ROCE && queues.on_ethernet.read_once() {
            F::add_ethernet_source(&place.read(), entry);
        }
    }

    #[inline(always)]
    fn doorbells(&self) -> &Doorbells {
        &self.hca().doorbells
    }

    fn flush_next_wqe(cqe: &mut Entry, queue: &Buffer, offset: usize) -> Result<bool> {
        <F as CqVerbs>::flush_next_wqe(cqe, queue, offset)
    }

    #[inline(always)]
    fn update_cq(&self, cqn: u32, records: &Self::CqRecords, consumer: u32, freed: u32) -> Result {
        CqOps::update_cq(self, cqn, records, consumer, freed)
    }

    #[inline(always)]
    fn arm_cq(&self, cqn: u32, records: &Self::CqRecords, request: ArmRequest) -> Result<bool> {
        CqOps::arm_cq(self, cqn, records, request)
    }
}

/// What the core calls.
pub(crate) struct IbDevice<F: Verbs> {
    node: NodeInfo,
    /// The node's description. The lock also orders changes to the ports' capability masks.
    description: Pin<KBox<Mutex<NodeDesc>>>,
    _owned_ports: KVec<Listed<dyn PortOwner>>,
    ports: Arc<Ports<F>>,
    owners: Arc<Owners>,
    events: Arc<DeviceEvents>,
    pub(super) hw: Arc<F>,
}

impl<F: Verbs> IbDevice<F> {
    /// Takes the ports, and readies those that run InfiniBand.
    fn new(
        hw: &Arc<F>,
        owners: &Arc<Owners>,
        events: &Arc<DeviceEvents>,
        netdevs: &[Option<Handle>],
    ) -> Result<Self> {
        let (hca, mut owned_ports) = (hw.hca(), KVec::new());
        let ports = Ports::new(
            hw,
            &events.handle,
            &hca.ports,
            netdevs,
            hca.limits.log_max_message,
        )?;
        for port in 1..=ports.count() {
            let is_ethernet = ports.has_netdev(port);
            let registry = if is_ethernet {
                &owners.roce_ports
            } else {
                &owners.ports
            };
            owned_ports.push(registry.list(port.into(), ports.clone())?, GFP_KERNEL)?;
            if !is_ethernet {
                F::prepare_port(&ports, port);
            }
        }
        let description = ports.query(1, SubnetAttribute::NODE_DESCRIPTION, 0)?;
        Ok(Self {
            node: NodeInfo::decode(&ports.query(1, SubnetAttribute::NODE_INFO, 0)?),
            description: KBox::pin_init(new_mutex!(description), GFP_KERNEL)?,
            _owned_ports: owned_ports,
            ports,
            owners: owners.clone(),
            events: events.clone(),
            hw: hw.clone(),
        })
    }
}

impl<F: Verbs> IbFamily for F {
    type Device = IbDevice<F>;

    fn new_device(
        hw: &Arc<F>,
        interrupts: &Interrupts<F>,
        events: &Arc<DeviceEvents>,
        netdevs: &[Option<Handle>],
    ) -> Result<(Identity, IbDevice<F>)> {
        let device = IbDevice::new(hw, interrupts.owners(), events, netdevs)?;
        let identity = Identity {
            provider: F::provider(),
            abi_version: hw.abi_version(),
            node_guid: Guid(device.node.node_guid),
            node_desc: *device.description.lock(),
            ports: device.ports.count(),
            comp_vectors: device.owners.vectors.len().try_into()?,
            local_dma_lkey: hw.local_dma_lkey(),
        };
        Ok((identity, device))
    }

    fn install_verbs(&self, builder: Builder<IbDevice<F>>) -> Builder<IbDevice<F>> {
        let builder = builder.agents().memory().addresses().queue_pairs();
        let builder = builder.completion_queues(F::HAS_CQ_MODERATION);
        self.install_extras(builder.shared_queues(self.hca().limits.has(cap::SRQ)))
    }

    fn registered(&self, name: &dyn Display) -> Result {
        self.after_registration()?;
        let (card, version) = (self.hca().card(), self.hca().firmware.version);
        card.info(format_args!("{name}: firmware {version}"));
        Ok(())
    }
}
