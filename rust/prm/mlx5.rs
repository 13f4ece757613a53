// SPDX-License-Identifier: GPL-2.0

//! The mlx5 generation, as far as it takes to start a card, query it and stop it.

mod capabilities;
mod commands;
mod counters;
mod queue;

pub use capabilities::*;
pub use commands::*;
pub use counters::*;
pub use queue::*;
