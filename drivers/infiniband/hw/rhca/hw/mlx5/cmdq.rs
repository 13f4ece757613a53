// SPDX-License-Identifier: GPL-2.0

//! mlx5's command transport: a queue in host memory, with an entry for each slot. A mailbox is a chain
//! of blocks. An event says only which entries have ended, and the outcome is in the entry.

use crate::{
    cmd::{
        unless_stopped, Cause, Code, Engine, Framing, Mailboxes, Message, Outcome, Ticket,
        Transport,
    },
    pci::CardState,
    prelude::*,
};
use kernel::sync::barrier::{dma_mb, Read};
use prm::{
    checked::QueueShape,
    mlx5::{self as hw, Delivery, Entry, EntryControl, ReplyHeader, Status, INLINE_SIZE},
};

/// The length of the replies to ENABLE_HCA and DISABLE_HCA, which end within the entry's own bytes.
const SHORT_REPLY: usize = 12;

impl From<hw::Opcode> for Code {
    fn from(opcode: hw::Opcode) -> Self {
        Self::new(opcode.0, opcode.name())
    }
}

/// The card's tokens have a byte, and are never 0.
fn card_token(token: u16) -> u8 {
    (token % u16::from(u8::MAX)) as u8 + 1
}

/// Links the blocks of a `mailbox` that hold `len` bytes.
fn link_blocks(mailbox: &Buffer, len: usize, token: u8) -> Result {
    let mut next = 0;
    for number in (0..len.div_ceil(hw::BLOCK_DATA_SIZE)).rev() {
        let control = hw::BlockControl {
            next,
            number: number as u32,
            token,
            ..Default::default()
        };
        let start = number * hw::BLOCK_ALIGN;
        mailbox.write(start + hw::BLOCK_DATA_SIZE, &control.encode())?;
        next = mailbox.dma_address(start)?;
    }
    Ok(())
}

/// In [`CommandQueue::awaited`]: the entry's command waits for no event.
const NOT_AWAITED: u32 = u32::MAX;

pub(super) struct CommandQueue {
    /// For each entry, the token of the command that waits for an event.
    awaited: [Atomic<u32>; 1 << hw::LOG_MAX_ENTRIES],
    memory: Buffer,
    stride: usize,
    state: Arc<CardState>,
}

impl CommandQueue {
    /// Makes a queue, and tells the card where it is.
    pub(super) fn new(state: &Arc<CardState>, shape: QueueShape) -> Result<Arc<Self>> {
        let memory = Buffer::new(&state.card.function, 1 << hw::PAGE_SHIFT)?;
        let address = hw::QueueAddress {
            page: memory.dma_address(0)? >> hw::PAGE_SHIFT,
            ..Default::default()
        };
        let (registers, address) = (&state.card.registers, u64::from_be_bytes(address.encode()));
        registers.write32(hw::QUEUE_ADDRESS, (address >> u32::BITS) as u32)?;
        registers.write32(hw::QUEUE_ADDRESS + size_of::<u32>(), address as u32)?;
        let queue = Self {
            awaited: core::array::from_fn(|_| Atomic::new(NOT_AWAITED)),
            memory,
            stride: shape.stride,
            state: state.clone(),
        };
        Ok(Arc::new(queue, GFP_KERNEL)?)
    }

    /// The outcome of the command in `entry`, or `None` while the card has it.
    fn outcome(&self, entry: usize) -> Result<Option<Outcome>> {
        let (mut bytes, start) = ([0; Entry::SIZE], entry * self.stride);
        self.memory
            .read(start + hw::ENTRY_CONTROL, &mut bytes[hw::ENTRY_CONTROL..])?;
        if Entry::decode(&bytes).control.card_owns {
            return Ok(None);
        }
        dma_mb(Read);
        self.memory.read(start, &mut bytes)?;

        let Entry {
            control, output, ..
        } = Entry::decode(&bytes);
        let ReplyHeader { status, syndrome } = ReplyHeader::decode(&output);
        let code = Code::new(status.0, status.name());
        Ok(Some(match (control.delivery, status) {
            (Delivery::BAD_TOKEN, _) => Err(Cause::WrongToken),
            (Delivery::OK, Status::OK) => Ok(u128::from_be_bytes(output) as u64),
            (Delivery::OK, _) => Err(Cause::Syndrome(code, syndrome)),
            (delivery, _) => Err(Cause::Undelivered(Code::new(delivery.0, delivery.name()))),
        }))
    }

