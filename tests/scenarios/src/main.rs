// SPDX-License-Identifier: GPL-2.0

//! Runs the scenarios. See Documentation/testing.rst.

mod check;
mod comparison;
mod counting;
mod differences;
mod junit;
mod lan;
mod report;
mod runner;
mod session;
mod soak;
mod sources;
mod suite;
mod suites;

use anyhow::{ensure, Result};
use regex_lite::Regex;
use soak::Soak;
use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use suite::{Plan, Scenario, Suite, Tier};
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
    /// The seed of payloads and of the sample [default: from the commit]
    #[arg(long = "seed", value_name = "SEED")]
    given_seed: Option<u32>,
    #[arg(skip)]
    seed: u32,
    /// Soak for so long, and go on where the last such run stopped
    #[arg(long, value_name = "MINUTES", value_parser = soak::parse_budget)]
    budget: Option<Duration>,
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

type Plans<'a> = Vec<(&'a Suite, Plan<'a>)>;

impl Options {
    fn wants(&self, target: Target, suite: &Suite, scenario: &Scenario, driver: Driver) -> bool {
        if target == Target::TestQuick && suite.needs_debug_kernel {
            return false;
        }
        if target == Target::Bench && suite.name != "bench" {
            return false;
        }
        if let Some(only) = &self.only {
            return only.is_match(&suite.name_of(scenario, driver));
        }
        let (sampled, always) = suite.in_test(scenario, driver, self.seed);
        match target {
            Target::Test | Target::TestQuick => sampled,
            Target::Soak => !always && scenario.tier != Tier::Bench,
            Target::Bench => true,
            Target::Kunit => suite.name == "kunit",
        }
    }

    /// What `target` runs, less what `soak` has passed.
    fn plans<'a>(&self, target: Target, suites: &'a [Suite], soak: Option<&Soak>) -> Plans<'a> {
        let plan = |suite: &'a Suite| {
            let mut plan = suite.plan(|scenario, driver| {
                self.wants(target, suite, scenario, driver)
                    && !soak.is_some_and(|soak| soak.has_passed(&suite.name_of(scenario, driver)))
            });
            if target == Target::Soak {
                suite.add_leak_check(&mut plan);
            }
            (!plan.is_empty()).then_some((suite, plan))
        };
        suites.iter().filter_map(plan).collect()
    }

    /// Says what `target` has beyond the `ran` scenarios, and adds that to them.
    fn left_to(
        &self,
        target: Target,
        name: &str,
        suites: &[Suite],
        ran: &mut BTreeSet<String>,
    ) -> String {
        let mut left = names(&self.plans(target, suites, None));
        left.retain(|name| ran.insert(name.clone()));
        let of_suites = left.iter().filter_map(|name| name.split('/').next());
        let counts = BTreeSet::from_iter(of_suites.clone())
            .into_iter()
            .map(|suite| {
                format!(
                    "{suite} {}",
                    of_suites.clone().filter(|&other| other == suite).count()
                )
            });
        format!(
            "{} left to make {name}: {}",
            left.len(),
            Vec::from_iter(counts).join(", ")
        )
    }
}

fn names(plans: &Plans<'_>) -> Vec<String> {
    let of_suite = |(suite, plan): &(&Suite, Plan<'_>)| {
        Vec::from_iter(
            plan.iter()
                .map(|&(driver, scenario)| suite.name_of(scenario, driver)),
        )
    };
    plans.iter().flat_map(of_suite).collect()
}

fn resume_soak(budget: Duration) -> Result<Soak> {
    let other_driver = std::env::var_os("RHCA_SOURCE").map(PathBuf::from);
    let trees = Vec::from_iter([vm::top()].into_iter().chain(other_driver));
    let file = vm::top().join("build/soak.passed");
    Ok(Soak::resume(file, sources::fingerprint(&trees)?, budget))
}

