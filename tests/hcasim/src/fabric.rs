// SPDX-License-Identifier: GPL-2.0

//! The cards, the InfiniBand subnet, the Ethernet switch, and the cables between them.

use crate::{
    agent::Port,
    capture::Captures,
    card::Card,
    ethernet_switch::EthernetSwitch,
    packet::Packet,
    profile::Profile,
    recorder::Recorder,
    stats::Stats,
    subnet::{Cards, Degradation, Fate, Placed, PortReport, Subnet},
    topology::{End, Topology},
};
use anyhow::{ensure, Context, Result};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::{
    collections::VecDeque,
    path::PathBuf,
    time::{Duration, Instant},
};

pub(crate) fn percent(text: &str) -> Result<f64> {
    let share = text.strip_suffix('%').unwrap_or(text).parse().ok();
    share
        .filter(|share| (0.0..=100.0).contains(share))
        .context("must be a percentage from 0 to 100, such as 0.5")
}

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Options {
    /// Build the subnet that FILE describes, as ibnetdiscover prints it [default: one switch]
    #[arg(long, value_name = "FILE")]
    pub topology: Option<PathBuf>,
    /// The host in FILE whose place a card takes, by description, host name or GUID; once for each
    /// card in turn [default, or if empty: the first that is free]
    #[arg(long, value_name = "NODE")]
    pub place: Vec<String>,
    /// Log each firmware command, with its mailbox decoded
    #[arg(long)]
    pub log_commands: bool,
    /// Write every packet that a node sends to FILE, for Wireshark
    #[arg(long, value_name = "FILE")]
    pub capture: Option<PathBuf>,
    /// Write each packet to FILE again for each InfiniBand link that it crosses, with the link's name
    #[arg(long, value_name = "FILE")]
    pub capture_hops: Option<PathBuf>,
    /// Write every bit that drivers give the cards to FILE
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    /// Lose this share of the packets that cards send, but for subnet management
    #[arg(long, value_name = "PERCENT", default_value = "0", value_parser = percent)]
    pub drop: f64,
    /// Hold back this share of them, so that later ones overtake
    #[arg(long, value_name = "PERCENT", default_value = "0", value_parser = percent)]
    pub delay: f64,
    /// For how long
    #[arg(long, value_name = "MS", default_value_t = 5)]
    pub delay_ms: u32,
    /// Chooses those packets, and the time that each command takes
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

/// When the fabric next has work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Next {
    Now,
    At(Instant),
    Idle,
}

/// The switch that a cable leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum FarEnd {
    /// The InfiniBand subnet
    Ib,
    /// The Ethernet switch
    Eth,
    /// Whichever suits the port's type
    Any,
}

/// What a user aims at.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Target {
    Card(usize),
    /// A node of the topology, by one of its names.
    Node(String),
}

/// Cable n joins a card's port to the subnet, or to port n of the Ethernet switch.
struct Cable {
    card: usize,
    port: u8,
    /// Its port in the subnet and the link there, if the topology has one.
    link: Option<(End, usize)>,
    /// Counts only without a `link`, which can be pulled from its other end too.
    plugged: bool,
    to: FarEnd,
}

impl Cards for Vec<Card> {
    fn port(&mut self, card: usize, port: u8) -> &mut Port {
        self[card].port_mut(port)
    }

    fn set_link(&mut self, card: usize, port: u8, up: bool) {
        self[card].set_link(port, up);
    }

    fn receive(&mut self, card: usize, port: u8, packet: Packet) {
        self[card].receive(port, packet);
    }
}

pub struct Fabric {
    cards: Vec<Card>,
    /// Each card's node in the subnet, if it has one.
    hosts: Vec<Option<usize>>,
    pub(crate) subnet: Subnet,
    ethernet_switch: EthernetSwitch,
    cables: Vec<Cable>,
    /// Frames in order of arrival, each with the cable that it came by.
    delayed: VecDeque<(Instant, Option<usize>, Vec<u8>)>,
    options: Options,
    random: fastrand::Rng,
    now: Instant,
}

/// The topology that `options` ask for, and the host that each card replaces.
fn plan(profiles: &[Profile], options: &Options) -> Result<(Topology, Vec<Option<usize>>)> {
    let Some(path) = &options.topology else {
        ensure!(
            options.place.iter().all(String::is_empty),
            "--place needs --topology"
        );
        return Topology::one_switch(profiles);
    };
    let topology = Topology::load(path)?;
    let hosts = topology.choose_hosts(profiles, &options.place);
    Ok((topology, hosts.with_context(|| path.display().to_string())?))
}

