// SPDX-License-Identifier: GPL-2.0

//! The verbs on queue pairs (QPs): creating, modifying, querying and destroying them.

use super::{send, DeviceVerbs, IbDevice, PortVerbs, User, UserQueue, Verbs};
use crate::{
    cmd::Loan,
    ib::{
        datapath::{Attachments, WorkQueues},
        flush::Flusher,
        ports::Ports,
        qp_state::{check_depths, reported_state, QpHistory, QpSetup, Transition},
    },
    icm::{commands::CloseIb, qp, KernelQp, Number, QpNumber, QpOps},
    prelude::*,
    queue::QpLayout,
};
use prm::qp::QpOptions;
use rdma::{
    context::Udata,
    device::{Driver, Protocol},
    event::QpHandle,
    qp::{CreateFlags, QpInit, QueuePairs},
    qp_attr::{QpAttr, QpCap, QpChange, QpReport, QpState, QpType},
    wr::{RecvList, Requests, SendList},
};

/// What the layout of a new QP depends on.
pub(crate) struct QpRequest<'a> {
    pub(crate) kind: QpType,
    /// Within the device's limits, but for the inline size.
    pub(crate) cap: QpCap,
    pub(crate) flags: CreateFlags,
    /// It has a receive queue: it has neither an SRQ nor XRC.
    pub(crate) has_rq: bool,
    pub(crate) pd: &'a Arc<Number>,
}

/// The memory of a process's new QP.
pub(crate) struct UserQp<F: QpVerbs> {
    pub(crate) layout: QpLayout,
    pub(crate) max_inline: u32,
    pub(crate) memory: F::QpMemory,
    pub(crate) queue: UserQueue<F>,
}

/// The part of a family that lays QPs out as its provider does, and knows their contexts.
pub(crate) trait QpVerbs: QpContextVerbs + DeviceVerbs {
    fn new_kernel_qp(
        &self,
        request: &QpRequest<'_>,
        qpn: u32,
    ) -> Result<(QpLayout, KernelQp<Self>)>;

    /// Takes the memory that a process offers for a QP.
    fn new_user_qp(&self, request: &QpRequest<'_>, user: &User<'_, Self>) -> Result<UserQp<Self>>;
}

/// The part of a family that turns a QP's attributes into its context, and back.
pub(crate) trait QpContextVerbs: QpOps + PortVerbs {
    /// The entries in a port's tables that a QP's path names. Dropping them may sleep.
    type PathEntries: Send + Unpin;

    /// Makes the entries of a transition that changes them.
    fn path_entries(
        _ports: &Ports<Self>,
        _transition: &Transition<'_>,
    ) -> Result<Option<Self::PathEntries>> {
        Ok(None)
    }

    /// The input of a transition's command.
    fn qp_context(
        ports: &Ports<Self>,
        transition: &Transition<'_>,
        memory: &Self::QpMemory,
        entries: Option<&Self::PathEntries>,
    ) -> Result<(QpOptions, Self::QpContext)>;

    /// The state and the attributes in a context that the card has reported.
    fn qp_attributes(
        ports: &Ports<Self>,
        context: &Self::QpContext,
    ) -> Result<(prm::qp::QpState, QpAttr)>;
}

/// What only a kernel QP has.
struct KernelPart<F: Verbs> {
    // In teardown order.
    attachments: Attachments<F>,
    queues: Arc<WorkQueues<F>>,
    _mapping: F::Mapping,
    /// A QP sends in one version of RoCE. On a port that has both, QP1 has this second QP for v2, which
    /// goes through the same states and completes as QP1.
    v2_gsi: Option<KBox<Qp<F>>>,
}

enum Backing<F: Verbs> {
    User { _queue: UserQueue<F> },
    Kernel(KBox<KernelPart<F>>),
}

struct Changeable<F: Verbs> {
    history: QpHistory,
    entries: Option<F::PathEntries>,
    /// The link is up while QP0 can receive.
    link: Option<Loan<CloseIb>>,
}

/// A process may have many thousands, so this just fits one of kmalloc's sizes. `make bench` measures it.
pub(crate) struct Qp<F: Verbs> {
    changeable: Pin<KBox<Mutex<Changeable<F>>>>,
    setup: QpSetup,
    handle: Arc<QpHandle>,
    qp: qp::Qp<F, Backing<F>>,
}

