// SPDX-License-Identifier: GPL-2.0

//! XRC domains, and the objects that lie in one.

use crate::handle::Handle;
use crate::sys::*;
use crate::{Context, Cq, Pd, Qp, Srq};
use std::io;
use std::rc::Rc;

/// An XRC domain that no other process can open.
pub struct Xrcd {
    handle: Rc<Handle<ibv_xrcd>>,
    context: Rc<Handle<ibv_context>>,
}

impl Xrcd {
    /// Creates one.
    pub fn new(context: &Context) -> io::Result<Self> {
        let context = context.0.clone();
        let mut attributes = ibv_xrcd_init_attr {
            comp_mask: IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
            fd: -1,
            oflags: rustix::fs::OFlags::CREATE.bits() as i32,
        };
        // SAFETY: The context is live, and is kept so.
        let handle = unsafe {
            let domain = ibv_open_xrcd(context.raw(), &mut attributes);
            Handle::new(domain, ibv_close_xrcd, &[context.clone()])
        }?;
        Ok(Self { handle, context })
    }

    /// Creates the receiving end of a connection.
    pub fn target(&self) -> io::Result<Qp> {
        let mut attributes = ibv_qp_init_attr_ex {
            qp_type: IBV_QPT_XRC_RECV,
            comp_mask: IBV_QP_INIT_ATTR_XRCD,
            xrcd: self.handle.raw(),
            ..Default::default()
        };
        // SAFETY: The domain and its context are live, and are kept so.
        let handle = unsafe {
            let qp = ibv_create_qp_ex(self.context.raw(), &mut attributes);
            Handle::new(qp, ibv_destroy_qp, &[self.handle.clone()])
        }?;
        Ok(Qp {
            number: handle.get(|qp| qp.qp_num),
            capacity: attributes.cap,
            handle,
        })
    }

    /// Creates an SRQ that completes on `cq`.
    pub fn srq(&self, pd: &Pd, cq: &Cq, attr: ibv_srq_attr) -> io::Result<Srq> {
        let mut attributes = ibv_srq_init_attr_ex {
            attr,
            comp_mask: IBV_SRQ_INIT_ATTR_TYPE
                | IBV_SRQ_INIT_ATTR_PD
                | IBV_SRQ_INIT_ATTR_XRCD
                | IBV_SRQ_INIT_ATTR_CQ,
            srq_type: IBV_SRQT_XRC,
            pd: pd.0.raw(),
            xrcd: self.handle.raw(),
            cq: cq.0.raw(),
            ..Default::default()
        };
        // SAFETY: The domains, the CQ and their context are live, and are kept so.
        unsafe {
            let srq = ibv_create_srq_ex(self.context.raw(), &mut attributes);
            Handle::new(
                srq,
                ibv_destroy_srq,
                &[self.handle.clone(), pd.0.clone(), cq.0.clone()],
            )
        }
        .map(Srq)
    }
}
