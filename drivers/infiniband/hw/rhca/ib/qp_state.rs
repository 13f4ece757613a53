// SPDX-License-Identifier: GPL-2.0

//! The states of a QP: what the driver remembers of them, and what a transition must set.

use crate::{prelude::*, queue::QpLayout};
use prm::{
    cmd::Opcode,
    qp::{self as hw, CommonContext, Migration, QpOptions, Service},
};
use rdma::{
    mr::Access,
    qp::CreateFlags,
    qp_attr::{AltPath, MigrationState, QpAttr, QpCap, QpChange, QpState, QpType},
};

/// What never changes about a QP.
#[derive(Clone, Copy)]
pub(crate) struct QpSetup {
    pub(super) kind: QpType,
    pub(super) qpn: u32,
    pub(super) pd: u32,
    pub(super) send_cqn: u32,
    pub(super) recv_cqn: u32,
    pub(super) srqn: Option<u32>,
    /// The XRC domain of an XRC target; otherwise 0.
    pub(super) xrcdn: u32,
    /// The port of QP0 or QP1; otherwise 0.
    pub(super) special_port: u8,
    /// It stands behind QP1, and sends those of its MADs that use RoCE v2.
    pub(super) is_v2_gsi: bool,
    pub(super) signal_all: bool,
    /// Kernel code posts to it, and so may use the privileged operations.
    pub(super) privileged: bool,
    pub(super) flags: CreateFlags,
    pub(super) layout: QpLayout,
    pub(super) max_inline: u32,
}

impl QpSetup {
    /// The number that the core's users see.
    pub(super) fn shown_qpn(&self) -> u32 {
        match self.kind {
            QpType::Smi => 0,
            QpType::Gsi if !self.is_v2_gsi => 1,
            _ => self.qpn,
        }
    }

    pub(super) fn cap(&self) -> QpCap {
        let QpLayout { send, recv } = &self.layout;
        QpCap {
            max_send_wr: send.max_wr,
            max_recv_wr: recv.max_wr,
            max_send_sge: send.max_sge,
            max_recv_sge: recv.max_sge,
            max_inline_data: self.max_inline,
        }
    }
}

fn state_code(state: QpState) -> hw::QpState {
    match state {
        QpState::Reset => hw::QpState::RESET,
        QpState::Init => hw::QpState::INIT,
        QpState::Rtr => hw::QpState::RTR,
        QpState::Rts => hw::QpState::RTS,
        QpState::Sqd => hw::QpState::SQD,
        QpState::Sqe => hw::QpState::SQ_ERROR,
        QpState::Error => hw::QpState::ERROR,
    }
}

/// The state of a QP that the card has. Reset is an error: believing in a reset that we did not ask
/// for would free memory that the card may have.
pub(super) fn reported_state(code: hw::QpState) -> Result<QpState> {
    Ok(match code {
        hw::QpState::INIT => QpState::Init,
        hw::QpState::RTR => QpState::Rtr,
        hw::QpState::RTS => QpState::Rts,
        hw::QpState::SQD | hw::QpState::DRAINING => QpState::Sqd,
        hw::QpState::SQ_ERROR => QpState::Sqe,
        hw::QpState::ERROR => QpState::Error,
        _ => return Err(EIO),
    })
}

/// The attributes in the `common` part of a context that the card has reported, and in its paths.
pub(super) fn reported_attributes(
    common: &CommonContext,
    primary: AltPath,
    alternate: AltPath,
) -> Result<QpAttr> {
    let access = Access::REMOTE_READ.when(common.remote_read)
        | Access::REMOTE_WRITE.when(common.remote_write)
        | Access::REMOTE_ATOMIC.when(common.remote_atomic);
    let migration = match common.migration {
        Migration::MIGRATED => MigrationState::Migrated,
        Migration::REARM => MigrationState::Rearm,
        Migration::ARMED => MigrationState::Armed,
        _ => return Err(EIO),
    };
    Ok(QpAttr {
        access: Some(access),
        path: Some(primary.address),
        pkey_index: Some(primary.pkey_index),
        timeout: Some(primary.timeout),
        alt_path: Some(alternate),
        migration: Some(migration),
        mtu: Some(common.mtu),
        qkey: Some(common.qkey),
        dest_qpn: Some(common.remote_qpn),
        rq_psn: Some(common.next_receive_psn),
        sq_psn: Some(common.next_send_psn),
        retry_count: Some(common.retry_count),
        min_rnr_timer: Some(common.min_rnr_timer),
        // Both fields have three bits.
        max_rd_atomic: Some(1 << common.log_max_requester),
        max_dest_rd_atomic: Some(1 << common.log_max_responder),
        ..Default::default()
    })
}

