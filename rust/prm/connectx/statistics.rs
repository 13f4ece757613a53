// SPDX-License-Identifier: GPL-2.0

//! The traffic counters of DUMP_ETH_STATS and QUERY_IF_STAT.

use crate::{
    layout,
    layout::{Place, Value},
};

/// The priorities of a VLAN tag.
pub const PRIORITIES: usize = 8;
/// In QUERY_IF_STAT's input modifier, beside the counter set's index: clear it.
pub const COUNTER_SET_CLEAR: u32 = 1 << 31;

/// A counter for each priority, then one for frames with no tag. They lie `STRIDE` bytes apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ByPriority<const STRIDE: usize>(pub [u64; PRIORITIES + 1]);

impl<const STRIDE: usize> ByPriority<STRIDE> {
    /// The count for all frames.
    pub fn total(&self) -> u64 {
        self.0.iter().fold(0, |sum, &count| sum.wrapping_add(count))
    }

    fn place(of_all: Place, index: usize) -> Place {
        Place::Bits {
            offset: of_all.offset() + index * STRIDE,
            high: 63,
            low: 0,
        }
    }
}

impl<const STRIDE: usize> Value for ByPriority<STRIDE> {
    const ZERO: Self = Self([0; PRIORITIES + 1]);
    const BITS: usize = PRIORITIES * STRIDE * 8 + 64;

    fn read(bytes: &[u8], place: Place) -> Self {
        Self(core::array::from_fn(|i| Self::place(place, i).get(bytes)))
    }

    fn write(&self, bytes: &mut [u8], place: Place) {
        for (i, &count) in self.0.iter().enumerate() {
            Self::place(place, i).set(bytes, count);
        }
    }
}

layout! {
    /// DUMP_ETH_STATS's input modifier.
    pub struct StatisticsModifier[4] {
        /// Reply with a [`PauseStatistics`] for each priority, not with [`PortStatistics`].
        flow_control: bool = 0x00[12],
        /// Clear the counters.
        clear: bool = 0x00[8],
        /// The port.
        port: u8 = 0x00[7:0],
    }

    /// DUMP_ETH_STATS's reply, without the counts of frames by size.
    pub struct PortStatistics[0xbac] {
        /// Frames received that were longer than the port's frame size.
        rx_too_long: ByPriority<8> = 0x288,
        /// Broadcast frames received.
        rx_broadcast: ByPriority<8> = 0x2d0,
        /// Multicast frames received.
        rx_multicast: ByPriority<8> = 0x318,
        /// The bytes of sound frames received.
        rx_bytes: ByPriority<24> = 0x3b8,
        /// Sound frames received.
        rx_frames: ByPriority<24> = 0x480,
        /// Frames whose length field is valid, but not their length.
        rx_in_range_length_errors: u64 = 0x578[63:0],
        /// Frames whose length field is too large.
        rx_out_of_range_length_errors: u64 = 0x580[63:0],
        /// Frames with a coding error.
        rx_pcs_errors: u64 = 0x590[63:0],
        /// Frames to send that were longer than the port's frame size.
        tx_too_long: ByPriority<8> = 0x868,
        /// Broadcast frames sent.
        tx_broadcast: ByPriority<8> = 0x8b8,
        /// Multicast frames sent.
        tx_multicast: ByPriority<8> = 0x908,
        /// The bytes of frames sent.
        tx_bytes: ByPriority<24> = 0x9b8,
        /// Frames sent.
        tx_frames: ByPriority<24> = 0xa98,
        /// Frames that were too long and had a wrong FCS.
        rx_jabbers: u32 = 0xb88[31:0],
        /// Frames of a valid length with a wrong FCS.
        rx_fcs_errors: u32 = 0xb8c[31:0],
        /// Frames below 64 bytes with a wrong FCS.
        rx_runts: u32 = 0xb90[31:0],
        /// Frames below 64 bytes with a right one.
        rx_too_short: u32 = 0xb94[31:0],
        /// Frames dropped on receipt.
        rx_dropped: u32 = 0xb98[31:0],
        /// Frames dropped for want of a receive WQE.
        rx_overflows: u32 = 0xb9c[31:0],
        /// Frames dropped for their length.
        rx_length_errors: u32 = 0xba0[31:0],
        /// Frames that could not be sent.
        tx_dropped: u32 = 0xba8[31:0],
    }

    /// One priority's pause frames. Without PFC all priorities have the same counts.
    pub struct PauseStatistics[0x40] {
        /// Pause frames received.
        rx_frames: u64 = 0x00[63:0],
        /// The microseconds that they asked for.
        rx_duration: u64 = 0x08[63:0],
        /// The pauses that they ended.
        rx_transitions: u64 = 0x10[63:0],
        /// Pause frames sent.
        tx_frames: u64 = 0x18[63:0],
        /// The microseconds that they asked for.
        tx_duration: u64 = 0x20[63:0],
        /// The pauses that they ended.
        tx_transitions: u64 = 0x28[63:0],
    }

    /// QUERY_IF_STAT's reply: the traffic of the QPs that name a counter set.
    pub struct CounterSet[0x30] {
        /// 0 if the counters are these four.
        mode: u8 = 0x00[7:0],
        /// Frames received.
        rx_frames: u64 = 0x10[63:0],
        /// Their bytes.
        rx_bytes: u64 = 0x18[63:0],
        /// Frames sent.
        tx_frames: u64 = 0x20[63:0],
        /// Their bytes.
        tx_bytes: u64 = 0x28[63:0],
    }
}
