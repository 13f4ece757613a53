// SPDX-License-Identifier: GPL-2.0

//! Posting the kernel's sends, and the trait by which a family builds their WQEs.

use super::{gsi::SpecialQp, IbDevice, MadHeaders, Mr, MrVerbs, Verbs};
use crate::{
    ib::{
        ah::Ah,
        datapath::{Device, WorkQueues},
        flush::Flusher,
        ports::Ports,
        qp_state::QpSetup,
    },
    icm::QpOps,
    prelude::*,
    queue::{Doorbells, SendQueue, SendSlot},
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
    /// Writes all of the WQE that has this counter and slot, but the words that hand it to the card. A send
    /// on QP0 or QP1 comes with its `mad` headers. `signal_all` is that of the QP. `summary` gets what
    /// those words must say.
    fn write_wqe(
        sq: &Self::Sq,
        place: (u32, SendSlot<'_>),
        request: &SendRequest<'_, Self>,
        mad: Option<&MadHeaders>,
        signal_all: bool,
        summary: &mut <Self::Sq as SendQueue>::Summary,
    ) -> Result;
}

/// The part of a datagram's segment that its address handle does not have.
#[inline(always)]
pub(crate) fn datagram_segment(to: &Destination<'_, Ah>) -> DatagramSegment {
    DatagramSegment {
        qpn: to.qpn,
        qkey: to.qkey,
        ..Default::default()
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

impl<F: Verbs> Device for IbDevice<F> {
    #[inline(always)]
    fn doorbells(&self) -> &Doorbells {
        &self.hw.hca().doorbells
    }

    #[inline(always)]
    fn flusher(&self) -> &Flusher {
        &self.events.flusher
    }
}

/// Posts to QP0 or QP1.
#[inline(never)]
pub(super) fn post_mads<F: Verbs>(
    device: &IbDevice<F>,
    queues: &WorkQueues<F>,
    requests: &mut SendList<'_, IbDevice<F>>,
) -> Result {
    let (sq, setup) = (&queues.sq, &queues.setup);
    queues.post_send(
        device,
        requests,
        #[inline(never)]
        |special, place, (request, list), summary| {
            let headers = mad_headers(&device.ports, setup, special, request, list)?;
            F::write_wqe(
                sq,
                place,
                request,
                Some(&headers),
                setup.signal_all,
                summary,
            )
        },
    )
}

/// Posts to any other QP.
#[inline(always)]
pub(super) fn post<F: Verbs>(
    device: &IbDevice<F>,
    queues: &WorkQueues<F>,
    requests: &mut SendList<'_, IbDevice<F>>,
) -> Result {
    queues.post_send(
        device,
        requests,
        #[inline(always)]
        move |_, place, (request, _), summary| {
            F::write_wqe(
                &queues.sq,
                place,
                request,
                None,
                queues.setup.signal_all,
                summary,
            )
        },
    )
}
