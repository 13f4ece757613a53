// SPDX-License-Identifier: GPL-2.0

//! An interface's counters, under `mlx4_en`'s names. They last as long as the interface, and are read
//! with no lock.

use crate::{hw::mlx4::ethernet::Wire, prelude::*};
use core::fmt::Arguments;
use net::{counter::Counter, device::LinkStats, ethtool::Channels};
use prm::connectx::{CounterSet, PauseStatistics, PortStatistics, PRIORITIES};

/// What a receive ring's poll counts.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct RxCounters {
    pub(super) packets: Counter,
    pub(super) bytes: Counter,
    pub(super) checksum_good: Counter,
    pub(super) alloc_failed: Counter,
    pub(super) length_errors: Counter,
    /// CQEs that reported an error or a wrong FCS.
    pub(super) errors: Counter,
}

/// What a transmit ring's sender counts.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct TxCounters {
    pub(super) packets: Counter,
    pub(super) bytes: Counter,
    pub(super) tso: Counter,
    pub(super) checksums: Counter,
    /// Frames that had no doorbell of their own.
    pub(super) batched: Counter,
    pub(super) stops: Counter,
    pub(super) dropped: Counter,
}

/// The sum of a counter of the card's, which is cleared at times and may be narrow.
#[derive(Default)]
struct Total {
    sum: Counter,
    last: Counter,
}

impl Total {
    fn update(&self, now: u64) {
        self.sum
            .add(now.checked_sub(self.last.get()).unwrap_or(now));
        self.last.set(now);
    }
}

