// SPDX-License-Identifier: GPL-2.0

//! The faults that a user aims at a link or a node of a running subnet, and what they do.

use super::{Cards, Subnet};
use crate::{
    fabric::percent,
    topology::{End, Rate, Speed, Width},
};
use anyhow::{bail, ensure, Context, Result};
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

const MAX_DELAY_MS: u32 = 60_000;
/// The most packets that delays hold at one time.
const MAX_DELAYED: usize = 1 << 16;
const SYMBOL_ERROR_PERIOD: Duration = Duration::from_secs(1);

/// What is wrong with a link. Each part acts in both directions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[group(required = true, multiple = true)]
pub struct Degradation {
    /// Train the link again, at this width
    #[arg(long, ignore_case = true)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub width: Option<Width>,
    /// Likewise at this speed
    #[arg(long, ignore_case = true)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speed: Option<Speed>,
    /// Lose this share of its packets, as PortRcvErrors
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss: Option<f64>,
    /// Hold each packet for so long, as PortXmitWait
    #[arg(long, value_name = "MS")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delay_ms: Option<u32>,
    /// Add so many to SymbolErrorCounter now, and each second
    #[arg(long, value_name = "N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub symbol_errors: Option<u16>,
}

impl Degradation {
    /// What is left of `rate`.
    pub(super) fn limit(&self, rate: Rate) -> Rate {
        Rate {
            width: self.width.unwrap_or(rate.width),
            speed: self.speed.unwrap_or(rate.speed),
        }
    }

    /// This, with the parts of `old` that it does not have.
    fn over(self, old: Self) -> Self {
        Self {
            width: self.width.or(old.width),
            speed: self.speed.or(old.speed),
            loss: self.loss.or(old.loss),
            delay_ms: self.delay_ms.or(old.delay_ms),
            symbol_errors: self.symbol_errors.or(old.symbol_errors),
        }
    }
}

/// What a link does to a packet.
pub enum Fate {
    Arrives,
    Delayed(Instant),
    Lost,
}

/// A port that has a link, as `hcactl ports` shows it.
#[derive(Debug, Serialize, Deserialize)]
pub struct PortReport {
    pub port: u8,
    pub peer: String,
    pub peer_guid: String,
    pub peer_port: u8,
    pub plugged: bool,
    pub state: String,
    pub rate: String,
    pub faults: Degradation,
    pub counters: std::collections::BTreeMap<String, u64>,
}

impl Subnet {
    /// The link on a port that a user has named.
    pub fn find_link(&self, end: End) -> Result<usize> {
        let node = &self.topology.nodes[end.node];
        let (name, port, ports) = (&node.description, end.port, node.port_count());
        ensure!(
            (1..=ports).contains(&port),
            "\"{name}\" has no port {port}: its ports are 1 to {ports}"
        );
        let link = self.topology.link_at(end);
        link.with_context(|| format!("port {port} of \"{name}\" has no cable"))
    }

    pub fn set_plugged(&mut self, link: usize, plugged: bool, cards: &mut impl Cards) {
        self.links[link].plugged = plugged;
        self.train(link, false, cards);
    }

    /// Turns a switch or a passive host on or off. It forgets its tables and its counts.
    pub fn set_power(&mut self, node: usize, on: bool, cards: &mut impl Cards) -> Result<()> {
        if let Some(placed) = self.placed.get(&node) {
            bail!(
                "card {} has its power from its guest; pull its cable instead",
                placed.card
            );
        }
        let changed = match on {
            true => self.off.remove(&node),
            false => self.off.insert(node),
        };
        if changed {
            // A node that is made anew knows no subnet manager, so it sends no last trap.
            self.devices[node] = self.new_device(node);
            for (port, _) in Vec::from_iter(self.topology.nodes[node].links()) {
                self.set_willing(End { node, port }, on, cards);
            }
        }
        Ok(())
    }

    /// Adds `change` to what is wrong with `link`. With `None` nothing is wrong any more.
    pub fn degrade(
        &mut self,
        link: usize,
        change: Option<Degradation>,
        cards: &mut impl Cards,
    ) -> Result<()> {
        let state = &mut self.links[link];
        let (old, most) = (state.degradation, state.rate);
        let new = change.map(|change| change.over(old)).unwrap_or_default();
        let rate = new.limit(most);
        ensure!(
            rate.common(most) == rate,
            "the link can do {most}, and not {rate}"
        );
        ensure!(
            new.delay_ms <= Some(MAX_DELAY_MS),
            "a delay is at most {MAX_DELAY_MS} ms"
        );
        state.degradation = new;
        self.train(link, rate != old.limit(most), cards);
        if new.symbol_errors.unwrap_or(0) == 0 {
            self.symbol_errors_due.remove(&link);
        } else if new.symbol_errors != old.symbol_errors {
            self.symbol_errors_due.insert(link, self.now);
            self.count_symbol_errors(cards);
        }
        Ok(())
    }

    /// Decides and counts what becomes of a packet that leaves `from` by `link`, and that is
    /// already `held` until some time.
    pub(super) fn strike(
        &mut self,
        link: usize,
        from: End,
        held: Option<Instant>,
        cards: &mut impl Cards,
    ) -> Fate {
        let Degradation { loss, delay_ms, .. } = self.links[link].degradation;
        if loss.is_some_and(|share| self.random.f64() * 100.0 < share) {
            let to = self.topology.links[link].far(from);
            self.port(to, cards).counters.receive_errors += 1;
            return Fate::Lost;
        }
        let Some(ms) = delay_ms.filter(|&ms| ms > 0) else {
            return held.map_or(Fate::Arrives, Fate::Delayed);
        };
        let (full, start) = (self.delayed.len() >= MAX_DELAYED, held.unwrap_or(self.now));
        let counters = &mut self.port(from, cards).counters;
        if full {
            counters.transmit_discards += 1;
            return Fate::Lost;
        }
        // The length of a tick is the vendor's choice. Ours is a microsecond.
        counters.transmit_wait += 1000 * u64::from(ms);
        Fate::Delayed(start + Duration::from_millis(ms.into()))
    }

    pub(super) fn count_symbol_errors(&mut self, cards: &mut impl Cards) {
        let mut due = Vec::new();
        for (&link, time) in &mut self.symbol_errors_due {
            while *time <= self.now {
                *time += SYMBOL_ERROR_PERIOD;
                due.extend(self.links[link].up.then_some(link));
            }
        }
        for link in due {
            let count = self.links[link].degradation.symbol_errors.unwrap_or(0);
            for end in self.topology.links[link].ends {
                self.port(end, cards).counters.symbol_errors += u64::from(count);
            }
        }
    }

    pub fn report(&mut self, node: usize, cards: &mut impl Cards) -> Vec<PortReport> {
        let links = Vec::from_iter(self.topology.nodes[node].links());
        let report = |(port, link): (u8, usize)| {
            let own = self.port(End { node, port }, cards);
            let (state, counters) = (own.info.state, own.counters.by_name());
            let far = self.topology.links[link].far(End { node, port });
            let (peer, link) = (&self.topology.nodes[far.node], &self.links[link]);
            PortReport {
                port,
                peer: peer.description.clone(),
                peer_guid: format!("{:#018x}", peer.guid),
                peer_port: far.port,
                plugged: link.plugged,
                state: format!("{state:?}"),
                rate: link.degradation.limit(link.rate).to_string(),
                faults: link.degradation,
                counters: counters.map(|(name, count)| (name.into(), count)).into(),
            }
        };
        links.into_iter().map(report).collect()
    }
}
