// SPDX-License-Identifier: GPL-2.0

//! Event queues and interrupts.
//!
//! The first queue takes asynchronous events, and on ConnectX command completions too. InfiniHost has
//! its last queue for those. Each of the others serves one completion vector. With MSI-X each queue
//! has its own interrupt, and with INTx they share one.

use crate::{
    cmd::{
        commands::{Hw2SwEq, MapEq, Nop, UnmapEq},
        Cause, EventMode, Loan,
    },
    hca::Hca,
    icm::Number,
    params,
    queue::Mapping,
    ring::Ring,
    verbs::port::Port,
};
use kernel::{
    irq::{self, IrqReturn},
    prelude::*,
    str::CString,
    sync::{
        atomic::{Atomic, Relaxed},
        rcu::synchronize_rcu,
        Arc,
    },
    time::Delta,
};
use kext::irq::Vectors;
use prm::{
    cmd::cap,
    event::{self, CommandEvent, Eqe, EventType, ObjectEvent},
    profile::SPARE_EQES,
    Layout,
};
use rdma::event::{PortEvent, QpEvent, SrqEvent};

/// Room for the completion of every command slot, and for bursts of asynchronous events.
const CONTROL_ENTRIES: u32 = 2048;
/// How long the first interrupt may take.
const TEST_TIMEOUT: Delta = Delta::from_secs(2);

const QP_EVENTS: [(EventType, QpEvent); 8] = [
    (EventType::PATH_MIGRATED, QpEvent::Migrated),
    (EventType::PATH_MIGRATION_FAILED, QpEvent::MigrationFailed),
    (EventType::COMM_ESTABLISHED, QpEvent::Established),
    (EventType::SQ_DRAINED, QpEvent::Drained),
    (EventType::WQ_CATASTROPHIC, QpEvent::Fatal),
    (EventType::WQ_INVALID_REQUEST, QpEvent::RequestError),
    (EventType::WQ_ACCESS_ERROR, QpEvent::AccessError),
    (EventType::LAST_WQE_REACHED, QpEvent::LastWqe),
];

/// The part of a family that runs event queues.
pub(crate) trait EventHal {
    /// The size of a slot in an event queue.
    fn eqe_stride(&self) -> usize;

    /// The most completion vectors that are worth having.
    fn completion_vectors(&self, hca: &Hca) -> u32;

    /// Whether command completions have a queue of their own.
    fn has_command_eq(&self) -> bool {
        false
    }

    /// A mask of the events that only this family has, and that this card can raise.
    fn own_events(&self, _hca: &Hca) -> u64 {
        0
    }

    /// Takes the event that says what the subnet manager has changed.
    fn port_management(&self, _hca: &Hca, _eqe: &Eqe) {}

    /// The C driver's name for MSI-X `vector` or for INTx, which affinity scripts look for.
    fn interrupt_name(&self, address: &CStr, vector: Option<u32>) -> Result<CString>;

    /// Gives the card a queue that raises MSI-X `vector`, or INTx.
    fn give_eq(
        &self,
        hca: &Hca,
        eqn: u32,
        log_size: u8,
        memory: &Mapping,
        vector: Option<u32>,
    ) -> Result<Loan<Hw2SwEq>>;

    /// Tells the card how far a queue has been read, and with `arm` asks for its next interrupt.
    fn update_eq(&self, hca: &Hca, eqn: u32, consumer: u32, size: u32, arm: bool) -> Result;

    /// Lowers INTx. If the chip says which queues raised it, gives a mask of them.
    fn acknowledge(&self, hca: &Hca) -> Result<Option<u32>>;

    /// Tells the card that a completion event has been seen.
    fn completion_seen(&self, _hca: &Hca, _eqn: u32, _cqn: u32) -> Result {
        Ok(())
    }
}

/// Lowers INTx through the 64-bit register at `offset`.
pub(crate) fn lower_intx(hca: &Hca, registers: &kext::io::Registers, offset: usize) -> Result {
    let pin = hca.adapter.inta_pin.map_err(|_| ENODEV)?;
    registers.write32(offset + if pin < 32 { 4 } else { 0 }, 1 << (pin % 32))
}

struct Eq {
    // In teardown order.
    _loan: Loan<Hw2SwEq>,
    _mapping: Mapping,
    ring: Ring,
    number: Number,
    /// Only the queue's interrupt handler changes it.
    consumer: Atomic<u32>,
}

