// SPDX-License-Identifier: GPL-2.0

//! The verbs on mlx5's queue pairs (QPs): creating, modifying, querying and destroying them.

use super::{
    context::User,
    cq::Cq,
    qp_context,
    qp_memory::{self, KernelMemory, UserMemory},
    send, Mlx5Device,
};
use crate::{
    hw::{
        mlx5::{self, Mlx5, PageList, Sq},
        Family,
    },
    ib::{
        datapath::{Attachments, WorkQueues},
        qp_state::{check_depths, reported_state, QpHistory, QpSetup, Transition},
    },
    prelude::*,
    queue::{CountedRq, QpLayout},
};
use kernel::rbtree::{RBTree, RBTreeNode};
use prm::mlx5::{QpContext, QueueState};
use rdma::{
    context::Udata,
    qp::{CreateFlags, QpInit, QueuePairs},
    qp_attr::{QpCap, QpChange, QpReport, QpState, QpType},
    wr::{RecvList, SendList},
};
use rhca_uapi::mlx5 as abi;

enum Backing {
    User {
        _memory: UserMemory,
    },
    Kernel(Arc<WorkQueues<Mlx5>>),
    /// An XRC target has no queues.
    Nothing,
}

/// What is made for a new QP, in teardown order.
struct Parts {
    /// They list the QP under its number.
    attachments: Option<Attachments<Mlx5>>,
    qp: mlx5::Qp,
    backing: Backing,
}

#[pin_data(PinnedDrop)]
pub(crate) struct Qp {
    #[pin]
    history: Mutex<QpHistory>,
    /// Its multicast groups, and under how many LIDs it has joined each. The card knows only GIDs.
    #[pin]
    groups: Mutex<RBTree<[u8; 16], u32>>,
    setup: QpSetup,
    /// The DMA address of its doorbell record.
    record: u64,
    parts: Parts,
    hw: Arc<Mlx5>,
}

impl Qp {
    #[inline(always)]
    fn queues(&self) -> Result<&WorkQueues<Mlx5>> {
        match &self.parts.backing {
            Backing::Kernel(queues) => Ok(queues),
            _ => Err(EINVAL),
        }
    }

    fn is_raw(&self) -> bool {
        self.setup.kind == QpType::RawPacket
    }

    /// Forgets all about a QP that the card has taken to reset.
    fn after_reset(&self, history: &mut QpHistory) {
        if self.setup.privileged {
            // Its owner is about to free the buffers of its WQEs.
            self.hw.state().await_quiet();
        }
        history.reset(&self.setup);
        if let Some(attachments) = &self.parts.attachments {
            attachments.purge(&self.hw);
        }
    }

    /// An SQ has only three states, and none of a QP's attributes.
    fn move_sq(&self, to: QpState) -> Result {
        match to {
            QpState::Init | QpState::Rtr => Ok(()),
            QpState::Reset => self.parts.qp.move_sq(QueueState::RESET),
            QpState::Rts => self.parts.qp.move_sq(QueueState::READY),
            QpState::Error => self.parts.qp.move_sq(QueueState::ERROR),
            QpState::Sqd | QpState::Sqe => Err(EINVAL),
        }
    }

    fn modify(&self, device: &Mlx5Device, change: &QpChange) -> Result {
        let (hw, attr, kind) = (&*self.hw, &change.attr, self.setup.kind);
        let history = &mut *self.history.lock();
        let (from, to) = history.states(kind, change)?;
        if to == QpState::Reset {
            match self.is_raw() {
                _ if from == QpState::Reset => return Ok(()),
                true if hw.state().is_stopped() => {}
                true => self.move_sq(to)?,
                false => self
                    .parts
                    .qp
                    .reset()
                    .map_err(|failure| hw.engine().report(failure))?,
            }
            self.after_reset(history);
            return Ok(());
        }

        let after = history.after(kind, attr, to);
        device.ports.check_attributes(attr, after.port)?;
        check_depths(
            attr,
            hw.caps.limits.max_requester,
            hw.caps.limits.max_responder,
        )?;
        let transition = Transition::new(&self.setup, attr, from, &after)?;
        let (opcode, parameters) = qp_context::transition(device, &transition, self.record)?;
        if let Ok(queues) = self.queues() {
            if from == QpState::Reset {
                queues.clear()?;
            }
            queues.in_error.store(to == QpState::Error, Relaxed);
        }
        let result = match self.is_raw() {
            true => self.move_sq(to),
            false => self.parts.qp.modify(opcode, &parameters),
        };
        match result {
            // Owners drain a QP before they let go of the device, so this must succeed.
            Err(_) if to == QpState::Error && hw.state().is_stopped() => {
                device.events.flusher.wake()
            }
            result => result?,
        }
        *history = after;
        Ok(())
    }

