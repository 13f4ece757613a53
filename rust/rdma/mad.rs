// SPDX-License-Identifier: GPL-2.0

//! Management datagrams that a device answers itself, and the traps that it raises.

use crate::{
    ah::AhAttr,
    bindings::{self, ib_device, ib_mad_agent},
    device::{shared, Builder, Driver},
    macros::ops,
};
use core::ptr::{null_mut, NonNull};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::{new_mutex, Mutex},
};

/// A management datagram.
pub type Mad = [u8; bindings::IB_MGMT_MAD_SIZE as usize];

/// How a datagram arrived.
pub struct Arrival {
    /// The receiving queue pair: 0 or 1.
    pub qpn: u32,
    /// The sending queue pair.
    pub source_qpn: u32,
    /// The sender's LID. It is 0 for a trap from the device's own agent.
    pub source_lid: u16,
    /// The service level.
    pub sl: u8,
    /// The path bits of the destination LID.
    pub path_bits: u8,
    /// The index of the P_Key.
    pub pkey_index: u16,
    /// The global route header, if there was one.
    pub grh: Option<[u8; 40]>,
}

/// A datagram that the core offers to the device.
pub struct Request {
    /// The port.
    pub port: u8,
    /// Skip the M_Key check.
    pub ignore_mkey: bool,
    /// Skip the B_Key check.
    pub ignore_bkey: bool,
    /// `None` for a request from the core itself.
    pub arrival: Option<Arrival>,
    /// The datagram.
    pub mad: Mad,
}

/// What became of a datagram.
#[expect(clippy::large_enum_variant, reason = "boxing would add a way to fail")]
pub enum Outcome {
    /// It is not the device's. The core offers it to other agents.
    Ignored,
    /// It was handled, and has no reply.
    Consumed,
    /// Send this reply.
    Reply(Mad),
    /// It is a trap. Send it on to the subnet manager at this address.
    Forward {
        /// The subnet manager's LID.
        lid: u16,
        /// Its service level.
        sl: u8,
    },
}

/// A device with management agents.
pub trait Agents: Driver {
    /// Handles a datagram.
    fn process_mad(&self, request: &Request) -> Result<Outcome>;
}

