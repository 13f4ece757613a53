// SPDX-License-Identifier: GPL-2.0

//! Packet captures: ERF records in a pcap file, which is how Wireshark takes InfiniBand.

use crate::packet::Packet;
use anyhow::{Context, Result};
use pcap_file::{
    pcap::{PcapHeader, PcapPacket, PcapWriter},
    DataLink, Endianness,
};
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

pub struct Capture {
    /// `None` once writing has failed.
    writer: Option<PcapWriter<Batch>>,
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

impl Capture {
    pub fn create(path: &Path) -> Result<Self> {
        let header = PcapHeader {
            datalink: DataLink::ERF,
            endianness: Endianness::Little,
            ..PcapHeader::default()
        };
        let start = || -> Result<_> {
            let (file, pending) = (File::create(path)?, Vec::new());
            let mut writer = PcapWriter::with_header(Batch { file, pending }, header)?;
            writer.flush()?;
            Ok(Some(writer))
        };
        let writer =
            start().with_context(|| format!("cannot write the capture {}", path.display()))?;
        Ok(Self { writer })
    }

    pub fn record(&mut self, packet: &Packet) {
        let mut bytes = packet.to_bytes();
        bytes.extend(vcrc(&bytes).to_le_bytes());
        self.append(ERF_INFINIBAND, &bytes);
    }

    /// Records an Ethernet frame, with the FCS that a port adds.
    pub fn record_frame(&mut self, frame: &[u8]) {
        self.append(ERF_ETHERNET, &[frame, &crate::frame::fcs(frame)].concat());
    }

    fn append(&mut self, kind: u8, bytes: &[u8]) {
        let time = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        self.write(|writer| {
            let record = erf_record(kind, bytes, time);
            writer.write_packet(&PcapPacket::new(time, record.len() as u32, record)?)?;
            Ok(())
        });
    }

    /// Writes what has been recorded, so that the file always ends with a whole packet.
    pub fn flush(&mut self) {
        self.write(|writer| Ok(writer.flush()?));
    }

    /// The first failure ends the capture, and the model goes on.
    fn write(&mut self, step: impl FnOnce(&mut PcapWriter<Batch>) -> Result<()>) {
        if let Some(Err(error)) = self.writer.as_mut().map(step) {
            log!("the capture stops here: {}", error.root_cause());
            self.writer = None;
        }
    }
}
