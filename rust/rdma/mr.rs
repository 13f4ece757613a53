// SPDX-License-Identifier: GPL-2.0

//! Protection domains, memory regions and memory windows.

use crate::{
    bindings::{self, ib_mr, ib_mw, ib_pd, ib_udata},
    context::{Udata, User},
    device::{driver, Builder, Driver},
    macros::{enumeration, flags, ops},
    object::Object,
};
use core::ptr::null_mut;
use kernel::{error::from_result, prelude::*};

flags! {
    /// What may be done to memory. Local reads are always allowed.
    pub struct Access(c_int) {
        /// Local writes.
        LOCAL_WRITE = IB_ACCESS_LOCAL_WRITE,
        /// RDMA writes.
        REMOTE_WRITE = IB_ACCESS_REMOTE_WRITE,
        /// RDMA reads.
        REMOTE_READ = IB_ACCESS_REMOTE_READ,
        /// Atomic operations.
        REMOTE_ATOMIC = IB_ACCESS_REMOTE_ATOMIC,
        /// Binding windows.
        MW_BIND = IB_ACCESS_MW_BIND,
    }
}

impl Access {
    /// Whether the memory can be changed, at once or through a window.
    pub fn writes(self) -> bool {
        self.has(Self::LOCAL_WRITE | Self::REMOTE_WRITE | Self::REMOTE_ATOMIC | Self::MW_BIND)
    }
}

/// A range of a process's memory, and where a region shows it.
#[derive(Clone, Copy)]
pub struct UserRange {
    /// The address in the process.
    pub start: u64,
    /// The length in bytes.
    pub length: u64,
    /// The address that work requests use for `start`.
    pub iova: u64,
}

/// A region or a window.
pub trait Keyed: Send + Sync {
    /// Its L_Key and R_Key.
    fn key(&self) -> u32;
}

/// A device with protection domains and memory regions.
pub trait Memory: Driver {
    /// The driver's part of a protection domain.
    type Pd: Send + Sync;
    /// The driver's part of a memory region.
    type Mr: Keyed;

    /// Creates a protection domain.
    fn alloc_pd(&self, user: Option<User<'_, Self::Context>>) -> Result<Self::Pd>;

    /// Creates a region that covers all DMA addresses.
    fn get_dma_mr(&self, pd: &Self::Pd, access: Access) -> Result<Self::Mr>;

    /// Registers a process's memory.
    fn reg_user_mr(
        &self,
        pd: &Self::Pd,
        range: UserRange,
        access: Access,
        user: User<'_, Self::Context>,
    ) -> Result<Self::Mr>;

    /// Prepares a region to be dropped. If this fails, the region lives on.
    fn dereg_mr(&self, mr: &mut Self::Mr) -> Result;
}

/// What a region is to be after a re-registration.
pub struct Rereg<'a, P> {
    /// The protection domain, whether or not it changes.
    pub pd: &'a P,
    /// Where the new memory starts in the process, if the memory changes.
    pub start: Option<u64>,
    /// The length in bytes, whether or not it changes.
    pub length: u64,
    /// The address of the first byte in work requests, whether or not it changes.
    pub iova: u64,
    /// The access rights, if they change.
    pub access: Option<Access>,
}

enumeration! {
    /// How a window is bound.
    pub enum WindowType {
        /// By a verb, to a protection domain.
        One = IB_MW_TYPE_1,
        /// By a work request, to a queue pair.
        Two = IB_MW_TYPE_2,
    }
}

/// A device with the memory management extensions.
pub trait MemoryExtensions: Memory {
    /// The driver's part of a memory window.
    type Mw: Keyed;

    /// Changes a user's region. It may get another key.
    fn rereg_user_mr(
        &self,
        mr: &mut Self::Mr,
        change: Rereg<'_, Self::Pd>,
        user: User<'_, Self::Context>,
    ) -> Result;

    /// Creates a region for fast registration of up to `pages` pages.
    fn alloc_mr(&self, pd: &Self::Pd, pages: u32) -> Result<Self::Mr>;

    /// Empties the list of pages for the next fast registration of `mr`. Must not sleep.
    fn clear_pages(mr: &Self::Mr);

    /// Adds a page to that list. Must not sleep.
    fn add_page(mr: &Self::Mr, address: u64) -> Result;

