// SPDX-License-Identifier: GPL-2.0

//! Owns the way of a MAD from MAD_IFC to the port's agents.

use super::Transport;
use crate::{agent::Performance, card::function::Function};
use prm::{
    mad::{Class, MadHeader, MadStatus, Method, Smp, MAD_SIZE},
    Layout,
};

impl Transport {
    /// The reply to a MAD for port `via`, unless it is dropped.
    pub fn answer_mad(
        &mut self,
        function: &mut Function,
        via: u8,
        request: &[u8],
        check_key: bool,
    ) -> Option<[u8; MAD_SIZE]> {
        let header = MadHeader::decode(request);
        if function.monitor.log_commands {
            log!("card{}:   in {header:x?}", function.monitor.index);
        }
        match header.class {
            _ if header.method == Method::TRAP_REPRESS => Some([0; MAD_SIZE]),
            Class::SUBNET | Class::SUBNET_DIRECTED
                if header.method == Method::SET && function.profile.mad_demux.is_secure_host() =>
            {
                None
            }
            Class::SUBNET | Class::SUBNET_DIRECTED => {
                let reply = self.node.answer_smp(
                    function,
                    &mut self.events,
                    via,
                    &Smp::decode(request),
                    check_key,
                );
                reply.map(|smp| smp.encode())
            }
            Class::PERFORMANCE => {
                let agent = Performance {
                    capability_mask: function.profile.pma_capability_mask,
                    capability_mask2: function.profile.pma_capability_mask2,
                };
                agent.answer(request, |port| {
                    let port = if port == 0 { via } else { port };
                    Some(
                        &mut self
                            .node
                            .ports
                            .get_mut(usize::from(port) - 1)?
                            .link
                            .counters,
                    )
                })
            }
            _ => {
                let mut reply = [0; MAD_SIZE];
                MadHeader {
                    method: Method::GET_RESPONSE,
                    status: MadStatus::BAD_ATTRIBUTE,
                    ..header
                }
                .encode_into(&mut reply);
                Some(reply)
            }
        }
    }
}
