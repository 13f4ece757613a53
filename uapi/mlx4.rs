// SPDX-License-Identifier: GPL-2.0

//! The ABI of libmlx4.

use rdma_bindings as c;

/// The provider's `enum rdma_driver_id`.
pub const DRIVER_ID: u32 = rdma_bindings::RDMA_DRIVER_MLX4;
/// The ABI version.
pub const VERSION: u32 = c::MLX4_IB_UVERBS_ABI_VERSION;
/// The ABI version of a device with 32-byte completion entries.
pub const VERSION_NO_DEV_CAPS: u32 = c::MLX4_IB_UVERBS_NO_DEV_CAPS_ABI_VERSION;
/// In [`ContextResp::dev_caps`]: `cqe_size` is valid.
pub const DEV_CAP_LARGE_CQE: u32 = c::MLX4_USER_DEV_CAP_LARGE_CQE;
/// In [`QueryDeviceResp::comp_mask`]: `hca_core_clock_offset` is valid.
pub const RESP_CORE_CLOCK_OFFSET: u32 = c::MLX4_IB_QUERY_DEV_RESP_MASK_CORE_CLOCK_OFFSET;

/// The mmap page offset of the doorbell page.
pub const MMAP_UAR: usize = 0;
/// The mmap page offset of the BlueFlame page.
pub const MMAP_BLUEFLAME: usize = 1;
/// The mmap page offset of the clock's page.
pub const MMAP_CLOCK: usize = 3;

crate::abi! {
    /// The reply to opening the device, in [`VERSION_NO_DEV_CAPS`].
    pub struct ContextRespV3 = mlx4_ib_alloc_ucontext_resp_v3 {
        /// The size of the QP table, a power of two.
        qp_tab_size: u32,
        /// The size of a BlueFlame register; 0 if there are none.
        bf_reg_size: u16,
        /// BlueFlame registers in a page.
        bf_regs_per_page: u16,
    }

    /// The reply to opening the device.
    pub struct ContextResp = mlx4_ib_alloc_ucontext_resp {
        /// Capability bits.
        dev_caps: u32,
        /// The size of the QP table, a power of two.
        qp_tab_size: u32,
        /// The size of a BlueFlame register; 0 if there are none.
        bf_reg_size: u16,
        /// BlueFlame registers in a page.
        bf_regs_per_page: u16,
        /// The size of a completion entry.
        cqe_size: u32,
    }

    /// The driver's part of the extended query_device. The kernel keeps it out of its headers.
    pub struct QueryDevice {
        /// Zero.
        comp_mask: u32,
        /// Zero.
        reserved: u32,
    }

    /// Receive side scaling, an Ethernet feature.
    pub struct RssCaps = mlx4_ib_rss_caps {
        /// The fields that can be hashed.
        rx_hash_fields_mask: u64,
        /// The hash functions.
        rx_hash_function: u8,
        /// Zero.
        reserved: [u8; 7],
    }

    /// TCP segmentation, an Ethernet feature.
    pub struct TsoCaps = mlx4_ib_tso_caps {
        /// The largest payload.
        max_tso: u32,
        /// The QP types that can do it.
        supported_qpts: u32,
    }

    /// The driver's part of the reply to the extended query_device.
    pub struct QueryDeviceResp = mlx4_uverbs_ex_query_device_resp {
        /// Which optional fields are valid.
        comp_mask: u32,
        /// How many bytes are filled.
        response_length: u32,
        /// Where the clock lies in its page.
        hca_core_clock_offset: u64,
        /// The most bytes that can be received into a work request itself.
        max_inl_recv_sz: u32,
        /// Zero.
        reserved: u32,
        /// Receive side scaling.
        rss_caps: RssCaps,
        /// TCP segmentation.
        tso_caps: TsoCaps,
    }

    /// Creates a completion queue.
    pub struct CreateCq = mlx4_ib_create_cq {
        /// The ring.
        buf_addr: u64,
        /// The doorbell records.
        db_addr: u64,
    }

    /// Resizes a completion queue.
    pub struct ResizeCq = mlx4_ib_resize_cq {
        /// The new ring.
        buf_addr: u64,
    }

    /// Creates a shared receive queue.
    pub struct CreateSrq = mlx4_ib_create_srq {
        /// The queue.
        buf_addr: u64,
        /// The doorbell record.
        db_addr: u64,
    }

    /// Creates a queue pair.
    pub struct CreateQp = mlx4_ib_create_qp {
        /// Both queues.
        buf_addr: u64,
        /// The receive queue's doorbell record.
        db_addr: u64,
        /// Log2 of the send queue's entries.
        log_sq_bb_count: u8,
        /// Log2 of a send queue entry's size.
        log_sq_stride: u8,
        /// The card must not read ahead in the send queue.
        sq_no_prefetch: u8,
        /// Ignored.
        reserved: u8,
        /// How many bytes may be received into a work request itself.
        inl_recv_sz: u32,
    }
}
