// SPDX-License-Identifier: GPL-2.0

//! Carries calls between the guests of a run: commands on one another, and barriers.
//!
//! They go by the agents' serial ports, so they work whatever state the fabric is in. [`Calls`]
//! decides, and does no input or output; [`Relay`] reads the agents and sends what it decides.

use crate::agent::Agent;
use crate::config::Config;
use crate::protocol::{self, Call, Event, Program, Report, Request, CALL_FAILED};
use anyhow::{ensure, Context, Result};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::BufReader;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, OnceLock};

/// Jobs that guests start are numbered from here, clear of those that the host starts.
const FIRST_JOB: u32 = 1 << 31;

/// A program that has called: its guest, and its number there.
type Caller = (usize, u32);

struct Member {
    name: String,
    /// How it runs a command.
    program: Program,
    ended: bool,
}

struct Barrier {
    guests: usize,
    waiting: BTreeSet<Caller>,
}

/// The calls that are under way.
#[derive(Default)]
struct Calls {
    members: Vec<Member>,
    /// The guest and the number of each caller's job.
    jobs: BTreeMap<Caller, (usize, u32)>,
    started: u32,
    barriers: BTreeMap<String, Barrier>,
    /// What is to be sent, and to which guest.
    outbox: Vec<(usize, Request)>,
}

impl Calls {
    fn answer(&mut self, (guest, caller): Caller, event: Event) {
        self.outbox.push((guest, Request::Answer(caller, event)));
    }

    fn fail(&mut self, caller: Caller, message: &str) {
        self.answer(caller, Event::Stderr(format!("{message}\n").into()));
        self.answer(caller, Event::Exit(CALL_FAILED));
    }

    /// Sends the job of `caller`, if it has one, the request that `make` gives for its number.
    fn tell_job(&mut self, caller: Caller, make: impl FnOnce(u32) -> Request) {
        if let Some(&(guest, job)) = self.jobs.get(&caller) {
            self.outbox.push((guest, make(job)));
        }
    }

    fn run(&mut self, caller: Caller, name: &str, argv: Vec<OsString>) -> Result<()> {
        let names = Vec::from_iter(self.members.iter().map(|member| member.name.as_str()));
        let guest = match name {
            "localhost" => Some(caller.0),
            _ => names.iter().position(|&known| known == name),
        };
        let guest = guest
            .with_context(|| format!("no guest '{name}'; the choices are {}", names.join(", ")))?;
        let member = &self.members[guest];
        ensure!(!member.ended, "{name} has ended");
        ensure!(!self.jobs.contains_key(&caller), "a connection has one job");
        let program = Program {
            argv,
            paced: true,
            ..member.program.clone()
        };
        self.started = self.started.wrapping_add(1);
        let job = FIRST_JOB | self.started;
        self.jobs.insert(caller, (guest, job));
        self.outbox.push((guest, Request::Spawn(job, program)));
        Ok(())
    }

    fn arrive(&mut self, caller: Caller, name: String, guests: Option<usize>) -> Result<()> {
        let all = self.members.len();
        let guests = guests.unwrap_or(all);
        ensure!(
            (1..=all).contains(&guests),
            "--guests must be from 1 to {all}"
        );
        let waiting = BTreeSet::new();
        let barrier = self
            .barriers
            .entry(name.clone())
            .or_insert(Barrier { guests, waiting });
        ensure!(
            barrier.guests == guests,
            "'{name}' is waiting for {} guests, not {guests}",
            barrier.guests
        );
        barrier.waiting.insert(caller);
        self.settle_barriers();
        Ok(())
    }

    /// Opens the barriers that are full, and fails those that can no longer be.
    fn settle_barriers(&mut self) {
        let ended = self.members.iter().filter(|member| member.ended);
        let ended = Vec::from_iter(ended.map(|member| member.name.clone()));
        for (name, barrier) in std::mem::take(&mut self.barriers) {
            let present = BTreeSet::from_iter(barrier.waiting.iter().map(|&(guest, _)| guest));
            if present.len() >= barrier.guests {
                for caller in barrier.waiting {
                    self.answer(caller, Event::Exit(0));
                }
            } else if self.members.len() - ended.len() < barrier.guests {
                for caller in barrier.waiting {
                    self.fail(
                        caller,
                        &format!("guest-barrier: {} has ended", ended.join(", ")),
                    );
                }
            } else if !present.is_empty() {
                self.barriers.insert(name, barrier);
            }
        }
    }

