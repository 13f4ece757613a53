// SPDX-License-Identifier: GPL-2.0

//! Scenarios, and the suites in which they share a guest.

use crate::session::Session;
use crate::Options;
use anyhow::Result;
use regex_lite::Regex;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;
use vm::{Driver, KernelChoice};

fn mix(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// When a scenario runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tier {
    /// In `make test`.
    Always,
    /// In `make soak`, and in `make test` for one seed in so many.
    OneIn(u64),
    /// In `make soak`.
    Soak,
    /// In `make bench`.
    Bench,
}

impl Tier {
    /// [`Tier::Always`] for the `core` of a suite, and one in `count` for the rest.
    pub fn core_or_one_in(core: bool, count: u64) -> Self {
        match core {
            true => Self::Always,
            false => Self::OneIn(count),
        }
    }
}

/// Compares what the C driver gave with what the Rust driver gave.
pub type Judge = fn(&str, &str) -> Result<()>;
type OnHost = Box<dyn Fn(&Options) -> Result<()> + Sync>;
type InGuest = Box<dyn Fn(&mut Session<'_>) -> Result<String> + Sync>;

pub enum Body {
    Host(OnHost),
    Guest(InGuest, Option<Judge>),
}

pub struct Scenario {
    pub name: String,
    pub tier: Tier,
    pub rust_only: bool,
    /// It judges all that ran in its guest before it.
    pub checks_leaks: bool,
    /// The longest that one of its commands may take.
    pub patience: Duration,
    pub body: Body,
}

impl Scenario {
    pub fn tier(&mut self, tier: Tier) -> &mut Self {
        self.tier = tier;
        self
    }

    /// For what the C driver does not do, or does not survive.
    pub fn rust_only(&mut self) -> &mut Self {
        self.rust_only = true;
        self
    }

    /// For the last of a suite, which looks for what the others have left. A soak never omits it.
    pub fn checks_leaks(&mut self) -> &mut Self {
        self.checks_leaks = true;
        self.rust_only()
    }

    pub fn minutes(&mut self, minutes: u64) -> &mut Self {
        self.patience = Duration::from_secs(60 * minutes);
        self
    }

    /// Its own seed, which does not depend on what else runs.
    pub fn seed(&self, run: u32) -> u64 {
        mix((run, &self.name))
    }
}

/// How far a guest is brought before its scenarios start.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
pub enum Stage {
    /// No driver has a card; scenarios use [`Session::with_card`].
    Booted,
    /// The driver has every card.
    Loaded,
    /// And every port is Active.
    Subnet,
    /// And `ib0` has its address from [`ADDRESSES`].
    Ip,
}

/// The IPoIB addresses of a guest and of its peer.
pub const ADDRESSES: [&str; 2] = ["10.0.0.1", "10.0.0.2"];

/// The file of a [`Machine`]'s records.
pub const RECORDS: &str = "records";

/// Those of its topology, and of its capture of hops.
pub const TOPOLOGY: &str = "topology";
pub const HOPS: &str = "hops.pcapng";

/// The guest of a suite.
pub struct Machine {
    pub cards: Vec<&'static str>,
    /// The card of a second guest, which is always on the C driver.
    pub peer: Option<&'static str>,
    /// Cards on the same switch that neither guest has. The model numbers them last.
    pub spare: &'static [&'static str],
    /// More arguments for the model.
    pub fabric: Vec<String>,
    /// The model writes its records to [`RECORDS`] in the run's folder.
    pub records: bool,
    /// The arguments with which `hcasim topology` writes [`TOPOLOGY`]. With none, there is one switch.
    pub topology: &'static [&'static str],
    /// The model writes [`HOPS`].
    pub hops: bool,
    pub stage: Stage,
    pub kernel: KernelChoice,
    /// Variables for the driver's build.
    pub build: &'static [&'static str],
    /// Debian packages to add to it, and to its peer.
    pub packages: &'static [&'static str],
    pub memory: &'static str,
    pub cpus: u8,
    /// Its processors if it has a peer, which has one.
    pub cpus_with_peer: u8,
    /// More for the kernel's command line.
    pub arguments: &'static str,
    pub iommu: bool,
    /// QEMU runs with the plugin of [`crate::counting`].
    pub counts_instructions: bool,
}

impl Machine {
    pub fn new(cards: &[&'static str], stage: Stage) -> Self {
        Self {
            cards: cards.into(),
            peer: None,
            spare: &[],
            fabric: Vec::new(),
            records: false,
            topology: &[],
            hops: false,
            stage,
            kernel: KernelChoice::Stock,
            build: &[],
            packages: &[],
            memory: "2G",
            cpus: 2,
            cpus_with_peer: 1,
            arguments: "",
            iommu: false,
            counts_instructions: false,
        }
    }
}

/// Scenarios that run one after another: on the host, or in one guest for each driver.
pub struct Suite {
    pub name: String,
    pub machine: Option<Machine>,
    pub needs_debug_kernel: bool,
    /// The guest of each driver, the C driver's first, boots in `make test` for one seed in so many.
    guests_one_in: [u64; 2],
    scenarios: Vec<Scenario>,
}

/// The scenarios to run, in order. One on the host has [`Driver::None`].
pub type Plan<'a> = Vec<(Driver, &'a Scenario)>;

impl Suite {
    pub fn on_host(name: &str) -> Self {
        Self {
            name: name.into(),
            machine: None,
            needs_debug_kernel: false,
            guests_one_in: [1, 1],
            scenarios: Vec::new(),
        }
    }

    pub fn in_guest(name: &str, machine: Machine) -> Self {
        Self {
            needs_debug_kernel: machine.kernel == KernelChoice::Debug,
            machine: Some(machine),
            ..Self::on_host(name)
        }
    }

