// SPDX-License-Identifier: GPL-2.0

//! Serves modelled cards to QEMU.

use anyhow::Result;
use clap::Parser;
use hcasim::{
    fabric::{Fabric, Options},
    profile::{Profile, SHIPPED},
    server,
};
use serde_json::json;
use std::{
    io::{self, Write},
    path::PathBuf,
    process::{self, ExitCode},
    time::Instant,
};

/// A model of Mellanox InfiniBand adapters and of the switch between them.
#[derive(Parser)]
enum Args {
    /// List the shipped card profiles
    Cards,
    /// Print a shipped profile, to start your own from
    Show { card: String },
    /// Serve cards over vfio-user until standard input closes
    Serve {
        /// The folder for card0.sock, card1.sock ... and control.sock
        #[arg(long)]
        dir: PathBuf,
        /// A shipped profile or a profile file; once for each card
        #[arg(long, required = true, value_name = "NAME|FILE")]
        card: Vec<String>,
        /// A fault that the first card has from the start
        #[arg(long, value_name = "SPEC")]
        fault: Vec<String>,
        #[command(flatten)]
        options: Options,
    },
}

fn serve(dir: PathBuf, cards: Vec<String>, faults: Vec<String>, options: Options) -> Result<()> {
    let profiles: Vec<_> = cards
        .iter()
        .map(|card| Profile::load(card))
        .collect::<Result<_>>()?;
    let mut fabric = Fabric::new(&profiles, &options, Instant::now())?;
    for spec in faults {
        fabric.card(0)?.inject(spec.parse()?);
    }
    // A model that has lost a thread must not look alive.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |info| {
        report(info);
        process::exit(101);
    }));

    let server = server::start(fabric, &profiles, &dir)?;
    let cards = profiles
        .iter()
        .zip(&server.sockets)
        .map(|(profile, socket)| {
            json!({
                "name": profile.name,
                "socket": socket.to_string_lossy(),
                "express": profile.pci.express(),
                "family": profile.family,
                "ports": profile.ports(),
            })
        });
    writeln!(
        io::stdout(),
        "{}",
        json!({ "cards": Vec::from_iter(cards) })
    )?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}

fn run(args: Args) -> Result<()> {
    match args {
        Args::Cards => SHIPPED
            .iter()
            .try_for_each(|(name, _)| Ok(writeln!(io::stdout(), "{name}")?)),
        Args::Show { card } => Ok(write!(
            io::stdout(),
            "{}",
            hcasim::profile::shipped_text(&card)?
        )?),
        Args::Serve {
            dir,
            card,
            fault,
            options,
        } => serve(dir, card, fault, options),
    }
}

fn main() -> ExitCode {
    hcasim::exit_code("hcasim", run(Args::parse()))
}
