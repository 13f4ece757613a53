// SPDX-License-Identifier: GPL-2.0

//! Completion queues and their channels.

use crate::device::Context;
use crate::handle::{readable, status, Handle, PATIENCE};
use crate::sys::*;
use anyhow::{ensure, Context as _, Result};
use std::any::Any;
use std::ffi::CStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// Calls `attempt` until it gives something. It sleeps between, because the model needs the
/// host's processors too.
fn patiently<T>(mut attempt: impl FnMut() -> io::Result<Option<T>>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let late = Instant::now() > deadline;
        if let Some(found) = attempt().context("cannot poll")? {
            return Ok(found);
        }
        ensure!(!late, "no completion within {PATIENCE:?}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// A completion channel.
pub struct Channel(Rc<Handle<ibv_comp_channel>>);

impl Channel {
    /// Creates one.
    pub fn new(context: &Context) -> io::Result<Self> {
        // SAFETY: The context is live, and is kept so.
        unsafe {
            let channel = ibv_create_comp_channel(context.0.raw());
            Handle::new(channel, ibv_destroy_comp_channel, &[context.0.clone()]).map(Self)
        }
    }

    /// Takes one notification, and returns whether it came within `limit`.
    pub fn notified(&self, limit: Duration) -> io::Result<bool> {
        // SAFETY: The descriptor is open as long as the channel.
        let fd = unsafe { BorrowedFd::borrow_raw(self.0.get(|channel| channel.fd)) };
        if !readable(fd, limit)? {
            return Ok(false);
        }
        let (mut cq, mut context) = (null_mut(), null_mut());
        // SAFETY: The channel is live.
        status(unsafe { ibv_get_cq_event(self.0.raw(), &mut cq, &mut context) })?;
        // SAFETY: A queue cannot be destroyed before its event is acknowledged.
        unsafe { ibv_ack_cq_events(cq, 1) };
        Ok(true)
    }
}

/// A completion queue.
#[derive(Clone)]
pub struct Cq(pub(crate) Rc<Handle<ibv_cq>>);

impl Cq {
    /// Creates one that holds at least `entries`.
    pub fn new(context: &Context, entries: i32) -> io::Result<Self> {
        Self::notifying(context, entries, None, 0)
    }

    /// Creates one that notifies `channel` through the completion vector `vector`.
    pub fn notifying(
        context: &Context,
        entries: i32,
        channel: Option<&Channel>,
        vector: i32,
    ) -> io::Result<Self> {
        let mut parents: Vec<Rc<dyn Any>> = vec![context.0.clone()];
        parents.extend(channel.map(|channel| channel.0.clone() as Rc<dyn Any>));
        let channel = channel.map_or(null_mut(), |channel| channel.0.raw());
        // SAFETY: The context and the channel are live, and are kept so.
        unsafe {
            let cq = ibv_create_cq(context.0.raw(), entries, null_mut(), channel, vector);
            Handle::new(cq, ibv_destroy_cq, &parents).map(Self)
        }
    }

    /// How many entries it holds.
    pub fn capacity(&self) -> i32 {
        self.0.get(|cq| cq.cqe)
    }

    /// Makes it hold at least `entries`.
    pub fn resize(&self, entries: i32) -> io::Result<()> {
        // SAFETY: The queue is live.
        status(unsafe { ibv_resize_cq(self.0.raw(), entries) })
    }

    /// Holds notifications back for `count` completions or `microseconds`.
    pub fn moderate(&self, count: u16, microseconds: u16) -> io::Result<()> {
        let moderate = ibv_moderate_cq {
            cq_count: count,
            cq_period: microseconds,
        };
        let mut attributes = ibv_modify_cq_attr {
            attr_mask: IBV_CQ_ATTR_MODERATE,
            moderate,
        };
        // SAFETY: The queue is live.
        status(unsafe { ibv_modify_cq(self.0.raw(), &mut attributes) })
    }

    /// Asks for a notification of the next completion, or of the next solicited one.
    pub fn arm(&self, solicited_only: bool) -> io::Result<()> {
        // SAFETY: The queue is live.
        status(unsafe { ibv_req_notify_cq(self.0.raw(), solicited_only.into()) })
    }

    /// Takes a completion, if there is one.
    pub fn poll(&self) -> io::Result<Option<ibv_wc>> {
        let mut completion = ibv_wc::default();
        // SAFETY: The queue is live, and there is room for one completion.
        match unsafe { ibv_poll_cq(self.0.raw(), 1, &mut completion) } {
            1 => Ok(Some(completion)),
            code => status(code).map(|()| None),
        }
    }

    /// Waits for the next completion, which must be of request `id` and have the status `wanted`.
    pub fn expect(&self, id: u64, wanted: ibv_wc_status) -> Result<ibv_wc> {
        // SAFETY: Any number gives a static C string.
        let name = |status| unsafe { CStr::from_ptr(ibv_wc_status_str(status)) };
        let wanted = (id, name(wanted));
        let completion =
            patiently(|| self.poll()).with_context(|| format!("waiting for {wanted:?}"))?;
        let found = (completion.wr_id, name(completion.status));
        ensure!(
            found == wanted,
            "the completion is {found:?}, not {wanted:?}"
        );
        Ok(completion)
    }

    /// Waits for the next completion, which must be a success of request `id`.
    pub fn success(&self, id: u64) -> Result<ibv_wc> {
        self.expect(id, IBV_WC_SUCCESS)
    }

    /// Fails if a completion comes within a short while.
    pub fn expect_none(&self) -> Result<()> {
        std::thread::sleep(Duration::from_millis(100));
        let found = self
            .poll()?
            .map(|completion| (completion.wr_id, completion.status));
        ensure!(
            found.is_none(),
            "unexpected completion (id, status) {found:?}"
        );
        Ok(())
    }
}

/// A completion queue whose entries carry time stamps.
pub struct StampedCq(Cq);

impl StampedCq {
    /// Creates one that holds at least `entries`.
    pub fn new(context: &Context, entries: u32) -> io::Result<Self> {
        Self::with(context, entries, IBV_WC_EX_WITH_COMPLETION_TIMESTAMP.into())
    }

    /// The same, for [`Self::next_time`].
    pub fn with_time_of_day(context: &Context, entries: u32) -> io::Result<Self> {
        let flags =
            IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
        Self::with(context, entries, flags.into())
    }

    fn with(context: &Context, entries: u32, wc_flags: u64) -> io::Result<Self> {
        let mut attributes = ibv_cq_init_attr_ex {
            cqe: entries,
            wc_flags,
            ..Default::default()
        };
        // SAFETY: The context is live, and is kept so. An extended queue starts with a plain one.
        unsafe {
            let cq = ibv_create_cq_ex(context.0.raw(), &mut attributes);
            Handle::new(cq.cast(), ibv_destroy_cq, &[context.0.clone()]).map(|cq| Self(Cq(cq)))
        }
    }

    /// The queue, to give to a queue pair.
    pub fn cq(&self) -> &Cq {
        &self.0
    }

    /// Waits for the next completion, which must be a success, and returns its stamp.
    pub fn next_stamp(&self) -> Result<u64> {
        Ok(self.next_time()?.0)
    }

    /// The same, with the time since 1970. That is 0 unless the queue was made to have it.
    pub fn next_time(&self) -> Result<(u64, Duration)> {
        let cq: *mut ibv_cq_ex = self.0 .0.raw().cast();
        let (outcome, stamp, nanoseconds) = patiently(|| {
            // SAFETY: The queue is live, and was created as an extended one.
            match status(unsafe { ibv_start_poll(cq, &mut Default::default()) }) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                started => started?,
            }
            // SAFETY: A poll is open, on a queue that was created with time stamps.
            unsafe {
                let nanoseconds = (*cq)
                    .read_completion_wallclock_ns
                    .map_or(0, |_| ibv_wc_read_completion_wallclock_ns(cq));
                let entry = ((*cq).status, ibv_wc_read_completion_ts(cq), nanoseconds);
                ibv_end_poll(cq);
                Ok(Some(entry))
            }
        })?;
        ensure!(
            outcome == IBV_WC_SUCCESS,
            "the completion has status {outcome}"
        );
        Ok((stamp, Duration::from_nanos(nanoseconds)))
    }
}