/// The part of `cap` that a QP of this `kind` can use.
///
/// An XRC target never sends. The core makes a process's as if for the kernel, so its send queue is
/// charged to nobody, and must be the smallest that the card takes.
fn usable(kind: QpType, cap: QpCap) -> QpCap {
    match kind {
        QpType::XrcTarget => QpCap {
            max_send_wr: 0,
            max_send_sge: 0,
            max_inline_data: 0,
            ..cap
        },
        _ => cap,
    }
}

impl<F: Verbs> Qp<F> {
    fn cap(&self) -> QpCap {
        usable(self.setup.kind, self.setup.cap())
    }

    #[inline(always)]
    fn kernel(&self) -> Option<&KernelPart<F>> {
        match &self.qp.backing {
            Backing::Kernel(kernel) => Some(kernel),
            Backing::User { .. } => None,
        }
    }

    fn v2_gsi(&self) -> Option<&Self> {
        self.kernel()?.v2_gsi.as_deref()
    }

    fn modify(&self, ports: &Ports<F>, flusher: &Flusher, change: &QpChange) -> Result {
        let (engine, attr, kind) = (&ports.hw.hca().engine, &change.attr, self.setup.kind);
        let now = &mut *self.changeable.lock();
        let (from, to) = now.history.states(kind, change)?;
        if to == QpState::Reset {
            self.qp.reset().map_err(|failure| engine.report(failure))?;
            self.after_reset(now);
            return Ok(());
        }

        if self.handle.take_migration() {
            now.history.migrated();
        }
        let after = now.history.after(kind, attr, to);
        let hca = ports.hw.hca();
        ports.check_attributes(attr, after.port)?;
        check_link_layer(ports, kind, &now.history, after.port)?;
        check_depths(attr, hca.limits.max_requester, hca.plan.rdb_per_qp)?;
        let transition = Transition::new(&self.setup, attr, from, &after)?;
        let entries = F::path_entries(ports, &transition)?;
        let (options, context) =
            F::qp_context(ports, &transition, &self.qp.memory, entries.as_ref())?;
        let queues = self.kernel().map(|kernel| &kernel.queues);
        if let Some(queues) = queues {
            if from == QpState::Reset {
                queues.clear()?;
            }
            queues.in_error.store(to == QpState::Error, Relaxed);
            queues
                .on_ethernet
                .store(ports.has_netdev(after.port), Relaxed);
        }
        let notifies = transition.notifies_drained();
        match self
            .qp
            .modify(transition.opcode, options, context, notifies)
        {
            // Owners drain a QP before they let go of the device, so this must succeed.
            Err(_) if to == QpState::Error && engine.state.is_stopped() => flusher.wake(),
            result => result?,
        }
        now.history = after;
        if entries.is_some() {
            now.entries = entries;
        }

        if let Some(queues) = queues.filter(|_| kind.is_special()) {
            queues.update_send_state(|special| special.update(attr));
        }
        match (kind, to) {
            (QpType::Smi, QpState::Rtr) => {
                now.link = Some(ports.hw.open_port(after.port)?);
                ports.invalidate();
            }
            (_, QpState::Error) => now.link = None,
            _ => {}
        }
        Ok(())
    }

    /// Forgets all about a QP that the card has given back.
    fn after_reset(&self, now: &mut Changeable<F>) {
        if now.history.state == QpState::Reset {
            return;
        }
        if self.setup.privileged {
            // Its owner is about to free the buffers of its WQEs.
            self.qp.hw.hca().state().await_quiet();
        }
        now.history.reset(&self.setup);
        (now.link, now.entries) = (None, None);
        if let Some(kernel) = self.kernel() {
            kernel.attachments.purge(&self.qp.hw);
        }
    }

    fn query(&self, ports: &Ports<F>) -> Result<QpReport> {
        let history = &mut self.changeable.lock().history;
        let mut report = QpReport {
            cap: self.cap(),
            signal_all: self.setup.signal_all,
            ..Default::default()
        };
        if history.state != QpState::Reset {
            let (code, mut attr) = F::qp_attributes(ports, &self.qp.query()?)?;
            history.state = reported_state(code)?;
            if history.state == QpState::Init {
                attr.port = Some(history.port);
            }
            if self.setup.kind.is_datagram() {
                (attr.path, attr.alt_path) = (None, None);
            }
            (report.attr, report.draining) = (attr, code == prm::qp::QpState::DRAINING);
        }
        report.attr.state = Some(history.state);
        Ok(report)
    }
}

impl<F: Verbs> Drop for Qp<F> {
    fn drop(&mut self) {
        self.qp.force_reset();
        self.after_reset(&mut self.changeable.lock());
    }
}

