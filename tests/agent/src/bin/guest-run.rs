// SPDX-License-Identifier: GPL-2.0

//! Runs in a guest, and runs a command in another.

use std::ffi::{OsStr, OsString};
use std::io;
use std::process::ExitCode;
use vm_agent::{client, Call};

/// Runs a command in another guest as ssh would, but needs no network.
#[derive(clap::Parser)]
#[command(name = "guest-run")]
struct Options {
    /// Give the command no input
    #[arg(short, long)]
    no_input: bool,
    /// The guest's name; /rhca/guests lists them
    guest: String,
    /// Its words are joined with spaces, and given to bash
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

fn main() -> ExitCode {
    let options: Options = rhca_cli::parse(std::env::args_os());
    let script = options.command.join(OsStr::new(" "));
    let call = Call::Run(options.guest, vec!["bash".into(), "-c".into(), script]);
    match options.no_input {
        true => client::call("guest-run", &call, io::empty()),
        false => client::call("guest-run", &call, io::stdin()),
    }
}
