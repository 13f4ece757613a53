// SPDX-License-Identifier: GPL-2.0

//! The command interface, its rules and its faults.

use super::{
    host::{Host, EQN, OUTBOX, PAGE, PD, RAM, REGION, SLOT},
    CHIPS,
};
use crate::{fabric::Options, fault::Fault, stats::Rule};
use prm::{
    cmd::{Control, Hcr, Opcode, Status, HCR_BASE},
    connectx,
    event::CommandEvent,
    infinihost, regs, Layout,
};
use std::time::Duration;

fn stopped(card: &str) -> Host {
    Host::new(&[card], &Options::default())
}

fn by_event(opcode: Opcode, token: u16) -> Hcr {
    Hcr {
        token,
        control: Control {
            opcode,
            event: true,
            go: true,
            ..Default::default()
        },
        ..Default::default()
    }
}

fn tokens(host: &mut Host) -> Vec<u16> {
    host.events()
        .iter()
        .map(|event| CommandEvent::decode(&event.data).token)
        .collect()
}

#[test]
fn a_tidy_driver_breaks_no_rule() {
    for card in CHIPS {
        let mut host = Host::open(card);
        assert_eq!((host.stats().objects.eq, host.stats().objects.mpt), (1, 1));
        host.must(Opcode::HW2SW_EQ, EQN, &[]);
        host.must(Opcode::HW2SW_MPT, REGION, &[]);
        host.must(Opcode::CLOSE_HCA, 0, &[]);
        assert_eq!(host.rules(), []);
        assert_eq!(host.stats().mapped_bytes == 0, card == "tavor");
    }
}

#[test]
fn each_rule_catches_its_mistake() {
    type Mistake = fn(&mut Host);
    let mistakes: [(Rule, Mistake); 15] = [
        (Rule::GoBit, |host| {
            host.post(Hcr {
                control: Control {
                    opcode: Opcode::NOP,
                    ..Default::default()
                },
                ..Default::default()
            });
            host.write_register(HCR_BASE, 0);
        }),
        (Rule::Toggle, |host| {
            let control = Control {
                go: true,
                ..host.hcr().control
            };
            host.write_register(HCR_BASE + 0x18, u32::from_be_bytes(control.encode()));
        }),
        (Rule::Register, |host| {
            host.card().write_bar(0, HCR_BASE as u64, &[0])
        }),
        (Rule::AfterReset, |host| {
            host.write_register(regs::RESET, 1);
            host.enable();
            host.immediate(Opcode::QUERY_FW, 0, 0, 0);
        }),
        (Rule::PciDisabled, |host| {
            host.card().write_config(4, &[2, 0]);
            host.immediate(Opcode::QUERY_FW, 0, 0, 0);
        }),
        (Rule::CommandSlots, |host| {
            (0..17).for_each(|token| host.post(by_event(Opcode::NOP, token)))
        }),
        (Rule::UnknownCommand, |host| {
            assert_eq!(host.command(Opcode::SYS_EN, 0, &[]), Status::BAD_OP)
        }),
        (Rule::Order, |host| {
            assert_eq!(host.command(Opcode::RUN_FW, 0, &[]), Status::BAD_SYS_STATE)
        }),
        (Rule::ObjectState, |host| {
            assert_eq!(
                host.command(Opcode::HW2SW_CQ, 0x90, &[]),
                Status::BAD_RES_STATE
            )
        }),
        (Rule::Parameter, |host| {
            assert_eq!(
                host.command(Opcode::SW2HW_MPT, 1, &[]),
                Status::BAD_RESOURCE
            )
        }),
        (Rule::ReservedField, |host| {
            assert_eq!(
                host.command(Opcode::SW2HW_EQ, EQN + 1, &[0, 0, 0, 1]),
                Status::BAD_PARAM
            )
        }),
        (Rule::UnmappedIcm, |host| {
            host.immediate(Opcode::UNMAP_ICM, 0, (SLOT / PAGE) as u32, SLOT);
            assert_eq!(host.command(Opcode::SW2HW_CQ, 0x90, &[]), Status::ICM_ERROR);
        }),
        (Rule::IcmInUse, |host| {
            host.immediate(Opcode::UNMAP_ICM, 0, (SLOT / PAGE) as u32, 3 * SLOT);
        }),
        (Rule::StrayDma, |host| {
            host.immediate(Opcode::MGID_HASH, 0, 0, RAM);
        }),
        (Rule::Leak, |host| host.must(Opcode::CLOSE_HCA, 0, &[])),
    ];
    for (rule, mistake) in mistakes {
        let mut host = Host::open("connectx3");
        mistake(&mut host);
        assert_eq!(host.rules(), [rule]);
    }
}

