// SPDX-License-Identifier: GPL-2.0

//! A kernel client of the InfiniBand core, for what the kernel's own clients do only by chance.
//!
//! It acts on the first device that it is given, and logs what it has seen when that is removed.

use core::{mem::zeroed, ptr::null_mut};
use kernel::{
    error::{from_err_ptr, from_result, to_result},
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
    task::Task,
    time::{delay::fsleep, Delta},
    types::Opaque,
};
use rdma_bindings as c;

module! {
    type: TestClient,
    name: "test_client",
    description: "An InfiniBand client for the tests",
    license: "GPL",
    params: {
        leak: bool {
            default: false,
            description: "Make a CQ and never free it, and do nothing else",
        },
        linger: u32 {
            default: 0,
            description: "Seconds to take over letting go of the device",
        },
    },
}

#[allow(improper_ctypes)]
extern "C" {
    /// The core exports it, but declares it in a header of its own.
    fn rdma_restrack_del(entry: *mut c::rdma_restrack_entry);
}

/// Long enough for a notification that is due to come.
const SETTLE: Delta = Delta::from_secs(1);

static TAKEN: Atomic<bool> = Atomic::new(false);
static IDLE_NOTIFIED: Atomic<u32> = Atomic::new(0);
static BUSY_NOTIFIED: Atomic<u32> = Atomic::new(0);
/// The task that was told of LAST_WQE_REACHED.
static TOLD: Atomic<usize> = Atomic::new(0);

struct Client(Opaque<c::ib_client>);

// SAFETY: Only the core uses the structure, under its own locks.
unsafe impl Sync for Client {}

static CLIENT: Client = Client(Opaque::new(c::ib_client {
    name: kernel::str::as_char_ptr_in_const_context(c"test_client"),
    add: Some(add),
    remove: Some(test_client_remove),
    // SAFETY: The rest are numbers, pointers and optional functions, which the core sets up.
    ..unsafe { zeroed() }
}));

struct TestClient;

impl kernel::Module for TestClient {
    fn init(_: &'static ThisModule) -> Result<Self> {
        // SAFETY: The structure is static, and is unregistered before the module goes.
        to_result(unsafe { c::ib_register_client(CLIENT.0.get()) }).map(|()| Self)
    }
}

impl Drop for TestClient {
    fn drop(&mut self) {
        // SAFETY: `init` registered it.
        unsafe { c::ib_unregister_client(CLIENT.0.get()) };
    }
}

/// All are alive from `add` to `test_client_remove`.
struct Objects {
    pd: *mut c::ib_pd,
    srq: *mut c::ib_srq,
    /// It is armed, and nothing is outstanding on it until `qp` is given a send.
    idle_cq: *mut c::ib_cq,
    /// It is armed, and `qp` has a receive outstanding on it.
    busy_cq: *mut c::ib_cq,
    qp: *mut c::ib_qp,
    /// It receives from `srq`, and completes on `idle_cq`.
    srq_qp: *mut c::ib_qp,
}

/// # Safety
///
/// `counter` is the static that the CQ was made with.
unsafe extern "C" fn notified(_: *mut c::ib_cq, counter: *mut c_void) {
    // SAFETY: By the safety requirement.
    unsafe { &*counter.cast::<Atomic<u32>>() }.add(1, Relaxed);
}

extern "C" fn qp_event(_: *mut c::ib_event, _: *mut c_void) {
    TOLD.store(Task::current_raw().addr(), Relaxed);
}

/// # Safety
///
/// `device` is alive.
unsafe fn make_cq(
    device: *mut c::ib_device,
    counter: &'static Atomic<u32>,
) -> Result<*mut c::ib_cq> {
    let counter = core::ptr::from_ref(counter).cast_mut().cast();
    // SAFETY: By the safety requirement, and `notified` gets what it needs.
    from_err_ptr(unsafe {
        let attr = c::ib_cq_init_attr { cqe: 8, ..zeroed() };
        c::__ib_create_cq(
            device,
            Some(notified),
            None,
            counter,
            &attr,
            c"test".as_char_ptr(),
        )
    })
}

