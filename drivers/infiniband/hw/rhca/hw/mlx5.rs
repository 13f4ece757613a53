// SPDX-License-Identifier: GPL-2.0

//! The mlx5 generation: ConnectX-4 and ConnectX-5. This file starts its firmware.
//!
//! The firmware numbers every object, and keeps its contexts in pages that it asks the host for. A
//! queue's pages are listed in the command that makes the queue.

mod capabilities;
mod cmdq;
pub(crate) mod commands;
mod cq;
mod eq;
mod health;
mod interrupts;
mod mkey;
mod object;
mod pages;
mod qp;
mod srq;
mod uar;
mod wqe;

pub(crate) use capabilities::Capabilities;
pub(crate) use cq::{Cq, Cqes};
pub(crate) use interrupts::Interrupts;
pub(crate) use mkey::Mkey;
pub(crate) use object::{Kind, Object, PageList};
pub(crate) use qp::Qp;
pub(crate) use srq::{Srq, SrqRequest};
pub(crate) use uar::Uar;
pub(crate) use wqe::{Sq, Summary, Writer};

use super::Family;
use crate::{
    cmd::{poll, Cause, Engine, Journal, Loan},
    params,
    pci::{Card, CardState, Reset, Watched, NO_ANSWER},
    prelude::*,
    queue::{doorbell, Doorbells, RecordPool, RECORD_PAGE_SIZE},
    Folder,
};
use cmdq::{CommandQueue, Entries};
use commands::*;
use kext::pci::Function;
use object::Objects;
use pages::Pages;
use prm::{
    checked::{QueueShape, Version},
    mlx5 as hw,
};

/// Firmware may take this long to start.
const START_TIMEOUT: Delta = Delta::from_secs(120);
/// The most command slots.
const MAX_SLOTS: u32 = 8;
/// The start of BAR 0, which has the initialisation segment and the clock. The UARs follow, and
/// processes could not map them write-combining if the kernel had them mapped uncached.
const SEGMENT_SIZE: u64 = 0x2000;
/// The kernel's doorbell records have a cache line each.
const RECORD_STRIDE: u32 = 64;
/// The most queues that the kernel's clients can have.
const MAX_KERNEL_QUEUES: u32 = 1 << 20;

pub(crate) type Record = doorbell::Record<()>;

pub(crate) struct Mlx5 {
    pub(crate) version: Version,
    pub(crate) caps: Capabilities,
    pub(crate) adapter: hw::Adapter,
    /// The doorbells of [`Self::uar`].
    pub(crate) doorbells: Doorbells,
    records: Arc<RecordPool<()>>,
    /// The low byte of the next key.
    next_variant: Atomic<u32>,
    commands: Arc<CommandQueue>,
    // In teardown order.
    /// The UAR of the EQs and of the kernel's queues.
    pub(crate) uar: Uar,

    objects: Arc<Objects>,
    _watched: Watched,
    _open: Loan<TeardownHca>,
    pages: Arc<Pages>,
    _enabled: Loan<DisableHca>,
}

struct ResetMethod;

impl Reset for ResetMethod {
    fn reset(&self, card: &Card) -> Result {
        card.prepare_reset()?;
        card.reset_by_flr()?;
        card.restore_config(None)
    }
}

fn read_segment(card: &Card, offset: usize, bytes: &mut [u8]) -> Result {
    const WORD: usize = size_of::<u32>();
    let offsets = (offset..).step_by(WORD);
    for (word, offset) in bytes.chunks_exact_mut(WORD).zip(offsets) {
        word.copy_from_slice(&card.registers.read32(offset)?.to_be_bytes());
    }
    Ok(())
}

/// Reads a structure of the initialisation segment.
fn segment<L: Layout>(card: &Card, offset: usize) -> Result<L> {
    let mut bytes = L::default().encode();
    read_segment(card, offset, bytes.as_mut())?;
    Ok(L::decode(bytes.as_ref()))
}

fn wait_until_ready(state: &CardState) -> Result {
    let ready = || -> Result<_, Cause> {
        if state.card.registers.read32(hw::REVISION)? == u32::MAX {
            return Err(Cause::Gone);
        }
        let readiness: hw::Readiness = segment(&state.card, hw::READINESS)?;
        Ok((!readiness.initializing).then_some(()))
    };
    poll(state, params::command_timeout().max(START_TIMEOUT), ready).map_err(|cause| {
        state.card.fail(match cause {
            Cause::Gone => NO_ANSWER,
            _ => "the firmware does not finish initialising",
        })
    })
}

/// Makes the engine for all commands but those that move pages, and the engine for those.
///
/// Any other command may wait for pages, so the second has the queue's last entry to itself.
fn engines(
    state: &Arc<CardState>,
    journal: &Arc<Journal>,
    queue: &Arc<CommandQueue>,
    entries: u32,
) -> Result<(Arc<Engine>, Arc<Engine>)> {
    let starting_at = |entry| Engine::new(state, journal, Entries::new(queue, entry)?);
    let engine = starting_at(0)?;
    engine.make_slots((entries / 2).clamp(1, MAX_SLOTS))?;
    match entries {
        ..=1 => Ok((engine.clone(), engine)),
        _ => Ok((engine, starting_at(entries - 1)?)),
    }
}

