// SPDX-License-Identifier: GPL-2.0

//! InfiniHost's SRQs.

use super::{
    queue::{Mapping, RecordMode},
    wqe::Rq,
    Mode, Mthca, QueueMemory,
};
use crate::{
    icm::{commands::QuerySrq, IcmFamily, Number, SrqOps, SrqRequest},
    prelude::*,
    queue::WqLayout,
};
use core::marker::PhantomData;
use prm::infinihost::RecordType;

/// The part of a mode that knows its SRQ context.
pub(crate) trait SrqMode: RecordMode {
    type SrqContext: Layout;

    fn srq_context(
        srqn: u32,
        request: SrqRequest,
        eqn: u8,
        memory: &QueueMemory<Self::RecordIndex>,
    ) -> Self::SrqContext;

    fn srq_limit(context: &Self::SrqContext) -> u16;
}

impl<M: Mode> SrqOps for Mthca<M> {
    type SrqMemory = QueueMemory<M::RecordIndex>;
    type SrqQueue = Rq<M>;

    fn kernel_srq(
        &self,
        srqn: u32,
        pd: &Arc<Number>,
        layout: WqLayout,
    ) -> Result<(Self::SrqMemory, Mapping, Rq<M>)> {
        let buffer = self.hca.queue_buffer(layout.size())?;
        let mapping = self.map_queue(pd, &buffer)?;
        let (index, record) = self.mode.record(&self.hca, RecordType::SRQ, srqn)?;
        let queue = Rq::new(srqn, true, &buffer, layout, record)?;
        Ok((self.queue_memory(&mapping, index), mapping, queue))
    }

    fn srq_context(
        &self,
        srqn: u32,
        request: SrqRequest,
        eqn: u8,
        memory: &Self::SrqMemory,
    ) -> Result<impl Layout> {
        Ok(M::srq_context(srqn, request, eqn, memory))
    }

    fn srq_limit(&self, srqn: u32) -> Result<u16> {
        let reply = PhantomData::<M::SrqContext>;
        let context = self.hca.engine.run(&QuerySrq { srqn, reply })?;
        Ok(M::srq_limit(&context))
    }
}
