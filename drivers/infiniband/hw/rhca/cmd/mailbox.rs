// SPDX-License-Identifier: GPL-2.0

//! The DMA memory that carries a command's input and its reply.

use super::{Args, Code, Command, Reply};
use crate::prelude::*;
use core::{num::NonZeroUsize, ops::Range};
use kext::pci::Function;
use prm::cmd::MAILBOX_SIZE;

static ZEROS: [u8; MAILBOX_SIZE] = [0; MAILBOX_SIZE];

/// How a mailbox lies in memory: as blocks that each start with data. The rest of a block is the
/// transport's.
#[derive(Clone, Copy)]
pub(crate) struct Framing {
    /// The bytes of data in each block.
    data: NonZeroUsize,
    /// The bytes from one block to the next.
    stride: usize,
}

impl Framing {
    /// One block that is all data.
    pub(crate) const FLAT: Self = Self::new(MAILBOX_SIZE, MAILBOX_SIZE);

    /// A block has at least one byte of `data`.
    pub(crate) const fn new(data: usize, stride: usize) -> Self {
        Self {
            data: NonZeroUsize::MIN.saturating_add(data.saturating_sub(1)),
            stride,
        }
    }
}

/// The part of a mailbox that a command uses. With no bytes, its address is 0.
pub(crate) struct Payload {
    pub(crate) address: u64,
    pub(crate) len: usize,
}

/// A command whose mailboxes are ready.
pub(crate) struct Message {
    pub(crate) opcode: Code,
    pub(crate) args: Args,
    pub(crate) inbox: Payload,
    pub(crate) outbox: Payload,
}

struct Mailbox {
    memory: Buffer,
    /// The bytes of data that it holds.
    size: usize,
    framing: Framing,
}

impl Mailbox {
    fn new(function: &Arc<Function>, framing: Framing, size: usize) -> Result<Self> {
        let blocks = size.div_ceil(framing.data.get());
        let memory = Buffer::new(function, blocks.checked_mul(framing.stride).ok_or(ENOMEM)?)?;
        Ok(Self {
            memory,
            size,
            framing,
        })
    }

    /// Cuts `len` bytes from `start` at the ends of blocks. Gives each piece's place in memory, and
    /// its range among the `len`.
    fn pieces(&self, start: usize, len: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (data, stride) = (self.framing.data.get(), self.framing.stride);
        (start / data..(start + len).div_ceil(data)).map(move |block| {
            let from = start.max(block * data);
            let to = (start + len).min((block + 1) * data);
            let place = block * stride + from - block * data;
            (place, from - start..to - start)
        })
    }

    fn write(&self, start: usize, bytes: &[u8]) -> Result {
        self.pieces(start, bytes.len())
            .try_for_each(|(at, range)| self.memory.write(at, bytes.get(range).ok_or(EINVAL)?))
    }

    fn read(&self, bytes: &mut [u8]) -> Result {
        self.pieces(0, bytes.len())
            .try_for_each(|(at, range)| self.memory.read(at, bytes.get_mut(range).ok_or(EINVAL)?))
    }

    fn clear(&self, len: usize) -> Result {
        self.write(0, ZEROS.get(..len).ok_or(EINVAL)?)
    }

    fn payload(&self, len: usize) -> Result<Payload> {
        let address = match len {
            0 => 0,
            _ => self.memory.dma_address(0)?,
        };
        Ok(Payload { address, len })
    }
}

/// Appends to the input mailbox. All that is not written is zero.
pub(crate) struct Inbox<'a> {
    mailbox: &'a Mailbox,
    len: &'a mut usize,
}

impl Inbox<'_> {
    pub(crate) fn bytes(&mut self, bytes: &[u8]) -> Result {
        let offset = *self.len;
        if bytes.len() > self.mailbox.size.saturating_sub(offset) {
            return Err(EINVAL);
        }
        *self.len += bytes.len().next_multiple_of(4);
        self.mailbox.write(offset, bytes)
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
pub(crate) struct Mailboxes {
    inbox: Mailbox,
    outbox: Mailbox,
    /// How much of the input mailbox the last command wrote.
    written: usize,
    /// Stands in for the input mailbox, for one command that is too long for that.
    long: Option<Mailbox>,
}

impl Mailboxes {
    pub(super) fn new(function: &Arc<Function>, framing: Framing) -> Result<Self> {
        Ok(Self {
            inbox: Mailbox::new(function, framing, MAILBOX_SIZE)?,
            outbox: Mailbox::new(function, framing, MAILBOX_SIZE)?,
            written: 0,
            long: None,
        })
    }

    /// Clears what earlier commands left, and writes this one's input.
    pub(super) fn prepare(
        &mut self,
        function: &Arc<Function>,
        command: &impl Command,
    ) -> Result<Message> {
        self.inbox.clear(self.written)?;
        self.outbox.clear(command.reply_size())?;
        let (size, mut long_len) = (command.input_size(), 0);
        let long = (size > MAILBOX_SIZE).then(|| Mailbox::new(function, self.inbox.framing, size));
        (self.written, self.long) = (0, long.transpose()?);
        let (mailbox, len) = match &self.long {
            Some(long) => (long, &mut long_len),
            None => (&self.inbox, &mut self.written),
        };
        let args = command.input(&mut Inbox { mailbox, len })?;
        Ok(Message {
            opcode: command.opcode(),
            args,
            inbox: mailbox.payload(*len)?,
            outbox: self.outbox.payload(command.reply_size())?,
        })
    }

    /// Frees the memory of a long command, which the card must have finished with.
    pub(super) fn shrink(&mut self) {
        self.long = None;
    }

    /// The memory of the input mailbox, and that of the output mailbox.
    pub(crate) fn memory(&self) -> [&Buffer; 2] {
        [self.long.as_ref().unwrap_or(&self.inbox), &self.outbox].map(|mailbox| &mailbox.memory)
    }

    pub(super) fn read_reply(&self, bytes: &mut [u8]) -> Result {
        self.outbox.read(bytes)
    }

    pub(super) fn reply<R: Reply>(&self, immediate: u64) -> Result<R> {
        R::parse(|bytes| self.read_reply(bytes), immediate)
    }
}
