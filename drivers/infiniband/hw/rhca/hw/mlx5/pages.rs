// SPDX-License-Identifier: GPL-2.0

//! The host memory in which mlx5 firmware keeps its state. It asks for pages while it starts and
//! while it runs, and gives them back in any order.

use super::commands::{CannotGivePages, GivePages, QueryPages, TakePages, PAGES_AT_ONCE};
use crate::{
    cmd::{poll, Cause, Engine, Failure},
    params,
    prelude::*,
};
use kernel::{rbtree::RBTree, static_lock_class};
use kext::work::{Task, Work};
use prm::{checked, mlx5 as hw};

/// The most pages in a [`Block`], and in the buffer that it is a part of.
const BLOCK_PAGES: usize = u64::BITS as usize;

/// Contiguous pages, each a bit.
struct Block {
    _memory: Arc<Buffer>,
    start: u64,
    /// Those that the firmware has.
    lent: u64,
    /// Those that it has not.
    spare: u64,
}

/// Which pages the firmware has. Memory is freed once it has no page of it.
struct Ledger {
    /// By the address of their last page.
    blocks: RBTree<u64, Block>,
    lent: usize,
}

impl Ledger {
    fn new() -> Self {
        Self {
            blocks: RBTree::new(),
            lent: 0,
        }
    }

    /// Lends pages of `block`, until `addresses` has `count`. It has room for them.
    fn lend_from(block: &mut Block, addresses: &mut KVVec<u64>, count: usize) -> Result {
        while block.spare != 0 && addresses.len() < count {
            let page = block.spare.trailing_zeros();
            addresses.push(
                block.start + (u64::from(page) << hw::PAGE_SHIFT),
                GFP_KERNEL,
            )?;
            block.spare &= !(1 << page);
            block.lent |= 1 << page;
        }
        Ok(())
    }

    /// Fills `addresses` with `count` pages: spare ones, and then ones from `allocate`. Those that
    /// it holds count as lent, also after a failure.
    fn lend(
        &mut self,
        addresses: &mut KVVec<u64>,
        count: usize,
        allocate: impl Fn(usize) -> Result<Buffer>,
    ) -> Result {
        addresses.reserve(count, GFP_KERNEL | __GFP_NOWARN)?;
        let mut fill = || {
            for block in self.blocks.values_mut() {
                Self::lend_from(block, addresses, count)?;
            }
            while addresses.len() < count {
                let size = (count - addresses.len()).min(BLOCK_PAGES) << hw::PAGE_SHIFT;
                let memory = Arc::new(allocate(size)?, GFP_KERNEL)?;
                for (start, len) in memory.blocks() {
                    let pages = (len >> hw::PAGE_SHIFT).clamp(1, BLOCK_PAGES as u64);
                    let last = start + ((pages - 1) << hw::PAGE_SHIFT);
                    let block = Block {
                        _memory: memory.clone(),
                        start,
                        lent: 0,
                        spare: u64::MAX >> (BLOCK_PAGES as u64 - pages),
                    };
                    self.blocks.try_create_and_insert(last, block, GFP_KERNEL)?;
                    Self::lend_from(self.blocks.get_mut(&last).ok_or(EINVAL)?, addresses, count)?;
                }
            }
            Ok(())
        };
        let result = fill();
        self.lent += addresses.len();
        result
    }

    /// Notes that the page at `address` is back. Fails if it was not lent.
    fn take_back(&mut self, address: u64) -> Result {
        let mut cursor = self.blocks.cursor_lower_bound_mut(&address).ok_or(EIO)?;
        let block = cursor.current_mut().1;
        // The address is not past the block's last page.
        let page = 1 << (address.checked_sub(block.start).ok_or(EIO)? >> hw::PAGE_SHIFT);
        if block.lent & page == 0 {
            return Err(EIO);
        }
        block.lent &= !page;
        block.spare |= page;
        self.lent -= 1;
        if block.lent == 0 {
            cursor.remove_current();
        }
        Ok(())
    }
}

/// Dropping this takes all pages back.
#[pin_data(PinnedDrop)]
pub(super) struct Pages {
    #[pin]
    ledger: Mutex<Ledger>,
    /// Room for the addresses that come back, so that a teardown needs no memory.
    #[pin]
    returned: Mutex<KVec<[u8; hw::PageAddress::SIZE]>>,
    engine: Arc<Engine>,
}

