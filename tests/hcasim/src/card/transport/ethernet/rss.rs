// SPDX-License-Identifier: GPL-2.0

//! Owns the hashes by which an RSS QP spreads frames.

use crate::ip::{Layer, TCP, UDP};
use prm::connectx::{RssContext, RSS_KEY_SIZE};

/// Each bit of `input` that is set adds the 32 bits of `key` that start at its place.
fn toeplitz<'a>(key: &[u8; RSS_KEY_SIZE], input: impl Iterator<Item = &'a u8>) -> u32 {
    let mut hash = 0;
    for (byte, window) in input.zip(key.windows(5)) {
        let window = window.iter().fold(0, |all, &b| (all << 8) | u64::from(b));
        for bit in (0..8).filter(|bit| byte & (0x80 >> bit) != 0) {
            hash ^= (window >> (8 - bit)) as u32;
        }
    }
    hash
}

/// The bytes are folded into one, so that every bit can choose the ring. It fills the word.
fn xor<'a>(input: impl Iterator<Item = &'a u8>) -> u32 {
    u32::from_be_bytes([input.fold(0, |hash, byte| hash ^ byte); 4])
}

/// The QP for a frame, and the frame's hash.
pub fn spread(rss: &RssContext, frame: &[u8], layer: Option<&Layer>) -> (u32, u32) {
    let Some(layer) = layer else {
        return (rss.default_qpn, 0);
    };
    let (by_addresses, by_tcp, by_udp) = match layer.is_ipv4() {
        true => (rss.ipv4, rss.tcp_ipv4, rss.udp_ipv4),
        false => (rss.ipv6, rss.tcp_ipv6, rss.udp_ipv6),
    };
    let (base, ports) = match layer.protocol() {
        Some(TCP) if by_tcp => (rss.base_qpn, layer.ports(frame)),
        Some(UDP) if by_udp => (rss.udp_base_qpn, layer.ports(frame)),
        _ if by_addresses => (rss.base_qpn, &[][..]),
        _ => return (rss.default_qpn, 0),
    };
    let input = layer.addresses(frame).iter().chain(ports);
    let hash = match rss.toeplitz {
        true => toeplitz(&rss.key, input),
        false => xor(input),
    };
    (base + hash % (1 << rss.log_qps), hash)
}
