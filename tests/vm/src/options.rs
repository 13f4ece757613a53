// SPDX-License-Identifier: GPL-2.0

//! The options of `scripts/vm`, which `scripts/lab` takes once for each guest.

use crate::{is_installed, Arch, Driver, Kernel, KernelChoice};
use anyhow::{bail, ensure};
use regex_lite::Regex;
use std::ffi::OsString;
use std::io;
use std::iter;
use std::path::PathBuf;

/// Boots a guest with modelled cards, and runs a command or a shell in it.
#[derive(clap::Parser)]
#[command(
    name = if is_installed() { "hcalab" } else { "vm" },
    bin_name = if is_installed() { "hcalab" } else { "scripts/vm" }
)]
pub struct Options {
    /// The guest's host name [default: guest, or guest1, guest2... if there are several]
    #[arg(long, value_name = "NAME", value_parser = host_name)]
    pub(crate) name: Option<String>,
    /// A card, by its profile's name or file; repeat for more cards
    #[arg(long, value_name = "NAME|FILE", default_value = "connectx3")]
    pub(crate) card: Vec<String>,
    /// The subnet, as ibnetdiscover prints it [default: one switch]
    #[arg(long, value_name = "FILE")]
    topology: Option<String>,
    /// The host in that file whose place a card takes; once for each card in turn
    #[arg(long, value_name = "NODE")]
    pub(crate) place: Vec<String>,
    /// The driver to load
    #[arg(
        long,
        value_enum,
        default_value = if is_installed() { "c" } else { "rust" },
        hide_possible_values = true,
        value_name = "rust|c|none"
    )]
    pub(crate) driver: Driver,
    /// The kernel to boot
    #[arg(long, value_name = "stock|debug|DIR", default_value = "stock", hide = is_installed())]
    pub(crate) kernel: KernelChoice,
    /// The architecture; arm64-16k has pages of 16 KiB [default: amd64, or that of --kernel DIR]
    #[arg(
        long,
        value_enum,
        hide_possible_values = true,
        value_name = "amd64|arm64|arm64-16k",
        hide = is_installed()
    )]
    arch: Option<Arch>,
    /// A module parameter
    #[arg(long, value_name = "NAME=VALUE", value_parser = parameter)]
    pub(crate) param: Vec<String>,
    /// Start OpenSM, and wait until every port is Active
    #[arg(long)]
    pub(crate) sm: bool,
    /// Give this address to the first InfiniBand port if some guest has --sm, and otherwise to
    /// the first Ethernet port
    #[arg(long, value_name = "ADDRESS/BITS", value_parser = address)]
    pub(crate) ip: Option<String>,
    /// A fault for the model to inject
    #[arg(long, value_name = "SPEC")]
    pub(crate) fault: Vec<String>,
    /// Put the cards behind a strict IOMMU
    #[arg(long)]
    pub(crate) iommu: bool,
    /// The guest's memory, such as 768M or 4G
    #[arg(long, value_name = "SIZE", default_value = "2G", value_parser = size)]
    pub(crate) memory: String,
    /// The guest's processors [default: 2, or 1 in a lab]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    pub(crate) cpus: Option<u8>,
    /// A Debian package to add to the guest; repeat for more packages
    #[arg(long, value_name = "NAME", hide = is_installed())]
    pub(crate) package: Vec<String>,
    /// A folder to mount at /share
    #[arg(long, value_name = "DIR", value_parser = folder)]
    pub(crate) share: Option<PathBuf>,
    /// A folder to mount, writable, at its own path; commands start in it [default: none, or the
    /// current one for hcalab]
    #[arg(long, value_name = "DIR", value_parser = folder)]
    pub(crate) workdir: Option<PathBuf>,
    /// Fail this long after boot; 0 is never [default: 600, or 0 for a shell or gdb]
    #[arg(long, value_name = "SECONDS")]
    pub(crate) timeout: Option<u64>,
    /// Listen for gdb, and print how to attach
    #[arg(long)]
    pub(crate) gdb: bool,
    /// Log each firmware command, decoded, in the model's log
    #[arg(long)]
    pub(crate) log_commands: bool,
    /// Write the fabric's packets to a file that Wireshark reads
    #[arg(long, value_name = "FILE")]
    capture: Option<String>,
    /// The same, with each packet again for each InfiniBand link that it crosses
    #[arg(long, value_name = "FILE")]
    capture_hops: Option<String>,
    /// Write every bit that the driver gives the cards to a file
    #[arg(long, value_name = "FILE")]
    record: Option<String>,
    /// Lose this share of the fabric's packets
    #[arg(long, value_name = "PERCENT")]
    drop: Option<String>,
    /// Hold back this share of them
    #[arg(long, value_name = "PERCENT")]
    delay: Option<String>,
    /// Chooses those packets
    #[arg(long, value_name = "N")]
    seed: Option<String>,
    #[arg(hide = true, value_name = "OPTION", value_parser = stray)]
    _stray: Option<String>,
    /// The command and its arguments [default: a shell]
    #[arg(last = true)]
    pub(crate) command: Vec<OsString>,
}