impl Eq {
    fn new(hca: &Hca, entries: u32, vector: Option<u32>) -> Result<Self> {
        let number = hca.pools.eqs.alloc().map_err(|_| {
            hca.card
                .refuse("unusable log_max_eqs: no event queue is left")
        })?;
        let ring = Ring::new(hca, entries.next_power_of_two(), hca.family.eqe_stride())
            .inspect_err(|_| {
                if entries > CONTROL_ENTRIES {
                    hca.card.warn(format_args!(
                        "no memory for an event queue of {entries} entries; lower num_cq"
                    ));
                }
            })?;
        let mapping = Mapping::kernel(hca, &hca.pd, &ring.memory)?;
        let loan = hca.family.give_eq(
            hca,
            number.value,
            ring.size.trailing_zeros() as u8,
            &mapping,
            vector,
        )?;
        Ok(Self {
            _loan: loan,
            _mapping: mapping,
            ring,
            number,
            consumer: Atomic::new(0),
        })
    }

    fn update(&self, hca: &Hca, arm: bool) -> Result {
        hca.family.update_eq(
            hca,
            self.number.value,
            self.consumer.load(Relaxed),
            self.ring.size,
            arm,
        )
    }

    /// Handles at most one lap of events, and arms the queue. Returns whether there was any.
    fn service(&self, hca: &Hca) -> Result<bool> {
        let mut handled = 0;
        while handled < self.ring.size {
            let index = self.consumer.load(Relaxed);
            let Some(entry) = self.ring.peek(index)? else {
                break;
            };
            self.dispatch(hca, &Eqe::decode(&entry))?;
            self.ring.release(index)?;
            self.consumer.store(index.wrapping_add(1), Relaxed);
            handled += 1;
            if handled % SPARE_EQES == 0 {
                self.update(hca, false)?;
            }
        }
        self.update(hca, true)?;
        Ok(handled > 0)
    }

    /// Passes an event on. One for an object that is gone is dropped.
    fn dispatch(&self, hca: &Hca, eqe: &Eqe) -> Result {
        let (listeners, ObjectEvent { number, syndrome }) =
            (&hca.card.listeners, ObjectEvent::decode(&eqe.data));
        let function = &hca.card.function;
        function.trace_event(self.number.value, &eqe.kind, eqe.subtype, number);
        match eqe.kind {
            EventType::COMPLETION => {
                hca.family.completion_seen(hca, self.number.value, number)?;
                listeners.cqs.find(number).inspect(|cq| cq.completion());
            }
            EventType::COMMAND => hca.card.command_event(&CommandEvent::decode(&eqe.data)),
            EventType::CQ_ERROR => {
                let fault = if syndrome == event::CQ_OVERRUN {
                    "overrun"
                } else {
                    "access violation"
                };
                hca.card
                    .complain(format_args!("CQ {fault} on CQN {number:06x}"));
                listeners.cqs.find(number).inspect(|cq| cq.error());
            }
            EventType::SRQ_LIMIT | EventType::SRQ_CATASTROPHIC => {
                let event = if eqe.kind == EventType::SRQ_LIMIT {
                    SrqEvent::Limit
                } else {
                    SrqEvent::Error
                };
                listeners.srqs.find(number).inspect(|srq| srq.event(event));
            }
            EventType::PORT_CHANGE => {
                let event = if eqe.subtype == event::PORT_ACTIVE {
                    PortEvent::Active
                } else {
                    PortEvent::Down
                };
                let port = event::PortEvent::decode(&eqe.data).port;
                hca.ports.iter().for_each(Port::changed);
                if event == PortEvent::Active {
                    hca.doubt_lanes(port);
                }
                listeners.device.port_event(port, event);
            }
            EventType::PORT_MANAGEMENT => hca.family.port_management(hca, eqe),
            EventType::FATAL_WARNING if eqe.subtype == event::OVERHEATED => {
                let event::TemperatureEvent { current, threshold } = Layout::decode(&eqe.data);
                hca.card.complain(format_args!(
                    "the card is overheating: it is at {current} degrees Celsius, and its threshold is {threshold}"
                ));
            }
            EventType::RECOVERABLE_ERROR if eqe.subtype == event::BAD_CABLE => {
                let event::CableEvent { port } = Layout::decode(&eqe.data);
                hca.card.complain(format_args!("port {port}: bad cable"));
            }
            EventType::RECOVERABLE_ERROR if eqe.subtype == event::UNSUPPORTED_CABLE => {
                hca.card
                    .complain(format_args!("a port has an unsupported cable"));
            }
            kind => match QP_EVENTS.iter().find(|(known, _)| *known == kind) {
                Some(&(_, event)) => {
                    // The bits above the table's size are not part of the index.
                    listeners
                        .qps
                        .find(number & (hca.plan.qp.count - 1))
                        .inspect(|qp| qp.event(event));
                }
                None => hca
                    .card
                    .complain(format_args!("event {kind}, subtype {:#x}", eqe.subtype)),
            },
        }
        Ok(())
    }
}

