// SPDX-License-Identifier: GPL-2.0

//! A completion queue (CQ) that the card has. It delivers to whoever owns it.

use super::{
    commands::{lend, Hw2Sw, CQ},
    IcmFamily, Number,
};
use crate::{
    cmd::Loan,
    prelude::*,
    queue::{ArmRequest, CqOwner, ListedCq, Owners},
};

use prm::regs::{CqCommand, CqDoorbell};

/// What a new CQ must be.
#[derive(Clone, Copy)]
pub(crate) struct CqRequest {
    /// Log2 of the number of its CQEs.
    pub(crate) log_size: u8,
    pub(crate) vector: usize,
    pub(crate) timestamps: bool,
}

/// The EQs to which a CQ's events go.
#[derive(Clone, Copy)]
pub(crate) struct CqEqs {
    pub(crate) completions: u8,
    pub(crate) errors: u8,
}

/// The part of a family that runs CQs.
pub(crate) trait CqOps: IcmFamily {
    /// What a CQ's context says of its ring, its doorbell records and its UAR.
    type CqMemory: Copy + Send + Sync + Unpin;
    /// The doorbell records of a kernel CQ.
    type CqRecords: Send + Sync;

    /// The size of a slot in a CQ.
    fn cqe_stride(&self) -> usize;

    /// Readies the `ring` of a kernel CQ for the card.
    fn map_cq(
        &self,
        cqn: u32,
        ring: &Arc<Buffer>,
    ) -> Result<(Self::CqMemory, Self::Mapping, Self::CqRecords)>;

    /// The context of a new CQ.
    fn cq_context(
        &self,
        cqn: u32,
        request: CqRequest,
        eqs: CqEqs,
        memory: &Self::CqMemory,
    ) -> Result<impl Layout>;

    /// Moves a CQ to the ring that `memory` now has.
    fn resize_cq(&self, cqn: u32, log_size: u8, memory: &Self::CqMemory) -> Result;

    /// Delays a CQ's event until it has `count` CQEs, or for `period` microseconds.
    fn moderate_cq(&self, _cqn: u32, _count: u16, _period: u16) -> Result {
        Err(EOPNOTSUPP)
    }

    /// Tells the card that `freed` more CQEs of a kernel CQ have been read, up to `consumer`.
    fn update_cq(&self, cqn: u32, records: &Self::CqRecords, consumer: u32, freed: u32) -> Result;

    /// Returns false if the card has been stopped.
    fn arm_cq(&self, cqn: u32, records: &Self::CqRecords, request: ArmRequest) -> Result<bool>;
}

/// The doorbell that arms a CQ, on a card that has doorbell records.
#[inline(always)]
pub(crate) fn arm_doorbell(cqn: u32, request: ArmRequest) -> CqDoorbell {
    let command = match request.solicited_only {
        true => CqCommand::ARM_SOLICITED,
        false => CqCommand::ARM,
    };
    CqDoorbell {
        sequence: request.sequence,
        command: command.0,
        cqn,
        param: request.consumer,
    }
}

/// `B` holds the CQ's memory, which is dropped only when the card has given the CQ back.
pub(crate) struct Cq<B> {
    // In teardown order.
    _loan: Loan<Hw2Sw>,
    _listed: ListedCq,
    pub(crate) backing: B,
    number: Number,
}

impl<B> Cq<B> {
    /// Makes a CQ in the memory that `back` gives for its CQN.
    pub(crate) fn new<F: CqOps>(
        hw: &F,
        owners: &Owners,
        request: CqRequest,
        owner: Arc<dyn CqOwner>,
        back: impl FnOnce(u32) -> Result<(F::CqMemory, B)>,
    ) -> Result<Self> {
        let vector = owners.vectors.get(request.vector).ok_or(EINVAL)?;
        let eqs = CqEqs {
            completions: vector.eqn,
            errors: owners.async_eqn,
        };
        let number = hw.hca().pools.cqs.alloc()?;
        let cqn = number.value;
        let (memory, backing) = back(cqn)?;
        let listed = owners.list_cq(cqn, vector, owner)?;
        let context = hw.cq_context(cqn, request, eqs, &memory)?;
        Ok(Self {
            _loan: lend(hw, CQ, cqn, context)?,
            _listed: listed,
            backing,
            number,
        })
    }

    pub(crate) fn cqn(&self) -> u32 {
        self.number.value
    }
}
