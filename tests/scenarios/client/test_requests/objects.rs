// SPDX-License-Identifier: GPL-2.0

//! Owners of the core's objects, with just what the requests need.
//!
//! The addresses and keys in a request are not checked. A wrong one lets the card write anywhere.

use core::{
    marker::PhantomData,
    mem::zeroed,
    ptr::{null, null_mut},
};
use kernel::{
    bindings,
    error::{from_err_ptr, to_result},
    io::poll::read_poll_timeout,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
    time::Delta,
};
use rdma_bindings as c;

pub(crate) const QKEY: u32 = 0x1122_3344;
const PORT: u32 = 1;
const MEMORY_SIZE: usize = 0x4000;
const DEPTH: u32 = 32;
const MAX_SGE: usize = 3;
const ALL_RIGHTS: u32 = c::IB_ACCESS_LOCAL_WRITE
    | c::IB_ACCESS_REMOTE_READ
    | c::IB_ACCESS_REMOTE_WRITE
    | c::IB_ACCESS_REMOTE_ATOMIC;

/// Counts CQs' notifications, and completions on QP0 and QP1.
static CALLS: Atomic<u32> = Atomic::new(0);

const PAUSE: Delta = Delta::from_micros(200);
const PATIENCE: Delta = Delta::from_secs(30);

/// Runs `cause`, and waits for the call that it must bring.
pub(crate) fn until_called(cause: impl FnOnce() -> Result) -> Result {
    let before = CALLS.load(Relaxed);
    cause()?;
    let calls = || Ok(CALLS.load(Relaxed));
    read_poll_timeout(calls, |&calls| calls != before, PAUSE, PATIENCE).map(drop)
}

/// A PD with some memory, and a region that gives all rights to that.
///
/// # Invariants
///
/// The device and the objects are alive.
pub(crate) struct Domain {
    device: *mut c::ib_device,
    pd: *mut c::ib_pd,
    region: *mut c::ib_mr,
    memory: *mut c_void,
    address: u64,
}

impl Domain {
    /// What is made before a failure is leaked.
    ///
    /// # Safety
    ///
    /// `device` outlives the result.
    pub(crate) unsafe fn new(device: *mut c::ib_device) -> Result<Self> {
        // SAFETY: By the safety requirement. The region is completed as the core completes a PD's.
        unsafe {
            let pd = from_err_ptr(c::__ib_alloc_pd(device, 0, c"test".as_char_ptr()))?;
            let make = (*device).ops.get_dma_mr.ok_or(EINVAL)?;
            let region = from_err_ptr(make(pd, ALL_RIGHTS as c_int))?;
            ((*region).device, (*region).pd) = (device, pd);
            let (mut address, owner) = (0, (*device).dma_device);
            let memory = bindings::dma_alloc_attrs(
                owner,
                MEMORY_SIZE,
                &mut address,
                bindings::GFP_KERNEL,
                0,
            );
            if memory.is_null() {
                return Err(ENOMEM);
            }
            Ok(Self {
                device,
                pd,
                region,
                memory,
                address,
            })
        }
    }

    fn ops(&self) -> &c::ib_device_ops {
        // SAFETY: By the invariants.
        unsafe { &(*self.device).ops }
    }

    fn attributes(&self) -> &c::ib_device_attr {
        // SAFETY: By the invariants.
        unsafe { &(*self.device).attrs }
    }

