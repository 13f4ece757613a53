// SPDX-License-Identifier: GPL-2.0

//! Work requests from kernel users.
//!
//! If posting a list fails, the request that it gave last is the bad one.

use crate::{
    ah::AhObject,
    bindings::{self, ib_qp, ib_recv_wr, ib_send_wr},
    macros::flags,
    mr::{Access, Region},
    qp::QueuePairs,
};
use core::{marker::PhantomData, ptr::NonNull};
use kernel::{error::to_result, prelude::*};
use kext::hint::cold_path;

/// An entry of a scatter or gather list.
#[derive(Clone, Copy)]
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

/// A scatter or gather list.
///
/// # Invariants
///
/// If `count` is positive, `start` points to that many entries that do not change during `'a`.
#[derive(Clone, Copy)]
pub struct Sges<'a> {
    start: *const Sge,
    count: c_int,
    _list: PhantomData<&'a Sge>,
}

impl<'a> Sges<'a> {
    /// # Safety
    ///
    /// The invariants hold.
    #[inline(always)]
    unsafe fn new(start: *const bindings::ib_sge, count: c_int) -> Self {
        Self {
            start: start.cast(),
            count,
            _list: PhantomData,
        }
    }

    /// How many entries it claims to have. A negative claim gives more than any queue takes.
    #[inline(always)]
    pub fn count(self) -> u32 {
        self.count as u32
    }

    /// Its entry, if it has just one and that has bytes.
    #[inline(always)]
    fn only(self) -> Option<Sge> {
        // SAFETY: By the type invariant.
        let entry = (self.count == 1).then(|| unsafe { *self.start });
        entry.filter(|entry| entry.length > 0)
    }

    /// Its entries.
    #[inline(always)]
    pub fn iter(self) -> impl Iterator<Item = &'a Sge> {
        // SAFETY: By the type invariant.
        (0..self.count).map(move |nth| unsafe { &*self.start.add(nth as usize) })
    }
}

impl<'a> From<&'a [Sge]> for Sges<'a> {
    #[inline(always)]
    fn from(entries: &'a [Sge]) -> Self {
        // SAFETY: A length that is cut gets no greater.
        unsafe { Self::new(entries.as_ptr().cast(), entries.len() as c_int) }
    }
}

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
#[inline(always)]
unsafe fn finish<W>(result: Result, last: *const W, bad: *mut *const W) -> c_int {
    let Err(error) = result else { return 0 };
    // SAFETY: By the safety requirement.
    unsafe { bad.write(last) };
    cold_path();
    error.to_errno()
}

/// What the two kinds of list have in common.
pub trait Requests: Clone {
    /// Whether exactly one request is left.
    fn has_one(&self) -> bool;

    /// Gives a copy to `post`, and takes its place afterwards. If `post` is not inlined, this lets the
    /// caller keep the list in registers.
    #[inline(always)]
    fn apart(&mut self, post: impl FnOnce(&mut Self) -> Result) -> Result {
        let mut copy = self.clone();
        let result = post(&mut copy);
        *self = copy;
        result
    }
}

/// A receive.
pub struct RecvWr<'a> {
    /// What its completion will carry.
    pub id: u64,
    /// Where the data goes.
    pub sges: Sges<'a>,
}

/// Receives to post.
///
/// # Invariants
///
/// `next` is null, or starts a list that is valid during `'a`.
#[derive(Clone)]
pub struct RecvList<'a> {
    next: *const ib_recv_wr,
    last: *const ib_recv_wr,
    _call: PhantomData<&'a ()>,
}

impl RecvList<'_> {
    /// # Safety
    ///
    /// `first` and `bad` are the arguments of a running post operation.
    #[inline(always)]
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

impl Requests for RecvList<'_> {
    #[inline(always)]
    fn has_one(&self) -> bool {
        // SAFETY: By the type invariant.
        unsafe { self.next.as_ref() }.is_some_and(|wr| wr.next.is_null())
    }
}

