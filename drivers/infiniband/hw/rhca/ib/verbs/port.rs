// SPDX-License-Identifier: GPL-2.0

//! The ports, as their subnet management agents report them, and the cache of those reports.

use super::ah::PATH_BITS_MASK;
use crate::{
    icm::{query_attribute, PortOps, SmpData},
    prelude::*,
    queue::PortOwner,
};
use kernel::sync::atomic::Full;
use prm::{
    checked::PortLimits,
    event::Eqe,
    mad::{PortInfo, SubnetAttribute, GUIDS_PER_BLOCK, PKEYS_PER_BLOCK},
    qp::{AddressVector, Route},
};
use rdma::{
    ah::{AhAttr, GlobalRoute, Rate},
    attr::{PortAttr, Speed},
    event::{DeviceHandle, PortEvent},
    qp_attr::AltPath,
};

/// The part of a family that knows its InfiniBand ports.
pub(crate) trait PortVerbs: PortOps {
    /// Whether the firmware has agents for congestion control, and for vendors' subnet attributes.
    const HAS_FURTHER_AGENTS: bool;
    /// Whether the mailbox of MAD_IFC has the sender's LID, as its modifier has.
    const MAILBOX_HAS_SOURCE_LID: bool;

    /// What the family keeps for each port.
    type PortState: Send + Sync;

    fn new_port_state() -> Self::PortState;

    /// Sets a port up, before the device is registered.
    fn prepare_port(_ports: &Ports<Self>, _port: u8) -> Result {
        Ok(())
    }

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

    /// The driver has passed on a Set of the port's SL-to-VL table.
    fn sl_to_vl_was_set(_ports: &Ports<Self>, _port: u8) -> Result {
        Ok(())
    }

    /// The VL in the headers of QP1's packets for `sl`.
    fn gsi_vl(state: &Self::PortState, sl: u8) -> u8;

    /// The card's code for a static rate on `port`.
    fn encode_rate(ports: &Ports<Self>, port: u8, rate: Rate) -> u8;

    fn decode_rate(ports: &Ports<Self>, port: u8, code: u8) -> Rate;

    /// Adds the family's own fields to the address vector for a `port` with these limits.
    fn finish_address_vector(_vector: &mut AddressVector, _port: &PortLimits) -> Result {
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
    /// Counts what may have changed the port's tables.
    changes: Atomic<u64>,
    cache: Pin<KBox<Mutex<[Option<CachedReply>; CACHED.len()]>>>,
}

/// A device's ports, which are numbered from 1.
pub(crate) struct Ports<F: PortVerbs> {
    ports: KVec<Port<F::PortState>>,
    handle: Arc<DeviceHandle>,
    pub(crate) hw: Arc<F>,
}

impl<F: PortVerbs> Ports<F> {
    pub(super) fn new(hw: &Arc<F>, handle: &Arc<DeviceHandle>) -> Result<Arc<Self>> {
        let mut ports = KVec::new();
        for &limits in &hw.hca().ports {
            let port = Port {
                limits,
                state: F::new_port_state(),
                changes: Atomic::new(0),
                cache: KBox::pin_init(new_mutex!([None; CACHED.len()]), GFP_KERNEL)?,
            };
            ports.push(port, GFP_KERNEL)?;
        }
        let (handle, hw) = (handle.clone(), hw.clone());
        Ok(Arc::new(Self { ports, handle, hw }, GFP_KERNEL)?)
    }

    pub(super) fn count(&self) -> u8 {
        self.ports.len() as u8
    }

    pub(crate) fn get(&self, port: u8) -> Result<&Port<F::PortState>> {
        let index = usize::from(port).wrapping_sub(1);
        self.ports.get(index).ok_or(EINVAL)
    }

