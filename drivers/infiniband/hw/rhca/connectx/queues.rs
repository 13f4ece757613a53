// SPDX-License-Identifier: GPL-2.0

//! ConnectX's work queues.
//!
//! The card reads up to 2 KiB ahead in a send queue. It knows a new request by the parity of the
//! lap in its first word, and the request's other 64-byte lines by their no longer being stamped.

use super::ConnectX;
use crate::{
    hca::Hca,
    verbs::{
        recv::{Receives, RecvHal},
        send::{control_words, hand_over, Control, Descriptor, SendHal, Writer},
        work::{Batch, Queues},
    },
};
use kernel::prelude::*;
use prm::{
    connectx::{
        ControlSegment, MlxFlags, SendFlags, Signaled, SrqNextSegment, INLINE_ALIGN, STAMP,
    },
    regs::{ConnectxSendDoorbell, CONNECTX_SEND_DOORBELL},
    wqe::InlineSegment,
    Layout,
};

/// The descriptors of `1 << shift` bytes that stay free, so that reading ahead finds only stamps.
pub(super) fn spare_sends(shift: u32) -> u32 {
    (2048 >> shift) + 1
}

fn stamp(queues: &Queues, counter: u32) -> Result {
    let start = queues.send.at(counter) as usize;
    let mut lines = (0..1 << queues.send.shift).step_by(INLINE_ALIGN).skip(1);
    lines.try_for_each(|line| queues.memory.write(start + line, &STAMP.to_be_bytes()))
}

impl SendHal for ConnectX {
    fn prepare_send(&self, queues: &Queues, counter: u32) -> Result {
        let unposted = ControlSegment {
            owner: true,
            ..Default::default()
        };
        queues
            .memory
            .write(queues.send.at(counter) as usize, &unposted.encode())?;
        stamp(queues, counter)
    }

    /// The headers go inline, in pieces that do not cross a line.
    fn headers(
        &self,
        _: &Queues,
        _counter: u32,
        out: &mut Writer<'_>,
        mut headers: &[u8],
    ) -> Result {
        while !headers.is_empty() {
            let (piece, rest) =
                headers.split_at(headers.len().min(out.line_room() - InlineSegment::SIZE));
            out.put(&InlineSegment {
                inline: true,
                byte_count: piece.len().try_into()?,
            })?;
            out.bytes(piece)?;
            headers = rest;
        }
        out.pad();
        Ok(())
    }

    fn control(&self, control: Control, signaled: bool) -> [u8; 8] {
        let signaled = Signaled(signaled);
        match control {
            Control::Transport {
                solicited,
                checksum,
                immediate,
                strong_order,
            } => {
                let flags = SendFlags {
                    signaled,
                    solicited,
                    ip_checksum: checksum,
                    l4_checksum: checksum,
                    strong_order,
                    ..Default::default()
                };
                control_words(flags.encode(), immediate)
            }
            Control::Mlx {
                vl15,
                keep_slid,
                sl,
                dlid,
            } => MlxFlags {
                signaled,
                vl15,
                keep_slid,
                sl,
                dlid,
                ..Default::default()
            }
            .encode(),
        }
    }

    fn publish_send(
        &self,
        queues: &Queues,
        counter: u32,
        descriptor: &Descriptor,
        _first: bool,
    ) -> Result {
        stamp(queues, counter.wrapping_add(spare_sends(queues.send.shift)))?;
        let Descriptor {
            opcode,
            size,
            fence,
            big_header,
        } = *descriptor;
        let owner = counter & queues.send.count != 0;
        let control = ControlSegment {
            owner,
            big_lso_header: big_header,
            opcode,
            fence,
            size,
            ..Default::default()
        };
        hand_over(
            &queues.memory,
            queues.send.at(counter),
            &control.encode(),
            [1, 0],
        )
    }

    fn ring_sends(&self, hca: &Hca, queues: &Queues, _: &Batch<Descriptor>) -> Result {
        hca.doorbells.write32(
            CONNECTX_SEND_DOORBELL,
            u32::from_be_bytes(ConnectxSendDoorbell { qpn: queues.qpn }.encode()),
        )
    }
}

impl RecvHal for ConnectX {
    fn receive_header(&self, shared: bool) -> u32 {
        if shared {
            SrqNextSegment::SIZE as u32
        } else {
            0
        }
    }

    fn chain_receive(&self, queue: &Receives, index: u32, next: u32) -> Result {
        if !queue.shared {
            return Ok(());
        }
        queue.memory.write(
            queue.shape.at(index) as usize,
            &SrqNextSegment {
                next_index: next.try_into()?,
            }
            .encode(),
        )
    }
}
