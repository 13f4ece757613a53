// SPDX-License-Identifier: GPL-2.0

//! The ports, as their subnet management agents report them, and the cache of those reports.

use crate::{
    hw::Family,
    prelude::*,
    queue::{PortChange, PortOwner},
};
use kernel::sync::atomic::Full;
use kext::netdev::Handle;
use prm::{
    checked::PortLimits,
    event::Eqe,
    mad::{
        Class, MadHeader, Method, MlnxPortInfo, PortInfo, PortState, SmpData, SubnetAttribute,
        EXTENDED_SPEEDS, GUIDS_PER_BLOCK, PKEYS_PER_BLOCK,
    },
};
use rdma::{
    ah::{AhAttr, GlobalRoute},
    attr::{PortAttr, Speed},
    event::{DeviceHandle, PortEvent},
    qp_attr::QpAttr,
};

/// Subnet management attributes from here on are vendors' own.
const VENDOR_ATTRIBUTES: u16 = 0xff00;
/// In the vendor's port attribute: the link runs at FDR10.
const FDR10: u8 = 1;
/// The codes of PortInfo's extended speeds.
const EXTENDED: [(u8, Speed); 3] = [(1, Speed::FDR), (2, Speed::EDR), (4, Speed::HDR)];

/// The part of a family that asks the agents of its InfiniBand ports.
pub(crate) trait PortAgent: Family {
    /// What the family keeps for each port.
    type PortState: Send + Sync;

    fn new_port_state() -> Self::PortState;

    /// Reads an attribute from the agent of a `port` that the card has.
    fn query_agent(&self, port: u8, attribute: SubnetAttribute, modifier: u32) -> Result<SmpData>;

    /// Sees every PortInfo that is read from the agent.
    fn saw_port_info(_state: &Self::PortState, _info: &PortInfo) {}

    /// Runs before the core's query of a port.
    fn before_query(_ports: &Ports<Self>, _port: u8) -> Result {
        Ok(())
    }

    /// The speed of a lane.
    fn speed(_ports: &Ports<Self>, _port: u8, info: &PortInfo) -> Result<Speed> {
        Ok(Speed(info.link_speed_active))
    }

    /// The port has become active. It is called in interrupt context.
    fn became_active(&self, _state: &Self::PortState) {}

    /// See [`PortOwner::management_event`].
    fn management_event(_ports: &Ports<Self>, _port: u8, _eqe: &Eqe) -> Result {
        Ok(())
    }
}

/// A reply of a port's agent. It holds while [`Port::changes`] has the same value.
#[derive(Clone, Copy)]
struct CachedReply {
    modifier: u32,
    changes: u64,
    data: SmpData,
}

/// The attributes whose last reply is cached, as the core reads a table an entry at a time.
const CACHED: [SubnetAttribute; 3] = [
    SubnetAttribute::PORT_INFO,
    SubnetAttribute::GUID_INFO,
    SubnetAttribute::PKEY_TABLE,
];

pub(crate) struct Port<S> {
    pub(crate) limits: PortLimits,
    pub(crate) state: S,
    /// There for an Ethernet port that has a netdev, and so no agent that a subnet manager sets.
    pub(crate) netdev: Option<Handle>,
    /// Counts what may have changed the port's tables.
    changes: Atomic<u64>,
    cache: Pin<KBox<Mutex<[Option<CachedReply>; CACHED.len()]>>>,
}

/// A device's ports, which are numbered from 1.
pub(crate) struct Ports<F: PortAgent> {
    ports: KVec<Port<F::PortState>>,
    /// Log2 of the longest message, which is below 32.
    log_max_message: u8,
    handle: Arc<DeviceHandle>,
    pub(crate) hw: Arc<F>,
}

impl<F: PortAgent> Ports<F> {
    pub(crate) fn new(
        hw: &Arc<F>,
        handle: &Arc<DeviceHandle>,
        limits: &[PortLimits],
        netdevs: &[Option<Handle>],
        log_max_message: u8,
    ) -> Result<Arc<Self>> {
        let mut ports = KVec::new();
        for (index, &limits) in limits.iter().enumerate() {
            let port = Port {
                limits,
                state: F::new_port_state(),
                netdev: netdevs.get(index).cloned().flatten(),
                changes: Atomic::new(0),
                cache: KBox::pin_init(new_mutex!([None; CACHED.len()]), GFP_KERNEL)?,
            };
            ports.push(port, GFP_KERNEL)?;
        }
        let (handle, hw) = (handle.clone(), hw.clone());
        Ok(Arc::new(
            Self {
                ports,
                log_max_message,
                handle,
                hw,
            },
            GFP_KERNEL,
        )?)
    }

