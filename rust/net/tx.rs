// SPDX-License-Identifier: GPL-2.0

//! A transmit queue: the frames that the card has, their DMA mappings, and the queue's flow control.
//!
//! A card's ring is counted in *units*, its smallest descriptors, of which a frame takes one or more:
//! its *cost*. The stack's lock for the
//! queue makes the sender the only producer, and NAPI makes the poll the only consumer, so the two
//! need no lock between them.

mod frame;
mod ring;

pub use frame::Frame;
pub use ring::Shape;

use crate::{
    bindings,
    device::{Driver, Locked, Private},
    napi::{Interrupt, Napi, Progress, Trigger},
};
use core::{cell::UnsafeCell, mem::MaybeUninit};
use kernel::{prelude::*, sync::Arc};
use kext::{lock::ReadSection, ordering::SharedWord, pci::Function};
use ring::{Ring, Slot};

/// The most pieces that a frame can have: its head and its fragments.
pub const MAX_PIECES: u32 = bindings::MAX_SKB_FRAGS + 1;

/// Mapped bytes of a frame: a DMA `address`, and a `len` that is not 0.
pub type Piece = bindings::rust_net_piece;

/// A frame that is being described to the card.
pub struct Mapped<'a> {
    /// The counter of its first unit.
    pub start: u32,
    /// What of it the card must fetch.
    pub pieces: &'a [Piece],
}

/// What is left to do for a frame that has been queued.
pub struct Queued {
    /// The batch ends with it, so the doorbell must be rung.
    pub ends_batch: bool,
    /// It has filled the queue.
    pub is_full: bool,
}

/// The end of a queue at which frames are added.
///
/// # Invariants
///
/// It is the only producer of `ring`, whose head is `head`, and whose tail has at least reached
/// `tail`. `queue` is valid.
struct Producer {
    ring: Arc<Ring>,
    queue: *mut bindings::netdev_queue,
    head: u32,
    tail: u32,
}

impl Producer {
    #[inline(always)]
    fn has_room(&mut self, head: u32) -> bool {
        self.ring.has_room(head, self.tail) || {
            self.tail = self.ring.tail.0.load_acquire();
            self.ring.has_room(head, self.tail)
        }
    }

    /// Stops the queue, unless the consumer has made room and may have missed the stop.
    #[cold]
    fn pause(&mut self) {
        // SAFETY: By the type invariant.
        unsafe { bindings::netif_tx_stop_queue(self.queue) };
        if self.has_room(self.head) {
            // SAFETY: By the type invariant.
            unsafe { bindings::netif_tx_wake_queue(self.queue) };
        }
    }
}

/// How a frame is sent.
#[derive(Clone, Copy)]
pub struct Handling {
    /// The driver copies it into its descriptor. Otherwise all of it is mapped, but for the headers
    /// of TSO.
    pub is_copied: bool,
    /// The queue's completions have time stamps, so the frame gets one if it asks.
    pub has_timestamps: bool,
}

/// Room for one frame in a queue, which `ndo_start_xmit` has found.
///
/// # Invariants
///
/// The producer's ring has room for `max_cost` units.
pub struct Room<'a>(&'a mut Producer);

