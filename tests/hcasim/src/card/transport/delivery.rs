// SPDX-License-Identifier: GPL-2.0

//! Addresses a QP's packets, and finds the QPs that an arriving packet is for.

use super::{
    limits::port_number,
    qp::{Path, Qp},
    secure_host, Transport,
};
use crate::{
    card::function::Function,
    packet::{Operation, Packet, MULTICAST_QPN},
    profile::Profile,
};
use prm::{
    connectx::PROTOCOL_IB,
    event::EventType,
    mad::{PortState, PERMISSIVE_LID},
    packet::{Bth, Grh, Lrh},
    qp::{Migration, QpState, Service},
};

impl Transport {
    /// A packet from `qp` along `path`, with no extended headers or payload yet.
    pub(super) fn packet(
        &self,
        profile: &Profile,
        qp: &Qp,
        path: &Path,
        operation: Operation,
        psn: u32,
    ) -> Packet {
        let Ok(number) = port_number(profile, path.port.into()) else {
            return Packet::default();
        };
        let port = self.node.port(number);
        let slid = port.info.lid | u16::from(path.path_bits) & port.path_mask();
        let roce = self.node.roce_headers(qp, path);
        // Ethernet implies a GRH, and `mlx4_ib`'s address vectors do not ask for one.
        let grh = (path.grh || roce.is_some()).then(|| Grh {
            traffic_class: path.traffic_class,
            flow_label: path.flow_label,
            hop_limit: path.hop_limit,
            sgid: match roce {
                Some((gid, _)) => gid,
                None => port.gid(usize::from(path.gid_index) % port.guid_count()),
            },
            dgid: path.dgid,
            ..Default::default()
        });
        let bth = Bth {
            opcode: operation.opcode(qp.attributes.service),
            migrated: qp.attributes.migration == Migration::MIGRATED,
            pkey: port.pkey(path.pkey_index.into()),
            qpn: qp.attributes.remote_qpn,
            psn,
            ..Default::default()
        };
        let lrh = Lrh {
            vl: port.vl(path.sl),
            sl: path.sl,
            dlid: path.dlid,
            slid,
            ..Default::default()
        };
        Packet {
            lrh,
            roce: roce.map(|(_, roce)| roce),
            grh,
            bth,
            ..Default::default()
        }
    }

    /// Takes a packet from the link on a port.
    pub fn receive(&mut self, function: &mut Function, number: u8, packet: Packet) {
        if function.is_dead() {
            return;
        }
        let port = self.node.port_mut(number);
        port.counters.received(&packet);
        let for_us = port.has_lid(packet.lrh.dlid);
        let passes = match packet.is_smp() {
            true => for_us || packet.lrh.dlid == PERMISSIVE_LID,
            false => port.info.state >= PortState::ARMED && (for_us || packet.is_multicast()),
        };
        if passes {
            self.accept(function, number, packet);
            function.note_stray_dma(None);
        }
    }

    /// Gives a packet to the QPs that it is for.
    pub(super) fn accept(&mut self, function: &mut Function, port: u8, packet: Packet) {
        function.monitor.stats.packets.received += 1;
        let qpn = packet.bth.qpn;
        if packet.is_smp() != (qpn == 0)
            || secure_host::consume_smp(function, &mut self.node, &mut self.events, port, &packet)
        {
            return;
        }
        if packet.is_multicast() {
            let Some(grh) = packet.grh.filter(|_| qpn == MULTICAST_QPN) else {
                return;
            };
            let own = match packet.roce.zip(self.node.ethernet(port)) {
                Some((roce, port)) => port.has_mac(roce.link.smac),
                None => self.node.port(port).has_lid(packet.lrh.slid),
            };
            for member in self.groups.members(function, grh.dgid, PROTOCOL_IB) {
                if !(own && member.block_loopback && member.qpn == packet.deth.source_qpn) {
                    self.deliver(function, port, member.qpn, packet.clone());
                }
            }
        } else if packet
            .grh
            .is_none_or(|grh| packet.roce.is_some() || self.node.port(port).has_gid(grh.dgid))
            && !self.consume_performance_mad(function, port, &packet)
        {
            match self.special_qps.get(qpn as usize) {
                Some(&first) => self.deliver(function, port, first + u32::from(port) - 1, packet),
                None => self.deliver(function, port, qpn, packet),
            }
        }
    }

