// SPDX-License-Identifier: GPL-2.0

//! InfiniHost: Tavor, Arbel and Sinai. This file starts their firmware.
//!
//! The family has two [`Mode`]s. [`Tavor`] keeps its contexts in attached memory, and is told of all
//! work by doorbell. [`MemFree`] keeps both contexts and doorbell records in host memory.

mod commands;
pub(crate) mod cq;
mod eq;
mod function;
pub(crate) mod memfree;
mod mr;
mod port;
pub(crate) mod qp;
pub(crate) mod queue;
pub(crate) mod srq;
pub(crate) mod tavor;
pub(crate) mod wqe;

pub(crate) use cq::CqRecords;
pub(crate) use qp::QpRecords;
pub(crate) use queue::QueueMemory;
pub(crate) use wqe::{Sq, Summary, LINK_SHIFT};

pub(crate) use memfree::MemFree;
pub(crate) use tavor::Tavor;

use super::Family;
use crate::{
    cmd::{Engine, Journal, Loan},
    icm::{
        self,
        commands::{CloseHca, ConfSpecialQp, InitHca, QueryDevLim},
        query_fw, watch_health, Described, Hca, Hcr, Interrupts, Pools,
    },
    pci::{Card, CardState, MEMORY_BAR, REGISTER_BAR_SIZE, UAR_BAR},
    prelude::*,
    Folder,
};
use core::marker::PhantomData;
use kernel::{page::PAGE_SHIFT, sync::SetOnce};
use kext::pci::Function;
use prm::{
    checked::{Firmware, Format, Limits, Memory, PortLimits, Version},
    cmd::ICM_PAGE_SHIFT,
    infinihost::{self as layout, QueryFw},
    profile::Plan,
};

/// The static rates of firmware that does not list them: the first two codes, or on Sinai all four.
pub(crate) const TWO_RATES: u16 = 0b11;
const FOUR_RATES: u16 = 0b1111;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Chip {
    Tavor,
    /// An Arbel whose firmware behaves as a Tavor's.
    ArbelCompat,
    Arbel,
    Sinai,
}

impl Chip {
    /// The last firmware that was released for it.
    fn last_firmware(self) -> Version {
        match self {
            Self::Tavor => Version(3, 5, 0),
            Self::ArbelCompat => Version(4, 8, 200),
            Self::Arbel => Version(5, 3, 0),
            Self::Sinai => Version(1, 2, 0),
        }
    }
}

/// What starting the firmware gives: what keeps it running, its reply to QUERY_FW as checked and as
/// it came, and the attached memory if the contexts go there.
type Boot<B> = (B, (Firmware, QueryFw), Option<Memory>);

/// One of the two ways in which an InfiniHost works. Each kind of object adds its part as a supertrait.
pub(crate) trait Mode:
    eq::EqMode + cq::CqMode + srq::SrqMode + mr::KeyMode + wqe::WqeMode
{
    const FORMAT: Format;

    /// Keeps the firmware running.
    type Booted: Send + Sync;

    fn boot(engine: &Arc<Engine>, chip: Chip) -> Result<Boot<Self::Booted>>;

    fn pools(engine: &Arc<Engine>, limits: &Limits, plan: &Plan) -> Result<KBox<Pools>>;

    /// The part of INIT_HCA's input that only this mode has.
    fn own_tables(limits: &Limits, plan: &Plan) -> Result<layout::InitHca>;

    /// Makes what the mode needs for the kernel's queues.
    fn new(booted: &Self::Booted) -> Result<Self>;
}

pub(crate) struct Mthca<M: Mode> {
    pub(crate) chip: Chip,
    // In teardown order.
    mode: M,
    hca: Hca,
    _booted: M::Booted,
}

/// Logs it if the firmware and the PCI function disagree on whether attached `memory` has a BAR.
fn check_hidden(card: &Card, memory: &layout::QueryDdr) {
    if memory.hidden != (card.function.bar(MEMORY_BAR).size == 0) {
        let not = if memory.hidden { "" } else { "not " };
        card.info(format_args!(
            "the firmware says that attached memory is {not}hidden, which does not match PCI config"
        ));
    }
}

