// SPDX-License-Identifier: GPL-2.0

//! Owns the counts of transport errors: ConnectX's for each port, and mlx5's sets of queue counters.

use super::{limits::port_number, qp::Qp};
use crate::profile::Profile;
use prm::{connectx::Diagnostics, mlx5::QueueCounters, wqe::Syndrome};
use std::collections::BTreeMap;

/// DIAG_RPRT's port for the whole card.
pub const CARD: u8 = 0;

/// Picks one counter.
type Counter = fn(&mut Diagnostics) -> &mut u32;

/// What the QPs of one set of queue counters have met.
#[derive(Clone, Copy, Default)]
pub struct CounterSet {
    pub errors: Diagnostics,
    /// Those of its counters that `errors` has no counterpart of.
    pub others: QueueCounters,
}

/// The counts of the card, of each port and of each set.
#[derive(Default)]
pub struct Errors {
    pub counts: BTreeMap<u8, Diagnostics>,
    pub sets: BTreeMap<u8, CounterSet>,
}

impl Errors {
    fn count(&mut self, port: u8, counter: Counter) {
        let count = counter(self.counts.entry(port).or_default());
        *count = count.wrapping_add(1);
    }

    /// Counts what no port has a counter for.
    pub fn count_for_card(&mut self, counter: Counter) {
        self.count(CARD, counter);
    }

    /// Counts what only a set has a counter for, if `qp` is in one.
    pub fn count_for_set(&mut self, qp: &Qp, counter: fn(&mut QueueCounters) -> &mut u32) {
        if let Some(set) = self.sets.get_mut(&qp.attributes.counter_set) {
            let count = counter(&mut set.others);
            *count = count.wrapping_add(1);
        }
    }

    /// Counts for the card, and for the port and the set of `qp`.
    pub fn count_for_qp(&mut self, profile: &Profile, qp: &Qp, counter: Counter) {
        if let Some(set) = self.sets.get_mut(&qp.attributes.counter_set) {
            let count = counter(&mut set.errors);
            *count = count.wrapping_add(1);
        }
        self.count_for_card(counter);
        if let Ok(port) = port_number(profile, qp.attributes.primary.port.into()) {
            self.count(port, counter);
        }
    }

    /// Counts a CQE with an error.
    pub fn count_syndrome(
        &mut self,
        profile: &Profile,
        qp: &Qp,
        is_send: bool,
        syndrome: Syndrome,
    ) {
        match is_send {
            true => self.count_for_set(qp, |c| &mut c.req_cqe_error),
            false => self.count_for_set(qp, |c| &mut c.resp_cqe_error),
        }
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
        self.count_for_qp(profile, qp, counter);
    }
}
