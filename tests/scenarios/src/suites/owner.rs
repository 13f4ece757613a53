// SPDX-License-Identifier: GPL-2.0

//! `rhca-check`, from its package, as the owner of a card runs it.

use super::host::{command, ends_with, programs, scratch};
use crate::check::{find, has, lacks};
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier};
use anyhow::{ensure, Context, Result};
use std::fs;
use std::process::Command;
use vm::{Driver, Output};

const KILL_CARD: &str = include_str!("../../guest/kill-card");

const CARDS: [&str; 3] = [
    "sinai",
    "tests/scenarios/profiles/owned-connectx3.toml",
    "tests/scenarios/profiles/refused-sinai.toml",
];
const SINAI: usize = 0;
const CONNECTX: usize = 1;
const REFUSED: usize = 2;
/// The MAC address in the ConnectX's profile.
const MAC: &str = "0002c9a1b2c3";
const HOST: &str = "Bertha-7";
/// The programs that the harness gives a guest are not on this path.
const SETTING: &str = "PATH=/tmp/package/usr/sbin:/usr/bin; mkdir -p /tmp/owner; cd /tmp/owner";

/// Unpacks the package, which is made of the programs that are built already.
fn install(t: &mut Session<'_>) -> Result<()> {
    if t.attempt("rm -rf /tmp/owner; [ -e /tmp/package ]")?.status == 0 {
        return Ok(());
    }
    let dir = scratch("owner")?;
    ends_with(0, command(&["scripts/deb"]).arg(programs()?).arg(&dir))?;
    let package = fs::read_dir(dir)?.next().context("there is no package")??;
    // The guest has this folder as /rhca.
    let shared = t.guest.model.dir.path().join(t.guest.name());
    fs::copy(package.path(), shared.join("check.deb"))?;
    t.sh(&format!(
        "dpkg-deb --extract /rhca/check.deb /tmp/package; echo {HOST}.example.org >/proc/sys/kernel/hostname"
    ))
    .map(drop)
}

/// Each card's driver and override, and the settings that a run changes for a while.
fn state(t: &mut Session<'_>) -> Result<String> {
    let cards = Vec::from_iter((0..CARDS.len()).map(|card| t.pci(card))).join(" ");
    t.busybox(&format!(
        "for card in {cards}; do readlink $card/driver || echo none; cat $card/driver_override; done
        cat /sys/bus/pci/drivers_autoprobe; grep -c ^ib_rhca /proc/modules || true"
    ))
}

/// Runs a `script` that must end with `status`, and leave the cards as they were.
fn run(t: &mut Session<'_>, status: u8, script: &str) -> Result<String> {
    let before = state(t)?;
    let Output {
        status: found,
        stdout,
        stderr,
    } = t.attempt(&format!("{SETTING}; {script}"))?;
    let text = stdout + &stderr;
    ensure!(
        found == status,
        "`{script}` gave status {found}, not {status}\n{text}"
    );
    let after = state(t)?;
    ensure!(before == after, "before:\n{before}after:\n{after}{text}");
    Ok(text)
}

/// The report, of which a copy goes with the run's logs.
fn report(t: &mut Session<'_>, name: &str) -> Result<String> {
    let report = t.sh("cat /tmp/owner/rhca-check-*-1.txt")?;
    fs::write(
        t.guest.model.dir.path().join(format!("report-{name}.log")),
        &report,
    )?;
    Ok(report)
}

/// The text under one of a report's headings.
fn section<'a>(report: &'a str, title: &str) -> Result<&'a str> {
    find(report, &format!(r"^== {title}\n((?s:.*?))(?:\n== |\z)"))
}

fn all_passed(report: &str, drivers: [&str; 2], port: u8) -> Result<()> {
    for driver in drivers {
        let traffic =
            ["rc-data", "ud-data", "cq-notify"].map(|case| format!("{case} on port {port}: ok\n"));
        let checks = format!(r"\Aactive port: ok\n{}queries: ok$", traffic.concat());
        has(
            section(report, &format!("Probe on {driver}"))?,
            &["^probe: ok"],
        )?;
        has(section(report, &format!("Checks on {driver}"))?, &[&checks])?;
        has(
            section(report, &format!("ibv_devinfo -v on {driver}"))?,
            &["max_qp:", "PORT_ACTIVE"],
        )?;
        has(
            section(report, &format!("Log on {driver}"))?,
            &[&format!(r"\] {driver}")],
        )?;
        has(
            section(report, &format!("Removal of {driver}"))?,
            &["^removal: ok\nkernel log: ok"],
        )?;
    }
    // What a crash in the traffic must not lose comes before it.
    let ours = drivers[1];
    let order = format!("Dump|Profile|Log on {ours}|Checks on {ours}|Dump after the checks");
    has(
        report,
        &[&format!("^== {}$", order.replace('|', "$(?s:.*)^== "))],
    )?;
    has(
        report,
        &["^failed checks: 0\nran to the end: yes\ncard put back: yes"],
    )
}

