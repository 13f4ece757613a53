// SPDX-License-Identifier: GPL-2.0

//! Owns the data path: it schedules the QPs, moves their packets to and from the ports, and fails
//! them.

pub mod cq;
mod datagram;
pub mod diagnostics;
pub mod eq;
pub mod ethernet;
mod kernel_queues;
pub mod limits;
mod mad;
pub mod multicast;
mod offload;
pub mod ports;
pub mod qp;
pub mod receive_queue;
mod requester;
mod responder;
mod secure_host;
pub mod send_queue;
pub mod srq;

pub use requester::Requester;
pub use responder::Responder;

use super::function::{
    placement::Kind,
    protection::{Access, Owner},
    tables::Tables,
    Function,
};
use crate::{
    memory::Denied,
    packet::{Operation, Packet, MULTICAST_QPN},
    profile::{Chip, Profile},
    stats::Objects,
};
use cq::{Completion, Cqs};
use diagnostics::Errors;
use eq::Events;
use kernel_queues::KernelQueues;
use limits::port_number;
use multicast::Groups;
use ports::Node;
use prm::{
    connectx::PROTOCOL_IB,
    event::{EventType, ObjectEvent},
    mad::{PortState, PERMISSIVE_LID},
    mlx5::QueueType,
    packet::{Bth, Grh, Lrh},
    qp::{Migration, QpState, Service},
    wqe::{DataSegment, Syndrome},
    Layout,
};
use qp::{Path, Qp, Role, Stall};
use receive_queue::MAX_CHAINS;
use rustc_hash::FxHashMap;
use send_queue::Piece;
use srq::Srqs;
use std::{
    collections::{BTreeSet, VecDeque},
    ops::Range,
    time::{Duration, Instant},
};

/// The most packets that a QP sends in each direction before the next QP's turn.
const BURST: usize = 16;
/// How soon, and at the least how often, a failed QP's doorbell record is read for more to flush.
const FLUSH_POLL: Range<Duration> = Duration::from_millis(1)..Duration::from_millis(250);

/// Calls `visit` on each of `pieces` that overlaps the `len` bytes at `offset`, with the offset in
/// that piece and the overlap's place in the range.
fn overlaps<P>(
    pieces: &[P],
    size: impl Fn(&P) -> u64,
    mut offset: u64,
    len: usize,
    mut visit: impl FnMut(&P, u64, Range<usize>) -> Result<(), Denied>,
) -> Result<(), Syndrome> {
    if offset + len as u64 > pieces.iter().map(&size).sum() {
        return Err(Syndrome::LOCAL_LENGTH);
    }
    let mut done = 0;
    for piece in pieces {
        let count = size(piece).saturating_sub(offset).min((len - done) as u64) as usize;
        if count > 0 {
            visit(piece, offset, done..done + count)
                .map_err(|Denied| Syndrome::LOCAL_PROTECTION)?;
            done += count;
        }
        offset = offset.saturating_sub(size(piece));
    }
    Ok(())
}

/// Reads `len` bytes at `offset` in a message.
fn gather(
    tables: &Tables,
    owner: Owner,
    pieces: &[Piece],
    offset: u64,
    len: usize,
) -> Result<Vec<u8>, Syndrome> {
    let mut data = vec![0; len];
    overlaps(
        pieces,
        Piece::len,
        offset,
        len,
        |piece, at, part| match piece {
            Piece::Inline(bytes) => {
                data[part.clone()].copy_from_slice(&bytes[at as usize..][..part.len()]);
                Ok(())
            }
            Piece::Entry(entry) => {
                let span = tables.resolve(
                    owner,
                    entry.lkey,
                    Access::LocalRead,
                    entry.address,
                    entry.byte_count.into(),
                )?;
                tables.read(span, at, &mut data[part])
            }
        },
    )?;
    Ok(data)
}

/// Writes `data` at `offset` in a message.
fn scatter(
    tables: &Tables,
    owner: Owner,
    entries: &[DataSegment],
    offset: u64,
    data: &[u8],
) -> Result<(), Syndrome> {
    overlaps(
        entries,
        |entry| entry.byte_count.into(),
        offset,
        data.len(),
        |entry, at, part| {
            let span = tables.resolve(
                owner,
                entry.lkey,
                Access::LocalWrite,
                entry.address.wrapping_add(at),
                part.len() as u64,
            )?;
            tables.write(span, 0, &data[part])
        },
    )
}

