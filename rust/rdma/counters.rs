// SPDX-License-Identifier: GPL-2.0

//! The counters of `hw_counters` in sysfs, and of `rdma statistic`.

use crate::{
    bindings::{self, ib_device, rdma_hw_stats},
    device::{driver, Builder, Driver},
    macros::ops,
};
use kernel::{error::from_result, prelude::*};

/// A counter's name.
///
/// # Invariants
///
/// `name` points to a static string, and the other members are zero.
#[repr(transparent)]
pub struct Counter(bindings::rdma_stat_desc);

// SAFETY: By the type invariant it points only to a static string, and nothing changes it.
unsafe impl Sync for Counter {}

impl Counter {
    /// A counter that is always on.
    pub const fn new(name: &'static CStr) -> Self {
        Self(bindings::rdma_stat_desc {
            name: kernel::str::as_char_ptr_in_const_context(name),
            flags: 0,
            priv_: core::ptr::null(),
        })
    }
}

/// Whose counters are meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Those of the whole device.
    Device,
    /// Those of a port, from 1.
    Port(u8),
}

/// A device with counters of its own kind.
pub trait Counters: Driver {
    /// The counters of `scope`, which must be the same at each call. With none, registration fails.
    fn counters(&self, scope: Scope) -> &'static [Counter];

    /// Fills `values`, which has an entry for each of those counters.
    ///
    /// Registration calls it, and fails with it. From then on any user can cause a call, until
    /// unregistration returns, whatever has become of the hardware.
    fn read_counters(&self, scope: Scope, values: &mut [u64]) -> Result;
}

impl<T: Counters> Builder<T> {
    /// Installs [`Counters`] for the `device`, and for each of its `ports`.
    pub fn counters(self, device: bool, ports: bool) -> Self {
        self.install(device || ports, ops! { get_hw_stats: read::<T>, })
            .install(device, ops! { alloc_hw_device_stats: for_device::<T>, })
            .install(ports, ops! { alloc_hw_port_stats: for_port::<T>, })
    }
}

fn scope(port: u32) -> Result<Scope> {
    Ok(match port.try_into()? {
        0 => Scope::Device,
        port => Scope::Port(port),
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn for_device<T: Counters>(device: *mut ib_device) -> *mut rdma_hw_stats {
    // SAFETY: By the callback contract.
    unsafe { for_port::<T>(device, 0) }
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn for_port<T: Counters>(
    device: *mut ib_device,
    port: u32,
) -> *mut rdma_hw_stats {
    let allocate = || -> Result<_> {
        // SAFETY: By the callback contract.
        let counters = unsafe { driver::<T>(device) }.counters(scope(port)?);
        let count = counters.len().try_into()?;
        // SAFETY: `Counter` is a transparent wrapper, and there are `count` of them. They last as
        // long as the module, and the core reads them only until unregistration returns.
        Ok(unsafe {
            bindings::rdma_alloc_hw_stats_struct(
                counters.as_ptr().cast(),
                count,
                bindings::RDMA_HW_STATS_DEFAULT_LIFESPAN as usize,
            )
        })
    };
    allocate().unwrap_or(core::ptr::null_mut())
}

/// Reads all counters, whichever one the core asks for.
///
/// # Safety
///
/// The callback contract.
unsafe extern "C" fn read<T: Counters>(
    device: *mut ib_device,
    stats: *mut rdma_hw_stats,
    port: u32,
    _index: c_int,
) -> c_int {
    from_result(|| {
        // SAFETY: By the callback contract: unregistration waits for readers of sysfs, and netlink
        // holds the device. `stats` came from `for_port`, so it ends in `num_counters` values. The
        // core holds its mutex, or has not shared it yet, so nobody else uses them.
        let (driver, count, values) = unsafe {
            let count = (*stats).num_counters;
            let first = (&raw mut (*stats).value).cast::<u64>();
            let values = core::slice::from_raw_parts_mut(first, count.try_into()?);
            (driver::<T>(device), count, values)
        };
        driver.read_counters(scope(port)?, values).map(|()| count)
    })
}
