// SPDX-License-Identifier: GPL-2.0

//! The mem-free mode: starting its firmware, its EQs, its keys and its SRQ context.

pub(crate) mod records;
mod wqe;

use super::{
    check_hidden,
    commands::{EnableLam, SysDis},
    eq::EqMode,
    mr::KeyMode,
    query_firmware,
    srq::SrqMode,
    Boot, Chip, Mode, QueueMemory,
};
use crate::{
    cmd::{Engine, Loan},
    icm::{
        commands::{RunFw, UnmapFa},
        Area, Hca, Pools, Residence, SrqRequest,
    },
    prelude::*,
    queue::{Doorbells, RECORD_PAGE_SIZE},
};
use kext::io::Registers;
use prm::{
    checked::{Format, Limits, MemfreeEqRegisters},
    cmd::{cap, Status},
    infinihost as layout,
    profile::{Plan, UARC_SIZE},
    regs,
};

/// In INIT_HCA: all three kinds of IPoIB checksum offload.
const ALL_CHECKSUMS: u8 = 0b111;
// Sinai looks keys up faster if bit 23 repeats bit 3. The bits above 23 then stay 0.
const SINAI_SOURCE_BIT: u32 = 3;
const SINAI_COPY_BIT: u32 = 23;

/// Arbel in its native mode, and Sinai.
pub(crate) struct MemFree {
    records: records::KernelRecords,
    eq_registers: MemfreeEqRegisters,
}

pub(crate) struct Booted {
    eq_registers: MemfreeEqRegisters,
    // In teardown order.
    _firmware: Area<UnmapFa>,
    _attached_memory: Option<Loan<SysDis>>,
}

/// Turns the card's attached memory on, if it has any.
fn enable_attached_memory(engine: &Arc<Engine>) -> Result<Option<Loan<SysDis>>> {
    match engine.try_run(&EnableLam {}) {
        Ok(memory) => check_hidden(engine.card(), &memory),
        Err(failure) if failure.is(Status::LAM_NOT_PRE) => return Ok(None),
        Err(failure) => return Err(engine.report(failure)),
    }
    Ok(Some(Loan::given(engine, SysDis {})))
}

impl Mode for MemFree {
    const FORMAT: Format = Format::MemFree;

    type Booted = Booted;

    fn boot(engine: &Arc<Engine>, chip: Chip) -> Result<Boot<Booted>> {
        let (firmware, reply) = query_firmware(engine, chip, Self::FORMAT)?;
        let (card, [bar, ..]) = (engine.card(), engine.card().bar_sizes());
        let eq_registers =
            MemfreeEqRegisters::new(&reply, bar).map_err(|error| card.fail(error))?;
        let attached_memory = enable_attached_memory(engine)?;
        let booted = Booted {
            eq_registers,
            _firmware: Area::firmware(engine, firmware.pages)?,
            _attached_memory: attached_memory,
        };
        engine.run(&RunFw {})?;
        Ok((booted, (firmware, reply), None))
    }

    fn pools(engine: &Arc<Engine>, limits: &Limits, plan: &Plan) -> Result<KBox<Pools>> {
        Pools::new(engine, limits, plan, Residence::DenseIcm, None)
    }

    fn own_tables(limits: &Limits, plan: &Plan) -> Result<layout::InitHca> {
        Ok(layout::InitHca {
            ipoib_checksum: u8::from(limits.has(cap::IPOIB_CSUM)) * ALL_CHECKSUMS,
            log_uarc_pages: (UARC_SIZE / RECORD_PAGE_SIZE).ilog2().try_into()?,
            log_uars: plan.uarc.log_count(),
            ..Default::default()
        })
    }

    fn new(booted: &Booted) -> Result<Self> {
        Ok(Self {
            records: records::KernelRecords::new()?,
            eq_registers: booted.eq_registers,
        })
    }
}

impl EqMode for MemFree {
    fn own_eq_context(pd: u32, _uar: u32) -> layout::EqContext {
        layout::EqContext {
            state: layout::MEMFREE_EQ_ARMED,
            memfree_pd: pd,
            ..Default::default()
        }
    }

    #[inline(always)]
    fn update_eq(&self, hca: &Hca, eqn: u32, consumer: u32, _size: u32, arm: bool) -> Result {
        let (registers, at) = (&hca.card().registers, self.eq_registers);
        let offset = at.consumer as usize + eqn as usize * regs::MEMFREE_EQ_CI_STRIDE;
        registers.write32(offset, consumer)?;
        if arm {
            let offset = at.arm as usize + regs::MEMFREE_EQ_ARM;
            registers.write32(offset, 1 << (eqn % u32::BITS))?;
        }
        Ok(())
    }

    fn take_intx_cause(_: &Registers) -> Result<Option<u32>> {
        Ok(None)
    }

    fn acknowledge_completion(_: &Doorbells, _eqn: u32, _cqn: u32) -> Result {
        Ok(())
    }
}

impl KeyMode for MemFree {
    fn stored_key(chip: Chip, tagged: u32) -> u32 {
        let low_bits = tagged % (1 << SINAI_COPY_BIT);
        let copy = (tagged >> SINAI_SOURCE_BIT) & 1;
        match chip {
            Chip::Sinai => low_bits | (copy << SINAI_COPY_BIT),
            _ => tagged,
        }
    }

    fn public_key(stored: u32) -> u32 {
        stored.rotate_left(u8::BITS)
    }
}

impl SrqMode for MemFree {
    type SrqContext = layout::MemfreeSrqContext;

    fn srq_context(
        srqn: u32,
        request: SrqRequest,
        eqn: u8,
        memory: &QueueMemory<u32>,
    ) -> Self::SrqContext {
        layout::MemfreeSrqContext {
            log_size: request.layout.log_count(),
            log_stride: request.layout.log_stride(),
            srqn,
            lkey: memory.lkey,
            record: memory.records,
            uar: memory.uar,
            eqn,
            pd: request.pd,
            ..Default::default()
        }
    }

    fn srq_limit(context: &Self::SrqContext) -> u16 {
        context.limit
    }
}
