// SPDX-License-Identifier: GPL-2.0

//! The kernel's data path: posting to its QPs and SRQs, and polling its CQs.

mod poll;
mod post;
pub(super) mod segments;
mod srq;
mod work;

pub(super) use poll::{Attachments, Poller};
pub(super) use post::Device;
pub(super) use segments::{put_atomic, put_gather_list, put_operation, Action};
pub(super) use srq::{srq_layout, SharedQueue};
pub(super) use work::WorkQueues;

use super::completion::PolledCqe;
use crate::{
    hw::Family,
    prelude::*,
    queue::{ring::Place, ArmRequest, Doorbells, RecvQueue, RingFormat, SendQueue},
};
use rdma::cq::{Completion, Entry};

/// A CQE of the family `F`.
pub(super) type Cqe<F> = <<F as DataPath>::Cqes as RingFormat>::Entry;

/// A family's kernel queues.
pub(crate) trait DataPath: Family {
    type Cqes: RingFormat;
    /// The doorbell records of a CQ.
    type CqRecords: Send + Sync;
    type Sq: SendQueue;
    type Rq: RecvQueue;
    type SrqQueue: RecvQueue;
    /// What the family keeps under a send queue's lock.
    type SendState: Default + Send + Unpin;

    fn parse_cqe(cqe: &Cqe<Self>) -> PolledCqe;

    /// What the CQE of a successful send says. Its WQE in `queues` has not been retired yet.
    fn sent(cqe: &Cqe<Self>, queues: &WorkQueues<Self>) -> Completion;

    /// The same for a receive.
    fn received(cqe: &Cqe<Self>) -> Completion;

    /// Adds to the `entry` of a receive what only some QPs have. It can read the CQE again from its `place`.
    fn amend_receive(place: &Place<'_, Self::Cqes>, queues: &WorkQueues<Self>, entry: Entry<'_>);

    /// If an error `cqe` stands for the next WQE too, makes it that one's and returns true. Its own
    /// WQE lies at `offset` in `queue`.
    fn flush_next_wqe(_cqe: &mut Cqe<Self>, _queue: &Buffer, _offset: usize) -> Result<bool> {
        Ok(false)
    }

    /// Tells the card that `freed` more CQEs have been read, up to `consumer`.
    fn update_cq(&self, cqn: u32, records: &Self::CqRecords, consumer: u32, freed: u32) -> Result;

    /// Returns false if the card has been stopped.
    fn arm_cq(&self, cqn: u32, records: &Self::CqRecords, request: ArmRequest) -> Result<bool>;

    fn doorbells(&self) -> &Doorbells;
}
