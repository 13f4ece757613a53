// SPDX-License-Identifier: GPL-2.0

//! Which frames reach a netdev's QP.
//!
//! With B0 steering each address is a group in the multicast table, and each port has two lists of
//! QPs for the frames that match no group. With A0 the QPN follows from an address's place in the MAC
//! table, so there is only one unicast address. Either way the port has a filter for multicast.

use super::Wire;
use crate::{
    cmd::{commands, Args, Done},
    hw::mlx4::tables::{mac_number, Held},
    icm::{mcg::Key, Number},
    prelude::*,
};
use prm::{
    cmd::{cap, Mgm, MgmMember, Opcode},
    connectx::{
        self as layout, DefaultSteering, MulticastFilter, MulticastFilterEntry, PortSetting,
        RqpCalc, SteeringKey,
    },
    packet::Mac,
};

const BROADCAST: Mac = [0xff; 6];

commands! {
    SetMulticastFilter { port: u8, what: MulticastFilter, entry: MulticastFilterEntry }
        = SET_MCAST_FLTR on port -> Done, |c, _| {
        Args::new(u64::from_be_bytes(c.entry.encode()), c.port, c.what.0)
    };
    /// Names the QP for the frames that match no group, or none.
    WriteDefault { port: u8, unicast: bool, qpn: Option<u32> } = WRITE_MGM on port -> Done, |c, inbox| {
        let (protocol, members) = (layout::PROTOCOL_ETHERNET, c.qpn.is_some().into());
        inbox.put(&Mgm { protocol, members, ..Default::default() })?;
        inbox.put(&MgmMember { qpn: c.qpn.unwrap_or(0), ..Default::default() })?;
        let modifier = DefaultSteering { port: c.port, unicast: c.unicast };
        Args::new(0, u32::from_be_bytes(modifier.encode()), layout::WRITE_MCG_DEFAULT)
    };
}

/// The frames that are wanted, beside broadcasts.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    pub(crate) address: Mac,
    pub(crate) promiscuous: bool,
    pub(crate) all_multicast: bool,
    /// It is not used with A0.
    pub(crate) unicast: &'a [Mac],
    pub(crate) multicast: &'a [Mac],
}

/// A port's own address in its MAC table.
pub(crate) struct OwnAddress(Held);

impl OwnAddress {
    pub(crate) fn new(wire: &Wire, address: Mac) -> Result<Self> {
        wire.hw_port()?.macs.hold(mac_number(address)).map(Self)
    }

    /// A number for the QP that frames are to be steered to.
    pub(crate) fn qp_number(&self, wire: &Wire) -> Result<Number> {
        let (qps, port) = (&wire.hw().hca.pools.qps, wire.hw_port()?);
        if wire.hw().features.has_b0_steering {
            return qps.alloc();
        }
        // No command ends A0 steering, so nobody else gets these numbers until the card is reset.
        if port.first_a0_qpn.load(Relaxed) == 0 {
            port.first_a0_qpn
                .store(qps.set_aside(1 << port.offer.log_macs)?, Relaxed);
        }
        qps.take_set_aside(port.first_a0_qpn.load(Relaxed) + u32::from(self.0.index))
    }
}

/// The steering of one port to one QP. [`Self::detach_multicast`] and [`Self::detach_unicast`] must
/// come before that QP goes.
pub(crate) struct Steering {
    wire: Wire,
    qpn: u32,
    is_b0: bool,
    /// With B0 it moves to `unicast`.
    own: Option<OwnAddress>,
    unicast: KVec<(Mac, Held)>,
    multicast: KVVec<Mac>,
    is_promiscuous: bool,
    /// Whether the QP is in the lists for unicast frames and for multicast frames.
    is_default: [bool; 2],
}

