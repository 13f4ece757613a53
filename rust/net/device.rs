// SPDX-License-Identifier: GPL-2.0

//! A network device: what its driver implements, and its registration.

use crate::{bindings, devlink, ethtool, ops, raw_device, tx, Handle, Mac};
use core::{marker::PhantomData, mem::offset_of, ops::Deref, ptr::NonNull};
use kernel::{
    error::to_result,
    prelude::*,
    sync::Arc,
    time::{msecs_to_jiffies, Delta},
    types::Opaque,
};

static_assert!(offset_of!(bindings::net_device, priv_) == bindings::RUST_NET_PRIV_OFFSET as usize);

/// A set of offloads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Features(pub(crate) u64);

impl Features {
    /// Frames to send may be in pieces.
    pub const GATHER: Self = Self(1 << bindings::NETIF_F_SG_BIT);
    /// The card fills in TCP and UDP checksums, over IPv4 and IPv6.
    pub const TX_CHECKSUM: Self =
        Self((1 << bindings::NETIF_F_IP_CSUM_BIT) | (1 << bindings::NETIF_F_IPV6_CSUM_BIT));
    /// It segments TCP, over IPv4 and IPv6.
    pub const TSO: Self =
        Self((1 << bindings::NETIF_F_TSO_BIT) | (1 << bindings::NETIF_F_TSO6_BIT));
    /// It verifies checksums.
    pub const RX_CHECKSUM: Self = Self(1 << bindings::NETIF_F_RXCSUM_BIT);
    /// It reports the hash of a frame's flow.
    pub const RX_HASH: Self = Self(1 << bindings::NETIF_F_RXHASH_BIT);
    /// It inserts 802.1Q tags.
    pub const VLAN_INSERT: Self = Self(1 << bindings::NETIF_F_HW_VLAN_CTAG_TX_BIT);
    /// It strips them.
    pub const VLAN_STRIP: Self = Self(1 << bindings::NETIF_F_HW_VLAN_CTAG_RX_BIT);
    /// It admits only the VLANs that it is told of.
    pub const VLAN_FILTER: Self = Self(1 << bindings::NETIF_F_HW_VLAN_CTAG_FILTER_BIT);
    /// It strips 802.1ad tags.
    pub const SERVICE_VLAN_STRIP: Self = Self(1 << bindings::NETIF_F_HW_VLAN_STAG_RX_BIT);
    /// It filters them, and is told of their VLANs in the same way.
    pub const SERVICE_VLAN_FILTER: Self = Self(1 << bindings::NETIF_F_HW_VLAN_STAG_FILTER_BIT);
    /// It reaches all memory.
    pub const HIGH_DMA: Self = Self(1 << bindings::NETIF_F_HIGHDMA_BIT);

    /// Whether it has any of `other`.
    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// This set, without `other` unless `condition` holds.
    pub fn keeping_if(self, other: Self, condition: bool) -> Self {
        Self(self.0 & !(other.0 * u64::from(!condition)))
    }
}

impl core::ops::BitOr for Features {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The frames that an interface wants, beside those for its own address and broadcasts.
#[derive(Default)]
pub struct RxMode {
    /// All frames.
    pub promiscuous: bool,
    /// All multicast frames.
    pub all_multicast: bool,
    /// Further unicast addresses.
    pub unicast: KVVec<Mac>,
    /// Multicast addresses.
    pub multicast: KVVec<Mac>,
}

/// Which frames the card stamps with its time.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Timestamping {
    /// Those sent that ask for it.
    pub tx: bool,
    /// All that are received.
    pub rx: bool,
}

/// The counters of `ip -s link`.
pub type LinkStats = bindings::rtnl_link_stats64;

