// SPDX-License-Identifier: GPL-2.0

//! Owns what a responder sends back: ACKs, NAKs, and the data of reads and atomics.

use super::{Refusal, NO_CREDITS};
use crate::{
    card::{
        function::{
            protection::{Access, Owner},
            Function,
        },
        transport::{qp::Qp, Transport},
    },
    packet::{Operation, Packet, Position, ACK, PSN_MASK},
};
use prm::packet::{Aeth, Reth};

/// The most answers that wait to be sent.
const MAX_REPLIES: usize = 1024;

pub(super) enum Reply {
    Ack {
        psn: u32,
        aeth: Aeth,
        original: Option<u64>,
    },
    /// `reth` is what is left to send.
    Read {
        psn: u32,
        reth: Reth,
        owner: Owner,
        first: bool,
    },
}

impl Transport {
    /// Answers a packet that has been carried out already.
    pub(super) fn answer_duplicate(
        &mut self,
        function: &mut Function,
        qp: &mut Qp,
        packet: &Packet,
    ) {
        let psn = packet.bth.psn;
        match packet.operation() {
            Some(Operation::ReadRequest) => {
                // The requester has gone back to here, so what is still queued is of no use to it.
                qp.responder.replies.retain(|reply| match reply {
                    Reply::Read { psn: next, .. } | Reply::Ack { psn: next, .. } => {
                        next.wrapping_sub(psn) & PSN_MASK > PSN_MASK / 2
                    }
                });
                if let Err(refusal) = self
                    .target(qp, packet)
                    .and_then(|target| self.start_read(function, qp, target, packet))
                {
                    self.refuse(function, qp, psn, refusal);
                }
            }
            Some(operation) if operation.is_atomic() => {
                if let Some(&(_, original)) =
                    qp.responder.atomics.iter().find(|(done, _)| *done == psn)
                {
                    self.answer(function, qp, psn, ACK, NO_CREDITS, Some(original));
                }
            }
            _ if packet.bth.ack_request => self.answer(function, qp, psn, ACK, NO_CREDITS, None),
            _ => {}
        }
    }

    pub(super) fn answer(
        &mut self,
        function: &mut Function,
        qp: &mut Qp,
        psn: u32,
        kind: u8,
        code: u8,
        original: Option<u64>,
    ) {
        let aeth = Aeth {
            kind,
            code,
            msn: qp.responder.msn,
        };
        self.queue_reply(
            function,
            qp,
            Reply::Ack {
                psn,
                aeth,
                original,
            },
        );
    }

    /// Answers go out in order. One with none before it starts at once.
    pub(super) fn queue_reply(&mut self, function: &mut Function, qp: &mut Qp, reply: Reply) {
        let replies = &mut qp.responder.replies;
        if replies.len() < MAX_REPLIES {
            replies.push_back(reply);
        }
        if replies.len() == 1 {
            self.send_reply(function, qp);
        }
        if !qp.responder.replies.is_empty() {
            self.wake(qp);
        }
    }

    /// Sends one packet of an answer, if there is one to send.
    pub(super) fn send_reply(&mut self, function: &mut Function, qp: &mut Qp) -> bool {
        let path = qp.attributes.primary;
        let packet = match qp.responder.replies.pop_front() {
            None => return false,
            Some(Reply::Ack {
                psn,
                aeth,
                original,
            }) => {
                let operation = if original.is_some() {
                    Operation::AtomicAck
                } else {
                    Operation::Ack
                };
                Packet {
                    aeth,
                    original: original.unwrap_or(0),
                    ..self.packet(&function.profile, qp, &path, operation, psn)
                }
            }
            Some(Reply::Read {
                psn,
                reth,
                owner,
                first,
            }) => {
                let len = qp.mtu().min(reth.length.into());
                let mut payload = vec![0; len as usize];
                // The key is checked for each packet, since the region can go at any time.
                let span = || {
                    function
                        .tables
                        .resolve(owner, reth.rkey, Access::RemoteRead, reth.address, len)
                };
                if len > 0
                    && span()
                        .and_then(|span| function.tables.read(span, 0, &mut payload))
                        .is_err()
                {
                    qp.responder.replies.clear();
                    self.refuse(function, qp, psn, Refusal::Access);
                    return false;
                }
                let rest = Reth {
                    address: reth.address.wrapping_add(len),
                    length: reth.length - len as u32,
                    ..reth
                };
                if rest.length > 0 {
                    qp.responder.replies.push_front(Reply::Read {
                        psn: (psn + 1) & PSN_MASK,
                        reth: rest,
                        owner,
                        first: false,
                    });
                }
                let operation = Operation::ReadResponse(Position {
                    first,
                    last: rest.length == 0,
                });
                let aeth = Aeth {
                    kind: ACK,
                    code: NO_CREDITS,
                    msn: qp.responder.msn,
                };
                Packet {
                    aeth,
                    payload,
                    ..self.packet(&function.profile, qp, &path, operation, psn)
                }
            }
        };
        self.node.transmit(function, path.port, packet);
        true
    }
}
