// SPDX-License-Identifier: GPL-2.0

//! The messages between the host and the agent in a guest, which share one virtio-serial port.

use serde::{de::DeserializeOwned, Deserialize, Serialize};
use std::ffi::OsString;
use std::io::{self, BufRead, Write};

/// The virtio-serial port number of the agent.
pub const AGENT_PORT: u32 = 1;
/// The virtio-serial port number of `hcactl`.
pub const CONTROL_PORT: u32 = 2;
/// What [`Request::Mark`] writes to the kernel's log, before its number.
pub const MARK: &str = "vm: mark ";

/// From the host to the agent. Jobs are numbered by the host.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Starts a job in a process group of its own.
    Spawn(u32, Vec<OsString>),
    /// Answers [`Event::WantsInput`]. An empty answer closes the job's input.
    Input(u32, #[serde(with = "serde_bytes")] Vec<u8>),
    /// Kills a job's process group.
    Kill(u32),
    /// Writes a numbered line to the kernel's log, so the host can tell when it has seen it all.
    Mark(u32),
}

/// From the agent to the host, with the number of the job that it is about.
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
