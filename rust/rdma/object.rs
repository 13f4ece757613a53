// SPDX-License-Identifier: GPL-2.0

//! Objects that the core and the driver share.

use crate::bindings;
use kernel::{prelude::*, types::Opaque};

/// The core's structure `C`, followed by the driver's `D`.
///
/// The core fills in parts of `C` before the driver sees it, and changes them afterwards. So only
/// `data` is ever written or borrowed whole.
#[repr(C)]
pub(crate) struct Object<C, D> {
    core: Opaque<C>,
    data: D,
}

impl<C, D> Object<C, D> {
    /// What the core must allocate.
    pub(crate) const SIZE: usize = {
        // All that `kzalloc` promises.
        assert!(align_of::<Self>() <= 8 || align_of::<Self>() == align_of::<C>());
        size_of::<Self>()
    };

    /// Where the driver's part of the object at `core` lies.
    pub(crate) fn slot(core: *mut C) -> *mut D {
        core.wrapping_byte_add(core::mem::offset_of!(Self, data))
            .cast()
    }

    /// Makes `data` the driver's part.
    ///
    /// # Safety
    ///
    /// `core` points to `Self::SIZE` bytes that nobody else uses yet.
    pub(crate) unsafe fn init(core: *mut C, data: D) -> Result<c_int> {
        // SAFETY: By the safety requirement.
        unsafe { Self::slot(core).write(data) };
        Ok(0)
    }

    /// The driver's part.
    ///
    /// # Safety
    ///
    /// `core` has been through [`Self::init`], and is not destroyed during `'a`.
    pub(crate) unsafe fn data<'a>(core: *mut C) -> &'a D {
        // SAFETY: By the safety requirement.
        unsafe { &(*core.cast::<Self>()).data }
    }

    /// The driver's part of an object that may be absent.
    ///
    /// # Safety
    ///
    /// `core` is null, or as for [`Self::data`].
    pub(crate) unsafe fn optional<'a>(core: *mut C) -> Option<&'a D> {
        // SAFETY: By the safety requirement.
        (!core.is_null()).then(|| unsafe { Self::data(core) })
    }

    /// Drops the driver's part. This is the operation that destroys most kinds of object.
    ///
    /// # Safety
    ///
    /// `core` has been through [`Self::init`], and its data is never used again.
    pub(crate) unsafe extern "C" fn destroy(core: *mut C, _: *mut bindings::ib_udata) -> c_int {
        // SAFETY: By the safety requirement.
        unsafe { Self::slot(core).drop_in_place() };
        0
    }
}