/// The events that the first queue always takes.
fn async_events(hca: &Hca) -> u64 {
    use EventType as E;
    let others = [
        E::CQ_ERROR,
        E::PORT_CHANGE,
        E::EEC_CATASTROPHIC,
        E::ECC_DETECTED,
        E::SRQ_LIMIT,
        E::SRQ_CATASTROPHIC,
    ];
    let needs_srqs = |kind| {
        matches!(
            kind,
            E::SRQ_LIMIT | E::SRQ_CATASTROPHIC | E::LAST_WQE_REACHED
        )
    };
    Iterator::chain(others.into_iter(), QP_EVENTS.map(|(kind, _)| kind))
        .filter(|&kind| hca.limits.has(cap::SRQ) || !needs_srqs(kind))
        .fold(hca.family.own_events(hca), |mask, kind| {
            mask | (1 << kind.0)
        })
}

/// How many queues serve no completion vector.
fn control_eqs(hca: &Hca) -> u32 {
    1 + u32::from(hca.family.has_command_eq())
}

/// Steers the events of `eqs`, until the result is dropped.
fn map_events(hca: &Hca, eqs: &[Eq]) -> Result<KVec<Loan<UnmapEq>>> {
    let (first, last) = (eqs.first().ok_or(EINVAL)?, eqs.last().ok_or(EINVAL)?);
    let (events, commands) = (async_events(hca), 1 << EventType::COMMAND.0);
    let masks: &[_] = match hca.family.has_command_eq() {
        true => &[(first, events), (last, commands)],
        false => &[(first, events | commands)],
    };
    let mut loans = KVec::with_capacity(masks.len(), GFP_KERNEL)?;
    for &(eq, events) in masks {
        let eqn = eq.number.value;
        let loan = hca
            .card
            .lend(&MapEq { eqn, events }, UnmapEq { eqn, events })?;
        loans.push(loan, GFP_KERNEL)?;
    }
    Ok(loans)
}

struct Queues {
    eqs: KVec<Eq>,
    hca: Arc<Hca>,
}

struct Handler {
    queues: Arc<Queues>,
    /// The queue of an MSI-X vector; `None` for INTx.
    index: Option<usize>,
}

impl Handler {
    /// Returns whether the interrupt was ours.
    fn serve(&self) -> bool {
        let Queues { eqs, hca } = &*self.queues;
        let service = |eq: &Eq| eq.service(hca).unwrap_or(false);
        match self.index {
            Some(index) => eqs.get(index).map(service).is_some(),
            None => {
                let cause = hca.family.acknowledge(hca).unwrap_or(Some(0));
                let raised = eqs.iter().filter(|eq| {
                    cause.is_none_or(|cause| cause & (1 << (eq.number.value % 32)) != 0)
                });
                let had_events = raised.filter(|eq| service(eq)).count() > 0;
                // An earlier interrupt may have taken the events that this one is for.
                cause.map_or(had_events, |cause| cause != 0)
            }
        }
    }
}

impl irq::Handler for Handler {
    fn handle(&self) -> IrqReturn {
        let hca = &*self.queues.hca;
        let served = hca.card.unless_stopped(|| self.serve());
        if served.is_none() && self.index.is_none() {
            // Some chips ignore INTx Disable, and a line that stayed up would be turned off for all
            // who share it.
            hca.card.unless_reset(|| hca.family.acknowledge(hca));
        }
        match served {
            Some(true) => IrqReturn::Handled,
            _ => IrqReturn::None,
        }
    }
}

/// The numbers of the event queues.
pub(crate) struct EqNumbers {
    pub(crate) control: u8,
    /// One for each completion vector.
    pub(crate) completion: KVec<u8>,
}

