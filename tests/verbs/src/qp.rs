// SPDX-License-Identifier: GPL-2.0

//! Queue pairs, shared receive queues and address handles.

use crate::cq::Cq;
use crate::device::Pd;
use crate::handle::{status, Handle};
use crate::memory::{Mr, Mw};
use crate::sys::*;
use crate::work::{binding, Work};
use std::any::Any;
use std::io;
use std::ops::Range;
use std::ptr::null_mut;
use std::rc::Rc;

fn receive_request(id: u64, scatter: &[ibv_sge]) -> ibv_recv_wr {
    ibv_recv_wr {
        wr_id: id,
        next: null_mut(),
        sg_list: scatter.as_ptr().cast_mut(),
        num_sge: scatter.len() as i32,
    }
}

/// A queue pair.
pub struct Qp {
    pub(crate) handle: Rc<Handle<ibv_qp>>,
    /// Its number.
    pub number: u32,
    /// The sizes that it was given.
    pub capacity: ibv_qp_cap,
}

impl Qp {
    /// Creates one whose two queues complete on `cq`.
    pub fn new(
        pd: &Pd,
        kind: ibv_qp_type,
        cq: &Cq,
        srq: Option<&Srq>,
        cap: ibv_qp_cap,
    ) -> io::Result<Self> {
        Self::with_cqs(pd, kind, [cq, cq], srq, cap, false)
    }

    /// Creates one with a CQ for each queue. With `signal_all`, every send completes.
    pub fn with_cqs(
        pd: &Pd,
        kind: ibv_qp_type,
        [send_cq, recv_cq]: [&Cq; 2],
        srq: Option<&Srq>,
        cap: ibv_qp_cap,
        signal_all: bool,
    ) -> io::Result<Self> {
        let mut parents: Vec<Rc<dyn Any>> =
            vec![pd.0.clone(), send_cq.0.clone(), recv_cq.0.clone()];
        parents.extend(srq.map(|srq| srq.0.clone() as Rc<dyn Any>));
        let mut attributes = ibv_qp_init_attr {
            send_cq: send_cq.0.raw(),
            recv_cq: recv_cq.0.raw(),
            sq_sig_all: signal_all.into(),
            srq: srq.map_or(null_mut(), |srq| srq.0.raw()),
            cap,
            qp_type: kind,
            ..Default::default()
        };
        // SAFETY: The domain and the queues are live, and are kept so.
        let handle = unsafe {
            Handle::new(
                ibv_create_qp(pd.0.raw(), &mut attributes),
                ibv_destroy_qp,
                &parents,
            )
        }?;
        Ok(Self {
            number: handle.get(|qp| qp.qp_num),
            capacity: attributes.cap,
            handle,
        })
    }

    /// Moves it to `state`, and sets those of `attributes` that `mask` names.
    pub fn modify(
        &self,
        state: ibv_qp_state,
        attributes: &ibv_qp_attr,
        mask: u32,
    ) -> io::Result<()> {
        let mut attributes = ibv_qp_attr {
            qp_state: state,
            ..*attributes
        };
        // SAFETY: The queue pair is live.
        status(unsafe {
            ibv_modify_qp(
                self.handle.raw(),
                &mut attributes,
                (mask | IBV_QP_STATE) as i32,
            )
        })
    }

    /// Moves it to `state`.
    pub fn enter(&self, state: ibv_qp_state) -> io::Result<()> {
        self.modify(state, &Default::default(), 0)
    }

    /// Its attributes.
    pub fn query(&self) -> io::Result<ibv_qp_attr> {
        let (mut attributes, all) = (Default::default(), (IBV_QP_DEST_QPN << 1) - 1);
        // SAFETY: The queue pair is live.
        status(unsafe {
            ibv_query_qp(
                self.handle.raw(),
                &mut attributes,
                all as i32,
                &mut Default::default(),
            )
        })?;
        Ok(attributes)
    }

    /// Posts one request.
    pub fn send(&self, work: Work<'_>) -> io::Result<()> {
        self.send_all(vec![work])
    }

