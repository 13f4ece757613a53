// SPDX-License-Identifier: GPL-2.0

//! Owns the receiving half of a connected QP: its PSNs, and the requests that it carries out.

mod receives;
mod replies;

use super::{qp::Qp, receive_queue::Receive, Transport, BURST};
use crate::{
    card::function::{
        protection::{Access, Owner},
        tables::Tables,
        Function,
    },
    memory::Denied,
    packet::{Extra, Nak, Operation, Packet, Position, ACK, NAK, PSN_MASK, RNR_NAK},
    profile::Chip,
};
use prm::{
    event::EventType,
    packet::Reth,
    qp::{QpState, Service},
    wqe::{AtomicSegment, Syndrome},
    Layout,
};
use replies::Reply;
use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// An ACK's credit code when the responder does not count credits.
const NO_CREDITS: u8 = 0x1f;
/// The most atomics whose results are kept for a retry.
const HISTORY: usize = 128;
/// A Tavor receive doorbell is a posted write, which on this bus can be overtaken by a packet that
/// was sent after it. So a packet that finds no WQE waits this long, looking this often.
const DOORBELL_GRACE: Duration = Duration::from_millis(10);
const DOORBELL_POLL: Duration = Duration::from_micros(200);
const MAX_HELD: usize = 4096;

/// Where a request's data and completion go. With XRC each packet chooses.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub owner: Owner,
    srqn: Option<u32>,
    cqn: u32,
}

/// The message that is arriving.
#[derive(Clone, Copy)]
struct Message {
    /// `None` for a send.
    write: Option<Reth>,
    received: u64,
}

/// Why a request was not carried out.
pub(super) enum Refusal {
    NotReady,
    Invalid,
    Access,
    /// The receive WQE is at fault.
    Receive(Syndrome),
    /// The receive queue cannot be read.
    Broken,
}

#[derive(Default)]
pub struct Responder {
    expected: u32,
    msn: u32,
    /// A NAK has been sent, and no packet is answered until the expected one comes.
    resyncing: bool,
    established: bool,
    message: Option<Message>,
    /// The receive WQE in use.
    receive: Option<(Receive, Target)>,
    replies: VecDeque<Reply>,
    /// Recent atomics' PSNs and results.
    atomics: VecDeque<(u32, u64)>,
    /// Packets that wait for a doorbell, each until its time.
    held: VecDeque<(Instant, Packet)>,
    pub failed_at: Option<Instant>,
    pub report_last_wqe: bool,
}

impl Responder {
    pub fn start(&mut self, psn: u32) {
        self.expected = psn;
    }

    fn count_message(&mut self) {
        self.msn = (self.msn + 1) & PSN_MASK;
    }

    pub fn expected_psn(&self) -> u32 {
        self.expected
    }
}

/// The result of an atomic on `old`.
fn combine(operation: Operation, packet: &Packet, old: u64) -> u64 {
    let (operand, compare) = (packet.atomic.swap_add, packet.atomic.compare);
    let masks = match operation {
        Operation::FetchAdd => return old.wrapping_add(operand),
        // `compare` marks the top bit of each field, from which no carry goes on.
        Operation::MaskedFetchAdd => {
            return (old & !compare).wrapping_add(operand & !compare) ^ ((old ^ operand) & compare)
        }
        Operation::MaskedCompareSwap => AtomicSegment::decode(&packet.payload),
        _ => AtomicSegment {
            swap_add: !0,
            compare: !0,
        },
    };
    match (old ^ compare) & masks.compare {
        0 => old & !masks.swap_add | operand & masks.swap_add,
        _ => old,
    }
}

