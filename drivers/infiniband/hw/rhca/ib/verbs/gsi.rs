// SPDX-License-Identifier: GPL-2.0

//! The headers of the packets of QP0 and QP1, which the driver builds. The card does that on other QPs.

use super::ah::Ah;
use crate::prelude::*;
use prm::mad::PERMISSIVE_LID;
use rdma::{
    qp_attr::QpAttr,
    ud_header::{PackedHeaders, UdHeaders},
    wr::{Destination, Operation, SendFlags, SendWr},
};

/// The VL of QP0. In an SL-to-VL table it says that the SL's packets are dropped.
pub(super) const MANAGEMENT_VL: u8 = 15;
/// The largest MTU.
const MAX_PAYLOAD: u16 = 4096;
/// In a request's Q_Key: use the QP's own.
const OWN_QKEY: u32 = 1 << 31;

/// The headers of a MAD, and what the WQE's control segment must repeat of them.
pub(crate) struct MadHeaders {
    pub(crate) packed: PackedHeaders,
    pub(crate) is_vl15: bool,
    /// The card must leave the SLID as it is. If false, it ORs the port's LID into it.
    pub(crate) keep_slid: bool,
    pub(crate) sl: u8,
    pub(crate) dlid: u16,
}

/// The attributes of QP0 or QP1 that go into its headers.
#[derive(Default)]
pub(super) struct SpecialQp {
    pub(super) pkey_index: u16,
    qkey: u32,
    psn: u32,
}

impl SpecialQp {
    pub(super) fn update(&mut self, attr: &QpAttr) {
        self.pkey_index = attr.pkey_index.unwrap_or(self.pkey_index);
        self.qkey = attr.qkey.unwrap_or(self.qkey);
        self.psn = attr.sq_psn.unwrap_or(self.psn);
    }

    /// Builds the headers of `request`. QP1 sends on `gsi_vl`, and QP0 has `None`.
    pub(super) fn headers<M>(
        &mut self,
        request: &SendWr<'_, M, Ah>,
        to: &Destination<'_, Ah>,
        gsi_vl: Option<u8>,
        pkey: u16,
    ) -> Result<MadHeaders> {
        // A MAD has no immediate data.
        if !matches!(request.operation, Operation::Send(None)) || gsi_vl == Some(MANAGEMENT_VL) {
            return Err(EINVAL);
        }
        let mut lengths = request
            .sges
            .iter()
            .map(|sge| u16::try_from(sge.length).ok());
        let payload = lengths.try_fold(0u16, |sum, length| sum.checked_add(length?));
        let (address, keep_slid) = (&to.ah.attr, to.ah.attr.dlid == PERMISSIVE_LID);
        let headers = UdHeaders {
            address,
            vl: gsi_vl.unwrap_or(MANAGEMENT_VL),
            slid: if keep_slid {
                PERMISSIVE_LID
            } else {
                to.ah.vector.path_bits.into()
            },
            solicited: request.flags.has(SendFlags::SOLICITED),
            pkey,
            qpn: to.qpn,
            psn: self.psn,
            qkey: if to.qkey & OWN_QKEY != 0 {
                self.qkey
            } else {
                to.qkey
            },
            source_qpn: gsi_vl.is_some().into(),
            payload_len: payload
                .filter(|&bytes| bytes <= MAX_PAYLOAD)
                .ok_or(EINVAL)?,
        };
        self.psn = self.psn.wrapping_add(1);
        Ok(MadHeaders {
            packed: headers.pack()?,
            is_vl15: gsi_vl.is_none(),
            keep_slid,
            sl: address.sl,
            dlid: address.dlid,
        })
    }
}
