// SPDX-License-Identifier: GPL-2.0

//! Safe traits over the kernel's InfiniBand core. Nothing here knows a vendor.
//!
//! A driver implements [`device::Driver`], and one more trait for each group of verbs that it has.
//! [`device::Builder`] installs the groups that a device supports, and leaves the other operations
//! null.
//!
//! The core allocates verbs objects. A driver returns its part of one by value from the creating
//! verb, and it is dropped when the object is destroyed. The core serialises nothing, so verbs get
//! shared references. Verbs may sleep unless they say otherwise.
//!
//! # Callbacks
//!
//! Every `extern "C"` function here is an operation in `struct ib_device_ops`, and has one safety
//! requirement, *the callback contract*: the core calls it for a device that a
//! [`device::Builder<T>`] registered, with the arguments that `include/rdma/ib_verbs.h` describes.
//! So each pointer is valid for the call, each object belongs to that device and is alive, an object
//! being created is zeroed and not yet shared, and one being destroyed has no other user.

pub mod ah;
pub mod attr;
pub mod client;
pub mod context;
pub mod counters;
pub mod cq;
pub mod device;
pub mod event;
pub mod mad;
pub mod mmap;
pub mod mr;
pub mod name;
pub mod qp;
pub mod qp_attr;
pub mod reply;
pub mod roce;
pub mod srq;
pub mod ud_header;
pub mod umem;
pub mod wr;

mod ipoib;
mod macros;
mod mappings;
mod object;
mod removal;
mod sysfs;

use rdma_bindings as bindings;
