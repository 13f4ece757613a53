// SPDX-License-Identifier: GPL-2.0

//! The multicast group table on the card, whose entries are called MGMs.

mod chains;

use super::{
    commands::{MgidHash, ReadMgm, WriteMgm, MAX_MGM_SIZE},
    IcmFamily, Number,
};
use crate::prelude::*;
use chains::{Chains, Gid, Group, GroupTable};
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
struct CardTable<F> {
    /// The MGMs of the table's second half that are in use, by index.
    chained: RBTree<u32, Number>,
    /// Room for an MGM as the card gives it.
    bytes: KVec<u8>,
    hw: Arc<F>,
}

impl<F: MgmOps> GroupTable for CardTable<F> {
    const EMPTIES_BEFORE_FREEING: bool = F::EMPTIES_BEFORE_FREEING;

    fn hash_size(&self) -> u32 {
        self.hw.hca().plan.mcg.count / 2
    }

    fn hash(&mut self, gid: &Gid) -> Result<u32> {
        // The rest of the immediate output is reserved.
        Ok((self.hw.hca().engine.run(&MgidHash { gid })?.0 as u16).into())
    }

    fn read(&mut self, index: u32, group: &mut Group) -> Result {
        let hca = self.hw.hca();
        hca.engine.run_into(&ReadMgm { index }, &mut self.bytes)?;
        let header = Mgm::decode(&self.bytes);
        group.clear(index);
        (group.gid, group.next) = (header.gid, header.next_index);
        let members = self.bytes.get(Mgm::SIZE..).ok_or(EIO)?;
        let members = members.chunks_exact(MgmMember::SIZE).map(MgmMember::decode);
        let is_present = |(member, nth): &(MgmMember, u32)| match F::COUNTS_MEMBERS {
            true => *nth < header.members,
            false => member.valid,
        };
        let members = members.zip(0..max_members(&hca.plan));
        let mut present = members.take_while(is_present);
        present.try_for_each(|(member, _)| group.add(member))
    }

    fn write(&mut self, group: &Group) -> Result {
        let count = u32::try_from(group.members.len())?;
        let command = WriteMgm {
            index: group.index,
            header: Mgm {
                next_index: group.next,
                members: if F::COUNTS_MEMBERS { count } else { 0 },
                gid: group.gid,
                ..Default::default()
            },
            members: &group.members,
        };
        self.hw.hca().run(&command)
    }

    fn alloc(&mut self) -> Result<u32> {
        let number = self.hw.hca().pools.mcgs.alloc()?;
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

/// A card's multicast groups.
pub(crate) struct Groups<F>(Pin<KBox<Mutex<Chains<CardTable<F>>>>>);

impl<F: MgmOps> Groups<F> {
    pub(crate) fn new(hw: &Arc<F>) -> Result<Self> {
        let table = CardTable {
            chained: RBTree::new(),
            bytes: KVec::from_elem(0, MAX_MGM_SIZE, GFP_KERNEL)?,
            hw: hw.clone(),
        };
        let chains = Chains::new(table, max_members(&hw.hca().plan) as usize)?;
        Ok(Self(KBox::pin_init(new_mutex!(chains), GFP_KERNEL)?))
    }

    pub(crate) fn join(&self, gid: &Gid, qpn: u32, block_loopback: bool) -> Result {
        let member = MgmMember {
            valid: !F::COUNTS_MEMBERS,
            block_loopback,
            qpn,
        };
        self.0.lock().join(gid, member)
    }

    /// A card that will not let a member go is stopped: it would go on writing the group's packets
    /// to whoever gets that QPN next.
    pub(crate) fn leave(&self, gid: &Gid, qpn: u32) {
        let mut chains = self.0.lock();
        if let Err(error) = chains.leave(gid, qpn) {
            let state = chains.table.hw.hca().state();
            state.stop(format_args!("leaving a multicast group failed: {error:?}"));
        }
    }
}
