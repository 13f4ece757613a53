// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues.

use super::{
    commands::{not_owned, require, Outcome},
    limits::Shape,
    placement::Kind,
    protection::Buffer,
    receive_queue::{Receive, ReceiveQueue, Source, SIZE_UNIT},
    Card,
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

const MAX_DESCRIPTOR_UNITS: u32 = 64;

pub struct Srq {
    context: Vec<u8>,
    pub queue: ReceiveQueue,
    pub pd: u32,
    uar: u32,
    /// XRC: its domain, and the CQ for its completions.
    pub xrcd: u16,
    pub cqn: u32,
    limit: u16,
}

impl Card {
    pub(super) fn sw2hw_srq(&mut self, command: &Hcr) -> Outcome {
        require!(
            limit!(self.profile, flags) & cap::SRQ != 0,
            UnknownCommand,
            BAD_OP,
            "this firmware has no SRQs"
        );
        let srqn = self.tables.usable(Kind::Srq, command.in_modifier)?;
        require!(
            !self.state.srqs.contains_key(&srqn),
            ObjectState,
            BAD_RES_STATE,
            "the card owns SRQ {srqn:#x} already"
        );
        let srq = match self.profile.chip {
            Chip::Tavor => {
                let context: TavorSrqContext = self.input(command)?;
                let units = context.descriptor_size;
                require!(
                    (1..=MAX_DESCRIPTOR_UNITS).contains(&units),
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
                let context: MemfreeSrqContext = self.input(command)?;
                let shape = Shape {
                    log_size: context.log_size,
                    log_stride: context.log_stride,
                };
                self.check_srq(shape, 0)?;
                let record = self.tables.record_address(context.uar, context.record)?;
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
                let context: connectx::SrqContext = self.input(command)?;
                let shape = Shape {
                    log_size: context.log_size,
                    log_stride: context.log_stride,
                };
                self.check_srq(shape, context.xrcd)?;
                let buffer = self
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
        self.check_pd(srq.pd)?;
        self.state.srqs.insert(srqn, srq);
        self.tables.set_live(Kind::Srq, srqn, true);
        Ok(())
    }

    /// QUERY_SRQ, and HW2SW_SRQ, which then gives the SRQ up.
    pub(super) fn read_srq(&mut self, command: &Hcr) -> Outcome {
        let srqn = command.in_modifier;
        let srq = self
            .state
            .srqs
            .get(&srqn)
            .ok_or_else(|| not_owned("SRQ", srqn))?;
        let query = command.control.opcode == Opcode::QUERY_SRQ;
        // A dying process's doorbell record may be gone before its SRQ.
        let wqe_count = if query {
            srq.queue.available(&self.tables).unwrap_or(0) as u16
        } else {
            0
        };
        let (limit, wqe_counter, context) = (srq.limit, srq.queue.consumed, &srq.context);
        match self.profile.chip {
            Chip::Tavor => self.reply_if_wanted(
                command,
                TavorSrqContext {
                    limit,
                    wqe_count,
                    ..Layout::decode(context)
                },
            ),
            Chip::Memfree => self.reply_if_wanted(
                command,
                MemfreeSrqContext {
                    limit,
                    wqe_count,
                    wqe_counter,
                    ..Layout::decode(context)
                },
            ),
            Chip::Connectx => self.reply_if_wanted(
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
            self.state.srqs.remove(&srqn);
            self.tables.set_live(Kind::Srq, srqn, false);
        }
        Ok(())
    }

    pub(super) fn arm_srq(&mut self, command: &Hcr) -> Outcome {
        let srqn = command.in_modifier;
        self.state
            .srqs
            .get_mut(&srqn)
            .ok_or_else(|| not_owned("SRQ", srqn))?
            .limit = command.in_param as u16;
        Ok(())
    }

    /// Takes a request from an SRQ, and reports when that leaves it below its limit.
    pub(super) fn take_shared(&mut self, srqn: u32) -> Result<Option<Receive>, Denied> {
        let srq = self.state.srqs.get_mut(&srqn).ok_or(Denied)?;
        let taken = srq.queue.take(&self.tables);
        match taken {
            Err(Denied) => self.raise_for(EventType::SRQ_CATASTROPHIC, srqn),
            Ok(Some(_))
                if srq.limit > 0 && srq.queue.available(&self.tables)? < srq.limit.into() =>
            {
                srq.limit = 0;
                self.raise_for(EventType::SRQ_LIMIT, srqn);
            }
            Ok(_) => {}
        }
        taken
    }

    /// Tavor's receive doorbell. One with no size is for an SRQ.
    pub(super) fn ring_receive(&mut self, uar: u32, doorbell: TavorReceiveDoorbell) {
        self.stats.doorbells.receive += 1;
        if doorbell.size != 0 {
            return self.ring_qp(uar, doorbell.number, |qp| {
                qp.receives
                    .iter_mut()
                    .for_each(|queue| queue.announce(doorbell))
            });
        }
        match self
            .state
            .srqs
            .get_mut(&doorbell.number)
            .filter(|srq| srq.uar == uar)
        {
            Some(srq) => srq.queue.announce(doorbell),
            None => self.stats.doorbells.ignored += 1,
        }
    }
}
