// SPDX-License-Identifier: GPL-2.0

//! `struct net_device_ops`: the core's calls, passed on to a [`Driver`].

use crate::{
    bindings::{self, net_device},
    device::{
        is_valid_address, Driver, Features, LinkStats, Locked, Private, RxMode, Timestamping,
    },
    errno, tx, Mac,
};
use core::marker::PhantomData;
use kernel::{container_of, prelude::*};

pub(crate) struct Table<T>(PhantomData<T>);

/// Copies a list of addresses.
///
/// # Safety
///
/// `list` is valid, and does not change meanwhile.
unsafe fn addresses(list: *mut bindings::netdev_hw_addr_list) -> Result<KVVec<Mac>> {
    let mut copy = KVVec::new();
    // SAFETY: By the safety requirement. Each node but the head lies in a `netdev_hw_addr`.
    unsafe {
        let head = &raw mut (*list).list;
        let mut node = (*head).next;
        while node != head {
            let entry = container_of!(node, bindings::netdev_hw_addr, list);
            copy.push((&raw const (*entry).addr).cast::<Mac>().read(), GFP_KERNEL)?;
            node = (*node).next;
        }
    }
    Ok(copy)
}

// Each function's safety requirement is the callback contract.
#[allow(clippy::missing_safety_doc)]
impl<T: Driver> Table<T> {
    pub(crate) const OPS: bindings::net_device_ops = bindings::net_device_ops {
        ndo_open: Some(Self::open),
        ndo_stop: Some(Self::stop),
        ndo_start_xmit: Some(Self::start_xmit),
        ndo_features_check: Some(Self::features_check),
        ndo_set_rx_mode_async: Some(Self::set_rx_mode),
        ndo_work: Some(Self::work),
        ndo_set_mac_address: Some(Self::set_address),
        ndo_validate_addr: Some(bindings::eth_validate_addr),
        ndo_change_mtu: Some(Self::change_mtu),
        ndo_tx_timeout: Some(Self::tx_timeout),
        ndo_get_stats64: Some(Self::get_stats),
        ndo_vlan_rx_add_vid: Some(Self::add_vlan),
        ndo_vlan_rx_kill_vid: Some(Self::remove_vlan),
        ndo_fix_features: Some(Self::fix_features),
        ndo_set_features: Some(Self::set_features),
        ndo_hwtstamp_get: Some(Self::get_timestamping),
        ndo_hwtstamp_set: Some(Self::set_timestamping),
        // SAFETY: The other fields are optional functions.
        ..unsafe { core::mem::zeroed() }
    };

    unsafe extern "C" fn open(raw: *mut net_device) -> c_int {
        // SAFETY: By the callback contract.
        let (driver, device) = unsafe { Locked::<T>::with_driver(raw) };
        errno(driver.open(device))
    }

    unsafe extern "C" fn stop(raw: *mut net_device) -> c_int {
        // SAFETY: By the callback contract.
        let (driver, device) = unsafe { Locked::<T>::with_driver(raw) };
        driver.stop(device);
        0
    }

    unsafe extern "C" fn start_xmit(
        skb: *mut bindings::sk_buff,
        raw: *mut net_device,
    ) -> bindings::netdev_tx_t {
        // SAFETY: By the callback contract, which gives us the frame.
        unsafe { tx::transmit(&Private::<T>::of(raw).senders, raw, skb) }
    }

    unsafe extern "C" fn features_check(
        skb: *mut bindings::sk_buff,
        _: *mut net_device,
        features: u64,
    ) -> u64 {
        // SAFETY: By the callback contract.
        unsafe { bindings::skb_features(skb, features, T::MAX_TSO_HEADER) }
    }

    unsafe extern "C" fn set_rx_mode(
        raw: *mut net_device,
        unicast: *mut bindings::netdev_hw_addr_list,
        multicast: *mut bindings::netdev_hw_addr_list,
    ) -> c_int {
        // SAFETY: By the callback contract. The lists are snapshots, and the RTNL protects the flags.
        let ((driver, device), flags, unicast, multicast) = unsafe {
            let both = Locked::<T>::with_driver(raw);
            (both, (*raw).flags, addresses(unicast), addresses(multicast))
        };
        errno(unicast.and_then(|unicast| {
            let mode = RxMode {
                promiscuous: flags & bindings::IFF_PROMISC != 0,
                all_multicast: flags & bindings::IFF_ALLMULTI != 0,
                unicast,
                multicast: multicast?,
            };
            driver.set_rx_mode(device, mode)
        }))
    }

    unsafe extern "C" fn work(raw: *mut net_device, _events: c_ulong) {
        // SAFETY: By the callback contract.
        let (driver, device) = unsafe { Locked::<T>::with_driver(raw) };
        driver.work(device);
    }

