// SPDX-License-Identifier: GPL-2.0

//! The firmware's replies as values that a driver can compute with.
//!
//! Every count here is small enough to shift, add and multiply in 64 bits. A reply that a driver
//! cannot use gives an [`Unusable`], which names the field.

mod features;
mod firmware;
mod limits;
mod mlx5;

pub use features::{BlueFlame, Features};
pub use firmware::{
    printable, Adapter, CommandDoorbells, ErrorBuffer, Firmware, Location, MemfreeEqRegisters,
    Memory, Version,
};
pub use limits::{EntrySizes, Limits, PortLimits, PortOffer, Supply};
pub use mlx5::{wanted_pages, Mlx5Limits, QueueShape};

use core::fmt;

/// How a chip keeps its contexts and lays out its queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// InfiniHost with its contexts in attached memory.
    Tavor,
    /// InfiniHost with its contexts in host memory.
    MemFree,
    /// ConnectX, -2 and -3.
    ConnectX,
}

/// A value that the driver cannot work with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unusable {
    /// The field or parameter that holds it.
    pub field: &'static str,
    /// The value.
    pub value: u64,
}

impl fmt::Display for Unusable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "unusable {} {:#x}", self.field, self.value)
    }
}

/// The result of a check.
pub type Checked<T> = Result<T, Unusable>;

/// `$raw.$field`, if `$test` accepts it.
macro_rules! require {
    ($raw:ident.$field:ident, $test:expr) => {{
        let test: &dyn Fn(u64) -> bool = &$test;
        let value = u64::from($raw.$field);
        match test(value) {
            true => Ok($raw.$field),
            false => Err($crate::checked::Unusable {
                field: stringify!($field),
                value,
            }),
        }
    }};
}
use require;

/// Two to the power of `$raw.$field`, if that lies in `$range`, which ends below 32.
macro_rules! power {
    ($raw:ident.$field:ident, $range:expr) => {
        $crate::checked::require!($raw.$field, |log| ($range).contains(&log)).map(|log| 1u32 << log)
    };
}
use power;
