// SPDX-License-Identifier: GPL-2.0

//! What an mlx5 card can do: choosing among its options, and reading what is then in force.

use super::commands::{QueryHcaCap, SetHcaCap};
use crate::{cmd::Engine, prelude::*};
use kernel::page::PAGE_SHIFT;
use prm::{
    checked::Mlx5Limits,
    mlx5::{self as hw, AtomicCaps, CapabilityPage, EthernetCaps, GeneralCaps},
};

/// Each QP that the firmware allows for costs it memory.
const LOG_MAX_QPS: u8 = 18;
/// The sizes of atomic operands that a QP's context can name: up to 256 bytes.
const ATOMIC_SIZES: u16 = 0x1ff;

pub(crate) struct Capabilities {
    pub(crate) general: GeneralCaps,
    /// All clear if the card has no Ethernet offloads.
    pub(crate) ethernet: EthernetCaps,
    /// All clear if the card has no atomics.
    atomic: AtomicCaps,
    pub(crate) limits: Mlx5Limits,
}

/// Reads a `page` if the card `has` it.
fn read_page<L: Layout>(engine: &Engine, page: CapabilityPage, has: bool) -> Result<L> {
    match has {
        true => Ok(L::decode(
            &engine
                .run(&QueryHcaCap {
                    which: page.current(),
                })?
                .0,
        )),
        false => Ok(L::default()),
    }
}

/// Tells the firmware the sizes of a page, a UAR, a cache line and the tables of P_Keys and QPs; that blocks
/// of commands carry no signature; and that the results of atomics are wanted in the host's byte order.
pub(super) fn choose(engine: &Engine) -> Result {
    let page = CapabilityPage::GENERAL;
    let query = |which| engine.run(&QueryHcaCap { which });
    let mut bytes = query(page.current())?.0;
    let most = GeneralCaps::decode(&query(page.maximum())?.0);
    let current = GeneralCaps::decode(&bytes);
    let general = GeneralCaps {
        command_checksum: hw::CHECKSUM_DISABLED,
        log_uar_page_size: PAGE_SHIFT as u16 - hw::PAGE_SHIFT as u16,
        uar_4k: current.uar_4k || (most.uar_4k && PAGE_SIZE > 1 << hw::PAGE_SHIFT),
        pkey_table_size: 0,
        log_max_qps: most.log_max_qps.min(LOG_MAX_QPS),
        cache_line_128: most.cache_line_128 && kext::system::cache_line_size() >= 128,
        ..current
    };
    general.encode_into(&mut bytes);
    engine.run(&SetHcaCap {
        page,
        bytes: &bytes,
    })?;

    let page = CapabilityPage::ATOMIC;
    if read_page::<AtomicCaps>(engine, page, general.atomic)?.host_endianness {
        let chosen = AtomicCaps {
            requester_endianness: hw::ATOMIC_HOST_ENDIANNESS,
            ..Default::default()
        };
        bytes.fill(0);
        chosen.encode_into(&mut bytes);
        engine.run(&SetHcaCap {
            page,
            bytes: &bytes,
        })?;
    }
    Ok(())
}

impl Capabilities {
    pub(super) fn read(engine: &Engine) -> Result<Self> {
        let general: GeneralCaps = read_page(engine, CapabilityPage::GENERAL, true)?;
        Ok(Self {
            ethernet: read_page(engine, CapabilityPage::ETHERNET, general.ethernet_offloads)?,
            atomic: read_page(engine, CapabilityPage::ATOMIC, general.atomic)?,
            limits: Mlx5Limits::new(&general).map_err(|error| engine.card().fail(error))?,
            general,
        })
    }

    /// The UARs that ALLOC_UAR gives at once: as many as lie in a page of the host.
    pub(crate) fn uars_per_page(&self) -> u32 {
        let most = if self.general.uar_4k {
            PAGE_SIZE as u32 >> hw::PAGE_SHIFT
        } else {
            1
        };
        self.general.uars_per_page.clamp(1, most)
    }

    pub(crate) fn is_infiniband(&self) -> bool {
        self.general.port_type == hw::PORT_TYPE_INFINIBAND
    }

    /// Whether the card has InfiniBand's two atomics, with results in the host's byte order.
    pub(crate) fn has_atomics(&self) -> bool {
        let atomic = &self.atomic;
        atomic.compare_swap
            && atomic.fetch_add
            && atomic.qp_sizes & hw::ATOMIC_SIZE_8 != 0
            && atomic.requester_endianness == hw::ATOMIC_HOST_ENDIANNESS
    }

    /// The `atomic_mode` of a QP that answers atomics, if any can.
    pub(crate) fn atomic_mode(&self) -> Option<u8> {
        let atomic = &self.atomic;
        let has_masked = atomic.masked_compare_swap || atomic.masked_fetch_add;
        match (atomic.qp_sizes & ATOMIC_SIZES).checked_ilog2() {
            Some(log_size) if has_masked => Some((log_size as u8).max(hw::ATOMIC_MODE_8_BYTES)),
            _ => (atomic.compare_swap && atomic.fetch_add).then_some(hw::ATOMIC_MODE_IB),
        }
    }
}
