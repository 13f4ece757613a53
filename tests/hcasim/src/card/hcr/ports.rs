// SPDX-License-Identifier: GPL-2.0

//! Owns the commands that set up a port, and MAD_IFC, which reaches the port's agents.

use super::mailbox;
use crate::{
    agent::Data,
    card::{
        function::Function,
        outcome::{require, Outcome},
        transport::{
            limits::port_number,
            ports::{mac_of, vl_code, Node},
            Transport,
        },
    },
    fabric::FarEnd,
    profile::{Chip, Profile},
};
use prm::{
    cmd::{cap, Hcr, Status, MAD_IFC_IGNORE_MKEY},
    connectx::{self, MadDemux, MAD_DEMUX_CONFIGURE, MAD_DEMUX_RESTRICTIONS},
    infinihost,
    mad::{Class, MAD_SIZE},
};

pub fn mad_demux(function: &Function, node: &mut Node, command: &Hcr) -> Outcome {
    let (class, modifier) = (command.in_modifier, command.control.op_modifier);
    require!(
        class == u32::from(Class::SUBNET.0)
            && [MAD_DEMUX_CONFIGURE, MAD_DEMUX_RESTRICTIONS].contains(&modifier),
        Parameter,
        BAD_PARAM,
        "modifier {modifier} for class {class:#x}"
    );
    let restrictions = function.profile.mad_demux;
    if modifier == MAD_DEMUX_RESTRICTIONS {
        return mailbox::reply(function, command, restrictions);
    }
    let masks: MadDemux = mailbox::input(function, command)?;
    require!(
        masks == restrictions,
        Parameter,
        BAD_PARAM,
        "{masks:x?} are not the firmware's restrictions"
    );
    node.answers_smps = masks.is_secure_host();
    Ok(())
}

pub fn query_port(function: &Function, node: &Node, command: &Hcr) -> Outcome {
    let number = port_number(&function.profile, command.in_modifier)?;
    let given = function.profile.query_port[usize::from(number) - 1];
    let port = node.card_port(number);
    let reply = connectx::QueryPort {
        link_up: port.link.is_up() || port.ethernet_up,
        autonegotiated: given.autonegotiation && port.ethernet_up,
        mac: match given.mac {
            0 if given.ethernet => mac_of(port.link.guid(0)),
            mac => mac,
        },
        ..given
    };
    mailbox::reply(function, command, reply)
}

/// SENSE_PORT's result. A switch that takes either type is sensed as the one that firmware prefers.
pub fn sense_port(profile: &Profile, node: &Node, command: &Hcr) -> Outcome<u64> {
    let number = port_number(profile, command.in_modifier)?;
    let port = &profile.query_port[usize::from(number) - 1];
    let prefers_ethernet = port.ethernet && (port.suggest_ethernet || !port.infiniband);
    Ok(match node.card_port(number).cable {
        None => connectx::PORT_TYPE_NONE,
        Some(FarEnd::Eth) => connectx::PORT_TYPE_ETHERNET,
        Some(FarEnd::Any) if prefers_ethernet => connectx::PORT_TYPE_ETHERNET,
        Some(FarEnd::Ib | FarEnd::Any) => connectx::PORT_TYPE_IB,
    })
}

/// Checks that a ConnectX's port can come up as the type that it has.
fn check_port_type(profile: &Profile, node: &Node, number: u8) -> Outcome {
    let port = node.card_port(number);
    require!(
        !port.is_ethernet || port.ethernet.frame_size != 0,
        Order,
        BAD_SYS_STATE,
        "SET_PORT has not given port {number} a frame size"
    );
    let mut open = node.ports.iter().filter(|other| other.enabled);
    require!(
        profile.dev_cap.flags & cap::DUAL_PROTOCOL != 0
            || open.all(|other| other.is_ethernet == port.is_ethernet),
        Parameter,
        BAD_PARAM,
        "this card's ports must be of one type"
    );
    Ok(())
}

