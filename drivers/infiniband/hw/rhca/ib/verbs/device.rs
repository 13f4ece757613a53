// SPDX-License-Identifier: GPL-2.0

//! The device's attributes, and what a process gets when it opens the device.

use super::{IbDevice, Verbs};
use crate::{
    icm::{max_members, IcmFamily, Number},
    pci::UAR_BAR,
    prelude::*,
};
use core::fmt;
use prm::{cmd::cap, mad::NodeInfo};
use rdma::{
    attr::{AtomicCap, DeviceAttr, DeviceCaps, Guid, PortAttr, PortChange},
    context::Udata,
    device::{Driver, Label, NodeDesc, Protocol},
    mmap::{IoPage, MapMode, MmapEntries},
    name::Provider,
};

/// The process that calls a verb.
pub(crate) type User<'a, F> = rdma::context::User<'a, <F as DeviceVerbs>::Context>;

/// The part of a family that presents the device to its provider in rdma-core.
pub(crate) trait DeviceVerbs: IcmFamily {
    /// What a process has while it has the device open.
    type Context: Send + Sync;
    /// Lets the card reach the WQEs or the CQEs of a process's queue, for as long as it lives.
    type UserRing: Send + Sync + Unpin;
    /// The same for the queue's doorbell records.
    type UserRecords: Send + Sync + Unpin;

    fn provider() -> &'static Provider;

    fn abi_version(&self) -> u32;

    /// The L_Key that covers all DMA addresses, if the family has one.
    fn local_dma_lkey(&self) -> u32 {
        0
    }

    /// Writes the `hca_type` label.
    fn hca_type(&self, out: &mut dyn fmt::Write) -> fmt::Result;

    /// The `hw_rev` label.
    fn revision(&self, node: &NodeInfo) -> u32 {
        node.revision
    }

    /// Adds the family's own attributes, and serves the driver's part of the extended command.
    fn query_device(&self, attr: DeviceAttr, user: Option<Udata<'_>>) -> Result<DeviceAttr>;

    /// Opens the device for a process, which gets `uar`. Offers the pages that it may map.
    fn open_context(
        &self,
        uar: Number,
        data: Udata<'_>,
        pages: &mut MmapEntries<'_>,
    ) -> Result<Self::Context>;

    /// See [`Driver::mmap_offset`].
    fn mmap_offset(&self, asked: usize) -> Result<usize>;

    /// Tells the firmware the node's new description, if it wants to know.
    fn describe_node(&self, _description: &NodeDesc) {}
}

/// The memory of a process's queue.
pub(crate) struct UserQueue<F: DeviceVerbs> {
    // In teardown order.
    pub(crate) ring: F::UserRing,
    pub(crate) _records: F::UserRecords,
}

/// The page of the BAR that holds the UAR with this number.
pub(crate) fn uar_page(uar: &Number) -> IoPage {
    IoPage {
        bar: UAR_BAR,
        offset: u64::from(uar.value) * PAGE_SIZE as u64,
        mode: MapMode::Uncached,
    }
}

/// The attributes that both families have.
fn attributes(hw: &impl IcmFamily, node: &NodeInfo) -> Result<DeviceAttr> {
    let (hca, limits, plan) = (hw.hca(), &hw.hca().limits, &hw.hca().plan);
    let (max_qp, members) = (plan.qp.count - limits.qps.reserved, max_members(plan));
    Ok(DeviceAttr {
        fw_ver: hca.firmware.version.into(),
        sys_image_guid: Guid(node.system_image_guid),
        vendor_id: node.vendor_id,
        vendor_part_id: node.device_id.into(),
        hw_ver: node.revision,
        device_cap_flags: DeviceCaps::CHANGE_PORT
            | DeviceCaps::PORT_ACTIVE_EVENT
            | DeviceCaps::SYS_IMAGE_GUID
            | DeviceCaps::RNR_NAK
            | DeviceCaps::BAD_PKEY_COUNTER.when(limits.has(cap::BAD_PKEY_COUNTER))
            | DeviceCaps::BAD_QKEY_COUNTER.when(limits.has(cap::BAD_QKEY_COUNTER))
            | DeviceCaps::AH_PORT_CHECK.when(limits.has(cap::UD_AV_PORT)),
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
        max_pkeys: hca.ports.first().ok_or(EINVAL)?.pkeys,
        local_ca_ack_delay: limits.ack_delay,
        ..Default::default()
    })
}

impl<F: Verbs> Driver for IbDevice<F> {
    type Context = F::Context;

    fn query_device(&self, user: Option<Udata<'_>>) -> Result<DeviceAttr> {
        self.hw
            .query_device(attributes(&*self.hw, &self.node)?, user)
    }

    fn protocol(&self, port: u8) -> Protocol {
        match self.ports.has_netdev(port) {
            true => self.hw.ethernet_protocol(),
            false => Protocol::InfiniBand,
        }
    }

    fn query_port(&self, port: u8) -> Result<PortAttr> {
        match &self.ports.get(port)?.netdev {
            Some(netdev) => self.hw.ethernet_attributes(port, netdev),
            None => self.ports.attributes(port),
        }
    }

    /// The core asks this of an Ethernet port only if that lacks RoCE, and so has no GIDs.
    fn query_gid(&self, port: u8, index: u16) -> Result<[u8; 16]> {
        match self.ports.has_netdev(port) {
            true => Ok([0; 16]),
            false => self.ports.gid(port, index),
        }
    }

    fn query_pkey(&self, port: u8, index: u16) -> Result<u16> {
        self.ports.pkey(port, index)
    }

    fn modify_port(&self, port: u8, change: PortChange) -> Result {
        // The CM announces itself on every port, and only InfiniBand has anywhere to say so.
        if self.ports.has_netdev(port) {
            return Ok(());
        }
        let _guard = self.description.lock();
        let caps =
            (self.ports.port_info(port)?.capability_mask | change.set_caps) & !change.clear_caps;
        self.hw.set_port(port, caps, change.reset_qkey_counter)
    }

    fn set_node_desc(&self, new: &NodeDesc) -> Result {
        let mut description = self.description.lock();
        *description = *new;
        self.hw.describe_node(new);
        Ok(())
    }

    fn label(&self, label: Label, out: &mut dyn fmt::Write) -> fmt::Result {
        let hca = self.hw.hca();
        match label {
            Label::FwVer => write!(out, "{}", hca.firmware.version),
            Label::HcaType => self.hw.hca_type(out),
            Label::HwRev => write!(out, "{:x}", self.hw.revision(&self.node)),
            Label::BoardId => hca.adapter.board_id().try_for_each(|c| out.write_char(c)),
        }
    }

    fn alloc_context(&self, data: Udata<'_>, pages: &mut MmapEntries<'_>) -> Result<F::Context> {
        data.read_nothing()?;
        self.hw
            .open_context(self.hw.hca().pools.uars.alloc()?, data, pages)
    }

    fn mmap_offset(&self, asked: usize) -> Result<usize> {
        match self.hw.hca().state().is_stopped() {
            true => Err(EIO),
            false => self.hw.mmap_offset(asked),
        }
    }
}
