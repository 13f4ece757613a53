// SPDX-License-Identifier: GPL-2.0

//! What a large subnet costs: OpenSM's sweep beside the same on ibsim, and the model on its own as
//! the subnet grows.

use crate::report::Row;
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier};
use crate::suites::host::scratch;
use crate::suites::topology::{all_links_are, hcasim_topology};
use anyhow::{ensure, Context, Result};
use serde_json::Value;
use std::fs;

const TIME_SWEEP: &str = include_str!("../../../guest/time-sweep");
const TREE: &[&str] = &["fat-tree", "1024", "--levels", "3"];
const TEN_TIMES: &[&str] = &["fat-tree", "10240", "--levels", "3"];

/// The seconds for which this process's children have run, which in `make bench` are one guest
/// and its model. Other work on the host changes them less than it does the time by the clock.
fn processor_time() -> Result<f64> {
    const TICKS_PER_SECOND: f64 = 100.0;
    let mut ticks = 0.0;
    let own = std::process::id().to_string();
    for process in fs::read_dir("/proc")? {
        let stat = fs::read_to_string(process?.path().join("stat")).unwrap_or_default();
        let fields = Vec::from_iter(stat.rsplit(") ").take(1).flat_map(|rest| rest.split(' ')));
        if let Some([_, parent, .., user, system]) = fields.get(..13) {
            if *parent == own {
                ticks += user.parse::<f64>()? + system.parse::<f64>()?;
            }
        }
    }
    Ok(ticks / TICKS_PER_SECOND)
}

/// Each first sweep is timed once, as it takes minutes.
fn beside_ibsim(t: &mut Session<'_>) -> Result<()> {
    t.sh(&format!("hcasim topology {} >/tmp/tree", TREE.join(" ")))?;
    let (mut clock, mut processor) = ([0.0; 2], [0.0; 2]);
    let model = t.guest.model.processor_time()?;
    for (side, name) in ["ibsim", "card"].into_iter().enumerate() {
        let start = processor_time()?;
        clock[side] = t.script(TIME_SWEEP, &[name, "/tmp/tree"])?.trim().parse()?;
        processor[side] = processor_time()? - start;
    }
    let model = (t.guest.model.processor_time()? - model).as_secs_f64();
    all_links_are(t, "ACTIVE")?;
    println!("     {} packets", t.stats(0)?.packets["sent"]);
    for (work, pair) in [
        ("sweep, to ibsim's: by the clock", clock),
        ("sweep, to ibsim's: processor time", processor),
        ("sweep: the model's share", [processor[1], model]),
    ] {
        Row::new("subnet", work, "s", &[pair], f64::INFINITY).record();
    }
    Ok(())
}

fn scaling() -> Result<()> {
    const TURNS: usize = 5;
    let dir = scratch("scaling")?;
    let files = ["small", "large"].map(|name| dir.join(name).to_string_lossy().into_owned());
    for (file, shape) in files.iter().zip([TREE, TEN_TIMES]) {
        fs::write(file, hcasim_topology(0, shape)?)?;
    }
    let measure = |file| -> Result<Value> {
        Ok(serde_json::from_str(&hcasim_topology(
            0,
            &["measure", file],
        )?)?)
    };
    let turns = (0..TURNS).map(|_| Ok([measure(&files[0])?, measure(&files[1])?]));
    let turns: Vec<_> = turns.collect::<Result<_>>()?;
    let pairs = |value: &dyn Fn(&Value) -> Option<f64>| {
        let pairs = turns.iter().map(|[a, b]| Some([value(a)?, value(b)?]));
        pairs
            .collect::<Option<Vec<_>>>()
            .context("hcasim's figures")
    };
    for kind in ["sweep", "routed"] {
        let each = pairs(&|all| {
            Some(all[kind]["nanoseconds"].as_f64()? / all[kind]["requests"].as_f64()?)
        })?;
        let left_out = pairs(&|all| {
            Some(all[kind]["interrupted"].as_f64()? / all[kind]["requests"].as_f64()?)
        })?;
        ensure!(
            left_out.as_flattened().iter().all(|&share| share < 0.02),
            "too many requests were slow to blame the host: {left_out:?}"
        );
        let work = format!("ten times the hosts: {kind} packet");
        Row::new("subnet", work, "ns", &each, 1.5).record();
    }
    let mebibytes = |name| pairs(&|all| Some(all[name].as_f64()? / f64::from(1 << 20)));
    let row =
        |work, name, bound| mebibytes(name).map(|p| Row::new("subnet", work, "MiB", &p, bound));
    let tables = row("ten times the hosts: tables", "table_bytes", f64::INFINITY)?;
    let memory = row("ten times the hosts: memory", "peak_bytes", tables.ratio)?;
    tables.record();
    ensure!(memory.record(), "memory grows faster than the tables");
    Ok(())
}

pub fn suites() -> [Suite; 2] {
    let mut host = Suite::on_host("bench");
    host.host("subnet-scaling", |_| scaling()).tier(Tier::Bench);
    let machine = Machine {
        topology: TREE,
        packages: &["ibsim-utils"],
        ..Machine::new(&["connectx3"], Stage::Loaded)
    };
    let mut guest = Suite::in_guest("bench", machine);
    let scenario = guest.add("subnet-ibsim", beside_ibsim);
    scenario.tier(Tier::Bench).minutes(20).rust_only();
    [host, guest]
}
