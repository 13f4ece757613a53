// SPDX-License-Identifier: GPL-2.0

//! The driver's tracepoints, for firmware commands and events. They work in any context, and format
//! nothing while they are off.

use core::fmt::{self, Display, Write};
use kernel::{device::Device, prelude::*, time::Delta};

// These are in `rust/helpers/trace.c`. `Device` is a transparent wrapper of `struct device`.
#[allow(improper_ctypes)]
extern "C" {
    fn rhca_traces_commands() -> bool;
    #[cfg(CONFIG_TRACEPOINTS)]
    static __tracepoint_rhca_event: kernel::bindings::tracepoint;
    fn rhca_trace_command_post(device: &Device, opcode: *const c_char, token: u16, modifier: u32);
    fn rhca_trace_command_done(
        device: &Device,
        opcode: *const c_char,
        token: u16,
        status: *const c_char,
        ns: u64,
    );
    fn rhca_trace_event(device: &Device, eqn: u32, kind: *const c_char, subtype: u8, number: u32);
}

const TEXT_SIZE: usize = 48;

/// A short C string. What does not fit is left out.
///
/// # Invariants
///
/// The last byte is 0.
struct Text {
    bytes: [u8; TEXT_SIZE],
    len: usize,
}

impl Text {
    fn new(value: &dyn Display) -> Self {
        let mut text = Self {
            bytes: [0; TEXT_SIZE],
            len: 0,
        };
        // Writing to a `Text` does not fail.
        let _ = write!(text, "{value}");
        text
    }

    fn as_ptr(&self) -> *const c_char {
        self.bytes.as_ptr()
    }
}

impl Write for Text {
    fn write_str(&mut self, more: &str) -> fmt::Result {
        // INVARIANT: The last byte is not written.
        let [room @ .., _] = &mut self.bytes;
        for (to, byte) in room.iter_mut().skip(self.len).zip(more.bytes()) {
            *to = byte;
            self.len += 1;
        }
        Ok(())
    }
}

/// A command is about to be posted.
pub fn command_post(device: &Device, opcode: &dyn Display, token: u16, modifier: u32) {
    // SAFETY: The device is valid, and the text is a C string that outlives the call.
    unsafe {
        if rhca_traces_commands() {
            let opcode = Text::new(opcode);
            rhca_trace_command_post(device, opcode.as_ptr(), token, modifier);
        }
    }
}

/// A command has ended, or has been given up.
pub fn command_done(
    device: &Device,
    opcode: &dyn Display,
    token: u16,
    status: &dyn Display,
    time: Delta,
) {
    let ns = time.as_nanos().unsigned_abs();
    // SAFETY: As in `command_post`.
    unsafe {
        if rhca_traces_commands() {
            let (opcode, status) = (Text::new(opcode), Text::new(status));
            rhca_trace_command_done(device, opcode.as_ptr(), token, status.as_ptr(), ns);
        }
    }
}

/// Whether [`event`] is worth calling. While it is not, this is a NOP.
#[inline(always)]
pub fn traces_events() -> bool {
    #[cfg(CONFIG_TRACEPOINTS)]
    // SAFETY: A tracepoint's `key` is a static key that starts false.
    return unsafe {
        kernel::static_branch_unlikely!(__tracepoint_rhca_event, kernel::bindings::tracepoint, key)
    };
    #[cfg(not(CONFIG_TRACEPOINTS))]
    false
}

/// EQ `eqn` has an event about the object `number`.
pub fn event(device: &Device, eqn: u32, kind: &dyn Display, subtype: u8, number: u32) {
    if traces_events() {
        // SAFETY: As in `command_post`.
        unsafe { rhca_trace_event(device, eqn, Text::new(kind).as_ptr(), subtype, number) };
    }
}
