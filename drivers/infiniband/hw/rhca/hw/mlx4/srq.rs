// SPDX-License-Identifier: GPL-2.0

//! ConnectX's SRQs.

use super::{
    queue::{Mapping, QueueMemory},
    wqe::Rq,
    Mlx4,
};
use crate::{
    cmd::Loan,
    icm::{
        commands::{Hw2SwSrq, QuerySrq, Sw2HwSrq},
        pool::Number,
        srq::{SrqOps, SrqRequest},
    },
    queue::wq::WqLayout,
};
use core::marker::PhantomData;
use kernel::{prelude::*, sync::Arc};
use prm::connectx::SrqContext;

impl SrqOps for Mlx4 {
    type SrqMemory = QueueMemory;
    type SrqQueue = Rq<true>;

    fn kernel_srq(
        &self,
        _srqn: u32,
        _pd: &Arc<Number>,
        layout: WqLayout,
    ) -> Result<(QueueMemory, Mapping, Rq<true>)> {
        let buffer = Arc::new(self.hca.buffer(layout.size() as usize)?, GFP_KERNEL)?;
        let (memory, mapping, record) = self.map_with_record(&buffer)?;
        Ok((memory, mapping, Rq::new(buffer, layout, record)))
    }

    fn give_srq(
        &self,
        srqn: u32,
        request: SrqRequest,
        _eqn: u8,
        memory: &QueueMemory,
    ) -> Result<Loan<Hw2SwSrq>> {
        // A plain SRQ is in the last reserved XRC domain, which no XRC target can be in.
        let (xrcd, cqn) = request
            .xrc
            .unwrap_or((self.hca.limits.xrcds.reserved - 1, 0));
        let context = SrqContext {
            log_size: request.layout.log_count(),
            log_stride: request.layout.log_stride(),
            srqn,
            xrcd: xrcd.try_into()?,
            cqn,
            ring: memory.ring,
            pd: request.pd,
            record: memory.record,
            ..Default::default()
        };
        Loan::give(
            &self.hca.engine,
            &Sw2HwSrq { srqn, context },
            Hw2SwSrq::without_context(srqn),
        )
    }

    fn srq_limit(&self, srqn: u32) -> Result<u16> {
        let reply = PhantomData::<SrqContext>;
        Ok(self.hca.engine.run(&QuerySrq { srqn, reply })?.limit)
    }
}
