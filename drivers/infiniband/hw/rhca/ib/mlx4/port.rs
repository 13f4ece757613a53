// SPDX-License-Identifier: GPL-2.0

//! ConnectX's ports: on InfiniBand their speeds, their SL-to-VL tables and port management events.
//! [`roce`] has the rest.

use super::roce;
use crate::{
    hw::mlx4::Mlx4,
    ib::{
        ports::{PortAgent, Ports},
        verbs::PortVerbs,
    },
    icm::{query_attribute, IcmFamily},
    prelude::*,
    queue::Address,
};
use kext::netdev::Handle;
use prm::{
    checked::PortLimits,
    cmd::cap,
    connectx::STATIC_RATE_OFFSET,
    event::{Eqe, PortInfoEvent, PortManagement, SlToVlEvent},
    mad::{PortCountersExtended, PortInfo, SmpData, SubnetAttribute},
    qp::AddressVector,
    wqe::DatagramSegment,
};
use rdma::{
    ah::{AhAttr, Rate},
    attr::{PortAttr, Speed},
    device::Protocol,
    event::PortEvent,
};

/// The card's code for 2.5 Gb/s, which has the code 2 in a path record.
const LOWEST_RATE: u8 = 2 + STATIC_RATE_OFFSET;
/// The card's codes for rates have four bits.
const HIGHEST_RATE: u8 = 15;
const VL_BITS: u32 = 4;

pub(crate) struct Mlx4Port {
    /// The SL-to-VL table, from the top bits down. The card does not choose the VL of a packet whose
    /// headers the driver builds.
    sl_to_vl: Atomic<u64>,
    /// The subnet manager may have changed that table unseen.
    is_stale: Atomic<bool>,
    /// The last port management event named a subnet manager.
    has_manager: Atomic<bool>,
}

fn read_sl_to_vl(ports: &Ports<Mlx4>, port: u8) -> Result {
    let table = ports.query(port, SubnetAttribute::SL_TO_VL, 0)?;
    let table = u64::from_be_bytes(*table.first_chunk().ok_or(EIO)?);
    ports.get(port)?.state.sl_to_vl.store(table, Relaxed);
    Ok(())
}

/// Has the next query of a port read its SL-to-VL table, if the driver learns of a new one in no other
/// way. The core queries a port before it passes that port's events on.
fn mark_stale(hw: &Mlx4, state: &Mlx4Port) {
    if hw.is_secure_host && !hw.features.has_sl_to_vl_events {
        state.is_stale.store(true, Relaxed);
    }
}

impl PortAgent for Mlx4 {
    type PortState = Mlx4Port;

    fn new_port_state() -> Mlx4Port {
        Mlx4Port {
            sl_to_vl: Atomic::new(0),
            is_stale: Atomic::new(false),
            has_manager: Atomic::new(false),
        }
    }

    fn query_agent(&self, port: u8, attribute: SubnetAttribute, modifier: u32) -> Result<SmpData> {
        query_attribute(&self.hca().engine, port, attribute, modifier)
    }

    fn before_query(ports: &Ports<Self>, port: u8) -> Result {
        if ports.get(port)?.state.is_stale.xchg(false, Relaxed) {
            // A failure has been logged, and the old table serves.
            let _ = read_sl_to_vl(ports, port);
        }
        Ok(())
    }

    fn speed(ports: &Ports<Self>, port: u8, info: &PortInfo) -> Result<Speed> {
        ports.extended_speed(port, info)
    }

    fn became_active(&self, state: &Mlx4Port) {
        mark_stale(self, state);
    }

    fn management_event(ports: &Ports<Self>, port: u8, eqe: &Eqe) -> Result {
        let state = &ports.get(port)?.state;
        let raise = |event, happened| ports.raise(port, event, happened);
        match PortManagement(eqe.subtype) {
            PortManagement::PORT_INFO => {
                let info = PortInfoEvent::decode(&eqe.data);
                // The event's LID of the subnet manager is valid only with one of these flags.
                let manager_changed = info.sm_lid_changed || info.sm_sl_changed;
                let had_manager =
                    manager_changed && state.has_manager.xchg(info.sm_lid != 0, Relaxed);
                if info.client_reregister {
                    mark_stale(&ports.hw, state);
                }
                raise(PortEvent::ClientReregister, info.client_reregister);
                raise(PortEvent::LidChange, info.lid_changed);
                raise(PortEvent::GidChange, info.gid_prefix_changed);
                raise(PortEvent::SmChange, had_manager);
            }
            PortManagement::PKEY_TABLE => raise(PortEvent::PkeyChange, true),
            PortManagement::GUID_INFO => raise(PortEvent::GidChange, true),
            PortManagement::SL_TO_VL if ports.hw.features.has_sl_to_vl_events => {
                let table = SlToVlEvent::decode(&eqe.data).table;
                state.sl_to_vl.store(u64::from_be_bytes(table), Relaxed);
            }
            _ => {}
        }
        Ok(())
    }
}

impl PortVerbs for Mlx4 {
    const HAS_FURTHER_AGENTS: bool = true;
    const MAILBOX_HAS_SOURCE_LID: bool = false;

    /// A query that fails has been logged, and the port works without its answer.
    fn prepare_port(ports: &Ports<Self>, port: u8) {
        let _ = read_sl_to_vl(ports, port);
    }

    fn ethernet_protocol(&self) -> Protocol {
        match (self.features.has_roce_v2, self.hca().limits.has(cap::ROCE)) {
            (true, _) => Protocol::RoceV1V2,
            (false, true) => Protocol::RoceV1,
            (false, false) => Protocol::RawEthernet,
        }
    }

    fn ethernet_attributes(&self, port: u8, netdev: &Handle) -> Result<PortAttr> {
        roce::port_attributes(self, port, netdev)
    }

    fn ethernet_traffic(&self, port: u8) -> Result<PortCountersExtended> {
        roce::traffic(self, port)
    }

    fn address(av: AddressVector, address: &AhAttr, _: &PortLimits) -> Result<Address> {
        match &address.ethernet {
            Some(route) => Address::new(&roce::datagram_segment(av, address, route)),
            None => Address::new(&DatagramSegment {
                av,
                ..Default::default()
            }),
        }
    }

    fn sl_to_vl_was_set(ports: &Ports<Self>, port: u8) -> Result {
        match ports.hw.features.has_sl_to_vl_events {
            true => Ok(()),
            false => read_sl_to_vl(ports, port),
        }
    }

    fn gsi_vl(state: &Mlx4Port, sl: u8) -> u8 {
        let table = state.sl_to_vl.load(Relaxed);
        (table.rotate_left(u32::from(sl) * VL_BITS) >> (u64::BITS - VL_BITS)) as u8
    }

    /// Takes the highest code that the card has, and that is not above the one asked for.
    fn encode_rate(ports: &Ports<Self>, _port: u8, rate: Rate) -> u8 {
        if rate == Rate::default() {
            return 0;
        }
        let offered = ports.hw.hca().limits.static_rates;
        let mut codes = LOWEST_RATE..=rate.0.saturating_add(STATIC_RATE_OFFSET).min(HIGHEST_RATE);
        let is_offered = |code: &u8| offered & (1 << code) != 0;
        codes.rfind(is_offered).unwrap_or(LOWEST_RATE)
    }

    fn decode_rate(_: &Ports<Self>, _port: u8, code: u8) -> Rate {
        Rate(code.saturating_sub(STATIC_RATE_OFFSET))
    }
}
