// SPDX-License-Identifier: GPL-2.0

//! Registers, mailboxes and queue entries of Mellanox InfiniBand adapters, and pure logic over
//! them.
//!
//! Kbuild builds this crate into the driver and cargo builds it into the card model, so each
//! layout is stated once. Nothing here allocates, and no input makes it panic.

// Kbuild passes `no_std` itself.
#![cfg_attr(not(MODULE), no_std)]
#![forbid(unsafe_code)]

pub mod checked;
pub mod cmd;
mod codes;
pub mod connectx;
pub mod event;
pub mod infinihost;
pub mod layout;
pub mod mad;
pub mod mlx5;
pub mod packet;
pub mod pages;
pub mod profile;
pub mod qp;
pub mod regs;
pub mod wqe;

pub use layout::Layout;
