// SPDX-License-Identifier: GPL-2.0

//! An address handle of the kernel's.
//!
//! A handle is plain data, which each send copies to where the card reads it. So creating one takes
//! nothing from the card, and it may be destroyed as soon as its sends are posted.

use crate::{pci::CardState, prelude::*, queue::Address};
use rdma::{ah::AhAttr, qp_attr::QpType};

/// A LID has at most seven path bits. The core does not check that.
pub(super) const PATH_BITS_MASK: u8 = 0x7f;

pub(crate) struct Ah {
    pub(super) attr: AhAttr,
    pub(super) address: Address,
    /// QP0 or QP1 has been given a send to it.
    has_had_mad: Atomic<bool>,
}

impl Ah {
    pub(super) fn new(attr: &AhAttr, address: Address) -> Self {
        Self {
            attr: *attr,
            address,
            has_had_mad: Atomic::new(false),
        }
    }

    /// Fails if QP0 or QP1, which `kind` names, must refuse a send to this address.
    ///
    /// On a stopped card, which sends are refused decides how long clients wait. The MAD layer waits
    /// for the answer to a request even if that was flushed, and sends it again until a post fails. The
    /// CM tells its user that a connection has ended only if the first post of the DREQ succeeds, and
    /// NFS waits for that. So QP1 takes one send for each address handle: the CM makes a handle for each
    /// message, and all queries of the SA share one.
    pub(super) fn admit_mad(&self, state: &CardState, kind: QpType) -> Result {
        let is_first = !self.has_had_mad.xchg(true, Relaxed);
        match state.is_stopped() && !(kind == QpType::Gsi && is_first) {
            true => Err(EIO),
            false => Ok(()),
        }
    }
}
