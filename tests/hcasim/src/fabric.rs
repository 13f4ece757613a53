// SPDX-License-Identifier: GPL-2.0

//! The cards, the InfiniBand and Ethernet switches, and the cables between them.

use crate::{
    capture::Capture,
    card::Card,
    ethernet_switch::EthernetSwitch,
    packet::Packet,
    profile::Profile,
    recorder::Recorder,
    stats::Stats,
    switch::{Switch, MAX_PORTS},
};
use anyhow::{ensure, Context, Result};
use serde::{Deserialize, Serialize};
use std::{
    collections::VecDeque,
    mem,
    path::PathBuf,
    time::{Duration, Instant},
};

fn percent(text: &str) -> Result<f64> {
    let share = text.strip_suffix('%').unwrap_or(text).parse().ok();
    share
        .filter(|share| (0.0..=100.0).contains(share))
        .context("must be a percentage from 0 to 100, such as 0.5")
}

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Options {
    /// Log each firmware command, with its mailbox decoded
    #[arg(long)]
    pub log_commands: bool,
    /// Write every packet that a card or the switch sends to FILE, for Wireshark
    #[arg(long, value_name = "FILE")]
    pub capture: Option<PathBuf>,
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
    /// The InfiniBand switch
    Ib,
    /// The Ethernet switch
    Eth,
    /// Whichever suits the port's type
    Any,
}

/// Cable n joins a card's port to port n + 1 of the InfiniBand switch, or to port n of the Ethernet
/// switch.
struct Cable {
    card: usize,
    port: u8,
    plugged: bool,
    to: FarEnd,
}

/// What is on its way to a switch, with the port that it will arrive by.
enum Traffic {
    Packet(u8, Box<Packet>),
    Frame(Option<usize>, Vec<u8>),
}

/// What a cable does to a packet.
enum Fate {
    Arrives,
    Delayed(Instant),
    Lost,
}

pub struct Fabric {
    cards: Vec<Card>,
    pub(crate) switch: Switch,
    ethernet_switch: EthernetSwitch,
    cables: Vec<Cable>,
    /// In order of arrival.
    delayed: VecDeque<(Instant, Traffic)>,
    capture: Option<Capture>,
    options: Options,
    random: fastrand::Rng,
    now: Instant,
}

