// SPDX-License-Identifier: GPL-2.0

//! The rules for reserved fields, for the kernel's queues, and for the ends of lists.

use super::{
    host::{Host, INBOX, OUTBOX, PAGE, PD, UAR},
    queues::{pair, End, DEPTH, QPN, RC, STRIDE},
};
use crate::{card::reserved::encode_for, fabric::Options, profile::Chip, stats::Rule};
use prm::{
    cmd::{Mgm, Opcode, Status},
    connectx::{self, STAMP},
    infinihost::{self, DoorbellRecord, RecordType},
    qp::{Migration, QpOptions, QP_CONTEXT_OFFSET},
    regs::{self, TavorReceiveDoorbell},
    wqe::{DataSegment, RemoteSegment, SendOpcode, Syndrome, INVALID_LKEY, TAVOR_INVALID_LKEY},
    Layout,
};
use std::time::Duration;

const QP0: u32 = 0x50;
/// The WQEs in the 2 KiB that a ConnectX reads ahead.
const AHEAD: u32 = 2048 / STRIDE;

fn details(host: &mut Host, rule: Rule) -> String {
    let violations = host.stats().violations;
    assert!(
        violations.iter().all(|found| found.rule == rule),
        "{violations:?}"
    );
    Vec::from_iter(violations.into_iter().map(|found| found.detail)).join("; ")
}

/// The mailbox that made the current card's QP, after `change`.
fn context<L: Layout>(host: &mut Host, change: impl FnOnce(&mut L)) -> Vec<u8> {
    host.must(Opcode::QUERY_QP, QPN, &[]);
    let mut context = host.get(OUTBOX + QP_CONTEXT_OFFSET as u64);
    change(&mut context);
    [&QpOptions::default().encode(), context.encode().as_ref()].concat()
}

/// Makes QP0 on the tests' UAR, which makes that the kernel's.
fn make_qp0(host: &mut Host) -> Status {
    host.must(Opcode::CONF_SPECIAL_QP, QP0, &[]);
    let mailbox = match host.chip() {
        Chip::Connectx => context(host, |qp: &mut connectx::QpContext| qp.common.qpn = QP0),
        _ => context(host, |qp: &mut infinihost::QpContext| {
            (qp.common.qpn, qp.receive_record) = (QP0, qp.receive_record * 2)
        }),
    };
    host.command(Opcode::RST2INIT_QP, QP0, &mailbox)
}

/// Takes the current card's QP through reset, with a `change` to its context.
fn remake<L: Layout>(host: &mut Host, change: impl FnOnce(&mut L)) {
    let mailbox = context(host, change);
    host.immediate(Opcode::TO_RST_QP, 3, QPN, 0);
    for opcode in [Opcode::RST2INIT_QP, Opcode::INIT2RTR_QP, Opcode::RTR2RTS_QP] {
        host.must(opcode, QPN, &mailbox);
    }
}

/// Two ends, the first of which is the kernel's if `is_kernel`.
fn ends(card: &str, is_kernel: bool) -> (Host, End, End) {
    let (mut host, a, b) = pair(card, RC, &Options::default());
    host.at = a.card;
    if is_kernel {
        assert_eq!(make_qp0(&mut host), Status::OK);
    }
    (host, a, b)
}

/// Posts a write of no bytes, and does not let the card see it yet.
fn post_write(host: &mut Host, end: &mut End) {
    end.send(
        host,
        SendOpcode::RDMA_WRITE,
        &RemoteSegment::default().encode(),
    );
}

#[test]
fn a_field_of_the_other_format_is_reserved() {
    type Change = fn(&mut infinihost::InitHca);
    let cases: [(&str, Change, &str); 2] = [
        (
            "tavor",
            |init| init.log_uars = 11,
            "0x00000b00 of the word at 0x128",
        ),
        (
            "sinai",
            |init| init.log_mtt_seg_size = 1,
            "0x00010000 of the word at 0xf8",
        ),
    ];
    for (card, change, bits) in cases {
        let mut host = Host::new(&[card], &Options::default());
        host.start_firmware();
        let mut init = Layout::decode(&host.init_hca());
        change(&mut init);
        host.command(Opcode::INIT_HCA, 0, &init.encode());
        assert_eq!(
            details(&mut host, Rule::ReservedField),
            format!("bits {bits}")
        );
    }
}

#[test]
fn each_chip_lacks_part_of_the_shared_layouts() {
    fn lacks<L: Layout>() -> [bool; 3] {
        let full = L::decode(&[0xff; 0x200]);
        [Chip::Tavor, Chip::Memfree, Chip::Connectx]
            .map(|chip| encode_for(chip, &full).as_ref() != full.encode().as_ref())
    }
    assert_eq!(lacks::<infinihost::QpContext>(), [true, true, false]);
    assert_eq!(lacks::<infinihost::EqContext>(), [true, true, false]);
    assert_eq!(lacks::<infinihost::CqContext>(), [true, false, false]);
    assert_eq!(lacks::<infinihost::Mpt>(), [true, false, false]);
    assert_eq!(lacks::<Mgm>(), [true, true, false]);
    assert_eq!(lacks::<QpOptions>(), [true; 3]);
}

#[test]
fn a_path_has_three_migration_states() {
    let (mut host, ..) = ends("connectx3", false);
    let mailbox = context(&mut host, |qp: &mut connectx::QpContext| {
        qp.common.migration = Migration(2)
    });
    host.command(Opcode::RTS2RTS_QP, QPN, &mailbox);
    assert_eq!(
        details(&mut host, Rule::Parameter),
        "path migration state 0x2"
    );
}

