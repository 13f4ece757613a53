// SPDX-License-Identifier: GPL-2.0

//! ConnectX-5, of the mlx5 generation. It can be queried, and no more.

mod commands;
mod counters;
mod device;
mod health;
mod pages;

use crate::{
    board::Board,
    card::{Card, Watched},
    cmd::{Cause, Loan},
    params,
};
use commands::*;
use kernel::{page::PAGE_SHIFT, prelude::*, sync::Arc};
use pages::Pages;
use prm::{
    checked::{QueueShape, Version},
    mlx5::{self as hw, CapabilityPage, EthernetCaps, GeneralCaps},
    Layout,
};

/// The PCI ids of ConnectX-5 and ConnectX-5 Ex. They are in no table, so that `mlx5_core` keeps
/// these cards unless `driver_override` says otherwise.
pub(crate) const DEVICE_IDS: [u16; 2] = [0x1017, 0x1019];

/// A card whose firmware runs.
pub(crate) struct Mlx5 {
    version: Version,
    general: GeneralCaps,
    /// All clear if the card has no Ethernet offloads.
    ethernet: EthernetCaps,
    adapter: hw::Adapter,
    description: hw::NodeDescription,
    vport: hw::NicVportContext,
    // In teardown order.
    counter_set: Option<counters::CounterSet>,
    _watched: Watched,
    _open: Loan<TeardownHca>,
    _pages: Pages,
    _enabled: Loan<DisableHca>,
    card: Arc<Card>,
}

/// Reads a structure of the initialisation segment.
fn segment<L: Layout>(board: &Board, offset: usize) -> Result<L> {
    let mut bytes = [0; 8];
    for (word, offset) in bytes
        .chunks_exact_mut(4)
        .zip((offset..offset + L::SIZE).step_by(4))
    {
        word.copy_from_slice(&board.registers.read32(offset)?.to_be_bytes());
    }
    Ok(L::decode(&bytes))
}

fn wait_until_ready(card: &Card) -> Result {
    let ready = || -> Result<_, Cause> {
        let readiness: hw::Readiness = segment(card, hw::READINESS)?;
        Ok((!readiness.initializing).then_some(()))
    };
    card.poll(params::command_timeout(), ready)
        .map_err(|_| card.refuse("the firmware does not finish initialising"))
}

/// Tells the firmware the size of a page, and that blocks of commands carry no signature.
fn choose_capabilities(card: &Card) -> Result {
    let page = CapabilityPage::GENERAL;
    let mut general = card.run(&QueryHcaCap { page })?.0;
    GeneralCaps {
        command_checksum: hw::CHECKSUM_DISABLED,
        log_uar_page_size: PAGE_SHIFT as u16 - hw::PAGE_SHIFT as u16,
        ..GeneralCaps::decode(&general)
    }
    .encode_into(&mut general);
    card.run(&SetHcaCap { general: &general }).map(drop)
}

impl Mlx5 {
    pub(crate) fn start(card: &Arc<Card>) -> Result<Self> {
        wait_until_ready(card)?;
        let revision: hw::Revision = segment(card, hw::REVISION)?;
        let shape = QueueShape::new(&revision, &segment(card, hw::QUEUE_ADDRESS)?)
            .map_err(|error| card.refuse(error))?;
        card.use_queue(shape)?;
        wait_until_ready(card)?;

        let enabled = card.lend(&EnableHca {}, DisableHca {})?;
        let watched = card.watch(health::Sensors::new(card)?)?;
        if card.run(&QueryIssi {})?.steps & (1 << hw::ISSI) == 0 {
            return Err(card.refuse("the firmware is too old: it lacks interface step 1"));
        }
        card.run(&SetIssi {})?;
        let mut pages = Pages::new(card);
        pages.supply(hw::BOOT_PAGES)?;
        card.run(&SetEndianness {})?;
        choose_capabilities(card)?;
        pages.supply(hw::INIT_PAGES)?;
        let open = card.lend(&InitHca {}, TeardownHca {})?;

        let read = |page| card.run(&QueryHcaCap { page });
        let general = GeneralCaps::decode(&read(CapabilityPage::GENERAL)?.0);
        if general.port_type != hw::PORT_TYPE_ETHERNET {
            return Err(card.refuse("the port runs InfiniBand, which on this card needs mlx5_core"));
        }
        let ethernet = match general.ethernet_offloads {
            true => EthernetCaps::decode(&read(CapabilityPage::ETHERNET)?.0),
            false => EthernetCaps::default(),
        };
        Ok(Self {
            version: Version(revision.major, revision.minor, revision.subminor),
            general,
            ethernet,
            adapter: card.run(&QueryAdapter {})?,
            description: card.run(&QueryDescription {})?,
            vport: card.run(&QueryVport {})?,
            counter_set: counters::CounterSet::new(card, &general)?,
            _watched: watched,
            _open: open,
            _pages: pages,
            _enabled: enabled,
            card: card.clone(),
        })
    }
}
