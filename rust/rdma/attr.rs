// SPDX-License-Identifier: GPL-2.0

//! What a device and its ports report.

use crate::{
    bindings,
    macros::{flags, mirror},
};

flags! {
    /// Capabilities that users see.
    pub struct DeviceCaps(u64) {
        /// Counts P_Key violations.
        BAD_PKEY_COUNTER = IB_DEVICE_BAD_PKEY_CNTR,
        /// Counts Q_Key violations.
        BAD_QKEY_COUNTER = IB_DEVICE_BAD_QKEY_CNTR,
        /// Raw multicast.
        RAW_MULTICAST = IB_DEVICE_RAW_MULTI,
        /// Automatic path migration.
        PATH_MIGRATION = IB_DEVICE_AUTO_PATH_MIG,
        /// A QP's port can change in SQD.
        CHANGE_PORT = IB_DEVICE_CHANGE_PHY_PORT,
        /// Checks an address handle's port.
        AH_PORT_CHECK = IB_DEVICE_UD_AV_PORT_ENFORCE,
        /// Reports that a port became active.
        PORT_ACTIVE_EVENT = IB_DEVICE_PORT_ACTIVE_EVENT,
        /// Has a system image GUID.
        SYS_IMAGE_GUID = IB_DEVICE_SYS_IMAGE_GUID,
        /// Sends RNR NAKs.
        RNR_NAK = IB_DEVICE_RC_RNR_NAK_GEN,
        /// Type 1 memory windows.
        MEM_WINDOW = IB_DEVICE_MEM_WINDOW,
        /// IP checksums on UD.
        UD_IP_CSUM = IB_DEVICE_UD_IP_CSUM,
        /// IP checksums on raw packet queue pairs.
        RAW_IP_CSUM = IB_DEVICE_RAW_IP_CSUM,
        /// Extended reliable connections.
        XRC = IB_DEVICE_XRC,
        /// Fast registration and invalidation.
        MEM_MGT_EXTENSIONS = IB_DEVICE_MEM_MGT_EXTENSIONS,
        /// Type 2A memory windows.
        MEM_WINDOW_2A = IB_DEVICE_MEM_WINDOW_TYPE_2A,
        /// Type 2B memory windows.
        MEM_WINDOW_2B = IB_DEVICE_MEM_WINDOW_TYPE_2B,
    }
}

flags! {
    /// Capabilities for kernel users.
    pub struct KernelCaps(u64) {
        /// Has an L_Key that covers all DMA addresses.
        LOCAL_DMA_LKEY = IBK_LOCAL_DMA_LKEY,
        /// Segments TCP on UD.
        UD_TSO = IBK_UD_TSO,
        /// Can keep a QP's own multicast from it.
        BLOCK_MULTICAST_LOOPBACK = IBK_BLOCK_MULTICAST_LOOPBACK,
    }
}

flags! {
    /// What raw packet queue pairs can do.
    pub struct RawPacketCaps(u32) {
        /// IP checksums.
        IP_CSUM = IB_RAW_PACKET_CAP_IP_CSUM,
    }
}

flags! {
    /// Among whom atomic operations are atomic.
    pub struct AtomicCap(u32) {
        /// The queue pairs of this device.
        HCA = IB_ATOMIC_HCA,
    }
}

/// A GUID.
#[derive(Clone, Copy, Default)]
pub struct Guid(pub u64);

impl From<Guid> for bindings::__be64 {
    fn from(guid: Guid) -> Self {
        guid.0.to_be()
    }
}

/// The largest values for completion queue moderation.
#[derive(Clone, Copy, Default)]
pub struct Moderation {
    /// Completions.
    pub count: u16,
    /// Microseconds.
    pub period: u16,
}

impl From<Moderation> for bindings::ib_cq_caps {
    fn from(limits: Moderation) -> Self {
        Self {
            max_cq_moderation_count: limits.count,
            max_cq_moderation_period: limits.period,
        }
    }
}

