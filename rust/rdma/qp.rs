// SPDX-License-Identifier: GPL-2.0

//! Queue pairs and multicast.

use crate::{
    ah::Addresses,
    bindings::{self, ib_qp, ib_qp_attr, ib_qp_init_attr, ib_udata},
    context::{Udata, User},
    cq::CqObject,
    device::{driver, Builder},
    event::{Attached, QpHandle},
    ipoib,
    macros::{flags, ops},
    mr::PdObject,
    object::Object,
    qp_attr::{QpCap, QpChange, QpReport, QpType},
    srq::{SharedQueues, SrqObject, XrcdObject},
    wr::{RecvList, SendList},
};
use kernel::{error::from_result, prelude::*, sync::Arc};

flags! {
    /// Options for a new queue pair.
    pub struct CreateFlags(u32) {
        /// It will segment TCP.
        LSO = IB_QP_CREATE_IPOIB_UD_LSO,
        /// It does not receive its own multicast.
        BLOCK_MULTICAST_LOOPBACK = IB_QP_CREATE_BLOCK_MULTICAST_LOOPBACK,
    }
}

/// What a new queue pair must be.
pub struct QpInit<'a, T: QueuePairs> {
    /// Its service.
    pub kind: QpType,
    /// Its protection domain. An XRC target has none.
    pub pd: Option<&'a T::Pd>,
    /// Where its sends complete. An XRC target has none.
    pub send_cq: Option<&'a T::Cq>,
    /// Where its receives complete. XRC has none.
    pub recv_cq: Option<&'a T::Cq>,
    /// The shared queue that it receives from.
    pub srq: Option<&'a T::Srq>,
    /// An XRC target's domain.
    pub xrcd: Option<&'a T::Xrcd>,
    /// The sizes that it must have.
    pub cap: QpCap,
    /// Every send gives a completion.
    pub signal_all: bool,
    /// Options. Some may be unknown to the driver.
    pub flags: CreateFlags,
    /// The port of QP0 or QP1.
    pub port: u8,
    /// Notifies its owner, and names it in completions.
    pub handle: Arc<QpHandle>,
}

/// A device with queue pairs.
pub trait QueuePairs: SharedQueues + Addresses {
    /// The driver's part of a queue pair. Dropping it removes its completions from their queues.
    type Qp: Send + Sync;

    /// Creates a queue pair. Returns it, its number and its sizes.
    fn create_qp(
        &self,
        init: QpInit<'_, Self>,
        user: Option<User<'_, Self::Context>>,
    ) -> Result<(Self::Qp, u32, QpCap)>;

