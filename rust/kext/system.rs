// SPDX-License-Identifier: GPL-2.0

//! Facts about the machine, and the log's rate limit.

use crate::bindings;

/// The number of pages of RAM.
pub fn total_pages() -> usize {
    // SAFETY: The function has no requirements.
    unsafe { bindings::totalram_pages() }
}

/// The number of online CPUs.
pub fn online_cpus() -> u32 {
    // SAFETY: The function has no requirements.
    unsafe { bindings::num_online_cpus() }
}

/// The size of a cache line in bytes.
pub fn cache_line_size() -> u32 {
    // SAFETY: The function has no requirements.
    unsafe { bindings::cache_line_size() }
}

/// Whether this kernel was started to save a crashed one's memory, and so has little of its own.
pub fn is_kdump() -> bool {
    // SAFETY: The function has no requirements.
    unsafe { bindings::is_kdump_kernel() }
}

/// Whether a message that a user or a device can repeat at will may be logged now.
pub fn may_log() -> bool {
    // SAFETY: The function has no requirements, and works in any context.
    unsafe { bindings::log_ratelimit() }
}
