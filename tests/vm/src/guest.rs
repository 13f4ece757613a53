// SPDX-License-Identifier: GPL-2.0

//! A running guest.

use crate::agent::{Agent, Job};
use crate::config::{Config, Driver};
use crate::console::{self, Console};
use crate::host::Process;
use crate::model::{Card, Family, Model, Stats, Violation};
use crate::monitor::Monitor;
use crate::protocol::{self, Event, Program, Request};
use crate::relay::Relay;
use crate::{files, oops, qemu};
use anyhow::{anyhow, bail, ensure, Context, Error, Result};
use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Stdio;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How often a wait looks whether the model and QEMU are still there.
const TICK: Duration = Duration::from_millis(200);

const SUBNET: &str = include_str!("../subnet");

/// What a finished command left.
#[derive(Debug, Default)]
pub struct Output {
    /// Its status, as a shell gives it.
    pub status: u8,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

/// A guest. It ends when this is dropped, or when the thread that booted it does.
pub struct Guest {
    // QEMU must end before the model, which it complains about losing.
    qemu: Process,
    /// The model that serves its cards.
    pub model: Arc<Model>,
    config: Config,
    agent: Agent,
    /// Joins it to the guests that booted with it, and its number there.
    relay: (Arc<Relay>, usize),
    events: Receiver<(u32, Event)>,
    /// The events of jobs other than the one being waited for.
    backlog: HashMap<u32, std::collections::VecDeque<Event>>,
    serial: UnixStream,
    monitor: Monitor,
    console: Console,
    /// The last number given to a job or a mark.
    serial_number: u32,
    deadline: Option<(Instant, Duration)>,
    /// How many console lines, and how many violations of each card, have been judged.
    lines_checked: usize,
    violations_checked: Vec<usize>,
    lost: bool,
}

/// Waits for QEMU to connect to `listener`.
fn accept(
    listener: &UnixListener,
    qemu: &mut Process,
    log: &std::path::Path,
) -> Result<UnixStream> {
    listener.set_nonblocking(true)?;
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        match listener.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            accepted => return Ok(accepted?.0),
        }
        if qemu.ended().is_some() || Instant::now() > deadline {
            bail!("QEMU did not start: {}", console::tail(log));
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

impl Guest {
    /// Boots guests side by side, and loads their drivers.
    pub fn boot_all(model: &Arc<Model>, configs: Vec<Config>) -> Result<Vec<Self>> {
        let relay = Relay::new(&configs)?;
        let guests =
            (0..configs.len()).map(|number| Self::start(model.clone(), &relay, &configs, number));
        let mut guests = guests.collect::<Result<Vec<_>>>()?;
        // The agent takes its first command when the guest has booted.
        let loads: Vec<_> = guests.iter_mut().map(Self::load_driver).collect();
        for (guest, load) in guests.iter_mut().zip(loads) {
            let output = guest.wait(&load)?;
            if output.status != 0 {
                bail!(
                    "the driver did not load: {}{}",
                    output.stderr,
                    guest.kernel_log(0)?
                );
            }
        }
        Ok(guests)
    }

    fn start(model: Arc<Model>, relay: &Arc<Relay>, all: &[Config], number: usize) -> Result<Self> {
        let config = all[number].clone();
        let path = |suffix: &str| model.dir.path().join(format!("{}{suffix}", config.name));
        files::make(&path(""), &config, &model.cards[config.cards.clone()])?;
        files::name_guests(&path(""), &config, all)?;

        let sockets = format!("{}/{}-", model.dir.alias(), config.name);
        let listen = |name| UnixListener::bind(format!("{sockets}{name}"));
        let listeners = (listen("console")?, listen("agent")?, listen("monitor")?);
        let mut command = qemu::command(&config, &model, &path(""), &sockets);
        let log = path("-qemu.log");
        command.stderr(File::create(&log)?);
        if !config.terminal {
            command.stdin(Stdio::null()).stdout(Stdio::null());
        }
        let mut qemu = Process(command.spawn().context("cannot start QEMU")?);
        let serial = accept(&listeners.0, &mut qemu, &log)?;
        let agent = accept(&listeners.1, &mut qemu, &log)?;
        let monitor = Monitor::new(accept(&listeners.2, &mut qemu, &log)?)?;
        if config.gdb {
            let symbols = config.kernel.build.join("vmlinux");
            let symbols = if symbols.exists() {
                format!(" {symbols:?}")
            } else {
                String::new()
            };
            eprintln!("vm: attach with: scripts/env gdb -ex 'target remote {sockets}gdb'{symbols}");
        }

        let reports = agent.try_clone()?;
        let agent = Agent::new(agent);
        let events = relay.follow(number, agent.clone(), reports);
        let mut guest = Self {
            qemu,
            console: Console::follow(serial.try_clone()?, File::create(path("-console.log"))?),
            agent,
            relay: (relay.clone(), number),
            events,
            backlog: HashMap::new(),
            serial,
            monitor,
            serial_number: 0,
            deadline: None,
            lines_checked: 0,
            violations_checked: vec![0; model.cards.len()],
            lost: false,
            model,
            config,
        };
        guest.set_timeout(guest.config.timeout);
        Ok(guest)
    }

    fn load_driver(&mut self) -> Job {
        let mut command = vec!["modprobe", "--all", "ib_uverbs"];
        command.extend(
            self.config
                .kernel
                .modules
                .contains_key("ib_umad")
                .then_some("ib_umad"),
        );
        if self.config.driver != Driver::None {
            command.extend(files::driver_modules(self.config.driver, self.cards()));
        }
        let overridden = (0..self.cards().len())
            .filter(|&card| self.config.driver == Driver::Rust && self.needs_override(card));
        let mut script = String::from_iter(
            overridden.map(|card| self.override_command(card, Driver::Rust) + "; "),
        );
        if script.is_empty() {
            return self.spawn(command);
        }
        script += &command.join(" ");
        self.spawn(["sh", "-ec", &script])
    }

    /// The name of the PCI driver that `driver` has for `card`.
    pub fn pci_driver(&self, card: usize, driver: Driver) -> &'static str {
        match (driver, self.cards()[card].family) {
            (Driver::C, family) => family.c_modules()[0],
            (_, Family::InfiniHost) => "ib_rhca",
            (_, Family::ConnectX | Family::Mlx5) => "mlx_rhca",
        }
    }

    /// Whether the Rust driver takes `card` only when `driver_override` names it.
    fn needs_override(&self, card: usize) -> bool {
        self.cards()[card].family == Family::Mlx5
    }

    /// The shell command that sets the `driver_override` of `card` as `driver` needs it.
    pub fn override_command(&self, card: usize, driver: Driver) -> String {
        let name = match driver {
            Driver::Rust if self.needs_override(card) => self.pci_driver(card, driver),
            _ => "",
        };
        format!(
            "echo {name} >/sys/bus/pci/devices/{}/driver_override",
            self.pci_address(card)
        )
    }

    fn subnet(&mut self, step: &str, arguments: &[&str]) -> Result<()> {
        let mut unlinked = String::from("UNLINKED=");
        for (index, card) in self.cards().iter().enumerate() {
            for port in &card.unlinked_ports {
                unlinked += &format!(" {}/{port} ", self.pci_address(index));
            }
        }
        let lids = format!("LIDS={}", self.model.lids);
        let job = self.spawn(
            [
                "env", &unlinked, &lids, "bash", "-c", SUBNET, "subnet", step,
            ]
            .iter()
            .chain(arguments),
        );
        let output = self.wait(&job)?;
        ensure!(output.status == 0, "{}", output.stderr.trim_end());
        Ok(())
    }

    /// Starts OpenSM with `options`, in place of one that runs, and waits until it is the master
    /// and every port is Active.
    pub fn start_sm(&mut self, options: &[&str]) -> Result<()> {
        self.subnet("start_sm", options)
    }

    /// Waits until a subnet manager has made every port Active.
    pub fn wait_until_active(&mut self) -> Result<()> {
        self.subnet("wait_until_active", &[])
    }

    /// Gives the first port the IPoIB `address`, and waits for its carrier.
    pub fn start_ipoib(&mut self, address: &str) -> Result<()> {
        self.subnet("start_ipoib", &[address])
    }

    /// Gives the first Ethernet port `address`, and waits for its carrier.
    pub fn start_ethernet(&mut self, address: &str) -> Result<()> {
        self.subnet("start_ethernet", &[address])
    }

    /// What its logs are named after.
    pub fn name(&self) -> &str {
        &self.config.name
    }

    /// The guest's cards.
    pub fn cards(&self) -> &[Card] {
        &self.model.cards[self.config.cards.clone()]
    }

    /// The PCI address of one of the guest's cards.
    pub fn pci_address(&self, card: usize) -> String {
        qemu::pci_address(card, &self.cards()[card])
    }

    /// Makes waits fail once `timeout` has passed from now.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.deadline = timeout.and_then(|limit| Some((Instant::now().checked_add(limit)?, limit)));
    }

