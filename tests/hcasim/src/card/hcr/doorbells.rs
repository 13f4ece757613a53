// SPDX-License-Identifier: GPL-2.0

//! Owns the decoding of writes to the UARs of InfiniHost and ConnectX: doorbells and BlueFlame.

use super::Firmware;
use crate::{
    card::{
        commands::Commands,
        function::Function,
        transport::{send_queue::SendQueue, Transport},
    },
    profile::{limit, Chip},
};
use prm::{
    cmd::{Hcr, DOORBELL_WORDS},
    connectx::ControlSegment,
    regs::{
        self, ConnectxEqDoorbell, ConnectxSendDoorbell, CqDoorbell, TavorEqDoorbell,
        TavorReceiveDoorbell, TavorSendDoorbell,
    },
    Layout,
};
/// The doorbells that the host has written only in part.
#[derive(Default)]
pub struct Doorbells {
    /// The words of a command doorbell so far.
    command: Vec<u8>,
    /// The first half of a 64-bit doorbell, and where it was written.
    half: Option<(u64, Vec<u8>)>,
}

impl Doorbells {
    /// A write to BAR 2. Processes can make these, so nothing here is a violation.
    pub fn write_uar(
        &mut self,
        function: &mut Function,
        transport: &mut Transport,
        commands: &mut Commands,
        hcr: &mut Firmware,
        address: u64,
        data: &[u8],
    ) {
        if self.write_command_doorbell(function, commands, hcr, address, data) {
            return;
        }
        let chip = function.profile.chip;
        let shift = function.tables.placement.uar_shift;
        let uar_area = 1u64 << (20 + limit!(function.profile, log_uar_area_mib)).min(63);
        if let Some(address) = address.checked_sub(uar_area) {
            return write_blueflame(
                function,
                transport,
                (address >> shift) as u32,
                address & ((1 << shift) - 1),
                data,
            );
        }
        let (uar, offset) = (
            (address >> shift) as u32,
            (address & ((1 << shift) - 1)) as usize,
        );

        if chip == Chip::Connectx && data.len() == 4 {
            let eqs = regs::CONNECTX_EQS_PER_UAR;
            let slot = (0..eqs).find(|slot| {
                offset == regs::CONNECTX_EQ_DOORBELL + slot * regs::CONNECTX_EQ_DOORBELL_STRIDE
            });
            if let Some(slot) = slot {
                let (eqn, doorbell) = (
                    uar.wrapping_mul(eqs as u32) + slot as u32,
                    ConnectxEqDoorbell::decode(data),
                );
                transport
                    .events
                    .set_eq_consumer(function, eqn, doorbell.consumer_index);
                if doorbell.arm {
                    transport.events.arm_eq(function, eqn);
                }
                return;
            }
            if offset == regs::CONNECTX_SEND_DOORBELL {
                function.monitor.stats.doorbells.send += 1;
                return ring_connectx_send(
                    function,
                    transport,
                    uar,
                    ConnectxSendDoorbell::decode(data).qpn,
                );
            }
        }

        // The rest have 64 bits, which a 32-bit host writes in halves.
        let half = &mut self.half;
        let (offset, words) = match (data.len(), offset % 8) {
            (8, 0) => (offset, data.to_vec()),
            (4, 0) => return *half = Some((address, data.to_vec())),
            (4, 4) => match half.take().filter(|(at, _)| at + 4 == address) {
                Some((_, first)) => (offset - 4, [&first, data].concat()),
                None => return function.monitor.stats.doorbells.ignored += 1,
            },
            _ => return function.monitor.stats.doorbells.ignored += 1,
        };
        match (chip, offset) {
            (_, regs::CQ_DOORBELL) => transport.cqs.ring_cq(
                function,
                &mut transport.events,
                uar,
                CqDoorbell::decode(&words),
            ),
            (Chip::Tavor | Chip::Memfree, regs::SEND_DOORBELL) => {
                ring_infinihost_send(function, transport, uar, &words)
            }
            (Chip::Tavor, regs::RECEIVE_DOORBELL) => {
                ring_receive(function, transport, uar, Layout::decode(&words))
            }
            (Chip::Tavor, regs::TAVOR_EQ_DOORBELL) => {
                if let Some(cqn) =
                    transport
                        .events
                        .ring_tavor_eq(function, uar, TavorEqDoorbell::decode(&words))
                {
                    transport
                        .cqs
                        .acknowledge_cq_event(function, &mut transport.events, cqn);
                }
            }
            _ => function.monitor.stats.doorbells.ignored += 1,
        }
    }

    /// Takes a write that is part of a command doorbell. The words may all share one offset.
    fn write_command_doorbell(
        &mut self,
        function: &mut Function,
        commands: &mut Commands,
        hcr: &mut Firmware,
        address: u64,
        data: &[u8],
    ) -> bool {
        let fw = &function.profile.infinihost_fw;
        let words = &mut self.command;
        let next = 2 * (words.len() / 4);
        let offset = u16::from_be_bytes([fw.doorbell_offsets[next], fw.doorbell_offsets[next + 1]]);
        if !fw.command_doorbells
            || data.len() != 4
            || address != fw.doorbell_base.wrapping_add(offset.into())
        {
            return false;
        }
        words.extend(data);
        if words.len() == 4 * DOORBELL_WORDS {
            let command = Hcr::decode(&std::mem::take(words));
            hcr.post_by_doorbell(function, commands, command);
        }
        true
    }
}

fn ring_connectx_send(function: &mut Function, transport: &mut Transport, uar: u32, qpn: u32) {
    transport.ring_qp(function, uar, qpn, |qp| {
        qp.sends.iter_mut().for_each(SendQueue::ring)
    });
}

fn ring_infinihost_send(
    function: &mut Function,
    transport: &mut Transport,
    uar: u32,
    words: &[u8],
) {
    function.monitor.stats.doorbells.send += 1;
    let (chip, qpn) = (function.profile.chip, TavorSendDoorbell::decode(words).qpn);
    transport.ring_qp(function, uar, qpn, |qp| {
        if let Some(queue) = &mut qp.sends {
            queue.ring_chain(chip, words);
        }
    });
}

/// Tavor's receive doorbell. One with no size is for an SRQ.
fn ring_receive(
    function: &mut Function,
    transport: &mut Transport,
    uar: u32,
    doorbell: TavorReceiveDoorbell,
) {
    function.monitor.stats.doorbells.receive += 1;
    if doorbell.size == 0 {
        return transport
            .srqs
            .ring_srq(&mut function.monitor, uar, doorbell);
    }
    transport.ring_qp(function, uar, doorbell.number, |qp| {
        qp.receives
            .iter_mut()
            .for_each(|queue| queue.ring_chain(doorbell))
    });
}

/// A WQE written to a BlueFlame register is in its queue too, so the write that names the
/// QP serves as a doorbell.
fn write_blueflame(
    function: &mut Function,
    transport: &mut Transport,
    uar: u32,
    offset: u64,
    data: &[u8],
) {
    let caps = &function.profile.dev_cap;
    let into = (offset % (1u64 << caps.log_blueflame_size).div_ceil(2)) as usize;
    if caps.blueflame && into <= 4 && into + data.len() >= 8 {
        let start = [&[0; 4][..into], data].concat();
        function.monitor.stats.doorbells.blueflame += 1;
        ring_connectx_send(
            function,
            transport,
            uar,
            ControlSegment::decode(&start).blueflame_qpn,
        );
    }
}