/// The start of a command for which `program` is a script with this `body`.
fn with_own(program: &str, body: &str) -> String {
    format!(
        "rm -rf bin; mkdir bin; printf '#!/bin/sh\\n{body}' >bin/{program}
        chmod +x bin/{program}; PATH=$PWD/bin:$PATH"
    )
}

/// Neither a mistake nor a no touches the card.
fn mistakes(t: &mut Session<'_>) -> Result<()> {
    let address = t.guest.pci_address(SINAI);
    let resets = t.stats(SINAI)?.resets;
    let check = format!("rhca-check {address}");
    // A modprobe that does not know the names that match `pattern`.
    let without = |pattern: &str| {
        let body = format!("case $2 in {pattern}) exit 1; esac; /usr/sbin/modprobe \"$@\"");
        format!("{} {check} --yes", with_own("modprobe", &body))
    };
    let mistakes = [
        ("rhca-check mlx4_0".into(), "looks like 01:00.0".into()),
        (
            "rhca-check AF:1F.7".into(),
            format!("no Mellanox card at 0000:af:1f.7; the choices are {address}, "),
        ),
        (
            "rhca-check 0:0.0".into(),
            "no Mellanox card at 0000:00:00.0".into(),
        ),
        (
            format!("setpriv --reuid=65534 {check}"),
            "must run as root".into(),
        ),
        (
            without("ib_rhca"),
            "has no module ib_rhca; install rhca-dkms".into(),
        ),
        (
            without("pci:*"),
            "has no ib_mthca, .*nothing to compare with".into(),
        ),
        (
            format!(
                "{} {check}",
                with_own("modinfo", "/usr/sbin/modinfo \"$@\" | grep -v 6274")
            ),
            r"\Arhca-check: ib_rhca does not drive device 0x6274".into(),
        ),
        (
            format!("flock /sys/bus/pci {check} --yes"),
            "another rhca-check is running".into(),
        ),
        // This folder is mounted with 9P.
        (
            format!("cd /rhca; {check}"),
            r"\Arhca-check: /rhca is on a network .*--output".into(),
        ),
        (
            format!("{check} --yes --output /rhca/report"),
            "/rhca/report is on a network".into(),
        ),
        (
            format!("{check} --yes --output /nowhere/report"),
            "cannot write /nowhere/report".into(),
        ),
        (
            format!("echo no | {check}"),
            r"will be reset(?s:.*)Go on\? .*nothing was changed".into(),
        ),
        (
            format!("{check} </dev/null"),
            "nothing was changed".to_owned(),
        ),
    ];
    for (script, pattern) in mistakes {
        has(&run(t, 2, &script)?, &[&pattern])?;
    }
    ensure!(t.stats(SINAI)?.resets == resets, "the card was reset");
    lacks(&t.sh("ls /tmp/owner")?, "rhca-check")
}

/// The ways in which tools and drivers write a number, given in hexadecimal.
fn spellings(digits: &str) -> Vec<String> {
    let groups = |size| {
        Vec::from_iter(
            (0..digits.len())
                .step_by(size)
                .map(|at| &digits[at..at + size]),
        )
    };
    let reversed = Vec::from_iter(groups(2).into_iter().rev());
    let short = Vec::from_iter(
        groups(4)
            .iter()
            .map(|group| format!("{:0>1}", group.trim_start_matches('0'))),
    );
    vec![
        format!("0x{}", digits.to_uppercase()),
        digits.trim_start_matches('0').into(),
        groups(2).join(":"),
        groups(2).join(" "),
        groups(4).join("."),
        reversed.concat(),
        format!("fe80:0000:0000:0000:{}", groups(4).join(":")),
        format!("fe80::{}", short.join(":")),
    ]
}

