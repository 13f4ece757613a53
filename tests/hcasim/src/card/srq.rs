// SPDX-License-Identifier: GPL-2.0

//! Owns the SRQs: their commands, their doorbells and their limit event.

use super::{
    commands::{not_owned, require, Outcome},
    eq::Events,
    function::Function,
    limits::{self, Shape},
    mailbox,
    monitor::Monitor,
    placement::Kind,
    protection::Buffer,
    receive_queue::{Receive, ReceiveQueue, Source, SIZE_UNIT},
};
use crate::{
    memory::Denied,
    profile::{limit, Chip},
};
use prm::{
    cmd::{cap, Hcr, Opcode},
    connectx,
    event::EventType,
    infinihost::{MemfreeSrqContext, RecordType, TavorSrqContext},
    regs::TavorReceiveDoorbell,
    Layout,
};
use rustc_hash::FxHashMap;

const MAX_WQE_UNITS: u32 = 64;

pub struct Srq {
    context: Vec<u8>,
    pub queue: ReceiveQueue,
    pub pd: u32,
    uar: u32,
    /// XRC: its domain, and the CQ for its CQEs.
    pub xrcd: u16,
    pub cqn: u32,
    limit: u16,
}

/// The SRQs that the card owns, by number.
#[derive(Default)]
pub struct Srqs {
    pub queues: FxHashMap<u32, Srq>,
}

impl Srqs {
    pub fn sw2hw_srq(&mut self, function: &mut Function, command: &Hcr) -> Outcome {
        require!(
            limit!(function.profile, flags) & cap::SRQ != 0,
            UnknownCommand,
            BAD_OP,
            "this firmware has no SRQs"
        );
        let srqn = function.tables.usable(Kind::Srq, command.in_modifier)?;
        require!(
            !self.queues.contains_key(&srqn),
            ObjectState,
            BAD_RES_STATE,
            "the card owns SRQ {srqn:#x} already"
        );
        let srq = match function.profile.chip {
            Chip::Tavor => {
                let context: TavorSrqContext = mailbox::input(function, command)?;
                let units = context.descriptor_size;
                require!(
                    (1..=MAX_WQE_UNITS).contains(&units),
                    Parameter,
                    BAD_PARAM,
                    "descriptors of {units} units"
                );
                let buffer = Buffer::Region {
                    lkey: context.lkey,
                    pd: context.pd,
                    start: u64::from(context.wqe_base) << 32,
                };
                let queue =
                    ReceiveQueue::list(Source::doorbells(), buffer, 0, units as usize * SIZE_UNIT);
                Srq {
                    context: context.encode().into(),
                    queue,
                    pd: context.pd,
                    uar: context.uar,
                    xrcd: 0,
                    cqn: 0,
                    limit: context.limit,
                }
            }
            Chip::Memfree => {
                let context: MemfreeSrqContext = mailbox::input(function, command)?;
                let shape = Shape {
                    log_size: context.log_size,
                    log_stride: context.log_stride,
                };
                limits::check_srq(&function.profile, shape, 0)?;
                let record = function
                    .tables
                    .record_address(context.uar, context.record)?;
                let buffer = Buffer::Region {
                    lkey: context.lkey,
                    pd: context.pd,
                    start: context.wqe_base,
                };
                let source = Source::Memfree {
                    record,
                    kind: RecordType::SRQ,
                    number: srqn,
                };
                let queue = ReceiveQueue::list(
                    source,
                    buffer,
                    context.log_size,
                    SIZE_UNIT << context.log_stride,
                );
                Srq {
                    context: context.encode().into(),
                    queue,
                    pd: context.pd,
                    uar: context.uar,
                    xrcd: 0,
                    cqn: 0,
                    limit: context.limit,
                }
            }
            Chip::Connectx => {
                let context: connectx::SrqContext = mailbox::input(function, command)?;
                let shape = Shape {
                    log_size: context.log_size,
                    log_stride: context.log_stride,
                };
                limits::check_srq(&function.profile, shape, context.xrcd)?;
                let buffer = function
                    .tables
                    .ring(context.ring, u64::from(context.page_offset) * 64)?;
                let source = Source::Connectx {
                    record: context.record,
                };
                let queue = ReceiveQueue::list(
                    source,
                    buffer,
                    context.log_size,
                    SIZE_UNIT << context.log_stride,
                );
                Srq {
                    context: context.encode().into(),
                    queue,
                    pd: context.pd,
                    uar: 0,
                    xrcd: context.xrcd,
                    cqn: context.cqn,
                    limit: context.limit,
                }
            }
        };
        limits::check_pd(&function.profile, srq.pd)?;
        self.queues.insert(srqn, srq);
        function.tables.set_live(Kind::Srq, srqn, true);
        Ok(())
    }

    /// QUERY_SRQ, and HW2SW_SRQ, which then gives the SRQ up.
    pub fn read_srq(&mut self, function: &mut Function, command: &Hcr) -> Outcome {
        let srqn = command.in_modifier;
        let srq = self
            .queues
            .get(&srqn)
            .ok_or_else(|| not_owned("SRQ", srqn))?;
        let query = command.control.opcode == Opcode::QUERY_SRQ;
        // A dying process's doorbell record may be gone before its SRQ.
        let wqe_count = if query {
            srq.queue.available(&function.tables).unwrap_or(0) as u16
        } else {
            0
        };
        let (limit, wqe_counter, context) = (srq.limit, srq.queue.consumed, &srq.context);
        match function.profile.chip {
            Chip::Tavor => mailbox::reply_if_wanted(
                function,
                command,
                TavorSrqContext {
                    limit,
                    wqe_count,
                    ..Layout::decode(context)
                },
            ),
            Chip::Memfree => mailbox::reply_if_wanted(
                function,
                command,
                MemfreeSrqContext {
                    limit,
                    wqe_count,
                    wqe_counter,
                    ..Layout::decode(context)
                },
            ),
            Chip::Connectx => mailbox::reply_if_wanted(
                function,
                command,
                connectx::SrqContext {
                    limit,
                    wqe_count,
                    wqe_counter,
                    ..Layout::decode(context)
                },
            ),
        }?;
        if !query {
            self.queues.remove(&srqn);
            function.tables.set_live(Kind::Srq, srqn, false);
        }
        Ok(())
    }

    pub fn arm_srq(&mut self, command: &Hcr) -> Outcome {
        let srqn = command.in_modifier;
        self.queues
            .get_mut(&srqn)
            .ok_or_else(|| not_owned("SRQ", srqn))?
            .limit = command.in_param as u16;
        Ok(())
    }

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
