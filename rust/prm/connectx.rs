// SPDX-License-Identifier: GPL-2.0

//! ConnectX, ConnectX-2 and ConnectX-3.

mod context;
mod counters;
mod firmware;
mod queue;

pub use context::*;
pub use counters::*;
pub use firmware::*;
pub use queue::*;
