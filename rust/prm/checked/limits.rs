// SPDX-License-Identifier: GPL-2.0

//! QUERY_DEV_LIM, QUERY_DEV_CAP and QUERY_PORT.

use super::{power, require, Checked, Format};
use crate::{connectx, infinihost};

/// The most event queues that a driver uses on each family.
pub(super) const INFINIHOST_EQS: u32 = 32;
const CONNECTX_EQS: u32 = 128;
/// Entries that a ConnectX send queue keeps free, at the smallest stride.
const CONNECTX_SPARE_WQES: u32 = 2048 / 64 + 1;
/// ConnectX keeps its first 4 KiB UARs for event queues.
const CONNECTX_EQ_UARS: u32 = 128;
/// An entry of a scatter or gather list, and also the header of a receive WQE.
pub(super) const SGE_SIZE: u32 = 16;
/// The bytes before the gather list in an InfiniHost's WQE for a datagram.
const DATAGRAM_OVERHEAD: u32 = 64;

/// How many objects of a kind a card can have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Supply {
    /// The first numbers, which the firmware keeps.
    pub reserved: u32,
    /// The most, with the reserved ones: a power of two.
    pub max: u32,
}

/// The size in bytes of an entry of each context table: a power of two, or 0 with no such table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EntrySizes {
    /// A queue pair.
    pub qp: u32,
    /// Its extension: EQPC on InfiniHost, AUXC on ConnectX.
    pub qp_extension: u32,
    /// Its alternate path.
    pub qp_alternate: u32,
    /// One read or atomic that it is serving.
    pub responder: u32,
    /// A shared receive queue.
    pub srq: u32,
    /// A completion queue.
    pub cq: u32,
    /// An event queue.
    pub eq: u32,
    /// A region or window.
    pub mpt: u32,
    /// The cMPT entry of a ConnectX queue.
    pub cmpt: u32,
    /// A UAR's scratch space.
    pub uar_scratch: u32,
    /// A multicast group.
    pub mcg: u32,
}

/// What a port can do. Codes are those of the PortInfo attribute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortLimits {
    /// Entries in the GID table.
    pub gids: u16,
    /// Entries in the P_Key table.
    pub pkeys: u16,
    /// The largest MTU.
    pub mtu: u8,
    /// The link widths.
    pub width: u8,
    /// The virtual lanes.
    pub vls: u8,
}

macro_rules! port_limits {
    ($raw:ident) => {
        PortLimits {
            // A path has seven bits for each index.
            gids: power!($raw.log_max_gids, 0..=7)? as u16,
            pkeys: power!($raw.log_max_pkeys, 0..=7)? as u16,
            mtu: require!($raw.max_mtu, |mtu| (1..=5).contains(&mtu))?,
            width: $raw.max_port_width,
            vls: $raw.max_vl,
        }
    };
}

impl PortLimits {
    /// The limits of every port of an InfiniHost.
    pub fn infinihost(raw: &infinihost::QueryDevLim) -> Checked<Self> {
        Ok(port_limits!(raw))
    }
}

/// What a ConnectX's port can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortOffer {
    /// Its limits. RoCE uses the same tables of GIDs and P_Keys.
    pub limits: PortLimits,
    /// It can run InfiniBand.
    pub infiniband: bool,
    /// It can run Ethernet.
    pub ethernet: bool,
    /// The firmware prefers Ethernet.
    pub suggests_ethernet: bool,
    /// The firmware wants its type to follow the cable.
    pub senses_by_default: bool,
    /// Its own Ethernet address.
    pub mac: u64,
    /// The largest Ethernet MTU.
    pub ethernet_mtu: u16,
    /// Log2 of the entries in its MAC table: at most 7.
    pub log_macs: u8,
    /// The same for its VLAN table.
    pub log_vlans: u8,
}

impl PortOffer {
    /// Checks QUERY_PORT's reply.
    pub fn new(raw: &connectx::QueryPort) -> Checked<Self> {
        let log_most = connectx::PORT_TABLE_ENTRIES.ilog2() as u8;
        // Only InfiniBand needs an InfiniBand MTU.
        let raw = connectx::QueryPort {
            max_mtu: if raw.infiniband { raw.max_mtu } else { 1 },
            ..*raw
        };
        Ok(Self {
            limits: port_limits!(raw),
            infiniband: raw.infiniband,
            ethernet: raw.ethernet,
            suggests_ethernet: raw.suggest_ethernet,
            senses_by_default: raw.default_sense,
            mac: raw.mac,
            ethernet_mtu: raw.ethernet_mtu,
            log_macs: raw.log_max_macs.min(log_most),
            log_vlans: raw.log_max_vlans.min(log_most),
        })
    }
}

