// SPDX-License-Identifier: GPL-2.0

//! Owns the commands that set up a ConnectX's Ethernet port, and that read its counters.

use super::mailbox;
use crate::card::{
    commands::parse,
    function::Function,
    outcome::{check_reserved, require, Outcome},
    transport::{
        ethernet::{EthernetPort, Table},
        limits::{self, port_number},
        multicast::members_of,
        ports::Node,
    },
};
use prm::{
    cmd::{cap, Hcr, Mgm},
    connectx::{self, *},
    Layout,
};

/// The most addresses in a port's multicast filter. It admits any that do not fit.
const MULTICAST_FILTER_SIZE: usize = 1 << 12;

/// Decodes a command's input modifier or parameter, which may have no reserved bit.
fn argument<L: Layout>(bytes: &[u8]) -> Outcome<L> {
    let value = L::decode(bytes);
    check_reserved(bytes, value.encode().as_ref())?;
    Ok(value)
}

/// A port that can run Ethernet.
fn port<'a>(function: &Function, node: &'a mut Node, number: u32) -> Outcome<&'a mut EthernetPort> {
    let number = port_number(&function.profile, number)?;
    require!(
        function.profile.query_port[usize::from(number) - 1].ethernet,
        Parameter,
        BAD_OP,
        "port {number} cannot run Ethernet"
    );
    Ok(&mut node.card_port_mut(number).ethernet)
}

/// Reads a table in which `keep` picks the entries in use. Those must lie from `first` up to
/// 2^`log_size`.
fn table<L: Layout, T>(
    function: &Function,
    command: &Hcr,
    (first, log_size): (u8, u8),
    keep: impl Fn(L) -> Option<T>,
) -> Outcome<Table<T>> {
    let bytes = mailbox::read(function, command, PORT_TABLE_ENTRIES * L::SIZE)?;
    let mut table = Table::default();
    for (index, entry) in (0..=u8::MAX).zip(bytes.chunks(L::SIZE)) {
        if entry.iter().all(|&byte| byte == 0) {
            continue;
        }
        if let Some(entry) = keep(parse(function, entry)?) {
            require!(
                index >= first && u32::from(index) < 1 << log_size,
                Parameter,
                BAD_INDEX,
                "entry {index}, where the table goes from {first} up to 2^{log_size}"
            );
            table.0.push((index, entry));
        }
    }
    Ok(table)
}

prm::layout! {
    /// An entry of the GID table of a card that has only RoCE v1.
    struct PlainGid[16] {
        gid: [u8; 16] = 0x00,
    }
}

fn set_general(function: &Function, port: &mut EthernetPort, command: &Hcr) -> Outcome {
    let (set, caps): (PortGeneral, _) = (
        mailbox::input(function, command)?,
        &function.profile.dev_cap,
    );
    let offered = |wanted: bool, flag: u32| !wanted || caps.bmme_flags & flag != 0;
    require!(
        offered(set.set_roce_mode, bmme::ROCE_V2)
            && offered(set.set_ignore_fcs, bmme::IGNORE_FCS)
            && (!set.set_user_mac || caps.user_mac),
        Parameter,
        BAD_PARAM,
        "{set:x?} sets what firmware has not offered"
    );
    require!(
        [set.tx_pause, set.rx_pause]
            .iter()
            .all(|pause| !pause.global || pause.priorities == 0),
        Parameter,
        BAD_PARAM,
        "global pause and PFC exclude each other"
    );
    if set.set_frame_size {
        port.frame_size = set.frame_size.into();
    }
    if set.set_roce_mode {
        port.roce_v2 = set.roce_mode == ROCE_V1_AND_V2;
    }
    Ok(())
}

/// The Ethernet form of SET_PORT, which makes the port an Ethernet port.
pub fn set_port(function: &Function, node: &mut Node, command: &Hcr) -> Outcome {
    let modifier: SetPortModifier = argument(&command.in_modifier.to_be_bytes())?;
    port(function, node, modifier.port.into())?;
    node.set_port_type(modifier.port, true)?;
    let port = &mut node.card_port_mut(modifier.port).ethernet;
    let (caps, limits) = (
        &function.profile.dev_cap,
        &function.profile.query_port[usize::from(modifier.port) - 1],
    );
    let gids = (0, limits.log_max_gids);
    let in_use = |entry: RoceAddress| (entry.gid != [0; 16]).then_some(entry);
    match modifier.setting {
        PortSetting::GENERAL => set_general(function, port, command)?,
        PortSetting::RQP_CALC if !function.tables.placement.b0_steering => {
            port.rqp_calc = Some(mailbox::input(function, command)?);
        }
        PortSetting::MAC_TABLE => {
            let keep = |entry: MacEntry| entry.valid.then_some(entry.mac);
            port.macs = table(function, command, (0, limits.log_max_macs), keep)?;
        }
        PortSetting::VLAN_TABLE => {
            let keep = |entry: VlanEntry| entry.valid.then_some(entry.vlan);
            let places = (FIRST_VLAN_INDEX, limits.log_max_vlans);
            port.vlans = table(function, command, places, keep)?;
        }
        PortSetting::GID_TABLE if caps.flags & cap::ROCE != 0 => {
            port.gids = table(function, command, gids, |PlainGid { gid }| {
                in_use(RoceAddress {
                    gid,
                    ..Default::default()
                })
            })?;
        }
        PortSetting::ROCE_ADDRESSES if caps.bmme_flags & bmme::ROCE_V2 != 0 => {
            port.gids = table(function, command, gids, in_use)?;
        }
        setting => require!(
            false,
            Parameter,
            BAD_OP,
            "this card, with this steering, has no setting {setting}"
        ),
    }
    Ok(())
}

