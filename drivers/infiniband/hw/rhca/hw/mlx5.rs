// SPDX-License-Identifier: GPL-2.0

//! ConnectX-5, of the mlx5 generation. This file starts its firmware. It has no queues.

mod cmdq;
pub(crate) mod commands;
mod health;
mod pages;

use super::Family;
use crate::{
    cmd::{poll, Cause, Engine, Journal, Loan},
    params,
    pci::{Card, CardState, Reset, Watched},
    prelude::*,
    Folder,
};
use commands::*;
use kernel::page::PAGE_SHIFT;
use kext::pci::Function;
use pages::Pages;
use prm::{
    checked::{QueueShape, Version},
    mlx5::{self as hw, CapabilityPage, EthernetCaps, GeneralCaps},
};

/// The most command slots. Once the card has started, only the queries of its port need one.
const MAX_SLOTS: u32 = 4;

pub(crate) struct Mlx5 {
    pub(crate) version: Version,
    pub(crate) general: GeneralCaps,
    /// All clear if the card has no Ethernet offloads.
    pub(crate) ethernet: EthernetCaps,
    pub(crate) adapter: hw::Adapter,
    pub(crate) description: hw::NodeDescription,
    pub(crate) vport: hw::NicVportContext,
    // In teardown order.
    /// The port's set of queue counters, if the card has any.
    pub(crate) counter_set: Option<(hw::CounterSet, Loan<DeallocCounterSet>)>,
    _watched: Watched,
    _open: Loan<TeardownHca>,
    _pages: Pages,
    _enabled: Loan<DisableHca>,
    engine: Arc<Engine>,
}

struct ResetMethod;

impl Reset for ResetMethod {
    fn reset(&self, card: &Card) -> Result {
        card.prepare_reset()?;
        card.reset_by_flr()?;
        card.restore_config(None)
    }
}

/// Reads a structure of the initialisation segment.
fn segment<L: Layout>(card: &Card, offset: usize) -> Result<L> {
    const WORD: usize = size_of::<u32>();
    let mut bytes = L::default().encode();
    let offsets = (offset..).step_by(WORD);
    for (word, offset) in bytes.as_mut().chunks_exact_mut(WORD).zip(offsets) {
        word.copy_from_slice(&card.registers.read32(offset)?.to_be_bytes());
    }
    Ok(L::decode(bytes.as_ref()))
}

fn wait_until_ready(state: &CardState) -> Result {
    let ready = || -> Result<_, Cause> {
        let readiness: hw::Readiness = segment(&state.card, hw::READINESS)?;
        Ok((!readiness.initializing).then_some(()))
    };
    poll(state, params::command_timeout(), ready)
        .map_err(|_| state.card.fail("the firmware does not finish initialising"))
}

/// Tells the firmware the size of a page, and that blocks of commands carry no signature.
fn choose_capabilities(engine: &Engine) -> Result {
    let page = CapabilityPage::GENERAL;
    let mut general = engine.run(&QueryHcaCap { page })?.0;
    GeneralCaps {
        command_checksum: hw::CHECKSUM_DISABLED,
        log_uar_page_size: PAGE_SHIFT as u16 - hw::PAGE_SHIFT as u16,
        ..GeneralCaps::decode(&general)
    }
    .encode_into(&mut general);
    engine.run(&SetHcaCap { general: &general }).map(drop)
}

fn alloc_counter_set(engine: &Arc<Engine>) -> Result<(hw::CounterSet, Loan<DeallocCounterSet>)> {
    let set = Layout::decode(&engine.run(&AllocCounterSet {})?.0.to_be_bytes());
    Ok((set, Loan::given(engine, DeallocCounterSet { set })))
}

impl Family for Mlx5 {
    const HAS_DUMP: bool = false;

    type Chip = ();
    type Ownership = ();
    /// Its commands are polled, and it has no other events.
    type Interrupts = ();

    fn attach(function: Arc<Function>, (): ()) -> Result<Arc<Card>> {
        Card::new(function, &[], ResetMethod)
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
        let queue = Arc::new(cmdq::CommandQueue::new(state, shape)?, GFP_KERNEL)?;
        let engine = &Engine::new(state, journal, queue)?;
        engine.make_slots(shape.entries.min(MAX_SLOTS))?;
        engine.use_polled_slots()?;
        wait_until_ready(state)?;

        let enabled = Loan::give(engine, &EnableHca {}, DisableHca {})?;
        let watched = state.watch(health::Sensors::new(card)?)?;
        if engine.run(&QueryIssi {})?.steps & (1 << hw::ISSI) == 0 {
            return Err(card.fail("the firmware is too old: it lacks interface step 1"));
        }
        engine.run(&SetIssi {})?;
        let mut pages = Pages::new(engine);
        pages.supply(hw::BOOT_PAGES)?;
        engine.run(&SetEndianness {})?;
        choose_capabilities(engine)?;
        pages.supply(hw::INIT_PAGES)?;
        let open = Loan::give(engine, &InitHca {}, TeardownHca {})?;

        let read = |page| engine.run(&QueryHcaCap { page });
        let general = GeneralCaps::decode(&read(CapabilityPage::GENERAL)?.0);
        if general.port_type != hw::PORT_TYPE_ETHERNET {
            return Err(card.fail("the port runs InfiniBand, which on this card needs mlx5_core"));
        }
        let ethernet = match general.ethernet_offloads {
            true => EthernetCaps::decode(&read(CapabilityPage::ETHERNET)?.0),
            false => EthernetCaps::default(),
        };
        Ok(Self {
            version: Version(revision.major, revision.minor, revision.subminor),
            general,
            ethernet,
            adapter: engine.run(&QueryAdapter {})?,
            description: engine.run(&QueryDescription {})?,
            vport: engine.run(&QueryVport {})?,
            counter_set: (general.max_counter_sets > 0)
                .then(|| alloc_counter_set(engine))
                .transpose()?,
            _watched: watched,
            _open: open,
            _pages: pages,
            _enabled: enabled,
            engine: engine.clone(),
        })
    }

    fn start_interrupts(_: &Arc<Self>) -> Result {
        Ok(())
    }

    fn add_files(_: &Arc<Self>, _: &mut Folder) -> Result {
        Ok(())
    }

    fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    fn objects(&self) -> u32 {
        0
    }
}