    /// Whether the guest has crashed or timed out, and is of no more use.
    pub fn is_lost(&self) -> bool {
        self.lost
    }

    fn start_job(&mut self, program: Program) -> Job {
        self.serial_number += 1;
        let number = self.serial_number;
        self.agent.request(&Request::Spawn(number, program));
        Job {
            number,
            agent: self.agent.clone(),
        }
    }

    /// Starts a command.
    pub fn spawn(&mut self, argv: impl IntoIterator<Item = impl Into<OsString>>) -> Job {
        let argv = argv.into_iter().map(Into::into).collect();
        self.start_job(Program {
            argv,
            ..Program::default()
        })
    }

    /// Starts a command in the user's folder, with the user's environment.
    pub(crate) fn spawn_for_user(&mut self, argv: &[OsString]) -> Job {
        self.start_job(self.config.program(argv.into()))
    }

    /// Waits for the next thing that `job` does. Fails if the guest or the model dies, or at the
    /// time-out.
    pub fn next_event(&mut self, job: &Job) -> Result<Event> {
        ensure!(!self.lost, "the guest has ended");
        let event = self.receive(job.number);
        self.lost = event.is_err();
        event
    }

    fn receive(&mut self, job: u32) -> Result<Event> {
        loop {
            self.model.check_alive()?;
            if let Some((_, limit)) = self.deadline.filter(|(end, _)| Instant::now() > *end) {
                return Err(self.timed_out(limit));
            }
            if let Some(event) = self.backlog.entry(job).or_default().pop_front() {
                return Ok(event);
            }
            match self.events.recv_timeout(TICK) {
                Ok((job, event)) => self.backlog.entry(job).or_default().push_back(event),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(self.died()),
            }
        }
    }

