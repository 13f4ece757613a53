// SPDX-License-Identifier: GPL-2.0

//! The verbs on completion queues (CQs).

use super::{reply_number, DeviceVerbs, IbDevice, User, UserQueue, Verbs};
use crate::{
    ib::{
        completion::{log_cq_size, PolledCqe},
        datapath::Poller,
        flush::{Flushable, Flusher},
    },
    icm::{cq, CqOps, CqRequest},
    prelude::*,
    queue::{Entry, Ring},
    util::Listed,
};

use rdma::{
    cq::{Completion, CompletionQueues, Completions, CqInit},
    event::CqHandle,
};

/// The part of a family that takes processes' CQs, and reads CQEs.
pub(crate) trait CqVerbs: CqOps + DeviceVerbs {
    const HAS_CQ_MODERATION: bool;
    const HAS_ROCE: bool = false;

    /// Takes the memory that a process offers for a CQ of `size` bytes.
    fn user_cq(
        &self,
        user: &User<'_, Self>,
        size: u64,
    ) -> Result<(Self::CqMemory, UserQueue<Self>)>;

    /// Takes the ring of `size` bytes that a process offers in place of that in `old`.
    fn resized_cq(
        &self,
        user: &User<'_, Self>,
        old: &Self::CqMemory,
        size: u64,
    ) -> Result<(Self::CqMemory, Self::UserRing)>;

    fn parse_cqe(cqe: &Entry) -> PolledCqe;

    /// What the CQE of a successful send says.
    fn sent(cqe: &Entry) -> Completion;

    /// The same for a receive.
    fn received(cqe: &Entry) -> Completion;

    /// Puts the sender in the `completion` of a receive on a RoCE port.
    fn add_ethernet_source(_cqe: &Entry, _completion: rdma::cq::Entry<'_>) {}

    /// If an error `cqe` stands for the next WQE too, makes it that one's and returns true. Its own
    /// WQE lies at `offset` in `queue`.
    fn flush_next_wqe(_cqe: &mut Entry, _queue: &Buffer, _offset: usize) -> Result<bool> {
        Ok(false)
    }
}

struct UserCq<F: Verbs> {
    queue: UserQueue<F>,
    memory: F::CqMemory,
    log_size: u8,
}

struct KernelCq<F: Verbs> {
    // In teardown order.
    _flushed: Listed<dyn Flushable>,
    _mapping: F::Mapping,
    poller: Arc<Poller<F>>,
}

enum Backing<F: Verbs> {
    User(Pin<KBox<Mutex<UserCq<F>>>>),
    Kernel(KBox<KernelCq<F>>),
}

impl<F: Verbs> Backing<F> {
    fn user(hw: &F, user: &User<'_, F>, log_size: u8) -> Result<(F::CqMemory, Self)> {
        let (memory, queue) = hw.user_cq(user, (hw.cqe_stride() as u64) << log_size)?;
        let cq = UserCq {
            queue,
            memory,
            log_size,
        };
        let cq = KBox::pin_init(new_mutex!(cq), GFP_KERNEL)?;
        Ok((memory, Self::User(cq)))
    }

    fn kernel(
        hw: &F,
        flusher: &Flusher,
        cqn: u32,
        log_size: u8,
        handle: &Arc<CqHandle>,
    ) -> Result<(F::CqMemory, Self)> {
        let ring = Ring::new(1 << log_size, hw.cqe_stride(), |size| hw.hca().buffer(size))?;
        let (memory, mapping, records) = hw.map_cq(cqn, &ring.memory)?;
        let poller = Poller::new(cqn, ring, records, handle.clone())?;
        let cq = KernelCq {
            _flushed: flusher.list(cqn, poller.clone())?,
            _mapping: mapping,
            poller,
        };
        Ok((memory, Self::Kernel(KBox::new(cq, GFP_KERNEL)?)))
    }
}

pub(crate) struct Cq<F: Verbs>(cq::Cq<Backing<F>>);

impl<F: Verbs> Cq<F> {
    pub(super) fn cqn(&self) -> u32 {
        self.0.cqn()
    }

    /// It fails for a process's CQ.
    #[inline(always)]
    pub(super) fn poller(&self) -> Result<&Arc<Poller<F>>> {
        match &self.0.backing {
            Backing::Kernel(cq) => Ok(&cq.poller),
            Backing::User(_) => Err(EINVAL),
        }
    }
}

impl<F: Verbs> CompletionQueues for IbDevice<F> {
    type Cq = Cq<F>;

    fn create_cq(&self, init: CqInit, user: Option<User<'_, F>>) -> Result<(Cq<F>, u32)> {
        let (hw, log_size) = (
            &*self.hw,
            log_cq_size(self.hw.hca().limits.max_cqes, init.entries)?,
        );
        if init.ignores_overrun {
            return Err(EOPNOTSUPP);
        }
        let request = CqRequest {
            log_size,
            vector: init.vector as usize,
            timestamps: init.timestamps,
        };
        let back = |cqn| match &user {
            Some(user) => Backing::user(hw, user, log_size),
            None => Backing::kernel(hw, &self.events.flusher, cqn, log_size, &init.handle),
        };
        let cq = cq::Cq::new(hw, &self.owners, request, init.handle.clone(), back)?;
        user.map_or(Ok(()), |user| reply_number(user.data, cq.cqn()))?;
        Ok((Cq(cq), (1 << log_size) - 1))
    }

    fn resize_cq(&self, cq: &Cq<F>, entries: u32, user: User<'_, F>) -> Result<u32> {
        let (hw, log_size) = (
            &*self.hw,
            log_cq_size(self.hw.hca().limits.max_cqes, entries)?,
        );
        let Backing::User(backing) = &cq.0.backing else {
            return Err(EINVAL);
        };
        let old = &mut *backing.lock();
        if log_size != old.log_size {
            let size = (hw.cqe_stride() as u64) << log_size;
            let (memory, ring) = hw.resized_cq(&user, &old.memory, size)?;
            hw.resize_cq(cq.cqn(), log_size, &memory)?;
            (old.queue.ring, old.memory, old.log_size) = (ring, memory, log_size);
        }
        Ok((1 << log_size) - 1)
    }

    fn moderate_cq(&self, cq: &Cq<F>, count: u16, period: u16) -> Result {
        self.hw.moderate_cq(cq.cqn(), count, period)
    }

    #[inline(always)]
    fn poll_cq(&self, cq: &Cq<F>, out: &mut Completions<'_>) -> Result {
        cq.poller()?.poll(&self.hw, out);
        Ok(())
    }

    #[inline(always)]
    fn arm_cq(&self, cq: &Cq<F>, solicited_only: bool) -> Result {
        cq.poller()?.arm(&self.hw, self, solicited_only)
    }
}
