// SPDX-License-Identifier: GPL-2.0

//! Owns the EQs: their doorbells, the writing of EQEs, and when to interrupt.

use crate::{
    card::function::{placement::EntryFormat, protection::Buffer, tables::Tables, Function},
    memory::Denied,
    profile::Chip,
    stats::Rule,
};
use prm::{
    event::{Eqe, EventType, ObjectEvent},
    regs::{TavorEqCommand, TavorEqDoorbell, INFINIHOST_MSIX_BASE},
    Layout,
};
use std::collections::{BTreeMap, VecDeque};

/// Indexes have 24 bits.
pub const INDEX_MASK: u32 = 0xff_ffff;
/// The consumer index comes by a posted write and so lags, and events wait for it, up to this many.
const MAX_BACKLOG: usize = 1 << 16;

/// The `inta_pin` of a board on which INTx goes nowhere.
const NOT_WIRED: u8 = 0xff;

/// A ring of entries that the card writes: an EQ's or a CQ's.
#[derive(Clone)]
pub struct Ring {
    pub buffer: Buffer,
    pub log_size: u8,
    pub format: EntryFormat,
}

impl Ring {
    pub fn size(&self) -> u32 {
        1 << self.log_size
    }

    fn offset(&self, index: u32) -> u64 {
        u64::from(index & (self.size() - 1)) * self.format.stride + self.format.offset
    }

    /// The owner bit of the entry at `index` once it is software's.
    pub fn owner(&self, tables: &Tables, index: u32) -> bool {
        tables.chip == Chip::Connectx && index & self.size() != 0
    }

    pub fn write(&self, tables: &Tables, index: u32, entry: &[u8]) -> Result<(), Denied> {
        tables.write_queue(&self.buffer, self.offset(index), entry)
    }

    /// Whether an InfiniHost driver has given the entry at `index` back.
    pub fn is_returned(&self, tables: &Tables, index: u32) -> bool {
        let mut entry = [0; Eqe::SIZE];
        tables
            .read_queue(&self.buffer, self.offset(index), &mut entry)
            .is_ok()
            && Eqe::decode(&entry).owner
    }

    /// Marks every entry from `start` on as not yet written, as ConnectX firmware does.
    pub fn prepare(&self, tables: &Tables, start: u32) -> Result<(), Denied> {
        (0..self.size())
            .map(|i| start.wrapping_add(i))
            .try_for_each(|index| {
                self.write(
                    tables,
                    index,
                    &Eqe {
                        owner: !self.owner(tables, index),
                        ..Default::default()
                    }
                    .encode(),
                )
            })
    }
}

/// Where an EQ's EQEs lie, and how they are laid out. The firmware that makes the EQ chooses.
pub trait EqRing: Send {
    /// How many EQEs it has room for.
    fn size(&self) -> u32;

    /// Writes the EQE at `index`, and gives it to software.
    fn write_eqe(&self, tables: &Tables, index: u32, event: Eqe) -> Result<(), Denied>;
}

impl EqRing for Ring {
    fn size(&self) -> u32 {
        Ring::size(self)
    }

    fn write_eqe(&self, tables: &Tables, index: u32, event: Eqe) -> Result<(), Denied> {
        let owner = self.owner(tables, index);
        self.write(tables, index, &Eqe { owner, ..event }.encode())
    }
}

pub struct Eq {
    pub context: Vec<u8>,
    ring: Box<dyn EqRing>,
    uar: u32,
    /// As the context has it.
    intr: u16,
    pub armed: bool,
    always_armed: bool,
    producer: u32,
    consumer: u32,
    backlog: VecDeque<Eqe>,
}

impl Eq {
    /// An empty queue that is not armed.
    pub fn new(ring: impl EqRing + 'static, uar: u32, intr: u16) -> Self {
        Self {
            context: Vec::new(),
            ring: Box::new(ring),
            uar,
            intr,
            armed: false,
            always_armed: false,
            producer: 0,
            consumer: 0,
            backlog: VecDeque::new(),
        }
    }

    /// The consumer index and the producer index, as a context reports them.
    pub fn indexes(&self) -> (u32, u32) {
        (self.consumer & INDEX_MASK, self.producer & INDEX_MASK)
    }

    fn is_full(&self) -> bool {
        self.unread() >= self.ring.size() - 1
    }

