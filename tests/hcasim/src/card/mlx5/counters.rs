// SPDX-License-Identifier: GPL-2.0

//! Owns the commands that read a port's counters, and those for sets of queue counters. Each counter
//! starts at what the profile gives.

use super::{
    call::{arguments, named, payload, reply_payload, Call},
    firmware::Parts,
    ports::link,
};
use crate::card::{
    function::Function,
    outcome::{check_reserved, not_owned, require, Outcome},
    transport::{diagnostics::CounterSet, ports::Node},
};
use prm::mlx5::{
    CounterSetQuery, PortErrors, VportCounterQuery, INFINIBAND_COUNTERS, VPORT_COUNTER_QUERY_SIZE,
};

pub fn read_port_errors(function: &Function, node: &Node, call: &mut Call<'_>) -> Outcome {
    let PortErrors { port, group, .. } = payload(function, call)?;
    require!(
        (1..=call.caps.num_ports).contains(&port) && group == INFINIBAND_COUNTERS,
        Parameter,
        BAD_PARAM,
        "port {port} has no group of counters {group:#x}"
    );
    let mut errors = PortErrors {
        port,
        group,
        ..function.profile.mlx5.port_errors
    };
    if let Ok(link) = link(node) {
        // These stop at their largest value.
        macro_rules! add {
            ($($counter:ident),*) => {$(
                let counted = link.counters.$counter.try_into().unwrap_or(!0);
                errors.$counter = errors.$counter.saturating_add(counted);
            )*};
        }
        add!(
            symbol_errors,
            link_downs,
            receive_errors,
            transmit_wait,
            transmit_discards,
            receive_constraint_errors,
            vl15_dropped
        );
    }
    reply_payload(&function.monitor, call, errors)
}

pub fn query_vport(
    Parts {
        function,
        transport,
        ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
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
    let mut reply = function.profile.mlx5.vport_counters;
    let counted = link(&transport.node)
        .map(|link| link.counters.vport())
        .unwrap_or_default();
    macro_rules! add {
        ($($counter:ident),*) => {$(reply.$counter = reply.$counter.wrapping_add(counted.$counter);)*};
    }
    add!(
        unicast_receive_packets,
        unicast_receive_bytes,
        unicast_transmit_packets,
        unicast_transmit_bytes,
        multicast_receive_packets,
        multicast_receive_bytes,
        multicast_transmit_packets,
        multicast_transmit_bytes
    );
    reply_payload(&function.monitor, call, reply)
}

pub fn alloc_set(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    // A number has 8 bits, and 0 stands for no set.
    let numbers = 1..1 + u32::from(call.caps.max_counter_sets.min(u8::MAX.into()));
    let sets = &mut transport.errors.sets;
    let taken = |set| sets.contains_key(&(set as u8));
    let set = objects
        .next_counter_set
        .grant(&function.monitor, call, numbers, taken)?;
    sets.insert(set as u8, CounterSet::default());
    Ok(())
}

pub fn dealloc_set(
    Parts {
        function,
        transport,
        ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let number = named(function, call)?;
    let set = u8::try_from(number)
        .ok()
        .and_then(|set| transport.errors.sets.remove(&set));
    set.map(drop)
        .ok_or_else(|| not_owned("counter set", number))
}

pub fn query_set(
    Parts {
        function,
        transport,
        ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let CounterSetQuery { number } = payload(function, call)?;
    let set = transport.errors.sets.get(&number);
    let CounterSet { errors, others } =
        set.ok_or_else(|| not_owned("counter set", number.into()))?;
    let mut reply = function.profile.mlx5.queue_counters;
    for (counter, counted) in [
        (&mut reply.rx_write_requests, others.rx_write_requests),
        (&mut reply.rx_read_requests, others.rx_read_requests),
        (&mut reply.rx_atomic_requests, others.rx_atomic_requests),
        (&mut reply.out_of_buffer, others.out_of_buffer),
        (&mut reply.resp_cqe_error, others.resp_cqe_error),
        (&mut reply.req_cqe_error, others.req_cqe_error),
        (&mut reply.out_of_sequence, errors.rq_num_oos),
        (&mut reply.duplicate_request, errors.rq_num_dup),
        (&mut reply.rnr_nak_retry_err, errors.sq_num_rnr),
        (&mut reply.packet_seq_err, errors.sq_num_oos),
        (&mut reply.local_ack_timeout_err, errors.sq_num_to),
        (&mut reply.req_rnr_retries_exceeded, errors.sq_num_rree),
        (&mut reply.resp_local_length_error, errors.rq_num_lle),
        (&mut reply.req_remote_invalid_request, errors.sq_num_rire),
        (&mut reply.req_remote_access_errors, errors.sq_num_rae),
        (&mut reply.resp_remote_access_errors, errors.rq_num_rae),
        (
            &mut reply.req_transport_retries_exceeded,
            errors.sq_num_tree,
        ),
        (&mut reply.resp_cqe_flush_error, errors.rq_num_wrfe),
        (&mut reply.req_cqe_flush_error, errors.sq_num_wrfe),
    ] {
        *counter = counter.wrapping_add(counted);
    }
    reply_payload(&function.monitor, call, reply)
}