    fn query(&self, device: &Mlx5Device) -> Result<QpReport> {
        let history = &mut *self.history.lock();
        let mut report = QpReport {
            cap: self.setup.cap(),
            signal_all: self.setup.signal_all,
            ..Default::default()
        };
        if self.is_raw() {
            report.attr.port = Some(history.port);
        } else if history.state != QpState::Reset {
            let context = self.parts.qp.query()?;
            history.state = reported_state(context.state)?;
            report.attr = qp_context::attributes(&device.ports, &context)?;
            if self.setup.kind.is_datagram() {
                (report.attr.path, report.attr.alt_path) = (None, None);
            }
        }
        report.attr.state = Some(history.state);
        Ok(report)
    }
}

#[pinned_drop]
impl PinnedDrop for Qp {
    fn drop(self: Pin<&mut Self>) {
        let history = &mut *self.history.lock();
        if history.state == QpState::Reset {
            return;
        }
        if self.is_raw() {
            // A failure has been logged, and it is the SQ's destruction that must succeed.
            let _ = self.move_sq(QpState::Reset);
        } else if let Err(failure) = self.parts.qp.reset() {
            self.hw.state().stop(failure);
        }
        self.after_reset(history);
    }
}

impl Mlx5Device {
    fn check_kind(&self, init: &QpInit<'_, Self>, is_user: bool) -> Result {
        let (general, is_infiniband) = (&self.hw.caps.general, self.hw.caps.is_infiniband());
        let has_kind = match init.kind {
            QpType::RawPacket => !is_infiniband && is_user && init.srq.is_none(),
            QpType::XrcInitiator => is_infiniband && general.xrc && is_user,
            QpType::XrcTarget => is_infiniband && general.xrc,
            _ => is_infiniband,
        };
        let may_segment = init.kind == QpType::Ud && !is_user && general.ipoib_offloads;
        let flags = CreateFlags::LSO.when(may_segment)
            | CreateFlags::BLOCK_MULTICAST_LOOPBACK
                .when(is_infiniband && general.block_multicast_loopback);
        if !has_kind || !init.flags.within(flags) {
            return Err(EOPNOTSUPP);
        }
        let is_bad_special =
            init.kind.is_special() && (is_user || self.ports.get(init.port).is_err());
        match is_bad_special || init.srq.is_some_and(|srq| srq.srq.is_xrc()) {
            true => Err(EINVAL),
            false => Ok(()),
        }
    }

    /// What is known of a new QP before it has queues and a number.
    fn setup(&self, init: &QpInit<'_, Self>, is_user: bool) -> Result<QpSetup> {
        let placeholders = self.placeholders.as_ref();
        let (no_pd, no_cq) = placeholders.map(|each| (&each.pd, &each.cq)).unzip();
        let (pd, send_cq, recv_cq, xrcdn) = match init.kind {
            QpType::XrcTarget => (no_pd, no_cq, no_cq, init.xrcd.ok_or(EINVAL)?.number),
            QpType::XrcInitiator => (init.pd, init.send_cq, no_cq, 0),
            _ => (init.pd, init.send_cq, init.recv_cq, 0),
        };
        // A process may leave out the CQ of a queue that it has not.
        let cqn = |cq: Option<&Cq>| cq.or(no_cq).or(send_cq).map(Cq::cqn).ok_or(EINVAL);
        Ok(QpSetup {
            kind: init.kind,
            qpn: 0,
            pd: pd.ok_or(EINVAL)?.number,
            send_cqn: send_cq.ok_or(EINVAL)?.cqn(),
            recv_cqn: cqn(recv_cq)?,
            srqn: init.srq.map(|srq| srq.srq.srqn()),
            xrcdn,
            special_port: init.port,
            is_v2_gsi: false,
            signal_all: init.signal_all,
            // The core makes a process's XRC target as if for the kernel.
            privileged: !is_user && init.kind != QpType::XrcTarget,
            flags: init.flags,
            layout: QpLayout::default(),
            max_inline: 0,
        })
    }

    fn new_qp(
        &self,
        init: &QpInit<'_, Self>,
        context: &QpContext,
        pages: &PageList,
    ) -> Result<mlx5::Qp> {
        mlx5::Qp::new(&self.hw, &self.owners, context, pages, init.handle.clone())
    }

    fn user_qp(
        &self,
        init: &QpInit<'_, Self>,
        user: &User<'_>,
        (setup, context): (&mut QpSetup, &mut QpContext),
    ) -> Result<Parts> {
        let (memory, pages) = qp_memory::pin(&self.hw, init, user, (setup, context))?;
        let bfreg_index = memory.register.user_index();
        user.data.reply::<abi::CreateQpResp>(|reply| {
            reply.mandatory(|r| &mut r.bfreg_index, bfreg_index)
        })?;
        let qp = if init.kind == QpType::RawPacket {
            let domain = user.context.transport_domain.as_ref().ok_or(EOPNOTSUPP)?;
            mlx5::Qp::new_sq(
                &self.hw,
                &self.owners,
                (context, domain),
                &pages,
                init.handle.clone(),
            )?
        } else {
            self.new_qp(init, context, &pages)?
        };
        Ok(Parts {
            attachments: None,
            qp,
            backing: Backing::User { _memory: memory },
        })
    }