/// An object that waits for a time, by its index in its table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Qp(u32),
    Cq(u32),
}

/// The data path: the queues that firmware has made, and the ports that they use.
pub struct Transport {
    pub node: Node,
    pub events: Events,
    pub cqs: Cqs,
    pub srqs: Srqs,
    pub groups: Groups,
    pub errors: Errors,
    pub kernel_queues: KernelQueues,
    /// The QPs that are not in Reset, by their index in their table.
    pub qps: FxHashMap<u32, Box<Qp>>,
    /// The numbers of port 1's QP0 and QP1. Port 2's follow them.
    pub special_qps: [u32; 2],
    /// The QPs that have work.
    runnable: VecDeque<u32>,
    /// The QPs that wait, each with its time.
    pub timers: BTreeSet<(Instant, u32)>,
}

impl Transport {
    pub fn new(profile: &Profile, guid: u64) -> Self {
        Self {
            node: Node::new(profile, guid),
            events: Events::default(),
            cqs: Cqs::default(),
            srqs: Srqs::default(),
            groups: Groups::default(),
            errors: Errors::default(),
            kernel_queues: KernelQueues::default(),
            qps: FxHashMap::default(),
            special_qps: [0; 2],
            runnable: VecDeque::new(),
            timers: BTreeSet::new(),
        }
    }

    /// Forgets every object and all work. The ports stay as they are.
    pub fn clear(&mut self) {
        self.node.looped.clear();
        self.node.looped_frames.clear();
        self.events = Events::default();
        self.cqs = Cqs::default();
        self.srqs = Srqs::default();
        self.groups = Groups::default();
        self.errors = Errors::default();
        self.kernel_queues = KernelQueues::default();
        self.qps = FxHashMap::default();
        self.special_qps = [0; 2];
        self.runnable.clear();
        self.timers.clear();
    }

    /// Whether a QP or a packet waits for its turn.
    pub fn has_work(&self) -> bool {
        let node = &self.node;
        let packets = node.looped.len() + node.output.len();
        self.runnable.len() + packets + node.looped_frames.len() + node.frames.len() > 0
    }

    /// The timer that ends first.
    pub fn next_timer(&self) -> Option<(Instant, Timer)> {
        let qp = self
            .timers
            .first()
            .map(|&(time, index)| (time, Timer::Qp(index)));
        let cq = self
            .cqs
            .timers
            .first()
            .map(|&(time, index)| (time, Timer::Cq(index)));
        qp.into_iter().chain(cq).min()
    }

    /// The objects that the card owns.
    pub fn objects(&self, function: &Function) -> Objects {
        Objects {
            eq: self.events.count(),
            cq: self.cqs.queues.len(),
            qp: self.qps.len(),
            srq: self.srqs.queues.len(),
            mpt: function.tables.regions.count() + function.tables.mkeys.keys.len(),
            mcg: self.groups.count_groups(function),
            ..Default::default()
        }
    }

    /// Serves the timers that have ended.
    pub fn run_timers(&mut self, function: &mut Function) {
        while let Some((time, timer)) = self.next_timer().filter(|(time, _)| *time <= function.now)
        {
            match timer {
                Timer::Qp(index) => self.qp_timer(function, time, index),
                Timer::Cq(index) => self.cqs.cq_timer(function, &mut self.events, time, index),
            }
        }
    }

    /// Delivers the packets that the card has sent to itself.
    pub fn run_loopback(&mut self, function: &mut Function) {
        while let Some((port, packet)) = self.node.looped.pop_front() {
            self.accept(function, port, packet);
        }
        while let Some((port, frame)) = self.node.looped_frames.pop_front() {
            self.accept_frame(function, port, &frame, true);
        }
    }

    /// Stops the send queues of all rings, or lets them go on.
    pub fn stall_rings(&mut self, function: &mut Function, stall: bool) {
        let is_ring = |qp: &Qp| matches!(qp.attributes.role, Role::Ring { .. });
        let rings = self.qps.values().filter(|qp| is_ring(qp));
        for qpn in Vec::from_iter(rings.map(|qp| qp.qpn)) {
            self.with_qp(function, qpn, |transport, _, qp| {
                qp.stall = if stall { Stall::Set } else { Stall::None };
                transport.wake(qp);
            });
        }
    }

