// SPDX-License-Identifier: GPL-2.0

//! The performance management agent.

use crate::packet::Packet;
use prm::{
    mad::{
        ClassPortInfo, MadHeader, MadStatus, Method, PerformanceAttribute, PortCounters,
        PortCountersExtended, EXTENDED_COUNTERS, MAD_SIZE, PMA_DATA,
    },
    mlx5::VportCounters,
    Layout,
};

/// About a second.
const RESPONSE_TIME: u8 = 18;
/// In the capability mask: PortXmitWait counts.
const TRANSMIT_WAIT: u16 = 1 << 12;

/// What a port has counted. The two attributes are cleared apart, so each has its own traffic.
#[derive(Default)]
pub struct Counters {
    pub symbol_errors: u64,
    pub link_downs: u64,
    pub receive_errors: u64,
    pub relay_errors: u64,
    pub transmit_discards: u64,
    pub receive_constraint_errors: u64,
    pub vl15_dropped: u64,
    pub transmit_wait: u64,
    /// Words sent and received, then packets sent and received.
    basic: [u64; 4],
    /// The same, then unicast packets sent and received, then multicast ones.
    extended: [u64; 8],
    /// The multicast packets' share of the words in `extended`.
    multicast_words: [u64; 2],
}

impl Counters {
    pub fn sent(&mut self, packet: &Packet) {
        self.count(packet, 0);
    }

    pub fn received(&mut self, packet: &Packet) {
        self.count(packet, 1);
    }

    fn count(&mut self, packet: &Packet, direction: usize) {
        for counters in [&mut self.basic[..], &mut self.extended[..]] {
            counters[direction] += u64::from(packet.lrh.words);
            counters[2 + direction] += 1;
        }
        self.extended[if packet.is_multicast() { 6 } else { 4 } + direction] += 1;
        if packet.is_multicast() {
            self.multicast_words[direction] += u64::from(packet.lrh.words);
        }
    }

    /// The traffic of PortCountersExtended, as an mlx5 card's QUERY_VPORT_COUNTER divides it.
    pub fn vport(&self) -> VportCounters {
        let (all, multicast) = (self.extended, self.multicast_words);
        VportCounters {
            unicast_transmit_bytes: 4 * (all[0] - multicast[0]),
            unicast_receive_bytes: 4 * (all[1] - multicast[1]),
            multicast_transmit_bytes: 4 * multicast[0],
            multicast_receive_bytes: 4 * multicast[1],
            unicast_transmit_packets: all[4],
            unicast_receive_packets: all[5],
            multicast_transmit_packets: all[6],
            multicast_receive_packets: all[7],
        }
    }

