// SPDX-License-Identifier: GPL-2.0

//! Command lines whose mistakes are reported in one line.

use clap::error::{ContextKind, ErrorKind};
use std::process::ExitCode;

/// Parses a command line. A mistake ends it with status 2 and one line that names the
/// mistake and the choices.
pub fn parse<T: clap::Parser>(words: impl IntoIterator<Item = std::ffi::OsString>) -> T {
    T::try_parse_from(words).unwrap_or_else(|error| {
        if !error.use_stderr() {
            error.exit();
        }
        let command = T::command();
        eprintln!("{}: {}", command.get_name(), one_line(&command, &error));
        std::process::exit(2)
    })
}

fn one_line(command: &clap::Command, error: &clap::Error) -> String {
    if let (ErrorKind::UnknownArgument, Some(given)) =
        (error.kind(), error.get(ContextKind::InvalidArg))
    {
        let options = command.get_arguments().filter_map(clap::Arg::get_long);
        let options: Vec<_> = options.map(|name| format!("--{name}")).collect();
        return format!(
            "no option '{given}'; the choices are {}",
            options.join(", ")
        );
    }
    let text = error.to_string();
    let summary = text.trim_start_matches("error: ").lines();
    let summary: Vec<_> = summary
        .map(str::trim)
        .take_while(|line| !line.is_empty())
        .collect();
    summary.join(" ")
}

/// Runs `body` with the parsed arguments. Its failure is shown after the program's name.
pub fn run<T: clap::Parser>(body: impl FnOnce(T) -> anyhow::Result<()>) -> ExitCode {
    match body(parse(std::env::args_os())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{}: {error:#}", T::command().get_name());
            ExitCode::FAILURE
        }
    }
}