    /// Waits for `job` to end, and gives it no input.
    pub fn wait(&mut self, job: &Job) -> Result<Output> {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        loop {
            match self.next_event(job) {
                Ok(Event::WantsInput) => job.input(&[]),
                Ok(Event::Stdout(bytes)) => stdout.extend(bytes),
                Ok(Event::Stderr(bytes)) => stderr.extend(bytes),
                Ok(Event::Exit(status)) => {
                    return Ok(Output {
                        status,
                        stdout: text(&stdout),
                        stderr: text(&stderr),
                    })
                }
                Err(error) if stdout.is_empty() && stderr.is_empty() => return Err(error),
                Err(error) => bail!(
                    "{error:#}\nThe command had printed:\n{}{}",
                    text(&stdout),
                    text(&stderr)
                ),
            }
        }
    }

    /// The position that the kernel's log has reached, for [`Guest::kernel_log`].
    pub fn log_position(&mut self) -> Result<usize> {
        ensure!(!self.lost, "the guest has ended");
        self.serial_number += 1;
        let (start, mark) = (self.console.len(), self.serial_number);
        self.agent.request(&Request::Mark(mark));
        let limit = Duration::from_secs(60);
        let end = format!("{}{mark}", protocol::MARK);
        if !self
            .console
            .wait_for(start, |line| line.ends_with(&end), limit)
        {
            self.lost = true;
            self.console.settle(TICK);
            return Err(if self.qemu.ended().is_some() {
                self.died()
            } else {
                self.timed_out(limit)
            });
        }
        Ok(self.console.len())
    }

    /// All that the kernel has logged since `position`.
    pub fn kernel_log(&mut self, position: usize) -> Result<String> {
        self.log_position()?;
        let mut lines = self.console.since(position);
        lines.retain(|line| !line.contains(protocol::MARK));
        Ok(lines.join("\n"))
    }

    /// Waits at most `limit` until the kernel has logged `text` since `position`. This costs the
    /// guest nothing.
    pub fn wait_for_log(&self, position: usize, text: &str, limit: Duration) -> Result<()> {
        ensure!(
            self.console
                .wait_for(position, |line| line.contains(text), limit),
            "the kernel did not log '{text}' in {limit:?}"
        );
        Ok(())
    }

    /// Waits at most `limit` until QEMU says that the guest is suspended to RAM.
    pub fn wait_until_suspended(&mut self, limit: Duration) -> Result<()> {
        let start = Instant::now();
        while !self.monitor.run("info status")?.contains("suspended") {
            if start.elapsed() > limit {
                return Err(self.give_up(anyhow!("the guest did not suspend in {limit:?}")));
            }
            std::thread::sleep(TICK);
        }
        Ok(())
    }

