// SPDX-License-Identifier: GPL-2.0

//! A card's interrupts: choosing between MSI-X and INTx, the set of EQs, and testing that they work.
//!
//! The first EQ takes asynchronous events, and command completions unless the family has its last EQ
//! for those. Each of the others serves one completion vector. With MSI-X each EQ has its own
//! interrupt, and with INTx they share one.

use super::{
    commands::{MapEq, Nop, UnmapEq},
    eq::{async_events, Eq},
    event_bit, EqOps,
};
use crate::{
    cmd::{Cause, EventMode, Loan},
    params,
    prelude::*,
    queue::{CompletionVector, Owners},
};
use kernel::{irq::IrqReturn, sync::rcu::synchronize_rcu};
use kext::irq::{self, Running, Vectors};
use prm::event::EventType;

/// How long the first interrupt may take.
const TEST_TIMEOUT: Delta = Delta::from_secs(2);

struct Eqs<F: EqOps> {
    eqs: KVec<Arc<Eq<F>>>,
    owners: Arc<Owners>,
    hw: Arc<F>,
}

impl<F: EqOps> Eqs<F> {
    /// How many EQs serve no completion vector.
    const CONTROL: u32 = 1 + F::HAS_COMMAND_EQ as u32;

    fn new(hw: &Arc<F>, vectors: &Vectors<Handler<F>>) -> Result<Arc<Self>> {
        let count = vectors.count().max(Self::CONTROL + 1);
        let (mut eqs, mut lines) = (KVec::new(), KVec::new());
        for index in 0..count {
            let is_for_completions = (1..=count - Self::CONTROL).contains(&index);
            let interrupt = (!vectors.is_intx()).then_some(index);
            let eq = Arc::new(Eq::new(&**hw, is_for_completions, interrupt)?, GFP_KERNEL)?;
            if is_for_completions {
                let (eqn, line) = (eq.eqn() as u8, vectors.line(interrupt.unwrap_or(0))?);
                lines.push(CompletionVector { eqn, line }, GFP_KERNEL)?;
            }
            eqs.push(eq, GFP_KERNEL)?;
        }
        let async_eqn = eqs.first().ok_or(EINVAL)?.eqn() as u8;
        let owners = Owners::new(async_eqn, lines, hw.hca().plan.cq.count)?;
        let hw = hw.clone();
        Ok(Arc::new(Self { eqs, owners, hw }, GFP_KERNEL)?)
    }

    /// Steers events to the EQs, until the result is dropped.
    fn map_events(&self) -> Result<KVec<Loan<UnmapEq>>> {
        let (hca, commands) = (self.hw.hca(), event_bit(EventType::COMMAND));
        let (first, last) = self.eqs.first().zip(self.eqs.last()).ok_or(EINVAL)?;
        let events = async_events(&hca.limits) | self.hw.own_events();
        let masks: &[_] = match F::HAS_COMMAND_EQ {
            true => &[(first.eqn(), events), (last.eqn(), commands)],
            false => &[(first.eqn(), events | commands)],
        };
        let mut loans = KVec::with_capacity(masks.len(), GFP_KERNEL)?;
        for &(eqn, events) in masks {
            let loan = Loan::give(&hca.engine, &MapEq { eqn, events }, UnmapEq { eqn, events })?;
            loans.push(loan, GFP_KERNEL)?;
        }
        Ok(loans)
    }
}

struct Handler<F: EqOps> {
    // In teardown order.
    /// The EQ of an MSI-X vector; `None` for INTx.
    eq: Option<Arc<Eq<F>>>,
    eqs: Arc<Eqs<F>>,
}

impl<F: EqOps> Eqs<F> {
    /// Returns whether the interrupt was ours.
    #[inline(never)]
    fn serve_intx(&self, running: Running<'_>) -> bool {
        let Self { eqs, owners, hw } = self;
        let state = hw.hca().state();
        if !state.runs_during(running.section()) {
            // Some chips ignore INTx Disable, and a line that stayed up would be turned off for all
            // who share it.
            state.card.unless_reset(|| hw.acknowledge_intx());
            return false;
        }
        let cause = hw.acknowledge_intx().unwrap_or(Some(0));
        let has_fired = |eqn: u32| cause.is_none_or(|cause| cause & (1 << (eqn % u32::BITS)) != 0);
        let fired = eqs.iter().filter(|eq| has_fired(eq.eqn()));
        let had_events = fired.fold(false, |any, eq| {
            any | eq.service(hw, owners, running).unwrap_or(false)
        });
        // An earlier interrupt may have taken the events that this one is for.
        cause.map_or(had_events, |cause| cause != 0)
    }
}

