// SPDX-License-Identifier: GPL-2.0

//! The managed switch that every port is cabled to.

use crate::{
    agent::{self, block, vl_of, Data, Performance, Port},
    packet::{Packet, FIRST_MULTICAST_LID, MANAGEMENT_VL},
};
use prm::{
    mad::{
        Class, MadHeader, MadStatus, MlnxPortInfo, NodeInfo, Notice, PortInfo, PortState, Smp,
        SubnetAttribute, SwitchInfo, EXTENDED_SPEEDS, MAD_SIZE, PERMISSIVE_LID,
    },
    Layout,
};

pub const MAX_PORTS: usize = 36;
/// The subnet manager reads every port, so a small fabric gets a small switch.
const MIN_PORTS: usize = 8;
const GUID: u64 = 0x0002_c903_00ff_0000;
const MULTICAST_LIDS: usize = 1024;
const PKEYS: usize = 32;
const NO_PORT: u8 = 0xff;
const LINK_CHANGE_TRAP: u16 = 128;
/// It sends traps, maps SLs to VLs and has a system image GUID.
const CAPABILITIES: u32 = (1 << 3) | (1 << 6) | (1 << 11);
const ENFORCE_INBOUND: u8 = 8;
const ENFORCE_OUTBOUND: u8 = 4;

pub struct Switch {
    /// Port 0 is the switch's own.
    pub ports: Vec<Port>,
    /// Packets on their way out, each with its port and whether the switch itself made it.
    pub output: Vec<(u8, Packet, bool)>,
    info: SwitchInfo,
    linear: Vec<u8>,
    /// For each group of 16 ports, a big-endian mask for each multicast LID.
    multicast: Vec<Vec<u8>>,
    /// By input port, then output port.
    sl_to_vl: Vec<Vec<[u8; 8]>>,
    traps: u64,
}

impl Switch {
    /// A switch whose first ports match `peers` in width and speed.
    pub fn new(peers: &[(PortInfo, MlnxPortInfo)]) -> Self {
        let count = peers.len().max(MIN_PORTS) + 1;
        let extended = peers
            .iter()
            .any(|(info, _)| info.link_speed_ext_supported != 0);
        let spare = PortInfo {
            link_speed_supported: 7,
            link_speed_active: 1,
            ..agent::port_info()
        };
        let mut ports = Vec::from_iter((0..count).map(|number: usize| {
            let peer = number.checked_sub(1).and_then(|index| peers.get(index));
            let (info, mlnx) = peer.copied().unwrap_or((spare, MlnxPortInfo::default()));
            let info = PortInfo {
                capability_mask: 0,
                mtu_cap: 5,
                vl_cap: 4,
                ..info
            };
            Port::new(info, mlnx, GUID, 1, PKEYS)
        }));
        ports[0].set_link(true);
        ports[0].info.state = PortState::ACTIVE;
        ports[0].info.capability_mask = CAPABILITIES | if extended { EXTENDED_SPEEDS } else { 0 };
        Self {
            ports,
            output: Vec::new(),
            info: SwitchInfo {
                linear_cap: FIRST_MULTICAST_LID,
                multicast_cap: MULTICAST_LIDS as u16,
                partition_cap: PKEYS as u16,
                ..Default::default()
            },
            linear: vec![NO_PORT; FIRST_MULTICAST_LID.into()],
            multicast: vec![vec![0; 2 * MULTICAST_LIDS]; count.div_ceil(16)],
            sl_to_vl: vec![vec![[0; 8]; count]; count],
            traps: 0,
        }
    }

