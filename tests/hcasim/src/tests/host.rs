// SPDX-License-Identifier: GPL-2.0

//! The host: memory, and a driver that brings cards up by polled commands.

use crate::{
    card::{reserved::encode_for, Card},
    fabric::{Fabric, Next, Options},
    memory::Memory,
    profile::{Chip, Profile},
    stats::{Rule, Stats},
};
use prm::{
    cmd::{Control, Hcr, MapEntry, Opcode, Status, HCR_BASE},
    connectx,
    event::{Eqe, EventType},
    infinihost, Layout,
};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use vm_memory::MmapRegion;

pub const PAGE: u64 = 4096;
pub const RAM: u64 = 16 << 20;
pub const INBOX: u64 = PAGE;
pub const OUTBOX: u64 = 2 * PAGE;
/// Each context table has a slot of this size.
pub const SLOT: u64 = 1 << 16;
pub const MTT: u64 = 10 * SLOT;
/// The table starts this far before [`MTT`], with the entries that firmware keeps.
const KEPT_MTT: u64 = PAGE;
const RECORDS: u64 = 9 * SLOT;
const CMPT: u64 = 1 << 32;
pub const ICM_SIZE: u64 = 2 << 32;
const ATTACHED: u64 = 0xe000_0000;
pub const PD: u32 = 7;
pub const UAR: u32 = 3;
pub const EQN: u32 = 12;
pub const EQ_ENTRIES: u32 = 128;
/// The MPT entry of a region that covers all memory, page by page.
pub const REGION: u32 = 0x100;

pub struct Host {
    pub fabric: Fabric,
    pub memory: Memory,
    pub now: Instant,
    /// The card that calls are about.
    pub at: usize,
    free: u64,
    drivers: Vec<Driver>,
}

#[derive(Clone, Copy, Default)]
struct Driver {
    toggle: bool,
    /// The bus address of context memory.
    icm: u64,
    eq: u64,
    events: u32,
}

impl Host {
    /// Cards that are on the bus, with their firmware stopped.
    pub fn new(cards: &[&str], options: &Options) -> Self {
        let profiles = Vec::from_iter(cards.iter().map(|name| {
            let mut profile = Profile::load(name).unwrap();
            profile.dev_lim.log_reserved_qps = 2;
            profile
        }));
        let now = Instant::now();
        let ram = Arc::new(MmapRegion::new(RAM as usize).unwrap());
        let mut host = Self {
            fabric: Fabric::new(&profiles, options, now).unwrap(),
            memory: Memory::default(),
            now,
            at: 0,
            free: 3 * PAGE,
            drivers: vec![Driver::default(); cards.len()],
        };
        host.memory.map(0, RAM, ram.clone(), 0, true);
        for at in (0..cards.len()).rev() {
            host.at = at;
            host.card().memory().map(0, RAM, ram.clone(), 0, true);
            host.enable();
        }
        host
    }

    /// One card, open, with an EQ and the region.
    pub fn open(card: &str) -> Self {
        let mut host = Self::new(&[card], &Options::default());
        host.bring_up();
        host
    }

    pub fn card(&mut self) -> &mut Card {
        self.fabric.card(self.at).unwrap()
    }

    pub fn chip(&mut self) -> Chip {
        self.card().profile().chip
    }

    pub fn stats(&mut self) -> Stats {
        self.card().stats()
    }

    pub fn rules(&mut self) -> Vec<Rule> {
        self.stats()
            .violations
            .iter()
            .map(|violation| violation.rule)
            .collect()
    }

    pub fn inject(&mut self, spec: &str) {
        self.card().inject(spec.parse().unwrap());
    }

    pub fn enable(&mut self) {
        for (offset, value) in [
            (0x10, 0xf000_0000),
            (0x18, 0xf080_0000),
            (0x20, ATTACHED as u32),
            (4, 6),
        ] {
            self.card().write_config(offset, &value.to_le_bytes());
        }
        self.drivers[self.at] = Driver::default();
    }

    pub fn alloc(&mut self, len: u64) -> u64 {
        let len = len.next_power_of_two().max(PAGE);
        let address = self.free.next_multiple_of(len);
        self.free = address + len;
        address
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.memory.write(address, bytes).unwrap();
    }

    pub fn read(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read(address, &mut bytes).unwrap();
        bytes
    }

    pub fn get<L: Layout>(&self, address: u64) -> L {
        L::decode(&self.read(address, L::SIZE))
    }

