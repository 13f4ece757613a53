// SPDX-License-Identifier: GPL-2.0

//! mlx5's health buffer and counter. Its firmware reports many errors that it survives.

use super::{read_segment, segment};
use crate::{
    pci::{Card, ErrorBuffer, Health, CATASTROPHIC, NO_ANSWER, REGISTER_BAR},
    prelude::*,
};
use core::fmt;
use kernel::time::{Instant, Monotonic};
use prm::{
    checked::{self, Location},
    mlx5::{self as hw, NicInterface},
};

/// How long the counter may stand still before that is logged.
const STALL: Delta = Delta::from_secs(6);

/// The end of the buffer, which says whether there is an error.
const VERDICT_SIZE: usize = 8;

pub(super) struct Sensors {
    buffer: ErrorBuffer,
    /// The last syndrome that was seen.
    syndrome: Atomic<u32>,
    /// The last value of the counter.
    count: Atomic<u32>,
    /// When that value counts as stalled, in milliseconds from `start`. Never, once it is logged.
    stalls_at: Atomic<i64>,
    start: Instant<Monotonic>,
}

impl Sensors {
    pub(super) fn new(card: &Card) -> Result<Self> {
        let place = checked::ErrorBuffer {
            at: Location {
                bar: REGISTER_BAR,
                offset: hw::HEALTH as u64,
            },
            words: hw::Health::SIZE / size_of::<u32>(),
        };
        Ok(Self {
            buffer: ErrorBuffer::map(card, place)?,
            syndrome: Atomic::new(0),
            count: Atomic::new(u32::MAX),
            stalls_at: Atomic::new(i64::MAX),
            start: Instant::now(),
        })
    }

    /// Whether the counter has stalled since the last call.
    fn has_stalled(&self, count: u32) -> bool {
        let now = self.start.elapsed().as_millis();
        if self.count.xchg(count, Relaxed) != count {
            self.stalls_at.store(now + STALL.as_millis(), Relaxed);
        }
        now >= self.stalls_at.load(Relaxed) && self.stalls_at.xchg(i64::MAX, Relaxed) != i64::MAX
    }
}

impl Health for Sensors {
    fn cause_of_death(&self, card: &Card) -> Option<&'static str> {
        // Each read crosses the bus, and the rest of the buffer matters only to the log.
        let mut bytes = [0; hw::Health::SIZE];
        let start = hw::Health::SIZE - VERDICT_SIZE;
        read_segment(card, hw::HEALTH + start, &mut bytes[start..]).ok()?;
        if bytes[start..] == [u8::MAX; VERDICT_SIZE] {
            return Some(NO_ANSWER);
        }
        let hw::Health { rfr, syndrome } = Layout::decode(&bytes);
        if rfr && syndrome != 0 {
            return Some(CATASTROPHIC);
        }
        let address: hw::QueueAddress = segment(card, hw::QUEUE_ADDRESS).ok()?;
        if let NicInterface::DISABLED | NicInterface::SW_RESET = address.interface_mode {
            return Some("the firmware has disabled the function");
        }

        if self.syndrome.xchg(syndrome.into(), Relaxed) != u32::from(syndrome) && syndrome != 0 {
            card.warn_ratelimited(format_args!(
                "the firmware reports syndrome {syndrome:#x}, and goes on; {self}"
            ));
        }
        let counter: hw::HealthCounter = segment(card, hw::HEALTH_COUNTER).ok()?;
        if self.has_stalled(counter.count) {
            card.warn_ratelimited(format_args!("the firmware's health counter has stopped"));
        }
        None
    }
}

impl fmt::Display for Sensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.buffer.fmt(f)
    }
}
