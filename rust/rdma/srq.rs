// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues, and the XRC domains that can hold them.

use crate::{
    bindings::{self, ib_srq, ib_udata, ib_xrcd},
    context::{Udata, User},
    cq::{CompletionQueues, CqObject},
    device::{driver, Builder},
    event::{Attached, SrqHandle},
    macros::{mirror, ops},
    mr::{domain, Memory},
    object::Object,
    wr::RecvList,
};
use kernel::{error::from_result, prelude::*, sync::Arc};

mirror! {
    /// A shared receive queue's sizes.
    pub struct SrqAttr => ib_srq_attr {
        /// The work requests that it holds.
        max_wr: u32,
        /// The entries in a scatter list.
        max_sge: u32,
        /// It raises an event when it holds fewer requests than this.
        srq_limit: u32,
    }
}

/// What a new shared receive queue must be.
pub struct SrqInit<'a, T: SharedQueues> {
    /// Its protection domain.
    pub pd: &'a T::Pd,
    /// The work requests that it must hold.
    pub max_wr: u32,
    /// The entries that a scatter list may have.
    pub max_sge: u32,
    /// For XRC: its domain, and where its completions go.
    pub xrc: Option<(&'a T::Xrcd, &'a T::Cq)>,
    /// Notifies its owner.
    pub handle: Arc<SrqHandle>,
}

/// A device with shared receive queues.
pub trait SharedQueues: Memory + CompletionQueues {
    /// The driver's part of a shared receive queue.
    type Srq: Send + Sync;
    /// The driver's part of an XRC domain.
    type Xrcd: Send + Sync;

    /// Creates an XRC domain.
    fn alloc_xrcd(&self, data: Option<Udata<'_>>) -> Result<Self::Xrcd>;

    /// Creates a queue. Returns it, its number and its sizes.
    fn create_srq(
        &self,
        init: SrqInit<'_, Self>,
        user: Option<User<'_, Self::Context>>,
    ) -> Result<(Self::Srq, u32, SrqAttr)>;

    /// Sets the `limit`, if there is one.
    fn modify_srq(&self, srq: &Self::Srq, limit: Option<u32>, data: Option<Udata<'_>>) -> Result;

    /// Reports the sizes and the limit.
    fn query_srq(&self, srq: &Self::Srq) -> Result<SrqAttr>;

    /// Posts receives. Must not sleep.
    fn post_srq_recv(&self, srq: &Self::Srq, requests: &mut RecvList<'_>) -> Result;
}

pub(crate) type SrqObject<T> = Object<ib_srq, (<T as SharedQueues>::Srq, Attached<ib_srq>)>;
pub(crate) type XrcdObject<T> = Object<ib_xrcd, <T as SharedQueues>::Xrcd>;

impl<T: SharedQueues> Builder<T> {
    /// Installs shared receive queues, if the device has them.
    pub fn shared_queues(self, supported: bool) -> Self {
        self.install(
            supported,
            ops! {
                create_srq: create::<T>,
                destroy_srq: SrqObject::<T>::destroy,
                modify_srq: modify::<T>,
                query_srq: query::<T>,
                post_srq_recv: post::<T>,
                ;
                size_ib_srq: SrqObject<T>,
            },
        )
    }

    /// Installs XRC domains, if the device has them.
    pub fn xrc(self, supported: bool) -> Self {
        self.install(
            supported,
            ops! {
                alloc_xrcd: alloc_xrcd::<T>,
                dealloc_xrcd: XrcdObject::<T>::destroy,
                ;
                size_ib_xrcd: XrcdObject<T>,
            },
        )
    }
}

/// # Safety
///
/// `srq` is a live queue of a device that `T` drives, throughout `'a`.
#[inline(always)]
unsafe fn open<'a, T: SharedQueues>(srq: *mut ib_srq) -> (&'a T, &'a T::Srq) {
    // SAFETY: By the safety requirement.
    unsafe { (driver((*srq).device), &SrqObject::<T>::data(srq).0) }
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn alloc_xrcd<T: SharedQueues>(
    xrcd: *mut ib_xrcd,
    udata: *mut ib_udata,
) -> c_int {
    // SAFETY: By the callback contract.
    from_result(|| unsafe {
        XrcdObject::<T>::init(
            xrcd,
            driver::<T>((*xrcd).device).alloc_xrcd(Udata::from_raw(udata))?,
        )
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn create<T: SharedQueues>(
    srq: *mut ib_srq,
    init: *mut bindings::ib_srq_init_attr,
    udata: *mut ib_udata,
) -> c_int {
    // SAFETY: By the callback contract. The type says which member of the unions is valid. The
    // attachment is dropped with the queue.
    from_result(|| unsafe {
        let (init, (driver, pd)) = (&mut *init, domain::<T>((*srq).pd));
        let xrc = match init.srq_type {
            bindings::IB_SRQT_BASIC => None,
            bindings::IB_SRQT_XRC => {
                let xrcd = XrcdObject::<T>::optional(init.ext.__bindgen_anon_1.xrc.xrcd);
                let cq = CqObject::<T>::optional(init.ext.cq).map(|cq| &cq.0);
                Some(xrcd.zip(cq).ok_or(EINVAL)?)
            }
            _ => return Err(EOPNOTSUPP),
        };
        let (user, handle) = (User::from_raw(udata), SrqHandle::new()?);
        if let Some(user) = &user {
            user.data
                .refuse_attributes(&[bindings::UVERBS_ATTR_CREATE_SRQ_BUF_UMEM])?;
        }
        let (max_wr, max_sge) = (init.attr.max_wr, init.attr.max_sge);
        let request = SrqInit {
            pd,
            max_wr,
            max_sge,
            xrc,
            handle: handle.clone(),
        };
        let (data, number, attr) = driver.create_srq(request, user)?;
        attr.store(&mut init.attr);
        (*srq).ext.__bindgen_anon_1.xrc.srq_num = number;
        SrqObject::<T>::init(srq, (data, Attached::new(handle, srq)))
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn modify<T: SharedQueues>(
    srq: *mut ib_srq,
    attr: *mut bindings::ib_srq_attr,
    mask: bindings::ib_srq_attr_mask,
    udata: *mut ib_udata,
) -> c_int {
    // SAFETY: By the callback contract.
    let ((driver, srq), attr, data) = unsafe { (open::<T>(srq), &*attr, Udata::from_raw(udata)) };
    from_result(|| match mask {
        0 => driver.modify_srq(srq, None, data).map(|()| 0),
        bindings::IB_SRQ_LIMIT => driver
            .modify_srq(srq, Some(attr.srq_limit), data)
            .map(|()| 0),
        _ => Err(EINVAL),
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn query<T: SharedQueues>(
    srq: *mut ib_srq,
    attr: *mut bindings::ib_srq_attr,
) -> c_int {
    // SAFETY: By the callback contract.
    let (driver, srq) = unsafe { open::<T>(srq) };
    from_result(|| {
        let mut raw = Default::default();
        driver.query_srq(srq)?.store(&mut raw);
        // SAFETY: By the callback contract. The memory need not be initialised.
        unsafe { attr.write(raw) };
        Ok(0)
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn post<T: SharedQueues>(
    srq: *mut ib_srq,
    first: *const bindings::ib_recv_wr,
    bad: *mut *const bindings::ib_recv_wr,
) -> c_int {
    // SAFETY: By the callback contract.
    unsafe {
        let (driver, srq) = open::<T>(srq);
        RecvList::post(first, bad, |list| driver.post_srq_recv(srq, list))
    }
}
