// SPDX-License-Identifier: GPL-2.0

//! Checks of the verbs that stock tools do not make, one case for each run.

mod attributes;
mod bench;
mod bounds;
mod data;
mod device;
mod driver_data;
mod errors;
mod fuzz;
mod limits;
mod memory;
mod mlx5;
mod multicast;
mod numbers;
mod offer;
mod queues;
mod raw_packet;
mod removal;
mod rig;
mod states;

use anyhow::{Context, Result};
use std::process::ExitCode;

/// Runs one check between two RDMA devices.
#[derive(clap::Parser)]
#[command(name = "verbs-test")]
pub struct Options {
    /// The case to run
    case: String,
    /// The device that sends requests
    #[arg(short, long, value_name = "NAME")]
    device: String,
    /// The device that answers them [default: the same]
    #[arg(long, value_name = "NAME")]
    peer: Option<String>,
    /// The port of both devices, for the data and queue cases
    #[arg(long, default_value = "1")]
    port: u8,
    /// On a RoCE port, the index of the GID that both devices use
    #[arg(long, default_value = "0", value_name = "INDEX")]
    gid_index: u8,
    /// The seed of all random choices
    #[arg(long, default_value = "1")]
    seed: u64,
    /// How many operations a data case, a timed case or the fuzzer makes
    #[arg(long, default_value = "60")]
    rounds: u64,
    /// state-readers: how long to go on reading; with 0, each thread reads once
    #[arg(long, default_value = "0")]
    seconds: u64,
    /// every-verb: fail this allocation of the kernel's, and print how many more it was to wait for
    #[arg(long, value_name = "N")]
    fail_nth: Option<u32>,
}

type Case = fn(&Options) -> Result<()>;

const CASES: &[(&str, Case)] = &[
    ("port-threads", device::port_threads),
    ("state-readers", device::state_readers),
    ("contexts", device::contexts),
    ("mappings", device::mappings),
    ("software-parsing", mlx5::software_parsing),
    ("wall-clock", mlx5::wall_clock),
    ("hold-queues", mlx5::hold_queues),
    ("raw-states", mlx5::raw_states),
    ("raw-send", raw_packet::send),
    ("not-advertised", mlx5::not_advertised),
    ("rc-data", data::reliable),
    ("uc-data", data::unreliable),
    ("ud-data", data::datagrams),
    ("atomics", data::atomics),
    ("chains", data::chains),
    ("endless", data::endless),
    ("until-removed", removal::until_removed),
    ("doorbells", removal::doorbells),
    ("no-events", removal::no_events),
    ("kept-memory", removal::kept_memory),
    ("local-errors", errors::local),
    ("remote-errors", errors::remote),
    ("short-receive", errors::short_receive),
    ("rnr", errors::receiver_not_ready),
    ("retry-exhaustion", errors::retry_exhaustion),
    ("flush", errors::flush),
    ("cq-overrun", queues::overrun),
    ("cq-resize", queues::resize),
    ("cq-notify", queues::notify),
    ("cq-moderation", queues::moderation),
    ("time-stamps", queues::time_stamps),
    ("srq", queues::shared),
    ("srq-limit", queues::shared_limit),
    ("qp-states", states::transitions),
    ("every-attribute", attributes::every_attribute),
    ("every-object", attributes::every_object),
    ("bounds", bounds::attributes),
    ("sqd", states::drain),
    ("path-migration", states::migration),
    ("pkey-after-migration", states::pkey_after_migration),
    ("gid-index", states::gid_index),
    ("fresh-qpns", numbers::fresh_qpns),
    ("srq-keys", numbers::srq_keys),
    ("multicast", multicast::chains),
    ("two-lids", multicast::two_lids),
    ("leave-without-memory", multicast::leave_without_memory),
    ("iova", memory::iova),
    ("odd-iova", memory::odd_iova),
    ("huge-pages", memory::huge_pages),
    ("long-region", memory::long_region),
    ("reregister", memory::reregister),
    ("windows", memory::windows),
    ("driver-data", driver_data::honest),
    ("foreign-objects", driver_data::foreign),
    ("bad-doorbells", driver_data::doorbells),
    ("absurd-sizes", driver_data::sizes),
    ("unused-input", driver_data::unused_input),
    ("xrc-targets", driver_data::xrc_targets),
    ("forked-doorbells", driver_data::forked),
    ("fuzz", fuzz::calls),
    ("bad-replies", fuzz::bad_replies),
    ("every-verb", fuzz::every_verb),
    ("locked-memory", fuzz::locked_memory),
    ("max-qp", limits::queue_pairs),
    ("max-cq", limits::completion_queues),
    ("max-mr", limits::regions),
    ("max-srq", limits::shared_queues),
    ("max-mtt", limits::translations),
    ("first-send", bench::first_send),
    ("time-query", bench::query),
    ("time-cycle", bench::cycle),
    ("time-connect-1", bench::connect::<1>),
    ("time-connect-8", bench::connect::<8>),
    ("time-small-pages", bench::small_pages),
    ("time-huge-pages", bench::huge_pages),
    ("time-qps", bench::queue_pairs),
    ("time-cqs", bench::completion_queues),
    ("time-regions", bench::regions),
];

/// The number after `name` at the start of a line of `file`.
fn proc_number(file: &str, name: &str) -> Result<u64> {
    let text = std::fs::read_to_string(file)?;
    let rest = text.lines().find_map(|line| line.strip_prefix(name));
    let number = rest.and_then(|rest| rest.split_whitespace().next());
    Ok(number
        .with_context(|| format!("{file} lacks {name}"))?
        .parse()?)
}

fn main() -> ExitCode {
    rhca_cli::run(|options: Options| {
        let names = || Vec::from_iter(CASES.iter().map(|case| case.0)).join(", ");
        let case = CASES.iter().find(|case| case.0 == options.case);
        let case = case
            .with_context(|| format!("no case '{}'; the choices are {}", options.case, names()))?;
        fastrand::seed(options.seed);
        case.1(&options)
    })
}
