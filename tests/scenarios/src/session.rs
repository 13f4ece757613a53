// SPDX-License-Identifier: GPL-2.0

//! What a scenario can do in its guest.

use crate::check::{find, last_lines};
use crate::soak::Progress;
use crate::suite::Scenario;
use crate::Options;
use anyhow::{anyhow, bail, ensure, Context, Result};
use std::time::Duration;
use vm::{Driver, Family, Guest, Job, Output, Stats};

/// How much of the kernel's log a failure shows.
const LOG_LINES: usize = 12;

/// One scenario's use of a guest. Cards are given by their number in it.
pub struct Session<'a> {
    pub guest: &'a mut Guest,
    pub options: &'a Options,
    pub driver: Driver,
    pub seed: u64,
    /// Where its parts are recorded, and the scenario's name there.
    pub progress: Option<(&'a Progress<'a>, String)>,
    peer: Option<Box<Self>>,
    patience: Duration,
    log_start: usize,
    jobs: Vec<Job>,
}

impl<'a> Session<'a> {
    /// Starts a scenario in the first of `guests`. A second is its peer.
    pub fn new(
        guests: &'a mut [Guest],
        options: &'a Options,
        scenario: &Scenario,
        driver: Driver,
    ) -> Result<Self> {
        let (guest, others) = guests.split_first_mut().context("there is no guest")?;
        let peer = (!others.is_empty())
            .then(|| Self::new(others, options, scenario, Driver::C).map(Box::new));
        Ok(Self {
            peer: peer.transpose()?,
            options,
            driver,
            seed: scenario.seed(options.seed),
            progress: None,
            patience: scenario.patience,
            log_start: guest.log_position()?,
            jobs: Vec::new(),
            guest,
        })
    }

    /// Passes the scenario's `result` on, unless a kernel or the model has reported anything.
    pub fn finish(mut self, mut result: Result<String>) -> Result<String> {
        if let Some(peer) = self.peer.take() {
            result = peer.finish(result);
        }
        if self.guest.is_lost() {
            return result.and_then(|_| Err(anyhow!("the guest was lost")));
        }
        self.jobs.iter().for_each(Job::kill);
        match (result, self.guest.check()) {
            (Err(error), Err(report)) => Err(anyhow!("{error:#}\n{report:#}")),
            (Err(error), Ok(())) => {
                let log = last_lines(&self.log()?, LOG_LINES);
                Err(anyhow!("{}", format!("{error:#}\n{log}").trim_end()))
            }
            (result, checked) => checked.and(result),
        }
    }

    /// Runs one part of a long scenario, with a seed of its own. A soak with a budget leaves out
    /// those that have passed before, and those for which it has no time.
    pub fn part(&mut self, number: u64, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let (progress, scenario) = self.progress.clone().context("a peer has no parts")?;
        let name = format!("{scenario} {number}");
        if !progress.wants_part(&name) {
            return Ok(());
        }
        let seed = self.seed;
        self.seed = fastrand::Rng::with_seed(seed ^ number).u64(..);
        let result = body(self).and_then(|()| self.guest.check());
        self.seed = seed;
        result.with_context(|| format!("in part {number}"))?;
        progress.note(&name, true)
    }

    /// The second guest.
    pub fn peer(&mut self) -> &mut Self {
        self.peer.as_mut().expect("the suite's machine has a peer")
    }

    /// Runs `script` until it succeeds, and returns that run's output.
    pub fn until(&mut self, script: &str) -> Result<String> {
        self.sh(&format!(
            "until output=$({script}); do sleep 0.2; done; echo \"$output\""
        ))
    }

    /// Runs `cause`, and waits until the kernel has logged `text` since that began.
    pub fn until_logged(
        &mut self,
        text: &str,
        cause: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let start = self.guest.log_position()?;
        cause(self)?;
        self.guest.wait_for_log(start, text, self.patience)
    }

