// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues and XRC domains.

use super::{
    cq::Cq,
    recv::{Receives, SharedQueue},
    reply_number,
    work::Shape,
    Verbs,
};
use crate::{
    cmd::{
        commands::{ArmSrq, Hw2SwSrq},
        Loan,
    },
    context::User,
    hca::Hca,
    icm::Number,
    queue::{Backing, Mapping},
    registry::Listed,
};
use kernel::{prelude::*, sync::Arc};
use kext::dma::Buffer;
use prm::{checked::Format, infinihost::RecordType};
use rdma::{
    cq::{CompletionQueues, CqInit},
    event::{CqHandle, SrqHandle},
    mr::Memory,
    srq::{SharedQueues, SrqAttr, SrqInit},
    wr::RecvList,
};

/// A new shared receive queue.
pub(crate) struct SrqSetup<'a> {
    pub(crate) srqn: u32,
    pub(crate) pd: u32,
    pub(crate) eqn: u8,
    pub(crate) shape: Shape,
    /// The numbers of its XRC domain and of its completion queue.
    pub(crate) xrc: Option<(u32, u32)>,
    pub(crate) backing: &'a Backing,
}

/// The part of a family that runs shared receive queues.
pub(crate) trait SrqHal {
    /// Takes the memory that a process offers for a queue of `size` bytes in domain `pd`.
    fn user_srq(&self, user: &User<'_>, pd: u32, size: u64) -> Result<Backing>;

    fn give_srq(&self, hca: &Hca, setup: &SrqSetup<'_>) -> Result<Loan<Hw2SwSrq>>;

    /// The limit that the queue is armed with.
    fn srq_limit(&self, hca: &Hca, srqn: u32) -> Result<u16>;
}

pub(crate) struct Srq {
    // In teardown order.
    _loan: Loan<Hw2SwSrq>,
    _listed: Listed<SrqHandle>,
    _backing: Backing,
    /// There for a kernel queue.
    pub(super) queue: Option<Arc<SharedQueue>>,
    pub(super) number: Number,
    attr: SrqAttr,
}

/// An XRC domain. Its targets have no domain or completion queue of their own, yet the card wants
/// both.
pub(crate) struct Xrcd {
    pub(super) cq: Pin<KBox<Cq>>,
    pub(super) pd: Arc<Number>,
    pub(super) number: Number,
}

/// The queue as the user-space providers lay it out. One descriptor always stays free.
fn shape(hca: &Hca, max_wr: u32, max_sge: u32, is_user: bool) -> Result<Shape> {
    if max_wr > hca.limits.max_srq_wr || max_sge > hca.limits.max_srq_sge {
        return Err(EINVAL);
    }
    let format = hca.card.format();
    let count = if format == Format::Tavor && is_user {
        max_wr + 1
    } else {
        (max_wr + 1).next_power_of_two()
    };
    let smallest = if format == Format::ConnectX { 32 } else { 64 };
    let shift = (16 + max_sge * 16)
        .max(smallest)
        .next_power_of_two()
        .trailing_zeros();
    Ok(Shape {
        count,
        shift,
        offset: 0,
        max_wr: count - 1,
        max_sge,
    })
}

impl SharedQueues for Verbs {
    type Srq = Srq;
    type Xrcd = Xrcd;

    fn alloc_xrcd(&self) -> Result<Xrcd> {
        let init = CqInit {
            entries: 1,
            vector: 0,
            timestamps: false,
            handle: CqHandle::new()?,
        };
        Ok(Xrcd {
            cq: self.create_cq(init, None)?.0,
            pd: self.alloc_pd(None)?,
            number: self.hca.pools.xrcds.alloc()?,
        })
    }

    fn create_srq(
        &self,
        init: SrqInit<'_, Self>,
        user: Option<User<'_>>,
    ) -> Result<(Srq, u32, SrqAttr)> {
        let hca = &self.hca;
        let shape = shape(hca, init.max_wr, init.max_sge, user.is_some())?;
        let number = hca.pools.srqs.alloc()?;
        let (srqn, pd) = (number.value, init.pd.value);

        let (backing, queue) = match &user {
            Some(user) => (hca.family.user_srq(user, pd, shape.size().into())?, None),
            None => {
                let memory = Arc::new(
                    Buffer::new(&hca.card.function, shape.size() as usize)?,
                    GFP_KERNEL,
                )?;
                let (mapping, record) = (
                    Mapping::kernel(hca, init.pd, &memory)?,
                    hca.records.alloc(RecordType::SRQ, srqn)?,
                );
                let queue = SharedQueue::new(
                    hca,
                    Receives {
                        number: srqn,
                        shared: true,
                        memory,
                        shape,
                        record: record.writer(),
                    },
                )?;
                (
                    Backing {
                        mapping,
                        records: [record, Default::default()],
                        uar: hca.uar.value,
                    },
                    Some(queue),
                )
            }
        };
        let listed = hca.card.listeners.srqs.list(srqn, init.handle)?;
        let xrc = init
            .xrc
            .map(|(xrcd, cq)| (xrcd.number.value, cq.number.value));
        let loan = hca.family.give_srq(
            hca,
            &SrqSetup {
                srqn,
                pd,
                eqn: self.eqs.control,
                shape,
                xrc,
                backing: &backing,
            },
        )?;

        let attr = SrqAttr {
            max_wr: shape.max_wr,
            max_sge: shape.max_sge,
            srq_limit: 0,
        };
        let srq = Srq {
            _loan: loan,
            _listed: listed,
            _backing: backing,
            queue,
            number,
            attr,
        };
        user.map_or(Ok(()), |user| reply_number(user.data, srqn))?;
        Ok((srq, srqn, attr))
    }

    fn arm_srq(&self, srq: &Srq, limit: u32) -> Result {
        if limit > srq.attr.max_wr.min(u16::MAX.into()) {
            return Err(EINVAL);
        }
        self.hca
            .card
            .run(&ArmSrq {
                srqn: srq.number.value,
                limit,
            })
            .map(drop)
    }

    fn query_srq(&self, srq: &Srq) -> Result<SrqAttr> {
        Ok(SrqAttr {
            srq_limit: self
                .hca
                .family
                .srq_limit(&self.hca, srq.number.value)?
                .into(),
            ..srq.attr
        })
    }

    fn post_srq_recv(&self, srq: &Srq, requests: &mut RecvList<'_>) -> Result {
        srq.queue.as_ref().ok_or(EINVAL)?.post(&self.hca, requests)
    }
}