impl Fabric {
    pub fn new(profiles: &[Profile], options: &Options, now: Instant) -> Result<Self> {
        let (mut topology, hosts) = plan(profiles, options)?;
        let mut profiles = profiles.to_vec();
        topology.place(&mut profiles, &hosts);
        let (mut cables, mut placed) = (Vec::new(), FxHashMap::default());
        for (card, (profile, &host)) in profiles.iter().zip(&hosts).enumerate() {
            let (info, mlnx) = (profile.port_info, profile.mlnx_port_info);
            placed.extend(host.map(|node| (node, Placed { card, info, mlnx })));
            cables.extend((1..=profile.ports()).map(|port| {
                let end = host.map(|node| End { node, port });
                Cable {
                    card,
                    port,
                    link: end.and_then(|end| Some((end, topology.link_at(end)?))),
                    plugged: true,
                    to: FarEnd::Any,
                }
            }));
        }
        let recorder = options.record.as_deref().map(Recorder::create);
        let recorder = recorder.transpose()?.unwrap_or_default();
        let cards = profiles.into_iter().enumerate();
        let mut cards = Vec::from_iter(
            cards.map(|(index, profile)| Card::new(index, profile, options, &recorder, now)),
        );
        let mut subnet = Subnet::new(topology, placed, &mut cards, !options.seed, now);
        subnet.captures =
            Captures::create(options.capture.as_deref(), options.capture_hops.as_deref())?;
        Ok(Self {
            cards,
            hosts,
            subnet,
            ethernet_switch: EthernetSwitch::default(),
            cables,
            delayed: VecDeque::new(),
            options: options.clone(),
            random: fastrand::Rng::with_seed(options.seed),
            now,
        })
    }

    pub fn card(&mut self, index: usize) -> Result<&mut Card> {
        let last = self.cards.len().saturating_sub(1);
        self.cards
            .get_mut(index)
            .with_context(|| format!("there is no card {index}: the cards are 0 to {last}"))
    }

    pub fn stats(&self) -> Vec<Stats> {
        self.cards.iter().map(Card::stats).collect()
    }

    fn find_cable(&self, card: usize, port: u8) -> Option<usize> {
        let mut cables = self.cables.iter();
        cables.position(|cable| (cable.card, cable.port) == (card, port))
    }

    pub fn lids(&self) -> usize {
        self.subnet.topology.lids()
    }

    /// The ports of `card` for which the topology has no link.
    pub fn unlinked_ports(&self, card: usize) -> Vec<u8> {
        let cables = self.cables.iter();
        let unlinked = cables.filter(|cable| cable.card == card && cable.link.is_none());
        unlinked.map(|cable| cable.port).collect()
    }

    /// The cable of a port that a user has named.
    fn named_cable(&mut self, card: usize, port: u8) -> Result<&mut Cable> {
        let ports = self.card(card)?.profile().ports();
        let index = self.find_cable(card, port).with_context(|| match ports {
            0 => format!("card {card} has no port on the switch"),
            _ => format!("card {card} has no port {port}: its ports are 1 to {ports}"),
        })?;
        Ok(&mut self.cables[index])
    }

    fn node(&mut self, target: &Target) -> Result<usize> {
        match *target {
            Target::Node(ref name) => self.subnet.topology.find(name),
            Target::Card(card) => {
                self.card(card)?;
                self.hosts[card].with_context(|| format!("card {card} is not in the subnet"))
            }
        }
    }

    fn link(&mut self, target: &Target, port: u8) -> Result<usize> {
        let node = self.node(target)?;
        self.subnet.find_link(End { node, port })
    }

    /// Plugs or pulls the cable of a card's port.
    pub fn set_cable(&mut self, card: usize, port: u8, plugged: bool) -> Result<()> {
        let cable = self.named_cable(card, port)?;
        match cable.link {
            Some((_, link)) => self.subnet.set_plugged(link, plugged, &mut self.cards),
            None => cable.plugged = plugged,
        }
        self.train_links();
        Ok(())
    }

    /// The same for any port.
    pub fn set_plugged(&mut self, target: &Target, port: u8, plugged: bool) -> Result<()> {
        if let Target::Card(card) = *target {
            return self.set_cable(card, port, plugged);
        }
        let link = self.link(target, port)?;
        self.subnet.set_plugged(link, plugged, &mut self.cards);
        self.train_links();
        Ok(())
    }

    pub fn move_cable(&mut self, card: usize, port: u8, to: FarEnd) -> Result<()> {
        self.named_cable(card, port)?.to = to;
        self.train_links();
        Ok(())
    }

    pub fn set_power(&mut self, target: &Target, on: bool) -> Result<()> {
        let node = self.node(target)?;
        self.subnet.set_power(node, on, &mut self.cards)
    }

