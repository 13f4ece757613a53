// SPDX-License-Identifier: GPL-2.0

//! RoCE: packets in Ethernet frames, after a GRH in v1, and after IP and UDP headers in v2.

use super::{Packet, FIRST_MULTICAST_LID};
use crate::{
    frame::{self, Header},
    ip,
};
use prm::{
    packet::{
        Bth, EtherType, Grh, Ipv4Header, Lrh, UdpHeader, GRH_NEXT_BTH, GRH_VERSION, ICRC_SIZE,
        IP_PROTOCOL_UDP,
    },
    Layout,
};
use std::{net::Ipv4Addr, net::Ipv6Addr, ops::Range};

const IPV4_VERSION: u8 = 4;
const IPV4_WORDS: u8 = (Ipv4Header::SIZE / 4) as u8;
/// The byte of the BTH that the ICRC leaves out.
const BTH_VARIANT: usize = 4;

/// What a RoCE packet has in place of the LRH. Its GRH has the addresses, in either version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Roce {
    pub link: Header,
    /// v2: the UDP source port and destination port.
    pub ports: Option<(u16, u16)>,
    /// The header of a packet that has arrived over IPv4.
    pub ipv4: Option<Ipv4Header>,
    /// The bytes of the frame that a packet has arrived in.
    pub frame_len: usize,
    /// The counter set of the QP that sends it.
    pub counter_set: u8,
}

/// Where the parts of a RoCE packet lie in its frame.
pub struct Parts {
    /// The GRH, or the IP header.
    network: Range<usize>,
    /// From the BTH through the ICRC.
    transport: Range<usize>,
    /// v2: the UDP header.
    pub udp: Option<UdpHeader>,
}

impl Parts {
    /// Finds them, if the frame is RoCE v1 or carries UDP, and has all that its lengths say.
    pub fn find(frame: &[u8]) -> Option<Self> {
        let (kind, start) = frame::payload(frame)?;
        let rest = frame.get(start..)?;
        let (header, len) = match kind {
            EtherType::IPV4 => {
                let ip = Ipv4Header::decode(rest);
                let whole = !ip.more_fragments && ip.fragment_offset == 0;
                (whole && (ip.words, ip.protocol) == (IPV4_WORDS, IP_PROTOCOL_UDP))
                    .then_some((Ipv4Header::SIZE, ip.length.into()))?
            }
            EtherType::IPV6 | EtherType::ROCE => {
                let grh = Grh::decode(rest);
                let next = match kind {
                    EtherType::ROCE => GRH_NEXT_BTH,
                    _ => IP_PROTOCOL_UDP,
                };
                (grh.next_header == next)
                    .then_some((Grh::SIZE, Grh::SIZE + usize::from(grh.payload_length)))?
            }
            _ => return None,
        };
        let after = rest.get(header..len)?;
        let udp = (kind != EtherType::ROCE).then(|| UdpHeader::decode(after));
        let bth = start + header + udp.map_or(0, |_| UdpHeader::SIZE);
        (bth + Bth::SIZE + ICRC_SIZE <= start + len).then_some(Self {
            network: start..start + header,
            transport: bth..start + len,
            udp,
        })
    }

    fn ipv4(&self, frame: &[u8]) -> Option<Ipv4Header> {
        let header = &frame[self.network.clone()];
        (header.len() == Ipv4Header::SIZE).then(|| Ipv4Header::decode(header))
    }

    /// The frame's GRH, or one that says what its IPv4 header does.
    pub fn grh(&self, frame: &[u8]) -> Grh {
        let gid = |address| Ipv4Addr::from(address).to_ipv6_mapped().octets();
        match self.ipv4(frame) {
            None => Grh::decode(&frame[self.network.clone()]),
            Some(ip) => Grh {
                traffic_class: ip.tos,
                hop_limit: ip.ttl,
                sgid: gid(ip.source),
                dgid: gid(ip.destination),
                ..Default::default()
            },
        }
    }