    /// Kills the jobs of the callers that are `gone`, and takes them from the barriers.
    fn drop_callers(&mut self, gone: impl Fn(&Caller) -> bool) {
        for caller in Vec::from_iter(self.jobs.keys().copied().filter(&gone)) {
            self.tell_job(caller, Request::Kill);
            self.jobs.remove(&caller);
        }
        for barrier in self.barriers.values_mut() {
            barrier.waiting.retain(|caller| !gone(caller));
        }
        self.settle_barriers();
    }

    fn end(&mut self, guest: usize) {
        self.members[guest].ended = true;
        self.drop_callers(|caller| caller.0 == guest);
        let message = format!("guest-run: {} has ended", self.members[guest].name);
        for (caller, job) in std::mem::take(&mut self.jobs) {
            if job.0 == guest {
                self.fail(caller, &message);
            } else {
                self.jobs.insert(caller, job);
            }
        }
    }

    fn call(&mut self, caller: Caller, call: Call) {
        let result = match call {
            Call::Run(name, argv) => self.run(caller, &name, argv).context("guest-run"),
            Call::Barrier(name, guests) => {
                self.arrive(caller, name, guests).context("guest-barrier")
            }
            Call::Input(bytes) => return self.tell_job(caller, |job| Request::Input(job, bytes)),
            Call::Taken => return self.tell_job(caller, Request::Taken),
        };
        if let Err(error) = result {
            self.fail(caller, &format!("{error:#}"));
        }
    }

    fn report(&mut self, guest: usize, report: Report) {
        match report {
            Report::Call(caller, call) => self.call((guest, caller), call),
            Report::HungUp(caller) => self.drop_callers(|&other| other == (guest, caller)),
            Report::Event(job, event) => {
                let Some((&caller, _)) = self.jobs.iter().find(|(_, &own)| own == (guest, job))
                else {
                    return;
                };
                if matches!(event, Event::Exit(_)) {
                    self.tell_job(caller, Request::Forget);
                    self.jobs.remove(&caller);
                }
                self.answer(caller, event);
            }
        }
    }
}

/// Joins the guests that boot together.
pub(crate) struct Relay {
    calls: Mutex<Calls>,
    /// Each guest's agent has a thread that writes to it, so a guest that is stuck stops no other.
    writers: Vec<OnceLock<mpsc::Sender<Request>>>,
}

impl Relay {
    pub(crate) fn new(configs: &[Config]) -> Result<Arc<Self>> {
        let mut calls = Calls::default();
        for config in configs {
            let name = config.name.clone();
            ensure!(
                calls.members.iter().all(|member| member.name != name),
                "two guests are named '{name}'"
            );
            let program = config.program(Vec::new());
            calls.members.push(Member {
                name,
                program,
                ended: false,
            });
        }
        Ok(Arc::new(Self {
            calls: Mutex::new(calls),
            writers: configs.iter().map(|_| OnceLock::new()).collect(),
        }))
    }

    fn update(&self, change: impl FnOnce(&mut Calls)) {
        let mut calls = self.calls.lock().expect("no holder panics");
        change(&mut calls);
        for (guest, request) in calls.outbox.drain(..) {
            // No command runs, and so nothing calls, until every guest is followed.
            if let Some(writer) = self.writers[guest].get() {
                writer.send(request).expect("a writer outlives its sender");
            }
        }
    }

