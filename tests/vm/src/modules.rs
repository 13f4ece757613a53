// SPDX-License-Identifier: GPL-2.0

//! A guest's `/usr/lib/modules/RELEASE`.
//!
//! `updates` holds the driver and the kernel's staged modules. The guest mounts the kernel's own
//! folder of modules at `all`, and reads from there only what it loads. One index covers both.

use crate::host::{link_files, lock, output};
use crate::kernel::{strip, Kernel, Module};
use anyhow::{Context, Result};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Runs depmod on `updates` and on all of the kernel's modules, and leaves its files in `index`.
fn make_index(kernel: &Kernel, updates: &Path, index: &Path) -> Result<()> {
    let new = index.with_extension("new");
    if new.exists() {
        fs::remove_dir_all(&new)?;
    }
    let release = new.join("modules").join(&kernel.release);
    link_files(updates, &release.join("updates"), |_| true)?;
    for file in kernel.modules.values() {
        let link = release
            .join("all")
            .join(file.strip_prefix(&kernel.modules_dir)?);
        fs::create_dir_all(link.parent().context("a module has a folder")?)?;
        symlink(file, link)?;
    }
    for name in ["modules.builtin", "modules.builtin.modinfo"] {
        let list = kernel.modules_dir.join(name);
        if list.exists() {
            fs::copy(list, release.join(name))?;
        }
    }
    let mut depmod = Command::new("depmod");
    depmod.arg("-b").arg(&new);
    output(depmod.args(["-m", "/modules", &kernel.release]))?;
    for dir in ["all", "updates"] {
        fs::remove_dir_all(release.join(dir))?;
    }
    fs::rename(release, index)?;
    Ok(fs::remove_dir_all(new)?)
}

/// The index for `updates`. Reading every module is slow, so an index is kept for as long as the
/// driver needs the same modules and has the same aliases.
fn index(kernel: &Kernel, updates: &Path, driver: Option<&Module>) -> Result<PathBuf> {
    let mut key = DefaultHasher::new();
    if let Some(Module(driver)) = driver {
        for field in ["depends", "softdep", "alias"] {
            output(Command::new("modinfo").args(["-F", field]).arg(driver))?.hash(&mut key);
        }
    }
    let index = kernel.stage.join(format!("index-{:016x}", key.finish()));
    let _lock = lock(&index.with_extension("lock"))?;
    if !index.exists() {
        make_index(kernel, updates, &index)?;
    }
    Ok(index)
}

/// Fills `dir`, and returns its `updates`.
pub(crate) fn make(dir: &Path, kernel: &Kernel, driver: Option<&Module>) -> Result<PathBuf> {
    let updates = dir.join("updates");
    link_files(&kernel.stage.join("modules"), &updates, |_| true)?;
    if let Some(Module(driver)) = driver {
        strip(driver, &updates.join("ib_rhca.ko"))?;
    }
    link_files(&index(kernel, &updates, driver)?, dir, |_| true)?;
    fs::create_dir(dir.join("all"))?;
    Ok(updates)
}
