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
pub struct Offloads(bindings::rust_net_offloads);

impl Default for Offloads {
    #[inline(always)]
    fn default() -> Self {
        // SAFETY: It holds only numbers and a flag.
        Self(unsafe { core::mem::zeroed() })
    }
}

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
type Fragment = bindings::rust_net_buffer;

/// Where the fragments for one of a slot's buffers come from: a page, which is cut into equal shares.
///
/// # Invariants
///
/// It owns `left` references to `next.page`, for so many fragments from `next` on.
struct Part {
    next: Fragment,
    /// The DMA address of `next.page`.
    page_address: u64,
    /// The fragments that a page has.
    shares: u32,
    left: u32,
}

impl Part {
    fn new(len: u32) -> Self {
        let (truesize, page) = (share_of_page(len), null_mut());
        Self {
            next: Fragment {
                page,
                offset: 0,
                len,
                truesize,
            },
            page_address: 0,
            shares: (PAGE_SIZE as u32).checked_div(truesize).unwrap_or(1),
            left: 0,
        }
    }

    /// Makes sure that a fragment is left. Returns false if there is no memory.
    ///
    /// # Safety
    ///
    /// The caller is the poll of the NAPI instance of the live `pool`, or that has not been enabled yet.
    #[inline(always)]
    unsafe fn supply(&mut self, pool: NonNull<bindings::page_pool>, may_sleep: bool) -> bool {
        if self.left == 0 {
            // SAFETY: By the safety requirement, nobody else uses the pool's cache.
            let page = unsafe {
                bindings::page_pool_take(
                    pool.as_ptr(),
                    self.shares,
                    may_sleep,
                    &mut self.page_address,
                )
            };
            if page.is_null() {
                return false;
            }
            (self.next.page, self.next.offset, self.left) = (page, 0, self.shares);
        }
        true
    }

    /// Gives up the next fragment, and its DMA address.
    ///
    /// # Safety
    ///
    /// One is left.
    #[inline(always)]
    unsafe fn take(&mut self) -> (Fragment, u64) {
        let taken = self.next;
        self.left = self.left.wrapping_sub(1);
        self.next.offset = taken.offset.wrapping_add(taken.truesize);
        (taken, self.page_address.wrapping_add(taken.offset.into()))
    }
}

/// A pool, and the fragments of it that the card has.
///
/// # Invariants
///
/// `pool` is a live pool that has the pages of `parts`, and this value owns a reference to each of
/// `fragments`.
struct Pages {
    pool: NonNull<bindings::page_pool>,
    parts: KVec<Part>,
    /// Each slot has one for each part.
    fragments: KVVec<Fragment>,
}

// SAFETY: A pool and its pages belong to no thread.
unsafe impl Send for Pages {}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: By the type invariant. The pool waits for the pages that the stack still has.
        unsafe {
            let spares = self
                .parts
                .iter()
                .flat_map(|part| (0..part.left).map(|_| &part.next));
            for fragment in Iterator::chain(self.fragments.iter(), spares) {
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
///
/// # Invariants
///
/// This is the poll of `napi`, which is the instance of `pages`.
pub struct Arrivals<'a> {
    pages: &'a mut Pages,
    napi: *mut bindings::napi_struct,
    index: u16,
}

impl Arrivals<'_> {
    /// The offloads that are on. [`Self::deliver`] should be told nothing of the others.
    #[inline]
    pub fn features(&self) -> Features {
        // SAFETY: The instance holds its device, and readers of this word expect a race.
        Features(unsafe { (&raw const (*(*self.napi).dev).features).read_volatile() })
    }

    /// Passes on the frame of `len` bytes in `slot`. `repost` gets the number and the DMA address of
    /// each of the slot's buffers that has been replaced. If there is no memory, nothing changes hands.
    #[inline(always)]
    pub fn deliver(
        &mut self,
        slot: u32,
        len: u32,
        offloads: &Offloads,
        mut repost: impl FnMut(usize, u64),
    ) -> Result<(), Dropped> {
        let Pages {
            pool,
            parts,
            fragments,
        } = self.pages;
        let posted = fragments.get_mut((slot as usize).wrapping_mul(parts.len()));
        let (Some(part), Some(posted)) = (parts.first_mut(), posted) else {
            return Err(Dropped::BadLength);
        };
        if len < bindings::ETH_HLEN || len > part.next.len {
            return self.deliver_parts(slot, len, offloads, repost);
        }
        // SAFETY: By the type invariant. The frame fits the slot's first fragment, which is replaced by the
        // one that has just been supplied.
        unsafe {
            if !part.supply(*pool, false)
                || !bindings::napi_deliver(
                    self.napi,
                    pool.as_ptr(),
                    posted,
                    len,
                    &offloads.0,
                    self.index,
                )
            {
                return Err(Dropped::NoMemory);
            }
            let (spare, address) = part.take();
            *posted = spare;
            repost(0, address);
        }
        Ok(())
    }

    /// The same for a frame of any length. Most fit one buffer, and take no loop.
    #[inline(never)]
    fn deliver_parts(
        &mut self,
        slot: u32,
        len: u32,
        offloads: &Offloads,
        mut repost: impl FnMut(usize, u64),
    ) -> Result<(), Dropped> {
        let Pages {
            pool,
            parts,
            fragments,
        } = self.pages;
        let (first, mut left) = ((slot as usize).wrapping_mul(parts.len()), len);
        let last = parts.iter().position(|part| {
            left = left.saturating_sub(part.next.len);
            left == 0
        });
        let last = last
            .filter(|_| len >= bindings::ETH_HLEN)
            .ok_or(Dropped::BadLength)?;
        let posted = fragments
            .get_mut(first..)
            .and_then(|posted| posted.get_mut(..=last));
        let (parts, posted) = (&mut parts[..=last], posted.ok_or(Dropped::BadLength)?);
        // SAFETY: By the type invariant. The frame ends in the last of these fragments, and each is replaced
        // by one that has just been supplied.
        unsafe {
            let (first, offloads) = (posted.as_ptr(), &offloads.0);
            if !parts.iter_mut().all(|part| part.supply(*pool, false))
                || !bindings::napi_deliver(
                    self.napi,
                    pool.as_ptr(),
                    first,
                    len,
                    offloads,
                    self.index,
                )
            {
                return Err(Dropped::NoMemory);
            }
            for (nth, (posted, part)) in posted.iter_mut().zip(parts).enumerate() {
                let (spare, address) = part.take();
                *posted = spare;
                repost(nth, address);
            }
        }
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
        let mut parts = KVec::with_capacity(lengths.len(), GFP_KERNEL)?;
        lengths
            .iter()
            .try_for_each(|&len| parts.push(Part::new(len), GFP_KERNEL))?;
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
            index,
            function: function.clone(),
        };
        let pages = buffers.pages.insert(Pages {
            pool,
            parts,
            fragments,
        });
        for slot in 0..slots {
            for (nth, part) in pages.parts.iter_mut().enumerate() {
                // SAFETY: The instance has not been enabled yet, and a part that has been supplied has a fragment.
                let taken = unsafe { part.supply(pool, true).then(|| part.take()) };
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
            let buffers = &mut buffers;
            let Some(pages) = buffers.pages.as_mut().filter(|_| budget > 0) else {
                let (frames, position) = (0, 0);
                return Progress { frames, position };
            };
            let index = buffers.index;
            receiver.poll(&mut Arrivals { pages, napi, index }, budget)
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
