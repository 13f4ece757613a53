// SPDX-License-Identifier: GPL-2.0

//! The driver of one interface: its settings, and starting its port again when they change or a ring
//! has failed.

use super::{
    interrupt::Alarm, moderation::Moderator, running::Running, statistics::Counters, tx::Sender,
};
use crate::{
    hw::mlx4::{
        ethernet::{rx::MAX_MTU, steering::Wanted, tx::MAX_LSO_HEADER, Wire},
        tables::Held,
    },
    icm::IcmFamily,
    pci::Card,
    prelude::*,
};
use kext::system::{is_kdump, online_cpus};
use net::{
    device::{Device, Driver, Features, LinkStats, Locked, RxMode, Setup, Timestamping},
    devlink,
    ethtool::{Channels, FlowControl, RingSizes},
    ptp, Mac,
};
use prm::{
    cmd::cap,
    connectx::{Pause, RSS_KEY_SIZE},
};

const DEFAULT_MTU: u32 = 1500;
/// The smallest MTU that IPv4 allows.
const MIN_MTU: u32 = 68;
const DEFAULT_RING_SIZES: RingSizes = RingSizes { rx: 1024, tx: 1024 };
pub(super) const MIN_RING_SIZES: RingSizes = RingSizes { rx: 256, tx: 64 };
/// The most rings, however many CPUs there are.
const MAX_CHANNELS: Channels = Channels { rx: 128, tx: 32 };
/// The most receive rings by default.
const DEFAULT_RX_CHANNELS: u32 = 16;
const TX_TIMEOUT: Delta = Delta::from_secs(15);

/// What the port is started with.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Settings {
    pub(super) address: Mac,
    pub(super) mtu: u32,
    pub(super) channels: Channels,
    /// Powers of two.
    pub(super) ring_sizes: RingSizes,
    pub(super) strips_vlan: bool,
    pub(super) stamps: Timestamping,
    pub(super) flow_control: FlowControl,
}

impl Settings {
    /// Gives the port its frame size and its flow control.
    pub(super) fn configure(&self, wire: &Wire) -> Result {
        let FlowControl { rx, tx, priorities } = self.flow_control;
        let pause = |global| Pause { global, priorities };
        wire.configure(self.mtu, pause(rx), pause(tx))
    }
}

fn max_channels() -> Channels {
    Channels {
        rx: online_cpus().clamp(1, MAX_CHANNELS.rx),
        tx: online_cpus().clamp(1, MAX_CHANNELS.tx),
    }
}

fn max_mtu(wire: &Wire) -> Result<u32> {
    Ok(MAX_MTU.min(wire.facts()?.offer.ethernet_mtu.into()))
}

/// Checks what the firmware says of a port, and gives the port its first settings.
pub(super) fn prepare(wire: &Wire) -> Result<Settings> {
    let (card, number, max_mtu) = (wire.hw().hca().card(), wire.port, max_mtu(wire)?);
    let [_, _, address @ ..] = wire.facts()?.offer.mac.to_be_bytes();
    if !net::device::is_valid_address(address) {
        return Err(card.fail(format_args!("port {number} has no valid MAC address")));
    }
    if max_mtu < MIN_MTU {
        return Err(card.fail(format_args!("port {number} has an MTU of only {max_mtu}")));
    }
    let max = max_channels();
    let rx = max.rx.min(wire.vectors().len().try_into()?);
    let rx = 1 << rx.clamp(1, DEFAULT_RX_CHANNELS).ilog2();
    let (channels, ring_sizes) = match is_kdump() {
        true => (Channels { rx: 1, tx: 1 }, MIN_RING_SIZES),
        false => (Channels { rx, tx: max.tx }, DEFAULT_RING_SIZES),
    };
    let settings = Settings {
        address,
        mtu: DEFAULT_MTU.min(max_mtu),
        channels,
        ring_sizes,
        strips_vlan: true,
        stamps: Timestamping::default(),
        flow_control: FlowControl::default().with_pause(true, true),
    };
    settings.configure(wire).map(|()| settings)
}

pub(super) struct State {
    pub(super) settings: Settings,
    is_up: bool,
    /// It is `None` in an interface that is up only after a failure, which raises the alarm.
    pub(super) running: Option<Running>,
    /// What the stack last asked for, since the interface came up.
    rx_mode: Option<RxMode>,
    vlans: KVec<(u16, Held)>,
    /// A VLAN has been added that the card's filter may lack.
    has_new_vlan: bool,
    pub(super) moderator: Moderator,
}

fn wanted<'a>(address: Mac, mode: Option<&'a RxMode>) -> Wanted<'a> {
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
    fn steer(&mut self) -> Result {
        let steering = self.running.as_mut().and_then(|it| it.steering.as_mut());
        match steering.zip(self.rx_mode.as_ref()) {
            Some((steering, mode)) => steering.apply(wanted(self.settings.address, Some(mode))),
            None => Ok(()),
        }
    }

    /// Steers the interface's address in place of `old`.
    fn replace_address(&mut self, old: Mac) -> Result {
        let wanted = wanted(self.settings.address, self.rx_mode.as_ref());
        let steering = self.running.as_mut().and_then(|it| it.steering.as_mut());
        steering.map_or(Ok(()), |steering| steering.replace_address(old, wanted))
    }

    fn filter_vlans(&mut self, wire: &Wire) -> Result {
        if self.running.is_some() {
            wire.filter_vlans(self.vlans.iter().map(|(vlan, _)| *vlan))?;
            self.has_new_vlan = false;
        }
        Ok(())
    }
}

