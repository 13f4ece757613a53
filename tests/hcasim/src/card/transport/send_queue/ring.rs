// SPDX-License-Identifier: GPL-2.0

//! Owns the parsing of the send WQEs of a ConnectX's rings and raw packet QPs.

use super::{Request, Segments, SendLink, Work};
use crate::frame::Tag;
use prm::{
    connectx::{ControlSegment, LsoSegment, SendDestination, SendTunnel, SendVlan, INLINE_ALIGN},
    packet::{EtherType, Mac},
    wqe::{SendOpcode, Syndrome},
    Layout,
};

/// The destination that a control segment repeats.
pub fn destination(control: &[u8]) -> Mac {
    let SendDestination { mac_high, mac_low } = Layout::decode(control);
    let ([a, b], [c, d, e, f]) = (mac_high.to_be_bytes(), mac_low.to_be_bytes());
    [a, b, c, d, e, f]
}

/// What no driver may write in a ring's control segment.
fn flaw(bytes: &[u8]) -> Option<&'static str> {
    let control = ControlSegment::decode(bytes);
    let mut known = control.encode();
    SendTunnel::decode(bytes).encode_into(&mut known);
    let lso = LsoSegment::decode(&bytes[ControlSegment::SIZE..]);
    let big_header = LsoSegment::SIZE + usize::from(lso.header_size) > INLINE_ALIGN;
    if !bytes.starts_with(&known) {
        Some("its control segment has a reserved bit set, or half of a two-bit field")
    } else if !control.flags.solicited {
        Some("it asks for an ICRC after an Ethernet frame")
    } else if control.opcode == SendOpcode::LSO && big_header && !control.big_lso_header {
        Some("its LSO segment passes 64 bytes, and does not say so")
    } else {
        None
    }
}

impl Request {
    /// Fills in `work` and `data` from the whole WQE.
    pub(super) fn parse_frame(&mut self, bytes: &[u8]) -> Result<(), Syndrome> {
        let mut segments = Segments(bytes);
        let vlan: SendVlan = segments.next()?;
        let kind = match vlan.insert {
            true => Some(EtherType::VLAN),
            false => vlan.insert_service.then_some(EtherType::SERVICE_VLAN),
        };
        self.link = SendLink {
            dmac: destination(bytes),
            tag: kind.map(|kind| (kind, Tag(vlan.tag))),
        };
        self.work = match self.opcode {
            SendOpcode::NOP => return Ok(()),
            SendOpcode::SEND => Work::RingFrame(None),
            SendOpcode::LSO => {
                let lso = LsoSegment::decode(segments.0);
                Work::RingFrame(Some((lso.mss, segments.inline(lso.header_size.into())?)))
            }
            _ => return Err(Syndrome::LOCAL_QP_OPERATION),
        };
        self.flaw = flaw(bytes);
        self.parse_data(segments)
    }
}
