// SPDX-License-Identifier: GPL-2.0

//! IP checksums and TCP segmentation, on IPoIB datagrams.

use std::ops::Range;

/// The IPoIB header, which holds the EtherType.
const IP: usize = 4;
const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const IPV6_HEADER: usize = 40;
const TCP: u8 = 6;
const UDP: u8 = 17;
const TCP_HEADER: usize = 20;
const TCP_FIN_AND_PUSH: u8 = 0x09;
const TCP_CWR: u8 = 0x80;

fn get(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn put(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// The ones' complement sum of `bytes`, on top of `start`.
fn sum(bytes: &[u8], start: u64) -> u16 {
    let words = bytes
        .chunks(2)
        .map(|pair| (u64::from(pair[0]) << 8) | u64::from(*pair.get(1).unwrap_or(&0)));
    let mut total = start + words.sum::<u64>();
    while total > 0xffff {
        total = (total & 0xffff) + (total >> 16);
    }
    total as u16
}

/// Where things are in a whole TCP or UDP datagram.
struct Shape {
    ipv4: bool,
    protocol: u8,
    addresses: Range<usize>,
    transport: usize,
    checksum: usize,
}

impl Shape {
    fn of(frame: &[u8]) -> Option<Self> {
        let ipv4 = get(frame, 0)? == IPV4;
        let (protocol, addresses, transport) = match get(frame, 0)? {
            // A fragment has only part of the data that the checksum covers.
            IPV4 if get(frame, IP + 6)? & 0x3fff == 0 => (
                *frame.get(IP + 9)?,
                IP + 12..IP + 20,
                IP + 4 * usize::from(frame[IP] & 0xf),
            ),
            IPV6 => (
                *frame.get(IP + 6)?,
                IP + 8..IP + IPV6_HEADER,
                IP + IPV6_HEADER,
            ),
            _ => return None,
        };
        let checksum = match protocol {
            TCP => transport + 16,
            UDP => transport + 6,
            _ => return None,
        };
        (addresses.end <= transport && checksum + 2 <= frame.len()).then_some(Self {
            ipv4,
            protocol,
            addresses,
            transport,
            checksum,
        })
    }

    fn transport_sum(&self, frame: &[u8]) -> u16 {
        let segment = &frame[self.transport..];
        let pseudo_header = sum(
            &frame[self.addresses.clone()],
            u64::from(self.protocol) + segment.len() as u64,
        );
        sum(segment, pseudo_header.into())
    }
}

pub fn fill_checksums(frame: &mut [u8]) {
    let Some(shape) = Shape::of(frame) else {
        return;
    };
    if shape.ipv4 {
        put(frame, IP + 10, 0);
        put(frame, IP + 10, !sum(&frame[IP..shape.transport], 0));
    }
    put(frame, shape.checksum, 0);
    // To UDP, 0 means that there is no checksum.
    let checksum = Some(!shape.transport_sum(frame)).filter(|&checksum| checksum != 0);
    put(frame, shape.checksum, checksum.unwrap_or(0xffff));
}

pub fn checksums_hold(frame: &[u8]) -> bool {
    Shape::of(frame).is_some_and(|shape| {
        shape.transport_sum(frame) == 0xffff
            && (!shape.ipv4 || sum(&frame[IP..shape.transport], 0) == 0xffff)
    })
}

/// Cuts TCP `data` into frames that each start with `headers`. Their checksums are still to fill.
pub fn segment(headers: &[u8], data: &[u8], mss: usize) -> Option<Vec<Vec<u8>>> {
    let shape = Shape::of(headers)
        .filter(|shape| shape.protocol == TCP && shape.transport + TCP_HEADER <= headers.len())?;
    let (sequence, flags) = (shape.transport + 4, shape.transport + 13);
    let first = u32::from_be_bytes(*headers[sequence..].first_chunk()?);
    let id = get(headers, IP + 4)?;
    let count = data.len().div_ceil(mss);
    let frames = data.chunks(mss).enumerate().map(|(i, chunk)| {
        let mut frame = [headers, chunk].concat();
        let len = frame.len() - IP;
        if shape.ipv4 {
            put(&mut frame, IP + 2, len as u16);
            put(&mut frame, IP + 4, id.wrapping_add(i as u16));
        } else {
            put(&mut frame, IP + 4, (len - IPV6_HEADER) as u16);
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

#[cfg(test)]
mod tests {
    use super::*;

    /// IPoIB, IPv4 and TCP headers: id 0x1c46, sequence number 0xffffffff, with FIN, PSH and ACK.
    const HEADERS: &[u8] = b"\x08\0\0\0\
        \x45\0\0\0\x1c\x46\x40\0\x40\x06\0\0\xac\x10\x0a\x63\xac\x10\x0a\x0c\
        \0\x01\0\x02\xff\xff\xff\xff\0\0\0\0\x50\x19\0\0\0\0\0\0";

    #[test]
    fn segments_carry_on_from_each_other() {
        let mut frames = segment(HEADERS, &[7; 25], 20).unwrap();
        frames.iter_mut().for_each(|frame| fill_checksums(frame));
        // The length, the id, the low half of the sequence number, and the flags.
        let fields = |frame: &[u8]| [6, 8, 30, 36].map(|at| get(frame, at).unwrap());
        assert_eq!(fields(&frames[0]), [60, 0x1c46, 0xffff, 0x5010]);
        assert_eq!(fields(&frames[1]), [45, 0x1c47, 19, 0x5019]);
        assert_eq!(get(&frames[0], 14), Some(0xb1e6));
        assert!(frames.iter().all(|frame| checksums_hold(frame)));
        frames[1][48] ^= 1;
        assert!(!checksums_hold(&frames[1]));
    }

    #[test]
    fn a_frame_that_is_cut_short_is_left_alone() {
        for len in 0..HEADERS.len() {
            assert_eq!(segment(&HEADERS[..len], &[0], 1), None);
            assert!(!checksums_hold(&HEADERS[..len]));
        }
    }
}
