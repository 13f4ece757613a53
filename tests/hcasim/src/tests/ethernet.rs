// SPDX-License-Identifier: GPL-2.0

//! Frames between the Ethernet ports of ConnectX cards.

mod nic;
mod ports;
mod roce;

use super::{
    host::{Host, OUTBOX},
    seeded,
};
use crate::{
    fabric::Options,
    frame::{self, Tag},
    ip::Layer,
    stats::Rule,
};
use nic::{mac, open, tcp_frame, Nic, BROADCAST, DEPTH, FRAME_SIZE};
use prm::{cmd::Opcode, connectx::*, packet::EtherType, Layout};
use proptest::prelude::*;
use std::time::Duration;

const B0: &str = "connectx3-en";
const A0: &str = "connectx2-en";
const GROUP: [u8; 6] = [1, 0, 0x5e, 0, 0, 1];

fn nics<const N: usize>(card: &str, options: &Options) -> (Host, [Nic; N]) {
    let mut host = open(card, N, options);
    let nics = std::array::from_fn(|card| Nic::plain(&mut host, card));
    (host, nics)
}

fn statistics(host: &mut Host, clear: bool) -> PortStatistics {
    let about = StatisticsModifier {
        port: 1,
        clear,
        flow_control: false,
    };
    let about = u32::from_be_bytes(about.encode());
    host.must(Opcode::DUMP_ETH_STATS, about, &[]);
    host.get(OUTBOX)
}

#[test]
fn a_frame_gets_its_checksums_and_the_receiver_judges_them() {
    for card in [A0, B0] {
        let (mut host, [mut a, mut b]) = nics(card, &Options::default());
        let frame = tcp_frame(mac(1), None, b"odd");
        a.send(&mut host, &frame);
        host.inject_frame(&frame);
        let [sent, raw] = &b.arrivals(&host)[..] else {
            panic!("{card}: two frames must arrive");
        };
        assert_eq!(sent.bytes.len(), 60, "it is padded");
        let checksums = [24, 50].map(|at| frame::word(&sent.bytes, at).unwrap());
        assert_eq!(checksums, [0x5d29, 0xec8d]);
        let verdict = |cqe: Cqe| (cqe.ipv4, cqe.tcp, cqe.ip_ok, cqe.checksum);
        assert_eq!(verdict(sent.cqe), (true, true, true, 0xffff));
        assert_eq!(verdict(raw.cqe), (true, true, false, 0));
        assert_eq!((a.completions(&host).len(), host.rules()), (1, vec![]));
    }
}

#[test]
fn lso_cuts_a_send_into_tagged_segments() {
    let (mut host, [mut a, mut b]) = nics(B0, &Options::default());
    let (headers, tag) = (tcp_frame(mac(1), None, &[]), 0x6007);
    let data = Vec::from_iter((0..2500u32).map(|i| (i % 251) as u8));
    let insertion = SendVlan {
        tag,
        insert: true,
        ..Default::default()
    };
    a.post(&mut host, Some((1000, &headers)), &data, |wqe| {
        insertion.encode_into(wqe)
    });
    let arrivals = b.arrivals(&host);
    let payloads = Vec::from_iter(arrivals.iter().map(|one| &one.bytes[headers.len()..]));
    assert_eq!(payloads, Vec::from_iter(data.chunks(1000)));
    for one in &arrivals {
        assert!(one.cqe.tagged && one.cqe.checksum == 0xffff);
        assert_eq!(CqeEthernet::decode(&one.cqe_bytes).tag, tag);
    }
    assert_eq!(statistics(&mut host, false).tx_frames.0[3], 3);
}

#[test]
fn a_ring_can_keep_the_tag_and_the_fcs() {
    let mut host = open(B0, 1, &Options::default());
    let options = QpContext {
        keep_vlan: true,
        keep_fcs: true,
        ..Default::default()
    };
    let mut nic = Nic::new(&mut host, 0, options, false);
    let frame = tcp_frame(mac(0), Some(Tag(5)), &[1; 30]);
    host.inject_frame(&frame);
    let one = nic.arrivals(&host).remove(0);
    assert!(one.cqe.tagged && one.bytes.starts_with(&frame));
    // The CRC of any frame with its FCS.
    assert_eq!(crc32fast::hash(&one.bytes), 0x2144_df1c);
}

