// SPDX-License-Identifier: GPL-2.0

//! Owns the conversion between a QP context, in either family's form, and common attributes.

use super::{Qp, Role};
use crate::{
    card::{
        function::{protection::Buffer, tables::Tables},
        outcome::Outcome,
        transport::{
            limits::Shape,
            receive_queue::{ReceiveQueue, Source, SIZE_UNIT},
            send_queue::{SendLink, SendQueue},
        },
    },
    frame::Tag,
    profile::{Chip, Profile},
};
use prm::{
    connectx,
    infinihost::{self, RecordType},
    packet::Mac,
    qp::{CommonContext, Migration, QpOptions, Service, QP_CONTEXT_OFFSET},
    Layout,
};

/// Copies the members that two structures have under the same names.
macro_rules! copy {
    ($to:expr, $from:expr, address) => {
        copy!($to, $from, [grh, path_bits, dlid, gid_index, static_rate, hop_limit, traffic_class, flow_label, dgid])
    };
    ($to:expr, $from:expr, route) => {{
        copy!($to, $from, address);
        copy!($to, $from, [pkey_index, ack_timeout]);
    }};
    ($to:expr, $from:expr, common) => {
        copy!($to, $from, [
            service, migration, mtu, log_max_message, uar, remote_qpn, log_max_requester, retry_count,
            next_send_psn, send_cqn, log_max_responder, remote_read, remote_write, remote_atomic,
            min_rnr_timer, next_receive_psn, receive_cqn, qkey
        ])
    };
    ($to:expr, $from:expr, [$($member:ident),*]) => {{
        $($to.$member = $from.$member;)*
    }};
}

/// Where a RoCE packet's VLAN tag comes from.
#[derive(Clone, Copy, Debug)]
pub enum Tagging {
    None,
    /// The port's VLAN table.
    Index(u8),
    Given(Tag),
}

/// What a path has more on an Ethernet port.
#[derive(Clone, Copy, Debug)]
pub struct RocePath {
    pub smac_index: u8,
    pub dmac: Mac,
    pub tagging: Tagging,
}

impl RocePath {
    fn of(path: &connectx::QpPath) -> Option<Self> {
        (path.link_type == connectx::LINK_ETHERNET).then_some(Self {
            smac_index: path.route.path_bits,
            dmac: path.dmac,
            tagging: match path.tagged {
                true => Tagging::Index(path.vlan_index),
                false => Tagging::None,
            },
        })
    }

