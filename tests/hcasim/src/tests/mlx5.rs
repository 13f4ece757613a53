// SPDX-License-Identifier: GPL-2.0

//! The mlx5 command queue and firmware, from a driver that polls.

mod commands;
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
