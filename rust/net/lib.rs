// SPDX-License-Identifier: GPL-2.0

//! Safe abstractions for the driver of an Ethernet card. Nothing here knows a vendor.
//!
//! A driver implements [`device::Driver`] and [`ethtool::Ethtool`] for a port, and makes a
//! [`device::Registration`]. While the interface is up it has a [`tx::Queue`] or an [`rx::Queue`] for
//! each of the card's rings. Those own the frames, their DMA mappings and the NAPI instances, and
//! the driver reads and writes only its descriptors.
//!
//! # Callbacks
//!
//! The `extern "C"` functions that are generic over a driver `T` have one safety requirement, *the
//! callback contract*: the core calls them for a device of a `Registration<T>`, with valid arguments
//! as `include/linux/netdevice.h`, `include/linux/ethtool.h` or `include/net/dcbnl.h` describes
//! them. The device does not ask for the instance lock, so the core holds the RTNL for all that
//! change its settings.

pub mod counter;
pub mod device;
pub mod devlink;
pub mod ethtool;
pub mod napi;
pub mod ptp;
pub mod rx;
pub mod tx;

#[cfg(CONFIG_DCB)]
mod dcb;
mod ops;

pub use kext::netdev::Handle;

use net_bindings as bindings;

/// An Ethernet address.
pub type Mac = [u8; 6];

/// The `struct device` of `device`.
fn raw_device(device: &kernel::device::Device) -> *mut bindings::device {
    // CAST: `Device` is a transparent wrapper of `Opaque<device>`.
    core::ptr::from_ref(device).cast_mut().cast()
}

/// What a callback returns for `result`.
fn errno(result: kernel::error::Result) -> kernel::ffi::c_int {
    result.map_or_else(|error| error.to_errno(), |()| 0)
}
