// SPDX-License-Identifier: GPL-2.0

//! The host's side of a run: paths, helper programs and the folder for its logs.

use crate::package;
use anyhow::{ensure, Context, Result};
use rustix::fs::{flock, FlockOperation};
use rustix::process::{kill_process, Pid, Signal};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant, SystemTime};

/// How many finished runs keep their logs.
const RUNS_KEPT: usize = 100;

/// A path that `scripts/env` puts in the environment.
pub(crate) fn env_path(name: &str) -> PathBuf {
    std::env::var_os(name)
        .unwrap_or_else(|| panic!("{name} is not set; use scripts/env"))
        .into()
}

/// The top of the source tree.
pub fn top() -> PathBuf {
    env_path("RHCA_TOP")
}

/// Where what is built, and the logs, are kept.
pub(crate) fn build_dir() -> Result<PathBuf> {
    match package::folder() {
        Some(_) => package::cache(),
        None => Ok(top().join("build")),
    }
}

/// Where cargo, or the package, leaves the workspace's programs.
pub(crate) fn programs() -> PathBuf {
    match package::folder() {
        Some(folder) => folder.join("bin"),
        None => env_path("CARGO_TARGET_DIR").join("debug"),
    }
}

/// Runs `command` and returns its standard output. A failure carries its standard error.
pub fn output(command: &mut Command) -> Result<String> {
    let name = command.get_program().to_string_lossy().into_owned();
    let output = command
        .output()
        .with_context(|| format!("cannot run {name}"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{name} failed ({}) {}",
        output.status,
        errors.trim_end()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Links every file of `from` whose name `wanted` accepts into `to`. One that is on another
/// file system, or is another user's, is copied.
pub(crate) fn link_files(from: &Path, to: &Path, wanted: impl Fn(&str) -> bool) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        if entry.path().is_file() && wanted(&entry.file_name().to_string_lossy()) {
            let (from, to) = (entry.path().canonicalize()?, to.join(entry.file_name()));
            match fs::hard_link(&from, &to) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => drop(fs::copy(from, to)?),
                linked => linked?,
            }
        }
    }
    Ok(())
}

/// Holds the lock file `path` until the result is dropped.
pub(crate) fn lock(path: &Path) -> Result<File> {
    fs::create_dir_all(path.parent().context("a lock needs a folder")?)?;
    let file = File::create(path)?;
    flock(&file, FlockOperation::LockExclusive)?;
    Ok(file)
}

/// A child process that is ended when this is dropped.
pub(crate) struct Process(pub(crate) Child);

impl Process {
    /// Its status, if it has ended.
    pub(crate) fn ended(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().ok().flatten()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // QEMU gives the terminal back on SIGTERM, but not on SIGKILL. Errors mean it has gone.
        if self.ended().is_none() {
            let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
        }
        let deadline = Instant::now() + Duration::from_secs(1);
        while self.ended().is_none() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A folder under `build/vm` for one run's logs and sockets. It is locked while the run lasts.
pub struct RunDir {
    path: PathBuf,
    handle: File,
    janitor: Child,
}

/// Starts a process that removes all but the logs from `folder` when its input ends. That happens
/// however this process ends, and in a group of its own it is spared the terminal's signals.
fn start_janitor(folder: &Path) -> Result<Child> {
    let script =
        r#"read -r _; exec find "$0" -mindepth 1 -maxdepth 1 ! -name '*.log' -exec rm -rf {} +"#;
    Command::new("sh")
        .args(["-c", script])
        .arg(folder)
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .context("cannot run sh")
}

impl RunDir {
    /// Makes a new folder, and removes the oldest.
    pub fn new() -> Result<Self> {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let runs = build_dir()?.join("vm");
        let now = SystemTime::now()
            .duration_since(SystemTime::UNIX_EPOCH)?
            .as_secs();
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        let path = runs.join(format!("{now}-{}-{serial}", std::process::id()));
        fs::create_dir_all(&path).with_context(|| format!("cannot make {}", path.display()))?;
        let handle = File::open(&path)?;
        flock(&handle, FlockOperation::LockExclusive)?;

        let mut old: Vec<_> = fs::read_dir(&runs)?
            .flatten()
            .map(|entry| entry.path())
            .collect();
        old.sort();
        for run in old.iter().rev().skip(RUNS_KEPT) {
            let idle = |dir| flock(dir, FlockOperation::NonBlockingLockExclusive).is_ok();
            if File::open(run).is_ok_and(idle) {
                // Another run may be removing it too.
                let _ = fs::remove_dir_all(run);
            }
        }
        let janitor = start_janitor(&path)?;
        Ok(Self {
            path,
            handle,
            janitor,
        })
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether a guest got as far as having a console.
    pub(crate) fn has_guest_logs(&self) -> bool {
        let mut files = fs::read_dir(&self.path).into_iter().flatten().flatten();
        files.any(|file| file.file_name().to_string_lossy().ends_with("console.log"))
    }

    /// Another name for the folder, short enough for a socket's address and free of commas.
    pub(crate) fn alias(&self) -> String {
        format!(
            "/proc/{}/fd/{}",
            std::process::id(),
            self.handle.as_raw_fd()
        )
    }
}

impl Drop for RunDir {
    fn drop(&mut self) {
        // This closes its input first. What it cannot remove goes when the run is old.
        let _ = self.janitor.wait();
    }
}
