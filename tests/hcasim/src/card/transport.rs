// SPDX-License-Identifier: GPL-2.0

//! Running QPs: scheduling them, moving their packets to and from the ports, and failing them.

mod datagram;
mod offload;
mod requester;
mod responder;

pub use requester::Requester;
pub use responder::Responder;

use super::{
    cq::Completion,
    placement::Kind,
    protection::{Access, Owner},
    qp::{Path, Qp},
    receive_queue::MAX_CHAINS,
    send_queue::Piece,
    tables::Tables,
    Card, Timer,
};
use crate::{
    memory::Denied,
    packet::{Operation, Packet, MANAGEMENT_VL, MULTICAST_QPN},
    profile::Chip,
};
use prm::{
    event::EventType,
    mad::{PortState, PERMISSIVE_LID},
    packet::{Bth, Grh, Lrh},
    qp::{Migration, QpState, Service},
    wqe::{DataSegment, Syndrome},
};
use std::{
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

impl Tables {
    /// Reads `len` bytes at `offset` in a message.
    fn gather(
        &self,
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
                    let span = self.resolve(
                        owner,
                        entry.lkey,
                        Access::LocalRead,
                        entry.address,
                        entry.byte_count.into(),
                    )?;
                    self.read(span, at, &mut data[part])
                }
            },
        )?;
        Ok(data)
    }

    /// Writes `data` at `offset` in a message.
    fn scatter(
        &self,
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
                let span = self.resolve(
                    owner,
                    entry.lkey,
                    Access::LocalWrite,
                    entry.address.wrapping_add(at),
                    part.len() as u64,
                )?;
                self.write(span, 0, &data[part])
            },
        )
    }
}

impl Card {
    /// Gives a QP a turn soon.
    pub(super) fn wake(&mut self, qp: &mut Qp) {
        if !std::mem::replace(&mut qp.runnable, true) {
            self.state.runnable.push_back(qp.qpn);
        }
    }

    /// Gives a QP a turn no later than `time`.
    fn wake_at(&mut self, qp: &mut Qp, time: Instant) {
        if qp.timer.is_none_or(|set| time < set) {
            let timer = Timer::Qp(self.tables.placement.index(Kind::Qp, qp.qpn));
            if let Some(old) = qp.timer.replace(time) {
                self.state.timers.remove(&(old, timer));
            }
            self.state.timers.insert((time, timer));
        }
    }

    pub(super) fn qp_timer(&mut self, index: u32) {
        self.with_qp(index, |card, qp| {
            qp.timer = None;
            card.wake(qp);
        });
    }

    pub(super) fn run_next_qp(&mut self) {
        let Some(qpn) = self.state.runnable.pop_front() else {
            return;
        };
        self.with_qp(qpn, |card, qp| {
            qp.runnable = false;
            card.run_responder(qp);
            card.run_requester(qp);
            card.flush(qp);
        });
    }

    /// Moves a QP to Error, with an event if no completion tells of it. Its next turn flushes it.
    pub(super) fn fail_qp(&mut self, qp: &mut Qp, event: Option<EventType>) {
        if qp.state != QpState::ERROR {
            qp.state = QpState::ERROR;
            qp.responder.failed_at = Some(self.now);
            qp.responder.report_last_wqe = qp.attributes.srqn.is_some();
            if let Some(event) = event {
                self.raise_for(event, qp.qpn);
            }
            self.wake(qp);
        }
    }

    /// Writes a completion of a QP, which fails if its CQ does.
    fn report(&mut self, qp: &mut Qp, cqn: u32, completion: Completion) {
        if let Some(syndrome) = completion.error {
            self.count_syndrome(qp, completion.is_send, syndrome);
        }
        if self
            .complete(
                cqn,
                &Completion {
                    qpn: qp.qpn,
                    ..completion
                },
            )
            .is_err()
        {
            self.fail_qp(qp, Some(EventType::WQ_CATASTROPHIC));
        }
    }