    pub(crate) fn count(&self) -> u8 {
        self.ports.len() as u8
    }

    pub(crate) fn get(&self, port: u8) -> Result<&Port<F::PortState>> {
        let index = usize::from(port).wrapping_sub(1);
        self.ports.get(index).ok_or(EINVAL)
    }

    /// Whether the device has this port, and it has a netdev.
    pub(crate) fn has_netdev(&self, port: u8) -> bool {
        self.get(port).is_ok_and(|port| port.netdev.is_some())
    }

    /// Forgets all cached replies. Works in any context.
    pub(crate) fn invalidate(&self) {
        for port in &self.ports {
            port.changes.fetch_add(1, Full);
        }
    }

    /// Tells the device's users of `event`, if it has `happened`. Works in any context.
    pub(crate) fn raise(&self, port: u8, event: PortEvent, happened: bool) {
        if happened {
            self.handle.port_event(port, event);
        }
    }

    /// Checks the port, the link layer and the GID of an address. Returns its global route, or zeros.
    pub(crate) fn checked_route(&self, address: &AhAttr) -> Result<GlobalRoute> {
        let route = address.grh.unwrap_or_default();
        let is_in_table = u16::from(route.sgid_index) < self.get(address.port)?.limits.gids;
        let suits_link = address.ethernet.is_some() == self.has_netdev(address.port);
        (is_in_table && suits_link).then_some(route).ok_or(EINVAL)
    }

    fn check_pkey_index(&self, port: u8, index: u16) -> Result {
        let is_in_table = index < self.get(port)?.limits.pkeys;
        is_in_table.then_some(()).ok_or(EINVAL)
    }

    /// Checks what a card would take for an index in the `attr` of a QP that will be on `port`.
    pub(crate) fn check_attributes(&self, attr: &QpAttr, port: u8) -> Result {
        attr.port.map(|port| self.get(port)).transpose()?;
        if let Some(index) = attr.pkey_index {
            self.check_pkey_index(port, index)?;
        }
        if let Some(path) = attr.path {
            self.checked_route(&AhAttr { port, ..path })?;
        }
        if let Some(alt) = &attr.alt_path {
            self.checked_route(&alt.address)?;
            self.check_pkey_index(alt.address.port, alt.pkey_index)?;
        }
        Ok(())
    }

    /// The speed of a lane, on a card that has speeds beyond QDR.
    pub(crate) fn extended_speed(&self, port: u8, info: &PortInfo) -> Result<Speed> {
        let has_extended = info.capability_mask & EXTENDED_SPEEDS != 0;
        let extended = EXTENDED
            .iter()
            .find(|speed| speed.0 == info.link_speed_ext_active);
        let is_fdr10 = || -> Result<bool> {
            let vendor = self.query(port, SubnetAttribute::MLNX_PORT_INFO, port.into())?;
            Ok(MlnxPortInfo::decode(&vendor).link_speed_active & FDR10 != 0)
        };
        Ok(match (extended, Speed(info.link_speed_active)) {
            // A link that is down reports anything.
            _ if info.state == PortState::DOWN => Speed::SDR,
            (Some(&(_, speed)), _) if has_extended => speed,
            (_, Speed::QDR) if is_fdr10()? => Speed::FDR10,
            (_, speed) => speed,
        })
    }

    /// Reads an attribute from a port's agent.
    pub(crate) fn query(
        &self,
        port: u8,
        attribute: SubnetAttribute,
        modifier: u32,
    ) -> Result<SmpData> {
        self.get(port)?;
        self.hw.query_agent(port, attribute, modifier)
    }

    /// The same, for what only a subnet manager or the link's state can change.
    fn query_cached(
        &self,
        number: u8,
        attribute: SubnetAttribute,
        modifier: u32,
    ) -> Result<SmpData> {
        let port = self.get(number)?;
        let mut cache = port.cache.lock();
        let mut places = cache.iter_mut().zip(CACHED);
        let (cached, _) = places.find(|pair| pair.1 == attribute).ok_or(EINVAL)?;
        let changes = port.changes.load(Acquire);
        if let Some(reply) =
            cached.filter(|reply| (reply.modifier, reply.changes) == (modifier, changes))
        {
            return Ok(reply.data);
        }
        let data = self.query(number, attribute, modifier)?;
        *cached = Some(CachedReply {
            modifier,
            changes,
            data,
        });
        Ok(data)
    }

    pub(crate) fn port_info(&self, port: u8) -> Result<PortInfo> {
        let info = PortInfo::decode(&self.query(port, SubnetAttribute::PORT_INFO, port.into())?);
        F::saw_port_info(&self.get(port)?.state, &info);
        Ok(info)
    }

