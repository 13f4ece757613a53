// SPDX-License-Identifier: GPL-2.0

//! An event queue (EQ) of mlx5: making one, and reading its EQEs.

use super::{Kind, Mlx5, Object, PageList};
use crate::{
    prelude::*,
    queue::{Ring, RingFormat},
};
use prm::mlx5::{self as hw, Eqe, EventType, ObjectEvent};

/// The card is told the consumer index after so many EQEs, or it could run out while we read.
const UPDATE_INTERVAL: u32 = 128;

struct Eqes;

impl RingFormat for Eqes {
    const IS_PASS_PARITY: bool = true;

    type Entry = [u8; Eqe::SIZE];

    #[inline(always)]
    fn owner(entry: &Self::Entry) -> bool {
        Eqe::decode(entry).owner
    }

    fn set_owner(entry: &mut Self::Entry, owner: bool) {
        Eqe {
            owner,
            ..Eqe::decode(entry)
        }
        .encode_into(entry);
    }
}

pub(super) struct Eq {
    // In teardown order.
    _object: Object,
    ring: Ring<Eqes>,
    pub(super) eqn: u8,
    /// The consumer index. Only the EQ's interrupt handler changes it.
    consumer: Atomic<u32>,
}

impl Eq {
    /// Makes an EQ that raises MSI-X `vector`. One with no `events` is for CQs' completions.
    pub(super) fn new(hw: &Mlx5, log_size: u8, vector: u32, events: &[EventType]) -> Result<Self> {
        let log_size = log_size.min(hw.caps.limits.log_max_eq_size);
        let ring = Ring::new(1 << log_size, Eqe::SIZE, |size| hw.buffer(size))?;
        let pages = PageList::of_buffer(&ring.memory)?;
        let context = hw::EqContext {
            log_size,
            uar: hw.uar.number(),
            vector: vector.try_into()?,
            log_page_size: pages.log_size,
            ..Default::default()
        };
        let events = events.iter().fold(0, |mask, kind| mask | kind.bit());
        let object = hw
            .objects
            .create(Kind::Eq, &hw::CreateEq { context, events }, &pages)?;
        Ok(Self {
            // The reply has a byte for it.
            eqn: object.number as u8,
            _object: object,
            ring,
            consumer: Atomic::new(0),
        })
    }

    #[inline(always)]
    fn ring_doorbell(&self, hw: &Mlx5, offset: usize) -> Result {
        let (eqn, consumer) = (self.eqn, self.consumer.read_once());
        hw.doorbells
            .ring32(offset, hw::EqDoorbell { eqn, consumer }.encode())
    }

    /// Asks for the next interrupt.
    #[inline(always)]
    pub(super) fn arm(&self, hw: &Mlx5) -> Result {
        self.ring_doorbell(hw, hw::EQ_ARM_DOORBELL)
    }

    /// Gives at most one pass of EQEs to `handle`, and arms the EQ.
    #[inline(always)]
    pub(super) fn service(&self, hw: &Mlx5, handle: impl Fn(&Eqe)) -> Result {
        let first = self.consumer.read_once();
        let mut index = first;
        while let Some(place) = self.ring.peek(index) {
            if rhca_trace::traces_events() {
                self.trace(hw, place.read());
            }
            handle(&Eqe::decode(&place.read()));
            index = index.wrapping_add(1);
            self.consumer.write_once(index);
            if index.wrapping_sub(first) == self.ring.size {
                break;
            }
            if index.wrapping_sub(first) % UPDATE_INTERVAL == 0 {
                self.ring_doorbell(hw, hw::EQ_UPDATE_DOORBELL)?;
            }
        }
        self.arm(hw)
    }

    #[cold]
    fn trace(&self, hw: &Mlx5, entry: [u8; Eqe::SIZE]) {
        let (eqe, device) = (Eqe::decode(&entry), hw.card().function.device());
        let number = ObjectEvent::decode(&eqe.data).number;
        rhca_trace::event(device, self.eqn.into(), &eqe.kind, eqe.subtype, number);
    }
}
