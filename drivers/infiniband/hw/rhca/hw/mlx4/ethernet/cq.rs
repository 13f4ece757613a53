// SPDX-License-Identifier: GPL-2.0

//! The CQ of an Ethernet ring.

use super::Wire;
use crate::{
    hw::mlx4::{
        queue::{Mapping, Record},
        Mlx4,
    },
    icm::{cq::Cq, CqOps, CqRequest},
    prelude::*,
    queue::{ring::Place, ArmRequest, CqOwner, CqReader, Entry, PassParity, Ring},
};
use core::fmt;
use prm::{
    connectx::{Cqe, CqeError, CqeTimestamp},
    wqe::Syndrome,
};

/// When a CQ raises its event: at so many CQEs, or so many microseconds after the first.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Moderation {
    pub(crate) frames: u16,
    pub(crate) usecs: u16,
}

/// What arms a CQ.
#[derive(Clone)]
pub(crate) struct CqDoorbell {
    cqn: u32,
    record: Arc<Record>,
    hw: Arc<Mlx4>,
}

impl CqDoorbell {
    /// Asks for an event for the CQE at `position` or a later one, after `past_events` of them.
    #[inline]
    pub(crate) fn arm(&self, position: u32, past_events: u32) {
        let request = ArmRequest::new(position, past_events, false);
        // The record and the doorbell lie in their pages, so this cannot fail.
        let _ = self.hw.arm_cq(self.cqn, &self.record, request);
    }
}

/// What reads a CQ.
pub(crate) struct CqPoller {
    reader: CqReader<PassParity>,
    pub(crate) doorbell: CqDoorbell,
}

impl CqPoller {
    /// How many CQEs have been read.
    #[inline]
    pub(crate) fn position(&self) -> u32 {
        self.reader.consumer_index()
    }

    /// Gives `take` the waiting CQEs and their positions: at most `limit`, which is not 0. Returns
    /// how many there were.
    #[inline(always)]
    pub(crate) fn read(
        &mut self,
        limit: u32,
        mut take: impl FnMut(u32, &Place<'_, PassParity>),
    ) -> u32 {
        let mut count = 0;
        while let Some(place) = self.reader.peek() {
            take(self.position(), &place);
            self.reader.advance();
            count = u32::wrapping_add(count, 1);
            if count >= limit {
                break;
            }
        }
        if count > 0 {
            let CqDoorbell { cqn, record, hw } = &self.doorbell;
            // The record lies in its page, so this cannot fail.
            let _ = hw.update_cq(*cqn, record, self.position(), count);
        }
        count
    }
}

/// The clock's value in a CQE of a CQ that has time stamps.
#[inline]
pub(crate) fn cycles(cqe: &Entry) -> u64 {
    let CqeTimestamp { high, low } = Layout::decode(cqe);
    ((u64::from(high) + u64::from(low == 0)) << u16::BITS) | u64::from(low)
}

/// A CQE that reports an error.
pub(crate) struct Failed {
    error: CqeError,
    qpn: u32,
    wqe_index: u16,
}

impl Failed {
    #[inline(always)]
    pub(super) fn new(entry: &Entry) -> Self {
        let Cqe { qpn, wqe_index, .. } = Layout::decode(entry);
        Self {
            error: Layout::decode(entry),
            qpn,
            wqe_index,
        }
    }

    /// Whether its QP had failed before.
    pub(crate) fn is_flushed(&self) -> bool {
        self.error.syndrome == Syndrome::FLUSHED
    }
}

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let CqeError {
            vendor_error,
            syndrome,
        } = self.error;
        let Self { qpn, wqe_index, .. } = self;
        write!(
            f,
            "{syndrome} (vendor syndrome {vendor_error:#x}) at WQE {wqe_index} of QP {qpn:#x}"
        )
    }
}

/// A CQ that the card has. It must not be armed once this has been dropped.
pub(crate) struct RingCq {
    cq: Cq<(Mapping, Arc<Record>)>,
    hw: Arc<Mlx4>,
}

impl RingCq {
    /// Makes a CQ of `size` CQEs, which is a power of two, on the `nth` of the port's vectors.
    pub(crate) fn new(
        wire: &Wire,
        (size, timestamps): (u32, bool),
        nth: usize,
        owner: Arc<dyn CqOwner>,
    ) -> Result<(Self, CqPoller)> {
        let (hw, vectors) = (wire.hw(), wire.vectors());
        let ring = Ring::new(size, hw.cqe_stride(), |bytes| hw.hca.buffer(bytes))?;
        let request = CqRequest {
            log_size: size.trailing_zeros() as u8,
            vector: vectors.start + nth.checked_rem(vectors.len()).ok_or(EINVAL)?,
            timestamps,
        };
        let cq = Cq::new(&**hw, &wire.card.owners, request, owner, |cqn| {
            let (memory, mapping, record) = hw.map_cq(cqn, &ring.memory)?;
            Ok((memory, (mapping, Arc::new(record, GFP_KERNEL)?)))
        })?;
        let poller = CqPoller {
            reader: CqReader::new(ring),
            doorbell: CqDoorbell {
                cqn: cq.cqn(),
                record: cq.backing.1.clone(),
                hw: hw.clone(),
            },
        };
        let hw = hw.clone();
        Ok((Self { cq, hw }, poller))
    }

    pub(super) fn cqn(&self) -> u32 {
        self.cq.cqn()
    }

    pub(crate) fn moderate(&self, Moderation { frames, usecs }: Moderation) -> Result {
        self.hw.moderate_cq(self.cqn(), frames, usecs)
    }
}
