// SPDX-License-Identifier: GPL-2.0

//! The initialisation segment at the start of BAR 0, and the command queue.
//!
//! A command and its reply are each a message. Its first [`INLINE_SIZE`] bytes lie in the queue's
//! [`Entry`], and the rest in a chain of blocks. A block is [`BLOCK_DATA_SIZE`] bytes of the
//! message, then a [`BlockControl`].

use crate::{codes::codes, layout, Layout};

/// The offset of the [`Revision`].
pub const REVISION: usize = 0x00;
/// The offset of the [`QueueAddress`]. Its high word is written first.
pub const QUEUE_ADDRESS: usize = 0x10;
/// Writing bit n gives the card entry n.
pub const COMMAND_DOORBELL: usize = 0x18;
/// The offset of the [`Readiness`].
pub const READINESS: usize = 0x1fc;
/// The offset of the [`Health`].
pub const HEALTH: usize = 0x200;
/// The offset of the 64-bit clock, high word first.
pub const CLOCK: usize = 0x1000;
/// The offset of the [`HealthCounter`].
pub const HEALTH_COUNTER: usize = 0x1010;

/// The only [`Revision::interface`] that these layouts describe.
pub const INTERFACE_REVISION: u16 = 5;
/// Log2 of the size and alignment of the queue, and of a page given to firmware.
pub const PAGE_SHIFT: u32 = 12;
/// Log2 of the most entries that the doorbell can name.
pub const LOG_MAX_ENTRIES: u8 = 5;
/// [`Entry::transport`].
pub const TRANSPORT_PCI: u8 = 7;
/// The bytes of a message that lie in the entry.
pub const INLINE_SIZE: usize = 16;
/// The bytes of a message that lie in each block.
pub const BLOCK_DATA_SIZE: usize = 512;
/// The size of a block.
pub const BLOCK_SIZE: usize = BLOCK_DATA_SIZE + BlockControl::SIZE;
/// The alignment of a block.
pub const BLOCK_ALIGN: usize = BLOCK_SIZE.next_power_of_two();
/// The offset of [`Entry::control`].
pub const ENTRY_CONTROL: usize = 0x3c;

codes! {
    /// Whether an entry and its blocks reached firmware.
    pub struct Delivery(u8) {
        /// They did, and the reply has the command's status.
        OK = 0x00,
        /// A signature is wrong.
        BAD_SIGNATURE = 0x01,
        /// A block's token is not the entry's.
        BAD_TOKEN = 0x02,
        /// A block's number is not its place in the chain.
        BAD_BLOCK_NUMBER = 0x03,
        /// An output block is not aligned.
        BAD_OUTPUT_POINTER = 0x04,
        /// An input block is not aligned.
        BAD_INPUT_POINTER = 0x05,
        /// Firmware failed.
        INTERNAL_ERR = 0x06,
        /// The input's length is wrong.
        BAD_INPUT_LENGTH = 0x07,
        /// The output's length is wrong.
        BAD_OUTPUT_LENGTH = 0x08,
        /// A reserved bit is set.
        RESERVED_NOT_CLEAR = 0x09,
        /// The transport is not [`TRANSPORT_PCI`].
        BAD_TRANSPORT = 0x10,
    }
}

codes! {
    /// The state of the function's interface to its driver.
    pub struct NicInterface(u8) {
        /// It serves a driver.
        FULL_DRIVER = 0,
        /// It has stopped.
        DISABLED = 1,
        /// It runs without host memory.
        NO_DRAM_NIC = 2,
        /// A driver has asked for the whole chip to be reset.
        SW_RESET = 7,
    }
}

