// SPDX-License-Identifier: GPL-2.0

//! Serves modelled cards to QEMU.

use anyhow::{Context, Result};
use clap::Parser;
use hcasim::{
    fabric::{Fabric, Options},
    fault, import,
    profile::{Profile, SHIPPED},
    server,
    subnet::manager,
    topology::{FatTree, Topology, Torus},
};
use serde_json::json;
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM},
    iterator::Signals,
};
use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::{self, ExitCode},
    time::Instant,
};

/// The cards, and where their sockets are.
#[derive(clap::Args)]
struct Cards {
    /// The folder for card0.sock, card1.sock ... and control.sock
    #[arg(long)]
    dir: PathBuf,
    /// A shipped profile or a profile file; once for each card
    #[arg(long, required = true, value_name = "NAME|FILE")]
    card: Vec<String>,
}

/// A model of Mellanox adapters and of the switches between them.
#[derive(Parser)]
#[command(version)]
enum Args {
    /// List and explain the shipped card profiles
    Cards,
    /// Print a shipped profile, to start your own from
    Show { card: String },
    /// List and explain the faults that a card can have
    Faults,
    /// Print a profile of the card that gave DUMP, the driver's file in debugfs
    Import { dump: PathBuf },
    /// Write or check a file for --topology
    #[command(subcommand)]
    Topology(TopologyCommand),
    /// Serve cards over vfio-user, until killed
    Serve {
        #[command(flatten)]
        cards: Cards,
        /// A fault that the first card has from the start
        #[arg(long, value_name = "SPEC")]
        fault: Vec<String>,
        /// End when standard input closes
        #[arg(long)]
        until_eof: bool,
        #[command(flatten)]
        options: Options,
    },
    /// Print the arguments that attach served cards to QEMU 10.1 or later, one on each line
    Qemu {
        #[command(flatten)]
        cards: Cards,
        /// The guest's memory, which it must share with the model
        #[arg(long, value_name = "SIZE", default_value = "2G")]
        memory: String,
    },
}

#[derive(clap::Subcommand)]
enum TopologyCommand {
    /// Print a fat tree, with the nodes hostN, leafN, spineN and coreN
    FatTree(FatTree),
    /// Print a torus, with the nodes hostN and switchX-Y-Z
    Torus(Torus),
    /// Check FILE, and print what the model has understood of it
    Show { file: PathBuf },
    /// Bring FILE's subnet up without a guest, and print the time and memory that the model took
    Measure { file: PathBuf },
}

impl TopologyCommand {
    fn run(&self) -> Result<String> {
        Ok(match self {
            Self::FatTree(tree) => tree.build()?.to_string(),
            Self::Torus(torus) => torus.build()?.to_string(),
            Self::Show { file } => Topology::load(file)?.to_string(),
            Self::Measure { file } => {
                serde_json::to_string_pretty(&manager::measure(Topology::load(file)?)?)? + "\n"
            }
        })
    }
}

impl Cards {
    fn profiles(&self) -> Result<Vec<Profile>> {
        self.card.iter().map(|card| Profile::load(card)).collect()
    }
}

/// The arguments that put card `index` on a bus of its own. Slot 0 of a conventional bus is the
/// hot-plug controller's.
fn attach(dir: &Path, index: usize, profile: &Profile) -> [String; 4] {
    let (bus, socket) = (format!("hca{index}"), server::socket(dir, index));
    let (bridge, slot) = match profile.pci.express() {
        true => (
            format!("pcie-root-port,id={bus},chassis={}", index + 1),
            "0",
        ),
        false => (format!("pcie-pci-bridge,id={bus}"), "1"),
    };
    let device = json!({
        "driver": "vfio-user-pci",
        "bus": bus,
        "addr": slot,
        "socket": { "type": "unix", "path": socket.to_string_lossy() },
    });
    [
        "-device".into(),
        bridge,
        "-device".into(),
        device.to_string(),
    ]
}

