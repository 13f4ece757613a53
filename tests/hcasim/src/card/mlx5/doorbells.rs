// SPDX-License-Identifier: GPL-2.0

//! Owns the decoding of writes to the UARs: the doorbells of EQs and CQs, and BlueFlame.
//!
//! Processes can make these writes, so nothing here is a violation.

use super::PAGE;
use crate::card::{
    function::Function,
    transport::{send_queue::SendQueue, Transport},
};
use prm::{
    mlx5::{self, CqDoorbell, EqDoorbell, SendDoorbell, SEGMENT_UNIT, SEND_BLOCK_SIZE},
    regs::{self, CqCommand},
    wqe::SendOpcode,
    Layout,
};
use rustc_hash::FxHashMap;
use std::time::Duration;

/// How long the doorbell of a NOP waits for the rest of its WQE.
///
/// A processor combines the writes of a WQE into one, but QEMU passes on 8 bytes at a time, and
/// the first 8 are a doorbell. `mlx5_core` tests write combining by whether the card runs the NOPs
/// that it writes here or those in the queue. No other WQE is kept waiting.
const COMBINING_TIME: Duration = Duration::from_millis(10);

/// The doorbells and WQEs that the host has written only in part, by where they start.
#[derive(Default)]
pub struct Doorbells {
    partial: FxHashMap<u64, Vec<u8>>,
}

impl Doorbells {
    /// UARs lie `1 << shift` bytes apart, and have their registers in the first 4 KiB.
    pub fn write_uar(
        &mut self,
        function: &mut Function,
        transport: &mut Transport,
        address: u64,
        shift: u32,
        data: &[u8],
    ) {
        const CQ_DOORBELL_END: usize = mlx5::CQ_DOORBELL + CqDoorbell::SIZE;
        let (uar, offset) = ((address >> shift) as u32, (address % (1 << shift)) as usize);
        let taken = match offset {
            mlx5::EQ_ARM_DOORBELL | mlx5::EQ_UPDATE_DOORBELL => ring_eq(
                function,
                transport,
                uar,
                offset == mlx5::EQ_ARM_DOORBELL,
                data,
            ),
            mlx5::CQ_DOORBELL..CQ_DOORBELL_END => {
                let bytes = self.combine(address, offset - mlx5::CQ_DOORBELL, data);
                bytes.map(|bytes| ring_cq(function, transport, uar, bytes))
            }
            mlx5::BLUEFLAME.. if offset < PAGE as usize => {
                let log_size = function.profile.mlx5.hca_cap.log_blueflame_size;
                let half = ((1usize << log_size) / 2).max(SendDoorbell::SIZE);
                let bytes = self.combine(address, (offset - mlx5::BLUEFLAME) % half, data);
                bytes.map(|bytes| write_blueflame(function, transport, uar, bytes, data.len()))
            }
            _ => None,
        };
        function.monitor.stats.doorbells.ignored += u64::from(taken.is_none());
    }

    /// All that has been written to a register, if `data` carries on from it at `into`.
    fn combine(&mut self, address: u64, into: usize, data: &[u8]) -> Option<&[u8]> {
        let bytes = self.partial.entry(address - into as u64).or_default();
        if into == 0 {
            bytes.clear();
        }
        (bytes.len() == into).then(|| {
            bytes.extend(data);
            &bytes[..]
        })
    }
}

fn ring_eq(
    function: &mut Function,
    transport: &mut Transport,
    uar: u32,
    arm: bool,
    data: &[u8],
) -> Option<()> {
    let EqDoorbell { eqn, consumer } = Layout::decode(data);
    let (eqn, events) = (eqn.into(), &mut transport.events);
    (data.len() == EqDoorbell::SIZE && events.uar(eqn) == Some(uar)).then(|| {
        events.set_eq_consumer(function, eqn, consumer);
        if arm {
            events.arm_eq(function, eqn);
        }
    })
}

fn ring_cq(function: &mut Function, transport: &mut Transport, uar: u32, bytes: &[u8]) {
    if bytes.len() < CqDoorbell::SIZE {
        return;
    }
    let CqDoorbell { arm, cqn } = Layout::decode(bytes);
    let command = if arm.solicited {
        CqCommand::ARM_SOLICITED
    } else {
        CqCommand::ARM
    };
    let doorbell = regs::CqDoorbell {
        sequence: arm.sequence,
        command: command.0,
        cqn,
        param: arm.consumer,
    };
    transport
        .cqs
        .ring_cq(function, &mut transport.events, uar, doorbell);
}

/// Acts on a register whose last `new` of `bytes` have just been written.
fn write_blueflame(
    function: &mut Function,
    transport: &mut Transport,
    uar: u32,
    bytes: &[u8],
    new: usize,
) {
    let reaches = |len: usize| (bytes.len() - new + 1..=bytes.len()).contains(&len);
    let SendDoorbell {
        opcode, qpn, size, ..
    } = Layout::decode(bytes);
    let whole = (usize::from(size) * SEGMENT_UNIT).next_multiple_of(SEND_BLOCK_SIZE);
    let blueflame = function.profile.mlx5.hca_cap.blueflame;
    if reaches(SendDoorbell::SIZE) {
        function.monitor.stats.doorbells.send += 1;
        let waits = blueflame && opcode == SendOpcode::NOP;
        let taken = transport.with_qp(function, qpn, |transport, function, qp| {
            (qp.attributes.uar == uar).then(|| {
                qp.sends.iter_mut().for_each(SendQueue::ring);
                match waits {
                    true => transport.wake_at(&function.tables, qp, function.now + COMBINING_TIME),
                    false => transport.wake(qp),
                }
            })
        });
        function.monitor.stats.doorbells.ignored += u64::from(taken.flatten().is_none());
    }
    if blueflame && reaches(whole) {
        function.monitor.stats.doorbells.blueflame += 1;
        transport.ring_qp(function, uar, qpn, |qp| {
            qp.sends
                .iter_mut()
                .for_each(|queue| queue.push(&bytes[..whole]))
        });
    }
}
