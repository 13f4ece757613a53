// SPDX-License-Identifier: GPL-2.0

//! The part of a profile that only the mlx5 generation has.

use super::{fill, padded, Text};
use anyhow::Result;
use prm::{cmd::FwVersion, mlx5::*};
use serde::Deserialize;

/// The pages that firmware asks for.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FirmwarePages {
    pub boot: u32,
    /// The further ones for INIT_HCA.
    pub init: u32,
    /// Those that it asks for while it runs, for each `objects_per_step` keys and queues.
    pub step: u16,
    pub objects_per_step: u16,
}

#[derive(Clone, Debug, Default)]
pub struct Mlx5 {
    pub revision: Revision,
    pub command_queue: QueueAddress,
    pub issi: SupportedIssi,
    pub pages: FirmwarePages,
    pub adapter: Adapter,
    pub hca_cap: GeneralCaps,
    pub atomic_cap: AtomicCaps,
    pub ethernet_cap: EthernetCaps,
    pub nic_vport: NicVportContext,
    pub port_speed: PortSpeed,
    pub port_errors: PortErrors,
    pub vport_counters: VportCounters,
    pub queue_counters: QueueCounters,
}

impl Mlx5 {
    pub fn is_infiniband(&self) -> bool {
        self.hca_cap.port_type == PORT_TYPE_INFINIBAND
    }

    /// Whether a send on an SQ must have its Ethernet header inline.
    pub fn needs_inline_header(&self) -> bool {
        match self.ethernet_cap.inline_mode {
            InlineMode::NOT_REQUIRED => false,
            InlineMode::BY_VPORT => self.nic_vport.min_inline_mode != 0,
            _ => true,
        }
    }

    pub(super) fn new(text: &Text, version: FwVersion) -> Result<Self> {
        let revision = Revision {
            major: version.major,
            minor: version.minor,
            subminor: version.subminor,
            interface: 0,
        };
        let adapter = Adapter {
            board_id: padded(&text.board_id)?,
            vendor_id: 0,
        };
        let mut hca_cap = fill("hca_cap", &text.hca_cap, GeneralCaps::default())?;
        if hca_cap.clock_mhz == 0 {
            hca_cap.clock_mhz = hca_cap.clock_khz / 1000;
        }
        Ok(Self {
            revision: fill("revision", &text.revision, revision)?,
            command_queue: fill("command_queue", &text.command_queue, Default::default())?,
            issi: fill("query_issi", &text.query_issi, Default::default())?,
            pages: text.firmware_pages.unwrap_or_default(),
            adapter: fill("query_adapter", &text.query_adapter, adapter)?,
            hca_cap,
            atomic_cap: fill("atomic_cap", &text.atomic_cap, Default::default())?,
            ethernet_cap: fill("ethernet_cap", &text.ethernet_cap, Default::default())?,
            nic_vport: fill("nic_vport", &text.nic_vport, Default::default())?,
            port_speed: fill("port_speed", &text.port_speed, Default::default())?,
            port_errors: fill("port_errors", &text.port_errors, Default::default())?,
            vport_counters: fill("vport_counters", &text.vport_counters, Default::default())?,
            queue_counters: fill("queue_counters", &text.queue_counters, Default::default())?,
        })
    }
}