    /// Wakes a guest that is suspended to RAM.
    pub fn wake(&mut self) -> Result<()> {
        self.monitor.run("system_wakeup").map(drop)
    }

    /// Connects to the agent anew, once the guest has woken from any sleep. Linux asks QEMU whether
    /// a serial port is connected before it has a buffer for the answer, and so must be told again.
    pub fn reconnect(&mut self) -> Result<()> {
        self.serial_number += 1;
        let (name, dir) = (&self.config.name, &self.model.dir);
        let socket = format!("{}/{name}-agent{}", dir.alias(), self.serial_number);
        let listener = UnixListener::bind(&socket)?;
        self.monitor.run("chardev-change agent null")?;
        for (job, event) in &self.events {
            self.backlog.entry(job).or_default().push_back(event);
        }
        self.monitor
            .run(&format!("chardev-change agent socket,path={socket}"))?;
        let log = dir.path().join(format!("{name}-qemu.log"));
        let agent = accept(&listener, &mut self.qemu, &log)?;
        self.agent.replace(agent.try_clone()?);
        let (relay, number) = &self.relay;
        self.events = relay.follow(*number, self.agent.clone(), agent);
        Ok(())
    }

    /// Fails if the kernel has made a report, or the model has recorded a violation, since the
    /// last check.
    pub fn check(&mut self) -> Result<()> {
        self.log_position()?;
        let mut faults = Vec::from_iter(self.report());
        for (card, stats) in self.stats()?.into_iter().enumerate() {
            let start =
                std::mem::replace(&mut self.violations_checked[card], stats.violations.len());
            let new = stats.violations.into_iter().skip(start);
            for Violation {
                rule,
                opcode,
                detail,
            } in new.take(10)
            {
                let name = &self.cards()[card].name;
                faults.push(format!(
                    "violation on card {card} ({name}): {rule} {opcode}: {detail}"
                ));
            }
        }
        ensure!(faults.is_empty(), "{}", faults.join("\n"));
        Ok(())
    }

    /// The model's counts for each of the guest's cards.
    pub fn stats(&self) -> Result<Vec<Stats>> {
        Ok(self
            .model
            .stats()?
            .drain(self.config.cards.clone())
            .collect())
    }

    fn symbolise(&self, lines: &[String]) -> String {
        let kernel = &self.config.kernel;
        let object = |name: &str| match name {
            "vmlinux" => Some(kernel.build.join(name)),
            "ib_rhca" => self.config.module.as_ref().map(|module| module.0.clone()),
            _ => kernel.modules.get(name).cloned(),
        };
        oops::symbolise(lines, object, self.model.dir.path())
    }

    /// The first report that the kernel has made since the last call.
    fn report(&mut self) -> Option<String> {
        let lines = self.console.since(self.lines_checked);
        self.lines_checked += lines.len();
        let report = self.symbolise(console::find_report(&lines)?);
        Some(format!("the kernel reported:\n{}", report.trim_end()))
    }

    fn died(&mut self) -> Error {
        self.console.settle(Duration::from_secs(1));
        if let Err(error) = self.model.check_alive() {
            return error;
        }
        let log = |suffix| {
            console::tail(
                &self
                    .model
                    .dir
                    .path()
                    .join(format!("{}-{suffix}.log", self.config.name)),
            )
        };
        let (console, qemu) = (log("console"), log("qemu"));
        match self.report() {
            Some(report) if !report.contains("Attempted to kill init") => anyhow!(report),
            _ => anyhow!("the guest stopped\n{}", format!("{console}\n{qemu}").trim()),
        }
    }

    fn timed_out(&mut self, limit: Duration) -> Error {
        self.give_up(anyhow!("timed out after {} s", limit.as_secs()))
    }

    /// Marks a guest that is stuck as lost, and adds its blocked tasks to `error`.
    pub fn give_up(&mut self, error: Error) -> Error {
        self.lost = true;
        let report = self
            .report()
            .map(|report| format!("; {report}"))
            .unwrap_or_default();
        let start = self.console.len();
        // A break and a letter on the serial line are a SysRq, which needs no working process.
        for key in [b"w", b"l"] {
            let _ = self.monitor.run("chardev-send-break console");
            std::thread::sleep(TICK);
            let _ = self.serial.write_all(key);
            self.console.settle(Duration::from_millis(700));
        }
        let lines = self.console.since(start);
        let blocked = lines
            .split(|line| line.contains("Show backtrace of all"))
            .next()
            .unwrap_or_default();
        anyhow!("{error:#}{report}\n{}", self.symbolise(blocked).trim_end())
    }
}
