// SPDX-License-Identifier: GPL-2.0

//! Tavor's work queues. The card follows links until it finds one with the size 0.

use super::Tavor;
use crate::{
    hw::mthca::{
        wqe::{end_list, RecvSlot, Rq, WqeMode, Writer, LINK_WORD},
        Sq, Summary, LINK_SHIFT,
    },
    prelude::*,
    queue::{Address, Batch, Doorbells, RecvQueue, SendSlot},
};
use prm::{
    infinihost::{Link, TavorDatagramSegment},
    qp::AddressVector,
    regs::{TavorReceiveDoorbell, TavorSendDoorbell, RECEIVE_DOORBELL, SEND_DOORBELL},
    wqe::DatagramSegment,
};

impl WqeMode for Tavor {
    const AV_ANNEX_SIZE: u32 = AddressVector::SIZE as u32;

    fn clear_sq(sq: &Sq<Self>) -> Result {
        (0..sq.layout.count).try_for_each(|index| end_list(sq.slots.at(index), 0))
    }

    #[inline(always)]
    fn put_destination(
        sq: &Sq<Self>,
        counter: u32,
        out: &mut Writer<'_>,
        address: &Address,
        to: &DatagramSegment,
    ) -> Result {
        out.put(&TavorDatagramSegment {
            lkey: sq.lkey,
            av_address: sq.fill_annex(counter, &address.0[..AddressVector::SIZE])?,
            qpn: to.qpn,
            qkey: to.qkey,
        })
    }

    #[inline(always)]
    fn publish_send(
        sq: &Sq<Self>,
        slot: SendSlot<'_>,
        counter: u32,
        wqe: &Summary,
        starts_batch: bool,
    ) -> Result {
        end_list(slot, 0)?;
        sq.link(counter, wqe, starts_batch)
    }

    #[inline(always)]
    fn ring_send(sq: &Sq<Self>, doorbells: &Doorbells, batch: &Batch<Summary>) -> Result {
        let doorbell = TavorSendDoorbell {
            address: sq.address(batch.start),
            fence: batch.first.fence,
            opcode: batch.first.opcode,
            qpn: sq.qpn,
            size: batch.first.size,
        };
        doorbells.ring64(SEND_DOORBELL, doorbell.encode())
    }

    fn clear_rq(rq: &Rq<Self>) -> Result {
        rq.link_all()?;
        match rq.is_srq {
            true => rq.end_all_lists(),
            false => Ok(()),
        }
    }

    #[inline(always)]
    fn publish_recv(rq: &Rq<Self>, previous: u32, wqe: RecvSlot<'_>, size: u8) -> Result {
        let set_second_word = |wqe: RecvSlot<'_>, doorbell, size| {
            let link = Link {
                doorbell,
                size,
                ..Default::default()
            };
            wqe.write(LINK_WORD, &link.encode()[LINK_WORD..])
        };
        set_second_word(wqe, !rq.is_srq, 0)?;
        set_second_word(rq.wqes.slots.at(previous), true, size)
    }

    #[inline(always)]
    fn ring_recv(rq: &Rq<Self>, doorbells: &Doorbells, batch: &Batch<u8>, _total: u32) -> Result {
        let doorbell = TavorReceiveDoorbell {
            address: rq.wqes.slots.offset(batch.start) >> LINK_SHIFT,
            size: batch.first,
            number: rq.number,
            count: batch.count,
        };
        doorbells.ring64(RECEIVE_DOORBELL, doorbell.encode())
    }
}
