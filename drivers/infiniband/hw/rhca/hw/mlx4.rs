// SPDX-License-Identifier: GPL-2.0

//! ConnectX, ConnectX-2 and ConnectX-3, as a physical function. This file starts their firmware.

pub(crate) mod commands;
mod cq;
mod eq;
#[cfg(ethernet)]
pub(crate) mod ethernet;
mod function;
pub(crate) mod mr;
pub(crate) mod port;
mod port_type;
pub(crate) mod qp;
pub(crate) mod queue;
mod srq;
pub(crate) mod tables;
pub(crate) mod wqe;

pub(crate) use port::MAX_MTU;
pub(crate) use qp::QpMemory;
pub(crate) use queue::{ring, QueueMemory};
pub(crate) use wqe::{headroom, put_inline, Sq, Summary, Writer};

use super::{vpi::Vpi, Family};
use crate::{
    cmd::{Engine, Journal, Loan},
    icm::{
        self,
        commands::{CloseHca, ConfSpecialQp, InitHca, QueryDevLim, RunFw, UnmapFa},
        query_fw, watch_health, Area, Described, Hca, Hcr, Interrupts, Pool, Pools, Residence,
    },
    params,
    pci::{Card, CardState, REGISTER_BAR_SIZE, UAR_BAR},
    prelude::*,
    queue::RecordPool,
    Folder,
};
use commands::{ConnectxHcr, ModStatCfg, QueryHca};
use core::marker::PhantomData;
use kernel::page::PAGE_SHIFT;
use kext::pci::Function;
use prm::{
    checked::{Features, Firmware, Format, Limits, Location},
    cmd::cap,
    connectx::{self as layout, bmme},
    profile::Plan,
};

/// The card's UARs have this size, whatever the host's pages have.
const UAR_SHIFT: usize = 12;
/// The two sizes that a slot in an EQ or a CQ can have.
pub(crate) const SHORT_STRIDE: usize = 32;
const LONG_STRIDE: usize = 64;
/// INIT_HCA has the size of a cache line in units of this many bytes.
const CACHE_LINE_UNIT: u32 = 16;

/// What a PCI id says of a chip.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Generation {
    /// ConnectX and ConnectX-2, which can sense a port's type whatever their firmware says.
    Early,
    Third,
}

pub(crate) struct Mlx4 {
    pub(crate) features: Features,
    /// The clock's register.
    pub(crate) clock: Option<Location>,
    /// The clock's rate in kHz; 0 if there is none.
    clock_khz: Atomic<u32>,
    /// The firmware answers the subnet manager itself, so the driver does not see what that sets.
    pub(crate) is_secure_host: bool,
    eq_registers: eq::EqRegisters,
    ports: KVec<port::Port>,
    /// The firmware has SENSE_PORT.
    has_sensing: bool,
    // In teardown order.
    pub(crate) xrcds: Arc<Pool>,
    records: Arc<RecordPool<()>>,
    hca: Hca,
    _firmware: Area<UnmapFa>,
}

/// The size of a slot in an EQ or a CQ. `long` is the capability that offers 64 bytes.
fn stride(limits: &Limits, long: u64) -> usize {
    match limits.has(long) && params::ENABLE_64B_CQE_EQE.get() != 0 {
        true => LONG_STRIDE,
        false => SHORT_STRIDE,
    }
}

/// The number by which contexts name the UAR that is page `page` of its BAR.
pub(crate) fn uar_number(page: u32) -> u32 {
    page << (PAGE_SHIFT - UAR_SHIFT)
}

/// Asks for the clock's rate. A failure has been logged, and gives 0.
fn query_clock_khz(engine: &Engine, features: &Features) -> u32 {
    match features.has_clock.then(|| engine.run(&QueryHca {})) {
        Some(Ok(reply)) => Firmware::clock_khz(&reply),
        _ => 0,
    }
}

/// The input of INIT_HCA, which tells the card where its tables are.
fn tables(limits: &Limits, features: &Features, plan: &Plan) -> Result<layout::InitHca> {
    let cache_line = kext::system::cache_line_size() / CACHE_LINE_UNIT;
    Ok(layout::InitHca {
        version: layout::INIT_HCA_VERSION,
        log_cache_line: cache_line.checked_ilog2().ok_or(EINVAL)?.try_into()?,
        cache_line_valid: true,
        ipoib_checksum: limits.has(cap::IPOIB_CSUM),
        counters: features.has_counters,
        rss_ip_fragments: limits.has(cap::RSS_IP_FRAGMENTS),
        big_endian: cfg!(target_endian = "big"),
        check_av_port: true,
        recoverable_error_event: features.has_cable_events,
        qpc_base: plan.qp.base_256(),
        log_qps: plan.qp.log_count(),
        srqc_base: plan.srq.base_256(),
        log_srqs: plan.srq.log_count(),
        cqc_base: plan.cq.base_256(),
        log_cqs: plan.cq.log_count(),
        cqe_64: stride(limits, cap::CQE_64) == LONG_STRIDE,
        eqe_64: stride(limits, cap::EQE_64) == LONG_STRIDE,
        altc_base: plan.qp_alternate.base,
        auxc_base: plan.qp_extension.base,
        eqc_base: plan.eq.base_256(),
        log_eqs: plan.eq.log_count(),
        rdmarc_base: plan.responder.base_256(),
        log_rdmarc_per_qp: plan.rdb_per_qp.trailing_zeros().try_into()?,
        mc_base: plan.mcg.base,
        log_mc_entry_size: plan.mcg.entry_size.trailing_zeros().try_into()?,
        log_mc_hash_size: plan.mcg.log_count() - 1,
        log_mc_table_size: plan.mcg.log_count(),
        unicast_steering: features.has_b0_steering,
        mpt_base: plan.mpt.base,
        windows: limits.has(cap::MEMORY_WINDOW) || features.has_memory(bmme::WINDOW_TYPE_2),
        log_mpts: plan.mpt.log_count(),
        mtt_base: plan.mtt.base,
        cmpt_base: plan.cmpt.base,
        log_uars: uar_number(limits.uars.max).trailing_zeros().try_into()?,
        ..Default::default()
    })
}

