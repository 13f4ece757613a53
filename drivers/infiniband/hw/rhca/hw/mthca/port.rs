// SPDX-License-Identifier: GPL-2.0

//! InfiniHost's ports.

use super::{commands::InitIb, Mode, Mthca};
use crate::{
    cmd::Loan,
    icm::{
        commands::{CloseIb, ConfSpecialQp, SetIb},
        PortOps, SPECIAL_QPS_OF_A_KIND,
    },
    prelude::*,
};
use prm::{infinihost as layout, mad::SubnetAttribute};

impl<M: Mode> Mthca<M> {
    /// Tells the card the numbers of QP0 and QP1, which each have a command of their own.
    pub(super) fn place_special_qps(&self) -> Result<KVec<Loan<ConfSpecialQp>>> {
        let mut loans = KVec::new();
        for kind in [0, 1] {
            let qpn = self.hca.plan.special_qpn + u32::from(kind) * SPECIAL_QPS_OF_A_KIND;
            let at = |qpn| ConfSpecialQp { qpn, kind };
            loans.push(Loan::give(&self.hca.engine, &at(qpn), at(0))?, GFP_KERNEL)?;
        }
        Ok(loans)
    }
}

impl<M: Mode> PortOps for Mthca<M> {
    const VENDOR_PORT_ATTRIBUTES: &'static [SubnetAttribute] = &[];

    fn open_port(&self, port: u8) -> Result<Loan<CloseIb>> {
        // All ports have the same limits.
        let limits = self.hca.ports.first().ok_or(EINVAL)?;
        let limits = layout::InitIb {
            mtu_cap: limits.mtu,
            port_width: limits.width,
            vl_cap: limits.vls,
            max_gids: limits.gids,
            max_pkeys: limits.pkeys,
            ..Default::default()
        };
        Loan::give(&self.hca.engine, &InitIb { port, limits }, CloseIb { port })
    }

    fn set_port(&self, port: u8, capability_mask: u32, reset_qkey_violations: bool) -> Result {
        let settings = layout::SetIb {
            capability_mask,
            reset_qkey_violations,
            ..Default::default()
        };
        self.hca.run(&SetIb { port, settings })
    }
}
