// SPDX-License-Identifier: GPL-2.0

//! UMRs, CQs and MADs on an InfiniBand card, and software parsing on an Ethernet one.

use super::*;
use crate::{packet::Packet, tests::subnet::smp};
use prm::{
    mad::{
        Class, Method, PerformanceAttribute, PortInfo, PortState, Smp, SubnetAttribute, MAD_SIZE,
    },
    qp::Migration,
    wqe::{DataSegment, SendOpcode, Syndrome},
};

const CQ_PAGE: u64 = EQ + PAGE;
const SEND_PAGE: u64 = EQ + 2 * PAGE;
const CQ_RECORD: u64 = EQ + 3 * PAGE;
const SEND_RECORD: u64 = CQ_RECORD + 64;
const DATA: u64 = EQ + 4 * PAGE;
/// Each ring fills its page.
const LOG_ENTRIES: u8 = 6;
const REFUSED: Result<(), Syndrome> = Err(Syndrome::WINDOW_BIND);
const MALFORMED: Syndrome = Syndrome::LOCAL_QP_OPERATION;

/// An open card with one send queue.
struct Sender {
    driver: Driver,
    pd: u32,
    uar: u32,
    cqn: u32,
    qpn: u32,
    /// The blocks posted, and the CQEs read.
    posted: u16,
    polled: u64,
    /// What the last WQE made an Ethernet port send.
    frames: Vec<Vec<u8>>,
}

impl Sender {
    /// All but the send queue.
    fn new(card: &str) -> Self {
        let mut driver = Driver::open(card);
        let [pd, uar] = [Opcode::ALLOC_PD, Opcode::ALLOC_UAR].map(|opcode| driver.alloc(opcode));
        let context = CqContext {
            log_size: LOG_ENTRIES,
            uar,
            eqn: driver.create_eq(uar, 0),
            record: CQ_RECORD,
            ..Default::default()
        };
        driver.0.write(CQ_PAGE, &[0xf0; PAGE as usize]);
        Self {
            cqn: driver.create(Opcode::CREATE_CQ, CreateCq { context }, Some(CQ_PAGE)),
            driver,
            pd,
            uar,
            qpn: 0,
            posted: 0,
            polled: 0,
            frames: Vec::new(),
        }
    }

    /// With an RC QP that is connected to nothing. Only the kernel's may `fast_register`.
    fn with_rc(fast_register: bool) -> Self {
        Self::with_qp("connectx5-ib", Service::RC, fast_register)
    }

    fn with_qp(card: &str, service: Service, fast_register: bool) -> Self {
        let mut sender = Self::new(card);
        let mut qp = QpParameters::default();
        qp.context = QpContext {
            service,
            migration: Migration::MIGRATED,
            pd: sender.pd,
            uar: sender.uar,
            send_cqn: sender.cqn,
            record: SEND_RECORD,
            log_sq_size: LOG_ENTRIES,
            rq_type: ReceiveQueueType::NONE,
            mtu: 1,
            fast_register,
            ..qp.context
        };
        qp.context.primary.port = 1;
        let driver = &mut sender.driver;
        let number = driver.create(Opcode::CREATE_QP, qp, Some(SEND_PAGE));
        for opcode in [Opcode::RST2INIT_QP, Opcode::INIT2RTR_QP, Opcode::RTR2RTS_QP] {
            driver.ok(opcode, 0, ObjectNumber { number }.encode(), &qp.encode(), 0);
        }
        sender.qpn = number;
        sender
    }

    fn with_sq(card: &str, allow_swp: bool) -> Self {
        let mut sender = Self::new(card);
        let driver = &mut sender.driver;
        let tis = TisParameters {
            transport_domain: driver.alloc(Opcode::ALLOC_TRANSPORT_DOMAIN),
            ..Default::default()
        };
        let mut sq = SqParameters {
            flush_in_error: true,
            allow_swp,
            cqn: sender.cqn,
            tis_count: 1,
            tisn: driver.create(Opcode::CREATE_TIS, tis, None),
            wq: WorkQueue {
                kind: WQ_CYCLIC,
                pd: sender.pd,
                uar: sender.uar,
                record: SEND_RECORD,
                log_stride: LOG_BLOCK_SIZE as u8,
                log_size: LOG_ENTRIES,
                ..Default::default()
            },
            ..Default::default()
        };
        let number = driver.create(Opcode::CREATE_SQ, sq, Some(SEND_PAGE));
        let state = std::mem::replace(&mut sq.state, QueueState::READY);
        let change = ModifyQueue { state, number };
        driver.ok(Opcode::MODIFY_SQ, 0, change.encode(), &sq.encode(), 0);
        sender.qpn = number;
        sender
    }