/// A ConnectX on its C driver, with only its second port on a subnet that another card manages.
fn good(t: &mut Session<'_>) -> Result<()> {
    t.bind(Driver::C, SINAI, "")?;
    t.guest.start_sm(&[])?;
    t.guest
        .model
        .control(&["--card", &CONNECTX.to_string(), "link", "1", "down"])?;
    t.bind(Driver::C, CONNECTX, "")?;
    let guids = t.sh(&format!(
        "cd {}/infiniband/*; cat node_guid sys_image_guid ports/*/gids/0",
        t.pci(CONNECTX)
    ))?;
    let guids = guids.replace(':', "");
    let numbers = Vec::from_iter(
        guids
            .lines()
            .map(|line| &line[line.len() - 16..])
            .chain([MAC]),
    );
    ensure!(numbers.len() == 5, "{numbers:?}");
    let mut secrets = Vec::from_iter(numbers.iter().flat_map(|digits| spellings(digits)));
    secrets.extend([format!("{HOST}.example.org"), HOST.to_uppercase()]);

    // The drivers happen to log none of these, so they are logged for them.
    let address = t.guest.pci_address(CONNECTX);
    let teller = t.spawn(&format!(
        "until [[ -e {} ]]; do sleep 0.5; done
        for secret in '{}'; do echo \"{address}: told $secret\" >/dev/kmsg; done",
        format_args!("/sys/bus/pci/drivers/mlx_rhca/{address}"),
        secrets.join("' '")
    ));
    let ran = run(t, 0, &format!("echo Y | rhca-check {}", &address[5..]));
    let checked = ran
        .and_then(|_| t.join(&teller, "the teller"))
        .and_then(|_| {
            // The card is of use again.
            t.until(&format!(
                "grep ACTIVE {}/infiniband/*/ports/2/state",
                t.pci(CONNECTX)
            ))
        });
    t.sh("kill -KILL $(</run/opensm.pid); rm /run/opensm.pid")?;
    checked?;

    let report = report(t, "good")?;
    all_passed(&report, ["mlx4_core", "mlx_rhca"], 2)?;
    let told = report.matches(": told ").count();
    ensure!(
        told == secrets.len(),
        "the report has {told} of {} lines:\n{report}",
        secrets.len()
    );
    lacks(&report, ": told .*[1-9]")?;
    // This finds a secret across any separators, and with its zeros left out.
    let bare = |text: &str| {
        text.to_lowercase()
            .replace(|c: char| !c.is_alphanumeric() || c == '0', "")
    };
    let everything = bare(&report);
    for secret in secrets.iter().map(|secret| secret.trim_start_matches("0x")) {
        ensure!(
            !everything.contains(&bare(secret)),
            "the report has {secret}"
        );
    }

    let dump = scratch("owner-dump")?.join("dump");
    fs::write(&dump, section(&report, "Dump")?)?;
    let made = ends_with(
        0,
        Command::new(programs()?.join("hcasim"))
            .arg("import")
            .arg(dump),
    )?
    .stdout;
    ensure!(
        made.trim() == section(&report, "Profile")?.trim(),
        "the profile is not the dump's"
    );
    Ok(())
}

/// A card that is ours by its override, on a fabric with no subnet manager.
fn own_subnet(t: &mut Session<'_>) -> Result<()> {
    let (address, pci) = (t.guest.pci_address(SINAI), t.pci(SINAI));
    t.bind(Driver::Rust, SINAI, "")?;
    t.sh(&format!("echo ib_rhca >{pci}/driver_override"))?;
    run(t, 0, &format!("rhca-check --yes --opensm {address}"))?;
    all_passed(&report(t, "own-subnet")?, ["ib_mthca", "ib_rhca"], 1)
}

/// A card with no driver, and an override to one that is not there.
fn refused(t: &mut Session<'_>) -> Result<()> {
    t.sh(&format!(
        "echo vfio-pci >{}/driver_override",
        t.pci(REFUSED)
    ))?;
    run(
        t,
        1,
        &format!("rhca-check --yes --wait 0 {}", t.guest.pci_address(REFUSED)),
    )?;
    let report = report(t, "refused")?;
    has(
        section(&report, "Checks on ib_mthca")?,
        &["^traffic: skipped: no .*\nqueries: ok"],
    )?;
    has(section(&report, "Probe on ib_rhca")?, &["^probe: FAILED"])?;
    has(
        section(&report, "Log on ib_rhca")?,
        &["unusable max_rq_desc_size"],
    )?;
    has(
        section(&report, "Dump")?,
        &["^PCI_DEVICE 0 6274$", "^QUERY_FW 0 ", "^QUERY_DEV_LIM 0 "],
    )?;
    has(&report, &["^failed checks: 1\nran to the end: yes"])?;
    lacks(&t.sh("ls /sys/kernel/debug")?, "rhca")
}

/// The signal goes to the whole process group, as a terminal's does, while our driver probes.
fn interrupted(t: &mut Session<'_>, signal: u8) -> Result<()> {
    t.bind(Driver::C, SINAI, "")?;
    let address = t.guest.pci_address(SINAI);
    // The probe is held up, so that the run cannot be over before the signal comes.
    t.guest.model.fault(SINAI, "late:INIT_HCA#2=2000")?;
    // Under `nohup`, a hangup must not take the signal's place.
    let (nohup, hangup) = match signal {
        1 => ("", ""),
        _ => ("nohup", "sleep 0.2; kill -HUP $!;"),
    };
    let script = format!(
        "set -m; {nohup} rhca-check --yes --wait 0 {address} &
        until [[ -e /sys/bus/pci/drivers/ib_rhca/{address} ]]; do kill -0 $!; sleep 0.2; done
        kill -{signal} -- -$!; {hangup} wait $!"
    );
    run(t, 128 + signal, &script)?;
    let end = format!("^ran to the end: no: interrupted by signal {signal}\ncard put back: yes");
    has(
        &report(t, &format!("signal-{signal}"))?,
        &["^queries: ok", &end],
    )?;
    has(&t.sh("ibv_devinfo")?, &["^hca_id:"])
}

