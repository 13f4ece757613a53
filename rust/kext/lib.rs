// SPDX-License-Identifier: GPL-2.0

//! What a PCI driver needs and the `kernel` crate lacks. Nothing here knows of RDMA.

pub mod completion;
pub mod cyclic;
pub mod debugfs;
pub mod dma;
pub mod driver;
pub mod hint;
pub mod io;
pub mod irq;
pub mod lock;
pub mod netdev;
pub mod ordering;
pub mod param;
pub mod pci;
pub mod semaphore;
pub mod shelf;
pub mod sleep;
pub mod sysfs;
pub mod system;
pub mod task;
pub mod work;

use kext_bindings as bindings;
