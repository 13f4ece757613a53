// SPDX-License-Identifier: GPL-2.0

//! Owns ConnectX's secure host mode, in which the host can neither see nor forge what a subnet
//! manager sets.

use super::{eq::Events, ports::Node};
use crate::{card::function::Function, packet::Packet};
use prm::{
    mad::{Class, Method, Smp, SubnetAttribute, MAD_SIZE, PERMISSIVE_LID},
    Layout,
};

/// Answers an SMP in the host's place, and says whether it was one of those.
pub fn consume_smp(
    function: &mut Function,
    node: &mut Node,
    events: &mut Events,
    port: u8,
    packet: &Packet,
) -> bool {
    if !node.answers_smps || !packet.is_smp() || packet.payload.len() != MAD_SIZE {
        return false;
    }
    let mut request = Smp::decode(&packet.payload);
    let header = request.header;
    if ![Method::GET, Method::SET].contains(&header.method)
        || SubnetAttribute(header.attribute) == SubnetAttribute::SM_INFO
    {
        return false;
    }
    let directed = header.class == Class::SUBNET_DIRECTED;
    if directed {
        let last = request.return_path.get_mut(usize::from(header.hop_count));
        match last.filter(|_| !header.returning && header.hop_pointer == header.hop_count) {
            Some(last) => *last = port,
            // Only a switch passes one on.
            None => return true,
        }
    }
    if let Some(mut reply) = node.answer_smp(function, events, port, &request, true) {
        reply.header.returning = directed;
        let slid = match packet.lrh.dlid {
            PERMISSIVE_LID => PERMISSIVE_LID,
            _ => node.port(port).info.lid,
        };
        let reply = Packet::management(0, slid, packet.lrh.slid, &reply.encode());
        node.transmit(function, port, reply);
    }
    true
}
