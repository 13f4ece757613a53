// SPDX-License-Identifier: GPL-2.0

//! mlx5's queue pairs (QPs), and the SQs that stand for them on an Ethernet port.

use super::{
    commands::{inline, Numbered, QueryQp, QuerySq},
    Kind, Mlx5, Object, PageList,
};
use crate::{
    cmd::Failure,
    prelude::*,
    queue::{Owners, QueueOwner},
    util::Listed,
};
use prm::mlx5::{self as hw, Opcode, QpContext, QpOptions, QpParameters, QueueState, QueueType};

/// The bits of a QPN.
const QPN_BITS: u32 = 24;

/// Where a queue's owner is listed. Each type of queue has its own numbers.
pub(super) fn event_key(queue: QueueType, number: u32) -> u32 {
    (u32::from(queue.0) << QPN_BITS) | number
}

/// A QP or an SQ that the card has. Its memory must outlive it.
pub(crate) struct Qp {
    // In teardown order.
    _listed: Listed<dyn QueueOwner>,
    object: Object,
    /// What an SQ sends through.
    _tis: Option<Object>,
}

impl Qp {
    /// Makes a QP in `pages`. It is in reset.
    pub(crate) fn new(
        hw: &Mlx5,
        owners: &Owners,
        context: &QpContext,
        pages: &PageList,
        owner: Arc<dyn QueueOwner>,
    ) -> Result<Self> {
        let parameters = QpParameters {
            options: QpOptions::default(),
            context: QpContext {
                page_offset: pages.offset,
                log_page_size: pages.log_size,
                ..*context
            },
        };
        let object = hw.objects.create(Kind::Qp, &parameters, pages)?;
        Ok(Self {
            _listed: owners
                .qps
                .list(event_key(QueueType::QP, object.number), owner)?,
            object,
            _tis: None,
        })
    }

    /// Makes an SQ in a transport `domain`, with the send queue that `context` describes.
    pub(crate) fn new_sq(
        hw: &Mlx5,
        owners: &Owners,
        (context, domain): (&QpContext, &Object),
        pages: &PageList,
        owner: Arc<dyn QueueOwner>,
    ) -> Result<Self> {
        let tis = hw::TisParameters {
            transport_domain: domain.number,
            ..Default::default()
        };
        let tis = hw.objects.create(Kind::Tis, &tis, &PageList::default())?;
        let parameters = hw::SqParameters {
            flush_in_error: true,
            state: QueueState::RESET,
            allow_swp: hw.caps.ethernet.swp,
            user_index: context.user_index,
            cqn: context.send_cqn,
            tis_count: 1,
            tisn: tis.number,
            wq: hw::WorkQueue {
                kind: hw::WQ_CYCLIC,
                pd: context.pd,
                uar: context.uar,
                record: context.record,
                log_stride: hw::LOG_BLOCK_SIZE as u8,
                log_page_size: pages.log_size,
                log_size: context.log_sq_size,
                page_offset: pages.offset,
                ..Default::default()
            },
            ..Default::default()
        };
        let object = hw.objects.create(Kind::Sq, &parameters, pages)?;
        Ok(Self {
            _listed: owners
                .qps
                .list(event_key(QueueType::SQ, object.number), owner)?,
            object,
            _tis: Some(tis),
        })
    }

    pub(crate) fn qpn(&self) -> u32 {
        self.object.number
    }

    /// Runs a transition of a QP, other than that to reset.
    pub(crate) fn modify(&self, opcode: Opcode, parameters: &QpParameters) -> Result {
        let (engine, number) = (self.object.engine(), self.qpn());
        match opcode {
            Opcode::TO_ERR_QP => engine.run(&Numbered { opcode, number }).map(drop),
            _ => self
                .object
                .modify(opcode, self.object.arguments()?, parameters),
        }
    }

    /// Takes a QP to reset. That succeeds on a stopped card.
    pub(crate) fn reset(&self) -> Result<(), Failure> {
        self.object.retract(Opcode::TO_RST_QP)
    }

    pub(crate) fn query(&self) -> Result<QpContext> {
        let number = self.qpn();
        Ok(QpParameters::decode(&self.object.engine().run(&QueryQp { number })?.0).context)
    }

    /// Takes an SQ to the state `to`.
    pub(crate) fn move_sq(&self, to: QueueState) -> Result {
        // The command names the present state, and a send that fails changes that.
        let number = self.qpn();
        let state = self.object.engine().run(&QuerySq { number })?.state;
        if state == to {
            return Ok(());
        }
        let parameters = hw::SqParameters {
            state: to,
            ..Default::default()
        };
        let arguments = inline(&hw::ModifyQueue { state, number })?;
        self.object
            .modify(Opcode::MODIFY_SQ, arguments, &parameters)
    }

    /// Makes a QP a member of the multicast group `gid`.
    pub(crate) fn attach(&self, gid: [u8; 16]) -> Result {
        let group = hw::MulticastGroup { gid };
        self.object
            .modify(Opcode::ATTACH_TO_MCG, self.object.arguments()?, &group)
    }

    /// Undoes [`Self::attach`]. That succeeds on a stopped card.
    pub(crate) fn detach(&self, gid: [u8; 16]) -> Result {
        let group = hw::MulticastGroup { gid };
        match self
            .object
            .modify(Opcode::DETACH_FROM_MCG, self.object.arguments()?, &group)
        {
            Err(_) if self.object.engine().state.is_stopped() => Ok(()),
            result => result,
        }
    }
}
