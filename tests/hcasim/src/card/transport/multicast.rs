// SPDX-License-Identifier: GPL-2.0

//! Owns the multicast table: MGM entries hashed by GID, with chains for collisions. mlx5
//! firmware keeps a plain list for each group.

use crate::{
    card::{
        function::{tables::Tables, Function},
        outcome::{require, Outcome},
    },
    profile::{Chip, Profile},
};
use prm::{
    cmd::{Mgm, MgmMember},
    Layout,
};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct Groups {
    /// The MGM entries that have been written, by index.
    pub entries: FxHashMap<u32, Vec<u8>>,
    /// mlx5: the members of each group that has any.
    pub attached: FxHashMap<[u8; 16], Vec<MgmMember>>,
}

impl Groups {
    /// The entries of the chain that starts at `index`. A loop is cut short.
    fn chain(&self, index: u32) -> impl Iterator<Item = &Vec<u8>> {
        let entries = &self.entries;
        let next = |entry: &&Vec<u8>| {
            Some(Mgm::decode(entry).next_index)
                .filter(|&next| next != 0)
                .and_then(|next| entries.get(&next))
        };
        std::iter::successors(entries.get(&index), next).take(entries.len())
    }

    pub fn members(&self, function: &Function, gid: [u8; 16], protocol: u8) -> Vec<MgmMember> {
        if let Some(members) = self.attached.get(&gid) {
            return members.clone();
        }
        let matches = |head: Mgm| (head.gid, head.protocol) == (gid, protocol);
        let entry = self
            .chain(hash(&function.tables, &gid, protocol))
            .find(|entry| matches(Mgm::decode(entry)));
        entry
            .map(|entry| members_of(&function.profile, entry).collect())
            .unwrap_or_default()
    }

    pub fn count_groups(&self, function: &Function) -> usize {
        let heads = self
            .entries
            .keys()
            .filter(|&&index| index < function.tables.placement.hash_size);
        heads
            .flat_map(|&index| self.chain(index))
            .filter(|entry| members_of(&function.profile, entry).next().is_some())
            .count()
            + self.attached.len()
    }

    /// A card follows the chains between any two commands. So an entry must be written before it is
    /// linked, and unlinked before it stops being its group's.
    pub fn check_links(&self, function: &Function, index: u32, entry: &[u8]) -> Outcome {
        let (entries, new) = (&self.entries, Mgm::decode(entry));
        let next = new.next_index;
        let has_members = |entry: &Vec<u8>| members_of(&function.profile, entry).next().is_some();
        require!(
            next == 0 || entries.get(&next).is_some_and(has_members),
            Order,
            BAD_PARAM,
            "entry {index:#x} links to {next:#x}, which holds no group yet"
        );
        if let Some(old) = entries.get(&index).map(|old| Mgm::decode(old)) {
            let mut links = self
                .chain(hash(&function.tables, &old.gid, old.protocol))
                .map(|entry| Mgm::decode(entry).next_index);
            require!(
                old.gid == new.gid || index == 0 || !links.any(|link| link == index),
                Order,
                BAD_PARAM,
                "entry {index:#x} loses its group while it is linked"
            );
        }
        Ok(())
    }
}

/// Each protocol has a hash of its own, so an entry that was placed by the wrong one is not found.
pub fn hash(tables: &Tables, gid: &[u8], protocol: u8) -> u32 {
    crc32fast::hash(gid).wrapping_add(protocol.into()) % tables.placement.hash_size
}

pub fn members_of<'a>(profile: &Profile, entry: &'a [u8]) -> impl Iterator<Item = MgmMember> + 'a {
    let count = (profile.chip == Chip::Connectx).then(|| Mgm::decode(entry).members as usize);
    let slots = entry[Mgm::SIZE..]
        .chunks(MgmMember::SIZE)
        .map(MgmMember::decode);
    slots
        .take(count.unwrap_or(usize::MAX))
        .take_while(move |member| count.is_some() || member.valid)
}
