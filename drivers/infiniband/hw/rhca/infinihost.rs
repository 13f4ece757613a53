// SPDX-License-Identifier: GPL-2.0

//! InfiniHost: Tavor, Arbel and Sinai.
//!
//! Tavor, and Arbel in its compatible mode, keep their contexts in attached memory and are told of
//! all work by doorbell. The mem-free chips keep both contexts and counters in host memory.

mod device;
mod objects;
mod qp;
mod queues;

use crate::{
    board::{Chip, MEMORY_BAR, UAR_BAR},
    card::Card,
    cmd::{
        commands::{
            CloseHca, EnableLam, InitHca, QueryDdr, QueryDevLim, RunFw, SysDis, SysEn, UnmapFa,
        },
        Cause, Loan,
    },
    hca::{query_fw, Family, Started},
    health::ErrorBuffer,
    icm::Area,
};
use kernel::{
    page::{PAGE_SHIFT, PAGE_SIZE},
    prelude::*,
    sync::Arc,
};
use prm::{
    checked::{Firmware, Format, Limits, Memory, PortLimits, Unusable, Version},
    cmd::{cap, Opcode, Status},
    infinihost as hw,
    profile::{Plan, UARC_SIZE},
    Layout,
};

struct InfiniHost {
    memfree: bool,
    /// Sinai looks keys up faster if bit 23 of each repeats bit 3.
    sinai: bool,
    // In teardown order.
    _firmware: Option<Area<UnmapFa>>,
    _memory: Option<Loan<SysDis>>,
}

/// Starts Tavor, which tests its attached memory first.
fn enable_system(card: &Arc<Card>) -> Result<Loan<SysDis>> {
    let Err(failure) = card.try_run(&SysEn {}) else {
        return Ok(Loan::new(card, SysDis {}));
    };
    if let Cause::Status(Status::DDR_MEM_ERR, detail) = failure.cause {
        let hw::DdrError {
            syndrome,
            socket,
            slave_address,
            spd_from_nvmem,
        } = Layout::decode(&detail.to_be_bytes());
        let source = if spd_from_nvmem { "NVMEM" } else { "DIMM" };
        card.refuse(format_args!("SYS_EN DDR error: syn={syndrome:x}, sock={socket}, sladdr={slave_address}, SPD source={source}"));
        return Err(failure.errno(card.format()));
    }
    Err(card.report(failure))
}

/// Turns a mem-free card's attached memory on, if it has any.
fn enable_attached_memory(card: &Arc<Card>) -> Result<Option<Loan<SysDis>>> {
    match card.try_run(&EnableLam {}) {
        Ok(memory) => check_hidden(card, &memory),
        Err(failure) if failure.is(Status::LAM_NOT_PRE) => return Ok(None),
        Err(failure) => return Err(card.report(failure)),
    }
    Ok(Some(Loan::new(card, SysDis {})))
}

fn check_hidden(card: &Card, memory: &hw::QueryDdr) {
    if memory.hidden != (card.function.bar(MEMORY_BAR).size == 0) {
        let hidden = if memory.hidden {
            "hidden"
        } else {
            "not hidden"
        };
        card.info(format_args!(
            "the firmware says that attached memory is {hidden}, which does not match PCI config"
        ));
    }
}

fn query_firmware(card: &Card) -> Result<Firmware> {
    let raw = query_fw(card)?;
    let firmware = Firmware::infinihost(&raw, card.format(), card.bar_sizes(), PAGE_SIZE as u64)
        .map_err(|error| card.refuse(error))?;
    let last = match card.chip {
        Chip::Tavor => Version(3, 5, 0),
        Chip::ArbelCompat => Version(4, 8, 200),
        Chip::Arbel => Version(5, 3, 0),
        _ => Version(1, 2, 0),
    };
    if firmware.version < last {
        card.info(format_args!(
            "firmware {} is old; if the card misbehaves, try {last}",
            firmware.version
        ));
    }
    Ok(firmware)
}