impl Pages {
    pub(super) fn new(engine: &Arc<Engine>) -> Result<Arc<Self>> {
        let returned = KVec::from_elem(Default::default(), PAGES_AT_ONCE, GFP_KERNEL)?;
        let init = pin_init!(Self {
            ledger <- new_mutex!(Ledger::new()),
            returned <- new_mutex!(returned),
            engine: engine.clone(),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// How many pages the firmware has.
    pub(super) fn lent(&self) -> usize {
        self.ledger.lock().lent
    }

    /// Gives the firmware what it wants for a `stage` of its start.
    pub(super) fn supply(&self, stage: u16) -> Result {
        let reply = self.engine.run(&QueryPages { stage })?.0;
        let count = checked::wanted_pages(&hw::Pages::decode(&reply.to_be_bytes()))
            .map_err(|error| self.engine.card().fail(error))?;
        self.give(count)?
            .map_err(|refusal| self.engine.report(refusal))
    }

    /// The inner error is the firmware's refusal. After the outer one it has no page, or is stopped.
    fn give(&self, count: usize) -> Result<Result<(), Failure>> {
        if count == 0 {
            return Ok(Ok(()));
        }
        let (mut ledger, mut addresses) = (self.ledger.lock(), KVVec::new());
        let allocate = |size| Buffer::new(&self.engine.card().function, size);
        let result = ledger.lend(&mut addresses, count, allocate).map(|()| {
            self.engine
                .try_run(&GivePages {
                    addresses: &addresses,
                })
                .map(drop)
        });
        if !matches!(result, Ok(Ok(()))) {
            addresses
                .iter()
                .try_for_each(|&page| ledger.take_back(page))?;
        }
        match result {
            Ok(Err(failure)) if !matches!(failure.cause, Cause::Syndrome(..)) => {
                Err(self.engine.report(failure))
            }
            result => result,
        }
    }

    /// Takes up to `wanted` pages for as long as some come. Returns whether all came.
    fn take(&self, mut wanted: usize) -> Result<bool> {
        let (mut ledger, mut reply) = (self.ledger.lock(), self.returned.lock());
        wanted = wanted.min(ledger.lent);
        while wanted > 0 {
            let count = wanted.min(PAGES_AT_ONCE);
            let reply = reply.get_mut(..count).ok_or(EINVAL)?;
            let immediate = self
                .engine
                .run_into(&TakePages { count }, reply.as_flattened_mut())?;
            let returned = hw::PagesReturned::decode(&immediate.to_be_bytes()).count as usize;
            if returned == 0 {
                return Ok(false);
            }
            for entry in reply.get(..returned).ok_or(EIO)? {
                ledger.take_back(hw::PageAddress::decode(entry).page << hw::PAGE_SHIFT)?;
            }
            wanted -= returned;
        }
        Ok(true)
    }
}

#[pinned_drop]
impl PinnedDrop for Pages {
    fn drop(self: Pin<&mut Self>) {
        let reclaim = || -> Result<_, Cause> { Ok(self.take(usize::MAX)?.then_some(())) };
        let state = &self.engine.state;
        if poll(state, params::command_timeout(), reclaim).is_err() {
            state.stop(format_args!("the firmware keeps {} pages", self.lent()));
        }
    }
}

/// What the running firmware has asked for, and has yet to get an answer to.
struct Requests {
    wanted: Atomic<u64>,
    surplus: Atomic<u64>,
    pages: Arc<Pages>,
}

impl Task for Requests {
    fn run(&self) -> Option<Delta> {
        let (pages, engine) = (&self.pages, &self.pages.engine);
        let surplus = self
            .surplus
            .xchg(0, Relaxed)
            .try_into()
            .unwrap_or(usize::MAX);
        if surplus > 0 && pages.take(surplus).is_err() {
            engine.card().warn_ratelimited(format_args!(
                "the firmware did not give its spare pages back"
            ));
        }

        let count = self.wanted.xchg(0, Relaxed).try_into().unwrap_or(u32::MAX);
        let wanted = checked::wanted_pages(&hw::Pages { function: 0, count });
        // Firmware refuses pages that it no longer needs, and then wants no other answer.
        if !wanted.is_ok_and(|count| pages.give(count).is_ok()) && !engine.state.is_stopped() {
            engine.card().warn_ratelimited(format_args!(
                "could not give the firmware {count} more pages"
            ));
            // The command that needs them fails. A failure of this one has been logged.
            let _ = engine.run(&CannotGivePages {});
        }
        None
    }
}

/// Answers the requests of running firmware, from a work item.
pub(super) struct Pager(Pin<KBox<Work<Requests>>>);

impl Pager {
    pub(super) fn new(pages: &Arc<Pages>) -> Result<Self> {
        let requests = Requests {
            wanted: Atomic::new(0),
            surplus: Atomic::new(0),
            pages: pages.clone(),
        };
        // Storage may need a new QP to write memory back, and the QP may need pages.
        Work::for_reclaim(c"rhca_pages", requests, static_lock_class!()).map(Self)
    }

    /// The firmware wants `count` pages, or below zero has so many to spare. Works in any context.
    pub(super) fn request(&self, count: i32) {
        let Requests {
            wanted, surplus, ..
        } = self.0.task();
        let total = if count < 0 { surplus } else { wanted };
        total.add(u64::from(count.unsigned_abs()), Relaxed);
        self.0.schedule(Delta::ZERO);
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_firmware_pages)]
mod tests {
    use super::*;

    fn lend(ledger: &mut Ledger, count: usize) -> Result<KVVec<u64>> {
        let mut addresses = KVVec::new();
        ledger.lend(&mut addresses, count, Buffer::for_test)?;
        Ok(addresses)
    }

    #[test]
    fn memory_goes_when_all_its_pages_are_back() -> Result {
        let mut ledger = Ledger::new();
        let addresses = lend(&mut ledger, BLOCK_PAGES + 3)?;
        assert_eq!(
            (addresses.len(), ledger.lent),
            (BLOCK_PAGES + 3, BLOCK_PAGES + 3)
        );
        for &address in addresses.iter().rev() {
            assert!(!ledger.blocks.is_empty());
            ledger.take_back(address)?;
        }
        assert!(ledger.blocks.is_empty() && ledger.lent == 0);
        Ok(())
    }

    #[test]
    fn a_page_that_was_not_lent_is_refused() -> Result {
        let mut ledger = Ledger::new();
        // A block of two pages, so that it stays when one is back.
        let first = 8 << hw::PAGE_SHIFT;
        let block = Block {
            _memory: Arc::new(Buffer::for_test(1)?, GFP_KERNEL)?,
            start: first,
            lent: 0,
            spare: 0b11,
        };
        ledger
            .blocks
            .try_create_and_insert(first + (1 << hw::PAGE_SHIFT), block, GFP_KERNEL)?;
        lend(&mut ledger, 2)?;
        ledger.take_back(first)?;
        for address in [first, 0, u64::MAX << hw::PAGE_SHIFT] {
            assert_eq!(ledger.take_back(address), Err(EIO));
        }
        assert_eq!(ledger.lent, 1);
        Ok(())
    }
}
