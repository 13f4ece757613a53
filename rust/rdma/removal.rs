// SPDX-License-Identifier: GPL-2.0

//! Saying in the log which client keeps a device from being unregistered.

use kernel::{
    pci,
    prelude::*,
    static_lock_class,
    sync::aref::ARef,
    task::Task,
    time::{Delta, Instant, Monotonic},
};
use kext::work::{self, Work};

/// How long the clients have before the first line, and the time from one line to the next.
const PATIENCE: Delta = Delta::from_secs(15);
const REPEAT: Delta = Delta::from_secs(60);

/// What calls a client's `remove`. The compiler may have merged each into the next.
const CALLERS: [&str; 4] = [
    "remove_client_context",
    "disable_device",
    "__ib_unregister_device",
    "ib_unregister_device",
];

struct Reporter {
    task: ARef<Task>,
    parent: ARef<pci::Device>,
    since: Instant<Monotonic>,
}

impl work::Task for Reporter {
    fn run(&self) -> Option<Delta> {
        // The core keeps its list of clients to itself, so the waiting task's stack must tell.
        let client = kext::task::callee(&self.task, &CALLERS);
        dev_warn!(
            self.parent,
            "removing the RDMA device has waited {} s for {}\n",
            self.since.elapsed().as_millis() / 1000,
            client.as_deref().unwrap_or(c"one of its clients")
        );
        Some(REPEAT)
    }
}

/// Runs `unregister`, and logs it if that takes long.
pub(crate) fn watch(parent: &pci::Device, unregister: impl FnOnce()) {
    let reporter = Reporter {
        task: ARef::from(&**current!()),
        parent: parent.into(),
        since: Instant::now(),
    };
    // With no memory, only the message is lost.
    let work = Work::new(reporter, static_lock_class!());
    if let Ok(work) = &work {
        work.schedule(PATIENCE);
    }
    unregister();
}
