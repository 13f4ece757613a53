// SPDX-License-Identifier: GPL-2.0

//! Owns the commands that make, query and destroy an EQ, and the form that an event takes in one.

use super::{
    call::{named, payload, reply_payload, Call},
    firmware::Parts,
    objects::{numbers, require_unused},
};
use crate::{
    card::{
        function::{protection::Buffer, tables::Tables, Function},
        outcome::{not_owned, require, Outcome},
        transport::eq::{Eq, EqRing, Events},
    },
    memory::Denied,
};
use prm::{
    event,
    mlx5::{CreateEq, Eqe, EventType, ObjectEvent, QueueType, ARMED, FIRED},
    Layout,
};

/// The doorbell has 8 bits for an EQ's number.
const EQN_BITS: u8 = 8;
/// The events whose data is an [`ObjectEvent`].
const OBJECT_EVENTS: [EventType; 11] = [
    EventType::COMPLETION,
    EventType::PATH_MIGRATED,
    EventType::COMM_ESTABLISHED,
    EventType::SQ_DRAINED,
    EventType::WQ_CATASTROPHIC,
    EventType::PATH_MIGRATION_FAILED,
    EventType::WQ_INVALID_REQUEST,
    EventType::WQ_ACCESS_ERROR,
    EventType::SRQ_CATASTROPHIC,
    EventType::LAST_WQE_REACHED,
    EventType::SRQ_LIMIT,
];

struct Ring {
    buffer: Buffer,
    size: u32,
}

impl EqRing for Ring {
    fn size(&self) -> u32 {
        self.size
    }

    /// The transport's events have the older families' form. The types have the same numbers here,
    /// and the data differs only where it names a queue.
    fn write_eqe(&self, tables: &Tables, index: u32, event: event::Eqe) -> Result<(), Denied> {
        let mut eqe = Eqe {
            kind: EventType(event.kind.0),
            owner: index & self.size != 0,
            ..Default::default()
        };
        if OBJECT_EVENTS.contains(&eqe.kind) {
            let number = event::ObjectEvent::decode(&event.data).number;
            eqe.data = ObjectEvent {
                queue: QueueType(event.subtype),
                number,
            }
            .encode();
        } else {
            eqe.subtype = event.subtype;
            eqe.data[..event.data.len()].copy_from_slice(&event.data);
        }
        let offset = u64::from(index % self.size) * Eqe::SIZE as u64;
        tables.write_queue(&self.buffer, offset, &eqe.encode())
    }
}

/// Whether some EQ takes events of this type.
pub fn takes(events: &Events, kind: EventType) -> bool {
    events.takes(event::EventType(kind.0))
}

/// Sends an event that only firmware raises.
pub fn raise(function: &mut Function, events: &mut Events, kind: EventType, data: impl Layout) {
    let mut bytes = [0; event::ObjectEvent::SIZE];
    data.encode_into(&mut bytes);
    events.raise(function, event::EventType(kind.0), 0, bytes);
}

pub fn create(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let given: CreateEq = payload(function, call)?;
    let (context, caps, events) = (given.context, call.caps, &mut transport.events);
    let (log_size, vector) = (context.log_size, context.vector);
    require!(
        (1..=caps.log_max_eq_size.min(event::LOG_MAX_EQ_SIZE)).contains(&log_size)
            && vector < function.profile.pci.msix_vectors,
        Parameter,
        BAD_PARAM,
        "an EQ of 2^{log_size} entries on vector {vector}"
    );
    objects.uars.require("UAR", context.uar)?;
    let bytes = (Eqe::SIZE as u64) << log_size;
    let ring = Ring {
        buffer: call.buffer(context.log_page_size, context.page_offset, bytes)?,
        size: 1 << log_size,
    };
    let numbers = match caps.max_eqs {
        0 => numbers(0, caps.log_max_eqs.min(EQN_BITS)),
        most => 0..u32::from(most).min(1 << EQN_BITS),
    };
    let eqn = objects
        .next_eq
        .grant(&function.monitor, call, numbers, |eqn| events.has(eqn))?;
    let mut eq = Eq::new(ring, context.uar, vector);
    eq.context = given.encode().into();
    events.add(eqn, eq);
    events.route(given.events, Some(eqn));
    Ok(())
}

pub fn query(
    Parts {
        function,
        transport,
        ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let eqn = named(function, call)?;
    let eq = transport
        .events
        .get(eqn)
        .ok_or_else(|| not_owned("EQ", eqn))?;
    let mut reply = CreateEq::decode(&eq.context);
    (reply.context.consumer, reply.context.producer) = eq.indexes();
    reply.context.state = if eq.armed { ARMED } else { FIRED };
    reply_payload(&function.monitor, call, reply)
}

pub fn destroy(
    Parts {
        function,
        transport,
        ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let eqn = named(function, call)?;
    if !transport.events.has(eqn) {
        return Err(not_owned("EQ", eqn));
    }
    require_unused(
        "EQ",
        eqn,
        transport.cqs.queues.values().any(|cq| cq.eqn == eqn),
    )?;
    transport.events.remove_eq(function, eqn);
    Ok(())
}
