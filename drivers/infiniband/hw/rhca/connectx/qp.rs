// SPDX-License-Identifier: GPL-2.0

//! ConnectX's queue pairs.

use super::{objects::user_backing, port::MAX_MTU, queues::spare_sends, ring, ConnectX};
use crate::{
    cmd::{commands::ConfSpecialQp, Loan},
    context::User,
    hca::Hca,
    queue::Backing,
    verbs::{
        modify::{context_attributes, path_context, qp_context, Transition},
        qp::{QpHal, QpLayout, Wanted},
        send::CONTROL_SIZE,
        work::Shape,
    },
};
use core::mem::offset_of;
use kernel::prelude::*;
use prm::{
    cmd::{cap, Opcode},
    connectx::{QpContext, QpPath, ReceiveRecord, NO_RQ_SHAPE, STATIC_RATE_OFFSET},
    qp::{QpOptions, QpState},
    Layout,
};
use rdma::{
    ah::Rate,
    mr::Access,
    qp::CreateFlags,
    qp_attr::{QpAttr, QpType},
};
use rhca_uapi::mlx4 as abi;

const MIN_SEND_SHIFT: u32 = 6;
/// The room for the headers of a segmented send.
const LSO_HEADER_ROOM: u32 = 128;
/// The code of 2.5 Gb/s in a path record.
const LOWEST_RATE: u8 = 2;
/// With counters off, this index counts nothing.
const NO_COUNTER: u8 = 0xff;

fn check_options(hca: &Hca, wanted: &Wanted, is_user: bool) -> Result {
    let is_xrc = matches!(wanted.kind, QpType::XrcInitiator | QpType::XrcTarget);
    if !wanted
        .flags
        .within(CreateFlags::LSO | CreateFlags::BLOCK_MULTICAST_LOOPBACK)
        || (is_xrc && !hca.limits.has(cap::XRC))
    {
        return Err(EOPNOTSUPP);
    }
    let may_segment = wanted.kind == QpType::Ud && !is_user && hca.limits.log_max_lso != 0;
    match (wanted.flags.has(CreateFlags::LSO) && !may_segment)
        || (!wanted.own_receives && wanted.cap.max_recv_wr > 0)
    {
        true => Err(EINVAL),
        false => Ok(()),
    }
}

/// Lays out the receive queue beside `send`. The queue with the longer descriptors comes first.
fn beside(hca: &Hca, wanted: &Wanted, mut send: Shape, inline_receive: u32) -> QpLayout {
    let mut recv = Shape::default();
    if wanted.own_receives {
        let (count, max_sge) = (
            wanted.cap.max_recv_wr.next_power_of_two(),
            wanted.cap.max_recv_sge.next_power_of_two(),
        );
        let shift = (max_sge * 16)
            .max(inline_receive)
            .checked_ilog2()
            .unwrap_or(0);
        recv = Shape {
            count,
            shift,
            offset: 0,
            max_wr: count,
            max_sge,
        };
    }
    if recv.shift > send.shift {
        send.offset = recv.size();
    } else {
        recv.offset = send.size();
    }
    send.max_sge = send.max_sge.min(hca.limits.max_sge);
    QpLayout {
        send,
        recv,
        inline_receive: inline_receive != 0,
        ..Default::default()
    }
}

/// The members of a path that put it in the schedule queue of `port` and `sl`.
fn scheduled(port: u8, sl: u8) -> QpPath {
    QpPath {
        sched_high: true,
        port_index: port == 2,
        sl,
        sched_low: 3,
        ..Default::default()
    }
}

impl QpHal for ConnectX {
    fn special_qps(&self, hca: &Hca) -> Result<KVec<Loan<ConfSpecialQp>>> {
        let mut loans = KVec::new();
        loans.push(
            hca.card.lend(
                &ConfSpecialQp {
                    qpn: hca.plan.special_qpn,
                    kind: 0,
                },
                ConfSpecialQp { qpn: 0, kind: 0 },
            )?,
            GFP_KERNEL,
        )?;
        Ok(loans)
    }