/// Working interrupts.
pub(crate) struct Events {
    // In teardown order.
    _mode: EventMode,
    _vectors: Vectors<Handler>,
    _maps: KVec<Loan<UnmapEq>>,
    queues: Arc<Queues>,
}

impl Events {
    /// Sets up MSI-X, or INTx if that is not wanted or does not work.
    pub(crate) fn new(hca: &Arc<Hca>) -> Result<Self> {
        let (card, spare_eqs) = (
            &hca.card,
            hca.plan.eq.count.saturating_sub(hca.limits.eqs.reserved),
        );
        let least = control_eqs(hca) + 1;
        let wanted = (control_eqs(hca) + hca.family.completion_vectors(hca)).min(
            if kext::system::is_kdump() {
                0
            } else {
                spare_eqs
            },
        );
        if let Some(allowed) = params::msi_x_vectors() {
            let most = wanted.min(allowed).max(least);
            if let Ok(vectors) = Vectors::msi_x(&card.function, least, most) {
                if let Some(events) = Self::try_with(hca, vectors)? {
                    return Ok(events);
                }
                card.warn(format_args!(
                    "the NOP command raised no MSI-X interrupt; falling back to INTx"
                ));
            }
        }
        if let Err(pin) = hca.adapter.inta_pin {
            return Err(card.refuse(format_args!("{pin}, so the card needs MSI-X")));
        }
        let vectors =
            Vectors::intx(&card.function).map_err(|_| card.refuse("the card has no INTx line"))?;
        Self::try_with(hca, vectors)?.ok_or_else(|| {
            card.refuse("the NOP command raised no INTx interrupt; check the interrupt routing")
        })
    }

    /// Gives `None` if no interrupt arrives through `vectors`.
    fn try_with(hca: &Arc<Hca>, vectors: Vectors<Handler>) -> Result<Option<Self>> {
        let (card, intx) = (&hca.card, vectors.is_intx());
        let mut eqs = KVec::new();
        let count = vectors.count().max(control_eqs(hca) + 1);
        let completions = 1..=count - control_eqs(hca);
        for index in 0..count {
            // Each completion queue has at most one event waiting.
            let entries = if !completions.contains(&index) {
                CONTROL_ENTRIES
            } else {
                hca.plan.cq.count - hca.limits.cqs.reserved + SPARE_EQES
            };
            eqs.push(Eq::new(hca, entries, (!intx).then_some(index))?, GFP_KERNEL)?;
        }
        let queues = Arc::new(
            Queues {
                eqs,
                hca: hca.clone(),
            },
            GFP_KERNEL,
        )?;
        let maps = map_events(hca, &queues.eqs)?;

        // From here on the handlers go before the queues.
        let mut vectors = vectors;
        queues.eqs.iter().try_for_each(|eq| eq.update(hca, true))?;
        for vector in 0..vectors.count() {
            let handler = Handler {
                queues: queues.clone(),
                index: (!intx).then_some(vector as usize),
            };
            let address = card.function.device().name();
            let name = hca
                .family
                .interrupt_name(address, (!intx).then_some(vector))?;
            vectors.request(vector, fmt!("{}", &*name), handler)?;
        }

        let this = Self {
            _mode: card.use_events()?,
            _vectors: vectors,
            _maps: maps,
            queues,
        };
        let interrupts = || match card.run_within(&Nop {}, TEST_TIMEOUT) {
            Ok(_) => Ok(true),
            Err(failure) if failure.cause == Cause::Timeout => Ok(false),
            Err(failure) => Err(card.report(failure)),
        };
        if !interrupts()? {
            return Ok(None);
        }
        // A new queue is armed, so only a second interrupt shows that the card hears its doorbell.
        // The first one's handler must have ended, or it would find the event without one.
        synchronize_rcu();
        if !interrupts()? {
            return Err(card.refuse(
                "only one interrupt came; writes to the doorbell page (BAR 2) seem to be lost",
            ));
        }
        Ok(Some(this))
    }

    pub(crate) fn numbers(&self) -> Result<EqNumbers> {
        let mut numbers = self.queues.eqs.iter().map(|eq| eq.number.value as u8);
        let mut eqns = EqNumbers {
            control: numbers.next().ok_or(EINVAL)?,
            completion: KVec::new(),
        };
        if self.queues.hca.family.has_command_eq() {
            numbers.next_back();
        }
        numbers.try_for_each(|eqn| eqns.completion.push(eqn, GFP_KERNEL))?;
        Ok(eqns)
    }
}