/// The driver of one interface. Its methods may sleep, unless they say otherwise.
pub trait Driver: ethtool::Ethtool + Send + Sync + Sized + 'static {
    /// Writes the descriptors of one transmit queue.
    type Sender: tx::Sender;

    /// The most bytes of headers that the card repeats in each segment. The stack segments a frame
    /// that has more.
    const MAX_TSO_HEADER: u32;

    /// Brings the interface up.
    fn open(&self, device: &Locked<Self>) -> Result;

    /// Takes it down, and drops its queues.
    fn stop(&self, device: &Locked<Self>);

    /// Sets the filters of an interface that is up. After a failure it is called again later.
    fn set_rx_mode(&self, device: &Locked<Self>, mode: RxMode) -> Result;

    /// Changes the address to a valid unicast one.
    fn set_address(&self, device: &Locked<Self>, address: Mac) -> Result;

    /// Changes the MTU to one within its limits.
    fn set_mtu(&self, device: &Locked<Self>, mtu: u32) -> Result;

    /// Admits a VLAN. It may come once for each kind of tag.
    fn add_vlan(&self, vlan: u16) -> Result;

    /// Undoes [`Self::add_vlan`].
    fn remove_vlan(&self, vlan: u16) -> Result;

    /// Those of the `wanted` offloads that can be had now.
    fn fix_features(&self, wanted: Features) -> Features;

    /// Changes the offloads.
    fn set_features(&self, device: &Locked<Self>, features: Features) -> Result;

    /// What is being stamped.
    fn timestamping(&self) -> Timestamping;

    /// Changes that. The offloads are then fixed again.
    fn set_timestamping(&self, device: &Locked<Self>, wanted: Timestamping) -> Result;

    /// Transmit queue `index` has been full for too long. It must not sleep.
    fn tx_timeout(&self, device: &Device, index: u32);

    /// Does what [`Device::schedule_work`] was called for.
    fn work(&self, device: &Locked<Self>);

    /// Fills in `stats`, which are zero. It must not sleep.
    fn link_stats(&self, stats: &mut LinkStats);
}

/// A network device that has been registered.
#[repr(transparent)]
pub struct Device(Opaque<bindings::net_device>);

impl Device {
    /// The device that `handle` refers to.
    pub fn of(handle: &Handle) -> &Self {
        // SAFETY: The handle keeps the device alive, and `Self` is a transparent wrapper.
        unsafe { &*handle.as_ptr().cast() }
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::net_device {
        self.0.get()
    }

    /// Takes a reference.
    pub fn handle(&self) -> Handle {
        // SAFETY: The device is an Ethernet device, and whoever lent `self` keeps it alive.
        unsafe { Handle::hold(NonNull::from(self).cast()) }
    }

    /// Whether the link is up.
    pub fn has_carrier(&self) -> bool {
        // SAFETY: The device is valid.
        unsafe { bindings::netif_carrier_ok(self.as_raw()) }
    }

    /// Says whether the link is up.
    pub fn set_carrier(&self, is_up: bool) {
        let set = match is_up {
            true => bindings::netif_carrier_on,
            false => bindings::netif_carrier_off,
        };
        // SAFETY: The device is valid. Neither function needs a lock.
        unsafe { set(self.as_raw()) };
    }

    /// Says that the link may have changed and changed back. The caller may sleep.
    pub fn report_flap(&self) {
        // SAFETY: The device is valid, and the function needs no lock.
        unsafe { bindings::netif_carrier_event(self.as_raw()) };
    }

    /// Has [`Driver::work`] called soon, unless the device is being unregistered. Interrupts must be
    /// enabled.
    pub fn schedule_work(&self) {
        // SAFETY: The device is valid.
        unsafe { bindings::netdev_work_sched(self.as_raw(), 1) };
    }
}

/// A device of the driver `T`, while the RTNL is held.
///
/// # Invariants
///
/// It is the device of a [`Registration<T>`].
#[repr(transparent)]
pub struct Locked<T>(Device, PhantomData<T>);

impl<T> Deref for Locked<T> {
    type Target = Device;

    fn deref(&self) -> &Device {
        &self.0
    }
}

impl<T: Driver> Locked<T> {
    /// The driver and the device of a callback.
    ///
    /// # Safety
    ///
    /// For `'a`, `raw` is a device of a [`Registration<T>`], and the RTNL is held.
    pub(crate) unsafe fn with_driver<'a>(raw: *mut bindings::net_device) -> (&'a T, &'a Self) {
        // SAFETY: By the safety requirement, and `Self` is a transparent wrapper.
        unsafe { (&Private::<T>::of(raw).driver, &*raw.cast()) }
    }

