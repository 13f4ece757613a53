// SPDX-License-Identifier: GPL-2.0

//! Runs in a guest, and runs the commands that the host sends.

mod callers;

use anyhow::{bail, Result};
use callers::Callers;
use rustix::event::{poll, PollFd, PollFlags};
use rustix::process::{kill_process_group, pidfd_open, Pid, PidfdFlags, Signal};
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::{mpsc, Arc, Mutex};
use std::thread;
use std::time::Duration;
use vm_agent::{self as protocol, Event, Program, Report, Request};

/// The way to the host.
#[derive(Clone)]
struct Port(Arc<Mutex<File>>);

impl Port {
    fn send(&self, report: &Report) {
        let port = self.0.lock().expect("no sender panics");
        // An error means that the host has gone, and the guest is about to.
        let _ = protocol::send(&*port, report);
    }
}

/// Sends one job's events to the host.
#[derive(Clone)]
struct Reporter {
    port: Port,
    job: u32,
}

impl Reporter {
    fn send(&self, event: Event) {
        self.port.send(&Report::Event(self.job, event));
    }
}

/// A job that has started.
struct Job {
    group: Pid,
    input: mpsc::Sender<Vec<u8>>,
    /// Lets the next piece of output go, if the job is paced.
    taken: Option<mpsc::Sender<()>>,
}

/// Waits for a virtio-serial port, which the kernel adds some time after the device.
fn find_port(number: u32) -> Result<PathBuf> {
    let suffix = format!("p{number}");
    for _ in 0..3000 {
        for entry in fs::read_dir("/dev")? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with("vport") && name.ends_with(&suffix) {
                return Ok(entry.path());
            }
        }
        thread::sleep(Duration::from_millis(10));
    }
    bail!("no virtio-serial port {number}; the kernel needs CONFIG_VIRTIO_CONSOLE")
}

fn spawn(program: &Program) -> io::Result<Child> {
    let (name, arguments) = program
        .argv
        .split_first()
        .ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(name);
    if let Some(folder) = &program.folder {
        command.current_dir(folder);
    }
    command
        .args(arguments)
        .envs(program.variables.iter().cloned())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0)
        .spawn()
}

fn feed(mut stdin: ChildStdin, input: mpsc::Receiver<Vec<u8>>, host: Reporter) {
    loop {
        host.send(Event::WantsInput);
        match input.recv() {
            Ok(bytes) if !bytes.is_empty() && stdin.write_all(&bytes).is_ok() => {}
            _ => return,
        }
    }
}

/// One of a job's output pipes, and the event that carries its bytes.
struct Pipe(File, fn(Vec<u8>) -> Event);

impl Pipe {
    /// Sends what the pipe holds now. Returns false at its end.
    fn forward(&mut self, host: &Reporter, taken: &mpsc::Receiver<()>) -> io::Result<bool> {
        let mut bytes = vec![0; rustix::io::ioctl_fionread(&self.0)? as usize];
        self.0.read_exact(&mut bytes)?;
        let open = !bytes.is_empty();
        if open {
            host.send(self.1(bytes));
            // This has no sender, and so does not wait, unless the job is paced and still wanted.
            let _ = taken.recv();
        }
        Ok(open)
    }
}