    /// Adds `change` to what is wrong with a link, or with `None` restores it.
    pub fn degrade(
        &mut self,
        target: &Target,
        port: u8,
        change: Option<Degradation>,
    ) -> Result<()> {
        let link = self.link(target, port)?;
        let is_ethernet = self.cables.iter().any(|cable| {
            cable.link.is_some_and(|(_, own)| own == link)
                && self.cards[cable.card].is_ethernet(cable.port)
        });
        ensure!(
            change.is_none() || !is_ethernet,
            "the port runs Ethernet, and only an InfiniBand link can be degraded"
        );
        self.subnet.degrade(link, change, &mut self.cards)
    }

    pub fn ports(&mut self, target: &Target) -> Result<Vec<PortReport>> {
        let node = self.node(target)?;
        Ok(self.subnet.report(node, &mut self.cards))
    }

    pub fn set_time(&mut self, now: Instant) {
        (self.now, self.subnet.now) = (now, now);
        self.cards.iter_mut().for_each(|card| card.set_time(now));
    }

    pub fn next(&self) -> Next {
        let delayed = self.delayed.front().map(|&(time, ..)| Next::At(time));
        let others = self.cards.iter().map(Card::next).chain(delayed);
        others.fold(self.subnet.next(), Next::min)
    }

    /// Does a bounded piece of whatever work is due.
    pub fn step(&mut self) {
        while self
            .delayed
            .front()
            .is_some_and(|&(time, ..)| time <= self.now)
        {
            if let Some((_, from, frame)) = self.delayed.pop_front() {
                self.switch_frame(from, &frame);
            }
        }
        self.subnet.run(&mut self.cards);
        for card in 0..self.cards.len() {
            self.cards[card].step();
            for (port, packet) in self.cards[card].take_output() {
                self.carry(card, port, packet);
            }
            for (port, frame) in self.cards[card].take_frames() {
                self.carry_frame(self.find_cable(card, port), frame);
            }
            self.subnet.run(&mut self.cards);
        }
        self.train_links();
        self.subnet.captures.flush();
    }

    fn draw_fate(&mut self) -> Fate {
        let mut befalls = |share: f64| share > 0.0 && self.random.f64() * 100.0 < share;
        if befalls(self.options.drop) {
            Fate::Lost
        } else if befalls(self.options.delay) {
            Fate::Delayed(self.now + Duration::from_millis(self.options.delay_ms.into()))
        } else {
            Fate::Arrives
        }
    }

    /// Takes a packet from a card into the subnet.
    pub(crate) fn carry(&mut self, card: usize, port: u8, packet: Packet) {
        let Some(node) = self.hosts[card] else {
            return;
        };
        self.subnet.captures.record(&packet);
        let fate = match packet.is_smp() {
            true => Fate::Arrives,
            false => self.draw_fate(),
        };
        let held = match fate {
            Fate::Arrives => None,
            Fate::Delayed(arrival) => Some(arrival),
            Fate::Lost => return,
        };
        self.subnet
            .send(End { node, port }, packet, held, &mut self.cards);
    }

    /// Takes a frame from a card to the Ethernet switch. An mlx5 port has no cable to come `from`.
    fn carry_frame(&mut self, from: Option<usize>, frame: Vec<u8>) {
        self.subnet.captures.record_frame(&frame);
        match self.draw_fate() {
            Fate::Arrives => self.switch_frame(from, &frame),
            Fate::Delayed(arrival) => self.delayed.push_back((arrival, from, frame)),
            Fate::Lost => {}
        }
    }

    /// Takes a frame through the Ethernet switch to the cards.
    pub(crate) fn switch_frame(&mut self, from: Option<usize>, frame: &[u8]) {
        for to in self.ethernet_switch.forward(from, frame) {
            let cable = &self.cables[to];
            self.cards[cable.card].receive_frame(cable.port, frame);
        }
    }

    /// Brings each card's links to the state that their cables and their ends allow.
    fn train_links(&mut self) {
        for (number, cable) in self.cables.iter().enumerate() {
            let card = &mut self.cards[cable.card];
            let plugged = match cable.link {
                Some((_, link)) => self.subnet.is_plugged(link),
                None => cable.plugged,
            };
            card.plug(cable.port, plugged.then_some(cable.to));
            let ethernet = card.is_ethernet(cable.port);
            let other = if ethernet { FarEnd::Ib } else { FarEnd::Eth };
            let wanted = card.wants_link(cable.port) && cable.to != other;
            let ethernet_up = plugged && wanted && ethernet;
            card.set_ethernet_link(cable.port, ethernet_up);
            self.ethernet_switch.set_link(number, ethernet_up);
            if let Some((end, _)) = cable.link {
                self.subnet
                    .set_willing(end, wanted && !ethernet, &mut self.cards);
            }
        }
    }
}
