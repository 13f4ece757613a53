// SPDX-License-Identifier: GPL-2.0

//! Which chunks of a table are mapped, and how many users each has.

use crate::prelude::*;
use core::ops::Range;

struct Chunk<C> {
    mapping: C,
    users: u64,
}

/// A chunk is mapped for as long as its `C` lives.
pub(super) struct Chunks<C> {
    all: KVVec<Option<KBox<Chunk<C>>>>,
    /// The chunk that lost its last user most recently. It stays mapped, as the next object will most
    /// likely lie in it.
    spare: usize,
}

impl<C> Chunks<C> {
    pub(super) fn new(count: usize) -> Result<Self> {
        let mut all = KVVec::with_capacity(count, GFP_KERNEL)?;
        (0..count).try_for_each(|_| all.push(None, GFP_KERNEL))?;
        Ok(Self { all, spare: 0 })
    }

    /// Adds a user to each chunk of `span`, or after an error to none. `map` maps a missing one.
    pub(super) fn get(&mut self, span: Range<usize>, map: impl Fn(usize) -> Result<C>) -> Result {
        let places = self.all.iter_mut().enumerate();
        for (index, place) in places.take(span.end).skip(span.start) {
            let new = || -> Result<_> {
                let mapping = map(index)?;
                Ok(KBox::new(Chunk { mapping, users: 0 }, GFP_KERNEL)?)
            };
            match place.take().map_or_else(new, Ok) {
                Ok(chunk) => place.insert(chunk).users += 1,
                Err(error) => {
                    self.put(span.start..index);
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    pub(super) fn put(&mut self, span: Range<usize>) {
        for index in span.start..span.end.min(self.all.len()) {
            let Some(Some(chunk)) = self.all.get_mut(index) else {
                continue;
            };
            chunk.users = chunk.users.saturating_sub(1);
            if chunk.users == 0 && index != self.spare {
                if let Some(old) = self.all.get_mut(core::mem::replace(&mut self.spare, index)) {
                    old.take_if(|chunk| chunk.users == 0);
                }
            }
        }
    }

    pub(super) fn mapping(&self, index: usize) -> Option<&C> {
        Some(&self.all.get(index)?.as_ref()?.mapping)
    }

    pub(super) fn mappings(&self) -> impl Iterator<Item = &C> {
        self.all.iter().flatten().map(|chunk| &chunk.mapping)
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_icm)]
mod tests {
    use super::*;

    fn has(chunks: &Chunks<usize>, mapped: &[usize]) -> bool {
        chunks.mappings().eq(mapped)
    }

    #[test]
    fn a_chunk_is_mapped_once_and_stays_while_it_has_a_user() -> Result {
        let mut chunks = Chunks::new(8)?;
        chunks.get(2..5, Ok)?;
        chunks.get(3..4, |_| Err(EEXIST))?;
        chunks.put(2..5);
        assert!(has(&chunks, &[3, 4]));
        chunks.put(3..4);
        assert!(has(&chunks, &[3]));
        Ok(())
    }

    #[test]
    fn the_spare_chunk_is_used_again_without_a_command() -> Result {
        let mut chunks = Chunks::new(8)?;
        chunks.get(5..6, Ok)?;
        chunks.put(5..6);
        chunks.get(5..6, |_| Err(EEXIST))?;
        chunks.get(1..2, Ok)?;
        chunks.put(1..2);
        assert!(has(&chunks, &[1, 5]));
        Ok(())
    }

    #[test]
    fn a_failure_gives_back_the_chunks_before_it() -> Result {
        let mut chunks = Chunks::new(8)?;
        chunks.get(1..2, Ok)?;
        let map = |index| if index < 6 { Ok(index) } else { Err(ENOMEM) };
        assert_eq!(chunks.get(1..8, map), Err(ENOMEM));
        assert!(has(&chunks, &[1, 5]));
        Ok(())
    }

    #[test]
    fn a_table_in_attached_memory_has_no_chunk_to_map() -> Result {
        let mut chunks = Chunks::<usize>::new(0)?;
        chunks.get(3..9, |_| Err(EEXIST))?;
        chunks.put(3..9);
        assert!(has(&chunks, &[]));
        Ok(())
    }
}
