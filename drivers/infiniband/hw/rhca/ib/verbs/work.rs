// SPDX-License-Identifier: GPL-2.0

//! The two work queues of a kernel QP: posting to them, and retiring their WQEs. Only making and
//! dropping them may sleep.

use super::{
    gsi::SpecialQp, send::data_segments, srq::SharedQueue, IbDevice, MadHeaders, Ports,
    SendRequest, Verbs,
};
use crate::{
    ib::{completion::PolledCqe, flush::Flusher, qp_state::QpSetup},
    prelude::*,
    queue::{in_batches, Doorbells, Outstanding, RecvQueue, SendQueue},
};
use rdma::{
    event::QpHandle,
    qp_attr::{QpAttr, QpType},
    wr::{RecvList, SendList},
};

#[pin_data]
pub(super) struct WorkQueues<F: Verbs> {
    #[pin]
    send_lock: SpinLockIrq<SpecialQp>,
    #[pin]
    recv_lock: SpinLockIrq<()>,
    sends: Outstanding,
    receives: Outstanding,
    sq: F::Sq,
    rq: F::Rq,
    srq: Option<Arc<SharedQueue<F::SrqQueue>>>,
    pub(super) memory: Arc<Buffer>,
    pub(super) handle: Arc<QpHandle>,
    pub(super) setup: QpSetup,
    /// Its owner has asked for the error state.
    pub(super) in_error: Atomic<bool>,
}

