// SPDX-License-Identifier: GPL-2.0

//! What posting to any queue has in common: going through a list, and ringing for it.

use crate::{
    ib::flush::Flusher,
    prelude::*,
    queue::{in_batches, Batch, Doorbells},
};
use kext::lock::ReadSection;
use rdma::wr::{RecvList, RecvWr, Requests};

/// A device, as its kernel queues need it.
pub(crate) trait Device {
    fn doorbells(&self) -> &Doorbells;

    fn flusher(&self) -> &Flusher;
}

/// Posts a list under its queue's lock. `add` puts the next request in a batch. If it is told that the
/// request must be plain, it leaves any other alone. `ring` announces a batch. On a stopped card the
/// flusher answers instead.
#[inline(always)]
pub(super) fn post<L: Requests, S: Default>(
    (device, section): (&impl Device, ReadSection<'_>),
    list: &mut L,
    mut add: impl FnMut(&mut L, bool, &mut Batch<S>) -> Option<Result>,
    ring: impl Fn(&Doorbells, &Batch<S>) -> Result,
) -> Result {
    // One plain request is the usual list, and has code of its own with no loop.
    if list.has_one() {
        let mut batch = Batch::default();
        if let Some(result) = add(list, true, &mut batch) {
            result?;
            return announce(device, section, &batch, &ring);
        }
    }
    list.apart(move |list| post_any(device, section, list, add, ring))
}

/// The same for receives. `add` is given each request.
#[inline(always)]
pub(super) fn post_receives(
    device: (&impl Device, ReadSection<'_>),
    list: &mut RecvList<'_>,
    mut add: impl FnMut(&RecvWr<'_>, &mut Batch<u8>) -> Result,
    ring: impl Fn(&Doorbells, &Batch<u8>) -> Result,
) -> Result {
    post(
        device,
        list,
        #[inline(always)]
        move |list, plain, batch| {
            list.with_next(
                plain,
                #[inline(always)]
                |request| add(request, batch),
            )
        },
        ring,
    )
}

#[inline(never)]
fn post_any<L: Requests, S: Default>(
    device: &impl Device,
    section: ReadSection<'_>,
    list: &mut L,
    mut add: impl FnMut(&mut L, bool, &mut Batch<S>) -> Option<Result>,
    ring: impl Fn(&Doorbells, &Batch<S>) -> Result,
) -> Result {
    list.apart(
        #[inline(always)]
        |list| {
            in_batches(
                // With `inline(always)` its several forms of a WQE would enter the loop before they have been
                // simplified, which more than doubles the time of the module's build.
                #[inline]
                |batch| add(list, false, batch),
                #[inline(always)]
                |batch| announce(device, section, batch, &ring),
            )
        },
    )
}

#[inline(always)]
fn announce<S>(
    device: &impl Device,
    section: ReadSection<'_>,
    batch: &Batch<S>,
    ring: &impl Fn(&Doorbells, &Batch<S>) -> Result,
) -> Result {
    if device.doorbells().are_open(section) {
        return ring(device.doorbells(), batch);
    }
    device.flusher().wake();
    Ok(())
}
