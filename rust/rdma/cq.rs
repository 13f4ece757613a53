// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use crate::{
    bindings::{self, ib_cq, ib_wc},
    context::User,
    device::{driver, Builder, Driver},
    event::{Attached, CqHandle, QpHandle},
    macros::{enumeration, flags, ops},
    object::Object,
    roce::{Mac, NO_VLAN},
};
use core::mem::MaybeUninit;
use kernel::{error::from_result, prelude::*, sync::Arc};

enumeration! {
    /// How a work request ended.
    pub enum Status {
        /// It succeeded.
        Success = IB_WC_SUCCESS,
        /// A local length error.
        LocalLength = IB_WC_LOC_LEN_ERR,
        /// The request was malformed.
        LocalQpOperation = IB_WC_LOC_QP_OP_ERR,
        /// A local key did not allow it.
        LocalProtection = IB_WC_LOC_PROT_ERR,
        /// Its queue pair was in the error state.
        Flushed = IB_WC_WR_FLUSH_ERR,
        /// A window could not be bound.
        WindowBind = IB_WC_MW_BIND_ERR,
        /// The responder sent something unexpected.
        BadResponse = IB_WC_BAD_RESP_ERR,
        /// An incoming write broke access rights.
        LocalAccess = IB_WC_LOC_ACCESS_ERR,
        /// The responder found the request invalid.
        RemoteInvalidRequest = IB_WC_REM_INV_REQ_ERR,
        /// A remote key did not allow it.
        RemoteAccess = IB_WC_REM_ACCESS_ERR,
        /// The responder could not do it.
        RemoteOperation = IB_WC_REM_OP_ERR,
        /// The responder never answered.
        RetriesExceeded = IB_WC_RETRY_EXC_ERR,
        /// The responder was never ready.
        RnrRetriesExceeded = IB_WC_RNR_RETRY_EXC_ERR,
        /// The responder aborted it.
        RemoteAbort = IB_WC_REM_ABORT_ERR,
        /// Anything else.
        General = IB_WC_GENERAL_ERR,
    }
}

enumeration! {
    /// What a completed work request did.
    pub enum Opcode {
        /// A send.
        Send = IB_WC_SEND,
        /// An RDMA write.
        Write = IB_WC_RDMA_WRITE,
        /// An RDMA read.
        Read = IB_WC_RDMA_READ,
        /// Compare and swap.
        CompareSwap = IB_WC_COMP_SWAP,
        /// Fetch and add.
        FetchAdd = IB_WC_FETCH_ADD,
        /// Masked compare and swap.
        MaskedCompareSwap = IB_WC_MASKED_COMP_SWAP,
        /// Masked fetch and add.
        MaskedFetchAdd = IB_WC_MASKED_FETCH_ADD,
        /// A local invalidation.
        LocalInvalidate = IB_WC_LOCAL_INV,
        /// A segmented send.
        Lso = IB_WC_LSO,
        /// A fast registration.
        Register = IB_WC_REG_MR,
        /// A receive.
        Recv = IB_WC_RECV,
        /// A receive that an RDMA write consumed.
        RecvWrite = IB_WC_RECV_RDMA_WITH_IMM,
    }
}

flags! {
    /// What else a completion says.
    pub struct CompletionFlags(c_int) {
        /// The buffer starts with a global route header.
        GRH = IB_WC_GRH,
        /// `extra` is immediate data.
        IMMEDIATE = IB_WC_WITH_IMM,
        /// `extra` is a key that was invalidated.
        INVALIDATE = IB_WC_WITH_INVALIDATE,

        /// The IP and transport checksums are right.
        CHECKSUM_OK = IB_WC_IP_CSUM_OK,
    }
}