/// The card's link to its driver goes, but the write to `unbind` fails.
fn failed_removal(t: &mut Session<'_>) -> Result<()> {
    let dd = with_own(
        "dd",
        "/usr/bin/dd \"$@\" && case $3 in */unbind) exit 1; esac",
    );
    let address = t.guest.pci_address(SINAI);
    run(t, 2, &format!("{dd} rhca-check --yes --wait 0 {address}"))?;
    let report = report(t, "failed-removal")?;
    has(
        &report,
        &[
            "^removal: FAILED",
            "^ran to the end: no: ib_mthca did not let go",
        ],
    )?;
    lacks(&report, "Probe on ib_rhca")
}

/// The card dies while our driver has it, and does not start again.
fn dead(t: &mut Session<'_>) -> Result<()> {
    let address = t.guest.pci_address(SINAI);
    let (script, hcactl) = (t.install_script(KILL_CARD)?, t.sh("command -v hcactl")?);
    let kill = format!(
        "{script} {} {SINAI} {address}; exec /usr/bin/ibv_devinfo \"$@\"",
        hcactl.trim()
    );
    let devinfo = with_own("ibv_devinfo", &kill);
    let ran = run(
        t,
        1,
        &format!("{devinfo} rhca-check --yes --wait 0 {address}"),
    );
    t.guest.model.fault(SINAI, "clear")?;
    ran?;
    let report = report(t, "dead")?;
    has(section(&report, "Dump")?, &["^PORT_INFO "])?;
    has(
        section(&report, "Dump after the checks")?,
        &["^QUERY_DEV_LIM 0 "],
    )
}

/// The disk fills up while our driver has the card.
fn disk_full(t: &mut Session<'_>) -> Result<()> {
    t.bind(Driver::C, SINAI, "")?;
    let address = t.guest.pci_address(SINAI);
    let script = format!(
        "mkdir small; mount -t tmpfs -o size=4k none small; trap 'umount small' EXIT
        rhca-check --yes --wait 0 --output small/report {address}"
    );
    has(
        &run(t, 2, &script)?,
        &["^On ib_rhca:(?s:.*)cannot write small/report: No space"],
    )
}

/// `ib_mthca` would wait for the program for ever.
fn in_use(t: &mut Session<'_>) -> Result<()> {
    t.bind(Driver::C, SINAI, "")?;
    let (address, pci) = (t.guest.pci_address(SINAI), t.pci(SINAI));
    let script = format!("exec 3</dev/infiniband/$(ls {pci}/infiniband_verbs); rhca-check --yes {address} 3<&-; exit");
    has(
        &run(t, 2, &script)?,
        &[
            r"programs use it: bash \(\d+\)",
            "stop those programs first",
        ],
    )
}

pub fn suite() -> Suite {
    let mut suite = Suite::in_guest("owner", Machine::new(&CARDS, Stage::Booted));
    type Case = fn(&mut Session<'_>) -> Result<()>;
    let cases: [(&str, Tier, Case); 11] = [
        ("mistakes", Tier::Always, mistakes),
        ("refused", Tier::Always, refused),
        ("in-use", Tier::OneIn(4), in_use),
        ("sigint", Tier::Always, |t| interrupted(t, 2)),
        ("sighup", Tier::OneIn(4), |t| interrupted(t, 1)),
        ("sigterm", Tier::OneIn(4), |t| interrupted(t, 15)),
        ("failed-removal", Tier::OneIn(4), failed_removal),
        ("dead", Tier::OneIn(4), dead),
        ("disk-full", Tier::OneIn(4), disk_full),
        ("own-subnet", Tier::OneIn(4), own_subnet),
        ("good", Tier::Always, good),
    ];
    for (name, tier, case) in cases {
        let body = move |t: &mut Session<'_>| {
            install(t)?;
            let result = case(t);
            let freed = (0..CARDS.len()).try_for_each(|card| t.unbind(card));
            result.and(freed)?;
            t.busybox("[ ! -e /sys/module/ib_rhca ] || rmmod ib_rhca")
                .map(drop)
        };
        suite.add(name, body).tier(tier).minutes(5).rust_only();
    }
    suite.sampled(1, 3)
}
