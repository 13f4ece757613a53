// SPDX-License-Identifier: GPL-2.0

//! The messages between the host and the agent in a guest, which share one virtio-serial port.
//!
//! A program in a guest reaches other guests through both: it makes a [`Call`] on its agent's
//! socket, and is answered with [`Event`]s.

pub mod client;

use serde::{de::DeserializeOwned, Deserialize, Serialize};
use std::ffi::OsString;
use std::io::{self, BufRead, Write};
use std::path::PathBuf;

/// The virtio-serial port number of the agent.
pub const AGENT_PORT: u32 = 1;
/// The virtio-serial port number of `hcactl`.
pub const CONTROL_PORT: u32 = 2;
/// What [`Request::Mark`] writes to the kernel's log, before its number.
pub const MARK: &str = "vm: mark ";
/// Where the agent listens for calls.
pub const SOCKET: &str = "/run/vm-agent";
/// The status of a call that could not be carried out. It is that of `ssh`.
pub const CALL_FAILED: u8 = 255;

/// What a job runs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Program {
    /// Its name and its arguments.
    pub argv: Vec<OsString>,
    /// Where it starts, if not where the agent did.
    pub folder: Option<PathBuf>,
    /// What it has in its environment besides the agent's.
    pub variables: Vec<(OsString, OsString)>,
    /// Whether each piece of its output waits until the one before is [`Request::Taken`].
    pub paced: bool,
}

/// From the host to the agent. Jobs are numbered by the host.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Starts a job in a process group of its own.
    Spawn(u32, Program),
    /// Answers [`Event::WantsInput`]. An empty answer closes the job's input.
    Input(u32, #[serde(with = "serde_bytes")] Vec<u8>),
    /// Kills a job's process group.
    Kill(u32),
    /// Writes a numbered line to the kernel's log, so the host can tell when it has seen it all.
    Mark(u32),
    /// A paced job's last piece of output has been read.
    Taken(u32),
    /// Lets go of a job that has ended, and leaves what it started running.
    Forget(u32),
    /// Is passed on to the caller that has this number.
    Answer(u32, Event),
}

/// From the agent to the host.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// What the job with this number did.
    Event(u32, Event),
    /// What the caller with this number asks. Callers are numbered by the agent.
    Call(u32, Call),
    /// The caller has closed its connection.
    HungUp(u32),
}

/// From a program in a guest to the host.
#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// Starts a job in the guest of that name.
    Run(String, Vec<OsString>),
    /// Answers that job's [`Event::WantsInput`].
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Answers a piece of its output.
    Taken,
    /// Waits until so many guests, or all, are at the barrier of that name.
    Barrier(String, Option<usize>),
}

/// What a job does, or what a caller is told.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// The job's input can take more.
    WantsInput,
    /// Bytes of standard output.
    Stdout(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Bytes of standard error.
    Stderr(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The job's status, as a shell gives it. Nothing follows.
    Exit(u8),
}

/// Writes one message.
pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    to.write_all(&postcard::to_stdvec_cobs(message).map_err(io::Error::other)?)
}

/// Reads one message.
pub fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<T> {
    let mut frame = Vec::new();
    from.read_until(0, &mut frame)?;
    if frame.last() != Some(&0) {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    postcard::from_bytes_cobs(&mut frame).map_err(io::Error::other)
}