    /// Posts a chain of requests.
    pub fn send_all(&self, mut chain: Vec<Work<'_>>) -> io::Result<()> {
        let mut next = null_mut();
        for work in chain.iter_mut().rev() {
            work.request.next = next;
            work.request.sg_list = work.gather.as_mut_ptr();
            work.request.num_sge = work.gather.len() as i32;
            next = &raw mut work.request;
        }
        // SAFETY: The queue pair is live, and `chain` owns or borrows all that the requests name.
        status(unsafe { ibv_post_send(self.handle.raw(), next, &mut null_mut()) })
    }

    /// Posts a receive request.
    pub fn receive(&self, id: u64, scatter: &[ibv_sge]) -> io::Result<()> {
        // SAFETY: The queue pair is live, and `scatter` is only read.
        status(unsafe {
            ibv_post_recv(
                self.handle.raw(),
                &mut receive_request(id, scatter),
                &mut null_mut(),
            )
        })
    }

    /// Binds the type 1 window `mw` to `range` of `mr`.
    pub fn bind(
        &self,
        id: u64,
        mw: &Mw,
        mr: &Mr,
        range: Range<usize>,
        access: u32,
    ) -> io::Result<()> {
        let mut bind = ibv_mw_bind {
            wr_id: id,
            send_flags: IBV_SEND_SIGNALED,
            bind_info: binding(mr, range, access),
        };
        // SAFETY: The queue pair, the window and the region are live.
        status(unsafe { ibv_bind_mw(self.handle.raw(), mw.0.raw(), &mut bind) })
    }

    /// Joins a multicast group, or leaves it.
    pub fn set_member(&self, gid: [u8; 16], lid: u16, member: bool) -> io::Result<()> {
        let change = if member {
            ibv_attach_mcast
        } else {
            ibv_detach_mcast
        };
        // SAFETY: The queue pair is live.
        status(unsafe { change(self.handle.raw(), &ibv_gid { raw: gid }, lid) })
    }
}

/// A shared receive queue.
pub struct Srq(pub(crate) Rc<Handle<ibv_srq>>);

impl Srq {
    /// Creates one.
    pub fn new(pd: &Pd, max_wr: u32, max_sge: u32) -> io::Result<Self> {
        let attr = ibv_srq_attr {
            max_wr,
            max_sge,
            srq_limit: 0,
        };
        let mut attributes = ibv_srq_init_attr {
            srq_context: null_mut(),
            attr,
        };
        // SAFETY: The domain is live, and is kept so.
        unsafe {
            Handle::new(
                ibv_create_srq(pd.0.raw(), &mut attributes),
                ibv_destroy_srq,
                &[pd.0.clone()],
            )
        }
        .map(Self)
    }

    /// Asks for an event when fewer than `srq_limit` requests are left.
    pub fn arm(&self, srq_limit: u32) -> io::Result<()> {
        let mut attributes = ibv_srq_attr {
            srq_limit,
            ..Default::default()
        };
        // SAFETY: The queue is live.
        status(unsafe { ibv_modify_srq(self.0.raw(), &mut attributes, IBV_SRQ_LIMIT as i32) })
    }

    /// Its attributes.
    pub fn query(&self) -> io::Result<ibv_srq_attr> {
        let mut attributes = Default::default();
        // SAFETY: The queue is live.
        status(unsafe { ibv_query_srq(self.0.raw(), &mut attributes) })?;
        Ok(attributes)
    }

    /// Posts a receive request.
    pub fn receive(&self, id: u64, scatter: &[ibv_sge]) -> io::Result<()> {
        // SAFETY: The queue is live, and `scatter` is only read.
        status(unsafe {
            ibv_post_srq_recv(
                self.0.raw(),
                &mut receive_request(id, scatter),
                &mut null_mut(),
            )
        })
    }
}

/// An address handle.
pub struct Ah(pub(crate) Rc<Handle<ibv_ah>>);

impl Ah {
    /// Creates one.
    pub fn new(pd: &Pd, mut path: ibv_ah_attr) -> io::Result<Self> {
        // SAFETY: The domain is live, and is kept so.
        unsafe {
            Handle::new(
                ibv_create_ah(pd.0.raw(), &mut path),
                ibv_destroy_ah,
                &[pd.0.clone()],
            )
        }
        .map(Self)
    }
}
