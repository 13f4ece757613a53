// SPDX-License-Identifier: GPL-2.0

//! Files in a device's sysfs folder that can be read and written.

use core::{fmt, mem::offset_of};
use kernel::{
    bindings::{self, device_attribute},
    device::Device,
    error::to_result,
    page::PAGE_SIZE,
    prelude::*,
    str::Formatter,
    sync::aref::ARef,
    types::Opaque,
};

/// All may read a file, and root may write it.
const MODE: u16 = 0o644;

/// What a [`File`] stands for. Both calls may sleep, and may run at once.
pub trait Setting: Send + Sync + 'static {
    /// Writes the file's text.
    fn show(&self, out: &mut dyn fmt::Write) -> fmt::Result;

    /// Takes what a user has written, without the white space around it.
    fn store(&self, text: &[u8]) -> Result;
}

/// A file. Dropping it waits for its readers and writers.
///
/// # Invariants
///
/// `attribute` is a file of `device`, with the functions of this type.
#[pin_data(PinnedDrop)]
pub struct File<T: Setting> {
    setting: T,
    device: ARef<Device>,
    #[pin]
    attribute: Opaque<device_attribute>,
}

// SAFETY: A file can be removed from any thread, and the setting is `Send`.
unsafe impl<T: Setting> Send for File<T> {}

// SAFETY: A shared reference gives access to nothing.
unsafe impl<T: Setting> Sync for File<T> {}

impl<T: Setting> File<T> {
    /// Adds the file `name` to the folder of `device`.
    pub fn new(device: &Device, name: &'static CStr, setting: T) -> Result<Pin<KBox<Self>>> {
        let mut attribute = device_attribute::default();
        attribute.attr.name = name.as_char_ptr();
        attribute.attr.mode = MODE;
        #[cfg(CONFIG_DEBUG_LOCK_ALLOC)]
        {
            attribute.attr.key = kernel::static_lock_class!().as_ptr();
        }
        attribute.__bindgen_anon_1.show = Some(Self::show);
        attribute.__bindgen_anon_2.store = Some(Self::store);
        let init = try_pin_init!(Self {
            setting,
            // SAFETY: `slot` is valid for writes, and stays in place until the file is removed. The
            // setting is there already, and nothing after this can fail.
            attribute <- Opaque::try_ffi_init(|slot: *mut device_attribute| unsafe {
                slot.write(attribute);
                to_result(bindings::device_create_file(as_raw(device), slot))
            }),
            device: device.into(),
        });
        KBox::pin_init(init, GFP_KERNEL)
    }

    /// # Safety
    ///
    /// `attribute` is inside a `Self` whose setting is alive during `'a`.
    unsafe fn setting<'a>(attribute: *mut device_attribute) -> &'a T {
        let this = attribute.wrapping_byte_sub(offset_of!(Self, attribute));
        // SAFETY: By the safety requirement.
        unsafe { &(*this.cast::<Self>()).setting }
    }

    /// # Safety
    ///
    /// sysfs calls it for the file of a `Self`, with a page to fill.
    unsafe extern "C" fn show(
        _: *mut bindings::device,
        attribute: *mut device_attribute,
        page: *mut c_char,
    ) -> isize {
        // SAFETY: By the safety requirement. Removing the file waits for this call, and sysfs has
        // zeroed the page.
        let (setting, page) = unsafe {
            let page = core::slice::from_raw_parts_mut(page, PAGE_SIZE - 1);
            (Self::setting(attribute), page)
        };
        let mut out = Formatter::new(page);
        match setting.show(&mut out) {
            Ok(()) => out.bytes_written() as isize,
            Err(_) => EINVAL.to_errno() as isize,
        }
    }

    /// # Safety
    ///
    /// sysfs calls it for the file of a `Self`, with `len` bytes of `text`.
    unsafe extern "C" fn store(
        _: *mut bindings::device,
        attribute: *mut device_attribute,
        text: *const c_char,
        len: usize,
    ) -> isize {
        // SAFETY: By the safety requirement. Removing the file waits for this call.
        let (setting, text) = unsafe {
            (
                Self::setting(attribute),
                core::slice::from_raw_parts(text, len),
            )
        };
        match setting.store(text.trim_ascii()) {
            // sysfs passes at most a page.
            Ok(()) => len as isize,
            Err(error) => error.to_errno() as isize,
        }
    }
}

#[pinned_drop]
impl<T: Setting> PinnedDrop for File<T> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the type invariant.
        unsafe { bindings::device_remove_file(as_raw(&self.device), self.attribute.get()) };
    }
}

fn as_raw(device: &Device) -> *mut bindings::device {
    // CAST: `Device` is a transparent wrapper of `struct device`.
    core::ptr::from_ref(device).cast_mut().cast()
}
