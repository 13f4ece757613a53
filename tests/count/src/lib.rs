// SPDX-License-Identifier: GPL-2.0

//! A QEMU plugin that counts what the drivers of an x86-64 guest execute.
//!
//! Its argument is `folder=DIR`. When the guest first runs a [`marker`], it reads `DIR/drivers`, which
//! has the first and the last address of each driver's module on a line, in hexadecimal. For each window
//! it then appends a line to `DIR/windows`: a JSON array of the [`calls::Call`]s, in the order in which
//! they began.

// Only QEMU has the functions that `qemu` calls, so the unit tests go without it.
#![cfg_attr(test, allow(dead_code))]

mod calls;
#[expect(dead_code, reason = "the guests run the markers")]
mod marker;
#[cfg(not(test))]
mod qemu;
mod x86;
