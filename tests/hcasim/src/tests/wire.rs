// SPDX-License-Identifier: GPL-2.0

//! Packets as bytes, guest memory, and the control protocol.

use super::{
    host::Host,
    queues::{pair, RC},
    seeded,
};
use crate::{
    control::answer,
    fabric::Options,
    memory::{Denied, Memory},
    packet::Packet,
};
use prm::wqe::SendOpcode;
use proptest::prelude::*;
use std::sync::Arc;
use vm_memory::MmapRegion;

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn a_packet_survives_the_wire(bytes in proptest::collection::vec(any::<u8>(), 0..160)) {
        if let Some(mut packet) = Packet::parse(&bytes) {
            packet.seal();
            let wire = packet.to_bytes();
            prop_assert_eq!(wire.len(), 4 * usize::from(packet.lrh.words));
            prop_assert_eq!(Packet::parse(&wire), Some(packet));
        }
    }

    /// Memory agrees with a table that has an entry for each byte.
    #[test]
    fn windows_can_overlap_and_be_cut(changes in proptest::collection::vec((any::<bool>(), 0..64u64, 0..32u64, 0..200u64), 1..12)) {
        let ram = Arc::new(MmapRegion::new(4096).unwrap());
        let mut memory = Memory::default();
        memory.map(0, 256, ram.clone(), 0, true);
        memory.write(0, &Vec::from_iter(0..=255)).unwrap();
        memory.unmap(0, u64::MAX);
        let mut expected = [Err(Denied); 96];
        for (map, address, len, offset) in changes {
            match map {
                true => memory.map(address, len, ram.clone(), offset, false),
                false => memory.unmap(address, len),
            }
            (0..len).for_each(|i| expected[(address + i) as usize] = map.then_some((offset + i) as u8).ok_or(Denied));
        }
        for (address, expected) in (0..).zip(expected) {
            let mut byte = [0];
            prop_assert_eq!(memory.read(address, &mut byte).map(|()| byte[0]), expected);
            prop_assert_eq!(memory.write(address, &byte), Err(Denied));
        }
    }
}

/// The RDMA write with which the InfiniBand specification explains the ICRC, and that ICRC.
const SPECIFIED: &str = "7012375c000e17d20a2024870087b1b3000dec2a01710a1c015d400238f27a050000000e\
    bb884d85fd5cfba4728bc0690ed400009625b75a";

#[test]
fn the_icrc_is_the_specifications() {
    let bytes = hex::decode(SPECIFIED).unwrap();
    assert_eq!(Packet::parse(&bytes).unwrap().to_bytes(), bytes);
}

#[test]
fn the_icrc_covers_every_bit_but_the_virtual_lane_and_a_reserved_byte() {
    let original = hex::decode(SPECIFIED).unwrap();
    let (end, mut tried) = (original.len() - 4, 0);
    for (at, bit) in (0..end).flat_map(|at| (0..8).map(move |bit| (at, bit))) {
        let mut bytes = original.clone();
        bytes[at] ^= 1 << bit;
        // A packet does not keep its reserved bits or its padding, and some bits change its form.
        let sent = Packet::parse(&bytes).map(|packet| packet.to_bytes());
        if let Some(sent) =
            sent.filter(|sent| sent.len() == bytes.len() && sent[..end] == bytes[..end])
        {
            let variant = (at == 0 && bit >= 4) || at == 12;
            assert_eq!(
                sent[end..] == original[end..],
                variant,
                "byte {at}, bit {bit}"
            );
            tried += 1;
        }
    }
    assert!(tried > 7 * end, "only {tried} bits were tried");
}

#[test]
fn control_requests_are_answered_or_refused() {
    let mut host = Host::open("sinai");
    let mut ask = |line: &str| answer(&mut host.fabric, line.as_bytes());
    let reply = ask(r#"{"id":4,"op":"stats"}"#);
    assert_eq!((reply.id, reply.stats[0].commands["RUN_FW"]), (4, 1));
    assert_eq!(
        ask(r#"{"op":"fault","card":0,"spec":"vanish"}"#).error,
        None
    );
    assert_eq!(
        ask(r#"{"op":"link","card":1,"port":1,"up":true}"#)
            .error
            .unwrap(),
        "there is no card 1: the cards are 0 to 0"
    );
    assert!(ask("hello").error.unwrap().starts_with("bad request"));
}

#[test]
fn a_capture_holds_each_packet_once() {
    let path = std::env::temp_dir().join(format!("hcasim-{}.pcap", std::process::id()));
    let options = Options {
        capture: Some(path.clone()),
        ..Options::default()
    };
    let (mut host, mut a, mut b) = pair("connectx3", RC, &options);
    let buffer = host.alloc(512);
    b.receive(&mut host, &b.entry(buffer, 512));
    a.send(&mut host, SendOpcode::SEND, &a.entry(buffer, 301));
    host.settle();
    let file = std::fs::read(&path).unwrap();
    std::fs::remove_file(path).unwrap();

    // After the file's header, each record has a pcap header, an ERF header, a packet and its VCRC.
    let (mut rest, mut packets) = (&file[24..], Vec::new());
    while !rest.is_empty() {
        let len = u32::from_le_bytes(rest[8..12].try_into().unwrap()) as usize;
        let packet = Packet::parse(&rest[32..16 + len - 2]).unwrap();
        packets.push((packet.lrh.slid, packet.bth.opcode, packet.payload.len()));
        rest = &rest[16 + len..];
    }
    assert_eq!(packets, [(1, 0x00, 256), (1, 0x02, 45), (2, 0x11, 0)]);
}
