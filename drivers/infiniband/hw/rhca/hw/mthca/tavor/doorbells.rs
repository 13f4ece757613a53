// SPDX-License-Identifier: GPL-2.0

//! Tavor's EQs and CQs, which are run by doorbells alone.

use super::Tavor;
use crate::{
    hw::mthca::{cq::CqMode, eq::EqMode, CqRecords},
    icm::Hca,
    prelude::*,
    queue::{ArmRequest, Doorbells},
};
use kext::io::Registers;
use prm::{
    infinihost::{CqContext, EqContext, TAVOR_EQ_ARMED},
    regs::{self, CqDoorbell, TavorCqCommand, TavorEqCommand, TavorEqDoorbell},
};

/// In place of a consumer index: CQEs count from now on.
const FROM_NOW: u32 = u32::MAX;

#[inline(always)]
fn ring_eq(doorbells: &Doorbells, command: TavorEqCommand, eqn: u32, param: u32) -> Result {
    let eqn = eqn as u8;
    let doorbell = TavorEqDoorbell {
        command,
        eqn,
        param,
    };
    doorbells.ring64(regs::TAVOR_EQ_DOORBELL, doorbell.encode())
}

impl EqMode for Tavor {
    fn own_eq_context(pd: u32, uar: u32) -> EqContext {
        EqContext {
            state: TAVOR_EQ_ARMED,
            tavor_pd: pd,
            uar,
            ..Default::default()
        }
    }

    #[inline(always)]
    fn update_eq(&self, hca: &Hca, eqn: u32, consumer: u32, size: u32, arm: bool) -> Result {
        let index = consumer & size.wrapping_sub(1);
        ring_eq(&hca.doorbells, TavorEqCommand::SET_CI, eqn, index)?;
        match arm {
            true => ring_eq(&hca.doorbells, TavorEqCommand::ARM, eqn, 0),
            false => Ok(()),
        }
    }

    fn take_intx_cause(registers: &Registers) -> Result<Option<u32>> {
        let raised = registers.read32(regs::TAVOR_ECR)?;
        if raised != 0 {
            registers.write32(regs::TAVOR_ECR_CLEAR, raised)?;
        }
        Ok(Some(raised))
    }

    #[inline(always)]
    fn acknowledge_completion(doorbells: &Doorbells, eqn: u32, cqn: u32) -> Result {
        ring_eq(doorbells, TavorEqCommand::DISARM_CQ, eqn, cqn)
    }
}

impl CqMode for Tavor {
    fn own_cq_context(_: CqRecords<()>) -> CqContext {
        CqContext::default()
    }

    #[inline(always)]
    fn update_cq(doorbells: &Doorbells, cqn: u32, (): &(), _consumer: u32, freed: u32) -> Result {
        let doorbell = CqDoorbell {
            sequence: 0,
            command: TavorCqCommand::INCREMENT_CI.0,
            cqn,
            param: freed.wrapping_sub(1),
        };
        doorbells.ring64(regs::CQ_DOORBELL, doorbell.encode())
    }

    #[inline(always)]
    fn prepare_arm(cqn: u32, (): &(), request: ArmRequest) -> Result<CqDoorbell> {
        let command = match request.solicited_only {
            true => TavorCqCommand::ARM_SOLICITED,
            false => TavorCqCommand::ARM,
        };
        Ok(CqDoorbell {
            sequence: 0,
            command: command.0,
            cqn,
            param: FROM_NOW,
        })
    }
}
