// SPDX-License-Identifier: GPL-2.0

//! The hash chains of the multicast table.
//!
//! The first half of the table is a hash table. A group whose place is taken gets an MGM in the second
//! half, chained from that place. The card follows the chains all the while, so an MGM is written
//! before it is linked, and one that has been unlinked is left as it is.

use crate::prelude::*;
use prm::cmd::MgmMember;

/// What a group is found by.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Key {
    pub(crate) gid: [u8; 16],
    /// See [`Mgm::protocol`](prm::cmd::Mgm::protocol).
    pub(crate) protocol: u8,
}

/// An InfiniBand or RoCE group.
impl From<&[u8; 16]> for Key {
    fn from(&gid: &[u8; 16]) -> Self {
        Self { gid, protocol: 0 }
    }
}

/// A copy of an MGM. One with no members is free.
pub(super) struct Group {
    pub(super) index: u32,
    pub(super) key: Key,
    /// The next MGM of the chain, or 0.
    pub(super) next: u32,
    pub(super) members: KVec<MgmMember>,
    max_members: usize,
}

impl Group {
    fn new(max_members: usize) -> Result<Self> {
        Ok(Self {
            index: 0,
            key: Key::default(),
            next: 0,
            members: KVec::with_capacity(max_members, GFP_KERNEL)?,
            max_members,
        })
    }

    /// Makes this a free MGM at `index`.
    pub(super) fn clear(&mut self, index: u32) {
        (self.index, self.key, self.next) = (index, Key::default(), 0);
        self.members.clear();
    }

    pub(super) fn add(&mut self, member: MgmMember) -> Result {
        let has_room = self.members.len() < self.max_members;
        match has_room && self.members.push_within_capacity(member).is_ok() {
            true => Ok(()),
            false => Err(ENOMEM),
        }
    }
}

/// A multicast table. Only [`Self::alloc`] may allocate memory.
pub(super) trait GroupTable {
    /// See [`MgmOps::EMPTIES_BEFORE_FREEING`](super::MgmOps::EMPTIES_BEFORE_FREEING).
    fn empties_before_freeing(&self) -> bool;
    /// The number of MGMs in each half.
    fn hash_size(&self) -> u32;
    fn hash(&mut self, key: &Key) -> Result<u32>;
    fn read(&mut self, index: u32, group: &mut Group) -> Result;
    fn write(&mut self, group: &Group) -> Result;
    /// Takes an MGM of the second half.
    fn alloc(&mut self) -> Result<u32>;
    fn is_allocated(&self, index: u32) -> bool;
    fn free(&mut self, index: u32);
}

/// A table, with room for the two MGMs that a change needs. Leaving a group allocates nothing, as a
/// process that is being killed for lack of memory must be able to do it.
pub(super) struct Chains<T> {
    pub(super) table: T,
    group: Group,
    neighbour: Group,
}

impl<T: GroupTable> Chains<T> {
    pub(super) fn new(table: T, max_members: usize) -> Result<Self> {
        Ok(Self {
            table,
            group: Group::new(max_members)?,
            neighbour: Group::new(max_members)?,
        })
    }

    /// Reads the MGM that `group` links to into `neighbour`.
    fn read_next(&mut self) -> Result {
        match self.table.is_allocated(self.group.next) {
            true => self.table.read(self.group.next, &mut self.neighbour),
            false => Err(EIO),
        }
    }

    /// Makes `group` the MGM for `key`, or else the last of its chain. Returns whether there is one
    /// before it, which is then in `neighbour`.
    fn find(&mut self, key: Key) -> Result<bool> {
        let (hash, hash_size) = (self.table.hash(&key)?, self.table.hash_size());
        if hash >= hash_size {
            return Err(EIO);
        }
        self.table.read(hash, &mut self.group)?;
        // The links come from the card, so they may lead anywhere, or round in a circle.
        for steps in 0..=hash_size {
            if self.group.next == 0 || self.group.key == key {
                return Ok(steps > 0);
            }
            self.read_next()?;
            core::mem::swap(&mut self.group, &mut self.neighbour);
        }
        Err(EIO)
    }

    pub(super) fn join(&mut self, key: Key, member: MgmMember) -> Result {
        self.find(key)?;
        let Self {
            table,
            group,
            neighbour: added,
        } = self;
        if group.key == key || group.members.is_empty() {
            if group.members.iter().any(|known| known.qpn == member.qpn) {
                return Ok(());
            }
            group.key = key;
            group.add(member)?;
            return table.write(group);
        }

        added.clear(table.alloc()?);
        (added.key, group.next) = (key, added.index);
        added
            .add(member)
            .and_then(|()| table.write(added))
            .and_then(|()| table.write(group))
            .inspect_err(|_| table.free(added.index))
    }