    /// Completes requests with an error: the first with `syndrome`, and the rest as flushed. Each is
    /// given by its id, and by whether a doorbell of its own announced it.
    fn report_failed(
        &mut self,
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
        // Tavor writes one entry, and the driver follows the links to the rest.
        let batch = if self.profile.chip == Chip::Tavor {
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
            self.report(qp, cqn, completion);
            syndrome = Syndrome::FLUSHED;
        }
    }

    /// Completes whatever a QP in an error state holds.
    pub(super) fn flush(&mut self, qp: &mut Qp) {
        if [QpState::SQ_ERROR, QpState::ERROR].contains(&qp.state) {
            self.flush_sends(qp, Syndrome::FLUSHED);
        }
        let Some(since) = qp.responder.failed_at else {
            return;
        };
        self.abort_receive(qp, Syndrome::FLUSHED);
        if std::mem::take(&mut qp.responder.report_last_wqe) {
            self.raise_for(EventType::LAST_WQE_REACHED, qp.qpn);
        }
        let Some(queue) = &mut qp.receives else {
            return;
        };
        let taken = std::iter::from_fn(|| queue.take(&self.tables).ok().flatten());
        let requests = Vec::from_iter(taken.take(MAX_CHAINS).map(|receive| (receive.id, true)));
        self.report_failed(qp, false, &requests, Syndrome::FLUSHED);
        if self.profile.chip != Chip::Tavor {
            // Receives come with no doorbell.
            self.wake_at(
                qp,
                self.now + ((self.now - since) / 4).clamp(FLUSH_POLL.start, FLUSH_POLL.end),
            );
        }
    }

