// SPDX-License-Identifier: GPL-2.0

//! Mem-free work queues. Their links are set beforehand, and a doorbell record counts the WQEs.

use super::{records::set_counter, MemFree};
use crate::{
    hw::mthca::{
        wqe::{end_list, RecvSlot, Rq, WqeMode, Writer},
        Sq, Summary, LINK_SHIFT,
    },
    prelude::*,
    queue::{Address, Batch, Doorbells, Line, RecvQueue, RecvWqes, SendSlot},
};
use prm::{
    infinihost::Link,
    regs::{MemfreeSendDoorbell, SEND_DOORBELL},
    wqe::DatagramSegment,
};

/// Links the WQEs of a QP's own receive queue, which all have the size of the longest scatter list.
fn link_own_queue(wqes: &RecvWqes<Line>) -> Result {
    let RecvWqes { slots, layout } = wqes;
    (0..layout.count).try_for_each(|index| {
        let link = Link {
            address: slots.offset(index + 1) >> LINK_SHIFT,
            size: (1 + layout.max_sge).try_into()?,
            ..Default::default()
        };
        slots.at(index).write(0, &link.encode())
    })
}

impl WqeMode for MemFree {
    const AV_ANNEX_SIZE: u32 = 0;

    fn clear_sq(sq: &Sq<Self>) -> Result {
        set_counter(&sq.record, 0)?;
        (0..sq.layout.count)
            .try_for_each(|index| end_list(sq.slots.at(index), sq.address(index + 1)))
    }

    #[inline(always)]
    fn put_destination(
        _: &Sq<Self>,
        _counter: u32,
        out: &mut Writer<'_>,
        address: &Address,
        to: &DatagramSegment,
    ) -> Result {
        out.bytes(&address.with(to))
    }

    #[inline(always)]
    fn publish_send(
        sq: &Sq<Self>,
        _: SendSlot<'_>,
        counter: u32,
        wqe: &Summary,
        _starts_batch: bool,
    ) -> Result {
        sq.link(counter, wqe, true)
    }

    #[inline(always)]
    fn ring_send(sq: &Sq<Self>, doorbells: &Doorbells, batch: &Batch<Summary>) -> Result {
        let counter = batch.start as u16;
        set_counter(&sq.record, counter.wrapping_add(batch.count.into()).into())?;
        let doorbell = MemfreeSendDoorbell {
            count: batch.count,
            counter,
            fence: batch.first.fence,
            opcode: batch.first.opcode,
            qpn: sq.qpn,
            size: batch.first.size,
        };
        doorbells.ring64(SEND_DOORBELL, doorbell.encode())
    }

    fn clear_rq(rq: &Rq<Self>) -> Result {
        set_counter(&rq.record, 0)?;
        match rq.is_srq {
            true => rq.link_all()?,
            false => link_own_queue(&rq.wqes)?,
        }
        rq.end_all_lists()
    }

    #[inline(always)]
    fn publish_recv(_: &Rq<Self>, _previous: u32, _: RecvSlot<'_>, _size: u8) -> Result {
        Ok(())
    }

    #[inline(always)]
    fn ring_recv(rq: &Rq<Self>, _: &Doorbells, _: &Batch<u8>, total: u32) -> Result {
        set_counter(&rq.record, (total as u16).into())
    }
}