impl Options {
    /// Whether the guest has the Rust driver.
    pub(crate) fn needs_module(&self) -> bool {
        self.driver != Driver::C && !is_installed()
    }

    /// Builds what is stale of the kernel that these options ask for.
    pub(crate) fn prepare_kernel(&self) -> anyhow::Result<Kernel> {
        const NO_IOMMU: &str = "--iommu needs an amd64 guest";
        let cross = self.arch.filter(|&arch| arch != Arch::Amd64);
        ensure!(!self.iommu || cross.is_none(), NO_IOMMU);
        let choice = match (&self.kernel, cross) {
            (_, Some(_)) if is_installed() => {
                bail!("the package has only amd64 guests; use scripts/lab in rhca's source")
            }
            (KernelChoice::Stock, Some(arch)) => &KernelChoice::Cross(arch),
            (KernelChoice::Debug, Some(_)) => bail!("the debug kernel is only for amd64"),
            (choice, _) => choice,
        };
        let kernel = match self.needs_module() {
            true => Kernel::prepare(choice)?,
            false => Kernel::prepare_to_boot(choice)?,
        };
        ensure!(
            self.arch.is_none_or(|arch| arch == kernel.arch),
            "that kernel is for {}; leave --arch out",
            kernel.arch.name()
        );
        ensure!(!self.iommu || kernel.cross.is_none(), NO_IOMMU);
        Ok(kernel)
    }

    /// What these options add to the model's command line.
    pub(crate) fn model_arguments(&self) -> impl Iterator<Item = String> + '_ {
        let fabric = [
            ("topology", &self.topology),
            ("capture", &self.capture),
            ("capture-hops", &self.capture_hops),
            ("record", &self.record),
            ("drop", &self.drop),
            ("delay", &self.delay),
            ("seed", &self.seed),
        ];
        let fabric = fabric
            .into_iter()
            .filter_map(|(name, value)| Some(format!("--{name}={}", value.as_ref()?)));
        // The model counts places over all guests, so a card without one gets an empty one.
        let places = self
            .place
            .iter()
            .map(String::as_str)
            .chain(iter::repeat(""));
        let cards = self.card.iter().zip(places);
        let cards =
            cards.flat_map(|(card, place)| [format!("--card={card}"), format!("--place={place}")]);
        cards
            .chain(fabric)
            .chain(self.log_commands.then(|| "--log-commands".into()))
    }
}

fn matching(text: &str, pattern: &str, advice: &'static str) -> Result<String, &'static str> {
    let pattern = Regex::new(pattern).expect("a valid pattern");
    pattern.is_match(text).then(|| text.into()).ok_or(advice)
}

fn parameter(text: &str) -> Result<String, &'static str> {
    matching(text, r"^[\w-]+=\S+$", "give NAME=VALUE, such as msi_x=0")
}

fn stray(_: &str) -> Result<String, &'static str> {
    Err("put -- before the command")
}

fn host_name(text: &str) -> Result<String, &'static str> {
    if text == "localhost" {
        return Err("every guest has that name for itself");
    }
    matching(
        text,
        r"^[a-zA-Z]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?$",
        "give up to 63 letters, digits and hyphens, such as node-1",
    )
}

fn size(text: &str) -> Result<String, &'static str> {
    matching(
        text,
        r"^[1-9]\d*[MGmg]$",
        "give a number and M or G, such as 768M or 4G",
    )
}

fn address(text: &str) -> Result<String, &'static str> {
    matching(
        text,
        r"^[[:xdigit:].:]+/\d+$",
        "give an address and its prefix length, such as 10.0.0.1/24",
    )
}

fn folder(text: &str) -> io::Result<PathBuf> {
    std::fs::read_dir(text)?;
    std::fs::canonicalize(text)
}
