// SPDX-License-Identifier: GPL-2.0

//! Tests that drive the model from a small driver of their own, in virtual time.

mod diagnostics;
mod ethernet;
mod firmware;
mod host;
mod hostile;
mod limits;
mod mlx5;
mod multicast;
mod placement;
mod profiles;
mod queues;
mod routing;
mod stored;
mod strictness;
mod subnet;
mod topology;
mod transport;
mod wire;

use proptest::test_runner::{Config, RngSeed};

/// One card of each queue format.
const CHIPS: [&str; 3] = ["tavor", "sinai", "connectx3"];

/// The same cases on every run.
fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 32,
        ..Config::default()
    }
}
