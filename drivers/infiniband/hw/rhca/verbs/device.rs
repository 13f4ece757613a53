// SPDX-License-Identifier: GPL-2.0

//! The device's attributes and user contexts.

use super::Verbs;
use crate::{board::UAR_BAR, context::Context, counters::unless_cleared, hca::Hca};
use core::fmt;
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};
use prm::{checked::Format, cmd::cap};
use rdma::{
    attr::{AtomicCap, DeviceAttr, DeviceCaps, Guid, PortAttr, PortChange},
    context::{IoPage, MapMode, Udata},
    counters::{Counter, Counters, Scope},
    device::{Driver, Label, NodeDesc, Provider},
};

/// The part of a family that presents the device.
pub(crate) trait DeviceHal {
    /// The device's name, its user-space provider and the version of their ABI.
    fn provider(&self) -> (&'static CStr, Provider, u32);

    /// Writes the `hca_type` label.
    fn hca_type(&self, hca: &Hca, out: &mut dyn fmt::Write) -> fmt::Result;

    /// Adds the family's attributes, and serves the driver's part of the extended command.
    fn query_device(
        &self,
        hca: &Hca,
        attr: DeviceAttr,
        user: Option<Udata<'_>>,
    ) -> Result<DeviceAttr>;

    /// Answers a process that opens the device.
    fn context_reply(&self, hca: &Hca, data: Udata<'_>) -> Result;

    /// The page at offset `index`, for a process whose doorbell page is `uar`.
    fn mmap(&self, _hca: &Hca, uar: IoPage, _index: usize) -> Result<IoPage> {
        Ok(uar)
    }

    /// Tells the firmware the node's new description, if it wants to know.
    fn describe_node(&self, _hca: &Hca, _desc: &NodeDesc) {}

    /// The `hw_counters` that this card has for `scope`.
    fn counters(&self, _hca: &Hca, _scope: Scope) -> &'static [Counter] {
        &[]
    }

    /// Reads them.
    fn read_counters(&self, _hca: &Hca, _scope: Scope, _values: &mut [u64]) -> Result {
        Err(EOPNOTSUPP)
    }
}

impl Verbs {
    fn attributes(&self) -> Result<DeviceAttr> {
        let Hca { limits, plan, .. } = &*self.hca;
        let max_qp = plan.qp.count - limits.qps.reserved;
        let members = super::mcast::max_members(&self.hca);
        Ok(DeviceAttr {
            fw_ver: self.hca.firmware.version.into(),
            sys_image_guid: Guid(self.node.system_image_guid),
            vendor_id: self.node.vendor_id,
            vendor_part_id: self.node.device_id.into(),
            hw_ver: self.node.revision,
            device_cap_flags: DeviceCaps::CHANGE_PORT
                | DeviceCaps::PORT_ACTIVE_EVENT
                | DeviceCaps::SYS_IMAGE_GUID
                | DeviceCaps::RNR_NAK
                | DeviceCaps::BAD_PKEY_COUNTER.when(limits.has(cap::BAD_PKEY_COUNTER))
                | DeviceCaps::BAD_QKEY_COUNTER.when(limits.has(cap::BAD_QKEY_COUNTER))
                | DeviceCaps::PATH_MIGRATION.when(limits.has(cap::APM))
                | DeviceCaps::AH_PORT_CHECK.when(limits.has(cap::UD_AV_PORT))
                | DeviceCaps::UD_IP_CSUM
                    .when(limits.has(cap::IPOIB_CSUM) && self.hca.card.format() != Format::Tavor),
            max_mr_size: u64::MAX,
            page_size_cap: (!(limits.min_page_size - 1)).into(),
            max_qp,
            max_qp_wr: limits.max_qp_wr,
            max_send_sge: limits.max_sge,
            max_recv_sge: limits.max_sge,
            max_sge_rd: limits.max_sge,
            max_cq: plan.cq.count - limits.cqs.reserved,
            max_cqe: limits.max_cqes,
            max_mr: plan.mpt.count - limits.mpts.reserved,
            max_pd: limits.pds.max - limits.pds.reserved,
            max_qp_rd_atom: plan.rdb_per_qp,
            max_res_rd_atom: plan.rdb_per_qp * max_qp,
            max_qp_init_rd_atom: limits.max_requester,
            atomic_cap: AtomicCap::HCA.when(limits.has(cap::ATOMIC)),
            max_mcast_grp: plan.mcg.count,
            max_mcast_qp_attach: members,
            max_total_mcast_qp_attach: members * plan.mcg.count,
            max_srq: plan.srq.count - limits.srqs.reserved,
            max_srq_wr: limits.max_srq_wr,
            max_srq_sge: limits.max_srq_sge,
            max_pkeys: self.hca.port(1)?.limits.pkeys,
            local_ca_ack_delay: limits.ack_delay,
            ..Default::default()
        })
    }
}

impl Driver for Verbs {
    type Context = Arc<Context>;