#[test]
fn a_service_tag_is_stripped_unless_firmware_skips_it() {
    for skips in [false, true] {
        let (mut host, [mut nic]) = nics(B0, &Options::default());
        host.card().profile_mut().dev_cap.bmme_flags |= u32::from(skips) * bmme::SKIP_OUTER_VLAN;
        let inner = tcp_frame(mac(0), Some(Tag(5)), &[1; 30]);
        let mut frame = inner.clone();
        frame::insert_tag(&mut frame, EtherType::SERVICE_VLAN, Tag(6));
        host.inject_frame(&frame);
        let one = nic.arrivals(&host).remove(0);
        let found = (one.cqe.tagged, one.cqe.service_tagged, one.bytes);
        assert_eq!(found, (false, !skips, if skips { frame } else { inner }));
    }
}

#[test]
fn steering_and_filters_choose_the_frames() {
    for card in [A0, B0] {
        let (mut host, [mut nic]) = nics(card, &Options::default());
        let host = &mut host;
        if card == B0 {
            assert!(!nic.gets(host, GROUP, None));
            nic.steer(host, GROUP);
        }
        let all = [mac(0), BROADCAST, GROUP, mac(7)];
        let got = all.map(|dmac| nic.gets(host, dmac, None));
        assert_eq!(got, [true, true, true, false], "{card}");

        let (clear, mac) = (true, BROADCAST);
        let entry = u64::from_be_bytes(MulticastFilterEntry { clear, mac }.encode());
        host.immediate(Opcode::SET_MCAST_FLTR, MulticastFilter::ADD.0, 1, entry);
        host.immediate(Opcode::SET_MCAST_FLTR, MulticastFilter::ENABLE.0, 1, 0);
        let got = all.map(|dmac| nic.gets(host, dmac, None));
        assert_eq!(got, [true, true, false, false], "{card}");

        // VLAN 33 is bit 1 of the last word but one.
        let mut filter = [0; VLAN_FILTER_SIZE];
        filter[504..508].copy_from_slice(&2u32.to_be_bytes());
        host.must(Opcode::SET_VLAN_FLTR, 1, &filter);
        let got = [0, 33, 34].map(|vlan| nic.gets(host, all[0], Some(Tag::new(1, vlan))));
        assert_eq!(got, [true, true, false], "{card}");

        nic.be_promiscuous(host);
        assert!(nic.gets(host, all[3], Some(Tag(34))), "{card}");
        assert_eq!(host.rules(), []);
    }
}

/// The key and the hashes are those of Microsoft's description of RSS.
#[test]
fn rss_hashes_what_it_is_told_to() {
    let key = "6d5a56da255b0ec24167253d43a38fb0d0ca2bcbae7b30b477cb2da38030f20c6a42b73bbeac01fa";
    let by_addresses = RssContext {
        toeplitz: true,
        ipv4: true,
        key: hex::decode(key).unwrap().try_into().unwrap(),
        ..Default::default()
    };
    let by_ports = RssContext {
        tcp_ipv4: true,
        ..by_addresses
    };
    let (mut host, [mut nic]) = nics(B0, &Options::default());
    let mut flows = |rss| {
        nic.spread(&mut host, rss);
        Vec::from_iter((0..4).map(|flow| {
            let mut frame = tcp_frame(mac(0), None, &[0; 8]);
            frame[35] ^= flow;
            host.inject_frame(&frame);
            let one = nic.arrivals(&host).remove(0);
            assert_eq!(one.ring as u32, one.cqe.immediate & 1);
            one.cqe.immediate
        }))
    };
    assert_eq!(flows(by_addresses), [0x323e_8fc2; 4]);
    let hashes = flows(by_ports);
    assert!(hashes[0] == 0x51cc_c178 && hashes[1] != hashes[0]);
    let toeplitz = false;
    let hashes = flows(RssContext {
        toeplitz,
        ..by_ports
    });
    assert_eq!((hashes[0] ^ hashes[1]) & 1, 1);
}

