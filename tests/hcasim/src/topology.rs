// SPDX-License-Identifier: GPL-2.0

//! The plan of a subnet: its nodes, the links between them, and the names by which users mean them.
//!
//! [`read`] and [`mod@write`] have `ibnetdiscover`'s format, [`shapes`] makes regular topologies, and
//! [`places`] puts cards in one.

mod places;
mod rate;
mod read;
mod shapes;
mod write;

pub use rate::{Rate, Speed, Width};
pub use shapes::{FatTree, Torus};

use crate::packet::FIRST_MULTICAST_LID;
use anyhow::{bail, Result};

/// The unicast LIDs of a subnet. Each switch needs one, and so does each cabled port of a host.
pub const MAX_LIDS: usize = FIRST_MULTICAST_LID as usize - 1;
/// The most ports of one node. A forwarding table has 255 for no port.
pub const MAX_NODE_PORTS: u8 = 254;
/// The most ports of all nodes together, which bounds the model's memory.
pub const MAX_PORTS: usize = 1 << 20;

const MELLANOX: u32 = 0x0002c9;
/// A SwitchX, which management tools know to ask about FDR10.
const SWITCHX: u16 = 0xc738;
const CONNECTX3: u16 = 0x1003;

/// A node's type, with its code in NodeInfo.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Host = 1,
    Switch = 2,
    Router = 3,
}

/// One port of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct End {
    pub node: usize,
    pub port: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    pub ends: [End; 2],
    /// The most that it can do, if that is known.
    pub rate: Option<Rate>,
}

impl Link {
    /// The end that is not `near`.
    pub fn far(&self, near: End) -> End {
        self.ends[usize::from(self.ends[0] == near)]
    }
}

/// A port of a [`Node`]. Of a switch's, only port 0 has a GUID and a LID.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodePort {
    pub guid: u64,
    /// The LID that it starts with, or 0.
    pub lid: u16,
    pub link: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub kind: Kind,
    pub guid: u64,
    pub system_image_guid: u64,
    pub vendor_id: u32,
    pub device_id: u16,
    pub description: String,
    pub enhanced_port0: bool,
    /// By number. A host's port 0 is not used.
    pub ports: Vec<NodePort>,
}

impl Node {
    /// A Mellanox node without links, whose other GUIDs follow from `guid` as on those.
    pub fn new(kind: Kind, guid: u64, description: String, ports: u8) -> Self {
        let is_switch = kind == Kind::Switch;
        let port = |number: u8| NodePort {
            guid: match is_switch == (number == 0) {
                true => guid.wrapping_add(number.into()),
                false => 0,
            },
            ..Default::default()
        };
        Self {
            kind,
            guid,
            system_image_guid: guid,
            vendor_id: MELLANOX,
            device_id: if is_switch { SWITCHX } else { CONNECTX3 },
            description,
            enhanced_port0: false,
            ports: (0..=ports).map(port).collect(),
        }
    }

    pub fn port_count(&self) -> u8 {
        (self.ports.len() - 1) as u8
    }

    /// The ports that have a link, each with its number.
    pub fn links(&self) -> impl Iterator<Item = (u8, usize)> + '_ {
        (0..=u8::MAX)
            .zip(&self.ports)
            .filter_map(|(number, port)| Some((number, port.link?)))
    }

    /// The port that has the GUID and the LID by which port `number` is reached.
    pub fn address(&self, number: u8) -> &NodePort {
        match self.kind {
            Kind::Switch => &self.ports[0],
            _ => &self.ports[usize::from(number)],
        }
    }

    /// The host name in the description: `node7` of `node7 HCA-1`, and `leaf2` of a managed
    /// switch's `MF0;leaf2:SX6036/U1`.
    fn host_name(&self) -> &str {
        let managed = self.description.split_once(';');
        match managed.and_then(|(_, rest)| rest.split_once(':')) {
            Some((name, _)) => name,
            None => self.description.split(' ').next().unwrap_or_default(),
        }
    }

    fn has_guid(&self, guid: u64) -> bool {
        guid != 0 && (self.guid == guid || self.ports.iter().any(|port| port.guid == guid))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topology {
    pub nodes: Vec<Node>,
    pub links: Vec<Link>,
}

/// A GUID in hexadecimal, as the tools print one: bare, after `0x`, or in an id such as `S-0002c9…`.
fn parse_guid(text: &str) -> Option<u64> {
    let mut prefixes = ["0x", "0X", "S-", "H-", "R-"].into_iter();
    let digits = prefixes.find_map(|prefix| text.strip_prefix(prefix));
    u64::from_str_radix(digits.unwrap_or(text), 16).ok()
}

impl Topology {
    fn add(&mut self, node: Node) -> usize {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn connect(&mut self, ends: [End; 2], rate: Option<Rate>) {
        for End { node, port } in ends {
            self.nodes[node].ports[usize::from(port)].link = Some(self.links.len());
        }
        self.links.push(Link { ends, rate });
    }

    pub fn link_at(&self, end: End) -> Option<usize> {
        self.nodes[end.node].ports.get(usize::from(end.port))?.link
    }

    pub fn count(&self, kind: Kind) -> usize {
        self.nodes.iter().filter(|node| node.kind == kind).count()
    }

    /// How many LIDs a subnet manager must give out.
    pub fn lids(&self) -> usize {
        let of_node = |node: &Node| match node.kind {
            Kind::Switch => 1,
            _ => node.links().count(),
        };
        self.nodes.iter().map(of_node).sum()
    }

    /// A port, as messages and captures name it.
    pub fn name_of(&self, end: End) -> String {
        format!("{}[{}]", self.nodes[end.node].description, end.port)
    }

    /// The one node with `name` as its description, its host name, or one of its GUIDs.
    pub fn find(&self, name: &str) -> Result<usize> {
        const SHOWN: usize = 3;
        let guid = parse_guid(name);
        let ways: [&dyn Fn(&Node) -> bool; 3] = [
            &|node| node.description == name,
            &|node| node.host_name() == name,
            &|node| guid.is_some_and(|guid| node.has_guid(guid)),
        ];
        let list = |nodes: &[usize]| {
            let shown = nodes.iter().take(SHOWN).map(|&node| &self.nodes[node]);
            let shown = shown.map(|node| format!("{:#018x} \"{}\"", node.guid, node.description));
            Vec::from_iter(shown).join(", ") + if nodes.len() > SHOWN { ", ..." } else { "" }
        };
        let all = Vec::from_iter(0..self.nodes.len());
        for matches in ways {
            let found = Vec::from_iter((0..all.len()).filter(|&node| matches(&self.nodes[node])));
            match found[..] {
                [] => {}
                [node] => return Ok(node),
                _ => bail!(
                    "{} nodes are called '{name}'; give the GUID of one: {}",
                    found.len(),
                    list(&found)
                ),
            }
        }
        bail!(
            "no node has '{name}' as its description, host name or GUID; the nodes are {}",
            list(&all)
        )
    }
}
