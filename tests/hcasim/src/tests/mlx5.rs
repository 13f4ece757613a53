// SPDX-License-Identifier: GPL-2.0

//! The mlx5 command queue and firmware, from a driver that polls.

mod data_path;
mod pages;

use super::host::{Host, PAGE, RAM};
use crate::{fabric::Options, stats::Rule};
use prm::{mlx5::*, Layout};
use proptest::prelude::*;
use std::time::Duration;

const QUEUE: u64 = PAGE;
const INPUT: u64 = 16 * PAGE;
const OUTPUT: u64 = 32 * PAGE;
const EQ: u64 = 48 * PAGE;
const FIRST_PAGE: u64 = 64;
const TOKEN: u8 = 0x5a;
/// The shipped profile's boot pages, and those with its init pages.
const BOOT: u64 = 6;
const ALL: u64 = 1206;
const NONE: [u8; 8] = [0; 8];

struct Driver(Host);

impl Driver {
    /// A card that has its queue.
    fn new(card: &str) -> Self {
        let mut driver = Self(Host::new(&[card], &Options::default()));
        driver.give_queue();
        driver.0.run_for(Duration::from_millis(10));
        driver
    }

    fn booted(card: &str) -> Self {
        let mut driver = Self::new(card);
        driver.ok(Opcode::ENABLE_HCA, 0, NONE, &[], 0);
        driver.ok(Opcode::SET_ISSI, 0, Issi { current: 1 }.encode(), &[], 0);
        assert_eq!(driver.give(0..BOOT), Status::OK);
        driver
    }

    fn open(card: &str) -> Self {
        let mut driver = Self::booted(card);
        assert_eq!(driver.give(BOOT..ALL), Status::OK);
        driver.ok(Opcode::INIT_HCA, 0, NONE, &[0; 16], 0);
        driver
    }

    fn give_queue(&mut self) {
        self.0.write_register(QUEUE_ADDRESS, 0);
        self.0.write_register(QUEUE_ADDRESS + 4, QUEUE as u32);
    }

    fn register<L: Layout>(&mut self, offset: usize) -> L {
        let mut bytes = vec![0; L::SIZE];
        self.0.card().read_bar(0, offset as u64, &mut bytes);
        L::decode(&bytes)
    }

    fn chain(&self, start: u64, payload: &[u8]) {
        for (number, data) in (0..).zip(payload.chunks(BLOCK_DATA_SIZE)) {
            let address = start + u64::from(number) * BLOCK_ALIGN as u64;
            let next = address + BLOCK_ALIGN as u64;
            let control = BlockControl {
                next,
                number,
                token: TOKEN,
                ..Default::default()
            };
            self.0.write(address, &[0; BLOCK_DATA_SIZE]);
            self.0.write(address, data);
            self.0
                .write(address + BLOCK_DATA_SIZE as u64, &control.encode());
        }
    }

    /// Writes a command's blocks, and gives its entry. `room` is for the reply's payload.
    fn prepare(
        &self,
        opcode: Opcode,
        modifier: u16,
        arguments: [u8; 8],
        payload: &[u8],
        room: usize,
    ) -> Entry {
        self.chain(INPUT, payload);
        self.chain(OUTPUT, &vec![0; room]);
        let input = [CommandHeader { opcode, modifier }.encode(), arguments].concat();
        Entry {
            transport: TRANSPORT_PCI,
            input_length: (INLINE_SIZE + payload.len()) as u32,
            input_block: INPUT,
            input: input.try_into().unwrap(),
            output_block: OUTPUT,
            output_length: (INLINE_SIZE + room) as u32,
            control: EntryControl {
                token: TOKEN,
                card_owns: true,
                ..Default::default()
            },
            ..Default::default()
        }
        .signed()
    }

    /// Rings entry 1, and gives it as it is a little later.
    fn post(&mut self, entry: Entry) -> Entry {
        self.0.write(QUEUE + 64, &entry.encode());
        self.0.write_register(COMMAND_DOORBELL, 1 << 1);
        self.0.settle();
        self.0.get(QUEUE + 64)
    }