    /// The offloads that the administrator has asked for.
    pub fn wanted_features(&self) -> Features {
        // SAFETY: The device is valid, and the RTNL protects the field.
        Features(unsafe { (*self.as_raw()).wanted_features })
    }

    /// Sets how many queues are in use.
    pub fn set_channels(&self, ethtool::Channels { rx, tx }: ethtool::Channels) -> Result {
        // SAFETY: The device is valid, and the RTNL is held. The call checks the numbers.
        to_result(unsafe { bindings::netif_set_real_num_queues(self.as_raw(), tx, rx) })?;
        // The watchdog looks at every queue, so one that has gone out of use must not stay stopped.
        // SAFETY: The device is valid, and has these queues.
        unsafe {
            for index in tx..(*self.as_raw()).num_tx_queues {
                bindings::netif_tx_wake_queue(bindings::netdev_get_tx_queue(self.as_raw(), index));
            }
        }
        Ok(())
    }
}

/// What the callbacks need. The device's private area points to it.
pub(crate) struct Private<T: Driver> {
    pub(crate) driver: Arc<T>,
    /// One for each transmit queue that the device can have.
    pub(crate) senders: KVec<tx::Seat<T::Sender>>,
    /// How many statistics ethtool has been told of.
    pub(crate) statistics: usize,
}

impl<T: Driver> Private<T> {
    /// # Safety
    ///
    /// `raw` is a device of a [`Registration<T>`]. For `'a` it is in a callback, or has a [`Handle`].
    #[inline(always)]
    pub(crate) unsafe fn of<'a>(raw: *mut bindings::net_device) -> &'a Self {
        // SAFETY: `Registration::new` wrote the pointer. Its target is freed only after the device
        // has been unregistered, which waits for callbacks and handles.
        unsafe { *(&raw const (*raw).priv_).cast::<&Self>() }
    }
}

/// What a new device is like.
pub struct Setup<'a> {
    /// The card.
    pub parent: &'a kernel::device::Device,
    /// Which of its ports this is, from 0. The interface's name depends on it.
    pub dev_port: u16,
    /// The same port in devlink.
    pub devlink_port: Option<devlink::Port>,
    /// The first address.
    pub address: Mac,
    /// Whether that came from [`random_address`], and not from the card.
    pub is_address_random: bool,
    /// The MTU.
    pub mtu: u32,
    /// The largest that it may be set to.
    pub max_mtu: u32,
    /// The queues in use.
    pub channels: ethtool::Channels,
    /// The most that there can be.
    pub max_channels: ethtool::Channels,
    /// The offloads that are always on.
    pub fixed_features: Features,
    /// Those that can be turned off.
    pub optional_features: Features,
    /// Those that work inside a VLAN too.
    pub vlan_features: Features,
    /// Whether it can admit further unicast addresses without being promiscuous.
    pub filters_unicast: bool,
    /// How long a transmit queue may stay full.
    pub tx_timeout: Delta,
}

/// An interface. Dropping it takes it down, and waits until every [`Handle`] to it has been dropped.
///
/// # Invariants
///
/// `raw` came from `alloc_etherdev_mqs`, and its private area points to `private`.
pub struct Registration<T: Driver> {
    raw: NonNull<bindings::net_device>,
    is_registered: bool,
    private: KBox<Private<T>>,
    devlink_port: Option<devlink::Port>,
}

// SAFETY: A device can be unregistered from any thread, and the driver and its senders are `Send`.
unsafe impl<T: Driver> Send for Registration<T> {}

// SAFETY: A shared reference gives only a handle.
unsafe impl<T: Driver> Sync for Registration<T> {}

