// SPDX-License-Identifier: GPL-2.0

//! Owns the commands that hand MPT entries over and write MTT entries.

use super::mailbox;
use crate::{
    card::{
        commands::parse,
        function::{placement::Kind, protection::MTT_ENTRY, tables::Tables, Function},
        outcome::{not_owned, require, Outcome},
        transport::limits,
    },
    profile::Chip,
};
use prm::{
    cmd::{Hcr, Status, WriteMtt},
    connectx::{Mpt, MPT_FREE, MPT_SOFTWARE_OWNS, MPT_VALID},
    infinihost, Layout,
};

pub fn sw2hw_mpt(function: &mut Function, command: &Hcr) -> Outcome {
    let index = function.tables.usable(Kind::Mpt, command.in_modifier)?;
    require!(
        !function.tables.regions.owns(index),
        ObjectState,
        BAD_RES_STATE,
        "the card owns MPT entry {index:#x} already"
    );
    let placement = &function.tables.placement;
    let (bytes, mtt, log_page_size) = if function.profile.chip == Chip::Connectx {
        let mpt: Mpt = mailbox::input(function, command)?;
        (
            mpt.encode(),
            placement.mtt_base.wrapping_add(mpt.mtt_address),
            mpt.log_page_size,
        )
    } else {
        let mpt: infinihost::Mpt = mailbox::input(function, command)?;
        (
            mpt.encode(),
            mpt.mtt_address,
            u32::from(mpt.log_page_size) + 12,
        )
    };
    // The flags and the key lie alike in both families.
    let mpt = Mpt::decode(&bytes);
    let key = mpt.key;
    require!(
        placement.index(Kind::Mpt, key) == index,
        Parameter,
        BAD_PARAM,
        "key {key:#x} is not for entry {index:#x}"
    );
    require!(
        !placement.sinai_keys || ((key >> 23) ^ (key >> 3)) & 1 == 0,
        Parameter,
        BAD_PARAM,
        "bit 23 of key {key:#x} does not repeat bit 3"
    );
    if mpt.region && !mpt.physical {
        function
            .tables
            .require_mapped(mtt, "the region's first translation")?;
        limits::check_mtt(function, mtt)?;
        // A fast region is given its page size when it is registered.
        if mpt.status != MPT_FREE {
            limits::check_page_size(&function.profile, log_page_size)?;
        }
    }
    limits::check_pd(&function.profile, mpt.pd)?;
    let status = if mpt.status == MPT_FREE {
        MPT_FREE
    } else {
        MPT_VALID
    };
    Ok(function.tables.hand_over(index, bytes, status)?)
}

pub fn query_mpt(tables: &Tables, command: &Hcr) -> Outcome {
    let index = tables.usable(Kind::Mpt, command.in_modifier)?;
    mailbox::write(tables, command, &tables.mpt_bytes(index)?)
}

pub fn hw2sw_mpt(tables: &mut Tables, command: &Hcr) -> Outcome {
    let index = tables.usable(Kind::Mpt, command.in_modifier)?;
    let (_, mpt) = tables
        .entry(index)
        .map_err(|_| not_owned("MPT entry", index))?;
    if mpt.region && mpt.window_count > 0 {
        return Err(Status::REG_BOUND.into());
    }
    tables.unbind(index, &mpt)?;
    tables.hand_over(index, tables.mpt_bytes(index)?, MPT_SOFTWARE_OWNS)?;
    match command.control.op_modifier & 1 {
        // iPXE asks for the entry, and gives no mailbox.
        0 if command.out_param != 0 => query_mpt(tables, command),
        _ => Ok(()),
    }
}

pub fn write_mtt(function: &mut Function, command: &Hcr) -> Outcome {
    let bytes = mailbox::read(
        function,
        command,
        WriteMtt::SIZE + command.in_modifier as usize * MTT_ENTRY as usize,
    )?;
    let (header, entries) = bytes.split_at(WriteMtt::SIZE);
    let mut address = parse::<WriteMtt>(function, header)?.address;
    let base = function.tables.placement.mtt_base;
    if function.profile.chip == Chip::Connectx {
        address = base.wrapping_add(address);
    }
    require!(
        address >= base && address % MTT_ENTRY == 0,
        Parameter,
        BAD_PARAM,
        "{address:#x} is not an entry of the MTT"
    );
    for entry in entries.chunks(MTT_ENTRY as usize) {
        function.tables.require_mapped(address, "a translation")?;
        function.tables.write_context(address, entry)?;
        address = address.wrapping_add(MTT_ENTRY);
    }
    Ok(())
}