/// Checks the numbers of reads and atomics in `attr` against a card's limits.
pub(super) fn check_depths(attr: &QpAttr, max_requester: u32, max_responder: u32) -> Result {
    let within = |depth: Option<u8>, limit| u32::from(depth.unwrap_or(0)) <= limit;
    let fits =
        within(attr.max_rd_atomic, max_requester) && within(attr.max_dest_rd_atomic, max_responder);
    fits.then_some(()).ok_or(EINVAL)
}

/// Log2 of the room for `depth` reads and atomics.
fn log_depth(depth: Option<u8>) -> u8 {
    let room = u32::from(depth.unwrap_or(0)).next_power_of_two();
    room.trailing_zeros() as u8
}

fn opcode(from: QpState, to: QpState) -> Result<Opcode> {
    use QpState::*;
    Ok(match (from, to) {
        (_, Error) => Opcode::TO_ERR_QP,
        (Reset, Init) => Opcode::RST2INIT_QP,
        (Init, Init) => Opcode::INIT2INIT_QP,
        (Init, Rtr) => Opcode::INIT2RTR_QP,
        (Rtr, Rts) => Opcode::RTR2RTS_QP,
        (Rts, Rts) => Opcode::RTS2RTS_QP,
        (Rts, Sqd) => Opcode::RTS2SQD_QP,
        (Sqd, Sqd) => Opcode::SQD2SQD_QP,
        (Sqd, Rts) => Opcode::SQD2RTS_QP,
        (Sqe, Rts) => Opcode::SQERR2RTS_QP,
        _ => return Err(EINVAL),
    })
}

/// What a later transition needs to know of earlier ones.
#[derive(Clone, Copy)]
pub(super) struct QpHistory {
    /// As last set or seen. The card goes to the error states by itself.
    pub(super) state: QpState,
    /// 0 if the QP has none yet.
    pub(super) port: u8,
    /// The port of the alternate path that was loaded last.
    alt_port: Option<u8>,
    access: Access,
    responder_depth: u8,
    dest_qpn: u32,
}

impl QpHistory {
    pub(super) fn new(setup: &QpSetup) -> Self {
        Self {
            state: QpState::Reset,
            port: setup.special_port,
            alt_port: None,
            access: Access::NONE,
            responder_depth: 0,
            dest_qpn: 0,
        }
    }

    pub(super) fn reset(&mut self, setup: &QpSetup) {
        // The C drivers keep the depth too, and it decides the rights that RST2INIT_QP gives.
        *self = Self {
            responder_depth: self.responder_depth,
            ..Self::new(setup)
        };
    }

    /// The card has moved the QP to its alternate path.
    pub(super) fn migrated(&mut self) {
        self.port = self.alt_port.unwrap_or(self.port);
    }

    /// Checks `change` against the specification. Returns the states that it goes from and to.
    pub(super) fn states(&self, kind: QpType, change: &QpChange) -> Result<(QpState, QpState)> {
        let (from, to) = change.transition(kind, self.state)?;
        // In reset the card's context is whatever the QPN's last owner left.
        match (from == QpState::Reset) == (self.state == QpState::Reset) {
            true => Ok((from, to)),
            false => Err(EINVAL),
        }
    }

    /// What will be known once `attr` has taken the QP to `state`.
    pub(super) fn after(&self, kind: QpType, attr: &QpAttr, state: QpState) -> Self {
        let port = attr.port.filter(|_| !kind.is_special());
        Self {
            state,
            port: port.unwrap_or(self.port),
            alt_port: attr.alt_path.map(|alt| alt.address.port).or(self.alt_port),
            access: attr.access.unwrap_or(self.access),
            responder_depth: attr.max_dest_rd_atomic.unwrap_or(self.responder_depth),
            dest_qpn: attr.dest_qpn.unwrap_or(self.dest_qpn),
        }
    }
}

/// A transition that the specification and the device's limits allow, other than that to reset.
pub(crate) struct Transition<'a> {
    pub(super) setup: &'a QpSetup,
    pub(super) attr: &'a QpAttr,
    pub(super) opcode: Opcode,
    /// The port afterwards; 0 if the QP has none yet.
    pub(super) port: u8,
    /// The peer afterwards; 0 if the QP has none.
    pub(super) dest_qpn: u32,
    state: hw::QpState,
    /// The remote operations that are allowed afterwards, if that changes.
    access: Option<Access>,
}

