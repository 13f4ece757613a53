// SPDX-License-Identifier: GPL-2.0

//! The headers of the packets of QP0 and QP1, which the driver builds. The card does that on other QPs.

use crate::{
    ib::ah::{Ah, PATH_BITS_MASK},
    prelude::*,
};
use prm::{mad::PERMISSIVE_LID, wqe::MlxRoute};
use rdma::{
    qp_attr::QpAttr,
    ud_header::{PackedHeaders, UdHeaders},
    wr::{Destination, Operation, SendFlags, SendWr},
};

/// The VL of QP0. In an SL-to-VL table it says that the SL's packets are dropped.
pub(super) const MANAGEMENT_VL: u8 = 15;
/// The largest MTU.
const MAX_PAYLOAD: u64 = 4096;
/// In a request's Q_Key: use the QP's own.
const OWN_QKEY: u32 = 1 << 31;

/// The headers of a MAD, and what the WQE's control segment must repeat of them.
pub(crate) struct MadHeaders {
    pub(crate) packed: PackedHeaders,
    pub(crate) route: MlxRoute,
}

/// The attributes of QP0 or QP1 that go into its headers.
#[derive(Default)]
pub(crate) struct SpecialQp {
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

    /// Builds the headers of `request`, from `source_qpn`. QP1 sends on `gsi_vl`, and QP0 has `None`.
    pub(super) fn headers<M>(
        &mut self,
        request: &SendWr<'_, M, Ah>,
        to: &Destination<'_, Ah>,
        gsi_vl: Option<u8>,
        pkey: u16,
        source_qpn: u32,
    ) -> Result<MadHeaders> {
        // A MAD has no immediate data.
        if !matches!(request.operation, Operation::Send(None)) || gsi_vl == Some(MANAGEMENT_VL) {
            return Err(EINVAL);
        }
        let payload: u64 = request.sges.iter().map(|sge| u64::from(sge.length)).sum();
        if payload > MAX_PAYLOAD {
            return Err(EINVAL);
        }
        let (address, keep_slid) = (&to.ah.attr, to.ah.attr.dlid == PERMISSIVE_LID);
        let headers = UdHeaders {
            address,
            vl: gsi_vl.unwrap_or(MANAGEMENT_VL),
            slid: match keep_slid {
                true => PERMISSIVE_LID,
                false => (address.path_bits & PATH_BITS_MASK).into(),
            },
            solicited: request.flags.has(SendFlags::SOLICITED),
            pkey,
            qpn: to.qpn,
            psn: self.psn,
            qkey: match to.qkey & OWN_QKEY {
                0 => to.qkey,
                _ => self.qkey,
            },
            source_qpn,
            payload_len: payload.try_into()?,
        };
        self.psn = self.psn.wrapping_add(1);
        let route = MlxRoute {
            vl15: gsi_vl.is_none(),
            keep_slid,
            static_rate: 0,
            sl: address.sl,
            dlid: address.dlid,
        };
        let packed = headers.pack()?;
        Ok(MadHeaders { packed, route })
    }
}
