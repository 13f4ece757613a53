// SPDX-License-Identifier: GPL-2.0

//! Owns the CQs: their doorbells, the writing of CQEs, and when a completion event is due.

mod mlx5;

use super::{
    diagnostics::Errors,
    eq::{Events, Ring, INDEX_MASK},
};
use crate::{
    card::{
        function::{placement::Kind, tables::Tables, Function},
        outcome::Outcome,
    },
    frame::Tag,
    ip::{TCP, UDP},
    memory::Denied,
    packet::{Extra, Operation},
    profile::{Chip, Family},
};
use prm::{
    cmd::Status,
    connectx::{self, CqRecord, CqeError, CqeEthernet, CqeTimestamp, ReceiveOpcode},
    event::{Eqe, EventType, ObjectEvent, CQ_ACCESS_VIOLATION, CQ_OVERRUN},
    infinihost,
    packet::Mac,
    regs::{CqCommand, CqDoorbell, TavorCqCommand},
    wqe::Syndrome,
    Layout,
};
use rustc_hash::FxHashMap;
use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

/// What a ConnectX's parser has found in a frame that carries IP.
#[derive(Clone, Copy, Debug, Default)]
pub struct FrameReport {
    pub ipv4: bool,
    pub options: bool,
    pub fragment: bool,
    pub protocol: Option<u8>,
    pub ip_ok: bool,
}

/// What a CQE says, in any family's terms.
#[derive(Clone, Copy, Debug, Default)]
pub struct Completion {
    pub qpn: u32,
    /// The WQE's offset in its buffer on InfiniHost, and its counter or index elsewhere.
    pub wqe: u32,
    pub is_send: bool,
    /// A send's opcode, or the BTH opcode of a receive's last packet.
    pub opcode: u8,
    pub byte_count: u32,
    pub error: Option<Syndrome>,
    /// Tavor: the later doorbells whose requests fail with this one.
    pub doorbell_count: u16,
    pub solicited: bool,
    pub immediate: Option<u32>,
    pub pkey_index: u16,
    pub remote_qpn: u32,
    pub remote_lid: u16,
    pub sl: u8,
    pub path_bits: u8,
    pub grh: bool,
    pub checksum_ok: bool,
    pub frame: Option<FrameReport>,
    pub tag: Option<Tag>,
    pub service_tag: bool,
    /// RoCE: the sender.
    pub smac: Option<Mac>,
    /// The SRQ of a receive WQE.
    pub srqn: Option<u32>,
    /// mlx5: what the driver calls the queue.
    pub user_index: u32,
    /// mlx5: the P_Key of a packet for QP1.
    pub pkey: u16,
}

impl Completion {
    fn infinihost(&self) -> [u8; 32] {
        let Self { qpn, wqe, .. } = *self;
        if let Some(syndrome) = self.error {
            let opcode = if self.is_send {
                infinihost::CQE_SEND_ERROR
            } else {
                infinihost::CQE_RECEIVE_ERROR
            };
            return infinihost::ErrorCqe {
                qpn,
                wqe,
                syndrome,
                opcode,
                doorbell_count: self.doorbell_count,
                ..Default::default()
            }
            .encode();
        }
        let checksum = if self.checksum_ok { 0xff } else { 0 };
        let cqe = infinihost::Cqe {
            qpn,
            wqe,
            checksum_high: checksum,
            checksum_low: checksum,
            ip_ok: self.checksum_ok,
            remote_qpn: self.remote_qpn,
            sl: self.sl,
            grh: self.grh,
            path_bits: self.path_bits,
            remote_lid: self.remote_lid,
            immediate: self.immediate.unwrap_or(u32::from(self.pkey_index) << 16),
            byte_count: self.byte_count,
            opcode: self.opcode,
            is_send: self.is_send,
            owner: false,
        };
        cqe.encode()
    }

