// SPDX-License-Identifier: GPL-2.0

//! What only the mlx5 generation has: its queries, its firmware's pages, and binding by override.

use super::debug::{debug_machine, no_leaks};
use super::verbs::{start_traffic, verbs_test};
use super::{query, MLX5};
use crate::check::has;
use crate::differences::same;
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier};
use anyhow::{ensure, Result};

/// Bits of `sw_parsing_offloads`.
const PARSING: u32 = 1;
const CHECKSUM: u32 = 2;
const LSO: u32 = 4;
/// The bit of `supported_qpts`.
const RAW_PACKET: u32 = 1 << 8;

/// Each profile, the offloads that it should show, and its clock in kHz.
const CARDS: [(&str, u32, u32); 5] = [
    ("connectx5", PARSING | CHECKSUM | LSO, 156_250),
    ("connectx5-swp-csum", PARSING | CHECKSUM, 78_125),
    ("connectx5-no-swp", 0, 156_250),
    ("connectx5-swp-off", 0, 156_250),
    ("connectx5-no-offloads", 0, 156_250),
];

/// How the lines start that say what the card is, what its clock and port do, and how a call ended.
const IDENTITY: &str = "hca_ transport fw_ver node_guid sys_image_guid vendor_ hw_ver board_id \
    phys_ completion timestamp_mask response_length port state max_mtu active_ sm_ link_layer \
    max_msg_sz pkey_tbl_len gid_tbl_len write ioctl";

/// Compares those lines. The rest are about objects, of which the Rust driver makes none.
fn same_identity(c: &str, rust: &str) -> Result<()> {
    let kept = |line: &&str| {
        IDENTITY
            .split(' ')
            .any(|start| line.trim_start().starts_with(start))
    };
    let [c, rust] = [c, rust].map(|text| Vec::from_iter(text.lines().filter(kept)).join("\n"));
    same(&c, &rust)
}

fn software_parsing(t: &mut Session<'_>, card: usize) -> Result<String> {
    let (_, offloads, _) = CARDS[card];
    let types = if offloads == 0 { 0 } else { RAW_PACKET };
    let text = verbs_test(t, "software-parsing", card, card)?;
    has(
        &text,
        &[
            &format!("^asked: comp_mask 0x2, sw_parsing_offloads {offloads:#x}, supported_qpts {types:#x}$"),
            "^not asked: comp_mask 0x0, sw_parsing_offloads 0x0, supported_qpts 0x0$",
        ],
    )?;
    Ok(text)
}

fn devinfo(t: &mut Session<'_>, card: usize) -> Result<String> {
    let (device, (_, _, khz)) = (t.device(card)?, CARDS[card]);
    let text = t.sh(&format!("ibv_devinfo -v -d {device}"))?;
    has(
        &text,
        &[
            r"^hca_id:\s+mlx5_\d$",
            r"completion timestamp_mask:\s+0x7fffffffffffffff$",
            &format!(r"hca_core_clock:\s+{khz}kHZ$"),
            r"link_layer:\s+Ethernet$",
        ],
    )?;
    Ok(text)
}

fn sysfs(t: &mut Session<'_>) -> Result<String> {
    let files = "fw_ver hca_type hw_rev board_id node_{type,guid,desc} sys_image_guid \
        ports/*/{state,phys_state,rate,link_layer} ../../infiniband_verbs/*/abi_version";
    let text = t.sh(&format!("cd -P {}/infiniband/*; grep . {files}", t.pci(0)))?;
    has(
        &text,
        &[
            "^fw_ver:16.35.4030$",
            "^board_id:MT_0000000011$",
            "rate:100 Gb/sec",
        ],
    )?;
    Ok(text)
}

/// Binds the first card, queries it, and checks that it had pages and gave them all back.
fn cycle(t: &mut Session<'_>) -> Result<()> {
    t.with_card(0, "", |t| {
        ensure!(t.stats(0)?.mapped_bytes > 0, "firmware has no pages");
        software_parsing(t, 0).map(drop)
    })
}

/// Fails if the kernel has warned about a card, but for the Ethernet driver's refusal to start.
fn no_warnings(t: &mut Session<'_>) -> Result<()> {
    let cards = Vec::from_iter((0..t.guest.cards().len()).map(|card| t.guest.pci_address(card)));
    let log = t.sh("dmesg --level warn+")?;
    let warnings = Vec::from_iter(log.lines().filter(|line| {
        let ours = line.contains("infiniband") || cards.iter().any(|card| line.contains(card));
        let expected = ["vlan_cap", "eth_net_offloads"]
            .iter()
            .any(|name| line.ends_with(&format!("Missing {name} capability")));
        ours && !expected
    }));
    ensure!(warnings.is_empty(), "{}", warnings.join("\n"));
    Ok(())
}