#[test]
fn only_both_bits_ask_a_connectx_for_a_completion() {
    for is_kernel in [false, true] {
        for field in 0..4u8 {
            let (mut host, mut a, _) = ends("connectx3", is_kernel);
            post_write(&mut host, &mut a);
            host.write(a.buffer + 11, &[field << 2]);
            host.settle();
            assert_eq!(a.poll(&mut host).len(), usize::from(field == 0b11));
            let is_wrong = is_kernel && [0b01, 0b10].contains(&field);
            assert_eq!(
                details(&mut host, Rule::Wqe).contains("two-bit field"),
                is_wrong
            );
        }
    }
}

#[test]
fn a_send_on_tavor_has_bit_0_and_no_checksums() {
    for (flags, flaw) in [
        (0x09, None),
        (0x08, Some("bit 0")),
        (0x19, Some("bits 0x00000010")),
    ] {
        let (mut host, mut a, _) = ends("tavor", true);
        post_write(&mut host, &mut a);
        host.write(a.buffer + 11, &[flags]);
        host.settle();
        let found = details(&mut host, Rule::Wqe);
        assert!(
            flaw.map_or(found.is_empty(), |flaw| found.contains(flaw)),
            "{found}"
        );
    }
}

#[test]
fn the_kernel_keeps_headroom_in_a_connectx_send_queue() {
    let most = DEPTH - AHEAD - 1;
    for (is_kernel, count, is_wrong) in [
        (true, most, false),
        (true, most + 1, true),
        (false, DEPTH, false),
    ] {
        let (mut host, mut a, _) = ends("connectx3", is_kernel);
        (0..count).for_each(|_| post_write(&mut host, &mut a));
        host.settle();
        assert_eq!(a.poll(&mut host).len(), count as usize);
        let found = details(&mut host, Rule::Wqe);
        assert_eq!(
            (found.contains("headroom"), found.is_empty()),
            (is_wrong, !is_wrong)
        );
    }
}

#[test]
fn what_a_connectx_reads_ahead_is_stamped_and_not_its_own() {
    let cases = [
        (true, STAMP, ""),
        (false, 0, "WQE 16 is the card's already"),
        (true, 0, "WQE 16 has no stamp at 0x40"),
    ];
    for (owner, stamp, flaw) in cases {
        let (mut host, mut a, _) = ends("connectx3", true);
        remake(&mut host, |qp: &mut connectx::QpContext| {
            qp.reserved_lkey = true
        });
        let last = a.buffer + u64::from(AHEAD * STRIDE);
        host.write(last, &[u8::from(owner) << 7]);
        host.write(last + 64, &if owner { stamp } else { STAMP }.to_be_bytes());
        post_write(&mut host, &mut a);
        host.settle();
        let found = details(&mut host, Rule::Wqe);
        assert!(
            found.ends_with(flaw) && found.is_empty() == flaw.is_empty(),
            "{found}"
        );
    }
}

#[test]
fn the_kernel_ends_a_scatter_list_with_the_key_for_it() {
    for (is_kernel, lkey, is_wrong) in [
        (true, INVALID_LKEY, false),
        (true, 0x101, true),
        (false, 0x101, false),
    ] {
        let (mut host, mut a, mut b) = ends("connectx3", is_kernel);
        let last = DataSegment {
            lkey,
            ..Default::default()
        };
        a.receive(
            &mut host,
            &[&a.entry(INBOX, 8)[..], &last.encode()].concat(),
        );
        b.send(&mut host, SendOpcode::SEND, &b.entry(INBOX, 8));
        host.settle();
        assert_eq!(a.poll(&mut host), [Ok(8)]);
        assert_eq!(
            details(&mut host, Rule::Wqe).contains("key 0x101"),
            is_wrong
        );
    }
}

#[test]
fn two_keys_end_a_list_in_a_tavor_srq_whatever_the_length() {
    const SRQN: u32 = 0x40;
    let short = Err(Syndrome::LOCAL_LENGTH);
    for (lkey, wanted) in [
        (0x101, Ok(8)),
        (INVALID_LKEY, short),
        (TAVOR_INVALID_LKEY, short),
    ] {
        let (mut host, mut a, mut b) = ends("tavor", false);
        let (wqe, data) = (host.alloc(64), host.alloc(8));
        host.register(0x101, PD, data, PAGE, true);
        let srq = infinihost::TavorSrqContext {
            wqe_size: 2,
            pd: PD,
            lkey: a.key,
            uar: UAR,
            ..Default::default()
        };
        host.must(Opcode::SW2HW_SRQ, SRQN, &srq.encode());
        remake(&mut host, |qp: &mut infinihost::QpContext| {
            (qp.common.use_srq, qp.common.srqn) = (true, SRQN)
        });
        let entry = DataSegment {
            inline: false,
            byte_count: 8,
            lkey,
            address: data,
        };
        host.write(wqe + 16, &entry.encode());
        let doorbell = TavorReceiveDoorbell {
            address: wqe as u32 / 64,
            size: 0,
            number: SRQN,
            count: 1,
        };
        host.ring(regs::RECEIVE_DOORBELL, doorbell);
        b.send(&mut host, SendOpcode::SEND, &b.entry(INBOX, 8));
        host.run_for(Duration::from_millis(50));
        assert_eq!(a.poll(&mut host), [wanted]);
    }
}

#[test]
fn the_kernel_parts_its_two_groups_of_doorbell_records() {
    let (mut host, ..) = ends("sinai", false);
    assert_eq!(make_qp0(&mut host), Status::BAD_PARAM);
    assert!(details(&mut host, Rule::Parameter).ends_with("doorbell records 2 and 6"));
    let separator = DoorbellRecord {
        kind: RecordType::GROUP_SEPARATOR,
        ..Default::default()
    };
    host.write(host.record(4), &separator.encode());
    assert_eq!(make_qp0(&mut host), Status::OK);
}
