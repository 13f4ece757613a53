// SPDX-License-Identifier: GPL-2.0

//! What the guest programs share: owning wrappers over libibverbs, and raw uverbs commands.
//!
//! The wrappers let a test pass any key, address or attribute, because the card's or the driver's
//! answer to a wrong one is what is being tested.

mod cq;
mod device;
mod handle;
mod memory;
mod qp;
pub mod uverbs;
mod work;
mod xrc;

pub use cq::{Channel, Cq, StampedCq};
pub use device::{Context, Pd};
pub use memory::{page_size, Buffer, Mr, Mw};
pub use qp::{Ah, Qp, Srq};
pub use work::Work;
pub use xrc::Xrcd;

/// libibverbs.
#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod sys {
    include!(concat!(env!("OUT_DIR"), "/verbs.rs"));
}

/// The kernel's uverbs ABI.
#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod abi {
    include!(concat!(env!("OUT_DIR"), "/abi.rs"));
}