/// A counter's name, and its place in a reply.
type Named<T> = (&'static str, fn(&T) -> u64);

/// The first of these go into [`LinkStats`] too.
const PORT: [Named<PortStatistics>; 18] = [
    ("rx_errors_phy", |port| {
        let short = [
            port.rx_jabbers,
            port.rx_fcs_errors,
            port.rx_runts,
            port.rx_too_short,
        ];
        let long = [
            port.rx_pcs_errors,
            port.rx_in_range_length_errors,
            port.rx_out_of_range_length_errors,
            port.rx_too_long.total(),
        ];
        sum([sum(short.map(u64::from)), sum(long)])
    }),
    ("tx_errors_phy", |port| port.tx_too_long.total()),
    ("rx_dropped_phy", |port| port.rx_dropped.into()),
    ("tx_dropped_phy", |port| port.tx_dropped.into()),
    ("rx_length_errors_phy", |port| port.rx_length_errors.into()),
    ("rx_crc_errors", |port| port.rx_fcs_errors.into()),
    ("rx_fifo_errors", |port| port.rx_overflows.into()),
    ("rx_multicast_packets", |port| port.rx_multicast.total()),
    ("rx_broadcast_packets", |port| port.rx_broadcast.total()),
    ("rx_jabbers", |port| port.rx_jabbers.into()),
    ("rx_in_range_length_error", |port| {
        port.rx_in_range_length_errors
    }),
    ("rx_out_range_length_error", |port| {
        port.rx_out_of_range_length_errors
    }),
    ("tx_multicast_packets", |port| port.tx_multicast.total()),
    ("tx_broadcast_packets", |port| port.tx_broadcast.total()),
    ("rx_packets_phy", |port| port.rx_frames.total()),
    ("rx_bytes_phy", |port| port.rx_bytes.total()),
    ("tx_packets_phy", |port| port.tx_frames.total()),
    ("tx_bytes_phy", |port| port.tx_bytes.total()),
];

const OWN_TRAFFIC: [Named<CounterSet>; 4] = [
    ("pf_rx_packets", |set| set.rx_frames),
    ("pf_rx_bytes", |set| set.rx_bytes),
    ("pf_tx_packets", |set| set.tx_frames),
    ("pf_tx_bytes", |set| set.tx_bytes),
];

type Row = fn(&PortStatistics) -> &[u64];

/// The frames and the bytes of each priority, and then of frames with no tag.
const BY_PRIORITY: [(&str, &str, Row); 4] = [
    ("rx", "packets", |port| &port.rx_frames.0),
    ("rx", "bytes", |port| &port.rx_bytes.0),
    ("tx", "packets", |port| &port.tx_frames.0),
    ("tx", "bytes", |port| &port.tx_bytes.0),
];

const PAUSES: [Named<PauseStatistics>; 6] = [
    ("rx_pause", |pauses| pauses.rx_frames),
    ("rx_pause_duration", |pauses| pauses.rx_duration),
    ("rx_pause_transition", |pauses| pauses.rx_transitions),
    ("tx_pause", |pauses| pauses.tx_frames),
    ("tx_pause_duration", |pauses| pauses.tx_duration),
    ("tx_pause_transition", |pauses| pauses.tx_transitions),
];

fn sum(numbers: impl IntoIterator<Item = u64>) -> u64 {
    numbers.into_iter().fold(0, u64::wrapping_add)
}

fn many<T>(count: usize, new: impl Fn() -> Result<T>) -> Result<KVec<T>> {
    let mut all = KVec::with_capacity(count, GFP_KERNEL)?;
    (0..count).try_for_each(|_| Ok::<_, Error>(all.push(new()?, GFP_KERNEL)?))?;
    Ok(all)
}

pub(super) struct Counters {
    /// One for each ring that there can be.
    pub(super) rx: KVec<Arc<RxCounters>>,
    tx: KVec<Arc<TxCounters>>,
    pub(super) timeouts: Counter,
    port: [Total; PORT.len()],
    own_traffic: [Total; OWN_TRAFFIC.len()],
    by_priority: KVec<[Total; PRIORITIES + 1]>,
    /// By priority.
    pauses: KVec<[Total; PAUSES.len()]>,
}

impl Counters {
    pub(super) fn new(max: Channels) -> Result<Self> {
        Ok(Self {
            rx: many(max.rx as usize, || {
                Ok(Arc::new(RxCounters::default(), GFP_KERNEL)?)
            })?,
            tx: many(max.tx as usize, || {
                Ok(Arc::new(TxCounters::default(), GFP_KERNEL)?)
            })?,
            timeouts: Counter::default(),
            port: Default::default(),
            own_traffic: Default::default(),
            by_priority: many(BY_PRIORITY.len(), || Ok(Default::default()))?,
            pauses: many(PRIORITIES, || Ok(Default::default()))?,
        })
    }

    pub(super) fn rx(&self, index: u16) -> Result<&Arc<RxCounters>> {
        self.rx.get(usize::from(index)).ok_or(EINVAL)
    }

    pub(super) fn tx(&self, index: u16) -> Result<&Arc<TxCounters>> {
        self.tx.get(usize::from(index)).ok_or(EINVAL)
    }

    /// Reads the card's counters, or else `clear`s them. One thread at a time may do so.
    pub(super) fn read_card(&self, wire: &Wire, clear: bool) {
        fn update<T>(totals: &[Total], named: &[Named<T>], reply: &T, clear: bool) {
            for (total, (_, pick)) in totals.iter().zip(named) {
                total.update(if clear { 0 } else { pick(reply) });
            }
        }
        if let Some(port) = wire.statistics(clear) {
            update(&self.port, &PORT, &port, clear);
            for (totals, (_, _, row)) in self.by_priority.iter().zip(BY_PRIORITY) {
                let counts = totals.iter().zip(row(&port));
                counts.for_each(|(total, &count)| total.update(if clear { 0 } else { count }));
            }
        }
        if let Some(set) = wire.own_traffic(clear) {
            update(&self.own_traffic, &OWN_TRAFFIC, &set, clear);
        }
        for (totals, pauses) in self.pauses.iter().zip(wire.pauses(clear).iter().flatten()) {
            update(totals, &PAUSES, pauses, clear);
        }
    }

    fn received(&self, pick: fn(&RxCounters) -> &Counter) -> u64 {
        sum(self.rx.iter().map(|ring| pick(ring).get()))
    }

    fn sent(&self, pick: fn(&TxCounters) -> &Counter) -> u64 {
        sum(self.tx.iter().map(|ring| pick(ring).get()))
    }

    pub(super) fn link_stats(&self, stats: &mut LinkStats) {
        let [rx_errors, tx_errors, rx_dropped, tx_dropped, length, crc, fifo, multicast, ..] =
            self.port.each_ref().map(|total| total.sum.get());
        let bad_lengths = self.received(|ring| &ring.length_errors);
        stats.rx_packets = self.received(|ring| &ring.packets);
        stats.rx_bytes = self.received(|ring| &ring.bytes);
        stats.rx_errors = sum([rx_errors, bad_lengths, self.received(|ring| &ring.errors)]);
        stats.rx_dropped = sum([rx_dropped, self.received(|ring| &ring.alloc_failed)]);
        stats.rx_length_errors = sum([length, bad_lengths]);
        (stats.rx_crc_errors, stats.rx_fifo_errors, stats.multicast) = (crc, fifo, multicast);
        stats.tx_packets = self.sent(|ring| &ring.packets);
        stats.tx_bytes = self.sent(|ring| &ring.bytes);
        stats.tx_errors = tx_errors;
        stats.tx_dropped = sum([tx_dropped, self.sent(|ring| &ring.dropped)]);
    }

    /// Gives `each` every counter's name and value.
    pub(super) fn list(&self, each: &mut dyn FnMut(Arguments<'_>, u64)) {
        let mut link = LinkStats::default();
        self.link_stats(&mut link);
        let checksum_good = self.received(|ring| &ring.checksum_good);
        let own = [
            ("rx_packets", link.rx_packets),
            ("tx_packets", link.tx_packets),
            ("rx_bytes", link.rx_bytes),
            ("tx_bytes", link.tx_bytes),
            ("rx_errors", link.rx_errors),
            ("tx_errors", link.tx_errors),
            ("rx_dropped", link.rx_dropped),
            ("tx_dropped", link.tx_dropped),
            ("multicast", link.multicast),
            ("rx_length_errors", link.rx_length_errors),
            ("tso_packets", self.sent(|ring| &ring.tso)),
            ("xmit_more", self.sent(|ring| &ring.batched)),
            ("queue_stopped", self.sent(|ring| &ring.stops)),
            ("tx_timeout", self.timeouts.get()),
            ("rx_alloc_failed", self.received(|ring| &ring.alloc_failed)),
            ("rx_csum_good", checksum_good),
            (
                "rx_csum_none",
                link.rx_packets.saturating_sub(checksum_good),
            ),
            ("tx_chksum_offload", self.sent(|ring| &ring.checksums)),
        ];
        for (name, value) in own {
            each(format_args!("{name}"), value);
        }
        let mut show = |names: &[&str], totals: &[Total]| {
            for (name, total) in names.iter().zip(totals) {
                each(format_args!("{name}"), total.sum.get());
            }
        };
        show(&PORT.map(|named| named.0), &self.port);
        show(&OWN_TRAFFIC.map(|named| named.0), &self.own_traffic);
        // Without PFC, every priority has the counts of the whole link.
        if let Some(first) = self.pauses.first() {
            show(&PAUSES.map(|named| named.0), first);
        }
        for (priority, totals) in self.pauses.iter().enumerate() {
            for ((name, _), total) in PAUSES.iter().zip(totals) {
                each(format_args!("{name}_prio_{priority}"), total.sum.get());
            }
        }
        for (totals, (way, unit, _)) in self.by_priority.iter().zip(BY_PRIORITY) {
            let [tagged @ .., untagged] = totals.each_ref().map(|total| total.sum.get());
            for (priority, count) in tagged.into_iter().enumerate() {
                each(format_args!("{way}_prio_{priority}_{unit}"), count);
            }
            each(format_args!("{way}_novlan_{unit}"), untagged);
        }
        for (index, ring) in self.tx.iter().enumerate() {
            each(format_args!("tx{index}_packets"), ring.packets.get());
            each(format_args!("tx{index}_bytes"), ring.bytes.get());
        }
        for (index, ring) in self.rx.iter().enumerate() {
            each(format_args!("rx{index}_packets"), ring.packets.get());
            each(format_args!("rx{index}_bytes"), ring.bytes.get());
        }
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_en_statistics)]
mod tests {
    use super::*;

    #[test]
    fn a_total_goes_on_rising_when_the_card_starts_again_from_zero() {
        let total = Total::default();
        [5, 9, 0, 12, 3]
            .into_iter()
            .for_each(|now| total.update(now));
        assert_eq!(total.sum.get(), 9 + 12 + 3);
    }
}
