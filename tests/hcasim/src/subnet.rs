// SPDX-License-Identifier: GPL-2.0

//! A running InfiniBand subnet: it trains the links of a topology, and carries packets over them.
//!
//! A node is a [`switch`], a passive [`host`], or a card, which the caller owns. The work for a
//! packet depends on its path alone, and a subnet in which nothing moves costs no time.
//! [`faults`] has what a user can do to it during a run.

mod faults;
mod host;
pub mod manager;
mod switch;

pub(crate) use faults::Fate;
pub use faults::{Degradation, PortReport};

use crate::{
    agent::{self, Port},
    capture::Captures,
    fabric::Next,
    packet::Packet,
    topology::{End, Kind, Link, Node, Rate, Topology},
};
use host::Host;
use parking_lot::Mutex;
use prm::mad::{MlnxPortInfo, NodeInfo, PortInfo};
use rustc_hash::{FxHashMap, FxHashSet};
use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    sync::Arc,
    time::Instant,
};
use switch::Switch;

/// A packet that has crossed so many links is in a loop. A subnet manager reaches no further than
/// 63 links, so no route is half as long.
const MAX_HOPS: u8 = 255;
/// The size of the P_Key tables of switches and passive hosts.
const PKEYS: usize = 32;

/// The cards in a subnet. A port has the same number there as on its card.
pub(crate) trait Cards {
    fn port(&mut self, card: usize, port: u8) -> &mut Port;
    fn set_link(&mut self, card: usize, port: u8, up: bool);
    fn receive(&mut self, card: usize, port: u8, packet: Packet);
}

/// A card's place, and what its ports can do.
#[derive(Clone, Copy)]
pub(crate) struct Placed {
    pub card: usize,
    pub info: PortInfo,
    pub mlnx: MlnxPortInfo,
}

enum Device {
    Switch(Box<Switch>),
    Host(Host),
    Card(usize),
}

/// What a switch or a passive host has done about a packet or a change of link.
#[derive(Default)]
pub(crate) struct Effects {
    /// Packets on their way out, each with its port and whether the node itself made it.
    pub packets: Vec<(u8, Packet, bool)>,
    /// Ports that the subnet manager has told to train again.
    retrain: Vec<u8>,
}

/// How far a packet has come.
#[derive(Clone, Default)]
struct Journey {
    hops: u8,
    /// The switches that any copy of a multicast packet has reached. A limit on hops would not
    /// stop copies that multiply in a loop.
    reached: Option<Arc<Mutex<FxHashSet<usize>>>>,
}

/// A packet on a link.
struct Flight {
    to: End,
    packet: Packet,
    journey: Journey,
}

struct LinkState {
    plugged: bool,
    /// Whether the node at each end has power, and wants a link.
    willing: [bool; 2],
    up: bool,
    /// What its ends and its cable can do.
    rate: Rate,
    degradation: Degradation,
}

pub(crate) struct Subnet {
    pub topology: Topology,
    pub captures: Captures,
    /// By node.
    placed: FxHashMap<usize, Placed>,
    devices: Vec<Device>,
    links: Vec<LinkState>,
    /// The nodes that are turned off.
    off: FxHashSet<usize>,
    arriving: VecDeque<Flight>,
    /// By the time of arrival, and then in the order of sending.
    delayed: BTreeMap<(Instant, u64), Flight>,
    delays: u64,
    /// When each link that has symbol errors gets its next.
    symbol_errors_due: BTreeMap<usize, Instant>,
    /// Links that train again once the packets on their way have arrived.
    to_train: Vec<usize>,
    /// Empty between calls, and kept for its memory.
    effects: Effects,
    random: fastrand::Rng,
    pub now: Instant,
}

/// The NodeInfo of `node`, but for what depends on the port.
fn node_info(node: &Node) -> NodeInfo {
    NodeInfo {
        node_type: node.kind as u8,
        num_ports: node.port_count(),
        system_image_guid: node.system_image_guid,
        node_guid: node.guid,
        partition_cap: PKEYS as u16,
        device_id: node.device_id,
        vendor_id: node.vendor_id,
        ..agent::node_info()
    }
}

