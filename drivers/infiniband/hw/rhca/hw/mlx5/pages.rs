// SPDX-License-Identifier: GPL-2.0

//! The host memory in which mlx5 firmware keeps its state.

use super::commands::{GivePages, QueryPages, TakePages, PAGES_AT_ONCE};
use crate::{
    cmd::{poll, Cause, Engine},
    params,
    prelude::*,
};
use prm::{checked, mlx5 as hw};

pub(super) struct Pages {
    /// How many the card has.
    lent: usize,
    memory: KVec<Buffer>,
    engine: Arc<Engine>,
}

impl Pages {
    pub(super) fn new(engine: &Arc<Engine>) -> Self {
        Self {
            lent: 0,
            memory: KVec::new(),
            engine: engine.clone(),
        }
    }

    /// Gives the firmware what it wants for a `stage` of its start.
    pub(super) fn supply(&mut self, stage: u16) -> Result {
        let reply = self.engine.run(&QueryPages { stage })?.0;
        let count = checked::wanted_pages(&hw::Pages::decode(&reply.to_be_bytes()))
            .map_err(|error| self.engine.card().fail(error))?;
        let memory = Buffer::new(&self.engine.card().function, count << hw::PAGE_SHIFT)?;
        let mut addresses = KVVec::with_capacity(count, GFP_KERNEL)?;
        for page in 0..count {
            addresses.push(memory.dma_address(page << hw::PAGE_SHIFT)?, GFP_KERNEL)?;
        }
        self.memory.push(memory, GFP_KERNEL)?;
        for addresses in addresses.chunks(PAGES_AT_ONCE) {
            self.engine.run(&GivePages { addresses })?;
            self.lent += addresses.len();
        }
        Ok(())
    }

    /// Takes pages for as long as some come. Returns `Some` when all are back.
    fn reclaim(&mut self) -> Result<Option<()>, Cause> {
        while self.lent > 0 {
            let count = self.lent.min(PAGES_AT_ONCE);
            let reply = self.engine.run(&TakePages { count })?.0;
            match hw::PagesReturned::decode(&reply.to_be_bytes()).count as usize {
                0 => return Ok(None),
                returned if returned <= count => self.lent -= returned,
                _ => return Err(EIO.into()),
            }
        }
        Ok(Some(()))
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        let state = self.engine.state.clone();
        if poll(&state, params::command_timeout(), || self.reclaim()).is_err() {
            state.stop(format_args!("the firmware keeps {} pages", self.lent));
        }
    }
}
