// SPDX-License-Identifier: GPL-2.0

//! What only a netdev asks of a ConnectX. This file has the key for its frames, the clock, and a
//! port's own settings.

pub(crate) mod cq;
pub(crate) mod module;
pub(crate) mod qp;
pub(crate) mod rx;
pub(crate) mod steering;
pub(crate) mod tx;

use super::{
    commands::{QueryCounterSet, QueryPort},
    port::Port,
    Mlx4,
};
use crate::{
    cmd::{commands, Args, Boxed, Bytes, Done, Loan},
    hw::vpi::MAX_PORTS,
    icm::{commands::CloseIb, Mpt, MptOps, Number, PortOps, Region, Rights},
    prelude::*,
    queue::Owners,
};
use core::ops::Range;
use kext::io::Registers;
use prm::{
    cmd::Opcode,
    connectx::{
        self as layout, CounterSet, Pause, PauseStatistics, PortGeneral, PortSetting,
        PortStatistics, StatisticsModifier, PRIORITIES, VLAN_FILTER_SIZE,
    },
    packet::{Mac, FCS_SIZE},
};

/// How often the clock is read before its high word must have stayed the same.
const CLOCK_TRIES: usize = 10;

commands! {
    SetPort<L> { port: u8, setting: PortSetting, settings: L } = SET_IB on port -> Done, |c, inbox| {
        inbox.put(&c.settings)?;
        let modifier = layout::SetPortModifier { setting: c.setting, port: c.port };
        Args::new(0, u32::from_be_bytes(modifier.encode()), layout::SET_PORT_ETHERNET)
    };
    SetVlanFilter<'a> { port: u8, bits: &'a [u8] } = SET_VLAN_FLTR on port -> Done, |c, inbox| {
        inbox.bytes(c.bits)?;
        Args::about(c.port)
    };
    DumpStatistics { port: u8, clear: bool }
        = DUMP_ETH_STATS on port -> Boxed<{ PortStatistics::SIZE }>, |c, _| {
        statistics_args(c.port, c.clear, false)
    };
    DumpPauses { port: u8, clear: bool }
        = DUMP_ETH_STATS on port -> Bytes<{ PRIORITIES * PauseStatistics::SIZE }>, |c, _| {
        statistics_args(c.port, c.clear, true)
    };
}

fn statistics_args(port: u8, clear: bool, flow_control: bool) -> Args {
    let modifier = StatisticsModifier {
        flow_control,
        clear,
        port,
    };
    Args::about(u32::from_be_bytes(modifier.encode()))
}

/// What a card's netdevs share.
pub(crate) struct Ethernet {
    // In teardown order.
    _region: Mpt,
    /// The key of a region that covers every DMA address.
    lkey: u32,
    pd: Number,
    /// For each port: it has given up its MAC address, and the other has not heard. See
    /// [`Wire::take_lost_address`].
    lost_address: [Atomic<bool>; MAX_PORTS],
    pub(crate) owners: Arc<Owners>,
    pub(crate) hw: Arc<Mlx4>,
}

impl Ethernet {
    pub(crate) fn new(hw: &Arc<Mlx4>, owners: &Arc<Owners>) -> Result<Arc<Self>> {
        let pd = hw.hca.pools.pds.alloc()?;
        let region = Region {
            pd: pd.value,
            rights: Rights {
                local_write: true,
                ..Default::default()
            },
            mtt: None,
            iova: 0,
            length: u64::MAX,
        };
        let region = Mpt::for_region(&**hw, &region)?;
        let this = Self {
            lkey: Mlx4::public_key(region.stored_key),
            _region: region,
            pd,
            lost_address: [const { Atomic::new(false) }; MAX_PORTS],
            owners: owners.clone(),
            hw: hw.clone(),
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }

    /// The card's clock, if it has one whose rate is known.
    pub(crate) fn clock(&self) -> Result<Option<ClockRegister>> {
        let Some(place) = self.hw.clock.filter(|_| self.hw.clock_khz() != 0) else {
            return Ok(None);
        };
        let (function, size) = (&self.hw.hca.card().function, size_of::<u64>() as u64);
        Ok(Some(ClockRegister {
            register: Registers::map(function, place.bar, place.offset, size)?,
            hw: self.hw.clone(),
        }))
    }
}

/// The counter that stamps CQEs.
pub(crate) struct ClockRegister {
    register: Registers,
    hw: Arc<Mlx4>,
}

impl ClockRegister {
    /// Reads it, in any context.
    pub(crate) fn cycles(&self) -> Result<u64> {
        let read = || {
            for _ in 0..CLOCK_TRIES {
                let high = self.register.read32(0)?;
                let low = self.register.read32(size_of::<u32>())?;
                if self.register.read32(0)? == high {
                    return Ok((u64::from(high) << u32::BITS) | u64::from(low));
                }
            }
            Err(EIO)
        };
        self.hw.hca.state().unless_stopped(read).ok_or(EIO)?
    }
}

/// One Ethernet port of a card, as commands name it.
#[derive(Clone)]
pub(crate) struct Wire {
    pub(crate) card: Arc<Ethernet>,
    pub(crate) port: u8,
}

impl Wire {
    pub(crate) fn hw(&self) -> &Arc<Mlx4> {
        &self.card.hw
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.hw().hca.state().is_stopped()
    }

