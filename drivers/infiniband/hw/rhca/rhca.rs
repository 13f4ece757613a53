// SPDX-License-Identifier: GPL-2.0

//! A driver for Mellanox InfiniHost and ConnectX InfiniBand adapters.
//!
//! The layers, from the bottom: [`board`] resets the chip, [`card`] is one run of it, and [`cmd`]
//! runs firmware commands. [`hca`] starts the firmware and owns the context memory. [`eq`] takes
//! interrupts. [`verbs`] serves the InfiniBand core. [`recovery`] builds all but the first, and
//! again when the card has died. What differs between the families is behind [`hca::Family`].
//!
//! # Teardown
//!
//! Whatever the card is given is held by a [`cmd::Loan`], which takes it back when dropped. Fields
//! are declared in teardown order, so a loan comes before the memory that it covers. If the card
//! does not give something back, the loan stops the card before the memory is freed.
//!
//! # Lock order
//!
//! 0. The supervisor's mutex, which no verb takes.
//! 1. A verbs object's mutex, or the port, multicast, context or record mutex.
//! 2. A pool's or a context table's mutex.
//! 3. The command register's mutex.
//! 4. An event handle, under which the object's owner runs.
//! 5. A send, receive or completion queue's spinlock.
//! 6. A shared receive queue's spinlock; a registry's or the command slots' spinlock.
//!
//! Nothing is taken under the command journal's mutex.

mod alloc;
mod board;
mod card;
mod cmd;
mod connectx;
mod context;
mod debugfs;
mod eq;
mod hca;
mod icm;
mod infinihost;
mod mlx5;
mod mtt;
mod params;
mod queue;
mod record;
mod recovery;
mod registry;
mod ring;
mod verbs;

use board::{Board, Chip};
use kernel::{device::Core, pci, prelude::*, sync::Arc};
use recovery::Supervisor;

fn bind(pdev: &pci::Device<Core<'_>>, chip: Chip) -> Result<Supervisor> {
    // SAFETY: Nothing is mapped for DMA yet. Only what the supervisor owns refers to the function,
    // as unregistering destroys every verbs object, and the core drops it before it unbinds.
    let function = unsafe {
        kext::pci::Function::enable(pdev, <DriverModule as kernel::ModuleMetadata>::NAME)
    }?;
    Supervisor::new(Board::new(Arc::new(function, GFP_KERNEL)?, chip)?)
}

struct Driver;

const fn mellanox(device: u32) -> pci::DeviceId {
    pci::DeviceId::from_id(pci::Vendor::MELLANOX, device)
}

const fn topspin(device: u32) -> pci::DeviceId {
    pci::DeviceId::from_id(pci::Vendor::TOPSPIN, device)
}

kernel::pci_device_table!(
    PCI_TABLE,
    Chip,
    [
        (mellanox(0x5a44), Chip::Tavor),
        (topspin(0x5a44), Chip::Tavor),
        (mellanox(0x6278), Chip::ArbelCompat),
        (topspin(0x6278), Chip::ArbelCompat),
        (mellanox(0x6282), Chip::Arbel),
        (topspin(0x6282), Chip::Arbel),
        (mellanox(0x6274), Chip::Sinai),
        (topspin(0x6274), Chip::Sinai),
        (mellanox(0x5e8c), Chip::Sinai),
        (topspin(0x5e8c), Chip::Sinai),
        // The Ethernet-only ConnectX parts and the virtual functions are left to mlx4_core.
        (mellanox(0x6340), Chip::ConnectX),
        (mellanox(0x634a), Chip::ConnectX),
        (mellanox(0x6354), Chip::ConnectX),
        (mellanox(0x6732), Chip::ConnectX),
        (mellanox(0x673c), Chip::ConnectX),
        (mellanox(0x6746), Chip::ConnectX),
        (mellanox(0x1003), Chip::ConnectX),
        (mellanox(0x1007), Chip::ConnectX),
    ]
);

impl pci::Driver for Driver {
    type IdInfo = Chip;
    type Data<'bound> = Supervisor;
    const ID_TABLE: pci::IdTable<Chip> = &PCI_TABLE;

    fn probe<'bound>(
        pdev: &'bound pci::Device<Core<'_>>,
        chip: Option<&'bound Chip>,
    ) -> impl PinInit<Supervisor, Error> + 'bound {
        // Only `driver_override` brings a device that is not in the table.
        let is_mlx5 = pdev.vendor_id() == pci::Vendor::MELLANOX
            && mlx5::DEVICE_IDS.contains(&pdev.device_id());
        let chip = chip.copied().or(is_mlx5.then_some(Chip::Mlx5));
        chip.ok_or(ENODEV).and_then(|chip| bind(pdev, chip))
    }
}

kernel::module_driver!(<T>, kext::driver::Adapter<T>, {
    type: Driver,
    name: "ib_rhca",
    description: "Mellanox InfiniHost and ConnectX InfiniBand driver",
    license: "GPL",
});