    /// A packet from `qp` along `path`, with no extended headers or payload yet.
    fn packet(&self, qp: &Qp, path: &Path, operation: Operation, psn: u32) -> Packet {
        let Ok(number) = self.port_number(path.port.into()) else {
            return Packet::default();
        };
        let port = self.port(number);
        let slid = port.info.lid | u16::from(path.path_bits) & port.path_mask();
        let grh = path.grh.then(|| Grh {
            traffic_class: path.traffic_class,
            flow_label: path.flow_label,
            hop_limit: path.hop_limit,
            sgid: port.gid(usize::from(path.gid_index) % port.guid_count()),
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
            grh,
            bth,
            ..Default::default()
        }
    }

    /// Sends a packet out of a port, or back into the card if it is for that port.
    pub(super) fn transmit(&mut self, number: u8, mut packet: Packet) {
        if self.port_number(number.into()).is_err() {
            return;
        }
        packet.seal();
        self.stats.packets.sent += 1;
        let port = self.port_mut(number);
        let smp = packet.is_smp() && packet.bth.qpn == 0;
        if smp && port.has_lid(packet.lrh.dlid) {
            return self.state.looped.push_back((number, packet));
        }
        let passes = if smp {
            port.is_up()
        } else {
            port.info.state == PortState::ACTIVE && packet.lrh.vl != MANAGEMENT_VL
        };
        if !passes {
            port.counters.transmit_discards += 1;
        } else if port.has_lid(packet.lrh.dlid) {
            self.state.looped.push_back((number, packet));
        } else {
            port.counters.sent(&packet);
            if packet.is_multicast() {
                self.state.looped.push_back((number, packet.clone()));
            }
            self.output.push((number, packet));
        }
    }

    /// Takes a packet from the link on a port.
    pub(crate) fn receive(&mut self, number: u8, packet: Packet) {
        if self.is_dead() {
            return;
        }
        let port = self.port_mut(number);
        port.counters.received(&packet);
        let for_us = port.has_lid(packet.lrh.dlid);
        let passes = match packet.is_smp() {
            true => for_us || packet.lrh.dlid == PERMISSIVE_LID,
            false => port.info.state >= PortState::ARMED && (for_us || packet.is_multicast()),
        };
        if passes {
            self.accept(number, packet);
            self.note_stray_dma(None);
        }
    }

    /// Gives a packet to the QPs that it is for.
    pub(super) fn accept(&mut self, port: u8, packet: Packet) {
        self.stats.packets.received += 1;
        let qpn = packet.bth.qpn;
        if packet.is_smp() != (qpn == 0) || self.consume_smp(port, &packet) {
            return;
        }
        if packet.is_multicast() {
            let Some(grh) = packet.grh.filter(|_| qpn == MULTICAST_QPN) else {
                return;
            };
            let own = self.port(port).has_lid(packet.lrh.slid);
            for member in self.members(grh.dgid) {
                if !(own && member.block_loopback && member.qpn == packet.deth.source_qpn) {
                    self.deliver(port, member.qpn, packet.clone());
                }
            }
        } else if packet
            .grh
            .is_none_or(|grh| self.port(port).has_gid(grh.dgid))
        {
            match self.state.special_qps.get(qpn as usize) {
                Some(&first) => self.deliver(port, first + u32::from(port) - 1, packet),
                None => self.deliver(port, qpn, packet),
            }
        }
    }

    fn deliver(&mut self, port: u8, qpn: u32, packet: Packet) {
        let smp = packet.is_smp();
        let taken = self.with_qp(qpn, |card, qp| {
            let ready = ![QpState::INIT, QpState::ERROR].contains(&qp.state);
            if qp.qpn != qpn
                || !ready
                || !packet.is_for(qp.attributes.service)
                || !card.admit(port, qp, &packet)
            {
                return;
            }
            match packet.operation() {
                Some(operation) if operation.is_response() => {
                    card.take_response(qp, operation, &packet)
                }
                _ => card.take_request(qp, packet),
            }
        });
        if smp && taken.is_none() {
            self.port_mut(port).counters.vl15_dropped += 1;
        }
    }

    /// Checks a packet's path and keys against a QP, and follows a request to migrate.
    fn admit(&mut self, number: u8, qp: &mut Qp, packet: &Packet) -> bool {
        let datagram = [Service::UD, Service::MLX].contains(&qp.attributes.service);
        match (qp.attributes.migration, packet.bth.migrated) {
            _ if datagram => {}
            (Migration::REARM, false) => qp.attributes.migration = Migration::ARMED,
            (Migration::ARMED, true)
                if (qp.attributes.alternate.port, qp.attributes.alternate.dlid)
                    == (number, packet.lrh.slid) =>
            {
                self.migrate(qp)
            }
            (Migration::ARMED, true) => {
                self.raise_for(EventType::PATH_MIGRATION_FAILED, qp.qpn);
                return false;
            }
            _ => {}
        }
        if qp.attributes.primary.port != number {
            return false;
        }
        if self.pkey_index(qp, packet).is_none() {
            let info = &mut self.port_mut(number).info;
            info.pkey_violations = info.pkey_violations.saturating_add(1);
            return false;
        }
        let qkey = if packet.bth.qpn == 1 {
            prm::packet::GSI_QKEY
        } else {
            qp.attributes.qkey
        };
        if datagram && !packet.is_smp() && packet.deth.qkey != qkey {
            let info = &mut self.port_mut(number).info;
            info.qkey_violations = info.qkey_violations.saturating_add(1);
            return false;
        }
        true
    }

    /// The entry of the P_Key table that admits a packet. QP0 takes any key, and QP1 any in the table.
    fn pkey_index(&self, qp: &Qp, packet: &Packet) -> Option<usize> {
        let port = self.port(self.port_number(qp.attributes.primary.port.into()).ok()?);
        let admits = |index: &usize| port.admits(*index, packet.bth.pkey);
        match packet.bth.qpn {
            0 => Some(0),
            1 => (0..port.pkey_count()).find(admits),
            _ => Some(qp.attributes.primary.pkey_index.into()).filter(admits),
        }
    }
}