    fn connectx(&self, time: Option<u64>) -> [u8; 32] {
        let opcode = match Operation::from_opcode(self.opcode) {
            _ if self.error.is_some() => connectx::CQE_ERROR,
            _ if self.is_send => self.opcode,
            Some(Operation::Write(..)) => ReceiveOpcode::RDMA_WRITE_IMM.0,
            Some(Operation::Send(_, Extra::Immediate)) => ReceiveOpcode::SEND_IMM.0,
            Some(Operation::Send(_, Extra::Invalidate)) => ReceiveOpcode::SEND_INVALIDATE.0,
            _ => ReceiveOpcode::SEND.0,
        };
        let frame = self.frame.unwrap_or_default();
        let cqe = connectx::Cqe {
            tagged: self.tag.is_some() && !self.service_tag,
            service_tagged: self.tag.is_some() && self.service_tag,
            ipv4: frame.ipv4,
            ipv6: self.frame.is_some() && !frame.ipv4,
            ipv4_options: frame.options,
            ipv4_fragment: frame.fragment,
            tcp: frame.protocol == Some(TCP),
            udp: frame.protocol == Some(UDP),
            qpn: self.qpn,
            immediate: self.immediate.unwrap_or(self.pkey_index.into()),
            grh: self.grh,
            path_bits: self.path_bits,
            remote_qpn: self.remote_qpn,
            sl: self.sl,
            remote_lid: self.remote_lid,
            ip_ok: self.checksum_ok || frame.ip_ok,
            l4_checksum_ok: self.checksum_ok,
            checksum: if self.checksum_ok { 0xffff } else { 0 },
            byte_count: self.byte_count,
            wqe_index: self.wqe as u16,
            is_send: self.is_send,
            opcode,
            ..Default::default()
        };
        let mut bytes = cqe.encode();
        if self.tag.is_some() || self.smac.is_some() {
            let old = CqeEthernet::decode(&bytes);
            let (tag, smac) = (
                self.tag.map_or(0, |tag| tag.0),
                self.smac.unwrap_or(old.smac),
            );
            CqeEthernet { tag, smac }.encode_into(&mut bytes);
        }
        if let Some(time) = time {
            // The kernel and rdma-core read a low part of 0 differently, so none is written.
            CqeTimestamp {
                high: (time >> 16) as u32,
                low: (time as u16).max(1),
            }
            .encode_into(&mut bytes);
        }
        if let Some(syndrome) = self.error {
            CqeError {
                vendor_error: 0,
                syndrome,
            }
            .encode_into(&mut bytes);
        }
        bytes
    }
}

/// How far `a` is ahead of `b`; 0 if it is behind.
fn ahead(a: u32, b: u32) -> u32 {
    Some(a.wrapping_sub(b) & INDEX_MASK)
        .filter(|&lead| lead <= INDEX_MASK / 2)
        .unwrap_or(0)
}

/// A request for an event.
#[derive(Clone, Copy)]
struct Armed {
    solicited_only: bool,
    sequence: u8,
}

pub struct Cq {
    cqn: u32,
    pub context: Vec<u8>,
    pub ring: Ring,
    pub uar: u32,
    pub eqn: u32,
    /// Where the consumer index is: in context memory on a mem-free card, on the bus on later cards.
    record: u64,
    pub timestamps: bool,
    pub ignore_overrun: bool,
    /// It keeps no CQE free. `mlx4_en` gives a ring a CQ of the same size, and fills the ring.
    pub fills: bool,
    pub failed: bool,
    producer: u32,
    /// As last read from the record, or as Tavor's doorbells have set it.
    consumer: u32,
    /// mlx5: the resizes since `consumer` last moved. Software consumes the CQE that ends a ring, but
    /// writes the record only when it next polls.
    resizes: u32,
    /// The CQEs since the last event.
    fresh: u32,
    /// The producer index after the last solicited CQE, if there is one since the last event.
    solicited: Option<u32>,
    armed: Option<Armed>,
    /// The sequence number of the last event. No more are sent until the driver shows that it saw it.
    unacknowledged: Option<u8>,
    period: Duration,
    max_count: u32,
    /// When an event that moderation holds back must be sent.
    deadline: Option<Instant>,
}