impl<T: Agents> Builder<T> {
    /// Installs [`Agents`].
    pub fn agents(self) -> Self {
        self.install(true, ops! { process_mad: process::<T>, })
    }
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn process<T: Agents>(
    device: *mut ib_device,
    flags: c_int,
    port: u32,
    wc: *const bindings::ib_wc,
    grh: *const bindings::ib_grh,
    input: *const bindings::ib_mad,
    output: *mut bindings::ib_mad,
    _size: *mut usize,
    _pkey_index: *mut u16,
) -> c_int {
    // SAFETY: By the callback contract. A completion names its live queue pair, and the core's
    // datagrams have the size that the port data gave.
    let (shared, request) = unsafe {
        let arrival = wc.as_ref().map(|wc| Arrival {
            qpn: (*wc.qp).qp_num,
            source_qpn: wc.src_qp,
            source_lid: wc.slid as u16,
            sl: wc.sl,
            path_bits: wc.dlid_path_bits,
            pkey_index: wc.pkey_index,
            grh: grh
                .cast::<[u8; 40]>()
                .as_ref()
                .filter(|_| wc.wc_flags as u32 & bindings::IB_WC_GRH != 0)
                .copied(),
        });
        let request = Request {
            port: port as u8,
            ignore_mkey: flags as u32 & bindings::IB_MAD_IGNORE_MKEY != 0,
            ignore_bkey: flags as u32 & bindings::IB_MAD_IGNORE_BKEY != 0,
            arrival,
            mad: input.cast::<Mad>().read(),
        };
        (shared::<T>(device), request)
    };
    let result = match shared.driver.process_mad(&request) {
        Err(_) => return bindings::IB_MAD_RESULT_FAILURE as c_int,
        Ok(Outcome::Ignored) => 0,
        Ok(Outcome::Consumed) => bindings::IB_MAD_RESULT_CONSUMED,
        Ok(Outcome::Reply(mad)) => {
            // SAFETY: As above.
            unsafe { output.cast::<Mad>().write(mad) };
            bindings::IB_MAD_RESULT_REPLY
        }
        Ok(Outcome::Forward { lid, sl }) => {
            // An agent repeats its trap until it is answered, so one may be lost.
            let _ = shared.common.traps.send(&request, lid, sl);
            bindings::IB_MAD_RESULT_CONSUMED
        }
    };
    (bindings::IB_MAD_RESULT_SUCCESS | result) as c_int
}

/// A send-only agent.
///
/// # Invariants
///
/// The pointer is to a registered agent that this value owns.
struct Agent(NonNull<ib_mad_agent>);

// SAFETY: An agent belongs to no thread.
unsafe impl Send for Agent {}

impl Drop for Agent {
    fn drop(&mut self) {
        // SAFETY: By the type invariant. The call waits for sends to end.
        unsafe { bindings::ib_unregister_mad_agent(self.0.as_ptr()) };
    }
}

/// The agents that forward traps: for each InfiniBand port, one on QP0 and one on QP1.
#[pin_data]
pub(crate) struct TrapAgents {
    #[pin]
    agents: Mutex<Result<KVec<Option<[Agent; 2]>>>>,
}

impl TrapAgents {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self { agents <- new_mutex!(Err(ENODEV)) })
    }

    /// # Safety
    ///
    /// `ib_mad` has been offered `device`, and keeps it until [`Self::stop`] has been called.
    pub(crate) unsafe fn start(&self, device: *mut ib_device) {
        // SAFETY: By the safety requirement.
        let agents = unsafe { Self::register(device) };
        *self.agents.lock() = agents;
    }

    /// How the last [`Self::start`] went.
    pub(crate) fn started(&self) -> Result {
        self.agents
            .lock()
            .as_ref()
            .map(drop)
            .map_err(|&error| error)
    }

    /// # Safety
    ///
    /// `ib_mad` keeps `device` for as long as the result lives.
    unsafe fn register(device: *mut ib_device) -> Result<KVec<Option<[Agent; 2]>>> {
        // SAFETY: The device is alive, and these do not change.
        let (ports, ops) = unsafe { ((*device).phys_port_cnt, &(*device).ops) };
        let has_agents = ops.process_mad.is_some();
        let register = |port, kind| -> Result<Agent> {
            // SAFETY: The device is registered, and the agent receives nothing.
            let raw = from_err_ptr(unsafe {
                bindings::ib_register_mad_agent(
                    device,
                    port,
                    kind,
                    null_mut(),
                    0,
                    Some(sent),
                    None,
                    null_mut(),
                    0,
                )
            })?;
            Ok(Agent(NonNull::new(raw).ok_or(EINVAL)?))
        };
        let mut agents = KVec::new();
        for port in (1..=ports).filter(|_| has_agents) {
            // SAFETY: The device is alive, and has this port.
            let link_layer = unsafe { bindings::rdma_port_get_link_layer(device, port) };
            // On Ethernet only sysfs asks the device's agents anything.
            let pair = match link_layer {
                bindings::IB_LINK_LAYER_INFINIBAND => Some([
                    register(port, bindings::IB_QPT_SMI)?,
                    register(port, bindings::IB_QPT_GSI)?,
                ]),
                _ => None,
            };
            agents.push(pair, GFP_KERNEL)?;
        }
        Ok(agents)
    }

    pub(crate) fn stop(&self) {
        // Unregistering flushes the work that calls `send`, so it must not hold the lock.
        let agents = core::mem::replace(&mut *self.agents.lock(), Ok(KVec::new()));
        drop(agents);
    }

    fn send(&self, trap: &Request, dlid: u16, sl: u8) -> Result {
        let qpn: u32 = match trap.mad[1].into() {
            // The core would hand it straight back to the driver, under our lock.
            bindings::IB_MGMT_CLASS_SUBN_DIRECTED_ROUTE => return Err(EINVAL),
            bindings::IB_MGMT_CLASS_SUBN_LID_ROUTED => 0,
            _ => 1,
        };
        let agents = self.agents.lock();
        let pair = agents
            .as_ref()
            .map_err(|&error| error)?
            .get(usize::from(trap.port).wrapping_sub(1))
            .and_then(Option::as_ref)
            .ok_or(ENODEV)?;
        let agent = pair[qpn as usize].0.as_ptr();
        let mut address = AhAttr {
            port: trap.port,
            dlid,
            sl,
            ..Default::default()
        }
        .to_raw();

        // SAFETY: The lock keeps the agent registered. The buffer has room for a datagram. After a
        // successful post `sent` frees the buffer and its address handle, and otherwise we do.
        unsafe {
            let buffer = from_err_ptr(bindings::ib_create_send_mad(
                agent,
                qpn,
                0,
                0,
                bindings::IB_MGMT_MAD_HDR as c_int,
                bindings::IB_MGMT_MAD_DATA as c_int,
                bindings::GFP_KERNEL,
                bindings::IB_MGMT_BASE_VERSION as u8,
            ))?;
            (*buffer).mad.cast::<Mad>().write(trap.mad);
            from_err_ptr(bindings::rdma_create_ah((*(*agent).qp).pd, &mut address, 0))
                .and_then(|ah| {
                    (*buffer).ah = ah;
                    to_result(bindings::ib_post_send_mad(buffer, null_mut()))
                })
                .inspect_err(|_| release(buffer))
        }
    }
}

/// # Safety
///
/// `buffer` came from [`TrapAgents::send`], and the core has finished with it.
unsafe fn release(buffer: *mut bindings::ib_mad_send_buf) {
    // SAFETY: By the safety requirement. The buffer owns its address handle, if it has one.
    unsafe {
        if !(*buffer).ah.is_null() {
            bindings::rdma_destroy_ah_user((*buffer).ah, 0, null_mut());
        }
        bindings::ib_free_send_mad(buffer);
    }
}

/// # Safety
///
/// `wc` reports the end of a send that [`TrapAgents::send`] posted.
unsafe extern "C" fn sent(_: *mut ib_mad_agent, wc: *mut bindings::ib_mad_send_wc) {
    // SAFETY: By the safety requirement.
    unsafe { release((*wc).send_buf) };
}
