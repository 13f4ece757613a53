// SPDX-License-Identifier: GPL-2.0

//! Owns what the offloads know of IP, TCP and UDP: their headers, checksums and segmentation.

use crate::frame::{self, word as get};
use prm::packet::EtherType;
use std::ops::Range;

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
const IPV4_HEADER: usize = 20;
const IPV6_HEADER: usize = 40;
const TCP_HEADER: usize = 20;
/// The bytes of the two ports that start a TCP or UDP header.
const PORTS: usize = 4;
/// The offsets of fields in their headers.
const IPV4_LENGTH: usize = 2;
const IPV4_ID: usize = 4;
const IPV4_FRAGMENT: usize = 6;
const IPV4_PROTOCOL: usize = 9;
const IPV4_CHECKSUM: usize = 10;
const IPV4_ADDRESSES: usize = 12;
const IPV6_LENGTH: usize = 4;
const IPV6_NEXT_HEADER: usize = 6;
const IPV6_ADDRESSES: usize = 8;
const TCP_SEQUENCE: usize = 4;
const TCP_FLAGS: usize = 13;
const TCP_CHECKSUM: usize = 16;
const UDP_LENGTH: usize = 4;
const UDP_CHECKSUM: usize = 6;
/// The flag for more fragments, and the fragment's offset.
const IPV4_FRAGMENTED: u16 = 0x3fff;
const TCP_FIN_AND_PUSH: u8 = 0x09;
const TCP_CWR: u8 = 0x80;

