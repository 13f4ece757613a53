// SPDX-License-Identifier: GPL-2.0

//! The keys of a profile that set a limit, or that move a register.

use super::{
    host::{pages, Host, OUTBOX, PAGE, PD, REGION, UAR},
    queues::{pair, Done, End, CQN, QPN, RC},
};
use crate::{
    fabric::Options,
    profile::{Chip, Profile},
    stats::Rule,
};
use prm::{
    cmd::{Control, Hcr, Mgm, MgmMember, Opcode},
    connectx, infinihost,
    qp::QpOptions,
    wqe::{SendOpcode, Syndrome},
    Layout,
};

/// Gives the card a line of a profile, on top of the shipped profile that it was made from.
fn change(host: &mut Host, line: &str) {
    let card = host.card();
    let text = format!("base = '{}'\n{line}", card.profile().name);
    let changed = Profile::parse(&card.profile().name, &text).unwrap();
    *card.profile_mut() = changed;
}

fn limit(host: &mut Host, key: &str, value: u32) {
    let section = match host.card().profile().name.starts_with("connectx") {
        true => "query_dev_cap",
        false => "query_dev_lim",
    };
    change(host, &format!("{section}.{key} = {value}"));
}

/// Makes the QP of an [`End`] again, and brings it to Ready to Send.
fn qp(host: &mut Host) {
    host.must(Opcode::QUERY_QP, QPN, &[]);
    let mut context = host.read(OUTBOX, 0x200);
    context[..QpOptions::SIZE].fill(0);
    host.immediate(Opcode::TO_RST_QP, 3, QPN, 0);
    for opcode in [Opcode::RST2INIT_QP, Opcode::INIT2RTR_QP, Opcode::RTR2RTS_QP] {
        host.command(opcode, QPN, &context);
    }
}

/// Gives the card a copy of the first region.
fn region(host: &mut Host) {
    host.must(Opcode::HW2SW_MPT, REGION, &[]);
    let mut entry = host.read(OUTBOX, connectx::Mpt::SIZE);
    entry[0] = 0;
    host.command(Opcode::SW2HW_MPT, REGION, &entry);
}

/// Makes an SRQ of 32 WQEs of 64 bytes, on a ConnectX in XRC domain 2.
fn srq(host: &mut Host) {
    const SRQN: u32 = 0x50;
    let context = match host.chip() {
        Chip::Connectx => connectx::SrqContext {
            log_size: 5,
            log_stride: 2,
            xrcd: 2,
            cqn: CQN,
            pd: PD,
            ring: pages(PAGE),
            ..Default::default()
        }
        .encode()
        .to_vec(),
        _ => infinihost::MemfreeSrqContext {
            log_size: 5,
            log_stride: 2,
            uar: UAR,
            pd: PD,
            ..Default::default()
        }
        .encode()
        .to_vec(),
    };
    host.command(Opcode::SW2HW_SRQ, SRQN, &context);
}

/// Writes a multicast group of four QPs.
fn group(host: &mut Host) {
    let connectx = host.chip() == Chip::Connectx;
    let header = Mgm {
        members: if connectx { 4 } else { 0 },
        ..Default::default()
    };
    let member = MgmMember {
        valid: !connectx,
        qpn: QPN,
        ..Default::default()
    };
    let entry = [&header.encode()[..], &member.encode().repeat(4)].concat();
    host.command(Opcode::WRITE_MGM, 1, &entry);
}

/// Brings an InfiniHost's port up, for 1X and 4X.
fn port(host: &mut Host) {
    let init = infinihost::InitIb {
        mtu_cap: 1,
        vl_cap: 1,
        port_width: 3,
        ..Default::default()
    };
    host.command(Opcode::INIT_IB, 1, &init.encode());
}

#[test]
fn a_command_may_reach_a_limit_but_not_pass_it() {
    type Work = fn(&mut Host);
    const ALL: &[&str] = &["tavor", "sinai", "connectx3"];
    const SIZED: &[&str] = &["sinai", "connectx3"];
    // The cards, the key, the last value that allows the work, and the first that does not.
    let cases: [(&[&str], &str, u32, u32, Work); 19] = [
        (ALL, "reserved_pds", 7, 8, qp),
        (ALL, "log_max_pds", 3, 2, region),
        (ALL, "reserved_uars", 3, 4, qp),
        (ALL, "log_max_requester_per_qp", 2, 1, qp),
        (ALL, "log_min_page_size", 12, 13, region),
        (ALL, "log_max_qps_per_mcg", 2, 1, group),
        (&["tavor"], "log_reserved_mtts", 6, 7, region),
        (SIZED, "log_reserved_mtts", 9, 10, region),
        (SIZED, "log_max_qp_size", 5, 4, qp),
        (SIZED, "max_sq_desc_size", 80, 64, qp),
        (SIZED, "max_rq_desc_size", 80, 64, qp),
        (SIZED, "max_rq_desc_size", 48, 32, srq),
        (SIZED, "reserved_pds", 7, 8, srq),
        (&["sinai"], "log_max_srq_size", 4, 3, srq),
        (&["connectx3"], "log_max_srq_size", 5, 4, srq),
        (&["connectx3"], "reserved_xrcds", 2, 3, srq),
        (&["connectx3"], "log_max_xrcds", 2, 1, srq),
        (&["connectx3"], "max_counters", 6, 5, |host| {
            host.command(Opcode::QUERY_IF_STAT, 5, &[]);
        }),
        (&["tavor", "sinai"], "max_port_width", 3, 1, port),
    ];
    for (cards, key, allows, refuses, work) in cases {
        for card in cards {
            for (value, rules) in [(allows, &[][..]), (refuses, &[Rule::Parameter])] {
                let mut host = Host::open(card);
                End::new(&mut host, RC);
                limit(&mut host, key, value);
                work(&mut host);
                let mut broken = host.rules();
                broken.dedup();
                assert_eq!(broken, rules, "{card}: {key} = {value}");
            }
        }
    }
}

