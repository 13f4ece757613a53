// SPDX-License-Identifier: GPL-2.0

//! How many objects of each kind a card is set up for, and where their contexts lie.

use crate::{
    checked::{Checked, Format, Limits, Memory, Supply, Unusable},
    connectx::CMPT_SHIFT,
    event::LOG_MAX_EQ_SIZE,
};

/// The bytes of doorbell records that each UAR of a mem-free card has.
pub const UARC_SIZE: u32 = 1 << 18;

/// The numbers that are set aside for QP0 and QP1. ConnectX takes all eight.
pub const SPECIAL_QPS: u32 = 8;

/// The EQEs that are handled before the card is told, and that each EQ has to spare for that.
pub const SPARE_EQES: u32 = 128;

/// The objects of each kind that a frugal host wants.
const FRUGAL_OBJECTS: u32 = 512;

/// What the administrator asks for. `None` takes the family's default.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    /// Queue pairs.
    pub qps: Option<u32>,
    /// Reads and atomics that each queue pair serves at once.
    pub rdb_per_qp: Option<u32>,
    /// Completion queues.
    pub cqs: Option<u32>,
    /// Shared receive queues.
    pub srqs: Option<u32>,
    /// Multicast groups.
    pub mcgs: Option<u32>,
    /// Regions and windows.
    pub mpts: Option<u32>,
    /// Segments of MTT entries.
    pub mtt_segments: Option<u32>,
    /// Log2 of the entries in a segment.
    pub log_mtts_per_segment: Option<u32>,
}

/// The facts about the host that a plan depends on.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    /// The size of a page: a power of two from 4 KiB to 256 KiB.
    pub page_size: u64,
    /// The pages of RAM.
    pub pages: u64,
    /// Memory is scarce, as in a kdump kernel, so the defaults are small.
    pub frugal: bool,
}

/// A context table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Table {
    /// Its address, aligned to its size.
    pub base: u64,
    /// The bytes that are set aside for it: whole pages, or 0 if the card has no such table.
    pub size: u64,
    /// The size of an entry.
    pub entry_size: u32,
    /// The number of entries: a power of two, or 0.
    pub count: u32,
}

impl Table {
    /// Log2 of the number of entries.
    pub fn log_count(&self) -> u8 {
        self.count.checked_ilog2().unwrap_or(0) as u8
    }

    /// The address in units of 256 bytes, as INIT_HCA takes some.
    pub fn base_256(&self) -> u64 {
        self.base >> 8
    }
}

/// Why no plan could be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// A parameter is out of range for this card.
    Parameter(Unusable),
    /// The tables need more memory than the card can address.
    TooLarge {
        /// The bytes that they need.
        needed: u64,
        /// The bytes that there are.
        available: u64,
        /// The parameter to lower.
        parameter: &'static str,
    },
}

impl core::fmt::Display for Error {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        match self {
            Self::Parameter(Unusable { field, value }) => {
                write!(f, "{field}={value} is out of range for this card")
            }
            Self::TooLarge {
                needed,
                available,
                parameter,
            } => write!(
                f,
                "the profile needs {} KiB of context memory and the card has {}; lower {parameter}",
                needed / 1024,
                available / 1024
            ),
        }
    }
}

/// Where every context table lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Queue pairs.
    pub qp: Table,
    /// Their extensions.
    pub qp_extension: Table,
    /// ConnectX: their alternate paths.
    pub qp_alternate: Table,
    /// The reads and atomics that they serve. An entry has all of one queue pair's.
    pub responder: Table,
    /// Shared receive queues.
    pub srq: Table,
    /// Completion queues.
    pub cq: Table,
    /// Event queues.
    pub eq: Table,
    /// Regions and windows.
    pub mpt: Table,
    /// Segments of MTT entries.
    pub mtt: Table,
    /// Multicast groups: a hash table, and as many entries again for its chains.
    pub mcg: Table,
    /// ConnectX: the cMPT entries of queues. See [`Plan::cmpt_quarter`].
    pub cmpt: Table,
    /// InfiniHost: scratch space for UARs.
    pub uar_scratch: Table,
    /// Mem-free: the doorbell records of UARs.
    pub uarc: Table,
    /// Mem-free: the two tables for reliable datagrams, which stay empty.
    pub eec: [Table; 2],
    /// The reads and atomics that a queue pair serves at once.
    pub rdb_per_qp: u32,
    /// The first number of the special queue pairs.
    pub special_qpn: u32,
    /// The segments of MTT entries that the firmware keeps.
    pub reserved_mtt_segments: u32,
    /// The bytes that all tables take.
    pub size: u64,
}