    /// Passes on the outcomes in `entries`, each a bit. Only one interrupt handler calls it.
    ///
    /// A polled command has an event too, which may come when the next command has its entry.
    pub(super) fn complete(&self, entries: u32, engine: &Engine) {
        let named = self
            .awaited
            .iter()
            .enumerate()
            .filter(|(entry, _)| entries & (1 << entry) != 0);
        for (entry, awaited) in named {
            let Ok(token) = u16::try_from(awaited.load(Acquire)) else {
                continue;
            };
            if let Ok(Some(outcome)) = self.outcome(entry) {
                awaited.store(NOT_AWAITED, Relaxed);
                engine.complete(token, outcome);
            }
        }
    }
}

/// The entries of an engine's slots.
pub(super) struct Entries {
    queue: Arc<CommandQueue>,
    first: usize,
}

impl Entries {
    pub(super) fn new(queue: &Arc<CommandQueue>, first: u32) -> Result<Arc<Self>> {
        let (queue, first) = (queue.clone(), first as usize);
        Ok(Arc::new(Self { queue, first }, GFP_KERNEL)?)
    }
}

impl Transport for Entries {
    fn framing(&self) -> Framing {
        Framing::new(hw::BLOCK_DATA_SIZE, hw::BLOCK_ALIGN)
    }

    fn post(&self, message: &Message, mailboxes: &Mailboxes, ticket: Ticket) -> Result<(), Cause> {
        let (token, [inbox, outbox]) = (card_token(ticket.token), mailboxes.memory());
        link_blocks(inbox, message.inbox.len, token)?;
        link_blocks(outbox, message.outbox.len, token)?;
        let header = hw::CommandHeader {
            opcode: hw::Opcode(message.opcode.value),
            modifier: message.args.op_modifier.into(),
        };
        let start = (u128::from(u64::from_be_bytes(header.encode())) << 64)
            | u128::from(message.args.param);
        let output_length = match header.opcode {
            hw::Opcode::ENABLE_HCA | hw::Opcode::DISABLE_HCA => SHORT_REPLY,
            _ => INLINE_SIZE + message.outbox.len,
        };
        let entry = Entry {
            transport: hw::TRANSPORT_PCI,
            input_length: u32::try_from(INLINE_SIZE + message.inbox.len).map_err(|_| EINVAL)?,
            input_block: message.inbox.address,
            input: start.to_be_bytes(),
            output_length: output_length as u32,
            output_block: message.outbox.address,
            control: EntryControl {
                token,
                card_owns: true,
                ..Default::default()
            },
            ..Default::default()
        };
        let (queue, index) = (&*self.queue, self.first + ticket.slot);
        let awaited = queue.awaited.get(index).ok_or(EINVAL)?;
        queue
            .memory
            .write(index * queue.stride, &entry.signed().encode())?;
        if ticket.by_event {
            awaited.store(ticket.token.into(), Release);
        }
        let registers = &queue.state.card.registers;
        unless_stopped(&queue.state, || {
            registers.write32(hw::COMMAND_DOORBELL, 1 << index)
        })
    }

    fn poll(&self, _: &Message, ticket: Ticket) -> Result<Option<Outcome>, Cause> {
        let (state, registers) = (&self.queue.state, &self.queue.state.card.registers);
        match self.queue.outcome(self.first + ticket.slot)? {
            None if unless_stopped(state, || registers.read32(hw::REVISION))? == u32::MAX => {
                Err(Cause::Gone)
            }
            outcome => Ok(outcome),
        }
    }

    fn errno(&self, status: Code) -> Error {
        use Status as S;
        match Status(status.value as u8) {
            S::BAD_OP | S::BAD_PARAM | S::BAD_RESOURCE | S::BAD_RES_STATE | S::BAD_INDEX => EINVAL,
            S::BAD_QP_STATE | S::BAD_PKT | S::BAD_SIZE => EINVAL,
            S::RESOURCE_BUSY => EBUSY,
            S::NOT_READY | S::NO_RESOURCES => EAGAIN,
            S::EXCEED_LIM => ENOMEM,
            _ => EIO,
        }
    }
}
