// SPDX-License-Identifier: GPL-2.0

//! Runs in a guest, and waits for the others.

use std::process::ExitCode;
use vm_agent::{client, Call};

/// Waits until every guest is at the barrier. It can be used again afterwards.
#[derive(clap::Parser)]
#[command(name = "guest-barrier")]
struct Options {
    /// Wait for only so many guests, this one included
    #[arg(long, value_name = "N")]
    guests: Option<usize>,
    /// Tells one barrier from another
    #[arg(default_value = "default")]
    name: String,
}

fn main() -> ExitCode {
    let Options { guests, name } = rhca_cli::parse(std::env::args_os());
    client::call(
        "guest-barrier",
        &Call::Barrier(name, guests),
        std::io::empty(),
    )
}
