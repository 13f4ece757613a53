// SPDX-License-Identifier: GPL-2.0

//! Requests between two cards, in each queue format.

use super::{
    host::{Host, PAGE, PD, REGION},
    queues::{pair, Done, End, Setup, CQN, QPN, RC},
    seeded, CHIPS,
};
use crate::fabric::{Next, Options};
use prm::{
    cmd::{Opcode, Status},
    connectx::{self, FastRegisterSegment, InvalidateSegment},
    event::{EventType, ObjectEvent, CQ_OVERRUN},
    qp::{AddressVector, Service},
    regs,
    wqe::{AtomicSegment, BindSegment, DatagramSegment, RemoteSegment, SendOpcode as Op, Syndrome},
    Layout,
};
use proptest::prelude::*;
use std::time::Duration;

fn remote(address: u64, rkey: u32) -> Vec<u8> {
    RemoteSegment { address, rkey }.encode().into()
}

/// Runs one request to its end.
fn run(host: &mut Host, end: &mut End, opcode: Op, segments: &[u8]) -> Vec<Done> {
    end.send(host, opcode, segments);
    host.run_for(Duration::from_secs(1));
    end.poll(host)
}

proptest! {
    #![proptest_config(seeded(24))]

    /// Sends, writes, reads and atomics each take effect once, whatever is lost or overtaken.
    #[test]
    fn reliable_data_survives_a_bad_fabric(
        card in proptest::sample::select(&CHIPS[..]),
        seed: u64,
        requests in proptest::collection::vec((0..4u8, 0..6000usize, 0..PAGE), 1..16),
    ) {
        let options = Options { drop: 3.0, delay: 3.0, delay_ms: 5, seed, ..Options::default() };
        let (mut host, mut a, mut b) = pair(card, RC, &options);
        let mut random = fastrand::Rng::with_seed(seed);
        let counter = host.alloc(8);
        let (mut copies, mut lengths, mut received, mut adds) = (Vec::new(), Vec::new(), Vec::new(), 0u64);
        for (kind, len, skew) in requests {
            let (from, to) = (host.alloc(4 * PAGE) + skew, host.alloc(4 * PAGE) + skew / 2);
            let mut data = Vec::from_iter((0..len).map(|_| random.u8(..)));
            host.write(from, &data);
            let split = |end: &End, at: u64| [end.entry(at, len / 3), end.entry(at + len as u64 / 3, len - len / 3)].concat();
            let (opcode, segments) = match kind {
                0 => {
                    b.receive(&mut host, &split(&b, to));
                    received.push(Ok(len as u32));
                    (Op::SEND, a.entry(from, len))
                }
                1 => (Op::RDMA_WRITE, [remote(to, b.key), split(&a, from)].concat()),
                2 => (Op::RDMA_READ, [remote(from, b.key), split(&a, to)].concat()),
                _ => {
                    data = adds.to_le_bytes().into();
                    adds += 1;
                    let one = AtomicSegment { swap_add: 1, compare: 0 }.encode().into();
                    (Op::FETCH_ADD, [remote(counter, b.key), one, a.entry(to, 8)].concat())
                }
            };
            a.send(&mut host, opcode, &segments);
            lengths.push(Ok(data.len() as u32));
            copies.push((to, data));
        }
        host.run_for(Duration::from_secs(10));
        prop_assert_eq!(a.poll(&mut host), lengths);
        prop_assert_eq!(b.poll(&mut host), received);
        prop_assert_eq!(host.read(counter, 8), adds.to_le_bytes());
        for (to, data) in copies {
            prop_assert_eq!(host.read(to, data.len() + 1), [data, vec![0]].concat());
        }
        prop_assert_eq!(host.fabric.next(), Next::Idle);
    }
}

#[test]
fn a_key_allows_only_its_own_domain_bounds_and_rights() {
    for card in CHIPS {
        // The region's domain and right to be written, then the write's offset and key bits.
        for (pd, writable, offset, flip, expected) in [
            (PD, true, 92, 0, Ok(8)),
            (PD, true, 93, 0, Err(Syndrome::REMOTE_ACCESS)),
            (PD, false, 0, 0, Err(Syndrome::REMOTE_ACCESS)),
            (PD + 1, true, 0, 0, Err(Syndrome::REMOTE_ACCESS)),
            (PD, true, 0, 1 << 30, Err(Syndrome::REMOTE_ACCESS)),
        ] {
            let (mut host, mut a, b) = pair(card, RC, &Options::default());
            let target = host.alloc(PAGE);
            host.at = b.card;
            let rkey = host.register(REGION + 1, pd, target, 100, writable);
            let segments = [remote(target + offset, rkey ^ flip), a.entry(target, 8)].concat();
            assert_eq!(
                run(&mut host, &mut a, Op::RDMA_WRITE, &segments),
                [expected]
            );
            host.at = b.card;
            assert_eq!(
                host.event_kinds().contains(&EventType::WQ_ACCESS_ERROR),
                expected.is_err()
            );
        }
    }
}