impl<F: EqOps> irq::Handler for Handler<F> {
    #[inline(always)]
    fn handle(&self, running: Running<'_>) -> IrqReturn {
        let Eqs { owners, hw, .. } = &*self.eqs;
        let is_ours = match &self.eq {
            Some(eq) if hw.hca().doorbells.are_open(running.section()) => {
                // The doorbells lie in their mappings, so this cannot fail.
                let _ = eq.service(hw, owners, running);
                true
            }
            Some(_) => false,
            None => self.eqs.serve_intx(running),
        };
        if is_ours {
            IrqReturn::Handled
        } else {
            IrqReturn::None
        }
    }
}

/// Working interrupts. While this lives, commands complete by event.
pub(crate) struct Interrupts<F: EqOps> {
    // In teardown order.
    _mode: EventMode,
    _vectors: Vectors<Handler<F>>,
    _maps: KVec<Loan<UnmapEq>>,
    eqs: Arc<Eqs<F>>,
}

impl<F: EqOps> Interrupts<F> {
    /// Sets up MSI-X, or INTx if that is not wanted or does not work.
    pub(crate) fn new(hw: &Arc<F>) -> Result<Self> {
        let (hca, card) = (hw.hca(), hw.hca().card());
        let least = Eqs::<F>::CONTROL + 1;
        let free_eqs = hca.plan.eq.count.saturating_sub(hca.limits.eqs.reserved);
        let wanted = match kext::system::is_kdump() {
            true => least,
            false => free_eqs.min(Eqs::<F>::CONTROL + hw.max_completion_vectors()),
        };
        if let Some(allowed) = params::msi_x_vectors() {
            let most = wanted.min(allowed).max(least);
            if let Ok(vectors) = Vectors::msi_x(&card.function, least, most) {
                if let Some(interrupts) = Self::try_with(hw, vectors)? {
                    return Ok(interrupts);
                }
                card.warn(format_args!(
                    "the NOP command raised no MSI-X interrupt; falling back to INTx"
                ));
            }
        }
        if let Err(pin) = hca.adapter.inta_pin {
            return Err(card.fail(format_args!("{pin}, so the card needs MSI-X")));
        }
        let vectors =
            Vectors::intx(&card.function).map_err(|_| card.fail("the card has no INTx line"))?;
        Self::try_with(hw, vectors)?.ok_or_else(|| {
            card.fail("the NOP command raised no INTx interrupt; check the interrupt routing")
        })
    }

    /// Returns `None` if no interrupt arrives through `vectors`.
    fn try_with(hw: &Arc<F>, vectors: Vectors<Handler<F>>) -> Result<Option<Self>> {
        let (engine, is_intx) = (&hw.hca().engine, vectors.is_intx());
        let eqs = Eqs::new(hw, &vectors)?;
        let maps = eqs.map_events()?;

        // Declared again, so that after a failure the handlers go before the EQs.
        let mut vectors = vectors;
        eqs.eqs.iter().try_for_each(|eq| eq.update(hw, true))?;
        for vector in 0..vectors.count() {
            let handler = Handler {
                eq: eqs.eqs.get(vector as usize).filter(|_| !is_intx).cloned(),
                eqs: eqs.clone(),
            };
            let address = engine.card().function.device().name();
            let name = F::interrupt_name(address, (!is_intx).then_some(vector))?;
            vectors.request(vector, fmt!("{}", &*name), handler)?;
        }

        let this = Self {
            _mode: engine.use_events()?,
            _vectors: vectors,
            _maps: maps,
            eqs,
        };
        let nop_interrupts = || match engine.run_within(&Nop {}, TEST_TIMEOUT) {
            Ok(_) => Ok(true),
            Err(failure) if failure.cause == Cause::Timeout => Ok(false),
            Err(failure) => Err(engine.report(failure)),
        };
        if !nop_interrupts()? {
            return Ok(None);
        }
        // A new EQ is armed, so only a second interrupt shows that the card hears its doorbell. The
        // first one's handler must have ended, or it would find the event without an interrupt.
        synchronize_rcu();
        if !nop_interrupts()? {
            return Err(engine.card().fail(
                "only one interrupt came; writes to the doorbell page (BAR 2) seem to be lost",
            ));
        }
        Ok(Some(this))
    }

    pub(crate) fn owners(&self) -> &Arc<Owners> {
        &self.eqs.owners
    }
}
