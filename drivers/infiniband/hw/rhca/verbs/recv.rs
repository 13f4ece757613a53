// SPDX-License-Identifier: GPL-2.0

//! Posting receives from the kernel, to a queue pair's own queue or to a shared one.

use super::{
    poll::Position,
    work::{in_batches, Batch, Queues, Shape},
};
use crate::{hca::Hca, record::RecordWriter};
use core::cell::Cell;
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};
use kext::dma::Buffer;
use prm::{
    checked::Format,
    connectx::ReceiveRecord,
    wqe::{DataSegment, INVALID_LKEY},
    Layout,
};
use rdma::wr::{RecvList, Sge};

/// The part of a family that lays out receives.
pub(crate) trait RecvHal {
    /// The bytes before a descriptor's scatter list.
    fn receive_header(&self, shared: bool) -> u32;

    /// Makes descriptor `next` the one after `index`, before either is posted.
    fn chain_receive(&self, queue: &Receives, index: u32, next: u32) -> Result;

    /// Hands descriptor `index` to the card. It has `size` 16-byte units, and follows `previous`.
    fn publish_receive(&self, _queue: &Receives, _previous: u32, _index: u32, _size: u8) -> Result {
        Ok(())
    }

    /// Announces a batch, whose first request has that size. `total` counts all that were posted.
    fn ring_receives(
        &self,
        _hca: &Hca,
        queue: &Receives,
        _batch: &Batch<u8>,
        total: u32,
    ) -> Result {
        queue.count(total)
    }
}

pub(crate) fn data_segment(sge: &Sge) -> DataSegment {
    // The field has 31 bits, and the cards read 0 as 2 GiB.
    DataSegment {
        inline: false,
        byte_count: sge.length,
        lkey: sge.lkey,
        address: sge.address,
    }
}

/// The descriptors of a receive queue.
pub(crate) struct Receives {
    /// The number of the queue pair, or of the shared queue.
    pub(crate) number: u32,
    pub(crate) shared: bool,
    pub(crate) memory: Arc<Buffer>,
    pub(crate) shape: Shape,
    pub(super) record: RecordWriter,
}

impl Receives {
    pub(super) fn prepare(&self, hca: &Hca) -> Result {
        let header = hca.family.receive_header(self.shared) as usize;
        // There the card reads a whole WQE, and the C drivers leave no entry in it empty.
        let is_read_whole = self.shared || hca.card.format() == Format::MemFree;
        for index in 0..self.shape.count {
            hca.family
                .chain_receive(self, index, self.shape.index(index + 1))?;
            if is_read_whole {
                let start = self.shape.at(index) as usize;
                let entries = start + header..start + (1 << self.shape.shift);
                entries
                    .step_by(DataSegment::SIZE)
                    .try_for_each(|entry| self.end_list(entry))?;
            }
        }
        Ok(())
    }

    /// Writes the entry that ends a scatter list.
    #[inline(always)]
    fn end_list(&self, offset: usize) -> Result {
        let end = DataSegment {
            lkey: INVALID_LKEY,
            ..Default::default()
        };
        self.memory.write(offset, &end.encode())
    }

    /// Announces receives through the doorbell record.
    pub(crate) fn count(&self, total: u32) -> Result {
        self.record.word(
            0,
            &ReceiveRecord {
                counter: total as u16,
            }
            .encode(),
        )
    }

    /// Writes a scatter list of at most `shape.max_sge` entries. Gives the descriptor's size.
    #[inline(always)]
    fn scatter(&self, hca: &Hca, index: u32, sges: &[Sge]) -> Result<u8> {
        let start = self.shape.at(index) as usize;
        let mut len = hca.family.receive_header(self.shared) as usize;
        // An entry of no bytes would be taken for one of 2 GiB.
        for sge in sges.iter().filter(|sge| sge.length > 0) {
            self.memory
                .write(start + len, &data_segment(sge).encode())?;
            len += DataSegment::SIZE;
        }
        if len < 1 << self.shape.shift {
            self.end_list(start + len)?;
        }
        Ok((len / 16) as u8)
    }
}

