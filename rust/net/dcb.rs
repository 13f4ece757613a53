// SPDX-License-Identifier: GPL-2.0

//! `struct dcbnl_rtnl_ops`: priority flow control (PFC) as IEEE 802.1Qbb has it, set by the host.

use crate::{
    bindings::{self, ieee_pfc, net_device},
    device::{Driver, Private},
    errno,
};
use core::marker::PhantomData;
use kernel::prelude::*;

const DCBX_MODE: u8 = (bindings::DCB_CAP_DCBX_HOST | bindings::DCB_CAP_DCBX_VER_IEEE) as u8;

pub(crate) struct Table<T>(PhantomData<T>);

// Each function's safety requirement is the callback contract.
#[allow(clippy::missing_safety_doc)]
impl<T: Driver> Table<T> {
    pub(crate) const OPS: bindings::dcbnl_rtnl_ops = bindings::dcbnl_rtnl_ops {
        ieee_getpfc: Some(Self::get_pfc),
        ieee_setpfc: Some(Self::set_pfc),
        getdcbx: Some(Self::get_mode),
        setdcbx: Some(Self::set_mode),
        // SAFETY: The other fields are optional functions.
        ..unsafe { core::mem::zeroed() }
    };

    unsafe extern "C" fn get_pfc(raw: *mut net_device, pfc: *mut ieee_pfc) -> c_int {
        // SAFETY: By the callback contract.
        let (private, pfc) = unsafe { (Private::<T>::of(raw), &mut *pfc) };
        pfc.pfc_cap = bindings::IEEE_8021QAZ_MAX_TCS as u8;
        pfc.pfc_en = private.driver.flow_control().priorities;
        0
    }

    unsafe extern "C" fn set_pfc(raw: *mut net_device, pfc: *mut ieee_pfc) -> c_int {
        // SAFETY: By the callback contract. `pfc` lies in a netlink message, and may be unaligned.
        let (private, priorities) = unsafe { (Private::<T>::of(raw), pfc.read_unaligned().pfc_en) };
        let wanted = private.driver.flow_control().with_priorities(priorities);
        errno(private.driver.set_flow_control(wanted))
    }

    extern "C" fn get_mode(_: *mut net_device) -> u8 {
        DCBX_MODE
    }

    /// Returns 0 if it agrees.
    extern "C" fn set_mode(_: *mut net_device, mode: u8) -> u8 {
        (mode != DCBX_MODE).into()
    }
}
