// SPDX-License-Identifier: GPL-2.0

//! The files that tools read beside the core's own.

use crate::{
    bindings::{self, attribute, attribute_group, device_attribute},
    device::{driver, Driver, Label},
};
use core::{fmt::Write, marker::PhantomData, mem::offset_of};
use kernel::{page::PAGE_SIZE, prelude::*, str::Formatter};

type Show =
    unsafe extern "C" fn(*mut bindings::device, *mut device_attribute, *mut c_char) -> isize;

const fn read_only(name: &'static CStr, show: Show) -> device_attribute {
    // SAFETY: The structure holds numbers, raw pointers and optional functions.
    let mut file: device_attribute = unsafe { core::mem::zeroed() };
    file.attr.name = kernel::str::as_char_ptr_in_const_context(name);
    file.attr.mode = 0o444;
    #[cfg(CONFIG_DEBUG_LOCK_ALLOC)]
    {
        // Lockdep writes to the key, and a constant has no room for that.
        static KEY: kernel::sync::LockClassKey =
            // SAFETY: The key is static.
            unsafe { kernel::sync::LockClassKey::new_static() };
        file.attr.key = (&raw const KEY).cast_mut().cast();
    }
    file.__bindgen_anon_1.show = Some(show);
    file
}

pub(crate) struct Group<T>(PhantomData<T>);

impl<T: Driver> Group<T> {
    const FILES: &[device_attribute; 3] = &[
        read_only(c"hca_type", show::<T, 0>),
        read_only(c"hw_rev", show::<T, 1>),
        read_only(c"board_id", show::<T, 2>),
    ];

    const LIST: &[*const attribute; 4] = &[
        &Self::FILES[0].attr,
        &Self::FILES[1].attr,
        &Self::FILES[2].attr,
        core::ptr::null(),
    ];

    pub(crate) const GROUP: &attribute_group = &{
        // SAFETY: The structure holds raw pointers and optional functions.
        let mut group: attribute_group = unsafe { core::mem::zeroed() };
        group.__bindgen_anon_2.attrs_const = Self::LIST.as_ptr();
        group
    };
}

/// # Safety
///
/// `device` is inside an `ib_core_device` of a device that `T` drives, and `page` is a page.
unsafe extern "C" fn show<T: Driver, const FILE: usize>(
    device: *mut bindings::device,
    _: *mut device_attribute,
    page: *mut c_char,
) -> isize {
    // SAFETY: By the safety requirement. The core removes the files when it unregisters the device.
    let (driver, page) = unsafe {
        let core = device.byte_sub(offset_of!(bindings::ib_core_device, dev));
        let owner = (*core.cast::<bindings::ib_core_device>()).owner;
        (
            driver::<T>(owner),
            core::slice::from_raw_parts_mut(page, PAGE_SIZE - 1),
        )
    };
    let label = [Label::HcaType, Label::HwRev, Label::BoardId][FILE];
    let mut out = Formatter::new(page);
    match driver
        .label(label, &mut out)
        .and_then(|()| out.write_char('\n'))
    {
        Ok(()) => out.bytes_written() as isize,
        Err(_) => EINVAL.to_errno() as isize,
    }
}