fn run(mut options: Options) -> Result<()> {
    let target = options.target;
    ensure!(
        options.budget.is_none() || target == Target::Soak,
        "BUDGET is only for make soak"
    );
    if target == Target::Bench {
        options.jobs = 1;
    }
    options.seed = options
        .given_seed
        .map_or_else(|| sources::default_seed(&vm::top()), Ok)?;
    let suites = suites::all();
    let all = names(&options.plans(target, &suites, None));
    let suite_names = BTreeSet::from_iter(suites.iter().map(|suite| suite.name.as_str()));
    ensure!(
        !all.is_empty(),
        "no scenario matches; names start with {}; LIST=1 shows them",
        Vec::from_iter(suite_names).join(", ")
    );
    let soak = options.budget.map(resume_soak).transpose()?;
    let soak = soak.as_ref();
    let left = |soak: &Soak| all.iter().filter(|name| !soak.has_passed(name)).count();
    if let Some(soak) = soak.filter(|soak| left(soak) == 0) {
        eprintln!(
            "all {} scenarios have passed, so the soak starts anew",
            all.len()
        );
        soak.forget(&all);
    }
    let plans = options.plans(target, &suites, soak);
    if options.list {
        // Its reader may want only the first few.
        let _ = names(&plans)
            .iter()
            .try_for_each(|name| writeln!(std::io::stdout(), "{name}"));
        return Ok(());
    }

    println!("seed {}", options.seed);
    let outcomes = runner::run(&options, &plans, soak)?;
    let file = std::fs::File::create(vm::top().join("build/junit.xml"))?;
    junit::write(file, options.seed, &outcomes)?;
    let failed = Vec::from_iter(outcomes.iter().filter(|case| case.failure.is_some()));
    if target == Target::Bench {
        report::publish()?;
    }
    if let Some(soak) = soak {
        println!(
            "{} of {} left to the next make soak BUDGET=MINUTES",
            left(soak),
            all.len()
        );
    }
    if options.only.is_none() && matches!(target, Target::Test | Target::TestQuick) {
        let mut ran = BTreeSet::from_iter(all);
        if target == Target::TestQuick {
            println!(
                "{}",
                options.left_to(Target::Test, "test", &suites, &mut ran)
            );
        }
        println!(
            "{}",
            options.left_to(Target::Soak, "soak", &suites, &mut ran)
        );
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
    rhca_cli::run(run)
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::Parser;

    fn two_for_the_soak() -> (Options, [Suite; 1]) {
        let mut suite = Suite::on_host("s");
        for (name, tier) in [
            ("a", Tier::Soak),
            ("b", Tier::OneIn(2)),
            ("c", Tier::Always),
        ] {
            suite.host(name, |_| Ok(())).tier(tier);
        }
        (Options::parse_from(["scenarios", "soak"]), [suite])
    }

    #[test]
    fn what_ran_is_not_left_to_the_soak() {
        let (options, suites) = two_for_the_soak();
        let left = options.left_to(Target::Soak, "soak", &suites, &mut ["s/b".into()].into());
        assert_eq!(left, "1 left to make soak: s 1");
    }

    #[test]
    fn a_soak_ends_each_debug_guest_with_a_leak_check() {
        let (options, suites) = (Options::parse_from(["scenarios", "soak"]), suites::all());
        let mut checked = Vec::new();
        for (suite, plan) in options.plans(Target::Soak, &suites, None) {
            let (driver, last) = plan[plan.len() - 1];
            checked.extend(last.checks_leaks.then(|| suite.name_of(last, driver)));
        }
        for name in [
            "debug/unload",
            "faults/leaks",
            "oddities/leaks",
            "recovery/leaks/connectx3",
        ] {
            assert!(
                checked.contains(&format!("{name}/rust")),
                "{name} in {checked:?}"
            );
        }
    }

    #[test]
    fn a_spent_budget_runs_one_new_scenario_each_time() {
        let (options, suites) = two_for_the_soak();
        let file = suites::scratch("soak-runs").unwrap().join("passed");
        for wanted in [&["s/a"][..], &["s/b"], &[]] {
            let soak = Soak::resume(file.clone(), 1, Duration::ZERO);
            let plans = options.plans(Target::Soak, &suites, Some(&soak));
            let outcomes = runner::run(&options, &plans, Some(&soak)).unwrap();
            assert_eq!(
                Vec::from_iter(outcomes.iter().map(|outcome| &outcome.name)),
                wanted
            );
        }
    }
}
