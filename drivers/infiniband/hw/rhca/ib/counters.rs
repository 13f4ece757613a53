// SPDX-License-Identifier: GPL-2.0

//! What the families' counters have in common.
//!
//! The reset of a stopped card clears its counters, so they read as 0 with no command. An error would
//! make a monitor drop the other cards' readings too.

use crate::{pci::CardState, prelude::*};
use prm::mad::{
    Class, ClassPortInfo, MadHeader, Method, PerformanceAttribute as Attribute, PortCounters,
    PortCountersExtended, EXTENDED_COUNTERS, MAD_SIZE, PMA_DATA,
};
use rdma::mad::{Mad, Outcome, Request};

/// The performance attributes count data in words of this many bytes.
pub(super) const WORD: u64 = 4;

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

/// Fills in the `reply` to a Get of a performance attribute, for a port whose agent cannot. That is how
/// the core reads `counters`.
pub(super) fn answer(
    mut reply: Mad,
    basic: impl FnOnce() -> Result<PortCounters>,
    extended: impl FnOnce() -> Result<PortCountersExtended>,
) -> Result<Outcome> {
    let attribute = Attribute(MadHeader::decode(&reply).attribute);
    let data = &mut reply[PMA_DATA..];
    match attribute {
        Attribute::CLASS_PORT_INFO => ClassPortInfo {
            capability_mask: EXTENDED_COUNTERS,
            ..Default::default()
        }
        .encode_into(data),
        Attribute::PORT_COUNTERS => basic()?.encode_into(data),
        Attribute::PORT_COUNTERS_EXTENDED => extended()?.encode_into(data),
        _ => return Ok(Outcome::Ignored),
    }
    Ok(Outcome::Reply(reply))
}

/// The same `traffic` in the counters of 32 bits, which stop at their largest value.
pub(super) fn narrowed(traffic: PortCountersExtended) -> PortCounters {
    let narrow = |count| u32::try_from(count).unwrap_or(u32::MAX);
    PortCounters {
        port: traffic.port,
        transmit_words: narrow(traffic.transmit_words),
        receive_words: narrow(traffic.receive_words),
        transmit_packets: narrow(traffic.transmit_packets),
        receive_packets: narrow(traffic.receive_packets),
        ..Default::default()
    }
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
