// SPDX-License-Identifier: GPL-2.0

//! Puts cards in the places of a topology's hosts.

use super::{End, Kind, Node, NodePort, Topology};
use crate::profile::{Family, Profile};
use anyhow::{ensure, Context, Result};

/// The size of the switch that cards get when no topology is given. The subnet manager reads every
/// port, so a small fabric gets a small switch.
const SWITCH_PORTS: std::ops::RangeInclusive<usize> = 8..=36;
const SWITCH_GUID: u64 = 0x0002_c903_00ff_0000;

fn has_infiniband(profile: &Profile) -> bool {
    let mut ports = profile.query_port.iter().take(profile.ports().into());
    ports.any(|port| profile.family != Family::ConnectX || port.infiniband || !port.ethernet)
}

/// Gives a card the name and the addresses of `host`. What that lacks stays the card's own.
fn take_identity(profile: &mut Profile, host: &Node) {
    profile.description.clone_from(&host.description);
    (
        profile.node_info.node_guid,
        profile.mlx5.nic_vport.node_guid,
    ) = (host.guid, host.guid);
    if host.system_image_guid != 0 {
        profile.node_info.system_image_guid = host.system_image_guid;
        profile.mlx5.nic_vport.system_image_guid = 0;
    }
    for (address, port) in profile.port_addresses.iter_mut().zip(&host.ports[1..]) {
        *address = (port.guid, port.lid);
        if port.guid != 0 {
            profile.mlx5.nic_vport.port_guid = 0;
        }
    }
}

impl Topology {
    /// One switch with a host for each card that has ports. Gives each card's host too.
    pub(crate) fn one_switch(profiles: &[Profile]) -> Result<(Self, Vec<Option<usize>>)> {
        let count: usize = profiles.iter().map(|card| usize::from(card.ports())).sum();
        let (&least, &most) = (SWITCH_PORTS.start(), SWITCH_PORTS.end());
        ensure!(
            count <= most,
            "the cards have {count} ports, and the switch has {most}; give a --topology"
        );
        let (mut topology, ports) = (Self::default(), count.max(least) as u8);
        let description = "hcasim switch".into();
        let switch = topology.add(Node::new(Kind::Switch, SWITCH_GUID, description, ports));
        let mut add_host = |index: usize, profile: &Profile| {
            let guid = crate::card::node_guid(index, profile);
            let node = topology.add(Node {
                system_image_guid: 0,
                ports: vec![NodePort::default(); usize::from(profile.ports()) + 1],
                ..Node::new(Kind::Host, guid, profile.description.clone(), 0)
            });
            for port in 1..=profile.ports() {
                let far = End {
                    node: switch,
                    port: topology.links.len() as u8 + 1,
                };
                topology.connect([End { node, port }, far], None);
            }
            node
        };
        let cards = profiles.iter().enumerate();
        let hosts = cards.map(|(index, card)| (card.ports() > 0).then(|| add_host(index, card)));
        let hosts = hosts.collect();
        Ok((topology, hosts))
    }

    pub(crate) fn is_cabled_host(&self, node: usize) -> bool {
        self.nodes[node].kind == Kind::Host && self.nodes[node].links().next().is_some()
    }

    /// The host of each card: the one in `names`, or else the first that is free. A card that has
    /// only Ethernet gets none.
    pub(crate) fn choose_hosts(
        &self,
        profiles: &[Profile],
        names: &[String],
    ) -> Result<Vec<Option<usize>>> {
        ensure!(
            names.len() <= profiles.len(),
            "there are more places than cards"
        );
        let mut hosts = vec![None; profiles.len()];
        for (card, name) in names.iter().enumerate().filter(|(_, n)| !n.is_empty()) {
            let node = self.find(name)?;
            ensure!(
                self.is_cabled_host(node),
                "'{name}' is no place for a card, as it is not a host with a link"
            );
            ensure!(!hosts.contains(&Some(node)), "'{name}' has two cards");
            ensure!(
                has_infiniband(&profiles[card]),
                "{} has no InfiniBand port to put at '{name}'",
                profiles[card].name
            );
            hosts[card] = Some(node);
        }
        let named = hosts.clone();
        let mut free = (0..self.nodes.len())
            .filter(|&node| self.is_cabled_host(node) && !named.contains(&Some(node)));
        for (card, host) in hosts.iter_mut().enumerate() {
            if host.is_none() && has_infiniband(&profiles[card]) {
                let context = || format!("the topology has no host left for card {card}");
                *host = Some(free.next().with_context(context)?);
            }
        }
        Ok(hosts)
    }

    /// Puts each card in the place of its host.
    pub(crate) fn place(&mut self, profiles: &mut [Profile], hosts: &[Option<usize>]) {
        for (profile, &host) in profiles.iter_mut().zip(hosts) {
            if let Some(host) = host {
                self.fit(host, profile.ports());
                take_identity(profile, &self.nodes[host]);
            }
        }
    }

    /// Gives `node` so many `ports`. They take its links in order, and links left over are removed.
    pub(crate) fn fit(&mut self, node: usize, ports: u8) {
        let old = self.nodes[node].clone();
        let mut new = vec![NodePort::default(); usize::from(ports) + 1];
        let mut left_over = Vec::new();
        for (number, (port, link)) in (1..=u8::MAX).zip(old.links()) {
            if number > ports {
                left_over.push(link);
                continue;
            }
            new[usize::from(number)] = old.ports[usize::from(port)];
            let mut ends = self.links[link].ends.iter_mut();
            if let Some(end) = ends.find(|end| **end == End { node, port }) {
                end.port = number;
            }
        }
        self.nodes[node].ports = new;
        if !left_over.is_empty() {
            let all_ports = self.nodes.iter_mut().flat_map(|node| &mut node.ports);
            all_ports.for_each(|port| port.link = None);
            for (index, link) in std::mem::take(&mut self.links).into_iter().enumerate() {
                if !left_over.contains(&index) {
                    self.connect(link.ends, link.rate);
                }
            }
        }
    }
}
