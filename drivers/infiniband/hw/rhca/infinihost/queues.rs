// SPDX-License-Identifier: GPL-2.0

//! InfiniHost's work queues.
//!
//! Descriptors form a linked list, in which each describes the one after it. A doorbell describes
//! the first of a batch.

use super::InfiniHost;
use crate::{
    hca::Hca,
    verbs::{
        recv::{Receives, RecvHal},
        send::{control_words, hand_over, Control, Descriptor, SendHal, Writer, CONTROL_SIZE},
        work::{Batch, Queues},
    },
};
use kernel::prelude::*;
use prm::{
    infinihost::{DoorbellRecord, Link, MlxFlags, SendFlags, TavorDatagramSegment},
    regs::{
        MemfreeSendDoorbell, TavorReceiveDoorbell, TavorSendDoorbell, RECEIVE_DOORBELL,
        SEND_DOORBELL,
    },
    wqe::{DataSegment, DatagramSegment, SendOpcode},
    Layout,
};

/// Links count in 64-byte units.
const LINK_SHIFT: u32 = 6;
/// What a receive's link has in place of an opcode.
const RECEIVE: SendOpcode = SendOpcode(1);

/// Copies `bytes` beside a send, and gives their address in the queue's region.
fn put_beside(queues: &Queues, counter: u32, bytes: &[u8]) -> Result<u64> {
    let offset = queues.side.at(counter);
    queues
        .memory
        .write(offset as usize, bytes)
        .map(|()| offset.into())
}

impl SendHal for InfiniHost {
    fn prepare_send(&self, queues: &Queues, counter: u32) -> Result {
        let address = if self.memfree {
            queues.send.at(counter.wrapping_add(1)) >> LINK_SHIFT
        } else {
            0
        };
        queues.memory.write(
            queues.send.at(counter) as usize,
            &Link {
                address,
                ..Default::default()
            }
            .encode(),
        )
    }

    fn datagram(
        &self,
        queues: &Queues,
        counter: u32,
        out: &mut Writer<'_>,
        segment: &DatagramSegment,
    ) -> Result {
        if self.memfree {
            return out.put(segment);
        }
        let av_address = put_beside(queues, counter, &segment.av.encode())?;
        out.put(&TavorDatagramSegment {
            lkey: queues.lkey,
            av_address,
            qpn: segment.qpn,
            qkey: segment.qkey,
        })
    }

    fn headers(
        &self,
        queues: &Queues,
        counter: u32,
        out: &mut Writer<'_>,
        headers: &[u8],
    ) -> Result {
        let address = put_beside(queues, counter, headers)?;
        out.put(&DataSegment {
            inline: false,
            byte_count: headers.len().try_into()?,
            lkey: queues.lkey,
            address,
        })
    }

    fn control(&self, control: Control, signaled: bool) -> [u8; 8] {
        match control {
            Control::Transport {
                solicited,
                checksum,
                immediate,
                ..
            } => {
                let flags = SendFlags {
                    signaled,
                    solicited,
                    ip_checksum: checksum,
                    l4_checksum: checksum,
                    always1: true,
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
        first: bool,
    ) -> Result {
        if !self.memfree {
            // Tavor follows links until it finds one that is empty.
            self.prepare_send(queues, counter)?;
        }
        let Descriptor {
            opcode,
            size,
            fence,
            ..
        } = *descriptor;
        let link = Link {
            address: queues.send.at(counter) >> LINK_SHIFT,
            opcode,
            doorbell: first || self.memfree,
            fence,
            size,
        };
        hand_over(
            &queues.memory,
            queues.send.at(counter.wrapping_sub(1)),
            &link.encode(),
            [0, 1],
        )
    }

    fn ring_sends(&self, hca: &Hca, queues: &Queues, batch: &Batch<Descriptor>) -> Result {
        let (
            Descriptor {
                opcode,
                size,
                fence,
                ..
            },
            qpn,
        ) = (batch.first, queues.qpn);
        if !self.memfree {
            let address = queues.send.at(batch.start) >> LINK_SHIFT;
            return hca.ring(
                SEND_DOORBELL,
                TavorSendDoorbell {
                    address,
                    fence,
                    opcode,
                    qpn,
                    size,
                }
                .encode(),
            );
        }
        let counter = batch.start as u16;
        let total = counter.wrapping_add(batch.count.into());
        queues.send_record.word(
            0,
            &DoorbellRecord {
                counter: total.into(),
                ..Default::default()
            }
            .encode(),
        )?;
        hca.ring(
            SEND_DOORBELL,
            MemfreeSendDoorbell {
                count: batch.count,
                counter,
                fence,
                opcode,
                qpn,
                size,
            }
            .encode(),
        )
    }
}

impl RecvHal for InfiniHost {
    fn receive_header(&self, _shared: bool) -> u32 {
        CONTROL_SIZE
    }

    fn chain_receive(&self, queue: &Receives, index: u32, next: u32) -> Result {
        let (offset, address) = (
            queue.shape.at(index) as usize,
            queue.shape.at(next) >> LINK_SHIFT,
        );
        if self.memfree && !queue.shared {
            let size = (1 + queue.shape.max_sge).try_into()?;
            return queue.memory.write(
                offset,
                &Link {
                    address,
                    size,
                    ..Default::default()
                }
                .encode(),
            );
        }
        // The second word may still be announcing the request that was posted after this one.
        queue.memory.write(
            offset,
            &Link {
                address,
                opcode: RECEIVE,
                ..Default::default()
            }
            .encode()[..4],
        )
    }

    fn publish_receive(&self, queue: &Receives, previous: u32, index: u32, size: u8) -> Result {
        if self.memfree {
            return Ok(());
        }
        let announce = |index, doorbell, size| {
            queue.memory.write(
                queue.shape.at(index) as usize + 4,
                &Link {
                    doorbell,
                    size,
                    ..Default::default()
                }
                .encode()[4..],
            )
        };
        announce(index, !queue.shared, 0)?;
        announce(previous, true, size)
    }

    fn ring_receives(&self, hca: &Hca, queue: &Receives, batch: &Batch<u8>, total: u32) -> Result {
        if self.memfree {
            return queue.count(total);
        }
        let address = queue.shape.at(batch.start) >> LINK_SHIFT;
        hca.ring(
            RECEIVE_DOORBELL,
            TavorReceiveDoorbell {
                address,
                size: batch.first,
                number: queue.number,
                count: batch.count,
            }
            .encode(),
        )
    }
}
