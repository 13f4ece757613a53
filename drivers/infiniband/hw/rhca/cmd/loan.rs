// SPDX-License-Identifier: GPL-2.0

//! Loans: what the card has been given, held together with the command that takes it back.

use super::{Command, Engine, Refusal};
use crate::prelude::*;

/// Something that the card has. Dropping this runs the command `R`, which takes it back.
pub(crate) struct Loan<R: Command> {
    engine: Arc<Engine>,
    reclaim: R,
}

impl<R: Command> Loan<R> {
    /// Runs `give`, and `reclaim` when the result is dropped.
    pub(crate) fn give(engine: &Arc<Engine>, give: &impl Command, reclaim: R) -> Result<Self> {
        engine.run(give)?;
        Ok(Self::given(engine, reclaim))
    }

    /// For something that the caller has given the card itself.
    pub(crate) fn given(engine: &Arc<Engine>, reclaim: R) -> Self {
        Self {
            engine: engine.clone(),
            reclaim,
        }
    }
}

impl<R: Command> Drop for Loan<R> {
    fn drop(&mut self) {
        let (engine, command) = (&self.engine, &self.reclaim);
        match R::REFUSAL {
            Refusal::KeepsMemory => {
                if let Err(failure) = engine.try_run(command) {
                    engine.state.stop(failure);
                }
            }
            Refusal::Logged => _ = engine.run(command),
            Refusal::Expected => _ = engine.try_run(command),
        }
    }
}
