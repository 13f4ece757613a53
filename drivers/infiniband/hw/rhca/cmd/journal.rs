// SPDX-License-Identifier: GPL-2.0

//! What is kept of past commands, for debugfs.

use super::{Mailboxes, Message, Opcode};
use core::fmt;
use kernel::{prelude::*, time::Delta};
use prm::cmd::Opcode as Hcr;

/// The queries that describe a card.
const KEPT: [Hcr; 7] = [
    Hcr::QUERY_FW,
    Hcr::QUERY_DDR,
    Hcr::ENABLE_LAM,
    Hcr::QUERY_DEV_LIM,
    Hcr::QUERY_PORT,
    Hcr::QUERY_ADAPTER,
    Hcr::QUERY_HCA,
];

struct Count {
    opcode: Opcode,
    posted: u64,
    failed: u64,
    nanoseconds: u64,
}

/// The last reply to a query with this modifier.
pub(crate) struct Raw {
    pub(crate) opcode: Opcode,
    pub(crate) modifier: u32,
    pub(crate) bytes: KVec<u8>,
}

/// What there is no memory for is left out, and fails no command.
#[derive(Default)]
pub(crate) struct Journal {
    counts: KVec<Count>,
    pub(crate) replies: KVec<Raw>,
}

impl Journal {
    pub(super) fn count(&mut self, opcode: Opcode, failed: bool, time: Delta) {
        let (failed, nanoseconds) = (u64::from(failed), time.as_nanos().unsigned_abs());
        if let Some(count) = self.counts.iter_mut().find(|count| count.opcode == opcode) {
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
        // Memory may be reclaimed through this card, so a command must not wait for that.
        let _ = self.counts.push(count, GFP_NOWAIT);
    }

    /// Keeps the reply to `message`, if that describes the card.
    pub(super) fn keep(&mut self, message: &Message, mailboxes: &Mailboxes) -> Result {
        let (opcode, modifier) = (message.opcode, message.args.modifier);
        if KEPT.iter().any(|&kept| opcode == kept.into()) {
            let mut bytes = KVec::from_elem(0, message.outbox.len, GFP_NOWAIT)?;
            mailboxes.read_reply(&mut bytes)?;
            self.replies
                .retain(|raw| (raw.opcode, raw.modifier) != (opcode, modifier));
            let raw = Raw {
                opcode,
                modifier,
                bytes,
            };
            self.replies.push(raw, GFP_NOWAIT)?;
        }
        Ok(())
    }
}

impl fmt::Display for Journal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "    posted   failed  mean_us command")?;
        self.counts.iter().try_for_each(|count| {
            let mean = count.nanoseconds.checked_div(count.posted).unwrap_or(0) / 1000;
            let Count { posted, failed, .. } = count;
            writeln!(f, "{posted:10} {failed:8} {mean:8} {}", count.opcode)
        })
    }
}
