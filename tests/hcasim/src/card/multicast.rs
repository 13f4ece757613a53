// SPDX-License-Identifier: GPL-2.0

//! Owns the multicast table: MGM entries hashed by GID, with chains for collisions.

use super::{
    commands::{parse, require, Outcome},
    function::Function,
    limits, mailbox,
    placement::Kind,
    tables::Tables,
};
use crate::profile::{Chip, Profile};
use prm::{
    cmd::{Hcr, Mgm, MgmMember},
    Layout,
};
use rustc_hash::FxHashMap;

/// The MGM entries that have been written, by index.
#[derive(Default)]
pub struct Groups {
    entries: FxHashMap<u32, Vec<u8>>,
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

    pub fn members(&self, function: &Function, gid: [u8; 16]) -> Vec<MgmMember> {
        let entry = self
            .chain(hash(&function.tables, &gid))
            .find(|entry| Mgm::decode(entry).gid == gid);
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
    }

    pub fn mgid_hash(&mut self, function: &Function, command: &Hcr, result: &mut u64) -> Outcome {
        *result = hash(&function.tables, &mailbox::read(function, command, 16)?).into();
        Ok(())
    }

    pub fn read_mgm(&mut self, tables: &Tables, command: &Hcr) -> Outcome {
        let index = tables.usable(Kind::Mgm, command.in_modifier)?;
        let empty = vec![0; tables.placement.mgm_entry];
        mailbox::write(tables, command, self.entries.get(&index).unwrap_or(&empty))
    }

    pub fn write_mgm(&mut self, function: &Function, command: &Hcr) -> Outcome {
        let index = function.tables.usable(Kind::Mgm, command.in_modifier)?;
        let placement = &function.tables.placement;
        let entry = mailbox::read(function, command, placement.mgm_entry)?;
        let next = parse::<Mgm>(function, &entry)?.next_index;
        let overflow = placement.hash_size..placement.count(Kind::Mgm);
        require!(
            next == 0 || overflow.contains(&next),
            Parameter,
            BAD_PARAM,
            "entry {index:#x} links to {next:#x}, outside {overflow:x?}"
        );
        limits::check_members(
            &function.profile,
            members_of(&function.profile, &entry).count(),
        )?;
        self.check_links(function, index, &entry)?;
        self.entries.insert(index, entry);
        Ok(())
    }

    /// A card follows the chains between any two commands. So an entry must be written before it is
    /// linked, and unlinked before it stops being its group's.
    fn check_links(&self, function: &Function, index: u32, entry: &[u8]) -> Outcome {
        let (entries, new) = (&self.entries, Mgm::decode(entry));
        let next = new.next_index;
        let has_members = |entry: &Vec<u8>| members_of(&function.profile, entry).next().is_some();
        require!(
            next == 0 || entries.get(&next).is_some_and(has_members),
            Order,
            BAD_PARAM,
            "entry {index:#x} links to {next:#x}, which holds no group yet"
        );
        if let Some(old) = entries.get(&index).map(|old| Mgm::decode(old).gid) {
            let mut links = self
                .chain(hash(&function.tables, &old))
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

fn hash(tables: &Tables, gid: &[u8]) -> u32 {
    crc32fast::hash(gid) % tables.placement.hash_size
}

fn members_of<'a>(profile: &Profile, entry: &'a [u8]) -> impl Iterator<Item = MgmMember> + 'a {
    let count = (profile.chip == Chip::Connectx).then(|| Mgm::decode(entry).members as usize);
    let slots = entry[Mgm::SIZE..]
        .chunks(MgmMember::SIZE)
        .map(MgmMember::decode);
    slots
        .take(count.unwrap_or(usize::MAX))
        .take_while(move |member| count.is_some() || member.valid)
}
