// SPDX-License-Identifier: GPL-2.0

//! What a guest is made of.

use crate::kernel::{Kernel, Module};
use crate::model::Model;
use crate::protocol::Program;
use crate::root::Root;
use std::ffi::OsString;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// The driver that a guest loads for its cards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Driver {
    /// Linux's own.
    C,
    /// This project's.
    Rust,
    /// Neither; modprobe finds both.
    None,
}

/// What a guest is made of.
#[derive(Clone, Debug)]
pub struct Config {
    /// Its host name, which also names its logs. Guests on one model need different names.
    pub name: String,
    /// The IP address that its name stands for, in all the guests.
    pub address: Option<String>,
    /// Its kernel.
    pub kernel: Arc<Kernel>,
    /// Its programs.
    pub root: Root,
    /// The Rust driver, if the guest is to have it.
    pub module: Option<Module>,
    /// Which of the model's cards it has.
    pub cards: Range<usize>,
    /// The driver to load.
    pub driver: Driver,
    /// Module parameters, as `NAME=VALUE`.
    pub parameters: Vec<String>,
    /// Its memory, as QEMU takes it.
    pub memory: String,
    /// Its number of processors.
    pub cpus: u8,
    /// More for its kernel's command line.
    pub arguments: String,
    /// Whether its cards are behind an IOMMU.
    pub iommu: bool,
    /// The host's folder to mount at `/share`.
    pub share: Option<PathBuf>,
    /// The host's folder to mount at the same path.
    pub workdir: Option<PathBuf>,
    /// Where the user's commands start.
    pub folder: Option<PathBuf>,
    /// What they get in their environment.
    pub variables: Vec<(OsString, OsString)>,
    /// Whether QEMU listens for gdb.
    pub gdb: bool,
    /// The value of QEMU's `-plugin`. Such a guest is emulated even where KVM works.
    pub plugin: Option<String>,
    /// Whether its `/dev/hvc0` is this process's terminal.
    pub terminal: bool,
    /// The time from boot until waits fail.
    pub timeout: Option<Duration>,
}

impl Config {
    /// A guest with no driver and all the cards of `model`.
    pub fn new(kernel: Arc<Kernel>, model: &Model) -> Self {
        Self {
            name: "guest".into(),
            address: None,
            root: Root::of(&kernel),
            kernel,
            module: None,
            cards: 0..model.cards.len(),
            driver: Driver::None,
            parameters: Vec::new(),
            memory: "2G".into(),
            cpus: 2,
            arguments: String::new(),
            iommu: false,
            share: None,
            workdir: None,
            folder: None,
            variables: Vec::new(),
            gdb: false,
            plugin: None,
            terminal: false,
            timeout: None,
        }
    }

    /// How it runs a command that is the user's, or another guest's.
    pub(crate) fn program(&self, argv: Vec<OsString>) -> Program {
        Program {
            argv,
            folder: self.folder.clone(),
            variables: self.variables.clone(),
            paced: false,
        }
    }

    /// Makes it guest `number` of several, which leave each other the host's processors.
    pub fn one_of_several(self, number: usize) -> Self {
        Self {
            name: format!("guest{number}"),
            cpus: 1,
            ..self
        }
    }
}