    fn query_device(&self, user: Option<Udata<'_>>) -> Result<DeviceAttr> {
        self.hca
            .family
            .query_device(&self.hca, self.attributes()?, user)
    }

    fn query_port(&self, port: u8) -> Result<PortAttr> {
        self.hca.query_port(port)
    }

    fn query_gid(&self, port: u8, index: u16) -> Result<[u8; 16]> {
        self.hca.query_gid(port, index)
    }

    fn query_pkey(&self, port: u8, index: u16) -> Result<u16> {
        self.hca.query_pkey(port, index)
    }

    fn modify_port(&self, port: u8, change: PortChange) -> Result {
        let _guard = self.description.lock();
        let caps =
            (self.hca.port_info(port)?.capability_mask | change.set_caps) & !change.clear_caps;
        self.hca
            .family
            .set_port(&self.hca, port, caps, change.reset_qkey_counter)
    }

    fn set_node_desc(&self, desc: &NodeDesc) -> Result {
        let mut description = self.description.lock();
        *description = *desc;
        self.hca.family.describe_node(&self.hca, desc);
        Ok(())
    }

    fn label(&self, label: Label, out: &mut dyn fmt::Write) -> fmt::Result {
        let hca = &self.hca;
        match label {
            Label::FwVer => write!(out, "{}", hca.firmware.version),
            Label::HcaType => hca.family.hca_type(hca, out),
            Label::HwRev if hca.card.format() == Format::Tavor => {
                write!(out, "{:x}", hca.adapter.revision)
            }
            Label::HwRev => write!(out, "{:x}", self.node.revision),
            Label::BoardId => hca
                .adapter
                .board_id()
                .try_for_each(|letter| out.write_char(letter)),
        }
    }

    fn alloc_context(&self, data: Udata<'_>) -> Result<Arc<Context>> {
        data.read_nothing()?;
        let context = Context::new(&self.hca)?;
        self.hca.family.context_reply(&self.hca, data)?;
        Ok(context)
    }

    fn mmap(&self, context: &Arc<Context>, index: usize) -> Result<IoPage> {
        if self.hca.card.is_stopped() {
            return Err(EIO);
        }
        let offset = u64::from(context.uar.value) * PAGE_SIZE as u64;
        self.hca.family.mmap(
            &self.hca,
            IoPage {
                bar: UAR_BAR,
                offset,
                mode: MapMode::Uncached,
            },
            index,
        )
    }
}

impl Counters for Verbs {
    fn counters(&self, scope: Scope) -> &'static [Counter] {
        self.hca.family.counters(&self.hca, scope)
    }

    fn read_counters(&self, scope: Scope, values: &mut [u64]) -> Result {
        let hca = &self.hca;
        unless_cleared(&hca.card, values, |values| {
            hca.family.read_counters(hca, scope, values)
        })
    }
}
