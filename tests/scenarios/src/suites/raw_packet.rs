// SPDX-License-Identifier: GPL-2.0

//! Raw packet QPs on mlx5's Ethernet ports. `geneve-send` sends, and tshark judges the frames.

use super::host::{command, ends_with};
use crate::check::has;
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite};
use anyhow::{ensure, Result};
use std::path::PathBuf;

const CARDS: [&str; 3] = ["connectx5", "connectx5-swp-csum", "connectx4"];
const CONNECTX5: usize = 0;
const WITHOUT_LSO: usize = 1;
const CONNECTX4: usize = 2;

/// The TCP data in each frame of a connection: a plain send, then 4,501 bytes with an MSS of 1,300.
const SEGMENTS: [usize; 5] = [1001, 1300, 1300, 1300, 601];
const PLAIN: &[usize] = SEGMENTS.split_at(1).0;

/// What tshark is asked for. A field of both IP headers has the outer one's value first.
const FIELDS: [&str; 14] = [
    "frame.len",
    "eth.fcs.status",
    "geneve.vni",
    "ip.len",
    "ip.id",
    "ip.checksum.status",
    "udp.length",
    "udp.checksum",
    "ipv6.plen",
    "tcp.seq_raw",
    "tcp.len",
    "tcp.flags.push",
    "tcp.checksum.status",
    "tcp.payload",
];
/// A checksum's status.
const BAD: u8 = 0;
const GOOD: u8 = 1;

/// What `geneve-send` should have sent, over IPv4 and then over IPv6.
struct Traffic {
    tunnel: bool,
    segments: &'static [usize],
    /// The status of the checksums of TCP, and of the IP header that carries it.
    checksums: u8,
}

const IN_TUNNEL: Traffic = Traffic {
    tunnel: true,
    segments: &SEGMENTS,
    checksums: GOOD,
};
const NO_TUNNEL: Traffic = Traffic {
    tunnel: false,
    ..IN_TUNNEL
};
const NO_OFFSETS: Traffic = Traffic {
    tunnel: true,
    segments: PLAIN,
    checksums: BAD,
};

impl Traffic {
    /// The [`FIELDS`] of frame `index` of a connection.
    fn frame(&self, ipv6: bool, index: usize) -> [String; FIELDS.len()] {
        let (ethernet, fcs, ipv4, udp_and_geneve) = (14, 4, 20, 16);
        let (data, sent) = (self.segments[index], &self.segments[..index]);
        let tcp = 20 + data;
        let inner = tcp + if ipv6 { 40 } else { ipv4 };
        let udp = udp_and_geneve + ethernet + inner;
        let outer = if self.tunnel { ipv4 + udp } else { inner };
        // Each send has id 1 and the letters from "a" on. Its segments carry both on.
        let of_same_send = sent.get(1..).unwrap_or_default();
        let id = format!("{:#06x}", 1 + of_same_send.len());
        let letters = (b'a'..=b'z').cycle().skip(of_same_send.iter().sum());
        let ends_send = index == 0 || index + 1 == self.segments.len();

        let only_if = |present: bool, text: String| if present { text } else { String::new() };
        let of_ipv4 = |outer: String, inner: String| {
            let values = [self.tunnel.then_some(outer), (!ipv6).then_some(inner)];
            Vec::from_iter(values.into_iter().flatten()).join(",")
        };
        [
            (ethernet + outer + fcs).to_string(),
            GOOD.to_string(),
            only_if(self.tunnel, "0x000001".into()),
            of_ipv4(outer.to_string(), inner.to_string()),
            of_ipv4(id.clone(), id),
            of_ipv4(GOOD.to_string(), self.checksums.to_string()),
            only_if(self.tunnel, udp.to_string()),
            only_if(self.tunnel, "0x0000".into()),
            only_if(ipv6, tcp.to_string()),
            (1 + sent.iter().sum::<usize>()).to_string(),
            data.to_string(),
            if ends_send { "True" } else { "False" }.into(),
            self.checksums.to_string(),
            String::from_iter(letters.take(data).map(|letter| format!("{letter:02x}"))),
        ]
    }

    /// Checks the frames in the capture that follow the first `before`.
    fn check(&self, before: u64) -> Result<()> {
        let mut tshark = command(&["tshark", "-Tfields", "-oeth.check_fcs:TRUE"]);
        tshark
            .args(["ip", "udp", "tcp"].map(|layer| format!("-o{layer}.check_checksum:TRUE")))
            .args(FIELDS.map(|field| format!("-e{field}")))
            .args(["-Y", &format!("frame.number > {before}"), "-r"])
            .arg(capture_file());
        let text = ends_with(0, &mut tshark)?.stdout;
        let (count, each) = (text.lines().count(), self.segments.len());
        ensure!(count == 2 * each, "{count} frames, not {}", 2 * each);
        for (number, line) in text.lines().enumerate() {
            let wanted = self.frame(number >= each, number % each);
            let found = line.split('\t').chain(std::iter::repeat(""));
            for ((field, wanted), found) in FIELDS.iter().zip(wanted).zip(found) {
                let frame = before + number as u64 + 1;
                ensure!(
                    found == wanted,
                    "frame {frame} has the {field} {found:?}, not {wanted:?}"
                );
            }
        }
        Ok(())
    }
}

