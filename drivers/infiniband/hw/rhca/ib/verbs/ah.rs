// SPDX-License-Identifier: GPL-2.0

//! Address handles.
//!
//! A handle is plain data, which each send copies to where the card reads it. So creating one takes
//! nothing from the card, and it may be destroyed as soon as its sends are posted.

use super::{IbDevice, Verbs};
use crate::{icm::Number, prelude::*};
use prm::qp::AddressVector;
use rdma::ah::{Addresses, AhAttr};

/// A LID has at most seven path bits. The core does not check that.
pub(super) const PATH_BITS_MASK: u8 = 0x7f;

pub(crate) struct Ah {
    pub(crate) attr: AhAttr,
    pub(crate) vector: AddressVector,
    /// QP0 or QP1 has been given a send to it.
    pub(super) has_had_mad: Atomic<bool>,
}

impl<F: Verbs> Addresses for IbDevice<F> {
    type Ah = Ah;

    fn create_ah(&self, pd: &Arc<Number>, attr: &AhAttr) -> Result<Ah> {
        let route = self.ports.checked_route(attr)?;
        let mut vector = AddressVector {
            port: attr.port,
            pd: pd.value,
            dlid: attr.dlid,
            sl: attr.sl,
            path_bits: attr.path_bits & PATH_BITS_MASK,
            static_rate: F::encode_rate(&self.ports, attr.port, attr.rate),
            grh: attr.grh.is_some(),
            gid_index: route.sgid_index,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
            flow_label: route.flow_label,
            dgid: route.dgid,
            ..Default::default()
        };
        F::finish_address_vector(&mut vector, &self.ports.get(attr.port)?.limits)?;
        if vector.overflow().is_some() {
            return Err(EINVAL);
        }
        Ok(Ah {
            attr: *attr,
            vector,
            has_had_mad: Atomic::new(false),
        })
    }

    fn query_ah(&self, ah: &Ah) -> AhAttr {
        ah.attr
    }
}
