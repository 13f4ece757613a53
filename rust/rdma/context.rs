// SPDX-License-Identifier: GPL-2.0

//! A process's open device: the driver's data in its calls, and its mappings.

use crate::{
    bindings::{self, ib_ucontext, ib_udata},
    device::{driver, shared, Driver},
    macros::ops,
    object::Object,
    reply::Reply,
    umem::Pinner,
};
use kernel::{
    error::{from_result, to_result},
    mm::virt::VmaNew,
    page::PAGE_SHIFT,
    prelude::*,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

type ContextObject<T> = Object<ib_ucontext, <T as Driver>::Context>;

/// The driver's part of a user's request, and the buffer for its part of the reply.
///
/// # Invariants
///
/// The reference is to the `driver_udata` of a system call that this thread is serving.
#[derive(Clone, Copy)]
pub struct Udata<'a>(&'a ib_udata, kernel::types::NotThreadSafe);

impl Udata<'_> {
    /// # Safety
    ///
    /// `raw` is null, or came to a callback that outlasts the result.
    pub(crate) unsafe fn from_raw(raw: *mut ib_udata) -> Option<Self> {
        // SAFETY: By the safety requirement.
        Some(Self(unsafe { raw.as_ref() }?, kernel::types::NotThreadSafe))
    }

    fn as_raw(self) -> *mut ib_udata {
        core::ptr::from_ref(self.0).cast_mut()
    }

    /// The length of the request.
    pub fn input_len(self) -> usize {
        self.0.inlen
    }

    /// The length of the reply buffer.
    pub fn output_len(self) -> usize {
        self.0.outlen
    }

    /// Reads a request of at least `min_len` bytes. What it lacks reads as zero, and what it has
    /// beyond `R` must be zero.
    pub fn read_at_least<R: FromBytes>(self, min_len: usize) -> Result<R> {
        let mut request = R::new_zeroed();
        // SAFETY: By the type invariant. `request` has the given size, and any bytes are valid.
        to_result(unsafe {
            bindings::_ib_copy_validate_udata_in(
                self.as_raw(),
                (&raw mut request).cast(),
                size_of::<R>(),
                min_len,
            )
        })?;
        Ok(request)
    }

    /// Reads a request that must be there whole.
    pub fn read<R: FromBytes>(self) -> Result<R> {
        self.read_at_least(size_of::<R>())
    }

    /// Fails unless the request is absent or all zeros.
    pub fn read_nothing(self) -> Result {
        self.read()
    }

    /// Fails if the call has one of the ioctl attributes `ids`. The core leaves some to the driver,
    /// and cannot tell whether it has used them.
    pub(crate) fn refuse_attributes(self, ids: &[u32]) -> Result {
        // SAFETY: By the type invariant.
        let has = |&id: &u32| unsafe { bindings::udata_has_attribute(self.as_raw(), id as u16) };
        match ids.iter().any(has) {
            true => Err(EOPNOTSUPP),
            false => Ok(()),
        }
    }

    /// Sends the reply that `fill` writes, and clears the rest of the buffer.
    pub fn reply<R>(self, fill: impl FnOnce(&mut Reply<R>) -> Result) -> Result
    where
        R: Default + Immutable + IntoBytes,
    {
        let mut reply = Reply::new(self.output_len());
        fill(&mut reply)?;
        let bytes = reply.bytes();
        // SAFETY: By the type invariant, and `bytes` is valid for its length.
        to_result(unsafe {
            bindings::_ib_respond_udata(self.as_raw(), bytes.as_ptr().cast(), bytes.len())
        })
    }
}

/// For a verb that has no driver data: fails if a process has passed some.
///
/// # Safety
///
/// `udata` is null, or came to a callback that is still running.
pub(crate) unsafe fn refuse_input(udata: *mut ib_udata) -> Result {
    // SAFETY: By the safety requirement.
    unsafe { Udata::from_raw(udata) }.map_or(Ok(()), Udata::read_nothing)
}

