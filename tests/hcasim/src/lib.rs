// SPDX-License-Identifier: GPL-2.0

//! A model of Mellanox adapters and of the InfiniBand and Ethernet switches between them.
//!
//! A [`fabric::Fabric`] holds all state, has no thread of its own and is told the time, so tests
//! can drive it step by step. [`server`] puts it behind vfio-user sockets and runs it.

/// Writes a line to the log, which is standard error. A closed log is no reason to stop.
macro_rules! log {
    ($($arg:tt)*) => {{
        use std::io::Write;
        let line = format!($($arg)*) + "\n";
        if cfg!(test) {
            // The test runner shows this only for a test that fails.
            eprint!("{line}");
        } else {
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }};
}

mod agent;
mod capture;
pub mod card;
pub mod control;
mod ethernet_switch;
pub mod fabric;
pub mod fault;
pub mod frame;
pub mod import;
mod interrupts;
mod ip;
pub mod memory;
pub mod packet;
mod pci;
pub mod profile;
mod recorder;
pub mod server;
pub mod stats;
pub mod subnet;
#[cfg(test)]
mod tests;
pub mod topology;

use std::process::ExitCode;

/// Ends one of this crate's programs. An error is one line on standard error, and status 2.
pub fn exit_code(program: &str, result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    log!("{program}: {error:#}");
    ExitCode::from(2)
}