impl Fabric {
    pub fn new(profiles: &[Profile], options: &Options, now: Instant) -> Result<Self> {
        let cables = Vec::from_iter(profiles.iter().enumerate().flat_map(|(card, profile)| {
            (1..=profile.ports()).map(move |port| Cable {
                card,
                port,
                plugged: true,
                to: FarEnd::Any,
            })
        }));
        ensure!(
            cables.len() <= MAX_PORTS,
            "the cards have {} ports, and the switch has {MAX_PORTS}",
            cables.len()
        );
        let peers = cables.iter().map(|cable| &profiles[cable.card]);
        let peers =
            Vec::from_iter(peers.map(|profile| (profile.port_info, profile.mlnx_port_info)));
        let recorder = options.record.as_deref().map(Recorder::create);
        let recorder = recorder.transpose()?.unwrap_or_default();
        let cards = profiles.iter().enumerate();
        Ok(Self {
            cards: cards
                .map(|(index, profile)| Card::new(index, profile.clone(), options, &recorder, now))
                .collect(),
            switch: Switch::new(&peers),
            ethernet_switch: EthernetSwitch::default(),
            cables,
            delayed: VecDeque::new(),
            capture: options
                .capture
                .as_deref()
                .map(Capture::create)
                .transpose()?,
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

    fn change_cable(&mut self, card: usize, port: u8, change: impl Fn(&mut Cable)) -> Result<()> {
        let ports = self.card(card)?.profile().ports();
        let index = self.find_cable(card, port).with_context(|| match ports {
            0 => format!("card {card} has no port on the switch"),
            _ => format!("card {card} has no port {port}: its ports are 1 to {ports}"),
        })?;
        change(&mut self.cables[index]);
        self.train_links();
        Ok(())
    }

    pub fn set_cable(&mut self, card: usize, port: u8, plugged: bool) -> Result<()> {
        self.change_cable(card, port, |cable| cable.plugged = plugged)
    }

    pub fn move_cable(&mut self, card: usize, port: u8, to: FarEnd) -> Result<()> {
        self.change_cable(card, port, |cable| cable.to = to)
    }

    pub fn set_time(&mut self, now: Instant) {
        self.now = now;
        self.cards.iter_mut().for_each(|card| card.set_time(now));
    }

    pub fn next(&self) -> Next {
        let delayed = self.delayed.front().map(|&(time, ..)| Next::At(time));
        let switch = (!self.switch.output.is_empty()).then_some(Next::Now);
        self.cards
            .iter()
            .map(Card::next)
            .chain(delayed)
            .chain(switch)
            .min()
            .unwrap_or(Next::Idle)
    }

    /// Does a bounded piece of whatever work is due.
    pub fn step(&mut self) {
        while self
            .delayed
            .front()
            .is_some_and(|&(time, ..)| time <= self.now)
        {
            match self.delayed.pop_front() {
                Some((_, Traffic::Packet(port, packet))) => self.switch.receive(port, *packet),
                Some((_, Traffic::Frame(from, frame))) => self.switch_frame(from, &frame),
                None => {}
            }
        }
        self.deliver();
        for card in 0..self.cards.len() {
            self.cards[card].step();
            for (port, packet) in self.cards[card].take_output() {
                self.carry(card, port, packet);
            }
            for (port, frame) in self.cards[card].take_frames() {
                self.carry_frame(self.find_cable(card, port), frame);
            }
            self.deliver();
        }
        self.train_links();
        if let Some(capture) = &mut self.capture {
            capture.flush();
        }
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

    /// Takes a packet from a card to the switch.
    fn carry(&mut self, card: usize, port: u8, packet: Packet) {
        let Some(index) = self.find_cable(card, port) else {
            return;
        };
        let port = index as u8 + 1;
        if let Some(capture) = &mut self.capture {
            capture.record(&packet);
        }
        let fate = match packet.is_smp() {
            true => Fate::Arrives,
            false => self.draw_fate(),
        };
        match fate {
            Fate::Arrives => self.switch.receive(port, packet),
            Fate::Delayed(arrival) => {
                let traffic = Traffic::Packet(port, Box::new(packet));
                self.delayed.push_back((arrival, traffic));
            }
            Fate::Lost => {}
        }
    }

    /// Takes a frame from a card to the Ethernet switch. An mlx5 port has no cable to come `from`.
    fn carry_frame(&mut self, from: Option<usize>, frame: Vec<u8>) {
        if let Some(capture) = &mut self.capture {
            capture.record_frame(&frame);
        }
        match self.draw_fate() {
            Fate::Arrives => self.switch_frame(from, &frame),
            Fate::Delayed(arrival) => self
                .delayed
                .push_back((arrival, Traffic::Frame(from, frame))),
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

    /// Takes packets from the switch to the cards.
    fn deliver(&mut self) {
        for (port, packet, own) in self.switch.output.drain(..) {
            if let (Some(capture), true) = (&mut self.capture, own) {
                capture.record(&packet);
            }
            if let Some(cable) = self.cables.get(usize::from(port) - 1) {
                self.cards[cable.card].receive(cable.port, packet);
            }
        }
    }

    /// Brings each link to the state that its cable and its two ends allow.
    fn train_links(&mut self) {
        for (number, cable) in (1u8..).zip(&self.cables) {
            let card = &mut self.cards[cable.card];
            let far = &mut self.switch.ports[usize::from(number)];
            let (ready, retrain) = card.take_link_wish(cable.port);
            let retrain = retrain | mem::take(&mut far.retrain);
            let ethernet = card.plug(cable.port, cable.plugged.then_some(cable.to));
            let other = if ethernet { FarEnd::Ib } else { FarEnd::Eth };
            let wanted = cable.plugged && ready && cable.to != other;
            card.set_ethernet_link(cable.port, wanted && ethernet);
            self.ethernet_switch
                .set_link(usize::from(number) - 1, wanted && ethernet);
            let wanted = wanted && !ethernet && !far.is_disabled();
            let mut up = far.is_up();
            if wanted && !up {
                far.agree_with(card.port_mut(cable.port));
            }
            for next in [up && wanted && !retrain, wanted] {
                if mem::replace(&mut up, next) != next {
                    card.set_link(cable.port, next);
                    self.switch.set_link(number, next);
                }
            }
        }
    }
}