impl Transport {
    pub(super) fn run_responder(&mut self, function: &mut Function, qp: &mut Qp) {
        while let Some((until, packet)) = qp.responder.held.pop_front() {
            if function.now < until && self.lacks_receive(&function.tables, qp, &packet) {
                qp.responder.held.push_front((until, packet));
                self.wake_at(&function.tables, qp, function.now + DOORBELL_POLL);
                break;
            }
            self.process(function, qp, &packet);
        }
        if (0..BURST).all(|_| self.send_reply(function, qp)) {
            self.wake(qp);
        }
    }

    pub(super) fn take_request(&mut self, function: &mut Function, qp: &mut Qp, packet: Packet) {
        let held = qp.responder.held.len();
        if held == 0
            && !(function.profile.chip == Chip::Tavor
                && self.lacks_receive(&function.tables, qp, &packet))
        {
            self.process(function, qp, &packet);
        } else if held < MAX_HELD {
            qp.responder
                .held
                .push_back((function.now + DOORBELL_GRACE, packet));
            self.wake(qp);
        }
    }

    fn lacks_receive(&self, tables: &Tables, qp: &Qp, packet: &Packet) -> bool {
        let needs = matches!(
            packet.operation(),
            Some(
                Operation::Send(Position { first: true, .. }, _)
                    | Operation::Write(_, Extra::Immediate)
            )
        );
        let shared = qp
            .attributes
            .srqn
            .and_then(|srqn| self.srqs.queues.get(&srqn))
            .map(|srq| &srq.queue);
        needs
            && shared
                .or(qp.receives.as_ref())
                .is_some_and(|queue| queue.available(tables) == Ok(0))
    }

    fn process(&mut self, function: &mut Function, qp: &mut Qp, packet: &Packet) {
        if qp.state == QpState::ERROR {
            return;
        }
        if [Service::UD, Service::MLX].contains(&qp.attributes.service) {
            return self.receive_datagram(function, qp, packet);
        }
        if qp.state == QpState::RTR && !std::mem::replace(&mut qp.responder.established, true) {
            self.events
                .raise_for(function, EventType::COMM_ESTABLISHED, qp.qpn);
        }
        let psn = packet.bth.psn;
        let lead = psn.wrapping_sub(qp.responder.expected) & PSN_MASK;
        if lead != 0 {
            if !qp.is_reliable() {
                // The message in progress is lost, and the next that starts is taken.
                qp.responder.message = None;
            } else if lead > PSN_MASK / 2 {
                self.errors
                    .count_for_qp(&function.profile, qp, |c| &mut c.rq_num_dup);
                return self.answer_duplicate(function, qp, packet);
            } else {
                if !std::mem::replace(&mut qp.responder.resyncing, true) {
                    self.errors
                        .count_for_qp(&function.profile, qp, |c| &mut c.rq_num_oos);
                    self.answer(
                        function,
                        qp,
                        qp.responder.expected,
                        NAK,
                        Nak::Sequence as u8,
                        None,
                    );
                }
                return;
            }
        }
        qp.responder.resyncing = false;
        match self.carry_out(function, qp, packet) {
            Ok(psns) => qp.responder.expected = psn.wrapping_add(psns) & PSN_MASK,
            Err(refusal) => self.refuse(function, qp, psn, refusal),
        }
    }

