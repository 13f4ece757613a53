// SPDX-License-Identifier: GPL-2.0

//! Owns the way of a MAD to the port's agents: from MAD_IFC, or on mlx5 from the link.

use super::{ethernet::module, Transport};
use crate::{
    agent::{self, Performance},
    card::function::Function,
    packet::Packet,
    profile::Family,
};
use prm::{
    mad::{Class, MadHeader, Method, Smp, SubnetAttribute, MAD_SIZE},
    packet::{Grh, GSI_QKEY},
    qp::Service,
    Layout,
};

impl Transport {
    /// Answers a request to the performance agent in the host's place, and says whether the packet
    /// was one.
    ///
    /// On a card with `vport_counters`, `mlx5_ib` answers a Get without a MAD header. That serves
    /// only sysfs, so such firmware cannot be leaving those from the fabric to it.
    pub(super) fn consume_performance_mad(
        &mut self,
        function: &mut Function,
        number: u8,
        packet: &Packet,
    ) -> bool {
        let is_mad = packet.is_for(Service::UD)
            && (packet.bth.qpn, packet.deth.qkey) == (1, GSI_QKEY)
            && packet.payload.len() == MAD_SIZE;
        if !(function.profile.mlx5.hca_cap.vport_counters && is_mad)
            || MadHeader::decode(&packet.payload).class != Class::PERFORMANCE
        {
            return false;
        }
        let port = self.node.port(number);
        let index = (0..port.pkey_count()).find(|&index| port.admits(index, packet.bth.pkey));
        let Some(pkey) = index.map(|index| port.pkey(index)) else {
            return false;
        };
        let (lrh, vl) = (packet.lrh, port.vl(packet.lrh.sl));
        // The agent answers no response, which is for a manager on this host.
        let Some(mad) = self.answer_mad(function, number, &packet.payload, true) else {
            return false;
        };
        let mut reply = Packet::management(1, lrh.dlid, lrh.slid, &mad);
        (reply.lrh.sl, reply.lrh.vl) = (lrh.sl, vl);
        (reply.bth.qpn, reply.bth.pkey) = (packet.deth.source_qpn, pkey);
        reply.grh = packet.grh.map(|grh| Grh {
            sgid: grh.dgid,
            dgid: grh.sgid,
            ..grh
        });
        self.node.transmit(function, number, reply);
        true
    }

    /// The reply to a MAD for port `via`, unless it is dropped.
    pub fn answer_mad(
        &mut self,
        function: &mut Function,
        via: u8,
        request: &[u8],
        check_key: bool,
    ) -> Option<[u8; MAD_SIZE]> {
        let header = MadHeader::decode(request);
        if function.monitor.log_commands {
            log!("card{}:   in {header:x?}", function.monitor.index);
        }
        match header.class {
            _ if header.method == Method::TRAP_REPRESS => Some([0; MAD_SIZE]),
            Class::SUBNET | Class::SUBNET_DIRECTED
                if header.method == Method::SET && function.profile.mad_demux.is_secure_host() =>
            {
                None
            }
            Class::SUBNET
                if function.profile.family == Family::ConnectX
                    && header.method == Method::GET
                    && SubnetAttribute(header.attribute) == SubnetAttribute::MODULE_INFO =>
            {
                let port = self.node.card_port(via);
                let serial = port.cable.map(|_| port.link.guid(0));
                let limits = &function.profile.query_port[usize::from(via) - 1];
                Some(module::answer(limits, serial, &Smp::decode(request)).encode())
            }
            Class::SUBNET | Class::SUBNET_DIRECTED => {
                let reply = self.node.answer_smp(
                    function,
                    &mut self.events,
                    via,
                    &Smp::decode(request),
                    check_key,
                );
                reply.map(|smp| smp.encode())
            }
            Class::PERFORMANCE => {
                let agent = Performance {
                    capability_mask: function.profile.pma_capability_mask,
                    capability_mask2: function.profile.pma_capability_mask2,
                };
                agent.answer(request, |port| {
                    let port = if port == 0 { via } else { port };
                    Some(
                        &mut self
                            .node
                            .ports
                            .get_mut(usize::from(port) - 1)?
                            .link
                            .counters,
                    )
                })
            }
            _ => Some(agent::unsupported(header)),
        }
    }
}
