// SPDX-License-Identifier: GPL-2.0

//! Event queues and their entries (EQEs).

use crate::{codes::codes, layout};

/// [`EqContext::state`] and [`CqContext::state`](super::CqContext::state): armed.
pub const ARMED: u8 = 0x9;
/// The same fields: an event has been raised since it was armed.
pub const FIRED: u8 = 0xa;

codes! {
    /// What happened. The number is also the type's bit in [`CreateEq::events`].
    pub struct EventType(u8) {
        /// An armed CQ has an entry: [`ObjectEvent`]. It goes to the CQ's own EQ.
        COMPLETION = 0x00,
        /// A QP moved to its alternate path: [`ObjectEvent`], as for all events of QPs and SRQs.
        PATH_MIGRATED = 0x01,
        /// A QP in RTR got its first packet.
        COMM_ESTABLISHED = 0x02,
        /// A send queue has drained.
        SQ_DRAINED = 0x03,
        /// A CQ failed: [`CqErrorEvent`].
        CQ_ERROR = 0x04,
        /// A QP failed.
        WQ_CATASTROPHIC = 0x05,
        /// A migration request did not match the alternate path.
        PATH_MIGRATION_FAILED = 0x07,
        /// The card failed.
        INTERNAL_ERROR = 0x08,
        /// A port changed: [`PortEvent`], with a [`PortChange`] as the subtype.
        PORT_CHANGE = 0x09,
        /// Commands ended: [`CommandEvent`].
        COMMAND = 0x0a,
        /// Firmware wants pages, or has some to spare: [`PageRequest`].
        PAGE_REQUEST = 0x0b,
        /// A QP got an invalid request.
        WQ_INVALID_REQUEST = 0x10,
        /// A QP got a request that broke access rights.
        WQ_ACCESS_ERROR = 0x11,
        /// An SRQ failed.
        SRQ_CATASTROPHIC = 0x12,
        /// A QP in Error will take no more from its SRQ.
        LAST_WQE_REACHED = 0x13,
        /// An SRQ fell below its limit.
        SRQ_LIMIT = 0x14,
    }
}

impl EventType {
    /// The type's bit in [`CreateEq::events`], or 0 if it has none.
    pub const fn bit(self) -> u64 {
        match 1u64.checked_shl(self.0 as u32) {
            Some(bit) => bit,
            None => 0,
        }
    }
}

codes! {
    /// The subtype of a port change.
    pub struct PortChange(u8) {
        /// It is Down.
        DOWN = 1,
        /// It is Active.
        ACTIVE = 4,
        /// It is in Initialize.
        INITIALIZED = 5,
        /// Its LID changed.
        LID = 6,
        /// Its P_Keys changed.
        PKEY = 7,
        /// Its GIDs changed.
        GUID = 8,
        /// The subnet manager asks clients to register again.
        CLIENT_REREGISTER = 9,
    }
}

codes! {
    /// Which kind of queue an event is about.
    pub struct QueueType(u8) {
        /// A QP. Events of CQs and SRQs have it too.
        QP = 0,
        /// An Ethernet receive queue.
        RQ = 1,
        /// An Ethernet send queue.
        SQ = 2,
    }
}

layout! {
    /// An EQ.
    pub struct EqContext[0x40] {
        /// 0 unless it has failed.
        status: u8 = 0x00[31:28],
        /// [`ARMED`] or [`FIRED`], in a reply. A new EQ raises no interrupt until it is armed.
        state: u8 = 0x00[11:8],
        /// Where the ring starts in its first page, in 64ths of a page.
        page_offset: u8 = 0x08[11:6],
        /// Log2 of the number of entries.
        log_size: u8 = 0x0c[28:24],
        /// The UAR of its doorbells.
        uar: u32 = 0x0c[23:0],
        /// Its MSI-X vector.
        vector: u16 = 0x14[11:0],
        /// Log2 of its pages' size in 4 KiB.
        log_page_size: u8 = 0x18[28:24],
        /// The entries consumed.
        consumer: u32 = 0x28[23:0],
        /// The entries written.
        producer: u32 = 0x2c[23:0],
    }

    /// The payload of CREATE_EQ, which the ring's pages follow, and of QUERY_EQ's reply.
    pub struct CreateEq[0x100] {
        /// The EQ.
        context: EqContext = 0x00,
        /// The events that go to it, each a bit; none for an EQ of completions.
        events: u64 = 0x48[63:0],
    }

    /// An event.
    pub struct Eqe[0x40] {
        /// What happened.
        kind: EventType = 0x00[23:16],
        /// More about it.
        subtype: u8 = 0x00[7:0],
        /// The layout that `kind` names.
        data: [u8; 28] = 0x20,
        /// The parity of the pass over the ring that wrote it. A driver sets it in a new ring.
        owner: bool = 0x3c[0],
    }

    /// The data of a completion, or of an event about a QP, SQ or SRQ.
    pub struct ObjectEvent[28] {
        /// What it is.
        queue: QueueType = 0x14[31:24],
        /// Its number.
        number: u32 = 0x18[23:0],
    }

    /// The data of a CQ's failure.
    pub struct CqErrorEvent[28] {
        /// The CQ.
        cqn: u32 = 0x00[23:0],
        /// [`CQ_OVERRUN`](crate::event::CQ_OVERRUN) or
        /// [`CQ_ACCESS_VIOLATION`](crate::event::CQ_ACCESS_VIOLATION).
        syndrome: u8 = 0x08[7:0],
    }

    /// The data of a port change.
    pub struct PortEvent[28] {
        /// The port, from 1.
        port: u8 = 0x08[31:28],
    }

    /// The data of the end of commands.
    pub struct CommandEvent[28] {
        /// Bit n is set if the command in entry n has ended.
        entries: u32 = 0x00[31:0],
    }

    /// The data of a request about pages. MANAGE_PAGES answers it.
    pub struct PageRequest[28] {
        /// The PCI function; 0 for the one that gets the event.
        function: u16 = 0x00[15:0],
        /// How many. It is signed, and below zero if firmware has pages to spare.
        count: u32 = 0x04[31:0],
    }
}
