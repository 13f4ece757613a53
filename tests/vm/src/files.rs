// SPDX-License-Identifier: GPL-2.0

//! A guest's `/rhca`: its own copy of the programs and modules, which no later build disturbs.

use crate::guest::{Config, Driver};
use crate::host::{output, programs, top};
use crate::kernel::strip;
use crate::model::Card;
use anyhow::{ensure, Result};
use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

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

/// Links every file of `from` whose name `wanted` accepts into `to`.
fn link_files(from: &Path, to: &Path, wanted: impl Fn(&str) -> bool) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        if entry.file_type()?.is_file() && wanted(&entry.file_name().to_string_lossy()) {
            fs::hard_link(entry.path(), to.join(entry.file_name()))?;
        }
    }
    Ok(())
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

/// Fills `dir`.
pub(crate) fn make(dir: &Path, config: &Config, cards: &[Card]) -> Result<()> {
    link_files(&programs(), &dir.join("bin"), |name| !name.contains('.'))?;
    fs::copy(top().join("tests/vm/reload"), dir.join("bin/reload"))?;

    let kernel = &config.kernel;
    let modules = dir.join("modules").join(&kernel.release);
    link_files(&kernel.stage.join("modules"), &modules, |_| true)?;
    if let Some(module) = &config.module {
        strip(&module.0, &modules.join("ib_rhca.ko"))?;
    }
    output(
        Command::new("depmod")
            .arg("-b")
            .arg(dir)
            .args(["-m", "/modules", &kernel.release]),
    )?;

    let options = options(
        &config.parameters,
        &driver_modules(config.driver, cards),
        &modules,
    )?;
    fs::create_dir(dir.join("modprobe.d"))?;
    Ok(fs::write(dir.join("modprobe.d/vm.conf"), options)?)
}
