// SPDX-License-Identifier: GPL-2.0

//! RoCE between two ConnectX-3 Pros.

use super::nic::{mac, open, Nic};
use crate::{
    fabric::Options,
    frame::{self, Header, Tag},
    packet::Parts,
    stats::Rule,
    tests::{
        host::{Host, OUTBOX, PD},
        queues::{End, Setup, QPN, RC},
    },
};
use prm::{
    cmd::{Opcode, Status},
    connectx::*,
    packet::{EtherType, ROCE_V2_PORT},
    qp::{QpOptions, Service, QP_CONTEXT_OFFSET},
    wqe::SendOpcode,
    Layout,
};
use std::{net::Ipv6Addr, time::Duration};

/// ACKs that Linux's Soft-RoCE sent to a modelled card, over IPv4 and IPv6.
const SOFT_ROCE: [&str; 2] = [
    "0002c90010210002c9001011080045000030ecd54000401139d30a0900010a090002\
     e3ba12b7001c00001100ffff0000021a00a3d2ab1f0000017c0c352d",
    "0002c90010210002c900101186dd60000000001c1140fd090000000000000000000000000001\
     fd090000000000000000000000000002e81412b7001c00001100ffff0000021c004feaca1f0000012ca77e57",
];

#[test]
fn the_icrc_is_soft_roces_and_covers_only_what_no_router_changes() {
    // The hop limit, and the PSN.
    for (text, variant, invariant) in [(SOFT_ROCE[0], 22, 53), (SOFT_ROCE[1], 21, 73)] {
        let holds_with = |at: Option<usize>| {
            let mut frame = hex::decode(text).unwrap();
            at.into_iter().for_each(|at| frame[at] ^= 1);
            Parts::find(&frame).unwrap().icrc_holds(&frame)
        };
        let found = [None, Some(variant), Some(invariant)].map(holds_with);
        assert_eq!(found, [true, true, false]);
    }
}

#[derive(Clone, Copy)]
struct Flavour {
    v2: bool,
    /// With a card's number after it, that card's address.
    prefix: &'static str,
    ether_type: EtherType,
}

const FLAVOURS: [Flavour; 3] = [
    Flavour {
        v2: false,
        prefix: "fe80::1",
        ether_type: EtherType::ROCE,
    },
    Flavour {
        v2: true,
        prefix: "::ffff:10.0.0.1",
        ether_type: EtherType::IPV4,
    },
    Flavour {
        v2: true,
        prefix: "fd00::1",
        ether_type: EtherType::IPV6,
    },
];
const VLAN: u16 = 7;
const PRIORITY: u8 = 3;

impl Flavour {
    fn gid(self, card: usize) -> [u8; 16] {
        let address: Ipv6Addr = format!("{}{card}", self.prefix).parse().unwrap();
        address.octets()
    }

    /// Gives a port its tables, and turns v2 on.
    fn set_up_port(self, host: &mut Host) {
        host.start_port(1);
        let general = PortGeneral {
            set_roce_mode: true,
            roce_mode: ROCE_V1_AND_V2,
            ..Default::default()
        };
        host.set_ethernet(1, PortSetting::GENERAL, &general.encode());
        let config = ConfigDev {
            set_roce_v2_port: true,
            roce_v2_port: ROCE_V2_PORT,
            ..Default::default()
        };
        host.must(Opcode::CONFIG_DEV, 0, &config.encode());
        let address = RoceAddress {
            gid: self.gid(host.at),
            ipv6: self.ether_type == EtherType::IPV6,
            version: if self.v2 { GID_ROCE_V2 } else { 0 },
        };
        host.set_ethernet(1, PortSetting::ROCE_ADDRESSES, &address.encode());
        let vlans = [false, false, true].map(|valid| VlanEntry { valid, vlan: VLAN }.encode());
        host.set_ethernet(1, PortSetting::VLAN_TABLE, vlans.as_flattened());
    }

    /// Resets the test driver's QP, and gives its context with a path to the other card.
    fn context(self, host: &mut Host) -> QpContext {
        host.must(Opcode::QUERY_QP, QPN, &[]);
        let mut context: QpContext = host.get(OUTBOX + QP_CONTEXT_OFFSET as u64);
        host.immediate(Opcode::TO_RST_QP, 2, QPN, 0);
        let (path, peer) = (&mut context.primary, 1 - host.at);
        (path.link_type, path.dmac, path.sl) = (LINK_ETHERNET, mac(peer), PRIORITY << 1);
        (path.tagged, path.vlan_index) = (true, FIRST_VLAN_INDEX);
        (path.route.grh, path.route.dgid) = (true, self.gid(peer));
        context.roce_mode = if self.v2 { QP_ROCE_V2 } else { 0 };
        context
    }

    /// Cards 0 and 1 have an RC QP each, and card 2 a promiscuous interface.
    fn pair(self, options: &Options) -> (Host, [End; 2], Nic) {
        self.pair_of(RC, options)
    }