    pub(super) fn refuse(
        &mut self,
        function: &mut Function,
        qp: &mut Qp,
        psn: u32,
        refusal: Refusal,
    ) {
        if matches!(refusal, Refusal::NotReady) {
            self.errors.count_for_set(qp, |c| &mut c.out_of_buffer);
        }
        match (&refusal, qp.attributes.service) {
            (Refusal::NotReady, Service::UD | Service::MLX) => {
                self.errors.count_for_card(|c| &mut c.rq_num_udsdprd)
            }
            _ if !qp.is_reliable() => {}
            (Refusal::NotReady, _) => self
                .errors
                .count_for_qp(&function.profile, qp, |c| &mut c.rq_num_rnr),
            (Refusal::Invalid, _) => self
                .errors
                .count_for_qp(&function.profile, qp, |c| &mut c.rq_num_rire),
            (Refusal::Access, _) => self
                .errors
                .count_for_qp(&function.profile, qp, |c| &mut c.rq_num_rae),
            // A receive WQE's error is counted with its CQE.
            _ => {}
        }
        let (nak, event, syndrome) = match refusal {
            Refusal::NotReady | Refusal::Invalid | Refusal::Access if !qp.is_reliable() => {
                return qp.responder.message = None
            }
            Refusal::NotReady => {
                function.monitor.stats.packets.rnr_naks += 1;
                qp.responder.resyncing = true;
                return self.answer(
                    function,
                    qp,
                    psn,
                    RNR_NAK,
                    qp.attributes.min_rnr_timer,
                    None,
                );
            }
            Refusal::Invalid => (
                Nak::InvalidRequest,
                Some(EventType::WQ_INVALID_REQUEST),
                Syndrome::FLUSHED,
            ),
            Refusal::Access => (
                Nak::RemoteAccess,
                Some(EventType::WQ_ACCESS_ERROR),
                Syndrome::FLUSHED,
            ),
            Refusal::Broken => (
                Nak::RemoteOperation,
                Some(EventType::WQ_CATASTROPHIC),
                Syndrome::FLUSHED,
            ),
            Refusal::Receive(syndrome @ Syndrome::LOCAL_LENGTH) => {
                (Nak::InvalidRequest, None, syndrome)
            }
            Refusal::Receive(syndrome) => (Nak::RemoteOperation, None, syndrome),
        };
        if qp.is_reliable() {
            self.answer(function, qp, psn, NAK, nak as u8, None);
        }
        self.abort_receive(function, qp, syndrome);
        // A datagram that is too long costs its WQE, but anyone could have sent it.
        if !(syndrome == Syndrome::LOCAL_LENGTH
            && [Service::UD, Service::MLX].contains(&qp.attributes.service))
        {
            self.fail_qp(function, qp, event);
        }
    }

    /// Does what a packet in sequence asks, and gives the number of PSNs that it takes.
    fn carry_out(
        &mut self,
        function: &mut Function,
        qp: &mut Qp,
        packet: &Packet,
    ) -> Result<u32, Refusal> {
        let target = self.target(qp, packet)?;
        let psn = packet.bth.psn;
        match packet.operation().ok_or(Refusal::Invalid)? {
            Operation::Send(position, extra) | Operation::Write(position, extra) => {
                self.place(function, qp, target, packet, position, extra)?
            }
            _ if !qp.is_reliable() || qp.responder.message.is_some() => {
                return Err(Refusal::Invalid)
            }
            Operation::ReadRequest => {
                self.start_read(function, qp, target, packet)?;
                self.errors.count_for_set(qp, |c| &mut c.rx_read_requests);
                qp.responder.count_message();
                return Ok(u64::from(packet.reth.length).div_ceil(qp.mtu()).max(1) as u32);
            }
            operation => {
                let original = self.run_atomic(&function.tables, qp, target, operation, packet)?;
                self.errors.count_for_set(qp, |c| &mut c.rx_atomic_requests);
                let responder = &mut qp.responder;
                responder.atomics.truncate(HISTORY - 1);
                responder.atomics.push_front((psn, original));
                responder.count_message();
                self.answer(function, qp, psn, ACK, NO_CREDITS, Some(original));
                return Ok(1);
            }
        }
        if packet.bth.ack_request && qp.is_reliable() {
            self.answer(function, qp, psn, ACK, NO_CREDITS, None);
        }
        Ok(1)
    }