impl Steering {
    /// With A0 this steers the port's own address and broadcasts. It comes before INIT_PORT.
    pub(crate) fn new(wire: &Wire, own: OwnAddress, qpn: u32) -> Result<Self> {
        let this = Self {
            wire: wire.clone(),
            qpn,
            is_b0: wire.hw().features.has_b0_steering,
            own: Some(own),
            unicast: KVec::new(),
            multicast: KVVec::new(),
            is_promiscuous: false,
            is_default: [false; 2],
        };
        wire.set_lost_address(false);
        this.calculate_qpns(false).map(|()| this)
    }

    /// With B0 this does. It comes after INIT_PORT.
    pub(crate) fn attach(&mut self, wanted: Wanted<'_>) -> Result {
        if !self.is_b0 {
            return Ok(());
        }
        let steered = self.steer_unicast(wanted.address, &[]);
        self.own = None;
        match steered.and_then(|()| self.steer_multicast(&[])) {
            Ok(()) => Ok(()),
            // This does without the table, if that is full.
            Err(_) => self.apply(wanted),
        }
    }

    fn calculate_qpns(&self, promiscuous: bool) -> Result {
        if self.is_b0 {
            return Ok(());
        }
        let is_direct = self.wire.hw().hca.limits.has(cap::MC_STEERING);
        let settings = RqpCalc {
            base_qpn: self.wire.hw_port()?.first_a0_qpn.load(Relaxed),
            log_macs: self.wire.hw_port()?.offer.log_macs,
            no_vlan_index: layout::NO_VLAN_INDEX,
            vlan_miss_index: layout::VLAN_MISS_INDEX,
            promiscuous,
            promiscuous_qpn: self.qpn,
            multicast_default: !is_direct,
            multicast_direct: is_direct,
            multicast_qpn: self.qpn,
        };
        self.wire.set(PortSetting::RQP_CALC, settings)
    }

    fn key(port: u8, mac: Mac, unicast: bool) -> Key {
        Key {
            gid: SteeringKey { port, unicast, mac }.encode(),
            protocol: layout::PROTOCOL_ETHERNET,
        }
    }

    fn join(&self, mac: Mac, unicast: bool) -> Result {
        let key = Self::key(self.wire.port, mac, unicast);
        self.wire.hw().hca.groups.join(key, self.qpn, false)
    }

    fn keep_unicast(&mut self, stays: impl Fn(&Mac) -> bool) {
        let (groups, port, qpn) = (&self.wire.hw().hca.groups, self.wire.port, self.qpn);
        while let Some(nth) = self.unicast.iter().position(|(mac, _)| !stays(mac)) {
            if let Ok((mac, _held)) = self.unicast.remove(nth) {
                groups.leave(Self::key(port, mac, true), qpn);
            }
        }
    }

    fn keep_multicast(&mut self, stays: impl Fn(&Mac) -> bool) {
        let (groups, port, qpn) = (&self.wire.hw().hca.groups, self.wire.port, self.qpn);
        self.multicast.retain(|mac| {
            let stays = stays(mac);
            if !stays {
                groups.leave(Self::key(port, *mac, false), qpn);
            }
            stays
        });
    }

    fn steer_unicast(&mut self, own: Mac, others: &[Mac]) -> Result {
        self.keep_unicast(|mac| *mac == own || others.contains(mac));
        for &mac in Iterator::chain([own].iter(), others) {
            if self.unicast.iter().all(|(known, _)| *known != mac) {
                self.unicast.reserve(1, GFP_KERNEL)?;
                let held = self.wire.hw_port()?.macs.hold(mac_number(mac))?;
                self.join(mac, true)?;
                self.unicast.push((mac, held), GFP_KERNEL)?;
            }
        }
        Ok(())
    }

    fn steer_multicast(&mut self, wanted: &[Mac]) -> Result {
        self.keep_multicast(|mac| *mac == BROADCAST || wanted.contains(mac));
        for &mac in Iterator::chain([BROADCAST].iter(), wanted) {
            if self.is_b0 && !self.multicast.contains(&mac) {
                self.multicast.reserve(1, GFP_KERNEL)?;
                self.join(mac, false)?;
                self.multicast.push(mac, GFP_KERNEL)?;
            }
        }
        Ok(())
    }

