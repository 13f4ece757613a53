// SPDX-License-Identifier: GPL-2.0

//! Owns a command's message and its reply, and the checks that every command's gets.

use super::PAGE;
use crate::card::{
    commands::{self, parse},
    function::{monitor::Monitor, page_list::PageList, protection::Buffer, Function},
    outcome::{check_reserved, require, Outcome},
};
use prm::{
    mlx5::{
        CommandHeader, GeneralCaps, ObjectNumber, PageAddress, ReplyHeader, Status, INLINE_SIZE,
        PAGE_SHIFT,
    },
    Layout,
};
use std::{ops::RangeInclusive, sync::Arc};

/// For [`Call::admit`]: the command has a modifier.
pub const MODIFIER: u8 = 1;
/// For [`Call::admit`]: it has arguments in its inline part.
pub const ARGUMENTS: u8 = 2;
/// Where a queue's pages start in the payload of any command that makes one.
const QUEUE_PAGES: usize = 0x100;
/// Log2 of the parts of a page in which a queue's offset is counted.
const LOG_OFFSET_PARTS: u32 = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    #[default]
    Disabled,
    /// After ENABLE_HCA, and again after TEARDOWN_HCA.
    Enabled,
    /// After INIT_HCA.
    Open,
}

/// A command's message, and the room for its reply.
pub struct Call<'a> {
    /// The general capabilities that are in force.
    pub caps: GeneralCaps,
    pub stage: Stage,
    pub modifier: u16,
    pub input: &'a [u8],
    pub reply: &'a mut [u8],
}

impl Call<'_> {
    /// Requires that the function is at one of `stages`, and that only what the command `takes` is set.
    pub fn admit(&mut self, stages: RangeInclusive<Stage>, takes: u8) -> Outcome<&mut Self> {
        let stage = self.stage;
        require!(
            stages.contains(&stage),
            Order,
            BAD_SYS_STATE,
            "the function is {stage:?}, not {stages:?}"
        );
        let CommandHeader { opcode, modifier } = CommandHeader::decode(self.input);
        let modifier = if takes & MODIFIER == 0 { 0 } else { modifier };
        check_reserved(self.input, &CommandHeader { opcode, modifier }.encode())?;
        if takes & ARGUMENTS == 0 {
            check_reserved(self.arguments()?, &[0; INLINE_SIZE])?;
        }
        Ok(self)
    }

    /// The inline part, without the header.
    fn arguments(&self) -> Outcome<&[u8]> {
        self.payload(0)?;
        Ok(&self.input[CommandHeader::SIZE..INLINE_SIZE])
    }

    /// The first `length` bytes of the payload.
    pub fn payload(&self, length: usize) -> Outcome<&[u8]> {
        let (given, wanted) = (self.input.len(), INLINE_SIZE + length);
        require!(
            given >= wanted,
            Parameter,
            Status::BAD_INPUT_LEN,
            "the command has {given} bytes, not {wanted}"
        );
        Ok(&self.input[INLINE_SIZE..wanted])
    }

    /// The buffer of `bytes` that the pages after a queue's context make up.
    pub fn buffer(&self, log_page_size: u8, page_offset: u8, bytes: u64) -> Outcome<Buffer> {
        let shift = PAGE_SHIFT + u32::from(log_page_size);
        let offset = u64::from(page_offset) << (shift - LOG_OFFSET_PARTS);
        let count = if bytes == 0 {
            0
        } else {
            (offset + bytes).div_ceil(1 << shift) as usize
        };
        let list = &self.payload(QUEUE_PAGES + count * PageAddress::SIZE)?[QUEUE_PAGES..];
        let pages = Vec::from_iter(page_numbers(list)?.into_iter().map(|page| page * PAGE));
        require!(
            pages.iter().all(|page| page % (1 << shift) == 0),
            Parameter,
            BAD_PARAM,
            "a page of 2^{shift} bytes is not aligned"
        );
        Ok(Buffer::Listed(Arc::new(PageList {
            pages,
            shift,
            offset,
        })))
    }

    /// Writes `bytes` at `offset` in the reply.
    pub fn put(&mut self, offset: usize, bytes: &[u8]) -> Outcome {
        let (room, end) = (self.reply.len(), offset + bytes.len());
        require!(
            room >= end,
            Parameter,
            Status::BAD_OUTPUT_LEN,
            "the reply has room for {room} bytes, not {end}"
        );
        self.reply[offset..end].copy_from_slice(bytes);
        Ok(())
    }
}

pub fn arguments<L: Layout>(function: &Function, call: &Call<'_>) -> Outcome<L> {
    parse(function, call.arguments()?)
}

/// The object that a command names.
pub fn named(function: &Function, call: &Call<'_>) -> Outcome<u32> {
    arguments(function, call).map(|ObjectNumber { number }| number)
}

/// The start of the command's payload.
pub fn payload<L: Layout>(function: &Function, call: &Call<'_>) -> Outcome<L> {
    parse(function, call.payload(L::SIZE)?)
}

pub fn reply_inline(monitor: &Monitor, call: &mut Call<'_>, value: impl Layout) -> Outcome {
    call.put(ReplyHeader::SIZE, commands::output(monitor, value).as_ref())
}

pub fn reply_payload(monitor: &Monitor, call: &mut Call<'_>, value: impl Layout) -> Outcome {
    call.put(INLINE_SIZE, commands::output(monitor, value).as_ref())
}

/// The numbers of the pages in a list of [`PageAddress`]es.
pub fn page_numbers(bytes: &[u8]) -> Outcome<Vec<u64>> {
    let pages = bytes.chunks(PageAddress::SIZE).map(|given| {
        let address = PageAddress::decode(given);
        require!(
            address.page != 0 && address.encode() == given,
            Parameter,
            BAD_PARAM,
            "{given:02x?} is not the address of a page"
        );
        Ok(address.page)
    });
    pages.collect()
}
