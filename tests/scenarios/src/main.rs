// SPDX-License-Identifier: GPL-2.0

//! Runs the scenarios. See Documentation/testing.rst.

mod check;
mod comparison;
mod differences;
mod junit;
mod report;
mod runner;
mod session;
mod suite;
mod suites;

use anyhow::{ensure, Result};
use regex_lite::Regex;
use std::process::ExitCode;
use suite::{Scenario, Suite, Tier};
use vm::Driver;

/// Which scenarios a run is for. Each is the make target of that name.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Target {
    Test,
    TestQuick,
    Soak,
    Kunit,
    Bench,
}

/// Runs the project's test scenarios.
#[derive(clap::Parser)]
#[command(name = "scenarios")]
pub struct Options {
    target: Target,
    /// Run the scenarios whose names match this regular expression, whichever target they are in
    #[arg(long, value_name = "PATTERN")]
    only: Option<Regex>,
    /// The seed of payloads and of the sample [default: a random one]
    #[arg(long, default_value_t = fastrand::u32(..), hide_default_value = true)]
    seed: u32,
    /// How many guests run at once
    #[arg(long, default_value = "2", value_parser = clap::value_parser!(u8).range(1..))]
    jobs: u8,
    /// The KUnit cases to run, as SUITE or SUITE.CASE with wildcards
    #[arg(long, value_name = "GLOB", default_value = "rhca_*")]
    filter: String,
    /// Print the scenarios' names instead of running them
    #[arg(long)]
    list: bool,
}

impl Options {
    fn wants(&self, suite: &Suite, scenario: &Scenario, driver: Driver) -> bool {
        if self.target == Target::TestQuick && suite.needs_debug_kernel {
            return false;
        }
        if self.target == Target::Bench && suite.name != "bench" {
            return false;
        }
        if let Some(only) = &self.only {
            return only.is_match(&suite.name_of(scenario, driver));
        }
        let (sampled, always) = suite.in_test(scenario, driver, self.seed);
        match self.target {
            Target::Test | Target::TestQuick => sampled,
            Target::Soak => !always && scenario.tier != Tier::Bench,
            Target::Bench => true,
            Target::Kunit => suite.name == "kunit",
        }
    }
}

fn run(mut options: Options) -> Result<()> {
    if options.target == Target::Bench {
        options.jobs = 1;
    }
    let suites = suites::all();
    let mut plans = Vec::new();
    for suite in &suites {
        let plan = suite.plan(|scenario, driver| options.wants(suite, scenario, driver));
        plans.extend((!plan.is_empty()).then_some((suite, plan)));
    }
    let names = Vec::from_iter(suites.iter().map(|suite| suite.name.as_str()));
    ensure!(
        !plans.is_empty(),
        "no scenario matches; names start with {}; LIST=1 shows them",
        names.join(", ")
    );

    if options.list {
        for (suite, plan) in &plans {
            plan.iter()
                .for_each(|&(driver, scenario)| println!("{}", suite.name_of(scenario, driver)));
        }
        return Ok(());
    }
    println!("seed {}", options.seed);
    let outcomes = runner::run(&options, &plans)?;
    let file = std::fs::File::create(vm::top().join("build/junit.xml"))?;
    junit::write(file, options.seed, &outcomes)?;
    let failed = Vec::from_iter(outcomes.iter().filter(|case| case.failure.is_some()));
    if options.target == Target::Bench {
        report::publish()?;
    }
    for runner::Outcome { name, .. } in &failed {
        println!("failed: make test ONLY='{name}' SEED={}", options.seed);
    }
    let passed = outcomes.len() - failed.len();
    println!("{passed} passed, {} failed", failed.len());
    if !failed.is_empty() {
        std::process::exit(1);
    }
    Ok(())
}

fn main() -> ExitCode {
    vm::cli::run(run)
}