    /// Has the QP get the unicast or the multicast frames that match no group, or not.
    fn set_default(&mut self, unicast: bool, wanted: bool) -> Result {
        let is_default = &mut self.is_default[usize::from(!unicast)];
        if self.is_b0 && *is_default != wanted {
            let (port, qpn) = (self.wire.port, wanted.then_some(self.qpn));
            self.wire
                .hw()
                .hca
                .run(&WriteDefault { port, unicast, qpn })?;
            *is_default = wanted;
        }
        Ok(())
    }

    fn filter(&self, what: MulticastFilter, clear: bool, mac: Mac) -> Result {
        let (port, entry) = (self.wire.port, MulticastFilterEntry { clear, mac });
        let hca = &self.wire.hw().hca;
        hca.run(&SetMulticastFilter { port, what, entry })
    }

    fn disable_filter(&self) -> Result {
        self.filter(MulticastFilter::DISABLE, false, Mac::default())
    }

    fn admit_only(&mut self, multicast: &[Mac]) -> Result {
        self.set_default(false, false)?;
        self.disable_filter()?;
        self.filter(MulticastFilter::ADD, true, BROADCAST)?;
        let mut addresses = multicast.iter();
        addresses.try_for_each(|&mac| self.filter(MulticastFilter::ADD, false, mac))?;
        self.filter(MulticastFilter::ENABLE, false, Mac::default())?;
        self.steer_multicast(multicast)
    }

    /// Steers what is `wanted`. If a table is full, it steers all frames of that kind.
    pub(crate) fn apply(&mut self, wanted: Wanted<'_>) -> Result {
        let is_full = self.is_b0 && self.steer_unicast(wanted.address, wanted.unicast).is_err();
        let promiscuous = wanted.promiscuous || is_full;
        if promiscuous != self.is_promiscuous {
            self.set_default(true, promiscuous)?;
            self.set_default(false, promiscuous)?;
            self.calculate_qpns(promiscuous)?;
            if promiscuous {
                self.disable_filter()?;
            }
            self.is_promiscuous = promiscuous;
        }
        if !promiscuous && (wanted.all_multicast || self.admit_only(wanted.multicast).is_err()) {
            self.disable_filter()?;
            self.set_default(false, true)?;
        }
        Ok(())
    }

    /// Gives up `old` as the port's own address, and steers `wanted.address`, which may be the same.
    /// After a failure the port must be started again.
    pub(crate) fn replace_address(&mut self, old: Mac, wanted: Wanted<'_>) -> Result {
        if self.is_b0 {
            self.keep_unicast(|mac| *mac != old);
            return match self.steer_unicast(wanted.address, wanted.unicast) {
                Ok(()) => Ok(()),
                Err(_) => self.apply(wanted),
            };
        }
        let index = self.own.take().map(|own| own.0.index);
        let own = self
            .own
            .insert(OwnAddress::new(&self.wire, wanted.address)?);
        (Some(own.0.index) == index).then_some(()).ok_or(EAGAIN)
    }

    pub(crate) fn detach_multicast(&mut self) {
        if let Err(error) = self
            .set_default(true, false)
            .and(self.set_default(false, false))
        {
            // The card would go on writing frames to whoever gets the QPN next.
            let state = self.wire.hw().hca.state();
            state.stop(format_args!("ending promiscuous mode failed: {error:?}"));
        }
        self.keep_multicast(|_| false);
        // A failure has been logged, and the next start fills the filter anew.
        let _ = self.filter(MulticastFilter::ADD, true, Mac::default());
    }

    pub(crate) fn detach_unicast(&mut self) {
        self.keep_unicast(|_| false);
    }
}

impl Drop for Steering {
    fn drop(&mut self) {
        self.own = None;
        self.wire.set_lost_address(true);
    }
}
