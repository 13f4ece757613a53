// SPDX-License-Identifier: GPL-2.0

//! An object that the firmware has numbered, and the list of pages that comes with a queue or a key.

use super::commands::{inline, Numbered, WithContext};
use crate::{
    cmd::{Command, Done, Engine, Failure},
    prelude::*,
};
use prm::mlx5::{self as hw, Opcode};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Pd,
    Uar,
    Xrcd,
    TransportDomain,
    Tis,
    CounterSet,
    Eq,
    Cq,
    Qp,
    Sq,
    Rmp,
    XrcSrq,
    Mkey,
}

impl Kind {
    /// The commands that make and destroy one.
    fn opcodes(self) -> (Opcode, Opcode) {
        match self {
            Self::Pd => (Opcode::ALLOC_PD, Opcode::DEALLOC_PD),
            Self::Uar => (Opcode::ALLOC_UAR, Opcode::DEALLOC_UAR),
            Self::Xrcd => (Opcode::ALLOC_XRCD, Opcode::DEALLOC_XRCD),
            Self::TransportDomain => (
                Opcode::ALLOC_TRANSPORT_DOMAIN,
                Opcode::DEALLOC_TRANSPORT_DOMAIN,
            ),
            Self::Tis => (Opcode::CREATE_TIS, Opcode::DESTROY_TIS),
            Self::CounterSet => (Opcode::ALLOC_Q_COUNTER, Opcode::DEALLOC_Q_COUNTER),
            Self::Eq => (Opcode::CREATE_EQ, Opcode::DESTROY_EQ),
            Self::Cq => (Opcode::CREATE_CQ, Opcode::DESTROY_CQ),
            Self::Qp => (Opcode::CREATE_QP, Opcode::DESTROY_QP),
            Self::Sq => (Opcode::CREATE_SQ, Opcode::DESTROY_SQ),
            Self::Rmp => (Opcode::CREATE_RMP, Opcode::DESTROY_RMP),
            Self::XrcSrq => (Opcode::CREATE_XRC_SRQ, Opcode::DESTROY_XRC_SRQ),
            Self::Mkey => (Opcode::CREATE_MKEY, Opcode::DESTROY_MKEY),
        }
    }

    /// Whether the card reaches the host's memory through one.
    fn has_memory(self) -> bool {
        use Kind::*;
        matches!(self, Eq | Cq | Qp | Sq | Rmp | XrcSrq | Mkey)
    }
}

/// The pages of a queue or a region, as a command lists them. The default has none.
#[derive(Default)]
pub(crate) struct PageList {
    entries: KVVec<[u8; hw::PageAddress::SIZE]>,
    /// Log2 of their size, in the card's pages of 4 KiB.
    pub(crate) log_size: u8,
    /// Where a queue starts in the first, in 64ths of a page.
    pub(crate) offset: u8,
}

impl PageList {
    /// The sizes that a page can have, each a bit.
    pub(crate) const SIZES: usize = u32::MAX as usize & !((1 << hw::PAGE_SHIFT) - 1);

    /// Lists the pages of `1 << shift` bytes at `addresses`.
    pub(crate) fn new(addresses: impl ExactSizeIterator<Item = u64>, shift: u32) -> Result<Self> {
        // There is room for the padding of `pad_to_octwords`.
        let mut entries = KVVec::with_capacity(addresses.len() + 1, GFP_KERNEL | __GFP_NOWARN)?;
        for address in addresses {
            let page = address >> hw::PAGE_SHIFT;
            entries.push(hw::PageAddress { page }.encode(), GFP_KERNEL)?;
        }
        let log_size = shift
            .checked_sub(hw::PAGE_SHIFT)
            .ok_or(EINVAL)?
            .try_into()?;
        Ok(Self {
            entries,
            log_size,
            offset: 0,
        })
    }

    pub(crate) fn of_buffer(memory: &Buffer) -> Result<Self> {
        let shift = memory.page_shift();
        // Each offset lies in the buffer.
        let address = |page: usize| memory.dma_address(page << shift).unwrap_or_default();
        Self::new((0..memory.size() >> shift).map(address), shift)
    }