impl Room<'_> {
    /// Queues `frame`, or drops it. `describe` writes all of its descriptor but what gives that to the card, and
    /// returns how many units it took.
    #[inline(always)]
    pub fn queue(
        self,
        frame: Frame<'_>,
        handling: Handling,
        describe: impl FnOnce(&Frame<'_>, &Mapped<'_>) -> Result<u32>,
    ) -> Option<Queued> {
        let producer = self.0;
        let (ring, start, facts) = (&*producer.ring, producer.head, frame.facts);
        let first = ring.pieces(start);
        let count = match handling.is_copied {
            true => 0,
            // SAFETY: The frame's headers lie in its head. By the type invariant `MAX_PIECES` pieces from
            // `start` on are the producer's.
            false => u32::try_from(unsafe {
                bindings::skb_map_pieces(ring.card, frame.skb, facts.header_len, first)
            })
            .ok()?,
        };
        // SAFETY: Those pieces are the producer's, and do not change while they are lent.
        let pieces = unsafe { core::slice::from_raw_parts(first, count as usize) };
        let fits = |cost: &u32| {
            (1..=ring.shape.max_cost).contains(cost)
                && count <= cost.wrapping_mul(ring.shape.pieces_per_unit)
        };
        let Some(cost) = describe(&frame, &Mapped { start, pieces })
            .ok()
            .filter(fits)
        else {
            // SAFETY: They were mapped above.
            unsafe { ring.unmap(start, count) };
            return None;
        };

        let slot = Slot {
            skb: frame.skb,
            bytes: frame.on_wire().1,
            cost: cost as u16,
            pieces: count as u8,
            has_timestamp: handling.has_timestamps && facts.wants_timestamp,
        };
        core::mem::forget(frame);
        // SAFETY: The unit is the producer's.
        unsafe { ring.slot(start).write(slot) };
        let (head, queue) = (start.wrapping_add(cost), producer.queue);
        let is_full = !producer.has_room(head);
        // SAFETY: The queue is locked, and the consumer cannot free the frame before the store below.
        let ends_batch = unsafe {
            bindings::netdev_tx_sent_skb(queue, slot.skb, slot.bytes, slot.has_timestamp, is_full)
        };
        producer.head = head;
        producer.ring.head.0.store_release(head);
        if is_full {
            producer.pause();
        }
        Some(Queued {
            ends_batch,
            is_full,
        })
    }
}

/// Writes the descriptors of one transmit queue. Neither method may sleep.
pub trait Sender: Send + 'static {
    /// Queues `frame` in `room` and gives it to the card, or drops it.
    fn send(&mut self, room: Room<'_>, frame: Frame<'_>, section: ReadSection<'_>);

    /// A frame has been dropped before it came to [`Self::send`]. It may have ended a batch.
    fn dropped(&mut self, section: ReadSection<'_>);
}

/// What `ndo_start_xmit` needs for one queue. The stack's lock for the queue protects it.
pub(crate) struct Seat<S>(UnsafeCell<Option<KBox<(Producer, S)>>>);

impl<S> Seat<S> {
    pub(crate) fn empty() -> Self {
        Self(UnsafeCell::new(None))
    }
}

/// Does the work of `ndo_start_xmit`.
///
/// # Safety
///
/// The arguments are that callback's, and `seats` are the device's.
#[inline(always)]
pub(crate) unsafe fn transmit<S: Sender>(
    seats: &[Seat<S>],
    device: *mut bindings::net_device,
    skb: *mut bindings::sk_buff,
) -> bindings::netdev_tx_t {
    // SAFETY: By the safety requirement. A seat is found only if we hold its queue's lock.
    let seat = unsafe {
        let index = usize::try_from(bindings::skb_locked_queue(skb, device)).ok();
        index.and_then(|index| Some((index as u32, &mut *seats.get(index)?.0.get())))
    };
    let Some((index, seat)) = seat else {
        // SAFETY: The frame is ours.
        unsafe { bindings::skb_drop(skb) };
        return bindings::NETDEV_TX_OK;
    };
    let Some((producer, sender)) = seat.as_deref_mut() else {
        // The queue has just come into use, and is woken when it starts.
        // SAFETY: The device has this queue.
        unsafe { bindings::netif_tx_stop_queue(bindings::netdev_get_tx_queue(device, index)) };
        return bindings::NETDEV_TX_BUSY;
    };
    // The consumer can wake a queue just after it has become full again.
    if !producer.has_room(producer.head) {
        producer.pause();
        return bindings::NETDEV_TX_BUSY;
    }
    // The queue is locked.
    let section = ReadSection::assume();
    let mut facts = MaybeUninit::uninit();
    // SAFETY: The frame is valid, and the call sets every member of `facts`.
    let (is_sound, facts) = unsafe {
        (
            bindings::skb_describe(skb, facts.as_mut_ptr()),
            facts.assume_init_ref(),
        )
    };
    let frame = Frame { skb, facts };
    match is_sound {
        // INVARIANT: The room has just been checked.
        true => sender.send(Room(producer), frame, section),
        false => sender.dropped(section),
    }
    bindings::NETDEV_TX_OK
}

/// A transmit queue during its poll.
///
/// # Invariants
///
/// It is the only consumer of `ring`. That has frames from `tail` up to at least `head`.
pub struct Completions<'a> {
    ring: &'a Ring,
    tail: u32,
    head: u32,
    budget: u32,
    frames: u32,
    bytes: u32,
}

