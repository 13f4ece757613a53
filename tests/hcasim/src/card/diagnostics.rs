// SPDX-License-Identifier: GPL-2.0

//! ConnectX's counts of transport errors, and its warnings of heat and of cables.

use super::{
    commands::{require, Outcome},
    qp::Qp,
    Card,
};
use crate::{fault::Warning, profile::Family};
use prm::{
    cmd::Hcr,
    connectx::{Diagnostics, DIAGNOSTICS_BY_PORT, TRANSPORT_ERRORS},
    event::{self, CableEvent, EventType, TemperatureEvent},
    wqe::Syndrome,
    Layout,
};
use std::collections::BTreeMap;

/// DIAG_RPRT's port for the whole card.
const CARD: u8 = 0;
const TOO_HOT: TemperatureEvent = TemperatureEvent {
    current: 112,
    threshold: 105,
};

/// Picks one counter.
type Counter = fn(&mut Diagnostics) -> &mut u32;

/// The counts of the card, and of each port.
#[derive(Default)]
pub struct Errors(BTreeMap<u8, Diagnostics>);

impl Errors {
    fn count(&mut self, port: u8, counter: Counter) {
        let count = counter(self.0.entry(port).or_default());
        *count = count.wrapping_add(1);
    }
}

impl Card {
    /// Counts what no port has a counter for.
    pub(super) fn count_for_card(&mut self, counter: Counter) {
        self.state.errors.count(CARD, counter);
    }

    /// Counts for the card, and for the port of `qp`.
    pub(super) fn count_for_qp(&mut self, qp: &Qp, counter: Counter) {
        self.count_for_card(counter);
        if let Ok(port) = self.port_number(qp.attributes.primary.port.into()) {
            self.state.errors.count(port, counter);
        }
    }

    /// Counts a completion with an error.
    pub(super) fn count_syndrome(&mut self, qp: &Qp, is_send: bool, syndrome: Syndrome) {
        let counter: Counter = match (syndrome, is_send) {
            (Syndrome::LOCAL_LENGTH, false) => |c| &mut c.rq_num_lle,
            (Syndrome::LOCAL_LENGTH, true) => |c| &mut c.sq_num_lle,
            (Syndrome::LOCAL_QP_OPERATION, false) => |c| &mut c.rq_num_lqpoe,
            (Syndrome::LOCAL_QP_OPERATION, true) => |c| &mut c.sq_num_lqpoe,
            (Syndrome::LOCAL_PROTECTION, false) => |c| &mut c.rq_num_lpe,
            (Syndrome::LOCAL_PROTECTION, true) => |c| &mut c.sq_num_lpe,
            (Syndrome::FLUSHED, false) => |c| &mut c.rq_num_wrfe,
            (Syndrome::FLUSHED, true) => |c| &mut c.sq_num_wrfe,
            (Syndrome::WINDOW_BIND, _) => |c| &mut c.sq_num_mwbe,
            (Syndrome::BAD_RESPONSE, _) => |c| &mut c.sq_num_bre,
            (Syndrome::REMOTE_INVALID_REQUEST, _) => |c| &mut c.sq_num_rire,
            (Syndrome::REMOTE_ACCESS, _) => |c| &mut c.sq_num_rae,
            (Syndrome::REMOTE_OPERATION, _) => |c| &mut c.sq_num_roe,
            (Syndrome::RETRY_EXCEEDED, _) => |c| &mut c.sq_num_tree,
            (Syndrome::RNR_RETRY_EXCEEDED, _) => |c| &mut c.sq_num_rree,
            _ => return,
        };
        self.count_for_qp(qp, counter);
    }

    pub(super) fn diag_rprt(&mut self, command: &Hcr) -> Outcome {
        let kind = command.control.op_modifier;
        require!(
            kind == TRANSPORT_ERRORS,
            Parameter,
            BAD_PARAM,
            "the model has no report {kind}"
        );
        let by_port = self.profile.dev_cap.flags3 & DIAGNOSTICS_BY_PORT != 0;
        let port = match command.in_modifier {
            0 => CARD,
            port => {
                require!(by_port, Parameter, BAD_PARAM, "ports have no counters");
                self.port_number(port)?
            }
        };
        let mut counts = self.state.errors.0.get(&port).copied().unwrap_or_default();
        if !by_port {
            (counts.rq_num_dup, counts.sq_num_to) = (0, 0);
        }
        self.reply(command, counts)
    }

    /// Raises the event of `warning`, if this card has it and the driver has turned it on.
    pub(super) fn warn(&mut self, warning: Warning) {
        if self.profile.family != Family::ConnectX || self.is_dead() {
            return;
        }
        let cable = EventType::RECOVERABLE_ERROR;
        match warning {
            Warning::Overheat => self.raise(
                EventType::FATAL_WARNING,
                event::OVERHEATED,
                TOO_HOT.encode(),
            ),
            _ if !self.reports_cables() => {}
            Warning::BadCable(port) => {
                self.raise(cable, event::BAD_CABLE, CableEvent { port }.encode())
            }
            Warning::UnsupportedCable => {
                self.raise(cable, event::UNSUPPORTED_CABLE, Default::default())
            }
        }
    }
}