    /// Runs a WQE, whose control segment `segments` follow, and gives its outcome.
    fn post(&mut self, opcode: SendOpcode, key: u32, segments: &[u8]) -> Result<(), Syndrome> {
        let size = (ControlSegment::SIZE + segments.len()).div_ceil(SEGMENT_UNIT);
        let head = SendDoorbell {
            modifier: 0,
            index: self.posted,
            opcode,
            qpn: self.qpn,
            size: size as u8,
        };
        let control = ControlSegment {
            head,
            completion: CQE_ALWAYS,
            immediate: key,
            ..Default::default()
        };
        let host = &mut self.driver.0;
        let place = SEND_PAGE + u64::from(self.posted) * SEND_BLOCK_SIZE as u64;
        host.write(place, &[&control.encode(), segments].concat());
        self.posted += (size * SEGMENT_UNIT).div_ceil(SEND_BLOCK_SIZE) as u16;
        let record = QueueRecord {
            receives: 0,
            sends: self.posted,
        };
        host.write(SEND_RECORD, &record.encode());
        let register = u64::from(self.uar) * PAGE + BLUEFLAME as u64;
        host.card().write_bar(0, register, &head.encode());
        // A step of the whole fabric would give the frames to the capture.
        host.card().step();
        let frames = host.card().take_frames().into_iter();
        self.frames = frames.map(|(_, frame)| frame).collect();

        let cqe: ErrorCqe = host.get(CQ_PAGE + self.polled * Cqe::SIZE as u64);
        self.polled += 1;
        assert_eq!((cqe.tail.qpn, cqe.tail.wqe_counter), (self.qpn, head.index));
        match cqe.tail.opcode {
            CqeOpcode::REQUESTER => Ok(()),
            _ => Err(cqe.syndrome),
        }
    }

    /// Makes a free key that a UMR may fill, and gives its index.
    fn free_key(&mut self, access_mode: AccessMode, pd: u32) -> u32 {
        let context = MkeyContext {
            free: true,
            umr_enabled: true,
            access_mode,
            pd,
            qpn: ANY_QP,
            translation_octwords: 4,
            ..Default::default()
        };
        let key = CreateMkey {
            context,
            octwords: 0,
        };
        self.driver.create(Opcode::CREATE_MKEY, key, None)
    }

    fn query_key(&mut self, number: u32) -> MkeyContext {
        let key = ObjectNumber { number }.encode();
        let reply = self
            .driver
            .ok(Opcode::QUERY_MKEY, 0, key, &[], CreateMkey::SIZE);
        CreateMkey::decode(&reply[8..]).context
    }

    /// Puts a free key in force by a UMR with `octwords` of translations. Its context has more than
    /// its mask selects.
    fn fill_key(&mut self, index: u32, octwords: u16) -> Result<(), Syndrome> {
        let control = UmrControl {
            inline: true,
            fail_unless_free: true,
            octwords,
            mask: MkeyMask {
                free: true,
                variant: true,
                length: true,
                ..Default::default()
            },
            ..Default::default()
        };
        let context = MkeyContext {
            variant: 0x5a,
            length: PAGE,
            remote_write: true,
            ..Default::default()
        };
        let translations = vec![0; usize::from(octwords) * OCTWORD];
        let segments = [&control.encode()[..], &context.encode(), &translations];
        self.post(UMR, index << 8, &segments.concat())
    }

    /// Sends `frame`, with as much of it inline as `segment` says.
    fn send(&mut self, mut segment: EthernetSegment, frame: &[u8]) -> Result<(), Syndrome> {
        let context = MkeyContext {
            whole_space: true,
            local_read: true,
            pd: self.pd,
            qpn: ANY_QP,
            ..Default::default()
        };
        let key = CreateMkey {
            context,
            octwords: 0,
        };
        segment.inline_size = segment.inline_size.min(frame.len() as u16 - 1);
        let (headers, rest) = frame.split_at(segment.inline_size.into());
        let entry = DataSegment {
            inline: false,
            byte_count: rest.len() as u32,
            lkey: self.driver.create(Opcode::CREATE_MKEY, key, None) << 8,
            address: DATA,
        };
        self.driver.0.write(DATA, rest);
        let mut segments = [&segment.encode()[..INLINE_HEADERS], headers].concat();
        segments.resize(segments.len().next_multiple_of(SEGMENT_UNIT), 0);
        segments.extend(entry.encode());
        let opcode = match segment.mss {
            0 => SendOpcode::SEND,
            _ => SendOpcode::LSO,
        };
        self.post(opcode, 0, &segments)
    }
}

