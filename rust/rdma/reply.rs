// SPDX-License-Identifier: GPL-2.0

//! The writer for a driver's extensible replies.

use kernel::prelude::*;
use zerocopy::{Immutable, IntoBytes};

/// A reply that grows at its end from one release to the next, cut to fit the caller's buffer.
///
/// A field is filled only if it fits whole. All that is not filled stays zero.
pub struct Reply<T> {
    value: T,
    capacity: usize,
    length: usize,
}

impl<T: Default + Immutable + IntoBytes> Reply<T> {
    /// Starts an empty reply for a buffer of `capacity` bytes.
    pub fn new(capacity: usize) -> Self {
        Self {
            value: T::default(),
            capacity,
            length: 0,
        }
    }

    /// Fills the field that `select` names, if it fits. Returns whether it did.
    pub fn optional<F>(&mut self, select: impl FnOnce(&mut T) -> &mut F, value: F) -> bool {
        let start = core::ptr::from_ref(&self.value).addr();
        let field = select(&mut self.value);
        let offset = core::ptr::from_ref(field).addr().wrapping_sub(start);
        let end = offset.saturating_add(size_of::<F>());
        let fits = end <= self.capacity.min(size_of::<T>());
        if fits {
            *field = value;
            self.length = self.length.max(end);
        }
        fits
    }

    /// Fills a field that the caller cannot do without.
    pub fn mandatory<F>(&mut self, select: impl FnOnce(&mut T) -> &mut F, value: F) -> Result {
        self.optional(select, value).then_some(()).ok_or(EINVAL)
    }

    /// Fills the field that says how far the reply goes. Call this last.
    pub fn response_length(&mut self, select: impl Fn(&mut T) -> &mut u32) -> Result {
        self.mandatory(&select, 0)?;
        self.mandatory(&select, self.length.try_into()?)
    }

    /// The bytes up to the end of the last field that was filled.
    pub fn bytes(&self) -> &[u8] {
        self.value.as_bytes().get(..self.length).unwrap_or_default()
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_reply)]
mod tests {
    use super::*;

    #[derive(Default, zerocopy_derive::Immutable, zerocopy_derive::IntoBytes)]
    #[repr(C)]
    struct Example {
        mask: u32,
        length: u32,
        wide: u64,
        narrow: u32,
        reserved: u32,
    }

    fn fill(capacity: usize) -> Result<Reply<Example>> {
        let mut reply = Reply::<Example>::new(capacity);
        let has_wide = reply.optional(|r| &mut r.wide, u64::MAX);
        reply.optional(|r| &mut r.narrow, 7);
        reply.mandatory(|r| &mut r.mask, has_wide.into())?;
        reply.response_length(|r| &mut r.length)?;
        Ok(reply)
    }

    #[test]
    fn a_short_buffer_fails_a_mandatory_field() {
        for capacity in 0..8 {
            assert_eq!(fill(capacity).err(), Some(EINVAL));
        }
    }

    #[test]
    fn a_field_is_whole_or_absent() -> Result {
        for capacity in 8..40 {
            let reply = fill(capacity)?;
            let expected = match capacity {
                ..16 => (8, 0, 0, 0),
                16..20 => (16, 1, u64::MAX, 0),
                _ => (20, 1, u64::MAX, 7),
            };
            let Example {
                length,
                mask,
                wide,
                narrow,
                ..
            } = reply.value;
            assert_eq!((length, mask, wide, narrow), expected);
            assert_eq!(reply.bytes().len(), length as usize);
        }
        Ok(())
    }

    #[test]
    fn a_huge_buffer_gets_no_more_than_is_filled() -> Result {
        assert_eq!(fill(usize::MAX)?.bytes().len(), 20);
        Ok(())
    }
}
