// SPDX-License-Identifier: GPL-2.0

//! The ABI of libmthca.

/// The provider's `enum rdma_driver_id`.
pub const DRIVER_ID: u32 = rdma_bindings::RDMA_DRIVER_MTHCA;
/// The ABI version.
pub const VERSION: u32 = rdma_bindings::MTHCA_UVERBS_ABI_VERSION;
/// A write to the region must not overtake the card's earlier writes. The DMA API gives that order
/// unless it is asked not to.
pub const MR_DMASYNC: u32 = rdma_bindings::MTHCA_MR_DMASYNC;

crate::abi! {
    /// The reply to opening the device.
    pub struct ContextResp = mthca_alloc_ucontext_resp {
        /// The size of the QP table, a power of two.
        qp_tab_size: u32,
        /// The bytes of doorbell records that a context has; 0 on Tavor.
        uarc_size: u32,
    }

    /// Registers memory.
    pub struct RegMr = mthca_reg_mr {
        /// [`MR_DMASYNC`], or 0.
        mr_attrs: u32,
        /// Anything: the provider does not initialise it.
        reserved: u32,
    }

    /// Creates a completion queue.
    pub struct CreateCq = mthca_create_cq {
        /// The region that holds the ring.
        lkey: u32,
        /// That region's protection domain.
        pdn: u32,
        /// The page of the arm record.
        arm_db_page: u64,
        /// The page of the consumer index record.
        set_db_page: u64,
        /// The index of the arm record.
        arm_db_index: u32,
        /// The index of the consumer index record.
        set_db_index: u32,
    }

    /// Resizes a completion queue.
    pub struct ResizeCq = mthca_resize_cq {
        /// The region that holds the new ring.
        lkey: u32,
        /// Anything: the provider does not initialise it.
        reserved: u32,
    }

    /// Creates a shared receive queue.
    pub struct CreateSrq = mthca_create_srq {
        /// The region that holds the queue.
        lkey: u32,
        /// The index of the doorbell record.
        db_index: u32,
        /// The page of the doorbell record.
        db_page: u64,
    }

    /// Creates a queue pair.
    pub struct CreateQp = mthca_create_qp {
        /// The region that holds both queues.
        lkey: u32,
        /// Ignored.
        reserved: u32,
        /// The page of the send queue's record.
        sq_db_page: u64,
        /// The page of the receive queue's record.
        rq_db_page: u64,
        /// The index of the send queue's record.
        sq_db_index: u32,
        /// The index of the receive queue's record.
        rq_db_index: u32,
    }
}
