// SPDX-License-Identifier: GPL-2.0

//! MSI-X vectors and the INTx line, as the event descriptors that QEMU listens to.

use std::{fs::File, io::Write};

#[derive(Default)]
struct Vector {
    event: Option<File>,
    /// It fired while nothing listened.
    pending: bool,
}

pub struct Interrupts {
    vectors: Vec<Vector>,
    line: Option<File>,
    asserted: bool,
    /// QEMU has been told of the line, and has not yet said that the guest dealt with it.
    masked: bool,
}

fn signal(mut event: &File) {
    // It can only fail once QEMU has gone.
    let _ = event.write(&1u64.to_ne_bytes());
}

impl Interrupts {
    pub fn new(vectors: u16) -> Self {
        Self {
            vectors: (0..vectors).map(|_| Vector::default()).collect(),
            line: None,
            asserted: false,
            masked: false,
        }
    }

    pub fn reset(&mut self) {
        self.asserted = false;
        self.vectors
            .iter_mut()
            .for_each(|vector| vector.pending = false);
    }

    pub fn connect_vector(&mut self, number: usize, event: Option<File>) {
        if let Some(vector) = self.vectors.get_mut(number) {
            vector.event = event;
            if vector.pending {
                self.send(number);
            }
        }
    }

    pub fn connect_line(&mut self, event: Option<File>) {
        self.line = event;
        self.mask_line(false);
    }

    pub fn send(&mut self, number: usize) {
        if let Some(vector) = self.vectors.get_mut(number) {
            vector.pending = vector.event.is_none();
            vector.event.iter().for_each(signal);
        }
    }

    pub fn set_line(&mut self, asserted: bool) {
        self.asserted = asserted;
        self.mask_line(self.masked);
    }

    pub fn mask_line(&mut self, masked: bool) {
        self.masked = masked;
        if let (Some(line), true) = (&self.line, self.asserted && !masked) {
            signal(line);
            self.masked = true;
        }
    }
}
