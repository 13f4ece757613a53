// SPDX-License-Identifier: GPL-2.0

//! Owns a card's ports, the packets that leave them, and their subnet management agent.

use super::{eq::Events, ethernet::EthernetPort, limits::port_number};
use crate::{
    agent::{self, Data, Port},
    card::{
        function::Function,
        outcome::{require, Outcome},
    },
    fabric::FarEnd,
    packet::{Packet, MANAGEMENT_VL},
    profile::{Chip, Family, Profile},
};
use prm::{
    cmd::cap,
    connectx::CounterSet,
    event::{
        EventType, PortEvent, PortInfoEvent, PortManagement, SlToVlEvent, TableEvent, PORT_ACTIVE,
        PORT_DOWN,
    },
    mad::{MadStatus, NodeInfo, Notice, PortInfo, PortState, Smp, SubnetAttribute},
    mlx5::{self, PortChange},
    Layout,
};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

const LOCAL_CHANGE_TRAP: u16 = 144;

pub struct CardPort {
    pub link: Port,
    /// INIT_IB has been sent, or on mlx5 QP0 is ready.
    pub enabled: bool,
    /// The last SET_PORT was of the Ethernet form. `link` then stays down.
    pub is_ethernet: bool,
    pub ethernet_up: bool,
    pub ethernet: EthernetPort,
    /// Where its cable leads, if it has one.
    pub cable: Option<FarEnd>,
}

/// A card as the fabric sees it.
pub struct Node {
    pub guid: u64,
    pub system_image_guid: u64,
    pub description: Data,
    pub ports: Vec<CardPort>,

    traps: u64,
    /// MAD_DEMUX has let firmware answer the subnet manager.
    pub answers_smps: bool,
    /// Packets on their way to the switch, each with its port.
    pub output: Vec<(u8, Packet)>,
    /// Packets that the card has sent to itself, each with its port.
    pub looped: VecDeque<(u8, Packet)>,
    /// The same two for frames.
    pub frames: Vec<(u8, Vec<u8>)>,
    pub looped_frames: VecDeque<(u8, Vec<u8>)>,
    /// The UDP port that CONFIG_DEV has given RoCE v2.
    pub roce_v2_port: Option<u16>,
    /// What the QPs of a ConnectX's Ethernet ports have moved.
    pub counter_sets: FxHashMap<u8, CounterSet>,
    /// Firmware sends its traps itself, as mlx5's does.
    sends_traps: bool,
}

/// A MAC address is a GUID without its middle two bytes.
pub fn mac_of(guid: u64) -> u64 {
    ((guid >> 40) << 24) | (guid & 0xff_ffff)
}

/// A number of data VLs as PortInfo codes it.
pub fn vl_code(count: u8) -> u8 {
    match count {
        15.. => 5,
        _ => count.max(1).ilog2() as u8 + 1,
    }
}

/// An mlx5 port's largest MTU and VLs, and the logarithms of its GIDs and P_Keys.
fn mlx5_limits(profile: &Profile) -> (u8, u8, u8, u8) {
    /// The largest tables that Linux knows a code for.
    const LOG_MAX_GIDS: u32 = 7;
    const LOG_MAX_PKEYS: u32 = 12;
    let (caps, info) = (&profile.mlx5.hca_cap, &profile.port_info);
    let log = |least: u16, code: u16, most: u32| (least.ilog2() + u32::from(code)).min(most) as u8;
    (
        info.mtu_cap,
        info.vl_cap,
        log(mlx5::MIN_GIDS, caps.gid_table_size, LOG_MAX_GIDS),
        log(mlx5::MIN_PKEYS, caps.pkey_table_size, LOG_MAX_PKEYS),
    )
}

/// What an mlx5 card reports when the subnet manager has set an attribute.
fn mlx5_changes(attribute: SubnetAttribute, before: &Data, after: &Data) -> Vec<PortChange> {
    match attribute {
        SubnetAttribute::PORT_INFO => {
            let (old, new) = (PortInfo::decode(before), PortInfo::decode(after));
            let changes = [
                (old.lid != new.lid, PortChange::LID),
                (old.gid_prefix != new.gid_prefix, PortChange::GUID),
                (new.client_reregister, PortChange::CLIENT_REREGISTER),
                (
                    old.state != new.state && new.state == PortState::ACTIVE,
                    PortChange::ACTIVE,
                ),
            ];
            Vec::from_iter(
                changes
                    .into_iter()
                    .filter_map(|(is, change)| is.then_some(change)),
            )
        }
        SubnetAttribute::PKEY_TABLE if before != after => vec![PortChange::PKEY],
        SubnetAttribute::GUID_INFO if before != after => vec![PortChange::GUID],
        _ => Vec::new(),
    }
}

