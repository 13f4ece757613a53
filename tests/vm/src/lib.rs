// SPDX-License-Identifier: GPL-2.0

//! Boots QEMU guests whose cards are served by `hcasim`, and runs commands in them.
//!
//! `scripts/vm` and the scenario runner are both built on this crate. It expects to run inside
//! the tool tree, where `scripts/env` puts it, or from the package `hcalab`.

mod agent;
mod arch;
mod config;
mod console;
mod files;
mod guest;
mod host;
mod ipxe;
mod kernel;
mod launch;
mod model;
mod modules;
mod monitor;
mod oops;
mod options;
mod package;
mod qemu;
mod relay;
mod root;

pub use agent::Job;
pub use arch::Arch;
pub use config::{Config, Driver};
pub use guest::{Guest, Output};
pub use host::{output, top, RunDir};
pub use ipxe::{run_ipxe, IPXE_PACKAGE};
pub use kernel::{Kernel, KernelChoice, Module};
pub use launch::{launch, FAILED};
pub use model::{Card, Family, Model, Stats, Violation};
pub use options::Options;
pub use package::{complete_path, is_installed};
pub use root::Root;
pub use vm_agent as protocol;
