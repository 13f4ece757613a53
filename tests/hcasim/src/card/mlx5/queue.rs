// SPDX-License-Identifier: GPL-2.0

//! Owns the command queue: its entries, and the chains of blocks that carry their messages.

use super::{eq, firmware::Firmware, PAGE};
use crate::{
    card::{
        commands::{self, Command, Commands},
        function::Function,
        noise,
        outcome::{require, struck, Outcome, Refusal},
        transport::{eq::Events, Transport},
    },
    fault::Effect,
    stats::Rule,
};
use prm::{
    event::EventType,
    mlx5::{
        self, BlockControl, CommandEvent, CommandHeader, Delivery, Entry, EntryControl,
        NicInterface, QueueAddress, ReplyHeader, Status, BLOCK_DATA_SIZE, BLOCK_SIZE, INLINE_SIZE,
    },
    Layout,
};
use std::ops::RangeInclusive;

/// The lengths that a message may have.
const LENGTHS: RangeInclusive<usize> = CommandHeader::SIZE..=1 << 24;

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

/// Where the command queue lies in host memory.
#[derive(Default)]
pub struct CommandQueue {
    /// The [`QueueAddress`], as the driver has written it.
    pub address: [u8; QueueAddress::SIZE],
}

impl CommandQueue {
    pub fn ring_commands(
        &mut self,
        function: &mut Function,
        events: &Events,
        commands: &mut Commands,
        slots: u32,
    ) {
        for slot in (0..u32::BITS).filter(|slot| (slots >> slot) & 1 != 0) {
            function.monitor.stats.posted.doorbell += 1;
            self.take_entry(function, events, commands, slot);
        }
    }

    fn take_entry(
        &mut self,
        function: &mut Function,
        events: &Events,
        commands: &mut Commands,
        slot: u32,
    ) {
        let queue = self.queue_address(function);
        if queue.page == 0 || slot >> queue.log_entries != 0 {
            return function.monitor.violation(
                Rule::CommandSlots,
                None,
                format!("there is no entry {slot}"),
            );
        }
        let address = (queue.page * PAGE).wrapping_add(u64::from(slot) << queue.log_stride);
        let mut bytes = [0; Entry::SIZE];
        if function.tables.memory.read(address, &mut bytes).is_err() {
            return;
        }
        let by_event = events.takes(EventType::COMMAND);
        let command = Queued {
            slot,
            address,
            bytes,
            by_event,
        };
        let name = command.name();
        if !commands::admit(function, &name) {
            return;
        }
        let in_use = commands
            .in_flight()
            .any(|other| matches!(other, Command::Queued(other) if other.slot == slot));
        let wrong = if in_use {
            "is in flight already"
        } else if !Entry::decode(&bytes).control.card_owns {
            "is not marked as the card's"
        } else {
            commands.schedule(
                function,
                Command::Queued(command),
                function.profile.command_delay_us,
            );
            return;
        };
        function.monitor.violation(
            Rule::CommandSlots,
            Some(&name),
            format!("entry {slot} {wrong}"),
        );
    }

    pub fn queue_address(&self, function: &Function) -> QueueAddress {
        let shape = function.profile.mlx5.command_queue;
        QueueAddress {
            page: QueueAddress::decode(&self.address).page,
            interface_mode: match function.health.nic_disabled {
                true => NicInterface::DISABLED,
                false => shape.interface_mode,
            },
            ..shape
        }
    }
}

