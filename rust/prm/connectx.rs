// SPDX-License-Identifier: GPL-2.0

//! ConnectX, ConnectX-2 and ConnectX-3.

mod context;
mod counters;
mod ethernet;
mod firmware;
mod module;
mod queue;
mod statistics;

pub use context::*;
pub use counters::*;
pub use ethernet::*;
pub use firmware::*;
pub use module::*;
pub use queue::*;
pub use statistics::*;
