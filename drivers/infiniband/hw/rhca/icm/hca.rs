// SPDX-License-Identifier: GPL-2.0

//! What a card has once INIT_HCA has run: its limits, its tables, and the kernel's UAR and PD.

use super::{
    commands::{CloseHca, QueryAdapter, QueryFw, SetIcmSize, UnmapIcmAux},
    mtt::MttTable,
    Area, Groups, MgmOps, MttWriter, Number, Pool, Residence,
};
use crate::{
    cmd::{Command, Engine, Loan},
    params,
    pci::{Card, CardState, ErrorBuffer, Health, Watched, UAR_BAR},
    prelude::*,
    queue::Doorbells,
};
use core::marker::PhantomData;
use kext::io::Registers;
use prm::{
    checked::{Adapter, Firmware, Format, Limits, Memory, PortLimits},
    cmd::ICM_PAGE_SHIFT,
    profile::{Host, Plan, SPECIAL_QPS},
};

// A control MPT (cMPT), where a card has one, has a quarter for each kind of queue.
const CMPT_QPS: u8 = 0;
const CMPT_SRQS: u8 = 1;
const CMPT_CQS: u8 = 2;
const CMPT_EQS: u8 = 3;

/// Runs QUERY_FW, which is the first command whose reply comes by DMA.
pub(crate) fn query_fw<L: Layout>(engine: &Engine) -> Result<L> {
    let reply: L = engine.run(&QueryFw { reply: PhantomData })?;
    match reply == L::default() {
        true => Err(engine.card().fail(
            "QUERY_FW's reply is all zeros, so the card's DMA seems not to reach memory; check the IOMMU",
        )),
        false => Ok(reply),
    }
}

/// Sizes the context tables by the module's parameters, and places them in `attached` memory, or
/// else in ICM.
#[inline(never)]
pub(crate) fn plan(
    card: &Card,
    format: Format,
    limits: &Limits,
    attached: Option<Memory>,
) -> Result<KBox<Plan>> {
    let memory = attached.unwrap_or(Memory {
        start: 0,
        size: limits.max_icm,
    });
    let host = Host {
        page_size: PAGE_SIZE as u64,
        pages: kext::system::total_pages() as u64,
        frugal: kext::system::is_kdump(),
    };
    let request = params::profile().map_err(|error| card.fail(error))?;
    let plan = Plan::new(format, limits, &request, host, memory);
    Ok(KBox::new(
        plan.map_err(|error| card.fail(error))?,
        GFP_KERNEL,
    )?)
}

/// Watches the firmware's error buffer, if it has one, with the family's `check`.
pub(crate) fn watch_health<H: Health>(
    state: &Arc<CardState>,
    firmware: &Firmware,
    check: fn(ErrorBuffer) -> H,
) -> Result<Option<Watched>> {
    let watch = |place| state.watch(check(ErrorBuffer::map(&state.card, place)?));
    firmware.errors.map(watch).transpose()
}

/// The numbers of each kind of object, with their tables.
pub(crate) struct Pools {
    pub(crate) qps: Arc<Pool>,
    pub(crate) srqs: Arc<Pool>,
    pub(crate) cqs: Arc<Pool>,
    pub(crate) eqs: Arc<Pool>,
    pub(crate) mpts: Arc<Pool>,
    /// The half of the multicast table that holds the hash chains.
    pub(crate) mcgs: Arc<Pool>,
    pub(crate) pds: Arc<Pool>,
    pub(crate) uars: Arc<Pool>,
    pub(crate) mtts: Arc<MttTable>,
    /// Dropped last: the firmware needs it while any ICM is mapped.
    _auxiliary: Option<Area<UnmapIcmAux>>,
}

impl Pools {
    /// Makes the pools, and maps the entries that the firmware keeps for itself. Tables in attached
    /// memory need an `mtt_writer`.
    #[inline(never)]
    pub(crate) fn new(
        engine: &Arc<Engine>,
        limits: &Limits,
        plan: &Plan,
        residence: Residence,
        mtt_writer: Option<KBox<dyn MttWriter>>,
    ) -> Result<KBox<Self>> {
        let auxiliary = (residence != Residence::AttachedMemory)
            .then(|| Area::auxiliary(engine, engine.run(&SetIcmSize { bytes: plan.size })?.0))
            .transpose()?;
        let cmpt = |quarter, table| plan.cmpt_quarter(quarter, table, PAGE_SIZE as u64);
        let pool =
            |first, end, tables: &[_]| Pool::new(engine, residence, first..end, tables, first);
        let whole =
            |first, end, tables: &[_]| Pool::new(engine, residence, first..end, tables, end);
        let qp_tables = [
            plan.qp,
            plan.qp_extension,
            plan.qp_alternate,
            plan.responder,
            cmpt(CMPT_QPS, &plan.qp),
        ];
        let srq_tables = [plan.srq, cmpt(CMPT_SRQS, &plan.srq)];
        let cq_tables = [plan.cq, cmpt(CMPT_CQS, &plan.cq)];
        let eq_tables = [plan.eq, cmpt(CMPT_EQS, &plan.eq)];
        let pools = Self {
            qps: pool(plan.special_qpn + SPECIAL_QPS, plan.qp.count, &qp_tables)?,
            srqs: pool(limits.srqs.reserved, plan.srq.count, &srq_tables)?,
            cqs: pool(limits.cqs.reserved, plan.cq.count, &cq_tables)?,
            eqs: whole(limits.eqs.reserved, plan.eq.count, &eq_tables)?,
            mpts: pool(limits.mpts.reserved, plan.mpt.count, &[plan.mpt])?,
            // The firmware clears this table in INIT_HCA.
            mcgs: whole(plan.mcg.count / 2, plan.mcg.count, &[plan.mcg])?,
            pds: pool(limits.pds.reserved, limits.pds.max, &[])?,
            uars: pool(limits.uars.reserved, limits.uars.max, &[])?,
            mtts: MttTable::new(engine, plan, mtt_writer)?,
            _auxiliary: auxiliary,
        };
        Ok(KBox::new(pools, GFP_KERNEL)?)
    }

