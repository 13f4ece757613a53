// SPDX-License-Identifier: GPL-2.0

//! An event queue (EQ): reading its EQEs, and passing each event to its owner.

use super::{
    commands::{lend, Hw2Sw, EQ},
    hcr, IcmFamily, Number,
};
use crate::{
    cmd::Loan,
    prelude::*,
    queue::{Owners, PortChange, Ring, QP_EVENTS},
};
use kernel::str::CString;
use kext::{io::Registers, irq::Running};
use prm::{
    checked::{Adapter, Limits},
    cmd::cap,
    event::{self, CommandEvent, Eqe, EventType, ObjectEvent},
    profile::SPARE_EQES,
};

/// Room for the completion of every command slot, and for bursts of asynchronous events.
pub(super) const CONTROL_EQES: u32 = 2048;

/// The bytes of an EQE that have its type, and a completion's CQN.
const COMPLETION_SIZE: usize = 8;

/// The part of a family that runs EQs.
pub(crate) trait EqOps: IcmFamily {
    /// Whether command completions have an EQ of their own, which is the last one.
    const HAS_COMMAND_EQ: bool;

    /// The size of a slot in an EQ.
    fn eqe_stride(&self) -> usize;

    /// The most completion vectors that are worth having.
    fn max_completion_vectors(&self) -> u32;

    /// A mask of the events that only this family has, and that this card can raise.
    fn own_events(&self) -> u64;

    /// The C driver's name for MSI-X `vector` or for INTx, which affinity scripts look for.
    fn interrupt_name(address: &CStr, vector: Option<u32>) -> Result<CString>;

    /// The context of an EQ that raises MSI-X `vector`, or INTx.
    fn eq_context(
        &self,
        log_size: u8,
        mapping: &Self::Mapping,
        vector: Option<u32>,
    ) -> Result<impl Layout>;

    /// Tells the card the consumer index of an EQ with `size` EQEs. `arm` asks for the next interrupt.
    fn update_eq(&self, eqn: u32, consumer: u32, size: u32, arm: bool) -> Result;

    /// Lowers INTx. If the chip says which EQs raised it, returns a mask of them.
    fn acknowledge_intx(&self) -> Result<Option<u32>>;

    /// A port's link has come up, or gone down. It is called in interrupt context.
    fn link_changed(&self, _port: u8, _is_up: bool) {}

    /// Tells the card that a CQ's completion event has been seen.
    #[inline(always)]
    fn acknowledge_completion(&self, _eqn: u32, _cqn: u32) -> Result {
        Ok(())
    }
}

/// Lowers INTx through the 64-bit register at `offset`, of which only the word with the
/// pin is written. Pins 0 to 31 are in the second word.
pub(crate) fn lower_intx(adapter: &Adapter, registers: &Registers, offset: usize) -> Result {
    let pin = u32::from(adapter.inta_pin.map_err(|_| ENODEV)?);
    let half = if pin < u32::BITS { size_of::<u32>() } else { 0 };
    registers.write32(offset + half, 1 << (pin % u32::BITS))
}

/// An event type's bit in the mask of MAP_EQ.
pub(crate) fn event_bit(kind: EventType) -> u64 {
    1u64.checked_shl(kind.0.into()).unwrap_or(0)
}

/// The mask of the asynchronous events that both families have.
pub(super) fn async_events(limits: &Limits) -> u64 {
    use EventType as E;
    let others = [
        E::CQ_ERROR,
        E::PORT_CHANGE,
        E::EEC_CATASTROPHIC,
        E::ECC_DETECTED,
    ];
    let mask = |kinds: &[E]| kinds.iter().fold(0, |mask, &kind| mask | event_bit(kind));
    let of_srqs = mask(&[E::SRQ_LIMIT, E::SRQ_CATASTROPHIC, E::LAST_WQE_REACHED]);
    let all = mask(&others) | mask(&QP_EVENTS) | of_srqs;
    match limits.has(cap::SRQ) {
        true => all,
        false => all & !of_srqs,
    }
}

pub(super) struct Eq<F: EqOps> {
    // In teardown order.
    _loan: Loan<Hw2Sw>,
    _mapping: F::Mapping,
    ring: Ring<F::OwnerBit>,
    number: Number,
    /// The consumer index. Only the EQ's interrupt handler changes it.
    consumer: Atomic<u32>,
}

impl<F: EqOps> Eq<F> {
    /// Makes an EQ that raises the MSI-X vector `interrupt`, or INTx.
    pub(super) fn new(hw: &F, is_for_completions: bool, interrupt: Option<u32>) -> Result<Self> {
        let (hca, card) = (hw.hca(), hw.hca().card());
        let number = hca.pools.eqs.alloc();
        let number =
            number.map_err(|_| card.fail("unusable log_max_eqs: no event queue is left"))?;
        let entries = match is_for_completions {
            // Each CQ has at most one event waiting.
            true => hca.plan.cq.count - hca.limits.cqs.reserved + SPARE_EQES,
            false => CONTROL_EQES,
        };
        let ring = Ring::new(entries.next_power_of_two(), hw.eqe_stride(), |size| {
            hca.buffer(size)
        });
        let ring = ring.inspect_err(|_| {
            if entries > CONTROL_EQES {
                card.warn(format_args!(
                    "no memory for an event queue of {entries} entries; lower num_cq"
                ));
            }
        })?;
        let mapping = hw.map_queue(&hca.pd, &ring.memory)?;
        let (eqn, log_size) = (number.value, ring.size.trailing_zeros() as u8);
        let context = hw.eq_context(log_size, &mapping, interrupt)?;
        Ok(Self {
            _loan: lend(hw, EQ, eqn, context)?,
            _mapping: mapping,
            ring,
            number,
            consumer: Atomic::new(0),
        })
    }

