// SPDX-License-Identifier: GPL-2.0

//! The management agents that adapters and switches have in common.

mod performance;

pub use performance::{Counters, Performance};

use crate::packet::DEFAULT_PKEY;
use prm::{
    mad::{
        Class, MadHeader, MadStatus, Method, MlnxPortInfo, NodeInfo, Notice, PortInfo, PortState,
        Smp, SubnetAttribute, GUIDS_PER_BLOCK, MAD_SIZE, PKEYS_PER_BLOCK,
    },
    Layout,
};

pub const DEFAULT_PREFIX: u64 = 0xfe80 << 48;
const POLLING: u8 = 2;
const DISABLED: u8 = 3;
const LINK_UP: u8 = 5;
const FULL_MEMBER: u16 = 0x8000;

/// An SMP's attribute.
pub type Data = [u8; 64];

/// NodeInfo before a profile has its say.
pub fn node_info() -> NodeInfo {
    NodeInfo {
        base_version: 1,
        class_version: 1,
        node_type: 1,
        vendor_id: 0x0002c9,
        ..Default::default()
    }
}

/// PortInfo before a profile has its say: 1X or 4X, running at 4X.
pub fn port_info() -> PortInfo {
    PortInfo {
        gid_prefix: DEFAULT_PREFIX,
        link_width_supported: 3,
        link_width_active: 2,
        link_down_default: POLLING,
        neighbor_mtu: 1,
        operational_vls: 1,
        vl_arbitration_high_cap: 8,
        vl_arbitration_low_cap: 8,
        response_time: 16,
        ..Default::default()
    }
}

/// Text as NodeDescription holds it.
pub fn description(text: &str) -> Data {
    std::array::from_fn(|i| text.as_bytes().get(i).copied().unwrap_or(0))
}

/// Reads or writes one block of a table whose entries are already big-endian.
pub fn block(table: &mut [u8], index: usize, set: Option<&Data>) -> Result<Data, MadStatus> {
    let part = table
        .chunks_mut(size_of::<Data>())
        .nth(index)
        .ok_or(MadStatus::BAD_VALUE)?;
    if let Some(new) = set {
        part.copy_from_slice(&new[..part.len()]);
    }
    Ok(std::array::from_fn(|i| part.get(i).copied().unwrap_or(0)))
}

/// Answers an SMP with `handle`, which gets the attribute and, in a set, its new value.
///
/// `keeper` holds the node's M_Key. There is no answer to a wrong key, or to what is not a request.
pub fn answer<N>(
    node: &mut N,
    keeper: impl Fn(&mut N) -> &mut PortInfo,
    request: &Smp,
    check_key: bool,
    handle: impl FnOnce(&mut N, SubnetAttribute, Option<&Data>) -> Result<Data, MadStatus>,
) -> Option<Smp> {
    let header = request.header;
    let set = match header.method {
        Method::GET => None,
        Method::SET => Some(&request.data),
        _ => return None,
    };
    let info = keeper(node);
    let wrong_key = check_key && info.mkey != 0 && info.mkey != request.mkey;
    let protect = info.mkey_protect;
    if wrong_key && (set.is_some() || protect >= 2) {
        info.mkey_violations = info.mkey_violations.saturating_add(1);
        return None;
    }
    let attribute = SubnetAttribute(header.attribute);
    let result = match (header.base_version, header.class_version) {
        (1, 1) => handle(node, attribute, set),
        _ => Err(MadStatus::BAD_VERSION),
    };
    let mut data = result.unwrap_or(request.data);
    if wrong_key && protect == 1 && attribute == SubnetAttribute::PORT_INFO {
        data = PortInfo {
            mkey: 0,
            ..PortInfo::decode(&data)
        }
        .encode();
    }
    let header = MadHeader {
        method: Method::GET_RESPONSE,
        status: result.err().unwrap_or(MadStatus::OK),
        ..header
    };
    Some(Smp {
        header,
        data,
        ..*request
    })
}

/// The port and the block that an SMP is about, on an adapter that got it by `via` of its `ports`.
pub fn adapter_target(
    attribute: SubnetAttribute,
    modifier: u32,
    via: u8,
    ports: u8,
) -> Result<(u8, usize), MadStatus> {
    let (high, low) = ((modifier >> 16) as usize, (modifier & 0xffff) as usize);
    match attribute {
        SubnetAttribute::PORT_INFO | SubnetAttribute::MLNX_PORT_INFO => match low {
            0 => Ok((via, 0)),
            _ if low <= ports.into() => Ok((low as u8, 0)),
            _ => Err(MadStatus::BAD_VALUE),
        },
        SubnetAttribute::VL_ARBITRATION => Ok((via, high)),
        _ => Ok((via, low)),
    }
}

