// SPDX-License-Identifier: GPL-2.0

//! The program behind `scripts/vm`.

use anyhow::{Context, Result};
use regex_lite::Regex;
use std::ffi::OsString;
use std::io::{self, IsTerminal, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{mpsc, Arc};
use std::time::Duration;
use vm::protocol::Event;
use vm::{Config, Driver, Guest, Job, Kernel, KernelChoice, Model, Module, RunDir};

/// The status of a run that failed for a reason other than its command.
const FAILED: u8 = 125;
/// The time-out of a command, in seconds, unless one is given.
const DEFAULT_TIMEOUT: u64 = 600;

/// Boots a guest with modelled InfiniBand cards, and runs a command or a shell in it.
#[derive(clap::Parser)]
#[command(name = "vm", bin_name = "scripts/vm")]
struct Options {
    /// A card, by its profile's name or file; repeat for more cards
    #[arg(long, value_name = "NAME|FILE", default_value = "connectx3")]
    card: Vec<String>,
    /// The driver to load
    #[arg(
        long,
        value_enum,
        default_value = "rust",
        hide_possible_values = true,
        value_name = "rust|c|none"
    )]
    driver: Driver,
    /// The kernel to boot
    #[arg(long, value_name = "stock|debug|DIR", default_value = "stock")]
    kernel: KernelChoice,
    /// A module parameter
    #[arg(long, value_name = "NAME=VALUE", value_parser = parameter)]
    param: Vec<String>,
    /// Start OpenSM, and wait until every port is Active
    #[arg(long)]
    sm: bool,
    /// A fault for the model to inject
    #[arg(long, value_name = "SPEC")]
    fault: Vec<String>,
    /// Put the cards behind a strict IOMMU
    #[arg(long)]
    iommu: bool,
    /// The guest's memory, such as 768M or 4G
    #[arg(long, value_name = "SIZE", default_value = "2G", value_parser = size)]
    memory: String,
    /// A folder to mount at /share
    #[arg(long, value_name = "DIR", value_parser = folder)]
    share: Option<PathBuf>,
    /// Fail this long after boot; 0 is never [default: 600, or 0 for a shell or gdb]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u64>,
    /// Listen for gdb, and print how to attach
    #[arg(long)]
    gdb: bool,
    /// Log each firmware command, decoded, in the model's log
    #[arg(long)]
    log_commands: bool,
    /// The command and its arguments [default: a shell]
    #[arg(last = true)]
    command: Vec<OsString>,
}

fn matching(text: &str, pattern: &str, advice: &'static str) -> Result<String, &'static str> {
    let pattern = Regex::new(pattern).expect("a valid pattern");
    pattern.is_match(text).then(|| text.into()).ok_or(advice)
}

fn parameter(text: &str) -> Result<String, &'static str> {
    matching(text, r"^[\w-]+=\S+$", "give NAME=VALUE, such as msi_x=0")
}

fn size(text: &str) -> Result<String, &'static str> {
    matching(
        text,
        r"^[1-9]\d*[MGmg]$",
        "give a number and M or G, such as 768M or 4G",
    )
}

fn folder(text: &str) -> io::Result<PathBuf> {
    std::fs::read_dir(text)?;
    std::fs::canonicalize(text)
}

/// Sends `job` a piece of standard input for each message on the returned channel.
fn forward_input(job: Job) -> mpsc::Sender<()> {
    let (sender, wanted) = mpsc::channel();
    // Reading the terminal from the background would stop this process.
    let background = rustix::termios::tcgetpgrp(io::stdin())
        .is_ok_and(|group| group != rustix::process::getpgrp());
    std::thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        for () in wanted {
            let length = if background {
                0
            } else {
                io::stdin().read(&mut buffer).unwrap_or(0)
            };
            job.input(&buffer[..length]);
        }
    });
    sender
}

