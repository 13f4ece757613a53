// SPDX-License-Identifier: GPL-2.0

//! An example of software parsing: TCP inside Geneve, with checksums and LSO by an mlx5 card.
//!
//! A card does not find the headers inside a tunnel that it does not know, so the send says where
//! they are. No verb has a place for that. A program therefore:
//!
//! 1. asks `mlx5dv_query_device` whether raw packet QPs have software parsing ([`run`]);
//! 2. makes such a QP, for WQEs of its own ([`Queue::new`]);
//! 3. puts the headers' offsets in a WQE's Ethernet segment ([`ethernet_segment`]);
//! 4. posts the WQE with `mlx5dv_wr_raw_wqe` ([`Queue::send_wqe`]).

mod frame;
mod queue;

use anyhow::{ensure, Result};
use frame::{Frame, INNER_IP, OUTER_IP, OUTER_UDP};
use queue::{Device, Queue};
use std::process::ExitCode;
use verbs::sys::*;

/// The TCP data of a plain send, and that of a send which the card cuts into segments of [`MSS`].
const PLAIN_DATA: usize = 1001;
const LSO_DATA: usize = 4501;
const MSS: u16 = 1300;

/// The bits of an Ethernet segment that `mlx5dv.h` does not name.
const INNER_L3_CHECKSUM: u8 = 0x10;
const INNER_L4_CHECKSUM: u8 = 0x20;
const INNER_IS_IPV6: u8 = 0x01;
const OUTER_IS_UDP: u8 = 0x20;
/// A WQE's size is counted in these.
const SEGMENT_UNIT: usize = 16;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Offsets {
    /// Where the headers are.
    Right,
    /// None, so that the card finds only the outer headers. Nothing is sent with LSO.
    None,
    /// The inner TCP header's is past the end of a short frame, so the send fails.
    Outside,
}

/// Sends TCP inside Geneve from an mlx5 Ethernet port, over IPv4 and then IPv6, each plainly and
/// then with LSO. Every checksum is left to the card. Needs CAP_NET_RAW.
#[derive(clap::Parser)]
#[command(name = "geneve-send")]
struct Options {
    /// The RDMA device [default: the first]
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// The offsets that the card is given.
    #[arg(long, value_enum, default_value = "right")]
    offsets: Offsets,
    /// Put the Ethernet header of a plain send in its WQE, as cards before ConnectX-5 need.
    #[arg(long)]
    inline_l2: bool,
    /// Send the inner frames alone, with IBV_SEND_IP_CSUM and IBV_WR_TSO.
    #[arg(long, conflicts_with_all = ["offsets", "inline_l2"])]
    no_tunnel: bool,
}

/// The fixed part of an Ethernet segment, with the values that Linux's `mlx5e` gives such a frame.
/// The first `inline` bytes of the frame follow it.
fn ethernet_segment(frame: &Frame, offsets: Offsets, mss: u16, inline: usize) -> [u8; 14] {
    let mut segment = [0; 14];
    if offsets != Offsets::None {
        let inner_tcp = match offsets {
            Offsets::Outside => frame.bytes.len(),
            _ => frame.tcp,
        };
        // Each counts pairs of bytes from the start of the frame.
        let starts = [OUTER_UDP, OUTER_IP, inner_tcp, INNER_IP];
        segment[..4].copy_from_slice(&starts.map(|start| (start / 2) as u8));
        segment[5] = OUTER_IS_UDP | if frame.ipv6 { INNER_IS_IPV6 } else { 0 };
    }
    // The outer UDP checksum is not asked for, and stays 0.
    segment[4] = MLX5_ETH_WQE_L3_CSUM as u8 | INNER_L3_CHECKSUM | INNER_L4_CHECKSUM;
    segment[6..8].copy_from_slice(&mss.to_be_bytes());
    segment[12..].copy_from_slice(&(inline as u16).to_be_bytes());
    segment
}

/// Sends a tunnel's frame. With an `mss` that is not 0, the card cuts it into segments.
fn send_with_offsets(queue: &Queue, frame: &Frame, mss: u16, options: &Options) -> Result<()> {
    let (opcode, inline) = match mss {
        0 if options.inline_l2 => (MLX5_OPCODE_SEND, frame::ETHERNET_WITH_VLAN),
        0 => (MLX5_OPCODE_SEND, 0),
        _ => (MLX5_OPCODE_TSO, frame.data),
    };
    let (headers, rest) = frame.bytes.split_at(inline);
    let segment = ethernet_segment(frame, options.offsets, mss, inline);
    println!("  Ethernet segment {segment:02x?}");

    let mut body = [&segment, headers].concat();
    body.resize(body.len().next_multiple_of(SEGMENT_UNIT), 0);
    let entry = queue.stage(rest);
    body.extend(entry.length.to_be_bytes());
    body.extend(entry.lkey.to_be_bytes());
    body.extend(entry.addr.to_be_bytes());

    // The control segment comes first. libmlx5 adds the WQE's index to it.
    let size = 1 + (body.len() / SEGMENT_UNIT) as u32;
    let qpn_and_size = (queue.number() << 8) | size;
    let control = [opcode, qpn_and_size, MLX5_WQE_CTRL_CQ_UPDATE, 0].map(u32::to_be_bytes);
    queue.send_wqe(&[control.as_flattened(), &body].concat())
}

fn run(options: Options) -> Result<()> {
    let device = Device::open(options.device.as_deref())?;
    let caps = device.software_parsing()?;
    let on_raw_qps = caps.supported_qpts & (1 << IBV_QPT_RAW_PACKET) != 0;
    let has = |offload| on_raw_qps && caps.sw_parsing_offloads & offload != 0;
    let [parsing, checksums, lso] = [
        MLX5DV_SW_PARSING,
        MLX5DV_SW_PARSING_CSUM,
        MLX5DV_SW_PARSING_LSO,
    ]
    .map(has);
    println!("software parsing: {parsing}, with checksums: {checksums}, with LSO: {lso}");
    ensure!(
        options.no_tunnel || options.offsets == Offsets::None || (parsing && checksums),
        "the card cannot compute checksums by software parsing"
    );
    let sends: &[(usize, u16)] = match options.offsets {
        Offsets::Right if lso || options.no_tunnel => &[(PLAIN_DATA, 0), (LSO_DATA, MSS)],
        // An offset reaches only 510 bytes.
        Offsets::Outside => &[(0, 0)],
        _ => &[(PLAIN_DATA, 0)],
    };

    let queue = Queue::new(&device)?;
    for (name, ipv6) in [("IPv4", false), ("IPv6", true)] {
        let mut sequence = 1;
        for &(length, mss) in sends {
            println!("{length} bytes of TCP over {name}, with an MSS of {mss}");
            let frame = Frame::tcp(ipv6, sequence, length);
            match options.no_tunnel {
                true => queue.send_by_verbs(&frame.bytes, frame.data, mss)?,
                false => send_with_offsets(&queue, &frame.inside_geneve(), mss, &options)?,
            }
            sequence += length as u32;
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    rhca_cli::run(run)
}