    pub(super) fn deliver(&mut self, function: &mut Function, port: u8, qpn: u32, packet: Packet) {
        let smp = packet.is_smp();
        let taken = self.with_qp(function, qpn, |transport, function, qp| {
            let ready = ![QpState::INIT, QpState::ERROR].contains(&qp.state);
            if qp.qpn != qpn
                || !ready
                || !qp.attributes.role.receives()
                || !packet.is_for(qp.attributes.service)
                || !transport.admit(function, port, qp, &packet)
            {
                return;
            }
            if let Some(roce) = packet.roce {
                let node = &mut transport.node;
                node.count_delivered(function, qp.attributes.counter_set, roce.frame_len);
            }
            match packet.operation() {
                Some(operation) if operation.is_response() => {
                    transport.take_response(function, qp, operation, &packet)
                }
                _ => transport.take_request(function, qp, packet),
            }
        });
        if smp && taken.is_none() {
            self.node.port_mut(port).counters.vl15_dropped += 1;
        }
    }

    /// Checks a packet's path and keys against a QP, and follows a request to migrate.
    fn admit(&mut self, function: &mut Function, number: u8, qp: &mut Qp, packet: &Packet) -> bool {
        let datagram = [Service::UD, Service::MLX].contains(&qp.attributes.service);
        match (qp.attributes.migration, packet.bth.migrated) {
            _ if datagram => {}
            (Migration::REARM, false) => qp.attributes.migration = Migration::ARMED,
            (Migration::ARMED, true)
                if (qp.attributes.alternate.port, qp.attributes.alternate.dlid)
                    == (number, packet.lrh.slid) =>
            {
                self.migrate(function, qp)
            }
            (Migration::ARMED, true) => {
                self.events
                    .raise_for(function, EventType::PATH_MIGRATION_FAILED, qp.qpn);
                return false;
            }
            _ => {}
        }
        // A connection keeps to its version of RoCE.
        let v2 = packet.roce.map(|roce| roce.ports.is_some());
        let other_version = !datagram && v2.is_some_and(|v2| v2 != qp.attributes.roce_v2);
        if qp.attributes.primary.port != number || other_version {
            return false;
        }
        if self.pkey_index(&function.profile, qp, packet).is_none() {
            let info = &mut self.node.port_mut(number).info;
            info.pkey_violations = info.pkey_violations.saturating_add(1);
            return false;
        }
        let qkey = if packet.bth.qpn == 1 {
            prm::packet::GSI_QKEY
        } else {
            qp.attributes.qkey
        };
        if datagram && !packet.is_smp() && packet.deth.qkey != qkey {
            let info = &mut self.node.port_mut(number).info;
            info.qkey_violations = info.qkey_violations.saturating_add(1);
            return false;
        }
        true
    }

    /// The entry of the P_Key table that admits a packet. QP0 takes any key, and QP1 any in the table.
    pub(super) fn pkey_index(&self, profile: &Profile, qp: &Qp, packet: &Packet) -> Option<usize> {
        let port = self
            .node
            .port(port_number(profile, qp.attributes.primary.port.into()).ok()?);
        let admits = |index: &usize| port.admits(*index, packet.bth.pkey);
        match packet.bth.qpn {
            0 => Some(0),
            1 => (0..port.pkey_count()).find(admits),
            _ => Some(qp.attributes.primary.pkey_index.into()).filter(admits),
        }
    }
}
