// SPDX-License-Identifier: GPL-2.0

//! The ABI of libmlx5, as far as it needs none of the driver's own ioctl methods.

use rdma_bindings as c;

/// The provider's `enum rdma_driver_id`.
pub const DRIVER_ID: u32 = rdma_bindings::RDMA_DRIVER_MLX5;
/// The version.
pub const VERSION: u32 = c::MLX5_IB_UVERBS_ABI_VERSION;
/// The shortest request for a context.
pub const MIN_CONTEXT_REQ: usize = size_of::<c::mlx5_ib_alloc_ucontext_req>();
/// [`ContextResp::comp_mask`]: the clock can be mapped.
pub const RESP_CORE_CLOCK_OFFSET: u32 = c::MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_CORE_CLOCK_OFFSET;
/// [`ContextResp::cmds_supp_uhw`]: query_device has a driver's reply.
pub const UHW_QUERY_DEVICE: u8 = c::MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE as u8;
/// The page offset of the clock. Its upper byte says what is mapped.
pub const MMAP_CLOCK: usize = (c::MLX5_IB_MMAP_CORE_CLOCK as usize) << 8;

/// The page offset of the page that converts the clock, which has a [`ClockInfo`].
pub const MMAP_CLOCK_INFO: usize = (c::MLX5_IB_MMAP_CLOCK_INFO as usize) << 8;
/// The page offset of the first UAR, mapped as the driver sees fit. The low byte counts the UARs.
pub const MMAP_UAR: usize = (c::MLX5_IB_MMAP_REGULAR_PAGE as usize) << 8;
/// The same, mapped write-combining.
pub const MMAP_UAR_COMBINING: usize = (c::MLX5_IB_MMAP_WC_PAGE as usize) << 8;
/// The same, mapped uncached.
pub const MMAP_UAR_UNCACHED: usize = (c::MLX5_IB_MMAP_NC_PAGE as usize) << 8;
/// The UARs that those offsets can name.
pub const MAX_UARS: usize = 1 << 8;

/// [`ContextReq::lib_caps`]: the library can use several UARs in one page.
pub const LIB_4K_UARS: u64 = c::MLX5_LIB_CAP_4K_UAR as u64;

/// [`ContextResp::clock_info_versions`]: there is a [`ClockInfo`].
pub const CLOCK_INFO_V1: u8 = 1 << c::MLX5_IB_CLOCK_INFO_V1;
/// [`ClockInfo::sign`]: the kernel is writing.
pub const CLOCK_INFO_UPDATING: u32 = c::MLX5_IB_CLOCK_INFO_KERNEL_UPDATING;
/// [`ContextResp::eth_min_inline`] for the card's mode 0. The other modes follow in order.
pub const INLINE_MODE_NONE: u8 = c::MLX5_USER_INLINE_MODE_NONE as u8;

/// [`CreateQpHead::flags`]: the WQEs are signed.
pub const QP_SIGNATURE: u32 = c::MLX5_QP_FLAG_SIGNATURE;
/// [`CreateQpHead::flags`]: the library can take small messages from a CQE.
pub const QP_SCATTER_CQE: u32 = c::MLX5_QP_FLAG_SCATTER_CQE;
/// [`CreateQpHead::flags`]: that holds for responses too, though not all sends are signalled.
pub const QP_ALLOW_SCATTER_CQE: u32 = c::MLX5_QP_FLAG_ALLOW_SCATTER_CQE;
/// [`CreateSrq::flags`]: the WQEs are signed.
pub const SRQ_SIGNATURE: u32 = c::MLX5_SRQ_FLAG_SIGNATURE;

/// A send may say where its headers are.
pub const SW_PARSING: u32 = c::MLX5_IB_SW_PARSING;
/// Checksums work with that.
pub const SW_PARSING_CSUM: u32 = c::MLX5_IB_SW_PARSING_CSUM;
/// Segmentation works with that.
pub const SW_PARSING_LSO: u32 = c::MLX5_IB_SW_PARSING_LSO;
/// The bit of raw packet queue pairs in a set of types.
pub const RAW_PACKET_QPS: u32 = 1 << c::IB_QPT_RAW_PACKET;

