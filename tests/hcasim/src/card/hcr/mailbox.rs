// SPDX-License-Identifier: GPL-2.0

//! Owns access to the mailboxes of HCR commands: reading, writing and recording them.

use crate::{
    card::{
        commands::{self, parse},
        function::{
            tables::{Tables, PAGE},
            Function,
        },
        outcome::{require, Outcome},
    },
    profile::{Chip, Profile},
};
use prm::{
    cmd::{Hcr, Opcode, MAILBOX_SIZE},
    infinihost,
    qp::QP_CONTEXT_OFFSET,
    Layout,
};
const MAILBOX_ALIGN: u64 = 16;

fn check_mailbox(address: u64) -> Outcome {
    require!(
        address != 0 && address % MAILBOX_ALIGN == 0,
        Parameter,
        BAD_PARAM,
        "the mailbox is at {address:#x}"
    );
    Ok(())
}

pub fn record_command(function: &Function, name: &str, command: &Hcr) {
    let recorder = &function.tables.recorder;
    recorder.note("command", name, &command.encode());
    // The model has no use for this command's mailbox, but firmware may read it.
    if recorder.is_on() && command.control.opcode == Opcode::TO_ERR_QP && command.in_param != 0 {
        let _ = read(
            function,
            command,
            QP_CONTEXT_OFFSET + infinihost::QpContext::SIZE,
        );
    }
}

/// Records the bytes of an input mailbox that firmware reads, and any others that are set.
fn record_mailbox(function: &Function, command: &Hcr, read: &[u8]) {
    let recorder = &function.tables.recorder;
    if !recorder.is_on() {
        return;
    }
    let name = command_name(&function.profile, command.control.opcode);
    recorder.note("mailbox", &name, read);

    // Memory goes on at least to the end of the page.
    let start = command.in_param + read.len() as u64;
    let room = (start.next_multiple_of(PAGE) - start) as usize;
    let mut rest = vec![0; room.min(MAILBOX_SIZE - read.len())];
    if function.tables.memory.read(start, &mut rest).is_ok() {
        if let Some(last) = rest.iter().rposition(|&byte| byte != 0) {
            recorder.note(
                "rest",
                &name,
                &rest[..(last + 1).next_multiple_of(4).min(rest.len())],
            );
        }
    }
}

/// A command's name in its family's manual.
pub fn command_name(profile: &Profile, opcode: Opcode) -> String {
    let alias = opcode
        .connectx_name()
        .filter(|_| profile.chip == Chip::Connectx);
    alias.map_or_else(|| opcode.to_string(), str::to_owned)
}

pub fn read(function: &Function, command: &Hcr, len: usize) -> Outcome<Vec<u8>> {
    require!(
        len <= MAILBOX_SIZE,
        Parameter,
        BAD_PARAM,
        "{len} bytes do not fit in a mailbox"
    );
    check_mailbox(command.in_param)?;
    let mut bytes = vec![0; len];
    function.tables.memory.read(command.in_param, &mut bytes)?;
    record_mailbox(function, command, &bytes);
    Ok(bytes)
}

pub fn write(tables: &Tables, command: &Hcr, bytes: &[u8]) -> Outcome {
    check_mailbox(command.out_param)?;
    Ok(tables.memory.write(command.out_param, bytes)?)
}

pub fn input<L: Layout>(function: &Function, command: &Hcr) -> Outcome<L> {
    parse(function, &read(function, command, L::SIZE)?)
}

pub fn reply<L: Layout>(function: &Function, command: &Hcr, value: L) -> Outcome {
    write(
        &function.tables,
        command,
        commands::output(&function.monitor, value).as_ref(),
    )
}

/// Gives a context back, unless the opcode modifier says that it is not wanted.
pub fn reply_if_wanted<L: Layout>(function: &Function, command: &Hcr, value: L) -> Outcome {
    match command.control.op_modifier & 1 {
        0 => reply(function, command, value),
        _ => Ok(()),
    }
}