#[test]
fn the_switch_learns_and_forgets() {
    let (mut host, [mut a, mut b, mut c]) = nics(B0, &Options::default());
    c.be_promiscuous(&mut host);
    let (to_b, mut to_a) = (tcp_frame(mac(1), None, &[]), tcp_frame(mac(0), None, &[]));
    to_a[6..12].copy_from_slice(&mac(1));
    let mut send = |host: &mut Host, from_a: bool, frame: &[u8]| {
        if from_a { &mut a } else { &mut b }.send(host, frame);
        [&mut a, &mut b, &mut c].map(|nic| nic.arrivals(host).len())
    };
    assert_eq!(send(&mut host, true, &to_b), [0, 1, 1]);
    assert_eq!(send(&mut host, false, &to_a), [1, 0, 0]);
    assert_eq!(send(&mut host, true, &to_b), [0, 1, 0]);
    let mut tagged = to_b.clone();
    frame::insert_tag(&mut tagged, EtherType::VLAN, Tag(9));
    assert_eq!(send(&mut host, true, &tagged), [0, 1, 1]);
    host.fabric.set_cable(1, 1, false).unwrap();
    assert_eq!(send(&mut host, true, &to_b), [0, 0, 1]);
}

#[test]
fn frames_are_lost_and_delayed_as_packets_are() {
    for (drop, delay, late) in [(100.0, 0.0, 0), (0.0, 100.0, 1)] {
        let options = Options {
            drop,
            delay,
            delay_ms: 50,
            ..Default::default()
        };
        let (mut host, [mut a, mut b]) = nics(B0, &options);
        a.send(&mut host, &tcp_frame(mac(1), None, &[]));
        assert_eq!(b.arrivals(&host).len(), 0);
        host.run_for(Duration::from_millis(50));
        assert_eq!(b.arrivals(&host).len(), late);
    }
}

#[test]
fn a_port_counts_what_it_takes_and_what_it_drops() {
    let (mut host, [mut nic]) = nics(B0, &Options::default());
    let longest = usize::from(FRAME_SIZE) - 4 - 54;
    host.inject_frame(&tcp_frame(mac(0), None, &vec![0; longest + 1]));
    for _ in 0..=DEPTH {
        host.inject_frame(&tcp_frame(BROADCAST, None, &vec![0; longest]));
    }
    // The CQ is no larger than the ring, and has room for all.
    assert_eq!(nic.arrivals(&host).len(), DEPTH as usize);
    let (counts, frames) = (statistics(&mut host, true), u64::from(DEPTH) + 1);
    assert_eq!((counts.rx_too_long.total(), counts.rx_overflows), (1, 1));
    assert_eq!(counts.rx_broadcast.total(), frames);
    assert_eq!(counts.rx_bytes.total(), frames * u64::from(FRAME_SIZE));
    assert_eq!(statistics(&mut host, false), PortStatistics::default());
    for wanted in [DEPTH.into(), 0] {
        host.must(Opcode::QUERY_IF_STAT, COUNTER_SET_CLEAR, &[]);
        assert_eq!(host.get::<CounterSet>(OUTBOX).rx_frames, wanted);
    }
}

#[test]
fn both_ends_stamp_a_frame_with_the_cards_clock() {
    let mut host = open(B0, 2, &Options::default());
    let [mut a, mut b] = [0, 1].map(|card| Nic::new(&mut host, card, Default::default(), true));
    for pause in [0, 998] {
        host.run_for(Duration::from_millis(pause));
        a.send(&mut host, &tcp_frame(mac(1), None, &[]));
    }
    let ticks = |cqe: &Vec<u8>| {
        let stamp = CqeTimestamp::decode(cqe);
        (u64::from(stamp.high) << 16) | u64::from(stamp.low)
    };
    let sent = Vec::from_iter(a.completions(&host).iter().map(ticks));
    let received = Vec::from_iter(b.arrivals(&host).iter().map(|one| ticks(&one.cqe_bytes)));
    assert_eq!((sent[1] - sent[0], &sent), (427_000_000, &received));
}

