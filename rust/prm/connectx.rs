// SPDX-License-Identifier: GPL-2.0

//! ConnectX, ConnectX-2 and ConnectX-3.

mod context;
mod firmware;
mod queue;

pub use context::*;
pub use firmware::*;
pub use queue::*;
