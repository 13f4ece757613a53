// SPDX-License-Identifier: GPL-2.0

//! Posting the kernel's sends, and the trait by which a family builds their WQEs.

use super::{ah::Ah, gsi::SpecialQp, IbDevice, MadHeaders, Mr, MrVerbs, Verbs};
use crate::{
    ib::{datapath::WorkQueues, ports::Ports, qp_state::QpSetup},
    icm::QpOps,
    prelude::*,
    queue::SendQueue,
};
use prm::wqe::DatagramSegment;
use rdma::{
    qp_attr::QpType,
    roce::Framing,
    wr::{Destination, SendList, SendWr},
};

/// A kernel client's send.
pub(crate) type SendRequest<'a, F> = SendWr<'a, Mr<F>, Ah>;

/// The part of a family that builds send WQEs.
pub(crate) trait SendVerbs: QpOps + MrVerbs {
    /// Writes all of WQE `counter` but the words that hand it to the card. A send on QP0 or QP1 comes
    /// with its `mad` headers. `signal_all` is that of the QP.
    fn write_wqe(
        sq: &Self::Sq,
        counter: u32,
        request: &SendRequest<'_, Self>,
        mad: Option<&MadHeaders>,
        signal_all: bool,
    ) -> Result<<Self::Sq as SendQueue>::Summary>;
}

#[inline(always)]
pub(crate) fn datagram_segment(to: &Destination<'_, Ah>) -> DatagramSegment {
    DatagramSegment {
        av: to.ah.vector,
        qpn: to.qpn,
        qkey: to.qkey,
    }
}

/// The headers of a `request` on QP0 or QP1.
fn mad_headers<F: Verbs>(
    ports: &Ports<F>,
    setup: &QpSetup,
    special: &mut SpecialQp,
    request: &SendRequest<'_, F>,
    list: &SendList<'_, IbDevice<F>>,
) -> Result<MadHeaders> {
    let to = request.destination.as_ref().ok_or(EINVAL)?;
    let framing = to.ah.attr.ethernet.map(|route| route.framing);
    if framing.is_some() != ports.has_netdev(setup.special_port)
        || framing.is_some_and(Framing::is_v2) != setup.is_v2_gsi
    {
        return Err(EINVAL);
    }
    to.ah.admit_mad(ports.hw.hca().state(), setup.kind)?;
    let vl = F::gsi_vl(&ports.get(setup.special_port)?.state, to.ah.attr.sl);
    let (vl, pkey_index) = match setup.kind {
        QpType::Gsi => (Some(vl), to.pkey_index),
        _ => (None, special.pkey_index),
    };
    let pkey = list.pkey(setup.special_port, pkey_index)?;
    special.headers(request, to, vl, pkey, setup.shown_qpn())
}

pub(super) fn post<F: Verbs>(
    device: &IbDevice<F>,
    queues: &WorkQueues<F>,
    requests: &mut SendList<'_, IbDevice<F>>,
) -> Result {
    let (doorbells, flusher) = (&device.hw.hca().doorbells, &device.events.flusher);
    let (sq, setup) = (&queues.sq, &queues.setup);
    queues.post_send(
        doorbells,
        flusher,
        requests,
        |special, counter, request, list| {
            let headers;
            let mad = match setup.kind.is_special() {
                true => {
                    headers = mad_headers(&device.ports, setup, special, request, list)?;
                    Some(&headers)
                }
                false => None,
            };
            F::write_wqe(sq, counter, request, mad, setup.signal_all)
        },
    )
}
