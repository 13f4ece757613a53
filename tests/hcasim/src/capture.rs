// SPDX-License-Identifier: GPL-2.0

//! Packet captures: ERF records in a pcap file, which is how Wireshark takes InfiniBand.

use crate::packet::Packet;
use anyhow::{Context, Result};
use std::{
    fs::File,
    io::Write,
    path::Path,
    time::{SystemTime, UNIX_EPOCH},
};

const LINK_TYPE_ERF: u32 = 197;
const ERF_INFINIBAND: u8 = 21;
const ERF_VARYING_LENGTH: u8 = 4;
const ERF_HEADER: usize = 16;

pub struct Capture {
    /// `None` once writing has failed.
    file: Option<File>,
    pending: Vec<u8>,
}

/// The variant CRC, which ends a packet.
fn vcrc(bytes: &[u8]) -> u16 {
    !bytes.iter().fold(0xffff, |crc, &byte| {
        (0..8).fold(crc ^ u16::from(byte), |crc, _| {
            (crc >> 1) ^ ((crc & 1) * 0xd008)
        })
    })
}

impl Capture {
    pub fn create(path: &Path) -> Result<Self> {
        // The magic number, version 2.4, two unused words, the longest record and the link type.
        let header = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 0xffff, LINK_TYPE_ERF].map(u32::to_le_bytes);
        let file =
            File::create(path).and_then(|mut file| file.write_all(&header.concat()).map(|()| file));
        let file = file.with_context(|| format!("cannot write the capture {}", path.display()))?;
        Ok(Self {
            file: Some(file),
            pending: Vec::new(),
        })
    }

    pub fn record(&mut self, packet: &Packet) {
        let mut bytes = packet.to_bytes();
        bytes.extend(vcrc(&bytes).to_le_bytes());
        let time = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        let len = (ERF_HEADER + bytes.len()) as u32;
        let stamp = ((time.as_nanos() << 32) / 1_000_000_000) as u64;

        let out = &mut self.pending;
        out.extend(
            [time.as_secs() as u32, time.subsec_micros(), len, len]
                .map(u32::to_le_bytes)
                .concat(),
        );
        out.extend(stamp.to_le_bytes());
        out.extend([ERF_INFINIBAND, ERF_VARYING_LENGTH]);
        out.extend(
            [len as u16, 0, bytes.len() as u16]
                .map(u16::to_be_bytes)
                .concat(),
        );
        out.extend(bytes);
    }

    /// Writes what has been recorded, so that the file always ends with a whole packet.
    pub fn flush(&mut self) {
        if let Some(Err(error)) = self.file.as_mut().map(|file| file.write_all(&self.pending)) {
            log!("the capture stops here: {error}");
            self.file = None;
        }
        self.pending.clear();
    }
}