impl<T: Driver> Registration<T> {
    /// Registers an interface with no carrier. Its callbacks may run before this returns.
    pub fn new(setup: Setup<'_>, driver: Arc<T>) -> Result<Self> {
        if !is_valid_address(setup.address) {
            return Err(EADDRNOTAVAIL);
        }
        let ethtool::Channels { rx, tx } = setup.max_channels;
        let mut private = Private {
            statistics: ethtool::count_statistics(&*driver),
            senders: KVec::new(),
            driver,
        };
        (0..tx).try_for_each(|_| private.senders.push(tx::Seat::empty(), GFP_KERNEL))?;
        let private = KBox::new(private, GFP_KERNEL)?;
        let timeout = msecs_to_jiffies(setup.tx_timeout.as_millis().try_into()?).try_into()?;
        // SAFETY: The call checks its arguments.
        let raw = unsafe { bindings::alloc_etherdev_mqs(size_of::<usize>() as c_int, tx, rx) };
        let mut this = Self {
            raw: NonNull::new(raw).ok_or(ENOMEM)?,
            is_registered: false,
            private,
            devlink_port: setup.devlink_port,
        };
        // SAFETY: Nobody else knows the device yet. Its private area has room for a pointer, and is
        // aligned for it. The tables are static, the registered device holds its parent, and `this`
        // holds the devlink port until the device is gone.
        unsafe {
            let private = (&raw mut (*raw).priv_).cast::<*const Private<T>>();
            private.write(&*this.private);
            (*raw).netdev_ops = &ops::Table::<T>::OPS;
            (*raw).ethtool_ops = &ethtool::Table::<T>::OPS;
            #[cfg(CONFIG_DCB)]
            {
                (*raw).dcbnl_ops = &crate::dcb::Table::<T>::OPS;
            }
            (*raw).dev.parent = raw_device(setup.parent);
            (*raw).dev_port = setup.dev_port;
            (*raw).watchdog_timeo = timeout;
            ((*raw).mtu, (*raw).max_mtu) = (setup.mtu, setup.max_mtu);
            (*raw).hw_features = setup.optional_features.0;
            (*raw).features = (setup.optional_features | setup.fixed_features).0;
            (*raw).vlan_features = setup.vlan_features.0;
            if setup.is_address_random {
                (*raw).addr_assign_type = bindings::NET_ADDR_RANDOM as u8;
            }
            if setup.filters_unicast {
                bindings::netdev_filter_unicast(raw);
            }
            if let Some(port) = &this.devlink_port {
                bindings::set_netdev_devlink_port(raw, port.as_raw());
            }
            bindings::eth_hw_addr_set(raw, setup.address.as_ptr());
            bindings::netif_set_tso_max_size(raw, bindings::GSO_MAX_SIZE);
            bindings::netif_carrier_off(raw);
            let ethtool::Channels { rx, tx } = setup.channels;
            to_result(bindings::netif_set_real_num_queues(raw, tx, rx))?;
            to_result(bindings::register_netdev(raw))?;
        }
        this.is_registered = true;
        Ok(this)
    }

    /// Takes a reference to the device.
    pub fn handle(&self) -> Handle {
        // SAFETY: It is a registered Ethernet device.
        unsafe { Handle::hold(self.raw.cast()) }
    }
}

impl<T: Driver> Drop for Registration<T> {
    fn drop(&mut self) {
        // SAFETY: By the type invariant. No callback runs once the device has been unregistered.
        unsafe {
            if self.is_registered {
                bindings::unregister_netdev(self.raw.as_ptr());
            }
            bindings::free_netdev(self.raw.as_ptr());
        }
    }
}

/// Whether an interface may have `address`: it is neither zero nor a multicast address.
pub fn is_valid_address(address: Mac) -> bool {
    address != Mac::default() && address[0] & 1 == 0
}

/// A locally administered unicast address.
pub fn random_address() -> Mac {
    let mut address = Mac::default();
    // SAFETY: It has six bytes.
    unsafe { bindings::eth_random_addr(address.as_mut_ptr()) };
    address
}

/// The key for receive hashes that all of this machine's cards share.
pub fn rss_key<const N: usize>() -> [u8; N] {
    build_assert!(N <= 52, "the kernel may have no longer key");
    let mut key = [0; N];
    // SAFETY: `key` has room for `N` bytes, and the kernel's key has as many.
    unsafe { bindings::netdev_rss_key_fill(key.as_mut_ptr().cast(), N) };
    key
}
