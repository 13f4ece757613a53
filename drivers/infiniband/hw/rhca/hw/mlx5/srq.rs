// SPDX-License-Identifier: GPL-2.0

//! mlx5's shared receive queues (SRQs). A plain one is an RMP, and one for XRC is another kind of object.

use super::{
    commands::{inline, ArmXrcSrq, QueryRmp, QueryXrcSrq},
    Kind, Mlx5, Object, PageList,
};
use crate::{
    prelude::*,
    queue::{Owners, QueueOwner, WqLayout},
    util::Listed,
};
use prm::mlx5::{self as hw, Opcode, QueueState, RmpParameters, WorkQueue};

/// What a new SRQ must be.
pub(crate) struct SrqRequest {
    pub(crate) pd: u32,
    pub(crate) layout: WqLayout,
    /// For XRC: its domain and its CQ.
    pub(crate) xrc: Option<(u32, u32)>,
    /// What its CQEs carry, for XRC.
    pub(crate) user_index: u32,
    /// Its WQEs are signed.
    pub(crate) wq_signature: bool,
    /// The DMA address of its doorbell record.
    pub(crate) record: u64,
}

/// An SRQ that the card has. Its memory must outlive it.
pub(crate) struct Srq {
    // In teardown order.
    _listed: Listed<dyn QueueOwner>,
    object: Object,
}

fn ready_rmp(wq: WorkQueue) -> RmpParameters {
    RmpParameters {
        state: QueueState::READY,
        wq,
        ..Default::default()
    }
}

impl Srq {
    pub(crate) fn new(
        hw: &Mlx5,
        owners: &Owners,
        request: &SrqRequest,
        pages: &PageList,
        owner: Arc<dyn QueueOwner>,
    ) -> Result<Self> {
        let SrqRequest {
            pd,
            layout,
            wq_signature,
            record,
            ..
        } = *request;
        let (log_size, log_page_size) = (layout.log_count(), pages.log_size);
        let object = if let Some((xrcd, cqn)) = request.xrc {
            let context = hw::XrcSrqContext {
                log_size,
                wq_signature,
                log_stride: layout.log_stride(),
                xrcd,
                cqn,
                log_page_size,
                user_index: request.user_index,
                page_offset: pages.offset,
                pd,
                record,
                ..Default::default()
            };
            hw.objects.create(Kind::XrcSrq, &context, pages)?
        } else {
            let wq = WorkQueue {
                kind: hw::WQ_LINKED_LIST,
                page_offset: pages.offset,
                wq_signature,
                pd,
                record,
                log_stride: layout.shift.try_into()?,
                log_page_size,
                log_size,
                ..Default::default()
            };
            hw.objects.create(Kind::Rmp, &ready_rmp(wq), pages)?
        };
        Ok(Self {
            _listed: owners.srqs.list(object.number, owner)?,
            object,
        })
    }

    pub(crate) fn srqn(&self) -> u32 {
        self.object.number
    }

    pub(crate) fn is_xrc(&self) -> bool {
        self.object.kind == Kind::XrcSrq
    }

    /// Asks for an event when fewer than `limit` WQEs are left.
    pub(crate) fn arm(&self, limit: u16) -> Result {
        let number = self.srqn();
        if self.is_xrc() {
            return self
                .object
                .engine()
                .run(&ArmXrcSrq { number, limit })
                .map(drop);
        }
        let context = RmpParameters {
            set_limit: true,
            ..ready_rmp(WorkQueue {
                limit,
                ..Default::default()
            })
        };
        let state = QueueState::READY;
        let arguments = inline(&hw::ModifyQueue { state, number })?;
        self.object.modify(Opcode::MODIFY_RMP, arguments, &context)
    }

    /// The limit that is in force.
    pub(crate) fn limit(&self) -> Result<u16> {
        let (engine, number) = (self.object.engine(), self.srqn());
        match self.is_xrc() {
            true => Ok(engine.run(&QueryXrcSrq { number })?.limit),
            false => Ok(engine.run(&QueryRmp { number })?.wq.limit),
        }
    }
}
