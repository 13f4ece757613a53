// SPDX-License-Identifier: GPL-2.0

//! The order in which a driver may change a chain of the multicast table.

use super::{host::Host, CHIPS};
use crate::{profile::Chip, stats::Rule};
use prm::{
    cmd::{Mgm, MgmMember, Opcode},
    Layout,
};

const HASH_SIZE: u32 = 8;
const CHAINED: u32 = HASH_SIZE + 1;

/// An entry's index, its group, and the index that it links to. The GID 0 has no member.
type Write = (u32, [u8; 16], u32);

fn write(host: &mut Host, (index, gid, next_index): Write) {
    let (connectx, used) = (host.chip() == Chip::Connectx, gid != [0; 16]);
    let header = Mgm {
        next_index,
        members: (connectx && used).into(),
        gid,
        ..Default::default()
    };
    let member = MgmMember {
        valid: !connectx && used,
        ..Default::default()
    };
    let entry = [&header.encode()[..], &member.encode()].concat();
    host.command(Opcode::WRITE_MGM, index, &entry);
}

#[test]
fn an_entry_is_linked_only_while_it_holds_its_group() {
    let (first, second) = ([0xff; 16], [0xfe; 16]);
    let head = crc32fast::hash(&second) % HASH_SIZE;
    let (add, clear) = ((CHAINED, second, 0), (CHAINED, [0; 16], 0));
    let (link, unlink) = ((head, first, CHAINED), (head, first, 0));
    let orders: [(&[Write], &[Rule]); 4] = [
        (&[add, link, unlink, clear], &[]),
        (&[link], &[Rule::Order]),
        (&[add, clear, link], &[Rule::Order]),
        (&[add, link, clear], &[Rule::Order]),
    ];
    for card in CHIPS {
        for (writes, broken) in orders {
            let mut host = Host::open(card);
            writes.iter().for_each(|&entry| write(&mut host, entry));
            assert_eq!(host.rules(), broken, "{card}: {writes:x?}");
        }
    }
}
