// SPDX-License-Identifier: GPL-2.0

//! The headers of an InfiniBand or RoCE datagram, for a device that does not build them itself.

use crate::{
    ah::AhAttr,
    bindings,
    roce::{self, Framing, PRIORITY_SHIFT},
};
use kernel::{error::to_result, prelude::*};

/// In the field of an IPv4 header that has the fragment's offset.
const DONT_FRAGMENT: u16 = 1 << 14;

/// What the headers of a datagram must say, up to its DETH. Its address decides which there are.
pub struct UdHeaders<'a> {
    /// Where it goes.
    pub address: &'a AhAttr,
    /// The virtual lane, on InfiniBand.
    pub vl: u8,
    /// The source LID, on InfiniBand.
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
    /// Their size with a VLAN tag, IPv6 and UDP.
    pub const MAX_SIZE: usize = (bindings::IB_ETH_BYTES
        + bindings::IB_VLAN_BYTES
        + bindings::IB_GRH_BYTES
        + bindings::IB_UDP_BYTES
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
        let ethernet = self.address.ethernet;
        let (ip_version, ether_type) = match ethernet.unwrap_or_default().framing {
            Framing::V1 => (0, bindings::ETH_P_IBOE),
            Framing::V2Ipv4 => (4, bindings::ETH_P_IP),
            Framing::V2Ipv6 => (6, bindings::ETH_P_IPV6),
        };
        // SAFETY: `raw` is valid for writes.
        to_result(unsafe {
            bindings::ib_ud_header_init(
                self.payload_len.into(),
                ethernet.is_none().into(),
                ethernet.is_some().into(),
                ethernet.and_then(|ethernet| ethernet.vlan).is_some().into(),
                route.is_some().into(),
                ip_version,
                (ip_version != 0).into(),
                0,
                &mut raw,
            )
        })?;
        // Only the headers that this has made present are packed.
        if let Some(ethernet) = ethernet {
            let [d0, d1, d2, d3, d4, d5] = ethernet.destination;
            let [s0, s1, s2, s3, s4, s5] = ethernet.source;
            (raw.eth.dmac_h, raw.eth.dmac_l) = ([d0, d1, d2, d3], [d4, d5]);
            (raw.eth.smac_h, raw.eth.smac_l) = ([s0, s1], [s2, s3, s4, s5]);
            let ether_type = (ether_type as u16).to_be();
            match ethernet.vlan {
                Some(id) => {
                    raw.vlan.tag = (id | (u16::from(self.address.sl) << PRIORITY_SHIFT)).to_be();
                    raw.vlan.type_ = ether_type;
                }
                None => raw.eth.type_ = ether_type,
            }
            (raw.udp.sport, raw.udp.dport) =
                (roce::FIRST_SOURCE_PORT.to_be(), roce::UDP_PORT.to_be());
        }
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
        if let Some(route) = route.filter(|_| raw.ipv4_present != 0) {
            let address = |gid| (u128::from_be_bytes(gid) as u32).to_be();
            (raw.ip4.saddr, raw.ip4.daddr) = (address(route.sgid), address(route.dgid));
            (raw.ip4.tos, raw.ip4.ttl) = (route.traffic_class, route.hop_limit);
            raw.ip4.frag_off = DONT_FRAGMENT.to_be();
            // SAFETY: `raw` is valid.
            raw.ip4.check = unsafe { bindings::ib_ud_ip4_csum(&mut raw) };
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
        // SAFETY: `raw` has one link header, at most one of a GRH and an IPv4 header, and no immediate
        // data, so `bytes` has room. It is aligned as the core's own callers align theirs.
        let len =
            unsafe { bindings::ib_ud_header_pack(&mut raw, packed.bytes.as_mut_ptr().cast()) };
        packed.len = len.try_into()?;
        Ok(packed)
    }
}
