// SPDX-License-Identifier: GPL-2.0

//! ConnectX's ports.

use super::ConnectX;
use crate::{
    cmd::{
        commands::{CloseIb, InitPort, SetIb},
        Loan,
    },
    hca::Hca,
    verbs::port::PortHal,
};
use kernel::{prelude::*, sync::atomic::Relaxed};
use prm::{
    cmd::Status,
    connectx::SetPort,
    mad::{MadHeader, MlnxPortInfo, PortInfo, PortState, SubnetAttribute, EXTENDED_SPEEDS},
    Layout,
};
use rdma::attr::Speed;

/// The code of the largest MTU, 4096 bytes.
pub(super) const MAX_MTU: u8 = 5;
/// In the vendor's port attribute: the link runs at FDR10.
const FDR10: u8 = 1;

impl PortHal for ConnectX {
    /// Asks for the largest MTU, and for as many lanes as the port's buffers then hold.
    fn prepare_port(&self, hca: &Hca, port: u8) -> Result {
        // A query that fails has been logged, and the port works without its answer.
        let capability_mask = hca.port_info(port).map_or(0, |info| info.capability_mask);
        for vl_cap in [8, 4, 2, 1] {
            let settings = SetPort {
                set_mtu_cap: true,
                set_vl_cap: true,
                mtu_cap: MAX_MTU,
                vl_cap,
                capability_mask,
                ..Default::default()
            };
            match hca.card.try_run(&SetIb { port, settings }) {
                Ok(_) => break,
                Err(failure)
                    if vl_cap > 1
                        && (failure.is(Status::EXCEED_LIM) || failure.is(Status::BAD_SIZE)) => {}
                Err(failure) => return Err(hca.card.report(failure)),
            }
        }
        let _ = self.lanes_changed(hca, port);
        Ok(())
    }

    fn open_port(&self, hca: &Hca, port: u8) -> Result<Loan<CloseIb>> {
        let loan = hca.card.lend(&InitPort { port }, CloseIb { port })?;
        self.read_clock_rate(&hca.card, &hca.limits);
        Ok(loan)
    }

    fn set_port(
        &self,
        hca: &Hca,
        port: u8,
        capability_mask: u32,
        reset_qkey_violations: bool,
    ) -> Result {
        let settings = SetPort {
            capability_mask,
            reset_qkey_violations,
            ..Default::default()
        };
        hca.card.run(&SetIb { port, settings }).map(drop)
    }

    fn speed(&self, hca: &Hca, port: u8, info: &PortInfo) -> Result<Speed> {
        let extended = if info.capability_mask & EXTENDED_SPEEDS != 0 {
            info.link_speed_ext_active
        } else {
            0
        };
        Ok(match (extended, Speed(info.link_speed_active)) {
            // A link that is down reports anything.
            _ if info.state == PortState::DOWN => Speed::SDR,
            (1, _) => Speed::FDR,
            (2, _) => Speed::EDR,
            (_, Speed::QDR) => {
                let vendor = MlnxPortInfo::decode(&hca.query_agent(
                    port,
                    SubnetAttribute::MLNX_PORT_INFO,
                    port.into(),
                )?);
                if vendor.link_speed_active & FDR10 != 0 {
                    Speed::FDR10
                } else {
                    Speed::QDR
                }
            }
            (_, speed) => speed,
        })
    }

    fn has_agent(&self, _: &MadHeader) -> bool {
        true
    }

    /// The card does not choose the lane of a packet whose headers the driver builds.
    fn lanes_changed(&self, hca: &Hca, port: u8) -> Result {
        let table = hca.query_agent(port, SubnetAttribute::SL_TO_VL, 0)?;
        hca.port(port)?.lanes.store(
            u64::from_be_bytes(*table.first_chunk().ok_or(EIO)?),
            Relaxed,
        );
        Ok(())
    }
}
