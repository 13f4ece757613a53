// SPDX-License-Identifier: GPL-2.0

//! Owns the sends of an mlx5 Ethernet port: finding a frame's headers, by the card's parser or by
//! the WQE's offsets, and then its checksums and LSO.

use super::{MAX_FRAME, MAX_SEGMENTS};
use crate::{
    card::{
        function::Function,
        transport::{
            gather,
            qp::{Qp, Role},
            send_queue::Request,
            Transport,
        },
    },
    frame,
    ip::{self, Layer, TCP, UDP},
};
use prm::{
    mlx5::{EthernetSegment, SWP_UNIT},
    packet::EthernetHeader,
    wqe::{SendOpcode, Syndrome},
    Layout,
};

const MALFORMED: Syndrome = Syndrome::LOCAL_QP_OPERATION;
const HEADER: usize = EthernetHeader::SIZE;
/// The port has no cable of its own, and only sends.
const NO_CABLE: u8 = 0;

/// The headers that a pair of the WQE's offsets name, if they name any.
fn given_layer(
    frame: &[u8],
    [l3, l4]: [u8; 2],
    ipv6: bool,
    udp: bool,
) -> Result<Option<Layer>, Syndrome> {
    let [l3, l4] = [l3, l4].map(|offset| usize::from(offset) * SWP_UNIT);
    if (l3, l4) == (0, 0) {
        return Ok(None);
    }
    let mut layer = Layer::at(frame, l3, !ipv6).filter(|_| l3 >= HEADER);
    if l4 != 0 {
        let protocol = if udp { UDP } else { TCP };
        layer = layer.and_then(|layer| layer.with_transport(frame, l4, protocol));
    }
    layer
        .filter(|layer| layer.end() <= frame.len())
        .map(Some)
        .ok_or(MALFORMED)
}

/// A frame's IP packet, and the one that a tunnel carries in it.
struct Layers {
    outer: Option<Layer>,
    inner: Option<Layer>,
}

impl Layers {
    /// Without `use_offsets` only the card's parser counts, and that knows no tunnel.
    fn find(frame: &[u8], wqe: &EthernetSegment, use_offsets: bool) -> Result<Self, Syndrome> {
        let (mut outer, mut inner) = (None, None);
        if use_offsets {
            let offsets = [wqe.outer_l3_offset, wqe.outer_l4_offset];
            outer = given_layer(frame, offsets, wqe.outer_ipv6, wqe.outer_udp)?;
            let offsets = [wqe.inner_l3_offset, wqe.inner_l4_offset];
            inner = given_layer(frame, offsets, wqe.inner_ipv6, wqe.inner_udp)?;
        }
        Ok(Self {
            outer: outer.or_else(|| Layer::in_frame(frame)),
            inner,
        })
    }

    /// The inner ones come first, because an outer UDP checksum covers them.
    fn fill_checksums(&self, frame: &mut [u8], wqe: &EthernetSegment) {
        for (layer, l3, l4) in [
            (&self.inner, wqe.inner_l3_checksum, wqe.inner_l4_checksum),
            (&self.outer, wqe.l3_checksum, wqe.l4_checksum),
        ] {
            let Some(layer) = layer else {
                continue;
            };
            if l3 {
                layer.fill_ip_checksum(frame);
            }
            if l4 {
                layer.fill_transport_checksum(layer.packet(frame));
            }
        }
    }
}

impl Transport {
    pub(in crate::card::transport) fn send_frame(
        &mut self,
        function: &mut Function,
        qp: &Qp,
        request: &Request,
        wqe: &EthernetSegment,
    ) -> Result<(), Syndrome> {
        let (profile, lso) = (&function.profile.mlx5, request.opcode == SendOpcode::LSO);
        let caps = &profile.ethernet_cap;
        let (inline, mss) = (usize::from(wqe.inline_size), usize::from(wqe.mss));
        if lso && (caps.max_lso_cap == 0 || mss == 0) {
            return Err(MALFORMED);
        }
        let len = request.len as usize;
        let fits = match lso {
            true => {
                let data = len - inline;
                (1..=1 << caps.max_lso_cap).contains(&data)
                    && inline + mss.min(data) <= MAX_FRAME
                    && data.div_ceil(mss) <= MAX_SEGMENTS
            }
            false => (HEADER..=MAX_FRAME).contains(&len),
        };
        if !fits {
            return Err(Syndrome::LOCAL_LENGTH);
        }
        let frame = gather(&function.tables, qp.owner(), &request.data, 0, len)?;
        if profile.needs_inline_header() && frame::payload(&frame[..inline]).is_none() {
            return Err(MALFORMED);
        }

        let allowed = caps.swp && qp.attributes.role == Role::Ethernet { allow_swp: true };
        let use_offsets = allowed && if lso { caps.swp_lso } else { caps.swp_csum };
        let (headers, data) = frame.split_at(if lso { inline } else { len });
        let layers = Layers::find(headers, wqe, use_offsets)?;
        let frames = match lso {
            true => {
                let all = Vec::from_iter(layers.outer.iter().chain(&layers.inner).cloned());
                ip::segment(headers, &all, data, mss).ok_or(MALFORMED)?
            }
            false => vec![frame],
        };
        for mut frame in frames {
            if caps.csum_cap {
                layers.fill_checksums(&mut frame, wqe);
            }
            frame::pad(&mut frame);
            function.monitor.stats.packets.sent += 1;
            self.node.frames.push((NO_CABLE, frame));
        }
        Ok(())
    }
}