/// Checks that a QP of this `kind` can be on `port` next. Its path stays as it is past INIT, and has the
/// form of one link layer.
fn check_link_layer<F: Verbs>(ports: &Ports<F>, kind: QpType, now: &QpHistory, port: u8) -> Result {
    let has_path = !matches!(now.state, QpState::Reset | QpState::Init);
    let is_ethernet = ports.has_netdev(port);
    let is_wrong = (kind == QpType::RawPacket && port != 0 && !is_ethernet)
        || (has_path && ports.has_netdev(now.port) != is_ethernet);
    if is_wrong {
        Err(EINVAL)
    } else {
        Ok(())
    }
}

/// Takes the QPN of a new QP. QP0 and QP1 have those of their `port`.
fn take_number<F: Verbs>(ports: &Ports<F>, kind: QpType, port: u8) -> Result<QpNumber> {
    match kind {
        QpType::Smi | QpType::Gsi => {
            ports.get(port)?;
            QpNumber::special(&*ports.hw, (kind == QpType::Gsi).into(), port)
        }
        QpType::XrcTarget => QpNumber::xrc_target(&*ports.hw),
        QpType::RawPacket => QpNumber::raw_packet(&*ports.hw),
        _ => QpNumber::any(&*ports.hw),
    }
}

/// Makes the work queues of a kernel QP, and ties them to its send CQ and its receive CQ.
fn kernel_backing<F: Verbs>(
    setup: &QpSetup,
    new: KernelQp<F>,
    init: &QpInit<'_, IbDevice<F>>,
    cqs: [&super::cq::Cq<F>; 2],
) -> Result<(F::QpMemory, Backing<F>)> {
    let srq = init.srq.and_then(|srq| srq.queue().cloned());
    let parts = (new.buffer, new.sq, new.rq);
    let queues = WorkQueues::new(setup, parts, srq, init.handle.clone())?;
    let kernel = KernelPart {
        attachments: Attachments::new(&queues, cqs[0].poller()?, cqs[1].poller()?)?,
        queues,
        _mapping: new.mapping,
        v2_gsi: None,
    };
    Ok((new.memory, Backing::Kernel(KBox::new(kernel, GFP_KERNEL)?)))
}

impl<F: Verbs> IbDevice<F> {
    /// Makes the QP that `init` describes, or if `is_v2_gsi` the second one of that QP1.
    fn new_qp(
        &self,
        init: &QpInit<'_, Self>,
        user: Option<&User<'_, F>>,
        is_v2_gsi: bool,
    ) -> Result<KBox<Qp<F>>> {
        let (limits, kind) = (&self.hw.hca().limits, init.kind);
        let has_ethernet = (1..=self.ports.count()).any(|port| self.ports.has_netdev(port));
        if kind == QpType::RawPacket && !(has_ethernet && user.is_some()) {
            return Err(EOPNOTSUPP);
        }
        let cap = usable(kind, init.cap);
        if cap.max_send_wr.max(cap.max_recv_wr) > limits.max_qp_wr
            || cap.max_send_sge.max(cap.max_recv_sge) > limits.max_sge
            || cap.max_inline_data > limits.max_wqe_size
            || (kind.is_special() && user.is_some())
        {
            return Err(EINVAL);
        }
        let xrcd = init.xrcd.filter(|_| kind == QpType::XrcTarget);
        let (pd, send_cq, recv_cq) = match (kind, xrcd) {
            (QpType::XrcTarget, Some(xrcd)) => (Some(&xrcd.pd), Some(&xrcd.cq), Some(&xrcd.cq)),
            (QpType::XrcTarget, None) => return Err(EINVAL),
            (QpType::XrcInitiator, _) => (init.pd, init.send_cq, init.send_cq),
            _ => (init.pd, init.send_cq, init.recv_cq),
        };
        let ((pd, send_cq), recv_cq) = pd.zip(send_cq).zip(recv_cq).ok_or(EINVAL)?;
        let request = QpRequest {
            kind,
            cap,
            flags: init.flags,
            has_rq: init.srq.is_none() && !matches!(kind, QpType::XrcInitiator | QpType::XrcTarget),
            pd,
        };

        let number = match is_v2_gsi {
            true => QpNumber::any(&*self.hw)?,
            false => take_number(&self.ports, kind, init.port)?,
        };
        let mut setup = QpSetup {
            kind,
            qpn: number.qpn,
            pd: pd.value,
            send_cqn: send_cq.cqn(),
            recv_cqn: recv_cq.cqn(),
            srqn: init.srq.map(|srq| srq.srqn()),
            xrcdn: xrcd.map_or(0, |xrcd| xrcd.number.value),
            special_port: init.port,
            is_v2_gsi,
            signal_all: init.signal_all,
            // The core makes a process's XRC target as if for the kernel.
            privileged: user.is_none() && kind != QpType::XrcTarget,
            flags: init.flags,
            layout: QpLayout::default(),
            max_inline: 0,
        };
        let backing = match user {
            Some(user) => {
                let new = self.hw.new_user_qp(&request, user)?;
                (setup.layout, setup.max_inline) = (new.layout, new.max_inline);
                (new.memory, Backing::User { _queue: new.queue })
            }
            None => {
                let (layout, new) = self.hw.new_kernel_qp(&request, number.qpn)?;
                setup.layout = layout;
                kernel_backing(&setup, new, init, [send_cq, recv_cq])?
            }
        };
        let changeable = Changeable {
            history: QpHistory::new(&setup),
            entries: None,
            link: None,
        };
        let qp = Qp {
            changeable: KBox::pin_init(new_mutex!(changeable), GFP_KERNEL)?,
            qp: qp::Qp::new(&self.hw, &self.owners, number, init.handle.clone(), backing)?,
            setup,
            handle: init.handle.clone(),
        };
        Ok(KBox::new(qp, GFP_KERNEL)?)
    }
}

