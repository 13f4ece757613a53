// SPDX-License-Identifier: GPL-2.0

//! The calling side of the agent's socket.

use crate::{receive, send, Call, Event, CALL_FAILED, SOCKET};
use anyhow::{Context, Result};
use rustix::process::Signal;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::{mpsc, Arc, Mutex};

fn tell(agent: &Mutex<UnixStream>, call: &Call) {
    // If the agent has hung up, the answers that are still to be read say why.
    let _ = send(&*agent.lock().expect("no sender panics"), call);
}

/// Sends a piece of `input` for each message on the returned channel.
fn forward(
    mut input: impl Read + Send + 'static,
    agent: Arc<Mutex<UnixStream>>,
) -> mpsc::Sender<()> {
    let (sender, wanted) = mpsc::channel();
    std::thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        for () in wanted {
            let length = input.read(&mut buffer).unwrap_or(0);
            tell(&agent, &Call::Input(buffer[..length].into()));
        }
    });
    sender
}

fn converse(call: &Call, input: impl Read + Send + 'static) -> Result<u8> {
    let agent = UnixStream::connect(SOCKET).context("this works only in a guest")?;
    let mut answers = BufReader::new(agent.try_clone()?);
    let agent = Arc::new(Mutex::new(agent));
    tell(&agent, call);
    let wanted = forward(input, agent.clone());
    loop {
        let written = match receive(&mut answers).context("the agent hung up")? {
            Event::WantsInput => {
                wanted.send(())?;
                continue;
            }
            Event::Stdout(bytes) => io::stdout()
                .write_all(&bytes)
                .and_then(|()| io::stdout().flush()),
            Event::Stderr(bytes) => io::stderr().write_all(&bytes),
            Event::Exit(status) => return Ok(status),
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Ok(128 + Signal::PIPE.as_raw() as u8)
            }
            written => written.context("cannot write the command's output")?,
        }
        tell(&agent, &Call::Taken);
    }
}

/// Makes `call` as the program `name`, gives it `input` and this process's output, and returns its
/// status.
pub fn call(name: &str, call: &Call, input: impl Read + Send + 'static) -> ExitCode {
    let status = converse(call, input).unwrap_or_else(|error| {
        eprintln!("{name}: {error:#}");
        CALL_FAILED
    });
    status.into()
}