    /// Lets `make test` boot the C driver's guest for one seed in `c`, and the Rust driver's for one
    /// in `rust`. `make soak` boots both.
    pub fn sampled(self, c: u64, rust: u64) -> Self {
        Self {
            guests_one_in: [c, rust],
            ..self
        }
    }

    /// Leaves all of it to `make soak`, as each scenario takes minutes.
    pub fn in_soak(mut self) -> Self {
        for scenario in &mut self.scenarios {
            scenario.tier = Tier::Soak;
        }
        self
    }

    /// Leaves in the core of `make test` only the scenarios whose whole names match `core`. Each of
    /// the others that always ran then runs for one seed in `count`.
    pub fn with_core(mut self, core: &str, count: u64) -> Self {
        let core = Regex::new(&format!("^(?:{core})$")).expect("a valid pattern");
        for scenario in &mut self.scenarios {
            if scenario.tier == Tier::Always && !scenario.checks_leaks {
                scenario.tier = Tier::core_or_one_in(core.is_match(&scenario.name), count);
            }
        }
        self
    }

    /// Whether `make test` runs `scenario` on `driver` with `seed`, and whether it does with all.
    pub fn in_test(&self, scenario: &Scenario, driver: Driver, seed: u32) -> (bool, bool) {
        let guest = self.guests_one_in[usize::from(driver != Driver::C)];
        let booted = mix((seed, &self.name, self.cards())) % guest == 0;
        match scenario.tier {
            Tier::Always => (booted, guest == 1),
            Tier::OneIn(count) => (booted && scenario.seed(seed) % count == 0, false),
            Tier::Soak | Tier::Bench => (false, false),
        }
    }

    fn push(&mut self, name: String, body: Body) -> &mut Scenario {
        let patience = Duration::from_secs(if self.needs_debug_kernel { 300 } else { 90 });
        self.scenarios.push(Scenario {
            name,
            tier: Tier::Always,
            rust_only: false,
            checks_leaks: false,
            patience,
            body,
        });
        self.scenarios.last_mut().expect("one was just added")
    }

    /// Adds a scenario that runs on the host.
    pub fn host(
        &mut self,
        name: &str,
        body: impl Fn(&Options) -> Result<()> + Sync + 'static,
    ) -> &mut Scenario {
        self.push(name.into(), Body::Host(Box::new(body)))
    }

    /// Adds a scenario that must pass on each driver.
    pub fn add(
        &mut self,
        name: impl Into<String>,
        body: impl Fn(&mut Session<'_>) -> Result<()> + Sync + 'static,
    ) -> &mut Scenario {
        self.push(
            name.into(),
            Body::Guest(
                Box::new(move |session| body(session).map(|()| String::new())),
                None,
            ),
        )
    }

    /// Adds a scenario whose results on the two drivers must satisfy `judge`.
    pub fn compare(
        &mut self,
        name: impl Into<String>,
        judge: Judge,
        body: impl Fn(&mut Session<'_>) -> Result<String> + Sync + 'static,
    ) -> &mut Scenario {
        self.push(name.into(), Body::Guest(Box::new(body), Some(judge)))
    }

    /// The guest's cards, with their numbers.
    pub fn cards(&self) -> Vec<(usize, &'static str)> {
        self.machine
            .iter()
            .flat_map(|machine| machine.cards.iter().copied().enumerate())
            .collect()
    }

    pub fn name_of(&self, scenario: &Scenario, driver: Driver) -> String {
        let driver = match driver {
            Driver::C => "/c",
            Driver::Rust => "/rust",
            Driver::None => "",
        };
        format!("{}/{}{driver}", self.name, scenario.name)
    }

    /// Those that are `wanted`, the C driver's first. A comparison brings its C half along.
    pub fn plan(&self, wanted: impl Fn(&Scenario, Driver) -> bool) -> Plan<'_> {
        let mut plan = Plan::new();
        for scenario in &self.scenarios {
            let Body::Guest(_, judge) = &scenario.body else {
                plan.extend(wanted(scenario, Driver::None).then_some((Driver::None, scenario)));
                continue;
            };
            let rust = wanted(scenario, Driver::Rust);
            let c =
                !scenario.rust_only && (wanted(scenario, Driver::C) || (rust && judge.is_some()));
            plan.extend(c.then_some((Driver::C, scenario)));
            plan.extend(rust.then_some((Driver::Rust, scenario)));
        }
        plan.sort_by_key(|&(driver, _)| driver);
        plan
    }

    /// Ends a `plan` that runs anything on the Rust driver with the suite's leak check.
    pub fn add_leak_check<'a>(&'a self, plan: &mut Plan<'a>) {
        if matches!(plan.last(), Some((Driver::Rust, last)) if !last.checks_leaks) {
            let checks = self
                .scenarios
                .iter()
                .filter(|scenario| scenario.checks_leaks);
            plan.extend(checks.map(|scenario| (Driver::Rust, scenario)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comparison_brings_its_c_half_and_that_runs_first() {
        let mut suite = Suite::in_guest("s", Machine::new(&["sinai"], Stage::Loaded));
        suite.add("plain", |_| Ok(()));
        suite.compare("compared", |_, _| Ok(()), |_| Ok(String::new()));
        let plan = suite.plan(|_, driver| driver == Driver::Rust);
        let names: Vec<_> = plan
            .iter()
            .map(|&(driver, scenario)| suite.name_of(scenario, driver))
            .collect();
        assert_eq!(names, ["s/compared/c", "s/plain/rust", "s/compared/rust"]);
    }
}
