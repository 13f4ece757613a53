// SPDX-License-Identifier: GPL-2.0

//! A passive host or router. It answers management packets, and counts and drops all others.

use super::Effects;
use crate::{
    agent::{self, Data, Performance, Port},
    packet::Packet,
    topology::Node,
};
use prm::{
    mad::{
        Class, MadHeader, MadStatus, Method, NodeInfo, PortState, Smp, SubnetAttribute,
        EXTENDED_SPEEDS, MAD_SIZE, PERMISSIVE_LID,
    },
    packet::{Grh, GSI_QKEY},
    qp::Service,
    Layout,
};

/// It maps SLs to VLs, and has a system image GUID.
const CAPABILITIES: u32 = (1 << 6) | (1 << 11);

pub struct Host {
    info: NodeInfo,
    description: Data,
    /// From port 1 on.
    ports: Vec<Port>,
}

impl Host {
    pub fn new(node: &Node, mut ports: Vec<Port>) -> Self {
        for Port { info, .. } in &mut ports {
            let extended = info.link_speed_ext_supported != 0;
            info.capability_mask = CAPABILITIES | if extended { EXTENDED_SPEEDS } else { 0 };
        }
        Self {
            info: super::node_info(node),
            description: agent::description(&node.description),
            ports,
        }
    }

    pub fn port(&mut self, number: u8) -> &mut Port {
        &mut self.ports[usize::from(number) - 1]
    }

    /// Takes a packet from the link on port `via`.
    pub fn receive(&mut self, via: u8, packet: &Packet, effects: &mut Effects) {
        self.port(via).counters.received(packet);
        if !packet.is_for(Service::UD) || packet.payload.len() != MAD_SIZE {
            return;
        }
        let reply = match (packet.is_smp(), packet.bth.qpn) {
            (true, 0) => self.answer_smp(via, packet, effects),
            (false, 1) => self.answer_gmp(via, packet),
            _ => None,
        };
        if let Some(reply) = reply {
            self.port(via).counters.sent(&reply);
            effects.packets.push((via, reply, true));
        }
    }

    fn answer_smp(&mut self, via: u8, packet: &Packet, effects: &mut Effects) -> Option<Packet> {
        let mut request = Smp::decode(&packet.payload);
        let (header, lrh) = (request.header, packet.lrh);
        let directed = header.class == Class::SUBNET_DIRECTED;
        let (slid, dlid) = if directed {
            // A host can only be the end of a route.
            if header.returning || header.hop_pointer != header.hop_count {
                return None;
            }
            *request.return_path.get_mut(usize::from(header.hop_count))? = via;
            (PERMISSIVE_LID, PERMISSIVE_LID)
        } else if header.class == Class::SUBNET && self.port(via).has_lid(lrh.dlid) {
            (lrh.dlid, lrh.slid)
        } else {
            return None;
        };
        let mut reply = agent::answer(
            self,
            |host| &mut host.port(via).info,
            &request,
            true,
            |host, attribute, set| host.attribute(attribute, header.modifier, via, set),
        )?;
        reply.header.returning = directed;
        let ports = (1..=u8::MAX).zip(&self.ports);
        let retrain = ports.filter_map(|(number, port)| port.retrain.then_some(number));
        effects.retrain.extend(retrain);
        Some(Packet::management(0, slid, dlid, &reply.encode()))
    }

    fn attribute(
        &mut self,
        attribute: SubnetAttribute,
        modifier: u32,
        via: u8,
        set: Option<&Data>,
    ) -> Result<Data, MadStatus> {
        match attribute {
            SubnetAttribute::NODE_DESCRIPTION if set.is_none() => Ok(self.description),
            SubnetAttribute::NODE_INFO if set.is_none() => {
                let info = NodeInfo {
                    port_guid: self.port(via).guid(0),
                    local_port: via,
                    ..self.info
                };
                Ok(info.encode())
            }
            _ => {
                let (port, index) =
                    agent::adapter_target(attribute, modifier, via, self.info.num_ports)?;
                self.port(port).attribute(attribute, index, via, set)
            }
        }
    }

    /// Answers the performance class. Any other gets the status that Linux gives without an agent.
    fn answer_gmp(&mut self, via: u8, packet: &Packet) -> Option<Packet> {
        let (port, lrh) = (self.port(via), packet.lrh);
        let is_active = port.info.state == PortState::ACTIVE;
        if !is_active || !port.has_lid(lrh.dlid) || packet.deth.qkey != GSI_QKEY {
            return None;
        }
        let Some(index) = (0..port.pkey_count()).find(|&i| port.admits(i, packet.bth.pkey)) else {
            port.info.pkey_violations = port.info.pkey_violations.saturating_add(1);
            return None;
        };
        let (pkey, vl) = (port.pkey(index), port.vl(lrh.sl));
        let header = MadHeader::decode(&packet.payload);
        let mad = if header.class == Class::PERFORMANCE {
            Performance::PLAIN.answer(&packet.payload, |port| {
                let port = if port == 0 { via } else { port };
                Some(&mut self.ports.get_mut(usize::from(port) - 1)?.counters)
            })?
        } else if [Method::GET, Method::SET].contains(&header.method) {
            agent::unsupported(header)
        } else {
            return None;
        };
        let mut reply = Packet::management(1, lrh.dlid, lrh.slid, &mad);
        (reply.lrh.sl, reply.lrh.vl) = (lrh.sl, vl);
        (reply.bth.qpn, reply.bth.pkey) = (packet.deth.source_qpn, pkey);
        reply.grh = packet.grh.map(|grh| Grh {
            sgid: grh.dgid,
            dgid: grh.sgid,
            ..grh
        });
        reply.seal();
        Some(reply)
    }
}
