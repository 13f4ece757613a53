// SPDX-License-Identifier: GPL-2.0

//! ConnectX's SRQs.

use super::{queue::Mapping, Mlx4, QueueMemory};
use crate::{
    icm::{commands::QuerySrq, Number, SrqOps, SrqRequest},
    prelude::*,
    queue::{CountedSrq, WqLayout},
};
use core::marker::PhantomData;
use prm::connectx::SrqContext;

impl SrqOps for Mlx4 {
    type SrqMemory = QueueMemory;
    type SrqQueue = CountedSrq;

    fn kernel_srq(
        &self,
        _srqn: u32,
        _pd: &Arc<Number>,
        layout: WqLayout,
    ) -> Result<(QueueMemory, Mapping, CountedSrq)> {
        let buffer = self.hca.queue_buffer(layout.size())?;
        let (memory, mapping, record) = self.map_with_record(&buffer)?;
        Ok((memory, mapping, CountedSrq::new(&buffer, layout, record)?))
    }

    fn srq_context(
        &self,
        srqn: u32,
        request: SrqRequest,
        _eqn: u8,
        memory: &QueueMemory,
    ) -> Result<impl Layout> {
        // A plain SRQ is in the last reserved XRC domain, which no XRC target can be in.
        let (xrcd, cqn) = request.xrc.unwrap_or((self.features.xrcds.reserved - 1, 0));
        Ok(SrqContext {
            log_size: request.layout.log_count(),
            log_stride: request.layout.log_stride(),
            srqn,
            xrcd: xrcd.try_into()?,
            cqn,
            ring: memory.ring,
            pd: request.pd,
            record: memory.record,
            ..Default::default()
        })
    }

    fn srq_limit(&self, srqn: u32) -> Result<u16> {
        let reply = PhantomData::<SrqContext>;
        Ok(self.hca.engine.run(&QuerySrq { srqn, reply })?.limit)
    }
}
