// SPDX-License-Identifier: GPL-2.0

//! The verbs: one implementation of each object, for all families.

pub(crate) mod ah;
pub(crate) mod cq;
pub(crate) mod device;
mod mad;
mod mcast;
pub(crate) mod modify;
pub(crate) mod mr;
pub(crate) mod poll;
pub(crate) mod port;
pub(crate) mod qp;
pub(crate) mod recv;
pub(crate) mod send;
pub(crate) mod srq;
mod user_mr;
pub(crate) mod work;

use crate::{
    cmd::{commands::ConfSpecialQp, Loan},
    eq::EqNumbers,
    hca::Hca,
};
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};
use prm::{
    checked::Format,
    cmd::cap,
    connectx::bmme,
    mad::{NodeInfo, SubnetAttribute},
    Layout,
};
use rdma::{
    attr::Guid,
    context::Udata,
    counters::Scope,
    device::{Builder, Identity, Link, NodeDesc, Registration},
    name::Place,
};

/// What the core calls.
pub(crate) struct Verbs {
    node: NodeInfo,
    eqs: EqNumbers,
    /// The node's description. The lock also orders changes to the ports' capability masks.
    description: Pin<KBox<Mutex<NodeDesc>>>,
    groups: mcast::Groups,
    _special_qps: KVec<Loan<ConfSpecialQp>>,
    hca: Arc<Hca>,
}

/// Readies the ports, and registers the device with the verbs that the card has.
pub(crate) fn register(
    hca: Arc<Hca>,
    eqs: EqNumbers,
    place: &mut Place,
) -> Result<Registration<Verbs>> {
    let special_qps = hca.family.special_qps(&hca)?;
    let ports = u8::try_from(hca.ports.len())?;
    (1..=ports).try_for_each(|port| hca.family.prepare_port(&hca, port))?;
    let node_desc = hca.query_agent(1, SubnetAttribute::NODE_DESCRIPTION, 0)?;
    let node = NodeInfo::decode(&hca.query_agent(1, SubnetAttribute::NODE_INFO, 0)?);

    let (name, provider, abi_version) = hca.family.provider();
    let identity = Identity {
        name,
        provider,
        abi_version,
        node_guid: Guid(node.node_guid),
        node_desc,
        link: Link::InfiniBand,
        ports,
        comp_vectors: eqs.completion.len().try_into()?,
        local_dma_lkey: hca.limits.reserved_lkey,
    };
    let verbs = Verbs {
        node,
        eqs,
        description: KBox::pin_init(new_mutex!(node_desc), GFP_KERNEL)?,
        groups: mcast::Groups::new(&hca)?,
        _special_qps: special_qps,
        hca: hca.clone(),
    };

    let (limits, connectx) = (&hca.limits, hca.card.format() == Format::ConnectX);
    let counts = |scope| !hca.family.counters(&hca, scope).is_empty();
    let module = kernel::module::this_module::<crate::DriverModule>();
    let device = Builder::new(
        module,
        hca.card.function.pci(),
        &identity,
        place,
        hca.card.listeners.device.clone(),
        verbs,
    )?
    .agents()
    .counters(counts(Scope::Device), counts(Scope::Port(1)))
    .memory()
    .addresses()
    .queue_pairs()
    .completion_queues(connectx)
    .shared_queues(limits.has(cap::SRQ))
    .xrc(connectx && limits.has(cap::XRC))
    .reregistration(connectx)
    .fast_registration(limits.has_memory(bmme::FAST_REGISTER))
    .windows(connectx && (limits.has(cap::MEMORY_WINDOW) || limits.has_memory(bmme::WINDOW_TYPE_2)))
    .register(place)?;
    hca.card.info(format_args!(
        "{}: firmware {}",
        device.name(),
        hca.firmware.version
    ));
    Ok(device)
}

/// Tells a process the number of its new object.
fn reply_number(data: Udata<'_>, number: u32) -> Result {
    data.reply::<rhca_uapi::NumberResp>(|reply| reply.mandatory(|r| &mut r.number, number))
}