impl Subnet {
    /// Starts with every link up but those of the cards, which are `placed` at some of the nodes.
    pub fn new(
        topology: Topology,
        placed: FxHashMap<usize, Placed>,
        cards: &mut impl Cards,
        seed: u64,
        now: Instant,
    ) -> Self {
        let state = |link: &Link| {
            let cards = link.ends.map(|end| placed.get(&end.node));
            let rates = cards.iter().flatten();
            let rates = rates.map(|card| Rate::of(&card.info, &card.mlnx));
            let rate = rates.chain(link.rate).reduce(Rate::common);
            LinkState {
                plugged: true,
                willing: cards.map(|card| card.is_none()),
                up: false,
                rate: rate.unwrap_or(Rate::ASSUMED),
                degradation: Degradation::default(),
            }
        };
        let mut subnet = Self {
            links: topology.links.iter().map(state).collect(),
            topology,
            captures: Captures::default(),
            placed,
            devices: Vec::new(),
            off: FxHashSet::default(),
            arriving: VecDeque::new(),
            delayed: BTreeMap::new(),
            delays: 0,
            symbol_errors_due: BTreeMap::new(),
            to_train: Vec::new(),
            effects: Effects::default(),
            random: fastrand::Rng::with_seed(seed),
            now,
        };
        let nodes = 0..subnet.topology.nodes.len();
        subnet.devices = nodes.map(|node| subnet.new_device(node)).collect();
        for link in 0..subnet.links.len() {
            subnet.train(link, false, cards);
        }
        subnet
    }

    /// A port of a switch or a passive host. One that faces a card can do what the card can.
    fn new_port(&self, end: End) -> Port {
        let (info, mlnx) = match self.topology.link_at(end) {
            Some(link) => match self.placed.get(&self.topology.links[link].far(end).node) {
                Some(card) => (card.info, card.mlnx),
                None => self.links[link].rate.port_info(),
            },
            None => {
                let spare = PortInfo {
                    link_speed_supported: 7,
                    link_speed_active: 1,
                    ..agent::port_info()
                };
                (spare, MlnxPortInfo::default())
            }
        };
        let node = &self.topology.nodes[end.node];
        let info = PortInfo {
            lid: node.ports[usize::from(end.port)].lid,
            capability_mask: 0,
            mtu_cap: 5,
            vl_cap: 4,
            ..info
        };
        Port::new(info, mlnx, node.address(end.port).guid, 1, PKEYS)
    }

    /// A node as it is when it gets power.
    fn new_device(&self, node: usize) -> Device {
        let plan = &self.topology.nodes[node];
        let ports = |first: u8| {
            let numbers = first..=plan.port_count();
            Vec::from_iter(numbers.map(|port| self.new_port(End { node, port })))
        };
        match (self.placed.get(&node), plan.kind) {
            (Some(placed), _) => Device::Card(placed.card),
            (None, Kind::Switch) => Device::Switch(Box::new(Switch::new(plan, ports(0)))),
            (None, _) => Device::Host(Host::new(plan, ports(1))),
        }
    }

    pub fn port<'a>(&'a mut self, end: End, cards: &'a mut impl Cards) -> &'a mut Port {
        match &mut self.devices[end.node] {
            Device::Switch(switch) => &mut switch.ports[usize::from(end.port)],
            Device::Host(host) => host.port(end.port),
            Device::Card(card) => cards.port(*card, end.port),
        }
    }

    #[cfg(test)]
    pub fn switch(&mut self, node: usize) -> &mut Switch {
        match &mut self.devices[node] {
            Device::Switch(switch) => switch,
            _ => panic!("node {node} is no switch"),
        }
    }

    /// The bytes of all forwarding tables.
    pub fn table_bytes(&self) -> usize {
        let of_device = |device: &Device| match device {
            Device::Switch(switch) => switch.table_bytes(),
            _ => 0,
        };
        self.devices.iter().map(of_device).sum()
    }

    pub fn is_plugged(&self, link: usize) -> bool {
        self.links[link].plugged
    }

    /// Says whether the port at `end` would have a link, and trains that.
    pub fn set_willing(&mut self, end: End, willing: bool, cards: &mut impl Cards) {
        if let Some(link) = self.topology.link_at(end) {
            let side = usize::from(self.topology.links[link].ends[1] == end);
            self.links[link].willing[side] = willing;
            self.train(link, false, cards);
        }
    }