    /// Brings a link up or down, and tells the subnet manager.
    pub fn set_link(&mut self, port: u8, up: bool) {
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
            );
        }
    }

    /// Takes a packet from the link on `port`.
    pub fn receive(&mut self, port: u8, packet: Packet) {
        let input = &mut self.ports[usize::from(port)];
        input.counters.received(&packet);
        if packet.is_smp() && packet.lrh.dlid == PERMISSIVE_LID {
            self.consume(port, packet);
        } else if packet.is_smp() {
            self.forward(port, packet);
        } else if filters(input, ENFORCE_INBOUND, &packet) {
            input.counters.receive_constraint_errors += 1;
        } else if input.info.state >= PortState::ARMED {
            self.forward(port, packet);
        }
    }

    /// Sends a packet where the tables say.
    fn forward(&mut self, from: u8, packet: Packet) {
        let dlid = packet.lrh.dlid;
        if packet.is_multicast() {
            let at = 2 * usize::from(dlid - FIRST_MULTICAST_LID);
            for to in (1..self.ports.len()).filter(|&to| to != usize::from(from)) {
                let mask = self.multicast[to / 16]
                    .get(at..)
                    .and_then(|rest| rest.first_chunk());
                if mask.is_some_and(|mask| (u16::from_be_bytes(*mask) >> (to % 16)) & 1 != 0) {
                    self.transmit(from, to as u8, packet.clone());
                }
            }
            return;
        }
        match self
            .linear
            .get(usize::from(dlid))
            .filter(|_| dlid <= self.info.linear_top)
        {
            Some(0) if from != 0 => self.consume(from, packet),
            Some(&to) if to != from && usize::from(to) < self.ports.len() => {
                self.transmit(from, to, packet)
            }
            _ => self.ports[usize::from(from)].counters.relay_errors += 1,
        }
    }

    fn transmit(&mut self, from: u8, to: u8, mut packet: Packet) {
        let Some(port) = self.ports.get_mut(usize::from(to)).filter(|_| to != 0) else {
            return;
        };
        let passes = if packet.is_smp() {
            port.is_up()
        } else {
            packet.lrh.vl = vl_of(
                &self.sl_to_vl[usize::from(from)][usize::from(to)],
                packet.lrh.sl,
            );
            port.info.state == PortState::ACTIVE
                && packet.lrh.vl != MANAGEMENT_VL
                && packet.payload.len() <= 128 << port.info.neighbor_mtu
                && !filters(port, ENFORCE_OUTBOUND, &packet)
        };
        if passes {
            port.counters.sent(&packet);
            self.output.push((to, packet, from == 0));
        } else {
            port.counters.transmit_discards += 1;
        }
    }

    /// Takes a packet that is addressed to the switch itself.
    fn consume(&mut self, from: u8, packet: Packet) {
        if packet.payload.len() != MAD_SIZE {
            return;
        }
        let reply = match (packet.bth.qpn, MadHeader::decode(&packet.payload).class) {
            (0, Class::SUBNET_DIRECTED) => return self.route_directed(from, &packet),
            (0, Class::SUBNET) => self
                .answer(from, &Smp::decode(&packet.payload))
                .map(|smp| smp.encode()),
            (1, Class::PERFORMANCE) => {
                let agent = Performance {
                    capability_mask: 1 << 9,
                    capability_mask2: 0,
                };
                agent.answer(&packet.payload, |port| {
                    Some(&mut self.ports.get_mut(usize::from(port))?.counters)
                })
            }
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
            self.forward(0, reply);
        }
    }

    /// Moves a directed-route SMP one hop on, or answers it if this is its last.
    fn route_directed(&mut self, from: u8, packet: &Packet) {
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
                let Some(reply) = self.answer(from, &smp) else {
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
            return self.forward(0, Packet::management(0, lid, smp.dr_slid, &smp.encode()));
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
        );
    }

    fn answer(&mut self, via: u8, request: &Smp) -> Option<Smp> {
        agent::answer(
            self,
            |switch| &mut switch.ports[0].info,
            request,
            true,
            |switch, attribute, set| switch.attribute(attribute, request.header.modifier, via, set),
        )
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
            SubnetAttribute::NODE_DESCRIPTION if set.is_none() => {
                return Ok(agent::description("hcasim switch"))
            }
            SubnetAttribute::NODE_INFO if set.is_none() => return Ok(self.node_info(via).encode()),
            SubnetAttribute::SWITCH_INFO => {
                if let Some(new) = set.map(|data| SwitchInfo::decode(data)) {
                    self.info.linear_top = new.linear_top;
                    self.info.life_time = new.life_time;
                    self.info.port_state_change &= !new.port_state_change;
                }
                return Ok(self.info.encode());
            }
            SubnetAttribute::LINEAR_FORWARDING => {
                return block(&mut self.linear, modifier as usize, set)
            }
            SubnetAttribute::MULTICAST_FORWARDING => {
                let masks = self
                    .multicast
                    .get_mut(high >> 12)
                    .ok_or(MadStatus::BAD_VALUE)?;
                return block(masks, low & 0x1ff, set);
            }
            SubnetAttribute::SL_TO_VL => {
                let table = self
                    .sl_to_vl
                    .get_mut(low >> 8)
                    .and_then(|row| row.get_mut(low & 0xff));
                return block(table.ok_or(MadStatus::BAD_VALUE)?, 0, set);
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

    fn node_info(&self, via: u8) -> NodeInfo {
        NodeInfo {
            node_type: 2,
            num_ports: (self.ports.len() - 1) as u8,
            system_image_guid: GUID,
            node_guid: GUID,
            port_guid: GUID,
            partition_cap: PKEYS as u16,
            // A SwitchX, which management tools know to ask about FDR10.
            device_id: 0xc738,
            local_port: via,
            ..agent::node_info()
        }
    }
}

/// Whether a port that enforces partitions in `direction` stops `packet`.
fn filters(port: &Port, direction: u8, packet: &Packet) -> bool {
    // A switch looks at the partition alone, not at the membership.
    port.info.enforcement & direction != 0
        && !(0..port.pkey_count()).any(|index| port.admits(index, packet.bth.pkey | 0x8000))
}
