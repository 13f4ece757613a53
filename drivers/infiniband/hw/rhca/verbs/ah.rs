// SPDX-License-Identifier: GPL-2.0

//! Address handles.
//!
//! A handle is plain data, which each send copies to where the card reads it. So creating one takes
//! nothing from the card, and it may be destroyed as soon as its sends are posted.

use super::Verbs;
use crate::{hca::Hca, icm::Number};
use kernel::{
    prelude::*,
    sync::{atomic::Atomic, Arc},
};
use prm::{checked::Format, qp::AddressVector, Layout};
use rdma::ah::{Addresses, AhAttr, GlobalRoute};

/// InfiniHost's code for messages of up to 2 KiB.
const MAX_MESSAGE_2K: u8 = 3;

pub(crate) struct Ah {
    pub(crate) attr: AhAttr,
    pub(crate) vector: AddressVector,
    /// QP0 or QP1 has been given a send to it.
    pub(super) has_had_mad: Atomic<bool>,
}

/// Checks the port and the GID of an address. Gives its global route, or zeros.
pub(crate) fn checked_route(hca: &Hca, address: &AhAttr) -> Result<GlobalRoute> {
    let route = address.grh.unwrap_or_default();
    (u16::from(route.sgid_index) < hca.port(address.port)?.limits.gids)
        .then_some(route)
        .ok_or(EINVAL)
}

impl Addresses for Verbs {
    type Ah = Ah;

    fn create_ah(&self, pd: &Arc<Number>, attr: &AhAttr) -> Result<Ah> {
        let (hca, route) = (&self.hca, checked_route(&self.hca, attr)?);
        let mut vector = AddressVector {
            port: attr.port,
            pd: pd.value,
            dlid: attr.dlid,
            sl: attr.sl,
            path_bits: attr.path_bits & 0x7f,
            static_rate: hca.family.encode_rate(hca, attr.port, attr.rate),
            grh: attr.grh.is_some(),
            gid_index: route.sgid_index,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
            flow_label: route.flow_label,
            dgid: route.dgid,
            ..Default::default()
        };
        if hca.card.format() != Format::ConnectX {
            vector.max_message = MAX_MESSAGE_2K;
            match attr.grh {
                // The two ports' GID tables count as one.
                Some(_) => {
                    vector.gid_index +=
                        u8::try_from(u16::from(attr.port - 1) * hca.port(1)?.limits.gids)?
                }
                // Arbel needs this even with no global route.
                None => vector.dgid[15] = 2,
            }
        }
        vector.overflow().map_or(
            Ok(Ah {
                attr: *attr,
                vector,
                has_had_mad: Atomic::new(false),
            }),
            |_| Err(EINVAL),
        )
    }

    fn query_ah(&self, ah: &Ah) -> AhAttr {
        ah.attr
    }
}
