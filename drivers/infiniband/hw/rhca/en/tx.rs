// SPDX-License-Identifier: GPL-2.0

//! A transmit ring: from the stack's frames to WQEs, and from their CQEs to free room.

use super::{
    interrupt::{Alarm, Interrupt, Wake},
    port::{Port, Settings},
    statistics::TxCounters,
};
use crate::{
    hw::mlx4::ethernet::{
        cq::{cycles, CqPoller, Moderation, RingCq},
        qp::{QpSetup, RingQp},
        tx::{self, Blocks, Offloads, SendDoorbell, Written},
    },
    icm::IcmFamily,
    prelude::*,
};
use kext::lock::ReadSection;
use net::{
    device::Locked,
    napi::Progress,
    ptp::Clock,
    tx::{Completions, Frame, Handling, Mapped, Queue, Room, Shape, MAX_PIECES},
};

/// The most CQEs that one poll reads.
const POLL_LIMIT: u32 = 256;

pub(crate) struct Sender {
    blocks: Blocks,
    doorbell: SendDoorbell,
    /// The card has not been told of the last WQE yet.
    is_pending: bool,
    has_timestamps: bool,
    counters: Arc<TxCounters>,
}

impl Sender {
    #[inline(always)]
    fn describe(
        &self,
        frame: &Frame<'_>,
        mapped: &Mapped<'_>,
        is_inline: bool,
        wqe: &mut Written,
    ) -> Result<u32> {
        let offloads = Offloads {
            tag: frame.vlan_tag(),
            checksum: frame.needs_checksum(),
        };
        wqe.start = mapped.start;
        let blocks = &self.blocks;
        let fill = |offset, bytes: &mut [u8]| frame.copy(offset, bytes);
        let pieces = mapped.pieces.iter().map(|piece| (piece.address, piece.len));
        match frame.tso() {
            Some((mss, headers)) => {
                blocks.write_lso(wqe, offloads, (mss, headers.try_into()?), fill, pieces)
            }
            None if is_inline => blocks.write_inline(wqe, offloads, frame.size() as usize, fill),
            None => blocks.write_gather(wqe, offloads, pieces),
        }
    }
}

impl net::tx::Sender for Sender {
    #[inline(always)]
    fn send(&mut self, room: Room<'_>, frame: Frame<'_>, section: ReadSection<'_>) {
        let (is_tso, needs_checksum) = (frame.tso().is_some(), frame.needs_checksum());
        let is_inline =
            !is_tso && frame.size() as usize <= tx::MAX_INLINE && frame.fragments() <= 1;
        let (packets, bytes) = frame.on_wire();
        let handling = Handling {
            is_copied: is_inline,
            has_timestamps: self.has_timestamps,
        };
        let mut wqe = Written::default();
        let queued = room.queue(frame, handling, |frame, mapped| {
            self.describe(frame, mapped, is_inline, &mut wqe)
        });
        let Some(queued) = queued else {
            return self.dropped(section);
        };
        // The WQE lies in the ring, so this cannot fail.
        let _ = self.blocks.hand_over(&wqe);
        self.is_pending = !queued.ends_batch;
        if queued.ends_batch {
            self.doorbell.ring(section);
        }
        let counters = &*self.counters;
        counters.packets.add(packets);
        counters.bytes.add(bytes);
        counters.tso.add(is_tso);
        counters.checksums.add(needs_checksum);
        counters.batched.add(!queued.ends_batch);
        counters.stops.add(queued.is_full);
    }

    #[cold]
    fn dropped(&mut self, section: ReadSection<'_>) {
        self.counters.dropped.add(1u32);
        if core::mem::take(&mut self.is_pending) {
            self.doorbell.ring(section);
        }
    }
}

struct Reaper {
    cq: CqPoller,
    blocks: Blocks,
    /// It is there if frames get time stamps.
    clock: Option<Arc<Clock>>,
    alarm: Arc<Alarm>,
}

impl net::tx::Reaper for Reaper {
    #[inline(always)]
    fn poll(&mut self, completions: &mut Completions<'_>) -> Progress {
        let frames = self.cq.read(POLL_LIMIT, |_, place| {
            let time = || {
                Some(
                    self.clock
                        .as_ref()?
                        .timeline()
                        .nanoseconds(cycles(&place.read())),
                )
            };
            // The blocks lie in the ring, so stamping them cannot fail.
            let stamp = |start, blocks| _ = self.blocks.stamp(start, blocks);
            match tx::decode(place).map(|block| completions.complete(block, time, stamp)) {
                Ok(Ok(())) => {}
                Ok(Err(_)) => self.alarm.raise("a CQE names no outstanding send"),
                Err(cqe) => self
                    .alarm
                    .raise(format_args!("a send has failed with {cqe}")),
            }
        });
        let position = self.cq.position();
        Progress { frames, position }
    }
}

/// A transmit ring. Its queue must be stopped before it is dropped.
pub(super) struct TxRing {
    // In teardown order.
    /// Taking these leaves the frames that were not sent.
    pub(super) on_card: Option<(RingQp, RingCq)>,
    pub(super) queue: Queue<Port>,
    /// They go to the queue when it starts.
    ends: Option<(Sender, Reaper, Interrupt)>,
}

impl TxRing {
    /// Makes ring `index`, which shares the interrupt of a receive ring.
    pub(super) fn new(
        port: &Port,
        device: &Locked<Port>,
        (settings, qps): (&Settings, &QpSetup<'_>),
        (index, moderation): (u16, Moderation),
    ) -> Result<Self> {
        let (wire, size, timestamps) = (&port.wire, settings.ring_sizes.tx, settings.timestamps.tx);
        let shape = Shape {
            units: size,
            pieces_per_unit: tx::ENTRIES_PER_BLOCK,
            max_cost: tx::max_blocks(MAX_PIECES),
            headroom: tx::free_blocks(),
        };
        let queue = Queue::new(device, &wire.hw().hca().card().function, index, shape)?;
        let wake = Wake::new(queue.trigger(), &port.alarm)?;
        let vector = u32::from(index).checked_rem(settings.channels.rx);
        let vector = vector.ok_or(EINVAL)? as usize;
        let (cq, poller) = RingCq::new(wire, (size, timestamps), vector, wake.clone())?;
        cq.moderate(moderation)?;
        let (qp, blocks, doorbell) = tx::start(qps, size, &cq)?;

        let interrupt = Interrupt::new(&poller, wake);
        let sender = Sender {
            blocks: blocks.clone(),
            doorbell,
            is_pending: false,
            has_timestamps: timestamps,
            counters: port.counters.tx(index)?.clone(),
        };
        let reaper = Reaper {
            cq: poller,
            blocks,
            clock: port.clock_if(timestamps),
            alarm: port.alarm.clone(),
        };
        Ok(Self {
            on_card: Some((qp, cq)),
            queue,
            ends: Some((sender, reaper, interrupt)),
        })
    }

    /// Lets the stack send.
    pub(super) fn start(&mut self) -> Result {
        let (sender, reaper, interrupt) = self.ends.take().ok_or(EINVAL)?;
        self.queue.start(sender, reaper, interrupt)
    }
}
