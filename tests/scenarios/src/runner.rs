// SPDX-License-Identifier: GPL-2.0

//! Hands suites to workers, boots their guests and reports each scenario.

use crate::session::Session;
use crate::soak::{Progress, Soak};
use crate::suite::{
    Body, Machine, Plan, Scenario, Stage, Suite, ADDRESSES, HOPS, RECORDS, TOPOLOGY,
};
use crate::suites::hcasim_topology;
use crate::Options;
use anyhow::{anyhow, Context, Result};
use std::collections::{btree_map::Entry, BTreeMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use vm::{Config, Driver, Guest, Kernel, KernelChoice, Model, Module, Root, RunDir};

const BOOT_TIME: Duration = Duration::from_secs(900);

/// How a scenario went.
pub struct Outcome {
    pub name: String,
    pub seconds: f64,
    pub failure: Option<String>,
}

/// The kernels, drivers and roots that the guests need, built before any guest competes for processors.
#[derive(Default)]
struct Builds {
    kernels: BTreeMap<KernelChoice, Arc<Kernel>>,
    modules: BTreeMap<(KernelChoice, &'static [&'static str]), Module>,
    roots: BTreeMap<(KernelChoice, &'static [&'static str]), Root>,
}

impl Builds {
    fn add(&mut self, machine: &Machine, with_module: bool) -> Result<()> {
        let kernel = match self.kernels.entry(machine.kernel.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Arc::new(Kernel::prepare(&machine.kernel)?)),
        };
        if let (true, Entry::Vacant(entry)) = (
            with_module,
            self.modules.entry((machine.kernel.clone(), machine.build)),
        ) {
            entry.insert(kernel.build_module(machine.build)?);
        }
        if let Entry::Vacant(entry) = self.roots.entry((machine.kernel.clone(), machine.packages)) {
            entry.insert(Root::for_kernel(kernel, machine.packages)?);
        }
        Ok(())
    }

    /// Boots the machine's guest, and after it its peer if it has one.
    fn boot(&self, machine: &Machine, driver: Driver, seed: u32) -> Result<Vec<Guest>> {
        let cards = machine
            .cards
            .iter()
            .chain(&machine.peer)
            .chain(machine.spare);
        let mut arguments: Vec<_> = cards.map(|card| format!("--card={card}")).collect();
        arguments.extend(
            machine
                .fabric
                .iter()
                .cloned()
                .chain([format!("--seed={seed}")]),
        );
        let dir = RunDir::new()?;
        if machine.records {
            arguments.push(format!("--record={}", dir.path().join(RECORDS).display()));
        }
        if machine.hops {
            arguments.push(format!(
                "--capture-hops={}",
                dir.path().join(HOPS).display()
            ));
        }
        if !machine.topology.is_empty() {
            let path = dir.path().join(TOPOLOGY);
            std::fs::write(&path, hcasim_topology(0, machine.topology)?)?;
            arguments.push(format!("--topology={}", path.display()));
        }
        let plugin = machine
            .counts_instructions
            .then(|| crate::counting::plugin(dir.path()));
        let model = Arc::new(Model::start(dir, &arguments)?);
        let own = machine.cards.len();
        let mut configs = vec![Config {
            module: self
                .modules
                .get(&(machine.kernel.clone(), machine.build))
                .cloned(),
            root: self.roots[&(machine.kernel.clone(), machine.packages)].clone(),
            cards: 0..own,
            driver: if machine.stage == Stage::Booted {
                Driver::None
            } else {
                driver
            },
            memory: machine.memory.into(),
            cpus: machine.cpus,
            arguments: machine.arguments.into(),
            iommu: machine.iommu,
            plugin,
            timeout: Some(BOOT_TIME),
            ..Config::new(self.kernels[&machine.kernel].clone(), &model)
        }];
        if machine.peer.is_some() {
            let peer = Config {
                cards: own..own + 1,
                driver: Driver::C,
                ..configs[0].clone()
            };
            configs = vec![configs.remove(0).one_of_several(1), peer.one_of_several(2)];
            configs[0].cpus = machine.cpus_with_peer;
        }
        for (config, address) in configs.iter_mut().zip(ADDRESSES) {
            config.address = (machine.stage == Stage::Ip).then(|| address.into());
        }
        let boot = || {
            let mut guests = Guest::boot_all(&model, configs)?;
            if machine.stage >= Stage::Subnet {
                guests[0].start_sm(&[])?;
                guests[1..]
                    .iter_mut()
                    .try_for_each(Guest::wait_until_active)?;
            }
            for (guest, address) in guests
                .iter_mut()
                .zip(ADDRESSES)
                .filter(|_| machine.stage == Stage::Ip)
            {
                guest.start_ipoib(&format!("{address}/24"))?;
            }
            guests[0].check()?;
            Ok(guests)
        };
        boot().map_err(|error| with_logs(error, &model))
    }
}

fn with_logs(error: anyhow::Error, model: &Model) -> anyhow::Error {
    anyhow!("{error:#}\nlogs: {}", model.dir.path().display())
}

