// SPDX-License-Identifier: GPL-2.0

//! The program behind `scripts/lab`.

use std::process::ExitCode;

const USAGE: &str = "\
Boots several guests on one modelled fabric.

Usage: scripts/lab GUEST --and GUEST [--and GUEST]...

Each GUEST is the options and the command of scripts/vm. The last guest has the
input, the output and the exit status, and without a command gives a shell. The
others' commands run until then, and write to standard error. For example:

  scripts/lab --driver c --sm --ip 10.0.0.1/24 --and --ip 10.0.0.2/24 -- ping -c 3 10.0.0.1";

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    if words
        .first()
        .is_none_or(|word| word == "--help" || word == "-h")
    {
        println!("{USAGE}");
        return ExitCode::SUCCESS;
    }
    let guests = words.split(|word| word == "--and");
    let guests = guests.map(|words| rhca_cli::parse([&["lab".into()], words].concat()));
    vm::launch("lab", &Vec::from_iter(guests))
}