impl<F: Verbs> WorkQueues<F> {
    pub(super) fn new(
        setup: &QpSetup,
        (memory, sq, rq): (Arc<Buffer>, F::Sq, F::Rq),
        srq: Option<Arc<SharedQueue<F::SrqQueue>>>,
        handle: Arc<QpHandle>,
    ) -> Result<Arc<Self>> {
        let init = try_pin_init!(Self {
            send_lock <- new_spinlock_irq!(SpecialQp::default()),
            recv_lock <- new_spinlock_irq!(()),
            sends: Outstanding::new(setup.layout.send)?,
            receives: Outstanding::new(setup.layout.recv)?,
            sq,
            rq,
            srq,
            memory,
            handle,
            setup: *setup,
            in_error: Atomic::new(false),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Empties both queues, which the card does not have now.
    pub(super) fn clear(&self) -> Result {
        {
            let (_send, _recv) = (self.send_lock.lock(), self.recv_lock.lock());
            self.sends.clear();
            self.receives.clear();
        }
        self.in_error.store(false, Relaxed);
        self.handle.forget_last_wqe();
        self.sq.clear()?;
        self.rq.clear()
    }

    /// Notes the attributes that QP0 or QP1 puts in its headers.
    pub(super) fn update_special(&self, attr: &QpAttr) {
        self.send_lock.lock().update(attr);
    }

    /// The headers of a `request` on QP0 or QP1.
    ///
    /// On a stopped card, which sends are refused decides how long clients wait. The MAD layer waits
    /// for the answer to a request even if that was flushed, and sends it again until a post fails. The
    /// CM tells its user that a connection has ended only if the first post of the DREQ succeeds, and
    /// NFS waits for that. So QP1 takes one send for each address handle: the CM makes a handle for each
    /// message, and all queries of the SA share one.
    fn mad_headers(
        &self,
        ports: &Ports<F>,
        special: &mut SpecialQp,
        request: &SendRequest<'_, F>,
        list: &SendList<'_, IbDevice<F>>,
    ) -> Result<MadHeaders> {
        let to = request.destination.as_ref().ok_or(EINVAL)?;
        let (port, is_qp1) = (self.setup.special_port, self.setup.kind == QpType::Gsi);
        let is_first = !to.ah.has_had_mad.xchg(true, Relaxed);
        if ports.hw.hca().state().is_stopped() && !(is_qp1 && is_first) {
            return Err(EIO);
        }
        let vl = F::gsi_vl(&ports.get(port)?.state, to.ah.attr.sl);
        let (vl, pkey_index) = match is_qp1 {
            true => (Some(vl), to.pkey_index),
            false => (None, special.pkey_index),
        };
        special.headers(request, to, vl, list.pkey(port, pkey_index)?)
    }

    pub(super) fn post_send(
        &self,
        ports: &Ports<F>,
        flusher: &Flusher,
        requests: &mut SendList<'_, IbDevice<F>>,
    ) -> Result {
        let special = &mut *self.send_lock.lock();
        let post = |starts_batch| {
            let Some(request) = requests.next().transpose()? else {
                return Ok(None);
            };
            let counter = self.sends.next(request.sges.len())?;
            let headers;
            let mad = match self.setup.kind.is_special() {
                true => {
                    headers = self.mad_headers(ports, special, &request, requests)?;
                    Some(&headers)
                }
                false => None,
            };
            let wqe = F::write_wqe(&self.sq, counter, &request, mad, self.setup.signal_all)?;
            self.sends.add(counter, request.id)?;
            self.sq.publish(counter, &wqe, starts_batch)?;
            Ok(Some((counter, wqe)))
        };
        in_batches(post, |batch| {
            flusher.ring_doorbell(|| self.sq.ring_doorbell(&ports.hw.hca().doorbells, batch))
        })
    }

    pub(super) fn post_recv(
        &self,
        doorbells: &Doorbells,
        flusher: &Flusher,
        requests: &mut RecvList<'_>,
    ) -> Result {
        let _guard = self.recv_lock.lock();
        let post = |_| {
            let Some(request) = requests.next().transpose()? else {
                return Ok(None);
            };
            let counter = self.receives.next(request.sges.len())?;
            let list = data_segments(request.sges);
            let size = self.rq.wqes().scatter(counter, list)?;
            self.receives.add(counter, request.id)?;
            self.rq.publish(counter.wrapping_sub(1), counter, size)?;
            Ok(Some((counter, size)))
        };
        in_batches(post, |batch| {
            let total = batch.start.wrapping_add(batch.count.into());
            flusher.ring_doorbell(|| self.rq.ring_doorbell(doorbells, batch, total))
        })
    }

    /// Retires the WQE that a CQE names. Returns its id, and unless it was in an SRQ its offset.
    #[inline(always)]
    pub(super) fn retire(&self, cqe: &PolledCqe) -> Option<(u64, Option<usize>)> {
        let (id, offset) = match (cqe.is_send, &self.srq) {
            (true, _) => self.sends.retire(Some(self.sq.index_of(cqe.wqe)))?,
            (false, None) => self.receives.retire(self.rq.index_of(cqe.wqe))?,
            (false, Some(srq)) => return Some((srq.retire(cqe.wqe)?, None)),
        };
        Some((id, Some(offset)))
    }

    /// Drops a CQE that will not be polled. An SRQ must get its WQE back.
    pub(super) fn discard(&self, cqe: &PolledCqe) {
        if let (false, Some(srq)) = (cqe.is_send, &self.srq) {
            srq.retire(cqe.wqe);
        }
    }

    /// Whether its owner has yet to hear that it takes no more from its SRQ.
    pub(super) fn awaits_last_wqe(&self) -> bool {
        self.srq.is_some() && self.in_error.load(Relaxed) && !self.handle.had_last_wqe()
    }

    /// The queues that are flushed to `cqn` on a quiet card, and whether each is the send queue.
    ///
    /// As after any failed send, a datagram QP keeps its receives until it is in the error
    /// state. IPoIB collects its last sends only while it waits for receives.
    fn flushed_to(&self, cqn: u32) -> impl Iterator<Item = (&Outstanding, bool)> {
        let keeps_receives = self.setup.kind.is_datagram() && !self.in_error.load(Relaxed);
        let sends = (self.setup.send_cqn == cqn).then_some((&self.sends, true));
        let receives =
            (self.setup.recv_cqn == cqn && !keeps_receives).then_some((&self.receives, false));
        [sends, receives].into_iter().flatten()
    }

    /// Gives up on the oldest request that would complete on `cqn`. Returns its id, and whether it is
    /// a send.
    pub(super) fn abandon(&self, cqn: u32) -> Option<(u64, bool)> {
        self.flushed_to(cqn)
            .find_map(|(queue, is_send)| Some((queue.retire(None)?.0, is_send)))
    }

    /// Whether [`Self::abandon`] would find a request.
    pub(super) fn can_abandon(&self, cqn: u32) -> bool {
        self.flushed_to(cqn).any(|(queue, _)| !queue.is_empty())
    }
}