    /// Lets time pass. Work that never runs out is cut short.
    pub fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        for _ in 0..50_000 {
            match self.fabric.next() {
                Next::Now => {}
                Next::At(time) if time <= end => self.now = self.now.max(time),
                _ => break,
            }
            self.fabric.set_time(self.now);
            self.fabric.step();
        }
        self.now = end;
        self.fabric.set_time(end);
    }

    pub fn settle(&mut self) {
        self.run_for(Duration::from_millis(2));
    }

    pub fn write_register(&mut self, offset: usize, value: u32) {
        self.card()
            .write_bar(0, offset as u64, &value.to_be_bytes());
    }

    pub fn ring(&mut self, offset: usize, doorbell: impl Layout) {
        self.card().write_bar(
            2,
            u64::from(UAR) * PAGE + offset as u64,
            doorbell.encode().as_ref(),
        );
    }

    pub fn hcr(&mut self) -> Hcr {
        let mut bytes = [0; Hcr::SIZE];
        self.card().read_bar(0, HCR_BASE as u64, &mut bytes);
        Hcr::decode(&bytes)
    }

    pub fn post(&mut self, mut command: Hcr) {
        self.drivers[self.at].toggle ^= true;
        command.control.toggle = self.drivers[self.at].toggle;
        command.control.go = true;
        for (word, offset) in command
            .encode()
            .chunks(4)
            .zip((HCR_BASE as u64..).step_by(4))
        {
            self.card().write_bar(0, offset, word);
        }
    }

    /// Runs a polled command whose input is a value.
    pub fn immediate(
        &mut self,
        opcode: Opcode,
        op_modifier: u8,
        in_modifier: u32,
        in_param: u64,
    ) -> Hcr {
        let control = Control {
            opcode,
            op_modifier,
            ..Default::default()
        };
        self.post(Hcr {
            in_param,
            in_modifier,
            out_param: OUTBOX,
            token: 0xffff,
            control,
        });
        self.settle();
        self.hcr()
    }

    /// Runs a polled command whose input is a mailbox.
    pub fn command(&mut self, opcode: Opcode, in_modifier: u32, input: &[u8]) -> Status {
        self.write(INBOX, &[0; PAGE as usize]);
        self.write(INBOX, input);
        let hcr = self.immediate(opcode, 0, in_modifier, INBOX);
        assert!(!hcr.control.go, "{opcode} did not end");
        hcr.control.status
    }

    pub fn must(&mut self, opcode: Opcode, in_modifier: u32, input: &[u8]) {
        let status = self.command(opcode, in_modifier, input);
        assert_eq!(
            status,
            Status::OK,
            "{opcode}: {:?}",
            self.stats().violations
        );
    }

    pub fn map(&mut self, opcode: Opcode, icm_address: u64, address: u64, len: u64) {
        let entry = MapEntry {
            icm_address,
            page: address / PAGE,
            log_pages: (len / PAGE).ilog2() as u8,
        };
        self.must(opcode, 1, &entry.encode());
    }

    /// Where context memory starts, as the card counts.
    pub fn base(&mut self) -> u64 {
        if self.chip() == Chip::Tavor {
            ATTACHED
        } else {
            0
        }
    }

    /// The bus address of a mem-free doorbell record.
    pub fn record(&self, index: u32) -> u64 {
        self.drivers[self.at].icm + RECORDS + u64::from(UAR) * PAGE + 8 * u64::from(index)
    }

    pub fn start_firmware(&mut self) {
        if self.chip() == Chip::Tavor {
            return self.must(Opcode::SYS_EN, 0, &[]);
        }
        // The model never touches the firmware area or the auxiliary pages, so any memory will do.
        self.map(Opcode::MAP_FA, 0, 0, RAM);
        self.must(Opcode::RUN_FW, 0, &[]);
        let size = if self.chip() == Chip::Connectx {
            ICM_SIZE
        } else {
            16 * SLOT
        };
        let pages = self.immediate(Opcode::SET_ICM_SIZE, 0, 0, size).out_param;
        for _ in 0..(pages * PAGE).div_ceil(RAM) {
            self.map(Opcode::MAP_ICM_AUX, 0, 0, RAM);
        }
        let icm = self.alloc(16 * SLOT);
        self.drivers[self.at].icm = icm;
        self.map(Opcode::MAP_ICM, 0, icm, 16 * SLOT);
        for quarter in 0..4 {
            self.map(Opcode::MAP_ICM, CMPT + (quarter << 30), 0, SLOT);
        }
    }

    pub fn init_hca(&mut self) -> Vec<u8> {
        let base = self.base();
        let slot = |n| base + n * SLOT;
        macro_rules! init {
            ($family:ident, $($member:ident: $value:expr),*) => {
                encode_for(self.chip(), &$family::InitHca {
                    qpc_base: slot(0) >> 8, log_qps: 8, cqc_base: slot(1) >> 8, log_cqs: 8,
                    srqc_base: slot(2) >> 8, log_srqs: 8, eqc_base: slot(3) >> 8, log_eqs: 5,
                    mpt_base: slot(4), log_mpts: 9, mc_base: slot(5), log_mc_entry_size: 8, log_mc_table_size: 4,
                    mtt_base: base + MTT - KEPT_MTT, check_av_port: true, $($member: $value,)* ..Default::default()
                }).to_vec()
            };
        }
        match self.chip() {
            Chip::Connectx => {
                init!(connectx, version: 2, altc_base: slot(6), auxc_base: slot(7), rdmarc_base: slot(8) >> 8, cmpt_base: CMPT, log_mc_hash_size: 3)
            }
            _ => init!(infinihost, eqpc_base: slot(6), uarc_base: RECORDS, mc_hash_size: 8),
        }
    }

    /// The key that work requests give for an MPT entry.
    pub fn key(&mut self, index: u32) -> u32 {
        if self.chip() == Chip::Tavor {
            index
        } else {
            index.rotate_left(8)
        }
    }

    /// Registers `len` bytes at the page `start`, and gives the key.
    pub fn register(
        &mut self,
        index: u32,
        pd: u32,
        start: u64,
        length: u64,
        writable: bool,
    ) -> u32 {
        let mtt = start / PAGE * 8;
        macro_rules! mpt {
            ($family:ident, $($member:ident: $value:expr),*) => {
                $family::Mpt {
                    region: true, bind: true, local_read: true, remote_read: true, local_write: writable,
                    remote_write: writable, atomic: writable, key: index, pd, start, length,
                    $($member: $value,)* ..Default::default()
                }.encode()
            };
        }
        let mpt = match self.chip() {
            Chip::Connectx => mpt!(connectx, log_page_size: 12, mtt_address: KEPT_MTT + mtt),
            _ => mpt!(infinihost, mtt_address: self.base() + MTT + mtt),
        };
        self.must(Opcode::SW2HW_MPT, index, &mpt);
        self.key(index)
    }

    /// A ring of InfiniHost entries that are all the card's.
    pub fn alloc_ring(&mut self, entries: u32) -> u64 {
        let ring = self.alloc(32 * u64::from(entries));
        self.write(
            ring,
            &Eqe {
                owner: true,
                ..Default::default()
            }
            .encode()
            .repeat(entries as usize),
        );
        ring
    }

    pub fn bring_up(&mut self) {
        let init = self.init_hca();
        self.bring_up_with(&init);
    }

    /// The same, with this mailbox for INIT_HCA.
    pub fn bring_up_with(&mut self, init: &[u8]) {
        self.start_firmware();
        self.must(Opcode::INIT_HCA, 0, init);
        let mtt = Vec::from_iter((0..RAM / PAGE).flat_map(|page| (page * PAGE + 1).to_be_bytes()));
        match self.chip() {
            Chip::Tavor => self.card().write_bar(4, MTT, &mtt),
            _ => self.write(self.drivers[self.at].icm + MTT, &mtt),
        }
        let lkey = self.register(REGION, PD, 0, RAM, true);

        let start = self.alloc_ring(EQ_ENTRIES);
        let log_size = EQ_ENTRIES.ilog2() as u8;
        let context = match self.chip() {
            Chip::Connectx => connectx::EqContext {
                log_size,
                ring: pages(start),
                ..Default::default()
            }
            .encode(),
            chip => encode_for(
                chip,
                &infinihost::EqContext {
                    start,
                    log_size,
                    uar: UAR,
                    intr: 63,
                    tavor_pd: PD,
                    memfree_pd: PD,
                    lkey,
                    ..Default::default()
                },
            ),
        };
        self.drivers[self.at].eq = start;
        self.must(Opcode::SW2HW_EQ, EQN, &context);
        self.immediate(Opcode::MAP_EQ, 0, EQN, !0);
    }

    /// The events since the last call. No test fills the EQ.
    pub fn events(&mut self) -> Vec<Eqe> {
        let Driver { eq, events, .. } = self.drivers[self.at];
        let entries = (events..EQ_ENTRIES).map(|index| self.get::<Eqe>(eq + 32 * u64::from(index)));
        let fresh = Vec::from_iter(entries.take_while(|event| !event.owner));
        self.drivers[self.at].events += fresh.len() as u32;
        fresh
    }

    pub fn event_kinds(&mut self) -> Vec<EventType> {
        self.events().iter().map(|event| event.kind).collect()
    }
}

/// The translations of a ConnectX queue at `address`.
pub fn pages(address: u64) -> connectx::Ring {
    connectx::Ring {
        log_page_size: 0,
        mtt_address: KEPT_MTT + address / PAGE * 8,
    }
}