impl Mlx5 {
    pub(crate) fn card(&self) -> &Card {
        self.engine().card()
    }

    pub(crate) fn state(&self) -> &CardState {
        &self.engine().state
    }

    /// Makes an object that has no context: a PD, an XRC domain or a transport domain.
    pub(crate) fn alloc(&self, kind: Kind) -> Result<Object> {
        self.objects.alloc(kind)
    }

    /// Allocates `size` bytes that the card can reach.
    pub(crate) fn buffer(&self, size: usize) -> Result<Buffer> {
        Buffer::new(&self.card().function, size)
    }

    /// Takes a doorbell record for a kernel queue.
    pub(crate) fn record(&self) -> Result<Record> {
        let new_page =
            || Arc::new(self.buffer(RECORD_PAGE_SIZE as usize)?, GFP_KERNEL).map_err(Error::from);
        self.records.alloc(|_| Ok(((), new_page()?)))
    }

    /// How the vport commands name `port`. Only a function that has two ports says which.
    pub(crate) fn vport(&self, port: u8) -> u8 {
        match self.caps.general.num_ports {
            2 => port,
            _ => 0,
        }
    }

    /// Reads the clock that stamps CQEs. Gives `None` if the card is stopped.
    pub(crate) fn read_clock(&self) -> Option<u64> {
        let word = |nth| {
            self.card()
                .registers
                .read32(hw::CLOCK + nth * size_of::<u32>())
                .ok()
        };
        let read = || {
            let (before, mut low, high) = (word(0)?, word(1)?, word(0)?);
            if before != high {
                low = word(1)?;
            }
            Some((u64::from(high) << u32::BITS) | u64::from(low))
        };
        self.state().unless_stopped(read)?
    }
}

impl Family for Mlx5 {
    const HAS_DUMP: bool = false;

    type Chip = ();
    type Ownership = ();
    type Ports = ();
    type Interrupts = Interrupts;

    fn attach(function: Arc<Function>, (): ()) -> Result<Arc<Card>> {
        Card::new(function, SEGMENT_SIZE, &[], ResetMethod)
    }

    fn take_ownership(_: &Arc<Card>) -> Result {
        Ok(())
    }

    fn start(state: &Arc<CardState>, journal: &Arc<Journal>, (): ()) -> Result<Self> {
        let card = &state.card;
        wait_until_ready(state)?;
        let revision: hw::Revision = segment(card, hw::REVISION)?;
        let shape = QueueShape::new(&revision, &segment(card, hw::QUEUE_ADDRESS)?)
            .map_err(|error| card.fail(error))?;
        let commands = CommandQueue::new(state, shape)?;
        let (engine, page_engine) = &engines(state, journal, &commands, shape.entries)?;
        wait_until_ready(state)?;

        let enabled = Loan::give(engine, &EnableHca {}, DisableHca {})?;
        let watched = state.watch(health::Sensors::new(card)?)?;
        if engine.run(&QueryIssi {})?.steps & (1 << hw::ISSI) == 0 {
            return Err(card.fail("the firmware is too old: it lacks interface step 1"));
        }
        engine.run(&SetIssi {})?;

        let pages = Pages::new(page_engine)?;
        pages.supply(hw::BOOT_PAGES)?;
        engine.run(&SetEndianness {})?;
        capabilities::choose(engine)?;
        pages.supply(hw::INIT_PAGES)?;
        let open = Loan::give(engine, &InitHca {}, TeardownHca {})?;

        let caps = Capabilities::read(engine)?;
        let adapter = engine.run(&QueryAdapter {})?;
        let objects = Objects::new(engine)?;
        let uar = Uar::new(&objects, &caps)?;
        Ok(Self {
            version: Version(revision.major, revision.minor, revision.subminor),
            doorbells: uar.map()?,
            records: RecordPool::spaced(MAX_KERNEL_QUEUES, RECORD_STRIDE)?,
            next_variant: Atomic::new(0),
            commands,

            uar,
            caps,
            adapter,
            objects,
            _watched: watched,
            _open: open,
            pages,
            _enabled: enabled,
        })
    }

    fn start_interrupts(this: &Arc<Self>) -> Result<Interrupts> {
        Interrupts::new(this)
    }

    fn start_ports(&self) -> Result {
        Ok(())
    }

    fn add_files(this: &Arc<Self>, folder: &mut Folder) -> Result {
        folder.file(c"pages", this.clone(), |hw, f| {
            writeln!(f, "{}", hw.pages.lent())
        })
    }

    fn engine(&self) -> &Arc<Engine> {
        &self.objects.engine
    }

    fn objects(&self) -> u32 {
        self.objects.count()
    }
}