    /// Forgets all cached replies. Works in any context.
    pub(super) fn invalidate(&self) {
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

    /// Checks the port and the GID of an address. Returns its global route, or zeros.
    pub(super) fn checked_route(&self, address: &AhAttr) -> Result<GlobalRoute> {
        let route = address.grh.unwrap_or_default();
        let is_in_table = u16::from(route.sgid_index) < self.get(address.port)?.limits.gids;
        is_in_table.then_some(route).ok_or(EINVAL)
    }

    pub(super) fn check_pkey_index(&self, port: u8, index: u16) -> Result {
        let is_in_table = index < self.get(port)?.limits.pkeys;
        is_in_table.then_some(()).ok_or(EINVAL)
    }

    /// What a QP's context says of `path`, other than its port and its SL.
    pub(crate) fn route(&self, path: &AltPath) -> Result<Route> {
        let (address, global) = (&path.address, path.address.grh.unwrap_or_default());
        Ok(Route {
            pkey_index: path.pkey_index.try_into()?,
            ack_timeout: path.timeout,
            dlid: address.dlid,
            path_bits: address.path_bits & PATH_BITS_MASK,
            static_rate: F::encode_rate(self, address.port, address.rate),
            grh: address.grh.is_some(),
            gid_index: global.sgid_index,
            hop_limit: global.hop_limit,
            traffic_class: global.traffic_class,
            flow_label: global.flow_label,
            dgid: global.dgid,
        })
    }

    /// What a query reports for a `route` in a QP's context. One that has no port has no address.
    pub(crate) fn reported_path(&self, route: &Route, port: u8, sl: u8) -> AltPath {
        let address = self.get(port).map(|known| AhAttr {
            port,
            dlid: route.dlid,
            sl,
            path_bits: route.path_bits,
            rate: F::decode_rate(self, port, route.static_rate),
            grh: route.grh.then(|| GlobalRoute {
                dgid: route.dgid,
                // InfiniHost may count on from port 1's table into port 2's.
                sgid_index: route.gid_index & (known.limits.gids - 1) as u8,
                flow_label: route.flow_label,
                hop_limit: route.hop_limit,
                traffic_class: route.traffic_class,
                ..Default::default()
            }),
        });
        AltPath {
            address: address.unwrap_or_default(),
            pkey_index: route.pkey_index.into(),
            timeout: route.ack_timeout,
        }
    }

    /// Reads an attribute from a port's agent.
    pub(crate) fn query(
        &self,
        port: u8,
        attribute: SubnetAttribute,
        modifier: u32,
    ) -> Result<SmpData> {
        self.get(port)?;
        query_attribute(&self.hw.hca().engine, port, attribute, modifier)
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

    pub(super) fn attributes(&self, port: u8) -> Result<PortAttr> {
        let (hca, limits) = (self.hw.hca(), self.get(port)?.limits);
        // An error would make a monitor drop the other cards' readings too.
        if hca.state().is_stopped() {
            return Ok(PortAttr {
                gid_tbl_len: limits.gids,
                pkey_tbl_len: limits.pkeys,
                ..PortAttr::disabled()
            });
        }
        F::before_query(self, port)?;
        let info = self.port_info(port)?;
        Ok(PortAttr {
            state: info.state.0,
            phys_state: info.physical_state,
            max_mtu: info.mtu_cap,
            active_mtu: info.neighbor_mtu,
            gid_tbl_len: limits.gids,
            pkey_tbl_len: limits.pkeys,
            port_cap_flags: info.capability_mask,
            max_msg_sz: 1 << hca.limits.log_max_message,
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

    pub(super) fn gid(&self, port: u8, index: u16) -> Result<[u8; 16]> {
        let info = self.query_cached(port, SubnetAttribute::PORT_INFO, port.into())?;
        let prefix = u128::from(PortInfo::decode(&info).gid_prefix) << u64::BITS;
        let guid = self.table_entry(port, SubnetAttribute::GUID_INFO, GUIDS_PER_BLOCK, index)?;
        Ok((prefix | u128::from(u64::from_be_bytes(guid))).to_be_bytes())
    }

    pub(super) fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        self.table_entry(port, SubnetAttribute::PKEY_TABLE, PKEYS_PER_BLOCK, index)
            .map(u16::from_be_bytes)
    }
}

impl<F: PortVerbs> PortOwner for Ports<F> {
    fn link_changed(&self, port: u8, is_active: bool) {
        self.invalidate();
        if let (Ok(port), true) = (self.get(port), is_active) {
            self.hw.became_active(&port.state);
        }
        self.raise(port, PortEvent::Active, is_active);
        self.raise(port, PortEvent::Down, !is_active);
    }

    fn management_event(&self, port: u8, eqe: &Eqe) {
        self.invalidate();
        // It fails only for a port that the device lacks.
        let _ = F::management_event(self, port, eqe);
    }
}
