// SPDX-License-Identifier: GPL-2.0

//! A devlink instance and its ports, by which users see and set each port's type.

use crate::bindings::{self, devlink, devlink_port};
use core::ptr::NonNull;
use kernel::{
    device::Device,
    error::{from_result, to_result},
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        Arc,
    },
    types::Opaque,
};

/// What a user can ask of a port.
#[derive(Clone, Copy)]
pub enum PortType {
    /// The type of whatever it is connected to.
    Auto,
    /// Ethernet.
    Ethernet,
    /// InfiniBand.
    InfiniBand,
}

/// Serves users' requests. It runs under the instance's lock, so it must not make or drop a [`Port`].
pub trait Operations: Send + Sync + 'static {
    /// Sets the type of the port with this `index`.
    fn set_port_type(&self, index: u32, kind: PortType) -> Result;
}

/// What an instance's private area holds while it is registered.
type Private = *const dyn Operations;

const NO_OPERATIONS: &bindings::devlink_ops = &{
    // SAFETY: The table holds only numbers and optional functions.
    unsafe { core::mem::zeroed() }
};

const PORT_OPERATIONS: &bindings::devlink_port_ops = &bindings::devlink_port_ops {
    port_type_set: Some(set_port_type),
    // SAFETY: The table holds only optional functions.
    ..unsafe { core::mem::zeroed() }
};

/// An instance. Users do not see it until it has a [`Registration`].
///
/// # Invariants
///
/// `raw` came from `devlink_alloc_ns`, with room for a [`Private`].
pub struct Devlink {
    raw: NonNull<devlink>,
    is_registered: Atomic<bool>,
}

// SAFETY: An instance belongs to no thread.
unsafe impl Send for Devlink {}

// SAFETY: The core's functions take the instance's lock.
unsafe impl Sync for Devlink {}

impl Devlink {
    /// Makes an instance with no ports. `device` must have a driver for as long as the instance is
    /// registered; if it has none now, that gives `ENODEV`.
    pub fn new(device: &Device) -> Result<Arc<Self>> {
        // CAST: `Device` is a transparent wrapper of `struct device`.
        let device: *mut bindings::device = core::ptr::from_ref(device).cast_mut().cast();
        // SAFETY: The device is alive. The pointer is only compared.
        if unsafe { (&raw const (*device).driver).read_volatile() }.is_null() {
            return Err(ENODEV);
        }
        // SAFETY: The table is static, and the instance takes a reference to the device.
        let raw = unsafe {
            let net = &raw mut bindings::init_net;
            bindings::devlink_alloc_ns(NO_OPERATIONS, size_of::<Private>(), net, device)
        };
        let this = Self {
            raw: NonNull::new(raw).ok_or(ENOMEM)?,
            is_registered: Atomic::new(false),
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }
}

impl Drop for Devlink {
    fn drop(&mut self) {
        // SAFETY: By the type invariant. Its ports and its registration hold references to `self`, so
        // they are gone.
        unsafe { bindings::devlink_free(self.raw.as_ptr()) };
    }
}

/// # Invariants
///
/// `raw` is a registered port of `devlink`.
#[pin_data(PinnedDrop)]
struct RegisteredPort {
    #[pin]
    raw: Opaque<devlink_port>,
    devlink: Arc<Devlink>,
}

// SAFETY: A port belongs to no thread.
unsafe impl Send for RegisteredPort {}

// SAFETY: The core guards a port's type with a lock.
unsafe impl Sync for RegisteredPort {}

#[pinned_drop]
impl PinnedDrop for RegisteredPort {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the type invariant. Whatever gave the port a type held a reference to it.
        unsafe { bindings::devlink_port_unregister(self.raw.get()) };
    }
}

/// A reference to a port. Its type is that of the device which names it: a netdev, or an InfiniBand
/// device. Dropping the last reference takes the instance's lock.
#[derive(Clone)]
pub struct Port(Arc<RegisteredPort>);

