// SPDX-License-Identifier: GPL-2.0

//! Queue pairs, and the commands that move them between states.

mod context;

pub use context::{Attributes, Path};

use super::{
    commands::{not_owned, require, Outcome},
    placement::Kind,
    protection::Owner,
    receive_queue::ReceiveQueue,
    send_queue::SendQueue,
    transport::{Requester, Responder},
    Card,
};
use crate::profile::Chip;
use context::Context;
use prm::{
    cmd::{Hcr, Opcode, Status, SQD_EVENT},
    event::EventType,
    qp::{Migration, QpOptions, QpState, Service},
};
use std::time::Instant;

const NUMBER_MASK: u32 = 0xff_ffff;
/// TO_RST_QP's opcode modifier bit that allows any state, not only Error.
const FROM_ANY_STATE: u8 = 2;

#[derive(Default)]
pub struct Qp {
    pub qpn: u32,
    pub state: QpState,
    pub attributes: Attributes,
    /// What RST2INIT_QP gave.
    context: Option<Context>,
    pub sends: Option<SendQueue>,
    pub receives: Option<ReceiveQueue>,
    pub requester: Requester,
    pub responder: Responder,
    /// Send an event once the send queue has drained.
    pub report_drained: bool,
    /// It is in the card's list of QPs that have work.
    pub runnable: bool,
    /// The time of its entry among the card's timers.
    pub timer: Option<Instant>,
}

impl Qp {
    pub fn owner(&self) -> Owner {
        Owner {
            pd: self.attributes.pd,
            qpn: self.qpn,
            privileged: self.attributes.reserved_lkey,
        }
    }

    pub fn is_reliable(&self) -> bool {
        [Service::RC, Service::XRC].contains(&self.attributes.service)
    }

    /// The path MTU in bytes.
    pub fn mtu(&self) -> u64 {
        128 << self.attributes.mtu.clamp(1, 5)
    }
}

impl Card {
    /// Runs `act` on a QP, which is out of the card's table meanwhile.
    pub(super) fn with_qp<T>(
        &mut self,
        qpn: u32,
        act: impl FnOnce(&mut Self, &mut Qp) -> T,
    ) -> Option<T> {
        let index = self.tables.placement.index(Kind::Qp, qpn);
        let mut qp = self.state.qps.remove(&index)?;
        let result = act(self, &mut qp);
        self.state.qps.insert(index, qp);
        Some(result)
    }

    /// Gives a doorbell to its QP, if it came through that QP's UAR.
    pub(super) fn ring_qp(&mut self, uar: u32, qpn: u32, note: impl FnOnce(&mut Qp)) {
        let taken = self.with_qp(qpn, |card, qp| {
            (qp.attributes.uar == uar).then(|| {
                note(qp);
                card.wake(qp);
            })
        });
        self.stats.doorbells.ignored += u64::from(taken.flatten().is_none());
    }

    fn add_qp(&mut self, qp: Qp) -> Outcome {
        let index = self.tables.usable(Kind::Qp, qp.qpn)?;
        self.state.qps.insert(index, Box::new(qp));
        self.tables.set_live(Kind::Qp, index, true);
        Ok(())
    }

    /// RST2INIT_QP.
    pub(super) fn create_qp(&mut self, command: &Hcr) -> Outcome {
        let qpn = command.in_modifier & NUMBER_MASK;
        let (_, context) = self.qp_input(command)?;
        // A process can claim that its QP is in Reset, so this is no violation.
        if self.with_qp(qpn, |_, _| ()).is_some() {
            return Err(Status::BAD_QP_STATE.into());
        }
        let mut attributes = context.attributes();
        let service = attributes.service;
        require!(
            service.name().is_some()
                && (service != Service::XRC || self.profile.chip == Chip::Connectx),
            Parameter,
            BAD_PARAM,
            "service type {service}"
        );
        if let Some(cqn) = [attributes.send_cqn, attributes.receive_cqn]
            .into_iter()
            .find(|&cqn| !self.has_cq(cqn))
        {
            return Err(not_owned("CQ", cqn));
        }
        if let Some(srqn) = attributes
            .srqn
            .filter(|srqn| !self.state.srqs.contains_key(srqn))
        {
            return Err(not_owned("SRQ", srqn));
        }
        if service == Service::MLX {
            attributes.primary.port = (qpn & 1) as u8 + 1;
        }
        self.note_kernel_uar(qpn, attributes.uar);
        if let Context::Infinihost(qp) = &context {
            self.check_record_gap(qp.uar, qp.send_record, qp.receive_record)?;
        }
        let (sends, receives) = context.queues(&self.tables, qpn)?;
        let [sq, rq] = context.shapes();
        self.check_qp(&attributes, sq, receives.is_some().then_some(rq))?;
        self.add_qp(Qp {
            qpn,
            state: QpState::INIT,
            attributes,
            context: Some(context),
            sends: Some(sends),
            receives,
            ..Default::default()
        })
    }

