// SPDX-License-Identifier: GPL-2.0

//! What `ethtool` and `dcb` can ask of an interface.

use super::port::{Port, MIN_RING_SIZES};
use crate::{icm::IcmFamily, prelude::*};
use core::fmt::Arguments;
use net::{
    device::Locked,
    ethtool::{
        Channels, Coalesce, Eeprom, Ethtool, FlowControl, Identity, Link, Medium, RingSizes,
    },
};
use prm::connectx::ModuleId;

/// The first revision of a QSFP+ that follows SFF-8636.
const SFF_8636_REVISION: u8 = 3;

impl Ethtool for Port {
    const MAX_RING_SIZES: RingSizes = RingSizes { rx: 8192, tx: 8192 };

    fn identity(&self) -> Identity<'_> {
        Identity {
            driver: "ib_rhca",
            firmware: &self.wire.hw().hca().firmware.version,
        }
    }

    fn link(&self) -> Result<Link> {
        let port = self.wire.query()?;
        let is_up = port.link_up && self.state.lock().running.is_some();
        Ok(Link {
            speed: port.ethernet_speed.mbps().filter(|_| is_up),
            autonegotiation: port.autonegotiation,
            medium: match port.transceiver {
                0x01..=0x0c => Medium::Fibre,
                0x00 | 0x80 => Medium::Copper,
                _ => Medium::Unknown,
            },
        })
    }

    fn ring_sizes(&self) -> RingSizes {
        self.settings().ring_sizes
    }

    fn set_ring_sizes(&self, device: &Locked<Self>, sizes: RingSizes) -> Result {
        let (min, max) = (MIN_RING_SIZES, Self::MAX_RING_SIZES);
        if !(min.rx..=max.rx).contains(&sizes.rx) || !(min.tx..=max.tx).contains(&sizes.tx) {
            return Err(EINVAL);
        }
        let (rx, tx) = (sizes.rx.next_power_of_two(), sizes.tx.next_power_of_two());
        self.change(device, |settings| {
            settings.ring_sizes = RingSizes { rx, tx }
        })
    }

    fn channels(&self) -> (Channels, Channels) {
        (self.settings().channels, self.max_channels)
    }

    fn set_channels(&self, device: &Locked<Self>, channels: Channels) -> Result {
        if channels.rx == 0 || channels.tx == 0 {
            return Err(EINVAL);
        }
        self.change(device, |settings| settings.channels = channels)
    }

    fn coalesce(&self) -> Coalesce {
        self.state.lock().moderator.settings
    }

    fn set_coalesce(&self, coalesce: &Coalesce) -> Result {
        let state = &mut *self.state.lock();
        state.moderator.set(coalesce, state.running.as_ref())
    }

    fn flow_control(&self) -> FlowControl {
        self.settings().flow_control
    }

    fn set_flow_control(&self, flow_control: FlowControl) -> Result {
        let state = &mut *self.state.lock();
        let mut settings = state.settings;
        settings.flow_control = flow_control;
        settings.configure(&self.wire)?;
        state.settings = settings;
        Ok(())
    }

    fn statistics(&self, each: &mut dyn FnMut(Arguments<'_>, u64)) {
        self.counters.list(each);
    }

    fn clock_index(&self) -> Option<i32> {
        self.clock.as_ref().map(|&(_, index)| index)
    }

    fn eeprom(&self) -> Result<Eeprom> {
        match self.wire.module_id()? {
            (ModuleId::SFP, _) => Ok(Eeprom::Sff8472),
            (ModuleId::QSFP, _) | (ModuleId::QSFP_PLUS, ..SFF_8636_REVISION) => Ok(Eeprom::Sff8436),
            (ModuleId::QSFP_PLUS | ModuleId::QSFP28, _) => Ok(Eeprom::Sff8636),
            _ => Err(EINVAL),
        }
    }

    fn read_eeprom(&self, offset: u32, bytes: &mut [u8]) -> Result {
        self.wire.read_module(offset.try_into()?, bytes)
    }
}