    /// The status, and all of the reply that follows its header.
    fn call(
        &mut self,
        opcode: Opcode,
        modifier: u16,
        arguments: [u8; 8],
        payload: &[u8],
        room: usize,
    ) -> (Status, Vec<u8>) {
        let entry = self.post(self.prepare(opcode, modifier, arguments, payload, room));
        assert_eq!(
            (entry.control.card_owns, entry.control.delivery),
            (false, Delivery::OK)
        );
        let mut reply = entry.output[8..].to_vec();
        for block in 0..blocks(INLINE_SIZE + room) {
            reply.extend(
                self.0
                    .read(OUTPUT + (block * BLOCK_ALIGN) as u64, BLOCK_DATA_SIZE),
            );
        }
        (ReplyHeader::decode(&entry.output).status, reply)
    }

    #[track_caller]
    fn ok(
        &mut self,
        opcode: Opcode,
        modifier: u16,
        arguments: [u8; 8],
        payload: &[u8],
        room: usize,
    ) -> Vec<u8> {
        let (status, reply) = self.call(opcode, modifier, arguments, payload, room);
        assert_eq!(status, Status::OK, "{opcode}");
        reply
    }

    /// Makes an object, with the one `page` of its queue if it has one. Gives its number.
    #[track_caller]
    fn create(&mut self, opcode: Opcode, context: impl Layout, page: Option<u64>) -> u32 {
        let mut payload = context.encode().as_ref().to_vec();
        payload.extend(page.iter().flat_map(|address| address.to_be_bytes()));
        ObjectNumber::decode(&self.ok(opcode, 0, NONE, &payload, 0)).number
    }

    /// Takes a PD, a UAR or a transport domain.
    #[track_caller]
    fn alloc(&mut self, opcode: Opcode) -> u32 {
        ObjectNumber::decode(&self.ok(opcode, 0, NONE, &[], 0)).number
    }

    /// Makes an EQ of 64 entries at [`EQ`], for the types in `events`.
    fn create_eq(&mut self, uar: u32, events: u64) -> u32 {
        let context = EqContext {
            log_size: 6,
            uar,
            ..Default::default()
        };
        self.create(Opcode::CREATE_EQ, CreateEq { context, events }, Some(EQ))
    }

    fn bare(&mut self, opcode: Opcode) -> Status {
        self.call(opcode, 0, NONE, &[], 0).0
    }

    fn give(&mut self, pages: std::ops::Range<u64>) -> Status {
        let count = (pages.end - pages.start) as u32;
        let list =
            Vec::from_iter(pages.flat_map(|page| ((FIRST_PAGE + page) * PAGE).to_be_bytes()));
        self.call(
            Opcode::MANAGE_PAGES,
            GIVE_PAGES,
            Pages { function: 0, count }.encode(),
            &list,
            0,
        )
        .0
    }

    fn take(&mut self) -> (Status, Vec<u64>) {
        let asked = Pages {
            function: 0,
            count: 768,
        }
        .encode();
        let (status, reply) = self.call(Opcode::MANAGE_PAGES, TAKE_PAGES, asked, &[], 768 * 8);
        let list = reply[8..]
            .chunks(8)
            .take(PagesReturned::decode(&reply).count as usize);
        (
            status,
            list.map(|page| PageAddress::decode(page).page - FIRST_PAGE)
                .collect(),
        )
    }

    fn capabilities(&mut self, page: CapabilityPage) -> (Status, Vec<u8>) {
        let (status, reply) = self.call(
            Opcode::QUERY_HCA_CAP,
            page.current(),
            NONE,
            &[],
            CAPABILITY_PAGE_SIZE,
        );
        (status, reply[8..].into())
    }

    fn set_capabilities(&mut self, change: impl FnOnce(&mut GeneralCaps)) -> Status {
        let mut page = self.capabilities(CapabilityPage::GENERAL).1;
        let mut caps = GeneralCaps::decode(&page);
        change(&mut caps);
        caps.encode_into(&mut page);
        self.call(Opcode::SET_HCA_CAP, 0, NONE, &page, 0).0
    }
}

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
    #![proptest_config(super::seeded(64))]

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
