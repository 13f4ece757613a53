// SPDX-License-Identifier: GPL-2.0

//! A shared receive queue (SRQ) that the card has.

use super::{
    commands::{lend, Hw2Sw, SRQ},
    IcmFamily, Number,
};
use crate::{
    cmd::Loan,
    prelude::*,
    queue::{Owners, QueueOwner, RecvQueue, WqLayout},
    util::Listed,
};

/// What a new SRQ must be.
#[derive(Clone, Copy)]
pub(crate) struct SrqRequest {
    pub(crate) pd: u32,
    pub(crate) layout: WqLayout,
    /// The numbers of its XRC domain and of its CQ.
    pub(crate) xrc: Option<(u32, u32)>,
}

/// The part of a family that runs SRQs.
pub(crate) trait SrqOps: IcmFamily {
    /// What an SRQ's context says of its WQEs, its doorbell record and its UAR.
    type SrqMemory;
    /// The queue of a kernel SRQ.
    type SrqQueue: RecvQueue;

    /// Makes the memory and the queue of a kernel SRQ.
    fn kernel_srq(
        &self,
        srqn: u32,
        pd: &Arc<Number>,
        layout: WqLayout,
    ) -> Result<(Self::SrqMemory, Self::Mapping, Self::SrqQueue)>;

    /// The context of a new SRQ. Its events go to the EQ for asynchronous events, `eqn`.
    fn srq_context(
        &self,
        srqn: u32,
        request: SrqRequest,
        eqn: u8,
        memory: &Self::SrqMemory,
    ) -> Result<impl Layout>;

    /// The limit that an SRQ is armed with.
    fn srq_limit(&self, srqn: u32) -> Result<u16>;
}

/// `B` holds the SRQ's memory, which is dropped only when the card has given the SRQ back.
pub(crate) struct Srq<B> {
    // In teardown order.
    _loan: Loan<Hw2Sw>,
    _listed: Listed<dyn QueueOwner>,
    pub(crate) backing: B,
    number: Number,
}

impl<B> Srq<B> {
    /// Makes an SRQ in the memory that `back` gives for its SRQN.
    pub(crate) fn new<F: SrqOps>(
        hw: &F,
        owners: &Owners,
        request: SrqRequest,
        owner: Arc<dyn QueueOwner>,
        back: impl FnOnce(u32) -> Result<(F::SrqMemory, B)>,
    ) -> Result<Self> {
        let number = hw.hca().pools.srqs.alloc()?;
        let srqn = number.value;
        let (memory, backing) = back(srqn)?;
        let listed = owners.srqs.list(srqn, owner)?;
        let context = hw.srq_context(srqn, request, owners.async_eqn, &memory)?;
        Ok(Self {
            _loan: lend(hw, SRQ, srqn, context)?,
            _listed: listed,
            backing,
            number,
        })
    }

    pub(crate) fn srqn(&self) -> u32 {
        self.number.value
    }
}
