// SPDX-License-Identifier: GPL-2.0

//! Tavor's work queues. The card follows links until it finds one with the size 0.

use super::Tavor;
use crate::{
    hw::mthca::{
        wqe::{Rq, WqeMode, Writer, LINK_WORD},
        Sq, Summary, LINK_SHIFT,
    },
    prelude::*,
    queue::{Batch, Doorbells},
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
        (0..sq.layout.count).try_for_each(|index| sq.end_list(index, 0))
    }

    #[inline]
    fn put_destination(
        sq: &Sq<Self>,
        counter: u32,
        out: &mut Writer<'_>,
        to: &DatagramSegment,
    ) -> Result {
        out.put(&TavorDatagramSegment {
            lkey: sq.lkey,
            av_address: sq.fill_annex(counter, &to.av.encode())?,
            qpn: to.qpn,
            qkey: to.qkey,
        })
    }

    #[inline]
    fn publish_send(sq: &Sq<Self>, counter: u32, wqe: &Summary, starts_batch: bool) -> Result {
        sq.end_list(counter, 0)?;
        sq.link(counter, wqe, starts_batch)
    }

    #[inline]
    fn ring_send(sq: &Sq<Self>, doorbells: &Doorbells, batch: &Batch<Summary>) -> Result {
        let doorbell = TavorSendDoorbell {
            address: sq.layout.at(batch.start) >> LINK_SHIFT,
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
            true => rq.wqes.end_all_lists(),
            false => Ok(()),
        }
    }

    #[inline]
    fn publish_recv(rq: &Rq<Self>, previous: u32, index: u32, size: u8) -> Result {
        let set_second_word = |index, doorbell, size| {
            let link = Link {
                doorbell,
                size,
                ..Default::default()
            };
            let offset = rq.wqes.layout.at(index) as usize + LINK_WORD;
            rq.wqes.memory.write(offset, &link.encode()[LINK_WORD..])
        };
        set_second_word(index, !rq.is_srq, 0)?;
        set_second_word(previous, true, size)
    }

    #[inline]
    fn ring_recv(rq: &Rq<Self>, doorbells: &Doorbells, batch: &Batch<u8>, _total: u32) -> Result {
        let doorbell = TavorReceiveDoorbell {
            address: rq.wqes.layout.at(batch.start) >> LINK_SHIFT,
            size: batch.first,
            number: rq.number,
            count: batch.count,
        };
        doorbells.ring64(RECEIVE_DOORBELL, doorbell.encode())
    }
}