layout! {
    /// The versions of the firmware and of its interface.
    pub struct Revision[8] {
        /// The firmware's second number.
        minor: u16 = 0x00[31:16],
        /// Its first.
        major: u16 = 0x00[15:0],
        /// The command interface.
        interface: u16 = 0x04[31:16],
        /// The firmware's third number.
        subminor: u16 = 0x04[15:0],
    }

    /// Where the queue is. The card gives the shape, and a driver writes zeros there.
    pub struct QueueAddress[8] {
        /// The bus address in 4 KiB pages.
        page: u64 = 0x00[63:12],
        /// The NIC interface state.
        interface_mode: NicInterface = 0x04[10:8],
        /// Log2 of the number of entries.
        log_entries: u8 = 0x04[7:4],
        /// Log2 of the bytes from one entry to the next.
        log_stride: u8 = 0x04[3:0],
    }

    /// Whether firmware is ready.
    pub struct Readiness[4] {
        /// It is not. A driver waits before it writes the [`QueueAddress`], and again after.
        initializing: bool = 0x00[31],
    }

    /// What firmware leaves when it fails.
    pub struct Health[0x40] {
        /// Recovery needs a reset. After a syndrome without it, firmware goes on.
        rfr: bool = 0x38[31],
        /// The cause, or 0.
        syndrome: u8 = 0x3c[23:16],
    }

    /// Firmware's sign of life.
    pub struct HealthCounter[4] {
        /// It keeps changing.
        count: u32 = 0x00[23:0],
    }

    /// The last word of an [`Entry`]. The card writes it last.
    pub struct EntryControl[4] {
        /// Each block of the command carries the same.
        token: u8 = 0x00[31:24],
        /// See [`Entry::signed`].
        signature: u8 = 0x00[23:16],
        /// Set by the card.
        delivery: Delivery = 0x00[7:1],
        /// The card owns the entry.
        card_owns: bool = 0x00[0],
    }

    /// An entry of the command queue.
    pub struct Entry[0x40] {
        /// [`TRANSPORT_PCI`].
        transport: u8 = 0x00[31:24],
        /// The command's length, with the inline bytes.
        input_length: u32 = 0x04[31:0],
        /// The bus address of its first block, if it has one.
        input_block: u64 = 0x08[63:0],
        /// Its start.
        input: [u8; INLINE_SIZE] = 0x10,
        /// The reply's start.
        output: [u8; INLINE_SIZE] = 0x20,
        /// The bus address of its first block, if it has one.
        output_block: u64 = 0x30[63:0],
        /// The room for it, with the inline bytes.
        output_length: u32 = 0x38[31:0],
        /// Ownership and outcome.
        control: EntryControl = 0x3c,
    }

    /// The end of a block. A driver fills it in for the reply's blocks too.
    pub struct BlockControl[0x40] {
        /// The bus address of the next block, or 0.
        next: u64 = 0x30[63:0],
        /// Its place in the chain, from 0.
        number: u32 = 0x38[31:0],
        /// The entry's token.
        token: u8 = 0x3c[23:16],
        /// Covers the bytes of this structure before it.
        control_signature: u8 = 0x3c[15:8],
        /// Covers the whole block.
        signature: u8 = 0x3c[7:0],
    }
}

/// The byte that brings the XOR of `bytes` to all ones. It is 0 if they are signed already.
fn signature(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0xff, |sum, byte| sum ^ byte)
}

impl Entry {
    /// The entry with the signature that its other fields call for.
    pub fn signed(mut self) -> Self {
        self.control.signature ^= signature(&self.encode());
        self
    }
}

impl BlockControl {
    /// The structure with both signatures, for a block whose data is `data` and then zeros.
    ///
    /// A card checks them only under [`CHECKSUM_ENABLED`](super::CHECKSUM_ENABLED).
    pub fn signed(mut self, data: &[u8]) -> Self {
        self.signature = 0;
        self.control_signature ^= signature(&self.encode());
        self.signature = !(signature(data) ^ signature(&self.encode()));
        self
    }
}

/// The number of blocks in a message of `length` bytes.
pub const fn blocks(length: usize) -> usize {
    length.saturating_sub(INLINE_SIZE).div_ceil(BLOCK_DATA_SIZE)
}
