// SPDX-License-Identifier: GPL-2.0

//! Shows the fields of a reply as counters of the same names.

use crate::card::Card;
use kernel::prelude::*;

/// A stopped card has no counters. The error is the one that the core gives for a port's standard
/// counters, which monitors pass over.
pub(crate) fn check_readable(card: &Card) -> Result {
    match card.is_stopped() {
        true => Err(EINVAL),
        false => Ok(()),
    }
}

/// Declares `NAMES`, and `values`, which gives those fields of a `$reply` in the same order.
macro_rules! counters {
    ($reply:ty: $($field:ident),* $(,)?) => {
        static NAMES: &[rdma::counters::Counter] =
            &[$(rdma::counters::Counter::new(kernel::c_str!(stringify!($field)))),*];

        fn values(reply: &$reply) -> impl Iterator<Item = u64> {
            [$(u64::from(reply.$field)),*].into_iter()
        }
    };
}
pub(crate) use counters;
