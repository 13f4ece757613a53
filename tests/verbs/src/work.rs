// SPDX-License-Identifier: GPL-2.0

//! Requests for a send queue.

use crate::memory::{Mr, Mw};
use crate::qp::Ah;
use crate::sys::*;
use std::marker::PhantomData;
use std::ops::Range;

/// A signalled request. It borrows what libibverbs reads while posting it.
pub struct Work<'a> {
    pub(crate) request: ibv_send_wr,
    pub(crate) gather: Vec<ibv_sge>,
    borrowed: PhantomData<&'a ()>,
}

/// What binding a window to `range` of `mr` needs.
pub(crate) fn binding(mr: &Mr, range: Range<usize>, access: u32) -> ibv_mw_bind_info {
    let (addr, length) = (mr.remote(range.start).0, range.len() as u64);
    ibv_mw_bind_info {
        mr: mr.handle.raw(),
        addr,
        length,
        mw_access_flags: access,
    }
}

impl<'a> Work<'a> {
    /// A request that takes its data from `gather`, or puts it there.
    pub fn new(id: u64, opcode: ibv_wr_opcode, gather: &[ibv_sge]) -> Self {
        let request = ibv_send_wr {
            wr_id: id,
            opcode,
            send_flags: IBV_SEND_SIGNALED,
            ..Default::default()
        };
        Self {
            request,
            gather: gather.into(),
            borrowed: PhantomData,
        }
    }

    /// A request that carries `pieces` in itself.
    pub fn inline(id: u64, opcode: ibv_wr_opcode, pieces: &'a [Vec<u8>]) -> Self {
        let entry = |piece: &Vec<u8>| ibv_sge {
            addr: piece.as_ptr() as u64,
            length: piece.len() as u32,
            lkey: 0,
        };
        let mut work = Self::new(id, opcode, &Vec::from_iter(pieces.iter().map(entry)));
        work.request.send_flags |= IBV_SEND_INLINE;
        work
    }

    /// A request that binds the type 2 window `mw` to `range` of `mr`, under the key `rkey`.
    pub fn bind(
        id: u64,
        mw: &'a Mw,
        rkey: u32,
        mr: &'a Mr,
        range: Range<usize>,
        access: u32,
    ) -> Self {
        let mut work = Self::new(id, IBV_WR_BIND_MW, &[]);
        work.request.__bindgen_anon_2.bind_mw.mw = mw.0.raw();
        work.request.__bindgen_anon_2.bind_mw.rkey = rkey;
        work.request.__bindgen_anon_2.bind_mw.bind_info = binding(mr, range, access);
        work
    }

    /// Names the peer's memory for an RDMA read or write.
    pub fn remote(mut self, (address, rkey): (u64, u32)) -> Self {
        self.request.wr.rdma.remote_addr = address;
        self.request.wr.rdma.rkey = rkey;
        self
    }

    /// Names the peer's memory and the operands for an atomic operation.
    pub fn atomic(mut self, (address, rkey): (u64, u32), compare_add: u64, swap: u64) -> Self {
        self.request.wr.atomic.remote_addr = address;
        self.request.wr.atomic.rkey = rkey;
        self.request.wr.atomic.compare_add = compare_add;
        self.request.wr.atomic.swap = swap;
        self
    }

    /// Names the destination of a datagram.
    pub fn to(mut self, ah: &'a Ah, qpn: u32, qkey: u32) -> Self {
        self.request.wr.ud.ah = ah.0.raw();
        self.request.wr.ud.remote_qpn = qpn;
        self.request.wr.ud.remote_qkey = qkey;
        self
    }

    /// Sets the immediate data, or the key to invalidate.
    pub fn immediate(mut self, value: u32) -> Self {
        self.request.__bindgen_anon_1.imm_data = value;
        self
    }

    /// Asks the receiver for a solicited event.
    pub fn solicited(mut self) -> Self {
        self.request.send_flags |= IBV_SEND_SOLICITED;
        self
    }

    /// Asks for no completion unless the request fails.
    pub fn unsignalled(mut self) -> Self {
        self.request.send_flags &= !IBV_SEND_SIGNALED;
        self
    }
}

impl ibv_wc {
    /// The immediate data, or the key that was invalidated.
    pub fn immediate(&self) -> u32 {
        // SAFETY: Both members of the union are a `u32`.
        unsafe { self.__bindgen_anon_1.imm_data }
    }
}
