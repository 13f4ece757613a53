// SPDX-License-Identifier: GPL-2.0

//! A soak with a budget: when to stop, and what earlier runs have passed.

use anyhow::{Context, Result};
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

const MOST_MINUTES: f64 = 1e6;

pub fn parse_budget(text: &str) -> Result<Duration, &'static str> {
    match text.trim().parse::<f64>() {
        Ok(minutes) if minutes > 0.0 && minutes <= MOST_MINUTES => {
            Ok(Duration::from_secs_f64(minutes * 60.0))
        }
        _ => Err("BUDGET is a number of minutes, above 0 and at most a million, as in BUDGET=90"),
    }
}

/// The passes so far. Their file has the sources' fingerprint, and then on each line the name of a
/// scenario, or that and a part of it.
pub struct Soak {
    file: PathBuf,
    fingerprint: String,
    passed: Mutex<BTreeSet<String>>,
    deadline: Instant,
    /// This run has a new verdict. Until then it goes on, so that any budget gets somewhere.
    advanced: AtomicBool,
}

impl Soak {
    /// Takes the passes in `file`, if they were made with the same `fingerprint`.
    pub fn resume(file: PathBuf, fingerprint: u64, budget: Duration) -> Self {
        let fingerprint = format!("{fingerprint:016x}");
        let text = fs::read_to_string(&file).unwrap_or_default();
        let mut lines = text.lines().map(String::from);
        let passed = match lines.next() {
            Some(first) if first == fingerprint => lines.collect(),
            Some(_) => {
                eprintln!("the driver or the model has changed, so the soak starts anew");
                BTreeSet::new()
            }
            None => BTreeSet::new(),
        };
        Self {
            file,
            fingerprint,
            passed: Mutex::new(passed),
            deadline: Instant::now() + budget,
            advanced: AtomicBool::new(false),
        }
    }

    fn passed(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.passed.lock().expect("no holder panics")
    }

    pub fn has_passed(&self, name: &str) -> bool {
        self.passed().contains(name)
    }

    /// Forgets the passes of `scenarios`, and of their parts.
    pub fn forget(&self, scenarios: &[String]) {
        let is_of = |name: &str, scenario: &str| name.split(' ').next() == Some(scenario);
        self.passed()
            .retain(|name| !scenarios.iter().any(|scenario| is_of(name, scenario)));
    }

    fn record(&self, names: Vec<String>) -> Result<()> {
        let mut passed = self.passed();
        passed.extend(names);
        let lines = [&self.fingerprint].into_iter().chain(&*passed);
        let new = self.file.with_extension("new");
        fs::write(
            &new,
            String::from_iter(lines.map(|line| format!("{line}\n"))),
        )
        .and_then(|()| fs::rename(new, &self.file))
        .with_context(|| format!("cannot write {}", self.file.display()))
    }
}

/// One suite's share of a soak. With no soak, all runs and nothing is recorded.
pub struct Progress<'a> {
    soak: Option<&'a Soak>,
    /// The passes that count only once the guest's leak check has passed, if it has one.
    unchecked: Option<RefCell<Vec<String>>>,
    /// The running scenario has left a part out.
    pub cut_short: Cell<bool>,
}

impl<'a> Progress<'a> {
    pub fn new(soak: Option<&'a Soak>, has_leak_check: bool) -> Self {
        Self {
            soak,
            unchecked: has_leak_check.then(RefCell::default),
            cut_short: Cell::new(false),
        }
    }

    pub fn is_out_of_time(&self) -> bool {
        self.soak.is_some_and(|soak| {
            soak.advanced.load(Ordering::Relaxed) && Instant::now() >= soak.deadline
        })
    }

    /// Whether the part `name` is to run now.
    pub fn wants_part(&self, name: &str) -> bool {
        if self.soak.is_some_and(|soak| soak.has_passed(name)) {
            return false;
        }
        self.cut_short.set(self.is_out_of_time());
        !self.cut_short.get()
    }

    /// Takes the verdict on a scenario or a part.
    pub fn note(&self, name: &str, passed: bool) -> Result<()> {
        let Some(soak) = self.soak else {
            return Ok(());
        };
        soak.advanced
            .fetch_or(!passed || !soak.has_passed(name), Ordering::Relaxed);
        match &self.unchecked {
            _ if !passed => {}
            Some(unchecked) => unchecked.borrow_mut().push(name.into()),
            None => soak.record(vec![name.into()])?,
        }
        Ok(())
    }

    /// Records the passes in a guest that was found `clean`, and drops those in any other.
    pub fn settle(&self, clean: bool) -> Result<()> {
        match (self.soak, self.unchecked.as_ref().map(RefCell::take)) {
            (Some(soak), Some(names)) if clean => soak.record(names),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::suites::scratch;

    #[test]
    fn a_budget_is_some_minutes() {
        assert_eq!(parse_budget("1.5"), Ok(Duration::from_secs(90)));
        for text in ["", "0", "-5", "90m", "nan", "inf", "1e30"] {
            assert!(parse_budget(text).is_err(), "{text}");
        }
    }

    #[test]
    fn parts_go_on_where_they_stopped_until_the_sources_change() {
        let file = scratch("soak-parts").unwrap().join("passed");
        let run = |fingerprint| {
            let soak = Soak::resume(file.clone(), fingerprint, Duration::ZERO);
            let progress = Progress::new(Some(&soak), false);
            let parts = ["s 1", "s 2"]
                .into_iter()
                .filter(|part| progress.wants_part(part));
            let ran = Vec::from_iter(parts.inspect(|part| progress.note(part, true).unwrap()));
            (ran, progress.cut_short.get())
        };
        assert_eq!(run(1), (vec!["s 1"], true));
        assert_eq!(run(1), (vec!["s 2"], false));
        assert_eq!(run(2), (vec!["s 1"], true));
    }

    #[test]
    fn a_pass_counts_only_after_its_leak_check() {
        let file = scratch("soak-leaks").unwrap().join("passed");
        let resume = || Soak::resume(file.clone(), 1, Duration::ZERO);
        let soak = resume();
        let progress = Progress::new(Some(&soak), true);
        for (name, passed, clean) in [
            ("leaky", true, false),
            ("failed", false, true),
            ("good", true, true),
        ] {
            progress.note(name, passed).unwrap();
            assert!(!resume().has_passed(name));
            progress.settle(clean).unwrap();
        }
        assert_eq!(Vec::from_iter(resume().passed().clone()), ["good"]);
    }
}
