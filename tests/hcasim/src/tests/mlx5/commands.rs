// SPDX-License-Identifier: GPL-2.0

//! Starting and stopping a function, wrong commands, faults and command events.

use super::*;

#[test]
fn a_function_starts_and_stops_and_every_page_comes_back() {
    let mut driver = Driver::booted("connectx5");
    let wanted = driver.ok(Opcode::QUERY_PAGES, INIT_PAGES, NONE, &[], 0);
    assert_eq!(u64::from(Pages::decode(&wanted).count), ALL - BOOT);
    driver.give(BOOT..ALL);
    driver.ok(Opcode::INIT_HCA, 0, NONE, &[0; 16], 0);
    assert_eq!(driver.0.stats().mapped_bytes, ALL * PAGE);

    assert_eq!(driver.bare(Opcode::TEARDOWN_HCA), Status::OK);
    let lists = [(); 4].map(|()| driver.take().1);
    assert_eq!(lists.each_ref().map(Vec::len), [500, 500, 206, 0]);
    assert_eq!(lists.concat(), Vec::from_iter(0..ALL));
    assert_eq!(driver.bare(Opcode::DISABLE_HCA), Status::OK);
    assert_eq!(
        (driver.0.stats().mapped_bytes, driver.0.rules()),
        (0, vec![])
    );
}

#[test]
fn capabilities_are_the_profiles() {
    for (card, bits, khz) in [
        ("connectx5", 0xe0, 156_250u32),
        ("connectx5-no-swp", 0, 156_250),
        ("connectx5-swp-csum", 0xc0, 78_125),
        ("connectx5-swp-off", 0x60, 156_250),
    ] {
        let mut driver = Driver::booted(card);
        assert_eq!(driver.capabilities(CapabilityPage::ETHERNET).1[4], bits);
        assert_eq!(
            driver.capabilities(CapabilityPage::GENERAL).1[0x9c..0xa0],
            khz.to_be_bytes()
        );
        let mut ticks = [[0; 8]; 2];
        for ticks in &mut ticks {
            driver.0.card().read_bar(0, CLOCK as u64, ticks);
            driver.0.run_for(Duration::from_millis(1));
        }
        assert_eq!(
            u64::from_be_bytes(ticks[1]) - u64::from_be_bytes(ticks[0]),
            u64::from(khz)
        );
    }
}

#[test]
fn a_wrong_command_is_refused_and_recorded() {
    type Case = (fn(&str) -> Driver, fn(&mut Driver) -> Status, Status, Rule);
    let cases: [Case; 13] = [
        (
            Driver::new,
            |d| d.give(0..1),
            Status::BAD_SYS_STATE,
            Rule::Order,
        ),
        (
            Driver::booted,
            |d| d.bare(Opcode::ENABLE_HCA),
            Status::BAD_SYS_STATE,
            Rule::Order,
        ),
        (
            Driver::booted,
            |d| {
                d.give(BOOT..ALL - 1);
                d.call(Opcode::INIT_HCA, 0, NONE, &[0; 16], 0).0
            },
            Status::NO_RESOURCES,
            Rule::Order,
        ),
        (
            Driver::booted,
            |d| d.bare(Opcode::INIT_HCA),
            Status::BAD_INPUT_LEN,
            Rule::Parameter,
        ),
        (
            Driver::booted,
            |d| d.bare(Opcode::QUERY_ADAPTER),
            Status::BAD_OUTPUT_LEN,
            Rule::Parameter,
        ),
        (
            Driver::booted,
            |d| d.bare(Opcode::DISABLE_HCA),
            Status::BAD_SYS_STATE,
            Rule::Leak,
        ),
        (
            Driver::booted,
            |d| d.give(BOOT - 1..BOOT),
            Status::BAD_PARAM,
            Rule::ObjectState,
        ),
        (
            Driver::booted,
            |d| d.give(RAM..RAM + 1),
            Status::INTERNAL_ERR,
            Rule::StrayDma,
        ),
        (
            Driver::booted,
            |d| d.set_capabilities(|caps| caps.log_max_qps += 1),
            Status::BAD_PARAM,
            Rule::Parameter,
        ),
        (
            Driver::booted,
            |d| d.call(Opcode::NOP, 0, [1; 8], &[], 0).0,
            Status::BAD_PARAM,
            Rule::ReservedField,
        ),
        (
            |_| Driver::booted("connectx5-no-offloads"),
            |d| d.capabilities(CapabilityPage::ETHERNET).0,
            Status::BAD_OP,
            Rule::UnknownCommand,
        ),
        (
            Driver::open,
            |d| d.take().0,
            Status::BAD_SYS_STATE,
            Rule::Order,
        ),
        (
            Driver::open,
            |d| {
                d.bare(Opcode::ALLOC_PD);
                d.bare(Opcode::TEARDOWN_HCA)
            },
            Status::OK,
            Rule::Leak,
        ),
    ];
    for (number, (start, misdeed, status, rule)) in cases.into_iter().enumerate() {
        let mut driver = start("connectx5");
        assert_eq!(
            (misdeed(&mut driver), driver.0.rules()),
            (status, vec![rule]),
            "case {number}"
        );
    }
}