fn put(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// The ones' complement sum of `bytes`, on top of `start`.
pub fn sum(bytes: &[u8], start: u64) -> u16 {
    // Words of 32 bits fold to the same sum, in fewer steps.
    let words = bytes.chunks_exact(4);
    let mut last = [0; 4];
    last[..words.remainder().len()].copy_from_slice(words.remainder());
    let words = words.map(|word| [word[0], word[1], word[2], word[3]]);
    let words = words.map(|word| u64::from(u32::from_be_bytes(word)));
    let mut total = start + u64::from(u32::from_be_bytes(last)) + words.sum::<u64>();
    while total > 0xffff {
        total = (total & 0xffff) + (total >> 16);
    }
    total as u16
}

/// A TCP or UDP header.
#[derive(Clone, Copy)]
pub struct Transport {
    protocol: u8,
    start: usize,
    checksum: usize,
}

/// Where an IP header lies in a frame, and the TCP or UDP header after it.
///
/// Its methods need a frame that has those headers, as the one that it was made from has.
#[derive(Clone)]
pub struct Layer {
    ipv4: bool,
    header: Range<usize>,
    pub transport: Option<Transport>,
}

impl Layer {
    /// An IP header at `start`, if the frame has room for it.
    pub fn at(frame: &[u8], start: usize, ipv4: bool) -> Option<Self> {
        let len = match ipv4 {
            true => 4 * usize::from(frame.get(start)? & 0xf),
            false => IPV6_HEADER,
        };
        (len >= IPV4_HEADER && start + len <= frame.len()).then_some(Self {
            ipv4,
            header: start..start + len,
            transport: None,
        })
    }

    /// The same with a TCP or UDP header at `start`, if that follows it and the frame has its
    /// checksum.
    pub fn with_transport(&self, frame: &[u8], start: usize, protocol: u8) -> Option<Self> {
        let checksum = match protocol {
            TCP => start + TCP_CHECKSUM,
            UDP => start + UDP_CHECKSUM,
            _ => return None,
        };
        let transport = Transport {
            protocol,
            start,
            checksum,
        };
        (self.header.end <= start && get(frame, checksum).is_some()).then(|| Self {
            transport: Some(transport),
            ..self.clone()
        })
    }

    /// What a card's own parser finds at `start`.
    pub fn parse(frame: &[u8], start: usize, ether_type: EtherType) -> Option<Self> {
        if ![EtherType::IPV4, EtherType::IPV6].contains(&ether_type) {
            return None;
        }
        let layer = Self::at(frame, start, ether_type == EtherType::IPV4)?;
        let protocol = match layer.ipv4 {
            // A fragment has only part of the data that the checksum covers.
            true if layer.is_fragment(frame) => return Some(layer),
            true => frame[start + IPV4_PROTOCOL],
            false => frame[start + IPV6_NEXT_HEADER],
        };
        Some(
            layer
                .with_transport(frame, layer.header.end, protocol)
                .unwrap_or(layer),
        )
    }

    /// What the parser finds in an Ethernet frame.
    pub fn in_frame(frame: &[u8]) -> Option<Self> {
        let (ether_type, start) = frame::payload(frame)?;
        Self::parse(frame, start, ether_type)
    }

    pub fn is_ipv4(&self) -> bool {
        self.ipv4
    }

    pub fn has_options(&self) -> bool {
        self.ipv4 && self.header.len() > IPV4_HEADER
    }

    pub fn is_fragment(&self, frame: &[u8]) -> bool {
        let field = get(frame, self.header.start + IPV4_FRAGMENT);
        self.ipv4 && field.is_some_and(|field| field & IPV4_FRAGMENTED != 0)
    }

    /// The source address, then the destination.
    pub fn addresses<'a>(&self, frame: &'a [u8]) -> &'a [u8] {
        let header = &frame[self.header.clone()];
        match self.ipv4 {
            true => &header[IPV4_ADDRESSES..IPV4_HEADER],
            false => &header[IPV6_ADDRESSES..],
        }
    }

    /// The source port, then the destination.
    pub fn ports<'a>(&self, frame: &'a [u8]) -> &'a [u8] {
        let ports = |transport: Transport| &frame[transport.start..][..PORTS];
        self.transport.map(ports).unwrap_or_default()
    }

    pub fn protocol(&self) -> Option<u8> {
        self.transport.map(|transport| transport.protocol)
    }

    /// Where the last of its headers ends, without TCP's options.
    pub fn end(&self) -> usize {
        match self.transport {
            Some(tcp) if tcp.protocol == TCP => tcp.start + TCP_HEADER,
            Some(udp) => udp.checksum + size_of::<u16>(),
            None => self.header.end,
        }
    }

    /// Where the IP packet ends, and any padding starts. A length that cannot be right is ignored.
    pub fn packet_end(&self, frame: &[u8]) -> usize {
        let (field, from) = self.length_field();
        let end = get(frame, field).map(|len| from + usize::from(len));
        end.filter(|end| (self.end()..frame.len()).contains(end))
            .unwrap_or(frame.len())
    }

    /// The frame without the padding.
    pub fn packet<'a>(&self, frame: &'a mut [u8]) -> &'a mut [u8] {
        let end = self.packet_end(frame);
        &mut frame[..end]
    }

    /// Where the IP header has the packet's length, and from where that counts.
    fn length_field(&self) -> (usize, usize) {
        match self.ipv4 {
            true => (self.header.start + IPV4_LENGTH, self.header.start),
            false => (self.header.start + IPV6_LENGTH, self.header.end),
        }
    }

    fn transport_sum(&self, transport: Transport, frame: &[u8]) -> u16 {
        let segment = &frame[transport.start..];
        let rest = u64::from(transport.protocol) + segment.len() as u64;
        sum(segment, sum(self.addresses(frame), rest).into())
    }

    pub fn fill_ip_checksum(&self, frame: &mut [u8]) {
        if self.ipv4 {
            let field = self.header.start + IPV4_CHECKSUM;
            put(frame, field, 0);
            put(frame, field, !sum(&frame[self.header.clone()], 0));
        }
    }

    pub fn fill_transport_checksum(&self, frame: &mut [u8]) {
        if let Some(transport) = self.transport {
            put(frame, transport.checksum, 0);
            // To UDP, 0 means that there is no checksum.
            let checksum = Some(!self.transport_sum(transport, frame)).filter(|&sum| sum != 0);
            put(frame, transport.checksum, checksum.unwrap_or(0xffff));
        }
    }

    pub fn checksums_hold(&self, frame: &[u8]) -> bool {
        let holds = |transport| self.transport_sum(transport, frame) == 0xffff;
        self.transport.is_some_and(holds) && self.ip_checksum_holds(frame)
    }

    pub fn ip_checksum_holds(&self, frame: &[u8]) -> bool {
        !self.ipv4 || sum(&frame[self.header.clone()], 0) == 0xffff
    }

    /// Gives the headers of segment `number` their lengths and their id.
    fn fit_segment(&self, frame: &mut [u8], number: usize) {
        let (field, from) = self.length_field();
        put(frame, field, (frame.len() - from) as u16);
        let id = self.header.start + IPV4_ID;
        if let Some(first) = get(frame, id).filter(|_| self.ipv4) {
            put(frame, id, first.wrapping_add(number as u16));
        }
        if let Some(udp) = self.transport.filter(|transport| transport.protocol == UDP) {
            put(
                frame,
                udp.start + UDP_LENGTH,
                (frame.len() - udp.start) as u16,
            );
        }
    }
}

/// Cuts `data` into frames that each start with `headers`, whose `layers` go from the outermost to
/// one with TCP. Their checksums are still to fill.
pub fn segment(headers: &[u8], layers: &[Layer], data: &[u8], mss: usize) -> Option<Vec<Vec<u8>>> {
    let innermost = layers.last().filter(|layer| layer.end() <= headers.len())?;
    let tcp = innermost
        .transport
        .filter(|transport| transport.protocol == TCP)?;
    let (sequence, flags) = (tcp.start + TCP_SEQUENCE, tcp.start + TCP_FLAGS);
    let first = u32::from_be_bytes(*headers[sequence..].first_chunk()?);
    let count = data.len().div_ceil(mss);
    let frames = data.chunks(mss).enumerate().map(|(i, chunk)| {
        let mut frame = [headers, chunk].concat();
        for layer in layers {
            layer.fit_segment(&mut frame, i);
        }
        frame[sequence..sequence + 4]
            .copy_from_slice(&first.wrapping_add((i * mss) as u32).to_be_bytes());
        if i > 0 {
            frame[flags] &= !TCP_CWR;
        }
        if i + 1 < count {
            frame[flags] &= !TCP_FIN_AND_PUSH;
        }
        frame
    });
    Some(frames.collect())
}
