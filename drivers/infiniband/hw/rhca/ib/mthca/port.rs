// SPDX-License-Identifier: GPL-2.0

//! InfiniHost's ports: their static rates, which count from the link's own, and their address vectors.

use super::VerbsMode;
use crate::{
    hw::mthca::Mthca,
    ib::{
        ports::{PortAgent, Ports},
        verbs::PortVerbs,
    },
    icm::{query_attribute, IcmFamily},
    prelude::*,
    queue::Address,
};
use prm::{
    checked::PortLimits,
    mad::{PortInfo, SmpData, SubnetAttribute},
    qp::AddressVector,
    wqe::DatagramSegment,
};
use rdma::ah::{AhAttr, Rate};

/// PortInfo's code for each width of a link, and its lanes.
const WIDTHS: [(u8, u32); 4] = [(1, 1), (2, 4), (4, 8), (8, 12)];
/// The rate code that all firmware has.
const FALLBACK_RATE: u8 = 1;
/// The code for messages of up to 2 KiB.
const MAX_MESSAGE_2K: u8 = 3;
/// Arbel needs this for a DGID even when there is no GRH.
const PLACEHOLDER_DGID: [u8; 16] = 2u128.to_be_bytes();

/// The link's rate when it was last asked for, in multiples of 2.5 Gb/s.
pub(crate) struct LinkRate(Atomic<u32>);

fn link_rate<M: VerbsMode>(ports: &Ports<Mthca<M>>, port: u8) -> u32 {
    ports.get(port).map_or(0, |port| port.state.0.load(Relaxed))
}

impl<M: VerbsMode> PortAgent for Mthca<M> {
    type PortState = LinkRate;

    fn new_port_state() -> LinkRate {
        LinkRate(Atomic::new(0))
    }

    fn query_agent(&self, port: u8, attribute: SubnetAttribute, modifier: u32) -> Result<SmpData> {
        query_attribute(&self.hca().engine, port, attribute, modifier)
    }

    fn saw_port_info(rate: &LinkRate, info: &PortInfo) {
        let width = WIDTHS
            .iter()
            .find(|width| width.0 == info.link_width_active);
        let lanes = width.map_or(0, |width| width.1);
        rate.0
            .store(u32::from(info.link_speed_active) * lanes, Relaxed);
    }
}

impl<M: VerbsMode> PortVerbs for Mthca<M> {
    const HAS_FURTHER_AGENTS: bool = false;
    const MAILBOX_HAS_SOURCE_LID: bool = true;

    /// `ib_mthca` always writes VL 0 in QP1's headers.
    fn gsi_vl(_: &LinkRate, _sl: u8) -> u8 {
        0
    }

    fn encode_rate(ports: &Ports<Self>, port: u8, rate: Rate) -> u8 {
        let full = link_rate(ports, port);
        let Some(wanted) = rate.multiple().filter(|&wanted| wanted < full) else {
            return 0;
        };
        let code = M::rate_code(wanted, full);
        match ports.hw.hca().limits.static_rates & (1 << code) {
            0 => FALLBACK_RATE,
            _ => code,
        }
    }

    fn decode_rate(ports: &Ports<Self>, port: u8, code: u8) -> Rate {
        let offered = ports.hw.hca().limits.static_rates;
        Rate::from_multiple(M::rate_multiple(code, link_rate(ports, port), offered))
    }

    fn address(mut vector: AddressVector, _: &AhAttr, port: &PortLimits) -> Result<Address> {
        vector.max_message = MAX_MESSAGE_2K;
        match vector.grh {
            // The two ports' GID tables count as one.
            true => vector.gid_index += u8::try_from(u16::from(vector.port - 1) * port.gids)?,
            false => vector.dgid = PLACEHOLDER_DGID,
        }
        Address::new(&DatagramSegment {
            av: vector,
            ..Default::default()
        })
    }
}
