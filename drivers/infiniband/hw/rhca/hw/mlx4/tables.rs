// SPDX-License-Identifier: GPL-2.0

//! An Ethernet port's tables of MAC addresses, VLANs and GIDs. QPs name their entries by index.
//!
//! SET_PORT takes a whole table, so the driver keeps a copy of each. A copy ends at the last entry
//! that has ever been used, and the rest of the mailbox is zero.

use super::Mlx4;
use crate::{
    cmd::{Args, Code, Command, Done, Engine, Inbox},
    prelude::*,
};
use prm::{
    cmd::Opcode,
    connectx::{self as layout, MacEntry, PortSetting, RoceAddress, VlanEntry},
};

/// SET_PORT, with the table that `write` puts in the mailbox.
struct SetTable<W> {
    port: u8,
    setting: PortSetting,
    write: W,
}

impl<W: Fn(&mut Inbox<'_>) -> Result> Command for SetTable<W> {
    type Reply = Done;

    fn opcode(&self) -> Code {
        Opcode::SET_IB.into()
    }

    fn port(&self) -> Option<u8> {
        Some(self.port)
    }

    fn input(&self, inbox: &mut Inbox<'_>) -> Result<Args> {
        (self.write)(inbox)?;
        let (port, setting) = (self.port, self.setting);
        let modifier = u32::from_be_bytes(layout::SetPortModifier { setting, port }.encode());
        Ok(Args::new(0, modifier, layout::SET_PORT_ETHERNET))
    }
}

/// Makes `entries` long enough to have `index`, and returns that entry.
fn entry_at<T: Clone + Default>(entries: &mut KVec<T>, index: usize) -> Result<&mut T> {
    if entries.len() <= index {
        entries.resize(index + 1, T::default(), GFP_KERNEL)?;
    }
    entries.get_mut(index).ok_or(EINVAL)
}

/// The number that an [`AddressTable`] has for a MAC address.
pub(crate) fn mac_number(mac: [u8; 6]) -> u64 {
    mac.into_iter()
        .fold(0, |number, byte| (number << u8::BITS) | u64::from(byte))
}

/// An entry is free if it has no holders.
#[derive(Clone, Copy, Default)]
struct Slot {
    value: u64,
    holders: u32,
}

/// A MAC table or a VLAN table, which the netdev and RoCE share.
#[pin_data]
pub(crate) struct AddressTable {
    #[pin]
    slots: Mutex<KVec<Slot>>,
    setting: PortSetting,
    /// The indexes that can be used.
    usable: core::ops::Range<u8>,
    port: u8,
    engine: Arc<Engine>,
}

impl AddressTable {
    /// `log_size` is at most 7.
    fn new(
        engine: &Arc<Engine>,
        port: u8,
        setting: PortSetting,
        first: u8,
        log_size: u8,
    ) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            slots <- new_mutex!(KVec::new()),
            setting,
            usable: first..1 << log_size,
            port,
            engine: engine.clone(),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    pub(super) fn of_macs(engine: &Arc<Engine>, port: u8, log_size: u8) -> Result<Arc<Self>> {
        Self::new(engine, port, PortSetting::MAC_TABLE, 0, log_size)
    }

    pub(super) fn of_vlans(engine: &Arc<Engine>, port: u8, log_size: u8) -> Result<Arc<Self>> {
        Self::new(
            engine,
            port,
            PortSetting::VLAN_TABLE,
            layout::FIRST_VLAN_INDEX,
            log_size,
        )
    }

