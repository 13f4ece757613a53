// SPDX-License-Identifier: GPL-2.0

//! The library that InfiniHost and ConnectX share. Both take commands through the HCR, leave the
//! numbering of objects to the driver, and keep their contexts in tables that it places: in ICM,
//! which is host memory, or on Tavor in attached memory.
//!
//! Each kind of object has a module here, with a trait for the part that a family supplies.

pub(crate) mod area;
mod chunks;
pub(crate) mod commands;
pub(crate) mod cq;
pub(crate) mod debugfs;
pub(crate) mod eq;
pub(crate) mod hca;
pub(crate) mod hcr;
pub(crate) mod interrupts;
pub(crate) mod mcg;
pub(crate) mod mpt;
pub(crate) mod mtt;
pub(crate) mod pool;
pub(crate) mod port;
pub(crate) mod qp;
pub(crate) mod srq;
mod table;

pub(crate) use area::{map_at, Area};
pub(crate) use cq::{arm_doorbell, CqEqs, CqOps, CqRequest};
pub(crate) use eq::{event_bit, lower_intx, EqOps};
pub(crate) use hca::{query_fw, watch_health, Described, Hca, Pools};
pub(crate) use hcr::Hcr;
pub(crate) use interrupts::Interrupts;
pub(crate) use mcg::{max_members, Groups, MgmOps};
pub(crate) use mpt::{Mpt, MptOps, Region, Rights};
pub(crate) use mtt::{Mtt, MttWriter, MTT_ENTRY_SIZE};
pub(crate) use pool::{Number, Pool, Residence};
pub(crate) use port::{query_attribute, PortOps};
pub(crate) use qp::{KernelQp, QpNumber, QpOps, RESET_FROM_ANY_STATE, SPECIAL_QPS_OF_A_KIND};
pub(crate) use srq::{SrqOps, SrqRequest};

use crate::{
    prelude::*,
    queue::{Entry, RingFormat},
};
use core::fmt;

/// A family that is built on this library.
pub(crate) trait IcmFamily: Send + Sync + Sized + 'static {
    /// Whether HW2SW_EQ, HW2SW_CQ and HW2SW_SRQ have the card write the context. Nothing reads that.
    const READS_CONTEXTS_BACK: bool;

    /// What the owner bit of its EQEs and CQEs means.
    type OwnerBit: RingFormat<Entry = Entry>;
    /// Lets the card reach the memory of a kernel queue, for as long as it lives.
    type Mapping: Send + Sync;

    fn hca(&self) -> &Hca;

    /// Shows what the card can do beyond its `Limits`, for debugfs.
    fn show_features(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ok(())
    }

    /// Maps the `memory` of a kernel queue that belongs to `pd`.
    fn map_queue(&self, pd: &Arc<Number>, memory: &Arc<Buffer>) -> Result<Self::Mapping>;
}
