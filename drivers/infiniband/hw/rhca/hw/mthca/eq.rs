// SPDX-License-Identifier: GPL-2.0

//! InfiniHost's EQs and interrupts.

use super::{queue::Mapping, Mode, Mthca};
use crate::{
    icm::{event_bit, lower_intx, EqOps, Hca},
    prelude::*,
    queue::Doorbells,
};
use kernel::str::CString;
use kext::io::Registers;
use prm::{
    event::{Eqe, EventType},
    infinihost::EqContext,
    regs::INFINIHOST_MSIX_BASE,
};

/// The part of a mode that runs EQs. See [`EqOps`].
pub(crate) trait EqMode {
    /// The part of an armed EQ's context that depends on the mode.
    fn own_eq_context(pd: u32, uar: u32) -> EqContext;

    fn update_eq(&self, hca: &Hca, eqn: u32, consumer: u32, size: u32, arm: bool) -> Result;

    /// Takes the mask of the EQs that have raised INTx, if the chip has one.
    fn take_intx_cause(registers: &Registers) -> Result<Option<u32>>;

    fn acknowledge_completion(doorbells: &Doorbells, eqn: u32, cqn: u32) -> Result;
}

impl<M: Mode> EqOps for Mthca<M> {
    const HAS_COMMAND_EQ: bool = true;

    fn eqe_stride(&self) -> usize {
        Eqe::SIZE
    }

    fn max_completion_vectors(&self) -> u32 {
        1
    }

    fn own_events(&self) -> u64 {
        event_bit(EventType::LOCAL_CATASTROPHIC)
    }

    fn interrupt_name(address: &CStr, vector: Option<u32>) -> Result<CString> {
        let kind = match vector {
            None => "",
            Some(0) => "-async",
            Some(1) => "-comp",
            Some(_) => "-cmd",
        };
        CString::try_from_fmt(fmt!("ib_mthca{}@pci:{}", kind, address))
    }

    fn eq_context(
        &self,
        log_size: u8,
        mapping: &Mapping,
        vector: Option<u32>,
    ) -> Result<impl Layout> {
        let intr = match vector {
            Some(vector) => INFINIHOST_MSIX_BASE
                .checked_add(vector.try_into()?)
                .ok_or(EINVAL)?,
            None => self.hca.adapter.inta_pin.map_err(|_| ENODEV)?,
        };
        Ok(EqContext {
            hardware_owns: true,
            translate: true,
            log_size,
            intr,
            lkey: mapping.lkey,
            ..M::own_eq_context(mapping.pd.value, self.hca.uar.value)
        })
    }

    #[inline(always)]
    fn update_eq(&self, eqn: u32, consumer: u32, size: u32, arm: bool) -> Result {
        self.mode.update_eq(&self.hca, eqn, consumer, size, arm)
    }

    fn acknowledge_intx(&self) -> Result<Option<u32>> {
        let (hca, registers) = (&self.hca, &self.hca.card().registers);
        let offset = hca.firmware.clear_interrupt.offset as usize;
        lower_intx(&hca.adapter, registers, offset)?;
        M::take_intx_cause(registers)
    }

    #[inline(always)]
    fn acknowledge_completion(&self, eqn: u32, cqn: u32) -> Result {
        M::acknowledge_completion(&self.hca.doorbells, eqn, cqn)
    }
}
