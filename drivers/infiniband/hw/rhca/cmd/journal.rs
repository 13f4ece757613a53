// SPDX-License-Identifier: GPL-2.0

//! What is kept of past commands, for debugfs: their counts, and the replies that describe the card.

use super::{Code, Mailboxes, Message};
use crate::prelude::*;
use core::fmt;

struct Count {
    opcode: Code,
    posted: u64,
    failed: u64,
    nanoseconds: u64,
}

/// The last reply to a query with this modifier.
pub(super) struct RawReply {
    pub(super) opcode: Code,
    pub(super) modifier: u32,
    pub(super) bytes: KVec<u8>,
}

/// Memory may be reclaimed through this card, so a command must not wait for an allocation. What
/// there is no memory for is left out.
#[pin_data]
pub(crate) struct Journal {
    #[pin]
    counts: Mutex<KVec<Count>>,
    #[pin]
    pub(super) replies: Mutex<KVec<RawReply>>,
}

impl Journal {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            counts <- new_mutex!(KVec::new()),
            replies <- new_mutex!(KVec::new()),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    pub(super) fn count(&self, opcode: Code, failed: bool, time: Delta) {
        let (failed, nanoseconds) = (u64::from(failed), time.as_nanos().unsigned_abs());
        let mut counts = self.counts.lock();
        if let Some(count) = counts.iter_mut().find(|count| count.opcode == opcode) {
            count.posted += 1;
            count.failed += failed;
            count.nanoseconds = count.nanoseconds.saturating_add(nanoseconds);
            return;
        }
        let count = Count {
            opcode,
            posted: 1,
            failed,
            nanoseconds,
        };
        let _ = counts.push(count, GFP_NOWAIT);
    }

    /// Keeps the reply to `message`, in place of the last one to the same query.
    pub(super) fn keep(&self, message: &Message, mailboxes: &Mailboxes) -> Result {
        let (opcode, modifier) = (message.opcode, message.args.modifier);
        let mut bytes = KVec::from_elem(0, message.outbox.len, GFP_NOWAIT)?;
        mailboxes.read_reply(&mut bytes)?;
        let mut replies = self.replies.lock();
        replies.retain(|reply| (reply.opcode, reply.modifier) != (opcode, modifier));
        let reply = RawReply {
            opcode,
            modifier,
            bytes,
        };
        Ok(replies.push(reply, GFP_NOWAIT)?)
    }
}

impl fmt::Display for Journal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "    posted   failed  mean_us command")?;
        self.counts.lock().iter().try_for_each(|count| {
            let mean = count.nanoseconds.checked_div(count.posted).unwrap_or(0) / 1000;
            let Count { posted, failed, .. } = count;
            writeln!(f, "{posted:10} {failed:8} {mean:8} {}", count.opcode)
        })
    }
}