/// The reply to a request of a class that has no agent.
pub fn unsupported(request: MadHeader) -> [u8; MAD_SIZE] {
    let mut reply = [0; MAD_SIZE];
    MadHeader {
        method: Method::GET_RESPONSE,
        status: MadStatus::BAD_ATTRIBUTE,
        ..request
    }
    .encode_into(&mut reply);
    reply
}

/// The SMP that carries a trap.
pub fn trap(notice: Notice, mkey: u64, transaction: u64) -> Smp {
    let header = MadHeader {
        base_version: 1,
        class: Class::SUBNET,
        class_version: 1,
        method: Method::TRAP,
        transaction,
        attribute: SubnetAttribute::NOTICE.0,
        ..Default::default()
    };
    Smp {
        header,
        mkey,
        data: Notice {
            generic: true,
            ..notice
        }
        .encode(),
        ..Default::default()
    }
}

/// One end of a link, as the subnet manager sees it.
pub struct Port {
    pub info: PortInfo,
    pub mlnx: MlnxPortInfo,
    pub counters: Counters,
    /// The subnet manager has told the link to train again.
    pub retrain: bool,
    guids: Vec<u8>,
    pkeys: Vec<u8>,
    pub sl_to_vl: [u8; 8],
    /// The low-priority table, then the high-priority one.
    vl_arbitration: [Data; 2],
}

impl Port {
    pub fn new(info: PortInfo, mlnx: MlnxPortInfo, guid: u64, guids: usize, pkeys: usize) -> Self {
        let table = |first: &[u8], entries: usize| {
            let mut table = first.to_vec();
            table.resize(first.len() * entries.max(1), 0);
            table
        };
        let info = PortInfo {
            state: PortState::DOWN,
            physical_state: POLLING,
            link_width_enabled: info.link_width_supported,
            link_speed_enabled: info.link_speed_supported,
            link_speed_ext_enabled: info.link_speed_ext_supported,
            guid_cap: guids.min(255) as u8,
            ..info
        };
        Self {
            info,
            mlnx,
            counters: Counters::default(),
            retrain: false,
            guids: table(&guid.to_be_bytes(), guids),
            pkeys: table(&DEFAULT_PKEY.to_be_bytes(), pkeys),
            sl_to_vl: [0; 8],
            vl_arbitration: [[0; 64]; 2],
        }
    }

    pub fn is_up(&self) -> bool {
        self.info.state >= PortState::INIT
    }

    pub fn is_disabled(&self) -> bool {
        self.info.physical_state == DISABLED
    }

    pub fn set_link(&mut self, up: bool) {
        if self.is_up() && !up {
            self.counters.link_downs += 1;
        }
        self.info.state = if up { PortState::INIT } else { PortState::DOWN };
        if !self.is_disabled() {
            self.info.physical_state = if up { LINK_UP } else { POLLING };
        }
    }

    /// Gives this end of a new link the most that it and its `peer` can both do.
    pub fn agree_with(&mut self, peer: &PortInfo) {
        self.info.neighbor_mtu = self.info.mtu_cap.min(peer.mtu_cap);
        self.info.operational_vls = self.info.vl_cap.min(peer.vl_cap);
    }

    /// The low bits of a LID that choose among the port's own.
    pub fn path_mask(&self) -> u16 {
        (1 << self.info.lmc) - 1
    }

    pub fn has_lid(&self, lid: u16) -> bool {
        self.info.lid != 0 && (lid ^ self.info.lid) & !self.path_mask() == 0
    }

    pub fn guid(&self, index: usize) -> u64 {
        let bytes = self
            .guids
            .get(8 * index..)
            .and_then(|rest| rest.first_chunk());
        bytes.map_or(0, |bytes| u64::from_be_bytes(*bytes))
    }

    pub fn set_guid(&mut self, guid: u64) {
        self.guids[..8].copy_from_slice(&guid.to_be_bytes());
    }

    pub fn guid_count(&self) -> usize {
        self.guids.len() / 8
    }

    pub fn gid(&self, index: usize) -> [u8; 16] {
        ((u128::from(self.info.gid_prefix) << 64) | u128::from(self.guid(index))).to_be_bytes()
    }

    pub fn has_gid(&self, gid: [u8; 16]) -> bool {
        let gid = u128::from_be_bytes(gid);
        let (prefix, guid) = ((gid >> 64) as u64, gid as u64);
        [self.info.gid_prefix, DEFAULT_PREFIX].contains(&prefix)
            && guid != 0
            && (0..self.guid_count()).any(|index| self.guid(index) == guid)
    }

    pub fn pkey(&self, index: usize) -> u16 {
        let bytes = self
            .pkeys
            .get(2 * index..)
            .and_then(|rest| rest.first_chunk());
        bytes.map_or(0, |bytes| u16::from_be_bytes(*bytes))
    }

    pub fn pkey_count(&self) -> usize {
        self.pkeys.len() / 2
    }

