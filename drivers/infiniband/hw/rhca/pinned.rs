// SPDX-License-Identifier: GPL-2.0

//! A process's memory that the card has been shown.

use crate::board::Board;
use kernel::sync::Arc;
use kext::pci::Function;
use rdma::umem::Umem;

/// Dropping this unpins the memory, or on a stopped card leaves that to the reset.
pub(crate) struct Pinned {
    umem: Option<Umem>,
    function: Arc<Function>,
}

impl Pinned {
    pub(crate) fn new(board: &Board, umem: Umem) -> Self {
        Self {
            umem: Some(umem),
            function: board.function.clone(),
        }
    }

    pub(crate) fn get(&self) -> Option<&Umem> {
        self.umem.as_ref()
    }

    /// Leaves it to the caller to [`dispose`](Function::dispose) of the memory.
    pub(crate) fn into_inner(mut self) -> Option<Umem> {
        self.umem.take()
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(umem) = self.umem.take() {
            self.function.dispose(umem);
        }
    }
}
