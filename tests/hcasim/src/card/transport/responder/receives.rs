// SPDX-License-Identifier: GPL-2.0

//! The receive WQE that a QP has in hand: taking it, filling it and completing it.

use super::{Refusal, Target};
use crate::{
    card::{
        function::{tables::Tables, Function},
        transport::{
            cq::Completion,
            limits::{self, port_number},
            qp::Qp,
            scatter, Transport,
        },
    },
    memory::Denied,
    packet::{Extra, Operation, Packet},
};
use prm::{qp::Service, wqe::Syndrome};

impl Transport {
    pub(in crate::card::transport) fn own_target(qp: &Qp) -> Target {
        Target {
            owner: qp.owner(),
            srqn: qp.attributes.srqn,
            cqn: qp.attributes.receive_cqn,
        }
    }

    pub(in crate::card::transport) fn target(
        &self,
        qp: &Qp,
        packet: &Packet,
    ) -> Result<Target, Refusal> {
        let mut target = Self::own_target(qp);
        if qp.attributes.service == Service::XRC {
            target.srqn = Some(packet.xrc_srq);
            let srq = self
                .srqs
                .queues
                .get(&packet.xrc_srq)
                .filter(|srq| srq.xrcd == qp.attributes.xrcd && srq.cqn != 0);
            let srq = srq.ok_or(Refusal::Access)?;
            (target.owner.pd, target.cqn) = (srq.pd, srq.cqn);
        }
        Ok(target)
    }

    /// Makes sure that the QP has a receive WQE in hand.
    pub(in crate::card::transport) fn claim_receive(
        &mut self,
        function: &mut Function,
        qp: &mut Qp,
        mut target: Target,
    ) -> Result<(), Refusal> {
        if qp.responder.receive.is_none() {
            let taken = match (target.srqn, &mut qp.receives) {
                (Some(srqn), _) => {
                    target.owner.pd = self.srqs.queues.get(&srqn).ok_or(Refusal::Broken)?.pd;
                    self.srqs.take_wqe(function, &mut self.events, srqn)
                }
                (None, Some(queue)) => queue.take(&function.tables),
                (None, None) => Ok(None),
            };
            let taken = taken.map_err(|Denied| Refusal::Broken)?;
            let mut receive = taken.ok_or(Refusal::NotReady)?;
            self.kernel_queues
                .check_receive_wqe(&mut function.monitor, qp, &receive);
            receive
                .scatter
                .truncate(limits::max_scatter(&function.profile));
            qp.responder.receive = Some((receive, target));
        }
        Ok(())
    }

    /// Writes to the receive WQE in hand.
    pub(in crate::card::transport) fn fill_receive(
        &self,
        tables: &Tables,
        qp: &Qp,
        offset: u64,
        data: &[u8],
    ) -> Result<(), Refusal> {
        let (receive, target) = qp.responder.receive.as_ref().ok_or(Refusal::Invalid)?;
        scatter(tables, target.owner, &receive.scatter, offset, data).map_err(Refusal::Receive)
    }

    pub(in crate::card::transport) fn end_receive(
        &mut self,
        function: &mut Function,
        qp: &mut Qp,
        mut completion: Completion,
    ) {
        if let Some((receive, target)) = qp.responder.receive.take() {
            if qp.attributes.service == Service::XRC {
                completion.remote_qpn = target.srqn.unwrap_or(0);
            }
            self.report(
                function,
                qp,
                target.cqn,
                Completion {
                    wqe: receive.id,
                    srqn: target.srqn,
                    ..completion
                },
            );
        }
    }

    pub(in crate::card::transport) fn abort_receive(
        &mut self,
        function: &mut Function,
        qp: &mut Qp,
        syndrome: Syndrome,
    ) {
        self.end_receive(
            function,
            qp,
            Completion {
                error: Some(syndrome),
                ..Default::default()
            },
        );
    }

    /// Completes the receive WQE in hand, with the message that `packet` ends.
    pub(in crate::card::transport) fn finish_receive(
        &mut self,
        function: &mut Function,
        qp: &mut Qp,
        packet: &Packet,
        len: u64,
        checksum_ok: bool,
    ) {
        let extra = matches!(packet.operation(), Some(Operation::Send(_, extra) | Operation::Write(_, extra)) if extra != Extra::None);
        let datagram = packet.is_for(Service::UD);
        let completion = Completion {
            opcode: packet.bth.opcode,
            byte_count: len as u32,
            solicited: packet.bth.solicited,
            immediate: extra.then_some(packet.immediate),
            pkey_index: self.pkey_index(&function.profile, qp, packet).unwrap_or(0) as u16,
            remote_qpn: if datagram {
                packet.deth.source_qpn
            } else {
                qp.attributes.remote_qpn
            },
            remote_lid: packet.lrh.slid,
            sl: packet.lrh.sl,
            path_bits: port_number(&function.profile, qp.attributes.primary.port.into())
                .map_or(0, |port| {
                    (packet.lrh.dlid & self.node.port(port).path_mask()) as u8
                }),
            grh: datagram && packet.grh.is_some(),
            checksum_ok,
            tag: packet.roce.and_then(|roce| roce.link.tag),
            smac: packet.roce.map(|roce| roce.link.smac),
            pkey: if packet.bth.qpn == 1 {
                packet.bth.pkey
            } else {
                0
            },
            ..Default::default()
        };
        self.end_receive(function, qp, completion);
    }
}