impl Node {
    pub fn new(profile: &Profile, guid: u64) -> Self {
        let port = |number: u8| {
            let (limits, port) = (
                &profile.dev_lim,
                &profile.query_port[usize::from(number) - 1],
            );
            let (mtu_cap, vl_cap, log_gids, log_pkeys) = match profile.chip {
                _ if profile.family == Family::Mlx5 => mlx5_limits(profile),
                Chip::Connectx => (
                    port.max_mtu,
                    vl_code(port.max_vl),
                    port.log_max_gids,
                    port.log_max_pkeys,
                ),
                _ => (
                    limits.max_mtu,
                    limits.max_vl,
                    limits.log_max_gids,
                    limits.log_max_pkeys,
                ),
            };
            let (port_guid, lid) = match profile.port_addresses[usize::from(number) - 1] {
                (0, _) => (guid.wrapping_add(number.into()), profile.port_info.lid),
                given => given,
            };
            let info = PortInfo {
                lid,
                mtu_cap,
                vl_cap,
                neighbor_mtu: mtu_cap,
                ..profile.port_info
            };
            let mut link = Port::new(
                info,
                profile.mlnx_port_info,
                port_guid,
                1 << log_gids,
                1 << log_pkeys,
            );
            // The switch's end may still be up from before a reset.
            link.retrain = true;
            CardPort {
                link,
                enabled: false,
                is_ethernet: port.ethernet && !port.infiniband,
                ethernet_up: false,
                ethernet: EthernetPort::default(),
                cable: Some(FarEnd::Any),
            }
        };
        Self {
            guid,
            system_image_guid: match profile.node_info.system_image_guid {
                0 => guid.wrapping_add(3),
                given => given,
            },
            description: agent::description(&profile.description),
            ports: (1..=profile.ports()).map(port).collect(),

            traps: 0,
            answers_smps: false,
            output: Vec::new(),
            looped: VecDeque::new(),
            frames: Vec::new(),
            looped_frames: VecDeque::new(),
            roce_v2_port: None,
            counter_sets: FxHashMap::default(),
            sends_traps: profile.family == Family::Mlx5,
        }
    }

    /// Takes the ports down, and forgets what was set for Ethernet.
    pub fn disable_ports(&mut self) {
        for port in &mut self.ports {
            (port.enabled, port.ethernet) = Default::default();
        }
        self.roce_v2_port = None;
        self.counter_sets.clear();
    }

    pub fn card_port(&self, number: u8) -> &CardPort {
        &self.ports[usize::from(number) - 1]
    }

    pub fn card_port_mut(&mut self, number: u8) -> &mut CardPort {
        &mut self.ports[usize::from(number) - 1]
    }

    /// The port with any `number`, if there is one and it runs Ethernet.
    pub fn ethernet(&self, number: u8) -> Option<&EthernetPort> {
        let port = self.ports.get(usize::from(number).checked_sub(1)?)?;
        port.is_ethernet.then_some(&port.ethernet)
    }

    /// No command names a port's type, so it follows the form of SET_PORT.
    pub fn set_port_type(&mut self, number: u8, ethernet: bool) -> Outcome {
        let port = self.card_port_mut(number);
        require!(
            port.is_ethernet == ethernet || !port.enabled,
            Order,
            BAD_SYS_STATE,
            "port {number} changes its type before CLOSE_PORT"
        );
        port.is_ethernet = ethernet;
        Ok(())
    }

    pub fn set_ethernet_link(
        &mut self,
        function: &mut Function,
        events: &mut Events,
        port: u8,
        up: bool,
    ) {
        let was_up = std::mem::replace(&mut self.card_port_mut(port).ethernet_up, up);
        if was_up != up && !function.is_dead() {
            let subtype = if up { PORT_ACTIVE } else { PORT_DOWN };
            let data = PortEvent { port }.encode();
            events.raise(function, EventType::PORT_CHANGE, subtype, data);
        }
    }