    fn unread(&self) -> u32 {
        self.producer.wrapping_sub(self.consumer) & INDEX_MASK
    }
}

#[derive(Default)]
pub struct Events {
    queues: BTreeMap<u32, Eq>,
    /// The EQ of each type of event but completions.
    routes: BTreeMap<EventType, u32>,
    /// Tavor's cause register.
    pub cause: u32,
    /// INTx is wanted.
    asserted: bool,
    /// The line is raised though INTx Disable is set.
    despite_disable: bool,
    /// The token of the last command to end by event.
    pub last_token: u16,
}

impl Events {
    pub fn count(&self) -> usize {
        self.queues.len()
    }

    pub fn has(&self, eqn: u32) -> bool {
        self.queues.contains_key(&eqn)
    }

    pub fn get(&self, eqn: u32) -> Option<&Eq> {
        self.queues.get(&eqn)
    }

    pub fn uar(&self, eqn: u32) -> Option<u32> {
        self.queues.get(&eqn).map(|eq| eq.uar)
    }

    pub fn add(&mut self, eqn: u32, eq: Eq) {
        self.queues.insert(eqn, eq);
    }

    /// Sends the types of event whose bits are set in `kinds` to an EQ, or to none.
    pub fn route(&mut self, kinds: u64, eqn: Option<u32>) {
        for kind in (0..64).filter(|bit| (kinds >> bit) & 1 != 0).map(EventType) {
            match eqn {
                Some(eqn) => self.routes.insert(kind, eqn),
                None => self.routes.remove(&kind),
            };
        }
    }

    /// The EQ that takes events of this type, if it is at most half full.
    pub fn roomy(&self, kind: EventType) -> Option<u32> {
        let eqn = *self.routes.get(&kind)?;
        let eq = self.queues.get(&eqn)?;
        (eq.unread() <= eq.ring.size() / 2).then_some(eqn)
    }

    /// Whether some EQ takes events of this type.
    pub fn takes(&self, kind: EventType) -> bool {
        self.routes.contains_key(&kind)
    }

    pub fn remove_eq(&mut self, function: &mut Function, eqn: u32) {
        self.queues.remove(&eqn);
        self.routes.retain(|_, route| *route != eqn);
        self.cause &= !1u32.checked_shl(eqn).unwrap_or(0);
        self.asserted &= !self.queues.is_empty();
        self.update_line(function);
    }

    /// Sends an event to the EQ that was chosen for its type, if any.
    pub fn raise(&mut self, function: &mut Function, kind: EventType, subtype: u8, data: [u8; 24]) {
        if let Some(&eqn) = self.routes.get(&kind) {
            self.raise_on(
                function,
                eqn,
                Eqe {
                    kind,
                    subtype,
                    data,
                    owner: false,
                },
            );
        }
    }

    /// Sends an event about a QP or an SRQ.
    pub fn raise_for(&mut self, function: &mut Function, kind: EventType, number: u32) {
        self.raise(
            function,
            kind,
            0,
            ObjectEvent {
                number,
                syndrome: 0,
            }
            .encode(),
        );
    }

    pub fn raise_on(&mut self, function: &mut Function, eqn: u32, event: Eqe) {
        let Some(eq) = self.queues.get_mut(&eqn) else {
            return;
        };
        if eq.backlog.len() >= MAX_BACKLOG {
            return function
                .monitor
                .violation(Rule::EqOverflow, None, format!("EQ {eqn} is full"));
        }
        function.monitor.stats.events_held += u64::from(eq.is_full());
        eq.backlog.push_back(event);
        self.service_eq(function, eqn);
    }

    /// Writes the EQEs that there is room for, and interrupts if that is due.
    fn service_eq(&mut self, function: &mut Function, eqn: u32) {
        let Some(eq) = self.queues.get_mut(&eqn) else {
            return;
        };
        while !eq.is_full() {
            let Some(event) = eq.backlog.pop_front() else {
                break;
            };
            if eq
                .ring
                .write_eqe(&function.tables, eq.producer, event)
                .is_err()
            {
                return function.monitor.violation(
                    Rule::StrayDma,
                    None,
                    format!("the ring of EQ {eqn} has gone"),
                );
            }
            eq.producer = eq.producer.wrapping_add(1);
            eq.armed |= eq.always_armed;
        }
        if eq.armed && eq.unread() > 0 {
            eq.armed = false;
            let intr = eq.intr;
            self.interrupt(function, eqn, intr);
        }
    }