/// Runs one suite.
struct Worker<'a> {
    options: &'a Options,
    builds: &'a Builds,
    suite: &'a Suite,
    progress: &'a Progress<'a>,
    guests: Option<(Driver, Vec<Guest>)>,
    /// The driver whose guest did not boot, so that it is not tried for every scenario.
    unbootable: Option<Driver>,
    c_results: BTreeMap<&'a str, String>,
}

impl<'a> Worker<'a> {
    fn guests(&mut self, driver: Driver) -> Result<&mut [Guest]> {
        let usable = self
            .guests
            .take()
            .filter(|(loaded, guests)| *loaded == driver && !guests.iter().any(Guest::is_lost));
        let guests = match usable {
            Some((_, guests)) => guests,
            None if self.unbootable == Some(driver) => {
                return Err(anyhow!("its guest did not boot"))
            }
            None => {
                self.progress.settle(false)?;
                let machine = self
                    .suite
                    .machine
                    .as_ref()
                    .context("the suite has no guest")?;
                self.builds
                    .boot(machine, driver, self.options.seed)
                    .inspect_err(|_| self.unbootable = Some(driver))?
            }
        };
        Ok(&mut self.guests.insert((driver, guests)).1)
    }

    fn run(&mut self, scenario: &'a Scenario, driver: Driver) -> Result<()> {
        let (options, progress) = (self.options, self.progress);
        let name = self.suite.name_of(scenario, driver);
        let (body, judge) = match &scenario.body {
            Body::Host(body) => return body(options),
            Body::Guest(body, judge) => (body, judge),
        };
        let guests = self.guests(driver)?;
        let model = guests[0].model.clone();
        let result = Session::new(guests, options, scenario, driver).and_then(|mut session| {
            session.progress = Some((progress, name));
            let result = body(&mut session);
            session.finish(result)
        });
        let result = result.map_err(|error| with_logs(error, &model))?;
        match (judge, driver) {
            (Some(judge), Driver::Rust) => judge(
                self.c_results
                    .get(&*scenario.name)
                    .context("the C driver gave nothing to compare with")?,
                &result,
            ),
            _ => {
                self.c_results.insert(&scenario.name, result);
                Ok(())
            }
        }
    }

    /// Runs a scenario if there is time for it, and reports it.
    fn attend(&mut self, scenario: &'a Scenario, driver: Driver, tally: &Mutex<Vec<Outcome>>) {
        let progress = self.progress;
        if progress.is_out_of_time() && !(scenario.checks_leaks && self.guests.is_some()) {
            return;
        }
        let (name, start) = (self.suite.name_of(scenario, driver), Instant::now());
        let mut result = self.run(scenario, driver);
        let seconds = start.elapsed().as_secs_f64();
        if progress.cut_short.take() && result.is_ok() {
            return println!("part {name} ({seconds:.1} s)");
        }
        let passed = result.is_ok();
        result = result.and(progress.note(&name, passed));
        if scenario.checks_leaks {
            result = result.and(progress.settle(passed));
        }
        report(tally, name, seconds, result);
    }
}

fn report(tally: &Mutex<Vec<Outcome>>, name: String, seconds: f64, result: Result<()>) {
    let mut tally = tally.lock().expect("no holder panics");
    println!(
        "{} {name} ({seconds:.1} s)",
        if result.is_ok() { "ok  " } else { "FAIL" }
    );
    let failure = result.err().map(|error| format!("{error:#}"));
    for line in failure.iter().flat_map(|text| text.lines()) {
        println!("     | {line}");
    }
    tally.push(Outcome {
        name,
        seconds,
        failure,
    });
}

/// Runs the plans in order, as many at once as `options` allow.
pub fn run(
    options: &Options,
    plans: &[(&Suite, Plan<'_>)],
    soak: Option<&Soak>,
) -> Result<Vec<Outcome>> {
    let mut builds = Builds::default();
    for (suite, plan) in plans {
        if let Some(machine) = &suite.machine {
            builds.add(
                machine,
                plan.iter().any(|&(driver, _)| driver == Driver::Rust),
            )?;
        }
    }

    let (queue, tally) = (Mutex::new(plans.iter()), Mutex::default());
    let next = || queue.lock().expect("no holder panics").next();
    let work = || {
        while let Some((suite, plan)) = next() {
            let has_leak_check = plan.iter().any(|(_, scenario)| scenario.checks_leaks);
            let mut worker = Worker {
                options,
                builds: &builds,
                suite,
                progress: &Progress::new(soak, has_leak_check),
                guests: None,
                unbootable: None,
                c_results: BTreeMap::new(),
            };
            for &(driver, scenario) in plan {
                worker.attend(scenario, driver, &tally);
            }
        }
    };
    std::thread::scope(|scope| (0..options.jobs).for_each(|_| drop(scope.spawn(work))));
    Ok(tally.into_inner().expect("no holder panics"))
}