    /// A QP that is no member is no error: one that has joined under two LIDs leaves twice.
    pub(super) fn leave(&mut self, key: Key, qpn: u32) -> Result {
        let has_previous = self.find(key)?;
        let count = self.group.members.len();
        self.group.members.retain(|member| member.qpn != qpn);
        if self.group.key != key || self.group.members.len() == count {
            return Ok(());
        }
        let is_empty = self.group.members.is_empty();
        if !is_empty || self.table.empties_before_freeing() {
            self.table.write(&self.group)?;
        }
        if !is_empty {
            return Ok(());
        }

        let Group { index, next, .. } = self.group;
        if has_previous {
            self.neighbour.next = next;
            self.table.write(&self.neighbour)?;
            self.table.free(index);
        } else if next != 0 {
            // A chain must start in the hash table, so its second MGM moves up.
            self.read_next()?;
            self.neighbour.index = index;
            self.table.write(&self.neighbour)?;
            self.table.free(next);
        } else {
            self.group.clear(index);
            self.group.key.protocol = key.protocol;
            self.table.write(&self.group)?;
        }
        Ok(())
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_mcg)]
mod tests {
    use super::*;

    const HALF: usize = 4;
    const MAX_MEMBERS: usize = 2;

    #[derive(Clone, Copy, Default)]
    struct FakeMgm {
        gid: u8,
        next: u32,
        qpns: [Option<u32>; MAX_MEMBERS],
        is_allocated: bool,
    }

    /// Every GID has the hash 1. A link to an MGM with no member is refused.
    #[derive(Default)]
    struct Fake([FakeMgm; 2 * HALF]);

    impl GroupTable for Fake {
        fn empties_before_freeing(&self) -> bool {
            false
        }

        fn hash_size(&self) -> u32 {
            HALF as u32
        }

        fn hash(&mut self, _: &Key) -> Result<u32> {
            Ok(1)
        }

        fn read(&mut self, index: u32, group: &mut Group) -> Result {
            let mgm = self.0[index as usize];
            group.clear(index);
            (group.key, group.next) = (key(mgm.gid), mgm.next);
            mgm.qpns
                .into_iter()
                .flatten()
                .try_for_each(|qpn| group.add(member(qpn)))
        }

        fn write(&mut self, group: &Group) -> Result {
            if group.next != 0 && self.0[group.next as usize].qpns[0].is_none() {
                return Err(EFAULT);
            }
            let mgm = &mut self.0[group.index as usize];
            (mgm.gid, mgm.next) = (group.key.gid[0], group.next);
            mgm.qpns = core::array::from_fn(|nth| group.members.get(nth).map(|member| member.qpn));
            Ok(())
        }

        fn alloc(&mut self) -> Result<u32> {
            let index = (HALF..2 * HALF).find(|&index| !self.0[index].is_allocated);
            self.0[index.ok_or(ENOMEM)?].is_allocated = true;
            Ok(index.ok_or(ENOMEM)? as u32)
        }

        fn is_allocated(&self, index: u32) -> bool {
            self.0
                .get(index as usize)
                .is_some_and(|mgm| mgm.is_allocated)
        }

        fn free(&mut self, index: u32) {
            self.0[index as usize] = FakeMgm::default();
        }
    }

    fn key(gid: u8) -> Key {
        Key::from(&[gid; 16])
    }

    fn member(qpn: u32) -> MgmMember {
        MgmMember {
            qpn,
            ..Default::default()
        }
    }

    /// A chain of the groups 1 to `count`, each with the member 7.
    fn chain_of(count: u8) -> Result<Chains<Fake>> {
        let mut chains = Chains::new(Fake::default(), MAX_MEMBERS)?;
        (1..=count).try_for_each(|gid| chains.join(key(gid), member(7)))?;
        Ok(chains)
    }

    /// The groups that a card would find.
    fn groups(chains: &Chains<Fake>) -> impl Iterator<Item = u8> + '_ {
        let mgms = &chains.table.0;
        let next = |mgm: &FakeMgm| (mgm.next != 0).then(|| mgms[mgm.next as usize]);
        let chain = core::iter::successors(Some(mgms[1]), next);
        chain.filter(|mgm| mgm.qpns[0].is_some()).map(|mgm| mgm.gid)
    }

    #[test]
    fn a_group_can_leave_from_any_place_in_its_chain() -> Result {
        for first in 1..=4 {
            let mut chains = chain_of(4)?;
            chains.leave(key(first), 7)?;
            assert!(groups(&chains).eq((1..=4).filter(|&gid| gid != first)));
            (1..=4).try_for_each(|gid| chains.leave(key(gid), 7))?;
            assert_eq!(groups(&chains).count(), 0);
            assert!(chains.table.0.iter().all(|mgm| !mgm.is_allocated));
        }
        Ok(())
    }

    #[test]
    fn a_full_group_or_table_is_refused_and_left_as_it_was() -> Result {
        let mut chains = chain_of(5)?;
        assert_eq!(chains.join(key(6), member(7)), Err(ENOMEM));
        chains.join(key(3), member(7))?;
        chains.join(key(3), member(8))?;
        assert_eq!(chains.join(key(3), member(9)), Err(ENOMEM));
        chains.leave(key(3), 7)?;
        assert!(groups(&chains).eq(1..=5));
        Ok(())
    }

    #[test]
    fn a_link_that_circles_or_leads_nowhere_is_an_error() -> Result {
        for next in [HALF as u32, 2, u32::MAX] {
            let mut chains = chain_of(3)?;
            chains.table.0[HALF + 1].next = next;
            assert_eq!(chains.join(key(9), member(7)), Err(EIO));
        }
        Ok(())
    }
}
