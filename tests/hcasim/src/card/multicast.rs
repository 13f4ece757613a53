// SPDX-License-Identifier: GPL-2.0

//! The multicast table: groups hashed by GID, with chains for collisions.

use super::{
    commands::{require, Outcome},
    placement::Kind,
    Card,
};
use crate::profile::Chip;
use prm::{
    cmd::{Hcr, Mgm, MgmMember},
    Layout,
};
use rustc_hash::FxHashMap;

/// The entries that have been written, by index.
#[derive(Default)]
pub struct Groups(FxHashMap<u32, Vec<u8>>);

impl Card {
    fn hash(&self, gid: &[u8]) -> u32 {
        crc32fast::hash(gid) % self.tables.placement.hash_size
    }

    /// The entries of the chain that starts at `index`. A loop is cut short.
    fn chain(&self, index: u32) -> impl Iterator<Item = &Vec<u8>> {
        let entries = &self.state.groups.0;
        let next = |entry: &&Vec<u8>| {
            Some(Mgm::decode(entry).next_index)
                .filter(|&next| next != 0)
                .and_then(|next| entries.get(&next))
        };
        std::iter::successors(entries.get(&index), next).take(entries.len())
    }

    fn members_of<'a>(&self, entry: &'a [u8]) -> impl Iterator<Item = MgmMember> + 'a {
        let count =
            (self.profile.chip == Chip::Connectx).then(|| Mgm::decode(entry).members as usize);
        let slots = entry[Mgm::SIZE..]
            .chunks(MgmMember::SIZE)
            .map(MgmMember::decode);
        slots
            .take(count.unwrap_or(usize::MAX))
            .take_while(move |member| count.is_some() || member.valid)
    }

    pub(super) fn members(&self, gid: [u8; 16]) -> Vec<MgmMember> {
        let entry = self
            .chain(self.hash(&gid))
            .find(|entry| Mgm::decode(entry).gid == gid);
        entry
            .map(|entry| self.members_of(entry).collect())
            .unwrap_or_default()
    }

    pub(super) fn count_groups(&self) -> usize {
        let heads = self
            .state
            .groups
            .0
            .keys()
            .filter(|&&index| index < self.tables.placement.hash_size);
        heads
            .flat_map(|&index| self.chain(index))
            .filter(|entry| self.members_of(entry).next().is_some())
            .count()
    }

    pub(super) fn mgid_hash(&mut self, command: &Hcr, result: &mut u64) -> Outcome {
        *result = self.hash(&self.read_mailbox(command, 16)?).into();
        Ok(())
    }

    pub(super) fn read_mgm(&mut self, command: &Hcr) -> Outcome {
        let index = self.tables.usable(Kind::Mgm, command.in_modifier)?;
        let empty = vec![0; self.tables.placement.mgm_entry];
        self.write_mailbox(command, self.state.groups.0.get(&index).unwrap_or(&empty))
    }

    pub(super) fn write_mgm(&mut self, command: &Hcr) -> Outcome {
        let index = self.tables.usable(Kind::Mgm, command.in_modifier)?;
        let placement = &self.tables.placement;
        let entry = self.read_mailbox(command, placement.mgm_entry)?;
        let next = self.parse::<Mgm>(&entry)?.next_index;
        let overflow = placement.hash_size..placement.count(Kind::Mgm);
        require!(
            next == 0 || overflow.contains(&next),
            Parameter,
            BAD_PARAM,
            "entry {index:#x} links to {next:#x}, outside {overflow:x?}"
        );
        self.check_members(self.members_of(&entry).count())?;
        self.check_links(index, &entry)?;
        self.state.groups.0.insert(index, entry);
        Ok(())
    }

    /// A card follows the chains between any two commands. So an entry must be written before it is
    /// linked, and unlinked before it stops being its group's.
    fn check_links(&self, index: u32, entry: &[u8]) -> Outcome {
        let (entries, new) = (&self.state.groups.0, Mgm::decode(entry));
        let next = new.next_index;
        let has_members = |entry: &Vec<u8>| self.members_of(entry).next().is_some();
        require!(
            next == 0 || entries.get(&next).is_some_and(has_members),
            Order,
            BAD_PARAM,
            "entry {index:#x} links to {next:#x}, which holds no group yet"
        );
        if let Some(old) = entries.get(&index).map(|old| Mgm::decode(old).gid) {
            let mut links = self
                .chain(self.hash(&old))
                .map(|entry| Mgm::decode(entry).next_index);
            require!(
                old == new.gid || index == 0 || !links.any(|link| link == index),
                Order,
                BAD_PARAM,
                "entry {index:#x} loses its group while it is linked"
            );
        }
        Ok(())
    }
}