#[test]
fn tables_may_not_overlap() {
    let mut host = stopped("sinai");
    host.start_firmware();
    let init = infinihost::InitHca {
        cqc_base: 1,
        ..Layout::decode(&host.init_hca())
    };
    assert_eq!(
        host.command(Opcode::INIT_HCA, 0, &init.encode()),
        Status::BAD_PARAM
    );
    assert_eq!(
        host.stats().violations[0].detail,
        "the CQ table at 0x100 overlaps QP"
    );
}

#[test]
fn a_reset_forgets_everything() {
    let mut host = Host::open("connectx3");
    host.write_register(regs::RESET, 1);
    host.run_for(Duration::from_secs(1));
    assert_eq!(
        (host.stats().objects, host.stats().mapped_bytes),
        Default::default()
    );
    host.enable();
    host.bring_up();
    assert_eq!(host.rules(), []);
}

#[test]
fn a_late_command_is_overtaken_and_a_hung_one_never_ends() {
    for card in CHIPS {
        let mut host = Host::open(card);
        host.inject("late:NOP=50");
        host.inject("hang:any#3");
        (1..=3).for_each(|token| host.post(by_event(Opcode::NOP, token)));
        host.settle();
        assert_eq!(tokens(&mut host), [2]);
        host.run_for(Duration::from_secs(100));
        assert_eq!(tokens(&mut host), [1]);
        let stats = host.stats();
        assert_eq!(
            (
                stats.max_in_flight,
                stats.out_of_order,
                stats.completed.event
            ),
            (3, 1, 2)
        );
    }
}

#[test]
fn events_wait_for_a_full_eq() {
    let mut host = Host::open("sinai");
    for token in 0..128 {
        host.post(by_event(Opcode::NOP, token));
        host.settle();
    }
    assert_eq!(
        (tokens(&mut host).len(), host.stats().events_held),
        (127, 1)
    );
    host.write_register(0x72000 + 8 * EQN as usize, 127);
    assert_eq!(tokens(&mut host), [127]);
}

#[test]
fn a_failed_command_does_nothing_and_strikes_once() {
    let mut host = Host::open("sinai");
    host.inject("fail:SW2HW_MPT#2=exceed_lim");
    host.register(REGION + 1, PD, 0, PAGE, false);
    assert_eq!(
        host.command(Opcode::SW2HW_MPT, REGION + 2, &[]),
        Status::EXCEED_LIM
    );
    host.register(REGION + 2, PD, 0, PAGE, false);
    assert_eq!((host.stats().objects.mpt, host.rules()), (3, vec![]));
}

#[test]
fn a_stuck_command_keeps_the_go_bit() {
    let mut host = Host::open("sinai");
    host.inject("stuck:NOP");
    host.post(by_event(Opcode::NOP, 1));
    host.settle();
    assert!(host.hcr().control.go);
}

#[test]
fn busy_firmware_keeps_the_go_bit_and_then_goes_on() {
    for card in CHIPS {
        let mut host = Host::open(card);
        host.inject("busy:NOP=15000");
        host.post(by_event(Opcode::NOP, 1));
        host.run_for(Duration::from_millis(14_999));
        assert_eq!((host.hcr().control.go, tokens(&mut host)), (true, vec![]));
        host.settle();
        assert_eq!((host.hcr().control.go, tokens(&mut host)), (false, vec![1]));
        host.must(Opcode::NOP, 0, &[]);
        assert_eq!((host.stats().faults_injected, host.rules()), (1, vec![]));
    }
}

#[test]
fn accesses_to_a_chip_in_reset_are_counted() {
    for card in CHIPS {
        let mut host = Host::open(card);
        host.write_register(regs::RESET, regs::RESET_VALUE);
        for time in [700, 300] {
            host.card().read_config(0, &mut [0; 4]);
            host.run_for(Duration::from_millis(time));
            host.hcr();
            host.ring(regs::CQ_DOORBELL, regs::CqDoorbell::default());
            let stats = host.stats();
            assert_eq!((stats.resets, stats.reset_accesses), (1, 2));
        }
        assert_eq!(host.rules(), []);
    }
}