crate::abi! {
    /// The request for a context.
    pub struct ContextReq = mlx5_ib_alloc_ucontext_req_v2 {
        /// The BlueFlame registers that are wanted.
        total_num_bfregs: u32,
        /// Those of them that are not shared.
        num_low_latency_bfregs: u32,
        /// Asks for DEVX.
        flags: u32,
        /// Zero.
        comp_mask: u32,
        /// The newest format of completion that the library reads.
        max_cqe_version: u8,
        /// Zero.
        reserved0: u8,
        /// Zero.
        reserved1: u16,
        /// Zero.
        reserved2: u32,
        /// How the library can use doorbell pages.
        lib_caps: u64,
    }

    /// The reply.
    pub struct ContextResp < mlx5_ib_alloc_ucontext_resp {
        /// The number of queue pairs.
        qp_tab_size: u32,
        /// The size of a BlueFlame register.
        bf_reg_size: u32,
        /// The registers that the context has.
        tot_bfregs: u32,
        /// The host's.
        cache_line_size: u32,
        /// The largest send descriptor.
        max_sq_desc_sz: u16,
        /// The largest receive descriptor.
        max_rq_desc_sz: u16,
        /// The blocks in a send queue.
        max_send_wqebb: u32,
        /// The requests in a receive queue.
        max_recv_wr: u32,
        /// The requests in a shared one.
        max_srq_recv_wr: u32,
        /// The number of ports.
        num_ports: u16,
        /// What flows can do.
        flow_action_flags: u16,
        /// Which later members are there.
        comp_mask: u32,
        /// How far the reply goes.
        response_length: u32,
        /// The format of completions.
        cqe_version: u8,
        /// The commands that have driver data.
        cmds_supp_uhw: u8,
        /// The headers that a send must have inline.
        eth_min_inline: u8,
        /// The formats of the page that converts the clock.
        clock_info_versions: u8,
        /// Where the clock lies in its page.
        hca_core_clock_offset: u64,
        /// Log2 of the size of a UAR.
        log_uar_size: u32,
        /// The UARs in a page.
        num_uars_per_page: u32,
    }

    /// The page that turns the card's clock into the time of day.
    pub struct ClockInfo = ib_uverbs_clock_info {
        /// A sequence count, which has [`CLOCK_INFO_UPDATING`] while the rest changes.
        sign: u32,
        /// Zero.
        resv: u32,
        /// The time of day at `cycles`, in nanoseconds.
        nsec: u64,
        /// A reading of the clock.
        cycles: u64,
        /// The fraction of a nanosecond at `cycles`, shifted left by `shift`.
        frac: u64,
        /// The nanoseconds in a cycle, shifted left by `shift`.
        mult: u32,
        /// See `mult`.
        shift: u32,
        /// The bits of the clock that count.
        mask: u64,
        /// The jiffies between updates.
        overflow_period: u64,
    }

    /// The request for a completion queue.
    pub struct CreateCq < mlx5_ib_create_cq {
        /// The ring.
        buf_addr: u64,
        /// The doorbell record.
        db_addr: u64,
        /// The bytes from one entry to the next.
        cqe_size: u32,
        /// Asks for compressed entries.
        cqe_comp_en: u8,
        /// Their format.
        cqe_comp_res_format: u8,
        /// Further options.
        flags: u16,
    }

    /// The request to resize one.
    pub struct ResizeCq = mlx5_ib_resize_cq {
        /// The new ring.
        buf_addr: u64,
        /// The bytes from one entry to the next.
        cqe_size: u16,
        /// Zero.
        reserved0: u16,
        /// Zero.
        reserved1: u32,
    }

    /// The request for a shared receive queue.
    pub struct CreateSrq = mlx5_ib_create_srq {
        /// The ring.
        buf_addr: u64,
        /// The doorbell record.
        db_addr: u64,
        /// Options.
        flags: u32,
        /// Zero.
        reserved0: u32,
        /// What its completions carry, for XRC.
        uidx: u32,
        /// Zero.
        reserved1: u32,
    }

    /// The start of [`CreateQp`].
    pub struct CreateQpHead < mlx5_ib_create_qp {
        /// The receive queue, which the send queue follows.
        buf_addr: u64,
        /// The doorbell record.
        db_addr: u64,
        /// The blocks in the send queue.
        sq_wqe_count: u32,
        /// The WQEs in the receive queue.
        rq_wqe_count: u32,
        /// Log2 of their size.
        rq_wqe_shift: u32,
        /// Options.
        flags: u32,
        /// What its completions carry.
        uidx: u32,
        /// The register that an option in `flags` chooses.
        bfreg_index: u32,
    }

    /// The request for a queue pair. In C its last member is in a union.
    pub struct CreateQp {
        /// All but that member.
        head: CreateQpHead,
        /// The send queue of a raw packet queue pair.
        sq_buf_addr: u64,
    }

    /// The reply.
    pub struct CreateQpResp < mlx5_ib_create_qp_resp {
        /// Its BlueFlame register. This counts all four registers of each UAR.
        bfreg_index: u32,
    }

    /// The request for a memory window.
    pub struct AllocMw = mlx5_ib_alloc_mw {
        /// Zero.
        comp_mask: u32,
        /// The regions that it can be bound to at once.
        num_klms: u8,
        /// Zero.
        reserved1: u8,
        /// Zero.
        reserved2: u16,
    }

    /// Segmentation.
    pub struct TsoCaps = mlx5_ib_tso_caps {
        /// The longest payload.
        max_tso: u32,
        /// The types of queue pair that have it.
        supported_qpts: u32,
    }

    /// Software parsing.
    pub struct SwParsingCaps = mlx5_ib_sw_parsing_caps {
        /// What it can do.
        sw_parsing_offloads: u32,
        /// The types of queue pair that have it.
        supported_qpts: u32,
    }

    /// The reply to the extended query_device. The arrays stand for structures that stay zero.
    pub struct QueryDeviceResp < mlx5_ib_query_device_resp {
        /// Zero.
        comp_mask: u32,
        /// How far the reply goes.
        response_length: u32,
        /// Segmentation.
        tso_caps: TsoCaps,
        /// Receive hashing.
        rss_caps: [u64; 2],
        /// Compressed completions.
        cqe_comp_caps: [u32; 2],
        /// Rate limits.
        packet_pacing_caps: [u32; 4],
        /// Sends of several packets.
        mlx5_ib_support_multi_pkt_send_wqes: u32,
        /// Further features of queues.
        flags: u32,
        /// Software parsing.
        sw_parsing_caps: SwParsingCaps,
    }
}

const _: () = {
    use core::mem::offset_of;

    assert!(
        offset_of!(CreateQp, sq_buf_addr) == offset_of!(c::mlx5_ib_create_qp, __bindgen_anon_1)
    );
    assert!(offset_of!(c::mlx5_ib_alloc_pd_resp, pdn) == 0);
};
