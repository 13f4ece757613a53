// SPDX-License-Identifier: GPL-2.0

//! What the families' counters have in common.
//!
//! The reset of a stopped card clears its counters, so they read as 0 with no command. An error would
//! make a monitor drop the other cards' readings too.

use crate::pci::CardState;
use kernel::prelude::*;
use prm::{
    mad::{Class, MadHeader, Method, MAD_SIZE},
    Layout,
};
use rdma::mad::{Outcome, Request};

/// Fills `values` by `read`, unless the card is stopped.
pub(super) fn unless_cleared(
    state: &CardState,
    values: &mut [u64],
    read: impl FnOnce(&mut [u64]) -> Result,
) -> Result {
    values.fill(0);
    match state.is_stopped() {
        true => Ok(()),
        false => read(values),
    }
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

        fn values(reply: &$reply) -> impl Iterator<Item = u64> {
            [$(u64::from(reply.$field)),*].into_iter()
        }
    };
}
pub(super) use counters;