    pub(crate) fn pd(&self) -> Pd<'_> {
        Pd(self.pd, PhantomData)
    }

    pub(crate) fn vectors(&self) -> u32 {
        // SAFETY: By the invariants.
        unsafe { (*self.device).num_comp_vectors }.unsigned_abs()
    }

    pub(crate) fn is_mlx5(&self) -> bool {
        self.ops().driver_id == c::RDMA_DRIVER_MLX5
    }

    pub(crate) fn has_masked_atomics(&self) -> bool {
        // `ib_mthca` leaves this at IB_ATOMIC_NONE.
        self.attributes().masked_atomic_cap != c::IB_ATOMIC_NONE
    }

    pub(crate) fn has_lso(&self) -> bool {
        self.attributes().kernel_cap_flags & u64::from(c::IBK_UD_TSO) != 0
    }

    pub(crate) fn has_fast_registration(&self) -> bool {
        self.attributes().device_cap_flags & c::IB_DEVICE_MEM_MGT_EXTENSIONS as u64 != 0
    }

    pub(crate) fn lid(&self) -> Result<u16> {
        // SAFETY: By the invariants, and zeros are valid attributes.
        unsafe {
            let mut port = zeroed();
            to_result(c::ib_query_port(self.device, PORT, &mut port))?;
            Ok(port.lid.try_into()?)
        }
    }

    pub(crate) fn entry(&self, offset: u64, length: u32) -> c::ib_sge {
        c::ib_sge {
            addr: self.address + offset,
            length,
            lkey: self.pd().lkey(),
        }
    }

    pub(crate) fn remote(&self, offset: u64) -> (u64, u32) {
        // SAFETY: By the invariants.
        (self.address + offset, unsafe { (*self.region).rkey })
    }

    /// A path with no field left at 0. On RoCE it is always global, and leads to the port itself for
    /// the port's own LID, which is 0.
    fn path(&self, dlid: u16, global: bool) -> Result<c::rdma_ah_attr> {
        // SAFETY: By the invariants, and zeros are valid attributes.
        unsafe {
            let mut path = c::rdma_ah_attr {
                type_: c::RDMA_AH_ATTR_TYPE_IB,
                sl: 3,
                static_rate: c::IB_RATE_2_5_GBPS as u8,
                port_num: PORT,
                ..zeroed()
            };
            path.__bindgen_anon_1.ib.dlid = dlid;
            let roce_mac = crate::roce_mac();
            if let Some(mut dmac) = roce_mac {
                dmac[4] ^= dlid as u8;
                path.type_ = c::RDMA_AH_ATTR_TYPE_ROCE;
                path.__bindgen_anon_1.roce.dmac = dmac;
            }
            if global || roce_mac.is_some() {
                path.ah_flags = c::IB_AH_GRH as u8;
                let route = &mut path.grh;
                (route.flow_label, route.hop_limit, route.traffic_class) = (0xa_bcde, 0x21, 0x43);
                route.sgid_index = crate::module_parameters::gid_index.value();
                let index = route.sgid_index.into();
                to_result(c::rdma_query_gid(self.device, PORT, index, &mut route.dgid))?;
            }
            Ok(path)
        }
    }

    /// # Safety
    ///
    /// `qp` is alive and of this device.
    unsafe fn post(&self, qp: *mut c::ib_qp, requests: &mut [Request]) -> Result {
        let mut next = null_mut();
        for Request { wr, gather } in requests.iter_mut().rev() {
            // SAFETY: Every kind of request starts with the plain one.
            let plain = unsafe { &mut wr.plain };
            (plain.next, plain.sg_list) = (next, gather.as_mut_ptr());
            next = core::ptr::from_mut(wr).cast();
        }
        let post = self.ops().post_send.ok_or(EINVAL)?;
        // SAFETY: By the safety requirement, and the list lasts for the call.
        to_result(unsafe { post(qp, next, &mut null()) })
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: By the invariants. All that was made in the PD borrowed it, and so is gone.
        unsafe {
            self.ops()
                .dereg_mr
                .inspect(|free| _ = free(self.region, null_mut()));
            c::ib_dealloc_pd_user(self.pd, null_mut());
            bindings::dma_free_attrs(
                (*self.device).dma_device,
                MEMORY_SIZE,
                self.memory,
                self.address,
                0,
            );
        }
    }
}

/// A PD that is alive for `'a`.
#[derive(Clone, Copy)]
pub(crate) struct Pd<'a>(*mut c::ib_pd, PhantomData<&'a ()>);

impl Pd<'_> {
    fn lkey(self) -> u32 {
        // SAFETY: It is alive, and its key does not change.
        unsafe { (*self.0).local_dma_lkey }
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
union AnyRequest {
    plain: c::ib_send_wr,
    rdma: c::ib_rdma_wr,
    atomic: c::ib_atomic_wr,
    datagram: c::ib_ud_wr,
    register: c::ib_reg_wr,
}

/// A send request. It must not outlast the address handle, header or region that it names.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    wr: AnyRequest,
    gather: [c::ib_sge; MAX_SGE],
}

impl Request {
    pub(crate) fn new(opcode: c::ib_wr_opcode, entries: &[c::ib_sge]) -> Self {
        // SAFETY: It holds only numbers and pointers.
        let mut this: Self = unsafe { zeroed() };
        let pairs = this.gather.iter_mut().zip(entries);
        this.wr.plain.num_sge = pairs.map(|(to, from)| *to = *from).count() as c_int;
        this.wr.plain.opcode = opcode;
        this.wr.plain.ex.imm_data = 0x0a0b_0c0d;
        this
    }

