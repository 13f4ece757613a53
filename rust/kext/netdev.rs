// SPDX-License-Identifier: GPL-2.0

//! A reference to a network device. It is here so that `rust/rdma` needs no `rust/net`.

use crate::bindings;
use core::ptr::NonNull;

/// A counted reference to a network device. Unregistering the device waits until all are dropped.
///
/// # Invariants
///
/// It owns a reference that `dev_hold` took, to an Ethernet device.
pub struct Handle(NonNull<bindings::net_device>);

// SAFETY: A reference may be dropped in any thread.
unsafe impl Send for Handle {}

// SAFETY: The methods only read what the network core lets any thread read.
unsafe impl Sync for Handle {}

impl Handle {
    /// Takes a new reference.
    ///
    /// # Safety
    ///
    /// `device` is an Ethernet device that is registered, or to which the caller has a reference.
    pub unsafe fn hold(device: NonNull<bindings::net_device>) -> Self {
        // SAFETY: By the safety requirement.
        unsafe { bindings::dev_hold(device.as_ptr()) };
        // INVARIANT: The reference has just been taken.
        Self(device)
    }

    /// The device, which lives at least as long as `self`.
    pub fn as_ptr(&self) -> *mut bindings::net_device {
        self.0.as_ptr()
    }

    /// The MTU, without the Ethernet header.
    pub fn mtu(&self) -> u32 {
        // SAFETY: By the type invariant.
        unsafe { bindings::netdev_read_mtu(self.as_ptr()) }
    }

    /// Whether the interface is up and has a carrier.
    pub fn is_active(&self) -> bool {
        // SAFETY: By the type invariant.
        unsafe { bindings::netdev_is_active(self.as_ptr()) }
    }

    /// Whether the interface is up.
    pub fn is_running(&self) -> bool {
        // SAFETY: By the type invariant.
        unsafe { bindings::netdev_is_running(self.as_ptr()) }
    }

    /// Whether it is in a bond or a team.
    pub fn is_bonded(&self) -> bool {
        // SAFETY: By the type invariant.
        unsafe { bindings::netdev_is_bonded(self.as_ptr()) }
    }

    /// The MAC address. It may be torn if it is being changed.
    pub fn address(&self) -> [u8; 6] {
        let mut address = [0; 6];
        // SAFETY: By the type invariant, and an Ethernet address has six bytes.
        unsafe { bindings::netdev_read_address(self.as_ptr(), address.as_mut_ptr()) };
        address
    }
}

impl Clone for Handle {
    fn clone(&self) -> Self {
        // SAFETY: By the type invariant.
        unsafe { Self::hold(self.0) }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: By the type invariant.
        unsafe { bindings::dev_put(self.as_ptr()) };
    }
}
