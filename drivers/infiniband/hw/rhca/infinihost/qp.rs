// SPDX-License-Identifier: GPL-2.0

//! InfiniHost's queue pairs.

use super::InfiniHost;
use crate::{
    cmd::{commands::ConfSpecialQp, Loan},
    context::User,
    hca::Hca,
    queue::Backing,
    verbs::{
        modify::{context_attributes, path_context, qp_context, Transition},
        qp::{QpHal, QpLayout, Wanted},
        send::{CONTROL_SIZE, MAX_HEADERS},
        work::Shape,
    },
};
use kernel::{prelude::*, sync::atomic::Relaxed};
use prm::{
    cmd::Opcode,
    infinihost::{QpContext, QpPath},
    qp::{AddressVector, QpOptions, QpState},
    Layout,
};
use rdma::{
    ah::Rate,
    qp::CreateFlags,
    qp_attr::{QpAttr, QpType},
};
use rhca_uapi::mthca as abi;

/// The code of the largest MTU, 2048 bytes.
const MAX_MTU: u8 = 4;
/// One bit less than a QPN has, as all ones stand for multicast.
const QPN_MASK: u32 = 0x7f_ffff;
/// Tavor's rate codes, as multiples of 2.5 Gb/s.
const TAVOR_RATES: [(u8, u32); 3] = [(1, 1), (3, 2), (2, 4)];
/// The mem-free rate codes, as how often the port's rate is halved.
const MEMFREE_HALVINGS: [(u8, u32); 3] = [(3, 1), (1, 2), (2, 3)];

impl InfiniHost {
    /// Lays the queues out as libmthca does: the receive queue first, with descriptors of at least
    /// 64 bytes.
    fn layout(&self, hca: &Hca, wanted: &Wanted, is_user: bool) -> Result<QpLayout> {
        let (cap, limits) = (&wanted.cap, &hca.limits);
        // The bytes between a send's first segment and its gather list, and the least after it.
        let (overhead, least) = match wanted.kind {
            QpType::Smi | QpType::Gsi => (32, 0),
            QpType::Ud => (48, 0),
            QpType::Uc | QpType::Rc => (16, 32),
            QpType::XrcInitiator | QpType::XrcTarget => return Err(EOPNOTSUPP),
        };
        if wanted.flags != CreateFlags::NONE {
            return Err(EOPNOTSUPP);
        }
        if cap.max_inline_data > 0 && !is_user {
            return Err(EINVAL);
        }

        let shape = |requests: u32, before: u32, list: u32| -> Result<(Shape, u32)> {
            if before + list > limits.max_descriptor {
                return Err(EINVAL);
            }
            let count = if requests == 0 || (is_user && !self.memfree) {
                requests
            } else {
                requests.next_power_of_two()
            };
            let stride = (before + list).max(64).next_power_of_two();
            let room = stride.min(limits.max_descriptor) - before;
            let max_wr = count.min(limits.max_qp_wr);
            Ok((
                Shape {
                    count,
                    shift: stride.trailing_zeros(),
                    offset: 0,
                    max_wr,
                    max_sge: limits.max_sge.min(room / 16),
                },
                room,
            ))
        };
        let list = (cap.max_send_sge * 16)
            .max((cap.max_inline_data + 4).next_multiple_of(16))
            .max(least);
        let (recv, _) = shape(cap.max_recv_wr, CONTROL_SIZE, cap.max_recv_sge * 16)?;
        let (mut send, room) = shape(cap.max_send_wr, CONTROL_SIZE + overhead, list)?;
        send.offset = recv.size().next_multiple_of(1 << send.shift);

        let beside = match wanted.kind {
            QpType::Smi | QpType::Gsi => MAX_HEADERS.next_power_of_two(),
            QpType::Ud if !is_user && !self.memfree => AddressVector::SIZE,
            _ => 0,
        } as u32;
        let side = beside
            .checked_ilog2()
            .map_or(Shape::default(), |shift| Shape {
                count: send.count,
                shift,
                offset: (send.offset + send.size()).next_multiple_of(beside),
                ..Default::default()
            });
        Ok(QpLayout {
            send,
            recv,
            side,
            max_inline: if is_user { room - 4 } else { 0 },
            ..Default::default()
        })
    }
}

fn port_rate(hca: &Hca, port: u8) -> u32 {
    hca.port(port).map_or(0, |port| port.rate.load(Relaxed))
}

impl QpHal for InfiniHost {
    fn special_qps(&self, hca: &Hca) -> Result<KVec<Loan<ConfSpecialQp>>> {
        let mut loans = KVec::new();
        for kind in 0..2 {
            let qpn = hca.plan.special_qpn + 2 * u32::from(kind);
            loans.push(
                hca.card
                    .lend(&ConfSpecialQp { qpn, kind }, ConfSpecialQp { qpn: 0, kind })?,
                GFP_KERNEL,
            )?;
        }
        Ok(loans)
    }

    /// The card checks the bits above the index, which keeps late packets from a new queue pair.
    fn qpn(&self, hca: &Hca, index: u32, tag: u16) -> u32 {
        ((u32::from(tag) << hca.plan.qp.log_count()) | index) & QPN_MASK
    }

    fn kernel_qp(&self, hca: &Hca, wanted: &Wanted) -> Result<QpLayout> {
        Some(self.layout(hca, wanted, false)?)
            .filter(|layout| layout.size() > 0)
            .ok_or(EINVAL)
    }