    pub(crate) fn with_flags(mut self, flags: c::ib_send_flags) -> Self {
        self.wr.plain.send_flags = flags;
        self
    }

    pub(crate) fn with_id(mut self, id: u64) -> Self {
        self.wr.plain.__bindgen_anon_1.wr_id = id;
        self
    }

    pub(crate) fn at(mut self, (address, key): (u64, u32)) -> Self {
        (self.wr.rdma.remote_addr, self.wr.rdma.rkey) = (address, key);
        self
    }

    pub(crate) fn atomic(mut self, (address, key): (u64, u32)) -> Self {
        (self.wr.atomic.remote_addr, self.wr.atomic.rkey) = (address, key);
        self.wr.atomic.compare_add = 0x1011_1213_1415_1617;
        self.wr.atomic.swap = 0x2021_2223_2425_2627;
        self.wr.atomic.compare_add_mask = 0x3031_3233_3435_3637;
        self.wr.atomic.swap_mask = 0x4041_4243_4445_4647;
        self
    }

    pub(crate) fn invalidating(mut self, key: u32) -> Self {
        self.wr.plain.ex.invalidate_rkey = key;
        self
    }

    pub(crate) fn to(mut self, ah: &Ah<'_>, qpn: u32, qkey: u32) -> Self {
        self.wr.datagram.ah = ah.0;
        self.wr.datagram.port_num = PORT;
        (self.wr.datagram.remote_qpn, self.wr.datagram.remote_qkey) = (qpn, qkey);
        self
    }

    pub(crate) fn segmented(mut self, header: &[u8], mss: c_int) -> Self {
        self.wr.datagram.header = header.as_ptr().cast_mut().cast();
        (self.wr.datagram.hlen, self.wr.datagram.mss) = (header.len() as c_int, mss);
        self
    }
}

/// Each of these owners holds a live object, and borrows what that is made of.
pub(crate) struct Cq<'a>(*mut c::ib_cq, &'a Domain);

extern "C" fn notified(_: *mut c::ib_cq, _: *mut c_void) {
    crate::marker::mark::<{ crate::marker::REACHED }>();
    // One CQ at a time is armed. An atomic operation here would be counted as the driver's.
    CALLS.store(CALLS.load(Relaxed).wrapping_add(1), Relaxed);
}

impl<'a> Cq<'a> {
    pub(crate) fn new(domain: &'a Domain) -> Result<Self> {
        Self::on_vector(domain, 0)
    }

    pub(crate) fn on_vector(domain: &'a Domain, comp_vector: u32) -> Result<Self> {
        // SAFETY: The device is alive, and zeros are valid attributes.
        from_err_ptr(unsafe {
            let attr = c::ib_cq_init_attr {
                cqe: 2 * DEPTH - 1,
                comp_vector,
                ..zeroed()
            };
            let name = c"test".as_char_ptr();
            c::__ib_create_cq(domain.device, Some(notified), None, null_mut(), &attr, name)
        })
        .map(|cq| Self(cq, domain))
    }

    pub(crate) fn poll(&self) -> Result<Option<c::ib_wc>> {
        let poll = self.1.ops().poll_cq.ok_or(EINVAL)?;
        // SAFETY: It holds only numbers and pointers.
        let mut wc: c::ib_wc = unsafe { zeroed() };
        // SAFETY: The CQ is alive, and there is room for one completion.
        let count = unsafe { poll(self.0, 1, &mut wc) };
        to_result(count).map(|()| (count > 0).then_some(wc))
    }

    /// Polls with room for 16 completions, and fails unless exactly `count` succeed.
    pub(crate) fn take(&self, count: usize) -> Result {
        let poll = self.1.ops().poll_cq.ok_or(EINVAL)?;
        // SAFETY: They hold only numbers and pointers.
        let mut room: [c::ib_wc; 16] = unsafe { zeroed() };
        // SAFETY: The CQ is alive, and there is room for so many completions.
        let found = unsafe { poll(self.0, room.len() as c_int, room.as_mut_ptr()) };
        let succeeded = room.iter().all(|wc| wc.status == c::IB_WC_SUCCESS);
        (found == count as c_int && succeeded)
            .then_some(())
            .ok_or(EIO)
    }

