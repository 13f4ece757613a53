// SPDX-License-Identifier: GPL-2.0

//! Owns the faults that give a driver false data: corrupt replies, and random EQEs and CQEs.

use super::{function::Function, transport::Transport};
use crate::profile::Family;
use prm::{
    cmd::Hcr,
    event::{CommandEvent, Eqe, EventType, ObjectEvent},
    mlx5, Layout,
};

/// The part of a mailbox in which every query has its fields.
const REPLY_SIZE: usize = 0x100;
/// The EQEs, and the CQEs, that one step invents.
const BURST: u32 = 16;

/// Changes a few bytes. Those that are not zero belong to a field, so they are likelier.
pub fn corrupt(function: &mut Function, reply: &mut [u8]) {
    function.monitor.misled = true;
    let used = Vec::from_iter((0..reply.len()).filter(|&at| reply[at] != 0));
    for _ in 0..function.random.u8(1..=4) {
        let anywhere = function.random.usize(..reply.len());
        let at = function
            .random
            .choice(&used)
            .filter(|_| function.random.u8(..4) != 0);
        let values = [0, 0xff, function.random.u8(..), function.random.u8(..)];
        reply[*at.unwrap_or(&anywhere)] = values[function.random.usize(..values.len())];
    }
}

/// Corrupts the output mailbox of `command`, or else its `immediate` output.
pub fn corrupt_hcr(function: &mut Function, command: &Hcr, immediate: &mut u64) {
    let mut reply = [0; REPLY_SIZE];
    if command.out_param == 0 {
        let mut bytes = immediate.to_be_bytes();
        corrupt(function, &mut bytes);
        *immediate = u64::from_be_bytes(bytes);
    } else if function
        .tables
        .memory
        .read(command.out_param, &mut reply)
        .is_ok()
    {
        corrupt(function, &mut reply);
        let _ = function.tables.memory.write(command.out_param, &reply);
    }
}

/// The number of a live object, of a neighbour, or of none.
fn some_number(function: &mut Function, transport: &Transport) -> u32 {
    let live = transport
        .cqs
        .queues
        .keys()
        .chain(transport.srqs.queues.keys())
        .chain(transport.qps.keys());
    let live = function
        .random
        .choice(Vec::from_iter(live.copied()))
        .unwrap_or(0);
    let numbers = [
        live,
        live,
        live + function.random.u32(..4),
        function.random.u32(..1 << 24),
    ];
    numbers[function.random.usize(..numbers.len())]
}

fn random_event(function: &mut Function, transport: &Transport) -> Eqe {
    let mut bytes = [0; Eqe::SIZE];
    function.random.fill(&mut bytes);
    let mut event = Eqe::decode(&bytes);
    if function.random.u8(..4) != 0 {
        event.kind = EventType::ALL[function.random.usize(..EventType::ALL.len())];
    }
    let is_mlx5 = function.profile.family == Family::Mlx5;
    // A driver cannot know that firmware wants no such thing.
    function.monitor.misled |= is_mlx5 && event.kind.0 == mlx5::EventType::PAGE_REQUEST.0;
    // No driver could tell a forged end of a command in flight from a true one.
    if event.kind == EventType::COMMAND && is_mlx5 {
        mlx5::CommandEvent { entries: 0 }.encode_into(&mut event.data);
    } else if event.kind == EventType::COMMAND {
        let token = transport.events.last_token;
        CommandEvent {
            token,
            ..Layout::decode(&event.data)
        }
        .encode_into(&mut event.data);
    } else {
        let number = some_number(function, transport);
        ObjectEvent {
            number,
            ..Layout::decode(&event.data)
        }
        .encode_into(&mut event.data);
    }
    event
}

fn random_completion(function: &mut Function, transport: &Transport) -> Vec<u8> {
    let is_mlx5 = function.profile.family == Family::Mlx5;
    let mut entry = vec![0; if is_mlx5 { mlx5::Cqe::SIZE } else { 32 }];
    function.random.fill(&mut entry);
    let qpn = some_number(function, transport);
    if is_mlx5 {
        let mut cqe = mlx5::Cqe::decode(&entry);
        cqe.tail.qpn = qpn;
        cqe.encode_into(&mut entry);
    } else {
        // The older families' CQEs start with the QP's number.
        entry[..4].copy_from_slice(&qpn.to_be_bytes());
    }
    entry
}

/// Whether there is nonsense to make, and a queue that can take it.
pub fn is_noisy(function: &Function, transport: &Transport) -> bool {
    (function.faults.random_events > 0 && transport.events.roomy(EventType::COMMAND).is_some())
        || (function.faults.random_completions > 0 && !transport.cqs.queues.is_empty())
}

pub fn make_noise(function: &mut Function, transport: &mut Transport) {
    if let Some(eqn) = transport.events.roomy(EventType::COMMAND) {
        for _ in 0..function.faults.random_events.min(BURST) {
            function.faults.random_events -= 1;
            let event = random_event(function, transport);
            transport.events.raise_on(function, eqn, event);
        }
    }
    for _ in 0..function.faults.random_completions.min(BURST) {
        let Some(&cqn) = function
            .random
            .choice(Vec::from_iter(transport.cqs.queues.keys()))
        else {
            return;
        };
        function.faults.random_completions -= 1;
        function.monitor.misled = true;
        let mut entry = random_completion(function, transport);
        let _ = transport.cqs.append_cqe(
            function,
            &mut transport.events,
            &mut transport.errors,
            cqn,
            &mut entry,
            true,
        );
    }
}
