// SPDX-License-Identifier: GPL-2.0

//! Owns the data path: it keeps the QPs, and gives each its turn.

mod buffers;
mod completions;
pub mod cq;
mod datagram;
mod delivery;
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

use super::function::{placement::Kind, tables::Tables, Function};
use crate::{profile::Profile, stats::Objects};
use buffers::{gather, scatter};
use cq::Cqs;
use diagnostics::Errors;
use eq::Events;
use kernel_queues::KernelQueues;
use multicast::Groups;
use ports::Node;
use prm::{event::EventType, qp::Migration};
use qp::{Qp, Role, Stall};
use rustc_hash::FxHashMap;
use srq::Srqs;
use std::{
    collections::{BTreeSet, VecDeque},
    time::Instant,
};

/// The most packets that a QP sends in each direction before the next QP's turn.
const BURST: usize = 16;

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
