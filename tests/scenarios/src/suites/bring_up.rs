// SPDX-License-Identifier: GPL-2.0

//! Probing and removal: the ways in which commands are posted and completed, and odd firmware.

use super::verbs::{verbs_test, LIMITS};
use super::{CARDS, FORMATS};
use crate::check::has;
use crate::differences::same;
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier};
use anyhow::{ensure, Result};
use std::collections::BTreeMap;
use vm::{Driver, Stats};

/// The model's counts, or their growth: commands by name, and the ways of posting, of completing
/// and of interrupting.
#[derive(Debug)]
struct Counts(BTreeMap<String, u64>);

impl Counts {
    fn of(stats: Stats) -> Self {
        Self(
            [
                stats.commands,
                stats.posted,
                stats.completed,
                stats.interrupts_by_kind,
            ]
            .into_iter()
            .flatten()
            .collect(),
        )
    }

    /// Fails unless all of `used` have grown, and none of `unused`.
    fn expect(&self, used: &[&str], unused: &[&str]) -> Result<()> {
        let grew = |name: &&str| self.0.get(*name).is_some_and(|&count| count > 0);
        ensure!(
            used.iter().all(grew) && !unused.iter().any(grew),
            "wanted {used:?} and no {unused:?}: {self:?}"
        );
        Ok(())
    }
}