/// Sends 32 bytes from two entries into two, with a limit on the sender or on the receiver.
fn send(card: &str, at: usize, key: &str, value: u32) -> Vec<Done> {
    let (mut host, mut a, mut b) = pair(card, RC, &Options::default());
    host.at = at;
    limit(&mut host, key, value);
    let buffer = host.alloc(PAGE);
    b.receive(&mut host, &b.entry(buffer, 16).repeat(2));
    a.send(&mut host, SendOpcode::SEND, &a.entry(buffer, 16).repeat(2));
    host.settle();
    [a, b][at].poll(&mut host)
}

#[test]
fn a_request_that_passes_a_limit_ends_with_an_error() {
    use Syndrome as S;
    for (card, at, key, allows, syndrome) in [
        ("sinai", 0, "max_sq_sg", 2, S::LOCAL_QP_OPERATION),
        ("connectx3", 0, "max_sq_sg", 2, S::LOCAL_QP_OPERATION),
        ("connectx3", 0, "log_max_message", 5, S::LOCAL_LENGTH),
        ("tavor", 1, "max_sq_sg", 2, S::LOCAL_LENGTH),
        ("sinai", 1, "max_rq_sg", 2, S::LOCAL_LENGTH),
        ("connectx3", 1, "max_rq_sg", 2, S::LOCAL_LENGTH),
    ] {
        assert_eq!(send(card, at, key, allows), [Ok(32)], "{card}: {key}");
        let passed = send(card, at, key, allows - 1);
        assert_eq!(passed, [Err(syndrome)], "{card}: {key}");
    }
}

fn read(host: &mut Host, bar: u32, offset: u64) -> u32 {
    let mut word = [0; 4];
    host.card().read_bar(bar, offset, &mut word);
    u32::from_be_bytes(word)
}

#[test]
fn the_clock_and_the_error_buffer_can_be_in_bar_2() {
    let mut host = Host::open("connectx3");
    let moved = "clock = 0x1f50, clock_bar = 1, error_buffer = 0x1020, error_buffer_bar = 1";
    change(&mut host, &format!("query_fw = {{ {moved} }}"));
    host.inject("catastrophic");
    for (offset, usual) in [(0x1f54, 0x78f54), (0x1020, 0x1f020)] {
        let places = [(2, offset), (0, offset), (0, usual)];
        let set = places.map(|(bar, offset)| read(&mut host, bar, offset) != 0);
        assert_eq!(set, [true, false, false], "{offset:#x}");
    }
}

/// Ends a command by event on a ConnectX-2 with this `line` in its profile, and then runs `lower`.
/// Says whether INTx is still up.
fn line_is_up(line: &str, lower: impl FnOnce(&mut Host)) -> (bool, Vec<Rule>) {
    let mut host = Host::open("connectx2");
    change(&mut host, line);
    host.post(Hcr {
        control: Control {
            opcode: Opcode::NOP,
            event: true,
            ..Default::default()
        },
        ..Default::default()
    });
    host.settle();
    lower(&mut host);
    // This chip counts a line that is up when INTx Disable is set.
    host.card().write_config(4, &[6, 4]);
    (host.stats().intx_while_disabled > 0, host.rules())
}

#[test]
fn intx_is_lowered_only_where_firmware_says() {
    let after_write = |bar, offset| {
        line_is_up(
            "query_fw = { clear_int = 0x1000, clear_int_bar = 1 }",
            |host| host.card().write_bar(bar, offset, &[0x80, 0, 0, 0]),
        )
    };
    assert_eq!(after_write(2, 0x1000), (false, vec![]));
    assert_eq!(after_write(0, 0x1000), (true, vec![Rule::Register]));
    assert_eq!(after_write(0, 0xf0058), (true, vec![Rule::Register]));
}

#[test]
fn a_pin_that_is_not_wired_raises_no_line() {
    for (pin, up) in [(63, true), (255, false)] {
        let line = format!("query_adapter.inta_pin = {pin}");
        assert_eq!(line_is_up(&line, |_| ()), (up, vec![]));
    }
}