/// The process that calls a verb. A kernel caller has none.
pub struct User<'a, C> {
    /// The driver's part of its context.
    pub context: &'a C,
    /// The driver's data in this call.
    pub data: Udata<'a>,
    /// Pins its memory.
    pub memory: Pinner<'a>,
}

impl<C> User<'_, C> {
    /// # Safety
    ///
    /// `udata` is null, or came to a callback that outlasts the result, for a verb on an object of
    /// a device whose contexts are `C`s.
    pub(crate) unsafe fn from_raw(udata: *mut ib_udata) -> Option<Self> {
        // SAFETY: By the safety requirement. The core looks up the caller's context before a verb
        // on an object, and the call keeps the context and its device alive.
        unsafe {
            let data = Udata::from_raw(udata)?;
            let context = bindings::rdma_udata_to_context(udata);
            Some(Self {
                context: Object::<_, C>::optional(context)?,
                data,
                memory: Pinner::new((*context).device),
            })
        }
    }
}

/// How a page of device memory is mapped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MapMode {
    /// Uncached.
    Uncached,
    /// Write-combining.
    WriteCombining,
    /// Uncached, and never writable or executable.
    ReadOnly,
}

/// A page of device memory that a process may map.
pub struct IoPage {
    /// The PCI BAR of the device's parent that holds the page.
    pub bar: u32,
    /// An offset in that BAR which lies in the page.
    pub offset: u64,
    /// How to map it.
    pub mode: MapMode,
}

pub(crate) const fn table<T: Driver>() -> &'static bindings::ib_device_ops {
    ops! {
        alloc_ucontext: alloc::<T>,
        dealloc_ucontext: dealloc::<T>,
        mmap: mmap::<T>,
        disassociate_ucontext: disassociate,
        ;
        size_ib_ucontext: ContextObject<T>,
    }
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn alloc<T: Driver>(context: *mut ib_ucontext, udata: *mut ib_udata) -> c_int {
    // SAFETY: By the callback contract.
    from_result(|| unsafe {
        let data = Udata::from_raw(udata).ok_or(EINVAL)?;
        ContextObject::<T>::init(context, driver::<T>((*context).device).alloc_context(data)?)
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn dealloc<T: Driver>(context: *mut ib_ucontext) {
    // SAFETY: By the callback contract.
    unsafe { ContextObject::<T>::destroy(context, core::ptr::null_mut()) };
}

/// Being there is enough: the core then revokes the mappings and destroys the objects of processes
/// that hold a device which is being removed.
extern "C" fn disassociate(_: *mut ib_ucontext) {}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn mmap<T: Driver>(
    context: *mut ib_ucontext,
    vma: *mut bindings::vm_area_struct,
) -> c_int {
    // SAFETY: By the callback contract, and the area is still being set up.
    let (device, data, area, index) = unsafe {
        let device = (*context).device;
        (
            device,
            ContextObject::<T>::data(context),
            VmaNew::from_raw(vma),
            (*vma).vm_pgoff,
        )
    };
    from_result(|| {
        // SAFETY: By the callback contract.
        let shared = unsafe { shared::<T>(device) };
        // SAFETY: This is the mmap operation.
        if !unsafe { shared.common.handle.mappings().admit() } {
            return Err(EIO);
        }
        let (page, parent) = (shared.driver.mmap(data, index)?, &shared.common.parent);
        if page.offset >= parent.resource_len(page.bar)? {
            return Err(EINVAL);
        }
        if page.mode == MapMode::ReadOnly {
            area.try_clear_maywrite()
                .and(area.try_clear_mayexec())
                .map_err(|_| EPERM)?;
        }
        let frame = ((parent.resource_start(page.bar)? + page.offset) >> PAGE_SHIFT).try_into()?;
        let combine = page.mode == MapMode::WriteCombining;
        // SAFETY: This is the context's mmap operation, and the frame lies in its device's BAR.
        to_result(unsafe { bindings::rdma_user_mmap_page(context, vma, frame, combine) })?;
        Ok(0)
    })
}
