// SPDX-License-Identifier: GPL-2.0

//! A PTP clock that is kept in software, over a card's counter that cannot be set or trimmed.

use crate::{bindings, errno, raw_device};
use core::ptr::null_mut;
use kernel::{
    container_of,
    error::from_err_ptr,
    prelude::*,
    static_lock_class,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
    time::{Delta, NSEC_PER_SEC},
    types::Opaque,
};
use kext::work::{Task, Work};

/// The bits of a counter that are used. At 4 GHz they wrap after 19 hours.
const COUNTER_BITS: u32 = 48;
/// The binary places of fractions of a nanosecond.
const FRACTION_BITS: u32 = 32;
/// How often the counter is read, so that no wrap is missed.
const REFRESH_PERIOD: Delta = Delta::from_secs(600);
/// The most that the rate can be changed by, in parts per billion.
const MAX_ADJUSTMENT: i32 = 100_000_000;
/// A rate of 1, in the unit of `adjfine`.
const SCALED_MILLION: i64 = 1_000_000 << 16;

/// A card's counter, of at least 48 bits.
pub trait Source: Send + Sync + 'static {
    /// Reads it, with interrupts off.
    fn read(&self) -> Result<u64>;
}

/// The relation between a counter and the time, as in a `struct timecounter`.
#[derive(Clone, Copy)]
pub struct Timeline {
    /// A value of the counter.
    cycles: u64,
    /// The time then, with a fraction.
    time: u128,
    /// The length of a cycle, in the same unit.
    period: u64,
}

impl Timeline {
    #[inline]
    fn exact(&self, cycles: u64) -> u128 {
        let unused = u64::BITS - COUNTER_BITS;
        let ahead = ((cycles.wrapping_sub(self.cycles) << unused) as i64) >> unused;
        let elapsed = i128::from(ahead).wrapping_mul(self.period.into());
        self.time.wrapping_add_signed(elapsed)
    }

    /// The nanoseconds at which the counter has this value, within half a wrap of now.
    #[inline]
    pub fn nanoseconds(&self, cycles: u64) -> u64 {
        (self.exact(cycles) >> FRACTION_BITS) as u64
    }

    fn advance(&mut self, cycles: u64) {
        (self.time, self.cycles) = (self.exact(cycles), cycles);
    }

    fn set(&mut self, nanoseconds: u64) {
        self.time = u128::from(nanoseconds) << FRACTION_BITS;
    }
}

/// `period`, made longer by `scaled_ppm`, which is within [`MAX_ADJUSTMENT`].
fn adjusted(period: u64, scaled_ppm: i64) -> u64 {
    // In two parts, as the kernel cannot divide 128 bits.
    let (whole, rest) = (period as i64 / 1_000_000, period as i64 % 1_000_000);
    let change = (whole.wrapping_mul(scaled_ppm) >> 16) + rest * scaled_ppm / SCALED_MILLION;
    period.wrapping_add_signed(change)
}

/// A clock.
#[pin_data]
pub struct Clock {
    #[pin]
    timeline: SpinLockIrq<Timeline>,
    nominal_period: u64,
    source: KBox<dyn Source>,
}

