// SPDX-License-Identifier: GPL-2.0

//! Bindings for `rust/helpers/kext.c`, generated at build time. Only `rust/kext` uses this crate.

#![allow(
    clippy::all,
    improper_ctypes,
    missing_docs,
    non_camel_case_types,
    unreachable_pub
)]

pub use kernel::bindings::*;
use kernel::ffi;

include!(env!("KEXT_BINDINGS"));