/// Runs `command` with this process's input and output, and returns its status.
fn run_command(guest: &mut Guest, command: &[OsString]) -> Result<u8> {
    let job = guest.spawn(command);
    let input = forward_input(job.clone());
    loop {
        let written = match guest.next_event(&job)? {
            Event::WantsInput => input.send(()).map_err(io::Error::other),
            Event::Stdout(bytes) => io::stdout()
                .write_all(&bytes)
                .and_then(|()| io::stdout().flush()),
            Event::Stderr(bytes) => io::stderr().write_all(&bytes),
            Event::Exit(status) => return Ok(status),
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Ok(128 + rustix::process::Signal::PIPE.as_raw() as u8)
            }
            written => written.context("cannot write the command's output")?,
        }
    }
}

/// Runs a shell on the guest's terminal, which is this process's.
fn run_shell(guest: &mut Guest) -> Result<u8> {
    let size = rustix::termios::tcgetwinsize(io::stdin())?;
    let script = format!(
        "exec <>/dev/hvc0 >&0 2>&0; stty rows {} cols {}; exec setsid --wait --ctty bash",
        size.ws_row, size.ws_col
    );
    let term = format!("TERM={}", std::env::var("TERM").unwrap_or("vt100".into()));
    let job = guest.spawn(["env", &term, "bash", "-c", &script]);
    Ok(guest.wait(&job)?.status)
}

fn configure(options: &Options, model: &Model) -> Result<Config> {
    let kernel = Arc::new(Kernel::prepare(&options.kernel)?);
    // scripts/vm builds for a user's kernel beforehand, where the user's compilers are.
    let built = std::env::var_os("RHCA_MODULE").map(|path| Module(path.into()));
    let module = (options.driver != Driver::C && vm::top().join("Kbuild").exists())
        .then(|| built.map_or_else(|| kernel.build_module(&[]), Ok));
    let terminal = options.command.is_empty() && io::stdin().is_terminal();
    let timeout = options.timeout.unwrap_or(if terminal || options.gdb {
        0
    } else {
        DEFAULT_TIMEOUT
    });
    Ok(Config {
        module: module.transpose()?,
        driver: options.driver,
        parameters: options.param.clone(),
        memory: options.memory.clone(),
        iommu: options.iommu,
        share: options.share.clone(),
        gdb: options.gdb,
        terminal,
        timeout: (timeout > 0).then(|| Duration::from_secs(timeout)),
        ..Config::new(kernel, model)
    })
}

fn run(options: &Options, model: Arc<Model>, config: Config) -> Result<u8> {
    let terminal = config.terminal;
    let mut guest = Guest::boot(model, config)?;
    let mut session = || {
        if options.sm {
            guest.start_sm(&[])?;
        }
        match options.command.as_slice() {
            [] if terminal => run_shell(&mut guest),
            [] => run_command(&mut guest, &["bash".into()]),
            command => run_command(&mut guest, command),
        }
    };
    let status = session();
    if guest.is_lost() {
        return status;
    }
    let log = guest.kernel_log(0)?;
    let c_driven: Vec<_> = guest
        .cards()
        .iter()
        .map(|card| log.contains(card.family.c_modules()[0]))
        .collect();
    match (status, guest.check(|card| c_driven[card])) {
        (Err(first), Err(second)) => Err(second.context(first)),
        (status, checked) => checked.and(status),
    }
}

fn prepare(options: &Options) -> Result<(Arc<Model>, Config)> {
    let cards = options.card.iter().map(|card| format!("--card={card}"));
    let faults = options.fault.iter().map(|fault| format!("--fault={fault}"));
    let logging = options.log_commands.then(|| "--log-commands".to_owned());
    let model = Model::start(
        RunDir::new()?,
        &Vec::from_iter(cards.chain(faults).chain(logging)),
    )?;
    let config = configure(options, &model)?;
    Ok((Arc::new(model), config))
}

fn main() -> ExitCode {
    let options: Options = vm::cli::parse();
    let mut logs = None;
    let result = prepare(&options).and_then(|(model, config)| {
        logs = Some(model.dir.path().to_owned());
        run(&options, model, config)
    });
    let status = result.unwrap_or_else(|error| {
        eprintln!("vm: {error:#}");
        FAILED
    });
    let booted = |dir: &PathBuf| dir.join("guest-console.log").exists();
    if let Some(logs) = logs
        .filter(booted)
        .filter(|_| status != 0 || options.log_commands)
    {
        eprintln!("vm: the logs are in {}", logs.display());
    }
    status.into()
}
