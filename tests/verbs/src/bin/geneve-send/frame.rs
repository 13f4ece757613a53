// SPDX-License-Identifier: GPL-2.0

//! The frames to send. Every checksum in them is 0, and the addresses are those for documentation.

use std::net::Ipv6Addr;

const ETHERNET: usize = 14;
pub const ETHERNET_WITH_VLAN: usize = ETHERNET + 4;
const IPV4: usize = 20;
const UDP: usize = 8;
const GENEVE: usize = 8;
const TCP: usize = 20;

/// Where the headers start in a tunnel's frame.
pub const OUTER_IP: usize = ETHERNET;
pub const OUTER_UDP: usize = OUTER_IP + IPV4;
const INNER_ETHERNET: usize = OUTER_UDP + UDP + GENEVE;
pub const INNER_IP: usize = INNER_ETHERNET + ETHERNET;

const PROTOCOL_TCP: u8 = 6;
const PROTOCOL_UDP: u8 = 17;
const HOP_LIMIT: u8 = 64;
const SOURCE_PORT: u16 = 49152;

pub struct Frame {
    pub bytes: Vec<u8>,
    /// The IP header before TCP's is IPv6.
    pub ipv6: bool,
    /// Where the TCP header starts, and where its data does.
    pub tcp: usize,
    pub data: usize,
}

fn words(words: &[u16]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

/// A frame from host 1 to host 2.
fn ethernet(ether_type: u16, payload: &[u8]) -> Vec<u8> {
    let [from, to] = [1, 2].map(|host| [0x00, 0x00, 0x5e, 0x00, 0x53, host]);
    [&to[..], &from, &ether_type.to_be_bytes(), payload].concat()
}

fn over_ipv4([a, b, c]: [u8; 3], protocol: u8, payload: &[u8]) -> Vec<u8> {
    let (version_and_size, id, dont_fragment) = (0x4500, 1, 0x4000);
    let length = (IPV4 + payload.len()) as u16;
    let start = words(&[version_and_size, length, id, dont_fragment]);
    let rest = [HOP_LIMIT, protocol, 0, 0, a, b, c, 1, a, b, c, 2];
    ethernet(0x0800, &[&start[..], &rest, payload].concat())
}

fn over_ipv6(protocol: u8, payload: &[u8]) -> Vec<u8> {
    let (version, flow) = (0x6000, 0);
    let start = words(&[version, flow, payload.len() as u16]);
    let [from, to] = [1, 2].map(|host| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host).octets());
    let packet = [&start[..], &[protocol, HOP_LIMIT], &from, &to, payload];
    ethernet(0x86dd, &packet.concat())
}

impl Frame {
    /// A TCP segment for the discard port, with `length` bytes of data.
    pub fn tcp(ipv6: bool, sequence: u32, length: usize) -> Self {
        let (port, acknowledged, size_push_ack, window) = (9, 1u32, 0x5018, 0xffff);
        let mut segment = words(&[SOURCE_PORT, port]);
        segment.extend([sequence, acknowledged].map(u32::to_be_bytes).concat());
        segment.extend(words(&[size_push_ack, window, 0, 0]));
        segment.extend((b'a'..=b'z').cycle().take(length));
        let bytes = match ipv6 {
            true => over_ipv6(PROTOCOL_TCP, &segment),
            false => over_ipv4([198, 51, 100], PROTOCOL_TCP, &segment),
        };
        let data = bytes.len() - length;
        Self {
            bytes,
            ipv6,
            tcp: data - TCP,
            data,
        }
    }

    /// The same frame in a Geneve tunnel over IPv4.
    pub fn inside_geneve(&self) -> Self {
        let (port, length) = (6081, (UDP + GENEVE + self.bytes.len()) as u16);
        let (carries_ethernet, vni) = (0x6558, 1);
        let udp = words(&[SOURCE_PORT, port, length, 0]);
        let geneve = words(&[0, carries_ethernet, 0, vni << 8]);
        let datagram = [&udp[..], &geneve, &self.bytes].concat();
        Self {
            bytes: over_ipv4([192, 0, 2], PROTOCOL_UDP, &datagram),
            ipv6: self.ipv6,
            tcp: INNER_ETHERNET + self.tcp,
            data: INNER_ETHERNET + self.data,
        }
    }
}
