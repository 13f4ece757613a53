// SPDX-License-Identifier: GPL-2.0

//! The command queue: entries, and the chains of blocks that carry their messages.

use super::PAGE;
use crate::{
    card::{
        commands::{require, struck, Command, Outcome, Refusal},
        Card,
    },
    fault::Effect,
    stats::Rule,
};
use prm::{
    event::EventType,
    mlx5::{
        self, BlockControl, CommandHeader, Delivery, Entry, EntryControl, ReplyHeader, Status,
        BLOCK_DATA_SIZE, BLOCK_SIZE, INLINE_SIZE,
    },
    Layout,
};
use std::ops::RangeInclusive;

/// The lengths that a message may have.
const LENGTHS: RangeInclusive<usize> = CommandHeader::SIZE..=1 << 24;

prm::layout! {
    /// The data of the event that ends commands.
    struct CommandsEnded[24] {
        /// Bit n is set for entry n.
        slots: u32 = 0x00[31:0],
    }
}

/// An entry that the card has been given.
pub struct Queued {
    slot: u32,
    address: u64,
    /// As they were at the doorbell.
    bytes: [u8; Entry::SIZE],
    /// An EQ took command events at the doorbell, so the command that makes that EQ has none.
    by_event: bool,
}

impl Queued {
    fn header(&self) -> CommandHeader {
        CommandHeader::decode(&Entry::decode(&self.bytes).input)
    }

    pub fn name(&self) -> String {
        self.header().opcode.to_string()
    }
}

struct Block {
    address: u64,
    data: [u8; BLOCK_DATA_SIZE],
    control: BlockControl,
}

/// A command that has reached firmware.
struct Delivered {
    input: Vec<u8>,
    output: Vec<Block>,
}

impl Card {
    pub(super) fn ring_commands(&mut self, slots: u32) {
        for slot in (0..u32::BITS).filter(|slot| (slots >> slot) & 1 != 0) {
            self.stats.posted.doorbell += 1;
            self.take_entry(slot);
        }
    }

    fn take_entry(&mut self, slot: u32) {
        let queue = self.queue_address();
        if queue.page == 0 || slot >> queue.log_entries != 0 {
            return self.violation(
                Rule::CommandSlots,
                None,
                format!("there is no entry {slot}"),
            );
        }
        let address = (queue.page * PAGE).wrapping_add(u64::from(slot) << queue.log_stride);
        let mut bytes = [0; Entry::SIZE];
        if self.tables.memory.read(address, &mut bytes).is_err() {
            return;
        }
        let by_event = self.state.events.takes(EventType::COMMAND);
        let command = Queued {
            slot,
            address,
            bytes,
            by_event,
        };
        let name = command.name();
        if !self.admit_command(&name) {
            return;
        }
        let in_use = self
            .state
            .commands
            .in_flight()
            .any(|other| matches!(other, Command::Queued(other) if other.slot == slot));
        let wrong = if in_use {
            "is in flight already"
        } else if !Entry::decode(&bytes).control.card_owns {
            "is not marked as the card's"
        } else {
            self.schedule(Command::Queued(command), self.profile.command_delay_us);
            return;
        };
        self.violation(
            Rule::CommandSlots,
            Some(&name),
            format!("entry {slot} {wrong}"),
        );
    }

    pub(in crate::card) fn run_queued(&mut self, command: Queued, effect: Option<Effect>) {
        // A driver that gives up on a command turns bus mastering off before it frees the memory.
        if !self.config.enabled() {
            return;
        }
        let (name, mut entry) = (command.name(), Entry::decode(&command.bytes));
        if self.log_commands {
            log!(
                "card{}: {name} modifier={:#x} entry={} token={:#x} in={} out={}",
                self.index,
                command.header().modifier,
                command.slot,
                entry.control.token,
                entry.input_length,
                entry.output_length,
            );
        }
        let mut bytes = command.bytes;
        if self.tables.memory.read(command.address, &mut bytes).is_ok() && bytes != command.bytes {
            let detail = format!(
                "entry {} was written before its command ended",
                command.slot
            );
            return self.violation(Rule::GoBit, Some(&name), detail);
        }

        let outcome = self
            .read_entry(&command.bytes)
            .and_then(|Delivered { input, output }| {
                self.tables.recorder.note("entry", &name, &command.bytes);
                self.tables.recorder.note("message", &name, &input);
                let reply = self.run_message(&name, &input, entry.output_length as usize, effect);
                self.write_reply(&mut entry, output, &reply)
            });
        entry.control = EntryControl {
            delivery: Delivery(self.judge(&name, outcome)),
            card_owns: false,
            ..entry.control
        };
        if self.checksum() != mlx5::CHECKSUM_DISABLED {
            entry = entry.signed();
        }
        let _ = self.tables.memory.write(command.address, &entry.encode());

        if command.by_event && self.state.events.takes(EventType::COMMAND) {
            self.stats.completed.event += 1;
            let ended = CommandsEnded {
                slots: 1 << command.slot,
            };
            self.raise(EventType::COMMAND, 0, ended.encode());
        } else {
            self.stats.completed.polled += 1;
        }
    }

