// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use super::{
    poll::{Poller, Reaped},
    reply_number, Verbs,
};
use crate::{
    cmd::{commands::Hw2SwCq, Loan},
    context::User,
    flush::Flushable,
    hca::Hca,
    icm::Number,
    queue::{Backing, Mapping},
    registry::Listed,
    ring::{Entry, Ring},
};
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};
use prm::infinihost::RecordType;
use rdma::{
    cq::{CompletionQueues, Completions, CqInit},
    event::CqHandle,
};

/// A new completion queue.
pub(crate) struct CqSetup<'a> {
    pub(crate) cqn: u32,
    pub(crate) log_size: u8,
    pub(crate) eqn: u8,
    pub(crate) error_eqn: u8,
    pub(crate) timestamps: bool,
    pub(crate) backing: &'a Backing,
}

/// The part of a family that runs completion queues.
pub(crate) trait CqHal {
    /// The size of a slot in a completion queue.
    fn cqe_stride(&self) -> usize;

    /// Takes the memory that a process offers for a ring of `size` bytes.
    fn user_cq(&self, user: &User<'_>, size: u64) -> Result<Backing>;

    fn give_cq(&self, hca: &Hca, setup: &CqSetup<'_>) -> Result<Loan<Hw2SwCq>>;

    /// Moves a queue from `old` to the ring that a process offers, and gives that ring.
    fn resize_cq(
        &self,
        hca: &Hca,
        user: &User<'_>,
        cqn: u32,
        log_size: u8,
        old: &Mapping,
    ) -> Result<Mapping>;

    fn moderate_cq(&self, _hca: &Hca, _cqn: u32, _count: u16, _period: u16) -> Result {
        Err(EOPNOTSUPP)
    }

    fn parse_cqe(&self, entry: &Entry) -> Reaped;

    /// If a failed `entry` stands for the request after its own too, makes it that request's and
    /// returns true. `link` is the start of its own request.
    fn flush_next(&self, _entry: &mut Entry, _link: &[u8; 8]) -> bool {
        false
    }

    /// Tells the card that `freed` more entries have been read, up to `consumer`.
    fn update_cq(&self, hca: &Hca, cq: &Poller, consumer: u32, freed: u32) -> Result;

    /// Asks for the event after `sequence` earlier ones, for completions from `consumer` on.
    fn arm_cq(
        &self,
        hca: &Hca,
        cq: &Poller,
        consumer: u32,
        sequence: u8,
        solicited_only: bool,
    ) -> Result;
}

#[pin_data]
pub(crate) struct Cq {
    // In teardown order.
    _loan: Loan<Hw2SwCq>,
    _listed: Listed<CqHandle>,
    _flushed: Option<Listed<dyn Flushable>>,
    /// With log2 of the ring's size.
    #[pin]
    backing: Mutex<(Backing, u8)>,
    /// There for a kernel queue.
    pub(super) poller: Option<Arc<Poller>>,
    pub(super) number: Number,
}

impl Verbs {
    /// Log2 of the size of a ring for `entries`. One slot always stays empty.
    fn ring_order(&self, entries: u32) -> Result<u8> {
        match entries {
            1.. if entries <= self.hca.limits.max_cqes => {
                Ok((entries + 1).next_power_of_two().trailing_zeros() as u8)
            }
            _ => Err(EINVAL),
        }
    }
}

impl CompletionQueues for Verbs {
    type Cq = Pin<KBox<Cq>>;

    fn create_cq(&self, init: CqInit, user: Option<User<'_>>) -> Result<(Self::Cq, u32)> {
        let (hca, log_size) = (&self.hca, self.ring_order(init.entries)?);
        let eqn = *self
            .eqs
            .completion
            .get(init.vector as usize)
            .ok_or(EINVAL)?;
        let (number, stride) = (hca.pools.cqs.alloc()?, hca.family.cqe_stride());
        let cqn = number.value;

        let (backing, poller) = match &user {
            Some(user) => (hca.family.user_cq(user, (stride as u64) << log_size)?, None),
            None => {
                let ring = Ring::new(hca, 1 << log_size, stride)?;
                let records = [
                    hca.records.alloc(RecordType::CQ_SET_CI, cqn)?,
                    hca.records.alloc(RecordType::CQ_ARM, cqn)?,
                ];
                let mapping = Mapping::kernel(hca, &hca.pd, &ring.memory)?;
                let poller = Poller::new(cqn, ring, &records, init.handle.clone())?;
                (
                    Backing {
                        mapping,
                        records,
                        uar: hca.uar.value,
                    },
                    Some(poller),
                )
            }
        };
        let listed = hca.card.listeners.cqs.list(cqn, init.handle)?;
        let flushed = poller
            .clone()
            .map(|poller| hca.card.flusher.list(cqn, poller))
            .transpose()?;
        let memory = KBox::new_uninit(GFP_KERNEL)?;
        let setup = CqSetup {
            cqn,
            log_size,
            eqn,
            error_eqn: self.eqs.control,
            timestamps: init.timestamps,
            backing: &backing,
        };
        let loan = hca.family.give_cq(hca, &setup)?;

        let cq = pin_init!(Cq {
            _loan: loan,
            _listed: listed,
            _flushed: flushed,
            backing <- new_mutex!((backing, log_size)),
            poller,
            number,
        });
        let Ok(cq) = memory.write_pin_init(cq);
        user.map_or(Ok(()), |user| reply_number(user.data, cqn))?;
        Ok((cq, (1 << log_size) - 1))
    }

    fn resize_cq(&self, cq: &Self::Cq, entries: u32, user: User<'_>) -> Result<u32> {
        let log_size = self.ring_order(entries)?;
        let (backing, current) = &mut *cq.backing.lock();
        if cq.poller.is_some() {
            return Err(EINVAL);
        }
        if log_size != *current {
            backing.mapping = self.hca.family.resize_cq(
                &self.hca,
                &user,
                cq.number.value,
                log_size,
                &backing.mapping,
            )?;
            *current = log_size;
        }
        Ok((1 << log_size) - 1)
    }

    fn moderate_cq(&self, cq: &Self::Cq, count: u16, period: u16) -> Result {
        self.hca
            .family
            .moderate_cq(&self.hca, cq.number.value, count, period)
    }

    fn poll_cq(&self, cq: &Self::Cq, out: &mut Completions<'_>) -> Result {
        cq.poller.as_ref().ok_or(EINVAL)?.poll(&self.hca, out)
    }

    fn arm_cq(&self, cq: &Self::Cq, solicited_only: bool) -> Result {
        cq.poller
            .as_ref()
            .ok_or(EINVAL)?
            .arm(&self.hca, solicited_only)
    }
}