    pub(crate) fn arm(&self, what: c::ib_cq_notify_flags) -> Result {
        let arm = self.1.ops().req_notify_cq.ok_or(EINVAL)?;
        // SAFETY: The CQ is alive.
        to_result(unsafe { arm(self.0, what) })
    }

    pub(crate) fn wait(&self) -> Result<c::ib_wc> {
        read_poll_timeout(|| self.poll(), Option::is_some, PAUSE, PATIENCE)?.ok_or(EIO)
    }

    /// Waits for a completion, and logs the members that its kind has.
    pub(crate) fn expect_success(&self) -> Result {
        let wc = self.wait()?;
        if wc.status != c::IB_WC_SUCCESS {
            pr_err!("a request ended with status {}\n", wc.status);
            return Err(EIO);
        }
        // SAFETY: Both members are numbers, and the completion's QP is alive.
        let (extra, kind) = unsafe { (wc.ex.imm_data, (*wc.qp).qp_type) };
        let (flags, received) = (wc.wc_flags as u32, wc.opcode & c::IB_WC_RECV != 0);
        let immediate = if flags & c::IB_WC_WITH_IMM != 0 {
            extra
        } else {
            0
        };
        let has_length = received || (c::IB_WC_RDMA_READ..=c::IB_WC_FETCH_ADD).contains(&wc.opcode);
        let length = if has_length { wc.byte_len } else { 0 };
        let source = match received && kind == c::IB_QPT_UD {
            true => (wc.slid << 16) | (u32::from(wc.sl) << 8) | u32::from(wc.dlid_path_bits),
            false => 0,
        };
        // The laps' completions say nothing new.
        if length != 1 {
            pr_info!(
                "completion {:08x}{flags:08x}{length:08x}{immediate:08x}{source:08x}\n",
                wc.opcode
            );
        }
        Ok(())
    }

    /// Arms it for `what`, and waits until `cause` has notified it.
    pub(crate) fn notified(
        &self,
        what: c::ib_cq_notify_flags,
        cause: impl FnOnce() -> Result,
    ) -> Result {
        self.arm(what)?;
        until_called(cause)
    }
}

impl Drop for Cq<'_> {
    fn drop(&mut self) {
        // SAFETY: It is alive, and its QPs are gone.
        unsafe { c::ib_destroy_cq_user(self.0, null_mut()) };
    }
}

pub(crate) struct Srq<'a>(*mut c::ib_srq, PhantomData<&'a Domain>);

impl<'a> Srq<'a> {
    pub(crate) fn new(domain: &'a Domain) -> Result<Self> {
        // SAFETY: The PD is alive, and zeros are valid attributes.
        from_err_ptr(unsafe {
            let mut init: c::ib_srq_init_attr = zeroed();
            (init.attr.max_wr, init.attr.max_sge) = (DEPTH - 1, MAX_SGE as u32);
            c::ib_create_srq_user(domain.pd, &mut init, null_mut(), null_mut())
        })
        .map(|srq| Self(srq, Default::default()))
    }
}

impl Drop for Srq<'_> {
    fn drop(&mut self) {
        // SAFETY: It is alive, and its QPs are gone.
        unsafe { c::ib_destroy_srq_user(self.0, null_mut()) };
    }
}

pub(crate) struct Qp<'a>(*mut c::ib_qp, &'a Domain);

impl<'a> Qp<'a> {
    pub(crate) fn new(
        domain: &'a Domain,
        qp_type: c::ib_qp_type,
        cq: &'a Cq<'_>,
        srq: Option<&'a Srq<'_>>,
        adjust: impl FnOnce(&mut c::ib_qp_init_attr),
    ) -> Result<Self> {
        let mut init = c::ib_qp_init_attr {
            send_cq: cq.0,
            recv_cq: cq.0,
            srq: srq.map_or(null_mut(), |srq| srq.0),
            sq_sig_type: c::IB_SIGNAL_REQ_WR,
            qp_type,
            // SAFETY: Zeros are valid attributes.
            ..unsafe { zeroed() }
        };
        (init.cap.max_send_wr, init.cap.max_send_sge) = (DEPTH, MAX_SGE as u32);
        if srq.is_none() {
            (init.cap.max_recv_wr, init.cap.max_recv_sge) = (DEPTH, MAX_SGE as u32);
        }
        adjust(&mut init);
        // SAFETY: The PD and the queues are alive.
        from_err_ptr(unsafe { c::ib_create_qp_kernel(domain.pd, &mut init, c"test".as_char_ptr()) })
            .map(|qp| Self(qp, domain))
    }

