// SPDX-License-Identifier: GPL-2.0

//! Owns the commands that put a QP in a multicast group, and take it out.

use super::{
    call::{named, payload, Call},
    firmware::Parts,
};
use crate::card::outcome::{Outcome, Refusal};
use prm::{
    cmd::MgmMember,
    mlx5::{MulticastGroup, Status},
};

pub fn attach(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let (qpn, MulticastGroup { gid }) = (named(function, call)?, payload(function, call)?);
    let block_loopback = objects.qp(qpn)?.context.block_multicast_loopback;
    let (caps, groups) = (call.caps, &mut transport.groups.attached);
    let members = groups.get(&gid).map_or(&[][..], Vec::as_slice);
    if members.iter().any(|member| member.qpn == qpn) {
        return Ok(());
    }
    // A driver keeps no count, so it is firmware that says when there is no room.
    let no_group = members.is_empty() && groups.len() as u64 >= 1 << caps.log_max_groups.min(32);
    if no_group || members.len() as u64 >= caps.max_qps_per_group.into() {
        return Err(Refusal::blameless(Status::EXCEED_LIM.0));
    }
    groups.entry(gid).or_default().push(MgmMember {
        valid: true,
        block_loopback,
        qpn,
    });
    Ok(())
}

pub fn detach(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let (qpn, MulticastGroup { gid }) = (named(function, call)?, payload(function, call)?);
    objects.qp(qpn)?;
    let (groups, no_member) = (&mut transport.groups.attached, || {
        Refusal::blameless(Status::BAD_PARAM.0)
    });
    let members = groups.get_mut(&gid).ok_or_else(no_member)?;
    members.remove(
        members
            .iter()
            .position(|member| member.qpn == qpn)
            .ok_or_else(no_member)?,
    );
    if members.is_empty() {
        groups.remove(&gid);
    }
    Ok(())
}