    pub fn port(&self, number: u8) -> &Port {
        &self.ports[usize::from(number) - 1].link
    }

    pub fn port_mut(&mut self, number: u8) -> &mut Port {
        &mut self.ports[usize::from(number) - 1].link
    }

    /// Whether a port would have a link.
    pub fn wants_link(&self, function: &Function, number: u8) -> bool {
        let port = self.card_port(number);
        !function.is_dead() && port.enabled && !port.link.is_disabled()
    }

    pub fn set_link(&mut self, function: &mut Function, events: &mut Events, port: u8, up: bool) {
        let was_active = self.port(port).info.state == PortState::ACTIVE;
        self.port_mut(port).set_link(up);
        if was_active && !function.is_dead() {
            events.raise(
                function,
                EventType::PORT_CHANGE,
                PORT_DOWN,
                PortEvent { port }.encode(),
            );
        }
    }

    /// Sets a port's capability mask, and tells the subnet manager if that changes it.
    pub fn set_capabilities(&mut self, number: u8, mask: u32) {
        if std::mem::replace(&mut self.port_mut(number).info.capability_mask, mask) != mask {
            self.send_change_trap(number, false);
        }
    }

    /// Before mlx5, firmware cannot send a trap itself. It gives it to QP0 as if from LID 0, and the
    /// driver does.
    pub fn send_change_trap(&mut self, number: u8, description: bool) {
        let info = self.port(number).info;
        if info.state == PortState::ACTIVE && info.sm_lid != 0 {
            let mut notice = Notice {
                kind: 4,
                producer: 1,
                trap: LOCAL_CHANGE_TRAP,
                issuer_lid: info.lid,
                ..Default::default()
            };
            notice.details[2..4].copy_from_slice(&info.lid.to_be_bytes());
            notice.details[5] = description.into();
            notice.details[6..10].copy_from_slice(&info.capability_mask.to_be_bytes());
            notice.details[11] = description.into();
            self.traps += 1;
            let trap = agent::trap(notice, info.mkey, self.traps);
            let (slid, dlid) = if self.sends_traps {
                (info.lid, info.sm_lid)
            } else {
                (0, info.lid)
            };
            let packet = Packet::management(0, slid, dlid, &trap.encode());
            if self.sends_traps && !self.port(number).has_lid(dlid) {
                self.output.push((number, packet));
            } else {
                self.looped.push_back((number, packet));
            }
        }
    }

    /// The reply to an SMP that came in by port `via`, unless it is dropped.
    pub fn answer_smp(
        &mut self,
        function: &mut Function,
        events: &mut Events,
        via: u8,
        request: &Smp,
        check_key: bool,
    ) -> Option<Smp> {
        agent::answer(
            self,
            |node| &mut node.port_mut(via).info,
            request,
            check_key,
            |node, attribute, set| {
                node.attribute(
                    function,
                    events,
                    via,
                    attribute,
                    request.header.modifier,
                    set,
                )
            },
        )
    }

    fn attribute(
        &mut self,
        function: &mut Function,
        events: &mut Events,
        via: u8,
        attribute: SubnetAttribute,
        modifier: u32,
        set: Option<&Data>,
    ) -> Result<Data, MadStatus> {
        let (number, index) = match attribute {
            SubnetAttribute::NODE_DESCRIPTION if set.is_none() => return Ok(self.description),
            SubnetAttribute::NODE_INFO if set.is_none() => {
                return Ok(self.node_info(&function.profile, via).encode())
            }
            _ => agent::adapter_target(attribute, modifier, via, function.profile.ports())?,
        };
        let port = self.port_mut(number);
        let before = port.attribute(attribute, index, via, None)?;
        if set.is_none() {
            return Ok(before);
        }
        let after = port.attribute(attribute, index, via, set)?;
        self.report_change(
            function,
            events,
            number,
            attribute,
            index as u32,
            [&before, &after],
        );
        Ok(after)
    }

    fn node_info(&self, profile: &Profile, via: u8) -> NodeInfo {
        NodeInfo {
            num_ports: profile.ports(),
            system_image_guid: self.system_image_guid,
            node_guid: self.guid,
            port_guid: self.port(via).guid(0),
            partition_cap: self.port(via).pkey_count() as u16,
            local_port: via,
            ..profile.node_info
        }
    }