    fn report(&self, path: &mut connectx::QpPath) {
        (path.link_type, path.dmac) = (connectx::LINK_ETHERNET, self.dmac);
        if let Tagging::Index(index) = self.tagging {
            (path.tagged, path.vlan_index) = (true, index);
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Path {
    pub port: u8,
    pub pkey_index: u8,
    pub sl: u8,
    pub ack_timeout: u8,
    pub rnr_retry: u8,
    pub grh: bool,
    pub path_bits: u8,
    pub dlid: u16,
    pub gid_index: u8,
    pub static_rate: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
    pub dgid: [u8; 16],
    pub roce: Option<RocePath>,
}

impl Path {
    /// The path of a datagram from a QP whose own path is `self`.
    pub fn toward(mut self, av: &prm::qp::AddressVector, link: &SendLink) -> Self {
        copy!(self, av, address);
        let tagging = link.tag.map(|(_, tag)| Tagging::Given(tag));
        let roce = self.roce.map(|own| RocePath {
            dmac: link.dmac,
            tagging: tagging.unwrap_or(Tagging::None),
            ..own
        });
        Self {
            sl: av.sl,
            roce,
            ..self
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes {
    pub service: Service,
    pub migration: Migration,
    pub mtu: u8,
    pub log_max_message: u8,
    pub uar: u32,
    pub remote_qpn: u32,
    pub pd: u32,
    pub primary: Path,
    pub alternate: Path,
    pub log_max_requester: u8,
    pub log_max_responder: u8,
    pub retry_count: u8,
    pub min_rnr_timer: u8,
    pub next_send_psn: u32,
    pub next_receive_psn: u32,
    pub send_cqn: u32,
    pub receive_cqn: u32,
    pub remote_read: bool,
    pub remote_write: bool,
    pub remote_atomic: bool,
    pub qkey: u32,
    pub srqn: Option<u32>,
    pub xrcd: u16,
    pub signal_all_sends: bool,
    pub reserved_lkey: bool,
    pub fast_register: bool,
    pub no_prefetch: bool,
    /// It is QP0 or QP1, whose number says which port it is on.
    pub fixed_port: bool,
    pub roce_v2: bool,
    pub roce_entropy: u16,
    pub keep_vlan: bool,
    pub keep_fcs: bool,
    pub role: Role,
    pub counter_set: u8,
    /// Only mlx5 sets this and the next.
    pub user_index: u32,
    /// An atomic's result is stored big-endian.
    pub big_endian_results: bool,
}

impl Attributes {
    /// Takes from `new` what `options` select.
    pub fn update(&mut self, new: &Self, options: QpOptions, chip: Chip) {
        macro_rules! take {
            ($($option:expr => $($member:ident).+),*) => {$(
                if $option {
                    self.$($member).+ = new.$($member).+;
                }
            )*};
        }
        if options.primary_path {
            copy!(self.primary, new.primary, address);
            self.primary.roce = new.primary.roce;
        }
        // ConnectX keeps the port and the SL in the schedule queue, and one RNR count for both paths.
        let (port, sl, rnr_retry) = match chip {
            Chip::Connectx => (options.sched_queue, options.sched_queue, options.rnr_retry),
            _ => (
                options.port,
                options.primary_path,
                options.infinihost_rnr_retry,
            ),
        };
        if options.alternate_path {
            self.alternate = Path {
                rnr_retry: self.alternate.rnr_retry,
                ..new.alternate
            };
        }
        take!(
            port && !self.fixed_port => primary.port,
            options.counter_index => counter_set,
            sl => primary.sl,
            rnr_retry => primary.rnr_retry,
            options.rnr_retry => alternate.rnr_retry,
            options.pkey_index => primary.pkey_index,
            options.ack_timeout => primary.ack_timeout,
            options.remote_read => remote_read,
            options.remote_write => remote_write,
            options.remote_atomic => remote_atomic,
            options.qkey => qkey,
            options.min_rnr_timer => min_rnr_timer,
            options.max_requester => log_max_requester,
            options.max_responder => log_max_responder,
            options.migration => migration,
            options.retry_count => retry_count
        );
    }
}

#[derive(Clone, Copy)]
pub enum Context {
    Infinihost(infinihost::QpContext),
    Connectx(connectx::QpContext),
}

impl Context {
    pub fn common(&self) -> &CommonContext {
        match self {
            Self::Infinihost(qp) => &qp.common,
            Self::Connectx(qp) => &qp.common,
        }
    }

    pub fn attributes(&self) -> Attributes {
        let (mut to, common) = (Attributes::default(), self.common());
        copy!(to, common, common);
        to.srqn = common.use_srq.then_some(common.srqn);
        match self {
            Self::Infinihost(from) => {
                copy!(to, from, [pd, signal_all_sends]);
                for (to, path) in [
                    (&mut to.primary, from.primary),
                    (&mut to.alternate, from.alternate),
                ] {
                    copy!(to, path.route, route);
                    copy!(to, path, [port, sl, rnr_retry]);
                }
            }
            Self::Connectx(from) => {
                copy!(
                    to,
                    from,
                    [pd, xrcd, reserved_lkey, fast_register, no_prefetch]
                );
                copy!(to, from, [roce_entropy, keep_vlan, keep_fcs]);
                to.roce_v2 = from.roce_mode == connectx::QP_ROCE_V2;
                to.counter_set = from.primary.counter_index;
                for (to, path) in [
                    (&mut to.primary, from.primary),
                    (&mut to.alternate, from.alternate),
                ] {
                    copy!(to, path.route, route);
                    to.sl = path.sl;
                    to.roce = RocePath::of(&path);
                    to.port = u8::from(path.port_index) + 1;
                    to.rnr_retry = from.rnr_retry;
                }
            }
        }
        to
    }

    /// The sizes of its send queue and its receive queue.
    pub fn shapes(&self) -> [Shape; 2] {
        macro_rules! sizes {
            ($qp:ident) => {
                [
                    ($qp.log_sq_size, $qp.log_sq_stride),
                    ($qp.log_rq_size, $qp.log_rq_stride),
                ]
            };
        }
        let sizes = match self {
            Self::Infinihost(qp) => sizes!(qp),
            Self::Connectx(qp) => sizes!(qp),
        };
        sizes.map(|(log_size, log_stride)| Shape {
            log_size,
            log_stride,
        })
    }

    /// The queues of a new QP.
    pub fn queues(&self, tables: &Tables, qpn: u32) -> Outcome<(SendQueue, Option<ReceiveQueue>)> {
        match self {
            Self::Infinihost(qp) => {
                let buffer = Buffer::Region {
                    lkey: qp.wqe_lkey,
                    pd: qp.pd,
                    start: u64::from(qp.wqe_base) << 32,
                };
                let (mut send_record, mut source) = (0, Source::doorbells());
                if tables.chip == Chip::Memfree {
                    send_record = tables.record_address(qp.common.uar, qp.send_record)?;
                    let record = tables.record_address(qp.common.uar, qp.receive_record)?;
                    source = Source::Memfree {
                        record,
                        kind: RecordType::RQ,
                        number: qpn,
                    };
                }
                let receives = ReceiveQueue::ring(
                    source,
                    buffer.clone(),
                    qp.receive_wqe_base,
                    qp.log_rq_size,
                    SIZE_UNIT << qp.log_rq_stride,
                );
                let sends = SendQueue::new(
                    buffer,
                    qp.send_wqe_base,
                    qp.log_sq_size,
                    qp.log_sq_stride,
                    send_record,
                );
                Ok((sends, (!qp.common.use_srq).then_some(receives)))
            }
            Self::Connectx(qp) => {
                let buffer = tables.ring(qp.ring, u64::from(qp.page_offset) * 64)?;
                let receives = qp.record != 0 && !qp.common.use_srq;
                let bytes =
                    |log_size: u8, log_stride: u8| (SIZE_UNIT as u32) << log_size << log_stride;
                let (sq_base, rq_base) = match receives && qp.log_rq_stride > qp.log_sq_stride {
                    true => (bytes(qp.log_rq_size, qp.log_rq_stride), 0),
                    false => (0, bytes(qp.log_sq_size, qp.log_sq_stride)),
                };
                let source = Source::Connectx { record: qp.record };
                let queue = ReceiveQueue::ring(
                    source,
                    buffer.clone(),
                    rq_base,
                    qp.log_rq_size,
                    SIZE_UNIT << qp.log_rq_stride,
                );
                Ok((
                    SendQueue::new(buffer, sq_base, qp.log_sq_size, qp.log_sq_stride, 0),
                    receives.then_some(queue),
                ))
            }
        }
    }

    /// QUERY_QP's mailbox.
    pub fn report(qp: &Qp, profile: &Profile) -> Vec<u8> {
        let from = Attributes {
            next_send_psn: qp.requester.next_psn(),
            next_receive_psn: qp.responder.expected_psn(),
            ..qp.attributes
        };
        let progress = |to: &mut CommonContext| {
            copy!(to, from, common);
            (to.state, to.qpn) = (qp.state, qp.qpn);
            to.sq_wqe_counter = qp.sends.as_ref().map_or(0, |queue| queue.consumed as u16);
            to.rq_wqe_counter = qp.receives.as_ref().map_or(0, |queue| queue.consumed);
        };
        let blank = match profile.chip {
            Chip::Connectx => Self::Connectx(Default::default()),
            _ => Self::Infinihost(Default::default()),
        };
        let context = match qp.context.unwrap_or(blank) {
            Self::Infinihost(mut to) => {
                progress(&mut to.common);
                to.pd = from.pd;
                for (to, path) in [
                    (&mut to.primary, from.primary),
                    (&mut to.alternate, from.alternate),
                ] {
                    copy!(to.route, path, route);
                    copy!(to, path, [port, sl, rnr_retry]);
                    // As in an address vector, port 2's GIDs follow port 1's. `ib_mthca` allows for that.
                    to.route.gid_index |=
                        u8::from(path.port == 2 && path.grh) << profile.dev_lim.log_max_gids.min(7);
                }
                to.encode().to_vec()
            }
            Self::Connectx(mut to) => {
                progress(&mut to.common);
                (to.pd, to.rnr_retry) = (from.pd, from.primary.rnr_retry);
                for (to, path) in [
                    (&mut to.primary, from.primary),
                    (&mut to.alternate, from.alternate),
                ] {
                    copy!(to.route, path, route);
                    (to.port_index, to.sl) = (path.port == 2, path.sl);
                    path.roce.inspect(|roce| roce.report(to));
                }
                to.encode().to_vec()
            }
        };
        [&[0; QP_CONTEXT_OFFSET][..], &context].concat()
    }
}