impl<F: Verbs> QueuePairs for IbDevice<F> {
    type Qp = KBox<Qp<F>>;

    fn create_qp(
        &self,
        init: QpInit<'_, Self>,
        user: Option<User<'_, F>>,
    ) -> Result<(Self::Qp, u32, QpCap)> {
        let mut qp = self.new_qp(&init, user.as_ref(), false)?;
        if let (QpType::Gsi, Backing::Kernel(kernel)) = (init.kind, &mut qp.qp.backing) {
            if self.protocol(init.port) == Protocol::RoceV1V2 {
                kernel.v2_gsi = Some(self.new_qp(&init, None, true)?);
            }
        }
        let (shown_qpn, cap) = (qp.setup.shown_qpn(), qp.cap());
        Ok((qp, shown_qpn, cap))
    }

    fn modify_qp(&self, qp: &Self::Qp, change: &QpChange, data: Option<Udata<'_>>) -> Result {
        data.map_or(Ok(()), Udata::read_nothing)?;
        let modify = |qp: &Qp<F>| qp.modify(&self.ports, &self.events.flusher, change);
        match (modify(qp), qp.v2_gsi().map(modify)) {
            (result, None) => result,
            // Only the one whose send has failed is in that state.
            (v1, Some(v2)) if change.attr.current_state == Some(QpState::Sqe) => v1.or(v2),
            (v1, Some(v2)) => v1.and(v2),
        }
    }

    fn query_qp(&self, qp: &Self::Qp) -> Result<QpReport> {
        qp.query(&self.ports)
    }

    #[inline(always)]
    fn post_send(&self, qp: &Self::Qp, requests: &mut SendList<'_, Self>) -> Result {
        if !qp.setup.kind.is_special() {
            return send::post(self, &qp.kernel().ok_or(EINVAL)?.queues, requests);
        }
        requests.apart(|requests| {
            let route = requests.next_address().and_then(|ah| ah.attr.ethernet);
            let is_v2 = route.is_some_and(|route| route.framing.is_v2());
            let qp = qp.v2_gsi().filter(|_| is_v2).unwrap_or(qp);
            send::post_mads(self, &qp.kernel().ok_or(EINVAL)?.queues, requests)
        })
    }

    #[inline(always)]
    fn post_recv(&self, qp: &Self::Qp, requests: &mut RecvList<'_>) -> Result {
        let queues = &qp.kernel().ok_or(EINVAL)?.queues;
        queues.post_recv(self, requests)
    }

    fn attach_mcast(&self, qp: &Self::Qp, gid: &[u8; 16]) -> Result {
        let block_loopback = qp.setup.flags.has(CreateFlags::BLOCK_MULTICAST_LOOPBACK);
        let groups = &self.hw.hca().groups;
        groups.join(gid, qp.setup.qpn, block_loopback)
    }

    fn detach_mcast(&self, qp: &Self::Qp, gid: &[u8; 16]) -> Result {
        self.hw.hca().groups.leave(gid, qp.setup.qpn);
        Ok(())
    }
}
