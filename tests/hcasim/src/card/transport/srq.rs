// SPDX-License-Identifier: GPL-2.0

//! Owns the SRQs, their doorbells and their limit event.

use super::{
    eq::Events,
    receive_queue::{Receive, ReceiveQueue},
};
use crate::{
    card::function::{monitor::Monitor, Function},
    memory::Denied,
};
use prm::{event::EventType, regs::TavorReceiveDoorbell};
use rustc_hash::FxHashMap;

pub struct Srq {
    pub context: Vec<u8>,
    pub queue: ReceiveQueue,
    pub pd: u32,
    pub uar: u32,
    /// XRC: its domain, and the CQ for its CQEs.
    pub xrcd: u16,
    pub cqn: u32,
    pub limit: u16,
    /// mlx5: what the CQEs of an XRC SRQ carry.
    pub user_index: u32,
}

/// The SRQs that the card owns, by number.
#[derive(Default)]
pub struct Srqs {
    pub queues: FxHashMap<u32, Srq>,
}

impl Srqs {
    /// Takes a WQE from an SRQ, and reports when that leaves it below its limit.
    pub fn take_wqe(
        &mut self,
        function: &mut Function,
        events: &mut Events,
        srqn: u32,
    ) -> Result<Option<Receive>, Denied> {
        let srq = self.queues.get_mut(&srqn).ok_or(Denied)?;
        let taken = srq.queue.take(&function.tables);
        match taken {
            Err(Denied) => events.raise_for(function, EventType::SRQ_CATASTROPHIC, srqn),
            Ok(Some(_))
                if srq.limit > 0 && srq.queue.available(&function.tables)? < srq.limit.into() =>
            {
                srq.limit = 0;
                events.raise_for(function, EventType::SRQ_LIMIT, srqn);
            }
            Ok(_) => {}
        }
        taken
    }

    /// Tavor's receive doorbell.
    pub fn ring_srq(&mut self, monitor: &mut Monitor, uar: u32, doorbell: TavorReceiveDoorbell) {
        match self
            .queues
            .get_mut(&doorbell.number)
            .filter(|srq| srq.uar == uar)
        {
            Some(srq) => srq.queue.ring_chain(doorbell),
            None => monitor.stats.doorbells.ignored += 1,
        }
    }
}
