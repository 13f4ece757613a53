// SPDX-License-Identifier: GPL-2.0

//! mlx5's interrupts, and passing each event to its owner. The card has only MSI-X.
//!
//! Vector 0 serves three EQs: for commands, for asynchronous events and for requests of pages. Each
//! further vector has one EQ for completions.

use super::{eq::Eq, pages::Pager, qp::event_key, Mlx5};
use crate::{
    cmd::EventMode,
    hw::Family,
    params,
    prelude::*,
    queue::{CompletionVector, Owners, PortChange, QP_EVENTS},
};
use kernel::{irq::IrqReturn, sync::SetOnce};
use kext::irq::{self, Running, Vectors};
use prm::{
    event,
    mlx5::{self as hw, Eqe, EventType, ObjectEvent},
};

// Log2 of the sizes of the EQs.
const LOG_COMMAND_EQES: u8 = 8;
const LOG_ASYNC_EQES: u8 = 13;
const LOG_PAGE_EQES: u8 = 8;
const LOG_COMPLETION_EQES: u8 = 11;

const CONTROL_EQS: u32 = 3;
const MAX_COMPLETION_VECTORS: u32 = 63;
/// The firmware may give a CQ any number that an EQE can hold.
const CQNS: u32 = 1 << 24;

const ASYNC_EVENTS: [EventType; 12] = [
    EventType::PATH_MIGRATED,
    EventType::COMM_ESTABLISHED,
    EventType::SQ_DRAINED,
    EventType::CQ_ERROR,
    EventType::WQ_CATASTROPHIC,
    EventType::PATH_MIGRATION_FAILED,
    EventType::PORT_CHANGE,
    EventType::WQ_INVALID_REQUEST,
    EventType::WQ_ACCESS_ERROR,
    EventType::SRQ_CATASTROPHIC,
    EventType::LAST_WQE_REACHED,
    EventType::SRQ_LIMIT,
];

fn port_change(subtype: u8) -> Option<PortChange> {
    Some(match hw::PortChange(subtype) {
        hw::PortChange::ACTIVE => PortChange::Active,
        hw::PortChange::DOWN | hw::PortChange::INITIALIZED => PortChange::Down,
        hw::PortChange::LID => PortChange::Lid,
        hw::PortChange::PKEY => PortChange::Pkeys,
        hw::PortChange::GUID => PortChange::Guids,
        hw::PortChange::CLIENT_REREGISTER => PortChange::Reregister,
        _ => return None,
    })
}

/// Passes an asynchronous event on. One for an object that is gone is dropped.
fn dispatch(hw: &Mlx5, owners: &Owners, eqe: &Eqe) {
    let ObjectEvent { queue, number } = Layout::decode(&eqe.data);
    // The events of queues have the codes that they have on the older cards.
    let kind = event::EventType(eqe.kind.0);
    match eqe.kind {
        EventType::CQ_ERROR => {
            let hw::CqErrorEvent { cqn, syndrome } = Layout::decode(&eqe.data);
            owners.cq_failed(hw.card(), cqn, syndrome);
        }
        EventType::SRQ_LIMIT | EventType::SRQ_CATASTROPHIC => {
            owners.srqs.find(number).inspect(|srq| srq.event(kind));
        }
        EventType::PORT_CHANGE => {
            let hw::PortEvent { port } = Layout::decode(&eqe.data);
            let owner = owners.ports.find(port.into());
            if let Some((owner, change)) = owner.zip(port_change(eqe.subtype)) {
                owner.changed(port, change);
            }
        }
        _ if QP_EVENTS.contains(&kind) => {
            owners
                .qps
                .find(event_key(queue, number))
                .inspect(|qp| qp.event(kind));
        }
        kind => hw
            .card()
            .warn_ratelimited(format_args!("event {kind}, subtype {:#x}", eqe.subtype)),
    }
}

/// What vector 0 serves.
struct Control {
    // In teardown order.
    pager: Pager,
    eqs: [Eq; CONTROL_EQS as usize],
    /// It is set once the completion EQs are there. Until then no object has an owner.
    owners: SetOnce<Arc<Owners>>,
}

impl Control {
    fn new(hw: &Mlx5) -> Result<Arc<Self>> {
        let control = Self {
            pager: Pager::new(&hw.pages)?,
            eqs: [
                Eq::new(hw, LOG_COMMAND_EQES, 0, &[EventType::COMMAND])?,
                Eq::new(hw, LOG_ASYNC_EQES, 0, &ASYNC_EVENTS)?,
                Eq::new(hw, LOG_PAGE_EQES, 0, &[EventType::PAGE_REQUEST])?,
            ],
            owners: SetOnce::new(),
        };
        Ok(Arc::new(control, GFP_KERNEL)?)
    }