    /// Makes the list a whole number of octwords, and returns that number.
    pub(super) fn pad_to_octwords(&mut self) -> Result<u32> {
        if self.bytes().len() % hw::OCTWORD != 0 {
            self.entries.push(Default::default(), GFP_KERNEL)?;
        }
        Ok((self.bytes().len() / hw::OCTWORD).try_into()?)
    }

    pub(super) fn bytes(&self) -> &[u8] {
        self.entries.as_flattened()
    }
}

/// Makes a card's objects, and counts those that have memory.
pub(super) struct Objects {
    pub(super) engine: Arc<Engine>,
    count: Atomic<u32>,
}

impl Objects {
    pub(super) fn new(engine: &Arc<Engine>) -> Result<Arc<Self>> {
        let (engine, count) = (engine.clone(), Atomic::new(0));
        Ok(Arc::new(Self { engine, count }, GFP_KERNEL)?)
    }

    pub(super) fn count(&self) -> u32 {
        self.count.load(Relaxed)
    }

    fn make(self: &Arc<Self>, kind: Kind, command: &impl Command<Reply = Done>) -> Result<Object> {
        let reply = self.engine.run(command)?.0;
        self.count.add(u32::from(kind.has_memory()), Relaxed);
        Ok(Object {
            objects: self.clone(),
            number: hw::ObjectNumber::decode(&reply.to_be_bytes()).number,
            kind,
            is_destroyed: false,
        })
    }

    /// Makes an object that has no context.
    pub(super) fn alloc(self: &Arc<Self>, kind: Kind) -> Result<Object> {
        let opcode = kind.opcodes().0;
        self.make(kind, &Numbered { opcode, number: 0 })
    }

    /// Makes an object. The memory of `pages` must outlive it.
    pub(super) fn create(
        self: &Arc<Self>,
        kind: Kind,
        context: &impl Layout,
        pages: &PageList,
    ) -> Result<Object> {
        let command = WithContext {
            opcode: kind.opcodes().0,
            op_modifier: 0,
            arguments: [0; 8],
            context,
            pages: pages.bytes(),
        };
        self.make(kind, &command)
    }
}

/// Dropping this destroys the object. If the card then keeps one that has memory, it is stopped.
///
/// The firmware may give the number to another object at once, so whatever is listed under the number
/// must go first.
pub(crate) struct Object {
    objects: Arc<Objects>,
    pub(crate) number: u32,
    pub(super) kind: Kind,
    is_destroyed: bool,
}

impl Object {
    pub(super) fn engine(&self) -> &Engine {
        &self.objects.engine
    }

    /// The inline arguments of a command that names only this object.
    pub(super) fn arguments(&self) -> Result<[u8; 8]> {
        inline(&hw::ObjectNumber {
            number: self.number,
        })
    }

    /// Runs a command that changes the object, and has a `context`.
    pub(super) fn modify(
        &self,
        opcode: Opcode,
        arguments: [u8; 8],
        context: &impl Layout,
    ) -> Result {
        let command = WithContext {
            opcode,
            op_modifier: 0,
            arguments,
            context,
            pages: &[],
        };
        self.engine().run(&command).map(drop)
    }

    /// Runs a command that only names the object. A stopped card has no objects, so then it succeeds.
    pub(super) fn retract(&self, opcode: Opcode) -> Result<(), Failure> {
        let (engine, number) = (self.engine(), self.number);
        match engine.try_run(&Numbered { opcode, number }) {
            Err(failure) if !engine.state.is_stopped() => Err(failure),
            _ => Ok(()),
        }
    }

    /// Destroys the object now. After a failure it lives on.
    pub(super) fn destroy(&mut self) -> Result<(), Failure> {
        if !self.is_destroyed {
            self.retract(self.kind.opcodes().1)?;
            self.is_destroyed = true;
        }
        Ok(())
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        match self.destroy() {
            Err(failure) if self.kind.has_memory() => self.engine().state.stop(failure),
            Err(failure) => _ = self.engine().report(failure),
            Ok(()) => {}
        }
        self.objects
            .count
            .fetch_sub(u32::from(self.kind.has_memory()), Relaxed);
    }
}