impl Mlx4 {
    pub(crate) fn clock_khz(&self) -> u32 {
        self.clock_khz.load(Relaxed)
    }
}

impl Family for Mlx4 {
    const HAS_DUMP: bool = true;

    type Chip = Generation;
    type Ownership = function::Ownership;
    type Interrupts = Interrupts<Self>;
    type Ports = Loan<ConfSpecialQp>;

    fn attach(function: Arc<Function>, _: Generation) -> Result<Arc<Card>> {
        Card::new(
            function,
            REGISTER_BAR_SIZE,
            &[UAR_BAR],
            function::ResetMethod,
        )
    }

    fn take_ownership(card: &Arc<Card>) -> Result<function::Ownership> {
        function::Ownership::take(card)
    }

    // The result is large, and is then made where it is wanted.
    #[inline(always)]
    fn start(
        state: &Arc<CardState>,
        journal: &Arc<Journal>,
        generation: Generation,
    ) -> Result<Self> {
        let transport = Hcr::new(state, ConnectxHcr)?;
        let (card, engine) = (&state.card, &Engine::new(state, journal, transport)?);
        let reply = query_fw(engine)?;
        let clock = Firmware::clock(&reply, card.bar_sizes());
        let firmware = Firmware::connectx(&reply, card.bar_sizes());
        let firmware = firmware.map_err(|error| card.fail(error))?;
        let area = Area::firmware(engine, firmware.pages)?;
        engine.run(&RunFw {})?;
        let watched = watch_health(state, &firmware, function::Errors)?;
        let config = layout::ModStatCfg {
            set_page_size: true,
            log_page_size: 0,
        };
        // This asks for 4 KiB pages. Firmware that refuses may use them already.
        let _ = engine.run(&ModStatCfg { config });

        let reply = engine.run(&QueryDevLim { reply: PhantomData })?;
        let (uar_bar, page_size) = (card.function.bar(UAR_BAR).size, PAGE_SIZE as u64);
        let checked = Limits::connectx(&reply, uar_bar, page_size)
            .and_then(|limits| Ok((limits, Features::new(&reply, &limits, uar_bar, page_size)?)));
        let (limits, features) = checked.map_err(|error| card.fail(error))?;
        let ports = port::query_ports(engine, limits.ports)?;
        let mut port_limits = KVec::new();
        for port in &ports {
            port_limits.push(port.offer.limits, GFP_KERNEL)?;
        }
        let eq_registers = eq::EqRegisters::map(&card.function, &firmware, &limits)?;
        engine.make_slots(firmware.commands)?;

        let plan = icm::hca::plan(card, Format::ConnectX, &limits, None)?;
        let pools = Pools::new(engine, &limits, &plan, Residence::Icm, None)?;
        let tables = tables(&limits, &features, &plan)?;
        let open = Loan::give(engine, &InitHca { tables }, CloseHca {})?;
        let clock_khz = query_clock_khz(engine, &features);
        let described = Described {
            firmware,
            limits,
            ports: port_limits,
        };
        let hca = Hca::new::<Self>(engine, described, plan, pools, open, watched)?;
        let queues = hca.plan.qp.count + hca.plan.cq.count + hca.plan.srq.count;
        let xrcds = features.xrcds.reserved..features.xrcds.max;
        Ok(Self {
            features,
            clock,
            clock_khz: Atomic::new(clock_khz),
            is_secure_host: port::delegate_smps(engine, &features)?,
            eq_registers,
            ports,
            has_sensing: limits.has(cap::SENSE_PORT) || generation == Generation::Early,
            xrcds: Pool::new(engine, Residence::Icm, xrcds, &[], 0)?,
            records: RecordPool::new(queues, false)?,
            hca,
            _firmware: area,
        })
    }

    fn vpi(&self) -> Option<&dyn Vpi> {
        Some(self)
    }

    fn start_interrupts(this: &Arc<Self>) -> Result<Interrupts<Self>> {
        Interrupts::new(this)
    }

    /// One command places QP0 and QP1.
    fn start_ports(&self) -> Result<Loan<ConfSpecialQp>> {
        let at = |qpn| ConfSpecialQp { qpn, kind: 0 };
        let special_qps = Loan::give(&self.hca.engine, &at(self.hca.plan.special_qpn), at(0))?;
        for (number, port) in self.ports() {
            self.read_capability_mask(number, port);
            self.prepare_port(number)?;
        }
        Ok(special_qps)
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
