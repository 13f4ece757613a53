// SPDX-License-Identifier: GPL-2.0

//! The page with which processes turn the time stamps of CQEs into the time of day.
//!
//! It starts at the system's time, and then follows the card's clock, as under `mlx5_core`.

use crate::{hw::mlx5::Mlx5, prelude::*};
use kernel::{
    static_lock_class,
    time::{msecs_to_jiffies, ClockSource, RealTime},
};
use kext::work::{Task, Work};
use rdma::mmap::InfoPage;
use rhca_uapi::mlx5::{ClockInfo, CLOCK_INFO_UPDATING};
use zerocopy::IntoBytes;

/// The bits of the clock that count.
const MASK: u64 = (1 << 41) - 1;
/// With it, a reader's product of cycles and `mult` fits 64 bits for over half an hour.
const MAX_SHIFT: u32 = 23;
const NANOS_PER_MILLI: u64 = 1_000_000;
const PERIOD: Delta = Delta::from_secs(60);

/// What the page says when a clock of `khz`, which is not 0, reads `cycles` at the time `nsec`.
fn first_info(khz: u32, cycles: u64, nsec: u64) -> ClockInfo {
    let khz = u64::from(khz.max(1));
    let mult = |shift: u32| u32::try_from(((NANOS_PER_MILLI << shift) + khz / 2) / khz).ok();
    let fitting = (0..=MAX_SHIFT)
        .rev()
        .find_map(|shift| Some((mult(shift)?, shift)));
    let (mult, shift) = fitting.unwrap_or_default();
    ClockInfo {
        nsec,
        cycles,
        mult,
        shift,
        mask: MASK,
        overflow_period: msecs_to_jiffies(PERIOD.as_millis() as u32) as u64,
        ..Default::default()
    }
}

/// Moves `info` on to a later reading of the clock.
fn advance(info: &mut ClockInfo, cycles: u64) {
    let elapsed = u128::from(cycles.wrapping_sub(info.cycles) & MASK);
    let shifted = elapsed * u128::from(info.mult) + u128::from(info.frac);
    info.nsec = info.nsec.wrapping_add((shifted >> info.shift) as u64);
    info.frac = shifted as u64 & ((1 << info.shift) - 1);
    info.cycles = cycles;
}

#[pin_data]
struct Updater {
    #[pin]
    info: Mutex<ClockInfo>,
    page: Arc<InfoPage>,
    hw: Arc<Mlx5>,
}

impl Updater {
    fn update(&self) -> Result {
        let (info, cycles) = (&mut *self.info.lock(), self.hw.read_clock().ok_or(EIO)?);
        advance(info, cycles);
        info.sign |= CLOCK_INFO_UPDATING;
        self.page.write(0, info.sign.as_bytes())?;
        self.page.write(0, info.as_bytes())?;
        info.sign = info.sign.wrapping_add(CLOCK_INFO_UPDATING);
        self.page.write(0, info.sign.as_bytes())
    }
}

impl Task for Updater {
    /// It ends when the card is stopped.
    fn run(&self) -> Option<Delta> {
        self.update().ok().map(|()| PERIOD)
    }
}

pub(super) struct ClockPage(Pin<KBox<Work<Updater>>>);

impl ClockPage {
    pub(super) fn new(hw: &Arc<Mlx5>) -> Result<Self> {
        let (page, cycles) = (InfoPage::new()?, hw.read_clock().ok_or(EIO)?);
        let info = first_info(
            hw.caps.general.clock_khz,
            cycles,
            RealTime::ktime_get() as u64,
        );
        let updater = pin_init!(Updater { info <- new_mutex!(info), page, hw: hw.clone() });
        let work = Work::new(updater, static_lock_class!())?;
        work.task().update()?;
        work.schedule(PERIOD);
        Ok(Self(work))
    }

    pub(super) fn page(&self) -> Arc<InfoPage> {
        self.0.task().page.clone()
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_clock_page)]
mod tests {
    use super::*;

    #[test]
    fn a_second_of_cycles_is_a_second_at_any_rate() {
        for khz in [1, 1000, 78_125, 156_250, 1_000_000] {
            // The clock passes the end of the mask on the way.
            let start = MASK - 5;
            let mut info = first_info(khz, start, 7);
            for millis in 1..=1000 {
                advance(&mut info, start + millis * u64::from(khz));
            }
            assert!(info.nsec.abs_diff(1_000_000_007) <= 100);
        }
    }
}
