// SPDX-License-Identifier: GPL-2.0

//! The driver of one interface: its settings, and starting its port again when they change or a ring
//! has failed.

use super::{
    filters::Refilter, interrupt::Alarm, moderation::Moderator, running::Running,
    statistics::Counters, tx::Sender,
};
use crate::{
    hw::mlx4::{
        ethernet::{rx::MAX_MTU, tx::MAX_LSO_HEADER, Wire},
        tables::Held,
    },
    icm::IcmFamily,
    pci::Card,
    prelude::*,
};
use kernel::static_lock_class;
use kext::{
    system::{is_kdump, online_cpus},
    work::Work,
};
use net::{
    device::{Device, Driver, Features, LinkStats, Locked, RxMode, Setup, Timestamping},
    devlink,
    ethtool::{Channels, FlowControl, RingSizes},
    ptp, Mac,
};
use prm::{
    cmd::cap,
    connectx::{bmme, Pause, RSS_KEY_SIZE},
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
/// Log2 of the most ticks between restarts that do not help.
const MAX_BACKOFF: u32 = 7;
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
    pub(super) timestamps: Timestamping,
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

/// A limit that no port can have is ignored.
fn max_mtu(wire: &Wire) -> Result<u32> {
    Ok(match wire.hw_port()?.offer.ethernet_mtu.into() {
        ..MIN_MTU => DEFAULT_MTU,
        limit => MAX_MTU.min(limit),
    })
}

/// The address in the card's flash, unless that is blank.
fn own_address(wire: &Wire) -> Result<Option<Mac>> {
    let [_, _, address @ ..] = wire.hw_port()?.offer.mac.to_be_bytes();
    Ok(net::device::is_valid_address(address).then_some(address))
}

/// Gives a port its first settings.
pub(super) fn prepare(wire: &Wire) -> Result<Settings> {
    let (card, number, max_mtu) = (wire.hw().hca().card(), wire.port, max_mtu(wire)?);
    let address = own_address(wire)?.unwrap_or_else(|| {
        card.warn(format_args!(
            "port {number} has no valid MAC address; using a random one"
        ));
        net::device::random_address()
    });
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
        timestamps: Timestamping::default(),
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
    pub(super) rx_mode: Option<RxMode>,
    /// A VLAN that both kinds of tag have is here twice.
    pub(super) vlans: KVec<(u16, Held)>,
    /// A VLAN has been added that the card's filter may lack.
    pub(super) has_new_vlan: bool,
    /// The last query of the link failed.
    is_link_unknown: bool,
    /// The restarts that have followed one another, and the ticks before the next may come.
    restarts: u32,
    ticks_to_wait: u32,
    pub(super) moderator: Moderator,
}

pub(crate) struct Port {
    refilter: Pin<KBox<Work<Refilter>>>,
    pub(super) state: Arc<Mutex<State>>,
    pub(super) max_channels: Channels,
    pub(super) rss_key: [u8; RSS_KEY_SIZE],
    pub(super) counters: Counters,
    pub(super) alarm: Arc<Alarm>,
    /// The queues are stopped because their rings are being made.
    is_starting: Atomic<bool>,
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
            is_link_unknown: false,
            restarts: 0,
            ticks_to_wait: 0,
            moderator: Moderator::new(max_channels.rx)?,
        };
        let state = Arc::pin_init(new_mutex!(state), GFP_KERNEL)?;
        let refilter = Refilter::new(state.clone(), wire.clone());
        let this = Self {
            refilter: Work::new(refilter, static_lock_class!())?,
            state,
            counters: Counters::new(max_channels)?,
            max_channels,
            rss_key: net::device::rss_key(),
            alarm: Alarm::new(&wire)?,
            is_starting: Atomic::new(false),
            clock: clock.map(|clock| (clock.clock().clone(), clock.index())),
            wire,
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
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

    /// Whether the card filters and strips 802.1ad tags, as it does those of 802.1Q.
    fn has_service_tags(&self) -> bool {
        !self.wire.hw().features.has_memory(bmme::SKIP_OUTER_VLAN)
    }

    pub(super) fn setup(&self, devlink_port: Option<devlink::Port>) -> Result<Setup<'_>> {
        let (hw, settings) = (self.wire.hw(), self.settings());
        let sending = Features::GATHER | Features::TX_CHECKSUM | Features::TSO;
        let can_segment = hw.hca().limits.has(cap::BIG_LSO_HEADER);
        let sending = sending.keeping_if(Features::TSO, can_segment);
        let receiving = Features::RX_CHECKSUM | Features::RX_HASH;
        let fixed = Features::HIGH_DMA | Features::VLAN_FILTER | Features::SERVICE_VLAN_FILTER;
        Ok(Setup {
            parent: self.card().function.device(),
            dev_port: u16::from(self.wire.port) - 1,
            devlink_port,
            address: settings.address,
            is_address_random: own_address(&self.wire)?.is_none(),
            mtu: settings.mtu,
            max_mtu: max_mtu(&self.wire)?,
            channels: settings.channels,
            max_channels: self.max_channels,
            fixed_features: fixed
                .keeping_if(Features::SERVICE_VLAN_FILTER, self.has_service_tags()),
            optional_features: sending | receiving | Features::VLAN_INSERT | Features::VLAN_STRIP,
            vlan_features: sending,
            filters_unicast: hw.features.has_b0_steering,
            tx_timeout: TX_TIMEOUT,
        })
    }

    /// Starts the port, or starts it again. After a failure it is stopped.
    fn start(&self, state: &mut State, device: &Locked<Self>) -> Result {
        self.is_starting.store(true, Relaxed);
        state.running = None;
        self.alarm.clear();
        let running = Running::start(self, device, &state.settings, &mut state.moderator);
        self.is_starting.store(false, Relaxed);
        state.running = Some(running?);
        let filtered = match state.has_new_vlan {
            true => state.filter_vlans(&self.wire, None),
            false => Ok(()),
        };
        let steered = filtered.and_then(|()| state.steer());
        steered.inspect_err(|_| state.running = None)
    }

    /// Starts the port of an interface that is up again. If that fails, a later tick tries again.
    fn recover(&self, state: &mut State, device: &Locked<Self>) {
        if let Err(error) = self.start(state, device) {
            self.alarm
                .raise(format_args!("its start has failed with {error:?}"));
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

    fn update_carrier(&self, state: &mut State, device: &Device) {
        let port = state.running.as_ref().map(|_| self.wire.query());
        state.is_link_unknown = matches!(port, Some(Err(_)));
        let is_up = matches!(port, Some(Ok(port)) if port.link_up);
        if is_up != device.has_carrier() {
            device.set_carrier(is_up);
            let (number, word) = (self.wire.port, if is_up { "up" } else { "down" });
            self.card().info(format_args!("port {number}: link {word}"));
        }
    }

    /// The card has said that the link has changed.
    pub(super) fn link_changed(&self, device: &Device) {
        let state = &mut *self.state.lock();
        let had_carrier = device.has_carrier();
        self.update_carrier(state, device);
        if state.is_up && device.has_carrier() == had_carrier {
            device.report_flap();
        }
    }

    /// Does what is due several times a second.
    pub(super) fn tick(&self, device: &Device) {
        let state = &mut *self.state.lock();
        if self.wire.is_stopped() {
            return device.set_carrier(false);
        }
        if let Some(running) = &state.running {
            self.counters.read_card(&self.wire, false);
            state.moderator.adapt(running, &self.counters);
        }
        if self.wire.take_lost_address() && state.replace_address(state.settings.address).is_err() {
            self.alarm.raise("its address could not be set again");
        }
        if state.is_link_unknown {
            self.update_carrier(state, device);
        }
        match state.ticks_to_wait.checked_sub(1) {
            Some(left) => state.ticks_to_wait = left,
            None if state.is_up && self.alarm.is_raised() => device.schedule_work(),
            None => state.restarts = 0,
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
        *self.refilter.task().pending.lock() = None;
        self.update_carrier(state, device);
    }

    fn set_rx_mode(&self, _: &Locked<Self>, mode: RxMode) -> Result {
        *self.refilter.task().pending.lock() = Some(mode);
        self.refilter.schedule(Delta::ZERO);
        Ok(())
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
        state.filter_vlans(&self.wire, Some(vlan))?;
        let held = self.wire.hw_port()?.vlans.hold(vlan.into());
        // If the filter cannot be put back either, that has been logged.
        let held = held.inspect_err(|_| _ = state.filter_vlans(&self.wire, None))?;
        Ok(state.vlans.push((vlan, held), GFP_KERNEL)?)
    }

    fn remove_vlan(&self, vlan: u16) -> Result {
        let state = &mut *self.state.lock();
        let nth = state.vlans.iter().position(|(known, _)| *known == vlan);
        drop(nth.map(|nth| state.vlans.remove(nth)));
        // A failure has been logged. The stack drops the frames of a VLAN that it does not have.
        let _ = state.filter_vlans(&self.wire, None);
        Ok(())
    }

    /// A CQE has a time stamp where it would have a tag, and one bit strips both kinds of tag.
    fn fix_features(&self, wanted: Features) -> Features {
        let strips = wanted.has(Features::VLAN_STRIP) && !self.settings().timestamps.rx;
        (wanted | Features::SERVICE_VLAN_STRIP)
            .keeping_if(Features::VLAN_STRIP, strips)
            .keeping_if(
                Features::SERVICE_VLAN_STRIP,
                strips && self.has_service_tags(),
            )
    }

    fn set_features(&self, device: &Locked<Self>, features: Features) -> Result {
        let strips_vlan = features.has(Features::VLAN_STRIP);
        self.change(device, |settings| settings.strips_vlan = strips_vlan)
    }

    fn timestamping(&self) -> Timestamping {
        self.settings().timestamps
    }

    fn set_timestamping(&self, device: &Locked<Self>, timestamps: Timestamping) -> Result {
        self.clock.as_ref().ok_or(EOPNOTSUPP)?;
        let strips_vlan = device.wanted_features().has(Features::VLAN_STRIP) && !timestamps.rx;
        self.change(device, |settings| {
            (settings.timestamps, settings.strips_vlan) = (timestamps, strips_vlan);
        })
    }

    fn tx_timeout(&self, device: &Device, index: u32) {
        // Otherwise a start that takes longer than the time-out would lead to another, for ever.
        if self.is_starting.load(Relaxed) {
            return;
        }
        self.counters.timeouts.add(1u32);
        self.alarm
            .raise(format_args!("transmit queue {index} has timed out"));
        device.schedule_work();
    }

    fn work(&self, device: &Locked<Self>) {
        let (state, hca) = (&mut *self.state.lock(), self.wire.hw().hca());
        // Commands to firmware that has died would hold the RTNL until they time out.
        hca.state().check_health();
        if state.is_up && self.alarm.is_raised() && !hca.state().is_stopped() {
            state.ticks_to_wait = 1 << state.restarts;
            state.restarts = MAX_BACKOFF.min(state.restarts + 1);
            self.recover(state, device);
        }
    }

    fn link_stats(&self, stats: &mut LinkStats) {
        self.counters.link_stats(stats);
    }
}
