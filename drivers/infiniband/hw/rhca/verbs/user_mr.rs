// SPDX-License-Identifier: GPL-2.0

//! Regions of a process's memory.

use super::mr::{translate, Entry, Shape};
use crate::{
    cmd::commands::SyncTpt,
    context::{Context, User},
    hca::Hca,
    icm::Number,
    mtt::{Mtt, Run},
    pinned::Pinned,
};
use kernel::{prelude::*, sync::Arc};
use prm::checked::Format;
use rdma::{
    mr::{Access, Rereg, UserRange},
    umem::{Pinner, Umem},
};

/// Pins a process's memory, and lists its pages.
fn pin(hca: &Hca, memory: Pinner<'_>, range: UserRange, access: Access) -> Result<(Mtt, Umem)> {
    if range.length == 0 || range.iova.checked_add(range.length - 1).is_none() {
        return Err(EINVAL);
    }
    // A region that can be changed may be made writable later, if its memory is.
    let eager = hca.card.format() == Format::ConnectX && !access.writes();
    let pin = |access| memory.pin(range.start, range.length, access);
    let mut umem = if eager {
        pin(access | Access::LOCAL_WRITE).or_else(|_| pin(access))
    } else {
        pin(access)
    }?;
    Ok((translate(hca, &mut umem, range.iova)?, umem))
}

/// Programs have very many of these. So its parts share one way to the card, and it frees them.
pub(crate) struct UserRegion {
    entry: Entry,
    run: Run,
    /// `None` only while it is dropped.
    umem: Option<Umem>,
    access: Access,
    context: Arc<Context>,
}

impl UserRegion {
    pub(super) fn new(
        pd: &Arc<Number>,
        range: UserRange,
        access: Access,
        user: User<'_>,
    ) -> Result<Self> {
        let (context, hca) = (user.context, &user.context.hca);
        let (mtt, umem) = pin(hca, user.memory, range, access)?;
        let mut region = Self {
            entry: Entry::new(hca)?,
            run: mtt.into_run(),
            umem: Some(umem),
            access,
            context: context.clone(),
        };
        let shape = Shape::Pages {
            run: region.run,
            iova: range.iova,
            length: range.length,
        };
        region.entry.give(hca, pd.value, access, shape)?;
        if range.iova == 0 && hca.card.format() != Format::ConnectX {
            context.queue_keys.insert(region.key(), pd.clone())?;
        }
        Ok(region)
    }

    pub(super) fn key(&self) -> u32 {
        self.entry.keys(&self.context.hca).1
    }

    /// See [`Entry::withdraw`].
    pub(super) fn withdraw(&mut self) -> Result {
        self.entry.withdraw(&self.context.hca.card)
    }

    pub(super) fn change(&mut self, change: Rereg<'_, Arc<Number>>, memory: Pinner<'_>) -> Result {
        let Rereg { iova, length, .. } = change;
        let (hca, access) = (&self.context.hca, change.access.unwrap_or(self.access));
        let range = |start| UserRange {
            start,
            length,
            iova,
        };
        let new = change
            .start
            .map(|start| pin(hca, memory, range(start), access))
            .transpose()?;
        let new = new.map(|(mtt, umem)| (mtt, Pinned::new(&hca.card, umem)));
        let umem = new.as_ref().map_or(self.umem.as_ref(), |new| new.1.get());
        if access.writes() && !umem.is_some_and(Umem::is_writable) {
            return Err(EACCES);
        }

        // If the card refuses the new entry, the region is left with none, and can only be freed.
        self.entry.withdraw(&hca.card)?;
        hca.card.run(&SyncTpt {})?;
        let shape = Shape::Pages {
            run: new.as_ref().map_or(self.run, |(mtt, _)| mtt.run()),
            iova,
            length,
        };
        self.entry.give(hca, change.pd.value, access, shape)?;
        // Only now, as the core keeps the old length and address after a failure.
        if let Some((mtt, pinned)) = new {
            let old = core::mem::replace(&mut self.run, mtt.into_run());
            hca.pools.mtts.release(old);
            self.umem = pinned.into_inner();
        }
        self.access = access;
        Ok(())
    }
}

impl Drop for UserRegion {
    fn drop(&mut self) {
        let Context {
            hca, queue_keys, ..
        } = &*self.context;
        // The key must be unlisted before its number can be used again.
        queue_keys.remove(self.key());
        self.entry.free(&hca.card, &hca.pools.mpts);
        hca.pools.mtts.release(self.run);
        hca.card.function.dispose(self.umem.take());
    }
}
