// SPDX-License-Identifier: GPL-2.0

//! The program behind `scripts/vm`.

fn main() -> std::process::ExitCode {
    vm::launch("vm", &[rhca_cli::parse(std::env::args_os())])
}