/// What a card can do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// Bits of [`crate::cmd::cap`].
    pub flags: u64,
    /// The number of ports: 1 or 2.
    pub ports: u8,
    /// Queue pairs.
    pub qps: Supply,
    /// Shared receive queues.
    pub srqs: Supply,
    /// Completion queues.
    pub cqs: Supply,
    /// Event queues.
    pub eqs: Supply,
    /// Regions and windows.
    pub mpts: Supply,
    /// Protection domains.
    pub pds: Supply,
    /// UARs, of the host's page size.
    pub uars: Supply,
    /// The MTT entries that the firmware keeps; on Tavor, segments.
    pub reserved_mtts: u32,
    /// The sizes of contexts.
    pub entry: EntrySizes,
    /// The bytes of context memory that the card can address; 0 on Tavor.
    pub max_icm: u64,
    /// The smallest page of a region.
    pub min_page_size: u32,
    /// The entries of a work queue, with those that the card needs kept free.
    pub max_wqes: u32,
    /// WQEs in a work queue.
    pub max_qp_wr: u32,
    /// WQEs in a shared receive queue.
    pub max_srq_wr: u32,
    /// Entries in a completion queue.
    pub max_cqes: u32,
    /// Entries in a scatter or gather list.
    pub max_sge: u32,
    /// Entries in a shared receive's scatter list.
    pub max_srq_sge: u32,
    /// The size of a send WQE; on InfiniHost, of any.
    pub max_wqe_size: u32,
    /// The reads and atomics that a queue pair has outstanding.
    pub max_requester: u32,
    /// Log2 of the longest message.
    pub log_max_message: u8,
    /// The code for the longest delay before an acknowledgement.
    pub ack_delay: u8,
    /// A bit for each static rate.
    pub static_rates: u16,
}

macro_rules! entry_size {
    ($raw:ident.$field:ident) => {
        u32::from(require!($raw.$field, |size| size.is_power_of_two() && size <= 4096)?)
    };
}

macro_rules! supply {
    ($raw:ident, $reserved:ident, $max:ident, $most:expr) => {{
        let max = power!($raw.$max, 1..=31)?.min($most);
        Supply {
            reserved: power!($raw.$reserved, 0..u64::from(max.trailing_zeros()))?,
            max,
        }
    }};
}

/// The fields that both families have.
macro_rules! common {
    ($raw:ident, $uar_bar:expr, $page_size:expr, $eqs:expr) => {{
        let fits = |log: u64| log < 12 && 1 << (20 + log) <= $uar_bar;
        let uar_area = 1u64 << (20 + require!($raw.log_uar_area_mib, fits)?);
        let pds = require!($raw.log_max_pds, |log| log >= 5)?.min(15);
        Limits {
            flags: $raw.flags.into(),
            ports: require!($raw.num_ports, |ports| ports == 1 || ports == 2)?,
            // ConnectX marks an XRC target with bit 23 of its number.
            qps: supply!($raw, log_reserved_qps, log_max_qps, 1 << 23),
            cqs: supply!($raw, log_reserved_cqs, log_max_cqs, 1 << 24),
            eqs: supply!($raw, log_reserved_eqs, log_max_eqs, $eqs),
            // Sinai keeps a copy of bit 3 of an index in bit 23.
            mpts: {
                let max = 1 << require!($raw.log_max_mpts, |log| log > 0)?.min(23);
                Supply {
                    reserved: power!(
                        $raw.log_reserved_mpts,
                        0..u64::from(u32::trailing_zeros(max))
                    )?,
                    max,
                }
            },
            srqs: match u64::from($raw.flags) & crate::cmd::cap::SRQ {
                0 => Supply::default(),
                _ => supply!($raw, log_reserved_srqs, log_max_srqs, 1 << 24),
            },
            pds: Supply {
                reserved: $raw.reserved_pds.into(),
                max: 1 << pds,
            },
            uars: Supply {
                reserved: $raw.reserved_uars.into(),
                max: (uar_area / $page_size.max(4096)) as u32,
            },
            reserved_mtts: power!($raw.log_reserved_mtts, 0..=15)?,
            min_page_size: power!(
                $raw.log_min_page_size,
                0..=u64::from($page_size.max(4096).trailing_zeros().min(31))
            )?,
            max_wqes: power!($raw.log_max_qp_size, 6..=16)?,
            max_srq_wr: power!($raw.log_max_srq_size, 0..=16)?,
            max_cqes: power!($raw.log_max_cq_size, 1..=24)? - 1,
            max_requester: power!($raw.log_max_requester_per_qp, 0..=7)?,
            max_sge: require!($raw.max_sq_sg, |count| count >= 4)?.into(),
            max_wqe_size: require!($raw.max_sq_desc_size, |size| (256..=1024).contains(&size))?
                .into(),
            ack_delay: $raw.local_ca_ack_delay,
            static_rates: $raw.stat_rate_support,
            entry: EntrySizes {
                qp: entry_size!($raw.qpc_entry_size),
                cq: entry_size!($raw.cqc_entry_size),
                eq: entry_size!($raw.eqc_entry_size),
                srq: match u64::from($raw.flags) & crate::cmd::cap::SRQ {
                    0 => 0,
                    _ => entry_size!($raw.srqc_entry_size),
                },
                ..EntrySizes::default()
            },
            ..Limits::default()
        }
    }};
}

