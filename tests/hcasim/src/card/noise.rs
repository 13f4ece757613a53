// SPDX-License-Identifier: GPL-2.0

//! Firmware that talks nonsense: corrupt replies, and events and completions for nothing.

use super::Card;
use prm::{
    cmd::Hcr,
    event::{CommandEvent, Eqe, EventType, ObjectEvent},
    Layout,
};

/// The part of a mailbox in which every query has its fields.
const REPLY_SIZE: usize = 0x100;
/// The entries of each kind that one step invents.
const BURST: u32 = 16;

impl Card {
    /// Changes a few bytes. Those that are not zero belong to a field, so they are likelier.
    pub(super) fn corrupt(&mut self, reply: &mut [u8]) {
        self.state.misled = true;
        let used = Vec::from_iter((0..reply.len()).filter(|&at| reply[at] != 0));
        for _ in 0..self.random.u8(1..=4) {
            let anywhere = self.random.usize(..reply.len());
            let at = self
                .random
                .choice(&used)
                .filter(|_| self.random.u8(..4) != 0);
            let values = [0, 0xff, self.random.u8(..), self.random.u8(..)];
            reply[*at.unwrap_or(&anywhere)] = values[self.random.usize(..values.len())];
        }
    }

    /// Corrupts the output mailbox of `command`, or else its `immediate` output.
    pub(super) fn corrupt_hcr(&mut self, command: &Hcr, immediate: &mut u64) {
        let mut reply = [0; REPLY_SIZE];
        if command.out_param == 0 {
            let mut bytes = immediate.to_be_bytes();
            self.corrupt(&mut bytes);
            *immediate = u64::from_be_bytes(bytes);
        } else if self
            .tables
            .memory
            .read(command.out_param, &mut reply)
            .is_ok()
        {
            self.corrupt(&mut reply);
            let _ = self.tables.memory.write(command.out_param, &reply);
        }
    }

    /// The number of a live object, of a neighbour, or of none.
    fn some_number(&mut self) -> u32 {
        let state = &self.state;
        let live = state
            .cqs
            .keys()
            .chain(state.srqs.keys())
            .chain(state.qps.keys());
        let live = self
            .random
            .choice(Vec::from_iter(live.copied()))
            .unwrap_or(0);
        let numbers = [
            live,
            live,
            live + self.random.u32(..4),
            self.random.u32(..1 << 24),
        ];
        numbers[self.random.usize(..numbers.len())]
    }

    fn random_event(&mut self) -> Eqe {
        let mut bytes = [0; Eqe::SIZE];
        self.random.fill(&mut bytes);
        let mut event = Eqe::decode(&bytes);
        if self.random.u8(..4) != 0 {
            event.kind = EventType::ALL[self.random.usize(..EventType::ALL.len())];
        }
        if event.kind == EventType::COMMAND {
            // No driver could tell a forged end of a command in flight from a true one.
            let token = self.state.last_token;
            CommandEvent {
                token,
                ..Layout::decode(&event.data)
            }
            .encode_into(&mut event.data);
        } else {
            let number = self.some_number();
            ObjectEvent {
                number,
                ..Layout::decode(&event.data)
            }
            .encode_into(&mut event.data);
        }
        event
    }

    /// Whether there is nonsense to make, and a queue that can take it.
    pub(super) fn is_noisy(&self) -> bool {
        (self.faults.random_events > 0 && self.state.events.roomy(EventType::COMMAND).is_some())
            || (self.faults.random_completions > 0 && !self.state.cqs.is_empty())
    }

    pub(super) fn make_noise(&mut self) {
        if let Some(eqn) = self.state.events.roomy(EventType::COMMAND) {
            for _ in 0..self.faults.random_events.min(BURST) {
                self.faults.random_events -= 1;
                let event = self.random_event();
                self.raise_on(eqn, event);
            }
        }
        for _ in 0..self.faults.random_completions.min(BURST) {
            let Some(&cqn) = self.random.choice(Vec::from_iter(self.state.cqs.keys())) else {
                return;
            };
            self.faults.random_completions -= 1;
            self.state.misled = true;
            let mut entry = [0; 32];
            self.random.fill(&mut entry);
            // Both families' entries start with the QP's number.
            entry[..4].copy_from_slice(&self.some_number().to_be_bytes());
            let _ = self.append_entry(cqn, entry, true);
        }
    }
}