    /// Gives a QP a turn soon.
    pub fn wake(&mut self, qp: &mut Qp) {
        if !std::mem::replace(&mut qp.runnable, true) {
            self.runnable.push_back(qp.qpn);
        }
    }

    /// Gives a QP a turn no later than `time`.
    pub fn wake_at(&mut self, tables: &Tables, qp: &mut Qp, time: Instant) {
        if qp.timer.is_none_or(|set| time < set) {
            let index = tables.placement.index(Kind::Qp, qp.qpn);
            if let Some(old) = qp.timer.replace(time) {
                self.timers.remove(&(old, index));
            }
            self.timers.insert((time, index));
        }
    }

    fn qp_timer(&mut self, function: &mut Function, time: Instant, index: u32) {
        self.timers.remove(&(time, index));
        self.with_qp(function, index, |transport, _, qp| {
            qp.timer = None;
            transport.wake(qp);
        });
    }

    pub fn run_next_qp(&mut self, function: &mut Function) {
        let Some(qpn) = self.runnable.pop_front() else {
            return;
        };
        self.with_qp(function, qpn, |transport, function, qp| {
            qp.runnable = false;
            transport.run_responder(function, qp);
            transport.run_requester(function, qp);
            transport.flush(function, qp);
        });
    }

    /// Moves a QP to Error, with an event if no CQE tells of it. Its next turn flushes it.
    pub fn fail_qp(&mut self, function: &mut Function, qp: &mut Qp, event: Option<EventType>) {
        if qp.state != QpState::ERROR {
            qp.state = QpState::ERROR;
            qp.responder.failed_at = Some(function.now);
            qp.responder.report_last_wqe = qp.attributes.srqn.is_some();
            if let Some(event) = event {
                // mlx5's EQs take the kind of queue from the subtype, which is 0 for a QP.
                let queue = if qp.attributes.role.is_sq() {
                    QueueType::SQ
                } else {
                    QueueType::QP
                };
                let data = ObjectEvent {
                    number: qp.qpn,
                    syndrome: 0,
                };
                self.events.raise(function, event, queue.0, data.encode());
            }
            self.wake(qp);
        }
    }

    /// Writes a CQE of a QP, which fails if its CQ does.
    fn report(&mut self, function: &mut Function, qp: &mut Qp, cqn: u32, completion: Completion) {
        if let Some(syndrome) = completion.error {
            self.errors
                .count_syndrome(&function.profile, qp, completion.is_send, syndrome);
        }
        let xrc_srq = completion
            .srqn
            .filter(|_| qp.attributes.service == Service::XRC);
        let xrc_srq = xrc_srq.and_then(|srqn| self.srqs.queues.get(&srqn));
        let user_index = xrc_srq.map_or(qp.attributes.user_index, |srq| srq.user_index);
        if self
            .cqs
            .complete(
                function,
                &mut self.events,
                &mut self.errors,
                cqn,
                &Completion {
                    qpn: qp.qpn,
                    user_index,
                    ..completion
                },
            )
            .is_err()
        {
            self.fail_qp(function, qp, Some(EventType::WQ_CATASTROPHIC));
        }
    }

    /// Completes requests with an error: the first with `syndrome`, and the rest as flushed. Each is
    /// given by its id, and by whether a doorbell of its own announced it.
    fn report_failed(
        &mut self,
        function: &mut Function,
        qp: &mut Qp,
        is_send: bool,
        requests: &[(u32, bool)],
        mut syndrome: Syndrome,
    ) {
        let cqn = if is_send {
            qp.attributes.send_cqn
        } else {
            qp.attributes.receive_cqn
        };
        // Tavor writes one CQE, and the driver follows the links to the rest.
        let batch = if function.profile.chip == Chip::Tavor {
            MAX_CHAINS
        } else {
            1
        };
        for requests in requests.chunks(batch) {
            let doorbell_count = requests[1..]
                .iter()
                .filter(|(_, doorbell)| *doorbell)
                .count() as u16;
            let completion = Completion {
                wqe: requests[0].0,
                is_send,
                error: Some(syndrome),
                doorbell_count,
                ..Default::default()
            };
            self.report(function, qp, cqn, completion);
            syndrome = Syndrome::FLUSHED;
        }
    }

