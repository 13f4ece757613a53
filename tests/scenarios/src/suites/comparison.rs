// SPDX-License-Identifier: GPL-2.0

//! The work that both drivers do for the comparison of what they give a card.

mod ethernet;

use super::{
    client,
    verbs::{cases, verbs_test},
};
use crate::comparison;
use crate::lan;
use crate::session::Session;
use crate::suite::{Machine, Suite, RECORDS};
use anyhow::{anyhow, Result};
use std::fmt::Write;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use vm::{Driver, Family, KernelChoice};

/// One card of each kind of chip, which `make test` always compares.
const CORE: [&str; 6] = [
    "tavor",
    "sinai",
    "connectx3",
    "connectx5",
    super::MLX5,
    lan::PRO,
];
const OTHERS: [&str; 9] = [
    "tavor-hidden",
    "arbel-compat",
    "arbel",
    "connectx2",
    "connectx4",
    "tests/scenarios/profiles/connectx5-ib-no-umr.toml",
    lan::CONNECTX2,
    lan::CONNECTX3,
    lan::VPI,
];

/// The cases of `verbs-test` that send a command, or a value, that no other work does.
const CASES: [&str; 7] = [
    "cq-resize",
    "cq-moderation",
    "time-stamps",
    "iova",
    "huge-pages",
    "reregister",
    "windows",
];

/// The step in which `mlx5_ib` makes the objects that it leaves until a process needs them.
const FIRST_USE: &str = "first-use";

/// Collects one card's records, step by step.
struct Transcript {
    card: usize,
    records: File,
    text: String,
}

