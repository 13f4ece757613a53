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
//! does not give something back, the loan stops the card, and the memory is kept until its reset.
//!
//! # Lock order
//!
//! 0. The supervisor's mutex, then the watchdog's. No verb takes them.
//! 1. A verbs object's mutex, or the port, multicast, context or record mutex.
//! 2. A pool's or a context table's mutex.
//! 3. The mutex for stopping the card; the command register's mutex.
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
mod counters;
mod debugfs;
mod eq;
mod flush;
mod hca;
mod health;
mod icm;
mod infinihost;
mod mlx5;
mod mtt;
mod params;
mod pinned;
mod queue;
mod record;
mod recovery;
mod registry;
mod ring;
mod verbs;
mod watchdog;

use board::{Board, Chip};
use kernel::{device::Core, driver::Registration, pci, prelude::*};
use kext::driver::{Adapter, Lifecycle};
use rdma::client::Client;
use recovery::Supervisor;

fn bind(pdev: &pci::Device<Core<'_>>, chip: Chip) -> Result<Supervisor> {
    // SAFETY: Nothing is mapped for DMA yet. The supervisor releases the function if it cannot start
    // and in `unbind`, and before that ends all that makes buffers: its work, and the device's verbs.
    let function = unsafe {
        kext::pci::Function::enable(pdev, <DriverModule as kernel::ModuleMetadata>::NAME)
    }?;
    Supervisor::new(Board::new(function, chip)?)
}

/// Declares PCI id tables, and [`IDS`] with the entries of them all.
macro_rules! id_tables {
    ($($table:ident: [$(($vendor:ident, $device:literal, $chip:ident),)*])*) => {
        $(kernel::pci_device_table!(
            $table,
            (),
            [$((pci::DeviceId::from_id(pci::Vendor::$vendor, $device), ()),)*]
        );)*

        const IDS: &[(pci::Vendor, u16, Chip)] =
            &[$($((pci::Vendor::$vendor, $device, Chip::$chip),)*)*];
    };
}

id_tables! {
    INFINIHOST_TABLE: [
        (MELLANOX, 0x5a44, Tavor),
        (TOPSPIN, 0x5a44, Tavor),
        (MELLANOX, 0x6278, ArbelCompat),
        (TOPSPIN, 0x6278, ArbelCompat),
        (MELLANOX, 0x6282, Arbel),
        (TOPSPIN, 0x6282, Arbel),
        (MELLANOX, 0x6274, Sinai),
        (TOPSPIN, 0x6274, Sinai),
        (MELLANOX, 0x5e8c, Sinai),
        (TOPSPIN, 0x5e8c, Sinai),
    ]
    // The Ethernet-only parts and the virtual functions are left to mlx4_core.
    CONNECTX_TABLE: [
        (MELLANOX, 0x6340, ConnectX),
        (MELLANOX, 0x634a, ConnectX),
        (MELLANOX, 0x6354, ConnectX),
        (MELLANOX, 0x6732, ConnectX),
        (MELLANOX, 0x673c, ConnectX),
        (MELLANOX, 0x6746, ConnectX),
        (MELLANOX, 0x1003, ConnectX),
        (MELLANOX, 0x1007, ConnectX),
    ]
}

/// The chip of any device that the module can drive. `driver_override` gives a PCI driver devices
/// that are not in its own table.
fn identify(pdev: &pci::Device) -> Option<Chip> {
    let (vendor, device) = (pdev.vendor_id(), pdev.device_id());
    let is_mlx5 = vendor == pci::Vendor::MELLANOX && mlx5::DEVICE_IDS.contains(&device);
    IDS.iter()
        .find(|id| (id.0, id.1) == (vendor, device))
        .map(|id| id.2)
        .or(is_mlx5.then_some(Chip::Mlx5))
}

/// One of the two PCI drivers, which differ only in their name and their table.
struct Driver<const CONNECTX: bool>;

impl<const CONNECTX: bool> pci::Driver for Driver<CONNECTX> {
    type IdInfo = ();
    type Data<'bound> = Supervisor;
    const ID_TABLE: pci::IdTable<()> = if CONNECTX {
        &CONNECTX_TABLE
    } else {
        &INFINIHOST_TABLE
    };

    fn probe<'bound>(
        pdev: &'bound pci::Device<Core<'_>>,
        _: Option<&'bound ()>,
    ) -> impl PinInit<Supervisor, Error> + 'bound {
        identify(pdev)
            .ok_or(ENODEV)
            .and_then(|chip| bind(pdev, chip))
    }

    /// The PCI core may power the function down before it drops the supervisor.
    fn unbind<'bound>(_: &'bound pci::Device<Core<'_>>, supervisor: Pin<&Supervisor>) {
        supervisor.shutdown();
    }
}

#[pin_data]
struct DriverModule {
    // In teardown order.
    #[pin]
    _infinihost: Registration<Adapter<Driver<false>>>,
    /// Open MPI chooses UCX only for a device whose PCI driver's name starts with `mlx`.
    #[pin]
    _connectx: Registration<Adapter<Driver<true>>>,
    #[pin]
    _client: Client,
    _refused: debugfs::RefusedFolder,
}

impl kernel::InPlaceModule for DriverModule {
    fn init(module: &'static ThisModule) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            _refused: debugfs::RefusedFolder,
            _client <- Client::register(c"ib_rhca"),
            // The order decides the numbers of uverbsN, umadN and ibN. It is that of the C drivers.
            _infinihost <- Registration::new(c"ib_rhca", module),
            _connectx <- Registration::new(c"mlx_rhca", module),
        })
    }
}

module! {
    type: DriverModule,
    name: "ib_rhca",
    description: "Mellanox InfiniHost and ConnectX InfiniBand driver",
    license: "GPL",
}
