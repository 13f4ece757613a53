// SPDX-License-Identifier: GPL-2.0

//! A small subnet manager that needs no guest. It measures the model, and drives its tests.
//!
//! It sits in the place of the first host, and learns the subnet from packets alone.

use super::{Cards, Placed, Subnet, PKEYS};
use crate::{
    agent::{Data, Port},
    packet::Packet,
    topology::{End, Kind, Rate, Speed, Topology, Width},
};
use anyhow::{ensure, Context, Result};
use prm::{
    mad::{
        Class, MadStatus, Method, NodeInfo, PerformanceAttribute, PortCounters, PortInfo,
        PortState, Smp, SubnetAttribute, SwitchInfo, PERMISSIVE_LID, PMA_DATA,
    },
    Layout,
};
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::{collections::VecDeque, mem, time::Instant};

pub(crate) const OWN_LID: u16 = 1;
const NO_PORT: u8 = 0xff;
/// A request takes a few microseconds, and a turn of another process far longer.
const INTERRUPTED_NS: u64 = 100_000;

/// The manager's own port.
pub(crate) struct Adapter {
    port: Port,
    pub inbox: Vec<Packet>,
}

impl Cards for Adapter {
    fn port(&mut self, _: usize, _: u8) -> &mut Port {
        &mut self.port
    }

    fn set_link(&mut self, _: usize, _: u8, up: bool) {
        self.port.set_link(up);
    }

    fn receive(&mut self, _: usize, _: u8, packet: Packet) {
        self.inbox.push(packet);
    }
}

/// A switch, or one port of a host.
pub(crate) struct Found {
    pub info: NodeInfo,
    /// The directed route to it.
    pub path: Vec<u8>,
    /// The ports that are up, each with what it leads to.
    pub peers: Vec<(u8, usize)>,
}

impl Found {
    pub fn is_switch(&self) -> bool {
        self.info.node_type == Kind::Switch as u8
    }
}

/// Requests, and the time that the model took to carry and to answer them.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Cost {
    pub requests: u64,
    pub nanoseconds: u64,
    /// Further requests, which took so long that the host must have run something else meanwhile.
    pub interrupted: u64,
}

pub(crate) struct Manager {
    pub subnet: Subnet,
    pub own: Adapter,
    end: End,
    /// In the order of their LIDs, from its own on.
    pub found: Vec<Found>,
    cost: Cost,
}

pub(crate) fn lid_of(index: usize) -> u16 {
    OWN_LID + index as u16
}

impl Manager {
    pub fn new(mut topology: Topology) -> Result<Self> {
        let node = (0..topology.nodes.len()).find(|&node| topology.is_cabled_host(node));
        let node = node.context("the topology has no host with a link")?;
        topology.fit(node, 1);
        let (width, speed) = (Width::X12, Speed::Ndr);
        let (info, mlnx) = Rate { width, speed }.port_info();
        let info = PortInfo {
            mtu_cap: 5,
            vl_cap: 4,
            ..info
        };
        let mut own = Adapter {
            port: Port::new(info, mlnx, topology.nodes[node].ports[1].guid, 1, PKEYS),
            inbox: Vec::new(),
        };
        let card = 0;
        let placed = FxHashMap::from_iter([(node, Placed { card, info, mlnx })]);
        let mut subnet = Subnet::new(topology, placed, &mut own, 0, Instant::now());
        let end = End { node, port: 1 };
        subnet.set_willing(end, true, &mut own);
        Ok(Self {
            subnet,
            own,
            end,
            found: Vec::new(),
            cost: Cost::default(),
        })
    }

    /// Sends a packet, and takes the last that has come.
    pub fn exchange(&mut self, packet: Packet) -> Option<Packet> {
        let start = Instant::now();
        self.subnet.send(self.end, packet, None, &mut self.own);
        self.subnet.run(&mut self.own);
        match start.elapsed().as_nanos() as u64 {
            INTERRUPTED_NS.. => self.cost.interrupted += 1,
            time => {
                self.cost.nanoseconds += time;
                self.cost.requests += 1;
            }
        }
        self.own.inbox.pop()
    }