fn capture_file() -> PathBuf {
    vm::top().join("build/raw-packet.pcap")
}

fn frames_sent(t: &Session<'_>) -> Result<u64> {
    let cards = t.guest.stats()?;
    Ok(cards.iter().map(|card| card.packets["sent"]).sum())
}

fn geneve_send(t: &mut Session<'_>, card: usize, options: &str) -> Result<String> {
    Ok(format!("geneve-send -d {} {options}", t.device(card)?))
}

/// Runs `geneve-send`, which must send `traffic`. Returns its output.
fn sends(t: &mut Session<'_>, card: usize, options: &str, traffic: Traffic) -> Result<String> {
    let (before, script) = (frames_sent(t)?, geneve_send(t, card, options)?);
    let text = t.sh(&script)?;
    // The model answers only once it has written the capture.
    ensure!(frames_sent(t)? > before, "the model counts no frame");
    traffic.check(before).map(|()| text)
}

/// Runs a `script` that must fail with `error`, and send nothing. Returns its output.
fn fails(t: &mut Session<'_>, script: &str, error: &str) -> Result<String> {
    let before = frames_sent(t)?;
    let output = t.attempt(script)?;
    has(&output.stderr, &[&format!("^geneve-send: {error}")])?;
    ensure!(output.status == 1, "the status is {}", output.status);
    ensure!(frames_sent(t)? == before, "a frame was sent");
    Ok(output.stdout)
}

const BAD_WQE: &str = "the send failed: local QP operation error$";

fn geneve(t: &mut Session<'_>) -> Result<()> {
    let text = sends(t, CONNECTX5, "", IN_TUNNEL)?;
    // What `mlx5e_set_eseg_swp` and `mlx5e_txwqe_build_eseg_csum` make of these frames.
    has(
        &text,
        &[
            "^software parsing: true, with checksums: true, with LSO: true$",
            "11, 07, 2a, 20, 70, 20, 00, 00, 00, 00, 00, 00, 00, 00]$",
            "11, 07, 2a, 20, 70, 20, 05, 14, 00, 00, 00, 00, 00, 68]$",
            "11, 07, 34, 20, 70, 21, 00, 00, 00, 00, 00, 00, 00, 00]$",
            "11, 07, 34, 20, 70, 21, 05, 14, 00, 00, 00, 00, 00, 7c]$",
        ],
    )
}

fn connectx4_has_no_parsing(t: &mut Session<'_>) -> Result<()> {
    let script = geneve_send(t, CONNECTX4, "")?;
    has(
        &fails(t, &script, "the card cannot compute checksums")?,
        &["^software parsing: false, with checksums: false, with LSO: false$"],
    )
}

fn connectx4_needs_l2_inline(t: &mut Session<'_>) -> Result<()> {
    let script = geneve_send(t, CONNECTX4, "--offsets none")?;
    fails(t, &script, BAD_WQE)?;
    sends(t, CONNECTX4, "--offsets none --inline-l2", NO_OFFSETS).map(drop)
}

pub fn suite() -> Suite {
    let machine = Machine {
        fabric: vec![format!("--capture={}", capture_file().display())],
        iommu: true,
        ..Machine::new(&CARDS, Stage::Loaded)
    };
    let mut suite = Suite::in_guest("raw-packet", machine);
    suite.add("geneve/connectx5", geneve);
    suite.add("geneve/connectx5-swp-csum", |t| {
        let plain = Traffic {
            segments: PLAIN,
            ..IN_TUNNEL
        };
        has(&sends(t, WITHOUT_LSO, "", plain)?, &["with LSO: false$"])
    });
    suite.add("no-offsets/connectx5", |t| {
        sends(t, CONNECTX5, "--offsets none", NO_OFFSETS).map(drop)
    });
    suite.add("offsets-outside/connectx5", |t| {
        let script = geneve_send(t, CONNECTX5, "--offsets outside")?;
        fails(t, &script, BAD_WQE).map(drop)
    });
    suite.add("needs-net-raw/connectx5", |t| {
        let program = geneve_send(t, CONNECTX5, "")?;
        let script = format!("setpriv --bounding-set -net_raw {program}");
        fails(t, &script, "mlx5dv_create_qp: Operation not permitted").map(drop)
    });
    for card in [CONNECTX5, CONNECTX4] {
        suite.add(format!("checksums-and-tso/{}", CARDS[card]), move |t| {
            sends(t, card, "--no-tunnel", NO_TUNNEL).map(drop)
        });
    }
    suite.add("no-parsing/connectx4", connectx4_has_no_parsing);
    suite.add("inline-l2/connectx4", connectx4_needs_l2_inline);
    suite.sampled(12, 2)
}