/// Rounds a requested count up to a power of two that is above `reserved`, and at most `max`. A
/// default is lowered to fit.
fn count(
    field: &'static str,
    asked: Option<u32>,
    default: u32,
    Supply { reserved, max }: Supply,
) -> Checked<u32> {
    let value = asked.unwrap_or(default.min(max));
    let count = value
        .checked_next_power_of_two()
        .filter(|&count| value > 0 && count > reserved && count <= max);
    count.ok_or(Unusable {
        field,
        value: value.into(),
    })
}

impl Plan {
    /// Sizes the tables, and packs them into `memory`.
    pub fn new(
        format: Format,
        limits: &Limits,
        request: &Request,
        host: Host,
        memory: Memory,
    ) -> Result<Self, Error> {
        let mut plan = Self::size(format, limits, request, host).map_err(Error::Parameter)?;
        let Self {
            qp,
            qp_extension,
            qp_alternate,
            responder,
            srq,
            cq,
            eq,
            mpt,
            mtt,
            mcg,
            cmpt,
            uar_scratch,
            uarc,
            eec: [eec, eeec],
            size,
            ..
        } = &mut plan;
        let mut tables = [
            qp,
            qp_extension,
            qp_alternate,
            responder,
            srq,
            cq,
            eq,
            mpt,
            mtt,
            mcg,
            cmpt,
            uar_scratch,
            uarc,
            eec,
            eeec,
        ];

        // Sizes are powers of two, so largest first leaves each aligned, with no gaps.
        for log in (0..u64::BITS).rev() {
            for table in tables.iter_mut().filter(|table| table.size == 1 << log) {
                table.base = memory.start.wrapping_add(*size);
                *size += table.size;
            }
        }
        if plan.size > memory.size {
            return Err(Error::TooLarge {
                needed: plan.size,
                available: memory.size,
                parameter: plan.costliest(request, plan.size - memory.size),
            });
        }
        Ok(plan)
    }

