// SPDX-License-Identifier: GPL-2.0

//! The Tavor mode: starting its firmware, its MTT in attached memory, its keys and its SRQ context.

mod doorbells;
mod wqe;

use super::{
    check_hidden,
    commands::{QueryDdr, SysDis, SysEn, WriteMtt},
    mr::KeyMode,
    query_firmware,
    queue::RecordMode,
    srq::SrqMode,
    Boot, Chip, Mode, QueueMemory,
};
use crate::{
    cmd::{Cause, Engine, Loan},
    icm::{Hca, MttWriter, Pools, Residence, SrqRequest, MTT_ENTRY_SIZE},
    pci::MEMORY_BAR,
    prelude::*,
};
use kext::io::Registers;
use prm::{
    checked::{Format, Limits, Memory},
    cmd::Status,
    infinihost::{self as layout, RecordType},
    profile::{Plan, Table},
    wqe::{INVALID_LKEY, TAVOR_INVALID_LKEY},
};

/// INIT_HCA has the size of an MTT segment in units of this many bytes.
const MTT_SEGMENT_UNIT: u32 = 64;
/// The highest bit of a key's tag.
const TOP_TAG_BIT: u32 = 1 << 31;

/// Tavor, and Arbel in its compatible mode.
pub(crate) struct Tavor;

/// Starts the firmware, which tests the attached memory first.
fn enable_system(engine: &Arc<Engine>) -> Result<Loan<SysDis>> {
    let Err(failure) = engine.try_run(&SysEn {}) else {
        return Ok(Loan::given(engine, SysDis {}));
    };
    match failure.cause {
        Cause::Status(_, detail) if failure.is(Status::DDR_MEM_ERR) => {
            let error = layout::DdrError::decode(&detail.to_be_bytes());
            let source = match error.spd_from_nvmem {
                true => "the flash",
                false => "the DIMM",
            };
            engine.card().error(format_args!(
                "SYS_EN DDR error: the memory in socket {} is bad (syndrome {:#x}, I2C address {}, SPD data from {source})",
                error.socket, error.syndrome, error.slave_address
            ));
            Err(failure.errno)
        }
        _ => Err(engine.report(failure)),
    }
}

/// Writes MTT entries through a BAR, or by WRITE_MTT if the firmware hides the attached memory.
struct AttachedMtt {
    bar: Option<Registers>,
    base: u64,
    engine: Arc<Engine>,
}

impl AttachedMtt {
    fn new(engine: &Arc<Engine>, place: &Table) -> Result<Self> {
        let function = &engine.card().function;
        let bar_size = function.bar(MEMORY_BAR).size;
        let offset = place.base & bar_size.wrapping_sub(1);
        let is_shown = offset.saturating_add(place.size) <= bar_size;
        let bar = is_shown.then(|| Registers::map(function, MEMORY_BAR, offset, place.size));
        Ok(Self {
            bar: bar.transpose()?,
            base: place.base,
            engine: engine.clone(),
        })
    }
}

impl MttWriter for AttachedMtt {
    fn write(&self, offset: u64, entries: &[u8]) -> Result {
        let Some(bar) = &self.bar else {
            let address = self.base + offset;
            return self.engine.run(&WriteMtt { address, entries }).map(drop);
        };
        let offsets = (offset as usize..).step_by(MTT_ENTRY_SIZE);
        for (entry, offset) in entries.chunks_exact(MTT_ENTRY_SIZE).zip(offsets) {
            let entry = u64::from_be_bytes(entry.try_into().map_err(|_| EINVAL)?);
            let write = || bar.write64(offset, entry);
            self.engine.state.unless_stopped(write).ok_or(EIO)??;
        }
        Ok(())
    }
}

impl Mode for Tavor {
    const FORMAT: Format = Format::Tavor;

    type Booted = Loan<SysDis>;

    fn boot(engine: &Arc<Engine>, chip: Chip) -> Result<Boot<Loan<SysDis>>> {
        let enabled = enable_system(engine)?;
        let firmware = query_firmware(engine, chip, Self::FORMAT)?;
        let (card, reply) = (engine.card(), engine.run(&QueryDdr {})?);
        check_hidden(card, &reply);
        let memory = Memory::attached(&reply, &firmware.1).map_err(|error| card.fail(error))?;
        Ok((enabled, firmware, Some(memory)))
    }

    fn pools(engine: &Arc<Engine>, limits: &Limits, plan: &Plan) -> Result<KBox<Pools>> {
        let writer: KBox<dyn MttWriter> =
            KBox::new(AttachedMtt::new(engine, &plan.mtt)?, GFP_KERNEL)?;
        let residence = Residence::AttachedMemory;
        Pools::new(engine, limits, plan, residence, Some(writer))
    }

    fn own_tables(_: &Limits, plan: &Plan) -> Result<layout::InitHca> {
        let segment_size = plan.mtt.entry_size / MTT_SEGMENT_UNIT;
        Ok(layout::InitHca {
            log_mtt_seg_size: segment_size.trailing_zeros().try_into()?,
            ..Default::default()
        })
    }

    fn new(_: &Self::Booted) -> Result<Self> {
        Ok(Self)
    }
}

impl RecordMode for Tavor {
    type Record = ();
    type RecordIndex = ();

    fn record(&self, _: &Hca, _: RecordType, _number: u32) -> Result<((), ())> {
        Ok(((), ()))
    }
}

impl KeyMode for Tavor {
    /// No region gets one of the two keys that end a scatter list in an SRQ.
    fn stored_key(_: Chip, tagged: u32) -> u32 {
        match tagged {
            INVALID_LKEY | TAVOR_INVALID_LKEY => tagged | TOP_TAG_BIT,
            _ => tagged,
        }
    }

    fn public_key(stored: u32) -> u32 {
        stored
    }
}

impl SrqMode for Tavor {
    type SrqContext = layout::TavorSrqContext;

    fn srq_context(
        _srqn: u32,
        request: SrqRequest,
        _eqn: u8,
        memory: &QueueMemory<()>,
    ) -> Self::SrqContext {
        layout::TavorSrqContext {
            wqe_size: 1 << request.layout.log_stride(),
            pd: request.pd,
            lkey: memory.lkey,
            uar: memory.uar,
            ..Default::default()
        }
    }

    fn srq_limit(context: &Self::SrqContext) -> u16 {
        context.limit
    }
}