pub fn init_port(function: &mut Function, node: &mut Node, command: &Hcr) -> Outcome {
    let number = port_number(&function.profile, command.in_modifier)?;
    if function.profile.chip == Chip::Connectx {
        check_port_type(&function.profile, node, number)?;
    } else {
        let init: infinihost::InitIb = mailbox::input(function, command)?;
        let (limits, port) = (&function.profile.dev_lim, node.port(number));
        require!(
            (1..=limits.max_mtu).contains(&init.mtu_cap)
                && (1..=limits.max_vl).contains(&init.vl_cap)
                && init.port_width & !limits.max_port_width == 0
                && usize::from(init.max_gids) <= port.guid_count()
                && usize::from(init.max_pkeys) <= port.pkey_count(),
            Parameter,
            BAD_PARAM,
            "{init:x?} is outside the limits"
        );
        let port = node.port_mut(number);
        (port.info.mtu_cap, port.info.vl_cap) = (init.mtu_cap, init.vl_cap);
        if init.set_guid0 {
            port.set_guid(init.guid0);
        }
        if init.set_node_guid {
            node.guid = init.node_guid;
        }
        if init.set_system_image_guid {
            node.system_image_guid = init.system_image_guid;
        }
    }
    function.clock_changed = true;
    node.ports[usize::from(number) - 1].enabled = true;
    Ok(())
}

pub fn close_port(profile: &Profile, node: &mut Node, command: &Hcr) -> Outcome {
    let number = port_number(profile, command.in_modifier)?;
    node.ports[usize::from(number) - 1].enabled = false;
    Ok(())
}

pub fn set_port(function: &Function, node: &mut Node, command: &Hcr) -> Outcome {
    let number = port_number(&function.profile, command.in_modifier)?;
    let (capability_mask, reset_violations) = if function.profile.chip == Chip::Connectx {
        let (most, modifier) = (
            function.profile.query_port[usize::from(number) - 1],
            command.control.op_modifier,
        );
        require!(
            modifier == 0,
            Parameter,
            BAD_OP,
            "opcode modifier {modifier}"
        );
        require!(
            most.infiniband || !most.ethernet,
            Parameter,
            BAD_OP,
            "port {number} cannot run InfiniBand"
        );
        let set: connectx::SetPort = mailbox::input(function, command)?;
        node.set_port_type(number, false)?;
        if set.set_vl_cap && set.vl_cap > most.max_vl {
            return Err(Status::EXCEED_LIM.into());
        }
        let info = &mut node.port_mut(number).info;
        if set.set_vl_cap {
            info.vl_cap = vl_code(set.vl_cap);
        }
        if set.set_mtu_cap {
            info.mtu_cap = set.mtu_cap.min(most.max_mtu);
            info.neighbor_mtu = info.neighbor_mtu.min(info.mtu_cap);
        }
        let mask = match set.reset_capability_mask {
            true => function.profile.port_info.capability_mask,
            false => set.capability_mask,
        };
        (mask, set.reset_qkey_violations)
    } else {
        let set: infinihost::SetIb = mailbox::input(function, command)?;
        if set.set_system_image_guid {
            node.system_image_guid = set.system_image_guid;
        }
        (set.capability_mask, set.reset_qkey_violations)
    };
    let info = &mut node.port_mut(number).info;
    if reset_violations {
        info.qkey_violations = 0;
    }
    node.set_capabilities(number, capability_mask);
    Ok(())
}

pub fn set_node(function: &Function, node: &mut Node, command: &Hcr) -> Outcome {
    let text = mailbox::read(function, command, size_of::<Data>())?;
    node.description.copy_from_slice(&text);
    (1..=function.profile.ports()).for_each(|number| node.send_change_trap(number, true));
    Ok(())
}

pub fn mad_ifc(function: &mut Function, transport: &mut Transport, command: &Hcr) -> Outcome {
    let via = port_number(&function.profile, command.in_modifier & 0xff)?;
    let request = mailbox::read(function, command, MAD_SIZE)?;
    let check_key = command.control.op_modifier & MAD_IFC_IGNORE_MKEY == 0;
    let reply = transport.answer_mad(function, via, &request, check_key);
    mailbox::write(&function.tables, command, &reply.ok_or(Status::BAD_PKT)?)
}
