// SPDX-License-Identifier: GPL-2.0

//! Contiguous pieces of coherent memory, and the pool in which small ones share pages.
//!
//! The kernel's `dma_pool` keeps every page until it is destroyed, and its list of free pieces
//! where a device can write to it.

use kernel::{
    device::{Bound, Device},
    dma::{attrs::DMA_ATTR_NO_WARN, Coherent},
    page::PAGE_SIZE,
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{new_mutex, Arc, Mutex},
};

/// The smallest share of a page. A page has at most 64, each a bit.
const MIN_SHARE: usize = PAGE_SIZE / u64::BITS as usize;

/// The size of a page's shares, and its DMA address.
type Key = (usize, u64);

struct SharedPage {
    memory: Coherent<[u8]>,
    /// The shares that a [`Block`] has.
    taken: u64,
}

/// The bits of all shares of a page.
fn all_shares(size: usize) -> u64 {
    u64::MAX >> (u64::BITS as usize - PAGE_SIZE / size)
}

/// Each page has a taken share, but for a new one while the lock is held.
struct Pages {
    open: RBTree<Key, SharedPage>,
    full: RBTree<Key, SharedPage>,
}

/// The pages that a device's small blocks share. A page is freed with its last block.
#[pin_data]
pub(crate) struct Pool {
    /// Nothing is allocated under it, so reclaim may free a block.
    #[pin]
    pages: Mutex<Pages>,
}

impl Pool {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let pages = Pages {
            open: RBTree::new(),
            full: RBTree::new(),
        };
        Arc::pin_init(pin_init!(Self { pages <- new_mutex!(pages) }), GFP_KERNEL)
    }

    /// Takes a share of the open page that has `key`.
    fn take(self: &Arc<Self>, pages: &mut Pages, key: Key) -> Option<Block> {
        let (size, page) = (key.0, pages.open.get_mut(&key)?);
        let index = page.taken.trailing_ones() as usize;
        page.taken |= 1 << index;
        // INVARIANT: An open page has a free share, so the lowest clear bit is one. The page stays
        // until that bit is clear again.
        let block = Block {
            start: page
                .memory
                .as_mut_ptr()
                .cast::<u8>()
                .wrapping_add(index * size),
            dma_address: key.1 + (index * size) as u64,
            len: size,
            _owner: Owner::Shared(Share {
                pool: self.clone(),
                key,
                bit: 1 << index,
            }),
        };
        if page.taken == all_shares(size) {
            if let Some(node) = pages.open.remove_node(&key) {
                pages.full.insert(node);
            }
        }
        Some(block)
    }

    fn take_any(self: &Arc<Self>, size: usize) -> Option<Block> {
        let mut pages = self.pages.lock();
        let key = *pages.open.cursor_lower_bound(&(size, 0))?.current().0;
        (key.0 == size).then(|| self.take(&mut pages, key))?
    }

    /// Makes a zeroed block of at least `size` bytes, which is at most half a page. Its length is
    /// a power of two, and it is aligned to that.
    pub(super) fn share(self: &Arc<Self>, device: &Device<Bound>, size: usize) -> Result<Block> {
        if size > PAGE_SIZE / 2 {
            return Err(EINVAL);
        }
        let size = size.max(MIN_SHARE).next_power_of_two();
        if let Some(block) = self.take_any(size) {
            // SAFETY: By the type invariant. Nobody else knows of the block yet.
            unsafe { block.start.write_bytes(0, block.len) };
            return Ok(block);
        }
        let memory = allocate(device, PAGE_SIZE)?;
        let key = (size, memory.dma_address());
        let page = SharedPage { memory, taken: 0 };
        let node = RBTreeNodeReservation::new(GFP_KERNEL)?.into_node(key, page);
        let mut pages = self.pages.lock();
        pages.open.insert(node);
        self.take(&mut pages, key).ok_or(ENOMEM)
    }

    /// How many pages it has.
    #[cfg(all(kunit, CONFIG_KUNIT = "y"))]
    pub(super) fn count(&self) -> usize {
        let pages = self.pages.lock();
        pages.open.keys().count() + pages.full.keys().count()
    }
}

/// Dropping this gives a share of a page back.
struct Share {
    pool: Arc<Pool>,
    key: Key,
    bit: u64,
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut pages = self.pool.pages.lock();
        if let Some(node) = pages.full.remove_node(&self.key) {
            pages.open.insert(node);
        }
        let Some(page) = pages.open.get_mut(&self.key) else {
            return;
        };
        page.taken &= !self.bit;
        if page.taken == 0 {
            let unused = pages.open.remove_node(&self.key);
            drop(pages);
            drop(unused);
        }
    }
}

#[expect(dead_code, reason = "its fields are only dropped")]
enum Owner {
    Whole(Coherent<[u8]>),
    Shared(Share),
}

fn allocate(device: &Device<Bound>, len: usize) -> Result<Coherent<[u8]>> {
    Coherent::zeroed_slice_with_attrs(device, len, GFP_KERNEL | __GFP_NOWARN, DMA_ATTR_NO_WARN)
}

/// Contiguous coherent memory. Dropping it may sleep.
///
/// # Invariants
///
/// `start` points to `len` bytes that `_owner` keeps, and that no other block has. It is aligned
/// to at least eight bytes.
pub(super) struct Block {
    start: *mut u8,
    dma_address: u64,
    len: usize,
    _owner: Owner,
}

// SAFETY: The memory belongs to no thread, and `Owner` can be dropped by any.
unsafe impl Send for Block {}
// SAFETY: A shared reference gives only the addresses and the length.
unsafe impl Sync for Block {}

impl Block {
    /// Makes a zeroed block that has pages of its own.
    pub(super) fn whole(device: &Device<Bound>, len: usize) -> Result<Self> {
        let memory = allocate(device, len)?;
        // INVARIANT: The DMA API aligns coherent memory to at least a page.
        Ok(Self {
            start: memory.as_mut_ptr().cast(),
            dma_address: memory.dma_address(),
            len: memory.len(),
            _owner: Owner::Whole(memory),
        })
    }

    #[inline]
    pub(super) fn start(&self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub(super) fn dma_address(&self) -> u64 {
        self.dma_address
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }
}