#[test]
fn a_wrong_entry_or_block_is_not_delivered() {
    type Case = (fn(&mut Driver, Entry) -> Entry, Delivery);
    let cases: [Case; 6] = [
        (
            |_, entry| Entry {
                input_block: 0,
                ..entry
            },
            Delivery::BAD_SIGNATURE,
        ),
        (
            |_, entry| {
                Entry {
                    transport: 0,
                    ..entry
                }
                .signed()
            },
            Delivery::BAD_TRANSPORT,
        ),
        (
            |_, entry| {
                Entry {
                    input_length: 4,
                    ..entry
                }
                .signed()
            },
            Delivery::BAD_INPUT_LENGTH,
        ),
        (
            |_, entry| {
                Entry {
                    output_block: OUTPUT + 512,
                    ..entry
                }
                .signed()
            },
            Delivery::BAD_OUTPUT_POINTER,
        ),
        (
            |_, entry| {
                Entry {
                    output_block: OUTPUT + 1024,
                    ..entry
                }
                .signed()
            },
            Delivery::BAD_BLOCK_NUMBER,
        ),
        (
            |d, entry| {
                d.0.write(OUTPUT + 1024 + 573, &[0]);
                entry
            },
            Delivery::BAD_TOKEN,
        ),
    ];
    for (spoil, delivery) in cases {
        let mut driver = Driver::booted("connectx5");
        let entry = driver.prepare(Opcode::QUERY_ADAPTER, 0, NONE, &[], 1024);
        let entry = spoil(&mut driver, entry);
        assert_eq!(
            (driver.post(entry).control.delivery, driver.0.rules()),
            (delivery, vec![Rule::Delivery])
        );
    }
}

#[test]
fn replies_are_signed_and_blocks_are_checked_on_request() {
    let mut driver = Driver::booted("connectx5");
    driver.ok(Opcode::QUERY_ADAPTER, 0, NONE, &[], 256);
    let xor = |address, len| {
        driver
            .0
            .read(address, len)
            .iter()
            .fold(0, |sum, byte| sum ^ byte)
    };
    assert_eq!(
        [xor(QUEUE + 64, 64), xor(OUTPUT, 576), xor(OUTPUT + 512, 63)],
        [0xff; 3]
    );

    driver.set_capabilities(|caps| caps.command_checksum = CHECKSUM_ENABLED);
    let entry = driver.prepare(Opcode::QUERY_ADAPTER, 0, NONE, &[], 256);
    assert_eq!(driver.post(entry).control.delivery, Delivery::BAD_SIGNATURE);
    let control: BlockControl = driver.0.get(OUTPUT + 512);
    driver.0.write(OUTPUT + 512, &control.signed(&[]).encode());
    assert_eq!(driver.post(entry).control.delivery, Delivery::OK);
}

#[test]
fn faults_strike_by_name_and_an_entry_in_flight_is_the_cards() {
    let mut driver = Driver::open("connectx5");
    driver.0.inject("fail:ALLOC_PD=NOT_READY");
    assert_eq!(
        [Opcode::NOP, Opcode::ALLOC_PD].map(|opcode| driver.bare(opcode)),
        [Status::OK, Status::NOT_READY]
    );

    let entry = driver.prepare(Opcode::NOP, 0, NONE, &[], 0);
    for (spec, meddle, rules) in [
        ("late:NOP=50", false, vec![]),
        ("late:any=50", true, vec![Rule::CommandSlots, Rule::GoBit]),
    ] {
        driver.0.inject(spec);
        assert!(driver.post(entry).control.card_owns);
        if meddle {
            driver.post(
                Entry {
                    input_block: 0,
                    ..entry
                }
                .signed(),
            );
        }
        driver.0.run_for(Duration::from_millis(50));
        assert_eq!(driver.0.get::<Entry>(QUEUE + 64).control.card_owns, meddle);
        assert_eq!(driver.0.rules(), rules);
    }
}

