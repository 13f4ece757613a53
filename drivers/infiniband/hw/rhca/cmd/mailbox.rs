// SPDX-License-Identifier: GPL-2.0

//! The DMA memory that carries a command's input and its reply.

use super::{Args, Command, Opcode};
use core::ops::Range;
use kernel::{prelude::*, sync::Arc};
use kext::{dma::Buffer, pci::Function};
use prm::{cmd::MAILBOX_SIZE, layout::Value, mlx5, Layout};

static ZEROS: [u8; MAILBOX_SIZE] = [0; MAILBOX_SIZE];

/// How a mailbox lies in memory.
#[derive(Clone, Copy)]
pub(super) enum Framing {
    Flat,
    /// In mlx5's linked blocks.
    Chained,
}

impl Framing {
    /// The bytes of data in each block, and the bytes from one block to the next.
    const fn blocks(self) -> (usize, usize) {
        match self {
            Self::Flat => (MAILBOX_SIZE, MAILBOX_SIZE),
            Self::Chained => (mlx5::BLOCK_DATA_SIZE, mlx5::BLOCK_ALIGN),
        }
    }
}

/// The part of a mailbox that a command uses. With no bytes, its address is 0.
pub(super) struct Payload {
    pub(super) address: u64,
    pub(super) len: usize,
}

/// A command whose mailboxes are ready.
pub(super) struct Message {
    pub(super) opcode: Opcode,
    pub(super) args: Args,
    pub(super) inbox: Payload,
    pub(super) outbox: Payload,
}

/// Room for [`MAILBOX_SIZE`] bytes.
struct Mailbox {
    memory: Buffer,
    framing: Framing,
}

impl Mailbox {
    fn new(function: &Arc<Function>, framing: Framing) -> Result<Self> {
        let (data, stride) = framing.blocks();
        let memory = Buffer::new(function, MAILBOX_SIZE / data * stride)?;
        Ok(Self { memory, framing })
    }

    /// Cuts `len` bytes from `start` at the ends of blocks. Gives each piece's place in memory, and
    /// its range among the `len`.
    fn pieces(&self, start: usize, len: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (data, stride) = self.framing.blocks();
        (start / data..(start + len).div_ceil(data)).map(move |block| {
            let (from, to) = (
                start.max(block * data),
                (start + len).min((block + 1) * data),
            );
            (
                block * stride + from - block * data,
                from - start..to - start,
            )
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
        let address = if len > 0 {
            self.memory.dma_address(0)?
        } else {
            0
        };
        Ok(Payload { address, len })
    }

    /// Links the mlx5 blocks that hold `len` bytes.
    fn link(&self, len: usize, token: u8) -> Result {
        let (data, stride) = self.framing.blocks();
        let mut next = 0;
        for number in (0..len.div_ceil(data)).rev() {
            let control = mlx5::BlockControl {
                next,
                number: number as u32,
                token,
                ..Default::default()
            };
            self.memory
                .write(number * stride + data, &control.encode())?;
            next = self.memory.dma_address(number * stride)?;
        }
        Ok(())
    }
}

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
    mailbox: &'a Mailbox,
    len: &'a mut usize,
}

impl Inbox<'_> {
    pub(crate) fn bytes(&mut self, bytes: &[u8]) -> Result {
        let offset = *self.len;
        if bytes.len() > MAILBOX_SIZE - offset {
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
pub(super) struct Mailboxes {
    inbox: Mailbox,
    outbox: Mailbox,
    /// How much of the input mailbox the last command wrote.
    written: usize,
}

impl Mailboxes {
    pub(super) fn new(function: &Arc<Function>, framing: Framing) -> Result<Self> {
        Ok(Self {
            inbox: Mailbox::new(function, framing)?,
            outbox: Mailbox::new(function, framing)?,
            written: 0,
        })
    }

    /// Clears what earlier commands left, and writes this one's input.
    pub(super) fn prepare(&mut self, command: &impl Command) -> Result<Message> {
        self.inbox.clear(self.written)?;
        self.outbox.clear(command.reply_size())?;
        self.written = 0;
        let args = command.input(&mut Inbox {
            mailbox: &self.inbox,
            len: &mut self.written,
        })?;
        Ok(Message {
            opcode: command.opcode(),
            args,
            inbox: self.inbox.payload(self.written)?,
            outbox: self.outbox.payload(command.reply_size())?,
        })
    }

    /// Links the blocks of a `message` for mlx5.
    pub(super) fn link(&self, message: &Message, token: u8) -> Result {
        self.inbox.link(message.inbox.len, token)?;
        self.outbox.link(message.outbox.len, token)
    }

    pub(super) fn read_reply(&self, bytes: &mut [u8]) -> Result {
        self.outbox.read(bytes)
    }

    pub(super) fn reply<R: Reply>(&self, immediate: u64) -> Result<R> {
        R::parse(|bytes| self.read_reply(bytes), immediate)
    }
}