fn query_firmware(engine: &Engine, chip: Chip, format: Format) -> Result<(Firmware, QueryFw)> {
    let (card, reply) = (engine.card(), query_fw(engine)?);
    let firmware = Firmware::infinihost(&reply, format, card.bar_sizes());
    let firmware = firmware.map_err(|error| card.fail(error))?;
    let (version, last) = (firmware.version, chip.last_firmware());
    if version < last {
        card.info(format_args!(
            "firmware {version} is old; if the card misbehaves, try {last}"
        ));
    }
    Ok((firmware, reply))
}

fn describe(engine: &Engine, chip: Chip, format: Format, firmware: Firmware) -> Result<Described> {
    let card = engine.card();
    let reply = engine.run(&QueryDevLim { reply: PhantomData })?;
    let uar_bar = card.function.bar(UAR_BAR).size;
    let checked = Limits::infinihost(&reply, format, uar_bar, PAGE_SIZE as u64)
        .and_then(|limits| Ok((limits, PortLimits::infinihost(&reply)?)));
    let (mut limits, port) = checked.map_err(|error| card.fail(error))?;
    if limits.static_rates == 0 {
        limits.static_rates = match chip {
            Chip::Sinai => FOUR_RATES,
            _ => TWO_RATES,
        };
    }
    Ok(Described {
        firmware,
        limits,
        ports: KVec::from_elem(port, limits.ports.into(), GFP_KERNEL)?,
    })
}

/// The input of INIT_HCA, which tells the card where its tables are.
fn tables<M: Mode>(chip: Chip, limits: &Limits, plan: &Plan) -> Result<layout::InitHca> {
    Ok(layout::InitHca {
        sinai_key_optimization: chip == Chip::Sinai,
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
        log_mpts: plan.mpt.log_count(),
        mtt_base: plan.mtt.base,
        log_uar_page_size: (PAGE_SHIFT as u32 - ICM_PAGE_SHIFT).try_into()?,
        uar_scratch_base: plan.uar_scratch.base,
        uarc_base: plan.uarc.base,
        ..M::own_tables(limits, plan)?
    })
}

impl<M: Mode> Family for Mthca<M> {
    const HAS_DUMP: bool = true;

    type Chip = Chip;
    type Ownership = ();
    type Interrupts = Interrupts<Self>;
    type Ports = KVec<Loan<ConfSpecialQp>>;

    fn attach(function: Arc<Function>, chip: Chip) -> Result<Arc<Card>> {
        let method = function::ResetMethod::new(&function, chip)?;
        Card::new(function, REGISTER_BAR_SIZE, &[UAR_BAR], method)
    }

    fn take_ownership(_: &Arc<Card>) -> Result {
        Ok(())
    }

    fn start(state: &Arc<CardState>, journal: &Arc<Journal>, chip: Chip) -> Result<Self> {
        let hcr = Hcr::new(state, commands::InfinihostHcr(SetOnce::new()))?;
        let (card, engine) = (&state.card, &Engine::new(state, journal, hcr.clone())?);
        let (booted, (firmware, reply), attached) = M::boot(engine, chip)?;
        let watched = watch_health(state, &firmware, function::Errors)?;
        let described = describe(engine, chip, M::FORMAT, firmware)?;
        engine.make_slots(firmware.commands)?;
        hcr.dialect.offer_doorbells(card, &reply)?;

        let limits = &described.limits;

        let plan = icm::hca::plan(card, M::FORMAT, limits, attached)?;
        let pools = M::pools(engine, limits, &plan)?;
        let tables = tables::<M>(chip, limits, &plan)?;
        let open = Loan::give(engine, &InitHca { tables }, CloseHca {})?;
        let hca = Hca::new::<Self>(engine, described, plan, pools, open, watched)?;
        Ok(Self {
            chip,
            mode: M::new(&booted)?,
            hca,
            _booted: booted,
        })
    }

    fn start_interrupts(this: &Arc<Self>) -> Result<Interrupts<Self>> {
        Interrupts::new(this)
    }

    fn start_ports(&self) -> Result<Self::Ports> {
        self.place_special_qps()
    }

    fn add_files(this: &Arc<Self>, folder: &mut Folder) -> Result {
        icm::debugfs::add_files(this, folder)
    }

    fn engine(&self) -> &Arc<Engine> {
        &self.hca.engine
    }

    fn objects(&self) -> u32 {
        self.hca.pools.objects()
    }
}
