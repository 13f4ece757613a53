// SPDX-License-Identifier: GPL-2.0

//! Hints to the compiler.

/// Says that the path which calls it is seldom taken, as `unlikely` does in C.
#[cold]
#[inline(never)]
pub fn cold_path() {
    // A call that did nothing would be removed before it had any effect.
    core::hint::black_box(());
}
