// SPDX-License-Identifier: GPL-2.0

//! Running other programs with a deadline, and the signals that cut a run short.

use crate::card::read;
use anyhow::{anyhow, bail, ensure, Context, Result};
use rustix::fs::{memfd_create, MemfdFlags};
use rustix::process::{waitpid, Pid, WaitOptions};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use std::fmt;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::{fs::FileExt, process::CommandExt};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

/// A driver may wait a minute for each command that the card does not answer.
const DRIVER_LIMIT: Duration = Duration::from_secs(300);
const CHECK_LIMIT: Duration = Duration::from_secs(120);
/// How long a program that was killed gets to close its device.
const KILL_LIMIT: Duration = Duration::from_secs(10);
/// When the user is told what is being waited for.
const SLOW: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(20);

/// The last signal that came, or 0.
static SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);
/// The process of the last [`write`], or 0.
static WRITER: AtomicI32 = AtomicI32::new(0);

/// The error of a run that got this signal.
#[derive(Debug)]
pub struct Interrupted(u8);

impl Interrupted {
    /// The status that a shell would give.
    pub fn status(&self) -> u8 {
        128 + self.0
    }
}

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "interrupted by signal {}", self.0)
    }
}

impl std::error::Error for Interrupted {}

/// Whether this process was started with SIGHUP ignored, as by `nohup`.
fn ignores_hangups() -> bool {
    let status = read("/proc/self/status");
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask & (1 << (SIGHUP - 1)) != 0)
}

/// From here on, a signal that would end the process only makes [`check_signals`] fail.
pub fn catch_signals() -> Result<()> {
    let hangup = (!ignores_hangups()).then_some(SIGHUP);
    for signal in [SIGINT, SIGQUIT, SIGTERM].into_iter().chain(hangup) {
        signal_hook::flag::register_usize(signal, SIGNAL.clone(), signal as usize)?;
    }
    Ok(())
}

pub fn check_signals() -> Result<(), Interrupted> {
    match SIGNAL.load(Ordering::SeqCst) {
        0 => Ok(()),
        signal => Err(Interrupted(signal as u8)),
    }
}

/// The user's `PATH`, and the folders that `su` leaves out of it.
fn path() -> String {
    let given = std::env::var("PATH").unwrap_or("/usr/bin".into());
    given + ":/usr/sbin:/sbin"
}

/// Fails unless `program` can be run.
pub fn need(program: &str, package: &str) -> Result<()> {
    ensure!(
        std::env::split_paths(&path()).any(|folder| folder.join(program).is_file()),
        "{program} is missing; install the package {package}"
    );
    Ok(())
}

struct Running {
    name: String,
    child: Child,
    output: File,
}

impl Running {
    fn start(argv: &[&str], input: &str) -> Result<Self> {
        let file = || memfd_create("rhca-check", MemfdFlags::CLOEXEC).map(File::from);
        let (stdin, output) = (file()?, file()?);
        stdin.write_all_at(input.as_bytes(), 0)?;
        let name = Path::new(&argv[0]).file_name().unwrap_or_default();
        let name = name.to_string_lossy().into_owned();
        // In a group of its own it is spared the terminal's signals, which could fail a probe.
        let child = Command::new(argv[0])
            .args(&argv[1..])
            .envs([("PATH", &*path()), ("LC_ALL", "C")])
            .process_group(0)
            .stdin(stdin)
            .stdout(output.try_clone()?)
            .stderr(output.try_clone()?)
            .spawn()
            .with_context(|| format!("cannot run {name}"))?;
        Ok(Self {
            name,
            child,
            output,
        })
    }

    /// Gives all that it printed, if it succeeds within `limit`. An error of `tick` ends the wait.
    fn finish(
        mut self,
        limit: Duration,
        mut tick: impl FnMut(Duration) -> Result<()>,
    ) -> Result<String> {
        let start = Instant::now();
        let status = loop {
            if let Some(status) = self.child.try_wait()? {
                break status;
            }
            tick(start.elapsed())?;
            ensure!(
                start.elapsed() < limit,
                "{} did not end in {limit:?}",
                self.name
            );
            std::thread::sleep(POLL);
        };
        let mut bytes = Vec::new();
        self.output.rewind()?;
        self.output.read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        match text.trim() {
            _ if status.success() => Ok(text.into_owned()),
            said if said.is_empty() || status.code().is_none() => {
                bail!("{} ended with {status} {said}", self.name)
            }
            said => bail!("{said}"),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // One that is stuck in the kernel has to be left there.
        let (_, start) = (self.child.kill(), Instant::now());
        while matches!(self.child.try_wait(), Ok(None)) && start.elapsed() < KILL_LIMIT {
            std::thread::sleep(POLL);
        }
    }
}

/// Runs a program that a signal may cut short.
pub fn run(argv: &[&str]) -> Result<String> {
    check_signals()?;
    Running::start(argv, "")?.finish(CHECK_LIMIT, |_| Ok(check_signals()?))
}

/// Runs a program that changes the machine, and so must come to its end.
pub fn run_whole(argv: &[&str]) -> Result<String> {
    Running::start(argv, "")?.finish(DRIVER_LIMIT, |_| Ok(()))
}

/// Writes a line to a file of sysfs. If that is slow, calls `explain` once.
///
/// Fails while an earlier write is stuck in the kernel. A card's link to its driver is there all
/// through a probe, and gone all through a removal, so sysfs does not show that.
pub fn write(file: &Path, line: &str, explain: impl FnOnce()) -> Result<()> {
    let is_stuck = |pid| matches!(waitpid(Some(pid), WaitOptions::NOHANG), Ok(None));
    ensure!(
        !Pid::from_raw(WRITER.load(Ordering::SeqCst)).is_some_and(is_stuck),
        "a driver is still in its probe or its removal"
    );
    let target = format!("of={}", file.display());
    let argv = ["dd", "status=none", "conv=nocreat", &target];
    let mut explain = Some(explain);
    let tick = |waited| {
        if let Some(explain) = explain.take_if(|_| waited > SLOW) {
            explain();
        }
        Ok(())
    };
    let writer = Running::start(&argv, &format!("{line}\n"))?;
    WRITER.store(writer.child.id() as i32, Ordering::SeqCst);
    writer
        .finish(DRIVER_LIMIT, tick)
        .map(drop)
        .map_err(|error| anyhow!("{}", error.to_string().trim_start_matches("dd: ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_write_passes_while_the_last_is_stuck() {
        let write = || write(Path::new("/dev/null"), "", || ());
        let stuck = Running::start(&["sleep", "60"], "").unwrap();
        WRITER.store(stuck.child.id() as i32, Ordering::SeqCst);
        assert!(write().unwrap_err().to_string().contains("still in"));
        drop(stuck);
        write().and_then(|()| write()).unwrap();
    }
}
