// SPDX-License-Identifier: GPL-2.0

//! Ethernet frames, which are kept as bytes without their FCS.

use prm::{
    packet::{EtherType, EthernetHeader, Mac, VlanHeader, FCS_SIZE},
    Layout,
};

/// Two MAC addresses come before the EtherType, or before a tag.
pub const ADDRESSES: usize = 12;
/// A shorter frame is padded to this.
const MIN_FRAME: usize = 60;
const BROADCAST: Mac = [0xff; 6];
/// The most tags that a card's parser passes over.
const MAX_TAGS: usize = 2;
const PRIORITY_SHIFT: u32 = 13;

/// The priority and the VLAN in an 802.1Q tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(pub u16);

impl Tag {
    pub fn new(priority: u8, vlan: u16) -> Self {
        Self((u16::from(priority) << PRIORITY_SHIFT) | vlan)
    }

    pub fn priority(self) -> u8 {
        (self.0 >> PRIORITY_SHIFT) as u8
    }

    pub fn vlan(self) -> u16 {
        self.0 & 0xfff
    }
}

/// What a switch or a port's filters go by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub dmac: Mac,
    pub smac: Mac,
    /// The outer one.
    pub tag: Option<Tag>,
    /// That tag is one of 802.1ad.
    pub service: bool,
}

impl Header {
    pub fn of(frame: &[u8]) -> Self {
        let header = EthernetHeader::decode(frame);
        let tag = word(frame, EthernetHeader::SIZE).map(Tag);
        let service = header.ether_type == EtherType::SERVICE_VLAN;
        Self {
            dmac: header.dmac,
            smac: header.smac,
            tag: tag.filter(|_| service || header.ether_type == EtherType::VLAN),
            service,
        }
    }

    /// The start of a frame that carries `ether_type`, with room for `payload` more bytes.
    pub fn start_frame(&self, ether_type: EtherType, payload: usize) -> Vec<u8> {
        let mut frame = Vec::with_capacity(EthernetHeader::SIZE + VlanHeader::SIZE + payload);
        let Self { dmac, smac, .. } = *self;
        let header = EthernetHeader {
            dmac,
            smac,
            ether_type,
        };
        frame.extend(header.encode());
        if let Some(tag) = self.tag {
            let kind = match self.service {
                true => EtherType::SERVICE_VLAN,
                false => EtherType::VLAN,
            };
            insert_tag(&mut frame, kind, tag);
        }
        frame
    }

    /// Broadcast frames are among these.
    pub fn is_multicast(&self) -> bool {
        self.dmac[0] & 1 != 0
    }

    pub fn is_broadcast(&self) -> bool {
        self.dmac == BROADCAST
    }

    /// 0 for a frame with no tag.
    pub fn vlan(&self) -> u16 {
        self.tag.map_or(0, Tag::vlan)
    }
}

/// The big-endian 16 bits at `at`.
pub fn word(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// The EtherType after any tags, and where what it names starts.
pub fn payload(frame: &[u8]) -> Option<(EtherType, usize)> {
    let places = (0..=MAX_TAGS).map(|tags| ADDRESSES + tags * VlanHeader::SIZE);
    let mut types = places.map_while(|at| Some((EtherType(word(frame, at)?), at + 2)));
    types.find(|(kind, _)| ![EtherType::VLAN, EtherType::SERVICE_VLAN].contains(kind))
}

/// Puts a tag after the addresses, which the frame must have.
pub fn insert_tag(frame: &mut Vec<u8>, kind: EtherType, tag: Tag) {
    let words = [kind.0, tag.0].map(u16::to_be_bytes);
    frame.splice(ADDRESSES..ADDRESSES, words.into_iter().flatten());
}

pub fn pad(frame: &mut Vec<u8>) {
    frame.resize(frame.len().max(MIN_FRAME), 0);
}

pub fn fcs(frame: &[u8]) -> [u8; FCS_SIZE] {
    crc32fast::hash(frame).to_le_bytes()
}