    #[inline(always)]
    pub(super) fn eqn(&self) -> u32 {
        self.number.value
    }

    #[inline(always)]
    pub(super) fn update(&self, hw: &F, arm: bool) -> Result {
        hw.update_eq(self.eqn(), self.consumer.read_once(), self.ring.size, arm)
    }

    /// Handles at most one pass of EQEs, and arms the EQ. Returns whether there was any.
    #[inline(always)]
    pub(super) fn service(&self, hw: &F, owners: &Owners, running: Running<'_>) -> Result<bool> {
        let first = self.consumer.read_once();
        let mut index = first;
        while let Some(place) = self.ring.peek(index) {
            let start = Eqe::decode(&place.part(0..COMPLETION_SIZE));
            if start.kind == EventType::COMPLETION && !rhca_trace::traces_events() {
                self.completed(hw, owners, ObjectEvent::decode(&start.data).number, running)?;
            } else {
                self.dispatch(hw, owners, index, running)?;
            }
            place.release();
            index = index.wrapping_add(1);
            self.consumer.write_once(index);
            if index.wrapping_sub(first) == self.ring.size {
                break;
            }
            // Otherwise the card could run out of EQEs while we are still reading.
            if index.wrapping_sub(first) % SPARE_EQES == 0 {
                self.update(hw, false)?;
            }
        }
        self.update(hw, true)?;
        Ok(index != first)
    }

    #[inline(always)]
    fn completed(&self, hw: &F, owners: &Owners, cqn: u32, running: Running<'_>) -> Result {
        hw.acknowledge_completion(self.eqn(), cqn)?;
        owners.cq_completed(cqn, running);
        Ok(())
    }

    /// Passes on the event at `index`. One for an object that is gone is dropped.
    #[inline(never)]
    fn dispatch(&self, hw: &F, owners: &Owners, index: u32, running: Running<'_>) -> Result {
        let Some(place) = self.ring.peek(index) else {
            return Ok(());
        };
        let eqe = &Eqe::decode(&place.read());
        let (hca, card) = (hw.hca(), hw.hca().card());
        let ObjectEvent { number, syndrome } = Layout::decode(&eqe.data);
        let device = card.function.device();
        rhca_trace::event(device, self.eqn(), &eqe.kind, eqe.subtype, number);
        match (eqe.kind, eqe.subtype) {
            (EventType::COMPLETION, _) => self.completed(hw, owners, number, running)?,
            (EventType::COMMAND, _) => {
                let CommandEvent {
                    token,
                    status,
                    out_param,
                } = Layout::decode(&eqe.data);
                hca.engine.complete(token, hcr::outcome(status, out_param));
            }
            (EventType::CQ_ERROR, _) => owners.cq_failed(card, number, syndrome),
            (kind @ (EventType::SRQ_LIMIT | EventType::SRQ_CATASTROPHIC), _) => {
                owners.srqs.find(number).inspect(|srq| srq.event(kind));
            }
            (kind, _) if QP_EVENTS.contains(&kind) => {
                // The bits of a QPN above the table's size are not part of its index.
                let qp = owners.qps.find(number & (hca.plan.qp.count - 1));
                qp.inspect(|qp| qp.event(kind));
            }
            (EventType::PORT_CHANGE, subtype) => {
                let event::PortEvent { port } = Layout::decode(&eqe.data);
                let change = match subtype {
                    event::PORT_ACTIVE => PortChange::Active,
                    _ => PortChange::Down,
                };
                hw.link_changed(port, change == PortChange::Active);
                for registry in [&owners.ports, &owners.roce_ports] {
                    registry
                        .find(port.into())
                        .inspect(|owner| owner.changed(port, change));
                }
            }
            (EventType::PORT_MANAGEMENT, _) => {
                let port = event::PortInfoEvent::decode(&eqe.data).port;
                let owner = owners.ports.find(port.into());
                owner.inspect(|owner| owner.management_event(port, eqe));
            }
            (EventType::FATAL_WARNING, event::OVERHEATED) => {
                let event::TemperatureEvent { current, threshold } = Layout::decode(&eqe.data);
                card.warn_ratelimited(format_args!(
                    "the card is overheating: it is at {current} degrees Celsius, and its threshold is {threshold}"
                ));
            }
            (EventType::RECOVERABLE_ERROR, event::BAD_CABLE) => {
                let event::CableEvent { port } = Layout::decode(&eqe.data);
                card.warn_ratelimited(format_args!("port {port}: bad cable"));
            }
            (EventType::RECOVERABLE_ERROR, event::UNSUPPORTED_CABLE) => {
                card.warn_ratelimited(format_args!("a port has an unsupported cable"));
            }
            (kind, subtype) => {
                card.warn_ratelimited(format_args!("event {kind}, subtype {subtype:#x}"))
            }
        }
        Ok(())
    }
}
