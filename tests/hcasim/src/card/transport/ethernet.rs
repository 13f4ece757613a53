// SPDX-License-Identifier: GPL-2.0

//! Owns a ConnectX's Ethernet port: its tables, filters and counters, and the frames that leave it.
//!
//! [`send`] and [`receive`] move the frames of its rings, which [`rss`] chooses among, and [`roce`]
//! those of its other QPs. [`module`] is its cable's EEPROM. [`mlx5`] has the sends of an mlx5 port.

mod mlx5;
pub mod module;
mod receive;
mod roce;
mod rss;
mod send;

use super::ports::Node;
use crate::{
    card::function::Function,
    frame::{self, Header},
};
use prm::{
    connectx::{
        vlan_filter_bit, CounterSet, PortStatistics, RoceAddress, RqpCalc, GID_ROCE_V2, PRIORITIES,
    },
    packet::{Mac, FCS_SIZE},
};

/// The longest frame that a send may give.
const MAX_FRAME: usize = 10_000;
/// The most frames that one LSO send may make, which bounds the memory that it takes.
const MAX_SEGMENTS: usize = 1 << 14;

/// The entries in use of one of a port's tables, each with its index.
pub struct Table<T>(pub Vec<(u8, T)>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Copy> Table<T> {
    pub fn get(&self, index: u8) -> Option<T> {
        let found = self.0.iter().find(|(at, _)| *at == index);
        found.map(|&(_, entry)| entry)
    }

    fn position(&self, wanted: impl Fn(&T) -> bool) -> Option<u8> {
        let found = self.0.iter().find(|(_, entry)| wanted(entry));
        found.map(|&(index, _)| index)
    }
}

/// All that a driver has set on an Ethernet port, and its counters.
#[derive(Default)]
pub struct EthernetPort {
    /// The longest frame, with its FCS; 0 until it is set.
    pub frame_size: usize,
    pub roce_v2: bool,
    pub macs: Table<Mac>,
    pub vlans: Table<u16>,
    pub gids: Table<RoceAddress>,
    /// SET_VLAN_FLTR's mailbox. Until there is one, every VLAN passes.
    pub vlan_filter: Option<Vec<u8>>,
    pub filters_multicast: bool,
    pub multicast_filter: Vec<Mac>,
    /// A0 steering.
    pub rqp_calc: Option<RqpCalc>,
    /// B0 steering: the QPs for unicast frames that match no entry.
    pub default_unicast: Vec<u32>,
    /// The same for multicast frames.
    pub default_multicast: Vec<u32>,
    pub statistics: PortStatistics,
}

/// Which of a counter's places a frame counts in.
fn class(header: &Header) -> usize {
    header.tag.map_or(PRIORITIES, |tag| tag.priority().into())
}

impl EthernetPort {
    fn mac_index(&self, mac: Mac) -> Option<u8> {
        self.macs.position(|&own| own == mac)
    }

    pub fn has_mac(&self, mac: Mac) -> bool {
        self.mac_index(mac).is_some()
    }

    fn has_gid(&self, gid: [u8; 16], v2: bool) -> bool {
        let matches = |own: &RoceAddress| own.gid == gid && (own.version == GID_ROCE_V2) == v2;
        self.gids.position(matches).is_some()
    }

    fn is_promiscuous(&self) -> bool {
        !self.default_unicast.is_empty() || self.rqp_calc.is_some_and(|calc| calc.promiscuous)
    }

    /// Whether a frame passes the VLAN filter and the multicast filter.
    fn admits(&self, header: &Header) -> bool {
        let (byte, mask) = vlan_filter_bit(header.vlan());
        let vlan_passes = header.vlan() == 0
            || self.is_promiscuous()
            || (self.vlan_filter.as_ref()).is_none_or(|filter| filter[byte] & mask != 0);
        let filtered = header.is_multicast() && self.filters_multicast;
        vlan_passes && (!filtered || self.multicast_filter.contains(&header.dmac))
    }

    /// Counts a frame from the link, and says whether it is short enough.
    fn count_received(&mut self, header: &Header, len: usize) -> bool {
        let (counts, class, len) = (&mut self.statistics, class(header), len + FCS_SIZE);
        if len > self.frame_size {
            counts.rx_too_long.0[class] += 1;
            counts.rx_length_errors = counts.rx_length_errors.wrapping_add(1);
            return false;
        }
        counts.rx_frames.0[class] += 1;
        counts.rx_bytes.0[class] += len as u64;
        match header.is_broadcast() {
            true => counts.rx_broadcast.0[class] += 1,
            false => counts.rx_multicast.0[class] += u64::from(header.is_multicast()),
        }
        true
    }

    /// Counts a frame for the link, and says whether it is short enough.
    fn count_sent(&mut self, header: &Header, len: usize) -> bool {
        let (counts, class, len) = (&mut self.statistics, class(header), len + FCS_SIZE);
        if len > self.frame_size {
            counts.tx_too_long.0[class] += 1;
            return false;
        }
        counts.tx_frames.0[class] += 1;
        counts.tx_bytes.0[class] += len as u64;
        match header.is_broadcast() {
            true => counts.tx_broadcast.0[class] += 1,
            false => counts.tx_multicast.0[class] += u64::from(header.is_multicast()),
        }
        true
    }

    fn count_unsent(&mut self) {
        self.statistics.tx_dropped = self.statistics.tx_dropped.wrapping_add(1);
    }
}

/// Where a frame goes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Link,
    /// Back into its own port.
    Loop,
    Both,
}

impl Node {
    /// Sends a frame for a QP that counts in `counter_set`.
    fn transmit_frame(
        &mut self,
        function: &mut Function,
        number: u8,
        counter_set: u8,
        mut frame: Vec<u8>,
        way: Way,
    ) {
        frame::pad(&mut frame);
        function.monitor.stats.packets.sent += 1;
        if let Some(set) = self.counter_set(function, counter_set) {
            set.tx_frames += 1;
            set.tx_bytes += frame.len() as u64;
        }
        match way {
            Way::Loop => return self.looped_frames.push_back((number, frame)),
            Way::Both => self.looped_frames.push_back((number, frame.clone())),
            Way::Link => {}
        }
        let port = self.card_port_mut(number);
        if !port.ethernet_up {
            port.ethernet.count_unsent();
        } else if port.ethernet.count_sent(&Header::of(&frame), frame.len()) {
            self.frames.push((number, frame));
        }
    }

    /// Counts a frame of `len` bytes for a QP that counts in `counter_set`.
    pub(super) fn count_delivered(&mut self, function: &Function, counter_set: u8, len: usize) {
        if let Some(set) = self.counter_set(function, counter_set) {
            set.rx_frames += 1;
            set.rx_bytes += len as u64;
        }
    }

    /// A set counts only if INIT_HCA has turned them on.
    fn counter_set(&mut self, function: &Function, index: u8) -> Option<&mut CounterSet> {
        let counts = function.tables.placement.counter_sets;
        counts.then(|| self.counter_sets.entry(index).or_default())
    }
}
