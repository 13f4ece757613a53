// SPDX-License-Identifier: GPL-2.0

//! Ports, as their subnet management agents report them.

use crate::{
    cmd::{
        commands::{CloseIb, MadIfc},
        Loan,
    },
    hca::Hca,
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Relaxed},
        new_mutex, Mutex,
    },
};
use prm::{
    checked::PortLimits,
    mad::{
        Class, MadHeader, Method, PortInfo, Smp, SubnetAttribute, GUIDS_PER_BLOCK, PKEYS_PER_BLOCK,
    },
    Layout,
};
use rdma::attr::{PortAttr, Speed};

/// The part of a family that runs ports.
pub(crate) trait PortHal {
    /// Sets a port up, before the device is registered.
    fn prepare_port(&self, _hca: &Hca, _port: u8) -> Result {
        Ok(())
    }

    /// Lets the link come up, until the result is dropped.
    fn open_port(&self, hca: &Hca, port: u8) -> Result<Loan<CloseIb>>;

    /// Sets the capability mask.
    fn set_port(
        &self,
        hca: &Hca,
        port: u8,
        capability_mask: u32,
        reset_qkey_violations: bool,
    ) -> Result;

    /// The speed of a lane.
    fn speed(&self, _hca: &Hca, _port: u8, info: &PortInfo) -> Result<Speed> {
        Ok(Speed(info.link_speed_active))
    }

    /// Whether the firmware has an agent for this request, which is not one of a standard class
    /// with a standard attribute.
    fn has_agent(&self, header: &MadHeader) -> bool;

    /// The subnet manager has set the port's SL-to-VL table.
    fn lanes_changed(&self, _hca: &Hca, _port: u8) -> Result {
        Ok(())
    }
}

/// A reply of the port's agent, which holds until [`Port::changes`] has moved on.
#[derive(Clone, Copy)]
struct Kept {
    modifier: u32,
    changes: u64,
    data: [u8; 64],
}

/// The attributes whose last reply is kept. The core reads a table an entry at a time.
const KEPT: [SubnetAttribute; 3] = [
    SubnetAttribute::PORT_INFO,
    SubnetAttribute::GUID_INFO,
    SubnetAttribute::PKEY_TABLE,
];

pub(crate) struct Port {
    pub(crate) limits: PortLimits,
    /// The link's rate when it was last asked for, in multiples of 2.5 Gb/s.
    pub(crate) rate: Atomic<u32>,
    /// The virtual lane of each service level on QP1, four bits each from the top.
    pub(crate) lanes: Atomic<u64>,
    /// The subnet manager may have changed `lanes` unseen.
    lanes_in_doubt: Atomic<bool>,
    /// The last port management event named a subnet manager.
    pub(crate) has_manager: Atomic<bool>,
    /// Counts what may have changed the port's tables.
    changes: Atomic<u64>,
    kept: Pin<KBox<Mutex<[Option<Kept>; KEPT.len()]>>>,
}

impl Port {
    pub(crate) fn new(limits: PortLimits) -> Result<Self> {
        Ok(Self {
            limits,
            rate: Atomic::new(0),
            lanes: Atomic::new(0),
            lanes_in_doubt: Atomic::new(false),
            has_manager: Atomic::new(false),
            changes: Atomic::new(0),
            kept: KBox::pin_init(new_mutex!([None; KEPT.len()]), GFP_KERNEL)?,
        })
    }

    /// Forgets what is known of the port's tables. Works in any context.
    pub(crate) fn changed(&self) {
        self.changes.fetch_add(1, Full);
    }

    pub(crate) fn lane(&self, sl: u8) -> u8 {
        (self.lanes.load(Relaxed) >> (60 - sl % 16 * 4)) as u8 & 0xf
    }
}

impl Hca {
    /// Has the next query of `port` read its SL-to-VL table, if the driver learns of a new one in no
    /// other way. Works in any context. The core queries a port before it passes its events on.
    pub(crate) fn doubt_lanes(&self, port: u8) {
        let is_unseen = self.is_secure_host && !self.limits.has_sl_to_vl_events;
        if let (Ok(port), true) = (self.port(port), is_unseen) {
            port.lanes_in_doubt.store(true, Relaxed);
        }
    }

