// SPDX-License-Identifier: GPL-2.0

//! The states of a queue pair, and its context on the card.

use super::{ah::checked_route, qp::Qp};
use crate::{
    cmd::{
        commands::{CloseIb, ModifyQp, QueryQp, ResetQp},
        Failure, Loan,
    },
    hca::Hca,
};
use kernel::{prelude::*, sync::atomic::Relaxed};
use prm::{
    cmd::Opcode,
    qp::{self as hw, Migration, QpOptions, Service, QP_CONTEXT_OFFSET},
    Layout,
};
use rdma::{
    mr::Access,
    qp_attr::{MigrationState, QpAttr, QpChange, QpReport, QpState, QpType},
};

const STATES: [(QpState, hw::QpState); 8] = [
    (QpState::Reset, hw::QpState::RESET),
    (QpState::Init, hw::QpState::INIT),
    (QpState::Rtr, hw::QpState::RTR),
    (QpState::Rts, hw::QpState::RTS),
    (QpState::Sqd, hw::QpState::SQD),
    (QpState::Sqd, hw::QpState::DRAINING),
    (QpState::Sqe, hw::QpState::SQ_ERROR),
    (QpState::Error, hw::QpState::ERROR),
];

const MIGRATIONS: [(MigrationState, Migration); 3] = [
    (MigrationState::Migrated, Migration::MIGRATED),
    (MigrationState::Rearm, Migration::REARM),
    (MigrationState::Armed, Migration::ARMED),
];

fn to_card<A: PartialEq, B: Copy + PartialEq>(table: &[(A, B)], value: A) -> Result<B> {
    table
        .iter()
        .find(|pair| pair.0 == value)
        .map(|pair| pair.1)
        .ok_or(EINVAL)
}

fn from_card<A: Copy, B: PartialEq>(table: &[(A, B)], value: B) -> Result<A> {
    table
        .iter()
        .find(|pair| pair.1 == value)
        .map(|pair| pair.0)
        .ok_or(EIO)
}

pub(crate) fn migration_state(migration: Migration) -> Result<MigrationState> {
    from_card(&MIGRATIONS, migration)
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
pub(super) struct State {
    /// As last set or seen. The card goes to the error states by itself.
    state: QpState,
    port: u8,
    /// The port of the alternate path that was loaded last.
    alt_port: Option<u8>,
    access: Access,
    responder_depth: u8,
    /// The link is up while QP0 can receive.
    link: Option<Loan<CloseIb>>,
}

impl State {
    pub(super) fn new(port: u8) -> Self {
        Self {
            state: QpState::Reset,
            port,
            alt_port: None,
            access: Access::NONE,
            responder_depth: 0,
            link: None,
        }
    }
}

/// A transition that the specification and the device's limits allow.
pub(crate) struct Transition<'a> {
    pub(crate) qp: &'a Qp,
    pub(crate) attr: &'a QpAttr,
    pub(crate) opcode: Opcode,
    /// The port afterwards; 0 if it has none yet.
    pub(crate) port: u8,
    /// The remote operations that are allowed afterwards, if that changes.
    pub(crate) access: Option<Access>,
    pub(crate) state: hw::QpState,
    pub(crate) migration: Migration,
}

impl Transition<'_> {
    pub(crate) fn service(&self) -> Service {
        match self.qp.setup.kind {
            QpType::Rc => Service::RC,
            QpType::Uc => Service::UC,
            QpType::Ud => Service::UD,
            QpType::Smi | QpType::Gsi => Service::MLX,
            QpType::XrcInitiator | QpType::XrcTarget => Service::XRC,
        }
    }

    /// Runs the transition. `options` has those that only the family knows.
    pub(crate) fn run(&self, hca: &Hca, options: QpOptions, context: impl Layout) -> Result {
        let attr = self.attr;
        let options = QpOptions {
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
            ..options
        };
        let notify_drained =
            self.opcode == Opcode::RTS2SQD_QP && attr.notify_drained.unwrap_or(0) != 0;
        let command = ModifyQp {
            opcode: self.opcode,
            qpn: self.qp.setup.qpn,
            notify_drained,
            options,
            context,
        };
        hca.card.run(&command).map(drop)
    }
}

/// Log2 of the room for `depth` reads and atomics.
pub(crate) fn log_depth(depth: Option<u8>) -> u8 {
    u32::from(depth.unwrap_or(0))
        .next_power_of_two()
        .trailing_zeros() as u8
}

/// The members that both families' paths have, added to `$rest`.
macro_rules! path_context {
    ($type:ident, $hca:ident, $port:expr, $address:expr, $pkey_index:expr, $timeout:expr, $rest:expr) => {{
        let address: rdma::ah::AhAttr = $address.unwrap_or_default();
        let route = address.grh.unwrap_or_default();
        $type {
            pkey_index: $pkey_index.unwrap_or(0).try_into()?,
            ack_timeout: $timeout.unwrap_or(0),
            dlid: address.dlid,
            path_bits: address.path_bits & 0x7f,
            static_rate: $hca.family.encode_rate($hca, $port, address.rate),
            grh: address.grh.is_some(),
            gid_index: route.sgid_index,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
            flow_label: route.flow_label,
            dgid: route.dgid,
            ..$rest
        }
    }};
}
pub(crate) use path_context;