    fn kernel_qp(&self, hca: &Hca, wanted: &Wanted) -> Result<QpLayout> {
        check_options(hca, wanted, false)?;
        let (cap, limits) = (&wanted.cap, &hca.limits);
        // The most that comes before the gather list, or after it on QP0 and QP1.
        let overhead = CONTROL_SIZE
            + match wanted.kind {
                QpType::Smi | QpType::Gsi => 112,
                QpType::Ud if wanted.flags.has(CreateFlags::LSO) => 48 + LSO_HEADER_ROOM,
                QpType::Ud | QpType::Rc => 48,
                QpType::Uc => 16,
                QpType::XrcInitiator | QpType::XrcTarget => 0,
            };
        let size = overhead + cap.max_send_sge.max(1) * 16;
        if size > limits.max_descriptor {
            return Err(EINVAL);
        }
        let shift = size
            .next_power_of_two()
            .trailing_zeros()
            .max(MIN_SEND_SHIFT);
        let count = (cap.max_send_wr + spare_sends(shift)).next_power_of_two();
        let max_sge = (limits.max_descriptor.min(1 << shift) - overhead) / 16;
        Ok(beside(
            hca,
            wanted,
            Shape {
                count,
                shift,
                offset: 0,
                max_wr: count - spare_sends(shift),
                max_sge,
            },
            0,
        ))
    }

    fn user_qp(&self, hca: &Hca, wanted: &Wanted, user: &User<'_>) -> Result<(QpLayout, Backing)> {
        check_options(hca, wanted, true)?;
        let (cap, limits) = (&wanted.cap, &hca.limits);
        let request: abi::CreateQp = user
            .data
            .read_at_least(offset_of!(abi::CreateQp, reserved))?;
        let (log_count, shift) = (
            u32::from(request.log_sq_bb_count),
            u32::from(request.log_sq_stride),
        );
        let receives_fit = match wanted.own_receives {
            true => {
                cap.max_recv_wr > 0
                    && cap.max_recv_sge > 0
                    && request.inl_recv_sz <= limits.max_inline_receive
            }
            false => request.inl_recv_sz == 0,
        };
        if !receives_fit
            || log_count > limits.max_wqes.trailing_zeros()
            || !(MIN_SEND_SHIFT..=limits.max_descriptor.next_power_of_two().trailing_zeros())
                .contains(&shift)
        {
            return Err(EINVAL);
        }

        // The provider works out what the send queue holds, so its wishes are reported back.
        let send = Shape {
            count: 1 << log_count,
            shift,
            offset: 0,
            max_wr: cap.max_send_wr,
            max_sge: cap.max_send_sge,
        };
        let layout = QpLayout {
            max_inline: cap.max_inline_data,
            no_prefetch: request.sq_no_prefetch != 0,
            ..beside(hca, wanted, send, request.inl_recv_sz)
        };
        let record = wanted
            .own_receives
            .then_some((request.db_addr, ReceiveRecord::SIZE));
        // Inline receives make the card write to the queue.
        let access = Access::LOCAL_WRITE.when(layout.inline_receive);
        Ok((
            layout,
            user_backing(
                user,
                (request.buf_addr, layout.size().into()),
                access,
                record,
            )?,
        ))
    }