impl Transcript {
    fn step(
        &mut self,
        t: &mut Session<'_>,
        name: &str,
        work: impl FnOnce(&mut Session<'_>) -> Result<()>,
    ) -> Result<()> {
        let worked = work(t);
        let mut new = String::new();
        self.records.read_to_string(&mut new)?;
        // The model may be in the middle of a line.
        let partial = new.split_off(new.rfind('\n').map_or(0, |end| end + 1));
        self.records
            .seek(SeekFrom::Current(-(partial.len() as i64)))?;

        writeln!(self.text, "step {name}")?;
        let prefix = format!("{} ", self.card);
        for line in new.lines().filter_map(|line| line.strip_prefix(&prefix)) {
            writeln!(self.text, "{line}")?;
        }
        worked
    }

    /// Runs the module that posts the kernel's requests, and adds the completions that it logs.
    fn kernel_step(
        &mut self,
        t: &mut Session<'_>,
        name: &str,
        module: &[u8],
        parameters: &str,
    ) -> Result<()> {
        let start = t.guest.log_position()?;
        self.step(t, name, |t| {
            client::insert(t, module, parameters)?;
            t.busybox("rmmod test_requests").map(drop)
        })?;
        for line in t.guest.kernel_log(start)?.lines() {
            if let Some((_, words)) = line.split_once("test_requests: completion ") {
                writeln!(self.text, "completion kernel {}", words.trim())?;
            }
        }
        Ok(())
    }
}

/// Reads all that sysfs and the verbs tell of a device.
fn queries(t: &mut Session<'_>, card: usize) -> Result<()> {
    let device = t.device(card)?;
    t.sh(&format!(
        "ibv_devinfo -v -d {device}; cd /sys/class/infiniband/{device}; shopt -s nullglob
        cat node_desc hw_counters/* ports/*/hw_counters/* ports/*/counters/{{symbol_error,port_xmit_data}}"
    ))
    .map(drop)
}

fn traffic(t: &mut Session<'_>, transcript: &mut Transcript, name: &str) -> Result<()> {
    let module = client::build(&KernelChoice::Stock, "test_requests")?;
    let device = t.device(transcript.card)?;
    transcript.kernel_step(t, "special", &module, "special=1")?;
    transcript.step(t, "subnet", |t| {
        t.guest.start_sm(&[])?;
        t.sh(&format!(
            "cd /sys/class/infiniband/{device}; lid=$(<ports/1/lid); smpquery nodeinfo $lid; perfquery $lid
            pid=$(</run/opensm.pid); kill -KILL $pid; while [[ -e /proc/$pid ]]; do sleep 0.05; done
            echo 'A new description' >node_desc"
        ))
        .map(drop)
    })?;
    if t.family(transcript.card) == Family::Mlx5 {
        let card = transcript.card;
        transcript.step(t, FIRST_USE, |t| {
            verbs_test(t, "first-send", card, card).map(drop)
        })?;
    }
    let applies = |case: &&str| cases(name).iter().any(|known| known.name == *case);
    for case in ["every-attribute", "every-object"]
        .into_iter()
        .chain(CASES.into_iter().filter(applies))
        // It fills hash chains, which takes long, and each family has one way of doing that.
        .chain(
            ["sinai", "connectx2"]
                .contains(&name)
                .then_some("multicast"),
        )
    {
        transcript.step(t, case, |t| {
            t.sh(&format!("verbs-test {case} --device {device}"))
                .map(drop)
        })?;
    }
    transcript.kernel_step(t, "requests", &module, "")
}

fn work(t: &mut Session<'_>, transcript: &mut Transcript, name: &str) -> Result<()> {
    let (driver, card) = (t.driver, transcript.card);
    let worked = (|| {
        let is_ethernet = comparison::has_ethernet(name);
        transcript.step(t, "probe", |t| match is_ethernet {
            true => ethernet::probe(t, card),
            false => t.bind(driver, card, ""),
        })?;
        if is_ethernet {
            ethernet::work(t, transcript, name)?;
        } else if ["connectx4", "connectx5"].contains(&name) {
            for step in [FIRST_USE, "raw-packet"] {
                transcript.step(t, step, |t| {
                    verbs_test(t, "raw-states", card, card).map(drop)
                })?;
            }
        } else {
            traffic(t, transcript, name)?;
        }
        // Without RoCE it has no RDMA device.
        if name == lan::CONNECTX2 {
            return Ok(());
        }
        transcript.step(t, "queries", |t| queries(t, card))
    })();
    let unloaded = transcript.step(t, "remove", |t| t.unload(driver, card));
    worked.and(unloaded)?;

    let parameters = match name {
        "tavor" => "msi_x=0 tune_pci=1",
        "sinai" => "msi_x=0 tune_pci=1 fw_cmd_doorbell=1",
        "connectx2" => "msi_x=0 enable_64b_cqe_eqe=0",
        _ => return Ok(()),
    };
    transcript.step(t, "probe-intx", |t| t.bind(driver, card, parameters))?;
    transcript.step(t, "remove-intx", |t| t.unload(driver, card))
}

fn record(t: &mut Session<'_>, card: usize, name: &str) -> Result<String> {
    let mut records = File::open(t.guest.model.dir.path().join(RECORDS))?;
    records.seek(SeekFrom::End(0))?;
    let text = format!("card {name}\n");
    let mut transcript = Transcript {
        card,
        records,
        text,
    };
    let worked = work(t, &mut transcript, name);

    let folder = vm::top().join("build/records");
    let file = |driver: Driver| folder.join(format!("{name}-{driver:?}").to_lowercase());
    fs::create_dir_all(&folder)?;
    fs::write(file(t.driver), &transcript.text)?;
    // A wrong bit often stops the work or breaks a rule of the model's, and then there is no judging.
    if t.driver == Driver::Rust && (worked.is_err() || !t.stats(card)?.violations.is_empty()) {
        comparison::judge_so_far(&fs::read_to_string(file(Driver::C))?, &transcript.text).map_err(
            |wrong| match &worked {
                Ok(()) => wrong,
                Err(error) => anyhow!("{wrong}\n{error:#}"),
            },
        )?;
    }
    worked.map(|()| transcript.text)
}

pub fn suites() -> [Suite; 2] {
    [suite(&CORE), suite(&OTHERS).with_core("", 2).sampled(4, 4)]
}

fn suite(cards: &[&'static str]) -> Suite {
    let machine = Machine {
        records: true,
        // The last card only sends frames to the others.
        ..lan::machine(&[cards, &[lan::CONNECTX3]].concat(), None)
    };
    let mut suite = Suite::in_guest("comparison", machine);
    for (card, name) in suite.cards().into_iter().take(cards.len()) {
        let name = name
            .trim_start_matches("tests/scenarios/profiles/")
            .trim_end_matches(".toml");
        suite.compare(name, comparison::judge, move |t| record(t, card, name));
    }
    suite
}