pub fn set_vlan_filter(function: &Function, node: &mut Node, command: &Hcr) -> Outcome {
    let port = port(function, node, command.in_modifier)?;
    port.vlan_filter = Some(mailbox::read(function, command, VLAN_FILTER_SIZE)?);
    Ok(())
}

pub fn set_multicast_filter(function: &Function, node: &mut Node, command: &Hcr) -> Outcome {
    let port = port(function, node, command.in_modifier)?;
    let entry: MulticastFilterEntry = argument(&command.in_param.to_be_bytes())?;
    match MulticastFilter(command.control.op_modifier) {
        MulticastFilter::ADD => {
            if entry.clear {
                port.multicast_filter.clear();
            }
            if port.multicast_filter.len() < MULTICAST_FILTER_SIZE {
                port.multicast_filter.push(entry.mac);
            }
        }
        MulticastFilter::DISABLE => port.filters_multicast = false,
        MulticastFilter::ENABLE => {
            port.filters_multicast = port.multicast_filter.len() < MULTICAST_FILTER_SIZE;
        }
        other => require!(false, Parameter, BAD_OP, "opcode modifier {other}"),
    }
    Ok(())
}

/// The form of WRITE_MCG that lists a port's promiscuous QPs.
pub fn write_default_steering(function: &Function, node: &mut Node, command: &Hcr) -> Outcome {
    let placement = &function.tables.placement;
    require!(
        placement.b0_steering,
        Parameter,
        BAD_OP,
        "INIT_HCA has not turned B0 steering on"
    );
    let which: DefaultSteering = argument(&command.in_modifier.to_be_bytes())?;
    let port = port(function, node, which.port.into())?;
    let entry = mailbox::read(function, command, placement.mgm_entry)?;
    let head: Mgm = parse(function, &entry)?;
    require!(
        (head.protocol, head.next_index, head.gid) == (PROTOCOL_ETHERNET, 0, [0; 16]),
        Parameter,
        BAD_PARAM,
        "{head:x?} is no plain list of Ethernet QPs"
    );
    let qpns = Vec::from_iter(members_of(&function.profile, &entry).map(|member| member.qpn));
    limits::check_members(&function.profile, qpns.len())?;
    match which.unicast {
        true => port.default_unicast = qpns,
        false => port.default_multicast = qpns,
    }
    Ok(())
}

pub fn dump_statistics(function: &Function, node: &mut Node, command: &Hcr) -> Outcome {
    let which: StatisticsModifier = argument(&command.in_modifier.to_be_bytes())?;
    let port = port(function, node, which.port.into())?;
    if which.flow_control {
        require!(
            function.profile.dev_cap.flags2 & flags2::PAUSE_STATISTICS != 0,
            Parameter,
            BAD_PARAM,
            "this firmware does not count pause frames"
        );
        // No link is ever paused.
        let counts = [0; PRIORITIES * PauseStatistics::SIZE];
        return mailbox::write(&function.tables, command, &counts);
    }
    mailbox::reply(function, command, port.statistics)?;
    if which.clear {
        port.statistics = Default::default();
    }
    Ok(())
}

pub fn query_counter_set(function: &Function, node: &mut Node, command: &Hcr) -> Outcome {
    let index = command.in_modifier as u8;
    limits::check_counter_set(&function.profile, index)?;
    let counts = match command.in_modifier & COUNTER_SET_CLEAR {
        0 => node.counter_sets.get(&index).copied(),
        _ => node.counter_sets.remove(&index),
    };
    mailbox::reply(function, command, counts.unwrap_or_default())
}

pub fn config_dev(function: &Function, node: &mut Node, command: &Hcr) -> Outcome {
    match command.control.op_modifier {
        CONFIG_DEV_GET => {
            let config = connectx::ConfigDev {
                roce_v2_port: node.roce_v2_port.unwrap_or(0),
                checksum_mode1: ChecksumMode::TCP_UDP,
                checksum_mode2: ChecksumMode::TCP_UDP,
                ..Default::default()
            };
            return mailbox::reply(function, command, config);
        }
        CONFIG_DEV_SET => {
            let config: connectx::ConfigDev = mailbox::input(function, command)?;
            if config.set_roce_v2_port {
                require!(
                    function.profile.dev_cap.bmme_flags & bmme::ROCE_V2 != 0,
                    Parameter,
                    BAD_PARAM,
                    "this card has no RoCE v2"
                );
                node.roce_v2_port = Some(config.roce_v2_port);
            }
        }
        other => require!(false, Parameter, BAD_OP, "opcode modifier {other}"),
    }
    Ok(())
}
