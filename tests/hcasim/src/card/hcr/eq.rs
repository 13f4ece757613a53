// SPDX-License-Identifier: GPL-2.0

//! Owns the commands that make, query, map and destroy an EQ.

use super::mailbox;
use crate::{
    card::{
        function::{placement::Kind, protection::Buffer, Function},
        outcome::{not_owned, require, Outcome},
        transport::eq::{Eq, Events, Ring},
    },
    profile::Chip,
};
use prm::{
    cmd::{Hcr, Opcode, MAP_EQ_UNMAP},
    connectx,
    event::LOG_MAX_EQ_SIZE,
    infinihost,
    regs::INFINIHOST_MSIX_BASE,
    Layout,
};
/// The state of an EQ that does not interrupt until it is armed; not on Tavor.
const FIRED: u8 = 0xa;

pub fn sw2hw_eq(function: &mut Function, events: &mut Events, command: &Hcr) -> Outcome {
    let eqn = function.tables.usable(Kind::Eq, command.in_modifier)?;
    require!(
        !events.has(eqn),
        ObjectState,
        BAD_RES_STATE,
        "the card owns EQ {eqn:#x} already"
    );
    let chip = function.profile.chip;
    let armed;
    let (context, buffer, log_size, uar, intr) = if chip == Chip::Connectx {
        let first = 4 * u32::from(function.profile.dev_cap.reserved_uars);
        require!(
            eqn >= first,
            Parameter,
            BAD_RESOURCE,
            "the doorbell of EQ {eqn} is in firmware's UAR"
        );
        let context: connectx::EqContext = mailbox::input(function, command)?;
        armed = context.state != FIRED;
        let buffer = function
            .tables
            .ring(context.ring, u64::from(context.page_offset) * 32)?;
        (context.encode(), buffer, context.log_size, 0, context.intr)
    } else {
        let context: infinihost::EqContext = mailbox::input(function, command)?;
        armed = context.state != FIRED;
        let pin = function.profile.adapter.inta_pin;
        require!(
            context.intr >= INFINIHOST_MSIX_BASE || context.intr == pin || !armed,
            Parameter,
            BAD_PARAM,
            "interrupt {} is neither MSI-X nor pin {pin}",
            context.intr
        );
        let pd = if chip == Chip::Tavor {
            context.tavor_pd
        } else {
            context.memfree_pd
        };
        let buffer = Buffer::Region {
            lkey: context.lkey,
            pd,
            start: context.start,
        };
        (
            context.encode(),
            buffer,
            context.log_size,
            context.uar,
            context.intr.into(),
        )
    };
    require!(
        (1..=LOG_MAX_EQ_SIZE).contains(&log_size),
        Parameter,
        BAD_PARAM,
        "an EQ of 2^{log_size} entries"
    );
    let ring = Ring {
        buffer,
        log_size,
        format: function.tables.placement.eqe,
    };
    let usable = match chip {
        Chip::Connectx => ring.prepare(&function.tables, 0).is_ok(),
        _ => [0, ring.size() - 1]
            .iter()
            .all(|&index| ring.is_returned(&function.tables, index)),
    };
    require!(
        usable,
        Parameter,
        BAD_PARAM,
        "the ring cannot be reached, or its entries are not the card's"
    );
    let mut eq = Eq::new(ring, uar, intr);
    (eq.context, eq.armed) = (context.into(), armed);
    events.add(eqn, eq);
    function.tables.set_live(Kind::Eq, eqn, true);
    Ok(())
}

/// QUERY_EQ, and HW2SW_EQ, which then gives the EQ up.
pub fn read_eq(function: &mut Function, events: &mut Events, command: &Hcr) -> Outcome {
    let eqn = command.in_modifier;
    let eq = events.get(eqn).ok_or_else(|| not_owned("EQ", eqn))?;
    let (consumer_index, producer_index) = eq.indexes();
    match function.profile.chip {
        Chip::Connectx => mailbox::reply_if_wanted(
            function,
            command,
            connectx::EqContext {
                consumer_index,
                producer_index,
                ..Layout::decode(&eq.context)
            },
        ),
        _ => mailbox::reply_if_wanted(
            function,
            command,
            infinihost::EqContext {
                consumer_index,
                producer_index,
                ..Layout::decode(&eq.context)
            },
        ),
    }?;
    if command.control.opcode == Opcode::HW2SW_EQ {
        events.remove_eq(function, eqn);
        function.tables.set_live(Kind::Eq, eqn, false);
    }
    Ok(())
}

pub fn map_eq(events: &mut Events, command: &Hcr) -> Outcome {
    let eqn = command.in_modifier & !MAP_EQ_UNMAP;
    if !events.has(eqn) {
        return Err(not_owned("EQ", eqn));
    }
    let mapped = command.in_modifier & MAP_EQ_UNMAP == 0;
    events.route(command.in_param, mapped.then_some(eqn));
    Ok(())
}
