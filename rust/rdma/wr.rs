// SPDX-License-Identifier: GPL-2.0

//! Work requests from kernel users.
//!
//! A list is an iterator. If posting fails, the request that it gave last is the bad one.

use crate::{
    ah::AhObject,
    bindings::{self, ib_qp, ib_recv_wr, ib_send_wr},
    macros::flags,
    mr::{Access, Region},
    qp::QueuePairs,
};
use core::{marker::PhantomData, ptr::NonNull};
use kernel::{error::to_result, prelude::*};

/// An entry of a scatter or gather list.
#[repr(C)]
pub struct Sge {
    /// The address.
    pub address: u64,
    /// The length.
    pub length: u32,
    /// The L_Key.
    pub lkey: u32,
}

const _: () = {
    use core::mem::offset_of;
    assert!(size_of::<Sge>() == size_of::<bindings::ib_sge>());
    assert!(offset_of!(Sge, length) == offset_of!(bindings::ib_sge, length));
    assert!(offset_of!(Sge, lkey) == offset_of!(bindings::ib_sge, lkey));
};

/// # Safety
///
/// If `count` is positive, `start` points to that many `T`s that do not change during `'a`.
#[inline]
unsafe fn array<'a, T>(start: *const T, count: c_int) -> Result<&'a [T]> {
    match usize::try_from(count)? {
        0 => Ok(&[]),
        // SAFETY: By the safety requirement.
        count => Ok(unsafe { core::slice::from_raw_parts(start, count) }),
    }
}

/// Turns the result of posting into an errno, and names the request that failed.
///
/// # Safety
///
/// `bad` is valid for writes.
#[inline]
unsafe fn finish<W>(result: Result, last: *const W, bad: *mut *const W) -> c_int {
    let Err(error) = result else { return 0 };
    // SAFETY: By the safety requirement.
    unsafe { bad.write(last) };
    error.to_errno()
}

/// A receive.
pub struct RecvWr<'a> {
    /// What its completion will carry.
    pub id: u64,
    /// Where the data goes.
    pub sges: &'a [Sge],
}

/// Receives to post.
///
/// # Invariants
///
/// `next` is null, or starts a list that is valid during `'a`.
pub struct RecvList<'a> {
    next: *const ib_recv_wr,
    last: *const ib_recv_wr,
    _call: PhantomData<&'a ()>,
}

impl RecvList<'_> {
    /// # Safety
    ///
    /// `first` and `bad` are the arguments of a running post operation.
    #[inline]
    pub(crate) unsafe fn post(
        first: *const ib_recv_wr,
        bad: *mut *const ib_recv_wr,
        post: impl FnOnce(&mut RecvList<'_>) -> Result,
    ) -> c_int {
        let mut list = RecvList {
            next: first,
            last: first,
            _call: PhantomData,
        };
        let result = post(&mut list);
        // SAFETY: By the safety requirement.
        unsafe { finish(result, list.last, bad) }
    }
}

impl<'a> Iterator for RecvList<'a> {
    type Item = Result<RecvWr<'a>>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        // SAFETY: By the type invariant. Both members of the union are 64 plain bits.
        unsafe {
            let wr = self.next.as_ref()?;
            (self.last, self.next) = (self.next, wr.next);
            Some(array(wr.sg_list.cast(), wr.num_sge).map(|sges| RecvWr {
                id: wr.__bindgen_anon_1.wr_id,
                sges,
            }))
        }
    }
}

flags! {
    /// Options of a send.
    pub struct SendFlags(c_int) {
        /// Wait for earlier reads and atomics.
        FENCE = IB_SEND_FENCE,
        /// Give a completion.
        SIGNALED = IB_SEND_SIGNALED,
        /// Wake the receiver.
        SOLICITED = IB_SEND_SOLICITED,
        /// Fill in the IP and transport checksums.
        CHECKSUM = IB_SEND_IP_CSUM,
    }
}

/// Memory at the peer.
#[derive(Clone, Copy)]
pub struct Remote {
    /// The address.
    pub address: u64,
    /// The R_Key.
    pub rkey: u32,
}

/// The two operands of an atomic operation, or their masks.
#[derive(Clone, Copy)]
pub struct Operands {
    /// What is compared or added.
    pub compare_add: u64,
    /// What is swapped in.
    pub swap: u64,
}

