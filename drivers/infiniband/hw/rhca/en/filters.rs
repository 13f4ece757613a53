// SPDX-License-Identifier: GPL-2.0

//! Giving the card the addresses and the VLANs that the stack wants.

use super::port::State;
use crate::{
    hw::mlx4::ethernet::{steering::Wanted, Wire},
    prelude::*,
};
use kext::work::Task;
use net::{device::RxMode, Mac};

/// How soon filters that the card has refused are tried again.
const RETRY: Delta = Delta::from_secs(1);

pub(super) fn wanted(address: Mac, mode: Option<&RxMode>) -> Wanted<'_> {
    Wanted {
        address,
        promiscuous: mode.is_some_and(|mode| mode.promiscuous),
        all_multicast: mode.is_some_and(|mode| mode.all_multicast),
        unicast: mode.map_or(&[], |mode| &mode.unicast),
        multicast: mode.map_or(&[], |mode| &mode.multicast),
    }
}

impl State {
    /// Steers what the stack has asked for.
    pub(super) fn steer(&mut self) -> Result {
        let steering = self.running.as_mut().and_then(|it| it.steering.as_mut());
        match steering.zip(self.rx_mode.as_ref()) {
            Some((steering, mode)) => steering.apply(wanted(self.settings.address, Some(mode))),
            None => Ok(()),
        }
    }

    /// Steers the interface's address in place of `old`.
    pub(super) fn replace_address(&mut self, old: Mac) -> Result {
        let wanted = wanted(self.settings.address, self.rx_mode.as_ref());
        let steering = self.running.as_mut().and_then(|it| it.steering.as_mut());
        steering.map_or(Ok(()), |steering| steering.replace_address(old, wanted))
    }

    /// Admits the interface's VLANs and one `more`, if the port runs.
    pub(super) fn filter_vlans(&mut self, wire: &Wire, more: Option<u16>) -> Result {
        self.has_new_vlan |= more.is_some();
        if self.running.is_some() {
            let vlans = self.vlans.iter().map(|(vlan, _)| *vlan);
            wire.filter_vlans(Iterator::chain(vlans, more))?;
            self.has_new_vlan = false;
        }
        Ok(())
    }
}

/// Sets the filters without the RTNL. Each time takes a command for every multicast address, and any
/// user can join a group, so changes that come meanwhile are merged.
#[pin_data]
pub(super) struct Refilter {
    /// It comes after the port's mutex.
    #[pin]
    pub(super) pending: Mutex<Option<RxMode>>,
    state: Arc<Mutex<State>>,
    wire: Wire,
}

impl Refilter {
    pub(super) fn new(state: Arc<Mutex<State>>, wire: Wire) -> impl PinInit<Self> {
        pin_init!(Self { pending <- new_mutex!(None), state, wire })
    }
}

impl Task for Refilter {
    fn run(&self) -> Option<Delta> {
        let state = &mut *self.state.lock();
        if let Some(mode) = self.pending.lock().take() {
            state.rx_mode = Some(mode);
        }
        (!self.wire.is_stopped() && state.steer().is_err()).then_some(RETRY)
    }
}
