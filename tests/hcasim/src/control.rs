// SPDX-License-Identifier: GPL-2.0

//! The control protocol: one JSON request a line, answered by one JSON line.

use crate::{
    fabric::{Fabric, FarEnd, Target},
    stats::Stats,
    subnet::{Degradation, PortReport},
};
use anyhow::{bail, ensure, Context, Result};
use serde::{Deserialize, Serialize};
use std::io::{BufRead, BufReader, Read, Write};

/// The longest line that the model takes as one request.
pub const MAX_REQUEST: usize = 4096;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", tag = "op")]
pub enum Action {
    Stats,
    Fault {
        card: usize,
        spec: String,
    },
    Link {
        #[serde(flatten)]
        target: Target,
        port: u8,
        up: bool,
    },
    Cable {
        card: usize,
        port: u8,
        to: FarEnd,
    },
    Power {
        #[serde(flatten)]
        target: Target,
        on: bool,
    },
    Degrade {
        #[serde(flatten)]
        target: Target,
        port: u8,
        change: Degradation,
    },
    Restore {
        #[serde(flatten)]
        target: Target,
        port: u8,
    },
    Ports {
        #[serde(flatten)]
        target: Target,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    /// Comes back in the reply. A serial port may still hold the reply to a client that was killed.
    #[serde(default)]
    pub id: u64,
    #[serde(flatten)]
    pub action: Action,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Reply {
    pub id: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stats: Vec<Stats>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<PortReport>,
}

/// Carries out the request in `line`.
pub fn answer(fabric: &mut Fabric, line: &[u8]) -> Reply {
    let mut reply = Reply::default();
    let result = serde_json::from_slice(line)
        .context("bad request")
        .and_then(|request: Request| {
            reply.id = request.id;
            match request.action {
                Action::Stats => reply.stats = fabric.stats(),
                Action::Fault { card, spec } => fabric.card(card)?.inject(spec.parse()?),
                Action::Link { target, port, up } => fabric.set_plugged(&target, port, up)?,
                Action::Cable { card, port, to } => fabric.move_cable(card, port, to)?,
                Action::Power { target, on } => fabric.set_power(&target, on)?,
                Action::Degrade {
                    target,
                    port,
                    change,
                } => fabric.degrade(&target, port, Some(change))?,
                Action::Restore { target, port } => fabric.degrade(&target, port, None)?,
                Action::Ports { target } => reply.ports = fabric.ports(&target)?,
            }
            Ok(())
        });
    reply.error = result.err().map(|error| format!("{error:#}"));
    reply
}

/// Sends a request and waits for its reply.
pub fn call(mut channel: impl Read + Write, action: Action) -> Result<Reply> {
    let id = fastrand::u32(1..).into();
    let request = serde_json::to_string(&Request { id, action })? + "\n";
    ensure!(
        request.len() <= MAX_REQUEST,
        "the request is too long: {} bytes, and the model takes {MAX_REQUEST}",
        request.len()
    );
    channel.write_all(request.as_bytes())?;
    for line in BufReader::new(channel).split(b'\n') {
        match serde_json::from_slice::<Reply>(&line?) {
            Ok(reply) if reply.id == id => match reply.error {
                Some(error) => bail!(error),
                None => return Ok(reply),
            },
            _ => continue,
        }
    }
    bail!("the model closed the connection")
}
