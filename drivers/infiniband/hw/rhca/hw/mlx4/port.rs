// SPDX-License-Identifier: GPL-2.0

//! ConnectX's ports: what each offers, opening it, and its settings for InfiniBand.

use super::{
    commands::{ConfigMadDemux, InitPort, QueryMadDemux, QueryPort},
    query_clock_khz,
    tables::{AddressTable, GidTable},
    Mlx4,
};
use crate::{
    cmd::{Engine, Failure, Loan},
    icm::{
        commands::{CloseIb, SetIb},
        query_attribute, PortOps,
    },
    prelude::*,
};
use prm::{
    checked::{Features, PortOffer},
    cmd::Status,
    connectx::{MadDemux, SetPort},
    mad::{PortInfo, SubnetAttribute},
};

/// The code of the largest MTU, 4096 bytes.
pub(crate) const MAX_MTU: u8 = 5;
/// The numbers of data VLs that a port can have, but for the lowest, which is 1.
const VL_CAPS: [u8; 3] = [8, 4, 2];

pub(crate) struct Port {
    pub(crate) offer: PortOffer,
    pub(crate) macs: Arc<AddressTable>,
    pub(crate) vlans: Arc<AddressTable>,
    pub(crate) gids: GidTable,
    /// It changes only while the card has no client.
    pub(super) is_ethernet: Atomic<bool>,
    /// What its PortInfo said before any client came.
    capability_mask: Atomic<u32>,
    /// As the last event said.
    pub(super) link_is_up: Atomic<bool>,
    /// The first of the QPNs that A0 steering leads to, or 0 before its first use.
    #[cfg(ethernet)]
    pub(super) first_a0_qpn: Atomic<u32>,
}

impl Port {
    pub(crate) fn is_ethernet(&self) -> bool {
        self.is_ethernet.load(Relaxed)
    }
}

/// The ports up to the first that can run nothing. Users' address vectors go straight to the card, so
/// a port cannot be shown under another number.
pub(super) fn query_ports(engine: &Arc<Engine>, count: u8) -> Result<KVec<Port>> {
    let (card, mut ports) = (engine.card(), KVec::new());
    for number in 1..=count {
        let raw = engine.run(&QueryPort { port: number })?;
        let mut offer = PortOffer::new(&raw).map_err(|error| card.fail(error))?;
        offer.ethernet &= cfg!(ethernet);
        if !offer.infiniband && !offer.ethernet {
            let reason = match raw.ethernet {
                true => {
                    "is Ethernet only, and the kernel lacks CONFIG_PAGE_POOL or CONFIG_NET_DEVLINK"
                }
                false => "offers neither InfiniBand nor Ethernet",
            };
            if number == 1 {
                return Err(card.fail(format_args!("port 1 {reason}")));
            }
            card.info(format_args!("port {number} {reason}, so it is left alone"));
            break;
        }
        let port = Port {
            offer,
            macs: AddressTable::of_macs(engine, number, offer.log_macs)?,
            vlans: AddressTable::of_vlans(engine, number, offer.log_vlans)?,
            gids: GidTable::new()?,
            is_ethernet: Atomic::new(false),
            capability_mask: Atomic::new(0),
            link_is_up: Atomic::new(false),
            #[cfg(ethernet)]
            first_a0_qpn: Atomic::new(0),
        };
        ports.push(port, GFP_KERNEL)?;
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
    pub(crate) fn port(&self, number: u8) -> Result<&Port> {
        self.ports
            .get(usize::from(number).wrapping_sub(1))
            .ok_or(EINVAL)
    }

    /// The ports, with their numbers.
    pub(crate) fn ports(&self) -> impl Iterator<Item = (u8, &Port)> {
        (1..=u8::MAX).zip(self.ports.iter())
    }

    pub(crate) fn has_ethernet_port(&self) -> bool {
        self.ports.iter().any(Port::is_ethernet)
    }

    /// The counter set of a port's InfiniBand QPs, or of its netdev.
    pub(crate) fn default_counter(&self, port: u8) -> Option<u8> {
        port.checked_sub(1).filter(|_| self.features.has_counters)
    }

    /// The counter set of the QPs that the verbs put on a port. Those of RoCE are numbered after
    /// the default sets.
    pub(crate) fn verbs_counter(&self, port: u8) -> Option<u8> {
        let default = self.default_counter(port)?;
        let mut ethernet = self.ports().filter(|(_, port)| port.is_ethernet());
        let nth = ethernet.position(|(number, _)| number == port);
        Some(nth.map_or(default, |nth| self.hca.limits.ports + nth as u8))
    }

    /// Lets a port's link come up. An Ethernet port may be open already.
    pub(crate) fn init_port(&self, port: u8) -> Result {
        self.hca.run(&InitPort { port })?;
        // Opening a port can change the clock's rate.
        let clock_khz = query_clock_khz(&self.hca.engine, &self.features);
        self.clock_khz.store(clock_khz, Relaxed);
        Ok(())
    }

    /// Notes a port's own capabilities. A query that fails has been logged, and the port works without them.
    pub(super) fn read_capability_mask(&self, number: u8, port: &Port) {
        let info = query_attribute(
            &self.hca.engine,
            number,
            SubnetAttribute::PORT_INFO,
            number.into(),
        );
        let mask = info.map_or(0, |info| PortInfo::decode(&info).capability_mask);
        port.capability_mask.store(mask, Relaxed);
    }

    /// Gives an InfiniBand port the largest MTU, and as many VLs as its buffers then hold. An Ethernet
    /// port is set up by its netdev.
    pub(super) fn prepare_port(&self, port: u8) -> Result {
        let known = self.port(port)?;
        if known.is_ethernet() {
            return Ok(());
        }
        let capability_mask = known.capability_mask.load(Relaxed);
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

    fn open_port(&self, port: u8) -> Result<Loan<CloseIb>> {
        self.init_port(port)?;
        Ok(Loan::given(&self.hca.engine, CloseIb { port }))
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
