// SPDX-License-Identifier: GPL-2.0

//! Owns the places that INIT_HCA gives the context tables, and their checks.

use crate::{
    card::outcome::{require, Outcome},
    profile::{limit, Chip, Profile},
};
use prm::{cmd::MAILBOX_SIZE, connectx, infinihost, Layout};
use std::ops::Range;

/// A base that shares its word with a size is counted in these.
const BASE_UNIT: u64 = 256;
/// Object numbers have 24 bits.
const MAX_LOG_COUNT: u8 = 24;
/// As ConnectX's `log_eqs`: the EQ table serves all functions, and QUERY_FUNC gives this one's share.
const SYSTEM_EQS: u8 = 0x1f;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Qp,
    Cq,
    Srq,
    Eq,
    Mpt,
    Mgm,
}

/// A table with one entry for each object of a kind.
#[derive(Clone, Copy, Debug)]
pub struct Table {
    pub name: &'static str,
    pub kind: Kind,
    pub base: u64,
    pub entry: u64,
}

impl Table {
    pub fn address(&self, index: u32) -> u64 {
        self.base.wrapping_add(self.entry * u64::from(index))
    }
}

/// How many objects of a kind there are, and how many of them firmware keeps.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    pub log_count: u8,
    pub reserved: u32,
}

/// How far apart a ring's entries are, and where the 32 bytes that count lie in each.
#[derive(Clone, Copy, Debug)]
pub struct EntryFormat {
    pub stride: u64,
    pub offset: u64,
}

impl EntryFormat {
    const PLAIN: Self = Self {
        stride: 32,
        offset: 0,
    };