impl Cq {
    /// An empty CQ that is neither armed nor moderated.
    pub fn new(cqn: u32, context: Vec<u8>, ring: Ring, uar: u32, eqn: u32, record: u64) -> Self {
        Self {
            cqn,
            context,
            ring,
            uar,
            eqn,
            record,
            timestamps: false,
            ignore_overrun: false,
            fills: false,
            failed: false,
            producer: 0,
            consumer: 0,
            resizes: 0,
            fresh: 0,
            solicited: None,
            armed: None,
            unacknowledged: None,
            period: Duration::ZERO,
            max_count: 0,
            deadline: None,
        }
    }

    /// Holds each event back for `period_us`, or until there are `max_count` CQEs.
    pub fn moderate(&mut self, period_us: u64, max_count: u32) {
        (self.period, self.max_count) = (Duration::from_micros(period_us), max_count);
    }

    /// The consumer index and the producer index, as a context reports them.
    pub fn indexes(&self) -> (u32, u32) {
        (self.consumer & INDEX_MASK, self.producer & INDEX_MASK)
    }

    /// Moves the CQ to `ring`, which must have room for the unread CQEs.
    pub fn resize(&mut self, tables: &Tables, ring: Ring) -> Outcome {
        let old = self.ring.clone();
        let unread = self.unread(tables)?;
        if self.failed || unread >= ring.size() {
            return Err(if self.failed {
                Status::BAD_RES_STATE
            } else {
                Status::BAD_SIZE
            }
            .into());
        }
        // Software copies the unread CQEs over, and the card goes on after them.
        match tables.chip {
            _ if tables.family == Family::Mlx5 => {
                self.append(tables, &mlx5::resize_cqe(old.owner(tables, self.producer)))?;
                self.resizes = self.resizes.saturating_add(1);
            }
            Chip::Connectx => {
                ring.prepare(tables, self.producer.wrapping_add(1))?;
                let last = connectx::Cqe {
                    opcode: connectx::CQE_RESIZE,
                    owner: old.owner(tables, self.producer),
                    ..Default::default()
                };
                self.append(tables, &last.encode())?;
            }
            Chip::Tavor => {
                // Its indexes have no bits beyond the ring's.
                self.producer &= old.size() - 1;
                self.consumer = self.producer.wrapping_sub(unread);
                self.solicited = self.solicited.map(|_| self.producer);
            }
            Chip::Memfree => {}
        }
        self.ring = ring;
        Ok(())
    }

    /// The CQEs that software has not consumed.
    fn unread(&mut self, tables: &Tables) -> Result<u32, Denied> {
        match tables.chip {
            Chip::Tavor => {}
            Chip::Memfree => self.consumer = tables.record(self.record)?.counter,
            Chip::Connectx => {
                let mut bytes = [0; CqRecord::SIZE];
                tables.memory.read(self.record, &mut bytes)?;
                tables.recorder.note("record", "CQ", &bytes);
                let consumer = CqRecord::decode(&bytes).consumer_index;
                if consumer != self.consumer {
                    (self.consumer, self.resizes) = (consumer, 0);
                }
            }
        }
        Ok(ahead(self.producer, self.consumer).saturating_sub(self.resizes))
    }

    /// The model acts on the doorbell alone, but a card may read the record that goes with it.
    fn record_arming(&self, tables: &Tables) {
        if tables.recorder.is_on() && tables.chip == Chip::Memfree {
            let index = infinihost::CqContext::decode(&self.context).arm_record;
            if let Ok(address) = tables.record_address(self.uar, index) {
                let _ = tables.record(address);
            }
        }
    }

