// SPDX-License-Identifier: GPL-2.0

//! The pages that firmware asks for, and offers back, while it runs.

use super::*;
use crate::stats::RuntimePages;

/// `connectx5-ib` wants this many pages more for each [`KEYS_PER_STEP`] keys.
const STEP: u64 = 4;
const KEYS_PER_STEP: usize = 64;

/// A card that has just made enough keys to want more pages, a key's context, and those keys.
fn loaded() -> (Driver, CreateMkey, Vec<u32>) {
    let mut driver = Driver::open("connectx5-ib");
    let uar = driver.alloc(Opcode::ALLOC_UAR);
    driver.create_eq(uar, EventType::PAGE_REQUEST.bit());
    let mut key = CreateMkey::default();
    key.context.pd = driver.alloc(Opcode::ALLOC_PD);
    let keys = (0..KEYS_PER_STEP).map(|_| {
        assert_eq!(driver.page_requests(), [0; 0]);
        driver.create(Opcode::CREATE_MKEY, key, None)
    });
    let keys = keys.collect();
    assert_eq!(driver.page_requests(), [STEP as i32]);
    (driver, key, keys)
}

impl Driver {
    /// The counts in all the events so far.
    fn page_requests(&self) -> Vec<i32> {
        let events = (0..).map(|index| self.0.get::<Eqe>(EQ + index * Eqe::SIZE as u64));
        let requests = events.take_while(|event| event.kind == EventType::PAGE_REQUEST);
        Vec::from_iter(requests.map(|event| PageRequest::decode(&event.data).count as i32))
    }

    fn try_key(&mut self, key: CreateMkey) -> Status {
        self.call(Opcode::CREATE_MKEY, 0, NONE, &key.encode(), 0).0
    }
}

#[test]
fn pages_follow_the_number_of_objects() {
    let (mut driver, _, keys) = loaded();
    assert_eq!(driver.give(ALL..ALL + STEP), Status::OK);
    // The pages stay until half of the keys that called for them have gone, and one more.
    for &number in &keys[..=KEYS_PER_STEP / 2] {
        assert_eq!(driver.page_requests(), [4]);
        let key = ObjectNumber { number }.encode();
        driver.ok(Opcode::DESTROY_MKEY, 0, key, &[], 0);
    }
    assert_eq!(driver.page_requests(), [4, -4]);
    assert_eq!(driver.take(), (Status::OK, Vec::from_iter(0..STEP)));

    let moved = RuntimePages {
        asked: STEP,
        given: STEP,
        offered: STEP,
        returned: STEP,
    };
    let stats = driver.0.stats();
    assert_eq!(
        (stats.runtime_pages, stats.mapped_bytes, driver.0.rules()),
        (moved, ALL * PAGE, vec![])
    );
}

#[test]
fn without_its_pages_firmware_fails_an_object_and_asks_again() {
    let refuse: fn(&mut Driver) = |driver| {
        driver.ok(Opcode::MANAGE_PAGES, CANNOT_GIVE_PAGES, NONE, &[], 0);
    };
    let ignore: fn(&mut Driver) = |driver| driver.0.run_for(Duration::from_secs(30));
    for answer in [refuse, ignore] {
        let (mut driver, key, _) = loaded();
        assert_eq!(driver.try_key(key), Status::OK);
        answer(&mut driver);
        assert_eq!(driver.try_key(key), Status::NO_RESOURCES);
        assert_eq!(driver.page_requests(), [4, 4]);
        driver.give(ALL..ALL + STEP);
        assert_eq!(
            (driver.try_key(key), driver.0.rules()),
            (Status::OK, vec![])
        );
    }
}
