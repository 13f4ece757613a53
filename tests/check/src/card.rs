// SPDX-License-Identifier: GPL-2.0

//! A card in sysfs, and moving it between drivers.

use crate::address::Address;
use crate::child;
use anyhow::{anyhow, bail, ensure, Context, Result};
use rustix::fs::{flock, FlockOperation};
use std::fmt;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

pub const BUS: &str = "/sys/bus/pci";
/// Mellanox and Topspin.
const VENDORS: [&str; 2] = ["0x15b3", "0x1867"];

/// The line in a file; empty if that cannot be read.
pub fn read(file: impl AsRef<Path>) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().into()
}

/// What is in a folder, in order; nothing if that cannot be read.
pub fn list(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.path()));
    paths.sort();
    paths
}

fn name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}

/// Which driver has a card, and which may have it.
#[derive(PartialEq)]
pub struct Binding {
    driver: Option<String>,
    /// Empty if there is none.
    driver_override: String,
}

impl fmt::Display for Binding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.driver.as_deref().unwrap_or("no driver"))?;
        match &*self.driver_override {
            "" => Ok(()),
            name => write!(f, ", with driver_override {name}"),
        }
    }
}

pub struct Card {
    pub address: Address,
    path: PathBuf,
    /// One for the machine, as `drivers_autoprobe` and the modules are shared by all cards.
    _lock: File,
}

impl Card {
    pub fn open(address: &Address) -> Result<Self> {
        let devices = Path::new(BUS).join("devices");
        let path = devices.join(address.to_string());
        let cards = list(devices).into_iter();
        let cards =
            Vec::from_iter(cards.filter(|card| VENDORS.contains(&&*read(card.join("vendor")))));
        if !cards.contains(&path) {
            let names = Vec::from_iter(cards.iter().map(|card| name(card)));
            match &*names.join(", ") {
                "" => bail!("this machine has no Mellanox card"),
                names => bail!("there is no Mellanox card at {address}; the choices are {names}"),
            }
        }
        ensure!(
            !path.join("physfn").exists() && !path.join("virtfn0").exists(),
            "{address} uses SR-IOV, which ib_rhca does not do"
        );
        let lock = File::open(BUS)?;
        flock(&lock, FlockOperation::NonBlockingLockExclusive)
            .map_err(|_| anyhow!("another rhca-check is running on this machine"))?;
        Ok(Self {
            address: address.clone(),
            path,
            _lock: lock,
        })
    }

    /// One of its files in sysfs.
    pub fn read(&self, file: &str) -> String {
        read(self.path.join(file))
    }

    pub fn driver(&self) -> Option<String> {
        fs::read_link(self.path.join("driver"))
            .ok()
            .map(|link| name(&link))
    }

    /// The name of its RDMA device. udev may change that soon after a probe.
    pub fn device(&self) -> Result<String> {
        let devices = list(self.path.join("infiniband"));
        Ok(name(
            devices.first().context("the card has no RDMA device")?,
        ))
    }

    /// The programs that have its RDMA device open.
    pub fn users(&self) -> Vec<String> {
        let nodes = ["infiniband_verbs", "infiniband_mad"].map(|class| list(self.path.join(class)));
        let nodes = nodes.concat().into_iter();
        let nodes =
            Vec::from_iter(nodes.map(|node| Path::new("/dev/infiniband").join(name(&node))));
        let is_node = |fd: &PathBuf| fs::read_link(fd).is_ok_and(|file| nodes.contains(&file));
        list("/proc")
            .iter()
            .filter(|process| list(process.join("fd")).iter().any(is_node))
            .map(|process| format!("{} ({})", read(process.join("comm")), name(process)))
            .collect()
    }

    pub fn binding(&self) -> Result<Binding> {
        let text = fs::read_to_string(self.path.join("driver_override"))?;
        Ok(Binding {
            driver: self.driver(),
            driver_override: text.trim().replace("(null)", ""),
        })
    }

    fn set_override(&self, driver: &str) -> Result<()> {
        child::write(&self.path.join("driver_override"), driver, || ())
    }

    /// Takes it from its driver, if it has one.
    pub fn unbind(&self) -> Result<()> {
        let Some(driver) = self.driver() else {
            return Ok(());
        };
        // The device's nodes go before the driver starts to wait.
        let users = self.users();
        let explain = || {
            say!("Waiting for {driver} to let go of the card.");
            users
                .iter()
                .for_each(|user| say!("It may help to stop {user}."));
        };
        child::write(
            &self.path.join("driver/unbind"),
            &self.address.to_string(),
            explain,
        )
    }

    /// Gives the free card to `driver`.
    pub fn bind(&self, driver: &str) -> Result<()> {
        self.set_override(driver)?;
        let file = Path::new(BUS).join("drivers").join(driver).join("bind");
        child::write(&file, &self.address.to_string(), || {
            say!("Waiting for {driver} to probe the card.")
        })
    }

    pub fn restore(&self, original: &Binding) -> Result<()> {
        let move_back = || match &original.driver {
            driver if *driver == self.driver() => Ok(()),
            Some(driver) => self.unbind().and_then(|()| self.bind(driver)),
            None => self.unbind(),
        };
        move_back().and(self.set_override(&original.driver_override))?;
        let now = self.binding()?;
        ensure!(now == *original, "it has {now}");
        Ok(())
    }
}