/// Forwards a job's output until it exits, though what it started may keep the pipes open.
fn supervise(mut child: Child, host: &Reporter, taken: &mpsc::Receiver<()>) -> Result<u8> {
    let exit = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
    let stdout = child.stdout.take().map(OwnedFd::from);
    let stderr = child.stderr.take().map(OwnedFd::from);
    let mut pipes = Vec::new();
    pipes.extend(stdout.map(|fd| Pipe(fd.into(), Event::Stdout)));
    pipes.extend(stderr.map(|fd| Pipe(fd.into(), Event::Stderr)));
    loop {
        let mut fds = vec![PollFd::new(&exit, PollFlags::IN)];
        fds.extend(pipes.iter().map(|pipe| PollFd::new(&pipe.0, PollFlags::IN)));
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
        let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        if ready[0] {
            break;
        }
        let mut ready = ready[1..].iter();
        pipes.retain_mut(|pipe| {
            ready.next() == Some(&false) || pipe.forward(host, taken).unwrap_or(false)
        });
    }
    for mut pipe in pipes {
        pipe.forward(host, taken)?;
        thread::spawn(move || io::copy(&mut pipe.0, &mut io::sink()));
    }
    let status = child.wait()?;
    Ok(status
        .code()
        .or(status.signal().map(|signal| 128 + signal))
        .unwrap_or(1) as u8)
}

/// Starts a job, or reports why not.
fn start(program: &Program, host: Reporter) -> Option<Job> {
    let mut child = match spawn(program) {
        Ok(child) => child,
        Err(error) => {
            let name = program.argv.first().cloned().unwrap_or_default();
            let message = format!("vm: cannot run {name:?} in the guest: {error}\n");
            host.send(Event::Stderr(message.into_bytes()));
            host.send(Event::Exit(if error.kind() == io::ErrorKind::NotFound {
                127
            } else {
                126
            }));
            return None;
        }
    };
    let group = Pid::from_child(&child);
    let (sender, input) = mpsc::channel();
    let (pacer, taken) = mpsc::channel();
    let (stdin, feeder) = (child.stdin.take()?, host.clone());
    thread::spawn(move || feed(stdin, input, feeder));
    thread::spawn(move || {
        let status = supervise(child, &host, &taken).unwrap_or_else(|error| {
            host.send(Event::Stderr(
                format!("vm: lost the command: {error}\n").into_bytes(),
            ));
            1
        });
        host.send(Event::Exit(status));
    });
    Some(Job {
        group,
        input: sender,
        taken: program.paced.then_some(pacer),
    })
}

fn main() -> Result<()> {
    fs::create_dir_all("/dev/virtio-ports")?;
    std::os::unix::fs::symlink(
        find_port(protocol::CONTROL_PORT)?,
        "/dev/virtio-ports/hcactl",
    )?;
    let port = File::options()
        .read(true)
        .write(true)
        .open(find_port(protocol::AGENT_PORT)?)?;
    let mut requests = BufReader::new(port.try_clone()?);
    let port = Port(Arc::new(Mutex::new(port)));
    let callers = Callers::listen(port.clone())?;
    let idle = Reporter {
        port: port.clone(),
        job: 0,
    };

    let mut jobs = HashMap::new();
    loop {
        // Until the host's end is known to be connected, at boot and after a sleep, a read gives
        // end of file; a write waits.
        while requests.fill_buf()?.is_empty() {
            idle.send(Event::Exit(0));
        }
        match protocol::receive(&mut requests)? {
            Request::Spawn(job, program) => {
                let host = Reporter {
                    port: port.clone(),
                    job,
                };
                jobs.extend(start(&program, host).map(|started| (job, started)));
            }
            Request::Input(job, bytes) => {
                if let Some(Job { input, .. }) = jobs.get(&job) {
                    // The job may have closed its input.
                    let _ = input.send(bytes);
                }
            }
            Request::Kill(job) => {
                if let Some(Job { group, .. }) = jobs.remove(&job) {
                    // The job may have ended.
                    let _ = kill_process_group(group, Signal::KILL);
                }
            }
            Request::Taken(job) => {
                if let Some(taken) = jobs.get(&job).and_then(|job| job.taken.as_ref()) {
                    // The job may have ended.
                    let _ = taken.send(());
                }
            }
            Request::Forget(job) => drop(jobs.remove(&job)),
            Request::Answer(caller, event) => callers.answer(caller, event),
            Request::Mark(number) => {
                fs::write("/dev/kmsg", format!("<1>{}{number}\n", protocol::MARK))?;
            }
        }
    }
}