    fn send(&self, slots: &[Slot]) -> Result {
        let put = |inbox: &mut Inbox<'_>, slot: &Slot| {
            let valid = slot.holders > 0;
            let [_, _, mac @ ..] = slot.value.to_be_bytes();
            match self.setting {
                PortSetting::MAC_TABLE => inbox.put(&MacEntry { valid, mac }),
                _ => inbox.put(&VlanEntry {
                    valid,
                    vlan: slot.value.try_into()?,
                }),
            }
        };
        let write = |inbox: &mut Inbox<'_>| slots.iter().try_for_each(|slot| put(inbox, slot));
        let (port, setting) = (self.port, self.setting);
        self.engine
            .run(&SetTable {
                port,
                setting,
                write,
            })
            .map(drop)
    }

    /// Keeps a MAC address or a VLAN id in the table, until the result is dropped.
    pub(crate) fn hold(self: &Arc<Self>, value: u64) -> Result<Held> {
        let slots = &mut *self.slots.lock();
        let slot = |index: &u8| slots.get(usize::from(*index)).copied().unwrap_or_default();
        let is_same = |index: &u8| slot(index).holders > 0 && slot(index).value == value;
        let free = || self.usable.clone().find(|index| slot(index).holders == 0);
        let index = self
            .usable
            .clone()
            .find(is_same)
            .or_else(free)
            .ok_or(ENOSPC)?;

        let slot = entry_at(slots, index.into())?;
        let holders = slot.holders.checked_add(1).ok_or(ENOSPC)?;
        *slot = Slot { value, holders };
        if holders == 1 {
            if let Err(error) = self.send(slots) {
                *entry_at(slots, index.into())? = Slot::default();
                return Err(error);
            }
        }
        Ok(Held {
            table: self.clone(),
            index,
        })
    }
}

/// A hold on an entry of an [`AddressTable`]. Dropping it may sleep.
pub(crate) struct Held {
    table: Arc<AddressTable>,
    pub(crate) index: u8,
}

impl Drop for Held {
    fn drop(&mut self) {
        let mut slots = self.table.slots.lock();
        let Some(slot) = slots.get_mut(usize::from(self.index)) else {
            return;
        };
        slot.holders = slot.holders.saturating_sub(1);
        if slot.holders == 0 {
            *slot = Slot::default();
            // A failure has been logged. The entry goes with the next change.
            let _ = self.table.send(&slots);
        }
    }
}

/// A port's GIDs, at the indexes that the InfiniBand core gives them.
pub(crate) struct GidTable(Pin<KBox<Mutex<KVec<RoceAddress>>>>);

impl GidTable {
    pub(super) fn new() -> Result<Self> {
        KBox::pin_init(new_mutex!(KVec::new()), GFP_KERNEL).map(Self)
    }

    /// The lowest index that has the same entry as `index`. A VLAN repeats its netdev's link-local GID,
    /// and `mlx4_ib` gives a QP the first copy.
    pub(crate) fn first_copy(&self, index: u8) -> u8 {
        let entries = self.0.lock();
        let entry = |index: u8| entries.get(usize::from(index));
        (0..index)
            .find(|&lower| entry(lower) == entry(index))
            .unwrap_or(index)
    }
}

impl Mlx4 {
    /// Sets a GID, or with zeros clears it. After a failure the entry counts as clear.
    pub(crate) fn set_gid(&self, port: u8, index: u16, address: RoceAddress) -> Result {
        let (known, has_v2) = (self.port(port)?, self.features.has_roce_v2);
        if index >= known.offer.limits.gids {
            return Err(EINVAL);
        }
        let entries = &mut *known.gids.0.lock();
        *entry_at(entries, index.into())? = address;
        let (setting, size) = match has_v2 {
            true => (PortSetting::ROCE_ADDRESSES, RoceAddress::SIZE),
            false => (PortSetting::GID_TABLE, size_of_val(&address.gid)),
        };
        let write = |inbox: &mut Inbox<'_>| {
            // Both forms of an entry start with the GID.
            let mut encoded = entries.iter().map(Layout::encode);
            encoded.try_for_each(|entry| inbox.bytes(entry.get(..size).ok_or(EINVAL)?))
        };
        let result = self.hca.run(&SetTable {
            port,
            setting,
            write,
        });
        if result.is_err() {
            *entry_at(entries, index.into())? = RoceAddress::default();
        }
        result
    }
}
