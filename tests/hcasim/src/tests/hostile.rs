// SPDX-License-Identifier: GPL-2.0

//! Nothing that a guest does may panic the model.

use super::{
    host::{Host, INBOX, RAM},
    queues::{pair, End, Setup, CQN, DEPTH, QPN, RC, STRIDE},
    seeded, CHIPS,
};
use crate::{fabric::Options, packet::Packet, profile::Profile};
use prm::{
    cmd::Opcode,
    connectx, infinihost,
    layout::{Field, Place},
    mad::{Smp, MAD_SIZE},
    qp::Service,
    wqe::SendOpcode,
    Layout,
};
use proptest::{prelude::*, sample::select};

const SERVICES: [Service; 4] = [Service::RC, Service::UC, Service::UD, Service::MLX];

/// Values that are likely to get past the first check.
struct Noise(fastrand::Rng, u32);

impl Noise {
    fn number(&mut self) -> u64 {
        let random = &mut self.0;
        match random.u8(..10) {
            0..3 => 0,
            3 => random.u64(..8),
            4 => random.u64(..RAM),
            5 => !0 >> random.u8(..64),
            6 => self.1.into(),
            7 => [QPN, CQN, 0x100, 0x101, 12, 64][random.usize(..6)].into(),
            8 => random.u64(..300),
            _ => random.u64(..),
        }
    }

    fn words(&mut self, count: usize) -> Vec<u8> {
        (0..count)
            .flat_map(|_| (self.number() as u32).to_be_bytes())
            .collect()
    }

    /// Changes some of the fields of a structure, and none of its reserved bits.
    fn stir(&mut self, fields: &[Field], bytes: &mut [u8], share: u8) {
        for field in fields {
            if matches!(field.place, Place::Bits { .. }) && self.0.u8(..100) < share {
                field.place.set(bytes, self.number());
            }
        }
    }
}

fn victim(card: &str, service: Service, seed: u64) -> (Host, End, End, Noise) {
    let (host, a, b) = pair(card, Setup { service, ..RC }, &Options::default());
    let noise = Noise(fastrand::Rng::with_seed(seed), a.key);
    (host, a, b, noise)
}