    /// Creates a window.
    fn alloc_mw(
        &self,
        pd: &Self::Pd,
        kind: WindowType,
        data: Option<Udata<'_>>,
    ) -> Result<Self::Mw>;
}

pub(crate) type PdObject<T> = Object<ib_pd, <T as Memory>::Pd>;
type MwObject<T> = Object<ib_mw, <T as MemoryExtensions>::Mw>;

/// Unlike other objects, a region is allocated by the driver.
#[repr(C)]
pub(crate) struct Region<M> {
    core: kernel::types::Opaque<ib_mr>,
    data: M,
}

impl<M: Keyed> Region<M> {
    /// Makes a region of what `create` returns, or an error pointer.
    fn create(iova: u64, length: u64, create: impl FnOnce() -> Result<M>) -> *mut ib_mr {
        let region = || -> Result<*mut ib_mr> {
            let memory = KBox::<Self>::new_uninit(GFP_KERNEL)?;
            let data = create()?;
            let core = ib_mr {
                lkey: data.key(),
                rkey: data.key(),
                // The core sets these for only one of its two ways to register.
                iova,
                length,
                ..Default::default()
            };
            let region = KBox::write(
                memory,
                Self {
                    core: kernel::types::Opaque::new(core),
                    data,
                },
            );
            Ok(KBox::into_raw(region).cast())
        };
        region().unwrap_or_else(Error::to_ptr)
    }

    /// Where the driver's part of `mr` lies.
    pub(crate) fn slot(mr: *mut ib_mr) -> *mut M {
        mr.wrapping_byte_add(core::mem::offset_of!(Self, data))
            .cast()
    }
}

impl<T: Memory> Builder<T> {
    /// Installs [`Memory`].
    pub fn memory(self) -> Self {
        self.install(
            true,
            ops! {
                alloc_pd: alloc_pd::<T>,
                dealloc_pd: PdObject::<T>::destroy,
                get_dma_mr: get_dma_mr::<T>,
                reg_user_mr: reg_user_mr::<T>,
                dereg_mr: dereg_mr::<T>,
                ;
                size_ib_pd: PdObject<T>,
            },
        )
    }
}

impl<T: MemoryExtensions> Builder<T> {
    /// Installs re-registration, if the device has it.
    pub fn reregistration(self, supported: bool) -> Self {
        self.install(supported, ops! { rereg_user_mr: rereg_user_mr::<T>, })
    }

    /// Installs fast registration, if the device has it.
    pub fn fast_registration(self, supported: bool) -> Self {
        self.install(
            supported,
            ops! { alloc_mr: alloc_mr::<T>, map_mr_sg: map_mr_sg::<T>, },
        )
    }

    /// Installs memory windows, if the device has them.
    pub fn windows(self, supported: bool) -> Self {
        self.install(
            supported,
            ops! {
                alloc_mw: alloc_mw::<T>,
                dealloc_mw: dealloc_mw::<T>,
                ;
                size_ib_mw: MwObject<T>,
            },
        )
    }
}