fn reload(t: &mut Session<'_>) -> Result<()> {
    t.unload(t.driver, 0)?;
    for (card, stats) in t.guest.stats()?.iter().enumerate() {
        ensure!(stats.mapped_bytes == 0, "card {card} still has pages");
    }
    cycle(t)?;
    no_warnings(t)
}

fn only_by_override(t: &mut Session<'_>) -> Result<()> {
    let (pci, address) = (t.pci(0), t.guest.pci_address(0));
    t.sh("modprobe --remove ib_rhca")?;
    let before = t.stats(0)?.commands;
    t.sh(&format!(
        "echo >{pci}/driver_override; echo 1 >/sys/bus/pci/drivers_autoprobe; modprobe ib_rhca"
    ))?;
    for name in ["ib_rhca", "mlx_rhca"] {
        let bind = t.attempt(&format!("echo {address} >/sys/bus/pci/drivers/{name}/bind"))?;
        has(&bind.stderr, &["No such device"])?;
    }
    ensure!(t.stats(0)?.commands == before, "the card got commands");
    cycle(t)
}

pub fn suite() -> Suite {
    let machine = Machine {
        iommu: true,
        ..Machine::new(&CARDS.map(|(name, ..)| name), Stage::Loaded)
    };
    let mut suite = Suite::in_guest("mlx5", machine);
    for (card, name) in suite.cards() {
        suite.compare(format!("software-parsing/{name}"), same, move |t| {
            software_parsing(t, card)
        });
        // The rest differ from the first only in their offloads.
        if card < 2 {
            suite.compare(format!("devinfo/{name}"), same_identity, move |t| {
                devinfo(t, card)
            });
        }
    }
    suite.compare("sysfs", same, sysfs);
    suite.add("query-legacy", |t| query::legacy(t, 0));
    suite.compare("query-sweep", same_identity, |t| {
        query::sweep(t, 0, CARDS[0].0)
    });
    suite.compare("query-requests", same, |t| query::bad_requests(t, 0));
    suite
        .add("not-advertised", |t| {
            verbs_test(t, "not-advertised", 0, 0).map(drop)
        })
        .rust_only();
    // These take the guest's driver away, so they come last.
    suite.add("reload", reload);
    suite.add("only-by-override", only_by_override).rust_only();
    suite
}

/// Firmware asks for pages as objects are made, and gives them back when those go.
fn pages_follow_objects(t: &mut Session<'_>) -> Result<()> {
    let before = t.stats(0)?.mapped_bytes;
    let holder = start_traffic(t, "hold-queues", 0, 0)?;
    t.until(&format!(
        "hcactl stats --json | jq -e '.[0].mapped_bytes > {before}'"
    ))?;
    holder.kill();
    t.guest.wait(&holder)?;
    t.until(&format!(
        "hcactl stats --json | jq -e '.[0].mapped_bytes <= {before}'"
    ))
    .map(drop)
}

/// Gives the counters' names, and those that a remote access error has moved.
fn error_counters(t: &mut Session<'_>) -> Result<String> {
    let read = format!(
        "cd {}/infiniband/*/ports/1/hw_counters; echo 0 >lifespan; grep . *",
        t.pci(0)
    );
    let before = t.sh(&read)?;
    verbs_test(t, "remote-errors", 0, 0)?;
    let after = t.sh(&read)?;
    has(
        &after,
        &[
            "^req_remote_access_errors:18$",
            "^resp_remote_access_errors:18$",
        ],
    )?;
    let moved = after
        .lines()
        .filter(|line| line.contains("_errors:") && !before.contains(line));
    Ok(t.sh(&format!(
        "cd {}/infiniband/*/ports/1; ls counters hw_counters",
        t.pci(0)
    ))? + &Vec::from_iter(moved).join("\n"))
}

/// The InfiniBand profiles, which differ in how their ports are queried.
pub fn infiniband() -> Suite {
    let machine = Machine::new(&[MLX5, "connectx5-ib-no-virt"], Stage::Subnet);
    let mut suite = Suite::in_guest("mlx5", machine);
    for (card, name) in suite.cards() {
        suite.compare(format!("devinfo/{name}"), same, move |t| {
            let device = t.device(card)?;
            t.sh(&format!("ibv_devinfo -v -d {device}"))
        });
    }
    suite.compare(format!("query-sweep/{MLX5}"), same, |t| {
        query::sweep(t, 0, MLX5)
    });
    suite.add(format!("pages/{MLX5}"), pages_follow_objects);
    suite.compare(format!("counters/{MLX5}"), same, error_counters);
    suite.sampled(3, 3)
}

pub fn cycles() -> Suite {
    let (name, ..) = CARDS[0];
    let mut suite = Suite::in_guest("cycles", debug_machine(&[name], Stage::Booted));
    let ten_times = |t: &mut Session<'_>| {
        (0..10).try_for_each(|_| cycle(t))?;
        no_warnings(t)?;
        no_leaks(t)
    };
    suite
        .add(format!("ten/{name}"), ten_times)
        .tier(Tier::Soak)
        .rust_only();
    suite
}
