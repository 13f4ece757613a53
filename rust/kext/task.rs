// SPDX-License-Identifier: GPL-2.0

//! Finding out where another task sleeps.

use crate::bindings;
use kernel::{prelude::*, str::CString, task::Task};

/// How many calls are looked at, from the innermost.
const DEPTH: usize = 32;

/// Names the function that one of `callers` has called, and that `task` is now inside, as `name` or
/// `name [module]`. A kernel without stack traces or symbols gives `None`.
pub fn callee(task: &Task, callers: &[&str]) -> Option<CString> {
    let mut addresses = [0; DEPTH];
    // SAFETY: The task is valid, and the array has room for `DEPTH` entries.
    let depth = unsafe { bindings::save_task_stack(task.as_ptr(), addresses.as_mut_ptr(), DEPTH) };
    // SAFETY: The function has no requirements.
    let mut buffer = KVec::from_elem(0, unsafe { bindings::symbol_size() }, GFP_KERNEL).ok()?;
    let mut inner = None;
    for &address in addresses.iter().take(depth) {
        // SAFETY: The buffer has room for any symbol. The call takes any address.
        unsafe { bindings::symbol_name(buffer.as_mut_ptr(), address) };
        let name = CStr::from_bytes_until_nul(&buffer).ok()?;
        if callers
            .iter()
            .any(|caller| name.to_bytes().starts_with(caller.as_bytes()))
        {
            return inner;
        }
        inner = CString::try_from(name).ok();
    }
    None
}