/// # Safety
///
/// `pd` is a live protection domain of a device that `T` drives, throughout `'a`.
pub(crate) unsafe fn domain<'a, T: Memory>(pd: *mut ib_pd) -> (&'a T, &'a T::Pd) {
    // SAFETY: By the safety requirement.
    unsafe { (driver((*pd).device), PdObject::<T>::data(pd)) }
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn alloc_pd<T: Memory>(pd: *mut ib_pd, udata: *mut ib_udata) -> c_int {
    // SAFETY: By the callback contract.
    from_result(|| unsafe {
        PdObject::<T>::init(
            pd,
            driver::<T>((*pd).device).alloc_pd(User::from_raw(udata))?,
        )
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn get_dma_mr<T: Memory>(pd: *mut ib_pd, access: c_int) -> *mut ib_mr {
    // SAFETY: By the callback contract.
    let (driver, pd) = unsafe { domain::<T>(pd) };
    Region::create(0, 0, || driver.get_dma_mr(pd, Access(access)))
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn reg_user_mr<T: Memory>(
    pd: *mut ib_pd,
    start: u64,
    length: u64,
    iova: u64,
    access: c_int,
    dmah: *mut bindings::ib_dmah,
    udata: *mut ib_udata,
) -> *mut ib_mr {
    // SAFETY: By the callback contract.
    let ((driver, pd), user) = unsafe { (domain::<T>(pd), User::from_raw(udata)) };
    Region::create(iova, length, || {
        let user = user.filter(|_| dmah.is_null()).ok_or(EOPNOTSUPP)?;
        driver.reg_user_mr(
            pd,
            UserRange {
                start,
                length,
                iova,
            },
            Access(access),
            user,
        )
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn dereg_mr<T: Memory>(mr: *mut ib_mr, _: *mut ib_udata) -> c_int {
    // SAFETY: By the callback contract, the region came from `Region::create` and has no other
    // user. The core does not touch it after success.
    from_result(|| unsafe {
        driver::<T>((*mr).device).dereg_mr(&mut *Region::slot(mr))?;
        drop(KBox::from_raw(mr.cast::<Region<T::Mr>>()));
        Ok(0)
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn rereg_user_mr<T: MemoryExtensions>(
    mr: *mut ib_mr,
    flags: c_int,
    start: u64,
    length: u64,
    iova: u64,
    access: c_int,
    pd: *mut ib_pd,
    udata: *mut ib_udata,
) -> *mut ib_mr {
    let changes = |flag| flags as u32 & flag != 0;
    // SAFETY: By the callback contract. The core holds the region's user object for writing, so
    // nobody else uses the region. If the domain does not change, `pd` is the present one.
    let result = unsafe {
        let moves = changes(bindings::IB_MR_REREG_TRANS);
        let change = Rereg {
            pd: PdObject::<T>::data(pd),
            start: moves.then_some(start),
            length: if moves { length } else { (*mr).length },
            iova: if moves { iova } else { (*mr).iova },
            access: changes(bindings::IB_MR_REREG_ACCESS).then_some(Access(access)),
        };
        User::from_raw(udata).ok_or(EINVAL).and_then(|user| {
            let data = &mut *Region::<T::Mr>::slot(mr);
            driver::<T>((*mr).device).rereg_user_mr(data, change, user)?;
            ((*mr).lkey, (*mr).rkey) = (data.key(), data.key());
            Ok(())
        })
    };
    // Null tells the core that the region was changed in place.
    result.map_or_else(Error::to_ptr, |()| null_mut())
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn alloc_mr<T: MemoryExtensions>(
    pd: *mut ib_pd,
    kind: bindings::ib_mr_type,
    pages: u32,
) -> *mut ib_mr {
    // SAFETY: By the callback contract.
    let (driver, pd) = unsafe { domain::<T>(pd) };
    Region::create(0, 0, || match kind {
        bindings::IB_MR_TYPE_MEM_REG => driver.alloc_mr(pd, pages),
        _ => Err(EINVAL),
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn map_mr_sg<T: MemoryExtensions>(
    mr: *mut ib_mr,
    list: *mut bindings::scatterlist,
    count: c_int,
    offset: *mut c_uint,
) -> c_int {
    // SAFETY: By the callback contract. A region's owner maps it from one thread at a time, as the
    // core's helper writes to the region.
    unsafe {
        T::clear_pages(&*Region::slot(mr));
        bindings::ib_sg_to_pages(mr, list, count, offset, Some(add_page::<T>))
    }
}

/// # Safety
///
/// [`map_mr_sg`] is running on `mr`.
unsafe extern "C" fn add_page<T: MemoryExtensions>(mr: *mut ib_mr, address: u64) -> c_int {
    // SAFETY: By the safety requirement.
    let data = unsafe { &*Region::slot(mr) };
    from_result(|| T::add_page(data, address).map(|()| 0))
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn alloc_mw<T: MemoryExtensions>(mw: *mut ib_mw, udata: *mut ib_udata) -> c_int {
    // SAFETY: By the callback contract.
    from_result(|| unsafe {
        let (driver, pd) = domain::<T>((*mw).pd);
        let window = driver.alloc_mw(pd, (*mw).type_.try_into()?, Udata::from_raw(udata))?;
        (*mw).rkey = window.key();
        MwObject::<T>::init(mw, window)
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn dealloc_mw<T: MemoryExtensions>(mw: *mut ib_mw) -> c_int {
    // SAFETY: By the callback contract.
    unsafe { MwObject::<T>::destroy(mw, null_mut()) }
}
