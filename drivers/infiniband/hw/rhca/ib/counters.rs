// SPDX-License-Identifier: GPL-2.0

//! What the families' counters have in common.
//!
//! The reset of a stopped card clears its counters, so they read as 0 with no command. An error would
//! make a monitor drop the other cards' readings too.

use crate::{pci::CardState, prelude::*};
use prm::mad::{Class, MadHeader, Method, MAD_SIZE};
use rdma::mad::{Outcome, Request};

/// Fills `out` with the values that `read` gives, or on a stopped card with zeros.
pub(super) fn unless_cleared<I: Iterator<Item = u64>>(
    state: &CardState,
    out: &mut [u64],
    read: impl FnOnce() -> Result<I>,
) -> Result {
    out.fill(0);
    if !state.is_stopped() {
        out.iter_mut()
            .zip(read()?)
            .for_each(|(to, from)| *to = from);
    }
    Ok(())
}

/// The reply if `request` asks for the standard counters of a stopped card.
pub(super) fn cleared_reply(state: &CardState, request: &Request) -> Option<Outcome> {
    let header = MadHeader::decode(&request.mad);
    let asks = (header.class, header.method) == (Class::PERFORMANCE, Method::GET);
    (asks && state.is_stopped()).then(|| {
        let mut reply = [0; MAD_SIZE];
        MadHeader {
            method: Method::GET_RESPONSE,
            ..header
        }
        .encode_into(&mut reply);
        Outcome::Reply(reply)
    })
}

/// Declares `NAMES`, and `values`, which returns those fields of a `$reply` in the same order.
macro_rules! counters {
    ($reply:ty: $($field:ident),* $(,)?) => {
        static NAMES: &[rdma::counters::Counter] =
            &[$(rdma::counters::Counter::new(kernel::c_str!(stringify!($field)))),*];

        fn values(reply: $reply) -> impl Iterator<Item = u64> {
            [$(u64::from(reply.$field)),*].into_iter()
        }
    };
}
pub(super) use counters;