    pub(crate) fn hw_port(&self) -> Result<&Port> {
        self.hw().port(self.port)
    }

    /// The completion vectors that are this port's. A card with few shares them.
    pub(crate) fn vectors(&self) -> Range<usize> {
        let all = self.card.owners.vectors.len();
        match all / self.hw().ports().count().max(1) {
            0 => 0..all,
            each => each * usize::from(self.port - 1)..each * usize::from(self.port),
        }
    }

    fn set(&self, setting: PortSetting, settings: impl Layout) -> Result {
        let port = self.port;
        self.hw().hca.run(&SetPort {
            port,
            setting,
            settings,
        })
    }

    /// Sets the longest frame, and the pause frames that are obeyed and sent.
    pub(crate) fn configure(&self, mtu: u32, rx_pause: Pause, tx_pause: Pause) -> Result {
        let has_roce_v2 = self.hw().features.has_roce_v2;
        let general = PortGeneral {
            set_frame_size: true,
            frame_size: (rx::frame_size(mtu) + FCS_SIZE as u32).try_into()?,
            set_rx_pause: true,
            rx_pause,
            set_tx_pause: true,
            tx_pause,
            set_roce_mode: has_roce_v2,
            roce_mode: layout::ROCE_V1_AND_V2 * u8::from(has_roce_v2),
            ..Default::default()
        };
        self.set(PortSetting::GENERAL, general)
    }

    /// Tells the firmware the interface's MTU, which it only reports.
    pub(crate) fn report_mtu(&self, mtu: u32) -> Result {
        let general = PortGeneral {
            set_user_mtu: true,
            user_mtu: mtu.try_into()?,
            ..Default::default()
        };
        self.set(PortSetting::GENERAL, general)
    }

    /// The same for its address, if the firmware takes that. A failure is only logged.
    pub(crate) fn report_address(&self, user_mac: Mac) {
        let general = PortGeneral {
            set_user_mac: true,
            user_mac,
            ..Default::default()
        };
        if self.hw().features.takes_user_mac {
            let _ = self.set(PortSetting::GENERAL, general);
        }
    }

    /// Lets the link come up, until the result is dropped.
    pub(crate) fn open(&self) -> Result<Loan<CloseIb>> {
        self.hw().open_port(self.port)
    }

    pub(crate) fn query(&self) -> Result<layout::QueryPort> {
        self.hw().hca.engine.run(&QueryPort { port: self.port })
    }

    /// Admits tagged frames of these VLANs only.
    pub(crate) fn filter_vlans(&self, vlans: impl Iterator<Item = u16>) -> Result {
        let mut bits = [0; VLAN_FILTER_SIZE];
        for (byte, bit) in vlans.map(layout::vlan_filter_bit) {
            *bits.get_mut(byte).ok_or(EINVAL)? |= bit;
        }
        let (port, bits) = (self.port, &bits);
        self.hw().hca.run(&SetVlanFilter { port, bits })
    }

    /// Notes whether this port has given up its MAC address.
    fn set_lost_address(&self, is_lost: bool) {
        if let Some(flag) = self.card.lost_address.get(usize::from(self.port - 1)) {
            flag.store(is_lost && !self.hw().features.reassigns_mac, Relaxed);
        }
    }

    /// Whether the address must be set again. Where both ports have the same, as in a bond, old
    /// firmware forgets it for both when one goes down.
    pub(crate) fn take_lost_address(&self) -> bool {
        let mut ports = self.card.lost_address.iter().zip(1..);
        ports.any(|(flag, port)| port != self.port && flag.xchg(false, Relaxed))
    }

    /// Reads the port's counters, and perhaps clears them. A failure is not logged, as this is tried
    /// several times a second.
    pub(crate) fn statistics(&self, clear: bool) -> Option<PortStatistics> {
        let port = self.port;
        let reply = self
            .hw()
            .hca
            .engine
            .try_run(&DumpStatistics { port, clear });
        Some(PortStatistics::decode(&reply.ok()?.0))
    }

    /// The same for the traffic of the netdev's own QPs, if that is counted.
    pub(crate) fn own_traffic(&self, clear: bool) -> Option<CounterSet> {
        let set = u32::from(self.hw().default_counter(self.port)?);
        let modifier = set | (layout::COUNTER_SET_CLEAR * u32::from(clear));
        let reply = self.hw().hca.engine.try_run(&QueryCounterSet { modifier });
        reply.ok().filter(|set| set.mode == 0)
    }

    /// The same for each priority's pause frames.
    pub(crate) fn pauses(&self, clear: bool) -> Option<[PauseStatistics; PRIORITIES]> {
        let (hw, port) = (self.hw(), self.port);
        let dump = || hw.hca.engine.try_run(&DumpPauses { port, clear }).ok();
        let Bytes(reply) = hw.features.has_pause_statistics.then(dump)??;
        let of = |priority| reply.get(priority * PauseStatistics::SIZE..);
        Some(core::array::from_fn(|priority| {
            PauseStatistics::decode(of(priority).unwrap_or_default())
        }))
    }
}