    /// Sends the events for what the subnet manager has set.
    fn report_change(
        &mut self,
        function: &mut Function,
        events: &mut Events,
        port: u8,
        attribute: SubnetAttribute,
        block: u32,
        [before, after]: [&Data; 2],
    ) {
        if function.profile.family == Family::Mlx5 {
            for change in mlx5_changes(attribute, before, after) {
                events.raise(
                    function,
                    EventType::PORT_CHANGE,
                    change.0,
                    PortEvent { port }.encode(),
                );
            }
            return;
        }
        // One bit for each entry of `size` bytes that differs.
        let differences = |size: usize| {
            let pairs = before.chunks(size).zip(after.chunks(size)).enumerate();
            pairs.fold(0u32, |bits, (i, (old, new))| {
                bits | (u32::from(old != new) << i)
            })
        };
        let (subtype, data) = match attribute {
            SubnetAttribute::PORT_INFO => {
                let (old, new) = (PortInfo::decode(before), PortInfo::decode(after));
                if old.state != new.state && new.state == PortState::ACTIVE {
                    events.raise(
                        function,
                        EventType::PORT_CHANGE,
                        PORT_ACTIVE,
                        PortEvent { port }.encode(),
                    );
                }
                let unchanged = PortInfoEvent {
                    port,
                    sm_lid: new.sm_lid,
                    lid: new.lid,
                    sm_sl: new.sm_sl,
                    gid_prefix: new.gid_prefix,
                    ..Default::default()
                };
                let event = PortInfoEvent {
                    sm_sl_changed: old.sm_sl != new.sm_sl,
                    client_reregister: new.client_reregister,
                    lid_changed: old.lid != new.lid,
                    gid_prefix_changed: old.gid_prefix != new.gid_prefix,
                    sm_lid_changed: old.sm_lid != new.sm_lid,
                    ..unchanged
                };
                if event == unchanged {
                    return;
                }
                (PortManagement::PORT_INFO, event.encode())
            }
            _ if before == after => return,
            SubnetAttribute::PKEY_TABLE => (
                PortManagement::PKEY_TABLE,
                TableEvent {
                    port,
                    block,
                    changed: differences(2),
                }
                .encode(),
            ),
            SubnetAttribute::GUID_INFO => {
                let changed = differences(8) << (8 * (block % 4));
                (
                    PortManagement::GUID_INFO,
                    TableEvent {
                        port,
                        block: block / 4,
                        changed,
                    }
                    .encode(),
                )
            }
            SubnetAttribute::SL_TO_VL if function.profile.dev_cap.sl_to_vl_event => (
                PortManagement::SL_TO_VL,
                SlToVlEvent {
                    port,
                    table: self.port(port).sl_to_vl,
                }
                .encode(),
            ),
            _ => return,
        };
        if function.profile.dev_cap.flags & cap::PORT_MANAGEMENT_EVENT != 0 {
            events.raise(function, EventType::PORT_MANAGEMENT, subtype.0, data);
        }
    }

    /// Sends a packet out of a port, or back into the card if it is for that port.
    pub fn transmit(&mut self, function: &mut Function, number: u8, mut packet: Packet) {
        if port_number(&function.profile, number.into()).is_err() {
            return;
        }
        packet.seal();
        if self.card_port(number).is_ethernet {
            return self.transmit_roce(function, number, &packet);
        }
        function.monitor.stats.packets.sent += 1;
        let port = self.port_mut(number);
        let smp = packet.is_smp() && packet.bth.qpn == 0;
        if smp && port.has_lid(packet.lrh.dlid) {
            return self.looped.push_back((number, packet));
        }
        let passes = if smp {
            port.is_up()
        } else {
            port.info.state == PortState::ACTIVE && packet.lrh.vl != MANAGEMENT_VL
        };
        if !passes {
            port.counters.transmit_discards += 1;
        } else if port.has_lid(packet.lrh.dlid) {
            self.looped.push_back((number, packet));
        } else {
            port.counters.sent(&packet);
            if packet.is_multicast() {
                self.looped.push_back((number, packet.clone()));
            }
            self.output.push((number, packet));
        }
    }
}