    /// The ICRC takes as ones an LRH, and whatever a router may change.
    fn icrc(&self, frame: &[u8]) -> [u8; ICRC_SIZE] {
        let mut crc = crc32fast::Hasher::new();
        crc.update(&[!0; Lrh::SIZE]);
        match self.ipv4(frame) {
            Some(ip) => {
                let mut bytes = [0; Ipv4Header::SIZE];
                bytes.copy_from_slice(&frame[self.network.clone()]);
                let invariant = Ipv4Header {
                    tos: !0,
                    ttl: !0,
                    checksum: !0,
                    ..ip
                };
                invariant.encode_into(&mut bytes);
                crc.update(&bytes);
            }
            None => crc.update(&super::invariant(self.grh(frame)).encode()),
        }
        if let Some(udp) = self.udp {
            let checksum = !0;
            crc.update(&UdpHeader { checksum, ..udp }.encode());
        }
        let covered = &frame[self.transport.start..self.transport.end - ICRC_SIZE];
        crc.update(&covered[..BTH_VARIANT]);
        crc.update(&[!0]);
        crc.update(&covered[BTH_VARIANT + 1..]);
        crc.finalize().to_le_bytes()
    }

    fn icrc_place(&self) -> Range<usize> {
        self.transport.end - ICRC_SIZE..self.transport.end
    }

    pub fn fill_icrc(&self, frame: &mut [u8]) {
        let icrc = self.icrc(frame);
        frame[self.icrc_place()].copy_from_slice(&icrc);
    }

    pub fn icrc_holds(&self, frame: &[u8]) -> bool {
        frame[self.icrc_place()] == self.icrc(frame)
    }

    /// The packet in the frame that these are the parts of.
    pub fn packet(&self, frame: &[u8]) -> Option<Packet> {
        let link = Header::of(frame);
        let mut packet = Packet::parse_transport(&frame[self.transport.clone()])?;
        packet.grh = Some(self.grh(frame));
        packet.roce = Some(Roce {
            link,
            ports: self.udp.map(|udp| (udp.source, udp.destination)),
            ipv4: self.ipv4(frame),
            frame_len: frame.len(),
            counter_set: 0,
        });
        if link.is_multicast() {
            packet.lrh.dlid = FIRST_MULTICAST_LID;
        }
        Some(packet)
    }
}

impl Packet {
    /// The frame of a RoCE packet that has been sealed, with its ICRC.
    pub fn to_frame(&self) -> Option<Vec<u8>> {
        let (roce, grh) = (self.roce?, self.grh?);
        let transport = usize::from(grh.payload_length);
        let start = |kind| {
            let room = Grh::SIZE + UdpHeader::SIZE + transport;
            roce.link.start_frame(kind, room)
        };
        let length = (UdpHeader::SIZE + transport) as u16;
        let ipv4 = |gid| Some(Ipv6Addr::from(gid).to_ipv4_mapped()?.octets());
        let mut frame;
        match (roce.ports, ipv4(grh.sgid)) {
            (None, _) => {
                frame = start(EtherType::ROCE);
                frame.extend(grh.encode());
            }
            (Some(_), Some(source)) => {
                let mut header = Ipv4Header {
                    version: IPV4_VERSION,
                    words: IPV4_WORDS,
                    tos: grh.traffic_class,
                    length: Ipv4Header::SIZE as u16 + length,
                    dont_fragment: true,
                    ttl: grh.hop_limit,
                    protocol: IP_PROTOCOL_UDP,
                    source,
                    destination: ipv4(grh.dgid)?,
                    ..Default::default()
                };
                header.checksum = !ip::sum(&header.encode(), 0);
                frame = start(EtherType::IPV4);
                frame.extend(header.encode());
            }
            (Some(_), None) => {
                let header = Grh {
                    version: GRH_VERSION,
                    payload_length: length,
                    next_header: IP_PROTOCOL_UDP,
                    ..grh
                };
                frame = start(EtherType::IPV6);
                frame.extend(header.encode());
            }
        }
        if let Some((source, destination)) = roce.ports {
            let header = UdpHeader {
                source,
                destination,
                length,
                checksum: 0,
            };
            frame.extend(header.encode());
        }
        self.write_transport(&mut frame);
        frame.extend([0; ICRC_SIZE]);
        Parts::find(&frame)?.fill_icrc(&mut frame);
        Some(frame)
    }

    /// What precedes a datagram in its receive buffer: the GRH or IPv6 header, or an IPv4 header at
    /// the end of as many bytes.
    pub fn network_header(&self) -> Option<[u8; Grh::SIZE]> {
        let Some(ipv4) = self.roce.and_then(|roce| roce.ipv4) else {
            return self.grh.map(|grh| grh.encode());
        };
        let mut bytes = [0; Grh::SIZE];
        ipv4.encode_into(&mut bytes[Grh::SIZE - Ipv4Header::SIZE..]);
        Some(bytes)
    }
}
