// SPDX-License-Identifier: GPL-2.0

//! Ethernet ports. The core makes their GIDs from the addresses of their netdevs, finds the MAC
//! addresses of peers, and raises the events of those that are not in a bond.

use crate::{
    attr::PortAttr,
    bindings::{self, ib_gid_attr},
    device::{driver, Builder, Driver},
    macros::ops,
};
use kernel::{
    error::{from_result, to_result},
    prelude::*,
};
use kext::netdev::Handle;

/// The UDP port of RoCE v2.
pub const UDP_PORT: u16 = bindings::ROCE_V2_UDP_DPORT as u16;

/// The first of the UDP source ports that RoCE v2 uses.
pub const FIRST_SOURCE_PORT: u16 = bindings::IB_ROCE_UDP_ENCAP_VALID_PORT_MIN as u16;
/// A VLAN tag has its priority in the top three bits.
pub const PRIORITY_SHIFT: u32 = 13;

/// A MAC address.
pub type Mac = [u8; 6];

/// How the packets of a GID are framed.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Framing {
    /// RoCE v1: a GRH follows the Ethernet header.
    #[default]
    V1,
    /// RoCE v2 in UDP and IPv4. The GID ends with the address.
    V2Ipv4,
    /// RoCE v2 in UDP and IPv6.
    V2Ipv6,
}

impl Framing {
    fn new(kind: bindings::ib_gid_type, gid: [u8; 16]) -> Self {
        match (kind, core::net::Ipv6Addr::from(gid).to_ipv4_mapped()) {
            (bindings::IB_GID_TYPE_ROCE_UDP_ENCAP, Some(_)) => Self::V2Ipv4,
            (bindings::IB_GID_TYPE_ROCE_UDP_ENCAP, None) => Self::V2Ipv6,
            _ => Self::V1,
        }
    }

    /// Whether it is RoCE v2.
    pub fn is_v2(self) -> bool {
        self != Self::V1
    }
}

/// The Ethernet part of an address.
#[derive(Clone, Copy, Default)]
pub struct EthernetRoute {
    /// The next hop's address.
    pub destination: Mac,
    /// That of our GID's netdev.
    pub source: Mac,
    /// The id of that netdev's VLAN.
    pub vlan: Option<u16>,
    /// The framing of our GID.
    pub framing: Framing,
}

impl EthernetRoute {
    /// # Safety
    ///
    /// `gid` is null, or an entry of the core's table to which the caller has a reference.
    pub(crate) unsafe fn new(gid: *const ib_gid_attr, destination: Mac) -> Result<Self> {
        /// The core copies an address in 16-bit words.
        #[repr(align(2))]
        struct Aligned(Mac);
        let (mut source, mut vlan) = (Aligned([0; 6]), 0);
        if gid.is_null() {
            return Err(EINVAL);
        }
        // SAFETY: By the safety requirement. The call writes a MAC address and a VLAN id, and does not
        // sleep. Only the netdev of an entry changes while it has references.
        let framing = unsafe {
            to_result(bindings::rdma_read_gid_l2_fields(
                gid,
                &mut vlan,
                source.0.as_mut_ptr(),
            ))?;
            Framing::new((*gid).gid_type, (*gid).gid.raw)
        };
        Ok(Self {
            destination,
            source: source.0,
            vlan: (vlan != NO_VLAN).then_some(vlan),
            framing,
        })
    }
}

/// What the core has in place of a VLAN id for none.
pub(crate) const NO_VLAN: u16 = 0xffff;

/// An entry of a port's GID table.
#[derive(Clone, Copy, Default)]
pub struct Gid {
    /// The address.
    pub gid: [u8; 16],
    /// How its packets are framed.
    pub framing: Framing,
}

/// A device that keeps the GIDs of its RoCE ports.
pub trait Roce: Driver {
    /// Sets or clears an entry, whose index addresses will name. The core clears one whatever the result.
    fn set_gid(&self, port: u8, index: u16, gid: Option<Gid>) -> Result;
}

impl PortAttr {
    /// What an Ethernet port takes from its `netdev`: its state and its MTU. `has_link` is what the
    /// card says now.
    ///
    /// The core raises no events for a netdev in a bond, so the driver passes the card's on. Those come
    /// before the carrier changes.
    pub fn of_netdev(netdev: &Handle, has_link: bool) -> Self {
        let mut attr = Self::disabled();
        let is_active = match netdev.is_bonded() {
            true => netdev.is_running() && has_link,
            false => netdev.is_active(),
        };
        if is_active {
            attr.state = bindings::IB_PORT_ACTIVE as u8;
            attr.phys_state = bindings::IB_PORT_PHYS_STATE_LINK_UP as u8;
        }
        // SAFETY: The function takes any value.
        let mtu = unsafe { bindings::iboe_get_mtu(netdev.mtu().try_into().unwrap_or(0)) };
        Self {
            max_mtu: bindings::IB_MTU_4096 as u8,
            active_mtu: attr.active_mtu.max(mtu as u8),
            port_cap_flags: bindings::IB_PORT_CM_SUP,
            ..attr
        }
    }
}

impl<T: Driver> Builder<T> {
    /// Names the netdev of an Ethernet `port`. The core holds it until the device is dropped.
    pub fn netdev(self, port: u8, netdev: &Handle) -> Result<Self> {
        // SAFETY: Both devices are alive, and the core checks the port.
        to_result(unsafe {
            bindings::ib_device_set_netdev(self.as_raw(), netdev.as_ptr(), port.into())
        })?;
        Ok(self)
    }
}

impl<T: Roce> Builder<T> {
    /// Installs [`Roce`].
    pub fn roce(self, supported: bool) -> Self {
        self.install(
            supported,
            ops! {
                add_gid: set_gid::<T, true>,
                del_gid: set_gid::<T, false>,
            },
        )
    }
}

/// # Safety
///
/// The callback contract. The core clears the entries before it has finished unregistering the device.
unsafe extern "C" fn set_gid<T: Roce, const ADD: bool>(
    attr: *const ib_gid_attr,
    _: *mut *mut c_void,
) -> c_int {
    // SAFETY: By the callback contract. Any bytes are a GID.
    from_result(|| unsafe {
        let gid = (*attr).gid.raw;
        let entry = Gid {
            gid,
            framing: Framing::new((*attr).gid_type, gid),
        };
        let port = (*attr).port_num.try_into()?;
        driver::<T>((*attr).device).set_gid(port, (*attr).index, ADD.then_some(entry))?;
        Ok(0)
    })
}