    unsafe extern "C" fn set_address(raw: *mut net_device, address: *mut c_void) -> c_int {
        // SAFETY: By the callback contract, which makes `address` a `sockaddr`.
        let ((driver, device), address) = unsafe {
            let data = &raw const (*address.cast::<bindings::sockaddr>()).sa_data;
            (Locked::<T>::with_driver(raw), data.cast::<Mac>().read())
        };
        if !is_valid_address(address) {
            return EADDRNOTAVAIL.to_errno();
        }
        // SAFETY: The device is valid, the RTNL is held, and the address has six bytes.
        let record = |()| unsafe { bindings::eth_hw_addr_set(raw, address.as_ptr()) };
        errno(driver.set_address(device, address).map(record))
    }

    unsafe extern "C" fn change_mtu(raw: *mut net_device, mtu: c_int) -> c_int {
        // SAFETY: By the callback contract.
        let (driver, device) = unsafe { Locked::<T>::with_driver(raw) };
        let mtu = mtu.unsigned_abs();
        // SAFETY: The device is valid. The RTNL keeps other writers out, and readers expect a race.
        let record = |()| unsafe { (&raw mut (*raw).mtu).write_volatile(mtu) };
        errno(driver.set_mtu(device, mtu).map(record))
    }

    unsafe extern "C" fn tx_timeout(raw: *mut net_device, index: c_uint) {
        // SAFETY: By the callback contract, and `Device` is a transparent wrapper.
        let (private, device) = unsafe { (Private::<T>::of(raw), &*raw.cast()) };
        private.driver.tx_timeout(device, index);
    }

    unsafe extern "C" fn get_stats(raw: *mut net_device, stats: *mut LinkStats) {
        // SAFETY: By the callback contract. The core has zeroed `stats`.
        unsafe { Private::<T>::of(raw).driver.link_stats(&mut *stats) };
    }

    unsafe extern "C" fn add_vlan(raw: *mut net_device, _protocol: u16, vlan: u16) -> c_int {
        // SAFETY: By the callback contract.
        errno(unsafe { Private::<T>::of(raw) }.driver.add_vlan(vlan))
    }

    unsafe extern "C" fn remove_vlan(raw: *mut net_device, _protocol: u16, vlan: u16) -> c_int {
        // SAFETY: By the callback contract.
        errno(unsafe { Private::<T>::of(raw) }.driver.remove_vlan(vlan))
    }

    unsafe extern "C" fn fix_features(raw: *mut net_device, wanted: u64) -> u64 {
        // SAFETY: By the callback contract.
        let private = unsafe { Private::<T>::of(raw) };
        private.driver.fix_features(Features(wanted)).0
    }

    unsafe extern "C" fn set_features(raw: *mut net_device, features: u64) -> c_int {
        // SAFETY: By the callback contract.
        let (driver, device) = unsafe { Locked::<T>::with_driver(raw) };
        errno(driver.set_features(device, Features(features)))
    }

    unsafe extern "C" fn get_timestamping(
        raw: *mut net_device,
        config: *mut bindings::kernel_hwtstamp_config,
    ) -> c_int {
        // SAFETY: By the callback contract.
        let (private, config) = unsafe { (Private::<T>::of(raw), &mut *config) };
        report(private.driver.timestamping(), config);
        0
    }

    unsafe extern "C" fn set_timestamping(
        raw: *mut net_device,
        config: *mut bindings::kernel_hwtstamp_config,
        _: *mut bindings::netlink_ext_ack,
    ) -> c_int {
        // SAFETY: By the callback contract.
        let ((driver, device), config) = unsafe { (Locked::<T>::with_driver(raw), &mut *config) };
        let wanted = Timestamping {
            tx: match config.tx_type as u32 {
                bindings::HWTSTAMP_TX_OFF => false,
                bindings::HWTSTAMP_TX_ON => true,
                _ => return ERANGE.to_errno(),
            },
            rx: config.rx_filter as u32 != bindings::HWTSTAMP_FILTER_NONE,
        };
        errno(driver.set_timestamping(device, wanted).map(|()| {
            report(wanted, config);
            // SAFETY: The device is valid, and the RTNL is held.
            unsafe { bindings::netdev_update_features(raw) };
        }))
    }
}

fn report(timestamping: Timestamping, config: &mut bindings::kernel_hwtstamp_config) {
    config.tx_type = match timestamping.tx {
        true => bindings::HWTSTAMP_TX_ON,
        false => bindings::HWTSTAMP_TX_OFF,
    } as c_int;
    config.rx_filter = match timestamping.rx {
        true => bindings::HWTSTAMP_FILTER_ALL,
        false => bindings::HWTSTAMP_FILTER_NONE,
    } as c_int;
}