    /// Gets or sets an attribute by directed route.
    pub fn ask(
        &mut self,
        path: &[u8],
        attribute: SubnetAttribute,
        modifier: u32,
        set: Option<Data>,
    ) -> Result<Data> {
        let mut smp = Smp::get(attribute, modifier);
        let route = smp.initial_path.get_mut(1..=path.len());
        let route = route.context("a node is further than a directed route's 63 links")?;
        route.copy_from_slice(path);
        (smp.header.hop_pointer, smp.header.hop_count) = (1, path.len() as u8);
        (smp.dr_slid, smp.dr_dlid) = (PERMISSIVE_LID, PERMISSIVE_LID);
        smp.header.class = Class::SUBNET_DIRECTED;
        if let Some(data) = set {
            (smp.header.method, smp.data) = (Method::SET, data);
        }
        let request = Packet::management(0, PERMISSIVE_LID, PERMISSIVE_LID, &smp.encode());
        let reply = self.exchange(request);
        let reply = reply.with_context(|| format!("{attribute:?} by {path:?} has no answer"))?;
        let Smp { header, data, .. } = Smp::decode(&reply.payload);
        ensure!(
            (header.status, header.returning, header.hop_pointer) == (MadStatus::OK, true, 1),
            "{attribute:?} by {path:?} gave {header:?}"
        );
        Ok(data)
    }

    /// Reads a port's counters by LID, after clearing those in `clear`.
    pub fn counters(&mut self, lid: u16, port: u8, clear: u16) -> Option<PortCounters> {
        let mut smp = Smp::get(SubnetAttribute(PerformanceAttribute::PORT_COUNTERS.0), 0);
        smp.header.class = Class::PERFORMANCE;
        if clear != 0 {
            smp.header.method = Method::SET;
        }
        let request = PortCounters {
            port,
            select: clear,
            ..Default::default()
        };
        request.encode_into(&mut smp.data);
        let reply = self.exchange(Packet::management(1, OWN_LID, lid, &smp.encode()))?;
        Some(PortCounters::decode(&reply.payload[PMA_DATA..]))
    }

    fn discover(&mut self) -> Result<()> {
        let info = NodeInfo {
            port_guid: self.own.port.guid(0),
            ..super::node_info(&self.subnet.topology.nodes[self.end.node])
        };
        let mut by_guid = FxHashMap::from_iter([(info.port_guid, 0)]);
        let (path, peers) = Default::default();
        self.found = vec![Found { info, path, peers }];
        let mut waiting = VecDeque::from([0]);
        while let Some(index) = waiting.pop_front() {
            let from = self.found[index].path.clone();
            for port in 1..=self.found[index].info.num_ports {
                if from.len() == 1 && port == self.found[index].info.local_port {
                    // This leads back to the manager, which need not ask itself.
                    self.found[index].peers.push((port, 0));
                    continue;
                }
                if index != 0 {
                    let info = self.ask(&from, SubnetAttribute::PORT_INFO, port.into(), None)?;
                    if PortInfo::decode(&info).state == PortState::DOWN {
                        continue;
                    }
                }
                let (path, peers) = ([&from[..], &[port]].concat(), Vec::new());
                let info = self.ask(&path, SubnetAttribute::NODE_INFO, 0, None)?;
                let (info, new) = (NodeInfo::decode(&info), self.found.len());
                let peer = *by_guid.entry(info.port_guid).or_insert(new);
                if peer == new {
                    self.ask(&path, SubnetAttribute::NODE_DESCRIPTION, 0, None)?;
                    self.found.push(Found { info, path, peers });
                    waiting.extend(self.found[new].is_switch().then_some(new));
                }
                self.found[index].peers.push((port, peer));
            }
        }
        Ok(())
    }

