// SPDX-License-Identifier: GPL-2.0

//! Packet captures. They hold ERF records, which is how Wireshark takes InfiniBand.
//!
//! One is a pcap file with each packet once. The other is a pcapng file with a packet for each link
//! that it crosses, in which each port that sends is an interface.

use crate::{
    packet::Packet,
    topology::{End, Topology},
};
use anyhow::{Context, Result};
use pcap_file::{
    pcap::{PcapHeader, PcapPacket, PcapWriter},
    pcapng::{
        blocks::{
            enhanced_packet::EnhancedPacketBlock,
            interface_description::{InterfaceDescriptionBlock, InterfaceDescriptionOption},
        },
        PcapNgWriter,
    },
    DataLink, Endianness,
};
use prm::mad::PERMISSIVE_LID;
use rustc_hash::FxHashMap;
use std::{
    fs::File,
    io::{self, Write},
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

const ERF_ETHERNET: u8 = 2;
const ERF_INFINIBAND: u8 = 21;
const ERF_VARYING_LENGTH: u8 = 4;
const ERF_HEADER: usize = 16;

/// Each writer is `None` if it was not asked for, or once it has failed.
#[derive(Default)]
pub struct Captures {
    packets: Option<PcapWriter<Batch>>,
    hops: Option<PcapNgWriter<Batch>>,
    /// The ports that `hops` has described, with their numbers there.
    interfaces: FxHashMap<End, u32>,
}

/// Writes to its file only when flushed. A `BufWriter` would also do so in the middle of a packet.
struct Batch {
    file: File,
    pending: Vec<u8>,
}

impl Write for Batch {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.pending.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.write_all(&self.pending)?;
        self.pending.clear();
        Ok(())
    }
}

/// The variant CRC, which ends a packet.
fn vcrc(bytes: &[u8]) -> u16 {
    !bytes.iter().fold(0xffff, |crc, &byte| {
        (0..8).fold(crc ^ u16::from(byte), |crc, _| {
            (crc >> 1) ^ ((crc & 1) * 0xd008)
        })
    })
}

/// The ERF record of the `bytes` on a cable, seen at `time` since the epoch.
fn erf_record(kind: u8, bytes: &[u8], time: Duration) -> Vec<u8> {
    let padding: &[u8] = if kind == ERF_ETHERNET { &[0; 2] } else { &[] };
    // Seconds, as a fixed-point number with 32 bits of fraction.
    let stamp = ((time.as_nanos() << 32) / 1_000_000_000) as u64;
    let (record_len, lost, wire_len) = (ERF_HEADER + padding.len() + bytes.len(), 0, bytes.len());
    let counts = [record_len, lost, wire_len].map(|count| (count as u16).to_be_bytes());
    [
        &stamp.to_le_bytes()[..],
        &[kind, ERF_VARYING_LENGTH],
        counts.as_flattened(),
        padding,
        bytes,
    ]
    .concat()
}

fn since_epoch() -> Duration {
    let time = SystemTime::now().duration_since(UNIX_EPOCH);
    time.unwrap_or_default()
}

fn wire_bytes(packet: &Packet) -> Vec<u8> {
    let mut bytes = packet.to_bytes();
    bytes.extend(vcrc(&bytes).to_le_bytes());
    bytes
}

/// Creates the file at `path`, if there is one, and lets `start` write its header.
fn create<W>(path: Option<&Path>, start: impl FnOnce(Batch) -> Result<W>) -> Result<Option<W>> {
    let Some(path) = path else { return Ok(None) };
    let create = || {
        let (file, pending) = (File::create(path)?, Vec::new());
        start(Batch { file, pending }).map(Some)
    };
    create().with_context(|| format!("cannot write the capture {}", path.display()))
}

/// The first failure ends a capture, and the model goes on.
fn write<W>(writer: &mut Option<W>, step: impl FnOnce(&mut W) -> Result<()>) {
    if let Some(Err(error)) = writer.as_mut().map(step) {
        log!("the capture stops here: {}", error.root_cause());
        *writer = None;
    }
}

impl Captures {
    pub fn create(packets: Option<&Path>, hops: Option<&Path>) -> Result<Self> {
        let header = PcapHeader {
            datalink: DataLink::ERF,
            endianness: Endianness::Little,
            ..PcapHeader::default()
        };
        Ok(Self {
            packets: create(packets, |file| {
                let mut writer = PcapWriter::with_header(file, header)?;
                writer.flush()?;
                Ok(writer)
            })?,
            hops: create(hops, |file| {
                let mut writer = PcapNgWriter::with_endianness(file, Endianness::Little)?;
                writer.get_mut().flush()?;
                Ok(writer)
            })?,
            interfaces: FxHashMap::default(),
        })
    }

    /// Records a packet where it is made.
    pub fn record(&mut self, packet: &Packet) {
        self.append(ERF_INFINIBAND, || wire_bytes(packet));
    }

    /// Records an Ethernet frame, with the FCS that a port adds.
    pub fn record_frame(&mut self, frame: &[u8]) {
        self.append(ERF_ETHERNET, || [frame, &crate::frame::fcs(frame)].concat());
    }

    fn append(&mut self, kind: u8, bytes: impl FnOnce() -> Vec<u8>) {
        write(&mut self.packets, |writer| {
            let time = since_epoch();
            let record = erf_record(kind, &bytes(), time);
            writer.write_packet(&PcapPacket::new(time, record.len() as u32, record)?)?;
            Ok(())
        });
    }

    /// Records a packet on its way from the first of `ends` to the second. One on a directed route
    /// is left out: it shows its own path, and a sweep has very many.
    pub fn record_hop(&mut self, topology: &Topology, ends: [End; 2], packet: &Packet) {
        if packet.lrh.dlid == PERMISSIVE_LID {
            return;
        }
        write(&mut self.hops, |writer| {
            let new = self.interfaces.len() as u32;
            let interface_id = *self.interfaces.entry(ends[0]).or_insert(new);
            if interface_id == new {
                let names = ends.map(|end| topology.name_of(end));
                let guids = ends
                    .map(|end| format!("{:#018x}[{}]", topology.nodes[end.node].guid, end.port));
                let mut block = InterfaceDescriptionBlock::new(DataLink::ERF, 0);
                block.options = vec![
                    InterfaceDescriptionOption::IfName(names.join(" -> ").into()),
                    InterfaceDescriptionOption::IfDescription(guids.join(" -> ").into()),
                ];
                writer.write_pcapng_block(block)?;
            }
            let timestamp = since_epoch();
            let record = erf_record(ERF_INFINIBAND, &wire_bytes(packet), timestamp);
            writer.write_pcapng_block(EnhancedPacketBlock {
                interface_id,
                timestamp,
                original_len: record.len() as u32,
                data: record.into(),
                options: Vec::new(),
            })?;
            Ok(())
        });
    }

    /// Writes what has been recorded, so that each file always ends with a whole packet.
    pub fn flush(&mut self) {
        write(&mut self.packets, |writer| Ok(writer.flush()?));
        write(&mut self.hops, |writer| Ok(writer.get_mut().flush()?));
    }
}
