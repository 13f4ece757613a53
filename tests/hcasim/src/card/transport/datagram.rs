// SPDX-License-Identifier: GPL-2.0

//! Owns the sending and receiving of datagrams, on UD QPs and on the special QPs, whose packets
//! software builds.

use super::{
    gather,
    limits::port_number,
    offload,
    qp::{Qp, Role},
    responder::Refusal,
    send_queue::Request,
    Transport,
};
use crate::{
    card::function::Function,
    packet::{Extra, Operation, Packet, Position, DEFAULT_PKEY, MANAGEMENT_VL},
};
use prm::{
    mad::PERMISSIVE_LID,
    packet::{Deth, Grh},
    qp::Service,
    wqe::MlxRoute,
    wqe::{DatagramSegment, SendOpcode, Syndrome},
    Layout,
};

/// A Q_Key with this bit in a request stands for the QP's own.
const OWN_QKEY: u32 = 1 << 31;
/// Room for any packet's headers.
const MAX_HEADERS: u64 = 128;
const MAX_LSO: u64 = 1 << 20;

/// Gives a datagram the headers of QP0 or QP1, which an mlx5 card builds itself.
fn make_special(packet: &mut Packet, qpn: u32) {
    packet.deth.source_qpn = qpn;
    if qpn == 0 {
        (packet.lrh.vl, packet.bth.pkey) = (MANAGEMENT_VL, DEFAULT_PKEY);
        if packet.lrh.dlid == PERMISSIVE_LID {
            packet.lrh.slid = PERMISSIVE_LID;
        }
    }
}

impl Transport {
    pub(super) fn send_datagram(
        &mut self,
        function: &mut Function,
        qp: &mut Qp,
        request: &Request,
        target: &DatagramSegment,
        lso: Option<&(u16, Vec<u8>)>,
    ) -> Result<(), Syndrome> {
        let (av, own) = (&target.av, qp.attributes.primary);
        if av.pd != qp.attributes.pd
            || (function.tables.placement.check_av_port && av.port != own.port)
        {
            return Err(Syndrome::LOCAL_QP_OPERATION);
        }
        let fits = match lso {
            Some((mss, headers)) => {
                *mss > 0
                    && u64::from(*mss) + headers.len() as u64 <= qp.mtu()
                    && request.len <= MAX_LSO
            }
            None => request.len <= qp.mtu(),
        };
        if !fits {
            return Err(Syndrome::LOCAL_LENGTH);
        }
        let data = gather(
            &function.tables,
            qp.owner(),
            &request.data,
            0,
            request.len as usize,
        )?;
        let payloads = match lso {
            Some((mss, headers)) => offload::segment(headers, &data, usize::from(*mss))
                .ok_or(Syndrome::LOCAL_QP_OPERATION)?,
            None => vec![data],
        };
        let extra = if request.opcode == SendOpcode::SEND_IMM {
            Extra::Immediate
        } else {
            Extra::None
        };
        for mut payload in payloads {
            if lso.is_some() || (function.tables.placement.checksums && request.flags.l4_checksum) {
                offload::fill_checksums(&mut payload);
            }
            let psn = qp.requester.take_psn();
            let mut packet = self.packet(
                &function.profile,
                qp,
                &own.toward(av, &request.link),
                Operation::Send(Position::ONLY, extra),
                psn,
            );
            packet.bth.qpn = target.qpn;
            packet.bth.solicited = request.flags.solicited;
            let qkey = if target.qkey & OWN_QKEY != 0 {
                qp.attributes.qkey
            } else {
                target.qkey
            };
            packet.deth = Deth {
                qkey,
                source_qpn: qp.qpn,
            };
            if let Role::Special(number) = qp.attributes.role {
                make_special(&mut packet, number);
            }
            self.node.transmit(
                function,
                own.port,
                Packet {
                    immediate: request.immediate,
                    payload,
                    ..packet
                },
            );
        }
        Ok(())
    }

    pub(super) fn send_raw(
        &mut self,
        function: &mut Function,
        qp: &Qp,
        request: &Request,
        route: MlxRoute,
    ) -> Result<(), Syndrome> {
        if request.len > qp.mtu() + MAX_HEADERS {
            return Err(Syndrome::LOCAL_LENGTH);
        }
        let bytes = gather(
            &function.tables,
            qp.owner(),
            &request.data,
            0,
            request.len as usize,
        )?;
        function
            .tables
            .recorder
            .note("packet", request.opcode, &bytes);
        if self.node.ethernet(qp.attributes.primary.port).is_some() {
            return self.send_built_frame(function, qp, request, bytes);
        }
        let mut packet = Packet::parse(&bytes)
            .filter(|packet| packet.is_for(Service::UD))
            .ok_or(Syndrome::LOCAL_QP_OPERATION)?;
        let number = port_number(&function.profile, qp.attributes.primary.port.into())
            .map_err(|_| Syndrome::LOCAL_QP_OPERATION)?;
        let port = self.node.port(number);
        packet.lrh.vl = if route.vl15 {
            MANAGEMENT_VL
        } else {
            port.vl(route.sl)
        };
        if !route.keep_slid {
            packet.lrh.slid = port.info.lid | packet.lrh.slid & port.path_mask();
        }
        self.node.transmit(function, number, packet);
        Ok(())
    }

    pub(super) fn receive_datagram(
        &mut self,
        function: &mut Function,
        qp: &mut Qp,
        packet: &Packet,
    ) {
        if let Err(refusal) = self.place_datagram(function, qp, packet) {
            self.refuse(function, qp, packet.bth.psn, refusal);
        }
    }

    /// The first bytes of a receive are kept for a GRH, whether or not there is one.
    fn place_datagram(
        &mut self,
        function: &mut Function,
        qp: &mut Qp,
        packet: &Packet,
    ) -> Result<(), Refusal> {
        if !matches!(
            packet.operation(),
            Some(Operation::Send(
                Position::ONLY,
                Extra::None | Extra::Immediate
            ))
        ) {
            return Err(Refusal::Invalid);
        }
        self.claim_receive(function, qp, self.target(qp, packet)?)?;
        self.fill_receive(&function.tables, qp, Grh::SIZE as u64, &packet.payload)?;
        if let Some(header) = packet.network_header() {
            self.fill_receive(&function.tables, qp, 0, &header)?;
        }
        let checksum_ok =
            function.tables.placement.checksums && offload::checksums_hold(&packet.payload);
        self.finish_receive(
            function,
            qp,
            packet,
            (Grh::SIZE + packet.payload.len()) as u64,
            checksum_ok,
        );
        Ok(())
    }
}