    #[inline(never)]
    fn serve(&self, hw: &Mlx5) -> Result {
        let service = |eq: &Eq| eq.service(hw, |eqe| self.handle(hw, eqe));
        self.eqs.iter().try_for_each(service)
    }

    fn handle(&self, hw: &Mlx5, eqe: &Eqe) {
        match (eqe.kind, self.owners.as_ref()) {
            (EventType::COMMAND, _) => {
                let entries = hw::CommandEvent::decode(&eqe.data).entries;
                hw.commands.complete(entries, hw.engine());
            }
            (EventType::PAGE_REQUEST, _) => {
                self.pager
                    .request(hw::PageRequest::decode(&eqe.data).count as i32);
            }
            (_, Some(owners)) => dispatch(hw, owners, eqe),
            (_, None) => {}
        }
    }
}

enum Work {
    Control(Arc<Control>),
    Completions { eq: Eq, owners: Arc<Owners> },
}

struct Handler {
    // In teardown order.
    work: Work,
    hw: Arc<Mlx5>,
}

impl irq::Handler for Handler {
    #[inline(always)]
    fn handle(&self, running: Running<'_>) -> IrqReturn {
        let hw = &*self.hw;
        if !hw.doorbells.are_open(running.section()) {
            return IrqReturn::None;
        }
        // The doorbells lie in their page, so this cannot fail.
        let _ = match &self.work {
            Work::Control(control) => control.serve(hw),
            Work::Completions { eq, owners } => eq.service(hw, |eqe| {
                owners.cq_completed(ObjectEvent::decode(&eqe.data).number, running);
            }),
        };
        IrqReturn::Handled
    }
}

/// Working interrupts. While this lives, commands complete by event.
pub(crate) struct Interrupts {
    // In teardown order.
    _mode: EventMode,
    _vectors: Vectors<Handler>,
    pub(crate) owners: Arc<Owners>,
}

/// One vector for control, and if possible one for each CPU.
fn allocate_vectors(hw: &Mlx5) -> Result<Vectors<Handler>> {
    const LEAST: u32 = 2;
    let wanted = match kext::system::is_kdump() {
        true => 1,
        false => kext::system::online_cpus().min(MAX_COMPLETION_VECTORS),
    };
    let wanted = wanted.min(hw.caps.limits.eqs.saturating_sub(CONTROL_EQS)) + 1;
    let most = wanted.min(params::msi_x_vectors().unwrap_or(0)).max(LEAST);
    Vectors::msi_x(&hw.card().function, LEAST, most)
        .map_err(|_| hw.card().fail("the card needs two MSI-X vectors"))
}

impl Interrupts {
    pub(super) fn new(hw: &Arc<Mlx5>) -> Result<Self> {
        let address = hw.card().function.device().name();
        let handler = |work| Handler {
            work,
            hw: hw.clone(),
        };
        let mut vectors = allocate_vectors(hw)?;

        // Making an EQ may need pages, so the others are made when requests for those are heard.
        let control = Control::new(hw)?;
        let serving = handler(Work::Control(control.clone()));
        vectors.request(0, fmt!("mlx5_async0@pci:{}", address), serving)?;
        control.eqs.iter().try_for_each(|eq| eq.arm(hw))?;
        let mode = hw.engine().use_events()?;

        let (mut eqs, mut lines) = (KVec::new(), KVec::new());
        for vector in 1..vectors.count() {
            let (eq, line) = (
                Eq::new(hw, LOG_COMPLETION_EQES, vector, &[])?,
                vectors.line(vector)?,
            );
            lines.push(CompletionVector { eqn: eq.eqn, line }, GFP_KERNEL)?;
            eqs.push(eq, GFP_KERNEL)?;
        }
        let [_, async_eq, _] = &control.eqs;
        let owners = Owners::new(async_eq.eqn, lines, CQNS)?;
        control.owners.populate(owners.clone());

        for (vector, eq) in eqs.into_iter().enumerate() {
            // No CQ names it yet, so no interrupt can come before the handler.
            eq.arm(hw)?;
            let owners = owners.clone();
            let serving = handler(Work::Completions { eq, owners });
            vectors.request(
                vector as u32 + 1,
                fmt!("mlx5_comp{}@pci:{}", vector, address),
                serving,
            )?;
        }
        Ok(Self {
            _mode: mode,
            _vectors: vectors,
            owners,
        })
    }
}
