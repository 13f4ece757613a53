// SPDX-License-Identifier: GPL-2.0

//! Addresses and address handles.

use crate::{
    bindings::{self, ib_ah, rdma_ah_attr},
    device::Builder,
    macros::ops,
    mr::{domain, Memory},
    object::Object,
    roce::EthernetRoute,
};
use kernel::{error::from_result, prelude::*};

/// The fields of a global route header.
#[derive(Clone, Copy, Default)]
pub struct GlobalRoute {
    /// The destination's GID.
    pub dgid: [u8; 16],
    /// Our GID. It is not reported back to the core.
    pub sgid: [u8; 16],
    /// The index of our GID.
    pub sgid_index: u8,
    /// The flow label.
    pub flow_label: u32,
    /// The hop limit.
    pub hop_limit: u8,
    /// The traffic class.
    pub traffic_class: u8,
}

/// A limit on the rate of sending: the code of a path record. 0 is no limit.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Rate(pub u8);

impl Rate {
    /// 2.5 Gb/s.
    pub const GBPS_2_5: Self = Self(bindings::IB_RATE_2_5_GBPS as u8);
    /// 25 Gb/s.
    pub const GBPS_25: Self = Self(bindings::IB_RATE_25_GBPS as u8);
    /// 50 Gb/s.
    pub const GBPS_50: Self = Self(bindings::IB_RATE_50_GBPS as u8);
    /// 56 Gb/s.
    pub const GBPS_56: Self = Self(bindings::IB_RATE_56_GBPS as u8);
    /// 100 Gb/s.
    pub const GBPS_100: Self = Self(bindings::IB_RATE_100_GBPS as u8);
    /// 200 Gb/s.
    pub const GBPS_200: Self = Self(bindings::IB_RATE_200_GBPS as u8);
    /// 400 Gb/s.
    pub const GBPS_400: Self = Self(bindings::IB_RATE_400_GBPS as u8);
    /// 800 Gb/s.
    pub const GBPS_800: Self = Self(bindings::IB_RATE_800_GBPS as u8);

    /// The rate as a multiple of 2.5 Gb/s, if it is a known one.
    pub fn multiple(self) -> Option<u32> {
        // SAFETY: The function takes any value.
        u32::try_from(unsafe { bindings::ib_rate_to_mult(self.0.into()) }).ok()
    }

    /// The rate that is `multiple` times 2.5 Gb/s, or no limit if there is none such.
    pub fn from_multiple(multiple: u32) -> Self {
        // SAFETY: The function takes any value.
        Self(unsafe { bindings::mult_to_ib_rate(multiple.try_into().unwrap_or(0)) } as u8)
    }
}

/// Where packets go. The values come from users, and the core checks only the port and the GID.
#[derive(Clone, Copy, Default)]
pub struct AhAttr {
    /// Our port.
    pub port: u8,
    /// The destination's LID.
    pub dlid: u16,
    /// The service level.
    pub sl: u8,
    /// The low bits of our LID.
    pub path_bits: u8,
    /// The rate limit.
    pub rate: Rate,
    /// The global route, if packets have one.
    pub grh: Option<GlobalRoute>,
    /// On a RoCE port, where there is always a global route, this stands in for the LID and the path bits.
    pub ethernet: Option<EthernetRoute>,
}

