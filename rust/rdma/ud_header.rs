// SPDX-License-Identifier: GPL-2.0

//! The headers of an InfiniBand datagram, for a device that does not build them itself.

use crate::{ah::AhAttr, bindings};
use kernel::{error::to_result, prelude::*};

/// What the LRH, the GRH if the address has one, the BTH and the DETH of a datagram must say.
pub struct UdHeaders<'a> {
    /// Where it goes.
    pub address: &'a AhAttr,
    /// The virtual lane.
    pub vl: u8,
    /// The source LID.
    pub slid: u16,
    /// It asks for a solicited event.
    pub solicited: bool,
    /// The P_Key.
    pub pkey: u16,
    /// The destination's queue pair.
    pub qpn: u32,
    /// The sequence number.
    pub psn: u32,
    /// The Q_Key.
    pub qkey: u32,
    /// The sender's queue pair.
    pub source_qpn: u32,
    /// The bytes that follow the headers, without padding or ICRC.
    pub payload_len: u16,
}

/// The headers, as they go on the wire.
#[repr(C, align(4))]
pub struct PackedHeaders {
    bytes: [u8; Self::MAX_SIZE],
    len: usize,
}

impl PackedHeaders {
    /// Their size with a GRH.
    pub const MAX_SIZE: usize = (bindings::IB_LRH_BYTES
        + bindings::IB_GRH_BYTES
        + bindings::IB_BTH_BYTES
        + bindings::IB_DETH_BYTES) as usize;

    /// The bytes.
    pub fn bytes(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or_default()
    }
}

impl UdHeaders<'_> {
    /// Packs them. A value that is too wide for its field is cut. Works in any context.
    pub fn pack(&self) -> Result<PackedHeaders> {
        let (mut raw, route) = (bindings::ib_ud_header::default(), self.address.grh);
        let (payload_len, has_grh) = (self.payload_len.into(), route.is_some().into());
        // SAFETY: `raw` is valid for writes.
        to_result(unsafe {
            bindings::ib_ud_header_init(payload_len, 1, 0, 0, has_grh, 0, 0, 0, &mut raw)
        })?;
        raw.lrh.virtual_lane = self.vl;
        raw.lrh.service_level = self.address.sl;
        raw.lrh.destination_lid = self.address.dlid.to_be();
        raw.lrh.source_lid = self.slid.to_be();
        if let Some(route) = route {
            raw.grh.traffic_class = route.traffic_class;
            raw.grh.flow_label = route.flow_label.to_be();
            raw.grh.hop_limit = route.hop_limit;
            raw.grh.source_gid.raw = route.sgid;
            raw.grh.destination_gid.raw = route.dgid;
        }
        raw.bth.solicited_event = self.solicited.into();
        raw.bth.pkey = self.pkey.to_be();
        raw.bth.destination_qpn = self.qpn.to_be();
        raw.bth.psn = self.psn.to_be();
        raw.deth.qkey = self.qkey.to_be();
        raw.deth.source_qpn = self.source_qpn.to_be();

        let mut packed = PackedHeaders {
            bytes: [0; PackedHeaders::MAX_SIZE],
            len: 0,
        };
        // SAFETY: `raw` has no header but an LRH, a GRH, a BTH and a DETH, and `bytes` has room for
        // those. It is aligned for the 32-bit words that the call writes.
        let len =
            unsafe { bindings::ib_ud_header_pack(&mut raw, packed.bytes.as_mut_ptr().cast()) };
        packed.len = len.try_into()?;
        Ok(packed)
    }
}
