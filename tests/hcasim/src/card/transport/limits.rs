// SPDX-License-Identifier: GPL-2.0

//! Owns the checks of objects and their queues against a profile's limits.
//! [`crate::card::function::placement`] has those of whole tables.

use super::{
    qp::Attributes,
    receive_queue::SIZE_UNIT,
    send_queue::{Piece, Request, Work},
};
use crate::{
    card::{
        function::Function,
        outcome::{require, Outcome},
    },
    profile::{limit, Chip, Family, Profile},
};
use prm::wqe::Syndrome;

/// ConnectX keeps the bits of a PD from this one up for a virtual machine's number. iPXE sets them.
const CONNECTX_PD_BITS: u32 = 17;
/// The bytes of the smallest MTT segment, which Tavor counts in.
const TAVOR_MTT_SEGMENT: u64 = 64;

/// The size of a work queue.
#[derive(Clone, Copy)]
pub struct Shape {
    pub log_size: u8,
    /// Log2 of the step between WQEs, in [`SIZE_UNIT`]s.
    pub log_stride: u8,
}

impl Shape {
    /// WQEs of at most `wqe_size` bytes may lie the next power of two apart.
    fn check(self, queue: &str, log_max_size: u64, wqe_size: u64) -> Outcome {
        let (log_size, stride) = (self.log_size, (SIZE_UNIT as u64) << self.log_stride);
        require!(
            u64::from(log_size) <= log_max_size && stride <= wqe_size.next_power_of_two(),
            Parameter,
            BAD_PARAM,
            "{queue} of 2^{log_size} WQEs of {stride} bytes, with limits of 2^{log_max_size} and {wqe_size}"
        );
        Ok(())
    }
}

/// Whether `value` is at most 2 to the power of `log`.
fn at_most(value: u64, log: u64) -> bool {
    log >= 64 || value <= 1 << log
}

/// Requires that `number` is in a range of 2^`log_count`, and not among the first `reserved`.
fn check_number(kind: &str, number: u32, reserved: u64, log_count: u64) -> Outcome {
    require!(
        u64::from(number) >= reserved,
        Parameter,
        BAD_RESOURCE,
        "{kind} {number:#x} is firmware's"
    );
    require!(
        at_most(u64::from(number) + 1, log_count),
        Parameter,
        BAD_INDEX,
        "{kind} {number:#x}, with a limit of 2^{log_count}"
    );
    Ok(())
}

pub fn check_pd(profile: &Profile, pd: u32) -> Outcome {
    let pd = match profile.chip {
        Chip::Connectx => pd % (1 << CONNECTX_PD_BITS),
        _ => pd,
    };
    let reserved = limit!(profile, reserved_pds);
    check_number("PD", pd, reserved, limit!(profile, log_max_pds))
}

pub fn check_uar(function: &Function, uar: u32) -> Outcome {
    let log_area = 20 + limit!(function.profile, log_uar_area_mib);
    let log_count = log_area.saturating_sub(function.tables.placement.uar_shift.into());
    check_number(
        "UAR",
        uar,
        limit!(function.profile, reserved_uars),
        log_count,
    )
}

/// Checks the first MTT entry of a region, by its address in context memory.
pub fn check_mtt(function: &Function, address: u64) -> Outcome {
    let unit = match function.profile.chip {
        Chip::Tavor => TAVOR_MTT_SEGMENT,
        _ => size_of::<u64>() as u64,
    };
    let offset = address.wrapping_sub(function.tables.placement.mtt_base);
    require!(
        offset >= unit << limit!(function.profile, log_reserved_mtts),
        Parameter,
        BAD_RESOURCE,
        "the translation at {address:#x} is firmware's"
    );
    Ok(())
}

pub fn check_page_size(profile: &Profile, log_size: u32) -> Outcome {
    let least = limit!(profile, log_min_page_size);
    require!(
        u64::from(log_size) >= least,
        Parameter,
        BAD_PARAM,
        "pages of 2^{log_size} bytes, where the smallest has 2^{least}"
    );
    Ok(())
}

