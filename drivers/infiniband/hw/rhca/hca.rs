// SPDX-License-Identifier: GPL-2.0

//! A card whose firmware runs, and the resources that it has.

use crate::{
    board::{Chip, UAR_BAR},
    card::{Card, Watched},
    cmd::{
        commands::{CloseHca, QueryAdapter, QueryFw, SetIcmSize, UnmapIcmAux},
        Loan,
    },
    connectx,
    eq::EventHal,
    icm::{Area, Number, Pool},
    infinihost,
    mtt::MttTable,
    params,
    record::KernelRecords,
    verbs::{
        cq::CqHal,
        device::DeviceHal,
        mr::MemoryHal,
        port::{Port, PortHal},
        qp::QpHal,
        recv::RecvHal,
        send::SendHal,
        srq::SrqHal,
    },
};
use core::marker::PhantomData;
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};
use kext::io::Registers;
use prm::{
    checked::{Adapter, Firmware, Format, Limits, Memory, PortLimits, Unusable},
    cmd::Opcode,
    profile::{Host, Plan, SPECIAL_QPS},
    Layout,
};

/// All that differs between InfiniHost and ConnectX. Dropping it stops the firmware.
pub(crate) trait Family:
    DeviceHal
    + PortHal
    + EventHal
    + MemoryHal
    + CqHal
    + SrqHal
    + QpHal
    + SendHal
    + RecvHal
    + Send
    + Sync
{
    /// Tells the card where its tables are, with INIT_HCA.
    fn open(&self, card: &Arc<Card>, limits: &Limits, plan: &Plan) -> Result<Loan<CloseHca>>;

    /// Lets the firmware answer the SMPs that it keeps from the host. Returns whether it keeps them,
    /// which is called secure host mode.
    fn delegate_smps(&self, _card: &Card, _limits: &Limits) -> Result<bool> {
        Ok(false)
    }

    /// The number by which contexts name the UAR that is page `page` of the BAR.
    fn uar_number(&self, page: u32) -> u32;
}

/// What a family knows once its firmware runs.
pub(crate) struct Started {
    pub(crate) firmware: Firmware,
    pub(crate) limits: Limits,
    /// The InfiniBand ports, from port 1 on.
    pub(crate) ports: KVec<PortLimits>,
    pub(crate) memory: Memory,
    pub(crate) family: KBox<dyn Family>,
    pub(crate) watched: Option<Watched>,
}

/// Runs QUERY_FW, which is the first command whose reply comes by DMA.
pub(crate) fn query_fw<L: Layout>(card: &Card) -> Result<L> {
    let reply: L = card.run(&QueryFw { reply: PhantomData })?;
    match reply == L::default() {
        true => Err(card.refuse(
            "QUERY_FW's reply is all zeros, so the card's DMA seems not to reach memory; check the IOMMU",
        )),
        false => Ok(reply),
    }
}

/// The numbers of each kind of object.
pub(crate) struct Pools {
    pub(crate) qps: Arc<Pool>,
    pub(crate) srqs: Arc<Pool>,
    pub(crate) cqs: Arc<Pool>,
    pub(crate) eqs: Arc<Pool>,
    pub(crate) mpts: Arc<Pool>,
    /// The entries for multicast hash chains.
    pub(crate) mcgs: Arc<Pool>,
    pub(crate) pds: Arc<Pool>,
    pub(crate) xrcds: Arc<Pool>,
    pub(crate) uars: Arc<Pool>,
    pub(crate) mtts: Arc<MttTable>,
}

impl Pools {
    /// Makes the pools, and maps the entries that the firmware keeps for itself.
    fn new(card: &Arc<Card>, limits: &Limits, plan: &Plan) -> Result<Self> {
        let cmpt = |quarter, table| plan.cmpt_quarter(quarter, table, PAGE_SIZE as u64);
        let pool = |first, end, tables: &[_]| Pool::new(card, first..end, tables, first);
        let qp_tables = [
            plan.qp,
            plan.qp_extension,
            plan.qp_alternate,
            plan.responder,
            cmpt(0, &plan.qp),
        ];
        Ok(Self {
            qps: pool(plan.special_qpn + SPECIAL_QPS, plan.qp.count, &qp_tables)?,
            srqs: pool(
                limits.srqs.reserved,
                plan.srq.count,
                &[plan.srq, cmpt(1, &plan.srq)],
            )?,
            cqs: pool(
                limits.cqs.reserved,
                plan.cq.count,
                &[plan.cq, cmpt(2, &plan.cq)],
            )?,
            eqs: Pool::new(
                card,
                limits.eqs.reserved..plan.eq.count,
                &[plan.eq, cmpt(3, &plan.eq)],
                plan.eq.count,
            )?,
            mpts: pool(limits.mpts.reserved, plan.mpt.count, &[plan.mpt])?,
            mcgs: Pool::new(
                card,
                plan.mcg.count / 2..plan.mcg.count,
                &[plan.mcg],
                // The firmware clears the table in INIT_HCA.
                plan.mcg.count,
            )?,
            pds: pool(limits.pds.reserved, limits.pds.max, &[])?,
            xrcds: pool(limits.xrcds.reserved, limits.xrcds.max, &[])?,
            uars: pool(limits.uars.reserved, limits.uars.max, &[])?,
            mtts: MttTable::new(card, plan)?,
        })
    }

