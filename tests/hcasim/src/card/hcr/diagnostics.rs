// SPDX-License-Identifier: GPL-2.0

//! Owns DIAG_RPRT, which reads ConnectX's counts of transport errors.

use super::mailbox;
use crate::card::{
    function::Function,
    outcome::{require, Outcome},
    transport::{
        diagnostics::{Errors, CARD},
        limits::port_number,
    },
};
use prm::{
    cmd::Hcr,
    connectx::{DIAGNOSTICS_BY_PORT, TRANSPORT_ERRORS},
};

pub fn diag_rprt(function: &Function, errors: &Errors, command: &Hcr) -> Outcome {
    let kind = command.control.op_modifier;
    require!(
        kind == TRANSPORT_ERRORS,
        Parameter,
        BAD_PARAM,
        "the model has no report {kind}"
    );
    let by_port = function.profile.dev_cap.flags3 & DIAGNOSTICS_BY_PORT != 0;
    let port = match command.in_modifier {
        0 => CARD,
        port => {
            require!(by_port, Parameter, BAD_PARAM, "ports have no counters");
            port_number(&function.profile, port)?
        }
    };
    let mut counts = errors.counts.get(&port).copied().unwrap_or_default();
    if !by_port {
        (counts.rq_num_dup, counts.sq_num_to) = (0, 0);
    }
    mailbox::reply(function, command, counts)
}
