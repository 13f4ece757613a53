// SPDX-License-Identifier: GPL-2.0

//! The agent's socket: passes calls to the host, and its answers back.

use crate::Port;
use anyhow::Result;
use std::collections::HashMap;
use std::fs;
use std::io::BufReader;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{mpsc, Arc, Mutex, MutexGuard};
use std::thread;
use vm_agent::{self as protocol, Event, Report, SOCKET};

/// The programs that are connected, by number.
#[derive(Clone, Default)]
pub struct Callers(Arc<Mutex<HashMap<u32, mpsc::Sender<Event>>>>);

impl Callers {
    /// Serves the socket in the background.
    pub fn listen(port: Port) -> Result<Self> {
        let listener = UnixListener::bind(SOCKET)?;
        fs::set_permissions(SOCKET, fs::Permissions::from_mode(0o600))?;
        let callers = Self::default();
        let served = callers.clone();
        thread::spawn(move || {
            for (number, stream) in (0..).zip(listener.incoming().flatten()) {
                let (callers, port) = (served.clone(), port.clone());
                thread::spawn(move || callers.serve(number, &stream, &port));
            }
        });
        Ok(callers)
    }

    fn connected(&self) -> MutexGuard<'_, HashMap<u32, mpsc::Sender<Event>>> {
        self.0.lock().expect("no holder panics")
    }

    fn serve(&self, number: u32, stream: &UnixStream, port: &Port) {
        // A caller that does not read must not hold the agent up. Its job is paced, so little waits.
        let (sender, answers) = mpsc::channel();
        self.connected().insert(number, sender);
        thread::scope(|scope| {
            scope.spawn(move || {
                answers
                    .into_iter()
                    .try_for_each(|event| protocol::send(stream, &event))
            });
            let mut calls = BufReader::new(stream);
            while let Ok(call) = protocol::receive(&mut calls) {
                port.send(&Report::Call(number, call));
            }
            self.connected().remove(&number);
            port.send(&Report::HungUp(number));
        });
    }

    /// Passes `event` to the caller `number`, unless that has gone.
    pub fn answer(&self, number: u32, event: Event) {
        if let Some(caller) = self.connected().get(&number) {
            let _ = caller.send(event);
        }
    }
}
