// SPDX-License-Identifier: GPL-2.0

//! A device's name and network namespace, which last while it is unregistered and registered again.

use crate::bindings::{self, ib_device};
use core::{fmt, ptr::NonNull};
use kernel::{
    prelude::*,
    str::CString,
    sync::atomic::{Atomic, Relaxed},
};

/// The library in rdma-core that serves a kind of device, and the names of such devices.
pub struct Provider {
    /// The names, with `%d` for a device's number.
    pattern: &'static CStr,
    pub(crate) driver_id: bindings::rdma_driver_id,
    pub(crate) is_matched_by_pci_id: bool,
    /// A bit for each number that is reserved.
    taken: Atomic<u64>,
}

impl Provider {
    /// A library that knows its devices by `driver_id`, which is an `enum rdma_driver_id`.
    pub const fn new(pattern: &'static CStr, driver_id: u32) -> Self {
        Self {
            pattern,
            driver_id,
            is_matched_by_pci_id: false,
            taken: Atomic::new(0),
        }
    }

    /// A library that knows its devices only by their PCI ids.
    pub const fn matched_by_pci_id(pattern: &'static CStr, driver_id: u32) -> Self {
        Self {
            is_matched_by_pci_id: true,
            ..Self::new(pattern, driver_id)
        }
    }
}

/// What a device is called.
pub struct Name([u8; bindings::IB_DEVICE_NAME_MAX as usize]);

impl Name {
    /// A rename at the same time may give a mixture of two names.
    ///
    /// # Safety
    ///
    /// `device` is alive.
    pub(crate) unsafe fn of(device: *mut ib_device) -> Self {
        // SAFETY: By the safety requirement, and any bytes are valid.
        Self(unsafe { (&raw const (*device).name).read_volatile() })
    }

    pub(crate) fn text(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.0).unwrap_or_default()
    }

    /// Its number, if it is one of the names that `pattern` gives.
    fn number(&self, pattern: &CStr) -> Option<u32> {
        let digits = self.text().to_str().ok()?.strip_prefix(stem(pattern)?)?;
        digits.parse().ok()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        kernel::fmt::Display::fmt(self.text(), f)
    }
}

fn stem(pattern: &CStr) -> Option<&str> {
    pattern.to_str().ok()?.strip_suffix("%d")
}

/// The number in a name, which no other device of this module takes while this lives. The core
/// would give it away as soon as its device is unregistered.
struct Reservation {
    taken: &'static Atomic<u64>,
    bit: u64,
}

impl Reservation {
    /// How many of a provider's numbers can be reserved.
    const COUNT: u32 = u64::BITS;

    fn new(provider: &'static Provider, number: u32) -> Option<Self> {
        let taken = &provider.taken;
        let bit = 1u64.checked_shl(number)?;
        let mut old = taken.load(Relaxed);
        while old & bit == 0 {
            match taken.cmpxchg(old, old | bit, Relaxed) {
                Ok(_) => return Some(Self { taken, bit }),
                Err(now) => old = now,
            }
        }
        None
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.taken.fetch_sub(self.bit, Relaxed);
    }
}

/// A reference to a network namespace.
///
/// # Invariants
///
/// The value owns a reference to the `struct net`.
struct Namespace(NonNull<bindings::net>);

// SAFETY: The reference can be dropped from any thread.
unsafe impl Send for Namespace {}

impl Drop for Namespace {
    fn drop(&mut self) {
        // SAFETY: By the type invariant.
        unsafe { bindings::put_net(self.0.as_ptr()) };
    }
}

/// Where users find a device. A driver keeps it from one registration to the next.
#[derive(Default)]
pub struct Place {
    /// The last name, which an administrator may have chosen.
    name: Option<Name>,
    reservation: Option<Reservation>,
    /// Held only while the device is away. Deleting a namespace is what sends a device home.
    namespace: Option<Namespace>,
}

impl Place {
    /// The namespace to register in, or null for the initial one.
    pub(crate) fn namespace(&self) -> *mut bindings::net {
        self.namespace
            .as_ref()
            .map_or(core::ptr::null_mut(), |net| net.0.as_ptr())
    }

    /// Lets the namespace be deleted. The device is back in it, or is not coming back.
    pub fn release_namespace(&mut self) {
        self.namespace = None;
    }

    /// Notes where `device` is now.
    ///
    /// # Safety
    ///
    /// `device` is registered.
    pub(crate) unsafe fn note(&mut self, device: *mut ib_device, provider: &'static Provider) {
        // SAFETY: By the safety requirement.
        let (name, net) = unsafe { (Name::of(device), bindings::ib_device_get_net(device)) };
        let number = name.number(provider.pattern);
        // If the number has not changed, it is reserved already.
        match number.map(|number| Reservation::new(provider, number)) {
            Some(None) => {}
            reservation => self.reservation = reservation.flatten(),
        }
        (self.name, self.namespace) = (Some(name), NonNull::new(net).map(Namespace));
    }

    /// Offers names to `register` until it gives `true` for one: the last name, and then those that
    /// `provider` has. It gives `false` for a name that is in use.
    pub(crate) fn settle(
        &mut self,
        provider: &'static Provider,
        mut register: impl FnMut(&CStr) -> Result<bool>,
    ) -> Result {
        // The core would take a `%` for a format.
        let last = self.name.as_ref().map(Name::text);
        let mut done =
            match last.filter(|name| !name.is_empty() && !name.to_bytes().contains(&b'%')) {
                Some(name) => register(name)?,
                None => false,
            };
        let mut numbers = 0..Reservation::COUNT;
        while !done {
            let Some(number) = numbers.next() else {
                register(provider.pattern)?.then_some(()).ok_or(ENFILE)?;
                break;
            };
            if let Some(reservation) = Reservation::new(provider, number) {
                let stem = stem(provider.pattern).ok_or(EINVAL)?;
                done = register(&CString::try_from_fmt(fmt!("{stem}{number}"))?)?;
                if done {
                    self.reservation = Some(reservation);
                }
            }
        }
        Ok(())
    }
}
