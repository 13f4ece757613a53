// SPDX-License-Identifier: GPL-2.0

//! A process's open device: the driver's data in its calls.

use crate::{
    bindings::{self, ib_ucontext, ib_udata},
    device::{driver, Driver},
    macros::ops,
    mmap::{self, MmapEntries, Offered},
    object::Object,
    reply::Reply,
    umem::Pinner,
};
use kernel::{
    error::{from_result, to_result},
    prelude::*,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A context's pages go before the driver's part, which may own what they show.
type ContextObject<C> = Object<ib_ucontext, (KVec<Offered>, C)>;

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
                context: &ContextObject::<C>::optional(context)?.1,
                data,
                memory: Pinner::new((*context).device),
            })
        }
    }
}

pub(crate) const fn table<T: Driver>() -> &'static bindings::ib_device_ops {
    ops! {
        alloc_ucontext: alloc::<T>,
        dealloc_ucontext: dealloc::<T>,
        mmap: mmap::mmap::<T>,
        mmap_free: mmap::free,
        disassociate_ucontext: disassociate,
        ;
        size_ib_ucontext: ContextObject<T::Context>,
    }
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn alloc<T: Driver>(context: *mut ib_ucontext, udata: *mut ib_udata) -> c_int {
    // SAFETY: By the callback contract. The pages are dropped here or in `dealloc`, and the core frees
    // the context only after either.
    from_result(|| unsafe {
        let (data, mut pages) = (
            Udata::from_raw(udata).ok_or(EINVAL)?,
            MmapEntries::new(context),
        );
        let own = driver::<T>((*context).device).alloc_context(data, &mut pages)?;
        ContextObject::<T::Context>::init(context, (pages.into_offered(), own))
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn dealloc<T: Driver>(context: *mut ib_ucontext) {
    // SAFETY: By the callback contract.
    unsafe { ContextObject::<T::Context>::destroy(context, core::ptr::null_mut()) };
}

/// Being there is enough: the core then revokes the mappings and destroys the objects of processes
/// that hold a device which is being removed.
extern "C" fn disassociate(_: *mut ib_ucontext) {}
