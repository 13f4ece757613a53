// SPDX-License-Identifier: GPL-2.0

//! The driver data with which a provider offers a queue's memory, in each dialect.

use verbs::abi::*;
use verbs::uverbs::{Dialect, Plain};

/// The size of an mlx5 CQE.
const CQE_SIZE: u16 = 64;

/// All that any dialect says of a queue. InfiniHost's memory is a region, and the others' an address.
#[derive(Clone, Copy)]
pub struct Offer {
    pub pdn: u32,
    pub lkey: u32,
    pub buffer: u64,
    /// The doorbell record, or for InfiniHost its page.
    pub doorbell: u64,
    pub doorbell_index: u32,
    /// Log2 of the blocks in a send queue.
    pub log_blocks: u8,
    /// Log2 of the size of ConnectX's send blocks, and of mlx5's receive WQEs.
    pub log_stride: u8,
}

impl Offer {
    pub fn cq(&self, dialect: Dialect) -> Vec<u8> {
        let (buf_addr, db_addr) = (self.buffer, self.doorbell);
        match dialect {
            Dialect::Tavor | Dialect::MemFree => mthca_create_cq {
                lkey: self.lkey,
                pdn: self.pdn,
                arm_db_page: db_addr,
                set_db_page: db_addr,
                arm_db_index: self.doorbell_index,
                set_db_index: self.doorbell_index ^ 1,
            }
            .bytes()
            .into(),
            Dialect::Mlx4 => mlx4_ib_create_cq { buf_addr, db_addr }.bytes().into(),
            Dialect::Mlx5 => mlx5_ib_create_cq {
                buf_addr,
                db_addr,
                cqe_size: CQE_SIZE.into(),
                ..Default::default()
            }
            .bytes()
            .into(),
        }
    }

    pub fn resized_cq(&self, dialect: Dialect) -> Vec<u8> {
        let (lkey, buf_addr) = (self.lkey, self.buffer);
        match dialect {
            Dialect::Tavor | Dialect::MemFree => {
                mthca_resize_cq { lkey, reserved: 0 }.bytes().into()
            }
            Dialect::Mlx4 => buf_addr.bytes().into(),
            Dialect::Mlx5 => mlx5_ib_resize_cq {
                buf_addr,
                cqe_size: CQE_SIZE,
                ..Default::default()
            }
            .bytes()
            .into(),
        }
    }

    /// For a QP that has room for so many `receives`.
    pub fn qp(&self, dialect: Dialect, receives: u32) -> Vec<u8> {
        let (buf_addr, db_addr) = (self.buffer, self.doorbell);
        match dialect {
            Dialect::Tavor | Dialect::MemFree => mthca_create_qp {
                lkey: self.lkey,
                reserved: 0,
                sq_db_page: db_addr,
                rq_db_page: db_addr,
                sq_db_index: self.doorbell_index,
                rq_db_index: self.doorbell_index ^ 1,
            }
            .bytes()
            .into(),
            Dialect::Mlx4 => mlx4_ib_create_qp {
                buf_addr,
                db_addr,
                log_sq_bb_count: self.log_blocks,
                log_sq_stride: self.log_stride,
                ..Default::default()
            }
            .bytes()
            .into(),
            Dialect::Mlx5 => mlx5_ib_create_qp {
                buf_addr,
                db_addr,
                sq_wqe_count: 1u32.checked_shl(self.log_blocks.into()).unwrap_or(u32::MAX),
                rq_wqe_count: receives,
                rq_wqe_shift: self.log_stride.into(),
                ..Default::default()
            }
            .bytes()
            .into(),
        }
    }

    pub fn srq(&self, dialect: Dialect) -> Vec<u8> {
        let (buf_addr, db_addr) = (self.buffer, self.doorbell);
        match dialect {
            Dialect::Tavor | Dialect::MemFree => mthca_create_srq {
                lkey: self.lkey,
                db_index: self.doorbell_index,
                db_page: db_addr,
            }
            .bytes()
            .into(),
            Dialect::Mlx4 => mlx4_ib_create_srq { buf_addr, db_addr }.bytes().into(),
            Dialect::Mlx5 => mlx5_ib_create_srq {
                buf_addr,
                db_addr,
                ..Default::default()
            }
            .bytes()
            .into(),
        }
    }
}

/// The driver data of a region.
pub fn region(dialect: Dialect) -> Vec<u8> {
    match dialect.is_infinihost() {
        true => mthca_reg_mr::default().bytes().into(),
        false => Vec::new(),
    }
}

/// The room for the driver's reply to a new QP. Only mlx5 has one.
pub fn qp_reply(dialect: Dialect) -> usize {
    8 * usize::from(dialect == Dialect::Mlx5)
}
