// SPDX-License-Identifier: GPL-2.0

//! The settings and the statistics that `ethtool` and `dcb` reach.

use crate::{
    bindings::{self, net_device, netlink_ext_ack},
    device::{Driver, Locked, Private},
    errno,
};
use core::{
    fmt::{Arguments, Display, Write},
    marker::PhantomData,
    slice,
};
use kernel::{prelude::*, str::NullTerminatedFormatter};

/// How many queues there are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Channels {
    /// For receiving.
    pub rx: u32,
    /// For sending.
    pub tx: u32,
}

/// The entries in each queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RingSizes {
    /// For receiving.
    pub rx: u32,
    /// For sending.
    pub tx: u32,
}

/// A link's state.
pub struct Link {
    /// Its speed in Mb/s, if it is up and that is known.
    pub speed: Option<u32>,
    /// Whether the speed is negotiated.
    pub autonegotiation: bool,
    /// What is plugged in.
    pub medium: Medium,
}

/// What carries a link.
#[derive(Clone, Copy)]
pub enum Medium {
    /// Optics.
    Fibre,
    /// A cable.
    Copper,
    /// The card does not say.
    Unknown,
}

/// Which pause frames a port uses. It has those for the whole link or those for priorities, not both.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct FlowControl {
    /// It obeys those for the whole link.
    pub rx: bool,
    /// It sends them.
    pub tx: bool,
    /// A bit for each priority that has PFC, in both directions.
    pub priorities: u8,
}

impl FlowControl {
    /// This, after `ethtool -A`.
    pub fn with_pause(self, rx: bool, tx: bool) -> Self {
        let priorities = if rx || tx { 0 } else { self.priorities };
        Self { rx, tx, priorities }
    }

    /// This, after `dcb pfc set`.
    pub fn with_priorities(self, priorities: u8) -> Self {
        let (rx, tx) = (self.rx && priorities == 0, self.tx && priorities == 0);
        Self { rx, tx, priorities }
    }
}

/// Interrupt moderation. A driver has the times and the counts of frames for both directions, and
/// adaptive moderation for receiving, with its two rates, its two times and its interval.
pub type Coalesce = bindings::ethtool_coalesce;

/// The standard that a module's EEPROM follows.
#[derive(Clone, Copy)]
pub enum Eeprom {
    /// SFP.
    Sff8472,
    /// QSFP, and early QSFP+.
    Sff8436,
    /// Later QSFP+, and QSFP28.
    Sff8636,
}

/// What `ethtool -i` shows.
pub struct Identity<'a> {
    /// The driver's name.
    pub driver: &'a str,
    /// The firmware's version.
    pub firmware: &'a dyn Display,
}

/// A driver's side of `ethtool`. Its methods may sleep, unless they say otherwise.
pub trait Ethtool: Sized {
    /// The most entries that a queue can have.
    const MAX_RING_SIZES: RingSizes;

    /// The driver and the firmware. It must not sleep.
    fn identity(&self) -> Identity<'_>;

    /// Asks the card about the link.
    fn link(&self) -> Result<Link>;

    /// The queues' sizes.
    fn ring_sizes(&self) -> RingSizes;

    /// Changes them. The core has checked them against their limits.
    fn set_ring_sizes(&self, device: &Locked<Self>, sizes: RingSizes) -> Result;

    /// The queues in use, and the most that there can be.
    fn channels(&self) -> (Channels, Channels);

    /// Changes the queues in use. The core has checked them against their limits.
    fn set_channels(&self, device: &Locked<Self>, channels: Channels) -> Result;

    /// The interrupts' moderation.
    fn coalesce(&self) -> Coalesce;

    /// Changes that.
    fn set_coalesce(&self, coalesce: &Coalesce) -> Result;

    /// The pause frames in use.
    fn flow_control(&self) -> FlowControl;

    /// Changes that.
    fn set_flow_control(&self, flow_control: FlowControl) -> Result;

