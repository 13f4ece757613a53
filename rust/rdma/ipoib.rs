// SPDX-License-Identifier: GPL-2.0

//! Workarounds for two races in IPoIB. Only IPoIB's own calls are made to wait.

use crate::bindings::{self, ib_qp};
use kernel::{
    io::poll::read_poll_timeout,
    prelude::*,
    sync::atomic::{Acquire, Atomic},
    time::Delta,
};

/// How long IPoIB gets to close its connections. It may wait five seconds for the sends of each.
const DISCONNECT_TIMEOUT: Delta = Delta::from_secs(30);
const DISCONNECT_POLL: Delta = Delta::from_millis(10);

/// If `qp` is IPoIB's datagram queue pair, waits until no other queue pair uses its send CQ.
///
/// IPoIB closes its connections in the background. It does not wait for that before it destroys its
/// datagram queue pair and then the CQs that they all share. The core would refuse to destroy those,
/// and they would keep the device's resources for good.
///
/// # Safety
///
/// `qp` is a live queue pair.
pub(crate) unsafe fn await_connections(qp: *mut ib_qp) {
    // SAFETY: By the safety requirement. The core sets the name to null for a process, and otherwise
    // to the `KBUILD_MODNAME` of the owner, which outlives its queue pair.
    let is_ipoib = unsafe {
        let owner = (*qp).res.kern_name;
        (*qp).qp_type == bindings::IB_QPT_UD
            && !owner.is_null()
            && CStr::from_char_ptr(owner) == c"ib_ipoib"
    };
    if !is_ipoib {
        return;
    }
    // SAFETY: A datagram queue pair has a send CQ, which outlives it. The core changes the count only
    // atomically.
    let (users, own) = unsafe {
        let cq = (*qp).send_cq;
        let users = Atomic::<i32>::from_ptr(&raw mut (*cq).usecnt.counter);
        (users, if (*qp).recv_cq == cq { 2 } else { 1 })
    };
    // After a time-out, the core warns about each CQ that it cannot destroy.
    let _ = read_poll_timeout(
        || Ok(users.load(Acquire)),
        |&users| users <= own,
        DISCONNECT_POLL,
        DISCONNECT_TIMEOUT,
    );
}

/// Puts off the event that asks clients to register again, while the core is adding a device's clients.
///
/// IPoIB takes events before it has set up its interface, and for this one it would use a lock that is
/// not initialised yet.
#[derive(Default)]
pub(crate) struct ReregisterGate {
    is_open: bool,
    has_held: bool,
}

impl ReregisterGate {
    pub(crate) fn close(&mut self) {
        self.is_open = false;
    }

    /// Returns whether an event was put off, which must be raised now.
    pub(crate) fn open(&mut self) -> bool {
        self.is_open = true;
        core::mem::take(&mut self.has_held)
    }

    /// Returns whether the event may be raised now. If not, it is put off.
    pub(crate) fn admit(&mut self) -> bool {
        self.has_held |= !self.is_open;
        self.is_open
    }
}