    /// Places one packet of a send or a write.
    fn place(
        &mut self,
        function: &mut Function,
        qp: &mut Qp,
        target: Target,
        packet: &Packet,
        position: Position,
        extra: Extra,
    ) -> Result<(), Refusal> {
        let write = matches!(packet.operation(), Some(Operation::Write(..)));
        let message = match (qp.responder.message, position.first) {
            (Some(message), false) if message.write.is_some() == write => message,
            (old, true) if old.is_none() || !qp.is_reliable() => Message {
                write: write.then_some(packet.reth),
                received: 0,
            },
            _ => return Err(Refusal::Invalid),
        };
        let len = packet.payload.len() as u64;
        let received = message.received + len;
        if len > qp.mtu() || (!position.last && len != qp.mtu()) {
            return Err(Refusal::Invalid);
        }
        if let Some(reth) = message.write {
            let total = u64::from(reth.length);
            if !qp.attributes.remote_write
                || received > total
                || (position.last && received != total)
            {
                return Err(Refusal::Invalid);
            }
            // With no data there is nothing for a key to guard.
            let span = (total > 0).then(|| {
                function.tables.resolve(
                    target.owner,
                    reth.rkey,
                    Access::RemoteWrite,
                    reth.address,
                    total,
                )
            });
            let span = span.transpose().map_err(|Denied| Refusal::Access)?;
            if extra == Extra::Immediate {
                self.claim_receive(function, qp, target)?;
            }
            span.map_or(Ok(()), |span| {
                function
                    .tables
                    .write(span, message.received, &packet.payload)
            })
            .map_err(|Denied| Refusal::Access)?;
        } else {
            self.claim_receive(function, qp, target)?;
            self.fill_receive(&function.tables, qp, message.received, &packet.payload)?;
            if extra == Extra::Invalidate {
                function
                    .tables
                    .invalidate(target.owner, packet.immediate, true)
                    .map_err(|Denied| Refusal::Access)?;
            }
        }
        qp.responder.message = (!position.last).then_some(Message {
            received,
            ..message
        });
        if position.last {
            qp.responder.count_message();
            if write {
                self.errors.count_for_set(qp, |c| &mut c.rx_write_requests);
            }
            if !write || extra == Extra::Immediate {
                self.finish_receive(function, qp, packet, received, false);
            }
        }
        Ok(())
    }

    fn start_read(
        &mut self,
        function: &mut Function,
        qp: &mut Qp,
        target: Target,
        packet: &Packet,
    ) -> Result<(), Refusal> {
        let reth = packet.reth;
        if !qp.attributes.remote_read || u64::from(reth.length) > 1 << qp.attributes.log_max_message
        {
            return Err(Refusal::Invalid);
        }
        if reth.length > 0 {
            let span = function.tables.resolve(
                target.owner,
                reth.rkey,
                Access::RemoteRead,
                reth.address,
                reth.length.into(),
            );
            span.map_err(|Denied| Refusal::Access)?;
        }
        self.queue_reply(
            function,
            qp,
            Reply::Read {
                psn: packet.bth.psn,
                reth,
                owner: target.owner,
                first: true,
            },
        );
        Ok(())
    }

    /// The driver has said that the host is little-endian, so the value is kept in that order.
    fn run_atomic(
        &mut self,
        tables: &Tables,
        qp: &Qp,
        target: Target,
        operation: Operation,
        packet: &Packet,
    ) -> Result<u64, Refusal> {
        let mut bytes = [0; 8];
        if !operation.is_atomic()
            || !qp.attributes.remote_atomic
            || packet.atomic.address % bytes.len() as u64 != 0
        {
            return Err(Refusal::Invalid);
        }
        let span = tables.resolve(
            target.owner,
            packet.atomic.rkey,
            Access::Atomic,
            packet.atomic.address,
            bytes.len() as u64,
        );
        let result = span.and_then(|span| {
            tables.read(span, 0, &mut bytes)?;
            let old = u64::from_le_bytes(bytes);
            let new = combine(operation, packet, old);
            if new != old {
                tables.write(span, 0, &new.to_le_bytes())?;
            }
            Ok(old)
        });
        result.map_err(|Denied| Refusal::Access)
    }
}
