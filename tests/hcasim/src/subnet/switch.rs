// SPDX-License-Identifier: GPL-2.0

//! A managed switch: its forwarding tables, and its management agents.

use super::{Effects, PKEYS};
use crate::{
    agent::{self, block, vl_of, Data, Performance, Port},
    packet::{Packet, FIRST_MULTICAST_LID, MANAGEMENT_VL},
    topology::Node,
};
use prm::{
    mad::{
        Class, MadHeader, MadStatus, NodeInfo, Notice, PortState, Smp, SubnetAttribute, SwitchInfo,
        EXTENDED_SPEEDS, MAD_SIZE, PERMISSIVE_LID,
    },
    Layout,
};
use rustc_hash::FxHashMap;

const MULTICAST_LIDS: usize = 1024;
const NO_PORT: u8 = 0xff;
const LINK_CHANGE_TRAP: u16 = 128;
/// It sends traps, maps SLs to VLs and has a system image GUID.
const CAPABILITIES: u32 = (1 << 3) | (1 << 6) | (1 << 11);
const ENFORCE_INBOUND: u8 = 8;
const ENFORCE_OUTBOUND: u8 = 4;

pub struct Switch {
    /// Port 0 is the switch's own.
    pub ports: Vec<Port>,
    node: NodeInfo,
    description: Data,
    info: SwitchInfo,
    /// The tables reach only as far as they have been written.
    linear: Vec<u8>,
    /// For each group of 16 ports, a big-endian mask for each multicast LID.
    multicast: Vec<Vec<u8>>,
    /// By input port and output port.
    sl_to_vl: FxHashMap<[u8; 2], [u8; 8]>,
    traps: u64,
}

/// Reads or writes one block of a table of up to `size` bytes, which are `blank` until written.
fn sparse_block(
    table: &mut Vec<u8>,
    (size, blank): (usize, u8),
    index: usize,
    set: Option<&Data>,
) -> Result<Data, MadStatus> {
    let end = (index + 1) * size_of::<Data>();
    match set {
        _ if end > size => return Err(MadStatus::BAD_VALUE),
        None if end > table.len() => return Ok([blank; size_of::<Data>()]),
        _ => table.resize(table.len().max(end), blank),
    }
    block(table, index, set)
}

impl Switch {
    pub fn new(node: &Node, mut ports: Vec<Port>) -> Self {
        let extended = ports
            .iter()
            .any(|port| port.info.link_speed_ext_supported != 0);
        ports[0].set_link(true);
        ports[0].info.state = PortState::ACTIVE;
        ports[0].info.capability_mask = CAPABILITIES | if extended { EXTENDED_SPEEDS } else { 0 };
        Self {
            node: NodeInfo {
                port_guid: ports[0].guid(0),
                ..super::node_info(node)
            },
            description: agent::description(&node.description),
            info: SwitchInfo {
                linear_cap: FIRST_MULTICAST_LID,
                multicast_cap: MULTICAST_LIDS as u16,
                partition_cap: PKEYS as u16,
                enhanced_port0: node.enhanced_port0,
                ..Default::default()
            },
            linear: Vec::new(),
            multicast: vec![Vec::new(); ports.len().div_ceil(16)],
            sl_to_vl: FxHashMap::default(),
            traps: 0,
            ports,
        }
    }

    pub fn table_bytes(&self) -> usize {
        self.linear.len() + self.multicast.iter().map(Vec::len).sum::<usize>()
    }

    /// Counts a packet that came by `port` and is in a loop.
    pub fn drop_looping(&mut self, port: u8, packet: &Packet) {
        let counters = &mut self.ports[usize::from(port)].counters;
        counters.received(packet);
        counters.relay_errors += 1;
    }

    /// Brings a link up or down, and tells the subnet manager.
    pub fn set_link(&mut self, port: u8, up: bool, out: &mut Effects) {
        self.ports[usize::from(port)].set_link(up);
        self.info.port_state_change = true;
        let own = self.ports[0].info;
        if own.sm_lid != 0 {
            let mut notice = Notice {
                kind: 1,
                producer: 2,
                trap: LINK_CHANGE_TRAP,
                issuer_lid: own.lid,
                ..Default::default()
            };
            notice.details[..2].copy_from_slice(&own.lid.to_be_bytes());
            self.traps += 1;
            let trap = agent::trap(notice, own.mkey, self.traps);
            self.forward(
                0,
                Packet::management(0, own.lid, own.sm_lid, &trap.encode()),
                out,
            );
        }
    }