    fn user_qp(&self, hca: &Hca, wanted: &Wanted, user: &User<'_>) -> Result<(QpLayout, Backing)> {
        let layout = self.layout(hca, wanted, true)?;
        let request: abi::CreateQp = user.data.read()?;
        let records = [
            (request.rq_db_page, request.rq_db_index),
            (request.sq_db_page, request.sq_db_index),
        ];
        Ok((
            layout,
            self.user_backing(user, request.lkey, wanted.pd, &records)?,
        ))
    }

    fn modify_qp(&self, hca: &Hca, t: &Transition<'_>) -> Result {
        let (setup, backing, attr, alt) = (&t.qp.setup, &t.qp.backing, t.attr, t.attr.alt_path);
        let (mtu, log_max_message) = match attr.mtu {
            _ if setup.kind.is_datagram() => (MAX_MTU, 11),
            Some(mtu @ 1..=MAX_MTU) => (mtu, hca.limits.log_max_message),
            Some(_) => return Err(EINVAL),
            None => (0, 0),
        };
        let path = |port, address: Option<rdma::ah::AhAttr>| QpPath {
            port,
            sl: address.map_or(0, |address| address.sl),
            rnr_retry: attr.rnr_retry.unwrap_or(0),
            ..Default::default()
        };
        let sets_port = attr.port.is_some() && !setup.kind.is_special();
        let (alt_address, alt_port) = (
            alt.map(|alt| alt.address),
            alt.map_or(0, |alt| alt.address.port),
        );
        let own_port = if sets_port || setup.kind.is_special() {
            t.port
        } else {
            0
        };
        let index = setup.qpn & (hca.plan.qp.count - 1);
        let reads = attr.max_rd_atomic.unwrap_or(0) > 0;
        let mut rest = QpContext {
            descriptor_events: true,
            mtu,
            log_max_message,
            primary: path_context!(
                QpPath,
                hca,
                t.port,
                attr.path,
                attr.pkey_index,
                attr.timeout,
                path(own_port, attr.path)
            ),
            alternate: path_context!(
                QpPath,
                hca,
                alt_port,
                alt_address,
                alt.map(|alt| alt.pkey_index),
                alt.map(|alt| alt.timeout),
                path(alt_port, alt_address)
            ),
            wqe_lkey: backing.mapping.lkey,
            ack_request_frequency: 10,
            flight_limit: 9,
            send_write: true,
            send_read: reads,
            send_atomic: reads,
            signal_all_sends: setup.signal_all,
            signal_all_receives: true,
            // The card takes the high half from INIT_HCA.
            rdb_address: hca
                .plan
                .responder
                .base
                .wrapping_add(u64::from(index) * u64::from(hca.plan.responder.entry_size))
                as u32,
            ..Default::default()
        };

        // Connections of processes and of the kernel queue apart, so that neither starves the other.
        let schedules = setup.kind == QpType::Rc && t.opcode == Opcode::INIT2RTR_QP;
        let schedule = u8::from(schedules) * if setup.privileged { 1 } else { 2 };
        if self.memfree {
            let QpLayout { send, recv, .. } = &setup.layout;
            (rest.log_sq_size, rest.log_sq_stride) = (send.log_count(), send.log_stride());
            (rest.log_rq_size, rest.log_rq_stride) = (recv.log_count(), recv.log_stride());
            (rest.receive_record, rest.send_record) = (
                backing.records[0].id.try_into()?,
                backing.records[1].id.try_into()?,
            );
            (rest.send_wqe_base, rest.memfree_sched_queue) = (send.offset, schedule);
        } else {
            rest.tavor_sched_queue = schedule;
        }
        let options = QpOptions {
            port: sets_port,
            sched_queue: schedules,
            infinihost_rnr_retry: attr.rnr_retry.is_some(),
            ..Default::default()
        };
        t.run(hca, options, qp_context!(QpContext, hca, t, rest))
    }

    fn reset_modifier(&self) -> u8 {
        3
    }

    fn parse_qp(&self, hca: &Hca, context: &[u8]) -> Result<(QpState, QpAttr)> {
        let context = QpContext::decode(context);
        context_attributes!(
            hca,
            context,
            QpPath,
            |path: &QpPath| path.port,
            context.primary.rnr_retry
        )
    }

    fn encode_rate(&self, hca: &Hca, port: u8, rate: Rate) -> u8 {
        let full = port_rate(hca, port);
        let Some(wanted) = rate.multiple().filter(|&wanted| wanted < full) else {
            return 0;
        };
        let code = match self.memfree {
            true => MEMFREE_HALVINGS
                .iter()
                .find(|(_, halvings)| full <= wanted << halvings)
                .map_or(2, |found| found.0),
            false => TAVOR_RATES
                .iter()
                .find(|(_, multiple)| *multiple == wanted)
                .map_or(0, |found| found.0),
        };
        // All firmware has code 1.
        if hca.limits.static_rates & (1 << code) != 0 {
            code
        } else {
            1
        }
    }

    fn decode_rate(&self, hca: &Hca, port: u8, code: u8) -> Rate {
        let full = port_rate(hca, port);
        let lookup = |table: &[(u8, u32)]| {
            table
                .iter()
                .find(|entry| entry.0 == code)
                .map(|entry| entry.1)
        };
        Rate::from_multiple(match self.memfree {
            // Firmware with only two codes knows only the full rate and the lowest.
            true if hca.limits.static_rates == 0x3 && code != 0 => 1,
            true => full >> lookup(&MEMFREE_HALVINGS).unwrap_or(0),
            false => lookup(&TAVOR_RATES).unwrap_or(full),
        })
    }
}