impl Clock {
    /// Makes a clock that shows the system's time, over a counter that runs at `khz`.
    pub fn new(source: impl Source, khz: u32) -> Result<Arc<Self>> {
        let period = (1_000_000u64 << FRACTION_BITS).checked_div(khz.into());
        let period = period.ok_or(EINVAL)?;
        let (cycles, time) = (source.read()?, 0);
        let mut timeline = Timeline {
            cycles,
            time,
            period,
        };
        // SAFETY: The function has no requirements.
        timeline.set(unsafe { bindings::real_time_ns() });
        let source: KBox<dyn Source> = KBox::new(source, GFP_KERNEL)?;
        let init = pin_init!(Self {
            timeline <- new_spinlock_irq!(timeline),
            nominal_period: period,
            source,
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// The relation that holds now. It can be had in any context.
    pub fn timeline(&self) -> Timeline {
        *self.timeline.lock()
    }

    /// Brings the timeline up to now, makes a `change` to it, and returns the time.
    fn update(&self, change: impl FnOnce(&mut Timeline)) -> Result<u64> {
        let mut timeline = self.timeline.lock();
        timeline.advance(self.source.read()?);
        change(&mut timeline);
        Ok(timeline.nanoseconds(timeline.cycles))
    }
}

struct Refresh(Arc<Clock>);

impl Task for Refresh {
    fn run(&self) -> Option<Delta> {
        // A counter that cannot be read stamps nothing either.
        let _ = self.0.update(|_| ());
        Some(REFRESH_PERIOD)
    }
}

#[pin_data]
struct Info {
    #[pin]
    raw: Opaque<bindings::ptp_clock_info>,
    clock: Arc<Clock>,
}

// Each function's safety requirement is that the PTP core calls it for a registered `Info`.
#[allow(clippy::missing_safety_doc)]
impl Info {
    unsafe fn clock<'a>(raw: *mut bindings::ptp_clock_info) -> &'a Clock {
        // SAFETY: By the safety requirement. Unregistering waits for the callbacks.
        unsafe { &(*container_of!(Opaque::cast_from(raw), Self, raw)).clock }
    }

    unsafe extern "C" fn adjust_rate(raw: *mut bindings::ptp_clock_info, ppm: c_long) -> c_int {
        // SAFETY: By the safety requirement.
        let clock = unsafe { Self::clock(raw) };
        let scaled_ppm = (ppm as i64).clamp(-SCALED_MILLION / 8, SCALED_MILLION / 8);
        let period = adjusted(clock.nominal_period, scaled_ppm);
        errno(clock.update(|timeline| timeline.period = period).map(drop))
    }

    unsafe extern "C" fn adjust_time(raw: *mut bindings::ptp_clock_info, by: i64) -> c_int {
        let by = i128::from(by) << FRACTION_BITS;
        let step = |timeline: &mut Timeline| timeline.time = timeline.time.wrapping_add_signed(by);
        // SAFETY: By the safety requirement.
        errno(unsafe { Self::clock(raw) }.update(step).map(drop))
    }

    unsafe extern "C" fn get_time(
        raw: *mut bindings::ptp_clock_info,
        time: *mut bindings::timespec64,
    ) -> c_int {
        // SAFETY: By the safety requirement.
        let (clock, time) = unsafe { (Self::clock(raw), &mut *time) };
        errno(clock.update(|_| ()).map(|now| {
            time.tv_sec = (now as i64).div_euclid(NSEC_PER_SEC);
            time.tv_nsec = (now as i64).rem_euclid(NSEC_PER_SEC) as c_long;
        }))
    }

    unsafe extern "C" fn set_time(
        raw: *mut bindings::ptp_clock_info,
        time: *const bindings::timespec64,
    ) -> c_int {
        // SAFETY: By the safety requirement.
        let (clock, time) = unsafe { (Self::clock(raw), &*time) };
        let whole = time.tv_sec.saturating_mul(NSEC_PER_SEC);
        let now = whole.saturating_add(time.tv_nsec as i64) as u64;
        errno(clock.update(|timeline| timeline.set(now)).map(drop))
    }

    /// There is no pin and no PPS. The core calls this without a check.
    extern "C" fn enable(
        _: *mut bindings::ptp_clock_info,
        _: *mut bindings::ptp_clock_request,
        _: c_int,
    ) -> c_int {
        EOPNOTSUPP.to_errno()
    }
}

/// A clock's `/dev/ptp` file, if the kernel has those. The clock keeps time while this lives.
///
/// # Invariants
///
/// `raw` is null, or is registered with `info`.
pub struct Registration {
    raw: *mut bindings::ptp_clock,
    info: Pin<KBox<Info>>,
    _refresh: Pin<KBox<Work<Refresh>>>,
}

// SAFETY: A clock can be unregistered from any thread.
unsafe impl Send for Registration {}

// SAFETY: A shared reference reads only what does not change.
unsafe impl Sync for Registration {}

impl Registration {
    /// Registers `clock` under a `name` of up to 31 bytes. An open file keeps `module` loaded.
    pub fn new(
        clock: Arc<Clock>,
        name: &str,
        parent: &kernel::device::Device,
        module: &'static ThisModule,
    ) -> Result<Self> {
        let mut raw = bindings::ptp_clock_info {
            owner: module.as_ptr(),
            max_adj: MAX_ADJUSTMENT,
            adjfine: Some(Info::adjust_rate),
            adjtime: Some(Info::adjust_time),
            gettime64: Some(Info::get_time),
            settime64: Some(Info::set_time),
            enable: Some(Info::enable),
            ..Default::default()
        };
        let room = raw.name.len() - 1;
        let letters = raw.name.iter_mut().zip(name.bytes().take(room));
        letters.for_each(|(to, letter)| *to = letter);
        let refresh = Work::new(Refresh(clock.clone()), static_lock_class!())?;
        refresh.schedule(REFRESH_PERIOD);
        let mut this = Self {
            raw: null_mut(),
            info: KBox::pin_init(
                pin_init!(Info { raw <- Opaque::new(raw), clock }),
                GFP_KERNEL,
            )?,
            _refresh: refresh,
        };
        // SAFETY: The parent is valid, and `info` stays in its place until the clock is unregistered.
        let raw = unsafe { bindings::ptp_add_clock(this.info.raw.get(), raw_device(parent)) };
        this.raw = from_err_ptr(raw)?;
        Ok(this)
    }

    /// The number in the file's name, or -1.
    pub fn index(&self) -> i32 {
        match self.raw.is_null() {
            true => -1,
            // SAFETY: By the type invariant.
            false => unsafe { bindings::ptp_index_of_clock(self.raw) },
        }
    }

    /// The clock.
    pub fn clock(&self) -> &Arc<Clock> {
        &self.info.clock
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: By the type invariant.
            unsafe { bindings::ptp_remove_clock(self.raw) };
        }
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_ptp)]
mod tests {
    use super::*;

    const TWO_AND_A_HALF: u64 = 5 << (FRACTION_BITS - 1);

    #[test]
    fn time_runs_both_ways_across_a_wrap_and_keeps_fractions() {
        let mut timeline = Timeline {
            cycles: (1 << COUNTER_BITS) - 2,
            time: 0,
            period: TWO_AND_A_HALF,
        };
        timeline.set(1000);
        assert_eq!(timeline.nanoseconds(2), 1010);
        (0..=2).for_each(|cycles| timeline.advance(cycles));
        assert_eq!(timeline.nanoseconds(2), 1010);
        assert_eq!(timeline.nanoseconds((1 << COUNTER_BITS) - 4), 995);
    }

    #[test]
    fn a_rate_changes_by_parts_per_million() {
        assert_eq!(adjusted(10_000_500_000, 0), 10_000_500_000);
        assert_eq!(adjusted(10_000_500_000, 100 << 16), 10_001_500_050);
        assert_eq!(adjusted(10_000_500_000, -100_000 << 16), 9_000_450_000);
    }
}