/// The model is still there if it still answers.
fn still_answers(host: &mut Host) -> bool {
    !host.immediate(Opcode::NOP, 0, 0, 0).control.go
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn commands(card in select(&CHIPS[..]), seed: u64) {
        let (mut host, mut a, _, mut noise) = victim(card, Service::RC, seed);
        host.at = a.card;
        let layouts = [
            connectx::Mpt::FIELDS, connectx::CqContext::FIELDS, connectx::EqContext::FIELDS, connectx::SrqContext::FIELDS,
            infinihost::Mpt::FIELDS, infinihost::CqContext::FIELDS, infinihost::EqContext::FIELDS,
            infinihost::MemfreeSrqContext::FIELDS, prm::cmd::MapEntry::FIELDS, prm::mad::MadHeader::FIELDS,
        ];
        for _ in 0..150 {
            let opcode = Opcode::ALL[noise.0.usize(..Opcode::ALL.len())];
            let mut mailbox = [0; 0x200];
            let fields = layouts[noise.0.usize(..layouts.len())];
            noise.stir(fields, &mut mailbox, 40);
            host.write(INBOX, &mailbox);
            let input = if noise.0.bool() { INBOX } else { noise.number() };
            if opcode != Opcode::CLOSE_HCA || noise.0.u8(..4) == 0 {
                host.immediate(opcode, noise.number() as u8 & 0xf, noise.number() as u32, input);
            }
        }
        a.send(&mut host, SendOpcode::SEND, &[]);
        prop_assert!(still_answers(&mut host));
    }

    #[test]
    fn contexts(card in select(&CHIPS[..]), service in select(&SERVICES[..]), seed: u64) {
        let (mut host, mut a, mut b, mut noise) = victim(card, service, seed);
        host.at = a.card;
        host.must(Opcode::QUERY_QP, QPN, &[]);
        let mut mailbox = host.read(super::host::OUTBOX, 0x200);
        let fields = if card == "connectx3" { connectx::QpContext::FIELDS } else { infinihost::QpContext::FIELDS };
        noise.stir(&[fields, prm::qp::CommonContext::FIELDS].concat(), &mut mailbox[8..], 10);
        host.immediate(Opcode::TO_RST_QP, 3, QPN, 0);
        for opcode in [Opcode::RST2INIT_QP, Opcode::INIT2RTR_QP, Opcode::RTR2RTS_QP] {
            host.command(opcode, QPN, &mailbox);
        }
        for end in [&mut a, &mut b] {
            end.receive(&mut host, &end.entry(INBOX, 999));
            end.send(&mut host, SendOpcode::SEND, &end.entry(INBOX, 999));
        }
        prop_assert!(still_answers(&mut host));
    }

    #[test]
    fn work_requests(card in select(&CHIPS[..]), service in select(&SERVICES[..]), seed: u64) {
        let (mut host, mut a, mut b, mut noise) = victim(card, service, seed);
        for _ in 0..8 {
            b.receive(&mut host, &noise.words(8));
            let words = 4 * noise.0.usize(..7);
            a.send(&mut host, SendOpcode::ALL[noise.0.usize(..SendOpcode::ALL.len())], &noise.words(words));
            host.settle();
        }
        host.write(a.buffer, &noise.words((DEPTH * STRIDE / 2) as usize));
        for _ in 0..50 {
            let offset = 3 * 4096 + 4 * noise.0.u64(..12);
            let doorbell = [noise.words(1), ((QPN << 8) | noise.0.u32(..64)).to_be_bytes().into()].concat();
            host.card().write_bar(2, offset, &doorbell[4 * noise.0.usize(..2)..]);
        }
        prop_assert!(still_answers(&mut host));
    }

    #[test]
    fn packets(card in select(&CHIPS[..]), service in select(&SERVICES[..]), seed: u64) {
        let (mut host, mut a, mut b, mut noise) = victim(card, service, seed);
        host.inject("drop-intx");
        for round in 0..DEPTH {
            b.receive(&mut host, &b.entry(INBOX, 300));
            a.send(&mut host, SendOpcode::RDMA_READ, &[noise.words(4), a.entry(INBOX, 600)].concat());
            let words = noise.0.usize(16..100);
            let mut packet = Packet::parse(&[vec![0; 8], noise.words(words)].concat()).unwrap();
            (packet.lrh.dlid, packet.bth.pkey, packet.bth.qpn) = (noise.0.u16(1..3), 0xffff, QPN);
            packet.bth.opcode = crate::packet::Operation::Ack.opcode(service) & 0xe0 | noise.0.u8(..32);
            packet.bth.psn = (0xff_fffa + noise.0.u32(..=round / 4)) & 0xff_ffff;
            packet.deth.qkey = 0x1234;
            let card = usize::from(packet.lrh.dlid) - 1;
            host.fabric.card(card).unwrap().receive(1, packet);
            host.settle();
        }
        prop_assert!(still_answers(&mut host));
    }

    #[test]
    fn management(card in select(&CHIPS[..]), seed: u64) {
        let (mut host, _, _, mut noise) = victim(card, Service::RC, seed);
        for _ in 0..200 {
            let mut smp = Smp::decode(&noise.words(MAD_SIZE / 4));
            let attributes = prm::mad::SubnetAttribute::ALL;
            let header = &mut smp.header;
            (header.base_version, header.class_version, header.method.0) = (1, 1, noise.0.u8(1..3));
            header.class.0 = [1, 4, 0x81][noise.0.usize(..3)];
            header.attribute = attributes[noise.0.usize(..attributes.len())].0;
            (header.hop_pointer, header.hop_count) = (noise.0.u8(..3), noise.0.u8(..3));
            host.command(Opcode::MAD_IFC, 1, &smp.encode());
            let dlid = if noise.0.bool() { 0xffff } else { noise.number() as u16 };
            host.fabric.carry(0, 1, Packet::management(noise.0.u32(..2), 1, dlid, &smp.encode()));
            host.fabric.step();
        }
        prop_assert!(still_answers(&mut host));
    }

    #[test]
    fn registers(card in select(&CHIPS[..]), seed: u64) {
        let (mut host, _, _, mut noise) = victim(card, Service::RC, seed);
        for _ in 0..500 {
            let near = [0, 0x61748, 0x72000, 0x78f50, 0x80680, 0x80700, 0xf00d8, 0x3000, 0x40_3000, 0xff8];
            let offset = near[noise.0.usize(..near.len())] + noise.number() % 0x900;
            let (bar, data) = (2 * noise.0.u32(..3), &mut noise.words(2)[..1 << noise.0.u8(..4)]);
            host.card().write_bar(bar, offset, data);
            host.card().read_bar(bar, offset, data);
            host.card().write_config(offset & 0x1fff, data);
            host.card().read_config(offset & 0x1fff, data);
            host.settle();
        }
        host.card().power_on();
        host.enable();
        prop_assert!(still_answers(&mut host));
    }

    /// Whatever firmware is made to report, the card only refuses.
    #[test]
    fn profiles(card in select(&CHIPS[..]), seed: u64) {
        let mut noise = Noise(fastrand::Rng::with_seed(seed), 0);
        let mut host = Host::new(&[card], &Options::default());
        host.start_firmware();
        let mut init = host.init_hca();
        let Profile { dev_lim, dev_cap, .. } = host.card().profile_mut();
        let (mut limits, mut caps) = (dev_lim.encode(), dev_cap.encode());
        noise.stir(infinihost::QueryDevLim::FIELDS, &mut limits, 10);
        noise.stir(connectx::QueryDevCap::FIELDS, &mut caps, 10);
        *dev_lim = infinihost::QueryDevLim { num_ports: dev_lim.num_ports, ..Layout::decode(&limits) };
        *dev_cap = connectx::QueryDevCap { num_ports: dev_cap.num_ports, ..Layout::decode(&caps) };
        noise.stir(if card == "connectx3" { connectx::InitHca::FIELDS } else { infinihost::InitHca::FIELDS }, &mut init, 5);
        host.command(Opcode::INIT_HCA, 0, &init);
        for &opcode in Opcode::ALL {
            host.command(opcode, noise.number() as u32, &[]);
            host.card().write_bar(2, noise.number(), &noise.words(2));
        }
        prop_assert!(still_answers(&mut host));
    }
}