impl Queues {
    pub(super) fn post_recv(&self, hca: &Hca, requests: &mut RecvList<'_>) -> Result {
        let _guard = self.recv_lock.lock();
        let post = |_| {
            let Some(request) = requests.next().transpose()? else {
                return Ok(None);
            };
            let counter = self.receives.next(request.sges.len())?;
            let size = self.recv.scatter(hca, counter, request.sges)?;
            self.receives.add(counter, request.id)?;
            hca.family
                .publish_receive(&self.recv, counter.wrapping_sub(1), counter, size)?;
            Ok(Some((counter, size)))
        };
        in_batches(post, |batch| {
            let end = batch.start.wrapping_add(batch.count.into());
            hca.card
                .announce(|| hca.family.ring_receives(hca, &self.recv, batch, end))
        })
    }
}

/// A descriptor of a shared queue. The card can write to the queue's memory, so this is kept apart.
#[derive(Clone, Copy)]
enum Slot {
    Free { next: u32 },
    Posted { id: u64 },
}

/// The free descriptors, chained from `first` to `last`. The last is never posted, as the card
/// reads a descriptor's link when it takes the descriptor.
struct FreeList {
    slots: KVVec<Slot>,
    first: u32,
    last: u32,
    /// The descriptor that was posted last.
    previous: u32,
    total: u32,
}

/// A shared receive queue of the kernel's. Its requests complete in any order.
#[pin_data]
pub(crate) struct SharedQueue {
    #[pin]
    free: SpinLockIrq<FreeList>,
    queue: Receives,
}

impl SharedQueue {
    pub(super) fn new(hca: &Hca, queue: Receives) -> Result<Arc<Self>> {
        queue.prepare(hca)?;
        let mut slots = KVVec::with_capacity(queue.shape.count as usize, GFP_KERNEL)?;
        (1..=queue.shape.count).try_for_each(|next| slots.push(Slot::Free { next }, GFP_KERNEL))?;
        let last = queue.shape.index(u32::MAX);
        let free = FreeList {
            slots,
            first: 0,
            last,
            previous: last,
            total: 0,
        };
        Arc::pin_init(
            pin_init!(Self { free <- new_spinlock_irq!(free), queue }),
            GFP_KERNEL,
        )
    }

    pub(super) fn post(&self, hca: &Hca, requests: &mut RecvList<'_>) -> Result {
        let FreeList {
            slots,
            first,
            last,
            previous,
            total,
        } = &mut *self.free.lock();
        let total = Cell::from_mut(total);
        let post = |_| {
            let Some(request) = requests.next().transpose()? else {
                return Ok(None);
            };
            let index = *first;
            let slot = slots
                .get_mut(index as usize)
                .filter(|_| index != *last)
                .ok_or(ENOMEM)?;
            let (Slot::Free { next }, true) = (
                *slot,
                request.sges.len() <= self.queue.shape.max_sge as usize,
            ) else {
                return Err(EINVAL);
            };
            self.queue.scatter(hca, index, request.sges)?;
            // All descriptors of a shared queue have the size in its context.
            hca.family
                .publish_receive(&self.queue, *previous, index, 0)?;
            (*slot, *first, *previous) = (Slot::Posted { id: request.id }, next, index);
            total.set(total.get().wrapping_add(1));
            Ok(Some((index, 0)))
        };
        in_batches(post, |batch| {
            hca.card.announce(|| {
                hca.family
                    .ring_receives(hca, &self.queue, batch, total.get())
            })
        })
    }

    /// Frees the descriptor that a completion names, and gives its id if it was posted.
    pub(super) fn retire(&self, hca: &Hca, position: Position) -> Option<u64> {
        let (index, free) = (self.queue.shape.find(position), &mut *self.free.lock());
        let slot = free.slots.get_mut(index as usize)?;
        let Slot::Posted { id } = *slot else {
            return None;
        };
        *slot = Slot::Free { next: index };
        let last = core::mem::replace(&mut free.last, index);
        *free.slots.get_mut(last as usize)? = Slot::Free { next: index };
        hca.family.chain_receive(&self.queue, last, index).ok()?;
        Some(id)
    }
}