#[pin_data]
pub(crate) struct Port {
    #[pin]
    pub(super) state: Mutex<State>,
    pub(super) max_channels: Channels,
    pub(super) rss_key: [u8; RSS_KEY_SIZE],
    pub(super) counters: Counters,
    pub(super) alarm: Arc<Alarm>,
    /// The card's clock, and its index.
    pub(super) clock: Option<(Arc<ptp::Clock>, i32)>,
    pub(super) wire: Wire,
}

impl Port {
    pub(super) fn new(
        wire: Wire,
        settings: Settings,
        clock: Option<&ptp::Registration>,
    ) -> Result<Arc<Self>> {
        // CPUs may have gone offline since the settings were made.
        let (max, used) = (max_channels(), settings.channels);
        let max_channels = Channels {
            rx: max.rx.max(used.rx),
            tx: max.tx.max(used.tx),
        };
        let state = State {
            settings,
            is_up: false,
            running: None,
            rx_mode: None,
            vlans: KVec::new(),
            has_new_vlan: false,
            moderator: Moderator::new(max_channels.rx)?,
        };
        let init = try_pin_init!(Self {
            state <- new_mutex!(state),
            counters: Counters::new(max_channels)?,
            max_channels,
            rss_key: net::device::rss_key(),
            alarm: Alarm::new(&wire)?,
            clock: clock.map(|clock| (clock.clock().clone(), clock.index())),
            wire,
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    pub(super) fn card(&self) -> &Card {
        self.wire.hw().hca().card()
    }

    pub(super) fn settings(&self) -> Settings {
        self.state.lock().settings
    }

    pub(super) fn clock_if(&self, is_used: bool) -> Option<Arc<ptp::Clock>> {
        let clock = self.clock.as_ref().filter(|_| is_used);
        clock.map(|(clock, _)| clock.clone())
    }

    pub(super) fn setup(&self, devlink_port: Option<devlink::Port>) -> Result<Setup<'_>> {
        let (hw, settings) = (self.wire.hw(), self.settings());
        let sending = Features::GATHER | Features::TX_CHECKSUM | Features::TSO;
        let can_segment = hw.hca().limits.has(cap::BIG_LSO_HEADER);
        let sending = sending.keeping_if(Features::TSO, can_segment);
        let receiving = Features::RX_CHECKSUM | Features::RX_HASH;
        Ok(Setup {
            parent: self.card().function.device(),
            dev_port: u16::from(self.wire.port) - 1,
            devlink_port,
            address: settings.address,
            mtu: settings.mtu,
            max_mtu: max_mtu(&self.wire)?,
            channels: settings.channels,
            max_channels: self.max_channels,
            fixed_features: Features::HIGH_DMA | Features::VLAN_FILTER,
            optional_features: sending | receiving | Features::VLAN_INSERT | Features::VLAN_STRIP,
            vlan_features: sending,
            filters_unicast: hw.features.has_b0_steering,
            tx_timeout: TX_TIMEOUT,
        })
    }

    /// Starts the port, or starts it again. After a failure it is stopped.
    fn start(&self, state: &mut State, device: &Locked<Self>) -> Result {
        state.running = None;
        self.alarm.clear();
        let running = Running::start(self, device, &state.settings, &mut state.moderator)?;
        state.running = Some(running);
        let filtered = match state.has_new_vlan {
            true => state.filter_vlans(&self.wire),
            false => Ok(()),
        };
        let steered = filtered.and_then(|()| state.steer());
        steered.inspect_err(|_| state.running = None)
    }

    /// Starts the port of an interface that is up again. If that fails, the next tick tries again.
    fn recover(&self, state: &mut State, device: &Locked<Self>) {
        if let Err(error) = self.start(state, device) {
            self.alarm.raise(format_args!("its start has failed with {error:?}"));
        }
        self.update_carrier(state, device);
    }

    /// Makes a `change` that needs new rings. If they cannot be had, the old settings stay.
    pub(super) fn change(&self, device: &Locked<Self>, change: impl Fn(&mut Settings)) -> Result {
        let state = &mut *self.state.lock();
        let old = state.settings;
        change(&mut state.settings);
        let result = match state.is_up {
            _ if state.settings == old => return Ok(()),
            true => self.start(state, device),
            false => device.set_channels(state.settings.channels),
        };
        if result.is_err() {
            state.settings = old;
            if state.is_up {
                self.recover(state, device);
            }
        } else if state.is_up && !device.has_carrier() {
            self.update_carrier(state, device);
        }
        result
    }

    fn update_carrier(&self, state: &State, device: &Device) {
        let is_up = state.running.is_some() && self.wire.query().is_ok_and(|port| port.link_up);
        if is_up != device.has_carrier() {
            device.set_carrier(is_up);
            let (number, word) = (self.wire.port, if is_up { "up" } else { "down" });
            self.card().info(format_args!("port {number}: link {word}"));
        }
    }

    /// The card has said that the link has changed.
    pub(super) fn link_changed(&self, device: &Device) {
        self.update_carrier(&self.state.lock(), device);
    }

    /// Does what is due several times a second.
    pub(super) fn tick(&self, device: &Device) {
        let state = &mut *self.state.lock();
        if self.wire.hw().hca().state().is_stopped() {
            return device.set_carrier(false);
        }
        if let Some(running) = &state.running {
            self.counters.read_card(&self.wire, false);
            state.moderator.adapt(running, &self.counters);
        }
        if self.wire.take_lost_address() && state.replace_address(state.settings.address).is_err() {
            self.alarm.raise("its address could not be set again");
        }
        if state.is_up && self.alarm.is_raised() {
            device.schedule_work();
        }
    }
}

impl Driver for Port {
    type Sender = Sender;

    const MAX_TSO_HEADER: u32 = MAX_LSO_HEADER as u32;

    fn open(&self, device: &Locked<Self>) -> Result {
        let state = &mut *self.state.lock();
        self.counters.read_card(&self.wire, true);
        self.start(state, device)?;
        state.is_up = true;
        self.update_carrier(state, device);
        Ok(())
    }

    fn stop(&self, device: &Locked<Self>) {
        let state = &mut *self.state.lock();
        (state.is_up, state.running, state.rx_mode) = (false, None, None);
        self.update_carrier(state, device);
    }

    fn set_rx_mode(&self, device: &Locked<Self>, mode: RxMode) -> Result {
        let state = &mut *self.state.lock();
        state.rx_mode = Some(mode);
        if self.wire.hw().hca().state().is_stopped() {
            return Ok(());
        }
        if !device.has_carrier() {
            self.update_carrier(state, device);
        }
        state.steer()
    }

    fn set_address(&self, device: &Locked<Self>, address: Mac) -> Result {
        let state = &mut *self.state.lock();
        let old = core::mem::replace(&mut state.settings.address, address);
        if state.replace_address(old).is_err() {
            self.recover(state, device);
        }
        self.wire.report_address(address);
        Ok(())
    }

    fn set_mtu(&self, device: &Locked<Self>, mtu: u32) -> Result {
        self.change(device, |settings| settings.mtu = mtu)
    }

    fn add_vlan(&self, vlan: u16) -> Result {
        let state = &mut *self.state.lock();
        state.vlans.reserve(1, GFP_KERNEL)?;
        if state.running.is_some() {
            let vlans = state.vlans.iter().map(|(vlan, _)| *vlan);
            self.wire.filter_vlans(Iterator::chain(vlans, [vlan]))?;
        }
        let held = self.wire.facts()?.vlans.hold(vlan.into());
        // If the filter cannot be put back either, that has been logged.
        let held = held.inspect_err(|_| _ = state.filter_vlans(&self.wire))?;
        state.has_new_vlan = state.running.is_none();
        Ok(state.vlans.push((vlan, held), GFP_KERNEL)?)
    }

    fn remove_vlan(&self, vlan: u16) -> Result {
        let state = &mut *self.state.lock();
        state.vlans.retain(|(known, _)| *known != vlan);
        // A failure has been logged. The stack drops the frames of a VLAN that it does not have.
        let _ = state.filter_vlans(&self.wire);
        Ok(())
    }

    /// A CQE has a time stamp where it would have a tag.
    fn fix_features(&self, wanted: Features) -> Features {
        wanted.keeping_if(Features::VLAN_STRIP, !self.settings().stamps.rx)
    }

    fn set_features(&self, device: &Locked<Self>, features: Features) -> Result {
        let strips_vlan = features.has(Features::VLAN_STRIP);
        self.change(device, |settings| settings.strips_vlan = strips_vlan)
    }

    fn timestamping(&self) -> Timestamping {
        self.settings().stamps
    }

    fn set_timestamping(&self, device: &Locked<Self>, stamps: Timestamping) -> Result {
        self.clock.as_ref().ok_or(EOPNOTSUPP)?;
        let strips_vlan = device.wanted_features().has(Features::VLAN_STRIP) && !stamps.rx;
        self.change(device, |settings| {
            (settings.stamps, settings.strips_vlan) = (stamps, strips_vlan);
        })
    }

    fn tx_timeout(&self, device: &Device, index: u32) {
        self.counters.timeouts.add(1u32);
        self.alarm.raise(format_args!("transmit queue {index} has timed out"));
        device.schedule_work();
    }

    fn work(&self, device: &Locked<Self>) {
        let (state, hca) = (&mut *self.state.lock(), self.wire.hw().hca());
        // Commands to firmware that has died would hold the RTNL until they time out.
        hca.state().check_health();
        if state.is_up && self.alarm.is_raised() && !hca.state().is_stopped() {
            self.recover(state, device);
        }
    }

    fn link_stats(&self, stats: &mut LinkStats) {
        self.counters.link_stats(stats);
    }
}