    /// Unless it `fills`, one CQE is kept free.
    fn is_full(&mut self, tables: &Tables) -> Result<bool, Denied> {
        let most = self.ring.size() - u32::from(!self.fills);
        if self.ignore_overrun
            || ahead(self.producer, self.consumer) < most
            || self.unread(tables)? < most
        {
            return Ok(false);
        }
        // Tavor's index comes by a posted write and so lags, but the ring itself tells.
        Ok(tables.chip != Chip::Tavor
            || !self.ring.is_returned(tables, self.producer.wrapping_add(1)))
    }

    fn append(&mut self, tables: &Tables, entry: &[u8]) -> Result<(), Denied> {
        self.ring.write(tables, self.producer, entry)?;
        self.producer = self.producer.wrapping_add(1);
        Ok(())
    }
}

/// The CQs that the card owns, by their index in their table.
#[derive(Default)]
pub struct Cqs {
    pub queues: FxHashMap<u32, Cq>,
    /// The CQs whose events moderation holds back, each with its deadline.
    pub timers: BTreeSet<(Instant, u32)>,
}

impl Cqs {
    pub fn has_cq(&self, tables: &Tables, cqn: u32) -> bool {
        self.queues
            .contains_key(&tables.placement.index(Kind::Cq, cqn))
    }

    /// Writes a CQE. If that fails, so does the CQ, and the QP must.
    pub fn complete(
        &mut self,
        function: &mut Function,
        events: &mut Events,
        errors: &mut Errors,
        cqn: u32,
        completion: &Completion,
    ) -> Result<(), Denied> {
        let index = function.tables.placement.index(Kind::Cq, cqn);
        let time = self
            .queues
            .get(&index)
            .filter(|cq| cq.timestamps)
            .map(|_| function.ticks());
        let entry: &mut [u8] = match function.tables.family {
            Family::Mlx5 => &mut completion.mlx5(&function.profile, function.ticks()),
            Family::ConnectX => &mut completion.connectx(time),
            Family::InfiniHost => &mut completion.infinihost(),
        };
        self.append_cqe(
            function,
            events,
            errors,
            index,
            entry,
            completion.solicited || completion.error.is_some(),
        )
    }

    pub fn append_cqe(
        &mut self,
        function: &mut Function,
        events: &mut Events,
        errors: &mut Errors,
        index: u32,
        entry: &mut [u8],
        solicited: bool,
    ) -> Result<(), Denied> {
        let cq = self
            .queues
            .get_mut(&index)
            .filter(|cq| !cq.failed)
            .ok_or(Denied)?;
        let tables = &function.tables;
        let owner = cq.ring.owner(tables, cq.producer);
        match tables.family {
            Family::Mlx5 => mlx5::set_owner(entry, owner),
            // Every kind of CQE has its owner bit where an EQE has.
            _ => Eqe {
                owner,
                ..Eqe::decode(entry)
            }
            .encode_into(entry),
        }
        let syndrome = match cq.is_full(tables) {
            Ok(true) => CQ_OVERRUN,
            Ok(false) if cq.append(tables, entry).is_ok() => {
                cq.fresh = cq.fresh.saturating_add(1);
                if solicited {
                    cq.solicited = Some(cq.producer);
                }
                self.notify(function, events, index);
                return Ok(());
            }
            _ => CQ_ACCESS_VIOLATION,
        };
        cq.failed = true;
        let number = cq.cqn;
        if syndrome == CQ_OVERRUN {
            errors.count_for_card(|c| &mut c.num_cqovf);
        }
        events.raise(
            function,
            EventType::CQ_ERROR,
            0,
            ObjectEvent { number, syndrome }.encode(),
        );
        Err(Denied)
    }