/// The outcome of a work request.
#[derive(Clone, Copy)]
pub struct Completion {
    /// How it ended. After a failure only `vendor_error` means anything.
    pub status: Status,
    /// The device's own code for a failure.
    pub vendor_error: u8,
    /// What it did.
    pub opcode: Opcode,
    /// What else is known.
    pub flags: CompletionFlags,
    /// The bytes received or read.
    pub length: u32,
    /// Immediate data or a key, in CPU order.
    pub extra: u32,
    /// A datagram's source queue pair.
    pub source_qpn: u32,
    /// A datagram's source LID.
    pub source_lid: u16,
    /// A datagram's service level.
    pub sl: u8,
    /// The path bits of a datagram's destination.
    pub path_bits: u8,
    /// The index of a datagram's P_Key.
    pub pkey_index: u16,
}

/// A completion that is being added.
///
/// # Invariants
///
/// `cq` is alive during `'a`.
pub struct Entry<'a> {
    wc: &'a mut ib_wc,
    cq: *mut ib_cq,
}

impl Entry<'_> {
    /// Gives it the index that `pkey` has in the core's cache of the table of `port`, or else 0.
    #[inline(always)]
    pub fn set_pkey(&mut self, port: u8, pkey: u16) {
        // SAFETY: The queue keeps its device alive. The core checks the port, takes its cache's lock with
        // interrupts off, and writes only the index.
        let result = unsafe {
            bindings::ib_find_cached_pkey(
                (*self.cq).device,
                port.into(),
                pkey,
                &mut self.wc.pkey_index,
            )
        };
        if result != 0 {
            self.wc.pkey_index = 0;
        }
    }

    /// Says that it came over Ethernet, from `mac`, with this `priority` and perhaps in a `vlan`.
    #[inline(always)]
    pub fn set_ethernet_source(&mut self, mac: Mac, priority: u8, vlan: Option<u16>) {
        let wc = &mut *self.wc;
        wc.wc_flags |= (bindings::IB_WC_WITH_SMAC | bindings::IB_WC_WITH_VLAN) as c_int;
        (wc.slid, wc.smac, wc.sl, wc.vlan_id) = (0, mac, priority, vlan.unwrap_or(NO_VLAN));
    }
}