/// How the counts grow during `body`.
fn counted(
    t: &mut Session<'_>,
    card: usize,
    body: impl FnOnce(&mut Session<'_>) -> Result<()>,
) -> Result<Counts> {
    let before = Counts::of(t.stats(card)?);
    body(t)?;
    let mut counts = Counts::of(t.stats(card)?);
    for (name, count) in &mut counts.0 {
        *count -= before.0.get(name).unwrap_or(&0);
    }
    Ok(counts)
}

fn devinfo(t: &mut Session<'_>) -> Result<()> {
    has(&t.sh("ibv_devinfo")?, &["PORT_INIT"])
}

/// The counts of one probe, query and removal.
fn cycle(t: &mut Session<'_>, card: usize, parameters: &str) -> Result<Counts> {
    counted(t, card, |t| t.with_card(card, parameters, devinfo))
}

fn fallback(t: &mut Session<'_>, card: usize) -> Result<()> {
    t.guest.model.fault(card, "drop-msix")?;
    // mlx4_core waits 60 s for its interrupt test, and ib_rhca as long as for any command.
    let parameters = if t.driver == Driver::Rust {
        "cmd_timeout_ms=3000"
    } else {
        ""
    };
    let counts = t.with_card(card, parameters, |t| counted(t, card, devinfo));
    t.guest.model.fault(card, "clear")?;
    counts?.expect(&["intx", "event"], &["msix", "polled"])?;
    has(&t.log()?, &["MSI-X"])
}

fn doorbells(t: &mut Session<'_>, card: usize) -> Result<()> {
    let switch = format!(
        "/sys/module/{}/parameters/fw_cmd_doorbell",
        t.modules(t.driver, card)[0]
    );
    t.with_card(card, "fw_cmd_doorbell=1", |t| {
        counted(t, card, devinfo)?.expect(&["doorbell", "event"], &["hcr"])?;
        t.sh(&format!("echo 0 >{switch}"))?;
        counted(t, card, devinfo)?.expect(&["hcr"], &["doorbell"])?;
        t.sh(&format!("echo 1 >{switch}"))?;
        counted(t, card, devinfo)?.expect(&["doorbell"], &["hcr"])
    })
}

/// The resource parameters change the limits as they do under the C driver, and show in sysfs.
fn parameters(t: &mut Session<'_>, card: usize) -> Result<String> {
    let given = "num_qp=4096 num_cq=2048 num_mpt=8192 num_mtt=65536 num_mcg=1024 rdb_per_qp=8 log_mtts_per_seg=4";
    let module = t.modules(t.driver, card)[0];
    t.with_card(card, given, |t| {
        for (name, value) in given
            .split(' ')
            .filter_map(|parameter| parameter.split_once('='))
        {
            has(
                &t.sh(&format!("cat /sys/module/{module}/parameters/{name}"))?,
                &[&format!("^{value}$")],
            )?;
        }
        let text = t.sh("ibv_devinfo -v")?;
        has(&text, &[r"max_qp:\s+3072$", r"max_qp_rd_atom:\s+8$"])?;
        Ok(text)
    })
}

/// Small tables can be filled in seconds. Only `ib_mthca` has the parameters too, and its table of
/// shared receive queues is small anyway.
fn small_limits(t: &mut Session<'_>, card: usize) -> Result<()> {
    let shared = if t.driver == Driver::Rust {
        "num_srq=256"
    } else {
        ""
    };
    t.with_card(
        card,
        &format!("num_qp=2048 num_cq=1024 num_mpt=2048 {shared}"),
        |t| {
            LIMITS
                .iter()
                .try_for_each(|case| verbs_test(t, case, card, card).map(drop))
        },
    )
}

pub fn commands() -> Suite {
    let mut suite = Suite::in_guest("commands", Machine::new(&CARDS, Stage::Booted));
    for (card, name) in suite.cards() {
        let tier = if FORMATS.contains(&name) {
            Tier::Always
        } else {
            Tier::OneIn(3)
        };
        suite.add(format!("msi-x/{name}"), move |t| {
            cycle(t, card, "")?.expect(
                &["hcr", "polled", "event", "msix", "NOP", "CLOSE_HCA"],
                &["doorbell", "intx"],
            )
        });
        suite
            .add(format!("intx/{name}"), move |t| {
                cycle(t, card, "msi_x=0")?.expect(&["event", "intx"], &["msix"])
            })
            .tier(tier);
        if name.starts_with("connectx") {
            suite
                .add(format!("fallback/{name}"), move |t| fallback(t, card))
                .tier(tier)
                .rust_only();
            suite
                .add(format!("slow-fallback/{name}"), move |t| fallback(t, card))
                .tier(Tier::Soak)
                .minutes(4);
        } else {
            suite
                .add(format!("fallback/{name}"), move |t| fallback(t, card))
                .tier(tier);
            suite
                .compare(format!("parameters/{name}"), same, move |t| {
                    parameters(t, card)
                })
                .tier(tier);
        }
        suite
            .add(format!("small-limits/{name}"), move |t| {
                small_limits(t, card)
            })
            .tier(Tier::OneIn(2))
            .rust_only = name.starts_with("connectx");
        match name {
            "sinai" => drop(suite.add("doorbells/sinai", move |t| doorbells(t, card))),
            "tavor" => drop(suite.add("no-doorbells/tavor", move |t| {
                cycle(t, card, "fw_cmd_doorbell=1")?.expect(&["hcr"], &["doorbell"])
            })),
            _ => {}
        }
    }
    super::messages::add(&mut suite);
    suite
        .with_core(
            "(msi-x|intx)/(tavor|sinai|connectx3)|doorbells/sinai|fallback/connectx3",
            4,
        )
        .sampled(12, 1)
}

const MISMATCH: &str = "(?i)hidden.*(does not match|PCI)|HIDE_DDR";

fn quiet_about(t: &mut Session<'_>, pattern: &str) -> Result<()> {
    let log = t.log()?;
    ensure!(
        has(&log, &[pattern]).is_err(),
        "the log matches /{pattern}/"
    );
    Ok(())
}

type Variant = fn(&mut Session<'_>, usize) -> Result<()>;

const VARIANTS: [(&str, Variant); 8] = [
    ("tavor", |t, card| {
        cycle(t, card, "")?.expect(
            &["SYS_EN", "QUERY_DDR", "SYS_DIS"],
            &["WRITE_MTT", "MAP_FA"],
        )
    }),
    ("tavor-hidden", |t, card| {
        cycle(t, card, "")?.expect(&["WRITE_MTT"], &[])?;
        quiet_about(t, MISMATCH)
    }),
    ("tavor-hidden-mismatch", |t, card| {
        cycle(t, card, "")?.expect(&["WRITE_MTT"], &[])?;
        has(&t.log()?, &[MISMATCH])
    }),
    ("tavor-topspin", |t, card| {
        let board = t.with_card(card, "", |t| t.sh("cat /sys/class/infiniband/*/board_id"))?;
        has(&board, &[r"^HCA\.Cougar\.A1$"])
    }),
    ("tavor-ddr-error", |t, card| {
        ensure!(
            t.with_card(card, "", |_| Ok(())).is_err(),
            "the probe succeeded"
        );
        has(&t.log()?, &[r"DDR error.*syn\w*[ =](0x)?3\b"])
    }),
    // Without attached memory there is nothing to turn off. ib_mthca does that with SYS_DIS.
    ("arbel", |t, card| {
        cycle(t, card, "")?.expect(
            &["ENABLE_LAM", "MAP_FA", "UNMAP_FA"],
            &["SYS_DIS", "DISABLE_LAM"],
        )
    }),
    ("arbel-lam", |t, card| {
        cycle(t, card, "")?.expect(&["ENABLE_LAM", "SYS_DIS"], &["DISABLE_LAM"])
    }),
    ("sinai-split-doorbell", |t, card| {
        cycle(t, card, "fw_cmd_doorbell=1")?.expect(&["hcr", "event"], &["doorbell"])?;
        has(&t.log()?, &["page boundary"])
    }),
];

pub fn variants() -> Suite {
    let mut suite = Suite::in_guest(
        "variants",
        Machine::new(&VARIANTS.map(|variant| variant.0), Stage::Booted),
    );
    for (card, (name, body)) in VARIANTS.into_iter().enumerate() {
        suite.add(name, move |t| body(t, card));
    }
    suite.sampled(12, 3)
}