/// The members that both families' contexts have for the transition `$t`, added to `$rest`.
macro_rules! qp_context {
    ($type:ident, $hca:ident, $t:ident, $rest:expr) => {{
        use rdma::mr::Access;
        use $crate::verbs::modify::log_depth;

        let (setup, attr, access) = (&$t.qp.setup, $t.attr, $t.access.unwrap_or_default());
        $type {
            state: $t.state,
            service: $t.service(),
            migration: $t.migration,
            qpn: setup.qpn,
            pd: setup.pd,
            uar: $hca.family.uar_number($t.qp.backing.uar),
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
            ..$rest
        }
    }};
}
pub(crate) use qp_context;

/// The state and the attributes in either family's `$context`. `$port` finds a path's port.
macro_rules! context_attributes {
    ($hca:ident, $context:ident, $path:ty, $port:expr, $rnr_retry:expr) => {{
        use rdma::{ah::AhAttr, ah::GlobalRoute, mr::Access, qp_attr::AltPath};

        let address = |path: &$path| {
            let port: u8 = $port(path);
            let gids = $hca.port(port).map_or(1, |port| port.limits.gids);
            let route = GlobalRoute {
                dgid: path.dgid,
                sgid: [0; 16],
                // InfiniHost may count on from port 1's table into port 2's.
                sgid_index: path.gid_index & (gids - 1) as u8,
                flow_label: path.flow_label,
                hop_limit: path.hop_limit,
                traffic_class: path.traffic_class,
            };
            $hca.port(port).map_or(AhAttr::default(), |_| AhAttr {
                port,
                dlid: path.dlid,
                sl: path.sl,
                path_bits: path.path_bits,
                rate: $hca.family.decode_rate($hca, port, path.static_rate),
                grh: path.grh.then_some(route),
            })
        };
        let (primary, alternate) = (&$context.primary, &$context.alternate);
        let attr = rdma::qp_attr::QpAttr {
            access: Some(
                Access::REMOTE_READ.when($context.remote_read)
                    | Access::REMOTE_WRITE.when($context.remote_write)
                    | Access::REMOTE_ATOMIC.when($context.remote_atomic),
            ),
            path: Some(address(primary)),
            alt_path: Some(AltPath {
                address: address(alternate),
                pkey_index: alternate.pkey_index.into(),
                timeout: alternate.ack_timeout,
            }),
            migration: Some($crate::verbs::modify::migration_state($context.migration)?),
            mtu: Some($context.mtu),
            port: Some($port(primary)),
            pkey_index: Some(primary.pkey_index.into()),
            qkey: Some($context.qkey),
            dest_qpn: Some($context.remote_qpn),
            rq_psn: Some($context.next_receive_psn),
            sq_psn: Some($context.next_send_psn),
            timeout: Some(primary.ack_timeout),
            retry_count: Some($context.retry_count),
            rnr_retry: Some($rnr_retry),
            min_rnr_timer: Some($context.min_rnr_timer),
            // Both fields have three bits.
            max_rd_atomic: Some(1 << $context.log_max_requester),
            max_dest_rd_atomic: Some(1 << $context.log_max_responder),
            ..Default::default()
        };
        Ok(($context.state, attr))
    }};
}
pub(crate) use context_attributes;

impl Qp {
    /// Checks what the card would take for an index or a size. The rest need only fit its field.
    fn check(&self, attr: &QpAttr, port: u8) -> Result {
        let hca = &*self.hca;
        let check_pkey = |port, index| {
            (index < hca.port(port)?.limits.pkeys)
                .then_some(())
                .ok_or(EINVAL)
        };
        attr.port.map(|port| hca.port(port)).transpose()?;
        attr.pkey_index
            .map(|index| check_pkey(port, index))
            .transpose()?;
        attr.path
            .map(|path| checked_route(hca, &rdma::ah::AhAttr { port, ..path }))
            .transpose()?;
        if let Some(alt) = &attr.alt_path {
            checked_route(hca, &alt.address)?;
            check_pkey(alt.address.port, alt.pkey_index)?;
        }
        let within = |depth: Option<u8>, limit| u32::from(depth.unwrap_or(0)) <= limit;
        let fits = within(attr.max_rd_atomic, hca.limits.max_requester)
            && within(attr.max_dest_rd_atomic, hca.plan.rdb_per_qp);
        fits.then_some(()).ok_or(EINVAL)
    }