/// Starts the firmware.
pub(crate) fn start(card: &Arc<Card>) -> Result<Started> {
    let memfree = card.format() == Format::MemFree;
    let mut family = InfiniHost {
        memfree,
        sinai: card.chip == Chip::Sinai,
        _firmware: None,
        _memory: None,
    };
    if !memfree {
        family._memory = Some(enable_system(card)?);
    }
    let firmware = query_firmware(card)?;
    let attached = if memfree {
        family._memory = enable_attached_memory(card)?;
        let pages = Unusable {
            field: "fw_pages",
            value: firmware.pages.into(),
        };
        family._firmware = Some(Area::new(card, Opcode::MAP_FA, pages, UnmapFa {})?);
        card.run(&RunFw {})?;
        None
    } else {
        let memory = card.run(&QueryDdr {})?;
        check_hidden(card, &memory);
        Some(Memory::attached(&memory, &firmware).map_err(|error| card.refuse(error))?)
    };

    let watched = ErrorBuffer::watch(card, &firmware)?;
    let raw = card.run(&QueryDevLim {})?;
    let checked = Limits::infinihost(
        &raw,
        card.format(),
        card.function.bar(UAR_BAR).size,
        PAGE_SIZE as u64,
    )
    .and_then(|limits| Ok((limits, PortLimits::infinihost(&raw)?)));
    let (mut limits, port) = checked.map_err(|error| card.refuse(error))?;
    if limits.static_rates == 0 {
        // Old firmware does not say. It has the first two codes, and on Sinai all four.
        limits.static_rates = if family.sinai { 0xf } else { 0x3 };
    }
    Ok(Started {
        firmware,
        limits,
        ports: KVec::from_elem(port, limits.ports.into(), GFP_KERNEL)?,
        memory: attached.unwrap_or(Memory {
            start: 0,
            size: limits.max_icm,
        }),
        family: KBox::new(family, GFP_KERNEL)?,
        watched,
    })
}

impl Family for InfiniHost {
    fn open(&self, card: &Arc<Card>, limits: &Limits, plan: &Plan) -> Result<Loan<CloseHca>> {
        let memfree = |value: u8| if self.memfree { value } else { 0 };
        let tables = hw::InitHca {
            sinai_key_optimization: self.sinai,
            ipoib_checksum: memfree(if limits.has(cap::IPOIB_CSUM) { 7 } else { 0 }),
            big_endian: cfg!(target_endian = "big"),
            check_av_port: true,
            qpc_base: plan.qp.base_256(),
            log_qps: plan.qp.log_count(),
            eec_base: plan.eec[0].base_256(),
            log_eecs: 0,
            srqc_base: plan.srq.base_256(),
            log_srqs: plan.srq.log_count(),
            cqc_base: plan.cq.base_256(),
            log_cqs: plan.cq.log_count(),
            eqpc_base: plan.qp_extension.base,
            eeec_base: plan.eec[1].base,
            eqc_base: plan.eq.base_256(),
            log_eqs: plan.eq.log_count(),
            rdb_base: plan.responder.base,
            mc_base: plan.mcg.base,
            log_mc_entry_size: plan.mcg.entry_size.trailing_zeros().try_into()?,
            mc_hash_size: (plan.mcg.count / 2).try_into()?,
            log_mc_table_size: plan.mcg.log_count(),
            mpt_base: plan.mpt.base,
            // In units of 64 bytes.
            log_mtt_seg_size: if self.memfree {
                0
            } else {
                (plan.mtt.entry_size / 64).trailing_zeros().try_into()?
            },
            log_mpts: plan.mpt.log_count(),
            mtt_base: plan.mtt.base,
            log_uarc_pages: memfree((UARC_SIZE / 4096).trailing_zeros().try_into()?),
            log_uars: memfree(plan.uarc.log_count()),
            log_uar_page_size: PAGE_SHIFT as u8 - 12,
            uar_scratch_base: plan.uar_scratch.base,
            uarc_base: plan.uarc.base,
        };
        card.lend(&InitHca { tables }, CloseHca {})
    }

    fn uar_number(&self, page: u32) -> u32 {
        page
    }
}
