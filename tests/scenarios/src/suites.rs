// SPDX-License-Identifier: GPL-2.0

//! Every suite.

mod arm64;
mod bench;
mod bring_up;
mod client;
mod comparison;
mod debug;
mod devices;
mod engine;
mod ethernet;
mod ethernet_debug;
mod fabric;
mod faults;
mod host;
mod inside;
mod ipxe;
mod jobs;
mod lifetimes;
mod messages;
mod mlx5;
mod monitors;
mod oddities;
mod owner;
mod port_types;
mod profiles;
mod query;
mod quirks;
mod raw_packet;
mod rdma_core;
mod recovery;
mod roce;
mod sleep;
mod stopping;
mod subnet;
mod sweeps;
mod tables;
mod tools;
mod topology;
mod verbs;
mod vm;
mod workloads;

use crate::lan;
use crate::suite::Suite;
#[cfg(test)]
pub use host::scratch;
pub use topology::hcasim_topology;

/// The six cards.
const CARDS: [&str; 6] = [
    "tavor",
    "arbel-compat",
    "arbel",
    "sinai",
    "connectx2",
    "connectx3",
];
/// mlx5 with an InfiniBand port.
const MLX5: &str = "connectx5-ib";
/// One card of each queue format, but for mlx5.
const FORMATS: [&str; 3] = ["tavor", "sinai", "connectx3"];

/// The suites in the order of starting: the fast layers, then the long suites, then short ones,
/// so that the workers end together.
pub fn all() -> Vec<Suite> {
    let mut suites = vec![host::quick(), debug::traffic()];
    suites.extend(comparison::suites());
    suites.extend([
        devices::suite(),
        mlx5::suite(),
        mlx5::infiniband(),
        debug::kunit(),
        raw_packet::suite(),
    ]);
    suites.push(ethernet::suite());
    suites.extend(roce::suites());
    suites.extend(ethernet_debug::suites());
    suites.extend(port_types::suites());
    suites.extend(verbs::pairs());
    suites.extend(CARDS.map(debug::cycles));
    suites.push(mlx5::cycles());
    suites.push(recovery::suite(MLX5));
    suites.extend(FORMATS.map(recovery::suite));
    suites.extend(["connectx3-dual", "tavor"].map(lifetimes::checked));
    suites.extend([stopping::suite(), lifetimes::unbinding(), faults::suite()]);
    suites.push(faults::mlx5());
    suites.extend(oddities::suites());
    suites.extend(sweeps::CARDS.map(sweeps::suite));
    suites.extend([false, true].map(sweeps::ethernet));
    suites.extend(fabric::suites());
    suites.extend(topology::suites());
    suites.extend(workloads::suites());
    suites.extend(sleep::suites());
    suites.extend([
        subnet::suite(),
        ipxe::suite(),
        profiles::suite(),
        quirks::suite(),
        monitors::suite(),
        monitors::exporter(),
        inside::suite(),
        inside::dumps(),
        owner::suite(),
        bring_up::commands(),
        bring_up::variants(),
        engine::suite(),
        vm::suite(),
        jobs::suite(),
        host::user_kernel(),
    ]);
    suites.extend([verbs::mixed(), verbs::behind_iommu(), host::demo()]);
    suites.extend(arm64::FLAVOURS.map(arm64::suite));
    suites.extend(FORMATS.map(rdma_core::suite));
    suites.extend([MLX5, "connectx5", lan::PRO].map(rdma_core::suite));
    suites.extend(["sinai", "connectx3", MLX5].map(bench::suite));
    suites.push(bench::ethernet());
    suites.extend(bench::topology::suites());
    suites.extend(bench::instructions::suites());
    suites.extend(["connectx2", "connectx3"].map(verbs::kdump_limits));
    suites.extend(CARDS.map(verbs::limits));
    suites
}