#[test]
fn an_error_flushes_what_follows_and_what_is_posted_later() {
    for card in CHIPS {
        let (mut host, mut a, _) = pair(card, RC, &Options::default());
        let good = a.entry(PAGE, 8);
        a.key ^= 1 << 30;
        a.send(&mut host, Op::SEND, &a.entry(PAGE, 8));
        a.send(&mut host, Op::SEND, &good);
        let flushed = Err(Syndrome::FLUSHED);
        assert_eq!(
            run(&mut host, &mut a, Op::SEND, &good),
            [Err(Syndrome::LOCAL_PROTECTION), flushed, flushed]
        );
        a.receive(&mut host, &good);
        assert_eq!(run(&mut host, &mut a, Op::SEND, &good), [flushed, flushed]);
        assert_eq!(host.rules(), []);
    }
}

#[test]
fn a_sender_waits_for_a_receive_as_often_as_it_is_allowed() {
    for card in CHIPS {
        let (mut host, mut a, mut b) = pair(card, RC, &Options::default());
        assert_eq!(run(&mut host, &mut a, Op::SEND, &[]), []);
        b.receive(&mut host, &b.entry(PAGE, 0));
        host.run_for(Duration::from_millis(50));
        assert_eq!(
            (a.poll(&mut host), b.poll(&mut host)),
            (vec![Ok(0)], vec![Ok(0)])
        );

        let (mut host, mut a, _) = pair(card, Setup { rnr_retry: 2, ..RC }, &Options::default());
        assert_eq!(
            run(&mut host, &mut a, Op::SEND, &[]),
            [Err(Syndrome::RNR_RETRY_EXCEEDED)]
        );
        assert_eq!(host.fabric.stats()[1].packets.rnr_naks, 3);
    }
}

#[test]
fn a_message_that_is_too_long_fails_at_both_ends() {
    for card in CHIPS {
        let (mut host, mut a, mut b) = pair(card, RC, &Options::default());
        let buffer = host.alloc(PAGE);
        b.receive(&mut host, &b.entry(buffer, 299));
        let message = a.entry(buffer, 300);
        assert_eq!(
            run(&mut host, &mut a, Op::SEND, &message),
            [Err(Syndrome::REMOTE_INVALID_REQUEST)]
        );
        assert_eq!(b.poll(&mut host), [Err(Syndrome::LOCAL_LENGTH)]);
    }
}

#[test]
fn a_datagram_needs_the_right_qkey() {
    let (mut host, mut a, mut b) = pair(
        "sinai",
        Setup {
            service: Service::UD,
            ..RC
        },
        &Options::default(),
    );
    let buffer = host.alloc(PAGE);
    b.receive(&mut host, &b.entry(buffer, 100));
    for (qkey, arrives) in [(0x4321, vec![]), (0x1234, vec![Ok(50)])] {
        let av = AddressVector {
            port: 1,
            pd: PD,
            dlid: 2,
            ..Default::default()
        };
        let segments = [
            DatagramSegment { av, qpn: QPN, qkey }.encode().into(),
            a.entry(buffer, 10),
        ]
        .concat();
        assert_eq!(run(&mut host, &mut a, Op::SEND, &segments), [Ok(10)]);
        assert_eq!(b.poll(&mut host), arrives);
    }
}

#[test]
fn a_cq_that_overflows_takes_its_qp_with_it() {
    for card in CHIPS {
        let (mut host, mut a, _) = pair(
            card,
            Setup {
                log_cq_size: 2,
                ..RC
            },
            &Options::default(),
        );
        (0..4).for_each(|_| a.send(&mut host, Op::NOP, &[]));
        host.settle();
        assert_eq!(a.poll(&mut host).len(), 3);
        let events = host.events();
        assert_eq!(
            ObjectEvent::decode(&events[0].data),
            ObjectEvent {
                number: CQN,
                syndrome: CQ_OVERRUN
            }
        );
        assert_eq!(
            Vec::from_iter(events.iter().map(|event| event.kind)),
            [EventType::CQ_ERROR, EventType::WQ_CATASTROPHIC]
        );
    }
}

#[test]
fn a_completion_that_crosses_the_arming_doorbell_is_not_lost() {
    for card in CHIPS {
        let (mut host, mut a, _) = pair(card, RC, &Options::default());
        a.send(&mut host, Op::NOP, &[]);
        host.settle();
        assert_eq!(host.event_kinds(), []);
        a.arm(&mut host, 1);
        assert_eq!(host.event_kinds(), [EventType::COMPLETION]);

        // No second event comes until the driver shows that it has seen the first.
        a.arm(&mut host, 1);
        a.send(&mut host, Op::NOP, &[]);
        host.settle();
        assert_eq!(host.event_kinds(), []);
        host.ring(
            regs::TAVOR_EQ_DOORBELL,
            regs::TavorEqDoorbell {
                command: regs::TavorEqCommand::DISARM_CQ,
                eqn: 12,
                param: CQN,
            },
        );
        a.arm(&mut host, 2);
        assert_eq!(host.event_kinds(), [EventType::COMPLETION]);
    }
}