    /// Runs `cause` with the tracepoints `events` on, each as `system/name`. Returns the trace.
    pub fn traced(
        &mut self,
        events: &[&str],
        cause: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<String> {
        const TRACING: &str = "/sys/kernel/tracing";
        self.sh(&format!(
            "mountpoint -q {TRACING} || mount -t tracefs none {TRACING}; cd {TRACING}; echo >trace
            for event in {}; do echo 1 >events/$event/enable; done",
            events.join(" ")
        ))?;
        let result = cause(self);
        let trace = self.sh(&format!("cd {TRACING}; echo 0 >events/enable; cat trace"));
        result.and(trace)
    }

    /// Waits for a job that must succeed, and returns its output.
    pub fn join(&mut self, job: &Job, what: &str) -> Result<String> {
        succeeded(what, self.guest.wait(job)?)
    }

    /// Starts a bash script, which stops at its first failure. It is killed when it has run out
    /// of patience, or when the scenario ends.
    pub fn spawn(&mut self, script: &str) -> Job {
        let seconds = self.patience.as_secs().to_string();
        self.spawn_program(&[
            "timeout",
            "--verbose",
            "-k5",
            &seconds,
            "bash",
            "-eo",
            "pipefail",
            "-c",
            script,
        ])
    }

    /// Starts a program without a shell. If it outlasts the patience, the guest is lost.
    pub fn spawn_program(&mut self, argv: &[&str]) -> Job {
        let job = self.guest.spawn(argv);
        self.guest
            .set_timeout(Some(self.patience + Duration::from_secs(30)));
        self.jobs.push(job.clone());
        job
    }

    /// Runs a script that may fail.
    pub fn attempt(&mut self, script: &str) -> Result<Output> {
        let job = self.spawn(script);
        self.guest.wait(&job).with_context(|| format!("`{script}`"))
    }

    /// Runs a script that must succeed, and returns its output.
    pub fn sh(&mut self, script: &str) -> Result<String> {
        succeeded(script, self.attempt(script)?)
    }

    /// The same for the `text` of a file in `guest`, with its `arguments`. Its first line chooses
    /// bash, Python, or the shell of [`Session::busybox`].
    pub fn script(&mut self, text: &str, arguments: &[&str]) -> Result<String> {
        let name = script_name(text)?;
        let seconds = self.patience.as_secs().to_string();
        let interpreter: &[&str] = match find(text, r"\A#!(.*)")? {
            "/bin/bash" => &["timeout", "-vk5", &seconds, "bash", "-c", text, name],
            "/usr/bin/python3" => &["timeout", "-vk5", &seconds, "python3", "-c", text],
            "/busybox sh" => &["/busybox", "sh", "-c", text, name],
            other => bail!("{name} has the unknown interpreter {other}"),
        };
        let job = self.spawn_program(&[interpreter, arguments].concat());
        self.join(&job, &format!("{name} {}", arguments.join(" ")))
    }

    /// Copies the `text` of a file in `guest` to the guest, for another program to run. Returns
    /// its path.
    pub fn install_script(&mut self, text: &str) -> Result<String> {
        let path = format!("/tmp/{}", script_name(text)?);
        let write = r#"printf %s "$1" >"$0"; chmod +x "$0""#;
        let job = self.spawn_program(&["bash", "-ec", write, &path, text]);
        self.join(&job, &format!("install {path}")).map(|_| path)
    }

    /// Runs a script in BusyBox's shell, which starts in a tenth of the time on the debug kernel. It has
    /// no more patience than [`Session::spawn_program`].
    pub fn busybox(&mut self, script: &str) -> Result<String> {
        let job = self.spawn_program(&["/busybox", "sh", "-ec", script]);
        self.join(&job, script)
    }

    /// Runs `server`, and `client` once that listens on TCP `port`. Returns the client's output,
    /// and after it the server's.
    pub fn serve(&mut self, port: u16, server: &str, client: &str) -> Result<String> {
        let job = self.spawn(server);
        let listening = format!("[[ $(</proc/net/tcp) =~ :{port:04X}\\ 0+:0000\\ 0A ]] || grep -qsE ':{port:04X} 0+:0000 0A' /proc/net/tcp6");
        let output = self.attempt(&format!(
            "until {listening} || ((SECONDS > 20)); do sleep 0.05; done; exec {client}"
        ))?;
        if output.status != 0 {
            job.kill();
        }
        match (succeeded(client, output), self.join(&job, server)) {
            (Err(client), Err(server)) => Err(anyhow!("{client}\n{server}")),
            (client, server) => server.and_then(|server| Ok(client? + &server)),
        }
    }

    /// What the kernel has logged during this scenario.
    pub fn log(&mut self) -> Result<String> {
        self.guest.kernel_log(self.log_start)
    }

    pub fn stats(&self, card: usize) -> Result<Stats> {
        Ok(self.guest.stats()?.swap_remove(card))
    }

    pub fn family(&self, card: usize) -> Family {
        self.guest.cards()[card].family
    }

    /// The card's folder in sysfs.
    pub fn pci(&self, card: usize) -> String {
        format!("/sys/bus/pci/devices/{}", self.guest.pci_address(card))
    }

    /// The name of the card's RDMA device.
    pub fn device(&mut self, card: usize) -> Result<String> {
        // Nearly every scenario asks, and this program starts fastest.
        let job =
            self.spawn_program(&["/busybox", "ls", &format!("{}/infiniband", self.pci(card))]);
        let found = self
            .join(&job, "ls")
            .with_context(|| format!("card {card} has no RDMA device"))?;
        Ok(found.trim().into())
    }

    /// The modules of `driver` for `card`. The first has the PCI driver.
    pub fn modules(&self, driver: Driver, card: usize) -> &'static [&'static str] {
        match driver {
            Driver::C => self.family(card).c_modules(),
            _ => &["ib_rhca"],
        }
    }

