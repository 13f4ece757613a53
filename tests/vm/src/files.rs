// SPDX-License-Identifier: GPL-2.0

//! A guest's `/rhca`: its own copy of the programs and modules, which no later build disturbs.

use crate::config::{Config, Driver};
use crate::host::{link_files, output, programs};
use crate::model::Card;
use crate::modules;
use anyhow::{ensure, Result};
use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{symlink, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

const RELOAD: &str = include_str!("../reload");

/// The modules that make up `driver` for `cards`, in the order of loading.
pub(crate) fn driver_modules(driver: Driver, cards: &[Card]) -> Vec<&'static str> {
    let mut modules = Vec::new();
    if driver != Driver::C {
        modules.push("ib_rhca");
    }
    for &module in cards.iter().flat_map(|card| card.family.c_modules()) {
        if driver != Driver::Rust && !modules.contains(&module) {
            modules.push(module);
        }
    }
    modules
}

/// The `modprobe.d` lines that give each parameter to those of `modules` that have it.
fn options(parameters: &[String], modules: &[&str], dir: &Path) -> Result<String> {
    let mut known = Vec::new();
    for module in modules.iter().filter(|_| !parameters.is_empty()) {
        let file = dir.join(format!("{module}.ko"));
        if file.exists() {
            let list = output(Command::new("modinfo").arg("--parameters").arg(file))?;
            let names = list.lines().filter_map(|line| line.split_once(':'));
            let names = names
                .map(|(name, _)| name)
                .filter(|name| !name.contains([' ', '\t']));
            known.extend(names.map(|name| (module, name.to_owned())));
        }
    }
    let choices: BTreeSet<_> = known.iter().map(|(_, name)| name.as_str()).collect();
    let mut lines = String::new();
    for parameter in parameters {
        let name = parameter
            .split('=')
            .next()
            .unwrap_or_default()
            .replace('-', "_");
        ensure!(
            choices.contains(name.as_str()),
            "no module parameter '{name}'; the choices are {}",
            Vec::from_iter(choices).join(", ")
        );
        for (module, _) in known.iter().filter(|(_, known)| *known == name) {
            writeln!(lines, "options {module} {parameter}")?;
        }
    }
    Ok(lines)
}

/// Writes the guest's name, the names of `all` the guests, and its `/etc/hosts`, to `dir`.
pub(crate) fn name_guests(dir: &Path, config: &Config, all: &[Config]) -> Result<()> {
    let (mut names, mut hosts) = (String::new(), String::new());
    for Config { name, address, .. } in all {
        writeln!(names, "{name}")?;
        if let Some(address) = address {
            writeln!(hosts, "{address} {name}")?;
        }
    }
    let own = if config.address.is_none() {
        &*config.name
    } else {
        ""
    };
    writeln!(
        hosts,
        "127.0.0.1 localhost {own}\n::1 localhost ip6-localhost"
    )?;
    fs::write(dir.join("hostname"), format!("{}\n", config.name))?;
    fs::write(dir.join("guests"), names)?;
    Ok(fs::write(dir.join("hosts"), hosts)?)
}

/// Fills `dir`.
pub(crate) fn make(dir: &Path, config: &Config, cards: &[Card]) -> Result<()> {
    let cross = config.kernel.cross.as_ref();
    let programs = cross.map_or_else(programs, |cross| cross.programs.clone());
    link_files(&programs, &dir.join("bin"), |name| !name.contains('.'))?;
    if config.module.is_some() {
        fs::write(dir.join("bin/reload"), RELOAD)?;
        fs::set_permissions(dir.join("bin/reload"), fs::Permissions::from_mode(0o755))?;
    }
    // These two tell init what to mount.
    if let Some(workdir) = &config.workdir {
        symlink(workdir, dir.join("workdir"))?;
    }
    if crate::is_installed() {
        File::create(dir.join("whole-root"))?;
    }

    let kernel = &config.kernel;
    let release = dir.join("modules").join(&kernel.release);
    let updates = modules::make(&release, kernel, config.module.as_ref())?;

    let mut rules = options(
        &config.parameters,
        &driver_modules(config.driver, cards),
        &updates,
    )?;
    // A driver takes its cards only when it is loaded by name, even if a guest runs udev.
    for module in driver_modules(Driver::None, cards) {
        writeln!(rules, "blacklist {module}")?;
    }
    fs::create_dir(dir.join("modprobe.d"))?;
    fs::write(dir.join("modprobe.d/vm.conf"), rules)?;

    // It may hold what only this user can read, if the machine is its own tree.
    let mut initramfs = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(dir.join("initramfs"))?;
    io::copy(
        &mut File::open(kernel.stage.join("initramfs"))?,
        &mut initramfs,
    )?;
    config.root.archive_state(initramfs)
}