impl<'a> Transition<'a> {
    pub(super) fn new(
        setup: &'a QpSetup,
        attr: &'a QpAttr,
        from: QpState,
        after: &QpHistory,
    ) -> Result<Self> {
        // With no room for reads and atomics, only writes can be served.
        let served = match after.responder_depth {
            0 => Access::REMOTE_WRITE.when(after.access.has(Access::REMOTE_WRITE)),
            _ => after.access,
        };
        let changes_access = attr.access.is_some() || attr.max_dest_rd_atomic.is_some();
        Ok(Self {
            setup,
            attr,
            opcode: opcode(from, after.state)?,
            port: after.port,
            dest_qpn: after.dest_qpn,
            state: state_code(after.state),
            access: changes_access.then_some(served),
        })
    }

    /// The part of the QP's context that the families share. `mtu` is the code of the path MTU.
    pub(super) fn context(&self, uar: u32, mtu: u8, log_max_message: u8) -> CommonContext {
        let (setup, attr) = (self.setup, self.attr);
        let access = self.access.unwrap_or(Access::NONE);
        CommonContext {
            state: self.state,
            service: match setup.kind {
                QpType::Rc => Service::RC,
                QpType::Uc => Service::UC,
                QpType::Ud => Service::UD,
                QpType::Smi | QpType::Gsi | QpType::RawPacket => Service::MLX,
                QpType::XrcInitiator | QpType::XrcTarget => Service::XRC,
            },
            migration: match attr.migration {
                Some(MigrationState::Rearm) => Migration::REARM,
                Some(MigrationState::Armed) => Migration::ARMED,
                Some(MigrationState::Migrated) | None => Migration::MIGRATED,
            },
            qpn: setup.qpn,
            uar,
            mtu,
            log_max_message,
            send_cqn: setup.send_cqn,
            receive_cqn: setup.recv_cqn,
            use_srq: setup.srqn.is_some(),
            no_credits: setup.srqn.is_some(),
            srqn: setup.srqn.unwrap_or(0),
            remote_qpn: attr.dest_qpn.unwrap_or(0),
            qkey: attr.qkey.unwrap_or(0),
            next_send_psn: attr.sq_psn.unwrap_or(0),
            next_receive_psn: attr.rq_psn.unwrap_or(0),
            retry_count: attr.retry_count.unwrap_or(0),
            min_rnr_timer: attr.min_rnr_timer.unwrap_or(0),
            log_max_requester: log_depth(attr.max_rd_atomic),
            log_max_responder: log_depth(attr.max_dest_rd_atomic),
            remote_read: access.has(Access::REMOTE_READ),
            remote_write: access.has(Access::REMOTE_WRITE),
            remote_atomic: access.has(Access::REMOTE_ATOMIC),
            ..Default::default()
        }
    }

    /// The primary path and the alternate path, with zeros for what the transition does not set.
    pub(super) fn paths(&self) -> (AltPath, AltPath) {
        let mut primary = AltPath {
            address: self.attr.path.unwrap_or_default(),
            pkey_index: self.attr.pkey_index.unwrap_or(0),
            timeout: self.attr.timeout.unwrap_or(0),
        };
        primary.address.port = self.port;
        (primary, self.attr.alt_path.unwrap_or_default())
    }

    /// Whether it asks for an event when the send queue has drained.
    pub(super) fn notifies_drained(&self) -> bool {
        self.opcode == Opcode::RTS2SQD_QP && self.attr.notify_drained.unwrap_or(0) != 0
    }

    /// The optional attributes that it sets, of those that both families have.
    pub(super) fn options(&self) -> QpOptions {
        let attr = self.attr;
        QpOptions {
            pkey_index: attr.pkey_index.is_some(),
            qkey: attr.qkey.is_some(),
            primary_path: attr.path.is_some(),
            alternate_path: attr.alt_path.is_some(),
            migration: attr.migration.is_some(),
            ack_timeout: attr.timeout.is_some(),
            retry_count: attr.retry_count.is_some(),
            rnr_retry: attr.rnr_retry.is_some(),
            min_rnr_timer: attr.min_rnr_timer.is_some(),
            max_requester: attr.max_rd_atomic.is_some(),
            max_responder: attr.max_dest_rd_atomic.is_some(),
            remote_read: self.access.is_some(),
            remote_write: self.access.is_some(),
            remote_atomic: self.access.is_some(),
            ..Default::default()
        }
    }
}
