// SPDX-License-Identifier: GPL-2.0

//! The host's end of the link to a guest's agent, and the jobs that run there.

use crate::protocol::{self, Request};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

/// The way to a guest's agent.
#[derive(Clone)]
pub(crate) struct Agent(Arc<Mutex<UnixStream>>);

impl Agent {
    pub(crate) fn new(stream: UnixStream) -> Self {
        Self(Arc::new(Mutex::new(stream)))
    }

    /// Uses `stream` from now on, in every clone.
    pub(crate) fn replace(&self, stream: UnixStream) {
        *self.0.lock().expect("no holder panics") = stream;
    }

    pub(crate) fn request(&self, request: &Request) {
        // If QEMU has gone, the next wait says so, with the reason.
        let _ = protocol::send(&*self.0.lock().expect("no holder panics"), request);
    }
}

/// A command in a guest.
#[derive(Clone)]
pub struct Job {
    pub(crate) number: u32,
    pub(crate) agent: Agent,
}

impl Job {
    /// Answers [`protocol::Event::WantsInput`]. No bytes mean the end of the input.
    pub fn input(&self, bytes: &[u8]) {
        self.agent
            .request(&Request::Input(self.number, bytes.into()));
    }

    /// Kills the command's process group.
    pub fn kill(&self) {
        self.agent.request(&Request::Kill(self.number));
    }
}
