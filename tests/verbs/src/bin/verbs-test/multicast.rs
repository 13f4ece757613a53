// SPDX-License-Identifier: GPL-2.0

//! Multicast groups, on one card: it hands its own datagrams to its own members.

use crate::rig::*;
use crate::{same, Options};
use anyhow::{ensure, Context, Result};
use std::io::Write;
use verbs::sys::*;
use verbs::{Ah, Cq, Qp, Work};

pub const LID: u16 = 0xc0fe;
/// Among this many groups, some twenty pairs share one of the table's 4096 hash buckets.
const GROUPS: usize = 400;

pub fn random_group() -> [u8; 16] {
    let mut gid = fastrand::u128(..).to_be_bytes();
    gid[..2].copy_from_slice(&[0xff, 0x12]);
    gid
}

struct Member {
    qp: Qp,
    cq: Cq,
}

/// A group, and which of the two members are in it.
type Group = ([u8; 16], [bool; 2]);

/// Sends to each group. A datagram that reaches a wrong member is found by its number.
fn check_delivery(end: &End, sender: &Qp, members: &[Member], groups: &[Group]) -> Result<()> {
    for (number, (gid, joined)) in (0..).zip(groups) {
        let ah = Ah::new(
            &end.pd,
            global(
                ibv_ah_attr {
                    dlid: LID,
                    ..end.path()
                },
                *gid,
            ),
        )?;
        sender.send(
            Work::new(0, IBV_WR_SEND_WITH_IMM, &[])
                .immediate(number)
                .to(&ah, 0xff_ffff, QKEY),
        )?;
        end.cq.success(0)?;
        for (member, _) in members.iter().zip(joined).filter(|(_, &joined)| joined) {
            same!(
                member
                    .cq
                    .success(0)
                    .with_context(|| format!("group {number}"))?
                    .immediate(),
                number
            );
            member.qp.receive(0, &[end.mr.sge(0..GRH)])?;
        }
    }
    members
        .iter()
        .try_for_each(|member| member.cq.expect_none())
}

pub fn chains(options: &Options) -> Result<()> {
    let mut end = End::open(options)?;
    let mut members = Vec::new();
    for _ in 0..2 {
        let qp = end.datagram_qp()?;
        (0..8).try_for_each(|_| qp.receive(0, &[end.mr.sge(0..GRH)]))?;
        members.push(Member {
            qp,
            cq: std::mem::replace(&mut end.cq, Cq::new(&end.context, 16)?),
        });
    }
    let sender = end.datagram_qp()?;
    let set = |(gid, joined): &mut Group, member: usize, wanted: bool| {
        if std::mem::replace(&mut joined[member], wanted) == wanted {
            return Ok(());
        }
        members[member]
            .qp
            .set_member(*gid, LID, wanted)
            .with_context(|| format!("membership {wanted} in {gid:02x?}"))
    };

    let mut groups: Vec<Group> = (0..GROUPS).map(|_| (random_group(), [false; 2])).collect();
    for group in &mut groups {
        set(group, 0, true)?;
        set(group, 1, fastrand::u8(..4) == 0)?;
    }
    // Leaving in another order takes entries from the heads, the middles and the ends of chains.
    fastrand::shuffle(&mut groups);
    let left = groups[..GROUPS / 2]
        .iter_mut()
        .try_for_each(|group| set(group, 0, false));
    let delivered = left.and_then(|()| check_delivery(&end, &sender, &members, &groups));
    // A queue pair cannot be destroyed while it is a member.
    for group in &mut groups {
        set(group, 0, false)?;
        set(group, 1, false)?;
    }
    delivered?;
    check_delivery(&end, &sender, &members, &groups[GROUPS - 20..])
}

/// The core takes each LID for a membership of its own, and must be able to end both.
pub fn two_lids(options: &Options) -> Result<()> {
    let (qp, gid) = (End::open(options)?.datagram_qp()?, random_group());
    for member in [true, false] {
        qp.set_member(gid, LID, member)?;
        qp.set_member(gid, LID + 1, member)?;
    }
    Ok(())
}

/// Leaving a group succeeds whichever allocation fails. The kernel must have fault injection.
pub fn leave_without_memory(options: &Options) -> Result<()> {
    let context = verbs::Context::open(Some(&options.device))?;
    let (pd, cq) = (verbs::Pd::new(&context)?, Cq::new(&context, 1)?);
    let cap = ibv_qp_cap {
        max_send_wr: 1,
        max_recv_wr: 1,
        max_send_sge: 1,
        max_recv_sge: 1,
        max_inline_data: 0,
    };
    let (qp, gid) = (Qp::new(&pd, IBV_QPT_UD, &cq, None, cap)?, random_group());
    let file = std::fs::File::create(crate::fuzz::FAIL_NTH)?;
    let failing = |nth: u32, member| -> Result<std::io::Result<()>> {
        (&file).write_all(nth.to_string().as_bytes())?;
        let result = qp.set_member(gid, LID, member);
        (&file).write_all(b"0")?;
        Ok(result)
    };
    ensure!(failing(1, true)?.is_err(), "no allocation fails");
    for nth in 1..=6 {
        qp.set_member(gid, LID, true)?;
        failing(nth, false)?.with_context(|| format!("leaving without allocation {nth}"))?;
    }
    Ok(qp
        .set_member(gid, LID, true)
        .and_then(|()| qp.set_member(gid, LID, false))?)
}
