// SPDX-License-Identifier: GPL-2.0

//! The learning switch between the Ethernet ports. Every port carries every VLAN.

use crate::frame::Header;
use prm::packet::Mac;
use rustc_hash::FxHashMap;

/// The most addresses that it knows. With more, it forgets them all.
const MAX_ADDRESSES: usize = 1 << 13;

#[derive(Default)]
pub struct EthernetSwitch {
    /// The ports that have a link.
    up: Vec<usize>,
    /// The port that each address last sent from, in each VLAN.
    learned: FxHashMap<(Mac, u16), usize>,
}

impl EthernetSwitch {
    pub fn set_link(&mut self, port: usize, up: bool) {
        match (self.up.binary_search(&port), up) {
            (Err(place), true) => self.up.insert(place, port),
            (Ok(place), false) => {
                self.up.remove(place);
                self.learned.retain(|_, known| *known != port);
            }
            _ => {}
        }
    }

    /// The ports that a frame leaves by. It comes from `None` if its sender cannot receive.
    pub fn forward(
        &mut self,
        from: Option<usize>,
        frame: &[u8],
    ) -> impl Iterator<Item = usize> + '_ {
        let header = Header::of(frame);
        if let Some(port) = from.filter(|port| self.up.contains(port)) {
            if self.learned.len() >= MAX_ADDRESSES {
                self.learned.clear();
            }
            self.learned.insert((header.smac, header.vlan()), port);
        }
        let known = self.learned.get(&(header.dmac, header.vlan())).copied();
        let known = known.filter(|_| !header.is_multicast());
        let ports = self.up.iter().copied();
        ports.filter(move |&to| Some(to) != from && known.is_none_or(|known| known == to))
    }
}
