// SPDX-License-Identifier: GPL-2.0

//! Owns the commands that make, query and destroy a memory key.

use super::{
    call::{arguments, named, payload, reply_inline, reply_payload, Call},
    firmware::Parts,
    objects::numbers,
};
use crate::card::{
    function::mkeys::{Mkey, RESERVED_LKEY},
    outcome::{not_owned, require, Outcome, Refusal},
};
use prm::{
    mlx5::{
        AccessMode, CreateMkey, MkeyContext, MkeyOptions, MttEntry, SpecialContexts, Status,
        OCTWORD, PAGE_SHIFT,
    },
    Layout,
};

/// The keys below this index are firmware's.
const FIRST_KEY: u32 = 0x10;
/// Log2 of the most octwords of MTT entries that the model keeps for a key.
const LOG_MAX_MTT_OCTWORDS: u8 = 22;

/// Checks the pages that come with a key which is in force at once.
fn check_pages(context: &MkeyContext, translations: &[u8]) -> Outcome {
    let shift = u32::from(context.log_page_size);
    require!(
        shift >= PAGE_SHIFT,
        Parameter,
        BAD_PARAM,
        "pages of 2^{shift} bytes"
    );
    let size = 1u64 << shift;
    let wanted = (context.start % size)
        .saturating_add(context.length)
        .div_ceil(size);
    let given = translations.chunks(MttEntry::SIZE);
    require!(
        wanted <= given.len() as u64,
        Parameter,
        BAD_PARAM,
        "the key covers {wanted} pages, and {} are given",
        given.len()
    );
    for bytes in given.take(wanted as usize) {
        let entry = MttEntry::decode(bytes);
        let address = u64::from_be_bytes(
            MttEntry {
                address: entry.address,
                ..Default::default()
            }
            .encode(),
        );
        require!(
            address != 0 && address % size == 0 && entry.encode() == bytes,
            Parameter,
            BAD_PARAM,
            "{bytes:02x?} is not the address of a page of 2^{shift} bytes"
        );
    }
    Ok(())
}

pub fn create(
    Parts {
        function, objects, ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let MkeyOptions { page_access } = arguments(function, call)?;
    let CreateMkey { context, octwords } = payload(function, call)?;
    objects.pds.require("PD", context.pd)?;
    let (mode, room) = (context.access_mode, context.translation_octwords);
    require!(
        mode.name().is_some()
            && octwords <= room
            && (!context.whole_space || mode == AccessMode::PHYSICAL),
        Parameter,
        BAD_PARAM,
        "a key of mode {mode} with {octwords} of {room} octwords, or without bounds"
    );
    let log_most = match mode {
        AccessMode::KLM => call.caps.log_max_klm_list_size.min(LOG_MAX_MTT_OCTWORDS),
        _ => LOG_MAX_MTT_OCTWORDS,
    };
    // `mlx5_ib` passes on the size that a process asks for.
    if room > 1 << log_most {
        return Err(Refusal::blameless(Status::EXCEED_LIM.0));
    }
    let translations =
        &call.payload(CreateMkey::SIZE + octwords as usize * OCTWORD)?[CreateMkey::SIZE..];
    if mode == AccessMode::MTT && !context.free {
        check_pages(&context, translations)?;
    }
    let mut key = Mkey::new(context, page_access);
    key.load(0, translations)?;
    let (keys, indexes) = (
        &mut function.tables.mkeys.keys,
        numbers(FIRST_KEY, call.caps.log_max_mkeys),
    );
    let index = objects
        .next_mkey
        .grant(&function.monitor, call, indexes, |index| {
            keys.contains_key(&index)
        })?;
    keys.insert(index, key);
    Ok(())
}

pub fn query(Parts { function, .. }: Parts<'_>, call: &mut Call<'_>) -> Outcome {
    let index = named(function, call)?;
    let key = function
        .tables
        .mkeys
        .keys
        .get(&index)
        .ok_or_else(|| not_owned("key", index))?;
    reply_payload(
        &function.monitor,
        call,
        CreateMkey {
            context: key.context,
            octwords: 0,
        },
    )
}

pub fn destroy(Parts { function, .. }: Parts<'_>, call: &mut Call<'_>) -> Outcome {
    let index = named(function, call)?;
    let key = function.tables.mkeys.keys.remove(&index);
    key.map(drop).ok_or_else(|| not_owned("key", index))
}

pub fn query_special(Parts { function, .. }: Parts<'_>, call: &mut Call<'_>) -> Outcome {
    reply_inline(
        &function.monitor,
        call,
        SpecialContexts {
            reserved_lkey: RESERVED_LKEY,
        },
    )
}
