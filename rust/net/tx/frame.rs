// SPDX-License-Identifier: GPL-2.0

//! A socket buffer that the stack has given a driver to send.

use crate::bindings;
use kernel::{error::to_result, prelude::*};

/// A frame to send. Dropping it drops the frame.
///
/// # Invariants
///
/// It owns `skb`, and `facts` describes that.
pub struct Frame<'a> {
    pub(super) skb: *mut bindings::sk_buff,
    pub(super) facts: &'a bindings::rust_net_frame,
}

impl Frame<'_> {
    /// Its length, without a VLAN tag that the card is to insert.
    #[inline]
    pub fn size(&self) -> u32 {
        self.facts.len
    }

    /// How many fragments follow its head.
    #[inline]
    pub fn fragments(&self) -> u8 {
        self.facts.fragments
    }

    /// The tag that the card is to insert.
    #[inline]
    pub fn vlan_tag(&self) -> Option<u16> {
        self.facts.has_vlan_tag.then_some(self.facts.vlan_tag)
    }

    /// Whether the card is to fill in its checksums.
    #[inline]
    pub fn needs_checksum(&self) -> bool {
        self.facts.needs_checksum
    }

    /// If the card is to segment it: the most payload in a segment, and the length of the headers.
    #[inline]
    pub fn tso(&self) -> Option<(u16, u32)> {
        (self.facts.mss != 0).then_some((self.facts.mss, self.facts.header_len))
    }

    /// The frames and the bytes that it makes on the wire, without the FCS.
    #[inline]
    pub fn on_wire(&self) -> (u32, u32) {
        (self.facts.segments.into(), self.facts.wire_bytes)
    }

    /// Fills `bytes` from `offset` in it.
    #[inline(always)]
    pub fn copy(&self, offset: u16, bytes: &mut [u8]) -> Result {
        let (to, len) = (bytes.as_mut_ptr(), bytes.len());
        if usize::from(offset) + len <= self.facts.head_len as usize {
            // SAFETY: The range lies in the frame's head, which nobody writes while it is being sent.
            unsafe { to.copy_from_nonoverlapping(self.facts.head.add(offset.into()), len) };
            return Ok(());
        }
        // SAFETY: The frame is valid, `bytes` has room, and the call checks the frame's length.
        to_result(unsafe {
            bindings::skb_copy_bits(self.skb, offset.into(), to.cast(), len.try_into()?)
        })
    }
}

impl Drop for Frame<'_> {
    fn drop(&mut self) {
        // SAFETY: By the type invariant.
        unsafe { bindings::skb_drop(self.skb) };
    }
}