    /// Changes the state or the attributes.
    fn modify_qp(&self, qp: &Self::Qp, change: &QpChange, data: Option<Udata<'_>>) -> Result;

    /// Reports the state and the attributes.
    fn query_qp(&self, qp: &Self::Qp) -> Result<QpReport>;

    /// Posts sends. Must not sleep.
    fn post_send(&self, qp: &Self::Qp, requests: &mut SendList<'_, Self>) -> Result;

    /// Posts receives. Must not sleep.
    fn post_recv(&self, qp: &Self::Qp, requests: &mut RecvList<'_>) -> Result;

    /// Joins a multicast group.
    fn attach_mcast(&self, qp: &Self::Qp, gid: &[u8; 16]) -> Result;

    /// Leaves a multicast group.
    fn detach_mcast(&self, qp: &Self::Qp, gid: &[u8; 16]) -> Result;
}

type QpObject<T> = Object<ib_qp, (<T as QueuePairs>::Qp, Attached<ib_qp>)>;

impl<T: QueuePairs> Builder<T> {
    /// Installs [`QueuePairs`].
    pub fn queue_pairs(self) -> Self {
        self.install(
            true,
            ops! {
                create_qp: create::<T>,
                destroy_qp: destroy::<T>,
                modify_qp: modify::<T>,
                query_qp: query::<T>,
                post_send: post_send::<T>,
                post_recv: post_recv::<T>,
                attach_mcast: multicast::<T, true>,
                detach_mcast: multicast::<T, false>,
                ;
                size_ib_qp: QpObject<T>,
            },
        )
    }
}

/// # Safety
///
/// `qp` is a live queue pair of a device that `T` drives, throughout `'a`.
#[inline(always)]
unsafe fn open<'a, T: QueuePairs>(qp: *mut ib_qp) -> (&'a T, &'a T::Qp) {
    // SAFETY: By the safety requirement. A handle to a shared XRC target is a bare `ib_qp` that
    // points to the real one, and any other queue pair points to itself.
    unsafe { (driver((*qp).device), &QpObject::<T>::data((*qp).real_qp).0) }
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn create<T: QueuePairs>(
    qp: *mut ib_qp,
    init: *mut ib_qp_init_attr,
    udata: *mut ib_udata,
) -> c_int {
    const BUFFERS: [u32; 3] = [
        bindings::UVERBS_ATTR_CREATE_QP_BUF_UMEM,
        bindings::UVERBS_ATTR_CREATE_QP_RQ_BUF_UMEM,
        bindings::UVERBS_ATTR_CREATE_QP_SQ_BUF_UMEM,
    ];
    // SAFETY: By the callback contract. The attachment is dropped with the queue pair.
    from_result(|| unsafe {
        let init = &mut *init;
        let kind = QpType::try_from(init.qp_type)
            .ok()
            .filter(|_| init.rwq_ind_tbl.is_null())
            .ok_or(EOPNOTSUPP)?;
        let (user, handle) = (User::from_raw(udata), QpHandle::new()?);
        if let Some(user) = &user {
            user.data.refuse_attributes(&BUFFERS)?;
        }
        let request = QpInit {
            kind,
            pd: PdObject::<T>::optional((*qp).pd),
            send_cq: CqObject::<T>::optional(init.send_cq).map(|cq| &cq.0),
            recv_cq: CqObject::<T>::optional(init.recv_cq).map(|cq| &cq.0),
            // The core does not keep a shared queue alive for an XRC target.
            srq: SrqObject::<T>::optional(init.srq)
                .filter(|_| kind != QpType::XrcTarget)
                .map(|srq| &srq.0),
            xrcd: XrcdObject::<T>::optional(init.xrcd),
            cap: QpCap {
                max_send_wr: init.cap.max_send_wr,
                max_recv_wr: init.cap.max_recv_wr,
                max_send_sge: init.cap.max_send_sge,
                max_recv_sge: init.cap.max_recv_sge,
                max_inline_data: init.cap.max_inline_data,
            },
            signal_all: init.sq_sig_type == bindings::IB_SIGNAL_ALL_WR,
            flags: CreateFlags(init.create_flags),
            port: if kind.is_special() {
                init.port_num.try_into()?
            } else {
                0
            },
            handle: handle.clone(),
        };
        let (data, number, cap) = driver::<T>((*qp).device).create_qp(request, user)?;
        cap.store(&mut init.cap);
        (*qp).qp_num = number;
        QpObject::<T>::init(qp, (data, Attached::new(handle, qp)))
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn destroy<T: QueuePairs>(qp: *mut ib_qp, udata: *mut ib_udata) -> c_int {
    // SAFETY: By the callback contract.
    unsafe {
        ipoib::await_connections(qp);
        QpObject::<T>::destroy(qp, udata)
    }
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn modify<T: QueuePairs>(
    qp: *mut ib_qp,
    attr: *mut ib_qp_attr,
    mask: c_int,
    udata: *mut ib_udata,
) -> c_int {
    // SAFETY: By the callback contract. The core holds the GIDs that the paths name.
    from_result(|| unsafe {
        let (driver, qp) = open::<T>(qp);
        driver.modify_qp(
            qp,
            &QpChange::from_raw(&*attr, mask as u32)?,
            Udata::from_raw(udata),
        )?;
        Ok(0)
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn query<T: QueuePairs>(
    qp: *mut ib_qp,
    attr: *mut ib_qp_attr,
    _mask: c_int,
    init: *mut ib_qp_init_attr,
) -> c_int {
    // SAFETY: By the callback contract. The two results need not be initialised.
    from_result(|| unsafe {
        let (driver, qp) = open::<T>(qp);
        let report = driver.query_qp(qp)?;
        let raw = report.to_raw();
        let sq_sig_type = if report.signal_all {
            bindings::IB_SIGNAL_ALL_WR
        } else {
            bindings::IB_SIGNAL_REQ_WR
        };
        init.write(ib_qp_init_attr {
            cap: raw.cap,
            sq_sig_type,
            ..Default::default()
        });
        attr.write(raw);
        Ok(0)
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn post_send<T: QueuePairs>(
    qp: *mut ib_qp,
    first: *const bindings::ib_send_wr,
    bad: *mut *const bindings::ib_send_wr,
) -> c_int {
    // SAFETY: By the callback contract.
    unsafe {
        let (driver, data) = open::<T>(qp);
        SendList::post(
            qp,
            first,
            bad,
            #[inline(always)]
            |list| driver.post_send(data, list),
        )
    }
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn post_recv<T: QueuePairs>(
    qp: *mut ib_qp,
    first: *const bindings::ib_recv_wr,
    bad: *mut *const bindings::ib_recv_wr,
) -> c_int {
    // SAFETY: By the callback contract.
    unsafe {
        let (driver, qp) = open::<T>(qp);
        RecvList::post(first, bad, |list| driver.post_recv(qp, list))
    }
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn multicast<T: QueuePairs, const JOIN: bool>(
    qp: *mut ib_qp,
    gid: *mut bindings::ib_gid,
    _lid: u16,
) -> c_int {
    // SAFETY: By the callback contract. Any bytes are a GID, and callers do not always align it.
    let ((driver, qp), gid) = unsafe { (open::<T>(qp), gid.cast::<[u8; 16]>().read()) };
    let change = if JOIN {
        T::attach_mcast
    } else {
        T::detach_mcast
    };
    from_result(|| change(driver, qp, &gid).map(|()| 0))
}
