// SPDX-License-Identifier: GPL-2.0

//! Owns the way of RoCE packets between a ConnectX's QPs and its Ethernet port.

use super::{EthernetPort, Way};
use crate::{
    card::{
        function::Function,
        transport::{
            ports::Node,
            qp::{Path, Qp, Tagging},
            send_queue::Request,
            Transport,
        },
    },
    frame::{Header, Tag},
    packet::{Packet, Parts, Roce},
    stats::Rule,
};
use prm::{
    cmd::cap,
    connectx::{GID_ROCE_V2, PROTOCOL_IB},
    qp::Service,
    wqe::Syndrome,
};

impl EthernetPort {
    fn way_of(&self, header: &Header) -> Way {
        match header.is_multicast() {
            true => Way::Both,
            false if self.has_mac(header.dmac) => Way::Loop,
            false => Way::Link,
        }
    }
}

impl Node {
    /// The source GID and the headers of a packet from `qp` along `path`, if the port's tables have
    /// what the path names, and the port has its version turned on.
    pub(in crate::card::transport) fn roce_headers(
        &self,
        qp: &Qp,
        path: &Path,
    ) -> Option<([u8; 16], Roce)> {
        let (port, way) = (self.ethernet(path.port)?, path.roce?);
        let source = port.gids.get(path.gid_index)?;
        let v2 = match qp.attributes.service {
            Service::UD => source.version == GID_ROCE_V2,
            _ => qp.attributes.roce_v2,
        };
        let ports = match v2 {
            true => Some((qp.attributes.roce_entropy, self.roce_v2_port(port)?)),
            false => None,
        };
        let link = Header {
            dmac: way.dmac,
            smac: port.macs.get(way.smac_index)?,
            tag: match way.tagging {
                Tagging::None => None,
                Tagging::Index(index) => Some(Tag::new(path.sl >> 1, port.vlans.get(index)?)),
                Tagging::Given(tag) => Some(tag),
            },
            service: false,
        };
        let roce = Roce {
            link,
            ports,
            counter_set: qp.attributes.counter_set,
            ..Default::default()
        };
        Some((source.gid, roce))
    }

    /// v2 needs both SET_PORT's mode and CONFIG_DEV's UDP port.
    fn roce_v2_port(&self, port: &EthernetPort) -> Option<u16> {
        self.roce_v2_port.filter(|_| port.roce_v2)
    }

    /// Sends a sealed packet out of an Ethernet port, or back into it.
    pub(in crate::card::transport) fn transmit_roce(
        &mut self,
        function: &mut Function,
        number: u8,
        packet: &Packet,
    ) {
        let port = &mut self.card_port_mut(number).ethernet;
        let Some((roce, frame)) = packet.roce.zip(packet.to_frame()) else {
            return port.count_unsent();
        };
        let way = port.way_of(&roce.link);
        self.transmit_frame(function, number, roce.counter_set, frame, way);
    }
}

impl Transport {
    /// Sends a frame of QP1, whose headers software has built, and fills in its ICRC.
    pub(in crate::card::transport) fn send_built_frame(
        &mut self,
        function: &mut Function,
        qp: &Qp,
        request: &Request,
        mut frame: Vec<u8>,
    ) -> Result<(), Syndrome> {
        let (number, header) = (qp.attributes.primary.port, Header::of(&frame));
        let flaw = match Parts::find(&frame) {
            None => "its headers are not RoCE's",
            Some(parts) if parts.udp.is_some() != qp.attributes.roce_v2 => {
                "its RoCE version is not the QP's"
            }
            Some(_) if request.link.dmac != header.dmac => {
                "its control segment has another destination than its frame"
            }
            Some(parts) => {
                parts.fill_icrc(&mut frame);
                let way = match request.flags.force_loopback {
                    true => Way::Loop,
                    false => self.node.card_port_mut(number).ethernet.way_of(&header),
                };
                self.node
                    .transmit_frame(function, number, qp.attributes.counter_set, frame, way);
                return Ok(());
            }
        };
        let detail = format!("QP {:#x}, {}: {flaw}", qp.qpn, request.opcode);
        function.monitor.blame(Rule::Wqe, "", detail);
        Err(Syndrome::LOCAL_QP_OPERATION)
    }

    /// Gives a frame to the transport if it is RoCE for this port, and says whether it was.
    pub(super) fn consume_roce(
        &mut self,
        function: &mut Function,
        number: u8,
        header: &Header,
        frame: &[u8],
        looped: bool,
    ) -> bool {
        let offered = function.profile.dev_cap.flags & cap::ROCE != 0;
        let port = self
            .node
            .ethernet(number)
            .filter(|_| offered && !header.service);
        let Some((port, parts)) = port.zip(Parts::find(frame)) else {
            return false;
        };
        let udp_port = self.node.roce_v2_port(port);
        if (parts.udp).is_some_and(|udp| Some(udp.destination) != udp_port) {
            return false;
        }
        let dgid = parts.grh(frame).dgid;
        let is_for_us = match header.is_multicast() {
            true => looped || !self.groups.members(function, dgid, PROTOCOL_IB).is_empty(),
            false => port.has_mac(header.dmac) && port.has_gid(dgid, parts.udp.is_some()),
        };
        if !is_for_us {
            return false;
        }
        if !parts.icrc_holds(frame) {
            function.monitor.stats.packets.icrc_errors += 1;
        } else if let Some(packet) = parts.packet(frame) {
            self.accept(function, number, packet);
        }
        true
    }
}
