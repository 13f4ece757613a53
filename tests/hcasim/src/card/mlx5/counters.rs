// SPDX-License-Identifier: GPL-2.0

//! The port's counters. There is no traffic, so they stay as the profile gives them.

use super::firmware::Call;
use crate::card::{
    commands::{check_reserved, not_owned, require, Outcome},
    Card,
};
use prm::{
    mlx5::{
        CounterSetQuery, PortErrors, VportCounterQuery, INFINIBAND_COUNTERS,
        VPORT_COUNTER_QUERY_SIZE,
    },
    Layout,
};

impl Card {
    pub(super) fn read_port_errors(&mut self, call: &mut Call<'_>) -> Outcome {
        let PortErrors { port, group, .. } = self.parse(call.payload(PortErrors::SIZE)?)?;
        require!(
            (1..=self.caps().num_ports).contains(&port) && group == INFINIBAND_COUNTERS,
            Parameter,
            BAD_PARAM,
            "port {port} has no group of counters {group:#x}"
        );
        let errors = PortErrors {
            port,
            group,
            ..self.profile.mlx5.port_errors
        };
        self.reply_payload(call, errors)
    }

    pub(super) fn query_vport_counters(&mut self, call: &mut Call<'_>) -> Outcome {
        const SIZE: usize = VPORT_COUNTER_QUERY_SIZE;
        let VportCounterQuery { port } = self.arguments(call)?;
        check_reserved(call.payload(SIZE)?, &[0; SIZE])?;
        let caps = self.caps();
        let ports = if caps.num_ports == 2 { 1..=2 } else { 0..=0 };
        require!(
            caps.vport_counters && ports.contains(&port),
            Parameter,
            BAD_PARAM,
            "there are no counters for port {port}"
        );
        self.reply_payload(call, self.profile.mlx5.vport_counters)
    }

    pub(super) fn query_counter_set(&mut self, call: &mut Call<'_>) -> Outcome {
        let CounterSetQuery { number } = self.parse(call.payload(CounterSetQuery::SIZE)?)?;
        if !self
            .state
            .mlx5
            .objects
            .counter_sets
            .contains(&number.into())
        {
            return Err(not_owned("counter set", number.into()));
        }
        self.reply_payload(call, self.profile.mlx5.queue_counters)
    }
}
