// SPDX-License-Identifier: GPL-2.0

//! What an mlx5 card asks of the host.

use super::{power, require, Checked};
use crate::{mlx5, Layout};

/// The command queue, which fits in a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueShape {
    /// The number of entries: a power of two, up to 32.
    pub entries: u32,
    /// The bytes from one to the next.
    pub stride: usize,
}

impl QueueShape {
    /// Checks the start of the initialisation segment.
    pub fn new(revision: &mlx5::Revision, raw: &mlx5::QueueAddress) -> Checked<Self> {
        require!(revision.interface, |interface| interface
            == u64::from(mlx5::INTERFACE_REVISION))?;
        let entries = power!(raw.log_entries, 0..=u64::from(mlx5::LOG_MAX_ENTRIES))?;
        let strides =
            u64::from(mlx5::Entry::SIZE.ilog2())..=u64::from(mlx5::PAGE_SHIFT - entries.ilog2());
        let stride = power!(raw.log_stride, strides)? as usize;
        Ok(Self { entries, stride })
    }
}

/// The number in QUERY_PAGES's reply. While it starts, firmware has none to spare.
pub fn wanted_pages(raw: &mlx5::Pages) -> Checked<usize> {
    Ok(
        require!(raw.count, |count| crate::pages::area_size(count, 1)
            .is_some())? as usize,
    )
}

/// How many objects of each kind an mlx5 card has, and how large they can be. Where the card offers
/// more than a context or a verb can express, the rest is left unused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mlx5Limits {
    /// QPs.
    pub qps: u32,
    /// The blocks in a send queue, and the WQEs in a receive queue.
    pub queue_size: u32,
    /// The bytes in a send WQE.
    pub send_wqe_size: u32,
    /// The bytes in a receive WQE.
    pub receive_wqe_size: u32,
    /// The reads and atomics that a QP has outstanding.
    pub max_requester: u32,
    /// The reads and atomics that a QP serves at once.
    pub max_responder: u32,
    /// CQs.
    pub cqs: u32,
    /// The completions that a CQ holds.
    pub max_cqes: u32,
    /// SRQs.
    pub srqs: u32,
    /// The WQEs in an SRQ, of which one stays free.
    pub srq_size: u32,
    /// EQs.
    pub eqs: u32,
    /// Log2 of the entries in an EQ.
    pub log_max_eq_size: u8,
    /// Memory keys.
    pub mkeys: u32,
    /// The pages in a fast registration.
    pub fast_pages: u32,
    /// The size of the smallest page.
    pub min_page_size: u32,
    /// PDs.
    pub pds: u32,
    /// Multicast groups.
    pub groups: u32,
    /// The size of a BlueFlame register, or 0.
    pub blueflame_size: u32,
    /// The entries in an InfiniBand port's GID table.
    pub gids: u16,
    /// The entries in its P_Key table.
    pub pkeys: u16,
}

impl Mlx5Limits {
    /// Checks the general capabilities.
    pub fn new(raw: &mlx5::GeneralCaps) -> Checked<Self> {
        /// An object's number has 24 bits.
        const NUMBER: u8 = 24;
        /// A context has four bits for log2 of a work queue's size.
        const QUEUE: u8 = 15;
        /// A verb has a byte for a number of reads and atomics.
        const DEPTH: u8 = 7;
        let power = |log: u8, most: u8| 1u32 << log.min(most);

        require!(raw.port_type, |kind| kind
            <= u64::from(mlx5::PORT_TYPE_ETHERNET))?;
        // An EQ must hold the completions of all commands, and what comes before it is next updated.
        let log_max_eq_size = require!(raw.log_max_eq_size, |log| log >= 8)?.min(NUMBER);
        Ok(Self {
            qps: power(raw.log_max_qps, NUMBER),
            queue_size: power(raw.log_max_qp_size, QUEUE),
            // A WQE's size has six bits, which count 16 bytes.
            send_wqe_size: raw.max_send_wqe_size.min(1024).into(),
            // A context has three bits for log2 of that.
            receive_wqe_size: raw.max_receive_wqe_size.min(2048).into(),
            // As `mlx5_ib` reads them. The card's names are from the view of the other end.
            max_requester: power(raw.log_max_responder_per_qp, DEPTH),
            max_responder: power(raw.log_max_requester_per_qp, DEPTH),
            cqs: power(raw.log_max_cqs, NUMBER),
            max_cqes: power(raw.log_max_cq_size, NUMBER) - 1,
            srqs: power(raw.log_max_srqs, NUMBER),
            srq_size: power(raw.log_max_srq_size, QUEUE),
            eqs: match raw.max_eqs {
                0 => power(raw.log_max_eqs, NUMBER),
                count => count.into(),
            },
            log_max_eq_size,
            mkeys: power(raw.log_max_mkeys, NUMBER),
            // Their list lies in one page.
            fast_pages: power(raw.log_max_klm_list_size, 9),
            min_page_size: power(raw.log_min_page_size, 31),
            pds: power(raw.log_max_pds, NUMBER),
            groups: power(raw.log_max_groups, NUMBER),
            blueflame_size: match raw.log_blueflame_size {
                log @ 4..=9 => 1 << log,
                _ => 0,
            },
            // A path has a byte for the index of a GID.
            gids: mlx5::MIN_GIDS << raw.gid_table_size.min(5),
            pkeys: mlx5::MIN_PKEYS << raw.pkey_table_size.min(5),
        })
    }
}
