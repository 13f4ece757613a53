// SPDX-License-Identifier: GPL-2.0

//! Owns the commands that read the port's counters. There is no traffic, so they stay as the
//! profile gives them.

use super::{
    firmware::{arguments, reply_payload, Call},
    objects::Numbers,
};
use crate::card::{
    commands::parse,
    function::Function,
    outcome::{check_reserved, not_owned, require, Outcome},
};
use prm::{
    mlx5::{
        CounterSetQuery, PortErrors, VportCounterQuery, INFINIBAND_COUNTERS,
        VPORT_COUNTER_QUERY_SIZE,
    },
    Layout,
};

pub fn read_port_errors(function: &Function, call: &mut Call<'_>) -> Outcome {
    let PortErrors { port, group, .. } = parse(function, call.payload(PortErrors::SIZE)?)?;
    require!(
        (1..=call.caps.num_ports).contains(&port) && group == INFINIBAND_COUNTERS,
        Parameter,
        BAD_PARAM,
        "port {port} has no group of counters {group:#x}"
    );
    let errors = PortErrors {
        port,
        group,
        ..function.profile.mlx5.port_errors
    };
    reply_payload(&function.monitor, call, errors)
}

pub fn query_vport_counters(function: &Function, call: &mut Call<'_>) -> Outcome {
    const SIZE: usize = VPORT_COUNTER_QUERY_SIZE;
    let VportCounterQuery { port } = arguments(function, call)?;
    check_reserved(call.payload(SIZE)?, &[0; SIZE])?;
    let caps = call.caps;
    let ports = if caps.num_ports == 2 { 1..=2 } else { 0..=0 };
    require!(
        caps.vport_counters && ports.contains(&port),
        Parameter,
        BAD_PARAM,
        "there are no counters for port {port}"
    );
    reply_payload(
        &function.monitor,
        call,
        function.profile.mlx5.vport_counters,
    )
}

pub fn query_counter_set(function: &Function, objects: &Numbers, call: &mut Call<'_>) -> Outcome {
    let CounterSetQuery { number } = parse(function, call.payload(CounterSetQuery::SIZE)?)?;
    if !objects.counter_sets.contains(&number.into()) {
        return Err(not_owned("counter set", number.into()));
    }
    reply_payload(
        &function.monitor,
        call,
        function.profile.mlx5.queue_counters,
    )
}
