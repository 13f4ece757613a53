// SPDX-License-Identifier: GPL-2.0

//! The work that `make bench` times.
//!
//! A case does the same on both of its devices in short turns, so that what else the machine does
//! slows both alike. It prints the seconds of each pair of turns, as JSON.

use crate::rig::{masks, End, Rig, FULL_ACCESS};
use crate::Options;
use anyhow::{Context as _, Result};
use std::any::Any;
use std::rc::Rc;
use std::sync::Barrier;
use std::time::Instant;
use verbs::sys::*;
use verbs::{page_size, Buffer, Cq, Mr, Qp};

const TURNS: usize = 20;
const GIB: usize = 1 << 30;

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let start = Instant::now();
    work().map(|value| (start.elapsed().as_secs_f64(), value))
}

/// Times `work` on each end. They take turns to go first.
fn alternate(
    rig: &Rig,
    turns: usize,
    mut work: impl FnMut(&End) -> Result<()>,
) -> Result<Vec<[f64; 2]>> {
    let pair = |turn: usize| {
        let mut seconds = [0.0; 2];
        for side in [turn % 2, 1 - turn % 2] {
            seconds[side] = timed(|| work([&rig.a, &rig.b][side]))?.0;
        }
        Ok(seconds)
    };
    (0..turns).map(pair).collect()
}

fn print(pairs: &[[f64; 2]]) -> Result<()> {
    println!("{}", serde_json::to_string(pairs)?);
    Ok(())
}

fn small_qp(end: &End) -> Result<Qp> {
    Ok(Qp::new(
        &end.pd,
        IBV_QPT_RC,
        &end.cq,
        None,
        crate::limits::SMALLEST,
    )?)
}

fn connected_qp(end: &End) -> Result<Qp> {
    let qp = small_qp(end)?;
    let attributes = Rig::towards(end, &qp);
    for (state, mask) in masks(IBV_QPT_RC) {
        qp.modify(state, &attributes, mask)?;
    }
    Ok(qp)
}

/// Does `work` `--rounds` times on each device.
fn repeat<T>(options: &Options, work: impl Fn(&End) -> Result<T>) -> Result<()> {
    print(&alternate(&Rig::open(options)?, TURNS, |end| {
        (0..options.rounds / TURNS as u64).try_for_each(|_| work(end).map(drop))
    })?)
}

/// The least that a program does to move a message.
pub fn first_send(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    rig.exchange(&rig.reliable()?, 0)
}

pub fn query(options: &Options) -> Result<()> {
    repeat(options, |end| Ok(end.context.attributes()?))
}

pub fn cycle(options: &Options) -> Result<()> {
    repeat(options, connected_qp)
}

/// Makes `--rounds` connected queue pairs on each device, from `THREADS` threads with a context each.
pub fn connect<const THREADS: usize>(options: &Options) -> Result<()> {
    let barrier = Barrier::new(THREADS);
    let thread = |index: usize| {
        let (rig, mut kept) = (Rig::open(options)?, Vec::new());
        barrier.wait();
        alternate(&rig, TURNS, |end| {
            for _ in (index..options.rounds as usize / TURNS).step_by(THREADS) {
                kept.push(connected_qp(end)?);
            }
            barrier.wait();
            Ok(())
        })
    };
    // The others would wait for ever for one that has failed.
    let or_exit = |index| {
        thread(index).unwrap_or_else(|error: anyhow::Error| {
            eprintln!("{error:#}");
            std::process::exit(1)
        })
    };
    print(&std::thread::scope(|scope| {
        (1..THREADS).for_each(|index| drop(scope.spawn(move || or_exit(index))));
        or_exit(0)
    }))
}

fn register(options: &Options, buffer: Rc<Buffer>) -> Result<()> {
    (0..GIB)
        .step_by(page_size())
        .for_each(|at| buffer.write(at, &[1]));
    print(&alternate(
        &Rig::open(options)?,
        options.rounds as usize,
        |end| Ok(Mr::new(&end.pd, &buffer, FULL_ACCESS).map(drop)?),
    )?)
}

