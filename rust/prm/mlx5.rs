// SPDX-License-Identifier: GPL-2.0

//! The mlx5 generation: ConnectX-4 and later.

mod capabilities;
mod commands;
mod counters;
mod cq;
mod eq;
mod mkey;
mod port;
mod qp;
mod queue;
mod uar;
mod wq;
mod wqe;

pub use capabilities::*;
pub use commands::*;
pub use counters::*;
pub use cq::*;
pub use eq::*;
pub use mkey::*;
pub use port::*;
pub use qp::*;
pub use queue::*;
pub use uar::*;
pub use wq::*;
pub use wqe::*;
