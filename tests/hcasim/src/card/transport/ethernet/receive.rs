// SPDX-License-Identifier: GPL-2.0

//! Owns the way of a frame from a ConnectX's port to a ring: filters, steering, and what its CQE
//! says of it.

use super::rss;
use crate::{
    card::{
        function::Function,
        transport::{
            cq::{Completion, FrameReport},
            qp::{Qp, Role},
            responder::Refusal,
            Transport,
        },
    },
    frame::{self, Header, ADDRESSES},
    ip::Layer,
};
use prm::{
    connectx::{bmme, SteeringKey, PROTOCOL_ETHERNET},
    packet::VlanHeader,
    qp::QpState,
    Layout,
};

/// A frame, and what the card's parser has found in it.
struct Parsed<'a> {
    bytes: &'a [u8],
    header: Header,
    layer: Option<Layer>,
}

impl Transport {
    /// Takes a frame from the link on a port.
    pub fn receive_frame(&mut self, function: &mut Function, number: u8, frame: &[u8]) {
        let (port, header) = (self.node.card_port_mut(number), Header::of(frame));
        if port.ethernet_up
            && !function.is_dead()
            && port.ethernet.count_received(&header, frame.len())
        {
            self.accept_frame(function, number, frame, false);
            function.note_stray_dma(None);
        }
    }

    /// Gives a frame to the QPs that it is for. The port itself may have sent it.
    pub(in crate::card::transport) fn accept_frame(
        &mut self,
        function: &mut Function,
        number: u8,
        bytes: &[u8],
        looped: bool,
    ) {
        let mut header = Header::of(bytes);
        if self.consume_roce(function, number, &header, bytes, looped) {
            return;
        }
        if header.service && function.profile.dev_cap.bmme_flags & bmme::SKIP_OUTER_VLAN != 0 {
            header.tag = None;
        }
        function.monitor.stats.packets.received += 1;
        let frame = Parsed {
            bytes,
            header,
            layer: Layer::in_frame(bytes),
        };
        for qpn in self.steer(function, number, &header) {
            let spread = self.with_qp(function, qpn, |_, _, qp| {
                let context = qp.rss.as_ref().filter(|_| takes_frames(qp, qpn, number))?;
                Some(rss::spread(context, bytes, frame.layer.as_ref()))
            });
            let (qpn, hash) = spread.flatten().unwrap_or((qpn, 0));
            self.with_qp(function, qpn, |transport, function, qp| {
                if takes_frames(qp, qpn, number) {
                    transport.deliver_frame(function, qp, &frame, hash);
                }
            });
        }
    }

    /// The QPs that a port's filters and steering give a frame to.
    fn steer(&self, function: &Function, number: u8, header: &Header) -> Vec<u32> {
        let Some(port) = self
            .node
            .ethernet(number)
            .filter(|port| port.admits(header))
        else {
            return Vec::new();
        };
        let unicast = !header.is_multicast();
        if function.tables.placement.b0_steering {
            let key = SteeringKey {
                port: number,
                unicast,
                mac: header.dmac,
            };
            let members = self
                .groups
                .members(function, key.encode(), PROTOCOL_ETHERNET);
            return match (members.is_empty(), unicast) {
                (false, _) => members.iter().map(|member| member.qpn).collect(),
                (true, true) => port.default_unicast.clone(),
                (true, false) => port.default_multicast.clone(),
            };
        }
        let qpn = port.rqp_calc.and_then(|calc| {
            if !unicast {
                let wanted = calc.multicast_default || calc.multicast_direct;
                return wanted.then_some(calc.multicast_qpn);
            }
            let index = port.mac_index(header.dmac).map(u32::from);
            let index = index.filter(|index| index.checked_shr(calc.log_macs.into()) == Some(0));
            let own = index.map(|index| calc.base_qpn + index);
            own.or(calc.promiscuous.then_some(calc.promiscuous_qpn))
        });
        Vec::from_iter(qpn)
    }

    fn deliver_frame(&mut self, function: &mut Function, qp: &mut Qp, frame: &Parsed, hash: u32) {
        match self.place_frame(function, qp, frame, hash) {
            Ok(()) => {}
            Err(Refusal::NotReady) => {
                function.monitor.stats.packets.no_buffer += 1;
                let port = self.node.card_port_mut(qp.attributes.primary.port);
                let count = &mut port.ethernet.statistics.rx_overflows;
                *count = count.wrapping_add(1);
            }
            Err(refusal) => self.refuse(function, qp, 0, refusal),
        }
    }

    fn place_frame(
        &mut self,
        function: &mut Function,
        qp: &mut Qp,
        frame: &Parsed,
        hash: u32,
    ) -> Result<(), Refusal> {
        self.claim_receive(function, qp, Self::own_target(qp))?;
        let (bytes, tag) = (frame.bytes, frame.header.tag);
        let (start, rest) = match tag.is_some() && !qp.attributes.keep_vlan {
            true => (&bytes[..ADDRESSES], &bytes[ADDRESSES + VlanHeader::SIZE..]),
            false => (bytes, &[][..]),
        };
        let fcs = qp.attributes.keep_fcs.then(|| frame::fcs(bytes));
        let mut len = 0;
        for part in [start, rest, fcs.as_slice().as_flattened()] {
            self.fill_receive(&function.tables, qp, len as u64, part)?;
            len += part.len();
        }
        self.node
            .count_delivered(function, qp.attributes.counter_set, bytes.len());

        let mut byte_count = len as u32;
        if let Some(wrong) = function.faults.bad_length.take() {
            function.monitor.count_fault("a wrong length", qp.qpn);
            byte_count = wrong;
        }
        let layer = frame.layer.as_ref();
        let completion = Completion {
            byte_count,
            tag,
            service_tag: frame.header.service,
            immediate: Some(hash),
            frame: layer.map(|layer| FrameReport {
                ipv4: layer.is_ipv4(),
                options: layer.has_options(),
                fragment: layer.is_fragment(bytes),
                protocol: layer.protocol(),
                ip_ok: layer.protocol().is_some() && layer.ip_checksum_holds(bytes),
            }),
            checksum_ok: layer
                .is_some_and(|layer| layer.checksums_hold(&bytes[..layer.packet_end(bytes)])),
            ..Default::default()
        };
        self.end_receive(function, qp, completion);
        Ok(())
    }
}

/// Whether `qp` is the ring `qpn` of a port, and is ready to receive.
fn takes_frames(qp: &Qp, qpn: u32, port: u8) -> bool {
    matches!(qp.attributes.role, Role::Ring { .. })
        && (qp.qpn, qp.attributes.primary.port) == (qpn, port)
        && ![QpState::INIT, QpState::ERROR].contains(&qp.state)
}
