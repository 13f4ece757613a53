// SPDX-License-Identifier: GPL-2.0

//! An array that is indexed by a running counter.

use core::ops::{Index, IndexMut};
use kernel::prelude::*;

/// Any counter names an item: the one at its remainder by the length.
///
/// # Invariants
///
/// `items` has `mask + 1` items.
pub struct Cyclic<T> {
    items: KVVec<T>,
    mask: u32,
}

impl<T> Cyclic<T> {
    /// Makes `count` items, each from its index. Fails unless that is a power of two.
    pub fn new(count: u32, item: impl Fn(u32) -> T) -> Result<Self> {
        if !count.is_power_of_two() {
            return Err(EINVAL);
        }
        let mut items = KVVec::with_capacity(count as usize, GFP_KERNEL)?;
        (0..count).try_for_each(|index| items.push(item(index), GFP_KERNEL))?;
        let mask = count - 1;
        Ok(Self { items, mask })
    }

    /// The index of the item that `counter` names.
    #[inline(always)]
    pub fn wrap(&self, counter: u32) -> u32 {
        counter & self.mask
    }
}

impl<T> Index<u32> for Cyclic<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, counter: u32) -> &T {
        // SAFETY: The index is at most `mask`, so by the type invariant it has an item.
        unsafe { self.items.get_unchecked(self.wrap(counter) as usize) }
    }
}

impl<T> IndexMut<u32> for Cyclic<T> {
    #[inline(always)]
    fn index_mut(&mut self, counter: u32) -> &mut T {
        let index = self.wrap(counter) as usize;
        // SAFETY: As in `index`.
        unsafe { self.items.get_unchecked_mut(index) }
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_cyclic)]
mod tests {
    use super::*;

    #[test]
    fn every_counter_names_an_item() -> Result {
        let mut items = Cyclic::new(4, |index| 10 * index)?;
        items[6] += 1;
        assert_eq!(
            [0, 2, 5, u32::MAX].map(|counter| items[counter]),
            [0, 21, 10, 30]
        );
        Ok(())
    }

    #[test]
    fn a_length_that_is_no_power_of_two_is_refused() {
        for count in [0, 3, u32::MAX] {
            assert_eq!(Cyclic::new(count, |_| ()).err(), Some(EINVAL));
        }
    }
}
