// SPDX-License-Identifier: GPL-2.0

//! mlx5's address handles, and its codes for static rates.

use super::Mlx5Device;
use crate::{
    hw::mlx5::{Mlx5, Object},
    ib::ah::{Ah, PATH_BITS_MASK},
    prelude::*,
    queue::Address,
};
use prm::mlx5::{AddressVector, STATIC_RATE_OFFSET};
use rdma::ah::{Addresses, AhAttr, Rate};

/// The rates that have the card's codes from 1 on. The older rates follow, in InfiniBand's order.
const LATER_RATES: [Rate; 6] = [
    Rate::GBPS_56,
    Rate::GBPS_25,
    Rate::GBPS_100,
    Rate::GBPS_200,
    Rate::GBPS_50,
    Rate::GBPS_400,
];

/// The card's code for `rate`, or for the nearest before it that the card has. 0 is no limit.
pub(super) fn encode_rate(hw: &Mlx5, rate: Rate) -> u8 {
    if rate.0 >= Rate::GBPS_800.0 {
        return 0;
    }
    let code = |rate: u8| match LATER_RATES.iter().position(|later| later.0 == rate) {
        Some(index) => index as u8 + 1,
        None => rate.saturating_add(STATIC_RATE_OFFSET),
    };
    let offered = hw.caps.general.static_rates;
    let is_offered = |code: &u8| {
        offered
            .checked_shr((*code).into())
            .is_some_and(|bits| bits & 1 != 0)
    };
    (Rate::GBPS_2_5.0..=rate.0)
        .map(code)
        .rfind(is_offered)
        .unwrap_or(0)
}

pub(super) fn decode_rate(code: u8) -> Rate {
    let later = LATER_RATES.get(usize::from(code).wrapping_sub(1));
    later
        .copied()
        .unwrap_or(Rate(code.saturating_sub(STATIC_RATE_OFFSET)))
}

impl Addresses for Mlx5Device {
    type Ah = Ah;

    fn create_ah(&self, _pd: &Object, attr: &AhAttr) -> Result<Ah> {
        if !self.hw.caps.is_infiniband() {
            return Err(EOPNOTSUPP);
        }
        let route = self.ports.checked_route(attr)?;
        let vector = AddressVector {
            extended: true,
            static_rate: encode_rate(&self.hw, attr.rate),
            sl: attr.sl,
            path_bits: attr.path_bits & PATH_BITS_MASK,
            dlid: attr.dlid,
            traffic_class: route.traffic_class,
            hop_limit: route.hop_limit,
            grh: attr.grh.is_some(),
            gid_index: route.sgid_index,
            flow_label: route.flow_label,
            dgid: route.dgid,
            ..Default::default()
        };
        Ok(Ah::new(attr, Address::new(&vector)?))
    }

    fn query_ah(&self, ah: &Ah) -> AhAttr {
        ah.attr
    }
}
