// SPDX-License-Identifier: GPL-2.0

//! Traffic between cards, checked by the guest's `verbs-test`.

use super::{client, tools, FORMATS, MLX5};
use crate::check::{find, has};
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier};
use anyhow::{bail, ensure, Result};
use std::time::{Duration, Instant};
use vm::protocol::Event;
use vm::{Driver, Job};

/// A case of `verbs-test`.
#[derive(Clone, Copy)]
pub struct Case {
    pub name: &'static str,
    /// The C drivers do not check what it sends, and some of it corrupts their memory.
    pub hostile: bool,
}

pub const DATA: [&str; 5] = ["rc-data", "uc-data", "ud-data", "atomics", "chains"];

pub const LIMITS: [&str; 4] = ["max-qp", "max-cq", "max-mr", "max-srq"];

/// The cases for which `card` has the features.
pub fn cases(card: &str) -> Vec<Case> {
    let mem_free = matches!(card, "arbel" | "sinai");
    let mlx5 = card.contains(MLX5);
    let connectx = card.contains("connectx");
    let groups: [(&[&str], bool, bool); 13] = [
        (&DATA, true, false),
        (
            &[
                "local-errors",
                "remote-errors",
                "short-receive",
                "rnr",
                "retry-exhaustion",
                "flush",
            ],
            true,
            false,
        ),
        (
            &["cq-overrun", "cq-resize", "cq-notify", "srq", "srq-limit"],
            true,
            false,
        ),
        (
            &["qp-states", "bounds", "path-migration", "multicast"],
            true,
            false,
        ),
        (&["sqd"], !mlx5, false),
        (
            &["iova", "odd-iova", "huge-pages", "driver-data"],
            true,
            false,
        ),
        (&["cq-moderation", "reregister", "windows"], connectx, false),
        (&["time-stamps"], card == "connectx3" || mlx5, false),
        (&["wall-clock"], mlx5, false),
        (&["absurd-sizes", "two-lids", "unused-input"], true, true),
        (&["xrc-targets", "forked-doorbells"], connectx, true),
        (&["foreign-objects"], !connectx, true),
        (&["bad-doorbells"], connectx || mem_free, true),
    ];
    let groups = groups.into_iter().filter(|&(_, applies, _)| applies);
    groups
        .flat_map(|(names, _, hostile)| names.iter().map(move |name| Case { name, hostile }))
        .collect()
}

pub fn command(t: &mut Session<'_>, case: &str, card: usize, peer: usize) -> Result<String> {
    Ok(format!(
        "verbs-test {case} --device {} --peer {} --seed {}",
        t.device(card)?,
        t.device(peer)?,
        t.seed
    ))
}

pub fn verbs_test(t: &mut Session<'_>, case: &str, card: usize, peer: usize) -> Result<String> {
    let command = command(t, case, card, peer)?;
    t.sh(&command)
}

/// What a process can hold: objects on two cards, and pinned pages.
pub fn holdings(
    t: &mut Session<'_>,
    cards: [usize; 2],
) -> Result<impl PartialEq + std::fmt::Debug> {
    let vmstat = t.sh("echo 1 >/proc/sys/vm/stat_refresh; cat /proc/vmstat")?;
    let count = |what| {
        Ok::<i64, anyhow::Error>(find(&vmstat, &format!(r"^nr_foll_pin_{what} (\d+)"))?.parse()?)
    };
    Ok((
        t.stats(cards[0])?.objects,
        t.stats(cards[1])?.objects,
        ("pinned", count("acquired")? - count("released")?),
    ))
}

/// Starts a `case` that goes on by itself, and waits for its first line.
pub fn start_traffic(t: &mut Session<'_>, case: &str, card: usize, peer: usize) -> Result<Job> {
    let command = command(t, case, card, peer)?;
    start_job(t, &command)
}

