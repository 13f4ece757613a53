// SPDX-License-Identifier: GPL-2.0

//! The families of cards: their firmware, EQs, CQs, QPs, SRQs, keys and ports. Nothing here knows of
//! the InfiniBand core.
//!
//! The offsets, the orders and the quirks of the hardware were learnt from Linux's C drivers
//! `ib_mthca`, `mlx4` and `mlx5`, from iPXE, and from Mellanox's programmer's reference manuals.

pub(crate) mod mlx4;
pub(crate) mod mlx5;
pub(crate) mod mthca;
pub(crate) mod vpi;

use crate::{
    cmd::{Engine, Journal},
    pci::{Card, CardState},
    prelude::*,
    Folder,
};
use kext::pci::Function;

/// A family, as a card of it whose firmware runs. Dropping the value stops the firmware.
///
/// The supervisor takes the steps in the order in which they stand here, and undoes them in reverse.
pub(crate) trait Family: Send + Sync + Sized + 'static {
    /// Whether debugfs has a dump of its cards.
    const HAS_DUMP: bool;

    /// Tells the family's chips apart.
    type Chip: Copy + Send + Sync + Unpin + 'static;
    /// Keeps others from the card while it lives.
    type Ownership: Send + Unpin;
    /// The card's EQs and interrupt handlers.
    type Interrupts: Send + Unpin;
    /// What the card has been told of its ports, whichever clients use them.
    type Ports: Send + Unpin;

    /// Takes the PCI function. The result lasts through every restart.
    fn attach(function: Arc<Function>, chip: Self::Chip) -> Result<Arc<Card>>;

    fn take_ownership(card: &Arc<Card>) -> Result<Self::Ownership>;

    /// Starts the firmware of a card that has just been reset.
    fn start(state: &Arc<CardState>, journal: &Arc<Journal>, chip: Self::Chip) -> Result<Self>;

    /// How the types of its ports are chosen, if they can be.
    fn vpi(&self) -> Option<&dyn vpi::Vpi> {
        None
    }

    fn start_interrupts(this: &Arc<Self>) -> Result<Self::Interrupts>;

    fn start_ports(&self) -> Result<Self::Ports>;

    /// Adds the family's own files to the card's folder in debugfs.
    fn add_files(this: &Arc<Self>, folder: &mut Folder) -> Result;

    fn engine(&self) -> &Arc<Engine>;

    /// How many QPs, SRQs, CQs and keys there are.
    fn objects(&self) -> u32;
}
