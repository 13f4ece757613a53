// SPDX-License-Identifier: GPL-2.0

//! What it costs to query a device, and to make objects.

use super::{difference, Bench, FIRST};
use crate::report::{Counts, Row};
use crate::suites::MLX5;
use anyhow::{ensure, Result};
use serde::{de::DeserializeOwned, Deserialize};

type Pairs = Vec<[f64; 2]>;

impl Bench<'_, '_> {
    fn case<T: DeserializeOwned>(
        &mut self,
        case: &str,
        cards: [usize; 2],
        rounds: u32,
    ) -> Result<T> {
        let (device, peer) = (self.t.device(cards[0])?, self.t.device(cards[1])?);
        Ok(serde_json::from_str(&self.t.sh(&format!(
            "verbs-test time-{case} --device {device} --peer {peer} --rounds {rounds}"
        ))?)?)
    }

    /// Runs a case on both drivers. The counts leave out what opening the devices costs.
    fn turns(&mut self, case: &str, rounds: u32) -> Result<(Pairs, [Counts; 2])> {
        let (_, opening) = self.counted(|bench| bench.case::<Pairs>("query", FIRST, 0))?;
        let (pairs, counts) = self.counted(|bench| bench.case(case, FIRST, rounds))?;
        Ok((pairs, difference(counts, &opening)))
    }

    /// Reports the time of each of `rounds` pieces of work.
    fn time(&mut self, work: &str, case: &str, rounds: u32, bound: f64) -> Result<[Counts; 2]> {
        let (pairs, counts) = self.turns(case, rounds)?;
        let scale = 1e6 * pairs.len() as f64 / f64::from(rounds);
        let pairs = Vec::from_iter(pairs.iter().map(|pair| pair.map(|time| time * scale)));
        let row = Row::new(self.card, work, "us", &pairs, bound);
        row.with_counts(counts.clone()).record();
        Ok(counts)
    }
}

pub fn query(bench: &mut Bench<'_, '_>) -> Result<()> {
    let [_, rust] = bench.time("query_device", "query", 2000, 0.5)?;
    // Opening a device may cost a few commands more or less from one time to the next.
    ensure!(rust["commands"] < 10.0, "the queries cost {rust:?}");
    Ok(())
}

pub fn cycle(bench: &mut Bench<'_, '_>) -> Result<()> {
    bench.case::<Pairs>("cycle", FIRST, 2000)?;
    let (_, counts) = bench.turns("cycle", 200)?;
    let bound = bench.by_family(0.7, 1.0);
    bench.require("QP cycle: commands", ("commands", 200.0), &counts, bound)
}

pub fn register(bench: &mut Bench<'_, '_>) -> Result<()> {
    if bench.card == MLX5 {
        bench.time("register 1 GiB: huge pages", "huge-pages", 11, 1.0)?;
        return bench
            .time("register 1 GiB: 4 KiB pages", "small-pages", 11, 1.0)
            .map(drop);
    }
    // mlx4_ib has huge pages too.
    if !bench.card.starts_with("connectx") {
        bench.time("register 1 GiB: huge pages", "huge-pages", 11, 0.67)?;
    }
    bench.time("register 1 GiB: 4 KiB pages", "small-pages", 11, 0.9)?;
    Ok(())
}

pub fn connect(bench: &mut Bench<'_, '_>) -> Result<()> {
    bench.time("connect 10,000 QPs: 1 thread", "connect-1", 10_000, 1.0)?;
    bench.time("connect 10,000 QPs: 8 threads", "connect-8", 10_000, 1.0)?;
    Ok(())
}

#[derive(Deserialize)]
struct Growth {
    bytes: f64,
    /// The seconds for one, with few alive and with many.
    create: Pairs,
    destroy: Pairs,
}

pub fn growth(bench: &mut Bench<'_, '_>) -> Result<()> {
    let mut heavier = Vec::new();
    for (kind, case) in [("QP", "qps"), ("CQ", "cqs"), ("region", "regions")] {
        let c: Growth = bench.case(case, [FIRST[0]; 2], 0)?;
        let rust: Growth = bench.case(case, [FIRST[1], FIRST[1] + 1], 50_000)?;
        for (verb, pairs) in [("create", &rust.create), ("destroy", &rust.destroy)] {
            let pairs = Vec::from_iter(pairs.iter().map(|pair| pair.map(|time| time * 1e6)));
            let work = format!("{verb} {kind}: 50,000 alive over 5,000");
            Row::new(bench.card, work, "us", &pairs, 1.3).record();
        }
        let work = format!("kernel memory: {kind}");
        if !Row::new(bench.card, work, "bytes", &[[c.bytes, rust.bytes]], 1.1).record() {
            heavier.push(kind);
        }
    }
    ensure!(
        heavier.is_empty(),
        "over 1.1 times the memory of C: {heavier:?}"
    );
    Ok(())
}