#[test]
fn a_umr_sets_only_what_its_mask_selects_and_checks_the_keys_state() {
    let mut sender = Sender::with_rc(true);
    let index = sender.free_key(AccessMode::MTT, sender.pd);
    let filled = MkeyContext {
        free: false,
        variant: 0x5a,
        length: PAGE,
        ..sender.query_key(index)
    };
    assert_eq!(sender.fill_key(index, 4), Ok(()));
    assert_eq!(sender.query_key(index), filled);
    assert_eq!(sender.fill_key(index, 4), REFUSED);
    assert_eq!(sender.driver.0.rules(), []);
}

#[test]
fn a_umr_needs_the_right_to_its_key_and_room_in_it() {
    let (process, kernel) = (false, true);
    for (fast_register, mode, own_pd, octwords, outcome) in [
        (process, AccessMode::KLM, true, 4, Ok(())),
        (process, AccessMode::MTT, true, 4, REFUSED),
        (kernel, AccessMode::MTT, false, 4, REFUSED),
        (kernel, AccessMode::MTT, true, 8, REFUSED),
    ] {
        let mut sender = Sender::with_rc(fast_register);
        let other_pd = sender.driver.alloc(Opcode::ALLOC_PD);
        let index = sender.free_key(mode, if own_pd { sender.pd } else { other_pd });
        assert_eq!(
            (
                sender.fill_key(index, octwords),
                sender.query_key(index).free
            ),
            (outcome, outcome.is_err()),
            "{fast_register}, {mode}, {own_pd}, {octwords}"
        );
    }
}

#[test]
fn a_resized_cq_has_its_whole_room_before_the_record_is_written() {
    let mut sender = Sender::with_rc(false);
    let change = ModifyCq {
        cqn: sender.cqn,
        fields: CQ_RING,
    };
    let mut ring = CreateCq::default();
    ring.context.log_size = 2;
    // The new ring of four entries lies where the old one did.
    let payload = [&ring.encode()[..], &CQ_PAGE.to_be_bytes()].concat();
    let driver = &mut sender.driver;
    driver.ok(Opcode::MODIFY_CQ, RESIZE_CQ, change.encode(), &payload, 0);
    assert_eq!(driver.0.get::<Cqe>(CQ_PAGE).tail.opcode, CqeOpcode::RESIZE);
    sender.polled += 1;
    for _ in 0..3 {
        let index = sender.free_key(AccessMode::KLM, sender.pd);
        assert_eq!(sender.fill_key(index, 0), Ok(()));
    }
}

#[test]
fn firmware_answers_the_fabrics_performance_gets_if_it_has_vport_counters() {
    for (card, answers) in [("connectx5-ib", true), ("connectx5-ib-no-virt", false)] {
        // With QP0 the link comes up.
        let mut driver = Sender::with_qp(card, Service::QP0, true).driver;
        let (own, peer, port) = (1, 2, 1);
        for state in [PortState::ARMED, PortState::ACTIVE] {
            let info = PortInfo {
                state,
                lid: own,
                ..Default::default()
            };
            let attribute = SubnetAttribute::PORT_INFO.0;
            let set = smp(Class::SUBNET, attribute, 1, Some(info.encode())).encode();
            let via = MadIfc {
                remote_lid: 0,
                port,
            };
            driver.ok(Opcode::MAD_IFC, 0, via.encode(), &set, MAD_SIZE);
        }
        let attribute = PerformanceAttribute::CLASS_PORT_INFO.0;
        let get = smp(Class::PERFORMANCE, attribute, 0, None).encode();
        let card = driver.0.card();
        card.receive(port, Packet::management(1, peer, own, &get));
        let sent = card.take_output().pop();
        assert_eq!(
            sent.map(|(_, reply)| (reply.lrh.dlid, Smp::decode(&reply.payload).header.method)),
            answers.then_some((peer, Method::GET_RESPONSE))
        );
    }
}