fn qemu(cards: &Cards, memory: &str) -> Result<String> {
    let mut text = format!(
        "-machine\nq35,memory-backend=ram\n-m\n{memory}\n-object\nmemory-backend-memfd,id=ram,share=on,size={memory}\n"
    );
    let dir = std::path::absolute(&cards.dir)?;
    for (index, profile) in cards.profiles()?.iter().enumerate() {
        text += &(attach(&dir, index, profile).join("\n") + "\n");
    }
    Ok(text)
}

/// Starts the cards, and gives a line of JSON about them.
fn serve(cards: &Cards, faults: &[String], options: &Options) -> Result<String> {
    let (profiles, dir) = (cards.profiles()?, &cards.dir);
    let mut fabric = Fabric::new(&profiles, options, Instant::now())?;
    for spec in faults {
        fabric.card(0)?.inject(spec.parse()?);
    }
    // A model that has lost a thread must not look alive.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |info| {
        report(info);
        process::exit(101);
    }));

    fs::create_dir_all(dir).with_context(|| dir.display().to_string())?;
    let cards = profiles.iter().enumerate().map(|(index, profile)| {
        json!({
            "name": profile.name,
            "qemu": attach(dir, index, profile),
            "express": profile.pci.express(),
            "family": profile.family,
            "ports": profile.ports(),
            "unlinked_ports": fabric.unlinked_ports(index),
        })
    });
    let greeting = json!({ "cards": Vec::from_iter(cards), "lids": fabric.lids() });
    server::start(fabric, &profiles, dir)?;
    Ok(format!("{greeting}\n"))
}

/// Serves until a signal comes or, with `until_eof`, the input ends. It leaves no socket.
fn serve_until_ended(
    cards: &Cards,
    faults: &[String],
    options: &Options,
    until_eof: bool,
) -> Result<()> {
    // Under nohup or in a script's background, some of these are to be ignored.
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = u64::from_str_radix(ignored.unwrap_or_default().trim(), 16).unwrap_or(0);
    let ending = [SIGHUP, SIGINT, SIGTERM].into_iter();
    let mut signals = Signals::new(ending.filter(|signal| ignored & (1 << (signal - 1)) == 0))?;

    io::stdout().write_all(serve(cards, faults, options)?.as_bytes())?;
    if until_eof {
        let handle = signals.handle();
        std::thread::spawn(move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            handle.close();
        });
    }
    let signal = signals.forever().next();
    server::remove_sockets(&cards.dir, cards.card.len());
    signal
        .map(signal_hook::low_level::emulate_default_handler)
        .transpose()?;
    Ok(())
}

fn columns<'a>(rows: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let lines = rows.map(|(name, text)| format!("{name:26}{text}"));
    Vec::from_iter(lines).join("\n") + "\n"
}

/// The first sentence of the comment that follows a profile's licence.
fn summary(profile: &str) -> &str {
    let comment = profile.lines().nth(1).unwrap_or_default();
    let sentence = comment.trim_start_matches("# ").split(". ").next();
    sentence.unwrap_or_default().trim_end_matches('.')
}

fn run(args: Args) -> Result<()> {
    let text = match &args {
        Args::Cards => columns(SHIPPED.iter().map(|&(name, text)| (name, summary(text)))),
        Args::Show { card } => hcasim::profile::shipped_text(card)?.into(),
        Args::Faults => columns(fault::KINDS.into_iter()) + fault::TARGETS,
        Args::Import { dump } => {
            let profile = || import::profile(&fs::read_to_string(dump)?);
            profile().with_context(|| dump.display().to_string())?
        }
        Args::Topology(command) => command.run()?,
        Args::Qemu { cards, memory } => qemu(cards, memory)?,
        Args::Serve {
            cards,
            fault,
            until_eof,
            options,
        } => return serve_until_ended(cards, fault, options, *until_eof),
    };
    match io::stdout().write_all(text.as_bytes()) {
        // A topology is long, and `head` may want only its start.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

fn main() -> ExitCode {
    hcasim::exit_code("hcasim", run(Args::parse()))
}