    /// Whether the entry at `index` admits a packet with `pkey`: one side must be a full member.
    pub fn admits(&self, index: usize, pkey: u16) -> bool {
        let own = self.pkey(index);
        own & !FULL_MEMBER != 0
            && (own ^ pkey) & !FULL_MEMBER == 0
            && (own | pkey) & FULL_MEMBER != 0
    }

    pub fn vl(&self, sl: u8) -> u8 {
        vl_of(&self.sl_to_vl, sl)
    }

    /// Gets or sets an attribute that every port has. `index` is the block, where there are several.
    pub fn attribute(
        &mut self,
        attribute: SubnetAttribute,
        index: usize,
        via: u8,
        set: Option<&Data>,
    ) -> Result<Data, MadStatus> {
        const _: () = assert!(GUIDS_PER_BLOCK * 8 == 64 && PKEYS_PER_BLOCK * 2 == 64);
        match attribute {
            SubnetAttribute::PORT_INFO => {
                let new = set.map(|data| PortInfo::decode(data));
                if let Some(new) = &new {
                    self.set_info(new)?;
                }
                let client_reregister = new.is_some_and(|new| new.client_reregister);
                Ok(PortInfo {
                    local_port: via,
                    client_reregister,
                    ..self.info
                }
                .encode())
            }
            SubnetAttribute::GUID_INFO => {
                // The first GUID is the port's own, and cannot be set.
                let own = self.guid(0);
                block(&mut self.guids, index, set)?;
                self.set_guid(own);
                block(&mut self.guids, index, None)
            }
            SubnetAttribute::PKEY_TABLE => block(&mut self.pkeys, index, set),
            SubnetAttribute::SL_TO_VL => block(&mut self.sl_to_vl, 0, set),
            SubnetAttribute::VL_ARBITRATION => match index {
                1 | 3 => block(&mut self.vl_arbitration[index / 2], 0, set),
                _ => Err(MadStatus::BAD_VALUE),
            },
            SubnetAttribute::MLNX_PORT_INFO => {
                if let Some(new) = set.map(|data| MlnxPortInfo::decode(data)) {
                    self.mlnx.link_speed_enabled =
                        new.link_speed_enabled & self.mlnx.link_speed_supported;
                }
                Ok(self.mlnx.encode())
            }
            _ => Err(MadStatus::BAD_ATTRIBUTE),
        }
    }

    fn set_info(&mut self, new: &PortInfo) -> Result<(), MadStatus> {
        let old = self.info;
        let state = match (old.state, new.state) {
            (state, PortState::NO_CHANGE | PortState::DOWN) => state,
            (PortState::INIT, PortState::ARMED) | (PortState::ARMED, PortState::ACTIVE) => {
                new.state
            }
            _ => return Err(MadStatus::BAD_VALUE),
        };
        if ![0, 1, POLLING, DISABLED].contains(&new.physical_state) {
            return Err(MadStatus::BAD_VALUE);
        }
        // Zero leaves these fields alone.
        let keep = |new: u8, old: u8| if new == 0 { old } else { new };
        self.retrain |= new.state == PortState::DOWN || new.physical_state != 0;
        self.info = PortInfo {
            state,
            physical_state: keep(new.physical_state, old.physical_state),
            link_down_default: keep(new.link_down_default, old.link_down_default),
            link_width_enabled: keep(
                new.link_width_enabled & old.link_width_supported,
                old.link_width_enabled,
            ),
            link_speed_enabled: keep(
                new.link_speed_enabled & old.link_speed_supported,
                old.link_speed_enabled,
            ),
            neighbor_mtu: keep(new.neighbor_mtu.min(old.mtu_cap), old.neighbor_mtu),
            operational_vls: keep(new.operational_vls.min(old.vl_cap), old.operational_vls),
            mkey: new.mkey,
            mkey_lease_period: new.mkey_lease_period,
            mkey_protect: new.mkey_protect,
            gid_prefix: new.gid_prefix,
            lid: new.lid,
            lmc: new.lmc,
            sm_lid: new.sm_lid,
            sm_sl: new.sm_sl,
            vl_high_limit: new.vl_high_limit,
            init_type_reply: new.init_type_reply,
            vl_stall_count: new.vl_stall_count,
            hoq_life: new.hoq_life,
            enforcement: new.enforcement,
            mkey_violations: new.mkey_violations.min(old.mkey_violations),
            pkey_violations: new.pkey_violations.min(old.pkey_violations),
            qkey_violations: new.qkey_violations.min(old.qkey_violations),
            subnet_timeout: new.subnet_timeout,
            local_phy_errors: new.local_phy_errors,
            overrun_errors: new.overrun_errors,
            ..old
        };
        Ok(())
    }
}

/// The VL that an SL-to-VL table gives `sl`.
pub fn vl_of(table: &[u8; 8], sl: u8) -> u8 {
    ((u64::from_be_bytes(*table) >> (60 - 4 * (sl & 0xf))) & 0xf) as u8
}