    /// Takes a packet from the link on `port`.
    pub fn receive(&mut self, port: u8, packet: Packet, out: &mut Effects) {
        let input = &mut self.ports[usize::from(port)];
        input.counters.received(&packet);
        if packet.is_smp() && packet.lrh.dlid == PERMISSIVE_LID {
            self.consume(port, packet, out);
        } else if packet.is_smp() {
            self.forward(port, packet, out);
        } else if filters(input, ENFORCE_INBOUND, &packet) {
            input.counters.receive_constraint_errors += 1;
        } else if input.info.state >= PortState::ARMED {
            self.forward(port, packet, out);
        }
    }

    /// Sends a packet where the tables say.
    fn forward(&mut self, from: u8, packet: Packet, out: &mut Effects) {
        let dlid = packet.lrh.dlid;
        if packet.is_multicast() {
            let at = 2 * usize::from(dlid - FIRST_MULTICAST_LID);
            for to in (1..self.ports.len()).filter(|&to| to != usize::from(from)) {
                let mask = self.multicast[to / 16]
                    .get(at..)
                    .and_then(|rest| rest.first_chunk());
                if mask.is_some_and(|mask| (u16::from_be_bytes(*mask) >> (to % 16)) & 1 != 0) {
                    self.transmit(from, to as u8, packet.clone(), out);
                }
            }
            return;
        }
        match self
            .linear
            .get(usize::from(dlid))
            .filter(|_| dlid <= self.info.linear_top)
        {
            Some(0) if from != 0 => self.consume(from, packet, out),
            Some(&to) if to != from && usize::from(to) < self.ports.len() => {
                self.transmit(from, to, packet, out)
            }
            _ => self.ports[usize::from(from)].counters.relay_errors += 1,
        }
    }

    fn transmit(&mut self, from: u8, to: u8, mut packet: Packet, out: &mut Effects) {
        let Some(port) = self.ports.get_mut(usize::from(to)).filter(|_| to != 0) else {
            return;
        };
        let passes = if packet.is_smp() {
            port.is_up()
        } else {
            let table = self.sl_to_vl.get(&[from, to]);
            packet.lrh.vl = table.map_or(0, |table| vl_of(table, packet.lrh.sl));
            port.info.state == PortState::ACTIVE
                && packet.lrh.vl != MANAGEMENT_VL
                && packet.payload.len() <= 128 << port.info.neighbor_mtu
                && !filters(port, ENFORCE_OUTBOUND, &packet)
        };
        if passes {
            port.counters.sent(&packet);
            out.packets.push((to, packet, from == 0));
        } else {
            port.counters.transmit_discards += 1;
        }
    }

    /// Takes a packet that is addressed to the switch itself.
    fn consume(&mut self, from: u8, packet: Packet, out: &mut Effects) {
        if packet.payload.len() != MAD_SIZE {
            return;
        }
        let reply = match (packet.bth.qpn, MadHeader::decode(&packet.payload).class) {
            (0, Class::SUBNET_DIRECTED) => return self.route_directed(from, &packet, out),
            (0, Class::SUBNET) => self
                .answer(from, &Smp::decode(&packet.payload), out)
                .map(|smp| smp.encode()),
            (1, Class::PERFORMANCE) => Performance::PLAIN.answer(&packet.payload, |port| {
                Some(&mut self.ports.get_mut(usize::from(port))?.counters)
            }),
            _ => None,
        };
        if let Some(mad) = reply {
            let mut reply = Packet::management(
                packet.bth.qpn,
                self.ports[0].info.lid,
                packet.lrh.slid,
                &mad,
            );
            reply.bth.qpn = packet.deth.source_qpn;
            reply.lrh.sl = packet.lrh.sl;
            self.forward(0, reply, out);
        }
    }