    /// Interrupts as a card does whose driver has taken an event before the interrupt for it.
    pub fn interrupt_spuriously(&mut self, function: &mut Function) {
        let queues = self.queues.iter_mut();
        let armed = Vec::from_iter(
            queues.filter_map(|(&eqn, eq)| std::mem::take(&mut eq.armed).then_some((eqn, eq.intr))),
        );
        for (eqn, intr) in armed {
            self.interrupt(function, eqn, intr);
        }
    }

    fn interrupt(&mut self, function: &mut Function, eqn: u32, intr: u16) {
        let vector = match function.profile.chip {
            Chip::Connectx => function.config.msix_enabled().then_some(intr),
            _ => intr.checked_sub(INFINIHOST_MSIX_BASE.into()),
        };
        match vector {
            Some(_) if function.faults.drop_msix || !function.config.msix_enabled() => return,
            None if function.faults.drop_intx => return,
            Some(vector) => {
                function.monitor.stats.interrupts_by_kind.msix += 1;
                function.interrupts.send(vector.into());
            }
            None => {
                function.monitor.stats.interrupts_by_kind.intx += 1;
                self.cause |= 1u32.checked_shl(eqn).unwrap_or(0);
                self.asserted = true;
                self.update_line(function);
            }
        }
        function.monitor.stats.interrupts += 1;
    }

    pub fn update_line(&mut self, function: &mut Function) {
        let disabled = function.config.intx_disabled();
        let raised = self.asserted
            && function.profile.adapter.inta_pin != NOT_WIRED
            && !function.config.msix_enabled()
            && (!disabled || function.profile.pci.ignores_intx_disable);
        // QEMU obeys the bit itself, so a guest never sees the storm that a machine would.
        let before = std::mem::replace(&mut self.despite_disable, raised && disabled);
        function.monitor.stats.intx_while_disabled += u64::from(raised && disabled && !before);
        function.interrupts.set_line(raised);
    }

    pub fn clear_interrupt(&mut self, function: &mut Function, pins: u64) {
        if (pins >> (function.profile.adapter.inta_pin & 63)) & 1 != 0 {
            self.asserted = false;
            self.update_line(function);
        }
    }

    pub fn arm_eq(&mut self, function: &mut Function, eqn: u32) {
        if let Some(eq) = self.queues.get_mut(&eqn) {
            eq.armed = true;
            self.service_eq(function, eqn);
        }
    }

    /// Only the bits of `index` that choose an entry count, since Tavor drivers give no more.
    pub fn set_eq_consumer(&mut self, function: &mut Function, eqn: u32, index: u32) {
        if let Some(eq) = self.queues.get_mut(&eqn) {
            eq.consumer = eq
                .producer
                .wrapping_sub(eq.producer.wrapping_sub(index) & (eq.ring.size() - 1));
            self.service_eq(function, eqn);
        }
    }

    /// Takes a Tavor's EQ doorbell, and gives the CQ whose event it acknowledges, if any.
    pub fn ring_tavor_eq(
        &mut self,
        function: &mut Function,
        uar: u32,
        doorbell: TavorEqDoorbell,
    ) -> Option<u32> {
        let eqn = doorbell.eqn.into();
        let Some(eq) = self.queues.get_mut(&eqn).filter(|eq| eq.uar == uar) else {
            function.monitor.stats.doorbells.ignored += 1;
            return None;
        };
        match doorbell.command {
            TavorEqCommand::INCREMENT_CI => {
                let next = eq.consumer.wrapping_add(1);
                self.set_eq_consumer(function, eqn, next);
            }
            TavorEqCommand::SET_CI => self.set_eq_consumer(function, eqn, doorbell.param),
            TavorEqCommand::ARM | TavorEqCommand::ALWAYS_ARM => {
                eq.always_armed = doorbell.command == TavorEqCommand::ALWAYS_ARM;
                self.arm_eq(function, eqn);
            }
            TavorEqCommand::DISARM_CQ => return Some(doorbell.param),
            _ => function.monitor.stats.doorbells.ignored += 1,
        }
        None
    }
}