/// Starts a `command` that goes on by itself, and waits for its first line.
pub fn start_job(t: &mut Session<'_>, command: &str) -> Result<Job> {
    let job = t.spawn(command);
    loop {
        match t.guest.next_event(&job)? {
            Event::WantsInput => {}
            Event::Stdout(_) => return Ok(job),
            Event::Stderr(text) => bail!("`{command}`: {}", String::from_utf8_lossy(&text)),
            _ => bail!("`{command}` ended"),
        }
    }
}

/// A process that is killed in mid-traffic leaves nothing behind.
pub fn killed(t: &mut Session<'_>, card: usize, peer: usize) -> Result<()> {
    let before = holdings(t, [card, peer])?;
    let job = start_traffic(t, "endless", card, peer)?;
    ensure!(
        holdings(t, [card, peer])? != before,
        "the running process holds nothing"
    );
    job.kill();
    t.guest.wait(&job)?;
    // The job's first process may end before the one that holds the objects.
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        let after = holdings(t, [card, peer])?;
        if after == before {
            return Ok(());
        }
        ensure!(
            Instant::now() < deadline,
            "before: {before:?}\nafter:  {after:?}"
        );
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// `absurd-sizes` makes the objects of `driver-data`, so its refused calls must add no command.
fn refusals_send_nothing(t: &mut Session<'_>, card: usize) -> Result<()> {
    let mut sent = |case| -> Result<_> {
        let before = t.stats(card)?.commands;
        verbs_test(t, case, card, card)?;
        let mut sent = t.stats(card)?.commands;
        // These are the subnet manager's, a table's that grows, and the resize of `driver-data`.
        let others = [
            "MAD_IFC",
            "ACCESS_REG",
            "MAP_ICM",
            "UNMAP_ICM",
            "MANAGE_PAGES",
            "RESIZE_CQ",
        ];
        sent.retain(|name, count| {
            *count -= before.get(name).unwrap_or(&0);
            *count > 0 && !others.contains(&&**name) && !name.starts_with("QUERY_HCA_VPORT")
        });
        Ok(sent)
    };
    let (honest, absurd) = (sent("driver-data")?, sent("absurd-sizes")?);
    ensure!(honest == absurd, "honest: {honest:?}\nabsurd: {absurd:?}");
    Ok(())
}

/// A guest with two cards, each of which makes requests of the other.
fn pair(name: &str, cards: &[&'static str]) -> Suite {
    let mut suite = Suite::in_guest(name, Machine::new(cards, Stage::Subnet));
    for (card, name) in suite.cards() {
        let peer = 1 - card;
        for case in cases(name) {
            // Stamps are taken by the receiver.
            let peer = if ["time-stamps", "wall-clock"].contains(&case.name) {
                card
            } else {
                peer
            };
            let body = move |t: &mut Session<'_>| verbs_test(t, case.name, card, peer).map(drop);
            // The region is the peer's. mlx4_ib picks its page size by the address of the memory, not
            // by its iova.
            let mistranslated =
                case.name == "odd-iova" && ["connectx2", "connectx3"].contains(&cards[peer]);
            let scenario = suite.add(format!("{}/{name}", case.name), body);
            // mlx5_ib does not check an alternate path's P_Key index.
            let unchecked = case.name == "bounds" && name.starts_with(MLX5);
            scenario.rust_only = case.hostile || mistranslated || unchecked;
        }
        suite
            .add(format!("refusals-send-nothing/{name}"), move |t| {
                refusals_send_nothing(t, card)
            })
            .rust_only();
        suite.add(format!("loopback-data/{name}"), move |t| {
            verbs_test(t, "rc-data", card, card).map(drop)
        });
        suite.add(format!("killed/{name}"), move |t| killed(t, card, peer));
        suite.add(format!("kernel-edges/{name}"), move |t| {
            client::edges(t, card)
        });
        tools::add(&mut suite, card, name, peer);
    }
    suite
}

pub fn pairs() -> Vec<Suite> {
    // Every case runs on one card of the two older families. On Tavor and mlx5, those do that lean
    // most on the driver; the others mostly try the model and the provider.
    let driver = "rc-data|ud-data|bounds|kernel-edges|multicast|qp-states|cq-resize|srq|killed|\
        absurd-sizes|unused-input|xrc-targets|forked-doorbells|bad-doorbells|reregister|windows";
    let core = format!(".*/(sinai|connectx3)|({driver})/(tavor|{MLX5})");
    [
        (["tavor", "sinai"], 1),
        (["connectx2", "connectx3"], 1),
        ([MLX5, "connectx5-ib-no-virt"], 1),
        (["arbel-compat", "arbel"], 4),
    ]
    .map(|(cards, one_in)| {
        pair("verbs", &cards)
            .with_core(&core, 6)
            .sampled(12, one_in)
    })
    .into_iter()
    .chain([pair("generations", &[MLX5, "connectx3"])
        .with_core("", 4)
        .sampled(12, 12)])
    .collect()
}

/// With an IOMMU, the card reaches only what the driver has mapped for it.
pub fn behind_iommu() -> Suite {
    let mut suite = Suite::in_guest(
        "iommu",
        Machine {
            iommu: true,
            ..Machine::new(&[&FORMATS[..], &[MLX5]].concat(), Stage::Subnet)
        },
    );
    for (card, name) in suite.cards() {
        let peer = (card + 1) % suite.cards().len();
        suite.add(format!("data/{name}"), move |t| {
            has(
                &t.sh(&format!("cat {}/iommu_group/type", t.pci(card)))?,
                &["^DMA$"],
            )?;
            ["rc-data", "ud-data", "cq-resize"]
                .iter()
                .try_for_each(|case| verbs_test(t, case, card, peer).map(drop))
        });
        suite.add(format!("killed/{name}"), move |t| killed(t, card, peer));
    }
    suite.sampled(12, 3)
}

/// One card on each driver, in one guest.
pub fn mixed() -> Suite {
    let mut suite = Suite::in_guest(
        "mixed",
        Machine::new(&["sinai", "connectx3", "connectx3", "tavor"], Stage::Booted),
    );
    let body = |t: &mut Session<'_>| {
        for (card, driver) in [Driver::C, Driver::Rust, Driver::C, Driver::Rust]
            .into_iter()
            .enumerate()
        {
            t.bind(driver, card, "")?;
        }
        t.guest.start_sm(&[])?;
        for (card, peer) in [(0, 1), (1, 2), (2, 3), (3, 0)] {
            for case in ["rc-data", "ud-data", "atomics"] {
                verbs_test(t, case, card, peer)?;
            }
            tools::pingpong(t, "rc", "", card, peer)?;
        }
        Ok(())
    };
    suite.add("ring", body).rust_only();
    suite.sampled(1, 4)
}

pub fn limits(name: &'static str) -> Suite {
    limits_with("limits", "", name)
}

/// `mlx4_core` has no parameters for its tables, but takes smaller ones in a kdump kernel.
pub fn kdump_limits(name: &'static str) -> Suite {
    // The address that stands for a dump which cannot be read.
    limits_with("kdump-limits", "elfcorehdr=0xfffffffffffffffe", name)
}

fn limits_with(suite: &str, arguments: &'static str, name: &'static str) -> Suite {
    let mut suite = Suite::in_guest(
        suite,
        Machine {
            memory: "10G",
            arguments,
            ..Machine::new(&[name], Stage::Loaded)
        },
    );
    for case in LIMITS {
        let body = move |t: &mut Session<'_>| {
            let text = verbs_test(t, case, 0, 0)?;
            print!("     {name}, {case}: {text}");
            let number = |pattern| Ok::<u32, anyhow::Error>(find(&text, pattern)?.parse()?);
            // mlx4_core gives more queue pairs than it advertises.
            ensure!(
                number(r"made (\d+)")? <= number(r" of (\d+)")? || t.driver == Driver::C,
                "that is past the limit"
            );
            Ok(())
        };
        suite
            .add(format!("{case}/{name}"), body)
            .tier(Tier::Soak)
            .minutes(120);
    }
    suite
}