impl AhAttr {
    /// # Safety
    ///
    /// `raw.grh.sgid_attr` is null or valid, if `raw` has a global route.
    pub(crate) unsafe fn from_raw(raw: &rdma_ah_attr) -> Result<Self> {
        if raw.type_ == bindings::RDMA_AH_ATTR_TYPE_OPA {
            return Err(EOPNOTSUPP);
        }
        // SAFETY: The unions hold plain numbers, and the pointer is as the caller promised.
        unsafe {
            let grh = (u32::from(raw.ah_flags) & bindings::IB_AH_GRH != 0).then(|| GlobalRoute {
                dgid: raw.grh.dgid.raw,
                sgid: raw
                    .grh
                    .sgid_attr
                    .as_ref()
                    .map_or([0; 16], |attr| attr.gid.raw),
                sgid_index: raw.grh.sgid_index,
                flow_label: raw.grh.flow_label,
                hop_limit: raw.grh.hop_limit,
                traffic_class: raw.grh.traffic_class,
            });
            let attr = Self {
                port: raw.port_num.try_into()?,
                sl: raw.sl,
                rate: Rate(raw.static_rate),
                grh,
                ..Default::default()
            };
            Ok(match raw.type_ {
                bindings::RDMA_AH_ATTR_TYPE_ROCE if grh.is_none() => return Err(EINVAL),
                bindings::RDMA_AH_ATTR_TYPE_ROCE => Self {
                    ethernet: Some(EthernetRoute::new(
                        raw.grh.sgid_attr,
                        raw.__bindgen_anon_1.roce.dmac,
                    )?),
                    ..attr
                },
                _ => Self {
                    dlid: raw.__bindgen_anon_1.ib.dlid,
                    path_bits: raw.__bindgen_anon_1.ib.src_path_bits,
                    ..attr
                },
            })
        }
    }

    pub(crate) fn to_raw(self) -> rdma_ah_attr {
        let mut raw = rdma_ah_attr {
            type_: bindings::RDMA_AH_ATTR_TYPE_IB,
            port_num: self.port.into(),
            sl: self.sl,
            static_rate: self.rate.0,
            ..Default::default()
        };
        raw.__bindgen_anon_1.ib = bindings::ib_ah_attr {
            dlid: self.dlid,
            src_path_bits: self.path_bits,
        };
        if let Some(ethernet) = self.ethernet {
            raw.type_ = bindings::RDMA_AH_ATTR_TYPE_ROCE;
            raw.__bindgen_anon_1.roce = bindings::roce_ah_attr {
                dmac: ethernet.destination,
            };
        }
        if let Some(grh) = self.grh {
            raw.ah_flags = bindings::IB_AH_GRH as u8;
            raw.grh.dgid.raw = grh.dgid;
            raw.grh.sgid_index = grh.sgid_index;
            raw.grh.flow_label = grh.flow_label;
            raw.grh.hop_limit = grh.hop_limit;
            raw.grh.traffic_class = grh.traffic_class;
        }
        raw
    }
}

/// A device with address handles for kernel users. None of this may sleep, nor may dropping one.
pub trait Addresses: Memory {
    /// The driver's part of an address handle.
    type Ah: Send + Sync;

    /// Creates an address handle.
    fn create_ah(&self, pd: &Self::Pd, attr: &AhAttr) -> Result<Self::Ah>;

    /// Reports an address handle's attributes.
    fn query_ah(&self, ah: &Self::Ah) -> AhAttr;
}

pub(crate) type AhObject<T> = Object<ib_ah, <T as Addresses>::Ah>;

impl<T: Addresses> Builder<T> {
    /// Installs [`Addresses`].
    pub fn addresses(self) -> Self {
        self.install(
            true,
            ops! {
                create_ah: create::<T>,
                query_ah: query::<T>,
                destroy_ah: destroy::<T>,
                ;
                size_ib_ah: AhObject<T>,
            },
        )
    }
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn create<T: Addresses>(
    ah: *mut ib_ah,
    init: *mut bindings::rdma_ah_init_attr,
    _: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: By the callback contract. The core holds the GID that the attributes name.
    from_result(|| unsafe {
        let (driver, pd) = domain::<T>((*ah).pd);
        AhObject::<T>::init(
            ah,
            driver.create_ah(pd, &AhAttr::from_raw(&*(*init).ah_attr)?)?,
        )
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn query<T: Addresses>(ah: *mut ib_ah, attr: *mut rdma_ah_attr) -> c_int {
    // SAFETY: By the callback contract.
    unsafe {
        attr.write(
            domain::<T>((*ah).pd)
                .0
                .query_ah(AhObject::<T>::data(ah))
                .to_raw(),
        )
    };
    0
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn destroy<T: Addresses>(ah: *mut ib_ah, _flags: u32) -> c_int {
    // SAFETY: By the callback contract.
    unsafe { AhObject::<T>::destroy(ah, core::ptr::null_mut()) }
}