    /// Reads the `reports` of the agent of `guest` in the background, until they end. Returns the
    /// events of the host's own jobs.
    pub(crate) fn follow(
        self: &Arc<Self>,
        guest: usize,
        agent: Agent,
        reports: UnixStream,
    ) -> Receiver<(u32, Event)> {
        self.writers[guest].get_or_init(|| {
            let (writer, requests) = mpsc::channel();
            std::thread::spawn(move || requests.iter().for_each(|request| agent.request(&request)));
            writer
        });
        self.update(|calls| calls.members[guest].ended = false);
        let (sender, events) = mpsc::sync_channel(64);
        let (relay, mut reports) = (self.clone(), BufReader::new(reports));
        std::thread::spawn(move || {
            while let Ok(report) = protocol::receive(&mut reports) {
                match report {
                    Report::Event(job, event) if job < FIRST_JOB => {
                        if sender.send((job, event)).is_err() {
                            break;
                        }
                    }
                    report => relay.update(|calls| calls.report(guest, report)),
                }
            }
            relay.update(|calls| calls.end(guest));
        });
        events
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn three_guests() -> Calls {
        let member = |name: &str| Member {
            name: name.into(),
            program: Program::default(),
            ended: false,
        };
        Calls {
            members: ["a", "b", "c"].map(member).into(),
            ..Calls::default()
        }
    }

    /// What has been sent since the last call, but for the starts of jobs and their output.
    fn sent(calls: &mut Calls) -> String {
        let words = calls
            .outbox
            .drain(..)
            .filter_map(|(guest, request)| match request {
                Request::Answer(caller, Event::Exit(status)) => {
                    Some(format!("{guest}.{caller}={status}"))
                }
                Request::Kill(_) => Some(format!("{guest}:kill")),
                Request::Forget(_) => Some(format!("{guest}:forget")),
                _ => None,
            });
        Vec::from_iter(words).join(" ")
    }

    fn arrive(calls: &mut Calls, caller: Caller, name: &str, guests: Option<usize>) -> String {
        calls.call(caller, Call::Barrier(name.into(), guests));
        sent(calls)
    }

    #[test]
    fn a_barrier_counts_guests_that_still_wait_and_can_be_used_again() {
        let calls = &mut three_guests();
        for _ in 0..2 {
            assert_eq!(arrive(calls, (0, 1), "x", None), "");
            assert_eq!(arrive(calls, (0, 2), "x", None), "");
            assert_eq!(arrive(calls, (1, 1), "x", None), "");
            assert_eq!(arrive(calls, (2, 1), "y", Some(1)), "2.1=0");
            assert_eq!(arrive(calls, (2, 2), "x", Some(2)), "2.2=255");
            calls.report(1, Report::HungUp(1));
            assert_eq!(arrive(calls, (2, 3), "x", None), "");
            assert_eq!(arrive(calls, (1, 2), "x", None), "0.1=0 0.2=0 1.2=0 2.3=0");
        }
        assert_eq!(arrive(calls, (0, 1), "x", Some(0)), "0.1=255");
        assert_eq!(arrive(calls, (0, 1), "x", Some(4)), "0.1=255");
    }

    #[test]
    fn a_guest_that_ends_fails_what_needs_it_and_nothing_else() {
        let calls = &mut three_guests();
        arrive(calls, (0, 1), "all", None);
        arrive(calls, (0, 2), "two", Some(2));
        for (caller, name) in [((0, 3), "c"), ((2, 1), "b"), ((0, 4), "b")] {
            calls.call(caller, Call::Run(name.into(), Vec::new()));
        }
        calls.end(2);
        assert_eq!(sent(calls), "1:kill 0.1=255 0.3=255");
        assert_eq!(arrive(calls, (1, 1), "two", Some(2)), "0.2=0 1.1=0");
        calls.call((0, 5), Call::Run("c".into(), Vec::new()));
        assert_eq!(sent(calls), "0.5=255");
    }

    #[test]
    fn hanging_up_kills_only_a_job_that_still_runs() {
        let calls = &mut three_guests();
        for caller in [1, 2] {
            calls.call((0, caller), Call::Run("b".into(), Vec::new()));
        }
        calls.report(1, Report::Event(calls.jobs[&(0, 1)].1, Event::Exit(7)));
        calls.report(0, Report::HungUp(1));
        assert_eq!(sent(calls), "1:forget 0.1=7");
        calls.report(0, Report::HungUp(2));
        assert_eq!(sent(calls), "1:kill");
    }
}
