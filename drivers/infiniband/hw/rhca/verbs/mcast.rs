// SPDX-License-Identifier: GPL-2.0

//! Multicast groups.
//!
//! The first half of the card's table is a hash table. A group whose place is taken gets an entry
//! in the second half, chained from that place. The card reads the table all the while, so an entry
//! is written before it is linked. One that has been unlinked is left as it is.

use crate::{
    cmd::commands::{MgidHash, ReadMgm, WriteMgm, MAX_MGM_SIZE},
    hca::Hca,
    icm::Number,
};
use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Mutex},
};
use prm::{
    checked::Format,
    cmd::{Mgm, MgmMember},
    Layout,
};

type Gid = [u8; 16];

pub(super) fn max_members(hca: &Hca) -> u32 {
    (hca.plan.mcg.entry_size - Mgm::SIZE as u32) / MgmMember::SIZE as u32
}

/// A copy of an entry of the table. One with no members is free.
struct Entry {
    index: u32,
    gid: Gid,
    next: u32,
    /// It has room for as many as the card takes.
    members: KVec<MgmMember>,
    /// Room for the entry as the card gives it.
    bytes: KVec<u8>,
}

impl Entry {
    fn new(hca: &Hca) -> Result<Self> {
        Ok(Self {
            index: 0,
            gid: Gid::default(),
            next: 0,
            members: KVec::with_capacity(max_members(hca) as usize, GFP_KERNEL)?,
            bytes: KVec::from_elem(0, MAX_MGM_SIZE, GFP_KERNEL)?,
        })
    }

    /// Makes this a free entry for `index`.
    fn clear(&mut self, index: u32) {
        (self.index, self.gid, self.next) = (index, Gid::default(), 0);
        self.members.clear();
    }

    fn add(&mut self, member: MgmMember) -> Result {
        self.members
            .push_within_capacity(member)
            .map_err(|_| ENOMEM)
    }

    fn read(&mut self, hca: &Hca, index: u32) -> Result {
        hca.card.run_into(&ReadMgm { index }, &mut self.bytes)?;
        let header = Mgm::decode(&self.bytes);
        (self.index, self.gid, self.next) = (index, header.gid, header.next_index);
        self.members.clear();
        // ConnectX counts its members, and InfiniHost marks them.
        let counted = hca.card.format() == Format::ConnectX;
        for nth in 0..max_members(hca) {
            let offset = Mgm::SIZE + nth as usize * MgmMember::SIZE;
            let member = MgmMember::decode(self.bytes.get(offset..).ok_or(EIO)?);
            let present = if counted {
                nth < header.members
            } else {
                member.valid
            };
            if !present {
                break;
            }
            self.add(member)?;
        }
        Ok(())
    }

    fn write(&self, hca: &Hca) -> Result {
        let count = if hca.card.format() == Format::ConnectX {
            self.members.len().try_into()?
        } else {
            0
        };
        let header = Mgm {
            next_index: self.next,
            members: count,
            gid: self.gid,
            ..Default::default()
        };
        hca.card
            .run(&WriteMgm {
                index: self.index,
                header,
                members: &self.members,
            })
            .map(drop)
    }
}

/// All that a change of the table needs. Leaving a group allocates nothing, as a process that is
/// being killed for lack of memory must be able to do it.
struct Table {
    /// The entries of the second half that are in use, by index.
    chained: RBTree<u32, Number>,
    entry: Entry,
    other: Entry,
}

impl Table {
    /// Reads the entry that `entry` links to into `other`.
    fn read_next(&mut self, hca: &Hca) -> Result {
        let index = self.chained.get(&self.entry.next).ok_or(EIO)?.value;
        self.other.read(hca, index)
    }

