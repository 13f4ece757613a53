// SPDX-License-Identifier: GPL-2.0

//! A receive ring: from its CQEs to frames for the stack.

use super::{
    interrupt::{Alarm, Interrupt, Wake},
    port::{Port, Settings},
    statistics::RxCounters,
};
use crate::{
    hw::mlx4::ethernet::{
        cq::{cycles, CqPoller, Moderation, RingCq},
        rx::{buffer_lengths, Loss, ReceiveRing},
    },
    icm::IcmFamily,
    prelude::*,
};
use net::{
    device::{Features, Locked},
    napi::Progress,
    ptp::Clock,
    rx::{Arrivals, Dropped, Offloads, Queue},
};

struct Receiver {
    cq: CqPoller,
    ring: ReceiveRing,
    strips_vlan: bool,
    /// The frames come through an RSS QP.
    has_hashes: bool,
    /// It is there if frames get time stamps.
    clock: Option<Arc<Clock>>,
    counters: Arc<RxCounters>,
    alarm: Arc<Alarm>,
}

#[cold]
fn count_loss(loss: Loss, counters: &RxCounters, alarm: &Alarm) {
    match loss {
        Loss::Failed(cqe) if cqe.is_flushed() => {
            return alarm.raise(format_args!("a receive has failed with {cqe}"))
        }
        Loss::Failed(cqe) => alarm.warn(format_args!("a receive has failed with {cqe}")),
        Loss::BadFcs => {}
    }
    counters.errors.add(1u32);
}

impl net::rx::Receiver for Receiver {
    #[inline(always)]
    fn poll(&mut self, arrivals: &mut Arrivals<'_>, budget: u32) -> Progress {
        let (ring, counters) = (&self.ring, &*self.counters);
        let features = arrivals.features();
        let uses_checksums = features.has(Features::RX_CHECKSUM);
        let uses_hashes = self.has_hashes && features.has(Features::RX_HASH);
        let mut timeline = None;
        let frames = self.cq.read(budget, |position, place| {
            let cqe = &place.read();
            let arrival = match ring.decode(cqe) {
                Ok(arrival) => arrival,
                Err(loss) => return count_loss(loss, counters, &self.alarm),
            };
            let mut offloads = Offloads::default();
            let checksum_ok = arrival.checksum_ok && uses_checksums;
            offloads.set_checksum_ok(checksum_ok);
            if uses_hashes {
                offloads.set_hash(arrival.hash, arrival.hash_covers_ports);
            }
            if let Some((kind, tag)) = arrival.tag.filter(|_| self.strips_vlan) {
                offloads.set_vlan(kind.0, tag);
            }
            if let Some(clock) = &self.clock {
                let timeline = timeline.get_or_insert_with(|| clock.timeline());
                offloads.set_timestamp(timeline.nanoseconds(cycles(cqe)));
            }
            // The slot lies in the ring, so writing to it cannot fail.
            let slot = ring.slot(position);
            let repost = move |nth, address| _ = ring.set_buffer(slot, nth, address);
            match arrivals.deliver(slot, arrival.len, &offloads, repost) {
                Ok(()) => {
                    counters.packets.add(1u32);
                    counters.bytes.add(arrival.len);
                    counters.checksum_good.add(checksum_ok);
                }
                Err(Dropped::BadLength) => counters.length_errors.add(1u32),
                Err(Dropped::NoMemory) => counters.alloc_failed.add(1u32),
            }
        });
        let position = self.cq.position();
        if frames > 0 {
            let _ = ring.post_all(position);
        }
        Progress { frames, position }
    }
}

/// All of a receive ring but its QP. Its queue must be stopped before it is dropped.
pub(super) struct RxRing {
    // In teardown order.
    pub(super) cq: RingCq,
    pub(super) queue: Queue,
    pub(super) ring: ReceiveRing,
}

impl RxRing {
    /// Makes ring `index`, fills it, and begins to poll it.
    pub(super) fn new(
        port: &Port,
        device: &Locked<Port>,
        settings: &Settings,
        (index, moderation): (u16, Moderation),
    ) -> Result<Self> {
        let (wire, size, timestamps) = (&port.wire, settings.ring_sizes.rx, settings.timestamps.rx);
        let lengths = buffer_lengths(settings.mtu)?;
        let ring = ReceiveRing::new(wire, size, &lengths)?;
        let post = |slot, nth, address| ring.set_buffer(slot, nth, address);
        let function = &wire.hw().hca().card().function;
        let mut queue = Queue::new(device, function, index, (size, &lengths), post)?;
        ring.post_all(0)?;

        let wake = Wake::new(queue.trigger(), &port.alarm)?;
        let (cq, poller) = RingCq::new(wire, (size, timestamps), index.into(), wake.clone())?;
        cq.moderate(moderation)?;
        let interrupt = Interrupt::new(&poller, wake);
        let receiver = Receiver {
            cq: poller,
            ring: ring.clone(),
            strips_vlan: settings.strips_vlan,
            has_hashes: settings.channels.rx > 1,
            clock: port.clock_if(timestamps),
            counters: port.counters.rx(index)?.clone(),
            alarm: port.alarm.clone(),
        };
        queue.start(receiver, interrupt)?;
        Ok(Self { cq, queue, ring })
    }
}
