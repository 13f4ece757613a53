// SPDX-License-Identifier: GPL-2.0

//! Safe abstractions for the driver of an Ethernet card. Nothing here knows a vendor.

pub mod devlink;

pub use kext::netdev::Handle;

#[allow(unused_imports)]
use net_bindings as bindings;