    pub(super) fn modify_qp(&mut self, command: &Hcr) -> Outcome {
        use QpState as S;
        let opcode = command.control.opcode;
        let (from, to): (&[QpState], _) = match opcode {
            Opcode::INIT2INIT_QP => (&[S::INIT], S::INIT),
            Opcode::INIT2RTR_QP => (&[S::INIT], S::RTR),
            Opcode::RTR2RTS_QP => (&[S::RTR], S::RTS),
            Opcode::RTS2RTS_QP => (&[S::RTS], S::RTS),
            Opcode::SQERR2RTS_QP => (&[S::SQ_ERROR], S::RTS),
            Opcode::RTS2SQD_QP => (&[S::RTS], S::DRAINING),
            Opcode::SQD2SQD_QP => (&[S::SQD], S::SQD),
            _ => (&[S::SQD], S::RTS),
        };
        let (options, context) = self.qp_input(command)?;
        let new = context.attributes();
        let outcome = self.with_qp(command.in_modifier & NUMBER_MASK, |card, qp| {
            // A QP can fail at any time, so the driver's idea of its state may fairly be stale.
            if !from.contains(&qp.state) {
                return Err(Status::BAD_QP_STATE.into());
            }
            let mut attributes = qp.attributes;
            attributes.update(&new, required(opcode, options), card.profile.chip);
            card.check_reads(&attributes)?;
            if opcode == Opcode::INIT2RTR_QP {
                attributes.mtu = new.mtu;
                attributes.log_max_message = new.log_max_message;
                attributes.remote_qpn = new.remote_qpn;
                let port = attributes.primary.port;
                if !(1..=5).contains(&new.mtu) || !(1..=card.profile.ports()).contains(&port) {
                    return Err(Status::BAD_PARAM.into());
                }
                qp.responder.start(new.next_receive_psn);
            }
            let migrates = (qp.attributes.migration, attributes.migration)
                == (Migration::ARMED, Migration::MIGRATED);
            qp.attributes = attributes;
            qp.state = to;
            match opcode {
                Opcode::RTR2RTS_QP => qp.requester.start(new.next_send_psn),
                Opcode::RTS2SQD_QP => {
                    qp.report_drained = command.in_modifier & SQD_EVENT != 0;
                    card.check_drained(qp);
                }
                _ => {}
            }
            if migrates {
                card.migrate(qp);
            }
            card.wake(qp);
            Ok(())
        });
        outcome.unwrap_or(Err(Status::BAD_QP_STATE.into()))
    }

    /// Moves a QP to its alternate path.
    pub(super) fn migrate(&mut self, qp: &mut Qp) {
        qp.attributes.primary = qp.attributes.alternate;
        qp.attributes.migration = Migration::MIGRATED;
        self.raise_for(EventType::PATH_MIGRATED, qp.qpn);
    }

    pub(super) fn qp_to_error(&mut self, command: &Hcr) -> Outcome {
        let qpn = command.in_modifier & NUMBER_MASK;
        let flushed = self.with_qp(qpn, |card, qp| {
            card.fail_qp(qp, None);
            card.flush(qp);
        });
        match flushed {
            Some(()) => Ok(()),
            None => self.add_qp(Qp {
                qpn,
                state: QpState::ERROR,
                ..Default::default()
            }),
        }
    }

    pub(super) fn qp_to_reset(&mut self, command: &Hcr) -> Outcome {
        let index = self.tables.placement.index(Kind::Qp, command.in_modifier);
        let modifier = command.control.op_modifier;
        let state = self.state.qps.get(&index).map(|qp| qp.state);
        if modifier & FROM_ANY_STATE == 0 && state != Some(QpState::ERROR) {
            return Err(Status::BAD_QP_STATE.into());
        }
        if self.profile.chip != Chip::Connectx && modifier & 1 == 0 {
            self.query_qp(command)?;
        }
        if let Some(qp) = self.state.qps.remove(&index) {
            if let Some(time) = qp.timer {
                self.state.timers.remove(&(time, super::Timer::Qp(index)));
            }
            self.tables.set_live(Kind::Qp, index, false);
        }
        Ok(())
    }

    pub(super) fn query_qp(&mut self, command: &Hcr) -> Outcome {
        let index = self.tables.placement.index(Kind::Qp, command.in_modifier);
        let bytes = match self.state.qps.get(&index) {
            Some(qp) => Context::report(qp, &self.profile),
            None => Context::report(&Qp::default(), &self.profile),
        };
        self.write_mailbox(command, &bytes)
    }

    pub(super) fn conf_special_qp(&mut self, command: &Hcr) -> Outcome {
        let (base, kind) = (
            command.in_modifier & NUMBER_MASK,
            usize::from(command.control.op_modifier),
        );
        let connectx = self.profile.chip == Chip::Connectx;
        require!(
            base % if connectx { 8 } else { 2 } == 0,
            Parameter,
            BAD_PARAM,
            "the special QPs start at {base:#x}"
        );
        let special = &mut self.state.special_qps;
        match special.get_mut(kind) {
            _ if connectx => *special = [base, if base == 0 { 0 } else { base + 2 }],
            Some(first) => *first = base,
            // The raw QPs, which ib_mthca only ever turns off.
            None => require!(base == 0, Parameter, BAD_OP, "the model has no raw QPs"),
        }
        Ok(())
    }
}

/// `options`, with what a transition always sets.
fn required(opcode: Opcode, options: QpOptions) -> QpOptions {
    match opcode {
        Opcode::INIT2RTR_QP => QpOptions {
            primary_path: true,
            sched_queue: true,
            max_responder: true,
            min_rnr_timer: true,
            ..options
        },
        Opcode::RTR2RTS_QP => QpOptions {
            ack_timeout: true,
            retry_count: true,
            rnr_retry: true,
            infinihost_rnr_retry: true,
            max_requester: true,
            ..options
        },
        _ => options,
    }
}