/// TCP with five bytes of data, in IPv4, in Geneve, in IPv4. Its checksums are 0.
const GENEVE: &[u8] = b"\0\0\x5e\0\x53\x02\0\0\x5e\0\x53\x01\x08\0\
    \x45\0\0\x5f\0\x01\x40\0\x40\x11\0\0\xc0\0\x02\x01\xc0\0\x02\x02\
    \xc0\0\x17\xc1\0\x4b\0\0\
    \0\0\x65\x58\0\0\x01\0\
    \0\0\x5e\0\x53\x02\0\0\x5e\0\x53\x01\x08\0\
    \x45\0\0\x2d\0\x01\x40\0\x40\x06\0\0\xc6\x33\x64\x01\xc6\x33\x64\x02\
    \xc0\0\0\x09\0\0\0\x01\0\0\0\x01\x50\x18\xff\xff\0\0\0\0\
    hello";
const GENEVE_HEADERS: u16 = 104;

/// What `mlx5e` says of that frame.
fn offsets() -> EthernetSegment {
    EthernetSegment::decode(&[0x11, 0x07, 0x2a, 0x20, 0x70, 0x20, 0, 0])
}

fn words<const N: usize>(frame: &[u8], places: [usize; N]) -> [u16; N] {
    places.map(|at| u16::from_be_bytes([frame[at], frame[at + 1]]))
}

#[test]
fn offsets_count_only_where_the_card_and_the_sq_allow_them() {
    // Outer IP, outer UDP, inner IP and TCP.
    let (all, outer_only) = ([0xb689, 0, 0xe65f, 0x577f], [0xb689, 0, 0, 0]);
    for (card, allow_swp, checksums) in [
        ("connectx5", true, all),
        ("connectx5-swp-csum", true, all),
        ("connectx5", false, outer_only),
        ("connectx5-swp-off", false, outer_only),
    ] {
        let mut sender = Sender::with_sq(card, allow_swp);
        assert_eq!(sender.send(offsets(), GENEVE), Ok(()));
        let found = words(&sender.frames[0], [24, 40, 74, 100]);
        assert_eq!(found, checksums, "{card}, {allow_swp}");
    }
}

#[test]
fn lso_in_a_tunnel_fits_both_sets_of_headers_to_each_segment() {
    let segment = EthernetSegment {
        mss: 3,
        inline_size: GENEVE_HEADERS,
        ..offsets()
    };
    let mut sender = Sender::with_sq("connectx5", true);
    assert_eq!(sender.send(segment, GENEVE), Ok(()));
    // The outer length and id, UDP's length, the inner length and id, and TCP's sequence number and
    // flags.
    let fields = |frame: &Vec<u8>| words(frame, [16, 18, 38, 66, 68, 90, 96]);
    assert_eq!(
        Vec::from_iter(sender.frames.iter().map(fields)),
        [[93, 1, 73, 43, 1, 1, 0x5010], [92, 2, 72, 42, 2, 4, 0x5018]]
    );
    // Without `swp_lso` the card finds UDP, which it cannot cut.
    let mut sender = Sender::with_sq("connectx5-swp-csum", true);
    assert_eq!(sender.send(segment, GENEVE), Err(MALFORMED));
}

#[test]
fn each_offset_must_lie_in_the_frame() {
    for byte in 0..4 {
        let mut segment = offsets().encode();
        segment[byte] = GENEVE.len().div_ceil(SWP_UNIT) as u8;
        let mut sender = Sender::with_sq("connectx5", true);
        let outcome = sender.send(EthernetSegment::decode(&segment), GENEVE);
        assert_eq!((outcome, sender.frames.len()), (Err(MALFORMED), 0));
    }
}

proptest! {
    #![proptest_config(crate::tests::seeded(128))]

    /// Each case changes a few bytes of a good segment, and cuts the frame short.
    #[test]
    fn any_ethernet_segment_gives_frames_or_an_error(
        changes in prop::collection::vec((0..6usize, 0..0x40u8), 0..3),
        mss in 0..4u16,
        inline_size in prop_oneof![Just(GENEVE_HEADERS), 0..GENEVE_HEADERS],
        len in prop_oneof![Just(GENEVE.len()), 1..GENEVE.len()],
    ) {
        let mut segment = EthernetSegment { mss, inline_size, ..offsets() }.encode();
        for (byte, value) in changes {
            segment[byte] = value;
        }
        let mut sender = Sender::with_sq("connectx5", true);
        let outcome = sender.send(EthernetSegment::decode(&segment), &GENEVE[..len]);
        prop_assert_eq!(outcome.is_err(), sender.frames.is_empty());
        prop_assert_eq!(sender.driver.0.rules(), []);
    }
}