/// A fast registration.
pub struct Registration<'a, M> {
    /// The region, with its pages set.
    pub mr: &'a M,
    /// Its new key.
    pub key: u32,
    /// Its access rights.
    pub access: Access,
    /// Its address.
    pub iova: u64,
    /// Its length.
    pub length: u64,
    /// The size of its pages.
    pub page_size: u32,
    /// The L_Key that covers all DMA addresses in the queue pair's protection domain.
    pub local_dma_lkey: u32,
}

/// What a send does. Immediate data is in CPU order.
pub enum Operation<'a, M> {
    /// A send, perhaps with immediate data.
    Send(Option<u32>),
    /// A send that invalidates a key at the peer.
    SendInvalidate(u32),
    /// An RDMA write, perhaps with immediate data.
    Write(Remote, Option<u32>),
    /// An RDMA read.
    Read(Remote),
    /// Compare and swap, perhaps with masks.
    CompareSwap(Remote, Operands, Option<Operands>),
    /// Fetch and add, perhaps with a mask.
    FetchAdd(Remote, u64, Option<u64>),
    /// Invalidates a local key.
    Invalidate(u32),
    /// Registers memory.
    Register(Registration<'a, M>),
    /// A send that is cut into TCP segments.
    Lso {
        /// The headers of each segment.
        header: &'a [u8],
        /// The payload of each segment.
        mss: u16,
    },
}

/// Where a datagram goes.
pub struct Destination<'a, A> {
    /// The address.
    pub ah: &'a A,
    /// The queue pair.
    pub qpn: u32,
    /// Its Q_Key.
    pub qkey: u32,
    /// The index of the P_Key, on QP1.
    pub pkey_index: u16,
}

/// A send, on a device whose regions are `M`s and whose address handles are `A`s.
pub struct SendWr<'a, M, A> {
    /// What its completion will carry.
    pub id: u64,
    /// Options.
    pub flags: SendFlags,
    /// The local memory.
    pub sges: &'a [Sge],
    /// What it does.
    pub operation: Operation<'a, M>,
    /// There for a datagram, whose operation is a send of some kind.
    pub destination: Option<Destination<'a, A>>,
}

/// Sends to post.
///
/// # Invariants
///
/// `qp` is a live queue pair of a device that `T` drives. `next` is null, or starts a list for
/// that queue pair which is valid during `'a`.
pub struct SendList<'a, T> {
    qp: *mut ib_qp,
    next: *const ib_send_wr,
    last: *const ib_send_wr,
    _call: PhantomData<&'a T>,
}

impl<'a, T: QueuePairs> SendList<'a, T> {
    /// # Safety
    ///
    /// `qp`, `first` and `bad` are the arguments of a running post operation of `T`.
    #[inline]
    pub(crate) unsafe fn post(
        qp: *mut ib_qp,
        first: *const ib_send_wr,
        bad: *mut *const ib_send_wr,
        post: impl FnOnce(&mut SendList<'_, T>) -> Result,
    ) -> c_int {
        let mut list = SendList {
            qp,
            next: first,
            last: first,
            _call: PhantomData,
        };
        let result = post(&mut list);
        // SAFETY: By the safety requirement.
        unsafe { finish(result, list.last, bad) }
    }

    /// The address of the next request, if that is a datagram which can be parsed.
    pub fn next_address(&self) -> Option<&'a T::Ah> {
        // SAFETY: By the type invariant, a pointer that is not null is in the list.
        let request = (!self.next.is_null()).then(|| unsafe { self.parse(self.next) })?;
        Some(request.ok()?.destination?.ah)
    }

