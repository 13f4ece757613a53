// SPDX-License-Identifier: GPL-2.0

//! Owns the commands and registers that describe the function's port, and MAD_IFC.

use super::{
    call::{arguments, payload, reply_inline, reply_payload, Call},
    counters,
    firmware::Parts,
};
use crate::{
    agent::Port,
    card::{
        function::Function,
        outcome::{require, unknown_command, Outcome, Refusal},
        transport::{
            limits::port_number,
            ports::{mac_of, Node},
        },
    },
};
use prm::{
    mad::{PortInfo, DEFAULT_PKEY, MAD_SIZE},
    mlx5::{
        self, AccessRegister, HcaVportContext, HostEndianness, MadIfc, NicVportContext,
        NodeDescription, PortCapabilities, PortLanes, PortMtu, PortSpeed, PortStatus, Register,
        Status, VportGid, VportGidCount, VportPkey, VportQuery, VportState, INLINE_SIZE,
    },
    Layout,
};

/// The function's one port on the switch.
const PORT: u8 = 1;
/// [`VportState::admin_state`] and [`HcaVportContext::state_policy`].
const FOLLOW_LINK: u8 = 2;
/// The bits of CapabilityMask that say which agents the host runs: a subnet manager, or a disabled
/// one, the CM, SNMP tunnels, device management, vendor classes and boot management.
const HOST_CAPABILITIES: u32 =
    (1 << 1) | (1 << 10) | (1 << 16) | (1 << 17) | (1 << 19) | (1 << 20) | (1 << 23);

/// The InfiniBand port. An Ethernet function has none of the commands that need it.
pub fn link(node: &Node) -> Outcome<&Port> {
    node.ports
        .first()
        .map(|port| &port.link)
        .ok_or_else(unknown_command)
}

/// The InfiniBand port that a register names.
fn numbered<'a>(function: &Function, node: &'a Node, port: u8) -> Outcome<&'a Port> {
    port_number(&function.profile, port.into()).map(|port| node.port(port))
}

/// PortInfo's widths as PTYS codes them.
fn widths(port_info: u8) -> u16 {
    // 1X, 4X, 8X, 12X and 2X.
    let codes = [1, 4, 8, 16, 2].into_iter().enumerate();
    codes
        .filter(|(bit, _)| (port_info >> bit) & 1 != 0)
        .map(|(_, code)| code)
        .sum()
}

/// PortInfo's speeds as PTYS codes them. FDR10, which PortInfo lacks, lies between its two fields.
fn speeds(plain: u8, extended: u8) -> u16 {
    u16::from(plain) | (u16::from(extended) << 4)
}

/// The data VLs that PortInfo's code stands for.
fn vl_count(code: u8) -> u8 {
    match code {
        5.. => 15,
        _ => (1 << code) / 2,
    }
}

fn infiniband_speed(info: &PortInfo) -> PortSpeed {
    PortSpeed {
        ib_widths_supported: widths(info.link_width_supported),
        ib_widths_enabled: widths(info.link_width_enabled),
        ib_width: widths(info.link_width_active),
        ib_speeds_supported: speeds(info.link_speed_supported, info.link_speed_ext_supported),
        ib_speeds_enabled: speeds(info.link_speed_enabled, info.link_speed_ext_enabled),
        ib_speed: match info.link_speed_ext_active {
            0 => speeds(info.link_speed_active, 0),
            extended => speeds(0, extended),
        },
        ..Default::default()
    }
}

fn read_speed(function: &Function, node: &Node, call: &mut Call<'_>) -> Outcome {
    let PortSpeed {
        port, protocols, ..
    } = payload(function, call)?;
    let (own, speed) = match link(node) {
        Ok(link) => (mlx5::PROTOCOL_INFINIBAND, infiniband_speed(&link.info)),
        Err(_) => (mlx5::PROTOCOL_ETHERNET, function.profile.mlx5.port_speed),
    };
    require!(
        (1..=call.caps.num_ports).contains(&port) && protocols == own,
        Parameter,
        BAD_PARAM,
        "port {port} has no protocols {protocols:#x}"
    );
    reply_payload(
        &function.monitor,
        call,
        PortSpeed {
            port,
            protocols,
            ..speed
        },
    )
}

