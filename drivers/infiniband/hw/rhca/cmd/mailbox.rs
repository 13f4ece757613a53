// SPDX-License-Identifier: GPL-2.0

//! The DMA memory that carries a command's input and its reply.

use super::{hcr::Message, Command};
use kernel::prelude::*;
use kext::{dma::Buffer, pci::Function};
use prm::{cmd::MAILBOX_SIZE, layout::Value, Layout};

const INBOX: usize = 0;
const OUTBOX: usize = MAILBOX_SIZE;
static ZEROS: [u8; MAILBOX_SIZE] = [0; MAILBOX_SIZE];

/// What a command gives back.
pub(crate) trait Reply: Sized {
    /// The bytes that it takes in the output mailbox; 0 if it has no mailbox.
    const SIZE: usize;

    /// Makes the reply. `read` fills a buffer from the start of the mailbox.
    fn parse(read: impl FnOnce(&mut [u8]) -> Result, immediate: u64) -> Result<Self>;
}

/// The reply of a command that has no output mailbox: its immediate output, if any.
pub(crate) struct Done(pub(crate) u64);

impl Reply for Done {
    const SIZE: usize = 0;

    fn parse(_: impl FnOnce(&mut [u8]) -> Result, immediate: u64) -> Result<Self> {
        Ok(Self(immediate))
    }
}

impl<L: Layout> Reply for L {
    const SIZE: usize = L::SIZE;

    fn parse(read: impl FnOnce(&mut [u8]) -> Result, _: u64) -> Result<Self> {
        let mut bytes = L::Bytes::ZERO;
        read(bytes.as_mut())?;
        Ok(L::decode(bytes.as_ref()))
    }
}

/// Appends to the input mailbox. All that is not written is zero.
pub(crate) struct Inbox<'a> {
    memory: &'a Buffer,
    len: &'a mut usize,
}

impl Inbox<'_> {
    pub(crate) fn bytes(&mut self, bytes: &[u8]) -> Result {
        let offset = *self.len;
        if bytes.len() > MAILBOX_SIZE - offset {
            return Err(EINVAL);
        }
        *self.len += bytes.len().next_multiple_of(4);
        self.memory.write(INBOX + offset, bytes)
    }

    /// Appends a structure. A value that is too wide for its field is refused, not cut.
    pub(crate) fn put(&mut self, layout: &impl Layout) -> Result {
        match layout.overflow() {
            None => self.bytes(layout.encode().as_ref()),
            Some(_) => Err(EINVAL),
        }
    }
}

/// An input and an output mailbox.
pub(super) struct Mailboxes {
    memory: Buffer,
    /// How much of the input mailbox the last command wrote.
    written: usize,
}

impl Mailboxes {
    pub(super) fn new(function: &Function) -> Result<Self> {
        Ok(Self {
            memory: Buffer::new(function, 2 * MAILBOX_SIZE)?,
            written: 0,
        })
    }

    fn clear(&self, offset: usize, len: usize) -> Result {
        self.memory.write(offset, ZEROS.get(..len).ok_or(EINVAL)?)
    }

    /// Clears what earlier commands left, and writes this one's input.
    pub(super) fn prepare<C: Command>(&mut self, command: &C) -> Result<Message> {
        self.clear(INBOX, self.written)?;
        self.clear(OUTBOX, C::Reply::SIZE)?;
        self.written = 0;
        let mut args = command.input(&mut Inbox {
            memory: &self.memory,
            len: &mut self.written,
        })?;
        if self.written > 0 {
            args.param = self.memory.dma_address(INBOX)?;
        }
        let outbox = if C::Reply::SIZE > 0 {
            self.memory.dma_address(OUTBOX)?
        } else {
            0
        };
        Ok(Message {
            opcode: command.opcode(),
            args,
            outbox,
        })
    }

    pub(super) fn reply<R: Reply>(&self, immediate: u64) -> Result<R> {
        R::parse(|bytes| self.memory.read(OUTBOX, bytes), immediate)
    }
}