    /// Completes whatever a QP in an error state holds.
    pub fn flush(&mut self, function: &mut Function, qp: &mut Qp) {
        if [QpState::SQ_ERROR, QpState::ERROR].contains(&qp.state) {
            self.flush_sends(function, qp, Syndrome::FLUSHED);
        }
        let Some(since) = qp.responder.failed_at else {
            return;
        };
        self.abort_receive(function, qp, Syndrome::FLUSHED);
        if std::mem::take(&mut qp.responder.report_last_wqe) {
            self.events
                .raise_for(function, EventType::LAST_WQE_REACHED, qp.qpn);
        }
        let Some(queue) = &mut qp.receives else {
            return;
        };
        let taken = std::iter::from_fn(|| queue.take(&function.tables).ok().flatten());
        let requests = Vec::from_iter(taken.take(MAX_CHAINS).map(|receive| (receive.id, true)));
        self.report_failed(function, qp, false, &requests, Syndrome::FLUSHED);
        if function.profile.chip != Chip::Tavor {
            // Receives come with no doorbell.
            self.wake_at(
                &function.tables,
                qp,
                function.now + ((function.now - since) / 4).clamp(FLUSH_POLL.start, FLUSH_POLL.end),
            );
        }
    }

    /// A packet from `qp` along `path`, with no extended headers or payload yet.
    fn packet(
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
    fn accept(&mut self, function: &mut Function, port: u8, packet: Packet) {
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

    fn deliver(&mut self, function: &mut Function, port: u8, qpn: u32, packet: Packet) {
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
    fn pkey_index(&self, profile: &Profile, qp: &Qp, packet: &Packet) -> Option<usize> {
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

    /// Runs `act` on a QP, which is out of the card's table meanwhile.
    pub fn with_qp<T>(
        &mut self,
        function: &mut Function,
        qpn: u32,
        act: impl FnOnce(&mut Self, &mut Function, &mut Qp) -> T,
    ) -> Option<T> {
        let index = function.tables.placement.index(Kind::Qp, qpn);
        let mut qp = self.qps.remove(&index)?;
        let result = act(self, function, &mut qp);
        self.qps.insert(index, qp);
        Some(result)
    }

    /// Forgets the QP at `index`, and says whether there was one.
    pub fn remove_qp(&mut self, index: u32) -> bool {
        let qp = self.qps.remove(&index);
        if let Some(time) = qp.as_ref().and_then(|qp| qp.timer) {
            self.timers.remove(&(time, index));
        }
        qp.is_some()
    }

    /// Gives a doorbell to its QP, if it came through that QP's UAR.
    pub fn ring_qp(
        &mut self,
        function: &mut Function,
        uar: u32,
        qpn: u32,
        note: impl FnOnce(&mut Qp),
    ) {
        let taken = self.with_qp(function, qpn, |transport, _, qp| {
            (qp.attributes.uar == uar).then(|| {
                note(qp);
                transport.wake(qp);
            })
        });
        function.monitor.stats.doorbells.ignored += u64::from(taken.flatten().is_none());
    }

    /// Moves a QP to its alternate path.
    pub fn migrate(&mut self, function: &mut Function, qp: &mut Qp) {
        qp.attributes.primary = qp.attributes.alternate;
        qp.attributes.migration = Migration::MIGRATED;
        self.events
            .raise_for(function, EventType::PATH_MIGRATED, qp.qpn);
    }

    /// Learns the kernel's UAR from a new QP, if that is QP0 or QP1.
    pub fn note_kernel_uar(&mut self, qpn: u32, uar: u32) {
        if self.is_special(qpn) {
            self.kernel_queues.uar = Some(uar);
        }
    }

    /// Whether CONF_SPECIAL_QP has made `qpn` a port's QP0 or QP1.
    pub fn is_special(&self, qpn: u32) -> bool {
        qpn > 1 && self.special_qps.contains(&(qpn & !1))
    }
}
