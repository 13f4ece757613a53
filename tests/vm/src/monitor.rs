// SPDX-License-Identifier: GPL-2.0

//! QEMU's monitor.

use anyhow::{Context, Result};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

const PROMPT: &[u8] = b"(qemu) ";

pub(crate) struct Monitor {
    socket: UnixStream,
    /// Whether the first prompt has been read. QEMU shows it only when it has started.
    greeted: bool,
}

impl Monitor {
    pub(crate) fn new(socket: UnixStream) -> Result<Self> {
        socket.set_read_timeout(Some(Duration::from_secs(20)))?;
        Ok(Self {
            socket,
            greeted: false,
        })
    }

    fn read_to_prompt(&mut self) -> Result<String> {
        let (mut text, mut byte) = (Vec::new(), [0]);
        while !text.ends_with(PROMPT) {
            self.socket
                .read_exact(&mut byte)
                .context("QEMU's monitor does not answer")?;
            text.extend(byte);
        }
        Ok(String::from_utf8_lossy(&text).into_owned())
    }

    /// Runs `command`, and returns its echo and its answer.
    pub(crate) fn run(&mut self, command: &str) -> Result<String> {
        if !self.greeted {
            self.read_to_prompt()?;
            self.greeted = true;
        }
        writeln!(self.socket, "{command}")?;
        self.read_to_prompt()
    }
}