#[test]
fn a_function_level_reset_revives_dead_firmware() {
    let mut driver = Driver::open("connectx5");
    driver.0.inject("catastrophic");
    let health: Health = driver.register(HEALTH);
    assert_eq!((health.syndrome, health.rfr), (1, true));
    let entry = driver.prepare(Opcode::ENABLE_HCA, 0, NONE, &[], 0);
    assert!(driver.post(entry).control.card_owns);

    driver.0.card().write_config(0x68, &[0, 0x80]);
    // Linux restores the command register, and finds the BARs as they were.
    driver.0.card().write_config(4, &[6]);
    driver.0.run_for(Duration::from_millis(100));
    assert!(driver.register::<Readiness>(READINESS).initializing);
    assert_eq!(
        (
            driver.register::<Health>(HEALTH).syndrome,
            driver.0.stats().mapped_bytes
        ),
        (0, 0)
    );
    driver.give_queue();
    assert_eq!(driver.0.rules(), [Rule::AfterReset]);

    driver.0.run_for(Duration::from_millis(100));
    driver.give_queue();
    assert!(driver.post(entry).control.card_owns);
    assert_eq!(driver.0.rules(), [Rule::AfterReset; 2]);
    driver.0.run_for(Duration::from_millis(10));
    assert_eq!(driver.bare(Opcode::ENABLE_HCA), Status::OK);
}

#[test]
fn each_sign_of_ill_health_shows_by_itself() {
    /// The syndrome, `rfr`, whether the counter moves, and the interface state.
    fn signs(driver: &mut Driver) -> (u8, bool, bool, NicInterface) {
        let before: HealthCounter = driver.register(HEALTH_COUNTER);
        driver.0.settle();
        let moves = before != driver.register(HEALTH_COUNTER);
        let health: Health = driver.register(HEALTH);
        let queue: QueueAddress = driver.register(QUEUE_ADDRESS);
        (health.syndrome, health.rfr, moves, queue.interface_mode)
    }
    let well = (0, false, true, NicInterface::FULL_DRIVER);
    for (fault, ill, outlasts_reset) in [
        ("firmware-assert", (1, false, true, well.3), true),
        ("stall-health", (0, false, false, well.3), true),
        (
            "nic-disabled",
            (0, false, true, NicInterface::DISABLED),
            false,
        ),
    ] {
        let mut driver = Driver::open("connectx5");
        assert_eq!(signs(&mut driver), well);
        driver.0.inject(fault);
        assert_eq!(signs(&mut driver), ill, "{fault}");
        assert_eq!(driver.bare(Opcode::NOP), Status::OK);

        driver.0.card().write_config(0x68, &[0, 0x80]);
        driver.0.run_for(Duration::from_millis(100));
        assert_eq!(signs(&mut driver), if outlasts_reset { ill } else { well });
        driver.0.inject("clear");
        assert_eq!(
            (signs(&mut driver), driver.0.stats().reset_accesses),
            (well, 0)
        );
    }
}

#[test]
fn command_events_go_round_an_eq() {
    let mut driver = Driver::open("connectx5");
    let uar = driver.ok(Opcode::ALLOC_UAR, 0, NONE, &[], 0)[3];
    // Four entries in one page, for events of type 10.
    let mut payload = [0; 0x108];
    (payload[0x0c], payload[0x0f], payload[0x4e]) = (2, uar, 4);
    payload[0x100..].copy_from_slice(&EQ.to_be_bytes());
    let eqn = driver.ok(Opcode::CREATE_EQ, 0, NONE, &payload, 0)[3];
    assert_eq!(driver.0.stats().completed.event, 0);

    for index in 0..6 {
        let address = EQ + u64::from(index % 4) * 64;
        driver.0.write(address, &[0xff; 64]);
        driver.bare(Opcode::NOP);
        let event = driver.0.read(address, 64);
        assert_eq!(
            (event[1], &event[32..36], event[63]),
            (10, &[0, 0, 0, 2][..], index / 4)
        );
        driver
            .0
            .card()
            .write_bar(0, u64::from(uar) * PAGE + 0x48, &[eqn, 0, 0, index + 1]);
    }
    driver.ok(Opcode::DESTROY_EQ, 0, [0, 0, 0, eqn, 0, 0, 0, 0], &[], 0);
    let stats = driver.0.stats();
    assert_eq!(
        (stats.completed.event, stats.objects.eq, stats.objects.uar),
        (6, 0, 1)
    );
}

proptest! {
    #![proptest_config(crate::tests::seeded(64))]

    #[test]
    fn any_command_gets_a_status(
        open: bool,
        commands in prop::collection::vec(
            (
                prop::sample::select(Opcode::ALL),
                0..4u16,
                prop::array::uniform8(prop_oneof![9 => Just(0u8), 1 => any::<u8>()]),
                prop::collection::vec(prop_oneof![30 => Just(0u8), 1 => any::<u8>()], 0..600),
                0..5000usize,
            ),
            20,
        ),
    ) {
        let mut driver = if open { Driver::open("connectx5") } else { Driver::booted("connectx5") };
        for (opcode, modifier, arguments, payload, room) in commands {
            let (status, _) = driver.call(opcode, modifier, arguments, &payload, room);
            prop_assert!(status.name().is_some());
        }
    }
}
