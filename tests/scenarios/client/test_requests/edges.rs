// SPDX-License-Identifier: GPL-2.0

//! What the kernel's own clients do only when something has gone wrong, or at a limit.

use crate::{
    module_parameters,
    objects::{Cq, Domain, FastRegion, Request, Srq},
    Pair, SIGNALED, SOURCE, TARGET,
};
use kernel::prelude::*;
use rdma_bindings as c;

const PAGE: u32 = 0x1000;

/// Fails, with a line in the log, unless two values are equal.
macro_rules! same {
    ($found:expr, $wanted:expr, $($what:tt)*) => {{
        let (found, wanted) = ($found, $wanted);
        if found != wanted {
            pr_err!("{}: {found:?}, not {wanted:?}\n", fmt!($($what)*));
            return Err(EIO);
        }
    }};
}

fn id_and_status(wc: c::ib_wc) -> (u64, c::ib_wc_status) {
    // SAFETY: These requests have ids.
    (unsafe { wc.__bindgen_anon_1.wr_id }, wc.status)
}

impl Pair<'_> {
    /// Delivers a message, and leaves the receiver's completion in its CQ.
    fn deliver(&self, id: u64, gather: &[c::ib_sge], scatter: &[c::ib_sge]) -> Result {
        self.receiver.receive(scatter, 1, id)?;
        let send = Request::new(c::IB_WR_SEND, gather).with_flags(SIGNALED);
        self.sender.send(&mut [send.with_id(id)])?;
        same!(
            id_and_status(self.cqs[0].wait()?),
            (id, c::IB_WC_SUCCESS),
            "the send into {} entries",
            scatter.len()
        );
        Ok(())
    }
}

/// Two QPs complete on one CQ, and one is destroyed. Its completions go, and the other's stay in
/// order. In all, the CQ goes round, and an SRQ runs out unless it gets the purged WQEs back.
fn purge(domain: &Domain, cqs: &[Cq<'_>; 2], srq: Option<&Srq<'_>>) -> Result {
    let pair = || Pair::new(domain, cqs, c::IB_QPT_RC, srq, |_| {});
    let (gather, scatter) = ([domain.entry(SOURCE, 1)], [domain.entry(TARGET, 1)]);
    let staying = pair()?;
    // A bit is set for each message of the QP that goes.
    for pattern in [0xfff0_u16, 0x0fff, 0x8001, 0xa5c3, 0xffff, 0x0000, 0x3c6a] {
        let goes = |id: u64| pattern & (1 << id) != 0;
        let going = pair()?;
        for id in 0..u16::BITS.into() {
            let pair = if goes(id) { &going } else { &staying };
            pair.deliver(id, &gather, &scatter)?;
        }
        drop(going);
        let left = (0..u16::BITS.into()).filter(|&id| !goes(id));
        for wanted in Iterator::chain(left.map(|id| Some((id, c::IB_WC_SUCCESS))), [None]) {
            same!(
                cqs[1].poll()?.map(id_and_status),
                wanted,
                "after purging {pattern:#06x}"
            );
        }
    }
    Ok(())
}

/// One request of a list fails. Those before it succeed, and those after it are flushed.
fn failure_in_a_list(domain: &Domain, cqs: &[Cq<'_>; 2]) -> Result {
    const IDS: [u64; 4] = [0, 1, 2, 3];
    for bad in IDS {
        let pair = Pair::new(domain, cqs, c::IB_QPT_RC, None, |_| {})?;
        pair.sender.send(&mut IDS.map(|id| {
            let (address, key) = domain.remote(TARGET);
            let write = Request::new(c::IB_WR_RDMA_WRITE, &[domain.entry(SOURCE, 8)]);
            let key = if id == bad { !key } else { key };
            write.at((address, key)).with_id(id).with_flags(SIGNALED)
        }))?;
        for id in IDS {
            let status = match id.cmp(&bad) {
                core::cmp::Ordering::Less => c::IB_WC_SUCCESS,
                core::cmp::Ordering::Equal => c::IB_WC_REM_ACCESS_ERR,
                core::cmp::Ordering::Greater => c::IB_WC_WR_FLUSH_ERR,
            };
            same!(
                id_and_status(cqs[0].wait()?),
                (id, status),
                "when request {bad} of a list fails"
            );
        }
    }
    Ok(())
}

/// A fast registration takes as many pages as its region was made for, and no more.
fn page_lists(domain: &Domain) -> Result {
    // `mlx5_ib` rounds the capacity up.
    let unit = if domain.is_mlx5() { 4 } else { 1 };
    for capacity in [1u32, 3, 4, 511].map(|pages| pages.next_multiple_of(unit)) {
        let region = FastRegion::new(domain, capacity)?;
        // `ib_sg_to_pages` cuts a longer list before the last page that was taken.
        for (pages, mapped) in [(capacity + 1, capacity - 1), (capacity, capacity)] {
            // It is never posted, so the memory need not be there.
            let registration = region.registration(0, pages * PAGE, 0);
            same!(
                registration.map(|_| region.length() / u64::from(PAGE)),
                (mapped > 0).then_some(u64::from(mapped)).ok_or(ENOMEM),
                "pages mapped of {pages}"
            );
        }
    }
    Ok(())
}

/// An entry of no bytes has no effect, wherever it is in a list. Its key is no region's.
fn empty_entries(domain: &Domain, cqs: &[Cq<'_>; 2], srq: Option<&Srq<'_>>) -> Result {
    const LENGTH: u32 = 33;
    let pair = Pair::new(domain, cqs, c::IB_QPT_RC, srq, |_| {})?;
    for place in 0..3 {
        let list = |offset| {
            let mut list = [c::ib_sge::default(); 3];
            list[place] = domain.entry(offset, LENGTH);
            list
        };
        pair.deliver(0, &list(SOURCE), &list(TARGET))?;
        let wc = cqs[1].wait()?;
        same!(
            (wc.status, wc.byte_len),
            (c::IB_WC_SUCCESS, LENGTH),
            "with only entry {place} not empty"
        );
    }
    Ok(())
}

pub(crate) fn check(domain: &Domain) -> Result {
    let (cqs, srq) = ([Cq::new(domain)?, Cq::new(domain)?], Srq::new(domain)?);
    for srq in [None, Some(&srq)] {
        purge(domain, &cqs, srq)?;
        if module_parameters::empty_entries.value() {
            empty_entries(domain, &cqs, srq)?;
        }
    }
    if domain.has_fast_registration() {
        page_lists(domain)?;
    }
    failure_in_a_list(domain, &cqs)
}