pub fn run_queued(
    function: &mut Function,
    transport: &mut Transport,
    firmware: &mut Firmware,
    command: Queued,
    effect: Option<Effect>,
) {
    // A driver that gives up on a command turns bus mastering off before it frees the memory.
    if !function.config.enabled() {
        return;
    }
    let (name, mut entry) = (command.name(), Entry::decode(&command.bytes));
    if function.monitor.log_commands {
        log!(
            "card{}: {name} modifier={:#x} entry={} token={:#x} in={} out={}",
            function.monitor.index,
            command.header().modifier,
            command.slot,
            entry.control.token,
            entry.input_length,
            entry.output_length,
        );
    }
    let mut bytes = command.bytes;
    if function
        .tables
        .memory
        .read(command.address, &mut bytes)
        .is_ok()
        && bytes != command.bytes
    {
        let detail = format!(
            "entry {} was written before its command ended",
            command.slot
        );
        return function.monitor.violation(Rule::GoBit, Some(&name), detail);
    }

    let outcome =
        read_entry(function, firmware, &command.bytes).and_then(|Delivered { input, output }| {
            function
                .tables
                .recorder
                .note("entry", &name, &command.bytes);
            function.tables.recorder.note("message", &name, &input);
            let reply = run_message(
                function,
                transport,
                firmware,
                &name,
                &input,
                entry.output_length as usize,
                effect,
            );
            write_reply(function, firmware, &mut entry, output, &reply)
        });
    entry.control = EntryControl {
        delivery: Delivery(commands::judge(function, &name, outcome)),
        card_owns: false,
        ..entry.control
    };
    if firmware.checksum(&function.profile) != mlx5::CHECKSUM_DISABLED {
        entry = entry.signed();
    }
    let _ = function
        .tables
        .memory
        .write(command.address, &entry.encode());

    if command.by_event && transport.events.takes(EventType::COMMAND) {
        function.monitor.stats.completed.event += 1;
        let ended = CommandEvent {
            entries: 1 << command.slot,
        };
        eq::raise(
            function,
            &mut transport.events,
            mlx5::EventType::COMMAND,
            ended,
        );
    } else {
        function.monitor.stats.completed.polled += 1;
    }
    firmware.balance_pages(function, transport);
}

/// Checks an entry and gathers its blocks. A refusal's status is a [`Delivery`].
fn read_entry(
    function: &Function,
    firmware: &Firmware,
    bytes: &[u8; Entry::SIZE],
) -> Outcome<Delivered> {
    let entry = Entry::decode(bytes);
    let (input_length, output_length) = (entry.input_length as usize, entry.output_length as usize);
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
    for block in read_blocks(
        function,
        firmware,
        entry.input_block,
        input_length,
        token,
        Delivery::BAD_INPUT_POINTER,
    )? {
        input.extend(block.data);
    }
    input.truncate(input_length);
    let output = read_blocks(
        function,
        firmware,
        entry.output_block,
        output_length,
        token,
        Delivery::BAD_OUTPUT_POINTER,
    )?;
    Ok(Delivered { input, output })
}

/// The blocks of a message of `length` bytes.
fn read_blocks(
    function: &Function,
    firmware: &Firmware,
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
        function
            .tables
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
            firmware.checksum(&function.profile,) != mlx5::CHECKSUM_ENABLED
                || control == control.signed(&data),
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
    function: &mut Function,
    transport: &mut Transport,
    firmware: &mut Firmware,
    name: &str,
    input: &[u8],
    room: usize,
    effect: Option<Effect>,
) -> Vec<u8> {
    let mut reply = vec![0; room];
    let outcome =
        struck(effect).and_then(|()| firmware.execute(function, transport, input, &mut reply));
    let status = Status(commands::judge(function, name, outcome));
    if function.monitor.log_commands {
        log!("card{}:   => {status}", function.monitor.index);
    }
    if effect == Some(Effect::Garbage) && room > ReplyHeader::SIZE {
        noise::corrupt(function, &mut reply[ReplyHeader::SIZE..]);
    }
    ReplyHeader {
        status,
        syndrome: 0,
    }
    .encode_into(&mut reply);
    reply
}

fn write_reply(
    function: &Function,
    firmware: &Firmware,
    entry: &mut Entry,
    blocks: Vec<Block>,
    reply: &[u8],
) -> Outcome {
    let (inline, payload) = reply.split_at(reply.len().min(INLINE_SIZE));
    entry.output[..inline.len()].copy_from_slice(inline);
    for (mut block, data) in blocks.into_iter().zip(payload.chunks(BLOCK_DATA_SIZE)) {
        block.data[..data.len()].copy_from_slice(data);
        if firmware.checksum(&function.profile) != mlx5::CHECKSUM_DISABLED {
            block.control = block.control.signed(&block.data);
        }
        let bytes = [&block.data[..], &block.control.encode()].concat();
        function
            .tables
            .memory
            .write(block.address, &bytes)
            .map_err(|_| Refusal::blameless(Delivery::BAD_OUTPUT_POINTER.0))?;
    }
    Ok(())
}
