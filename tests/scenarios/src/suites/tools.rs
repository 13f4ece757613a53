// SPDX-License-Identifier: GPL-2.0

//! Unmodified programs from rdma-core and perftest.

use super::MLX5;
use crate::check::{find, has, lacks};
use crate::session::Session;
use crate::suite::{Suite, Tier};
use anyhow::{ensure, Result};
use std::sync::atomic::{AtomicU16, Ordering};

/// Runs `program` as a server on `peer`, and as a client on `card`.
fn both_ends(t: &mut Session<'_>, program: &str, card: usize, peer: usize) -> Result<String> {
    let devices = [t.device(card)?, t.device(peer)?];
    on_devices(t, program, &devices)
}

/// Runs `program` as a client and as a server, on the devices with these names.
pub fn on_devices(
    t: &mut Session<'_>,
    program: &str,
    [client, server]: &[String; 2],
) -> Result<String> {
    let (client, server) = (
        format!("{program} -d {client}"),
        format!("{program} -d {server}"),
    );
    connect(t, &client, &server)
}

/// Runs two commands against each other, and gives the output of both.
fn connect(t: &mut Session<'_>, client: &str, server: &str) -> Result<String> {
    // A port that was just used may still be in TIME_WAIT.
    static NEXT_PORT: AtomicU16 = AtomicU16::new(18000);
    let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
    t.serve(
        port,
        &format!("{server} -p {port}"),
        &format!("{client} -p {port} 127.0.0.1"),
    )
}

/// With `-c` a client marks each page of its message. The server prints this for a page that lacks
/// the mark, and still succeeds.
pub const BAD_DATA: &str = "invalid data";

/// A client without `-c` sends no marks, which must be noticed.
fn pingpong_notices(t: &mut Session<'_>, card: usize) -> Result<()> {
    let device = t.device(card)?;
    for kind in ["rc", "uc", "ud"] {
        let program = format!("ibv_{kind}_pingpong -e -n 30 -d {device}");
        has(
            &connect(t, &program, &format!("{program} -c"))?,
            &[BAD_DATA],
        )?;
    }
    Ok(())
}

pub fn pingpong(
    t: &mut Session<'_>,
    kind: &str,
    options: &str,
    card: usize,
    peer: usize,
) -> Result<String> {
    let check = match kind {
        // The first's check passes with no mark, and to the second -c is the number of clients.
        // verbs-test checks the data of an SRQ.
        "srq" | "xsrq" => "",
        "ud" => "-c",
        _ => "-c -s 12288",
    };
    let text = both_ends(
        t,
        &format!("ibv_{kind}_pingpong -n 30 {check} {options}"),
        card,
        peer,
    )?;
    has(
        &text,
        &[if kind == "xsrq" {
            "success"
        } else {
            "^30 iters in"
        }],
    )?;
    lacks(&text, BAD_DATA)?;
    Ok(text)
}

/// Runs a perftest program, which must report a row for `size`, or for each size.
fn perftest(
    t: &mut Session<'_>,
    program: &str,
    size: Option<u32>,
    card: usize,
    peer: usize,
) -> Result<()> {
    let option = match size {
        _ if program.contains("atomic") => String::new(),
        Some(size) => format!("-s {size}"),
        None => "-a".into(),
    };
    let text = both_ends(t, &format!("ib_{program} -F -n 5 {option}"), card, peer)?;
    let sizes = size.map_or((1..=23).map(|log| 1 << log).collect(), |size| vec![size]);
    sizes
        .iter()
        .try_for_each(|size| has(&text, &[&format!(r"^ {size}\s+5\s+\d")]))
}

fn ibstat(t: &mut Session<'_>, card: usize, name: &str) -> Result<()> {
    let rate = match name {
        "tavor" | "sinai" => 10,
        "arbel-compat" | "arbel" => 20,
        _ if name.starts_with(MLX5) => 100,
        _ => 40,
    };
    let device = t.device(card)?;
    for port in 1..=t.guest.cards()[card].ports {
        let text = t.sh(&format!("ibstat {device} {port}"))?;
        has(
            &text,
            &[
                "^State: Active",
                "^Physical state: LinkUp",
                &format!(r"^Rate: {rate}\b"),
                "^Base lid: [1-9]",
                "^SM lid: [1-9]",
            ],
        )?;
    }
    Ok(())
}

fn stamped_pingpong(t: &mut Session<'_>, card: usize, hertz: f64) -> Result<()> {
    let text = pingpong(t, "rc", "-t", card, card)?;
    let cycles = |which| {
        Ok::<f64, anyhow::Error>(
            find(
                &text,
                &format!(r"^{which} receive completion clock cycles = ([\d.]+)"),
            )?
            .parse()?,
        )
    };
    let (least, mean, most) = (cycles("Min")?, cycles("Average")?, cycles("Max")?);
    let seconds: f64 = find(&text, r"^30 iters in ([\d.]+) seconds")?.parse()?;
    // The time is printed in hundredths of a second.
    ensure!(
        0.0 < least && least <= mean && mean <= most && most / hertz <= seconds + 0.01,
        "{text}"
    );
    Ok(())
}

pub fn add(suite: &mut Suite, card: usize, name: &'static str, other: usize) {
    suite.add(format!("ibstat/{name}"), move |t| ibstat(t, card, name));
    for kind in ["rc", "uc", "ud", "srq", "xsrq"] {
        for (mode, options) in [("polled", ""), ("events", "-e")] {
            for (route, peer) in [("across", other), ("loopback", card)] {
                if kind != "xsrq" || name.starts_with("connectx") {
                    let is_core = (kind, mode, route) == ("rc", "events", "across");
                    let tier = Tier::core_or_one_in(is_core, 16);
                    let body =
                        move |t: &mut Session<'_>| pingpong(t, kind, options, card, peer).map(drop);
                    suite
                        .add(format!("pingpong-{kind}-{mode}-{route}/{name}"), body)
                        .tier(tier);
                }
            }
        }
    }
    let clocks = [("connectx3", 427e6), (MLX5, 156.25e6)];
    if let Some((_, hertz)) = clocks.into_iter().find(|clock| clock.0 == name) {
        suite.add(format!("pingpong-stamps/{name}"), move |t| {
            stamped_pingpong(t, card, hertz)
        });
    }
    if name == "connectx3" {
        suite
            .add("pingpong-notices/connectx3", move |t| {
                pingpong_notices(t, card)
            })
            .rust_only();
    }

    for program in [
        "send_bw",
        "send_lat",
        "write_bw",
        "write_lat",
        "read_bw",
        "read_lat",
        "atomic_bw",
        "atomic_lat",
    ] {
        let atomic = program.starts_with("atomic");
        for &size in if atomic {
            &[8][..]
        } else {
            &[2, 4096, 8 << 20]
        } {
            let body = move |t: &mut Session<'_>| perftest(t, program, Some(size), card, other);
            suite
                .add(format!("perftest-{program}-{size}/{name}"), body)
                .tier(Tier::OneIn(20));
        }
        if !atomic {
            let body = move |t: &mut Session<'_>| perftest(t, program, None, card, other);
            suite
                .add(format!("sweep-{program}/{name}"), body)
                .tier(Tier::Soak)
                .minutes(10);
        }
    }
}