    /// Sends a completion event if one is due.
    fn notify(&mut self, function: &mut Function, events: &mut Events, index: u32) {
        let Some(cq) = self.queues.get_mut(&index) else {
            return;
        };
        let Some(armed) = cq.armed.filter(|_| cq.unacknowledged.is_none()) else {
            return;
        };
        if cq.fresh == 0 || (armed.solicited_only && cq.solicited.is_none()) {
            return;
        }
        if cq.fresh < cq.max_count && !cq.period.is_zero() {
            let deadline = *cq.deadline.get_or_insert(function.now + cq.period);
            if function.now < deadline {
                self.timers.insert((deadline, index));
                return;
            }
        }
        (cq.armed, cq.fresh, cq.solicited, cq.deadline) = (None, 0, None, None);
        cq.unacknowledged = Some(armed.sequence);
        let (eqn, data) = (
            cq.eqn,
            ObjectEvent {
                number: cq.cqn,
                syndrome: 0,
            }
            .encode(),
        );
        events.raise_on(
            function,
            eqn,
            Eqe {
                kind: EventType::COMPLETION,
                data,
                ..Default::default()
            },
        );
    }

    /// Ends a moderation period.
    pub fn cq_timer(
        &mut self,
        function: &mut Function,
        events: &mut Events,
        time: Instant,
        index: u32,
    ) {
        self.timers.remove(&(time, index));
        self.notify(function, events, index);
    }

    /// Tavor's way of saying that an event was seen.
    pub fn acknowledge_cq_event(&mut self, function: &mut Function, events: &mut Events, cqn: u32) {
        let index = function.tables.placement.index(Kind::Cq, cqn);
        if let Some(cq) = self.queues.get_mut(&index) {
            cq.unacknowledged = None;
            self.notify(function, events, index);
        }
    }

    pub fn ring_cq(
        &mut self,
        function: &mut Function,
        events: &mut Events,
        uar: u32,
        doorbell: CqDoorbell,
    ) {
        let CqDoorbell {
            sequence,
            command,
            cqn,
            param,
        } = doorbell;
        let index = function.tables.placement.index(Kind::Cq, cqn);
        let Some(cq) = self.queues.get_mut(&index).filter(|cq| cq.uar == uar) else {
            return function.monitor.stats.doorbells.ignored += 1;
        };
        function.monitor.stats.doorbells.cq += 1;
        cq.record_arming(&function.tables);
        let (solicited_only, consumed) = match (
            function.profile.chip,
            TavorCqCommand(command),
            CqCommand(command),
        ) {
            (Chip::Tavor, TavorCqCommand::INCREMENT_CI, _) => {
                return cq.consumer = cq.consumer.wrapping_add(param).wrapping_add(1)
            }
            (Chip::Tavor, TavorCqCommand::SET_CI, _) => {
                return cq.consumer = cq
                    .producer
                    .wrapping_sub(cq.producer.wrapping_sub(param) & (cq.ring.size() - 1));
            }
            (Chip::Tavor, TavorCqCommand::ARM, _) => (false, cq.consumer),
            (Chip::Tavor, TavorCqCommand::ARM_SOLICITED, _) => (true, cq.consumer),
            (Chip::Tavor, ..) => return,
            // The driver has not yet seen the event that answered this very request.
            _ if cq.unacknowledged == Some(sequence) => return,
            (_, _, command @ (CqCommand::ARM | CqCommand::ARM_SOLICITED)) => {
                cq.unacknowledged = None;
                (command == CqCommand::ARM_SOLICITED, param)
            }
            _ => return,
        };
        // CQEs that software has consumed need no event; those that crossed the doorbell do.
        cq.fresh = cq.fresh.min(ahead(cq.producer, consumed));
        cq.solicited = cq.solicited.filter(|&after| ahead(after, consumed) > 0);
        let solicited_only = solicited_only && cq.armed.is_none_or(|armed| armed.solicited_only);
        cq.armed = Some(Armed {
            solicited_only,
            sequence,
        });
        self.notify(function, events, index);
    }
}
