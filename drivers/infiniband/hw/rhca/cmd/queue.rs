// SPDX-License-Identifier: GPL-2.0

//! mlx5's way to post a command: a queue in host memory, with an entry for each slot.
//!
//! Nothing here takes interrupts, so the thread that posts a command polls its entry.

use super::{mailbox::Mailboxes, slots::Claim, Cause, Message, Outcome};
use crate::card::Card;
use kernel::{
    prelude::*,
    sync::barrier::{dma_mb, Read},
    time::Delta,
};
use kext::dma::Buffer;
use prm::{
    checked::QueueShape,
    mlx5::{self as hw, Delivery, Entry, EntryControl, ReplyHeader, INLINE_SIZE},
    Layout,
};

/// Two commands' replies end within the entry's own bytes.
const SHORT_REPLY: usize = 12;

pub(super) struct Queue {
    memory: Buffer,
    stride: usize,
}

impl Queue {
    /// Makes a queue, and tells the card where it is.
    pub(super) fn new(card: &Card, shape: QueueShape) -> Result<Self> {
        let memory = Buffer::new(&card.function, 1 << hw::PAGE_SHIFT)?;
        let address = hw::QueueAddress {
            page: memory.dma_address(0)? >> hw::PAGE_SHIFT,
            ..Default::default()
        };
        let address = u64::from_be_bytes(address.encode());
        card.registers
            .write32(hw::QUEUE_ADDRESS, (address >> 32) as u32)?;
        card.registers
            .write32(hw::QUEUE_ADDRESS + 4, address as u32)?;
        Ok(Self {
            memory,
            stride: shape.stride,
        })
    }

    pub(super) fn run(
        &self,
        card: &Card,
        claim: &mut Claim<'_, Mailboxes>,
        message: &Message,
        timeout: Delta,
    ) -> Outcome {
        let (index, token) = claim.place()?;
        // The card's tokens have a byte, and are never 0.
        let token = (token % 255) as u8 + 1;
        claim.mailboxes()?.link(message, token)?;
        claim.poll(
            || self.post(card, index, message, token),
            || card.poll(timeout, || self.outcome(card, index, token)),
        )
    }

    fn post(&self, card: &Card, index: usize, message: &Message, token: u8) -> Result<(), Cause> {
        let header = hw::CommandHeader {
            opcode: hw::Opcode(message.opcode.number()),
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
            input_length: (INLINE_SIZE + message.inbox.len) as u32,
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
        self.memory
            .write(index * self.stride, &entry.signed().encode())?;
        let ring = || card.registers.write32(hw::COMMAND_DOORBELL, 1 << index);
        Ok(card.unless_stopped(ring).ok_or(Cause::Stopped)??)
    }

    /// `None` while the card has the entry.
    fn outcome(&self, card: &Card, index: usize, token: u8) -> Result<Option<u64>, Cause> {
        let (mut bytes, start) = ([0; Entry::SIZE], index * self.stride);
        self.memory
            .read(start + hw::ENTRY_CONTROL, &mut bytes[hw::ENTRY_CONTROL..])?;
        if Entry::decode(&bytes).control.card_owns {
            return match card.unless_stopped(|| card.registers.read32(hw::REVISION)) {
                Some(Ok(u32::MAX)) => Err(Cause::Gone),
                _ => Ok(None),
            };
        }
        dma_mb(Read);
        self.memory.read(start, &mut bytes)?;
        let Entry {
            control, output, ..
        } = Entry::decode(&bytes);
        let ReplyHeader { status, syndrome } = ReplyHeader::decode(&output);
        match (control.delivery, status) {
            _ if control.token != token => Err(Cause::Undelivered(Delivery::BAD_TOKEN)),
            (Delivery::OK, hw::Status::OK) => Ok(Some(u128::from_be_bytes(output) as u64)),
            (Delivery::OK, _) => Err(Cause::Syndrome(status, syndrome)),
            (delivery, _) => Err(Cause::Undelivered(delivery)),
        }
    }
}
