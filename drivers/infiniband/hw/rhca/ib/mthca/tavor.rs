// SPDX-License-Identifier: GPL-2.0

//! What the verbs must know of the Tavor mode: its rates, and its one error CQE for many WQEs.

use super::VerbsMode;
use crate::{
    hw::mthca::{Mthca, QpRecords, Tavor, LINK_SHIFT},
    ib::verbs::User,
    icm::Hca,
    prelude::*,
    queue::{Entry, QpLayout},
};
use prm::{
    infinihost::{ErrorCqe, Link, QpContext, CQE_RECEIVE_ERROR, CQE_SEND_ERROR},
    mad::NodeInfo,
    wqe::Syndrome,
};

/// Each rate's code, and its multiple of 2.5 Gb/s.
const RATES: [(u8, u32); 3] = [(1, 1), (3, 2), (2, 4)];

/// An error `cqe` stands for the rest of its chain too, as far as it has doorbells left. If `link`
/// leads to such a WQE, this makes the CQE that WQE's flush, and returns true.
fn flush_linked(cqe: &mut Entry, link: Link) -> bool {
    let error = ErrorCqe::decode(cqe);
    let is_error = matches!(error.opcode, CQE_SEND_ERROR | CQE_RECEIVE_ERROR);
    let doorbells_left = error.doorbell_count.checked_sub(link.doorbell.into());
    let Some(doorbell_count) = doorbells_left.filter(|_| is_error && link.size != 0) else {
        return false;
    };
    let flush = ErrorCqe {
        syndrome: Syndrome::FLUSHED,
        doorbell_count,
        wqe: (link.address << LINK_SHIFT) | u32::from(link.size),
        ..error
    };
    flush.encode_into(cqe);
    true
}

impl VerbsMode for Tavor {
    const HAS_CHECKSUM_OFFLOAD: bool = false;
    const ROUNDS_USER_QUEUES: bool = false;

    type RecordPages = ();

    fn new_record_pages() -> Result {
        Ok(())
    }

    fn user_record(_: &Hca, _: &User<'_, Mthca<Self>>, _address: u64, _index: u32) -> Result {
        Ok(())
    }

    fn revision(hca: &Hca, _: &NodeInfo) -> u32 {
        hca.adapter.revision
    }

    fn rate_code(wanted: u32, _full: u32) -> u8 {
        let rate = RATES.iter().find(|rate| rate.1 == wanted);
        rate.map_or(0, |rate| rate.0)
    }

    fn rate_multiple(code: u8, full: u32, _offered: u16) -> u32 {
        let rate = RATES.iter().find(|rate| rate.0 == code);
        rate.map_or(full, |rate| rate.1)
    }

    fn own_qp_context(_: &QpLayout, _: QpRecords<()>, sched_queue: u8) -> QpContext {
        QpContext {
            tavor_sched_queue: sched_queue,
            ..Default::default()
        }
    }

    fn flush_next_wqe(cqe: &mut Entry, queue: &Buffer, offset: usize) -> Result<bool> {
        let mut link = [0; Link::SIZE];
        queue.read(offset, &mut link)?;
        Ok(flush_linked(cqe, Link::decode(&link)))
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_flush)]
mod tests {
    use super::*;
    use crate::ib::verbs::cq::CqVerbs;

    fn failed_send(doorbell_count: u16) -> Entry {
        let (syndrome, opcode) = (Syndrome::RETRY_EXCEEDED, CQE_SEND_ERROR);
        ErrorCqe {
            qpn: 7,
            syndrome,
            doorbell_count,
            wqe: 0x40,
            opcode,
            ..Default::default()
        }
        .encode()
    }

    fn link(address: u32, doorbell: bool, size: u8) -> Link {
        Link {
            address,
            doorbell,
            size,
            ..Default::default()
        }
    }

    #[test]
    fn tavor_flushes_the_doorbells_that_a_cqe_covers() {
        let mut cqe = failed_send(1);
        for (address, doorbell) in [(2, false), (3, true), (4, false)] {
            assert!(flush_linked(&mut cqe, link(address, doorbell, 2)));
            let polled = Mthca::<Tavor>::parse_cqe(&cqe);
            assert_eq!(
                (polled.qpn, polled.is_send, polled.wqe >> 6),
                (7, true, address)
            );
            assert!(polled.error == Some((Syndrome::FLUSHED, 0)));
        }
        assert!(!flush_linked(&mut cqe, link(5, true, 2)));
    }

    #[test]
    fn nothing_follows_the_end_of_a_chain() {
        assert!(!flush_linked(&mut failed_send(1), link(2, false, 0)));
    }
}