    /// The parameter behind the most memory. One that was set comes first, if it is behind more than
    /// the `excess`.
    fn costliest(&self, request: &Request, excess: u64) -> &'static str {
        let qps = [
            self.qp,
            self.qp_extension,
            self.qp_alternate,
            self.responder,
        ];
        // Of two with the same cost, the later is named.
        let costs = [
            ("rdb_per_qp", request.rdb_per_qp, self.responder.size),
            (
                "num_qp",
                request.qps,
                qps.iter().map(|table| table.size).sum(),
            ),
            ("num_cq", request.cqs, self.cq.size),
            ("num_srq", request.srqs, self.srq.size),
            ("num_mcg", request.mcgs, self.mcg.size),
            ("num_mpt", request.mpts, self.mpt.size),
            (
                "log_mtts_per_seg",
                request.log_mtts_per_segment,
                self.mtt.size,
            ),
            ("num_mtt", request.mtt_segments, self.mtt.size),
        ];
        let costliest = costs
            .into_iter()
            .max_by_key(|&(_, asked, bytes)| (asked.is_some() && bytes > excess, bytes));
        costliest.map_or("", |(name, ..)| name)
    }

    fn size(format: Format, limits: &Limits, request: &Request, host: Host) -> Checked<Self> {
        let any = |reserved, max| Supply { reserved, max };
        let (log_qps, rdb_per_qp, log_srqs, log_mpts, segment_logs) = match format {
            Format::Tavor => (16, 4, 24, 17, 3..=5),
            Format::MemFree => (16, 4, 24, 17, 1..=5),
            Format::ConnectX => (18, 16, 16, 19, 0..=7),
        };
        let log_segment = request
            .log_mtts_per_segment
            .unwrap_or(if format == Format::ConnectX { 0 } else { 3 });
        if !segment_logs.contains(&log_segment) {
            return Err(Unusable {
                field: "log_mtts_per_seg",
                value: log_segment.into(),
            });
        }
        let most_segments = 1 << (31 - log_segment);
        let (segments, reserved_mtt_segments) = match format {
            Format::Tavor => (1 << 20, limits.reserved_mtts),
            // The card writes its own entries, so they must not share a cache line with ours.
            Format::MemFree => (
                1 << 20,
                limits.reserved_mtts.max(32).div_ceil(1 << log_segment),
            ),
            // Enough to register all of RAM twice.
            Format::ConnectX => (
                (host.pages.saturating_mul(2) >> log_segment).clamp(1 << 20, most_segments.into())
                    as u32,
                limits.reserved_mtts.max(32).div_ceil(1 << log_segment),
            ),
        };

        // A count is rounded up, so a frugal one leaves room for at least `FRUGAL_OBJECTS`.
        let count = |field, asked, default: u32, supply: Supply| {
            let few = supply.reserved.saturating_add(FRUGAL_OBJECTS);
            count(
                field,
                asked,
                if host.frugal {
                    default.min(few)
                } else {
                    default
                },
                supply,
            )
        };
        let special_qpn = limits.qps.reserved.next_multiple_of(SPECIAL_QPS);
        let qps = count(
            "num_qp",
            request.qps,
            1 << log_qps,
            any(special_qpn + SPECIAL_QPS, limits.qps.max),
        )?;
        let rdb_per_qp = count("rdb_per_qp", request.rdb_per_qp, rdb_per_qp, any(0, 128))?;
        let srqs = match limits.srqs.max {
            0 => 0,
            _ => count("num_srq", request.srqs, 1 << log_srqs, limits.srqs)?,
        };
        // An EQ has room for an event from each CQ. Reserved CQs raise none, which pays for the spare.
        let most_cqs = 1 << (LOG_MAX_EQ_SIZE - u8::from(limits.cqs.reserved < SPARE_EQES));
        let cqs = count(
            "num_cq",
            request.cqs,
            1 << 16,
            any(limits.cqs.reserved, limits.cqs.max.min(most_cqs)),
        )?;
        let mpts = count("num_mpt", request.mpts, 1 << log_mpts, limits.mpts)?;
        let segments = count(
            "num_mtt",
            request.mtt_segments.or(host
                .frugal
                .then_some(reserved_mtt_segments.saturating_add(1 << 14))),
            segments,
            any(reserved_mtt_segments, most_segments),
        )?;
        let mcgs = count("num_mcg", request.mcgs, 1 << 13, any(1, 1 << 16))?;

        let table = |entry_size: u32, count: u32| {
            let size = match u64::from(entry_size) * u64::from(count) {
                0 => 0,
                bytes => bytes.next_power_of_two().max(host.page_size),
            };
            Table {
                base: 0,
                size,
                entry_size,
                count,
            }
        };
        let (entry, memfree) = (&limits.entry, u32::from(format == Format::MemFree));
        Ok(Self {
            qp: table(entry.qp, qps),
            qp_extension: table(entry.qp_extension, qps),
            qp_alternate: table(entry.qp_alternate, qps),
            responder: table(entry.responder * rdb_per_qp, qps),
            srq: table(entry.srq, srqs),
            cq: table(entry.cq, cqs),
            eq: table(entry.eq, limits.eqs.max),
            mpt: table(entry.mpt, mpts),
            mtt: table(8 << log_segment, segments),
            mcg: table(entry.mcg, mcgs),
            cmpt: table(entry.cmpt, 4 << CMPT_SHIFT),
            uar_scratch: table(entry.uar_scratch, limits.uars.max),
            uarc: table(UARC_SIZE * memfree, limits.uars.max),
            eec: [table(memfree, 1); 2],
            rdb_per_qp,
            special_qpn,
            reserved_mtt_segments,
            size: 0,
        })
    }

    /// The part of the cMPT for `objects`, which are quarter 0 (queue pairs), 1 (shared receive
    /// queues), 2 (completion queues) or 3 (event queues).
    pub fn cmpt_quarter(&self, quarter: u8, objects: &Table, page_size: u64) -> Table {
        let entry_size = u64::from(self.cmpt.entry_size);
        Table {
            base: self.cmpt.base + ((u64::from(quarter) * entry_size) << CMPT_SHIFT),
            size: (entry_size * u64::from(objects.count)).next_multiple_of(page_size),
            entry_size: self.cmpt.entry_size,
            count: objects.count,
        }
    }
}
