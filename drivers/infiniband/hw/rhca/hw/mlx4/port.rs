// SPDX-License-Identifier: GPL-2.0

//! ConnectX's ports, as InfiniBand ports.

use super::{
    commands::{ConfigMadDemux, InitPort, QueryMadDemux, QueryPort},
    query_clock_khz, Mlx4,
};
use crate::{
    cmd::{Engine, Failure, Loan},
    icm::{
        commands::{CloseIb, ConfSpecialQp, SetIb},
        PortOps,
    },
    prelude::*,
};
use prm::{
    checked::{Features, PortLimits},
    cmd::Status,
    connectx::{MadDemux, SetPort},
    mad::SubnetAttribute,
};

/// The code of the largest MTU, 4096 bytes.
pub(crate) const MAX_MTU: u8 = 5;
/// The numbers of data VLs that a port can have, but for the lowest, which is 1.
const VL_CAPS: [u8; 3] = [8, 4, 2];

/// The ports up to the first that cannot run InfiniBand. Users' address vectors go straight to the
/// card, so a port cannot be shown under another number.
pub(super) fn infiniband_ports(engine: &Engine, count: u8) -> Result<KVec<PortLimits>> {
    let (card, mut ports) = (engine.card(), KVec::new());
    for port in 1..=count {
        let raw = engine.run(&QueryPort { port })?;
        if raw.infiniband && raw.ethernet && raw.suggest_ethernet {
            card.info(format_args!(
                "port {port} runs InfiniBand, though the firmware suggests Ethernet, which needs mlx4_core"
            ));
        }
        match PortLimits::connectx(&raw).map_err(|error| card.fail(error))? {
            Some(limits) => ports.push(limits, GFP_KERNEL)?,
            None if port == 1 => {
                return Err(card.fail("port 1 is Ethernet only, which needs mlx4_core"))
            }
            None => card.info(format_args!(
                "port {port} is Ethernet only, and is left alone"
            )),
        }
    }
    Ok(ports)
}

/// Lets the firmware answer the SMPs that it keeps from the host. Returns whether it keeps any, which
/// is called secure host mode.
pub(super) fn delegate_smps(engine: &Engine, features: &Features) -> Result<bool> {
    if !features.has_mad_demux {
        return Ok(false);
    }
    let masks = engine.run(&QueryMadDemux {})?.0;
    engine.run(&ConfigMadDemux { masks: &masks })?;
    let is_secure_host = MadDemux::decode(&masks).is_secure_host();
    if is_secure_host {
        engine.card().info(format_args!(
            "secure host mode: the firmware answers the subnet manager itself"
        ));
    }
    Ok(is_secure_host)
}

impl Mlx4 {
    /// Gives a port the largest MTU, and as many VLs as its buffers then hold.
    pub(crate) fn size_port(&self, port: u8, capability_mask: u32) -> Result {
        let set = |vl_cap| {
            let settings = SetPort {
                set_mtu_cap: true,
                set_vl_cap: true,
                mtu_cap: MAX_MTU,
                vl_cap,
                capability_mask,
                ..Default::default()
            };
            self.hca.engine.try_run(&SetIb { port, settings }).map(drop)
        };
        let are_too_many =
            |failure: &Failure| failure.is(Status::EXCEED_LIM) || failure.is(Status::BAD_SIZE);
        let mut results = VL_CAPS.into_iter().map(set);
        let result = results.find(|result| !result.as_ref().is_err_and(are_too_many));
        let result = result.unwrap_or_else(|| set(1));
        result.map_err(|failure| self.hca.engine.report(failure))
    }
}

impl PortOps for Mlx4 {
    const VENDOR_PORT_ATTRIBUTES: &'static [SubnetAttribute] = &[SubnetAttribute::MLNX_PORT_INFO];

    /// One command places both kinds.
    fn place_special_qps(&self) -> Result<KVec<Loan<ConfSpecialQp>>> {
        let at = |qpn| ConfSpecialQp { qpn, kind: 0 };
        let loan = Loan::give(&self.hca.engine, &at(self.hca.plan.special_qpn), at(0))?;
        let mut loans = KVec::new();
        loans.push(loan, GFP_KERNEL)?;
        Ok(loans)
    }

    fn open_port(&self, port: u8) -> Result<Loan<CloseIb>> {
        let engine = &self.hca.engine;
        let loan = Loan::give(engine, &InitPort { port }, CloseIb { port })?;
        // Opening a port can change the clock's rate.
        self.clock_khz
            .store(query_clock_khz(engine, &self.features), Relaxed);
        Ok(loan)
    }

    fn set_port(&self, port: u8, capability_mask: u32, reset_qkey_violations: bool) -> Result {
        let settings = SetPort {
            capability_mask,
            reset_qkey_violations,
            ..Default::default()
        };
        self.hca.run(&SetIb { port, settings })
    }
}
