// SPDX-License-Identifier: GPL-2.0

//! Owns the sending half of a QP: its PSNs, its retries and its send CQEs.

use super::{
    cq::Completion,
    gather, limits,
    qp::{Qp, Role, Stall},
    receive_queue::MAX_CHAINS,
    scatter,
    send_queue::{Piece, Request, Work},
    Transport, BURST,
};
use crate::{
    card::function::{
        mkeys::{Umr, UmrRights},
        tables::Tables,
        Function,
    },
    memory::Denied,
    packet::{Extra, Nak, Operation, Packet, Position, ACK, NAK, PSN_MASK, RNR_NAK},
    stats::Rule,
};
use prm::{
    event::EventType,
    packet::{AtomicEth, Reth},
    qp::{Migration, QpState},
    wqe::{SendOpcode, Syndrome},
    Layout,
};
use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// The most packets that await an ACK. One is asked for twice in each window.
const WINDOW: u64 = 128;
/// Cards do not honour very short time-outs, and the model's own delays are longer than theirs.
const MIN_ACK_TIMEOUT: Duration = Duration::from_millis(16);
const FOREVER: u8 = 7;
const ATOMIC_SIZE: u64 = 8;

/// The wait that an RNR NAK's code asks for.
fn rnr_wait(code: u8) -> Duration {
    let tens_of_us = match code {
        0 => 65536,
        1 => 1,
        _ => (2 + u64::from(code & 1)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * tens_of_us)
}

fn run_umr(tables: &mut Tables, qp: &Qp, request: &Request, umr: &Umr) -> Result<(), Syndrome> {
    let rights = match (qp.attributes.fast_register, qp.attributes.role) {
        (false, _) => UmrRights::Indirect,
        (true, Role::Umr) => UmrRights::AnyPd,
        (true, _) => UmrRights::OwnPd,
    };
    let translations = gather(tables, qp.owner(), &request.data, 0, request.len as usize)?;
    if !umr.control.inline && !translations.is_empty() {
        tables.recorder.note("mtt", "UMR", &translations);
    }
    let done = tables.mkeys.run_umr(qp.owner(), rights, umr, &translations);
    done.map_err(|Denied| Syndrome::WINDOW_BIND)
}

/// A request that has been taken from the queue and has not completed.
struct Pending {
    request: Request,
    /// Its PSNs. It has none if it sends nothing.
    first: u64,
    end: u64,
}

impl Pending {
    /// Whether only its own response can complete it.
    fn needs_response(&self) -> bool {
        matches!(self.request.work, Work::Read(_) | Work::Atomic(..))
    }
}

/// PSNs here do not wrap; only their low bits go on the wire.
#[derive(Default)]
pub struct Requester {
    pending: VecDeque<Pending>,
    /// The oldest PSN that has not been acknowledged.
    unacked: u64,
    /// The next to send. A retry moves it back.
    next: u64,
    /// The first that has never been sent.
    sent: u64,
    retries: u8,
    rnr_retries: u8,
    /// A retry is under way, so more signs of the same loss count for nothing.
    retrying: bool,
    /// When to retry.
    deadline: Option<Instant>,
    /// The deadline is the end of an RNR wait.
    not_ready: bool,
}

impl Requester {
    pub fn start(&mut self, psn: u32) {
        let psn = psn.into();
        *self = Self {
            unacked: psn,
            next: psn,
            sent: psn,
            ..Self::default()
        };
    }

    pub fn next_psn(&self) -> u32 {
        self.next as u32 & PSN_MASK
    }

    /// The place in `pending` of the request to go on with.
    fn cursor(&self) -> usize {
        self.pending
            .partition_point(|pending| pending.first < pending.end && pending.end <= self.next)
    }

    /// Counts a datagram, and gives its PSN.
    pub fn take_psn(&mut self) -> u32 {
        let psn = self.next_psn();
        self.next += 1;
        (self.unacked, self.sent) = (self.next, self.next);
        psn
    }
}

impl Transport {
    pub(super) fn run_requester(&mut self, function: &mut Function, qp: &mut Qp) {
        let running = |qp: &Qp| [QpState::RTS, QpState::DRAINING].contains(&qp.state);
        if running(qp)
            && qp
                .requester
                .deadline
                .is_some_and(|deadline| deadline <= function.now)
        {
            qp.requester.deadline = None;
            if !std::mem::take(&mut qp.requester.not_ready) {
                self.errors
                    .count_for_qp(&function.profile, qp, |c| &mut c.sq_num_to);
                self.retry(function, qp);
            }
        }
        if (0..BURST)
            .all(|_| running(qp) && !qp.requester.not_ready && self.send_next(function, qp))
        {
            self.wake(qp);
        }
        let requester = &mut qp.requester;
        let exponent = qp.attributes.primary.ack_timeout;
        if requester.unacked < requester.sent && requester.deadline.is_none() && exponent != 0 {
            requester.deadline =
                Some(function.now + Duration::from_nanos(4096 << exponent).max(MIN_ACK_TIMEOUT));
        }
        if let Some(deadline) = qp.requester.deadline.filter(|_| running(qp)) {
            self.wake_at(&function.tables, qp, deadline);
        }
        self.check_drained(function, qp);
    }

    pub fn check_drained(&mut self, function: &mut Function, qp: &mut Qp) {
        if qp.state == QpState::DRAINING && qp.requester.pending.is_empty() {
            qp.state = QpState::SQD;
            if qp.report_drained {
                self.events
                    .raise_for(function, EventType::SQ_DRAINED, qp.qpn);
            }
        }
    }

    /// Takes a WQE from the send queue. A queue that cannot be read fails its QP.
    fn fetch_wqe(&mut self, function: &mut Function, qp: &mut Qp) -> Option<Request> {
        let owner = qp.owner();
        let queue = qp.sends.as_mut()?;
        if qp.stall != Stall::None && qp.state == QpState::RTS {
            if qp.stall == Stall::Set && queue.has_wqe(&function.tables) {
                qp.stall = Stall::Struck;
                function.monitor.count_fault("a stall", qp.qpn);
            }
            return None;
        }
        let taken = queue.take(&function.tables, &qp.attributes, owner);
        if taken.is_err() {
            queue.abandon();
            self.fail_qp(function, qp, Some(EventType::WQ_CATASTROPHIC));
        }
        let request = taken.ok()??;
        let ethernet = self.node.ethernet(qp.attributes.primary.port).is_some();
        self.kernel_queues
            .check_send_wqe(function, qp, &request, ethernet);
        Some(limits::limit_request(&function.profile, request))
    }

    /// Gives a new request its PSNs.
    fn enqueue(qp: &mut Qp, mut request: Request) {
        let only_entries = request
            .data
            .iter()
            .all(|piece| matches!(piece, Piece::Entry(_)) || piece.len() == 0);
        let packets = match request.work {
            Work::Read(_) | Work::Atomic(..) if !only_entries => Err(Syndrome::LOCAL_QP_OPERATION),
            Work::Atomic(..) if request.len != ATOMIC_SIZE => Err(Syndrome::LOCAL_LENGTH),
            Work::Atomic(..) => Ok(1),
            Work::Send | Work::Write(_) | Work::Read(_)
                if request.len > 1 << qp.attributes.log_max_message =>
            {
                Err(Syndrome::LOCAL_LENGTH)
            }
            Work::Send | Work::Write(_) | Work::Read(_) => {
                Ok(request.len.div_ceil(qp.mtu()).max(1))
            }
            _ => Ok(0),
        };
        if let Err(syndrome) = packets {
            request.work = Work::Malformed(syndrome);
        }
        let first = qp
            .requester
            .pending
            .back()
            .map_or(qp.requester.next, |last| last.end);
        qp.requester.pending.push_back(Pending {
            request,
            first,
            end: first + packets.unwrap_or(0),
        });
    }

    /// Sends one packet, or does one request that needs none. Says whether there may be more to do.
    fn send_next(&mut self, function: &mut Function, qp: &mut Qp) -> bool {
        let cursor = qp.requester.cursor();
        if qp.requester.next - qp.requester.unacked >= WINDOW {
            return false;
        }
        if cursor == qp.requester.pending.len() {
            let Some(request) = (qp.state == QpState::RTS)
                .then(|| self.fetch_wqe(function, qp))
                .flatten()
            else {
                return false;
            };
            Self::enqueue(qp, request);
        }
        let all = &qp.requester.pending;
        let pending = &all[cursor];
        if pending.first == pending.end {
            // It waits for all before it, which keeps every kind of fence.
            return cursor == 0 && self.run_local(function, qp);
        }
        if pending.request.fence || pending.needs_response() {
            let outstanding = all
                .range(..cursor)
                .filter(|pending| pending.needs_response())
                .count();
            if outstanding
                >= if pending.request.fence {
                    1
                } else {
                    1 << qp.attributes.log_max_requester
                }
            {
                return false;
            }
        }

        let next = if pending.needs_response() {
            pending.end
        } else {
            qp.requester.next + 1
        };
        match self.request_packet(function, qp, pending) {
            Ok(packet) => self
                .node
                .transmit(function, qp.attributes.primary.port, packet),
            // The error is reported once those before it have completed.
            Err(_) if cursor > 0 => return false,
            Err(syndrome) => return self.fail_request(function, qp, syndrome),
        }
        qp.requester.next = next;
        qp.requester.sent = qp.requester.sent.max(next);
        if !qp.is_reliable() {
            self.acknowledge(function, qp, next);
        }
        true
    }

    /// The packet of `pending` that has the next PSN.
    fn request_packet(
        &self,
        function: &Function,
        qp: &Qp,
        pending: &Pending,
    ) -> Result<Packet, Syndrome> {
        let (request, psn) = (&pending.request, qp.requester.next);
        let offset = (psn - pending.first) * qp.mtu();
        let position = Position {
            first: psn == pending.first,
            last: psn + 1 == pending.end,
        };
        let extra = match request.opcode {
            SendOpcode::SEND_IMM | SendOpcode::RDMA_WRITE_IMM if position.last => Extra::Immediate,
            SendOpcode::SEND_INVALIDATE if position.last => Extra::Invalidate,
            _ => Extra::None,
        };
        let operation = match (&request.work, request.opcode) {
            (Work::Write(_), _) => Operation::Write(position, extra),
            (Work::Read(_), _) => Operation::ReadRequest,
            (_, SendOpcode::COMPARE_SWAP) => Operation::CompareSwap,
            (_, SendOpcode::FETCH_ADD) => Operation::FetchAdd,
            (_, SendOpcode::MASKED_COMPARE_SWAP) => Operation::MaskedCompareSwap,
            (_, SendOpcode::MASKED_FETCH_ADD) => Operation::MaskedFetchAdd,
            _ => Operation::Send(position, extra),
        };
        let mut packet = self.packet(
            &function.profile,
            qp,
            &qp.attributes.primary,
            operation,
            qp.requester.next_psn(),
        );
        let consumes_receive = matches!(request.work, Work::Send) || extra == Extra::Immediate;
        packet.bth.solicited = position.last && consumes_receive && request.flags.solicited;
        packet.bth.ack_request = qp.is_reliable() && (position.last || psn % (WINDOW / 2) == 0);
        packet.xrc_srq = request.flags.remote_srq;
        packet.immediate = request.immediate;
        if let Work::Write(remote) | Work::Read(remote) = request.work {
            // A read that is retried asks only for what is missing.
            packet.reth = Reth {
                address: remote.address.wrapping_add(offset),
                rkey: remote.rkey,
                length: (request.len - offset) as u32,
            };
        }
        match request.work {
            Work::Read(_) => {}
            Work::Atomic(remote, operands, masks) => {
                packet.atomic = AtomicEth {
                    address: remote.address,
                    rkey: remote.rkey,
                    swap_add: operands.swap_add,
                    compare: operands.compare,
                };
                if operation == Operation::MaskedCompareSwap {
                    packet.payload = masks.encode().into();
                }
            }
            _ => {
                packet.payload = gather(
                    &function.tables,
                    qp.owner(),
                    &request.data,
                    offset,
                    qp.mtu().min(request.len - offset) as usize,
                )?
            }
        }
        Ok(packet)
    }

    /// Does the oldest request, which needs no answer from a peer.
    fn run_local(&mut self, function: &mut Function, qp: &mut Qp) -> bool {
        let Some(pending) = qp.requester.pending.pop_front() else {
            return false;
        };
        let (request, owner) = (&pending.request, qp.owner());
        let refused = |Denied| Syndrome::WINDOW_BIND;
        let result = match &request.work {
            Work::Datagram(target, lso) => {
                self.send_datagram(function, qp, request, target, lso.as_ref())
            }
            Work::Raw(flags) => self.send_raw(function, qp, request, *flags),
            Work::Bind(bind) => function.tables.bind(owner, bind).map_err(refused),
            Work::Register(_) if !qp.attributes.fast_register => Err(Syndrome::LOCAL_QP_OPERATION),
            Work::Register(region) => function
                .tables
                .fast_register(owner, region)
                .map_err(refused),
            Work::Invalidate(key) => function
                .tables
                .invalidate(owner, *key, false)
                .map_err(refused),
            Work::Umr(umr) => run_umr(&mut function.tables, qp, request, umr),
            Work::Frame(segment) => self.send_frame(function, qp, request, segment),
            Work::RingFrame(lso) => self.send_from_ring(function, qp, request, lso.as_ref()),
            Work::Malformed(syndrome) => Err(*syndrome),
            _ => Ok(()),
        };
        match result {
            Ok(()) => self.finish(function, qp, request),
            Err(syndrome) => {
                if qp.attributes.role == (Role::Ring { kernel: true }) {
                    let detail = format!("QP {:#x}, {}: {syndrome}", qp.qpn, request.opcode);
                    function.monitor.blame(Rule::Wqe, "", detail);
                }
                qp.requester.pending.push_front(pending);
                self.fail_request(function, qp, syndrome);
            }
        }
        result.is_ok()
    }

    fn finish(&mut self, function: &mut Function, qp: &mut Qp, request: &Request) {
        if request.flags.signaled.0 || qp.attributes.signal_all_sends {
            let completion = Completion {
                wqe: request.id,
                is_send: true,
                opcode: request.opcode.0,
                byte_count: request.len as u32,
                ..Default::default()
            };
            self.report(function, qp, qp.attributes.send_cqn, completion);
        }
    }

    /// Fails the oldest request, and with it the send queue or the whole QP. Always gives false.
    fn fail_request(&mut self, function: &mut Function, qp: &mut Qp, syndrome: Syndrome) -> bool {
        if qp.is_reliable() {
            self.fail_qp(function, qp, None);
        } else if qp.state != QpState::ERROR {
            qp.state = QpState::SQ_ERROR;
        }
        self.flush_sends(function, qp, syndrome);
        false
    }

    /// Completes every send with an error, the oldest with `syndrome`.
    pub(super) fn flush_sends(&mut self, function: &mut Function, qp: &mut Qp, syndrome: Syndrome) {
        let taken = qp
            .requester
            .pending
            .drain(..)
            .map(|pending| pending.request);
        let mut requests = Vec::from_iter(taken.map(|request| (request.id, request.starts_chain)));
        let queued = std::iter::from_fn(|| self.fetch_wqe(function, qp)).take(MAX_CHAINS);
        requests.extend(queued.map(|request| (request.id, request.starts_chain)));
        // What is left can only be a chain that links to itself.
        qp.sends.iter_mut().for_each(|queue| queue.abandon());
        qp.requester.start(qp.requester.next_psn());
        self.report_failed(function, qp, true, &requests, syndrome);
    }

    /// Notes that every PSN before `end` has arrived, and completes the requests that this ends.
    fn acknowledge(&mut self, function: &mut Function, qp: &mut Qp, end: u64) {
        let requester = &mut qp.requester;
        if end <= requester.unacked {
            return;
        }
        requester.unacked = end;
        requester.next = requester.next.max(end);
        (requester.retries, requester.rnr_retries, requester.retrying) = (0, 0, false);
        (requester.deadline, requester.not_ready) = (None, false);
        while qp
            .requester
            .pending
            .front()
            .is_some_and(|pending| pending.first < pending.end && pending.end <= end)
        {
            if let Some(done) = qp.requester.pending.pop_front() {
                self.finish(function, qp, &done.request);
            }
        }
    }

    /// Goes back to the oldest packet that has not been acknowledged, if retries are left.
    fn retry(&mut self, function: &mut Function, qp: &mut Qp) {
        if qp.requester.retries >= qp.attributes.retry_count {
            if qp.attributes.migration != Migration::ARMED {
                self.fail_request(function, qp, Syndrome::RETRY_EXCEEDED);
                return;
            }
            self.migrate(function, qp);
            qp.requester.retries = 0;
        } else {
            qp.requester.retries += 1;
        }
        function.monitor.stats.packets.retries += 1;
        let requester = &mut qp.requester;
        (requester.next, requester.retrying, requester.deadline) = (requester.unacked, true, None);
    }

    /// Takes an ACK, a NAK, or the response to a read or an atomic.
    pub(super) fn take_response(
        &mut self,
        function: &mut Function,
        qp: &mut Qp,
        operation: Operation,
        packet: &Packet,
    ) {
        let requester = &qp.requester;
        let psn = requester.unacked
            + u64::from(packet.bth.psn.wrapping_sub(requester.unacked as u32) & PSN_MASK);
        if psn >= requester.sent {
            return;
        }
        self.wake(qp);
        // A response acknowledges what came before it, but for reads and atomics not yet answered.
        let plain_ack = operation == Operation::Ack && packet.aeth.kind == ACK;
        let end = psn + u64::from(plain_ack);
        let unanswered = qp
            .requester
            .pending
            .iter()
            .take_while(|pending| pending.first < end)
            .find(|pending| pending.needs_response());
        let reach = unanswered.map_or(end, |pending| pending.first.max(qp.requester.unacked));
        self.acknowledge(function, qp, reach);
        if qp.state == QpState::ERROR || (plain_ack && reach == end) {
            return;
        }

        let syndrome = match (
            operation,
            packet.aeth.kind,
            Nak::from_code(packet.aeth.code),
        ) {
            (Operation::Ack, NAK, Some(Nak::Sequence)) => {
                self.errors
                    .count_for_qp(&function.profile, qp, |c| &mut c.sq_num_oos);
                None
            }
            _ if reach < end => None,
            (Operation::Ack, RNR_NAK, _) => {
                return self.wait_for_receiver(function, qp, packet.aeth.code)
            }
            (Operation::Ack, NAK, Some(Nak::InvalidRequest)) => {
                Some(Syndrome::REMOTE_INVALID_REQUEST)
            }
            (Operation::Ack, NAK, Some(Nak::RemoteAccess)) => Some(Syndrome::REMOTE_ACCESS),
            (Operation::Ack, NAK, Some(Nak::RemoteOperation)) => Some(Syndrome::REMOTE_OPERATION),
            (Operation::Ack, ..) => Some(Syndrome::BAD_RESPONSE),
            _ => match self.place_response(&function.tables, qp, operation, packet) {
                Ok(()) => return self.acknowledge(function, qp, psn + 1),
                Err(syndrome) => Some(syndrome),
            },
        };
        match syndrome {
            Some(syndrome) => drop(self.fail_request(function, qp, syndrome)),
            None if qp.requester.retrying || qp.requester.not_ready => {}
            None => self.retry(function, qp),
        }
    }

    fn wait_for_receiver(&mut self, function: &mut Function, qp: &mut Qp, code: u8) {
        self.errors
            .count_for_qp(&function.profile, qp, |c| &mut c.sq_num_rnr);
        let (requester, most) = (&mut qp.requester, qp.attributes.primary.rnr_retry);
        if requester.not_ready {
            return;
        }
        if most != FOREVER && requester.rnr_retries >= most {
            self.fail_request(function, qp, Syndrome::RNR_RETRY_EXCEEDED);
            return;
        }
        // A wait that has no end must not keep a host processor busy.
        let floor = Duration::from_micros(10 << requester.rnr_retries.min(7));
        requester.rnr_retries = requester.rnr_retries.saturating_add(1);
        (requester.next, requester.retries, requester.not_ready) = (requester.unacked, 0, true);
        requester.deadline = Some(function.now + rnr_wait(code).max(floor));
    }

    /// Writes the data of a response to the oldest request.
    fn place_response(
        &self,
        tables: &Tables,
        qp: &Qp,
        operation: Operation,
        packet: &Packet,
    ) -> Result<(), Syndrome> {
        let Pending { request, first, .. } =
            qp.requester.pending.front().ok_or(Syndrome::BAD_RESPONSE)?;
        let offset = (qp.requester.unacked - first) * qp.mtu();
        let original = match qp.attributes.big_endian_results {
            true => packet.original.to_be_bytes(),
            false => packet.original.to_le_bytes(),
        };
        let data = match (&request.work, operation) {
            (Work::Read(_), Operation::ReadResponse(_))
                if packet.payload.len() as u64 == qp.mtu().min(request.len - offset) =>
            {
                &packet.payload[..]
            }
            (Work::Atomic(..), Operation::AtomicAck) => &original[..],
            _ => return Err(Syndrome::BAD_RESPONSE),
        };
        let entries = request.data.iter().filter_map(|piece| match piece {
            Piece::Entry(entry) => Some(*entry),
            Piece::Inline(_) => None,
        });
        scatter(tables, qp.owner(), &Vec::from_iter(entries), offset, data)
    }
}