#[test]
fn a_wrong_length_strikes_one_cqe() {
    let (mut host, [mut nic]) = nics(B0, &Options::default());
    for spec in ["bad-length", "bad-length=3"] {
        host.inject(spec);
        (0..2).for_each(|_| host.inject_frame(&tcp_frame(mac(0), None, &[0; 10])));
    }
    let lengths = Vec::from_iter(nic.arrivals(&host).iter().map(|one| one.cqe.byte_count));
    assert_eq!(lengths, [65536, 64, 3, 64]);
    assert_eq!(host.stats().faults_injected, 2);
}

#[test]
fn a_stalled_ring_is_counted_once_it_holds_a_frame_up() {
    let (mut host, [mut a, mut b]) = nics(B0, &Options::default());
    host.at = 0;
    host.inject("stall-sends");
    host.settle();
    assert_eq!(host.stats().faults_injected, 0);
    for _ in 0..2 {
        a.send(&mut host, &tcp_frame(mac(1), None, &[]));
    }
    assert_eq!(host.stats().faults_injected, 1);
    assert_eq!(a.completions(&host).len() + b.arrivals(&host).len(), 0);
    host.inject("clear");
    host.settle();
    assert_eq!(b.arrivals(&host).len(), 2);
}

#[test]
fn a_bad_wqe_in_the_kernels_ring_is_a_violation() {
    // A reserved bit, an ICRC, an opcode of RC, a frame of 16 bytes and a wrong key.
    for (at, bits) in [(0, 0x40), (11, 0x02), (3, 0x02), (19, 54 ^ 16), (23, 1)] {
        let (mut host, [mut nic]) = nics(B0, &Options::default());
        let frame = tcp_frame(mac(1), None, &[]);
        nic.post(&mut host, None, &frame, |wqe| wqe[at] ^= bits);
        assert_eq!(host.rules(), [Rule::Wqe], "byte {at}");
    }
}

#[test]
fn the_blocks_that_a_card_reads_ahead_must_be_stamped() {
    for (block, rules) in [(32, vec![Rule::Wqe]), (33, vec![])] {
        let (mut host, [mut nic]) = nics(B0, &Options::default());
        nic.unstamp(&host, block);
        nic.send(&mut host, &tcp_frame(mac(1), None, &[]));
        assert_eq!(host.rules(), rules);
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    /// A card parses whatever a peer or a process gives it.
    #[test]
    fn any_frame_is_sent_and_received_without_a_panic(
        kind in prop::sample::select(EtherType::ALL),
        changes in prop::collection::vec((12..70usize, prop::sample::select(&[0, 6, 17, 0x1b, 0x4f, 0xff][..])), 0..6),
        len in 0..120usize,
        mss in 0..40u16,
    ) {
        let (mut host, [mut a, b]) = nics("connectx3-pro-en", &Options::default());
        let all = RssContext { toeplitz: true, ipv4: true, tcp_ipv4: true, ipv6: true, udp_ipv6: true, ..Default::default() };
        b.spread(&mut host, all);
        let mut frame = tcp_frame(mac(1), None, &[0; 66]);
        frame[12..14].copy_from_slice(&kind.0.to_be_bytes());
        changes.into_iter().for_each(|(at, byte)| frame[at] = byte);
        frame.truncate(len);
        host.inject_frame(&frame);
        let is_tcp = Layer::in_frame(&frame).is_some_and(|layer| layer.protocol() == Some(6));
        let lso = (mss > 0 && is_tcp).then_some((mss, &frame[..]));
        a.post(&mut host, lso, &frame, |_| ());
        prop_assert_eq!(a.completions(&host).len(), 1);
    }
}