    /// Moves a directed-route SMP one hop on, or answers it if this is its last.
    fn route_directed(&mut self, from: u8, packet: &Packet, out: &mut Effects) {
        let mut smp = Smp::decode(&packet.payload);
        let (hop, hops) = (
            usize::from(smp.header.hop_pointer),
            usize::from(smp.header.hop_count),
        );
        if hops >= smp.initial_path.len() || hop > hops {
            return;
        }
        if smp.header.returning {
            smp.header.hop_pointer = smp.header.hop_pointer.saturating_sub(1);
        } else {
            if hop > 0 {
                smp.return_path[hop] = from;
            }
            if hop < hops {
                smp.header.hop_pointer += 1;
            } else {
                let Some(reply) = self.answer(from, &smp, out) else {
                    return;
                };
                smp = reply;
                smp.header.returning = true;
            }
        }
        let hop = usize::from(smp.header.hop_pointer);
        if hop == 0 {
            // The route began here, and the rest of the way back is by LID.
            let lid = self.ports[0].info.lid;
            return self.forward(
                0,
                Packet::management(0, lid, smp.dr_slid, &smp.encode()),
                out,
            );
        }
        let to = if smp.header.returning {
            smp.return_path[hop]
        } else {
            smp.initial_path[hop]
        };
        self.transmit(
            0,
            to,
            Packet::management(0, PERMISSIVE_LID, PERMISSIVE_LID, &smp.encode()),
            out,
        );
    }

    fn answer(&mut self, via: u8, request: &Smp, out: &mut Effects) -> Option<Smp> {
        let reply = agent::answer(
            self,
            |switch| &mut switch.ports[0].info,
            request,
            true,
            |switch, attribute, set| switch.attribute(attribute, request.header.modifier, via, set),
        );
        // Only PortInfo asks for this, and its modifier ends with the port.
        let number = request.header.modifier as u8;
        let port = self.ports.get(usize::from(number));
        out.retrain
            .extend(port.filter(|port| port.retrain).map(|_| number));
        reply
    }

    fn attribute(
        &mut self,
        attribute: SubnetAttribute,
        modifier: u32,
        via: u8,
        set: Option<&Data>,
    ) -> Result<Data, MadStatus> {
        let (high, low) = ((modifier >> 16) as usize, (modifier & 0xffff) as usize);
        let (port, index) = match attribute {
            SubnetAttribute::NODE_DESCRIPTION if set.is_none() => return Ok(self.description),
            SubnetAttribute::NODE_INFO if set.is_none() => {
                return Ok(NodeInfo {
                    local_port: via,
                    ..self.node
                }
                .encode())
            }
            SubnetAttribute::SWITCH_INFO => {
                if let Some(new) = set.map(|data| SwitchInfo::decode(data)) {
                    self.info.linear_top = new.linear_top;
                    self.info.life_time = new.life_time;
                    self.info.port_state_change &= !new.port_state_change;
                }
                return Ok(self.info.encode());
            }
            SubnetAttribute::LINEAR_FORWARDING => {
                let shape = (FIRST_MULTICAST_LID.into(), NO_PORT);
                return sparse_block(&mut self.linear, shape, modifier as usize, set);
            }
            SubnetAttribute::MULTICAST_FORWARDING => {
                let masks = self
                    .multicast
                    .get_mut(high >> 12)
                    .ok_or(MadStatus::BAD_VALUE)?;
                return sparse_block(masks, (2 * MULTICAST_LIDS, 0), low & 0x1ff, set);
            }
            SubnetAttribute::SL_TO_VL => {
                let pair = (low as u16).to_be_bytes();
                if pair.iter().any(|&port| port > self.node.num_ports) {
                    return Err(MadStatus::BAD_VALUE);
                }
                return block(self.sl_to_vl.entry(pair).or_default(), 0, set);
            }
            SubnetAttribute::PKEY_TABLE => (high, low),
            SubnetAttribute::VL_ARBITRATION => (low, high),
            SubnetAttribute::GUID_INFO => (0, low),
            _ => (low & 0xff, 0),
        };
        self.ports
            .get_mut(port)
            .ok_or(MadStatus::BAD_VALUE)?
            .attribute(attribute, index, via, set)
    }
}

/// Whether a port that enforces partitions in `direction` stops `packet`.
fn filters(port: &Port, direction: u8, packet: &Packet) -> bool {
    // A switch looks at the partition alone, not at the membership.
    port.info.enforcement & direction != 0
        && !(0..port.pkey_count()).any(|index| port.admits(index, packet.bth.pkey | 0x8000))
}
