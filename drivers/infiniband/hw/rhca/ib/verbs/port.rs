// SPDX-License-Identifier: GPL-2.0

//! What the verbs must know of a family's ports, and the paths in a QP's context.

use crate::{
    ib::{
        ah::PATH_BITS_MASK,
        ports::{PortAgent, Ports},
    },
    icm::PortOps,
    prelude::*,
    queue::Address,
};
use kext::netdev::Handle;
use prm::{
    checked::PortLimits,
    mad::PortCountersExtended,
    qp::{AddressVector, Route},
};
use rdma::{
    ah::{AhAttr, GlobalRoute, Rate},
    attr::PortAttr,
    device::Protocol,
    qp_attr::AltPath,
};

/// The part of a family that addresses packets on its ports.
pub(crate) trait PortVerbs: PortOps + PortAgent {
    /// Whether the firmware has agents for congestion control, and for vendors' subnet attributes.
    const HAS_FURTHER_AGENTS: bool;

    /// Whether the mailbox of MAD_IFC has the sender's LID, as its modifier has.
    const MAILBOX_HAS_SOURCE_LID: bool;

    /// Reads what the family keeps of an InfiniBand port, before the device is registered.
    fn prepare_port(_ports: &Ports<Self>, _port: u8) {}

    /// What a port runs if it has a netdev.
    fn ethernet_protocol(&self) -> Protocol {
        Protocol::RawEthernet
    }

    /// The attributes of a port that has a netdev.
    fn ethernet_attributes(&self, _port: u8, _netdev: &Handle) -> Result<PortAttr> {
        Err(EOPNOTSUPP)
    }

    /// What the QPs on a port that has a netdev have sent and received.
    fn ethernet_traffic(&self, _port: u8) -> Result<PortCountersExtended> {
        Err(EOPNOTSUPP)
    }

    /// The driver has passed on a Set of the port's SL-to-VL table.
    fn sl_to_vl_was_set(_ports: &Ports<Self>, _port: u8) -> Result {
        Ok(())
    }

    /// The VL in the headers of QP1's packets for `sl`.
    fn gsi_vl(state: &Self::PortState, sl: u8) -> u8;

    /// The card's code for a static rate on `port`.
    fn encode_rate(ports: &Ports<Self>, port: u8, rate: Rate) -> u8;

    fn decode_rate(ports: &Ports<Self>, port: u8, code: u8) -> Rate;

    /// The `vector` of an `address`, whose `port` has these limits, as the family's WQEs have it.
    fn address(vector: AddressVector, address: &AhAttr, port: &PortLimits) -> Result<Address>;
}

/// What a QP's context says of `path`, other than its port and its SL.
pub(crate) fn route<F: PortVerbs>(ports: &Ports<F>, path: &AltPath) -> Result<Route> {
    let (address, global) = (&path.address, path.address.grh.unwrap_or_default());
    Ok(Route {
        pkey_index: path.pkey_index.try_into()?,
        ack_timeout: path.timeout,
        dlid: address.dlid,
        path_bits: address.path_bits & PATH_BITS_MASK,
        static_rate: F::encode_rate(ports, address.port, address.rate),
        grh: address.grh.is_some(),
        gid_index: global.sgid_index,
        hop_limit: global.hop_limit,
        traffic_class: global.traffic_class,
        flow_label: global.flow_label,
        dgid: global.dgid,
    })
}

/// What a query reports for a `route` in a QP's context. One that has no port has no address.
pub(crate) fn reported_path<F: PortVerbs>(
    ports: &Ports<F>,
    route: &Route,
    port: u8,
    sl: u8,
) -> AltPath {
    let address = ports.get(port).map(|known| AhAttr {
        port,
        dlid: route.dlid,
        sl,
        path_bits: route.path_bits,
        rate: F::decode_rate(ports, port, route.static_rate),
        grh: route.grh.then(|| GlobalRoute {
            dgid: route.dgid,
            // InfiniHost may count on from port 1's table into port 2's.
            sgid_index: route.gid_index & (known.limits.gids - 1) as u8,
            flow_label: route.flow_label,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
            ..Default::default()
        }),
        ethernet: None,
    });
    AltPath {
        address: address.unwrap_or_default(),
        pkey_index: route.pkey_index.into(),
        timeout: route.ack_timeout,
    }
}
