// SPDX-License-Identifier: GPL-2.0

//! Queues in host memory, as every family has them: rings that the card fills, work queues that it
//! reads, their doorbells, and the owners to whom their events go.

pub(crate) mod cq;
pub(crate) mod doorbell;
pub(crate) mod owners;
pub(crate) mod recv;
pub(crate) mod ring;
pub(crate) mod send;
pub(crate) mod wq;