    /// Makes `entry` the entry for `gid`, or else the last of its chain. Returns whether there is one
    /// before it, which is then in `other`.
    fn find(&mut self, hca: &Hca, gid: &Gid) -> Result<bool> {
        let half = hca.plan.mcg.count / 2;
        let hash = u32::from(hca.card.run(&MgidHash { gid })?.0 as u16);
        self.entry
            .read(hca, Some(hash).filter(|&hash| hash < half).ok_or(EIO)?)?;
        // The links come from the card, so they may lead anywhere, or round in a circle.
        for steps in 0..=half {
            if self.entry.next == 0 || self.entry.gid == *gid {
                return Ok(steps > 0);
            }
            self.read_next(hca)?;
            core::mem::swap(&mut self.entry, &mut self.other);
        }
        Err(EIO)
    }

    fn join(&mut self, hca: &Hca, gid: &Gid, member: MgmMember) -> Result {
        self.find(hca, gid)?;
        let Self {
            chained,
            entry,
            other: added,
        } = self;
        if entry.gid == *gid || entry.members.is_empty() {
            if entry.members.iter().any(|known| known.qpn == member.qpn) {
                return Ok(());
            }
            if entry.members.len() >= max_members(hca) as usize {
                return Err(ENOMEM);
            }
            entry.gid = *gid;
            entry.add(member)?;
            return entry.write(hca);
        }

        let number = hca.pools.mcgs.alloc()?;
        added.clear(number.value);
        added.gid = *gid;
        added.add(member)?;
        chained.try_create_and_insert(added.index, number, GFP_KERNEL)?;
        entry.next = added.index;
        added
            .write(hca)
            .and_then(|()| entry.write(hca))
            .inspect_err(|_| drop(chained.remove(&added.index)))
    }

    fn leave(&mut self, hca: &Hca, gid: &Gid, qpn: u32) -> Result {
        let has_previous = self.find(hca, gid)?;
        let count = self.entry.members.len();
        self.entry.members.retain(|member| member.qpn != qpn);
        if self.entry.gid != *gid || self.entry.members.len() == count {
            return Ok(());
        }
        let is_empty = self.entry.members.is_empty();
        // Only `mlx4_core` is known to free an entry without emptying it first.
        if !is_empty || hca.card.format() != Format::ConnectX {
            self.entry.write(hca)?;
        }
        if !is_empty {
            return Ok(());
        }

        let Entry { index, next, .. } = self.entry;
        if has_previous {
            self.other.next = next;
            self.other.write(hca)?;
            self.chained.remove(&index);
        } else if next != 0 {
            // A chain must start in the hash table, so its second entry moves up.
            self.read_next(hca)?;
            self.other.index = index;
            self.other.write(hca)?;
            self.chained.remove(&next);
        } else {
            self.entry.clear(index);
            self.entry.write(hca)?;
        }
        Ok(())
    }
}

pub(super) struct Groups(Pin<KBox<Mutex<Table>>>);

impl Groups {
    pub(super) fn new(hca: &Hca) -> Result<Self> {
        let table = Table {
            chained: RBTree::new(),
            entry: Entry::new(hca)?,
            other: Entry::new(hca)?,
        };
        Ok(Self(KBox::pin_init(new_mutex!(table), GFP_KERNEL)?))
    }

    pub(super) fn join(&self, hca: &Hca, gid: &Gid, qpn: u32, block_loopback: bool) -> Result {
        let member = MgmMember {
            valid: hca.card.format() != Format::ConnectX,
            block_loopback,
            qpn,
        };
        self.0.lock().join(hca, gid, member)
    }

    /// A card that will not let a member go is stopped: it would go on writing the group's packets
    /// to whoever has that QP's number. One that has joined under two LIDs leaves twice, and the
    /// second time is no member.
    pub(super) fn leave(&self, hca: &Hca, gid: &Gid, qpn: u32) {
        if let Err(error) = self.0.lock().leave(hca, gid, qpn) {
            hca.card
                .stop(format_args!("leaving a multicast group failed: {error:?}"));
        }
    }
}
