// SPDX-License-Identifier: GPL-2.0

//! Prints a topology as `ibnetdiscover` does.

use super::{End, Kind, Node, Topology};
use std::fmt::{Display, Formatter, Result};

fn id(node: &Node) -> String {
    let letter = match node.kind {
        Kind::Switch => 'S',
        Kind::Host => 'H',
        Kind::Router => 'R',
    };
    format!("\"{letter}-{:016x}\"", node.guid)
}

fn write_node(f: &mut Formatter<'_>, node: &Node) -> Result {
    let (vendor, device) = (node.vendor_id, node.device_id);
    writeln!(f, "\nvendid={vendor:#x}\ndevid={device:#x}")?;
    if node.system_image_guid != 0 {
        writeln!(f, "sysimgguid={:#x}", node.system_image_guid)?;
    }
    let (guid, own) = (node.guid, node.ports[0]);
    match node.kind {
        Kind::Switch => write!(f, "switchguid={guid:#x}({:x})\nSwitch", own.guid)?,
        Kind::Host => write!(f, "caguid={guid:#x}\nCa")?,
        Kind::Router => write!(f, "rtguid={guid:#x}\nRt")?,
    }
    let (ports, description) = (node.port_count(), &node.description);
    write!(f, "\t{ports} {}\t\t# \"{description}\"", id(node))?;
    match (node.kind, node.enhanced_port0) {
        (Kind::Switch, true) => writeln!(f, " enhanced port 0 lid {} lmc 0", own.lid),
        (Kind::Switch, false) => writeln!(f, " base port 0 lid {} lmc 0", own.lid),
        _ => writeln!(f),
    }
}

impl Topology {
    fn write_port(&self, f: &mut Formatter<'_>, near: End, link: usize) -> Result {
        let link = &self.links[link];
        let far = link.far(near);
        let (node, peer) = (&self.nodes[near.node], &self.nodes[far.node]);
        let (own, theirs) = (node.address(near.port), peer.address(far.port));
        write!(f, "[{}]", near.port)?;
        if node.kind != Kind::Switch {
            write!(f, "({:x}) ", own.guid)?;
        }
        write!(f, "\t{}[{}]", id(peer), far.port)?;
        if peer.kind != Kind::Switch {
            write!(f, "({:x}) ", theirs.guid)?;
        }
        write!(f, "\t\t# ")?;
        if node.kind != Kind::Switch {
            write!(f, "lid {} lmc 0 ", own.lid)?;
        }
        write!(f, "\"{}\" lid {}", peer.description, theirs.lid)?;
        match link.rate {
            Some(rate) => writeln!(f, " {rate}"),
            None => writeln!(f),
        }
    }
}

impl Display for Topology {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let [switches, hosts, routers] =
            [Kind::Switch, Kind::Host, Kind::Router].map(|kind| self.count(kind));
        writeln!(
            f,
            "#\n# Topology file: {switches} switches, {hosts} hosts, {routers} routers, {} links, \
             {} LIDs\n#",
            self.links.len(),
            self.lids()
        )?;
        for (index, node) in self.nodes.iter().enumerate() {
            write_node(f, node)?;
            for (port, link) in node.links() {
                self.write_port(f, End { node: index, port }, link)?;
            }
        }
        Ok(())
    }
}
