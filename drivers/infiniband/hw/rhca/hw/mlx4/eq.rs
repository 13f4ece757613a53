// SPDX-License-Identifier: GPL-2.0

//! ConnectX's EQs and interrupts.

use super::{queue::Mapping, ring, stride, Mlx4, UAR_SHIFT};
use crate::{
    icm::{event_bit, lower_intx, EqOps},
    pci::UAR_BAR,
    prelude::*,
};
use kernel::str::CString;
use kext::{io::Registers, pci::Function};
use prm::{
    checked::{Firmware, Limits, Location},
    cmd::cap,
    connectx as layout,
    event::EventType,
    regs::{self, ConnectxEqDoorbell, CONNECTX_EQS_PER_UAR},
};

pub(super) struct EqRegisters {
    /// The first UARs, which hold the doorbells of the EQs.
    doorbells: Registers,
    clear_intx: Registers,
}

impl EqRegisters {
    pub(super) fn map(
        function: &Arc<Function>,
        firmware: &Firmware,
        limits: &Limits,
    ) -> Result<Self> {
        let uars = u64::from(limits.eqs.max).div_ceil(CONNECTX_EQS_PER_UAR as u64);
        let Location { bar, offset } = firmware.clear_interrupt;
        Ok(Self {
            doorbells: Registers::map(function, UAR_BAR, 0, uars << UAR_SHIFT)?,
            clear_intx: Registers::map(function, bar, offset, size_of::<u64>() as u64)?,
        })
    }
}

impl EqOps for Mlx4 {
    const HAS_COMMAND_EQ: bool = false;

    fn eqe_stride(&self) -> usize {
        stride(&self.hca.limits, cap::EQE_64)
    }

    fn max_completion_vectors(&self) -> u32 {
        kext::system::online_cpus().saturating_mul(self.hca.ports.len() as u32)
    }

    fn own_events(&self) -> u64 {
        let has_port_events = self.hca.limits.has(cap::PORT_MANAGEMENT_EVENT);
        let bit = |kind, offered: bool| u64::from(offered) * event_bit(kind);
        bit(EventType::FATAL_WARNING, true)
            | bit(EventType::RECOVERABLE_ERROR, self.features.has_cable_events)
            | bit(EventType::PORT_MANAGEMENT, has_port_events)
    }

    fn interrupt_name(address: &CStr, vector: Option<u32>) -> Result<CString> {
        match vector {
            None => CString::try_from_fmt(fmt!("mlx4_core@pci:{}", address)),
            Some(0) => CString::try_from_fmt(fmt!("mlx4-async@pci:{}", address)),
            Some(vector) => CString::try_from_fmt(fmt!("mlx4-{}@{}", vector, address)),
        }
    }

    fn eq_context(
        &self,
        log_size: u8,
        mapping: &Mapping,
        vector: Option<u32>,
    ) -> Result<impl Layout> {
        Ok(layout::EqContext {
            state: layout::EQ_ARMED,
            log_size,
            intr: vector.unwrap_or(0).try_into()?,
            ring: ring(&mapping.mtt)?,
            ..Default::default()
        })
    }

    #[inline(always)]
    fn update_eq(&self, eqn: u32, consumer_index: u32, _size: u32, arm: bool) -> Result {
        let uar = eqn as usize / CONNECTX_EQS_PER_UAR;
        let nth = eqn as usize % CONNECTX_EQS_PER_UAR;
        let offset = (uar << UAR_SHIFT)
            + regs::CONNECTX_EQ_DOORBELL
            + nth * regs::CONNECTX_EQ_DOORBELL_STRIDE;
        let doorbell = ConnectxEqDoorbell {
            arm,
            consumer_index,
        };
        let doorbells = &self.eq_registers.doorbells;
        doorbells.write32(offset, u32::from_be_bytes(doorbell.encode()))
    }

    fn link_changed(&self, port: u8, is_up: bool) {
        if let Ok(port) = self.port(port) {
            port.link_is_up.store(is_up, Relaxed);
        }
    }

    fn acknowledge_intx(&self) -> Result<Option<u32>> {
        lower_intx(&self.hca.adapter, &self.eq_registers.clear_intx, 0).map(|()| None)
    }
}
