// SPDX-License-Identifier: GPL-2.0

//! ConnectX's counters of transport errors, under `mlx4_ib`'s names.

use crate::{
    hw::mlx4::{commands::DiagRprt, Mlx4},
    ib::{
        counters::{counters, unless_cleared},
        verbs::IbDevice,
    },
    icm::IcmFamily,
    prelude::*,
};
use core::ops::Range;
use prm::{checked::Features, connectx::Diagnostics};
use rdma::counters::{Counter, Counters, Scope};

/// The first counters, which no port has.
const CARD_ONLY: usize = 2;
/// The last ones, which came with the firmware that counts for each port.
const LATER: usize = 2;

counters! {
    Diagnostics:
    num_cqovf, rq_num_udsdprd,
    rq_num_lle, sq_num_lle, rq_num_lqpoe, sq_num_lqpoe, rq_num_lpe, sq_num_lpe, rq_num_wrfe,
    sq_num_wrfe, sq_num_mwbe, sq_num_bre, sq_num_rire, rq_num_rire, sq_num_rae, rq_num_rae,
    sq_num_roe, sq_num_tree, sq_num_rree, rq_num_rnr, sq_num_rnr, rq_num_oos, sq_num_oos,
    rq_num_dup, sq_num_to,
}

/// Which of [`NAMES`] this card has for `scope`.
fn shown(features: &Features, scope: Scope) -> Range<usize> {
    match (scope, features.has_port_counters) {
        (Scope::Device, true) => 0..NAMES.len(),
        (Scope::Device, false) => 0..NAMES.len() - LATER,
        (Scope::Port(_), true) => CARD_ONLY..NAMES.len(),
        (Scope::Port(_), false) => 0..0,
    }
}

impl Counters for IbDevice<Mlx4> {
    fn counters(&self, scope: Scope) -> &'static [Counter] {
        let shown = shown(&self.hw.features, scope);
        NAMES.get(shown).unwrap_or_default()
    }

    fn read_counters(&self, scope: Scope, out: &mut [u64]) -> Result {
        let hca = self.hw.hca();
        let port = match scope {
            Scope::Device => 0,
            Scope::Port(port) => port,
        };
        unless_cleared(hca.state(), out, || {
            let reply = hca.engine.run(&DiagRprt { port })?;
            Ok(values(reply).skip(shown(&self.hw.features, scope).start))
        })
    }
}