    pub(crate) fn attributes(&self, port: u8) -> Result<PortAttr> {
        let limits = self.get(port)?.limits;
        // An error would make a monitor drop the other cards' readings too.
        if self.hw.engine().state.is_stopped() {
            return Ok(PortAttr {
                gid_tbl_len: limits.gids,
                pkey_tbl_len: limits.pkeys,
                ..PortAttr::disabled()
            });
        }
        F::before_query(self, port)?;
        let info = self.port_info(port)?;
        Ok(PortAttr {
            port_cap_flags2: 0,
            state: info.state.0,
            phys_state: info.physical_state,
            max_mtu: info.mtu_cap,
            active_mtu: info.neighbor_mtu,
            gid_tbl_len: limits.gids,
            pkey_tbl_len: limits.pkeys,
            port_cap_flags: info.capability_mask,
            max_msg_sz: 1 << self.log_max_message,
            bad_pkey_cntr: info.pkey_violations,
            qkey_viol_cntr: info.qkey_violations,
            lid: info.lid,
            lmc: info.lmc,
            sm_lid: info.sm_lid,
            sm_sl: info.sm_sl,
            max_vl_num: info.vl_cap,
            subnet_timeout: info.subnet_timeout,
            init_type_reply: info.init_type_reply,
            active_width: info.link_width_active,
            active_speed: F::speed(self, port, &info)?,
        })
    }

    /// Entry `index` of a table whose attribute holds `per_block` entries of `N` bytes.
    fn table_entry<const N: usize>(
        &self,
        port: u8,
        table: SubnetAttribute,
        per_block: usize,
        index: u16,
    ) -> Result<[u8; N]> {
        let index = usize::from(index);
        let block = self.query_cached(port, table, (index / per_block).try_into()?)?;
        let rest = block.get(index % per_block * N..).ok_or(EINVAL)?;
        rest.first_chunk().copied().ok_or(EINVAL)
    }

    pub(crate) fn gid(&self, port: u8, index: u16) -> Result<[u8; 16]> {
        let info = self.query_cached(port, SubnetAttribute::PORT_INFO, port.into())?;
        let prefix = u128::from(PortInfo::decode(&info).gid_prefix) << u64::BITS;
        let guid = self.table_entry(port, SubnetAttribute::GUID_INFO, GUIDS_PER_BLOCK, index)?;
        Ok((prefix | u128::from(u64::from_be_bytes(guid))).to_be_bytes())
    }

    pub(crate) fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        self.table_entry(port, SubnetAttribute::PKEY_TABLE, PKEYS_PER_BLOCK, index)
            .map(u16::from_be_bytes)
    }
}

impl<F: PortAgent> PortOwner for Ports<F> {
    fn changed(&self, port: u8, change: PortChange) {
        // The core raises an Ethernet port's events itself, unless its netdev is in a bond.
        let netdev = self.get(port).ok().and_then(|port| port.netdev.as_ref());
        if netdev.is_some_and(|netdev| !netdev.is_bonded()) {
            return;
        }
        self.invalidate();
        if let (Ok(port), PortChange::Active) = (self.get(port), change) {
            self.hw.became_active(&port.state);
        }
        let event = match change {
            PortChange::Active => PortEvent::Active,
            PortChange::Down => PortEvent::Down,
            PortChange::Lid => PortEvent::LidChange,
            PortChange::Pkeys => PortEvent::PkeyChange,
            PortChange::Guids => PortEvent::GidChange,
            PortChange::Reregister => PortEvent::ClientReregister,
        };
        self.handle.port_event(port, event);
    }

    fn management_event(&self, port: u8, eqe: &Eqe) {
        self.invalidate();
        // It fails only for a port that the device lacks.
        let _ = F::management_event(self, port, eqe);
    }
}

/// Whether a MAD is for an agent in the firmware. `has_further_agents` says that it has those for
/// congestion control, and for vendors' subnet attributes.
pub(super) fn is_for_firmware(header: &MadHeader, has_further_agents: bool) -> bool {
    let is_request = matches!(header.method, Method::GET | Method::SET);
    match header.class {
        Class::SUBNET | Class::SUBNET_DIRECTED => {
            (is_request || header.method == Method::TRAP_REPRESS)
                && SubnetAttribute(header.attribute) != SubnetAttribute::SM_INFO
                && (header.attribute < VENDOR_ATTRIBUTES || has_further_agents)
        }
        Class::PERFORMANCE | Class::VENDOR1 | Class::VENDOR2 => is_request,
        Class::CONGESTION => is_request && has_further_agents,
        _ => false,
    }
}
