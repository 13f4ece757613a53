// SPDX-License-Identifier: GPL-2.0

//! The ABI of libmlx5, as far as it takes to open a device and query it.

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
        tso_caps: [u32; 2],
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
