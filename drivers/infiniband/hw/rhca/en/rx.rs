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
    device::Device,
    napi::Progress,
    ptp::Clock,
    rx::{Arrivals, Dropped, Offloads, Queue},
};
use prm::packet::EtherType;

struct Receiver {
    cq: CqPoller,
    ring: ReceiveRing,
    strips_vlan: bool,
    /// The frames come through an RSS QP.
    has_hashes: bool,
    /// It is there if frames are stamped.
    clock: Option<Arc<Clock>>,
    counters: Arc<RxCounters>,
    alarm: Arc<Alarm>,
}

impl net::rx::Receiver for Receiver {
    fn poll(&mut self, arrivals: &mut Arrivals<'_>, budget: u32) -> Progress {
        let (ring, counters) = (&self.ring, &*self.counters);
        let timeline = self.clock.as_ref().map(|clock| clock.timeline());
        let frames = self.cq.read(budget, |position, cqe| {
            let arrival = match ring.decode(cqe) {
                Ok(arrival) => arrival,
                Err(Loss::BadFrame) => return counters.errors.add(1u32),
                Err(Loss::Flushed) => return self.alarm.raise("a receive has been flushed"),
            };
            let mut offloads = Offloads::default();
            offloads.set_checksum_ok(arrival.checksum_ok);
            if self.has_hashes {
                offloads.set_hash(arrival.hash, arrival.hash_covers_ports);
            }
            if let Some(tag) = arrival.tag.filter(|_| self.strips_vlan) {
                offloads.set_vlan(EtherType::VLAN.0, tag);
            }
            if let Some(timeline) = &timeline {
                offloads.set_timestamp(timeline.nanoseconds(cycles(cqe)));
            }
            // The slot lies in the ring, so writing to it cannot fail.
            let slot = ring.slot(position);
            let repost = |nth, address| _ = ring.set_buffer(slot, nth, address);
            match arrivals.deliver(slot, arrival.len, &offloads, repost) {
                Ok(()) => {
                    counters.packets.add(1u32);
                    counters.bytes.add(arrival.len);
                    counters.checksum_good.add(arrival.checksum_ok);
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
        device: &Device,
        settings: &Settings,
        (index, moderation): (u16, Moderation),
    ) -> Result<Self> {
        let (wire, size, stamps) = (&port.wire, settings.ring_sizes.rx, settings.stamps.rx);
        let lengths = buffer_lengths(settings.mtu)?;
        let ring = ReceiveRing::new(wire, size, &lengths)?;
        let post = |slot, nth, address| ring.set_buffer(slot, nth, address);
        let function = &wire.hw().hca().card().function;
        let mut queue = Queue::new(device, function, index, (size, &lengths), post)?;
        ring.post_all(0)?;

        let wake = Wake::new(queue.trigger(), &port.alarm)?;
        let (cq, poller) = RingCq::new(wire, (size, stamps), index.into(), wake.clone())?;
        cq.moderate(moderation)?;
        let interrupt = Interrupt::new(&poller, wake);
        let receiver = Receiver {
            cq: poller,
            ring: ring.clone(),
            strips_vlan: settings.strips_vlan,
            has_hashes: settings.channels.rx > 1,
            clock: port.clock_if(stamps),
            counters: port.counters.rx(index)?.clone(),
            alarm: port.alarm.clone(),
        };
        queue.start(receiver, interrupt)?;
        Ok(Self { cq, queue, ring })
    }
}