/// The caller's array of completions.
///
/// # Invariants
///
/// The first `filled` entries are initialised. `cq` is alive during `'a`.
pub struct Completions<'a> {
    entries: &'a mut [MaybeUninit<ib_wc>],
    filled: usize,
    cq: *mut ib_cq,
}
impl Completions<'_> {
    /// Whether there is room for no more.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.filled == self.entries.len()
    }

    /// Gives a copy to `fill`, and keeps what that adds. If `fill` is not inlined, this lets the caller
    /// keep `self` in registers.
    #[inline(always)]
    pub fn apart<R>(&mut self, fill: impl FnOnce(&mut Completions<'_>) -> R) -> R {
        let mut copy = Completions {
            entries: self.entries,
            filled: self.filled,
            cq: self.cq,
        };
        let result = fill(&mut copy);
        self.filled = copy.filled;
        result
    }

    /// Adds the completion of a request of `qp`, if `retire` then gives the request's id. Returns whether
    /// it did. It is not called if there is no room. The completion is dropped if the queue pair has been
    /// destroyed.
    #[inline(always)]
    pub fn push(
        &mut self,
        qp: &QpHandle,
        done: &Completion,
        retire: impl FnOnce(Entry<'_>) -> Option<u64>,
    ) -> bool {
        let Some(entry) = self.entries.get_mut(self.filled) else {
            return false;
        };
        let wc = entry.write(ib_wc {
            status: done.status.into(),
            opcode: done.opcode.into(),
            vendor_err: done.vendor_error.into(),
            byte_len: done.length,
            qp: qp.as_raw(),
            src_qp: done.source_qpn,
            slid: done.source_lid.into(),
            wc_flags: done.flags.into(),
            pkey_index: done.pkey_index,
            sl: done.sl,
            dlid_path_bits: done.path_bits,
            vlan_id: NO_VLAN,
            // Its `Default` would cost a call for each completion.
            // SAFETY: The structure holds only numbers and raw pointers.
            ..unsafe { core::mem::zeroed() }
        });

        // The union's members are both 32 bits, but immediate data is big-endian.
        let is_key = done.flags.has(CompletionFlags::INVALIDATE);
        wc.ex.imm_data = if is_key {
            done.extra
        } else {
            done.extra.to_be()
        };
        let is_alive = !wc.qp.is_null();
        let Some(id) = retire(Entry { wc, cq: self.cq }) else {
            return false;
        };
        wc.__bindgen_anon_1.wr_id = id;
        self.filled += usize::from(is_alive);
        true
    }
}

/// What a new completion queue must be.
pub struct CqInit {
    /// The entries that it must hold, at least 1.
    pub entries: u32,
    /// Its completion vector.
    pub vector: u32,
    /// Completions carry time stamps.
    pub timestamps: bool,
    /// The device may write over completions that have not been polled.
    pub ignores_overrun: bool,
    /// Notifies its owner.
    pub handle: Arc<CqHandle>,
}

/// A device with completion queues.
pub trait CompletionQueues: Driver {
    /// The driver's part of a completion queue.
    type Cq: Send + Sync;

    /// Creates a queue. Returns it, and the entries that it holds.
    fn create_cq(
        &self,
        init: CqInit,
        user: Option<User<'_, Self::Context>>,
    ) -> Result<(Self::Cq, u32)>;

    /// Moves a user's queue to a ring for at least `entries`. Returns the entries that it holds.
    fn resize_cq(&self, cq: &Self::Cq, entries: u32, user: User<'_, Self::Context>) -> Result<u32>;

    /// Delays notification until there are `count` completions, or for `period` microseconds.
    fn moderate_cq(&self, cq: &Self::Cq, count: u16, period: u16) -> Result;

    /// Moves completions to `out`. Must not sleep.
    fn poll_cq(&self, cq: &Self::Cq, out: &mut Completions<'_>) -> Result;

    /// Asks for one notification, which must also come for a completion that was added since the
    /// last poll. Must not sleep.
    fn arm_cq(&self, cq: &Self::Cq, solicited_only: bool) -> Result;
}

pub(crate) type CqObject<T> = Object<ib_cq, (<T as CompletionQueues>::Cq, Attached<ib_cq>)>;

impl<T: CompletionQueues> Builder<T> {
    /// Installs [`CompletionQueues`], with moderation if the device has it.
    pub fn completion_queues(self, moderation: bool) -> Self {
        self.install(moderation, ops! { modify_cq: moderate::<T>, })
            .install(
                true,
                ops! {
                    create_cq: create::<T>,
                    pre_destroy_cq: silence::<T>,
                    destroy_cq: destroy::<T>,
                    resize_user_cq: resize::<T>,
                    poll_cq: poll::<T>,
                    req_notify_cq: arm::<T>,
                    ;
                    size_ib_cq: CqObject<T>,
                },
            )
    }
}

/// # Safety
///
/// `cq` is a live queue of a device that `T` drives, throughout `'a`.
#[inline(always)]
unsafe fn open<'a, T: CompletionQueues>(cq: *mut ib_cq) -> (&'a T, &'a T::Cq) {
    // SAFETY: By the safety requirement.
    unsafe { (driver((*cq).device), &CqObject::<T>::data(cq).0) }
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn create<T: CompletionQueues>(
    cq: *mut ib_cq,
    attr: *const bindings::ib_cq_init_attr,
    bundle: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    const TIMESTAMPS: u32 = bindings::IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION;
    const IGNORE_OVERRUN: u32 = bindings::IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN;
    const BUFFERS: [u32; 5] = [
        bindings::UVERBS_ATTR_CREATE_CQ_BUFFER_VA,
        bindings::UVERBS_ATTR_CREATE_CQ_BUFFER_LENGTH,
        bindings::UVERBS_ATTR_CREATE_CQ_BUFFER_FD,
        bindings::UVERBS_ATTR_CREATE_CQ_BUFFER_OFFSET,
        bindings::UVERBS_ATTR_CREATE_CQ_BUF_UMEM,
    ];
    // SAFETY: By the callback contract. The attachment is dropped with the queue.
    from_result(|| unsafe {
        let attr = &*attr;
        if attr.flags & !(TIMESTAMPS | IGNORE_OVERRUN) != 0 {
            return Err(EOPNOTSUPP);
        }
        if attr.cqe == 0 {
            return Err(EINVAL);
        }
        let user = User::from_raw(bindings::uverbs_bundle_udata(bundle));
        let handle = CqHandle::new()?;
        if let Some(user) = &user {
            user.data.refuse_attributes(&BUFFERS)?;
            // A process arms its queue without the kernel.
            handle.arm();
        }
        let init = CqInit {
            entries: attr.cqe,
            vector: attr.comp_vector,
            timestamps: attr.flags & TIMESTAMPS != 0,
            ignores_overrun: attr.flags & IGNORE_OVERRUN != 0,
            handle: handle.clone(),
        };
        let (data, entries) = driver::<T>((*cq).device).create_cq(init, user)?;
        (*cq).cqe = entries.try_into()?;
        CqObject::<T>::init(cq, (data, Attached::new(handle, cq)))
    })
}

/// Ends the notifications. `ib_free_cq` calls this before it cancels the work that they queue.
///
/// # Safety
///
/// The callback contract.
unsafe extern "C" fn silence<T: CompletionQueues>(cq: *mut ib_cq) -> c_int {
    // SAFETY: By the callback contract.
    let (_, attached) = unsafe { CqObject::<T>::data(cq) };
    attached.0.detach();
    0
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn destroy<T: CompletionQueues>(
    cq: *mut ib_cq,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: By the callback contract.
    unsafe {
        silence::<T>(cq);
        CqObject::<T>::destroy(cq, udata)
    }
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn resize<T: CompletionQueues>(
    cq: *mut ib_cq,
    entries: c_uint,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: By the callback contract. The size is only reported, so racing resizes do no harm.
    from_result(|| unsafe {
        let (driver, data) = open::<T>(cq);
        let entries = driver.resize_cq(data, entries, User::from_raw(udata).ok_or(EINVAL)?)?;
        (&raw mut (*cq).cqe).write_volatile(entries.try_into()?);
        Ok(0)
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn moderate<T: CompletionQueues>(
    cq: *mut ib_cq,
    count: u16,
    period: u16,
) -> c_int {
    // SAFETY: By the callback contract.
    let (driver, cq) = unsafe { open::<T>(cq) };
    from_result(|| driver.moderate_cq(cq, count, period).map(|()| 0))
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn poll<T: CompletionQueues>(
    cq: *mut ib_cq,
    count: c_int,
    entries: *mut ib_wc,
) -> c_int {
    let Ok(count @ 1..) = usize::try_from(count) else {
        return 0;
    };
    // SAFETY: By the callback contract, `entries` has room for `count` and is ours for the call.
    let ((driver, data), entries) = unsafe {
        (
            open::<T>(cq),
            core::slice::from_raw_parts_mut(entries.cast(), count),
        )
    };

    let mut out = Completions {
        entries,
        filled: 0,
        cq,
    };
    match driver.poll_cq(data, &mut out) {
        // What has been taken from the queue must reach the caller.
        Err(error) if out.filled == 0 => error.to_errno(),
        _ => out.filled as c_int,
    }
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn arm<T: CompletionQueues>(
    cq: *mut ib_cq,
    flags: bindings::ib_cq_notify_flags,
) -> c_int {
    // SAFETY: By the callback contract.
    let (driver, (cq, attached)) = unsafe { (driver::<T>((*cq).device), CqObject::<T>::data(cq)) };
    attached.0.arm();
    let solicited_only = flags & bindings::IB_CQ_SOLICITED_MASK == bindings::IB_CQ_SOLICITED;
    from_result(|| driver.arm_cq(cq, solicited_only).map(|()| 0))
}