    pub(super) fn modify(&self, change: &QpChange) -> Result {
        let (hca, attr, kind) = (&*self.hca, &change.attr, self.setup.kind);
        let mut state = self.state.lock();
        let (from, to) = change.transition(kind, state.state)?;
        // In reset the card's context is whatever the number's last owner left.
        if (from == QpState::Reset) != (state.state == QpState::Reset) {
            return Err(EINVAL);
        }
        if to == QpState::Reset {
            return self
                .reset(&mut state)
                .map_err(|failure| hca.card.report(failure));
        }

        if self.listed.get().is_some_and(|qp| qp.take_migration()) {
            state.port = state.alt_port.unwrap_or(state.port);
        }
        let port = attr
            .port
            .filter(|_| !kind.is_special())
            .unwrap_or(state.port);
        self.check(attr, port)?;
        let access = attr.access.unwrap_or(state.access);
        let depth = attr.max_dest_rd_atomic.unwrap_or(state.responder_depth);
        // With no room for reads and atomics, only writes can be served.
        let served = if depth > 0 {
            access
        } else {
            Access::REMOTE_WRITE.when(access.has(Access::REMOTE_WRITE))
        };
        let transition = Transition {
            qp: self,
            attr,
            opcode: opcode(from, to)?,
            port,
            access: (attr.access.is_some() || attr.max_dest_rd_atomic.is_some()).then_some(served),
            state: to_card(&STATES, to)?,
            migration: to_card(
                &MIGRATIONS,
                attr.migration.unwrap_or(MigrationState::Migrated),
            )?,
        };
        if let Some(kernel) = self.kernel.as_ref().filter(|_| from == QpState::Reset) {
            kernel.queues.clear(hca)?;
        }
        if let Some(kernel) = &self.kernel {
            kernel.queues.in_error.store(to == QpState::Error, Relaxed);
        }
        match hca.family.modify_qp(hca, &transition) {
            // Owners drain a queue pair before they let go of the device.
            Err(_) if to == QpState::Error && hca.card.is_stopped() => hca.card.flusher.wake(),
            result => result?,
        }
        (state.state, state.port, state.access, state.responder_depth) = (to, port, access, depth);
        state.alt_port = attr.alt_path.map(|alt| alt.address.port).or(state.alt_port);

        if let Some(kernel) = self.kernel.as_ref().filter(|_| kind.is_special()) {
            let own = &mut *kernel.queues.send_lock.lock();
            own.pkey_index = attr.pkey_index.unwrap_or(own.pkey_index);
            own.qkey = attr.qkey.unwrap_or(own.qkey);
            own.psn = attr.sq_psn.unwrap_or(own.psn);
        }
        match (kind, to) {
            (QpType::Smi, QpState::Rtr) => {
                state.link = Some(hca.family.open_port(hca, port)?);
                hca.port(port)?.changed();
            }
            (_, QpState::Error) => state.link = None,
            _ => {}
        }
        Ok(())
    }

    /// Takes the queue pair from the card.
    pub(super) fn reset(&self, state: &mut State) -> Result<(), Failure> {
        if state.state != QpState::Reset {
            let command = ResetQp {
                qpn: self.setup.qpn,
                how: self.hca.family.reset_modifier(),
            };
            match self.hca.card.try_run(&command) {
                Err(failure) if !self.hca.card.is_stopped() => return Err(failure),
                // Its owner is about to free the buffers of its WQEs.
                Err(_) if self.setup.privileged => self.hca.card.await_quiet(),
                _ => {}
            }
            // The C drivers keep the depth too, and it decides the rights that RST2INIT_QP gives.
            *state = State {
                responder_depth: state.responder_depth,
                ..State::new(self.setup.special_port)
            };
            self.purge();
        }
        Ok(())
    }

    /// Removes the completions that name a kernel queue pair.
    fn purge(&self) {
        for attachment in self.kernel.iter().flat_map(|kernel| &kernel.attachments) {
            // It fails only if the card takes an entry back. Polling drops what is left then.
            let _ = attachment.purge(&self.hca);
        }
    }

    pub(super) fn query(&self) -> Result<QpReport> {
        let (hca, mut state) = (&*self.hca, self.state.lock());
        let mut report = QpReport {
            cap: self.cap(),
            signal_all: self.setup.signal_all,
            ..Default::default()
        };
        if state.state != QpState::Reset {
            let reply = hca.card.run(&QueryQp {
                qpn: self.setup.qpn,
            })?;
            let (seen, mut attr) = hca.family.parse_qp(hca, &reply.0[QP_CONTEXT_OFFSET..])?;
            // Believing a reset that we did not ask for would free memory that the card may have.
            state.state = from_card(&STATES[1..], seen)?;
            if state.state == QpState::Init {
                attr.port = Some(state.port);
            }
            if self.setup.kind.is_datagram() {
                (attr.path, attr.alt_path) = (None, None);
            }
            (report.attr, report.draining) = (attr, seen == hw::QpState::DRAINING);
        }
        report.attr.state = Some(state.state);
        Ok(report)
    }
}
