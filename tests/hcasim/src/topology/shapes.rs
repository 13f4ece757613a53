// SPDX-License-Identifier: GPL-2.0

//! Makes fat trees and tori.

use super::{End, Kind, Node, Rate, Topology, MAX_LIDS, MAX_NODE_PORTS, MAX_PORTS};
use anyhow::{ensure, Context, Result};

const FIRST_HOST_GUID: u64 = 0x0002_c903_0010_0000;
const FIRST_SWITCH_GUID: u64 = 0x0002_c903_0020_0000;
/// The most hosts that two levels of 36-port switches carry.
const TWO_LEVEL_HOSTS: u32 = 648;

/// A fat tree in which each switch has as many links up as it can have down.
#[derive(Clone, Debug, clap::Args)]
pub struct FatTree {
    /// How many hosts
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub hosts: u32,
    /// Leaves and spines, or cores too [default: 2 up to 648 hosts, then 3]
    #[arg(long, value_name = "2|3", value_parser = clap::value_parser!(u32).range(2..=3))]
    pub levels: Option<u32>,
    /// The ports of each switch, an even number [default: the fewest that will do]
    #[arg(long, value_name = "N")]
    pub ports: Option<u8>,
    /// The width and speed of each link
    #[arg(long, default_value = "4xQDR")]
    pub rate: Rate,
}

/// A grid of switches whose rows close into rings.
#[derive(Clone, Debug, clap::Args)]
pub struct Torus {
    /// The switches along each axis, such as 8x8 or 4x4x4
    pub size: String,
    /// The hosts on each switch
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    pub hosts_per_switch: u8,
    /// The width and speed of each link
    #[arg(long, default_value = "4xQDR")]
    pub rate: Rate,
}

struct Builder {
    topology: Topology,
    switch_ports: u8,
    rate: Rate,
}

impl Builder {
    /// Refuses what is too large before anything is made.
    fn new(switches: usize, switch_ports: u8, hosts: usize, rate: Rate) -> Result<Self> {
        ensure!(
            switches.saturating_add(hosts) <= MAX_LIDS,
            "{hosts} hosts and {switches} switches need more than a subnet's {MAX_LIDS} LIDs"
        );
        ensure!(
            switches * usize::from(switch_ports) + hosts <= MAX_PORTS,
            "the nodes would have more than {MAX_PORTS} ports"
        );
        Ok(Self {
            topology: Topology::default(),
            switch_ports,
            rate,
        })
    }

    /// Adds a switch for each of `names`, and gives the index of the first.
    fn add_switches(&mut self, names: impl Iterator<Item = String>) -> usize {
        let first = self.topology.nodes.len();
        for (index, name) in (first..).zip(names) {
            let guid = FIRST_SWITCH_GUID + 0x10 * index as u64;
            let switch = Node::new(Kind::Switch, guid, name, self.switch_ports);
            self.topology.add(switch);
        }
        first
    }

    /// Joins two nodes, each by a port that is counted from 0.
    fn connect(&mut self, ends: [(usize, usize); 2]) {
        let ends = ends.map(|(node, port)| End {
            node,
            port: port as u8 + 1,
        });
        self.topology.connect(ends, Some(self.rate));
    }

    /// Fills the first ports of the first switches with hosts.
    fn finish(mut self, hosts: usize, per_switch: usize) -> Topology {
        for index in 0..hosts {
            let guid = FIRST_HOST_GUID + 0x10 * index as u64;
            let host = Node::new(Kind::Host, guid, format!("host{index}"), 1);
            let host = self.topology.add(host);
            self.connect([(index / per_switch, index % per_switch), (host, 0)]);
        }
        self.topology
    }
}

impl FatTree {
    pub fn build(&self) -> Result<Topology> {
        let hosts = self.hosts as usize;
        ensure!(
            hosts <= MAX_LIDS,
            "{hosts} hosts need more than a subnet's {MAX_LIDS} LIDs"
        );
        let levels = self
            .levels
            .unwrap_or(2 + u32::from(self.hosts > TWO_LEVEL_HOSTS));
        let capacity = |ports: u8| 2 * usize::from(ports / 2).pow(levels);
        let mut choices = (4..=MAX_NODE_PORTS).step_by(2);
        let ports = self
            .ports
            .or(choices.find(|&ports| capacity(ports) >= hosts));
        let ports = ports.unwrap_or(MAX_NODE_PORTS);
        ensure!(
            ports % 2 == 0 && ports >= 2,
            "a switch must have an even number of ports, from 2 to {MAX_NODE_PORTS}"
        );
        ensure!(
            hosts <= capacity(ports),
            "{levels} levels of switches with {ports} ports carry at most {} hosts",
            capacity(ports)
        );

        // In a pod each leaf has a link to each spine. With two levels there is one pod.
        let half = usize::from(ports / 2);
        let leaves = hosts.div_ceil(half);
        let (pod_leaves, cores) = match levels {
            2 => (leaves, 0),
            _ => (half, half * half),
        };
        let spines = leaves.div_ceil(pod_leaves) * half;
        let mut builder = Builder::new(leaves + spines + cores, ports, hosts, self.rate)?;
        let [_, first_spine, first_core] = [("leaf", leaves), ("spine", spines), ("core", cores)]
            .map(|(name, count)| builder.add_switches((0..count).map(|n| format!("{name}{n}"))));
        for up in 0..half {
            for leaf in 0..leaves {
                let spine = first_spine + leaf / pod_leaves * half + up;
                builder.connect([(leaf, half + up), (spine, leaf % pod_leaves)]);
            }
            for spine in (0..spines).filter(|_| cores > 0) {
                let core = first_core + spine % half * half + up;
                builder.connect([(first_spine + spine, half + up), (core, spine / half)]);
            }
        }
        Ok(builder.finish(hosts, half))
    }
}

impl Torus {
    pub fn build(&self) -> Result<Topology> {
        let axis = |text: &str| text.parse().ok().filter(|&length: &usize| length >= 2);
        let axes: Option<Vec<_>> = self.size.split(['x', 'X']).map(axis).collect();
        let axes = axes.context("give at least 2 switches along each axis, as in 4x4x4")?;
        let switches = axes.iter().fold(1, |all, &n| usize::saturating_mul(all, n));
        ensure!(
            switches <= MAX_LIDS,
            "the switches alone need more than a subnet's {MAX_LIDS} LIDs"
        );
        let per_switch = usize::from(self.hosts_per_switch);
        let ports = per_switch + 2 * axes.len();
        ensure!(
            ports <= MAX_NODE_PORTS.into(),
            "a switch would need {ports} ports, and has at most {MAX_NODE_PORTS}"
        );
        let hosts = switches * per_switch;
        let mut builder = Builder::new(switches, ports as u8, hosts, self.rate)?;

        // The last axis counts fastest.
        let stride = |axis: usize| axes[axis + 1..].iter().product::<usize>();
        let position = |switch: usize, axis: usize| switch / stride(axis) % axes[axis];
        builder.add_switches((0..switches).map(|switch| {
            let positions = (0..axes.len()).map(|axis| position(switch, axis).to_string());
            format!("switch{}", Vec::from_iter(positions).join("-"))
        }));
        for switch in 0..switches {
            for (axis, &length) in axes.iter().enumerate() {
                let (here, port) = (position(switch, axis), per_switch + 2 * axis);
                let next = switch - here * stride(axis) + (here + 1) % length * stride(axis);
                builder.connect([(switch, port), (next, port + 1)]);
            }
        }
        Ok(builder.finish(hosts, per_switch))
    }
}
