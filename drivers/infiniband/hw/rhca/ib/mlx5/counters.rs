// SPDX-License-Identifier: GPL-2.0

//! The port's `counters` and `hw_counters`. Monitors expect both of any device named `mlx5_N`, and
//! node_exporter before procfs 0.16.1 reports no card at all if one of them lacks either.

use super::Mlx5Device;
use crate::{
    hw::{
        mlx5::{
            commands::{QueryCounterSet, QueryVportCounters, ReadRegister},
            Mlx5,
        },
        Family,
    },
    ib::counters::{self, counters, unless_cleared, WORD},
    prelude::*,
};
use prm::{
    mad::{PortCounters, PortCountersExtended},
    mlx5 as hw,
};
use rdma::{
    counters::{Counter, Counters, Scope},
    mad::{Mad, Outcome},
};

// The list below starts with the counters that all firmware has. Later firmware has added those of
// retransmissions, and then those of errors.
const BASIC: usize = 10;
const WITH_RETRANSMISSIONS: usize = 16;

counters! {
    hw::QueueCounters:
    rx_write_requests, rx_read_requests, rx_atomic_requests, rx_dct_connect, out_of_buffer,
    roce_adp_retrans, roce_adp_retrans_to, roce_slow_restart, roce_slow_restart_cnps,
    roce_slow_restart_trans,
    out_of_sequence, duplicate_request, rnr_nak_retry_err, packet_seq_err, implied_nak_seq_err,
    local_ack_timeout_err,
    resp_local_length_error, resp_cqe_error, req_cqe_error, req_remote_invalid_request,
    req_remote_access_errors, resp_remote_access_errors, resp_cqe_flush_error, req_cqe_flush_error,
    req_transport_retries_exceeded, req_rnr_retries_exceeded,
}

impl Counters for Mlx5Device {
    fn counters(&self, _: Scope) -> &'static [Counter] {
        let general = &self.hw.caps.general;
        match (
            general.out_of_sequence_counter && general.retransmission_counters,
            general.error_counters,
        ) {
            (false, _) => &NAMES[..BASIC],
            (true, false) => &NAMES[..WITH_RETRANSMISSIONS],
            (true, true) => NAMES,
        }
    }

    fn read_counters(&self, _: Scope, out: &mut [u64]) -> Result {
        let number = self.counter_set.as_ref().ok_or(EOPNOTSUPP)?.number as u8;
        let read = || {
            self.hw
                .engine()
                .run(&QueryCounterSet { number })
                .map(values)
        };
        unless_cleared(&self.hw.engine().state, out, read)
    }
}

fn errors(card: &Mlx5, port: u8) -> Result<PortCounters> {
    let which = hw::PortErrors {
        port,
        group: hw::INFINIBAND_COUNTERS,
        ..Default::default()
    };
    let errors = card.engine().run(&ReadRegister {
        register: hw::Register::PPCNT,
        which,
    })?;
    Ok(PortCounters {
        port,
        symbol_errors: errors.symbol_errors,
        link_recoveries: errors.link_recoveries,
        link_downs: errors.link_downs,
        receive_errors: errors.receive_errors,
        remote_physical_errors: errors.remote_physical_errors,
        switch_relay_errors: errors.switch_relay_errors,
        transmit_discards: errors.transmit_discards,
        transmit_constraint_errors: errors.transmit_constraint_errors,
        receive_constraint_errors: errors.receive_constraint_errors,
        link_integrity_errors: errors.link_integrity_errors,
        buffer_overruns: errors.buffer_overruns,
        vl15_dropped: errors.vl15_dropped,
        transmit_wait: errors.transmit_wait,
        ..Default::default()
    })
}

fn traffic(card: &Mlx5, port: u8) -> Result<PortCountersExtended> {
    let which = hw::VportCounterQuery {
        port: card.vport(port),
    };
    let counts = card.engine().run(&QueryVportCounters { which })?;
    let sum = u64::wrapping_add;
    Ok(PortCountersExtended {
        port,
        select: 0,
        transmit_words: sum(
            counts.unicast_transmit_bytes,
            counts.multicast_transmit_bytes,
        ) / WORD,
        receive_words: sum(counts.unicast_receive_bytes, counts.multicast_receive_bytes) / WORD,
        transmit_packets: sum(
            counts.unicast_transmit_packets,
            counts.multicast_transmit_packets,
        ),
        receive_packets: sum(
            counts.unicast_receive_packets,
            counts.multicast_receive_packets,
        ),
        unicast_transmit_packets: counts.unicast_transmit_packets,
        unicast_receive_packets: counts.unicast_receive_packets,
        multicast_transmit_packets: counts.multicast_transmit_packets,
        multicast_receive_packets: counts.multicast_receive_packets,
    })
}

/// Fills in the `reply` to a Get of a performance attribute.
pub(super) fn answer(hw: &Mlx5, port: u8, reply: Mad) -> Result<Outcome> {
    counters::answer(reply, || errors(hw, port), || traffic(hw, port))
}