impl Port {
    /// Adds a port to `devlink`.
    pub fn new(devlink: &Arc<Devlink>, index: u32) -> Result<Self> {
        let init = try_pin_init!(RegisteredPort {
            // SAFETY: `slot` is valid for writes, and stays in place until it is unregistered. The core
            // wants it zeroed. Nothing after this can fail.
            raw <- Opaque::try_ffi_init(|slot: *mut devlink_port| unsafe {
                slot.write_bytes(0, 1);
                let devlink = devlink.raw.as_ptr();
                to_result(bindings::devlink_port_register_with_ops(devlink, slot, index, PORT_OPERATIONS))
            }),
            devlink: devlink.clone(),
        });
        Arc::pin_init(init, GFP_KERNEL).map(Self)
    }

    pub(crate) fn as_raw(&self) -> *mut devlink_port {
        self.0.raw.get()
    }

    /// Shows it as a port of an InfiniBand `device`, until the result is dropped.
    ///
    /// # Safety
    ///
    /// `device` is a `struct ib_device` that outlives the result, which is not leaked.
    pub unsafe fn show_infiniband(&self, device: *mut c_void) -> InfiniBandPort {
        // SAFETY: The port is registered, and the rest is the caller's promise.
        unsafe { bindings::devlink_port_type_ib_set(self.as_raw(), device.cast()) };
        InfiniBandPort(self.clone())
    }
}

/// See [`Port::show_infiniband`].
pub struct InfiniBandPort(Port);

impl Drop for InfiniBandPort {
    fn drop(&mut self) {
        // SAFETY: The port is registered.
        unsafe { bindings::devlink_port_type_clear(self.0.as_raw()) };
    }
}

/// Shows an instance to users. Dropping it waits for a request that is being served.
///
/// # Invariants
///
/// `devlink` is registered, and its private area points to `_operations`.
pub struct Registration {
    devlink: Arc<Devlink>,
    _operations: KBox<dyn Operations>,
}

impl Registration {
    /// Registers an instance that has no registration now.
    pub fn new(devlink: &Arc<Devlink>, operations: impl Operations) -> Result<Self> {
        let operations: KBox<dyn Operations> = KBox::new(operations, GFP_KERNEL)?;
        if devlink.is_registered.xchg(true, Acquire) {
            return Err(EEXIST);
        }
        let raw = devlink.raw.as_ptr();
        // SAFETY: The private area has room for the pointer, and is aligned for it. Nothing reads it
        // while the instance is not registered, and the box stays for as long as it is.
        unsafe {
            bindings::devlink_priv(raw)
                .cast::<Private>()
                .write(&*operations);
            bindings::devlink_register(raw);
        }
        Ok(Self {
            devlink: devlink.clone(),
            _operations: operations,
        })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: By the type invariant.
        unsafe { bindings::devlink_unregister(self.devlink.raw.as_ptr()) };
        self.devlink.is_registered.store(false, Release);
    }
}

/// # Safety
///
/// The core calls it for a [`Port`] of a registered instance, with that instance's lock held.
unsafe extern "C" fn set_port_type(
    port: *mut devlink_port,
    kind: bindings::devlink_port_type,
) -> c_int {
    // SAFETY: By the safety requirement, and the invariant of `Registration`. Unregistering takes the lock.
    let (operations, index) = unsafe {
        let private = bindings::devlink_priv((*port).devlink).cast::<Private>();
        (&**private, (*port).index)
    };
    from_result(|| {
        let kind = match kind {
            bindings::DEVLINK_PORT_TYPE_AUTO => PortType::Auto,
            bindings::DEVLINK_PORT_TYPE_ETH => PortType::Ethernet,
            bindings::DEVLINK_PORT_TYPE_IB => PortType::InfiniBand,
            _ => return Err(EOPNOTSUPP),
        };
        operations.set_port_type(index, kind).map(|()| 0)
    })
}
