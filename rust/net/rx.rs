// SPDX-License-Identifier: GPL-2.0

//! A receive queue: its buffers, which come from a page pool, and their way up the stack.
//!
//! Each slot of the ring always has buffers. Those of a frame are passed on only when others have
//! been found to replace them, so a lack of memory drops frames but never empties the ring.

use crate::{
    bindings,
    device::{Features, Locked},
    napi::{Interrupt, Napi, Progress, Trigger},
    raw_device,
};
use core::ptr::{null_mut, NonNull};
use kernel::{error::from_err_ptr, page::PAGE_SIZE, prelude::*, sync::Arc};
use kext::pci::Function;

/// The most buffers that one slot can have.
pub const MAX_PARTS: usize = 4;
/// The most pages that a pool may keep for reuse.
const MAX_POOL_PAGES: u32 = 16384;

/// What the card has said of a frame.
#[derive(Default)]
pub struct Offloads(bindings::rust_net_offloads);

impl Offloads {
    /// Says whether its TCP or UDP checksum is known to be right.
    #[inline]
    pub fn set_checksum_ok(&mut self, is_ok: bool) {
        self.0.checksum_ok = is_ok;
    }

    /// Gives the hash of its addresses, and perhaps of its ports too.
    #[inline]
    pub fn set_hash(&mut self, hash: u32, covers_ports: bool) {
        self.0.hash = hash;
        self.0.hash_type = match covers_ports {
            true => bindings::PKT_HASH_TYPE_L4,
            false => bindings::PKT_HASH_TYPE_L3,
        };
    }

    /// Gives the VLAN tag that has been stripped, and its EtherType.
    #[inline]
    pub fn set_vlan(&mut self, ether_type: u16, tag: u16) {
        (self.0.vlan_protocol, self.0.vlan_tag) = (ether_type, tag);
    }

    /// Gives the time of its arrival.
    #[inline]
    pub fn set_timestamp(&mut self, nanoseconds: u64) {
        self.0.timestamp = nanoseconds;
    }
}

/// Why a frame was not passed on. Its slot keeps its buffers.
pub enum Dropped {
    /// It is shorter than an Ethernet header, or longer than its buffers.
    BadLength,
    /// There was no memory.
    NoMemory,
}

/// A piece of one of the pool's pages.
#[derive(Clone, Copy)]
struct Fragment {
    page: *mut bindings::page,
    offset: u32,
}

/// The shape of one of a slot's buffers.
#[derive(Clone, Copy, Default)]
struct Part {
    len: u32,
    /// Its share of a page.
    truesize: u32,
}

/// A pool, and the fragments of it that the card has.
///
/// # Invariants
///
/// `pool` is a live pool, and this value owns a reference to each of `fragments`.
struct Pages {
    pool: NonNull<bindings::page_pool>,
    fragments: KVVec<Fragment>,
}

// SAFETY: A pool and its pages belong to no thread.
unsafe impl Send for Pages {}

impl Pages {
    /// A new fragment and its DMA address.
    ///
    /// # Safety
    ///
    /// The caller is the poll of the pool's NAPI instance, or that has not been enabled yet.
    #[inline(always)]
    unsafe fn take(&self, size: u32, may_sleep: bool) -> Option<(Fragment, u64)> {
        let (pool, mut offset, mut address) = (self.pool.as_ptr(), 0, 0);
        // SAFETY: The pool is valid, and by the safety requirement nobody else uses its cache.
        let page =
            unsafe { bindings::page_pool_take(pool, size, may_sleep, &mut offset, &mut address) };
        (!page.is_null()).then_some((Fragment { page, offset }, address))
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: By the type invariant. The pool waits for the pages that the stack still has.
        unsafe {
            for fragment in &self.fragments {
                bindings::page_pool_give_back(self.pool.as_ptr(), fragment.page);
            }
            bindings::page_pool_destroy(self.pool.as_ptr());
        }
    }
}

