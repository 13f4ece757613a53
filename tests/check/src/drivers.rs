// SPDX-License-Identifier: GPL-2.0

//! The two drivers for a card, and their modules.

use crate::card::{read, Card, BUS};
use crate::child;
use anyhow::{ensure, Context, Result};
use std::fs;
use std::path::Path;

pub const MODULE: &str = "ib_rhca";

pub struct Driver {
    /// The PCI driver's name.
    pub name: &'static str,
    modules: &'static [&'static str],
    /// Whether `ib_rhca` has a dump of this family.
    pub has_dump: bool,
}

impl Driver {
    pub fn is_ours(&self) -> bool {
        self.modules == [MODULE]
    }
}

/// For each family: the C driver's modules, of which the first is its PCI driver; our PCI driver;
/// and whether that has a dump.
const FAMILIES: [(&[&str], &str, bool); 3] = [
    (&["ib_mthca"], "ib_rhca", true),
    (&["mlx4_core", "mlx4_ib"], "mlx_rhca", true),
    (&["mlx5_core", "mlx5_ib"], "mlx_rhca", false),
];

/// ConnectX-4 and -5 bind only by override, so the module has no alias for them.
const MLX5_ALIASES: [&str; 4] = [
    "pci:v000015B3d00001013sv*",
    "pci:v000015B3d00001015sv*",
    "pci:v000015B3d00001017sv*",
    "pci:v000015B3d00001019sv*",
];

/// Whether a module with these `aliases` drives a card. They name only the vendor and the device.
fn drives(aliases: &str, modalias: &str) -> bool {
    let mut aliases = aliases.lines().chain(MLX5_ALIASES);
    aliases.any(|alias| alias.split("sv").next() == modalias.split("sv").next())
}

pub fn is_loaded(module: &str) -> bool {
    Path::new("/sys/module").join(module).exists()
}

fn exists(module: &str) -> bool {
    is_loaded(module) || child::run(&["modprobe", "--dry-run", module]).is_ok()
}

/// The C driver for `card`, and ours. Fails unless the running kernel has both.
pub fn find(card: &Card) -> Result<[Driver; 2]> {
    child::need("modprobe", "kmod")?;
    let kernel = read("/proc/sys/kernel/osrelease");
    ensure!(
        exists(MODULE),
        "Linux {kernel} has no module {MODULE}; install rhca-dkms, and boot a kernel that it was built for"
    );
    // A module that was loaded from a file of its own cannot be asked.
    if let Ok(aliases) = child::run(&["modinfo", "--field", "alias", MODULE]) {
        ensure!(
            drives(&aliases, &card.read("modalias")),
            "{MODULE} does not drive device {}; it is for InfiniHost and ConnectX-1 to -5",
            card.read("device")
        );
    }
    let matching = child::run(&["modprobe", "--resolve-alias", &card.read("modalias")]);
    let matching = matching.unwrap_or_default() + &card.driver().unwrap_or_default();
    let (modules, ours, has_dump) = FAMILIES
        .into_iter()
        .find(|family| matching.lines().any(|name| name == family.0[0]))
        .with_context(|| {
            format!(
                "Linux {kernel} has no ib_mthca, mlx4_core or mlx5_core for device {}, so there is nothing to compare with",
                card.read("device")
            )
        })?;
    for module in modules.iter().chain(&["ib_uverbs"]) {
        ensure!(exists(module), "Linux {kernel} has no module {module}");
    }
    let drivers = [(modules[0], modules), (ours, &[MODULE][..])];
    Ok(drivers.map(|(name, modules)| Driver {
        name,
        modules,
        has_dump,
    }))
}

/// Loads the drivers, without letting them take the machine's other cards.
pub fn load(drivers: &[Driver]) -> Result<()> {
    let mut modprobe = vec!["modprobe", "--all", "ib_uverbs"];
    modprobe.extend(
        drivers
            .iter()
            .flat_map(|driver| driver.modules)
            .filter(|module| !is_loaded(module)),
    );
    let switch = Path::new(BUS).join("drivers_autoprobe");
    let before = fs::read_to_string(&switch)?;
    fs::write(&switch, "0")?;
    let loaded = child::run_whole(&modprobe);
    fs::write(&switch, before)?;
    loaded.map(drop).context("cannot load the drivers")
}

/// Unloads ours, so that it takes no card later.
pub fn unload() {
    if is_loaded(MODULE) {
        if let Err(error) = child::run_whole(&["rmmod", MODULE]) {
            say!("{MODULE} stays loaded: {error:#}");
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_modules_cards_and_mlx5_are_driven() {
        let aliases =
            "pci:v00001867d00005A44sv*sd*bc*sc*i*\npci:v000015B3d00001003sv*sd*bc*sc*i*\n";
        let drives = |device| {
            let modalias = format!("pci:v000015B3d0000{device}sv000015B3sd00001003bc02sc07i00");
            super::drives(aliases, &modalias)
        };
        assert!(["1003", "1013", "1015", "1017", "1019"]
            .into_iter()
            .all(drives));
        assert!(!["1014", "101B", "1004"].into_iter().any(drives));
    }
}
