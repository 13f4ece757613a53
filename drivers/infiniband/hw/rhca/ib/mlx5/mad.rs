// SPDX-License-Identifier: GPL-2.0

//! Management datagrams (MADs) for the agents of mlx5 firmware. It raises its own events for what the
//! subnet manager sets, and sends its own traps.

use super::{counters, Mlx5Device};
use crate::{
    hw::{mlx5::commands::MadIfc, Family},
    ib::{counters::empty_reply, ports::is_for_firmware},
    prelude::*,
};
use prm::{
    mad::{Class, MadHeader, Method},
    mlx5::{MAD_IGNORE_BKEY, MAD_IGNORE_MKEY},
};
use rdma::mad::{Agents, Arrival, Outcome, Request};

impl Agents for Mlx5Device {
    fn process_mad(&self, request: &Request) -> Result<Outcome> {
        let (hw, port, header) = (&*self.hw, request.port, MadHeader::decode(&request.mad));
        self.ports.get(port)?;
        match empty_reply(request) {
            Some(reply) if hw.state().is_stopped() => return Ok(Outcome::Reply(reply)),
            Some(reply) if hw.caps.general.vport_counters => {
                return counters::answer(hw, port, reply)
            }
            _ => {}
        }

        let is_from_agent = matches!(request.arrival, Some(Arrival { source_lid: 0, .. }));
        if header.method == Method::TRAP && is_from_agent {
            return Ok(Outcome::Consumed);
        }
        if !hw.caps.is_infiniband() || !is_for_firmware(&header, true) {
            return Ok(Outcome::Ignored);
        }
        let is_subnet = matches!(header.class, Class::SUBNET | Class::SUBNET_DIRECTED);
        if is_subnet && !self.node.has_smi {
            return Err(EPERM);
        }

        // The keys can be checked only of a MAD whose sender is known, for a trap would name that.
        let is_local = request.arrival.is_none();
        let ignore = (u16::from(request.ignore_mkey || is_local) * MAD_IGNORE_MKEY)
            | (u16::from(request.ignore_bkey || is_local) * MAD_IGNORE_BKEY);
        let result = hw.engine().run(&MadIfc {
            port,
            mad: &request.mad,
            ignore,
        });
        if is_subnet && header.method == Method::SET {
            self.ports.invalidate();
        }
        let mut mad = result?.0;
        if header.method == Method::TRAP_REPRESS {
            return Ok(Outcome::Consumed);
        }
        let mut reply = MadHeader::decode(&mad);
        reply.returning |= header.class == Class::SUBNET_DIRECTED;
        reply.encode_into(&mut mad);
        Ok(Outcome::Reply(mad))
    }
}
