// SPDX-License-Identifier: GPL-2.0

//! What the families' counters have in common.
//!
//! The reset of a stopped card clears its counters, so they read as 0 with no command. An error would
//! make a monitor drop the other cards' readings too.

use crate::{pci::CardState, prelude::*};
use prm::mad::{Class, MadHeader, Method, MAD_SIZE};
use rdma::mad::Request;

/// Fills `out` with the values that `read` gives, or on a stopped card with zeros.
pub(super) fn unless_cleared<I: Iterator<Item = u64>>(
    state: &CardState,
    out: &mut [u64],
    read: impl FnOnce() -> Result<I>,
) -> Result {
    out.fill(0);
    if !state.is_stopped() {
        for (to, from) in out.iter_mut().zip(read()?) {
            *to = from;
        }
    }
    Ok(())
}

/// A reply with no data to `request`, if that is a Get of a performance attribute.
pub(super) fn empty_reply(request: &Request) -> Option<[u8; MAD_SIZE]> {
    let (mut header, mut reply) = (MadHeader::decode(&request.mad), [0; MAD_SIZE]);
    let asks = (header.class, header.method) == (Class::PERFORMANCE, Method::GET);
    header.method = Method::GET_RESPONSE;
    header.encode_into(&mut reply);
    asks.then_some(reply)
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
