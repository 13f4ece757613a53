// SPDX-License-Identifier: GPL-2.0

//! What the verbs must know of the mem-free mode: its rates, and a process's doorbell records.

use super::VerbsMode;
use crate::{
    cmd::Loan,
    hw::mthca::{
        memfree::records::{map_page, RECORDS_PER_UAR},
        MemFree, Mthca, QpRecords, TWO_RATES,
    },
    ib::{pinned::Pinned, verbs::User},
    icm::{commands::UnmapIcm, Hca},
    prelude::*,
    queue::{Entry, QpLayout, RECORDS_PER_PAGE, RECORD_PAGE_SIZE},
};
use kernel::rbtree::{RBTree, RBTreeNodeReservation};
use prm::{infinihost::QpContext, mad::NodeInfo};

/// The code of the lowest rate, an eighth of the port's.
const LOWEST_RATE: u8 = 2;
/// Each rate's code, and how often it halves the port's rate.
const RATES: [(u8, u32); 3] = [(3, 1), (1, 2), (LOWEST_RATE, 3)];

/// A page of a process's doorbell records. It stays until the device is closed, as in libmthca.
pub(crate) struct RecordPage {
    // In teardown order.
    _loan: Loan<UnmapIcm>,
    _pinned: Pinned,
    /// Where it lies in the process.
    address: u64,
}

impl VerbsMode for MemFree {
    const HAS_CHECKSUM_OFFLOAD: bool = true;
    const ROUNDS_USER_QUEUES: bool = true;

    /// By their place among the pages of the process's UAR.
    type RecordPages = Pin<KBox<Mutex<RBTree<u32, RecordPage>>>>;

    fn new_record_pages() -> Result<Self::RecordPages> {
        KBox::pin_init(new_mutex!(RBTree::new()), GFP_KERNEL)
    }

    fn user_record(
        hca: &Hca,
        user: &User<'_, Mthca<Self>>,
        address: u64,
        index: u32,
    ) -> Result<u32> {
        if index >= RECORDS_PER_UAR || address % u64::from(RECORD_PAGE_SIZE) != 0 {
            return Err(EINVAL);
        }
        let (nth, mut pages) = (index / RECORDS_PER_PAGE, user.context.record_pages.lock());
        if let Some(page) = pages.get(&nth) {
            return (page.address == address).then_some(index).ok_or(EINVAL);
        }
        let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
        let (_pinned, dma_address) = Pinned::record_page(hca.card(), user.memory, address)?;
        let _loan = map_page(hca, &user.context.uar, nth, dma_address)?;
        let page = RecordPage {
            _loan,
            _pinned,
            address,
        };
        pages.insert(node.into_node(nth, page));
        Ok(index)
    }

    fn revision(_: &Hca, node: &NodeInfo) -> u32 {
        node.revision
    }

    fn rate_code(wanted: u32, full: u32) -> u8 {
        let slow_enough = RATES.iter().find(|rate| full <= wanted << rate.1);
        slow_enough.map_or(LOWEST_RATE, |rate| rate.0)
    }

    fn rate_multiple(code: u8, full: u32, offered: u16) -> u32 {
        match RATES.iter().find(|rate| rate.0 == code) {
            // Firmware with two rate codes knows only the full rate and 2.5 Gb/s.
            _ if offered == TWO_RATES && code != 0 => 1,
            rate => full >> rate.map_or(0, |rate| rate.1),
        }
    }

    fn own_qp_context(layout: &QpLayout, records: QpRecords<u32>, sched_queue: u8) -> QpContext {
        QpContext {
            log_sq_size: layout.send.log_count(),
            log_sq_stride: layout.send.log_stride(),
            log_rq_size: layout.recv.log_count(),
            log_rq_stride: layout.recv.log_stride(),
            send_wqe_base: layout.send.offset,
            send_record: records.send,
            receive_record: records.recv,
            memfree_sched_queue: sched_queue,
            ..Default::default()
        }
    }

    /// Each WQE gets a CQE of its own.
    fn flush_next_wqe(_: &mut Entry, _: &Buffer, _offset: usize) -> Result<bool> {
        Ok(false)
    }
}