    /// Gives out the LIDs, and makes each port Active.
    fn activate(&mut self) -> Result<()> {
        for index in 1..self.found.len() {
            let (found, lid) = (&self.found[index], lid_of(index));
            let ports = match found.is_switch() {
                true => Vec::from_iter(found.peers.iter().map(|&(port, _)| port).chain([0])),
                false => vec![found.info.local_port],
            };
            let path = found.path.clone();
            for port in ports.into_iter().map(u32::from) {
                let old = self.ask(&path, SubnetAttribute::PORT_INFO, port, None)?;
                let states: &[_] = match PortInfo::decode(&old).state {
                    PortState::INIT => &[PortState::ARMED, PortState::ACTIVE],
                    _ => &[PortState::NO_CHANGE],
                };
                for &state in states {
                    let new = PortInfo {
                        state,
                        lid,
                        sm_lid: OWN_LID,
                        ..Default::default()
                    };
                    self.ask(&path, SubnetAttribute::PORT_INFO, port, Some(new.encode()))?;
                }
            }
        }
        Ok(())
    }

    /// The table of each switch: shortest paths, spread over the ports by LID.
    fn tables(&self) -> FxHashMap<usize, Vec<u8>> {
        let switches = (0..self.found.len()).filter(|&index| self.found[index].is_switch());
        let size = usize::from(lid_of(self.found.len())).next_multiple_of(size_of::<Data>());
        let mut tables = FxHashMap::from_iter(switches.clone().map(|s| (s, vec![NO_PORT; size])));
        for target in switches {
            let hosts = self.found[target].peers.iter().copied();
            let hosts = hosts.filter(|&(_, peer)| !self.found[peer].is_switch());
            let local = Vec::from_iter(hosts.chain([(0, target)]));
            let mut distance = vec![u8::MAX; self.found.len()];
            distance[target] = 0;
            let mut waiting = VecDeque::from([target]);
            while let Some(switch) = waiting.pop_front() {
                let mut nearer = Vec::new();
                for &(port, peer) in &self.found[switch].peers {
                    if distance[peer] < distance[switch] {
                        nearer.push(port);
                    } else if distance[peer] == u8::MAX && self.found[peer].is_switch() {
                        distance[peer] = distance[switch] + 1;
                        waiting.push_back(peer);
                    }
                }
                let table = tables.entry(switch).or_default();
                for &(port, index) in &local {
                    let onward = index.checked_rem(nearer.len()).map(|turn| nearer[turn]);
                    table[usize::from(lid_of(index))] = onward.unwrap_or(port);
                }
            }
        }
        tables
    }

    /// Finds every node, and brings the subnet up.
    pub fn sweep(&mut self) -> Result<()> {
        self.discover()?;
        self.activate()?;
        let info = SwitchInfo {
            linear_top: lid_of(self.found.len() - 1),
            ..Default::default()
        };
        for (switch, table) in self.tables() {
            let path = self.found[switch].path.clone();
            self.ask(&path, SubnetAttribute::SWITCH_INFO, 0, Some(info.encode()))?;
            for (block, ports) in (0..).zip(table.chunks(size_of::<Data>())) {
                let ports = Some(ports.try_into()?);
                self.ask(&path, SubnetAttribute::LINEAR_FORWARDING, block, ports)?;
            }
        }
        Ok(())
    }
}

/// What a topology costs the model.
#[derive(Debug, Serialize)]
pub struct Measurement {
    pub lids: usize,
    /// A first sweep, by directed route.
    pub sweep: Cost,
    /// Queries of each node's counters in turn, by LID.
    pub routed: Cost,
    pub table_bytes: usize,
    /// The most memory that this process has had, the manager's included.
    pub peak_bytes: u64,
}

fn peak_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(peak.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// Brings `topology` up, and asks each node for its counters.
pub fn measure(topology: Topology) -> Result<Measurement> {
    const QUERIES: usize = 100_000;
    let mut manager = Manager::new(topology)?;
    manager.sweep()?;
    let (sweep, lids) = (mem::take(&mut manager.cost), manager.found.len());
    for index in (1..lids).cycle().take(QUERIES) {
        let (lid, port) = (lid_of(index), manager.found[index].info.local_port);
        let counters = manager.counters(lid, port, 0);
        counters.with_context(|| format!("LID {lid} does not answer"))?;
    }
    Ok(Measurement {
        lids,
        sweep,
        routed: manager.cost,
        table_bytes: manager.subnet.table_bytes(),
        peak_bytes: peak_bytes().context("/proc has no peak of memory")?,
    })
}
