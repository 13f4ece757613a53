// SPDX-License-Identifier: GPL-2.0

//! Owns the commands that hash a GID, and that read and write MGM entries.

use super::mailbox;
use crate::card::{
    commands::parse,
    function::{placement::Kind, tables::Tables, Function},
    outcome::{require, Outcome},
    transport::{
        limits,
        multicast::{hash, members_of, Groups},
    },
};
use prm::{
    cmd::{Hcr, Mgm},
    connectx::{HASH_ETHERNET, PROTOCOL_ETHERNET, PROTOCOL_IB},
};

pub fn mgid_hash(function: &Function, command: &Hcr, result: &mut u64) -> Outcome {
    let protocol = match command.control.op_modifier {
        HASH_ETHERNET => PROTOCOL_ETHERNET,
        _ => PROTOCOL_IB,
    };
    let gid = mailbox::read(function, command, 16)?;
    *result = hash(&function.tables, &gid, protocol).into();
    Ok(())
}

pub fn read_mgm(tables: &Tables, groups: &Groups, command: &Hcr) -> Outcome {
    let index = tables.usable(Kind::Mgm, command.in_modifier)?;
    let empty = vec![0; tables.placement.mgm_entry];
    mailbox::write(
        tables,
        command,
        groups.entries.get(&index).unwrap_or(&empty),
    )
}

pub fn write_mgm(function: &Function, groups: &mut Groups, command: &Hcr) -> Outcome {
    let index = function.tables.usable(Kind::Mgm, command.in_modifier)?;
    let placement = &function.tables.placement;
    let entry = mailbox::read(function, command, placement.mgm_entry)?;
    let next = parse::<Mgm>(function, &entry)?.next_index;
    let overflow = placement.hash_size..placement.count(Kind::Mgm);
    require!(
        next == 0 || overflow.contains(&next),
        Parameter,
        BAD_PARAM,
        "entry {index:#x} links to {next:#x}, outside {overflow:x?}"
    );
    limits::check_members(
        &function.profile,
        members_of(&function.profile, &entry).count(),
    )?;
    groups.check_links(function, index, &entry)?;
    groups.entries.insert(index, entry);
    Ok(())
}
