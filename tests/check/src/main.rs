// SPDX-License-Identifier: GPL-2.0

//! Tries a card on its C driver and on `ib_rhca`, and writes a report. See Documentation/checking.rst.
//!
//! This process must live to give the card back, so it never calls into a driver. All that does is
//! a child with a deadline.

/// Writes a line to standard output. A terminal that has gone is no reason to stop.
macro_rules! say {
    ($($arg:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stdout(), $($arg)*);
    }};
}

mod address;
mod card;
mod checks;
mod child;
mod drivers;
mod dump;
mod log;
mod privacy;
mod report;

use address::Address;
use anyhow::{anyhow, ensure, Context, Result};
use card::Card;
use checks::Checks;
use child::Interrupted;
use drivers::Driver;
use report::Report;
use std::io::{self, Write};
use std::panic::{catch_unwind, AssertUnwindSafe};
use std::path::PathBuf;
use std::process::ExitCode;

/// The status when a check has failed.
const FAILED: u8 = 1;
/// The status when the checks could not be run to their end.
const ERROR: u8 = 2;

/// Tries a card on its C driver and on ib_rhca, and writes a report. It resets the card.
#[derive(clap::Parser)]
#[command(name = "rhca-check", version)]
pub struct Options {
    /// The card's PCI address, as `lspci -d 15b3:` shows it
    address: Address,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// Where to write the report [default: a new file in this folder]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// How long to wait for an active port
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    wait: u16,
    /// Run OpenSM once on a port that has a link; for a fabric with no subnet manager
    #[arg(long)]
    opensm: bool,
}

/// Says what is about to happen, and fails unless the user agrees.
fn confirm(card: &Card, [c, ours]: &[Driver; 2], options: &Options) -> Result<()> {
    let (original, users) = (card.driver(), card.users());
    say!(
        "The card at {} will be reset several times: it is tried on {}, then on {}, and then\n\
         goes back to {}. Its connections, mounts and IP addresses are lost, and a subnet\n\
         manager on it must be started again. {} is experimental, and may crash this machine.",
        card.address,
        c.name,
        ours.name,
        original.as_deref().unwrap_or("having no driver"),
        ours.name,
    );
    if !users.is_empty() {
        say!("These programs use it: {}.", users.join(", "));
    }
    ensure!(
        users.is_empty() || original.as_deref() != Some("ib_mthca"),
        "ib_mthca keeps a card that is in use; stop those programs first"
    );
    if options.yes {
        return Ok(());
    }
    write!(io::stdout(), "Go on? [y/N] ")?;
    io::stdout().flush()?;
    let mut answer = String::new();
    // What cannot be read is no yes.
    let _ = io::stdin().read_line(&mut answer);
    ensure!(
        matches!(&*answer.trim().to_lowercase(), "y" | "yes"),
        "nothing was changed; answer y, or give --yes"
    );
    Ok(())
}

/// Runs `work`, with a panic as one more error.
fn contained(work: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!("rhca-check has panicked")))
}

fn run(options: &Options) -> Result<u8> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "it must run as root, to move the card between drivers"
    );
    let card = Card::open(&options.address)?;
    let drivers = drivers::find(&card)?;
    checks::find_tools(options)?;
    report::check_place(options.output.as_deref())?;
    confirm(&card, &drivers, options)?;

    child::catch_signals()?;
    let original = card.binding()?;
    let mut report = Report::start(options.output.as_deref(), &card, &original)?;
    let had_module = drivers::is_loaded(drivers::MODULE);
    let mut checks = Checks::new(&card, options, &mut report);
    let checked = contained(|| {
        drivers::load(&drivers)?;
        drivers.iter().try_for_each(|driver| checks.run(driver))
    });
    let failures = checks.failures;

    say!("Putting the card back as it was.");
    let restored = card.restore(&original).with_context(|| {
        format!("the card could not be put back to {original}; a reboot will do that")
    });
    if !had_module && restored.is_ok() {
        drivers::unload();
    }
    let ended = report.end(failures, [&checked, &restored]);
    if let (Err(error), Err(_)) = (&checked, &restored) {
        say!("{error:#}");
    }
    if ended.is_ok() {
        say!(
            "The report is {}. Please read it, and send it to us.",
            report.path.display()
        );
    }
    restored.and(checked).and(ended)?;
    say!("{failures} of the checks failed.");
    Ok(if failures == 0 { 0 } else { FAILED })
}

fn main() -> ExitCode {
    let status = run(&rhca_cli::parse(std::env::args_os())).unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "rhca-check: {error:#}");
        error.downcast_ref().map_or(ERROR, Interrupted::status)
    });
    status.into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_panic_comes_back_as_an_error() {
        let error = super::contained(|| panic!("on purpose")).unwrap_err();
        assert!(error.to_string().contains("panicked"));
    }
}
