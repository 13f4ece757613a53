// SPDX-License-Identifier: GPL-2.0

//! The program behind `scripts/lab`, which is installed as `hcalab`.

use clap::CommandFactory;
use std::process::ExitCode;

fn usage(program: &str) -> String {
    let options = vm::Options::command()
        .help_template("{options}")
        .render_help();
    format!(
        "\
Boots guests with modelled RDMA cards on one fabric, and runs a command in each.

Usage: {program} GUEST [--and GUEST]...

Each GUEST is [OPTION]... [-- COMMAND [ARG]...]. The last guest has the input, the
output and the exit status, and without a command gives a shell. The others'
commands run until then, and write to standard error. For example:

  {program} --sm --name server --ip 10.0.0.1/24 --and --ip 10.0.0.2/24 -- ping -c 3 server

Options:
{options}"
    )
}

fn main() -> ExitCode {
    let (name, program) = match vm::is_installed() {
        true => ("hcalab", "hcalab"),
        false => ("lab", "scripts/lab"),
    };
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    if words
        .first()
        .is_none_or(|word| word == "--help" || word == "-h")
    {
        print!("{}", usage(program));
        return ExitCode::SUCCESS;
    }
    if vm::is_installed() {
        vm::complete_path();
    }
    let guests = words.split(|word| word == "--and");
    let guests = guests.map(|words| rhca_cli::parse([&[name.into()], words].concat()));
    vm::launch(name, &Vec::from_iter(guests))
}