/// Checks a new QP. Tavor is not told the sizes of its queues.
pub fn check_qp(function: &Function, qp: &Attributes, sq: Shape, rq: Option<Shape>) -> Outcome {
    let profile = &function.profile;
    check_pd(&function.profile, qp.pd)?;
    check_uar(function, qp.uar)?;
    // One that receives no XRC messages has domain 0.
    let log_xrcds = profile.dev_cap.log_max_xrcds.into();
    check_number("XRC domain", qp.xrcd.into(), 0, log_xrcds)?;
    if profile.chip == Chip::Tavor {
        return Ok(());
    }
    let most = limit!(profile, log_max_qp_size);
    sq.check("a send queue", most, limit!(profile, max_sq_desc_size))?;
    rq.map_or(Ok(()), |rq| {
        rq.check("a receive queue", most, limit!(profile, max_rq_desc_size))
    })
}

/// Checks the reads and atomics that a QP may have in progress.
pub fn check_reads(profile: &Profile, qp: &Attributes) -> Outcome {
    let wanted = [qp.log_max_requester, qp.log_max_responder].map(u64::from);
    let caps = &profile.mlx5.hca_cap;
    let most = match profile.family {
        Family::Mlx5 => {
            [caps.log_max_requester_per_qp, caps.log_max_responder_per_qp].map(u64::from)
        }
        _ => [
            limit!(profile, log_max_requester_per_qp),
            limit!(profile, log_max_responder_per_qp),
        ],
    };
    require!(
            wanted[0] <= most[0] && wanted[1] <= most[1],
            Parameter,
            BAD_PARAM,
            "the reads of requester and responder have the logarithms {wanted:?}, with limits of {most:?}"
        );
    Ok(())
}

/// Checks an SRQ of a mem-free card or a ConnectX.
pub fn check_srq(profile: &Profile, shape: Shape, xrcd: u16) -> Outcome {
    let (profile, caps) = (profile, &profile.dev_cap);
    let (reserved, log_xrcds) = (caps.reserved_xrcds.into(), caps.log_max_xrcds.into());
    check_number("XRC domain", xrcd.into(), reserved, log_xrcds)?;
    // ib_mthca adds a spare WQE to a queue of the largest size, and rounds that up.
    let most = limit!(profile, log_max_srq_size) + u64::from(profile.chip == Chip::Memfree);
    shape.check("an SRQ", most, limit!(profile, max_rq_desc_size))
}

pub fn check_members(profile: &Profile, count: usize) -> Outcome {
    let most = limit!(profile, log_max_qps_per_mcg);
    require!(
        at_most(count as u64, most),
        Parameter,
        EXCEED_LIM,
        "a group of {count} QPs, with a limit of 2^{most}"
    );
    Ok(())
}

pub fn check_counter_set(profile: &Profile, index: u8) -> Outcome {
    let count = profile.dev_cap.max_counters;
    require!(
        u32::from(index) < count,
        Parameter,
        BAD_INDEX,
        "counter set {index} of {count}"
    );
    Ok(())
}

/// Makes a send request that passes a limit end with an error. A process can post one.
pub fn limit_request(profile: &Profile, mut request: Request) -> Request {
    if profile.family == Family::Mlx5 {
        // A WQE's size limits its entries, and a QP's context its messages.
        return request;
    }
    let caps = &profile.dev_cap;
    let entries = request.data.iter();
    let entries = entries.filter(|piece| matches!(piece, Piece::Entry(_)));
    let log_max_len = match (&request.work, profile.chip) {
        (Work::Datagram(_, Some(_)) | Work::RingFrame(Some(_)), _) => caps.log_max_gso_size.into(),
        (_, Chip::Connectx) => caps.log_max_message.into(),
        _ => u64::MAX,
    };
    if entries.count() as u64 > limit!(profile, max_sq_sg) {
        request.work = Work::Malformed(Syndrome::LOCAL_QP_OPERATION);
    } else if !at_most(request.len, log_max_len) {
        request.work = Work::Malformed(Syndrome::LOCAL_LENGTH);
    }
    request
}

/// The entries of a receive WQE that the card reads. Tavor has one limit for both queues.
pub fn max_scatter(profile: &Profile) -> usize {
    match profile.chip {
        _ if profile.family == Family::Mlx5 => usize::MAX,
        Chip::Tavor => profile.dev_lim.max_sq_sg.into(),
        _ => limit!(profile, max_rq_sg) as usize,
    }
}

/// Checks a port's number. The functions that take a `u8` need one that has passed.
pub fn port_number(profile: &Profile, number: u32) -> Outcome<u8> {
    require!(
        (1..=profile.ports().into()).contains(&number),
        Parameter,
        BAD_PARAM,
        "there is no port {number}"
    );
    Ok(number as u8)
}