    fn raw(&self) -> &c::ib_qp {
        // SAFETY: It is alive.
        unsafe { &*self.0 }
    }

    pub(crate) fn number(&self) -> u32 {
        self.raw().qp_num
    }

    /// Takes it to RTS.
    pub(crate) fn connect(&self, peer: &Self) -> Result {
        let path = c::IB_QP_AV | c::IB_QP_PATH_MTU | c::IB_QP_DEST_QPN | c::IB_QP_RQ_PSN;
        let [init, receive, send] = match self.raw().qp_type {
            c::IB_QPT_UD => [c::IB_QP_QKEY, 0, 0],
            c::IB_QPT_UC => [c::IB_QP_ACCESS_FLAGS, path, 0],
            _ => [
                c::IB_QP_ACCESS_FLAGS,
                path | c::IB_QP_MAX_DEST_RD_ATOMIC | c::IB_QP_MIN_RNR_TIMER,
                c::IB_QP_TIMEOUT
                    | c::IB_QP_RETRY_CNT
                    | c::IB_QP_RNR_RETRY
                    | c::IB_QP_MAX_QP_RD_ATOMIC,
            ],
        };
        for (qp_state, mask) in [
            (c::IB_QPS_INIT, init | c::IB_QP_PKEY_INDEX | c::IB_QP_PORT),
            (c::IB_QPS_RTR, receive),
            (c::IB_QPS_RTS, send | c::IB_QP_SQ_PSN),
        ] {
            let mut attr = c::ib_qp_attr {
                qp_state,
                port_num: PORT,
                qkey: QKEY,
                qp_access_flags: ALL_RIGHTS as c_int,
                ah_attr: self.1.path(self.1.lid()?, false)?,
                path_mtu: c::IB_MTU_1024,
                dest_qp_num: peer.number(),
                max_rd_atomic: 4,
                max_dest_rd_atomic: 4,
                min_rnr_timer: 12,
                timeout: 18,
                retry_cnt: 7,
                rnr_retry: 7,
                // SAFETY: Zeros are valid attributes.
                ..unsafe { zeroed() }
            };
            // SAFETY: It is alive.
            to_result(unsafe {
                c::ib_modify_qp(self.0, &mut attr, (mask | c::IB_QP_STATE) as c_int)
            })?;
        }
        Ok(())
    }

    pub(crate) fn send(&self, requests: &mut [Request]) -> Result {
        // SAFETY: It is alive.
        unsafe { self.1.post(self.0, requests) }
    }

    /// Posts a list of `count` receives with this `id`, to its SRQ if it has one.
    pub(crate) fn receive(&self, scatter: &[c::ib_sge], count: usize, id: u64) -> Result {
        if count == 0 {
            return Ok(());
        }
        let mut request = c::ib_recv_wr {
            sg_list: scatter.as_ptr().cast_mut(),
            num_sge: scatter.len().try_into()?,
            // SAFETY: It holds only numbers and pointers.
            ..unsafe { zeroed() }
        };
        request.__bindgen_anon_1.wr_id = id;
        let (mut list, mut next) = (KVec::from_elem(request, count, GFP_KERNEL)?, null_mut());
        for request in list.iter_mut().rev() {
            request.next = next;
            next = request;
        }
        let (ops, srq) = (self.1.ops(), self.raw().srq);
        // SAFETY: The queues are alive, and the list lasts for the call.
        to_result(unsafe {
            match srq.is_null() {
                true => ops.post_recv.ok_or(EINVAL)?(self.0, next, &mut null()),
                false => ops.post_srq_recv.ok_or(EINVAL)?(srq, next, &mut null()),
            }
        })
    }
}

impl Drop for Qp<'_> {
    fn drop(&mut self) {
        // SAFETY: It is alive.
        unsafe { c::ib_destroy_qp_user(self.0, null_mut()) };
    }
}

pub(crate) struct Ah<'a>(*mut c::ib_ah, PhantomData<Pd<'a>>);