    /// Brings a link to the state that its cable and its two ends allow. With `retrain`, or if an
    /// end asks for that, a link that is up goes down first.
    fn train(&mut self, link: usize, mut retrain: bool, cards: &mut impl Cards) {
        let (ends, state) = (self.topology.links[link].ends, &self.links[link]);
        let mut wanted = state.plugged && state.willing == [true; 2];
        for end in ends {
            let port = self.port(end, cards);
            wanted &= !port.is_disabled();
            retrain |= mem::take(&mut port.retrain);
        }
        let up = self.links[link].up;
        if wanted && !up {
            let [a, b] = ends.map(|end| self.port(end, cards).info);
            self.port(ends[0], cards).agree_with(&b);
            self.port(ends[1], cards).agree_with(&a);
        }
        for next in [up && wanted && !retrain, wanted] {
            if mem::replace(&mut self.links[link].up, next) == next {
                continue;
            }
            let state = &self.links[link];
            let rate = state.degradation.limit(state.rate);
            for end in ends {
                rate.apply(self.port(end, cards));
                match &mut self.devices[end.node] {
                    Device::Switch(switch) => switch.set_link(end.port, next, &mut self.effects),
                    Device::Host(host) => host.port(end.port).set_link(next),
                    Device::Card(card) => cards.set_link(*card, end.port, next),
                }
                self.carry_out(end.node, &Journey::default(), cards);
            }
        }
    }

    /// Puts a card's packet on the link at `from`. It gets to the other end no sooner than `held`.
    pub fn send(
        &mut self,
        from: End,
        packet: Packet,
        held: Option<Instant>,
        cards: &mut impl Cards,
    ) {
        let journey = Journey {
            hops: 0,
            reached: packet.is_multicast().then(Default::default),
        };
        self.cross(from, packet, journey, held, cards);
    }

    fn cross(
        &mut self,
        from: End,
        packet: Packet,
        journey: Journey,
        held: Option<Instant>,
        cards: &mut impl Cards,
    ) {
        let Some(link) = self.topology.link_at(from) else {
            return;
        };
        let to = self.topology.links[link].far(from);
        self.captures
            .record_hop(&self.topology, [from, to], &packet);
        let flight = Flight {
            to,
            packet,
            journey,
        };
        match self.strike(link, from, held, cards) {
            Fate::Arrives => self.arriving.push_back(flight),
            Fate::Delayed(time) => {
                self.delays += 1;
                self.delayed.insert((time, self.delays), flight);
            }
            Fate::Lost => {}
        }
    }

    /// Acts on the effects that `node` has just had, of a packet with that `journey`.
    fn carry_out(&mut self, node: usize, journey: &Journey, cards: &mut impl Cards) {
        let mut effects = mem::take(&mut self.effects);
        for (port, packet, own) in effects.packets.drain(..) {
            let from = End { node, port };
            if own {
                self.captures.record(&packet);
                self.send(from, packet, None, cards);
            } else {
                self.cross(from, packet, journey.clone(), None, cards);
            }
        }
        let ends = effects.retrain.drain(..).map(|port| End { node, port });
        self.to_train
            .extend(ends.filter_map(|end| self.topology.link_at(end)));
        self.effects = effects;
    }

    fn arrive(&mut self, flight: Flight, cards: &mut impl Cards) {
        let Flight {
            to,
            packet,
            mut journey,
        } = flight;
        // The link may have gone while the packet was on it.
        if !self.port(to, cards).is_up() {
            return;
        }
        journey.hops += 1;
        match &mut self.devices[to.node] {
            Device::Switch(switch) => {
                let reached = journey.reached.as_ref();
                if journey.hops == MAX_HOPS || reached.is_some_and(|r| !r.lock().insert(to.node)) {
                    return switch.drop_looping(to.port, &packet);
                }
                switch.receive(to.port, packet, &mut self.effects)
            }
            Device::Host(host) => host.receive(to.port, &packet, &mut self.effects),
            Device::Card(card) => return cards.receive(*card, to.port, packet),
        }
        self.carry_out(to.node, &journey, cards);
    }

    /// Takes each packet that is due as far as it goes without a delay.
    pub fn run(&mut self, cards: &mut impl Cards) {
        self.count_symbol_errors(cards);
        while let Some(first) = self.delayed.first_entry() {
            if first.key().0 > self.now {
                break;
            }
            self.arriving.push_back(first.remove());
        }
        while let Some(flight) = self.arriving.pop_front() {
            self.arrive(flight, cards);
        }
        while let Some(link) = self.to_train.pop() {
            self.train(link, false, cards);
        }
    }

    pub fn next(&self) -> Next {
        if !self.arriving.is_empty() {
            return Next::Now;
        }
        let delayed = self.delayed.keys().next().map(|&(time, _)| time);
        let first = self.symbol_errors_due.values().copied().chain(delayed);
        first.min().map_or(Next::Idle, Next::At)
    }
}
