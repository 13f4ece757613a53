// SPDX-License-Identifier: GPL-2.0

//! Tracepoints for a device's firmware commands and events. They work in any context, and format
//! nothing while they are off.

use crate::{bindings, pci::Function};
use core::fmt::{self, Display, Write};
use kernel::{prelude::*, time::Delta};

/// A short C string. What does not fit is left out.
///
/// # Invariants
///
/// The last byte is 0.
struct Text {
    bytes: [u8; 48],
    len: usize,
}

impl Text {
    fn new(value: &dyn Display) -> Self {
        let mut text = Self {
            bytes: [0; 48],
            len: 0,
        };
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

impl Function {
    fn generic(&self) -> *const bindings::device {
        // SAFETY: The PCI device is valid.
        unsafe { &raw const (*self.as_raw()).dev }
    }

    /// A command is about to be posted.
    pub fn trace_post(&self, opcode: &dyn Display, token: u16, modifier: u32) {
        // SAFETY: The device is valid, and the text is a C string that outlives the call.
        unsafe {
            if bindings::tracing_commands() {
                let opcode = Text::new(opcode);
                bindings::trace_command_post(self.generic(), opcode.as_ptr(), token, modifier);
            }
        }
    }

    /// A command has ended, or has been given up.
    pub fn trace_done(&self, opcode: &dyn Display, token: u16, status: &dyn Display, time: Delta) {
        let ns = time.as_nanos().unsigned_abs();
        // SAFETY: As in `trace_post`.
        unsafe {
            if bindings::tracing_commands() {
                let (opcode, status) = (Text::new(opcode), Text::new(status));
                let (opcode, status) = (opcode.as_ptr(), status.as_ptr());
                bindings::trace_command_done(self.generic(), opcode, token, status, ns);
            }
        }
    }

    /// Event queue `eqn` has an event about object `number`.
    #[inline]
    pub fn trace_event(&self, eqn: u32, kind: &dyn Display, subtype: u8, number: u32) {
        // SAFETY: As in `trace_post`.
        unsafe {
            if bindings::tracing_events() {
                let kind = Text::new(kind);
                bindings::trace_event(self.generic(), eqn, kind.as_ptr(), subtype, number);
            }
        }
    }
}
