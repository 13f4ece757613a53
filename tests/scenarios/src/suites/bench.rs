// SPDX-License-Identifier: GPL-2.0

//! `make bench`: the two drivers side by side in one guest, each with two cards of one profile.
//!
//! A count that misses its bound fails its scenario. A time never does.

mod ethernet;
pub mod instructions;
mod objects;
pub mod topology;
mod transfers;

use super::{verbs::verbs_test, MLX5};
use crate::lan;
use crate::report::{Counts, Row};
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier};
use anyhow::{ensure, Result};
use vm::Driver;

/// The first card of the C driver and of the Rust driver. Each has the next card too.
const FIRST: [usize; 2] = [0, 2];

/// A session, and the profile of its cards.
struct Bench<'a, 'b> {
    t: &'a mut Session<'b>,
    card: &'static str,
}

impl Bench<'_, '_> {
    fn by_family(&self, connectx: f64, infinihost: f64) -> f64 {
        match self.card.starts_with("connectx") {
            true => connectx,
            false => infinihost,
        }
    }

    fn counts(&self) -> Result<[Counts; 2]> {
        let stats = self.t.guest.stats()?;
        Ok(FIRST.map(|first| {
            let sum = |count: fn(&vm::Stats) -> u64| {
                stats[first..first + 2].iter().map(count).sum::<u64>() as f64
            };
            Counts::from([
                ("commands", sum(|card| card.commands.values().sum())),
                ("mmio", sum(|card| card.mmio_reads + card.mmio_writes)),
                ("interrupts", sum(|card| card.interrupts)),
                ("doorbells", sum(|card| card.doorbells.values().sum())),
                ("packets", sum(|card| card.packets["sent"])),
                ("bytes", sum(|card| card.mapped_bytes)),
            ])
        }))
    }

    /// Runs `work`, and gives what it added to each driver's counts.
    fn counted<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(T, [Counts; 2])> {
        let (before, value, after) = (self.counts()?, work(self)?, self.counts()?);
        Ok((value, difference(after, &before)))
    }

    /// Reports the count `name` for each of `pieces` of work, and fails if it misses its `bound`.
    fn require(
        &self,
        work: &str,
        (name, pieces): (&'static str, f64),
        counts: &[Counts; 2],
        bound: f64,
    ) -> Result<()> {
        // To hundredths, as a stray multicast packet or a look at the error buffer adds to either.
        let pair = [0, 1].map(|side| (100.0 * counts[side][name] / pieces).round() / 100.0);
        let row = Row::new(self.card, work, name, &[pair], bound).with_counts(counts.clone());
        ensure!(
            row.record(),
            "{work}: {name} are {pair:?}; the bound is {bound}"
        );
        Ok(())
    }

    /// Gives the drivers their cards, unless an earlier scenario has. Gives the first probes' counts.
    fn bind(&mut self) -> Result<Option<[Counts; 2]>> {
        if self.t.device(0).is_ok() {
            return Ok(None);
        }
        let both = |bench: &mut Self, nth| {
            bench.t.bind(Driver::C, FIRST[0] + nth, "")?;
            bench.t.bind(Driver::Rust, FIRST[1] + nth, "")
        };
        let ((), counts) = self.counted(|bench| both(bench, 0))?;
        both(self, 1)?;
        // Its sweeps would add to the counts.
        if self.card != lan::PRO {
            self.t.guest.start_sm(&["--sweep", "0"])?;
        }
        Ok(Some(counts))
    }

    /// mlx5's firmware chooses how much memory it gets, and `mlx5_ib` leaves much until it is needed.
    fn first_send(&mut self, probe: &[Counts; 2]) -> Result<()> {
        let ((), mut counts) = self.counted(|bench| {
            FIRST
                .into_iter()
                .try_for_each(|card| verbs_test(bench.t, "first-send", card, card).map(drop))
        })?;
        for (counts, probe) in counts.iter_mut().zip(probe) {
            counts
                .iter_mut()
                .for_each(|(name, count)| *count += probe[name]);
        }
        self.require(
            "load to first send: commands",
            ("commands", 1.0),
            &counts,
            1.0,
        )
    }

    fn probe(&mut self, counts: &[Counts; 2]) -> Result<()> {
        if self.card == MLX5 {
            return self.first_send(counts);
        }
        let bound = self.by_family(0.35, 0.45);
        let commands = self.require("probe: commands", ("commands", 1.0), counts, bound);
        commands.and(self.require("probe: memory", ("bytes", 1.0), counts, 0.95))
    }
}

fn difference(mut counts: [Counts; 2], less: &[Counts; 2]) -> [Counts; 2] {
    for (counts, less) in counts.iter_mut().zip(less) {
        counts
            .iter_mut()
            .for_each(|(name, count)| *count -= less[name]);
    }
    counts
}

type Work = fn(&mut Bench<'_, '_>) -> Result<()>;

const WORKS: [(&str, Work); 10] = [
    ("query", objects::query),
    ("cycle", objects::cycle),
    ("register", objects::register),
    ("connect", objects::connect),
    ("growth", objects::growth),
    ("perftest", transfers::perftest),
    ("soft-roce", transfers::soft_roce),
    ("idle", transfers::idle),
    ("nvme", transfers::nvme),
    ("ipoib", transfers::ipoib),
];

pub fn suite(card: &'static str) -> Suite {
    let machine = Machine {
        memory: "6G",
        ..Machine::new(&[card; 4], Stage::Booted)
    };
    let mut suite = Suite::in_guest("bench", machine).sampled(1, 4);
    let mut add = |name: &str, tier, work: Option<Work>| {
        let body = move |t: &mut Session<'_>| {
            let mut bench = Bench { t, card };
            match (bench.bind()?, work) {
                (_, Some(work)) => work(&mut bench),
                (counts, None) => bench.probe(&counts.expect("the probe comes first")),
            }
        };
        let scenario = suite.add(format!("{name}/{card}"), body);
        scenario.tier(tier).minutes(20).rust_only();
    };
    add("probe", Tier::Always, None);
    for (name, work) in WORKS {
        match name {
            // These measure the model, or tables that mlx5 has not.
            "cycle" | "growth" | "soft-roce" | "idle" if card == MLX5 => {}
            // InfiniHost has no fast registration.
            "nvme" if !card.starts_with("connectx") => {}
            "query" => add(name, Tier::Always, Some(work)),
            _ => add(name, Tier::Bench, Some(work)),
        }
    }
    suite
}

pub fn ethernet() -> Suite {
    let card = lan::PRO;
    let machine = Machine {
        memory: "4G",
        ..lan::machine(&[card; 4], None)
    };
    let mut suite = Suite::in_guest("bench", machine);
    let works: [(&str, Work); 3] = [
        ("ping", ethernet::pings),
        ("iperf3", ethernet::iperf),
        ("roce", ethernet::roce),
    ];
    for (name, work) in works {
        let body = move |t: &mut Session<'_>| {
            let mut bench = Bench { t, card };
            bench.bind()?;
            work(&mut bench)
        };
        let scenario = suite.add(format!("{name}/{card}"), body);
        scenario.tier(Tier::Bench).minutes(20).rust_only();
    }
    suite
}
