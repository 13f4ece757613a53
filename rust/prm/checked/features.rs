// SPDX-License-Identifier: GPL-2.0

//! What QUERY_DEV_CAP says of the features that only ConnectX has.

use super::{limits::SGE_SIZE, power, Checked, Limits, Supply};
use crate::{cmd::cap, connectx};

/// A context has 16 bits for an XRC domain.
const MAX_XRCDS: u32 = 1 << 16;

/// ConnectX's write-combining registers for short sends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlueFlame {
    /// The size of one; 0 if there are none.
    pub size: u16,
    /// How many lie in a page.
    pub per_page: u16,
}

/// What a ConnectX can do beyond its [`Limits`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    /// Bits of [`connectx::bmme`].
    pub memory_flags: u32,
    /// XRC domains.
    pub xrcds: Supply,
    /// The bytes that can be received into a WQE.
    pub max_inline_receive: u32,
    /// Log2 of the longest segmented send; 0 if there are none.
    pub log_max_lso: u8,
    /// The L_Key that covers all DMA addresses.
    pub reserved_lkey: u32,
    /// The BlueFlame registers.
    pub blueflame: BlueFlame,
    /// There is a clock.
    pub has_clock: bool,
    /// Processes may map it.
    pub may_map_clock: bool,
    /// Each port has error counters of its own.
    pub has_port_counters: bool,
    /// The firmware can report a bad cable.
    pub has_cable_events: bool,
    /// The firmware has MAD_DEMUX.
    pub has_mad_demux: bool,
    /// A port management event tells of a new SL-to-VL table.
    pub has_sl_to_vl_events: bool,
    /// Ethernet frames are steered by the multicast table. Otherwise the steering is A0.
    pub has_b0_steering: bool,
    /// RoCE v2, beside v1.
    pub has_roce_v2: bool,
    /// There are two counter sets for each port.
    pub has_counters: bool,
    /// An Ethernet QP can refuse the multicast frames that its own counter set sent.
    pub has_source_check: bool,
    /// Pause frames are counted.
    pub has_pause_statistics: bool,
    /// RSS hashes by Toeplitz. Firmware that names no function does.
    pub has_toeplitz: bool,
    /// SET_PORT takes an interface's address.
    pub takes_user_mac: bool,
    /// See [`connectx::REASSIGNS_MAC`].
    pub reassigns_mac: bool,
}

impl Features {
    /// Checks the reply that gave `limits`, given the size of BAR 2 and of the host's pages.
    pub fn new(
        raw: &connectx::QueryDevCap,
        limits: &Limits,
        uar_bar: u64,
        page_size: u64,
    ) -> Checked<Self> {
        let page_size = page_size.max(4096);
        let mut blueflame = BlueFlame::default();
        // The BlueFlame pages follow the UARs, one for each.
        if raw.blueflame && u64::from(limits.uars.max) * page_size * 2 <= uar_bar {
            let size = power!(raw.log_blueflame_size, 6..=12)?;
            let per_page =
                (1u64 << raw.log_blueflame_per_page.min(15)).min(page_size / u64::from(size));
            blueflame = BlueFlame {
                size: size as u16,
                per_page: per_page as u16,
            };
        }
        Ok(Self {
            memory_flags: raw.bmme_flags,
            xrcds: Supply {
                reserved: u32::from(raw.reserved_xrcds) + 1,
                max: MAX_XRCDS,
            },
            max_inline_receive: u32::from(raw.max_rq_sg) * SGE_SIZE,
            log_max_lso: raw.log_max_gso_size,
            reserved_lkey: raw.reserved_lkey,
            blueflame,
            has_clock: raw.timestamps,
            may_map_clock: raw.map_clock_to_user,
            has_port_counters: raw.flags3 & connectx::DIAGNOSTICS_BY_PORT != 0,
            has_cable_events: raw.flags3 & connectx::CABLE_EVENTS != 0,
            has_mad_demux: raw.mad_demux,
            has_b0_steering: limits.has(cap::UC_STEERING) && limits.has(cap::MC_STEERING),
            has_roce_v2: raw.bmme_flags & connectx::bmme::ROCE_V2 != 0,
            // The last set is the sink.
            has_counters: limits.has(cap::COUNTERS)
                && raw.max_counters > 2 * u32::from(limits.ports),
            has_source_check: raw.flags2 & connectx::flags2::LOOPBACK_SOURCE_CHECK != 0,
            has_pause_statistics: raw.flags2 & connectx::flags2::PAUSE_STATISTICS != 0,
            has_toeplitz: raw.rss_toeplitz || !raw.rss_xor,
            takes_user_mac: raw.user_mac,
            reassigns_mac: raw.flags3 & connectx::REASSIGNS_MAC != 0,
            has_sl_to_vl_events: raw.sl_to_vl_event && limits.has(cap::PORT_MANAGEMENT_EVENT),
        })
    }

    /// Whether the card has all of these bits of [`connectx::bmme`].
    pub fn has_memory(&self, flags: u32) -> bool {
        self.memory_flags & flags == flags
    }
}
