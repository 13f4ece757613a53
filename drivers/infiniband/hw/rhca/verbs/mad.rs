// SPDX-License-Identifier: GPL-2.0

//! Management datagrams for the firmware's agents.
//!
//! Unless the firmware has port management events, the driver watches what the subnet manager sets,
//! and raises the events for it.

use super::{port::Port, Verbs};
use crate::{
    cmd::commands::{Bytes, MadIfc},
    counters::cleared_reply,
};
use kernel::prelude::*;
use prm::{
    checked::Format,
    cmd::{cap, MadSource, Status, MAD_IFC_IGNORE_BKEY, MAD_IFC_IGNORE_MKEY},
    mad::{Class, MadHeader, MadStatus, Method, PortInfo, Smp, SubnetAttribute as Attribute},
    Layout,
};
use rdma::{
    event::PortEvent,
    mad::{Agents, Arrival, Outcome, Request},
};

/// Subnet management attributes from here on are vendors' own.
const VENDOR_ATTRIBUTES: u16 = 0xff00;

fn is_subnet(header: &MadHeader) -> bool {
    matches!(header.class, Class::SUBNET | Class::SUBNET_DIRECTED)
}

impl Verbs {
    fn is_for_firmware(&self, header: &MadHeader) -> bool {
        let method = matches!(header.method, Method::GET | Method::SET);
        if is_subnet(header) {
            (method || header.method == Method::TRAP_REPRESS)
                && Attribute(header.attribute) != Attribute::SM_INFO
                && (header.attribute < VENDOR_ATTRIBUTES || self.hca.family.has_agent(header))
        } else {
            let always = matches!(
                header.class,
                Class::PERFORMANCE | Class::VENDOR1 | Class::VENDOR2
            );
            method
                && (always
                    || header.class == Class::CONGESTION && self.hca.family.has_agent(header))
        }
    }

    fn source(&self, arrival: &Arrival) -> (MadSource, u16) {
        let source = MadSource {
            my_qpn: arrival.qpn,
            remote_qpn: arrival.source_qpn,
            sl: arrival.sl,
            grh_present: arrival.grh.is_some(),
            path_bits: arrival.path_bits,
            remote_lid: if self.hca.card.format() == Format::ConnectX {
                0
            } else {
                arrival.source_lid
            },
            pkey_index: arrival.pkey_index,
            grh: arrival.grh.unwrap_or([0; 40]),
        };
        (source, arrival.source_lid)
    }

    fn snoops(&self) -> bool {
        !self.hca.limits.has(cap::PORT_MANAGEMENT_EVENT)
    }

    /// Raises the events for a Set that succeeded. `before` is there if it set PortInfo.
    fn announce(&self, port: u8, set: &Smp, before: Option<PortInfo>) -> Result {
        let raise = |event, happened: bool| {
            if happened && self.snoops() {
                self.hca.card.listeners.device.port_event(port, event);
            }
        };
        let attribute = Attribute(set.header.attribute);
        raise(PortEvent::PkeyChange, attribute == Attribute::PKEY_TABLE);
        raise(PortEvent::GidChange, attribute == Attribute::GUID_INFO);
        if let Some(before) = before {
            let after = self.hca.port_info(port)?;
            raise(
                PortEvent::ClientReregister,
                PortInfo::decode(&set.data).client_reregister,
            );
            raise(
                PortEvent::LidChange,
                (after.lid, after.lmc) != (before.lid, before.lmc),
            );
            raise(PortEvent::GidChange, after.gid_prefix != before.gid_prefix);
            raise(
                PortEvent::SmChange,
                before.sm_lid != 0 && (after.sm_lid, after.sm_sl) != (before.sm_lid, before.sm_sl),
            );
        }
        if attribute == Attribute::SL_TO_VL && !self.hca.limits.has_sl_to_vl_events {
            self.hca.family.lanes_changed(&self.hca, port)?;
        }
        Ok(())
    }
}

impl Agents for Verbs {
    fn process_mad(&self, request: &Request) -> Result<Outcome> {
        let (hca, port, header) = (&self.hca, request.port, MadHeader::decode(&request.mad));
        hca.port(port)?;
        if let Some(reply) = cleared_reply(&hca.card, request) {
            return Ok(reply);
        }
        if header.method == Method::TRAP
            && request
                .arrival
                .as_ref()
                .is_some_and(|from| from.source_lid == 0)
        {
            return Ok(match hca.port_info(port)? {
                PortInfo { sm_lid: 0, .. } => Outcome::Consumed,
                info => Outcome::Forward {
                    lid: info.sm_lid,
                    sl: info.sm_sl,
                },
            });
        }
        if !self.is_for_firmware(&header) {
            return Ok(Outcome::Ignored);
        }

        let attribute = is_subnet(&header).then_some(Attribute(header.attribute));
        let is_set = attribute.is_some() && header.method == Method::SET;
        let before = (is_set && self.snoops() && attribute == Some(Attribute::PORT_INFO))
            .then(|| hca.port_info(port))
            .transpose()?;
        let command = MadIfc {
            port,
            mad: &request.mad,
            source: request.arrival.as_ref().map(|arrival| self.source(arrival)),
            ignore: (u8::from(request.ignore_mkey) * MAD_IFC_IGNORE_MKEY)
                | (u8::from(request.ignore_bkey) * MAD_IFC_IGNORE_BKEY),
        };
        let result = hca.card.try_run(&command);
        if is_set {
            // A Set that came in by one port can name the other.
            hca.ports.iter().for_each(Port::changed);
        }
        let mut mad = match result {
            Ok(Bytes(mad)) => mad,
            Err(failure) if failure.is(Status::BAD_PKT) => return Ok(Outcome::Ignored),
            Err(failure) => return Err(hca.card.report(failure)),
        };
        if header.method == Method::TRAP_REPRESS {
            return Ok(Outcome::Consumed);
        }

        let mut reply = Smp::decode(&mad);
        if reply.header.status == MadStatus::OK {
            if is_set {
                self.announce(port, &Smp::decode(&request.mad), before)?;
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
