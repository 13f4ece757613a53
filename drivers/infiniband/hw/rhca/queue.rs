// SPDX-License-Identifier: GPL-2.0

//! Queues in host memory, as every family has them: rings that the card fills, work queues that it
//! reads, their doorbells, and the owners to whom their events go.

mod counted;
pub(crate) mod cq;
pub(crate) mod doorbell;
pub(crate) mod owners;
pub(crate) mod recv;
pub(crate) mod ring;
pub(crate) mod send;
pub(crate) mod wq;

pub(crate) use counted::{CountedRq, CountedSrq};
pub(crate) use cq::{ArmRequest, CqReader};
pub(crate) use doorbell::{Doorbells, RecordPool, RECORDS_PER_PAGE, RECORD_PAGE_SIZE, RECORD_SIZE};
pub(crate) use owners::{
    CompletionVector, CqOwner, ListedCq, Owners, PortChange, PortOwner, QueueOwner, QP_EVENTS,
};
pub(crate) use recv::{FreeList, RecvQueue, RecvWqes};
pub(crate) use ring::{Entry, OwnerFlag, PassParity, Ring, RingFormat};
pub(crate) use send::{
    flags_and_immediate, hand_over, Address, Line, SendQueue, SendSlot, WqeWriter, WriteOrder,
    CONTROL_SIZE, LINE,
};
pub(crate) use wq::{in_batches, Batch, Outstanding, QpLayout, WqLayout, WQE_UNIT};
