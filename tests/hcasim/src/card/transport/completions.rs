// SPDX-License-Identifier: GPL-2.0

//! Reports a QP's completions. It fails a QP, and flushes what that holds.

use super::{cq::Completion, qp::Qp, receive_queue::MAX_CHAINS, Transport};
use crate::{card::function::Function, profile::Chip};
use prm::{
    event::{EventType, ObjectEvent},
    mlx5::QueueType,
    qp::{QpState, Service},
    wqe::Syndrome,
    Layout,
};
use std::{ops::Range, time::Duration};

/// How soon, and at the least how often, a failed QP's doorbell record is read for more to flush.
const FLUSH_POLL: Range<Duration> = Duration::from_millis(1)..Duration::from_millis(250);

impl Transport {
    /// Moves a QP to Error, with an event if no CQE tells of it. Its next turn flushes it.
    pub fn fail_qp(&mut self, function: &mut Function, qp: &mut Qp, event: Option<EventType>) {
        if qp.state != QpState::ERROR {
            qp.state = QpState::ERROR;
            qp.responder.failed_at = Some(function.now);
            qp.responder.report_last_wqe = qp.attributes.srqn.is_some();
            if let Some(event) = event {
                // mlx5's EQs take the kind of queue from the subtype, which is 0 for a QP.
                let queue = if qp.attributes.role.is_sq() {
                    QueueType::SQ
                } else {
                    QueueType::QP
                };
                let data = ObjectEvent {
                    number: qp.qpn,
                    syndrome: 0,
                };
                self.events.raise(function, event, queue.0, data.encode());
            }
            self.wake(qp);
        }
    }

    /// Writes a CQE of a QP, which fails if its CQ does.
    pub(super) fn report(
        &mut self,
        function: &mut Function,
        qp: &mut Qp,
        cqn: u32,
        completion: Completion,
    ) {
        if let Some(syndrome) = completion.error {
            self.errors
                .count_syndrome(&function.profile, qp, completion.is_send, syndrome);
        }
        let xrc_srq = completion
            .srqn
            .filter(|_| qp.attributes.service == Service::XRC);
        let xrc_srq = xrc_srq.and_then(|srqn| self.srqs.queues.get(&srqn));
        let user_index = xrc_srq.map_or(qp.attributes.user_index, |srq| srq.user_index);
        if self
            .cqs
            .complete(
                function,
                &mut self.events,
                &mut self.errors,
                cqn,
                &Completion {
                    qpn: qp.qpn,
                    user_index,
                    ..completion
                },
            )
            .is_err()
        {
            self.fail_qp(function, qp, Some(EventType::WQ_CATASTROPHIC));
        }
    }

    /// Completes requests with an error: the first with `syndrome`, and the rest as flushed. Each is
    /// given by its id, and by whether a doorbell of its own announced it.
    pub(super) fn report_failed(
        &mut self,
        function: &mut Function,
        qp: &mut Qp,
        is_send: bool,
        requests: &[(u32, bool)],
        mut syndrome: Syndrome,
    ) {
        let cqn = if is_send {
            qp.attributes.send_cqn
        } else {
            qp.attributes.receive_cqn
        };
        // Tavor writes one CQE, and the driver follows the links to the rest.
        let batch = if function.profile.chip == Chip::Tavor {
            MAX_CHAINS
        } else {
            1
        };
        for requests in requests.chunks(batch) {
            let doorbell_count = requests[1..]
                .iter()
                .filter(|(_, doorbell)| *doorbell)
                .count() as u16;
            let completion = Completion {
                wqe: requests[0].0,
                is_send,
                error: Some(syndrome),
                doorbell_count,
                ..Default::default()
            };
            self.report(function, qp, cqn, completion);
            syndrome = Syndrome::FLUSHED;
        }
    }

    /// Completes whatever a QP in an error state holds.
    pub fn flush(&mut self, function: &mut Function, qp: &mut Qp) {
        if [QpState::SQ_ERROR, QpState::ERROR].contains(&qp.state) {
            self.flush_sends(function, qp, Syndrome::FLUSHED);
        }
        let Some(since) = qp.responder.failed_at else {
            return;
        };
        self.abort_receive(function, qp, Syndrome::FLUSHED);
        if std::mem::take(&mut qp.responder.report_last_wqe) {
            self.events
                .raise_for(function, EventType::LAST_WQE_REACHED, qp.qpn);
        }
        let Some(queue) = &mut qp.receives else {
            return;
        };
        let taken = std::iter::from_fn(|| queue.take(&function.tables).ok().flatten());
        let requests = Vec::from_iter(taken.take(MAX_CHAINS).map(|receive| (receive.id, true)));
        self.report_failed(function, qp, false, &requests, Syndrome::FLUSHED);
        if function.profile.chip != Chip::Tavor {
            // Receives come with no doorbell.
            self.wake_at(
                &function.tables,
                qp,
                function.now + ((function.now - since) / 4).clamp(FLUSH_POLL.start, FLUSH_POLL.end),
            );
        }
    }
}
