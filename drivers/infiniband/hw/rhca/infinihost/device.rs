// SPDX-License-Identifier: GPL-2.0

//! InfiniHost's attributes, ports and event queues.

use super::InfiniHost;
use crate::{
    board::Chip,
    cmd::{
        commands::{CloseIb, Hw2SwEq, InitIb, SetIb, Sw2HwEq},
        Loan,
    },
    eq::{lower_intx, EventHal},
    hca::Hca,
    queue::Mapping,
    verbs::{device::DeviceHal, port::PortHal},
};
use core::fmt;
use kernel::{prelude::*, str::CString};
use prm::{
    cmd::cap,
    infinihost as hw,
    mad::MadHeader,
    regs::{self, TavorEqCommand, TavorEqDoorbell},
    Layout,
};
use rdma::{
    attr::{DeviceAttr, DeviceCaps},
    context::Udata,
    device::Provider,
};
use rhca_uapi::mthca as abi;

impl DeviceHal for InfiniHost {
    fn provider(&self) -> (&'static CStr, Provider, u32) {
        (c"mthca%d", Provider::Mthca, abi::VERSION)
    }

    fn hca_type(&self, hca: &Hca, out: &mut dyn fmt::Write) -> fmt::Result {
        out.write_str(match hca.card.chip {
            Chip::Tavor => "MT23108",
            Chip::ArbelCompat => "MT25208 (MT23108 compat mode)",
            Chip::Arbel => "MT25208",
            _ => "MT25204",
        })
    }

    fn query_device(
        &self,
        hca: &Hca,
        attr: DeviceAttr,
        user: Option<Udata<'_>>,
    ) -> Result<DeviceAttr> {
        if let Some(data) = user {
            // The driver's part is empty in both directions.
            data.read::<()>()?;
            data.reply::<()>(|_| Ok(()))?;
        }
        let raw_multicast = DeviceCaps::RAW_MULTICAST.when(hca.limits.has(cap::RAW_MULTICAST));
        Ok(DeviceAttr {
            device_cap_flags: attr.device_cap_flags | raw_multicast,
            ..attr
        })
    }

    fn context_reply(&self, hca: &Hca, data: Udata<'_>) -> Result {
        data.reply::<abi::ContextResp>(|reply| {
            reply.mandatory(|r| &mut r.qp_tab_size, hca.plan.qp.count)?;
            reply.mandatory(|r| &mut r.uarc_size, hca.plan.uarc.entry_size)
        })
    }
}

impl PortHal for InfiniHost {
    fn open_port(&self, hca: &Hca, port: u8) -> Result<Loan<CloseIb>> {
        let port_limits = hca.port(port)?.limits;
        let limits = hw::InitIb {
            mtu_cap: port_limits.mtu,
            port_width: port_limits.width,
            vl_cap: port_limits.vls,
            max_gids: port_limits.gids,
            max_pkeys: port_limits.pkeys,
            ..Default::default()
        };
        hca.card.lend(&InitIb { port, limits }, CloseIb { port })
    }

    fn set_port(
        &self,
        hca: &Hca,
        port: u8,
        capability_mask: u32,
        reset_qkey_violations: bool,
    ) -> Result {
        let settings = hw::SetIb {
            capability_mask,
            reset_qkey_violations,
            ..Default::default()
        };
        hca.card.run(&SetIb { port, settings }).map(drop)
    }

    fn has_agent(&self, _: &MadHeader) -> bool {
        false
    }
}

fn tavor_eq_doorbell(hca: &Hca, command: TavorEqCommand, eqn: u32, param: u32) -> Result {
    hca.ring(
        regs::TAVOR_EQ_DOORBELL,
        TavorEqDoorbell {
            command,
            eqn: eqn as u8,
            param,
        }
        .encode(),
    )
}

impl EventHal for InfiniHost {
    fn eqe_stride(&self) -> usize {
        32
    }

    fn completion_vectors(&self, _: &Hca) -> u32 {
        1
    }

    fn has_command_eq(&self) -> bool {
        true
    }

    fn own_events(&self, _: &Hca) -> u64 {
        1 << prm::event::EventType::LOCAL_CATASTROPHIC.0
    }

    fn interrupt_name(&self, address: &CStr, vector: Option<u32>) -> Result<CString> {
        let kind = match vector {
            None => "",
            Some(0) => "-async",
            Some(1) => "-comp",
            Some(_) => "-cmd",
        };
        CString::try_from_fmt(fmt!("ib_mthca{}@pci:{}", kind, address))
    }

    fn give_eq(
        &self,
        hca: &Hca,
        eqn: u32,
        log_size: u8,
        memory: &Mapping,
        vector: Option<u32>,
    ) -> Result<Loan<Hw2SwEq>> {
        let intr = match vector {
            Some(vector) => regs::INFINIHOST_MSIX_BASE
                .checked_add(vector.try_into()?)
                .ok_or(EINVAL)?,
            None => hca.adapter.inta_pin.map_err(|_| ENODEV)?,
        };
        let common = hw::EqContext {
            hardware_owns: true,
            translate: true,
            log_size,
            intr,
            lkey: memory.lkey,
            ..Default::default()
        };
        let context = match self.memfree {
            true => hw::EqContext {
                state: hw::MEMFREE_EQ_ARMED,
                memfree_pd: memory.pd(),
                ..common
            },
            false => hw::EqContext {
                state: hw::TAVOR_EQ_ARMED,
                tavor_pd: memory.pd(),
                uar: hca.uar.value,
                ..common
            },
        };
        hca.card
            .lend(&Sw2HwEq { eqn, context }, Hw2SwEq::infinihost(eqn))
    }

    fn update_eq(&self, hca: &Hca, eqn: u32, consumer: u32, size: u32, arm: bool) -> Result {
        let (registers, firmware) = (&hca.card.registers, &hca.firmware);
        if self.memfree {
            registers.write32(
                firmware.eq_consumer as usize + eqn as usize * regs::MEMFREE_EQ_CI_STRIDE,
                consumer,
            )?;
        } else {
            tavor_eq_doorbell(hca, TavorEqCommand::SET_CI, eqn, consumer & (size - 1))?;
        }
        match (arm, self.memfree) {
            (false, _) => Ok(()),
            (true, true) => registers.write32(
                firmware.eq_arm as usize + regs::MEMFREE_EQ_ARM,
                1 << (eqn % 32),
            ),
            (true, false) => tavor_eq_doorbell(hca, TavorEqCommand::ARM, eqn, 0),
        }
    }

    fn acknowledge(&self, hca: &Hca) -> Result<Option<u32>> {
        let registers = &hca.card.registers;
        lower_intx(hca, registers, hca.firmware.clear_interrupt.offset as usize)?;
        if self.memfree {
            return Ok(None);
        }
        let raised = registers.read32(regs::TAVOR_ECR)?;
        if raised != 0 {
            registers.write32(regs::TAVOR_ECR_CLEAR, raised)?;
        }
        Ok(Some(raised))
    }

    fn completion_seen(&self, hca: &Hca, eqn: u32, cqn: u32) -> Result {
        if self.memfree {
            Ok(())
        } else {
            tavor_eq_doorbell(hca, TavorEqCommand::DISARM_CQ, eqn, cqn)
        }
    }
}