/// The buffers of a ring. It is dropped only while its NAPI instance is disabled.
struct Buffers {
    /// `None` only during the drop.
    pages: Option<Pages>,
    parts: [Part; MAX_PARTS],
    parts_per_slot: usize,
    /// The sum of the parts' lengths.
    capacity: u32,
    index: u16,
    function: Arc<Function>,
}

impl Drop for Buffers {
    fn drop(&mut self) {
        if let Some(pages) = self.pages.take() {
            // SAFETY: The pool is valid, and so is its NAPI instance, which is disabled. The pool
            // forgets the instance, and after a grace period no softirq that frees a page knows it.
            unsafe {
                bindings::page_pool_disable_direct_recycling(pages.pool.as_ptr());
                bindings::synchronize_net();
            }
            self.function.dispose(pages);
        }
    }
}

/// A receive queue during its poll.
pub struct Arrivals<'a> {
    buffers: &'a mut Buffers,
    napi: *mut bindings::napi_struct,
}

impl Arrivals<'_> {
    /// The offloads that are on. [`Self::deliver`] ignores the others.
    #[inline]
    pub fn features(&self) -> Features {
        // SAFETY: The instance holds its device, and readers of this word expect a race.
        Features(unsafe { (&raw const (*(*self.napi).dev).features).read_volatile() })
    }

    /// Passes on the frame of `len` bytes in `slot`. `repost` gets the number and the DMA address of
    /// each of the slot's buffers that has been replaced.
    #[inline(always)]
    pub fn deliver(
        &mut self,
        slot: u32,
        len: u32,
        offloads: &Offloads,
        mut repost: impl FnMut(usize, u64),
    ) -> Result<(), Dropped> {
        let buffers = &mut *self.buffers;
        let pages = buffers.pages.as_mut().ok_or(Dropped::NoMemory)?;
        let first = slot as usize * buffers.parts_per_slot;
        let is_sound = (bindings::ETH_HLEN..=buffers.capacity).contains(&len);
        let head = pages.fragments.get(first).filter(|_| is_sound);
        let head = head.ok_or(Dropped::BadLength)?;
        // SAFETY: This is the instance's poll, and we own a reference to the page.
        let skb = unsafe { bindings::napi_begin_frame(self.napi, head.page, head.offset) };
        if skb.is_null() {
            return Err(Dropped::NoMemory);
        }

        let (page, pool) = (null_mut(), pages.pool.as_ptr());
        let mut spares = [(Fragment { page, offset: 0 }, 0); MAX_PARTS];
        let (mut used, mut covered) = (0, 0);
        while let Some(part) = buffers.parts.get(used).filter(|_| covered < len) {
            // SAFETY: This is the instance's poll.
            let Some(spare) = (unsafe { pages.take(part.truesize, false) }) else {
                for (fragment, _) in spares.iter().take(used) {
                    // SAFETY: It was taken above, and nobody else has it.
                    unsafe { bindings::page_pool_give_back(pool, fragment.page) };
                }
                return Err(Dropped::NoMemory);
            };
            spares[used] = spare;
            (used, covered) = (used + 1, covered + part.len);
        }

        let (mut left, posted) = (len, pages.fragments.iter_mut().skip(first));
        for (nth, (posted, part)) in posted.zip(buffers.parts).take(used).enumerate() {
            let (spare, address) = spares[nth];
            let Fragment { page, offset } = core::mem::replace(posted, spare);
            let len = left.min(part.len);
            // SAFETY: The frame is ours and has room for `MAX_PARTS` fragments. It takes over our
            // reference to this one, within which `len` lies.
            unsafe { bindings::skb_add_pool_frag(skb, pool, page, offset, len, part.truesize) };
            left -= len;
            repost(nth, address);
        }
        // SAFETY: This is the instance's poll, and its frame has at least an Ethernet header.
        unsafe { bindings::napi_deliver(self.napi, buffers.index, &offloads.0) };
        Ok(())
    }
}

/// Reads the completions of one receive queue.
pub trait Receiver: Send + 'static {
    /// Deals with at most `budget` frames. It must not sleep.
    fn poll(&mut self, arrivals: &mut Arrivals<'_>, budget: u32) -> Progress;
}