pub fn small_pages(options: &Options) -> Result<()> {
    std::fs::write("/sys/kernel/mm/transparent_hugepage/enabled", "never")?;
    register(options, Buffer::new(GIB)?)
}

pub fn huge_pages(options: &Options) -> Result<()> {
    const POOL: &str = "/proc/sys/vm/nr_hugepages";
    std::fs::write(POOL, (GIB >> 21).to_string())?;
    register(options, Buffer::huge(GIB).context("no huge pages")?)?;
    Ok(std::fs::write(POOL, "0")?)
}

/// The bytes of the kernel's live heap objects and of its virtually mapped memory.
fn kernel_bytes() -> Result<f64> {
    // What the last program freed may still wait for a grace period.
    std::thread::sleep(std::time::Duration::from_secs(1));
    let mut bytes = 0.0;
    for cache in std::fs::read_dir("/sys/kernel/slab")? {
        // Objects that wait in a processor's own stock count as live.
        let _ = std::fs::write(cache?.path().join("shrink"), "1");
    }
    for file in ["/proc/slabinfo", "/proc/meminfo"] {
        for line in std::fs::read_to_string(file)?.lines() {
            bytes += match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["VmallocUsed:", kib, _] => kib.parse::<f64>()? * 1024.0,
                [_, live, _, size, _, _, ":", ..] => live.parse::<f64>()? * size.parse::<f64>()?,
                _ => 0.0,
            };
        }
    }
    Ok(bytes)
}

type Make = fn(&End) -> Result<Box<dyn Any>>;

/// Makes `FEW` objects on the first device, and prints the kernel's bytes for each. Then makes
/// `--rounds` on the second, and prints the times to make and to destroy one on each device.
fn growth(options: &Options, make: Make) -> Result<()> {
    const FEW: usize = 5000;
    const BATCH: usize = 25;
    std::fs::write("/proc/sys/vm/max_map_count", "4000000")?;
    let rigs = (0..8)
        .map(|_| Rig::open(options))
        .collect::<Result<Vec<_>>>()?;
    let batch = |side: usize, count| {
        let ends = rigs.iter().map(|rig| [&rig.a, &rig.b][side]);
        ends.cycle()
            .take(count)
            .map(make)
            .collect::<Result<Vec<_>>>()
    };
    let before = kernel_bytes()?;
    let few = batch(0, FEW)?;
    let bytes = (kernel_bytes()? - before) / FEW as f64;

    let many = batch(1, options.rounds as usize)?;
    let turns = if options.rounds == 0 { 0 } else { 2 * TURNS };
    let [mut create, mut destroy] = [(); 2].map(|()| vec![[0.0; 2]; turns]);
    for turn in 0..turns {
        for side in [turn % 2, 1 - turn % 2] {
            let (seconds, mut objects) = timed(|| batch(side, BATCH))?;
            create[turn][side] = seconds / BATCH as f64;
            let start = Instant::now();
            objects.clear();
            destroy[turn][side] = start.elapsed().as_secs_f64() / BATCH as f64;
        }
    }
    println!(
        "{}",
        serde_json::json!({ "bytes": bytes, "create": create, "destroy": destroy })
    );
    // The kernel destroys them faster than one call for each would.
    std::mem::forget((few, many));
    Ok(())
}

pub fn queue_pairs(options: &Options) -> Result<()> {
    growth(options, |end| Ok(Box::new(small_qp(end)?)))
}

pub fn completion_queues(options: &Options) -> Result<()> {
    growth(options, |end| Ok(Box::new(Cq::new(&end.context, 1)?)))
}

pub fn regions(options: &Options) -> Result<()> {
    growth(options, |end| {
        let buffer = &end.arena.buffer;
        let mr = Mr::at(
            &end.pd,
            buffer,
            0..page_size(),
            buffer.address(),
            FULL_ACCESS,
        )?;
        Ok(Box::new(mr))
    })
}
