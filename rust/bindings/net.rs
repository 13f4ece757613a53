// SPDX-License-Identifier: GPL-2.0

//! Bindings for the network core and for `rust/helpers/net.c`, generated at build time.
//!
//! Only the abstractions use this crate. A driver does not.

#![allow(
    clippy::all,
    clippy::as_underscore,
    clippy::cast_lossless,
    clippy::ptr_as_ptr,
    clippy::ref_as_ptr,
    clippy::undocumented_unsafe_blocks,
    improper_ctypes,
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]

// A generated item hides the kernel crate's item of the same name.
pub use kernel::bindings::*;
use kernel::ffi;

type __kernel_size_t = usize;
type __kernel_ssize_t = isize;

include!(env!("NET_BINDINGS"));
