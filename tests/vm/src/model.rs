// SPDX-License-Identifier: GPL-2.0

//! A running `hcasim`: the cards and the switches between them.

use crate::host::{programs, Process, RunDir};
use anyhow::{bail, ensure, Context, Result};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

/// A chip family, which decides the C driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    /// Driven by `ib_mthca`.
    InfiniHost,
    /// Driven by `mlx4_core`, `mlx4_en` and `mlx4_ib`.
    ConnectX,
    /// Driven by `mlx5_core` and `mlx5_ib`.
    Mlx5,
}

impl Family {
    /// The C driver's modules in the order of loading. The first is the PCI driver.
    pub fn c_modules(self) -> &'static [&'static str] {
        match self {
            Self::InfiniHost => &["ib_mthca"],
            Self::ConnectX => &["mlx4_core", "mlx4_en", "mlx4_ib"],
            Self::Mlx5 => &["mlx5_core", "mlx5_ib"],
        }
    }
}

/// A card that the model serves.
#[derive(Clone, Debug, Deserialize)]
pub struct Card {
    /// Its profile's name.
    pub name: String,
    /// Its chip family.
    pub family: Family,
    /// How many of its ports are on the switch.
    pub ports: u8,
    /// Those for which the topology has no link.
    pub(crate) unlinked_ports: Vec<u8>,
    /// The arguments that attach it.
    pub(crate) qemu: Vec<String>,
    pub(crate) express: bool,
}

/// A rule of the card's that the driver broke.
#[derive(Clone, Debug, Deserialize)]
pub struct Violation {
    /// The rule's name.
    pub rule: String,
    /// The command that broke it; empty if none did.
    pub opcode: String,
    /// What happened.
    pub detail: String,
}

/// One card's entry in `hcactl stats --json`. The model's manual explains the fields.
#[derive(Clone, Debug, Deserialize)]
#[allow(missing_docs)]
pub struct Stats {
    pub commands: BTreeMap<String, u64>,
    pub posted: BTreeMap<String, u64>,
    pub completed: BTreeMap<String, u64>,
    pub doorbells: BTreeMap<String, u64>,
    pub interrupts_by_kind: BTreeMap<String, u64>,
    pub objects: BTreeMap<String, u64>,
    pub packets: BTreeMap<String, u64>,
    pub runtime_pages: BTreeMap<String, u64>,
    pub max_in_flight: u64,
    pub faults_injected: u64,
    pub resets: u64,
    pub reset_accesses: u64,
    pub intx_while_disabled: u64,
    pub mmio_reads: u64,
    pub mmio_writes: u64,
    pub interrupts: u64,
    pub mapped_bytes: u64,
    pub violations: Vec<Violation>,
}

/// The model's process. It ends when this is dropped, or when its parent dies.
pub struct Model {
    process: Mutex<Process>,
    /// The cards, in the order given.
    pub cards: Vec<Card>,
    /// How many LIDs the subnet needs.
    pub(crate) lids: usize,
    /// The folder for the logs of the model and of its guests.
    pub dir: RunDir,
}

impl Model {
    /// Starts `hcasim serve` with `arguments`, and waits until it listens.
    pub fn start(dir: RunDir, arguments: &[String]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Greeting {
            cards: Vec<Card>,
            lids: usize,
        }

        let log = dir.path().join("model.log");
        let child = Command::new(programs().join("hcasim"))
            .args(["serve", "--until-eof", "--dir", &dir.alias()])
            .args(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&log)?)
            .spawn();
        let mut process = Process(child.context("cannot start hcasim")?);
        let mut line = String::new();
        BufReader::new(process.0.stdout.as_mut().context("no pipe")?).read_line(&mut line)?;
        if line.is_empty() {
            process.0.wait()?;
            bail!("{}", fs::read_to_string(log)?.trim_end());
        }
        let Greeting { cards, lids } = serde_json::from_str(&line).context("hcasim's greeting")?;
        Ok(Self {
            process: Mutex::new(process),
            cards,
            lids,
            dir,
        })
    }

    pub(crate) fn control_socket(&self) -> String {
        format!("{}/control.sock", self.dir.alias())
    }

    pub(crate) fn log(&self) -> PathBuf {
        self.dir.path().join("model.log")
    }

    /// Fails if the model has died.
    pub(crate) fn check_alive(&self) -> Result<()> {
        match self.process.lock().expect("no holder panics").ended() {
            Some(status) => bail!(
                "the model died ({status})\n{}",
                crate::console::tail(&self.log())
            ),
            None => Ok(()),
        }
    }

    /// The time for which the model's threads have run.
    pub fn processor_time(&self) -> Result<Duration> {
        let id = self.process.lock().expect("no holder panics").0.id();
        let of_thread = |thread: std::io::Result<fs::DirEntry>| {
            let counts = fs::read_to_string(thread?.path().join("schedstat"))?;
            let nanoseconds = counts.split(' ').next().unwrap_or_default().parse()?;
            Ok(Duration::from_nanos(nanoseconds))
        };
        fs::read_dir(format!("/proc/{id}/task"))?
            .map(of_thread)
            .sum()
    }

    /// Runs `hcactl` on the host.
    pub fn control(&self, arguments: &[&str]) -> Result<String> {
        self.check_alive()?;
        let mut hcactl = Command::new(programs().join("hcactl"));
        let output = hcactl
            .args(["--control", &self.control_socket()])
            .args(arguments)
            .output()?;
        ensure!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr).trim_end()
        );
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Gives `card` a fault.
    pub fn fault(&self, card: usize, spec: &str) -> Result<()> {
        self.control(&["--card", &card.to_string(), "fault", "--", spec])
            .map(drop)
    }

    /// Every card's counts.
    pub fn stats(&self) -> Result<Vec<Stats>> {
        serde_json::from_str(&self.control(&["stats", "--json"])?).context("hcactl's statistics")
    }
}