    fn new(wide: bool, log_stride: u8) -> Self {
        match (wide, log_stride) {
            (_, 1..) => Self {
                stride: 32 << log_stride,
                offset: 0,
            },
            (true, 0) => Self {
                stride: 64,
                offset: 32,
            },
            (false, 0) => Self::PLAIN,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Placement {
    pub tables: Vec<Table>,
    /// By [`Kind`].
    extents: [Extent; 6],
    pub mpt_base: u64,
    pub mpt_entry: u64,
    pub mtt_base: u64,
    pub mgm_entry: usize,
    pub hash_size: u32,
    pub uar_shift: u32,
    /// Mem-free: where the UARs' doorbell records start, and the bytes that each UAR has.
    pub records: (u64, u64),
    pub eqe: EntryFormat,
    pub cqe: EntryFormat,
    pub sinai_keys: bool,
    pub check_av_port: bool,
    pub checksums: bool,
    pub b0_steering: bool,
    pub counter_sets: bool,
    system_eqs: bool,
}

impl Default for Placement {
    fn default() -> Self {
        Self {
            tables: Vec::new(),
            extents: Default::default(),
            mpt_base: 0,
            mpt_entry: 0,
            mtt_base: 0,
            mgm_entry: 0,
            hash_size: 1,
            uar_shift: 12,
            records: (0, 0),
            eqe: EntryFormat::PLAIN,
            cqe: EntryFormat::PLAIN,
            sinai_keys: false,
            check_av_port: false,
            checksums: false,
            b0_steering: false,
            counter_sets: false,
            system_eqs: false,
        }
    }
}

/// The part that both families' mailboxes have under the same names.
macro_rules! common {
    ($profile:expr, $init:expr, $log_eqs:expr, $mpt_entry:expr) => {{
        let (profile, init) = ($profile, $init);
        let mut extents = [Extent::default(); 6];
        let counts = [
            (
                Kind::Qp,
                init.log_qps,
                limit!(profile, log_max_qps),
                1 << limit!(profile, log_reserved_qps),
            ),
            (
                Kind::Cq,
                init.log_cqs,
                limit!(profile, log_max_cqs),
                1 << limit!(profile, log_reserved_cqs),
            ),
            (
                Kind::Srq,
                init.log_srqs,
                limit!(profile, log_max_srqs),
                1 << limit!(profile, log_reserved_srqs),
            ),
            (
                Kind::Eq,
                $log_eqs,
                limit!(profile, log_max_eqs),
                1 << limit!(profile, log_reserved_eqs),
            ),
            (
                Kind::Mpt,
                init.log_mpts,
                limit!(profile, log_max_mpts),
                1 << limit!(profile, log_reserved_mpts),
            ),
            (Kind::Mgm, init.log_mc_table_size, MAX_LOG_COUNT.into(), 0),
        ];
        for (kind, log_count, most, reserved) in counts {
            require!(
                u64::from(log_count) <= most && log_count <= MAX_LOG_COUNT,
                Parameter,
                EXCEED_LIM,
                "2^{log_count} {kind:?} contexts, with a limit of 2^{most}"
            );
            extents[kind as usize] = Extent {
                log_count,
                reserved,
            };
        }
        let log_mgm = u32::from(init.log_mc_entry_size);
        require!(
            (6..=MAILBOX_SIZE.ilog2()).contains(&log_mgm),
            Parameter,
            BAD_PARAM,
            "multicast entries of 2^{log_mgm} bytes"
        );
        require!(
            init.log_uar_page_size <= 8,
            Parameter,
            BAD_PARAM,
            "UARs of 2^{} pages",
            init.log_uar_page_size
        );
        require!(
            !init.big_endian,
            Parameter,
            BAD_PARAM,
            "the host is not big-endian"
        );
        let table = |name, kind, base, entry| Table {
            name,
            kind,
            base,
            entry,
        };
        Placement {
            tables: vec![
                table(
                    "QP",
                    Kind::Qp,
                    init.qpc_base * BASE_UNIT,
                    limit!(profile, qpc_entry_size),
                ),
                table(
                    "CQ",
                    Kind::Cq,
                    init.cqc_base * BASE_UNIT,
                    limit!(profile, cqc_entry_size),
                ),
                table(
                    "SRQ",
                    Kind::Srq,
                    init.srqc_base * BASE_UNIT,
                    limit!(profile, srqc_entry_size),
                ),
                table(
                    "EQ",
                    Kind::Eq,
                    init.eqc_base * BASE_UNIT,
                    limit!(profile, eqc_entry_size),
                ),
                table("MPT", Kind::Mpt, init.mpt_base, $mpt_entry),
                table("multicast", Kind::Mgm, init.mc_base, 1 << log_mgm),
            ],
            extents,
            mpt_base: init.mpt_base,
            mpt_entry: $mpt_entry,
            mtt_base: init.mtt_base,
            mgm_entry: 1 << log_mgm,
            uar_shift: 12 + u32::from(init.log_uar_page_size),
            check_av_port: init.check_av_port,
            ..Placement::default()
        }
    }};
}

impl Placement {
    pub fn infinihost(profile: &Profile, init: &infinihost::InitHca) -> Outcome<Self> {
        let mpt_entry = match profile.chip {
            Chip::Tavor => infinihost::Mpt::SIZE as u64,
            _ => profile.dev_lim.mpt_entry_size.into(),
        };
        require!(
            init.log_uarc_pages <= 20,
            Parameter,
            BAD_PARAM,
            "2^{} pages of doorbell records for a UAR",
            init.log_uarc_pages
        );
        let mut placement = Self {
            hash_size: init.mc_hash_size.into(),
            records: (init.uarc_base, 4096 << init.log_uarc_pages),
            sinai_keys: init.sinai_key_optimization,
            checksums: init.ipoib_checksum != 0,
            ..common!(profile, init, init.log_eqs, mpt_entry)
        };
        // The manual and iPXE read this field as a count. ib_mthca's reading is never less.
        placement.extents[Kind::Eq as usize].reserved = profile.dev_lim.log_reserved_eqs.into();
        placement.add(
            "extended QP",
            Kind::Qp,
            init.eqpc_base,
            profile.dev_lim.eqpc_entry_size.into(),
        );
        Ok(placement)
    }

    pub fn connectx(profile: &Profile, init: &connectx::InitHca) -> Outcome<Self> {
        let caps = &profile.dev_cap;
        require!(
            init.version == connectx::INIT_HCA_VERSION,
            Parameter,
            BAD_PARAM,
            "version {}",
            init.version
        );
        require!(
            !init.recoverable_error_event || caps.flags3 & connectx::CABLE_EVENTS != 0,
            Parameter,
            BAD_PARAM,
            "this firmware has no recoverable error event"
        );
        require!(
            !init.flow_steering,
            Parameter,
            BAD_PARAM,
            "the model has no managed flow steering"
        );
        require!(
            u64::from(init.log_rdmarc_per_qp) <= limit!(profile, log_max_responder_per_qp).min(16),
            Parameter,
            EXCEED_LIM,
            "2^{} reads in progress on a QP",
            init.log_rdmarc_per_qp
        );
        let offered = |wanted: bool, flag: u64| !wanted || caps.flags & flag != 0;
        require!(
            offered(init.eqe_64, prm::cmd::cap::EQE_64)
                && offered(init.cqe_64, prm::cmd::cap::CQE_64),
            Parameter,
            BAD_PARAM,
            "64-byte entries were not offered"
        );
        require!(
            (init.log_eqe_stride == 0 || caps.eqe_stride)
                && (init.log_cqe_stride == 0 || caps.cqe_stride),
            Parameter,
            BAD_PARAM,
            "entries a cache line apart were not offered"
        );
        let system_eqs = init.log_eqs == SYSTEM_EQS;
        require!(
            !system_eqs || (init.num_system_eqs != 0 && init.num_system_eqs == caps.num_system_eqs),
            Parameter,
            BAD_PARAM,
            "{} system EQs, where firmware has {}",
            init.num_system_eqs,
            caps.num_system_eqs
        );
        let log_eqs = match system_eqs {
            true => caps.log_max_eqs,
            false => init.log_eqs,
        };
        let mut placement = Self {
            hash_size: 1 << init.log_mc_hash_size,
            eqe: EntryFormat::new(init.eqe_64, init.log_eqe_stride),
            cqe: EntryFormat::new(init.cqe_64, init.log_cqe_stride),
            checksums: init.ipoib_checksum,
            b0_steering: init.unicast_steering,
            counter_sets: init.counters,
            system_eqs,
            ..common!(profile, init, log_eqs, u64::from(caps.mpt_entry_size))
        };
        placement.add(
            "alternate path",
            Kind::Qp,
            init.altc_base,
            caps.altc_entry_size.into(),
        );
        placement.add(
            "auxiliary QP",
            Kind::Qp,
            init.auxc_base,
            caps.auxc_entry_size.into(),
        );
        // iPXE answers no reads, and leaves this table at 0.
        if (init.rdmarc_base, init.log_rdmarc_per_qp) != (0, 0) {
            placement.add(
                "RDMARC",
                Kind::Qp,
                init.rdmarc_base * BASE_UNIT,
                u64::from(caps.rdmarc_entry_size) << init.log_rdmarc_per_qp,
            );
        }
        let entry = u64::from(caps.cmpt_entry_size);
        for (quarter, kind) in (0..).zip([Kind::Qp, Kind::Srq, Kind::Cq, Kind::Eq]) {
            placement.add(
                "cMPT",
                kind,
                init.cmpt_base
                    .wrapping_add((quarter * entry) << connectx::CMPT_SHIFT),
                entry,
            );
        }
        Ok(placement)
    }

    fn add(&mut self, name: &'static str, kind: Kind, base: u64, entry: u64) {
        self.tables.push(Table {
            name,
            kind,
            base,
            entry,
        });
    }

    /// Checks that the tables lie in `room`, and that none overlaps another.
    pub fn check(&self, room: Range<u64>) -> Outcome {
        let entries = self.count(Kind::Mgm);
        require!(
            (1..=entries).contains(&self.hash_size),
            Parameter,
            BAD_PARAM,
            "the hash reaches {} of {entries} multicast entries",
            self.hash_size
        );
        // A driver that does without a kind of object leaves its table at 0, with one entry.
        let mut tables = Vec::from_iter(
            self.tables
                .iter()
                .filter(|table| self.count(table.kind) > 1),
        );
        tables.sort_by_key(|table| table.base);
        let (mut free, mut before) = (room.start, "the start of context memory");
        for Table {
            name,
            kind,
            base,
            entry,
        } in tables
        {
            let end = base.saturating_add(entry * u64::from(self.count(*kind)));
            require!(
                *base >= free,
                Parameter,
                BAD_PARAM,
                "the {name} table at {base:#x} overlaps {before}"
            );
            // mlx4_core leaves room for 128 EQs, maps all of the system's, and firmware takes that.
            let may_pass = self.system_eqs && *kind == Kind::Eq && *base < room.end;
            require!(
                end <= room.end || may_pass,
                Parameter,
                BAD_PARAM,
                "the {name} table ends at {end:#x}, past {:#x}",
                room.end
            );
            (free, before) = (end, name);
        }
        require!(
            room.contains(&self.mtt_base),
            Parameter,
            BAD_PARAM,
            "the MTT is at {:#x}",
            self.mtt_base
        );
        Ok(())
    }

    /// For mlx5, whose firmware keeps its contexts to itself. An object's number is its index.
    pub fn without_tables(profile: &Profile) -> Self {
        let extent = Extent {
            log_count: MAX_LOG_COUNT,
            reserved: 0,
        };
        Self {
            extents: [extent; 6],
            checksums: profile.mlx5.hca_cap.ipoib_offloads,
            ..Self::default()
        }
    }

    pub fn count(&self, kind: Kind) -> u32 {
        1 << self.extents[kind as usize].log_count
    }

    pub fn reserved(&self, kind: Kind) -> u32 {
        self.extents[kind as usize].reserved
    }

    /// An object's index. The bits of its number above that are the driver's to choose.
    pub fn index(&self, kind: Kind, number: u32) -> u32 {
        number & (self.count(kind) - 1)
    }
}
