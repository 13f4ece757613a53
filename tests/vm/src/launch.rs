// SPDX-License-Identifier: GPL-2.0

//! A whole run of `scripts/vm` or `scripts/lab`: one fabric, its guests, and a command in each.

use crate::package;
use crate::protocol::Event;
use crate::{
    Config, Driver, Guest, Job, Kernel, KernelChoice, Model, Module, Options, Root, RunDir,
};
use anyhow::{bail, ensure, Context, Result};
use std::ffi::OsString;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{mpsc, Arc};
use std::time::Duration;

/// The status of a run that failed for a reason other than its command.
pub const FAILED: u8 = 125;
/// The time-out of a command, in seconds, unless one is given.
const DEFAULT_TIMEOUT: u64 = 600;
/// What a working folder must not hide in a guest, and what it must not lie in.
const GUESTS_OWN: [&str; 7] = [
    "/etc",
    "/run",
    "/tmp",
    "/usr/bin",
    "/usr/lib/modules",
    "/usr/sbin",
    "/var/log",
];
const GUESTS_OWN_TREES: [&str; 5] = ["/dev", "/proc", "/rhca", "/sys", "/tree"];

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

/// Gives `job` this process's input and output, and returns its status.
fn attend(guest: &mut Guest, job: &Job) -> Result<u8> {
    let input = forward_input(job.clone());
    loop {
        let written = match guest.next_event(job)? {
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

/// Copies the output of a job in the background to standard error. It may fail only once the run
/// is `over`, when it is killed.
fn overhear(guest: &mut Guest, job: &Job, over: &AtomicBool) -> Result<()> {
    loop {
        match guest.next_event(job)? {
            Event::WantsInput => job.input(&[]),
            Event::Stdout(bytes) | Event::Stderr(bytes) => io::stderr().write_all(&bytes)?,
            Event::Exit(status) if status == 0 || over.load(Ordering::SeqCst) => return Ok(()),
            Event::Exit(status) => bail!("its command ended with status {status}"),
        }
    }
}

/// A shell on the guest's terminal, which is this process's.
fn terminal_shell() -> Result<Vec<OsString>> {
    let size = rustix::termios::tcgetwinsize(io::stdin())?;
    let script = format!(
        "exec <>/dev/hvc0 >&0 2>&0; stty rows {} cols {}; exec setsid --wait --ctty bash",
        size.ws_row, size.ws_col
    );
    let term = format!("TERM={}", std::env::var("TERM").unwrap_or("vt100".into()));
    Ok(["env", &term, "bash", "-c", &script]
        .map(OsString::from)
        .into())
}

fn build(options: &Options, kernel: &Kernel) -> Result<Option<Module>> {
    if !options.needs_module() {
        return Ok(None);
    }
    // scripts/vm builds for a user's kernel beforehand, where the user's compilers are.
    let module = match (std::env::var_os("RHCA_MODULE"), &options.kernel) {
        (Some(built), KernelChoice::Dir(_)) => Module(built.into()),
        _ => kernel.build_module(&[])?,
    };
    Ok(Some(module))
}

/// Fails if `all` ask an installed `hcalab` for what it, or the machine, does not have.
fn check_installed(all: &[Options]) -> Result<()> {
    for options in all {
        ensure!(
            options.driver != Driver::Rust && options.kernel == KernelChoice::Stock,
            "the package has only Debian's kernel and its C drivers; use scripts/lab in rhca's source"
        );
        ensure!(
            options.package.is_empty(),
            "guests have this machine's programs; install {} here",
            options.package.join(" ")
        );
    }
    package::check_machine(all.iter().any(|options| options.sm))
}

/// The folder that a guest mounts at its own path, and the one in which its commands start.
fn working_folders(options: &Options) -> Result<(Option<PathBuf>, Option<PathBuf>)> {
    let current = || std::env::current_dir().context("cannot find the current folder");
    let workdir = match &options.workdir {
        Some(workdir) => workdir.clone(),
        None if !package::is_installed() => return Ok((None, None)),
        // A container starts there, and a guest has what is in it without a mount.
        None if current()? == Path::new("/") => return Ok((None, Some(current()?))),
        None => current()?,
    };
    let hidden = |own: &str| Path::new(own).starts_with(&workdir);
    ensure!(
        !GUESTS_OWN.into_iter().any(hidden)
            && !GUESTS_OWN_TREES.iter().any(|own| workdir.starts_with(own)),
        "a guest needs its own {}; work in another folder, or give --workdir",
        workdir.display()
    );
    let start = current()
        .ok()
        .filter(|current| current.starts_with(&workdir));
    Ok((Some(workdir.clone()), start.or(Some(workdir))))
}

/// Starts the model, and builds what each guest needs.
fn prepare(all: &[Options]) -> Result<(Arc<Model>, Vec<Config>)> {
    if package::is_installed() {
        check_installed(all)?;
    }
    ensure!(
        !all.iter()
            .any(|options| options.kernel == KernelChoice::Debug && options.driver == Driver::C),
        "the debug kernel has no C drivers; use --kernel stock with --driver c"
    );
    ensure!(
        all.iter()
            .all(|guest| guest.place.len() <= guest.card.len()),
        "a guest has more places than cards; give a --card for each --place"
    );
    let model = Model::start(
        RunDir::new()?,
        &Vec::from_iter(all.iter().flat_map(Options::model_arguments)),
    )?;
    let shell = all.last().is_some_and(|last| last.command.is_empty()) && io::stdin().is_terminal();
    let unlimited = shell || all.iter().any(|options| options.gdb);
    let timeout = all.iter().filter_map(|options| options.timeout).max();
    let timeout = timeout.unwrap_or(if unlimited { 0 } else { DEFAULT_TIMEOUT });

    let (mut configs, mut first_card) = (Vec::new(), 0);
    for (number, options) in (1..).zip(all) {
        options
            .fault
            .iter()
            .try_for_each(|spec| model.fault(first_card, spec))?;
        let (workdir, folder) = working_folders(options)?;
        let kernel = Arc::new(options.prepare_kernel()?);
        let root = Root::for_kernel(&kernel, &options.package)?;
        let module = build(options, &kernel)?;
        let mut config = Config {
            address: options
                .ip
                .as_ref()
                .and_then(|ip| Some(ip.split_once('/')?.0.into())),
            root,
            module,
            cards: first_card..first_card + options.card.len(),
            driver: options.driver,
            parameters: options.param.clone(),
            memory: options.memory.clone(),
            iommu: options.iommu,
            share: options.share.clone(),
            workdir,
            folder,
            gdb: options.gdb,
            terminal: shell && number == all.len(),
            timeout: (timeout > 0).then(|| Duration::from_secs(timeout)),
            ..Config::new(kernel, &model)
        };
        if all.len() > 1 {
            config = config.one_of_several(number);
        }
        if package::is_installed() {
            config.variables = package::variables();
        }
        config.name = options.name.clone().unwrap_or(config.name);
        config.cpus = options.cpus.unwrap_or(config.cpus);
        first_card = config.cards.end;
        configs.push(config);
    }
    Ok((Arc::new(model), configs))
}

/// Runs the last guest's command in the foreground, and the others' until that ends.
fn run_commands(all: &[Options], guests: &mut [Guest]) -> Result<u8> {
    let (Some(options), Some((last, others))) = (all.last(), guests.split_last_mut()) else {
        bail!("there is no guest");
    };
    let command = match options.command.as_slice() {
        [] if io::stdin().is_terminal() => terminal_shell()?,
        [] => vec!["bash".into()],
        command => command.into(),
    };
    let over = &AtomicBool::new(false);
    let foreground = &last.spawn_for_user(&command);
    std::thread::scope(|scope| {
        let mut background = Vec::new();
        for (guest, options) in others
            .iter_mut()
            .zip(all)
            .filter(|(_, options)| !options.command.is_empty())
        {
            let job = guest.spawn_for_user(&options.command);
            background.push((
                job.clone(),
                scope.spawn(move || {
                    overhear(guest, &job, over)
                        .inspect_err(|_| foreground.kill())
                        .with_context(|| guest.name().to_owned())
                }),
            ));
        }
        let mut status = attend(last, foreground);
        over.store(true, Ordering::SeqCst);
        for (job, thread) in background {
            job.kill();
            status = thread.join().expect("no listener panics").and(status);
        }
        status
    })
}

fn run(all: &[Options], model: &Arc<Model>, configs: Vec<Config>) -> Result<u8> {
    let mut guests = Guest::boot_all(model, configs)?;
    let subnet = all.iter().any(|options| options.sm);
    let mut session = || {
        for (guest, _) in guests.iter_mut().zip(all).filter(|(_, options)| options.sm) {
            guest.start_sm(&[])?;
        }
        for (guest, options) in guests.iter_mut().zip(all) {
            if subnet && !options.sm && options.driver != Driver::None {
                guest.wait_until_active()?;
            }
            match &options.ip {
                Some(address) if subnet => guest.start_ipoib(address)?,
                Some(address) => guest.start_ethernet(address)?,
                None => {}
            }
        }
        run_commands(all, &mut guests)
    };
    let mut status = session();
    for guest in guests.iter_mut().filter(|guest| !guest.is_lost()) {
        status = match (status, guest.check()) {
            (Err(first), Err(second)) => Err(second.context(first)),
            (status, checked) => checked.and(status),
        };
    }
    status
}

/// Runs one guest for each of `all`, and reports as the program `name`.
pub fn launch(name: &str, all: &[Options]) -> ExitCode {
    let mut logs = None;
    let result = prepare(all).and_then(|(model, configs)| {
        let result = run(all, &model, configs);
        logs = model
            .dir
            .has_guest_logs()
            .then(|| model.dir.path().to_owned());
        result
    });
    let status = result.unwrap_or_else(|error| {
        eprintln!("{name}: {error:#}");
        FAILED
    });
    if let Some(logs) =
        logs.filter(|_| status != 0 || all.iter().any(|options| options.log_commands))
    {
        eprintln!("{name}: the logs are in {}", logs.display());
    }
    status.into()
}