/// Makes an RC QP in the Init state.
///
/// # Safety
///
/// The objects are alive, but that `srq` may be null.
unsafe fn make_qp(
    pd: *mut c::ib_pd,
    [send_cq, recv_cq]: [*mut c::ib_cq; 2],
    srq: *mut c::ib_srq,
) -> Result<*mut c::ib_qp> {
    // SAFETY: By the safety requirement. Zeros are valid attributes.
    unsafe {
        let mut init = c::ib_qp_init_attr {
            event_handler: Some(qp_event),
            send_cq,
            recv_cq,
            srq,
            qp_type: c::IB_QPT_RC,
            ..zeroed()
        };
        (init.cap.max_send_wr, init.cap.max_send_sge) = (1, 1);
        if srq.is_null() {
            (init.cap.max_recv_wr, init.cap.max_recv_sge) = (4, 1);
        }
        let qp = from_err_ptr(c::ib_create_qp_kernel(pd, &mut init, c"test".as_char_ptr()))?;
        let mask = c::IB_QP_PKEY_INDEX | c::IB_QP_PORT | c::IB_QP_ACCESS_FLAGS;
        enter(qp, c::IB_QPS_INIT, mask).map(|()| qp)
    }
}

/// # Safety
///
/// `qp` is alive.
unsafe fn enter(qp: *mut c::ib_qp, qp_state: c::ib_qp_state, mask: u32) -> Result {
    // SAFETY: By the safety requirement. Zeros are valid attributes.
    to_result(unsafe {
        let mut attr = c::ib_qp_attr {
            qp_state,
            port_num: 1,
            ..zeroed()
        };
        c::ib_modify_qp(qp, &mut attr, (mask | c::IB_QP_STATE) as c_int)
    })
}

impl Objects {
    /// What is made before a failure is leaked.
    ///
    /// # Safety
    ///
    /// `device` outlives the result.
    unsafe fn new(device: *mut c::ib_device) -> Result<Self> {
        // SAFETY: By the safety requirement, and each object is made of earlier ones.
        let objects = unsafe {
            let pd = from_err_ptr(c::__ib_alloc_pd(device, 0, c"test".as_char_ptr()))?;
            let mut init: c::ib_srq_init_attr = zeroed();
            (init.attr.max_wr, init.attr.max_sge) = (4, 1);
            let srq = from_err_ptr(c::ib_create_srq_user(pd, &mut init, null_mut(), null_mut()))?;
            let (idle_cq, busy_cq) = (
                make_cq(device, &IDLE_NOTIFIED)?,
                make_cq(device, &BUSY_NOTIFIED)?,
            );
            let (qp, srq_qp) = (
                make_qp(pd, [idle_cq, busy_cq], null_mut())?,
                make_qp(pd, [idle_cq; 2], srq)?,
            );
            Self {
                pd,
                srq,
                idle_cq,
                busy_cq,
                qp,
                srq_qp,
            }
        };
        objects.receive()?;
        objects.arm(objects.idle_cq)?;
        objects.arm(objects.busy_cq)?;
        Ok(objects)
    }

    fn ops(&self) -> &c::ib_device_ops {
        // SAFETY: The objects are alive, and so is their device.
        unsafe { &(*(*self.pd).device).ops }
    }

    fn receive(&self) -> Result {
        let post = self.ops().post_recv.ok_or(EINVAL)?;
        // SAFETY: The QP is alive, and zeros are a request with no buffer.
        to_result(unsafe { post(self.qp, &zeroed(), &mut core::ptr::null()) })
    }

    fn send(&self) -> Result {
        let post = self.ops().post_send.ok_or(EINVAL)?;
        // SAFETY: The QP is alive, and the zeros make it a send of no bytes.
        to_result(unsafe {
            let request = c::ib_send_wr {
                opcode: c::IB_WR_SEND,
                ..zeroed()
            };
            post(self.qp, &request, &mut core::ptr::null())
        })
    }