mirror! {
    /// A device's attributes. What is left at zero is not supported.
    pub struct DeviceAttr => ib_device_attr {
        /// The firmware's major, minor and subminor version, 16 bits each.
        fw_ver: u64,
        /// The system image GUID.
        sys_image_guid: Guid,
        /// The vendor's OUI.
        vendor_id: u32,
        /// The part number.
        vendor_part_id: u32,
        /// The hardware revision.
        hw_ver: u32,
        /// Capabilities that users see.
        device_cap_flags: DeviceCaps,
        /// Capabilities for kernel users.
        kernel_cap_flags: KernelCaps,
        /// The longest memory region.
        max_mr_size: u64,
        /// One bit for each page size.
        page_size_cap: u64,
        /// Queue pairs.
        max_qp: u32,
        /// Work requests in a queue.
        max_qp_wr: u32,
        /// Entries in a send's gather list.
        max_send_sge: u32,
        /// Entries in a receive's scatter list.
        max_recv_sge: u32,
        /// Entries in an RDMA read's scatter list.
        max_sge_rd: u32,
        /// Completion queues.
        max_cq: u32,
        /// Entries in a completion queue.
        max_cqe: u32,
        /// Memory regions.
        max_mr: u32,
        /// Memory windows.
        max_mw: u32,
        /// Protection domains.
        max_pd: u32,
        /// Address handles.
        max_ah: u32,
        /// Reads and atomics that a QP serves at once.
        max_qp_rd_atom: u32,
        /// Reads and atomics that the device serves at once.
        max_res_rd_atom: u32,
        /// Reads and atomics that a QP has outstanding.
        max_qp_init_rd_atom: u32,
        /// Atomic operations.
        atomic_cap: AtomicCap,
        /// Masked atomic operations.
        masked_atomic_cap: AtomicCap,
        /// Multicast groups.
        max_mcast_grp: u32,
        /// Queue pairs in a group.
        max_mcast_qp_attach: u32,
        /// Memberships in all.
        max_total_mcast_qp_attach: u32,
        /// Shared receive queues.
        max_srq: u32,
        /// Work requests in a shared receive queue.
        max_srq_wr: u32,
        /// Entries in the scatter list of one.
        max_srq_sge: u32,
        /// Pages in a fast registration.
        max_fast_reg_page_list_len: u32,
        /// Entries in a P_Key table.
        max_pkeys: u16,
        /// The code for the longest delay before an acknowledgement.
        local_ca_ack_delay: u8,
        /// The valid bits of a completion's time stamp.
        timestamp_mask: u64,
        /// The rate of the time stamp clock, in kHz.
        hca_core_clock: u64,
        /// Completion queue moderation.
        cq_caps: Moderation,
        /// What raw packet queue pairs can do.
        raw_packet_caps: RawPacketCaps,
    }
}

mirror! {
    /// A port's attributes. Codes are those of the PortInfo attribute.
    pub struct PortAttr => ib_port_attr {
        /// The logical state.
        state: u8,
        /// The physical state.
        phys_state: u8,
        /// The largest MTU.
        max_mtu: u8,
        /// The MTU in use.
        active_mtu: u8,
        /// Entries in the GID table.
        gid_tbl_len: u16,
        /// Entries in the P_Key table.
        pkey_tbl_len: u16,
        /// The capability mask.
        port_cap_flags: u32,
        /// Its extension.
        port_cap_flags2: u16,
        /// The longest message.
        max_msg_sz: u32,
        /// P_Key violations.
        bad_pkey_cntr: u16,
        /// Q_Key violations.
        qkey_viol_cntr: u16,
        /// The base LID.
        lid: u16,
        /// The number of path bits.
        lmc: u8,
        /// The subnet manager's LID.
        sm_lid: u16,
        /// The subnet manager's service level.
        sm_sl: u8,
        /// The virtual lanes that the port has.
        max_vl_num: u8,
        /// The subnet's time-out.
        subnet_timeout: u8,
        /// What the subnet manager did at initialisation.
        init_type_reply: u8,
        /// The link's width.
        active_width: u8,
        /// The speed of a lane.
        active_speed: Speed,
    }
}

/// The speed of a lane.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Speed(pub u8);

impl PortAttr {
    /// A port that is down and disabled. It has the least of all that sysfs must have a name for.
    pub fn disabled() -> Self {
        Self {
            state: bindings::IB_PORT_DOWN as u8,
            phys_state: bindings::IB_PORT_PHYS_STATE_DISABLED as u8,
            max_mtu: bindings::IB_MTU_256 as u8,
            active_mtu: bindings::IB_MTU_256 as u8,
            active_width: bindings::IB_WIDTH_1X as u8,
            active_speed: Speed::SDR,
            ..Default::default()
        }
    }
}

impl Speed {
    /// 2.5 Gb/s.
    pub const SDR: Self = Self(bindings::IB_SPEED_SDR as u8);
    /// 10 Gb/s.
    pub const QDR: Self = Self(bindings::IB_SPEED_QDR as u8);
    /// 10 Gb/s with 64b/66b encoding.
    pub const FDR10: Self = Self(bindings::IB_SPEED_FDR10 as u8);
    /// 14 Gb/s.
    pub const FDR: Self = Self(bindings::IB_SPEED_FDR as u8);
    /// 25 Gb/s.
    pub const EDR: Self = Self(bindings::IB_SPEED_EDR as u8);
    /// 50 Gb/s.
    pub const HDR: Self = Self(bindings::IB_SPEED_HDR as u8);
}

impl From<Speed> for u16 {
    fn from(speed: Speed) -> Self {
        speed.0.into()
    }
}

/// A change to a port's attributes.
pub struct PortChange {
    /// Capability bits to set.
    pub set_caps: u32,
    /// Capability bits to clear.
    pub clear_caps: u32,
    /// Clear the Q_Key violation counter.
    pub reset_qkey_counter: bool,
}