    /// Gives `each` the name and the value of every statistic. The names are always the same.
    fn statistics(&self, each: &mut dyn FnMut(Arguments<'_>, u64));

    /// The index of the PTP clock, which is -1 if that is not registered; `None` if the card cannot
    /// stamp frames. It must not sleep.
    fn clock_index(&self) -> Option<i32>;

    /// The kind of EEPROM in the port's module.
    fn eeprom(&self) -> Result<Eeprom>;

    /// Fills `bytes`, which are zero, from `offset` in that EEPROM.
    fn read_eeprom(&self, offset: u32, bytes: &mut [u8]) -> Result;
}

pub(crate) fn count_statistics(driver: &impl Ethtool) -> usize {
    let mut count = 0;
    driver.statistics(&mut |_, _| count += 1);
    count
}

/// Makes `field` a C string of `text`, or of as many of its pieces as fit.
fn write_string(field: &mut [u8], text: Arguments<'_>) {
    field.fill(0);
    if let Some(mut formatter) = NullTerminatedFormatter::new(field) {
        let _ = formatter.write_fmt(text);
    }
}

pub(crate) struct Table<T>(PhantomData<T>);

// Each function's safety requirement is the callback contract.
#[allow(clippy::missing_safety_doc)]
impl<T: Driver> Table<T> {
    pub(crate) const OPS: bindings::ethtool_ops = bindings::ethtool_ops {
        supported_coalesce_params: bindings::RUST_NET_COALESCE_PARAMS,
        get_drvinfo: Some(Self::get_drvinfo),
        get_link: Some(bindings::ethtool_op_get_link),
        get_link_ksettings: Some(Self::get_link_ksettings),
        get_ringparam: Some(Self::get_ringparam),
        set_ringparam: Some(Self::set_ringparam),
        get_channels: Some(Self::get_channels),
        set_channels: Some(Self::set_channels),
        get_coalesce: Some(Self::get_coalesce),
        set_coalesce: Some(Self::set_coalesce),
        get_pauseparam: Some(Self::get_pauseparam),
        set_pauseparam: Some(Self::set_pauseparam),
        get_sset_count: Some(Self::get_sset_count),
        get_strings: Some(Self::get_strings),
        get_ethtool_stats: Some(Self::get_stats),
        get_ts_info: Some(Self::get_ts_info),
        get_module_info: Some(Self::get_module_info),
        get_module_eeprom: Some(Self::get_module_eeprom),
        // SAFETY: The other fields are numbers and optional functions.
        ..unsafe { core::mem::zeroed() }
    };

    /// The driver of a callback, and what that is to read or fill in.
    ///
    /// # Safety
    ///
    /// The callback contract.
    unsafe fn with<'a, A>(raw: *mut net_device, argument: *mut A) -> (&'a T, &'a mut A) {
        // SAFETY: By the safety requirement.
        unsafe { (&Private::<T>::of(raw).driver, &mut *argument) }
    }

    unsafe extern "C" fn get_drvinfo(raw: *mut net_device, info: *mut bindings::ethtool_drvinfo) {
        // SAFETY: By the callback contract.
        let (driver, info) = unsafe { Self::with(raw, info) };
        let Identity { driver, firmware } = driver.identity();
        write_string(&mut info.driver, format_args!("{driver}"));
        write_string(&mut info.fw_version, format_args!("{firmware}"));
    }

    unsafe extern "C" fn get_link_ksettings(
        raw: *mut net_device,
        settings: *mut bindings::ethtool_link_ksettings,
    ) -> c_int {
        // SAFETY: By the callback contract.
        let (driver, settings) = unsafe { Self::with(raw, settings) };
        errno(driver.link().map(|link| {
            let base = &mut settings.base;
            base.autoneg = link.autonegotiation.into();
            base.speed = link.speed.unwrap_or(bindings::SPEED_UNKNOWN as u32);
            base.duplex = link
                .speed
                .map_or(bindings::DUPLEX_UNKNOWN, |_| bindings::DUPLEX_FULL)
                as u8;
            base.port = match link.medium {
                Medium::Fibre => bindings::PORT_FIBRE,
                Medium::Copper => bindings::PORT_DA,
                Medium::Unknown => bindings::PORT_OTHER,
            } as u8;
        }))
    }

    unsafe extern "C" fn get_ringparam(
        raw: *mut net_device,
        rings: *mut bindings::ethtool_ringparam,
        _: *mut bindings::kernel_ethtool_ringparam,
        _: *mut netlink_ext_ack,
    ) {
        // SAFETY: By the callback contract.
        let (driver, rings) = unsafe { Self::with(raw, rings) };
        let (now, max) = (driver.ring_sizes(), T::MAX_RING_SIZES);
        (rings.rx_pending, rings.rx_max_pending) = (now.rx, max.rx);
        (rings.tx_pending, rings.tx_max_pending) = (now.tx, max.tx);
    }

    unsafe extern "C" fn set_ringparam(
        raw: *mut net_device,
        rings: *mut bindings::ethtool_ringparam,
        _: *mut bindings::kernel_ethtool_ringparam,
        _: *mut netlink_ext_ack,
    ) -> c_int {
        // SAFETY: By the callback contract.
        let ((driver, device), rings) = unsafe { (Locked::<T>::with_driver(raw), &*rings) };
        let (rx, tx) = (rings.rx_pending, rings.tx_pending);
        errno(driver.set_ring_sizes(device, RingSizes { rx, tx }))
    }

    unsafe extern "C" fn get_channels(raw: *mut net_device, to: *mut bindings::ethtool_channels) {
        // SAFETY: By the callback contract.
        let (driver, to) = unsafe { Self::with(raw, to) };
        let (now, max) = driver.channels();
        (to.rx_count, to.max_rx, to.tx_count, to.max_tx) = (now.rx, max.rx, now.tx, max.tx);
    }

    unsafe extern "C" fn set_channels(
        raw: *mut net_device,
        wanted: *mut bindings::ethtool_channels,
    ) -> c_int {
        // SAFETY: By the callback contract.
        let ((driver, device), wanted) = unsafe { (Locked::<T>::with_driver(raw), &*wanted) };
        let (rx, tx) = (wanted.rx_count, wanted.tx_count);
        errno(driver.set_channels(device, Channels { rx, tx }))
    }

    unsafe extern "C" fn get_coalesce(
        raw: *mut net_device,
        coalesce: *mut Coalesce,
        _: *mut bindings::kernel_ethtool_coalesce,
        _: *mut netlink_ext_ack,
    ) -> c_int {
        // SAFETY: By the callback contract.
        let (driver, coalesce) = unsafe { Self::with(raw, coalesce) };
        *coalesce = Coalesce {
            cmd: coalesce.cmd,
            ..driver.coalesce()
        };
        0
    }

    unsafe extern "C" fn set_coalesce(
        raw: *mut net_device,
        coalesce: *mut Coalesce,
        _: *mut bindings::kernel_ethtool_coalesce,
        _: *mut netlink_ext_ack,
    ) -> c_int {
        // SAFETY: By the callback contract.
        let (driver, coalesce) = unsafe { Self::with(raw, coalesce) };
        errno(driver.set_coalesce(coalesce))
    }

    unsafe extern "C" fn get_pauseparam(
        raw: *mut net_device,
        to: *mut bindings::ethtool_pauseparam,
    ) {
        // SAFETY: By the callback contract.
        let (driver, to) = unsafe { Self::with(raw, to) };
        let FlowControl { rx, tx, .. } = driver.flow_control();
        (to.rx_pause, to.tx_pause) = (rx.into(), tx.into());
    }

    unsafe extern "C" fn set_pauseparam(
        raw: *mut net_device,
        pause: *mut bindings::ethtool_pauseparam,
    ) -> c_int {
        // SAFETY: By the callback contract.
        let (driver, pause) = unsafe { Self::with(raw, pause) };
        if pause.autoneg != 0 {
            return EINVAL.to_errno();
        }
        let (rx, tx) = (pause.rx_pause != 0, pause.tx_pause != 0);
        errno(driver.set_flow_control(driver.flow_control().with_pause(rx, tx)))
    }

    unsafe extern "C" fn get_sset_count(raw: *mut net_device, set: c_int) -> c_int {
        match set as u32 {
            // SAFETY: By the callback contract.
            bindings::ETH_SS_STATS => unsafe { Private::<T>::of(raw) }.statistics as c_int,
            _ => EOPNOTSUPP.to_errno(),
        }
    }

    /// Runs `fill` on each statistic and its place in `array`.
    ///
    /// # Safety
    ///
    /// The callback contract, and `array` has as many initialised items as `get_sset_count` said.
    unsafe fn fill_statistics<I>(
        raw: *mut net_device,
        array: *mut I,
        fill: impl Fn(&mut I, Arguments<'_>, u64),
    ) {
        // SAFETY: By the safety requirement.
        let private = unsafe { Private::<T>::of(raw) };
        if private.statistics > 0 {
            // SAFETY: By the safety requirement.
            let items = unsafe { slice::from_raw_parts_mut(array, private.statistics) };
            let mut items = items.iter_mut();
            private.driver.statistics(&mut |name, value| {
                if let Some(item) = items.next() {
                    fill(item, name, value);
                }
            });
        }
    }

    unsafe extern "C" fn get_strings(raw: *mut net_device, set: u32, names: *mut u8) {
        if set == bindings::ETH_SS_STATS {
            let names = names.cast::<[u8; bindings::ETH_GSTRING_LEN as usize]>();
            // SAFETY: By the callback contract. The core zeroes the array.
            unsafe { Self::fill_statistics(raw, names, |to, name, _| write_string(to, name)) };
        }
    }

    unsafe extern "C" fn get_stats(
        raw: *mut net_device,
        _: *mut bindings::ethtool_stats,
        values: *mut u64,
    ) {
        // SAFETY: By the callback contract. The core zeroes the array.
        unsafe { Self::fill_statistics(raw, values, |to, _, value| *to = value) };
    }

    unsafe extern "C" fn get_ts_info(
        raw: *mut net_device,
        info: *mut bindings::kernel_ethtool_ts_info,
    ) -> c_int {
        // SAFETY: By the callback contract.
        let (driver, info) = unsafe { Self::with(raw, info) };
        info.so_timestamping = bindings::SOF_TIMESTAMPING_TX_SOFTWARE;
        if let Some(index) = driver.clock_index() {
            info.phc_index = index;
            info.so_timestamping |= bindings::SOF_TIMESTAMPING_TX_HARDWARE
                | bindings::SOF_TIMESTAMPING_RX_HARDWARE
                | bindings::SOF_TIMESTAMPING_RAW_HARDWARE;
            info.tx_types = (1 << bindings::HWTSTAMP_TX_OFF) | (1 << bindings::HWTSTAMP_TX_ON);
            info.rx_filters =
                (1 << bindings::HWTSTAMP_FILTER_NONE) | (1 << bindings::HWTSTAMP_FILTER_ALL);
        }
        0
    }

    unsafe extern "C" fn get_module_info(
        raw: *mut net_device,
        info: *mut bindings::ethtool_modinfo,
    ) -> c_int {
        use bindings::*;
        // SAFETY: By the callback contract.
        let (driver, info) = unsafe { Self::with(raw, info) };
        errno(driver.eeprom().map(|eeprom| {
            (info.type_, info.eeprom_len) = match eeprom {
                Eeprom::Sff8472 => (ETH_MODULE_SFF_8472, ETH_MODULE_SFF_8472_LEN),
                Eeprom::Sff8436 => (ETH_MODULE_SFF_8436, ETH_MODULE_SFF_8436_MAX_LEN),
                Eeprom::Sff8636 => (ETH_MODULE_SFF_8636, ETH_MODULE_SFF_8636_MAX_LEN),
            };
        }))
    }

    unsafe extern "C" fn get_module_eeprom(
        raw: *mut net_device,
        range: *mut bindings::ethtool_eeprom,
        bytes: *mut u8,
    ) -> c_int {
        // SAFETY: By the callback contract, which gives `bytes` room for the range.
        unsafe {
            let (driver, range) = Self::with(raw, range);
            bytes.write_bytes(0, range.len as usize);
            let bytes = slice::from_raw_parts_mut(bytes, range.len as usize);
            errno(driver.read_eeprom(range.offset, bytes))
        }
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_flow_control)]
mod tests {
    use super::*;

    #[test]
    fn pause_and_pfc_turn_each_other_off() {
        let off = FlowControl::default();
        let pause = off.with_pause(true, false);
        let pfc = pause.with_priorities(8);
        assert!(pause.rx && !pause.tx && pause.with_priorities(0) == pause);
        assert!(!pfc.rx && pfc.priorities == 8 && pfc.with_pause(false, false) == pfc);
        assert!(pfc.with_pause(true, false) == pause);
    }
}