/// A receive queue. Dropping it hands its buffers to [`Function::dispose`], so the card must have
/// given them up or have been stopped.
pub struct Queue {
    // In teardown order.
    /// They move into the poll when that starts.
    buffers: Option<Buffers>,
    napi: Napi,
}

impl Queue {
    /// Makes queue `index` with `slots` slots, each with buffers of these `lengths`, of at most a
    /// page. `post` gets the slot, the number in it and the DMA address of each buffer.
    pub fn new<T>(
        device: &Locked<T>,
        function: &Arc<Function>,
        index: u16,
        (slots, lengths): (u32, &[u32]),
        mut post: impl FnMut(u32, usize, u64) -> Result,
    ) -> Result<Self> {
        let is_sound = |&len: &u32| (1..=PAGE_SIZE).contains(&(len as usize));
        if lengths.len() > MAX_PARTS || !lengths.iter().all(is_sound) {
            return Err(EINVAL);
        }
        let mut parts = [Part::default(); MAX_PARTS];
        for (part, &len) in parts.iter_mut().zip(lengths) {
            let truesize = share_of_page(len);
            *part = Part { len, truesize };
        }
        let fragments = KVVec::with_capacity(slots as usize * lengths.len(), GFP_KERNEL)?;
        let capacity: u32 = lengths.iter().sum();
        let kept = slots.saturating_mul(capacity.div_ceil(PAGE_SIZE as u32));
        let (kept, card) = (kept.min(MAX_POOL_PAGES), raw_device(function.device()));

        let napi = Napi::new(device, true)?;
        // SAFETY: The card and the instance are valid. `Buffers` parts the pool from the instance
        // before that is dropped.
        let pool = unsafe { bindings::page_pool_for_napi(card, napi.as_raw(), index.into(), kept) };
        let pool = NonNull::new(from_err_ptr(pool)?).ok_or(ENOMEM)?;
        let mut buffers = Buffers {
            pages: None,
            parts,
            parts_per_slot: lengths.len(),
            capacity,
            index,
            function: function.clone(),
        };
        let pages = buffers.pages.insert(Pages { pool, fragments });
        for slot in 0..slots {
            for (nth, part) in parts.iter().take(lengths.len()).enumerate() {
                // SAFETY: The instance has not been enabled yet.
                let taken = unsafe { pages.take(part.truesize, true) };
                let (fragment, address) = taken.ok_or(ENOMEM)?;
                // There is room, so this cannot fail.
                pages.fragments.push(fragment, GFP_KERNEL)?;
                post(slot, nth, address)?;
            }
        }
        let buffers = Some(buffers);
        Ok(Self { buffers, napi })
    }

    /// What the queue's interrupt must fire.
    pub fn trigger(&self) -> Arc<Trigger> {
        self.napi.trigger.clone()
    }

    /// Begins to poll. A queue can be started once.
    pub fn start(&mut self, mut receiver: impl Receiver, interrupt: impl Interrupt) -> Result {
        let interrupt = KBox::new(interrupt, GFP_KERNEL)?;
        let mut buffers = self.buffers.take().ok_or(EINVAL)?;
        let poll = move |napi, budget| {
            // Netpoll must not touch the pool, as it may have interrupted the pool's user.
            if budget == 0 {
                let (frames, position) = (0, 0);
                return Progress { frames, position };
            }
            let buffers = &mut buffers;
            receiver.poll(&mut Arrivals { buffers, napi }, budget)
        };
        self.napi.start(KBox::new(poll, GFP_KERNEL)?, interrupt);
        Ok(())
    }

    /// Ends polling, and keeps the buffers.
    pub fn stop(&mut self) {
        self.napi.stop();
    }
}

/// What a buffer of `len` bytes takes, if a page is split evenly into as many as fit.
fn share_of_page(len: u32) -> u32 {
    let (page, line) = (PAGE_SIZE as u32, bindings::RUST_NET_CACHE_LINE);
    page / (page / len.next_multiple_of(line)) / line * line
}
