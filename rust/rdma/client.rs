// SPDX-License-Identifier: GPL-2.0

//! The module's own client of the core.
//!
//! When a device moves to another network namespace, the core removes all its clients and adds them
//! again, and tells the driver nothing. So whatever stands on `ib_mad` or `ib_uverbs` is set up and
//! taken down here. The module needs both of them, so this client is added after them and removed
//! before them.

use crate::{
    bindings::{self, ib_client, ib_device},
    device::common,
};
use kernel::{error::to_result, prelude::*, types::Opaque};

/// The registration of that client. A module has one, which outlives all its devices.
///
/// # Invariants
///
/// `raw` is registered.
#[pin_data(PinnedDrop)]
pub struct Client {
    #[pin]
    raw: Opaque<ib_client>,
}

// SAFETY: A client can be unregistered from any thread.
unsafe impl Send for Client {}

// SAFETY: A shared reference gives access to nothing.
unsafe impl Sync for Client {}

impl Client {
    /// Registers the client.
    pub fn register(name: &'static CStr) -> impl PinInit<Self, Error> {
        let mut client = ib_client {
            name: name.as_char_ptr(),
            add: Some(add),
            remove: Some(remove),
            ..Default::default()
        };
        client.set_no_kverbs_req(1);
        try_pin_init!(Self {
            // SAFETY: `slot` is valid for writes, and stays in place until it is unregistered.
            raw <- Opaque::try_ffi_init(|slot: *mut ib_client| unsafe {
                slot.write(client);
                to_result(bindings::ib_register_client(slot))
            }),
        })
    }
}

#[pinned_drop]
impl PinnedDrop for Client {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the type invariant.
        unsafe { bindings::ib_unregister_client(self.raw.get()) };
    }
}

/// # Safety
///
/// The core calls it as a client's `add`.
unsafe extern "C" fn add(device: *mut ib_device) -> c_int {
    // SAFETY: The core offers every registered device, and `common` is asked only of ours. It calls
    // `remove` before it takes `ib_mad` or `ib_uverbs` from the device.
    unsafe {
        if !crate::device::is_ours(device) {
            return EOPNOTSUPP.to_errno();
        }
        common(device).handle.mappings().attach(device);
        common(device).traps.start(device);
    }
    0
}

/// # Safety
///
/// The core calls it as a client's `remove`, so only after [`add`] has succeeded.
unsafe extern "C" fn remove(device: *mut ib_device, _: *mut c_void) {
    // SAFETY: The device is ours, and still registered.
    let common = unsafe { common(device) };
    common.traps.stop();
    common.handle.mappings().detach();
}
