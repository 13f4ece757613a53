// SPDX-License-Identifier: GPL-2.0

//! The two ways to post a command: the command register, and the doorbell page.

use super::{outcome, Cause, Message, Outcome};
use crate::{
    board::{Chip, UAR_BAR},
    card::Card,
    params,
};
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc, time::Delta};
use kext::{io::Registers, pci::Function};
use prm::{
    cmd::{self, Control, Opcode, DOORBELL_WORDS, HCR_BASE, HCR_CONTROL, HCR_OUT_PARAM},
    Layout,
};

impl Message {
    /// The words of the register. The last starts the command.
    fn words(&self, token: u16, event: bool, toggle: bool) -> [u32; 7] {
        let bytes = cmd::Hcr {
            in_param: self.args.param | self.inbox.address,
            in_modifier: self.args.modifier,
            out_param: self.outbox.address,
            token,
            control: Control {
                go: true,
                event,
                toggle,
                op_modifier: self.args.op_modifier,
                opcode: Opcode(self.opcode.number()),
                ..Default::default()
            },
        }
        .encode();
        core::array::from_fn(|word| {
            u32::from_be_bytes(core::array::from_fn(|byte| bytes[word * 4 + byte]))
        })
    }
}

/// The command register.
pub(super) struct Hcr {
    /// The toggle bit of the last command. ConnectX shows it when it has taken that command.
    toggle: bool,
}

impl Hcr {
    pub(super) fn new() -> Self {
        Self { toggle: false }
    }

    /// Sleeps until the register is ours.
    fn wait(&self, card: &Card, timeout: Delta) -> Result<Control, Cause> {
        card.poll(timeout, || {
            let word = card.registers.read32(HCR_BASE + HCR_CONTROL)?;
            let control = Control::decode(&word.to_be_bytes());
            let taken = card.chip != Chip::ConnectX || control.toggle == self.toggle;
            match word {
                u32::MAX => Err(Cause::Gone),
                _ => Ok((taken && !control.go).then_some(control)),
            }
        })
    }

    pub(super) fn post(
        &mut self,
        card: &Card,
        message: &Message,
        token: u16,
        event: bool,
    ) -> Result<(), Cause> {
        // Firmware that is slow to run a command is as slow to take it.
        self.wait(card, params::command_timeout())
            .map_err(|cause| match cause {
                Cause::Timeout => Cause::Busy,
                cause => cause,
            })?;
        self.toggle = !self.toggle && card.chip == Chip::ConnectX;
        for (index, word) in message
            .words(token, event, self.toggle)
            .into_iter()
            .enumerate()
        {
            card.registers.write32(HCR_BASE + index * 4, word)?;
        }
        Ok(())
    }

    /// Waits for a polled command. The outer error says that it did not end.
    pub(super) fn outcome(
        &self,
        card: &Card,
        message: &Message,
        timeout: Delta,
    ) -> Result<Outcome, Cause> {
        let status = self.wait(card, timeout)?.status;
        let half = |offset| {
            card.registers
                .read32(HCR_BASE + HCR_OUT_PARAM + offset)
                .map(u64::from)
        };
        let immediate = if message.outbox.len == 0 {
            (half(0)? << 32) | half(4)?
        } else {
            0
        };
        Ok(outcome(status, immediate))
    }
}

/// InfiniHost's doorbell page. It has no go bit to wait for, and always completes by event.
pub(super) struct Doorbells {
    page: Registers,
    offsets: [usize; DOORBELL_WORDS],
}

impl Doorbells {
    pub(super) fn new(
        function: &Arc<Function>,
        page: u64,
        offsets: [usize; DOORBELL_WORDS],
    ) -> Result<Self> {
        Ok(Self {
            page: Registers::map(function, UAR_BAR, page, PAGE_SIZE as u64)?,
            offsets,
        })
    }

    pub(super) fn post(&self, message: &Message, token: u16) -> Result<(), Cause> {
        let words = Iterator::chain(message.words(token, true, false).into_iter(), [0]);
        Ok(self
            .offsets
            .iter()
            .zip(words)
            .try_for_each(|(&offset, word)| self.page.write32(offset, word))?)
    }
}