    /// Checks an entry and gathers its blocks. A refusal's status is a [`Delivery`].
    fn read_entry(&self, bytes: &[u8; Entry::SIZE]) -> Outcome<Delivered> {
        let entry = Entry::decode(bytes);
        let (input_length, output_length) =
            (entry.input_length as usize, entry.output_length as usize);
        require!(
            entry.encode() == *bytes,
            ReservedField,
            Delivery::RESERVED_NOT_CLEAR,
            "the entry is {bytes:02x?}"
        );
        require!(
            entry == entry.signed(),
            Delivery,
            Delivery::BAD_SIGNATURE,
            "the entry's signature is wrong"
        );
        require!(
            entry.transport == mlx5::TRANSPORT_PCI,
            Delivery,
            Delivery::BAD_TRANSPORT,
            "the transport is {}",
            entry.transport
        );
        require!(
            LENGTHS.contains(&input_length),
            Delivery,
            Delivery::BAD_INPUT_LENGTH,
            "a command of {input_length} bytes"
        );
        require!(
            LENGTHS.contains(&output_length),
            Delivery,
            Delivery::BAD_OUTPUT_LENGTH,
            "a reply of {output_length} bytes"
        );

        let token = entry.control.token;
        let mut input = entry.input.to_vec();
        for block in self.read_blocks(
            entry.input_block,
            input_length,
            token,
            Delivery::BAD_INPUT_POINTER,
        )? {
            input.extend(block.data);
        }
        input.truncate(input_length);
        let output = self.read_blocks(
            entry.output_block,
            output_length,
            token,
            Delivery::BAD_OUTPUT_POINTER,
        )?;
        Ok(Delivered { input, output })
    }

    /// The blocks of a message of `length` bytes.
    fn read_blocks(
        &self,
        mut address: u64,
        length: usize,
        token: u8,
        bad_pointer: Delivery,
    ) -> Outcome<Vec<Block>> {
        let mut blocks = Vec::new();
        for number in 0..mlx5::blocks(length) as u32 {
            require!(
                address != 0 && address % mlx5::BLOCK_ALIGN as u64 == 0,
                Delivery,
                (bad_pointer),
                "block {number} is at {address:#x}"
            );
            let mut bytes = [0; BLOCK_SIZE];
            self.tables
                .memory
                .read(address, &mut bytes)
                .map_err(|_| Refusal::blameless(bad_pointer.0))?;
            let data = std::array::from_fn(|i| bytes[i]);
            let control = BlockControl::decode(&bytes[BLOCK_DATA_SIZE..]);
            require!(
                control.token == token,
                Delivery,
                Delivery::BAD_TOKEN,
                "block {number} has token {:#x}, not {token:#x}",
                control.token
            );
            require!(
                control.number == number,
                Delivery,
                Delivery::BAD_BLOCK_NUMBER,
                "block {number} has number {}",
                control.number
            );
            // Linux's driver signs no block, so firmware cannot check them until it is told to.
            require!(
                self.checksum() != mlx5::CHECKSUM_ENABLED || control == control.signed(&data),
                Delivery,
                Delivery::BAD_SIGNATURE,
                "block {number}'s signatures are wrong"
            );
            blocks.push(Block {
                address,
                data,
                control,
            });
            address = control.next;
        }
        Ok(blocks)
    }

    /// Runs a command that has been delivered, and gives its reply of `room` bytes.
    fn run_message(
        &mut self,
        name: &str,
        input: &[u8],
        room: usize,
        effect: Option<Effect>,
    ) -> Vec<u8> {
        let mut reply = vec![0; room];
        let outcome = struck(effect).and_then(|()| self.execute_mlx5(input, &mut reply));
        let status = Status(self.judge(name, outcome));
        if self.log_commands {
            log!("card{}:   => {status}", self.index);
        }
        if effect == Some(Effect::Garbage) && room > ReplyHeader::SIZE {
            self.corrupt(&mut reply[ReplyHeader::SIZE..]);
        }
        ReplyHeader {
            status,
            syndrome: 0,
        }
        .encode_into(&mut reply);
        reply
    }

    fn write_reply(&self, entry: &mut Entry, blocks: Vec<Block>, reply: &[u8]) -> Outcome {
        let (inline, payload) = reply.split_at(reply.len().min(INLINE_SIZE));
        entry.output[..inline.len()].copy_from_slice(inline);
        for (mut block, data) in blocks.into_iter().zip(payload.chunks(BLOCK_DATA_SIZE)) {
            block.data[..data.len()].copy_from_slice(data);
            if self.checksum() != mlx5::CHECKSUM_DISABLED {
                block.control = block.control.signed(&block.data);
            }
            let bytes = [&block.data[..], &block.control.encode()].concat();
            self.tables
                .memory
                .write(block.address, &bytes)
                .map_err(|_| Refusal::blameless(Delivery::BAD_OUTPUT_POINTER.0))?;
        }
        Ok(())
    }
}