    /// The errors and the packets of PortCounters, by `perfquery`'s names. These do not stick.
    pub fn by_name(&self) -> [(&'static str, u64); 8] {
        [
            ("SymbolErrorCounter", self.symbol_errors),
            ("LinkDownedCounter", self.link_downs),
            ("PortRcvErrors", self.receive_errors),
            ("PortRcvSwitchRelayErrors", self.relay_errors),
            ("PortXmitDiscards", self.transmit_discards),
            ("PortXmitWait", self.transmit_wait),
            ("PortXmitPkts", self.basic[2]),
            ("PortRcvPkts", self.basic[3]),
        ]
    }

    fn basic(&mut self, request: PortCounters, clear: u32) -> PortCounters {
        let errors = [
            (0, &mut self.symbol_errors),
            (2, &mut self.link_downs),
            (3, &mut self.receive_errors),
            (5, &mut self.relay_errors),
            (6, &mut self.transmit_discards),
            (8, &mut self.receive_constraint_errors),
            (11, &mut self.vl15_dropped),
            (16, &mut self.transmit_wait),
        ];
        clear_selected(errors.into_iter().chain((12..).zip(&mut self.basic)), clear);
        let [transmit_words, receive_words, transmit_packets, receive_packets] =
            self.basic.map(|count| count.try_into().unwrap_or(u32::MAX));
        PortCounters {
            port: request.port,
            select: request.select,
            symbol_errors: self.symbol_errors.try_into().unwrap_or(u16::MAX),
            receive_errors: self.receive_errors.try_into().unwrap_or(u16::MAX),
            transmit_wait: self.transmit_wait.try_into().unwrap_or(u32::MAX),
            link_downs: self.link_downs.try_into().unwrap_or(u8::MAX),
            switch_relay_errors: self.relay_errors.try_into().unwrap_or(u16::MAX),
            transmit_discards: self.transmit_discards.try_into().unwrap_or(u16::MAX),
            receive_constraint_errors: self.receive_constraint_errors.try_into().unwrap_or(u8::MAX),
            vl15_dropped: self.vl15_dropped.try_into().unwrap_or(u16::MAX),
            transmit_words,
            receive_words,
            transmit_packets,
            receive_packets,
            ..Default::default()
        }
    }

    fn extended(&mut self, request: PortCounters, clear: u32) -> PortCountersExtended {
        clear_selected((0..).zip(&mut self.extended), clear);
        clear_selected((0..).zip(&mut self.multicast_words), clear);
        let counts = self.extended;
        PortCountersExtended {
            port: request.port,
            select: request.select,
            transmit_words: counts[0],
            receive_words: counts[1],
            transmit_packets: counts[2],
            receive_packets: counts[3],
            unicast_transmit_packets: counts[4],
            unicast_receive_packets: counts[5],
            multicast_transmit_packets: counts[6],
            multicast_receive_packets: counts[7],
        }
    }
}

fn clear_selected<'a>(counters: impl Iterator<Item = (u32, &'a mut u64)>, select: u32) {
    counters
        .filter(|(bit, _)| (select >> bit) & 1 != 0)
        .for_each(|(_, counter)| *counter = 0);
}

/// A node's agent.
#[derive(Clone, Copy)]
pub struct Performance {
    pub capability_mask: u16,
    pub capability_mask2: u32,
}

impl Performance {
    /// That of a switch or a passive host.
    pub const PLAIN: Self = Self {
        capability_mask: EXTENDED_COUNTERS | TRANSMIT_WAIT,
        capability_mask2: 0,
    };

    /// Answers a request. `counters` finds those of the port that it names.
    pub fn answer<'a>(
        self,
        request: &[u8],
        counters: impl FnOnce(u8) -> Option<&'a mut Counters>,
    ) -> Option<[u8; MAD_SIZE]> {
        let header = MadHeader::decode(request);
        if ![Method::GET, Method::SET].contains(&header.method) {
            return None;
        }
        let mut reply = [0; MAD_SIZE];
        let data = &mut reply[PMA_DATA..];
        // Both counter attributes start alike.
        let wanted = PortCounters::decode(request.get(PMA_DATA..)?);
        let clear = if header.method == Method::SET {
            (u32::from(wanted.select2) << 16) | u32::from(wanted.select)
        } else {
            0
        };
        let result = match (
            PerformanceAttribute(header.attribute),
            counters(wanted.port),
        ) {
            _ if (header.base_version, header.class_version) != (1, 1) => {
                Err(MadStatus::BAD_VERSION)
            }
            (PerformanceAttribute::CLASS_PORT_INFO, _) if header.method == Method::GET => {
                let info = ClassPortInfo {
                    base_version: 1,
                    class_version: 1,
                    capability_mask: self.capability_mask,
                    capability_mask2: self.capability_mask2,
                    response_time: RESPONSE_TIME,
                    ..Default::default()
                };
                info.encode_into(data);
                Ok(())
            }
            (PerformanceAttribute::PORT_COUNTERS, counters) => counters
                .map(|counters| counters.basic(wanted, clear).encode_into(data))
                .ok_or(MadStatus::BAD_VALUE),
            (PerformanceAttribute::PORT_COUNTERS_EXTENDED, counters) => counters
                .map(|counters| counters.extended(wanted, clear).encode_into(data))
                .ok_or(MadStatus::BAD_VALUE),
            _ => Err(MadStatus::BAD_ATTRIBUTE),
        };
        let status = result.err().unwrap_or(MadStatus::OK);
        MadHeader {
            method: Method::GET_RESPONSE,
            status,
            ..header
        }
        .encode_into(&mut reply);
        Some(reply)
    }
}