#[test]
fn another_uar_cannot_ring_a_qp() {
    let (mut host, a, _) = pair("connectx3", RC, &Options::default());
    host.at = a.card;
    host.card()
        .write_bar(2, 4 * PAGE + 0x14, &(QPN << 8).to_be_bytes());
    assert_eq!((host.stats().doorbells.ignored, host.rules()), (1, vec![]));
}

#[test]
fn a_window_opens_part_of_a_region_and_holds_it() {
    let (mut host, mut a, mut b) = pair("connectx3", RC, &Options::default());
    let (target, index) = (host.alloc(PAGE), REGION + 1);
    host.at = b.card;
    host.must(
        Opcode::SW2HW_MPT,
        index,
        &connectx::Mpt {
            key: index,
            pd: PD,
            ..Default::default()
        }
        .encode(),
    );
    let new_rkey = host.key(index) + 1;
    let bind = BindSegment {
        remote_write: true,
        new_rkey,
        lkey: b.key,
        address: target,
        length: 16,
        ..Default::default()
    };
    assert_eq!(
        run(&mut host, &mut b, Op::BIND_WINDOW, &bind.encode()),
        [Ok(0)]
    );
    assert_eq!(
        host.command(Opcode::HW2SW_MPT, REGION, &[]),
        Status::REG_BOUND
    );

    for (len, expected) in [(16, Ok(16)), (17, Err(Syndrome::REMOTE_ACCESS))] {
        let segments = [remote(target, new_rkey), a.entry(PAGE, len)].concat();
        assert_eq!(
            run(&mut host, &mut a, Op::RDMA_WRITE, &segments),
            [expected]
        );
    }
}

#[test]
fn a_fast_region_follows_its_page_list_until_it_is_invalidated() {
    let (mut host, mut a, mut b) = pair("connectx3", RC, &Options::default());
    let (page_list, first, second, index) = (
        host.alloc(16),
        host.alloc(PAGE),
        host.alloc(PAGE),
        REGION + 1,
    );
    host.write(
        page_list,
        &[second + 1, first + 1].map(u64::to_be_bytes).concat(),
    );
    host.write(page_list + 64, b"abcd");
    host.at = b.card;
    let free = connectx::Mpt {
        status: connectx::MPT_FREE,
        region: true,
        fast_register: true,
        remote_access: true,
        local_invalidate: true,
        key: index,
        pd: PD,
        mtt_address: 0x8000,
        mtt_size: 2,
        ..Default::default()
    };
    host.must(Opcode::SW2HW_MPT, index, &free.encode());
    let key = host.key(index) + 9;
    let register = FastRegisterSegment {
        remote_write: true,
        key,
        page_list,
        start: 0x7ffe,
        length: 4,
        log_page_size: 12,
        ..Default::default()
    };
    assert_eq!(
        run(&mut host, &mut b, Op::FAST_REGISTER, &register.encode()),
        [Ok(0)]
    );

    let write = [remote(0x7ffe, key), a.entry(page_list + 64, 4)].concat();
    assert_eq!(run(&mut host, &mut a, Op::RDMA_WRITE, &write), [Ok(4)]);
    assert_eq!(
        [host.read(second + PAGE - 2, 2), host.read(first, 2)].concat(),
        b"abcd"
    );
    assert_eq!(
        run(
            &mut host,
            &mut b,
            Op::LOCAL_INVALIDATE,
            &InvalidateSegment { key }.encode()
        ),
        [Ok(0)]
    );
    assert_eq!(
        run(&mut host, &mut a, Op::RDMA_WRITE, &write),
        [Err(Syndrome::REMOTE_ACCESS)]
    );
}

#[test]
fn masked_atomics_touch_only_their_fields() {
    let (mut host, mut a, b) = pair("connectx3", RC, &Options::default());
    let (value, result) = (host.alloc(8), host.alloc(8));
    host.write(value, &0x01ffu64.to_le_bytes());
    let operands = |swap_add, compare| AtomicSegment { swap_add, compare }.encode().to_vec();
    for (opcode, operands, expected) in [
        (Op::MASKED_FETCH_ADD, operands(0x0101, 0x80), 0x0200u64),
        (
            Op::MASKED_COMPARE_SWAP,
            [operands(0xffff, 0x0f00), operands(0x000f, 0x0200)].concat(),
            0x020f,
        ),
    ] {
        let segments = [remote(value, b.key), operands, a.entry(result, 8)].concat();
        assert_eq!(run(&mut host, &mut a, opcode, &segments), [Ok(8)]);
        assert_eq!(host.read(value, 8), expected.to_le_bytes());
    }
}