    /// The command that writes the card's address to `file` of the PCI driver that is for it.
    pub fn sysfs_command(&self, driver: Driver, card: usize, file: &str) -> String {
        let name = self.guest.pci_driver(card, driver);
        let address = self.guest.pci_address(card);
        format!("echo {address} >/sys/bus/pci/drivers/{name}/{file}")
    }

    /// Loads `driver` with `parameters`, and offers it `card` alone.
    pub fn bind(&mut self, driver: Driver, card: usize, parameters: &str) -> Result<()> {
        let modules = self.modules(driver, card);
        let (first, all) = (modules[0], modules.join(" "));
        let bind = self.sysfs_command(driver, card, "bind");
        let allow = self.guest.override_command(card, driver);
        self.sh(&format!(
            "echo 0 >/sys/bus/pci/drivers_autoprobe; modprobe {first} {parameters}; modprobe -a {all}; \
             {allow}; {bind}"
        ))
        .map(drop)
    }

    /// Unloads `driver`, and checks that it left nothing on `card`.
    pub fn unload(&mut self, driver: Driver, card: usize) -> Result<()> {
        let modules = Vec::from_iter(self.modules(driver, card).iter().rev().copied());
        self.sh(&format!("rmmod {}", modules.join(" ")))?;
        self.left_nothing(card)
    }

    /// Takes `card` from its driver, if it has one, and checks that nothing is left on it.
    pub fn unbind(&mut self, card: usize) -> Result<()> {
        let (pci, address) = (self.pci(card), self.guest.pci_address(card));
        self.busybox(&format!(
            "[ ! -e {pci}/driver ] || echo {address} >{pci}/driver/unbind"
        ))?;
        self.left_nothing(card)
    }

    fn left_nothing(&self, card: usize) -> Result<()> {
        let Stats {
            objects,
            mapped_bytes,
            ..
        } = self.stats(card)?;
        ensure!(
            objects.values().all(|&count| count == 0),
            "objects are left on the card: {objects:?}"
        );
        ensure!(
            mapped_bytes == 0,
            "the card still has {mapped_bytes} bytes of the host's memory"
        );
        Ok(())
    }

    /// Runs `body` between [`Session::bind`] and [`Session::unload`].
    pub fn with_card<T>(
        &mut self,
        card: usize,
        parameters: &str,
        body: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let result = self
            .bind(self.driver, card, parameters)
            .and_then(|()| body(self));
        let unloaded = self.unload(self.driver, card);
        result.and_then(|value| unloaded.map(|()| value))
    }
}

fn script_name(text: &str) -> Result<&str> {
    find(text, r"^# Usage: (\S+)")
}

fn succeeded(script: &str, output: Output) -> Result<String> {
    let Output {
        status,
        stdout,
        stderr,
    } = output;
    ensure!(
        status == 0,
        "`{script}` gave status {status}\n{}",
        last_lines(&(stdout + &stderr), 30)
    );
    Ok(stdout)
}
