// SPDX-License-Identifier: GPL-2.0

//! Owns the sends of a ConnectX's rings and raw packet QPs: checksums, LSO and VLAN insertion.

use super::{Way, MAX_FRAME, MAX_SEGMENTS};
use crate::{
    card::{
        function::Function,
        transport::{gather, qp::Qp, send_queue::Request, Transport},
    },
    frame::{self, Header},
    ip::{self, Layer},
};
use prm::{connectx::MIN_SEND_FRAME, wqe::Syndrome};

impl Transport {
    /// With `lso`, the request has only what follows each frame's headers.
    pub(in crate::card::transport) fn send_from_ring(
        &mut self,
        function: &mut Function,
        qp: &Qp,
        request: &Request,
        lso: Option<&(u16, Vec<u8>)>,
    ) -> Result<(), Syndrome> {
        let len = request.len as usize;
        let fits = match lso {
            Some((0, _)) => return Err(Syndrome::LOCAL_QP_OPERATION),
            Some((mss, headers)) => {
                let mss = usize::from(*mss);
                len > 0
                    && headers.len() + mss.min(len) <= MAX_FRAME
                    && len.div_ceil(mss) <= MAX_SEGMENTS
            }
            None => (MIN_SEND_FRAME..=MAX_FRAME).contains(&len),
        };
        if !fits {
            return Err(Syndrome::LOCAL_LENGTH);
        }
        let data = gather(&function.tables, qp.owner(), &request.data, 0, len)?;
        let Some((mss, headers)) = lso else {
            let layer = Layer::in_frame(&data);
            self.finish_frame(function, qp, request, layer.as_ref(), data);
            return Ok(());
        };
        let layer = Layer::in_frame(headers);
        ip::segment(headers, layer.as_slice(), &data, usize::from(*mss))
            .ok_or(Syndrome::LOCAL_QP_OPERATION)?
            .into_iter()
            .for_each(|frame| self.finish_frame(function, qp, request, layer.as_ref(), frame));
        Ok(())
    }

    /// Gives a frame its checksums and its tag, and sends it.
    fn finish_frame(
        &mut self,
        function: &mut Function,
        qp: &Qp,
        request: &Request,
        layer: Option<&Layer>,
        mut frame: Vec<u8>,
    ) {
        if let Some(layer) = layer {
            if request.flags.ip_checksum {
                layer.fill_ip_checksum(&mut frame);
            }
            if request.flags.l4_checksum {
                layer.fill_transport_checksum(layer.packet(&mut frame));
            }
        }
        if let Some((kind, tag)) = request.link.tag {
            frame::insert_tag(&mut frame, kind, tag);
        }
        let number = qp.attributes.primary.port;
        let Some(port) = self.node.ethernet(number) else {
            return;
        };
        // The card looks for its own address only where the WQE repeats the frame's.
        let dmac = request.link.dmac;
        let to_self = dmac == Header::of(&frame).dmac && port.has_mac(dmac);
        let way = match request.flags.force_loopback || to_self {
            true => Way::Loop,
            false => Way::Link,
        };
        self.node
            .transmit_frame(function, number, qp.attributes.counter_set, frame, way);
    }
}