    fn kernel_qp(
        &self,
        init: &QpInit<'_, Self>,
        (setup, context): (&mut QpSetup, &mut QpContext),
    ) -> Result<Parts> {
        let (sends, receives) = init.send_cq.zip(init.recv_cq).ok_or(EINVAL)?;
        let (sends, receives) = (sends.poller()?, receives.poller()?);
        let srq = init
            .srq
            .map(|srq| srq.queue().cloned().ok_or(EINVAL))
            .transpose()?;
        let (memory, pages) = qp_memory::allocate(&self.hw, init, (setup, context))?;
        let KernelMemory {
            buffer,
            record,
            blocks,
            wqe_size,
        } = memory;

        // After a failure `buffer` outlives the QP. The card reads no record of a QP in reset.
        let qp = self.new_qp(init, context, &pages)?;
        setup.qpn = qp.qpn();
        let blueflame_size = self.hw.caps.limits.blueflame_size;
        let sq = Sq::new(
            setup.qpn,
            (&buffer, blocks),
            wqe_size,
            record.share()?,
            blueflame_size,
        )?;
        let rq = CountedRq::new(&buffer, setup.layout.recv, record)?;
        let queues = WorkQueues::new(setup, (buffer.clone(), sq, rq), srq, init.handle.clone())?;
        Ok(Parts {
            attachments: Some(Attachments::new(&queues, sends, receives)?),
            qp,
            backing: Backing::Kernel(queues),
        })
    }
}

impl QueuePairs for Mlx5Device {
    type Qp = Pin<KBox<Qp>>;

    fn create_qp(
        &self,
        init: QpInit<'_, Self>,
        user: Option<User<'_>>,
    ) -> Result<(Self::Qp, u32, QpCap)> {
        self.check_kind(&init, user.is_some())?;
        let mut setup = self.setup(&init, user.is_some())?;
        let mut context = qp_context::new_context(&self.hw, &setup)?;
        if let Some(placeholders) = &self.placeholders {
            placeholders.fill(&mut context, &setup)?;
        }

        let described = (&mut setup, &mut context);
        let parts = match (init.kind, &user) {
            (QpType::XrcTarget, _) => Parts {
                attachments: None,
                qp: self.new_qp(&init, &context, &PageList::default())?,
                backing: Backing::Nothing,
            },
            (_, Some(user)) => self.user_qp(&init, user, described)?,
            (_, None) => self.kernel_qp(&init, described)?,
        };
        setup.qpn = parts.qp.qpn();
        let qp = pin_init!(Qp {
            history <- new_mutex!(QpHistory::new(&setup)),
            groups <- new_mutex!(RBTree::new()),
            setup,
            record: context.record,
            parts,
            hw: self.hw.clone(),
        });
        Ok((
            KBox::pin_init(qp, GFP_KERNEL)?,
            setup.shown_qpn(),
            setup.cap(),
        ))
    }

    fn modify_qp(&self, qp: &Self::Qp, change: &QpChange, data: Option<Udata<'_>>) -> Result {
        data.map_or(Ok(()), Udata::read_nothing)?;
        qp.modify(self, change)
    }

    fn query_qp(&self, qp: &Self::Qp) -> Result<QpReport> {
        qp.query(self)
    }

    #[inline(always)]
    fn post_send(&self, qp: &Self::Qp, requests: &mut SendList<'_, Self>) -> Result {
        send::post(self, qp.queues()?, requests)
    }

    #[inline(always)]
    fn post_recv(&self, qp: &Self::Qp, requests: &mut RecvList<'_>) -> Result {
        qp.queues()?.post_recv(self, requests)
    }

    fn attach_mcast(&self, qp: &Self::Qp, gid: &[u8; 16]) -> Result {
        if qp.setup.kind != QpType::Ud {
            return Err(EOPNOTSUPP);
        }
        let mut groups = qp.groups.lock();
        if let Some(lids) = groups.get_mut(gid) {
            *lids = lids.checked_add(1).ok_or(ENOMEM)?;
            return Ok(());
        }
        let node = RBTreeNode::new(*gid, 1, GFP_KERNEL)?;
        qp.parts.qp.attach(*gid)?;
        groups.insert(node);
        Ok(())
    }

    fn detach_mcast(&self, qp: &Self::Qp, gid: &[u8; 16]) -> Result {
        let mut groups = qp.groups.lock();
        match groups.get_mut(gid).ok_or(EINVAL)? {
            lids @ 2.. => *lids -= 1,
            _ => {
                qp.parts.qp.detach(*gid)?;
                groups.remove(gid);
            }
        }
        Ok(())
    }
}
