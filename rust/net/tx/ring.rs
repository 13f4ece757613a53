// SPDX-License-Identifier: GPL-2.0

//! The record of the frames and the mappings that a card has, which a queue's two ends share.

use super::{Piece, MAX_PIECES};
use crate::{bindings, raw_device};
use core::{cell::UnsafeCell, ptr::null_mut};
use kernel::{
    prelude::*,
    sync::{atomic::Atomic, Arc},
};
use kext::{ordering::SharedWord, pci::Function};

/// The size of a ring.
#[derive(Clone, Copy)]
pub struct Shape {
    /// Its units: a power of two.
    pub units: u32,
    /// The most pieces that one unit can describe.
    pub pieces_per_unit: u32,
    /// The most units that a frame takes. They can describe [`MAX_PIECES`].
    pub max_cost: u32,
    /// The units that must always stay free.
    pub headroom: u32,
}

/// A frame that the card has. It is kept at its first unit.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub(super) skb: *mut bindings::sk_buff,
    pub(super) bytes: u32,
    pub(super) cost: u16,
    pub(super) pieces: u8,
    pub(super) has_timestamp: bool,
}

/// A counter of units, which wraps at 2^32, in a cache line of its own.
#[repr(align(64))]
pub(super) struct Position(pub(super) Atomic<u32>);

/// What the producer and the consumer share.
///
/// # Invariants
///
/// The units from `tail` up to `head` are the consumer's, and the others the producer's. So are their
/// `slots`, and their `pieces_per_unit` `pieces` each. A frame's pieces do not wrap: the last unit has
/// [`MAX_PIECES`] more. From `tail` on, each frame has a slot that owns
/// its `skb` and its mapped pieces, and the next frame's comes `cost` units later.
pub(super) struct Ring {
    pub(super) head: Position,
    pub(super) tail: Position,
    slots: KVVec<UnsafeCell<Slot>>,
    pieces: KVVec<UnsafeCell<Piece>>,
    pub(super) shape: Shape,
    /// The most units that may be in use if any frame is to fit.
    limit: u32,
    /// The function's device.
    pub(super) card: *mut kernel::bindings::device,
    pub(super) function: Arc<Function>,
}

// SAFETY: Frames and mappings belong to no thread.
unsafe impl Send for Ring {}

// SAFETY: By the invariant, no cell has two users at once.
unsafe impl Sync for Ring {}

impl Ring {
    pub(super) fn new(function: &Arc<Function>, shape: Shape) -> Result<Self> {
        let count = shape.units.checked_mul(shape.pieces_per_unit);
        let count = count
            .and_then(|count| count.checked_add(MAX_PIECES))
            .ok_or(EINVAL)?;
        if !shape.units.is_power_of_two()
            || shape.max_cost.saturating_add(shape.headroom) >= shape.units
            || shape.max_cost > u16::MAX.into()
            || shape.max_cost * shape.pieces_per_unit < MAX_PIECES
        {
            return Err(EINVAL);
        }
        let empty = Slot {
            skb: null_mut(),
            bytes: 0,
            cost: 0,
            pieces: 0,
            has_timestamp: false,
        };
        let mut slots = KVVec::with_capacity(shape.units as usize, GFP_KERNEL)?;
        (0..shape.units).try_for_each(|_| slots.push(UnsafeCell::new(empty), GFP_KERNEL))?;
        let mut pieces = KVVec::with_capacity(count as usize, GFP_KERNEL)?;
        (0..count).try_for_each(|_| pieces.push(UnsafeCell::default(), GFP_KERNEL))?;
        Ok(Self {
            head: Position(Atomic::new(0)),
            tail: Position(Atomic::new(0)),
            slots,
            pieces,
            shape,
            limit: shape.units - shape.headroom - shape.max_cost,
            card: raw_device(function.device()),
            function: function.clone(),
        })
    }

    #[inline(always)]
    fn index(&self, unit: u32) -> usize {
        (unit & self.shape.units.wrapping_sub(1)) as usize
    }

    #[inline(always)]
    pub(super) fn slot(&self, unit: u32) -> *mut Slot {
        UnsafeCell::raw_get(self.slots.as_ptr().wrapping_add(self.index(unit)))
    }

    /// The pieces of the frame that starts at `unit`. There is room for [`MAX_PIECES`].
    #[inline(always)]
    pub(super) fn pieces(&self, unit: u32) -> *mut Piece {
        let index = self.index(unit) * self.shape.pieces_per_unit as usize;
        UnsafeCell::raw_get(self.pieces.as_ptr().wrapping_add(index))
    }

    /// Whether any frame would fit.
    #[inline(always)]
    pub(super) fn has_room(&self, head: u32, tail: u32) -> bool {
        head.wrapping_sub(tail) <= self.limit
    }

    /// # Safety
    ///
    /// The caller owns `count` mapped pieces at `unit`, and gives them up.
    #[inline(always)]
    pub(super) unsafe fn unmap(&self, unit: u32, count: u32) {
        if count > 0 {
            // SAFETY: By the safety requirement.
            unsafe { bindings::unmap_pieces(self.card, self.pieces(unit), count) };
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let (mut unit, head) = (self.tail.0.load_acquire(), self.head.0.load_acquire());
        while unit != head {
            // SAFETY: By the type invariant, and nobody else has the ring.
            unsafe {
                let slot = *self.slot(unit);
                self.unmap(unit, slot.pieces.into());
                bindings::skb_drop(slot.skb);
                unit = unit.wrapping_add(slot.cost.into());
            }
        }
    }
}