    fn pair_of(self, setup: Setup, options: &Options) -> (Host, [End; 2], Nic) {
        let mut host = open("connectx3-pro-en", 3, options);
        let ends = [0, 1].map(|at| {
            host.at = at;
            self.set_up_port(&mut host);
            let end = End::new(&mut host, setup);
            let context = self.context(&mut host);
            host.ready_qp(QPN, &context.encode());
            end
        });
        let keep = QpContext {
            keep_vlan: true,
            ..Default::default()
        };
        let listener = Nic::new(&mut host, 2, keep, false);
        listener.be_promiscuous(&mut host);
        (host, ends, listener)
    }
}

#[test]
fn a_message_crosses_a_lossy_switch_in_each_version() {
    for flavour in FLAVOURS {
        let options = Options {
            drop: 10.0,
            ..Default::default()
        };
        let (mut host, [mut a, mut b], mut listener) = flavour.pair(&options);
        let data = Vec::from_iter((0..9001u32).map(|i| (i % 251) as u8));
        let [from, to] = [(); 2].map(|()| host.alloc(data.len() as u64));
        host.write(from, &data);
        b.receive(&mut host, &b.entry(to, data.len()));
        a.send(&mut host, SendOpcode::SEND, &a.entry(from, data.len()));
        host.run_for(Duration::from_secs(1));
        assert_eq!(b.poll(&mut host), [Ok(9001)]);
        assert_eq!(a.poll(&mut host), [Ok(9001)]);
        assert!(host.read(to, data.len()) == data && host.stats().packets.retries > 0);

        // The switch flooded the first packets.
        let first = listener.arrivals(&host).remove(0).bytes;
        let header = Header {
            dmac: mac(1),
            smac: mac(0),
            tag: Some(Tag::new(PRIORITY, VLAN)),
            service: false,
        };
        assert_eq!(Header::of(&first), header);
        assert_eq!(frame::payload(&first).unwrap().0, flavour.ether_type);
    }
}

#[test]
fn a_datagram_arrives_after_its_network_header() {
    for flavour in FLAVOURS {
        let service = Service::UD;
        let setup = Setup { service, ..RC };
        let (mut host, [mut a, mut b], _) = flavour.pair_of(setup, &Options::default());
        let buffer = host.alloc(48);
        b.receive(&mut host, &b.entry(buffer, 48));
        let mut target = RoceDatagramSegment {
            dmac: mac(1),
            ..Default::default()
        };
        // As the kernel's, this address vector does not ask for a GRH.
        let to = &mut target.datagram;
        (to.av.port, to.av.pd, to.av.dgid) = (1, PD, flavour.gid(1));
        (to.qpn, to.qkey) = (QPN, 0x1234);
        let segments = [&target.encode()[..], &a.entry(buffer, 8)].concat();
        a.send(&mut host, SendOpcode::SEND, &segments);
        host.settle();
        assert_eq!(b.poll(&mut host), [Ok(48)]);
        let addresses = match flavour.ether_type {
            EtherType::IPV4 => vec![10, 0, 0, 10, 10, 0, 0, 11],
            _ => [flavour.gid(0), flavour.gid(1)].concat(),
        };
        assert!(host.read(buffer, 40).ends_with(&addresses));
    }
}

#[test]
fn a_packet_with_a_wrong_icrc_is_dropped_and_counted() {
    for flavour in FLAVOURS {
        let (mut host, [mut a, mut b], mut listener) = flavour.pair(&Options::default());
        let buffer = host.alloc(8);
        b.receive(&mut host, &b.entry(buffer, 8));
        host.fabric.set_cable(1, 1, false).unwrap();
        a.send(&mut host, SendOpcode::SEND, &a.entry(buffer, 8));
        host.settle();
        host.fabric.set_cable(1, 1, true).unwrap();
        let sound = listener.arrivals(&host).remove(0).bytes;
        let mut spoilt = sound.clone();
        spoilt[sound.len() - 5] ^= 1;
        host.inject_frame(&spoilt);
        assert_eq!(b.poll(&mut host), []);
        assert_eq!(host.stats().packets.icrc_errors, 1);
        host.inject_frame(&sound);
        assert_eq!(b.poll(&mut host), [Ok(8)]);
    }
}

#[test]
fn a_path_must_name_entries_of_the_ports_tables() {
    let (mut host, ..) = FLAVOURS[0].pair(&Options::default());
    host.at = 0;
    let mut context = FLAVOURS[0].context(&mut host);
    context.primary.vlan_index += 1;
    let mailbox = [&QpOptions::default().encode()[..], &context.encode()].concat();
    host.must(Opcode::RST2INIT_QP, QPN, &mailbox);
    let status = host.command(Opcode::INIT2RTR_QP, QPN, &mailbox);
    assert_eq!(status, Status::BAD_PARAM);
    assert_eq!(host.rules(), [Rule::ObjectState]);
}