    /// Looks a P_Key up in the core's cache.
    pub fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        let mut pkey = 0;
        // SAFETY: The queue pair and its device are alive. The core checks the port and the index.
        to_result(unsafe {
            bindings::ib_get_cached_pkey((*self.qp).device, port.into(), index.into(), &mut pkey)
        })?;
        Ok(pkey)
    }

    /// # Safety
    ///
    /// `raw` is in the list.
    #[inline]
    unsafe fn parse(&self, raw: *const ib_send_wr) -> Result<SendWr<'a, T::Mr, T::Ah>> {
        // SAFETY: The queue pair keeps its protection domain alive, if it has one.
        // The request is valid, and so are the objects that it names. It is the start of
        // an `ib_ud_wr` on a datagram queue pair, and elsewhere of the structure that its opcode
        // calls for. Only that structure is read.
        unsafe {
            let wr = &*raw;
            let is_datagram = matches!(
                (*self.qp).qp_type,
                bindings::IB_QPT_UD | bindings::IB_QPT_SMI | bindings::IB_QPT_GSI
            );
            let ud = is_datagram.then(|| &*raw.cast::<bindings::ib_ud_wr>());
            let immediate = || Some(u32::from_be(wr.ex.imm_data));
            let operation = match (wr.opcode, ud) {
                (bindings::IB_WR_SEND, _) => Operation::Send(None),
                (bindings::IB_WR_SEND_WITH_IMM, _) => Operation::Send(immediate()),
                (bindings::IB_WR_LSO, Some(ud)) => Operation::Lso {
                    header: array(ud.header.cast(), ud.hlen)?,
                    mss: ud.mss.try_into()?,
                },
                (_, Some(_)) => return Err(EINVAL),
                (bindings::IB_WR_SEND_WITH_INV, _) => {
                    Operation::SendInvalidate(wr.ex.invalidate_rkey)
                }
                (bindings::IB_WR_LOCAL_INV, _) => Operation::Invalidate(wr.ex.invalidate_rkey),
                (
                    bindings::IB_WR_RDMA_WRITE
                    | bindings::IB_WR_RDMA_WRITE_WITH_IMM
                    | bindings::IB_WR_RDMA_READ,
                    _,
                ) => {
                    let rdma = &*raw.cast::<bindings::ib_rdma_wr>();
                    let remote = Remote {
                        address: rdma.remote_addr,
                        rkey: rdma.rkey,
                    };
                    match wr.opcode {
                        bindings::IB_WR_RDMA_READ => Operation::Read(remote),
                        bindings::IB_WR_RDMA_WRITE => Operation::Write(remote, None),
                        _ => Operation::Write(remote, immediate()),
                    }
                }
                (
                    bindings::IB_WR_ATOMIC_CMP_AND_SWP
                    | bindings::IB_WR_ATOMIC_FETCH_AND_ADD
                    | bindings::IB_WR_MASKED_ATOMIC_CMP_AND_SWP
                    | bindings::IB_WR_MASKED_ATOMIC_FETCH_AND_ADD,
                    _,
                ) => atomic(&*raw.cast()),
                (bindings::IB_WR_REG_MR, _) => {
                    let reg = &*raw.cast::<bindings::ib_reg_wr>();
                    Operation::Register(Registration {
                        mr: &*Region::slot(reg.mr),
                        key: reg.key,
                        access: Access(reg.access),
                        iova: (*reg.mr).iova,
                        length: (*reg.mr).length,
                        page_size: (*reg.mr).page_size,
                        local_dma_lkey: (*NonNull::new((*self.qp).pd).ok_or(EINVAL)?.as_ptr())
                            .local_dma_lkey,
                    })
                }
                _ => return Err(EINVAL),
            };
            let destination = match ud {
                Some(ud) => Some(Destination {
                    ah: AhObject::<T>::optional(ud.ah).ok_or(EINVAL)?,
                    qpn: ud.remote_qpn,
                    qkey: ud.remote_qkey,
                    pkey_index: ud.pkey_index,
                }),
                None => None,
            };
            Ok(SendWr {
                id: wr.__bindgen_anon_1.wr_id,
                flags: SendFlags(wr.send_flags),
                sges: array(wr.sg_list.cast(), wr.num_sge)?,
                operation,
                destination,
            })
        }
    }
}

fn atomic<'a, M>(wr: &bindings::ib_atomic_wr) -> Operation<'a, M> {
    let remote = Remote {
        address: wr.remote_addr,
        rkey: wr.rkey,
    };
    let values = Operands {
        compare_add: wr.compare_add,
        swap: wr.swap,
    };
    let masks = Operands {
        compare_add: wr.compare_add_mask,
        swap: wr.swap_mask,
    };
    match wr.wr.opcode {
        bindings::IB_WR_ATOMIC_CMP_AND_SWP => Operation::CompareSwap(remote, values, None),
        bindings::IB_WR_MASKED_ATOMIC_CMP_AND_SWP => {
            Operation::CompareSwap(remote, values, Some(masks))
        }
        bindings::IB_WR_ATOMIC_FETCH_AND_ADD => {
            Operation::FetchAdd(remote, values.compare_add, None)
        }
        _ => Operation::FetchAdd(remote, values.compare_add, Some(masks.compare_add)),
    }
}

impl<'a, T: QueuePairs> Iterator for SendList<'a, T> {
    type Item = Result<SendWr<'a, T::Mr, T::Ah>>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        // SAFETY: By the type invariant.
        unsafe {
            let next = self.next.as_ref()?.next;
            (self.last, self.next) = (self.next, next);
            Some(self.parse(self.last))
        }
    }
}
