// SPDX-License-Identifier: GPL-2.0

//! Multicast groups.
//!
//! The first half of the card's table is a hash table. A group whose place is taken gets an entry
//! in the second half, chained from that place. The card reads the table all the while, so an entry
//! is written before it is linked, and unlinked before it is cleared.

use crate::{
    cmd::commands::{MgidHash, ReadMgm, WriteMgm},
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

/// An entry of the table. One with no members is free.
#[derive(Default)]
struct Entry {
    index: u32,
    gid: Gid,
    next: u32,
    members: KVec<MgmMember>,
}

impl Entry {
    fn read(hca: &Hca, index: u32) -> Result<Self> {
        let bytes = hca.card.run(&ReadMgm { index })?.0;
        let header = Mgm::decode(&bytes);
        // ConnectX counts its members, and InfiniHost marks them.
        let counted = hca.card.format() == Format::ConnectX;
        let mut members = KVec::new();
        for nth in 0..max_members(hca) {
            let offset = Mgm::SIZE + nth as usize * MgmMember::SIZE;
            let member = MgmMember::decode(bytes.get(offset..).ok_or(EIO)?);
            let present = if counted {
                nth < header.members
            } else {
                member.valid
            };
            if !present {
                break;
            }
            members.push(member, GFP_KERNEL)?;
        }
        Ok(Self {
            index,
            gid: header.gid,
            next: header.next_index,
            members,
        })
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

/// The entries of the second half that are in use, by index. The lock covers the whole table.
pub(super) struct Groups(Pin<KBox<Mutex<Chained>>>);

type Chained = RBTree<u32, Number>;

/// Gives the entry for `gid`, or else the last of its chain, and the entry before that one.
fn find(hca: &Hca, chained: &Chained, gid: &Gid) -> Result<(Entry, Option<Entry>)> {
    let half = hca.plan.mcg.count / 2;
    let hash = u32::from(hca.card.run(&MgidHash { gid })?.0 as u16);
    let (mut entry, mut previous) = (
        Entry::read(hca, Some(hash).filter(|&hash| hash < half).ok_or(EIO)?)?,
        None,
    );
    // The links come from the card, so they may lead anywhere, or round in a circle.
    for _ in 0..=half {
        if entry.next == 0 || entry.gid == *gid {
            return Ok((entry, previous));
        }
        let next = Entry::read(hca, chained.get(&entry.next).ok_or(EIO)?.value)?;
        previous = Some(core::mem::replace(&mut entry, next));
    }
    Err(EIO)
}

impl Groups {
    pub(super) fn new() -> Result<Self> {
        Ok(Self(KBox::pin_init(new_mutex!(RBTree::new()), GFP_KERNEL)?))
    }

    pub(super) fn join(&self, hca: &Hca, gid: &Gid, qpn: u32, block_loopback: bool) -> Result {
        let mut chained = self.0.lock();
        let member = MgmMember {
            valid: hca.card.format() != Format::ConnectX,
            block_loopback,
            qpn,
        };
        let (mut entry, _) = find(hca, &chained, gid)?;

        if entry.gid == *gid || entry.members.is_empty() {
            if entry.members.iter().any(|known| known.qpn == qpn) {
                return Ok(());
            }
            if entry.members.len() >= max_members(hca) as usize {
                return Err(ENOMEM);
            }
            entry.gid = *gid;
            entry.members.push(member, GFP_KERNEL)?;
            return entry.write(hca);
        }

        let number = hca.pools.mcgs.alloc()?;
        let added = Entry {
            index: number.value,
            gid: *gid,
            next: 0,
            members: KVec::from_elem(member, 1, GFP_KERNEL)?,
        };
        chained.try_create_and_insert(added.index, number, GFP_KERNEL)?;
        entry.next = added.index;
        added
            .write(hca)
            .and_then(|()| entry.write(hca))
            .inspect_err(|_| drop(chained.remove(&added.index)))
    }

    /// The core cannot destroy a queue pair that is still a member, so a card that will not let
    /// one go is stopped. One that has joined under two LIDs leaves twice, and the second time is
    /// no member.
    pub(super) fn leave(&self, hca: &Hca, gid: &Gid, qpn: u32) {
        if let Err(error) = self.remove(hca, gid, qpn) {
            hca.card
                .stop(format_args!("leaving a multicast group failed: {error:?}"));
        }
    }

    fn remove(&self, hca: &Hca, gid: &Gid, qpn: u32) -> Result {
        let mut chained = self.0.lock();
        let (mut entry, previous) = find(hca, &chained, gid)?;
        let count = entry.members.len();
        entry.members.retain(|member| member.qpn != qpn);
        if entry.gid != *gid || entry.members.len() == count {
            return Ok(());
        }
        if !entry.members.is_empty() {
            return entry.write(hca);
        }

        let freed = match previous {
            Some(previous) => {
                Entry {
                    next: entry.next,
                    ..previous
                }
                .write(hca)?;
                entry.index
            }
            // A chain must start in the hash table, so its second entry moves up.
            None if entry.next != 0 => {
                let second = Entry::read(hca, chained.get(&entry.next).ok_or(EIO)?.value)?;
                Entry {
                    index: entry.index,
                    ..second
                }
                .write(hca)?;
                entry.next
            }
            None => entry.index,
        };
        // The entry stays mapped until it has been cleared.
        let _number = chained.remove(&freed);
        Entry {
            index: freed,
            ..Default::default()
        }
        .write(hca)
    }
}
