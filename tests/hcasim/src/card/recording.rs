// SPDX-License-Identifier: GPL-2.0

//! The records that take more than writing down bytes that the card has at hand.

use super::{
    placement::Placement,
    tables::{Tables, PAGE},
    Card,
};
use crate::profile::Chip;
use prm::{
    cmd::{Hcr, Opcode, MAILBOX_SIZE},
    infinihost,
    qp::QP_CONTEXT_OFFSET,
    Layout,
};

impl Card {
    pub(super) fn record_command(&self, name: &str, command: &Hcr) {
        let recorder = &self.tables.recorder;
        recorder.note("command", name, &command.encode());
        // The model has no use for this command's mailbox, but firmware may read it.
        if recorder.is_on() && command.control.opcode == Opcode::TO_ERR_QP && command.in_param != 0
        {
            let _ = self.read_mailbox(command, QP_CONTEXT_OFFSET + infinihost::QpContext::SIZE);
        }
    }

    /// Records the bytes of an input mailbox that firmware reads, and any others that are set.
    pub(super) fn record_mailbox(&self, command: &Hcr, read: &[u8]) {
        let recorder = &self.tables.recorder;
        if !recorder.is_on() {
            return;
        }
        let name = self.command_name(command.control.opcode);
        recorder.note("mailbox", &name, read);

        // Memory goes on at least to the end of the page.
        let start = command.in_param + read.len() as u64;
        let room = (start.next_multiple_of(PAGE) - start) as usize;
        let mut rest = vec![0; room.min(MAILBOX_SIZE - read.len())];
        if self.tables.memory.read(start, &mut rest).is_ok() {
            if let Some(last) = rest.iter().rposition(|&byte| byte != 0) {
                recorder.note(
                    "rest",
                    &name,
                    &rest[..(last + 1).next_multiple_of(4).min(rest.len())],
                );
            }
        }
    }
}

impl Tables {
    /// Records how many pages of each table are mapped from its start on, and how many it has.
    /// INIT_HCA does not give the MTT's size, so that is 0.
    pub fn record_icm(&self, placement: &Placement) {
        if !self.recorder.is_on() || self.chip == Chip::Tavor || placement.tables.is_empty() {
            return;
        }
        let note = |name: &str, base: u64, pages: Option<u64>| {
            let is_mapped = |page: &u64| {
                let address = base.wrapping_add(page * PAGE);
                self.read_context(address, &mut [0]).is_ok()
            };
            let mapped = (0..pages.unwrap_or(u64::MAX)).take_while(is_mapped).count();
            let words = [mapped as u32, pages.unwrap_or(0) as u32].map(u32::to_be_bytes);
            self.recorder
                .note("icm", name.replace(' ', "-"), &words.concat());
        };
        for table in &placement.tables {
            let count = u64::from(placement.count(table.kind));
            let name = format!("{:?}/{}", table.kind, table.name);
            note(
                &name,
                table.base,
                Some((count * table.entry).div_ceil(PAGE)),
            );
        }
        note("MTT", placement.mtt_base, None);
    }
}