impl RecvList<'_> {
    /// Gives the next request to `post`, unless there is none, or it must be `plain` and is not.
    ///
    /// Most requests are plain: they have one entry. Those have a call of their own here, so that a `post`
    /// which is inlined is compiled for them alone.
    #[inline(always)]
    pub fn with_next(
        &mut self,
        plain: bool,
        post: impl FnOnce(&RecvWr<'_>) -> Result,
    ) -> Option<Result> {
        // SAFETY: By the type invariant. Both members of the union are 64 plain bits.
        let (next, id, sges) = unsafe {
            let wr = self.next.as_ref()?;
            (
                wr.next,
                wr.__bindgen_anon_1.wr_id,
                Sges::new(wr.sg_list, wr.num_sge),
            )
        };
        let mut take = || (self.last, self.next) = (self.next, next);
        if let Some(entry) = sges.only() {
            take();
            return Some(post(&RecvWr {
                id,
                sges: [entry].as_slice().into(),
            }));
        }
        if plain {
            return None;
        }
        take();
        Some(post(&RecvWr { id, sges }))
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
    pub sges: Sges<'a>,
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

impl<T> Clone for SendList<'_, T> {
    #[inline(always)]
    fn clone(&self) -> Self {
        Self { ..*self }
    }
}

impl<T> Requests for SendList<'_, T> {
    #[inline(always)]
    fn has_one(&self) -> bool {
        // SAFETY: By the type invariant.
        unsafe { self.next.as_ref() }.is_some_and(|wr| wr.next.is_null())
    }
}

impl<'a, T: QueuePairs> SendList<'a, T> {
    /// # Safety
    ///
    /// `qp`, `first` and `bad` are the arguments of a running post operation of `T`.
    #[inline(always)]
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

    /// Whether the queue pair's requests are `ib_ud_wr`s.
    #[inline(always)]
    fn has_datagrams(&self) -> bool {
        // SAFETY: By the type invariant.
        let kind = unsafe { (*self.qp).qp_type };
        matches!(
            kind,
            bindings::IB_QPT_UD | bindings::IB_QPT_SMI | bindings::IB_QPT_GSI
        )
    }

    /// Gives the next request to `post`, unless there is none, or it must be `plain` and is not.
    ///
    /// Most requests are plain: a send with one entry and no immediate data, on an RC or UD queue pair.
    /// Those have calls of their own here, so that a `post` which is inlined is compiled for them alone.
    #[inline(always)]
    pub fn with_next(
        &mut self,
        plain: bool,
        post: impl FnOnce(&SendWr<'_, T::Mr, T::Ah>, &Self) -> Result,
    ) -> Option<Result> {
        use bindings::{IB_QPT_RC, IB_QPT_UD, IB_WR_REG_MR, IB_WR_SEND};
        let raw = self.next;
        // SAFETY: By the type invariant, a pointer that is not null is in the list. Each call of `parse`
        // names the request's opcode, and whether the queue pair has datagrams.
        unsafe {
            let wr = raw.as_ref()?;
            macro_rules! post {
                ($opcode:expr, $is_datagram:expr) => {{
                    let request = self.parse(raw, $opcode, $is_datagram);
                    (self.last, self.next) = (raw, wr.next);
                    return Some(match request {
                        Ok(request) => post(&request, self),
                        Err(error) => Err(error),
                    });
                }};
            }
            if wr.opcode == IB_WR_SEND && Sges::new(wr.sg_list, wr.num_sge).only().is_some() {
                match (*self.qp).qp_type {
                    IB_QPT_RC => post!(IB_WR_SEND, false),
                    IB_QPT_UD => post!(IB_WR_SEND, true),
                    _ => {}
                }
            }
            if plain {
                return None;
            }
            // Storage has one of these for most of its requests.
            if wr.opcode == IB_WR_REG_MR && (*self.qp).qp_type == IB_QPT_RC {
                post!(IB_WR_REG_MR, false);
            }
            post!(wr.opcode, self.has_datagrams())
        }
    }

    /// The address of the next request, if that is a datagram which can be parsed.
    pub fn next_address(&self) -> Option<&'a T::Ah> {
        // SAFETY: By the type invariant, a pointer that is not null is in the list.
        let request =
            unsafe { self.parse(self.next, self.next.as_ref()?.opcode, self.has_datagrams()) };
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
    /// `raw` is in the list, and has this `opcode`. `is_datagram` is [`Self::has_datagrams`].
    #[inline(always)]
    unsafe fn parse(
        &self,
        raw: *const ib_send_wr,
        opcode: bindings::ib_wr_opcode,
        is_datagram: bool,
    ) -> Result<SendWr<'a, T::Mr, T::Ah>> {
        // SAFETY: The queue pair keeps its protection domain alive, if it has one.
        // The request is valid, and so are the objects that it names. It is the start of
        // an `ib_ud_wr` on a datagram queue pair, and elsewhere of the structure that its opcode
        // calls for. Only that structure is read.
        unsafe {
            let wr = &*raw;

            let ud = is_datagram.then(|| &*raw.cast::<bindings::ib_ud_wr>());
            let immediate = || Some(u32::from_be(wr.ex.imm_data));
            let operation = match (opcode, ud) {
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
                    match opcode {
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
                sges: Sges::new(wr.sg_list, wr.num_sge),
                operation,
                destination,
            })
        }
    }
}

#[inline(always)]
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