#[test]
fn a_line_that_intx_disable_does_not_hold_down_is_counted() {
    for (card, count) in [
        ("tavor", 1),
        ("arbel-compat", 0),
        ("sinai", 0),
        ("connectx3", 1),
    ] {
        let mut host = Host::open(card);
        host.post(by_event(Opcode::NOP, 1));
        host.settle();
        let stats = host.stats();
        assert_eq!(
            (stats.interrupts_by_kind.intx, stats.intx_while_disabled),
            (1, 0)
        );
        for _ in 0..2 {
            host.card().write_config(4, &[6, 4]);
            assert_eq!(host.stats().intx_while_disabled, count, "{card}");
        }
    }
}

#[test]
fn interrupts_can_be_dropped() {
    for (fault, interrupts) in [("drop-msix", 1), ("drop-intx", 0)] {
        let mut host = Host::open("tavor");
        host.inject(fault);
        host.post(by_event(Opcode::NOP, 9));
        host.settle();
        assert_eq!(
            (tokens(&mut host), host.stats().interrupts_by_kind.intx),
            (vec![9], interrupts)
        );
    }
}

#[test]
fn a_dead_card_shows_it() {
    let mut host = Host::open("sinai");
    let error_word = |host: &mut Host| {
        let mut word = [0; 4];
        host.card().read_bar(0, 0x82a50, &mut word);
        u32::from_be_bytes(word)
    };
    assert_eq!(error_word(&mut host), 0);
    host.inject("catastrophic");
    assert_eq!(error_word(&mut host), 1);
    assert!(host.immediate(Opcode::NOP, 0, 0, 0).control.go);
    host.inject("vanish");
    assert_eq!(error_word(&mut host), !0);
}

#[test]
fn doorbell_words_may_share_an_offset() {
    let mut host = Host::open("sinai");
    for word in [&by_event(Opcode::NOP, 4).encode()[..], &[0; 4]]
        .concat()
        .chunks(4)
    {
        host.card().write_bar(2, 0xc, word);
    }
    host.settle();
    assert_eq!(
        (tokens(&mut host), host.stats().posted.doorbell),
        (vec![4], 1)
    );
}

#[test]
fn attached_memory_is_as_the_profile_says() {
    assert_eq!(
        stopped("arbel").command(Opcode::ENABLE_LAM, 0, &[]),
        Status::LAM_NOT_PRE
    );
    let mut host = stopped("arbel-lam");
    host.must(Opcode::ENABLE_LAM, 0, &[]);
    let memory: infinihost::QueryDdr = host.get(OUTBOX);
    assert_eq!(
        (memory.start, memory.end, memory.hidden),
        (0xe000_0000, 0xe7ff_ffff, false)
    );
    assert_eq!(host.command(Opcode::SYS_DIS, 0, &[]), Status::BAD_OP);
    host.must(Opcode::DISABLE_LAM, 0, &[]);
    assert_eq!(host.rules(), []);

    let reply = stopped("tavor-ddr-error").immediate(Opcode::SYS_EN, 0, 0, 0);
    assert_eq!(
        (reply.control.status, reply.out_param),
        (Status::DDR_MEM_ERR, 0xd5)
    );
}

#[test]
fn the_clock_runs_at_the_rate_that_firmware_reports() {
    let mut host = Host::open("connectx3");
    host.must(Opcode::QUERY_HCA, 0, &[]);
    assert_eq!(host.get::<connectx::InitHca>(OUTBOX).core_clock_mhz, 427);
    let clock = |host: &mut Host| {
        let mut bytes = [0; 8];
        host.card().read_bar(0, 0x78f50, &mut bytes);
        u64::from_be_bytes(bytes)
    };
    let before = clock(&mut host);
    host.run_for(Duration::from_secs(20));
    assert_eq!(clock(&mut host) - before, 20 * 427_000_000);
}

#[test]
fn a_mistyped_fault_names_the_choices() {
    for (spec, part) in [
        ("explode", "unknown fault `explode`: the choices are fail:"),
        ("hang:NOP=3", "unknown fault"),
        (
            "fail:NOPE",
            "unknown opcode `NOPE`: the choices are SYS_EN, ",
        ),
        (
            "fail:NOP#0",
            "`0` in `fail:NOP#0` must be a number from 1 up",
        ),
        ("fail:NOP=OK", "unknown status `OK`"),
        (
            "late:NOP=soon",
            "`soon` in `late:NOP=soon` is not milliseconds",
        ),
    ] {
        let error = spec.parse::<Fault>().unwrap_err().to_string();
        assert!(error.contains(part) && !error.contains('\n'), "{error}");
    }
    assert_eq!(
        "fail:QUERY_DEV_CAP".parse::<Fault>().unwrap(),
        "fail:query_dev_lim#1".parse().unwrap()
    );
}