impl<'a> Ah<'a> {
    pub(crate) fn new(domain: &Domain, pd: Pd<'a>, dlid: u16, global: bool) -> Result<Self> {
        let mut path = domain.path(dlid, global)?;
        // SAFETY: The PD is alive.
        from_err_ptr(unsafe { c::rdma_create_ah(pd.0, &mut path, c::RDMA_CREATE_AH_SLEEPABLE) })
            .map(|ah| Self(ah, Default::default()))
    }
}

impl Drop for Ah<'_> {
    fn drop(&mut self) {
        // SAFETY: It is alive, and its requests have completed.
        unsafe { c::rdma_destroy_ah_user(self.0, c::RDMA_DESTROY_AH_SLEEPABLE, null_mut()) };
    }
}

pub(crate) struct FastRegion<'a>(*mut c::ib_mr, &'a Domain);

impl<'a> FastRegion<'a> {
    pub(crate) fn new(domain: &'a Domain, pages: u32) -> Result<Self> {
        // SAFETY: The PD is alive.
        from_err_ptr(unsafe { c::ib_alloc_mr(domain.pd, c::IB_MR_TYPE_MEM_REG, pages) })
            .map(|mr| Self(mr, domain))
    }

    /// How much of the last registration it had room for.
    pub(crate) fn length(&self) -> u64 {
        // SAFETY: It is alive.
        unsafe { (*self.0).length }
    }

    /// The request that registers part of the domain's memory, and the key that it then has.
    pub(crate) fn registration(
        &self,
        offset: u64,
        length: u32,
        access: u32,
    ) -> Result<(Request, u32)> {
        // SAFETY: The region is alive. Only the DMA members of a scatterlist are read, and it ends
        // with its first entry.
        let key = unsafe {
            let mut list = bindings::scatterlist {
                page_link: bindings::SG_END as _,
                dma_address: self.1.address + offset,
                dma_length: length,
                ..zeroed()
            };
            to_result(c::ib_map_mr_sg(self.0, &mut list, 1, null_mut(), 0x1000))?;
            (*self.0).rkey
        };
        let mut request = Request::new(c::IB_WR_REG_MR, &[]);
        request.wr.register.mr = self.0;
        (request.wr.register.key, request.wr.register.access) = (key, access as c_int);
        Ok((request, key))
    }
}

impl Drop for FastRegion<'_> {
    fn drop(&mut self) {
        // SAFETY: It is alive, and its requests have completed.
        unsafe { c::ib_dereg_mr_user(self.0, null_mut()) };
    }
}

/// Keeps the MAD layer's QP0 or QP1 alive.
pub(crate) struct MadAgent<'a>(*mut c::ib_mad_agent, &'a Domain);

extern "C" fn ignore_mad(_: *mut c::ib_mad_agent, _: *mut c::ib_mad_send_wc) {}

extern "C" fn mad_sent(_: *mut c::ib_cq, _: *mut c::ib_wc) {
    CALLS.add(1, Relaxed);
}

static MAD_SENT: c::ib_cqe = c::ib_cqe {
    done: Some(mad_sent),
};

impl<'a> MadAgent<'a> {
    pub(crate) fn new(domain: &'a Domain, kind: c::ib_qp_type) -> Result<Self> {
        // SAFETY: The device is alive, and an agent that takes no requests needs no more than this.
        from_err_ptr(unsafe {
            c::ib_register_mad_agent(
                domain.device,
                PORT,
                kind,
                null_mut(),
                0,
                Some(ignore_mad),
                None,
                null_mut(),
                0,
            )
        })
        .map(|agent| Self(agent, domain))
    }

    pub(crate) fn pd(&self) -> Pd<'_> {
        // SAFETY: The agent is alive, and so are its QP and that QP's PD.
        Pd(unsafe { (*(*self.0).qp).pd }, PhantomData)
    }

    pub(crate) fn lkey(&self) -> u32 {
        self.pd().lkey()
    }

    /// Posts past the MAD layer, which has no way to set every flag, and waits for the completion.
    pub(crate) fn send(&self, mut request: Request) -> Result {
        request.wr.plain.__bindgen_anon_1.wr_cqe = (&raw const MAD_SENT).cast_mut();
        // SAFETY: The agent is alive, and so is its QP. That QP's CQ calls a request's `wr_cqe`.
        until_called(|| unsafe { self.1.post((*self.0).qp, &mut [request]) })
    }
}

impl Drop for MadAgent<'_> {
    fn drop(&mut self) {
        // SAFETY: It is alive.
        unsafe { c::ib_unregister_mad_agent(self.0) };
    }
}