    /// Reads an attribute from a port's agent. The port need not be open.
    pub(crate) fn query_agent(
        &self,
        port: u8,
        attribute: SubnetAttribute,
        modifier: u32,
    ) -> Result<[u8; 64]> {
        self.port(port)?;
        let header = MadHeader {
            base_version: 1,
            class: Class::SUBNET,
            class_version: 1,
            method: Method::GET,
            attribute: attribute.0,
            modifier,
            ..Default::default()
        };
        let mad = Smp {
            header,
            ..Default::default()
        }
        .encode();
        let reply = self.card.run(&MadIfc {
            port,
            mad: &mad,
            source: None,
            ignore: 0,
        })?;
        Ok(Smp::decode(&reply.0).data)
    }

    /// As [`Self::query_agent`], for what only a subnet manager or the link's state can change.
    fn recall(&self, number: u8, attribute: SubnetAttribute, modifier: u32) -> Result<[u8; 64]> {
        let port = self.port(number)?;
        let mut all = port.kept.lock();
        let (kept, _) = all
            .iter_mut()
            .zip(KEPT)
            .find(|pair| pair.1 == attribute)
            .ok_or(EINVAL)?;
        let changes = port.changes.load(Acquire);
        if let Some(known) =
            kept.filter(|kept| (kept.modifier, kept.changes) == (modifier, changes))
        {
            return Ok(known.data);
        }
        let data = self.query_agent(number, attribute, modifier)?;
        Ok(kept
            .insert(Kept {
                modifier,
                changes,
                data,
            })
            .data)
    }

    pub(crate) fn port_info(&self, port: u8) -> Result<PortInfo> {
        let info =
            PortInfo::decode(&self.query_agent(port, SubnetAttribute::PORT_INFO, port.into())?);
        let lanes = match info.link_width_active {
            1 => 1,
            2 => 4,
            4 => 8,
            8 => 12,
            _ => 0,
        };
        self.port(port)?
            .rate
            .store(u32::from(info.link_speed_active) * lanes, Relaxed);
        Ok(info)
    }

    pub(super) fn query_port(&self, port: u8) -> Result<PortAttr> {
        let limits = self.port(port)?.limits;
        // An error would make a monitor drop the other cards' readings too.
        if self.card.is_stopped() {
            return Ok(PortAttr {
                gid_tbl_len: limits.gids,
                pkey_tbl_len: limits.pkeys,
                ..PortAttr::disabled()
            });
        }
        if self.port(port)?.lanes_in_doubt.xchg(false, Relaxed) {
            // A failure has been logged, and the old table serves.
            let _ = self.family.lanes_changed(self, port);
        }
        let info = self.port_info(port)?;
        Ok(PortAttr {
            state: info.state.0,
            phys_state: info.physical_state,
            max_mtu: info.mtu_cap,
            active_mtu: info.neighbor_mtu,
            gid_tbl_len: limits.gids,
            pkey_tbl_len: limits.pkeys,
            port_cap_flags: info.capability_mask,
            max_msg_sz: 1 << self.limits.log_max_message,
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
            active_speed: self.family.speed(self, port, &info)?,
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
        let block = self.recall(port, table, (index / per_block).try_into()?)?;
        block
            .get(index % per_block * N..)
            .and_then(|rest| rest.first_chunk().copied())
            .ok_or(EINVAL)
    }

    pub(super) fn query_gid(&self, port: u8, index: u16) -> Result<[u8; 16]> {
        let prefix =
            PortInfo::decode(&self.recall(port, SubnetAttribute::PORT_INFO, port.into())?)
                .gid_prefix;
        let guid = self.table_entry(port, SubnetAttribute::GUID_INFO, GUIDS_PER_BLOCK, index)?;
        Ok(((u128::from(prefix) << 64) | u128::from(u64::from_be_bytes(guid))).to_be_bytes())
    }

    pub(super) fn query_pkey(&self, port: u8, index: u16) -> Result<u16> {
        self.table_entry(port, SubnetAttribute::PKEY_TABLE, PKEYS_PER_BLOCK, index)
            .map(u16::from_be_bytes)
    }
}