pub fn access_register(function: &Function, node: &mut Node, call: &mut Call<'_>) -> Outcome {
    use mlx5::{READ_REGISTER as READ, WRITE_REGISTER as WRITE};
    let AccessRegister { register, .. } = arguments(function, call)?;
    let monitor = &function.monitor;
    match (register, call.modifier) {
        (Register::HOST_ENDIANNESS, WRITE) => {
            let order: HostEndianness = payload(function, call)?;
            reply_payload(monitor, call, order)
        }
        (Register::NODE_DESCRIPTION, READ | WRITE) => {
            // A read's payload selects nothing here, but must be there.
            let NodeDescription { text } = Layout::decode(call.payload(NodeDescription::SIZE)?);
            if call.modifier == WRITE {
                node.description = text;
                (1..=function.profile.ports()).for_each(|port| node.send_change_trap(port, true));
            }
            reply_payload(
                monitor,
                call,
                NodeDescription {
                    text: node.description,
                },
            )
        }
        (Register::PPCNT, READ) => counters::read_port_errors(function, node, call),
        (Register::PTYS, READ) => read_speed(function, node, call),
        (Register::PCAP, WRITE) => {
            let given: PortCapabilities = payload(function, call)?;
            numbered(function, node, given.port)?;
            node.set_capabilities(given.port, given.capabilities);
            reply_payload(monitor, call, given)
        }
        (Register::PMTU, READ) => {
            let PortMtu { port, .. } = payload(function, call)?;
            let info = numbered(function, node, port)?.info;
            let [max, operational] =
                [info.mtu_cap, info.neighbor_mtu].map(|code| 128 << code.min(5));
            reply_payload(
                monitor,
                call,
                PortMtu {
                    port,
                    max,
                    admin: max,
                    operational,
                },
            )
        }
        (Register::PVLC, READ) => {
            let PortLanes { port, .. } = payload(function, call)?;
            let PortInfo {
                vl_cap,
                operational_vls,
                ..
            } = numbered(function, node, port)?.info;
            let [supported, operational] = [vl_cap, operational_vls].map(vl_count);
            reply_payload(
                monitor,
                call,
                PortLanes {
                    port,
                    supported,
                    admin: supported,
                    operational,
                },
            )
        }
        (Register::PAOS, READ) => {
            let PortStatus { port, .. } = payload(function, call)?;
            let link = numbered(function, node, port)?;
            let [admin, operational] = [!link.is_disabled(), link.is_up()].map(|up| {
                if up {
                    mlx5::PORT_UP
                } else {
                    mlx5::PORT_DOWN
                }
            });
            reply_payload(
                monitor,
                call,
                PortStatus {
                    port,
                    admin,
                    operational,
                    set_admin: false,
                },
            )
        }
        _ => Err(unknown_command()),
    }
}