impl Limits {
    /// Checks an InfiniHost's reply, given the size of BAR 2 and of the host's pages.
    pub fn infinihost(
        raw: &infinihost::QueryDevLim,
        format: Format,
        uar_bar: u64,
        page_size: u64,
    ) -> Checked<Self> {
        let mut limits = common!(raw, uar_bar, page_size, INFINIHOST_EQS);
        limits.uars.reserved += 1;
        limits.log_max_message = 31;
        limits.entry.qp_extension = entry_size!(raw.eqpc_entry_size);
        limits.entry.uar_scratch =
            require!(raw.uar_scratch_entry_size, |size| size <= 4096)?.into();
        limits.entry.responder = infinihost::RDB_ENTRY_SIZE as u32;
        limits.entry.mcg = infinihost::MGM_ENTRY_SIZE as u32;

        if format == Format::Tavor {
            limits.entry.mpt = infinihost::TAVOR_MPT_ENTRY_SIZE as u32;
            limits.max_wqes -= 1;
            limits.max_srq_wr -= 1;
        } else {
            let receive = require!(raw.max_rq_desc_size, |size| size >= 256)?;
            limits.max_wqe_size = limits.max_wqe_size.min(receive.into());
            limits.max_sge = limits
                .max_sge
                .min(require!(raw.max_rq_sg, |count| count >= 4)?.into());
            limits.entry.mpt = entry_size!(raw.mpt_entry_size);
            limits.max_icm = raw.max_icm_size;
        }
        limits.max_qp_wr = limits.max_wqes;
        let list = limits.max_wqe_size - DATAGRAM_OVERHEAD;
        limits.max_sge = limits.max_sge.min(list / SGE_SIZE);
        limits.max_srq_sge = match format {
            // Tavor's SRQ WQEs are a power of two long.
            Format::Tavor => limits
                .max_sge
                .min((limits.max_wqe_size / 2 + 1).next_power_of_two() / SGE_SIZE - 1),
            _ => limits.max_sge,
        };
        Ok(limits)
    }

    /// Checks a ConnectX's reply, given the size of BAR 2 and of the host's pages.
    pub fn connectx(raw: &connectx::QueryDevCap, uar_bar: u64, page_size: u64) -> Checked<Self> {
        let mut limits = common!(raw, uar_bar, page_size, CONNECTX_EQS);
        let page_size = page_size.max(4096);

        // Each reserved UAR has the doorbells of four event queues, and we need two queues.
        let uars = require!(raw.reserved_uars, |uars| uars * 4 + 2
            <= limits.eqs.max.into())?;
        limits.eqs.reserved = limits.eqs.reserved.max(u32::from(uars) * 4);
        limits.uars.reserved = (u64::from(CONNECTX_EQ_UARS) * 4096).div_ceil(page_size) as u32;

        let receive_sge = u32::from(require!(raw.max_rq_sg, |count| (4..=128).contains(&count))?);
        limits.max_sge = limits.max_sge.min(receive_sge);
        limits.max_srq_sge = receive_sge - 1;

        limits.max_qp_wr = limits.max_wqes - CONNECTX_SPARE_WQES;
        limits.max_srq_wr -= 1;
        limits.log_max_message = require!(raw.log_max_message, |log| (12..=31).contains(&log))?;

        limits.max_icm = raw.max_icm_size;

        require!(raw.mtt_entry_size, |size| size == 8)?;
        limits.entry = EntrySizes {
            qp_extension: entry_size!(raw.auxc_entry_size),
            qp_alternate: entry_size!(raw.altc_entry_size),
            responder: entry_size!(raw.rdmarc_entry_size),
            mpt: entry_size!(raw.mpt_entry_size),
            cmpt: entry_size!(raw.cmpt_entry_size),
            mcg: 1024,
            ..limits.entry
        };

        Ok(limits)
    }

    /// Whether the card has any of these bits of [`crate::cmd::cap`].
    pub fn has(&self, flags: u64) -> bool {
        self.flags & flags != 0
    }
}
