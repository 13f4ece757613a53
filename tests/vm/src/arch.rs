// SPDX-License-Identifier: GPL-2.0

//! A guest's architecture, and where the things are that only an arm64 guest needs.

use crate::kernel::script;
use anyhow::Result;
use std::path::{Path, PathBuf};

/// An architecture and a page size, by the name of Debian's kernel for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Arch {
    /// x86-64.
    Amd64,
    /// With pages of 4 KiB.
    Arm64,
    /// With pages of 16 KiB.
    #[value(name = "arm64-16k")]
    Arm64With16k,
}

impl Arch {
    /// Its name for `--arch`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
            Self::Arm64With16k => "arm64-16k",
        }
    }

    /// That of a kernel with this `.config`.
    pub(crate) fn of_config(config: &str) -> Self {
        let has = |option| config.contains(&format!("\nCONFIG_{option}=y"));
        match (has("ARM64"), has("ARM64_16K_PAGES")) {
            (false, _) => Self::Amd64,
            (true, false) => Self::Arm64,
            (true, true) => Self::Arm64With16k,
        }
    }

    /// Where a kernel's build leaves its image.
    pub(crate) fn image(self) -> &'static Path {
        Path::new(match self {
            Self::Amd64 => "arch/x86/boot/bzImage",
            _ => "arch/arm64/boot/Image",
        })
    }

    /// The option that gives a kernel the driver of its guest's serial port.
    pub(crate) fn console_option(self) -> &'static str {
        match self {
            Self::Amd64 => "SERIAL_8250_CONSOLE",
            _ => "SERIAL_AMBA_PL011_CONSOLE",
        }
    }
}

/// What an arm64 guest has in place of the tool tree's.
#[derive(Debug)]
pub(crate) struct Cross {
    pub(crate) qemu: PathBuf,
    /// Its root, with no package added.
    pub(crate) root: PathBuf,
    /// The folder of the workspace's programs.
    pub(crate) programs: PathBuf,
}

impl Cross {
    /// Fetches and builds what is missing. x86-64 needs nothing.
    pub(crate) fn prepare(arch: Arch) -> Result<Option<Self>> {
        if arch == Arch::Amd64 {
            return Ok(None);
        }
        let make = |what: &str| script("cross", &[what.as_ref()]);
        Ok(Some(Self {
            qemu: make("tools")?.join("qemu-system-aarch64"),
            root: make("root")?,
            programs: make("programs")?,
        }))
    }
}
