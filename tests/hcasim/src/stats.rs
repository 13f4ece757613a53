// SPDX-License-Identifier: GPL-2.0

//! What the model counts, and the rules that it holds drivers to.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The most violations that a card keeps and logs.
pub const MAX_VIOLATIONS: usize = 200;

/// A way in which a driver can misuse a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    /// The command register, or an entry of the command queue, was written while the card had it.
    GoBit,
    /// The toggle bit did not alternate.
    Toggle,
    /// A register was accessed with the wrong width, or there is none at that offset.
    Register,
    /// A command came during the second after a reset, or while firmware was initialising.
    AfterReset,
    /// A command came before the BARs and the command register were restored.
    PciDisabled,
    /// More commands were in flight than firmware allows, or two had one token or entry.
    CommandSlots,
    /// An entry or one of its blocks had a wrong signature, token, number, address or length.
    Delivery,
    /// The firmware has no such command.
    UnknownCommand,
    /// A command came at the wrong stage of bring-up or teardown.
    Order,
    /// A command named an object in the wrong state.
    ObjectState,
    /// A parameter is outside what firmware reported.
    Parameter,
    /// A reserved bit was set.
    ReservedField,
    /// One of the kernel's WQEs was malformed, or its queue lacked stamps or headroom.
    Wqe,
    /// A context lies in memory that the card does not have.
    UnmappedIcm,
    /// Memory was taken back while a live context lay in it.
    IcmInUse,
    /// The card was sent to a bus address with no memory behind it.
    StrayDma,
    /// An object or mapping was left when the card was closed.
    Leak,
    /// An event queue was never drained.
    EqOverflow,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Violation {
    pub rule: Rule,
    /// The command's name; empty if no command was the cause.
    pub opcode: String,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Posted {
    pub hcr: u64,
    pub doorbell: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Completed {
    pub polled: u64,
    pub event: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct InterruptsByKind {
    pub msix: u64,
    pub intx: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Doorbells {
    pub send: u64,
    pub blueflame: u64,
    pub receive: u64,
    pub cq: u64,
    /// Those for an absent queue, or from a UAR that is not the queue's.
    pub ignored: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Packets {
    pub sent: u64,
    pub received: u64,
    pub retries: u64,
    pub rnr_naks: u64,
    /// Frames that found their ring without a receive WQE.
    pub no_buffer: u64,
    /// RoCE packets whose ICRC was wrong.
    pub icrc_errors: u64,
}

/// The pages that mlx5 firmware has moved between INIT_HCA and TEARDOWN_HCA.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RuntimePages {
    /// Those that its events have asked for.
    pub asked: u64,
    pub given: u64,
    /// Those that its events have said it can spare.
    pub offered: u64,
    pub returned: u64,
}

/// The objects that the card owns now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Objects {
    pub eq: usize,
    pub cq: usize,
    pub qp: usize,
    pub srq: usize,
    pub mpt: usize,
    pub mcg: usize,
    /// Only mlx5 firmware gives out PDs, and those that follow.
    pub pd: usize,
    pub uar: usize,
    pub counter_set: usize,
    pub xrcd: usize,
    pub transport_domain: usize,
    pub tis: usize,
}

/// One card's counts since the model started. A reset does not clear them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stats {
    pub name: String,
    pub commands: BTreeMap<String, u64>,
    pub posted: Posted,
    pub completed: Completed,
    pub max_in_flight: usize,
    /// Commands that ended before one that was posted earlier.
    pub out_of_order: u64,
    pub faults_injected: u64,
    /// Random events and completions that are still to come.
    pub noise_left: u64,
    pub resets: u64,
    /// Reads and writes of any BAR while the chip was in reset, and would have decoded nothing.
    pub reset_accesses: u64,
    pub mmio_reads: u64,
    pub mmio_writes: u64,
    pub doorbells: Doorbells,
    /// Events that found their EQ full. A card might have lost them.
    pub events_held: u64,
    pub interrupts: u64,
    pub interrupts_by_kind: InterruptsByKind,
    /// Times that INTx came to be raised with INTx Disable set, on a chip that ignores that bit.
    pub intx_while_disabled: u64,
    pub packets: Packets,
    pub mapped_bytes: u64,
    pub runtime_pages: RuntimePages,
    pub objects: Objects,
    pub violations: Vec<Violation>,
}
