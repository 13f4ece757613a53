// SPDX-License-Identifier: GPL-2.0

//! IP checksums and TCP segmentation, on IPoIB datagrams.

use crate::{
    frame::word as get,
    ip::{self, Layer, TCP},
};
use prm::packet::EtherType;

/// The IPoIB header, which holds the EtherType.
const IP: usize = 4;

/// The headers of a whole TCP or UDP datagram.
fn parse(frame: &[u8]) -> Option<Layer> {
    Layer::parse(frame, IP, EtherType(get(frame, 0)?)).filter(|layer| layer.transport.is_some())
}

pub fn fill_checksums(frame: &mut [u8]) {
    if let Some(layer) = parse(frame) {
        layer.fill_ip_checksum(frame);
        layer.fill_transport_checksum(frame);
    }
}

pub fn checksums_hold(frame: &[u8]) -> bool {
    parse(frame).is_some_and(|layer| layer.checksums_hold(frame))
}

/// Cuts TCP `data` into frames that each start with `headers`. Their checksums are still to fill.
pub fn segment(headers: &[u8], data: &[u8], mss: usize) -> Option<Vec<Vec<u8>>> {
    let layer = parse(headers).filter(|layer| layer.protocol() == Some(TCP))?;
    ip::segment(headers, &[layer], data, mss)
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
