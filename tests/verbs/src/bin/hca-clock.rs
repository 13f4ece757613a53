// SPDX-License-Identifier: GPL-2.0

//! Measures a card's clock against the system's.

use anyhow::{ensure, Context as _, Result};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use verbs::Context;

/// How far the measured rate may lie from the advertised one.
const TOLERANCE: f64 = 0.01;

/// Reads a card's clock twice with ibv_query_rt_values_ex, and compares its rate with
/// hca_core_clock. Fails if they differ by more than 1%.
#[derive(clap::Parser)]
#[command(name = "hca-clock")]
struct Options {
    /// The RDMA device [default: the first]
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
}

/// The clock, and when it was read. Of several readings, the one least held up is taken.
fn sample(context: &Context) -> Result<(u64, Instant)> {
    let mut readings = Vec::new();
    for _ in 0..50 {
        let before = Instant::now();
        let cycles = context.clock().context("ibv_query_rt_values_ex")?;
        readings.push((before.elapsed(), cycles, before));
    }
    let (took, cycles, before) = readings.into_iter().min().context("no reading")?;
    Ok((cycles, before + took / 2))
}

fn run(options: Options) -> Result<()> {
    let context = Context::open(options.device.as_deref())?;
    let attributes = context.attributes()?;
    ensure!(attributes.hca_core_clock != 0, "the card has no clock");
    let first = sample(&context)?;
    std::thread::sleep(Duration::from_secs(1));
    let second = sample(&context)?;

    let cycles = second.0.wrapping_sub(first.0) & attributes.completion_timestamp_mask;
    let seconds = (second.1 - first.1).as_secs_f64();
    let (measured, advertised) = (cycles as f64 / seconds / 1e3, attributes.hca_core_clock);
    println!("clock:          {:#014x}, then {:#014x}", first.0, second.0);
    println!("advanced:       {cycles} cycles in {seconds:.6} s");
    println!("measured rate:  {measured:.0} kHz");
    println!("hca_core_clock: {advertised} kHz");
    ensure!(
        (measured / advertised as f64 - 1.0).abs() < TOLERANCE,
        "the clock does not run at hca_core_clock"
    );
    Ok(())
}

fn main() -> ExitCode {
    rhca_cli::run(run)
}
