// SPDX-License-Identifier: GPL-2.0

//! The multicast group table on the card, whose entries are called MGMs.

mod chains;

pub(crate) use chains::Key;

use super::{
    commands::{MgidHash, ReadMgm, WriteMgm, MAX_MGM_SIZE},
    IcmFamily, Number, Pool,
};
use crate::{cmd::Engine, prelude::*};
use chains::{Chains, Group, GroupTable};
use kernel::rbtree::RBTree;
use prm::{
    cmd::{Mgm, MgmMember},
    profile::Plan,
};

/// The part of a family that knows its MGMs.
pub(crate) trait MgmOps: IcmFamily {
    /// An MGM's header counts its members. Otherwise each member has a valid bit.
    const COUNTS_MEMBERS: bool;
    /// An MGM that loses its last member is written so before it is freed.
    const EMPTIES_BEFORE_FREEING: bool;
}

/// The most QPs in one group.
pub(crate) fn max_members(plan: &Plan) -> u32 {
    (plan.mcg.entry_size - Mgm::SIZE as u32) / MgmMember::SIZE as u32
}

/// The table, as firmware commands reach it.
struct CardTable {
    /// The MGMs of the table's second half that are in use, by index.
    chained: RBTree<u32, Number>,
    /// Room for an MGM as the card gives it.
    bytes: KVec<u8>,
    hash_size: u32,
    max_members: u32,
    counts_members: bool,
    empties_before_freeing: bool,
    pool: Arc<Pool>,
    engine: Arc<Engine>,
}

impl GroupTable for CardTable {
    fn empties_before_freeing(&self) -> bool {
        self.empties_before_freeing
    }

    fn hash_size(&self) -> u32 {
        self.hash_size
    }

    fn hash(&mut self, key: &Key) -> Result<u32> {
        // The rest of the immediate output is reserved.
        let (gid, protocol) = (&key.gid, key.protocol);
        Ok((self.engine.run(&MgidHash { gid, protocol })?.0 as u16).into())
    }

    fn read(&mut self, index: u32, group: &mut Group) -> Result {
        self.engine.run_into(&ReadMgm { index }, &mut self.bytes)?;
        let header = Mgm::decode(&self.bytes);
        group.clear(index);
        (group.key.gid, group.next) = (header.gid, header.next_index);
        group.key.protocol = header.protocol * u8::from(self.counts_members);
        let members = self.bytes.get(Mgm::SIZE..).ok_or(EIO)?;
        let members = members.chunks_exact(MgmMember::SIZE).map(MgmMember::decode);
        let is_present = |(member, nth): &(MgmMember, u32)| match self.counts_members {
            true => *nth < header.members,
            false => member.valid,
        };
        let mut present = members.zip(0..self.max_members).take_while(is_present);
        present.try_for_each(|(member, _)| group.add(member))
    }

    fn write(&mut self, group: &Group) -> Result {
        let count = u32::try_from(group.members.len())?;
        let command = WriteMgm {
            index: group.index,
            header: Mgm {
                next_index: group.next,
                protocol: group.key.protocol,
                members: if self.counts_members { count } else { 0 },
                gid: group.key.gid,
            },
            members: &group.members,
        };
        self.engine.run(&command).map(drop)
    }

    fn alloc(&mut self) -> Result<u32> {
        let number = self.pool.alloc()?;
        let index = number.value;
        self.chained
            .try_create_and_insert(index, number, GFP_KERNEL)?;
        Ok(index)
    }

    fn is_allocated(&self, index: u32) -> bool {
        self.chained.get(&index).is_some()
    }

    fn free(&mut self, index: u32) {
        self.chained.remove(&index);
    }
}

/// A card's multicast groups. All of its clients share them.
pub(crate) struct Groups(Pin<KBox<Mutex<Chains<CardTable>>>>);

impl Groups {
    pub(super) fn new<F: MgmOps>(
        engine: &Arc<Engine>,
        plan: &Plan,
        pool: &Arc<Pool>,
    ) -> Result<Self> {
        let table = CardTable {
            chained: RBTree::new(),
            bytes: KVec::from_elem(0, MAX_MGM_SIZE, GFP_KERNEL)?,
            hash_size: plan.mcg.count / 2,
            max_members: max_members(plan),
            counts_members: F::COUNTS_MEMBERS,
            empties_before_freeing: F::EMPTIES_BEFORE_FREEING,
            pool: pool.clone(),
            engine: engine.clone(),
        };
        let chains = Chains::new(table, max_members(plan) as usize)?;
        Ok(Self(KBox::pin_init(new_mutex!(chains), GFP_KERNEL)?))
    }

    pub(crate) fn join(&self, key: impl Into<Key>, qpn: u32, block_loopback: bool) -> Result {
        let mut chains = self.0.lock();
        let member = MgmMember {
            valid: !chains.table.counts_members,
            block_loopback,
            qpn,
        };
        chains.join(key.into(), member)
    }

    /// A card that will not let a member go is stopped: it would go on writing the group's packets
    /// to whoever gets that QPN next.
    pub(crate) fn leave(&self, key: impl Into<Key>, qpn: u32) {
        let mut chains = self.0.lock();
        if let Err(error) = chains.leave(key.into(), qpn) {
            let state = &chains.table.engine.state;
            state.stop(format_args!("leaving a multicast group failed: {error:?}"));
        }
    }
}