    /// How many QPs, SRQs, CQs and MPT entries there are.
    pub(crate) fn objects(&self) -> u32 {
        let used = [&self.qps, &self.srqs, &self.cqs, &self.mpts].map(|pool| pool.used());
        used.into_iter().fold(0, u32::saturating_add)
    }
}

/// What the firmware has said of the card.
pub(crate) struct Described {
    pub(crate) firmware: Firmware,
    pub(crate) limits: Limits,
    /// The ports, from port 1 on.
    pub(crate) ports: KVec<PortLimits>,
}

pub(crate) struct Hca {
    // Its large parts are boxed, as it is moved several times on a stack of 16 KiB.
    pub(crate) firmware: KBox<Firmware>,
    pub(crate) limits: KBox<Limits>,
    /// The ports, from port 1 on.
    pub(crate) ports: KVec<PortLimits>,
    pub(crate) plan: KBox<Plan>,
    pub(crate) adapter: Adapter,

    // In teardown order.
    pub(crate) groups: Groups,
    /// The PD of the driver's own queues.
    pub(crate) pd: Arc<Number>,
    pub(crate) doorbells: Doorbells,
    /// The UAR that has `doorbells`.
    pub(crate) uar: Number,
    _watched: Option<Watched>,
    _open: Loan<CloseHca>,
    pub(crate) pools: KBox<Pools>,
    pub(crate) engine: Arc<Engine>,
}

impl Hca {
    /// Runs a command whose reply is not needed.
    pub(crate) fn run(&self, command: &impl Command) -> Result {
        self.engine.run(command).map(drop)
    }

    pub(crate) fn card(&self) -> &Card {
        self.engine.card()
    }

    pub(crate) fn state(&self) -> &CardState {
        &self.engine.state
    }

    /// A [`Self::buffer`] that a queue and its mapping share.
    pub(crate) fn queue_buffer(&self, size: u32) -> Result<Arc<Buffer>> {
        Ok(Arc::new(self.buffer(size as usize)?, GFP_KERNEL)?)
    }

    /// Takes a card that INIT_HCA has `open`ed. A failure drops the arguments from the last to the
    /// first, which is their teardown order.
    pub(crate) fn new<F: MgmOps>(
        engine: &Arc<Engine>,
        described: Described,
        plan: KBox<Plan>,
        pools: KBox<Pools>,
        open: Loan<CloseHca>,
        watched: Option<Watched>,
    ) -> Result<Self> {
        let (card, page) = (engine.card(), PAGE_SIZE as u64);
        let adapter = Adapter::new(&engine.run(&QueryAdapter {})?);
        let uar = pools.uars.alloc();
        let uar = uar.map_err(|_| card.fail("unusable log_uar_area_mib: no UAR is left"))?;
        let doorbells = Registers::map(&card.function, UAR_BAR, u64::from(uar.value) * page, page)?;
        let pd = Arc::new(pools.pds.alloc()?, GFP_KERNEL)?;
        Ok(Self {
            groups: Groups::new::<F>(engine, &plan, &pools.mcgs)?,
            firmware: KBox::new(described.firmware, GFP_KERNEL)?,
            limits: KBox::new(described.limits, GFP_KERNEL)?,
            ports: described.ports,
            plan,
            adapter,
            pd,
            doorbells: Doorbells::new(doorbells, &engine.state),
            uar,
            _watched: watched,
            _open: open,
            pools,
            engine: engine.clone(),
        })
    }

    /// Allocates the memory of a kernel queue, in pages that the card can have.
    pub(crate) fn buffer(&self, size: usize) -> Result<Buffer> {
        let align = self.limits.min_page_size.max(1 << ICM_PAGE_SHIFT);
        Buffer::aligned(&self.engine.card().function, size, align as usize)
    }
}