    /// `cq` is one of the two.
    fn arm(&self, cq: *mut c::ib_cq) -> Result {
        let arm = self.ops().req_notify_cq.ok_or(EINVAL)?;
        // SAFETY: The CQ is alive.
        to_result(unsafe { arm(cq, c::IB_CQ_NEXT_COMP) })
    }

    /// Gives the number of completions in `cq`, which is one of the two.
    fn poll(&self, cq: *mut c::ib_cq) -> Result<c_int> {
        let poll = self.ops().poll_cq.ok_or(EINVAL)?;
        // SAFETY: The CQ is alive, and there is room for four completions.
        Ok(unsafe { poll(cq, 4, zeroed::<[c::ib_wc; 4]>().as_mut_ptr()) })
    }

    /// Drains the QPs of a card that has been stopped.
    fn drain(&self) -> Result {
        let notifications = || {
            fsleep(SETTLE);
            BUSY_NOTIFIED.xchg(0, Relaxed)
        };
        let (at_stop, flushed) = (notifications(), self.poll(self.busy_cq)?);
        pr_info!("at the stop: {at_stop} notified, {flushed} flushed\n");
        self.receive()?;
        pr_info!("after a post: {} notified\n", notifications());
        self.arm(self.busy_cq)?;
        let (armed, flushed) = (notifications(), self.poll(self.busy_cq)?);
        pr_info!("after arming: {armed} notified, {flushed} flushed\n");

        // SAFETY: The QP is alive.
        unsafe { enter(self.srq_qp, c::IB_QPS_ERR, 0) }?;
        fsleep(SETTLE);
        match TOLD.load(Relaxed) {
            0 => pr_info!("no last WQE\n"),
            task if task == Task::current_raw().addr() => pr_info!("last WQE inside the verb\n"),
            _ => pr_info!("last WQE from elsewhere\n"),
        }
        pr_info!("the idle CQ: {} notified\n", IDLE_NOTIFIED.load(Relaxed));

        self.send()?;
        let (elsewhere, own) = (self.poll(self.busy_cq)?, self.poll(self.idle_cq)?);
        pr_info!("a send: {own} flushed to its CQ, {elsewhere} to the other\n");
        Ok(())
    }
}

impl Drop for Objects {
    fn drop(&mut self) {
        // SAFETY: Each is alive, and goes before those that it is made of.
        unsafe {
            c::ib_destroy_qp_user(self.srq_qp, null_mut());
            c::ib_destroy_qp_user(self.qp, null_mut());
            c::ib_destroy_cq_user(self.busy_cq, null_mut());
            c::ib_destroy_cq_user(self.idle_cq, null_mut());
            c::ib_destroy_srq_user(self.srq, null_mut());
            c::ib_dealloc_pd_user(self.pd, null_mut());
        }
    }
}

/// # Safety
///
/// The core calls it as a client's `add`.
unsafe extern "C" fn add(device: *mut c::ib_device) -> c_int {
    // SAFETY: The device is alive until `test_client_remove` has returned.
    from_result(|| unsafe {
        if TAKEN.xchg(true, Relaxed) {
            return Err(EBUSY);
        }
        if module_parameters::leak.value() {
            // The core would warn of it, and the test is about the driver.
            rdma_restrack_del(&raw mut (*make_cq(device, &IDLE_NOTIFIED)?).res);
            return Err(EBUSY);
        }
        let objects = KBox::new(Objects::new(device)?, GFP_KERNEL)?;
        c::ib_set_client_data(device, CLIENT.0.get(), KBox::into_raw(objects).cast());
        Ok(0)
    })
}

/// The driver's log must give this name.
///
/// # Safety
///
/// The core calls it as a client's `remove`.
#[no_mangle]
unsafe extern "C" fn test_client_remove(_: *mut c::ib_device, objects: *mut c_void) {
    // SAFETY: `add` stored the box.
    let objects = unsafe { KBox::from_raw(objects.cast::<Objects>()) };
    if let Err(error) = objects.drain() {
        pr_info!("draining failed: {error:?}\n");
    }
    fsleep(Delta::from_secs(module_parameters::linger.value().into()));
}