    fn modify_qp(&self, hca: &Hca, t: &Transition<'_>) -> Result {
        let (setup, backing, attr, alt) = (&t.qp.setup, &t.qp.backing, t.attr, t.attr.alt_path);
        let (mtu, log_max_message) = match (setup.kind, attr.mtu) {
            (QpType::Smi | QpType::Gsi, _) => (MAX_MTU, 11),
            (QpType::Ud, _) if setup.flags.has(CreateFlags::LSO) => {
                (MAX_MTU, hca.limits.log_max_lso)
            }
            (QpType::Ud, _) => (MAX_MTU, 13),
            (_, Some(mtu @ 1..=MAX_MTU)) => (mtu, hca.limits.log_max_message),
            (_, Some(_)) => return Err(EINVAL),
            (_, None) => (0, 0),
        };

        // The schedule queue is all that says which port a path uses.
        let (to_rtr, moves) = (
            t.opcode == Opcode::INIT2RTR_QP,
            t.opcode == Opcode::SQD2SQD_QP && attr.port.is_some(),
        );
        let mut own = match attr.path {
            Some(path) => scheduled(t.port, path.sl),
            None if to_rtr && setup.kind == QpType::Smi => QpPath {
                sched_high: false,
                ..scheduled(t.port, 0xf)
            },
            None if to_rtr => scheduled(t.port, 0),
            None if moves => QpPath {
                port_index: t.port == 2,
                ..Default::default()
            },
            None => QpPath::default(),
        };
        own.counter_index = if to_rtr { NO_COUNTER } else { 0 };
        let (alt_address, alt_port) = (
            alt.map(|alt| alt.address),
            alt.map_or(0, |alt| alt.address.port),
        );
        let other = alt_address.map_or(QpPath::default(), |address| {
            scheduled(address.port, address.sl)
        });

        let QpLayout {
            send,
            recv,
            no_prefetch,
            inline_receive,
            ..
        } = setup.layout;
        let no_rq = recv.count == 0;
        let (log_rq_size, log_rq_stride) = match no_rq {
            true => NO_RQ_SHAPE,
            false => (recv.log_count(), recv.log_stride()),
        };
        let mut rest = QpContext {
            mtu,
            log_max_message,
            log_sq_size: send.log_count(),
            log_sq_stride: send.log_stride(),
            no_rq,
            log_rq_size,
            log_rq_stride,
            primary: path_context!(
                QpPath,
                hca,
                t.port,
                attr.path,
                attr.pkey_index,
                attr.timeout,
                own
            ),
            alternate: path_context!(
                QpPath,
                hca,
                alt_port,
                alt_address,
                alt.map(|alt| alt.pkey_index),
                alt.map(|alt| alt.timeout),
                other
            ),
            ack_request_frequency: 8,
            rnr_retry: attr.rnr_retry.unwrap_or(0),
            fast_register: setup.privileged,
            inline_receive,
            ..Default::default()
        };
        if t.opcode == Opcode::RST2INIT_QP {
            (rest.no_prefetch, rest.reserved_lkey, rest.xrcd) =
                (no_prefetch, setup.privileged, setup.xrcdn.try_into()?);
            rest.ring = ring(backing.mapping.mtt()?)?;
            if !no_rq {
                rest.record = backing.records[0].id;
            }
        }
        let options = QpOptions {
            sched_queue: attr.path.is_some() || moves,
            ..Default::default()
        };
        t.run(hca, options, qp_context!(QpContext, hca, t, rest))
    }

    fn reset_modifier(&self) -> u8 {
        2
    }

    fn parse_qp(&self, hca: &Hca, context: &[u8]) -> Result<(QpState, QpAttr)> {
        let context = QpContext::decode(context);
        context_attributes!(
            hca,
            context,
            QpPath,
            |path: &QpPath| 1 + u8::from(path.port_index),
            context.rnr_retry
        )
    }

    /// Takes the highest code that the card has, and that is not above the one asked for.
    fn encode_rate(&self, hca: &Hca, _port: u8, rate: Rate) -> u8 {
        if rate.0 == 0 {
            return 0;
        }
        let lowest = LOWEST_RATE + STATIC_RATE_OFFSET;
        let codes = lowest..=rate.0.saturating_add(STATIC_RATE_OFFSET).min(15);
        codes
            .rev()
            .find(|code| hca.limits.static_rates & (1 << code) != 0)
            .unwrap_or(lowest)
    }

    fn decode_rate(&self, _: &Hca, _port: u8, code: u8) -> Rate {
        Rate(code.saturating_sub(STATIC_RATE_OFFSET))
    }
}
