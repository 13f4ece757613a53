// SPDX-License-Identifier: GPL-2.0

//! A guest's root: the tool tree, or a copy of it with more Debian packages. An arm64 guest has
//! one of its own.

use crate::host::{env_path, output, top};
use crate::kernel::{script, Kernel};
use anyhow::{bail, Context, Result};
use std::ffi::OsStr;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The status with which `scripts/guest-root` says that it printed a reason and not a folder.
const REJECTED: i32 = 2;

/// The folder from which a guest takes `/usr` and `/etc`.
#[derive(Clone, Debug)]
pub struct Root(PathBuf);

impl Root {
    /// The tool tree itself. To an installed `hcalab`, the machine is that.
    pub fn tree() -> Self {
        match crate::is_installed() {
            true => Self("/".into()),
            false => Self(env_path("RHCA_TREE")),
        }
    }

    /// The tool tree with `packages` added. It is made if the cache does not have it.
    pub fn with_packages(packages: &[impl AsRef<OsStr>]) -> Result<Self> {
        if packages.is_empty() {
            return Ok(Self::tree());
        }
        let output = Command::new(top().join("scripts/guest-root"))
            .args(packages)
            .stderr(Stdio::inherit())
            .output()
            .context("cannot run scripts/guest-root")?;
        let text = String::from_utf8_lossy(&output.stdout);
        let text = text.trim_end_matches('\n');
        match output.status.code() {
            Some(0) => Ok(Self(text.into())),
            Some(REJECTED) => bail!("{text}"),
            _ => bail!("the packages could not be added"),
        }
    }

    /// The usual root of a guest that boots `kernel`.
    pub(crate) fn of(kernel: &Kernel) -> Self {
        let cross = kernel.cross.as_ref();
        cross.map_or_else(Self::tree, |cross| Self(cross.root.clone()))
    }

    /// The same with `packages` added.
    pub fn for_kernel(kernel: &Kernel, packages: &[impl AsRef<OsStr>]) -> Result<Self> {
        if kernel.cross.is_none() {
            return Self::with_packages(packages);
        }
        let mut arguments = vec![OsStr::new("root")];
        arguments.extend(packages.iter().map(AsRef::as_ref));
        script("cross", &arguments).map(Self)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// Writes what a guest keeps in memory to `initramfs`, as a cpio archive: `/etc`, and what
    /// added packages have in `/var`. A kernel unpacks that much faster than 9p could copy it.
    pub(crate) fn archive_state(&self, initramfs: File) -> Result<()> {
        let folders = match self.0 == Self::tree().0 {
            true => "etc",
            false => "etc var",
        };
        let archive = format!(
            "find {folders} -regextype egrep \
                \\( -regex 'var/(cache|log|lib/(apt|dpkg))/.*' -type f -o ! -type l ! -readable \\) \
                -prune -o -print0 | cpio --create --null --format=newc --owner=0:0 --quiet"
        );
        let mut shell = Command::new("sh");
        shell.args(["-c", &archive]).current_dir(&self.0);
        output(shell.stdout(initramfs)).map(drop)
    }
}
