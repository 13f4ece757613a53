// SPDX-License-Identifier: GPL-2.0

//! Talks to the card model, outside the cards' own interface.

use anyhow::{anyhow, ensure, Context, Result};
use clap::{Parser, Subcommand, ValueEnum};
use hcasim::{
    control::{call, Action, Reply},
    fabric::{FarEnd, Target},
    subnet::Degradation,
};
use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::{fs::FileTypeExt, net::UnixStream},
    path::{Path, PathBuf},
    process::ExitCode,
    sync::mpsc,
    thread,
    time::Duration,
};

const TIMEOUT: Duration = Duration::from_secs(30);

/// Reads the card model's counts, and aims faults at cards, cables and switches.
#[derive(Parser)]
struct Args {
    /// The model's control socket or, in a guest, the serial port that leads to it
    #[arg(
        long,
        global = true,
        value_name = "PATH",
        default_value = "/dev/virtio-ports/hcactl"
    )]
    control: PathBuf,
    /// The card, counted from 0 [default: 0]
    #[arg(long, global = true, value_name = "N")]
    card: Option<usize>,
    /// Instead of a card, any node of the subnet, by description, host name or GUID
    #[arg(long, global = true, value_name = "NODE")]
    node: Option<String>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show every card's counts and violations
    Stats {
        /// Print them on one line
        #[arg(long)]
        json: bool,
    },
    /// Give the card a fault, such as fail:SW2HW_CQ#2 or drop-msix; `clear` removes all
    Fault { spec: String },
    /// Plug or pull a port's cable
    Link { port: u8, state: Link },
    /// Lead a port's cable to one kind of switch, which is what the port then senses
    Cable { port: u8, to: FarEnd },
    /// Turn a switch or a passive host on or off; it forgets its tables
    Power { state: Power },
    /// Make the InfiniBand link on a port narrower, slower, lossy, late or noisy
    Degrade {
        port: u8,
        #[command(flatten)]
        change: Degradation,
    },
    /// Undo all that `degrade` has done to the link on a port
    Restore { port: u8 },
    /// Show each port's peer, state, rate, faults and error counters
    Ports {
        /// Print them on one line
        #[arg(long)]
        json: bool,
    },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Power {
    On,
    Off,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Link {
    Up,
    Down,
}

fn send(path: &Path, action: Action) -> Result<Reply> {
    let context = || format!("cannot reach the model at {}", path.display());
    let kind = fs::metadata(path).with_context(context)?.file_type();
    if !kind.is_char_device() {
        return call(UnixStream::connect(path).with_context(context)?, action);
    }
    // Only one process at a time can have a virtio port open.
    loop {
        match File::options().read(true).write(true).open(path) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                thread::sleep(Duration::from_millis(10))
            }
            port => return call(port.with_context(context)?, action),
        }
    }
}

fn run(
    Args {
        control,
        card,
        node,
        command,
    }: Args,
) -> Result<()> {
    ensure!(
        card.is_none() || node.is_none(),
        "give --card or --node, not both"
    );
    let for_cards = matches!(
        command,
        Command::Stats { .. } | Command::Fault { .. } | Command::Cable { .. }
    );
    ensure!(
        node.is_none() || !for_cards,
        "stats, fault and cable are for a --card, not a --node"
    );
    ensure!(
        node.is_some() || !matches!(command, Command::Power { .. }),
        "power needs the --node to turn on or off"
    );
    let card = card.unwrap_or(0);
    let target = node.map_or(Target::Card(card), Target::Node);
    let action = match &command {
        Command::Stats { .. } => Action::Stats,
        Command::Fault { spec } => Action::Fault {
            card,
            spec: spec.clone(),
        },
        &Command::Link { port, state } => Action::Link {
            target,
            port,
            up: state == Link::Up,
        },
        &Command::Cable { port, to } => Action::Cable { card, port, to },
        &Command::Power { state } => Action::Power {
            target,
            on: state == Power::On,
        },
        &Command::Degrade { port, change } => Action::Degrade {
            target,
            port,
            change,
        },
        &Command::Restore { port } => Action::Restore { target, port },
        Command::Ports { .. } => Action::Ports { target },
    };
    let (done, result) = mpsc::channel();
    thread::spawn(move || done.send(send(&control, action)));
    let reply = result
        .recv_timeout(TIMEOUT)
        .map_err(|_| anyhow!("the model did not answer in {TIMEOUT:?}"))??;
    if let (Command::Stats { .. }, Some(last)) = (&command, reply.stats.len().checked_sub(1)) {
        ensure!(
            card <= last,
            "there is no card {card}: the cards are 0 to {last}"
        );
    }
    let text = match command {
        Command::Stats { json: true } => serde_json::to_string(&reply.stats)?,
        Command::Stats { json: false } => serde_json::to_string_pretty(&reply.stats)?,
        Command::Ports { json: true } => serde_json::to_string(&reply.ports)?,
        Command::Ports { json: false } => serde_json::to_string_pretty(&reply.ports)?,
        _ => return Ok(()),
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

fn main() -> ExitCode {
    hcasim::exit_code("hcactl", run(Args::parse()))
}
