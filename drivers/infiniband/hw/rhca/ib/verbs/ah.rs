// SPDX-License-Identifier: GPL-2.0

//! The verbs on address handles.

use super::{IbDevice, Verbs};
use crate::{
    ib::ah::{Ah, PATH_BITS_MASK},
    icm::Number,
    prelude::*,
};
use prm::qp::AddressVector;
use rdma::ah::{Addresses, AhAttr};

impl<F: Verbs> Addresses for IbDevice<F> {
    type Ah = Ah;

    fn create_ah(&self, pd: &Arc<Number>, attr: &AhAttr) -> Result<Ah> {
        let route = self.ports.checked_route(attr)?;
        let vector = AddressVector {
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
        let address = F::address(vector, attr, &self.ports.get(attr.port)?.limits)?;
        Ok(Ah::new(attr, address))
    }

    fn query_ah(&self, ah: &Ah) -> AhAttr {
        ah.attr
    }
}
