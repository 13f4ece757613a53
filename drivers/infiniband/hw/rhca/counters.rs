// SPDX-License-Identifier: GPL-2.0

//! Shows the fields of a reply as counters of the same names.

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
