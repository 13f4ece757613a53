// SPDX-License-Identifier: GPL-2.0

//! InfiniHost: Tavor, Arbel and Sinai.
//!
//! "Tavor" includes an Arbel in Tavor mode. "Mem-free" is a native Arbel or a Sinai.

mod context;
mod firmware;
mod queue;

pub use context::*;
pub use firmware::*;
pub use queue::*;