    /// How many QPs, SRQs, CQs and MPT entries there are.
    pub(crate) fn objects(&self) -> u32 {
        [&self.qps, &self.srqs, &self.cqs, &self.mpts]
            .iter()
            .map(|pool| pool.used())
            .fold(0, u32::saturating_add)
    }
}

pub(crate) struct Hca {
    pub(crate) limits: Limits,
    pub(crate) plan: Plan,
    pub(crate) firmware: Firmware,
    pub(crate) adapter: Adapter,
    pub(crate) ports: KVec<Port>,
    /// The driver does not see what the subnet manager sets.
    pub(crate) is_secure_host: bool,

    // In teardown order.
    /// The protection domain of the driver's own queues.
    pub(crate) pd: Arc<Number>,
    pub(crate) records: Arc<KernelRecords>,
    /// The doorbell page of the kernel's queues.
    pub(crate) doorbells: Registers,
    pub(crate) uar: Number,
    _watched: Option<Watched>,
    _open: Loan<CloseHca>,
    pub(crate) pools: Pools,
    _auxiliary: Option<Area<UnmapIcmAux>>,
    pub(crate) family: KBox<dyn Family>,
    pub(crate) card: Arc<Card>,
}

impl Hca {
    pub(crate) fn new(card: Arc<Card>) -> Result<Arc<Self>> {
        let Started {
            firmware,
            limits,
            ports: port_limits,
            memory,
            family,
            watched,
        } = match card.chip {
            Chip::ConnectX => connectx::start(&card)?,
            _ => infinihost::start(&card)?,
        };
        card.prepare_events(&firmware)?;

        let host = Host {
            page_size: PAGE_SIZE as u64,
            pages: kext::system::total_pages() as u64,
            frugal: kext::system::is_kdump(),
        };
        let request = params::profile().map_err(|error| card.refuse(error))?;
        let plan = Plan::new(card.format(), &limits, &request, host, memory)
            .map_err(|error| card.refuse(error))?;
        let auxiliary = match card.format() {
            Format::Tavor => None,
            _ => {
                let pages = Unusable {
                    field: "aux_pages",
                    value: card.run(&SetIcmSize { bytes: plan.size })?.0,
                };
                Some(Area::new(
                    &card,
                    Opcode::MAP_ICM_AUX,
                    pages,
                    UnmapIcmAux {},
                )?)
            }
        };
        let pools = Pools::new(&card, &limits, &plan)?;
        let open = family.open(&card, &limits, &plan)?;
        let adapter = Adapter::new(&card.run(&QueryAdapter {})?);
        let is_secure_host = family.delegate_smps(&card, &limits)?;

        let uar = pools
            .uars
            .alloc()
            .map_err(|_| card.refuse("unusable log_uar_area_mib: no UAR is left"))?;
        let page = PAGE_SIZE as u64;
        let doorbells = Registers::map(&card.function, UAR_BAR, u64::from(uar.value) * page, page)?;
        let records = KernelRecords::new(&card, &plan, uar.value)?;
        let pd = Arc::new(pools.pds.alloc()?, GFP_KERNEL)?;
        let mut ports = KVec::new();
        for limits in port_limits {
            ports.push(Port::new(limits)?, GFP_KERNEL)?;
        }

        let hca = Self {
            limits,
            plan,
            firmware,
            adapter,
            ports,
            is_secure_host,
            pd,
            records,
            doorbells,
            uar,
            _watched: watched,
            _open: open,
            pools,
            _auxiliary: auxiliary,
            family,
            card,
        };
        Ok(Arc::new(hca, GFP_KERNEL)?)
    }

    /// Port `number`, counted from 1.
    pub(crate) fn port(&self, number: u8) -> Result<&Port> {
        self.ports
            .get(usize::from(number).wrapping_sub(1))
            .ok_or(EINVAL)
    }

    /// Rings a 64-bit doorbell in the kernel's UAR.
    #[inline]
    pub(crate) fn ring(&self, offset: usize, doorbell: [u8; 8]) -> Result {
        self.doorbells.write64(offset, u64::from_be_bytes(doorbell))
    }
}
