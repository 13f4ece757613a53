// SPDX-License-Identifier: GPL-2.0

//! Interrupt moderation. A receive ring can adapt its time to its traffic: none while frames are few
//! or small, so that latency is low, and the most when they come in a flood.

use super::{running::Running, statistics::Counters};
use crate::{hw::mlx4::ethernet::cq::Moderation, prelude::*};
use kernel::time::{Instant, Monotonic};
use net::ethtool::Coalesce;

/// A port that receives no more frames a second than this is not worth moderating.
const BUSY_RATE: u64 = 7812;
/// Nor are frames that have no more bytes than this on average.
const SMALL_FRAME: u64 = 256;

/// What a receive ring had seen at the last sample, and what its CQ has been told.
#[derive(Clone, Copy)]
struct Sample {
    packets: u64,
    bytes: u64,
    moderation: Moderation,
}

pub(super) struct Moderator {
    /// Each of its times and counts fits 16 bits.
    pub(super) settings: Coalesce,
    rings: KVec<Sample>,
    sampled: Instant<Monotonic>,
}

/// `mlx4_en`'s defaults.
fn defaults() -> Coalesce {
    Coalesce {
        rx_max_coalesced_frames: 44,
        rx_coalesce_usecs: 16,
        tx_max_coalesced_frames: 16,
        tx_coalesce_usecs: 16,
        use_adaptive_rx_coalesce: 1,
        pkt_rate_low: 400_000,
        rx_coalesce_usecs_low: 0,
        pkt_rate_high: 450_000,
        rx_coalesce_usecs_high: 128,
        ..Default::default()
    }
}

fn moderation(frames: u32, usecs: u32) -> Moderation {
    let (frames, usecs) = (frames as u16, usecs as u16);
    Moderation { frames, usecs }
}

/// The time for a ring that gets `rate` frames a second, if it is busy.
fn usecs_at(settings: &Coalesce, rate: u64) -> u32 {
    let (slow, fast) = (settings.pkt_rate_low.into(), settings.pkt_rate_high.into());
    let (low, high) = (
        settings.rx_coalesce_usecs_low,
        settings.rx_coalesce_usecs_high,
    );
    if rate <= slow {
        low
    } else if rate >= fast {
        high
    } else {
        let mixed = u64::from(low) * (fast - rate) + u64::from(high) * (rate - slow);
        (mixed / (fast - slow)) as u32
    }
}

impl Moderator {
    /// Makes one for a port that can have so many receive `rings`.
    pub(super) fn new(rings: u32) -> Result<Self> {
        let settings = defaults();
        let sample = Sample {
            packets: 0,
            bytes: 0,
            moderation: moderation(settings.rx_max_coalesced_frames, settings.rx_coalesce_usecs),
        };
        Ok(Self {
            settings,
            rings: KVec::from_elem(sample, rings as usize, GFP_KERNEL)?,
            sampled: Instant::now(),
        })
    }

    pub(super) fn tx(&self) -> Moderation {
        let settings = &self.settings;
        moderation(settings.tx_max_coalesced_frames, settings.tx_coalesce_usecs)
    }

    fn fixed_rx(&self) -> Moderation {
        let settings = &self.settings;
        moderation(settings.rx_max_coalesced_frames, settings.rx_coalesce_usecs)
    }

    pub(super) fn rx(&self, index: u16) -> Moderation {
        let sample = self.rings.get(usize::from(index));
        sample.map_or(self.fixed_rx(), |sample| sample.moderation)
    }

    /// Takes new settings, and gives them to the rings if there are any.
    pub(super) fn set(&mut self, settings: &Coalesce, running: Option<&Running>) -> Result {
        let numbers = [
            settings.rx_max_coalesced_frames,
            settings.tx_max_coalesced_frames,
            settings.rx_coalesce_usecs,
            settings.tx_coalesce_usecs,
            settings.rx_coalesce_usecs_low,
            settings.rx_coalesce_usecs_high,
        ];
        if numbers.into_iter().any(|number| number > u16::MAX.into()) {
            return Err(ERANGE);
        }
        self.settings = *settings;
        let tx = running.iter().flat_map(|running| &running.tx);
        let mut tx = tx.filter_map(|ring| ring.on_card.as_ref());
        tx.try_for_each(|(_, cq)| cq.moderate(self.tx()))?;
        if settings.use_adaptive_rx_coalesce == 0 {
            let (fixed, samples) = (self.fixed_rx(), self.rings.iter_mut());
            samples.for_each(|sample| sample.moderation = fixed);
            let mut rx = running.iter().flat_map(|running| &running.rx);
            rx.try_for_each(|ring| ring.cq.moderate(fixed))?;
        }
        Ok(())
    }

    /// Adapts each receive ring to its traffic since the last sample, if another is due.
    pub(super) fn adapt(&mut self, running: &Running, counters: &Counters) {
        let (settings, millis) = (&self.settings, self.sampled.elapsed().as_millis());
        let interval = Delta::from_secs(settings.rate_sample_interval.into());
        if settings.use_adaptive_rx_coalesce == 0 || millis <= interval.as_millis() {
            return;
        }
        self.sampled = Instant::now();
        let busy_rate = BUSY_RATE / running.rx.len().max(1) as u64;
        for ((ring, sample), now) in running.rx.iter().zip(&mut self.rings).zip(&counters.rx) {
            let since = |then: &mut u64, now: u64| now.wrapping_sub(core::mem::replace(then, now));
            let packets = since(&mut sample.packets, now.packets.get());
            let bytes = since(&mut sample.bytes, now.bytes.get());
            let rate = packets.saturating_mul(1000) / millis.unsigned_abs();
            let is_busy = rate > busy_rate && bytes > packets.saturating_mul(SMALL_FRAME);
            let usecs = usecs_at(settings, if is_busy { rate } else { 0 });
            let wanted = moderation(settings.rx_max_coalesced_frames, usecs);
            if core::mem::replace(&mut sample.moderation, wanted) != wanted {
                // A failure has been logged, and the ring works as it did.
                let _ = ring.cq.moderate(wanted);
            }
        }
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_en_moderation)]
mod tests {
    use super::*;

    #[test]
    fn the_time_moves_between_its_two_values_whatever_their_order() {
        let mut settings = defaults();
        let times = |settings: &_| [0, 400_000, 425_000, 450_000].map(|at| usecs_at(settings, at));
        assert_eq!(times(&settings), [0, 0, 64, 128]);
        settings.rx_coalesce_usecs_low = 256;
        assert_eq!(times(&settings), [256, 256, 192, 128]);
        settings.pkt_rate_high = 0;
        assert_eq!(times(&settings), [256, 256, 128, 128]);
    }
}
