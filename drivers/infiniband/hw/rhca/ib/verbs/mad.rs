// SPDX-License-Identifier: GPL-2.0

//! Management datagrams (MADs) for the firmware's agents.
//!
//! Unless the firmware has port management events, the driver snoops on what the subnet manager sets,
//! and raises the events for it.

use super::{IbDevice, PortVerbs, Verbs};
use crate::{
    cmd::Bytes,
    ib::{
        counters::{answer, empty_reply, narrowed},
        ports::{is_for_firmware, Ports},
    },
    icm::commands::MadIfc,
    prelude::*,
};
use prm::{
    cmd::{cap, MadSource, Status, MAD_IFC_IGNORE_BKEY, MAD_IFC_IGNORE_MKEY},
    mad::{Class, MadHeader, MadStatus, Method, PortInfo, Smp, SubnetAttribute as Attribute},
    packet::Grh,
};
use rdma::{
    event::PortEvent,
    mad::{Agents, Arrival, Outcome, Request},
};

fn is_subnet(header: &MadHeader) -> bool {
    matches!(header.class, Class::SUBNET | Class::SUBNET_DIRECTED)
}

/// What MAD_IFC must be told of a MAD's sender.
fn source<F: PortVerbs>(arrival: &Arrival) -> (MadSource, u16) {
    let source = MadSource {
        my_qpn: arrival.qpn,
        remote_qpn: arrival.source_qpn,
        sl: arrival.sl,
        grh_present: arrival.grh.is_some(),
        path_bits: arrival.path_bits,
        remote_lid: u16::from(F::MAILBOX_HAS_SOURCE_LID) * arrival.source_lid,
        pkey_index: arrival.pkey_index,
        grh: arrival.grh.unwrap_or([0; Grh::SIZE]),
    };
    (source, arrival.source_lid)
}

/// Raises the events for a `set` that succeeded. `before` is there if it set PortInfo.
fn snoop<F: PortVerbs>(ports: &Ports<F>, port: u8, set: &Smp, before: Option<PortInfo>) -> Result {
    let raise = |event, happened| ports.raise(port, event, happened);
    let attribute = Attribute(set.header.attribute);
    raise(PortEvent::PkeyChange, attribute == Attribute::PKEY_TABLE);
    raise(PortEvent::GidChange, attribute == Attribute::GUID_INFO);
    if let Some(before) = before {
        let after = ports.port_info(port)?;
        let asks_to_reregister = PortInfo::decode(&set.data).client_reregister;
        let new_lid = (after.lid, after.lmc) != (before.lid, before.lmc);
        let new_manager = (after.sm_lid, after.sm_sl) != (before.sm_lid, before.sm_sl);
        raise(PortEvent::ClientReregister, asks_to_reregister);
        raise(PortEvent::LidChange, new_lid);
        raise(PortEvent::GidChange, after.gid_prefix != before.gid_prefix);
        raise(PortEvent::SmChange, before.sm_lid != 0 && new_manager);
    }
    Ok(())
}

impl<F: Verbs> Agents for IbDevice<F> {
    fn process_mad(&self, request: &Request) -> Result<Outcome> {
        let (hca, ports) = (self.hw.hca(), &*self.ports);
        let (port, header) = (request.port, MadHeader::decode(&request.mad));
        ports.get(port)?;
        if let Some(reply) = empty_reply(request).filter(|_| hca.state().is_stopped()) {
            return Ok(Outcome::Reply(reply));
        }
        if ports.has_netdev(port) {
            let traffic = || self.hw.ethernet_traffic(port);
            let answer = |reply| answer(reply, || traffic().map(narrowed), traffic);
            return empty_reply(request).map_or(Ok(Outcome::Ignored), answer);
        }
        let is_from_agent = matches!(request.arrival, Some(Arrival { source_lid: 0, .. }));
        if header.method == Method::TRAP && is_from_agent {
            return Ok(match ports.port_info(port)? {
                PortInfo { sm_lid: 0, .. } => Outcome::Consumed,
                info => Outcome::Forward {
                    lid: info.sm_lid,
                    sl: info.sm_sl,
                },
            });
        }
        if !is_for_firmware(&header, F::HAS_FURTHER_AGENTS) {
            return Ok(Outcome::Ignored);
        }

        let attribute = is_subnet(&header).then_some(Attribute(header.attribute));
        let is_set = attribute.is_some() && header.method == Method::SET;
        let is_snooped = is_set && !hca.limits.has(cap::PORT_MANAGEMENT_EVENT);
        let before = (is_snooped && attribute == Some(Attribute::PORT_INFO))
            .then(|| ports.port_info(port))
            .transpose()?;
        let result = hca.engine.try_run(&MadIfc {
            port,
            mad: &request.mad,
            source: request.arrival.as_ref().map(source::<F>),
            ignore: (u8::from(request.ignore_mkey) * MAD_IFC_IGNORE_MKEY)
                | (u8::from(request.ignore_bkey) * MAD_IFC_IGNORE_BKEY),
        });
        if is_set {
            // A Set that came in by one port can name the other.
            ports.invalidate();
        }
        let mut mad = match result {
            Ok(Bytes(mad)) => mad,
            Err(failure) if failure.is(Status::BAD_PKT) => return Ok(Outcome::Ignored),
            Err(failure) => return Err(hca.engine.report(failure)),
        };
        if header.method == Method::TRAP_REPRESS {
            return Ok(Outcome::Consumed);
        }

        let mut reply = Smp::decode(&mad);
        if reply.header.status == MadStatus::OK {
            if is_snooped {
                snoop(ports, port, &Smp::decode(&request.mad), before)?;
            }
            if is_set && attribute == Some(Attribute::SL_TO_VL) {
                F::sl_to_vl_was_set(ports, port)?;
            }
            if attribute == Some(Attribute::NODE_DESCRIPTION) {
                reply.data = *self.description.lock();
            }
        }
        reply.header.returning |= header.class == Class::SUBNET_DIRECTED;
        reply.encode_into(&mut mad);
        Ok(Outcome::Reply(mad))
    }
}