impl Completions<'_> {
    /// Frees the frames up to the one at `unit`, of which only the place in the ring counts. `time`
    /// gives the nanoseconds for a frame that is to get a time stamp, and `freed` gets each frame's first
    /// unit and its cost. Fails if the card has no such unit.
    #[inline(always)]
    pub fn complete(
        &mut self,
        unit: u32,
        time: impl Fn() -> Option<u64>,
        mut freed: impl FnMut(u32, u32),
    ) -> Result {
        let (ring, first) = (self.ring, self.tail);
        let distance = unit.wrapping_sub(first) & ring.shape.units.wrapping_sub(1);
        if distance >= self.head.wrapping_sub(first) {
            self.head = ring.head.0.load_acquire();
            if distance >= self.head.wrapping_sub(first) {
                return Err(EIO);
            }
        }
        while self.tail.wrapping_sub(first) <= distance {
            // SAFETY: A frame starts at `tail`, which lies before `head`, and is given up here. A
            // budget says that this is a poll in softirq context.
            let slot = unsafe {
                let slot = *ring.slot(self.tail);
                if let Some(nanoseconds) = slot.has_timestamp.then(&time).flatten() {
                    bindings::skb_report_timestamp(slot.skb, nanoseconds);
                }
                ring.unmap(self.tail, slot.pieces.into());
                bindings::napi_consume_skb(slot.skb, self.budget as c_int);
                slot
            };
            freed(self.tail, slot.cost.into());
            self.tail = self.tail.wrapping_add(slot.cost.into());
            self.frames = self.frames.wrapping_add(1);
            self.bytes = self.bytes.wrapping_add(slot.bytes);
        }
        Ok(())
    }
}

/// Reads the completions of one transmit queue, as its NAPI poll.
pub trait Reaper: Send + 'static {
    /// Deals with a batch of completions. The units are used again only after it has returned. It
    /// must not sleep.
    fn poll(&mut self, completions: &mut Completions<'_>) -> Progress;
}

/// A transmit queue. Dropping it hands its frames to [`Function::dispose`], so the card must have
/// given them up or have been stopped.
///
/// # Invariants
///
/// `napi` has a device of a `Registration<T>`, which has the queue `index`. While `is_seated`, that
/// queue's seat has the producer of `ring`.
pub struct Queue<T: Driver> {
    napi: Napi,
    ring: Arc<Ring>,
    index: u16,
    is_seated: bool,
    is_used: bool,
    _driver: core::marker::PhantomData<fn(T)>,
}

impl<T: Driver> Queue<T> {
    /// Makes queue `index`, and chooses the CPU that sends on it.
    pub fn new(
        device: &Locked<T>,
        function: &Arc<Function>,
        index: u16,
        shape: Shape,
    ) -> Result<Self> {
        // SAFETY: By the invariant of `Locked`.
        if usize::from(index) >= unsafe { Private::<T>::of(device.as_raw()) }.senders.len() {
            return Err(EINVAL);
        }
        // SAFETY: The device has this queue.
        unsafe { bindings::netif_spread_queue(device.as_raw(), index) };
        Ok(Self {
            ring: Arc::new(Ring::new(function, shape)?, GFP_KERNEL)?,
            napi: Napi::new(device, false)?,
            index,
            is_seated: false,
            is_used: false,
            _driver: core::marker::PhantomData,
        })
    }

    /// What the queue's interrupt must fire.
    pub fn trigger(&self) -> Arc<Trigger> {
        self.napi.trigger.clone()
    }

