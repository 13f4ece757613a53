// SPDX-License-Identifier: GPL-2.0

//! What a process has on a ConnectX: its UAR, its pages of doorbell records, and its queues' memory.

use crate::{
    hw::mlx4::{Mlx4, QueueMemory},
    ib::{
        pinned::UserPages,
        record_pages::RecordPages,
        verbs::{User, UserQueue},
    },
    icm::{IcmFamily, Number},
    prelude::*,
};
use rdma::mr::Access;

pub(crate) struct Context {
    pub(super) records: Arc<RecordPages>,
    pub(super) uar: Number,
}

/// Pins the `size` bytes of a process's queue, which starts on a page boundary.
pub(super) fn pin_ring(
    hw: &Mlx4,
    user: &User<'_, Mlx4>,
    (address, size): (u64, u64),
    access: Access,
) -> Result<UserPages> {
    UserPages::new(hw.hca(), user.memory.pin(address, size, access)?, 0)
}

/// Pins a process's queue, and its doorbell record if it has one. Each is an address and a size.
pub(super) fn pin_queue(
    hw: &Mlx4,
    user: &User<'_, Mlx4>,
    ring: (u64, u64),
    access: Access,
    record: Option<(u64, usize)>,
) -> Result<(QueueMemory, UserQueue<Mlx4>)> {
    let ring = pin_ring(hw, user, ring, access)?;
    let (card, records) = (hw.hca().card(), &user.context.records);
    let pin = |(address, size)| records.pin(card, user.memory, address, size);
    let (_records, dma_address) = record.map(pin).transpose()?.unzip();
    let memory = QueueMemory::new(&ring.mtt, dma_address.unwrap_or(0), &user.context.uar)?;
    Ok((memory, UserQueue { ring, _records }))
}