pub fn mad_ifc(
    Parts {
        function,
        transport,
        ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let MadIfc { port, .. } = arguments(function, call)?;
    let via = port_number(&function.profile, port.into())?;
    if call.modifier & !(mlx5::MAD_IGNORE_MKEY | mlx5::MAD_IGNORE_BKEY) != 0 {
        return Err(unknown_command());
    }
    let check_key = call.modifier & mlx5::MAD_IGNORE_MKEY == 0;
    let reply = transport.answer_mad(function, via, call.payload(MAD_SIZE)?, check_key);
    call.put(
        INLINE_SIZE,
        &reply.ok_or(Refusal::blameless(Status::BAD_PKT.0))?,
    )
}

pub fn query_nic_vport(
    Parts {
        function,
        transport,
        ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let (given, node) = (function.profile.mlx5.nic_vport, &transport.node);
    let or = |given, own| if given == 0 { own } else { given };
    let mac = mac_of(node.guid);
    let context = NicVportContext {
        node_guid: node.guid,
        port_guid: or(
            given.port_guid,
            link(node).map_or(node.guid, |link| link.guid(0)),
        ),
        system_image_guid: or(given.system_image_guid, node.system_image_guid),
        mac: or(given.mac, mac),
        ..given
    };
    reply_payload(&function.monitor, call, context)
}

pub fn query_vport_state(
    Parts {
        function,
        transport,
        ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let up =
        link(&transport.node).map_or(function.profile.mlx5.port_speed.active != 0, Port::is_up);
    reply_inline(
        &function.monitor,
        call,
        VportState {
            admin_state: FOLLOW_LINK,
            state: up.into(),
        },
    )
}

/// The entry that a vport command names, in a table of `entries`.
fn vport_entry(function: &Function, call: &Call<'_>, entries: usize) -> Outcome<usize> {
    let VportQuery { port, index } = arguments(function, call)?;
    require!(
        port <= call.caps.num_ports && usize::from(index) < entries,
        Parameter,
        BAD_PARAM,
        "port {port} has no entry {index}"
    );
    Ok(index.into())
}

/// The port, for a command that only `ib_virt` brings.
fn virtual_port<'a>(node: &'a Node, call: &Call<'_>) -> Outcome<&'a Port> {
    call.caps
        .ib_virt
        .then(|| link(node))
        .ok_or_else(unknown_command)?
}

pub fn query_hca_vport(
    Parts {
        function,
        transport,
        ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let node = &transport.node;
    let link = virtual_port(node, call)?;
    vport_entry(function, call, 1)?;
    let info = &link.info;
    let context = HcaVportContext {
        has_smi: true,
        physical_state: info.physical_state,
        state_policy: FOLLOW_LINK,
        port_state: info.state.0,
        vport_state: info.state.0,
        system_image_guid: node.system_image_guid,
        port_guid: link.guid(0),
        node_guid: node.guid,
        capabilities: info.capability_mask,
        capabilities_select: HOST_CAPABILITIES,
        capabilities2: info.capability_mask2.into(),
        lid: info.lid,
        init_type_reply: info.init_type_reply,
        lmc: info.lmc,
        subnet_timeout: info.subnet_timeout,
        sm_lid: info.sm_lid,
        sm_sl: info.sm_sl,
        qkey_violations: info.qkey_violations,
        pkey_violations: info.pkey_violations,
        ..Default::default()
    };
    reply_payload(&function.monitor, call, context)
}

pub fn modify_hca_vport(
    Parts {
        function,
        transport,
        ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let old = virtual_port(&transport.node, call)?.info.capability_mask;
    vport_entry(function, call, 1)?;
    let new: HcaVportContext = payload(function, call)?;
    let select = new.capabilities_select;
    require!(
        new.field_select == 0 && select & !HOST_CAPABILITIES == 0,
        Parameter,
        BAD_PARAM,
        "the fields {:#x} or the capabilities {select:#x} cannot be set",
        new.field_select
    );
    transport
        .node
        .set_capabilities(PORT, (old & !select) | (new.capabilities & select));
    Ok(())
}

pub fn query_gid(
    Parts {
        function,
        transport,
        ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let link = virtual_port(&transport.node, call)?;
    let index = vport_entry(function, call, link.guid_count())?;
    reply_inline(&function.monitor, call, VportGidCount { count: 1 })?;
    reply_payload(
        &function.monitor,
        call,
        VportGid {
            prefix: link.info.gid_prefix,
            guid: link.guid(index),
        },
    )
}

pub fn query_pkey(
    Parts {
        function,
        transport,
        ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let pkey = if function.profile.mlx5.is_infiniband() {
        let link = virtual_port(&transport.node, call)?;
        link.pkey(vport_entry(function, call, link.pkey_count())?)
    } else {
        // An Ethernet port has only the default one.
        vport_entry(function, call, 1).map(|_| DEFAULT_PKEY)?
    };
    reply_payload(&function.monitor, call, VportPkey { pkey })
}