    fn as_raw(&self) -> *mut bindings::netdev_queue {
        // SAFETY: By the type invariant.
        unsafe {
            bindings::netdev_get_tx_queue(self.napi.device.as_ptr().cast(), self.index.into())
        }
    }

    /// Runs `change` on the queue's seat, under its lock.
    fn with_seat<R>(
        &self,
        change: impl FnOnce(&mut Option<KBox<(Producer, T::Sender)>>) -> R,
    ) -> R {
        // SAFETY: By the type invariant, the device has this queue and a seat for it. We hold a
        // handle, and the lock while the seat is used.
        unsafe {
            let seats = &Private::<T>::of(self.napi.device.as_ptr().cast()).senders;
            bindings::netif_tx_lock_queue(self.as_raw());
            let result = change(&mut *seats.get_unchecked(usize::from(self.index)).0.get());
            bindings::netif_tx_unlock_queue(self.as_raw());
            result
        }
    }

    /// Lets the stack send. A queue can be started once.
    pub fn start(
        &mut self,
        sender: T::Sender,
        mut reaper: impl Reaper,
        interrupt: impl Interrupt,
    ) -> Result {
        if core::mem::replace(&mut self.is_used, true) {
            return Err(EINVAL);
        }
        let (ring, queue) = (self.ring.clone(), self.as_raw());
        let mut consumer = Consumer {
            ring: ring.clone(),
            queue,
            tail: 0,
        };
        let poll = move |_, budget| consumer.poll(&mut reaper, budget);
        let (poll, interrupt) = (
            KBox::new(poll, GFP_KERNEL)?,
            KBox::new(interrupt, GFP_KERNEL)?,
        );
        let producer = Producer {
            ring,
            queue,
            head: 0,
            tail: 0,
        };
        let mut new = Some(KBox::new((producer, sender), GFP_KERNEL)?);
        self.with_seat(|seat| *seat = seat.take().or_else(|| new.take()));
        self.is_seated = new.is_none();
        if !self.is_seated {
            return Err(EBUSY);
        }
        self.napi.start(poll, interrupt);
        // SAFETY: The queue is valid.
        unsafe { bindings::netif_tx_wake_queue(queue) };
        Ok(())
    }

    /// Ends sending and polling, and keeps the frames.
    pub fn stop(&mut self) {
        self.is_used = true;
        self.napi.stop();
        if core::mem::take(&mut self.is_seated) {
            let _sender = self.with_seat(|seat| {
                // SAFETY: The queue is valid and locked, and no poll counts completions any more.
                unsafe {
                    bindings::netif_tx_stop_queue(self.as_raw());
                    bindings::netdev_tx_reset_queue(self.as_raw());
                }
                seat.take()
            });
        }
    }
}

impl<T: Driver> Drop for Queue<T> {
    fn drop(&mut self) {
        self.stop();
        self.ring.function.dispose(self.ring.clone());
    }
}

/// The end of a queue at which frames are freed.
///
/// # Invariants
///
/// It is the only consumer of `ring`, whose tail is `tail`. `queue` is valid.
struct Consumer {
    ring: Arc<Ring>,
    queue: *mut bindings::netdev_queue,
    tail: u32,
}

// SAFETY: A device's queue can be used from any thread.
unsafe impl Send for Consumer {}

impl Consumer {
    #[inline(always)]
    fn poll(&mut self, reaper: &mut impl Reaper, budget: u32) -> Progress {
        let ring = &*self.ring;
        let mut done = Completions {
            ring,
            tail: self.tail,
            head: self.tail,
            budget,
            frames: 0,
            bytes: 0,
        };
        let progress = reaper.poll(&mut done);
        if done.frames > 0 {
            self.tail = done.tail;
            ring.tail.0.store_release(done.tail);
            // SAFETY: The queue is valid, and these bytes were counted when they were sent.
            unsafe {
                if bindings::netdev_tx_completed(self.queue, done.frames, done.bytes)
                    && ring.has_room(ring.head.0.load_acquire(), done.tail)
                {
                    bindings::netif_tx_wake_queue(self.queue);
                }
            }
        }
        progress
    }
}
