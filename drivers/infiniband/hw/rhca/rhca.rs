// SPDX-License-Identifier: GPL-2.0

//! A driver for Mellanox InfiniHost, ConnectX and mlx5 adapters. This file has the module, its PCI
//! drivers, and the one place where a PCI id chooses a family.
//!
//! The facts about the hardware come from Linux's C drivers for these cards; see [`hw`].
//!
//! # Layers
//!
//! A module imports only those that stand before it here, which `make lint` checks: [`prelude`],
//! [`params`], [`util`], [`pci`], [`cmd`], [`queue`], [`icm`], [`hw`], [`ib`] and `en`, of which
//! neither imports the other, [`debugfs`], [`supervisor`].
//!
//! # Teardown
//!
//! Whatever the card is given is held by a [`cmd::Loan`], which takes it back when dropped. Fields
//! are declared in teardown order, so a loan comes before the memory that it covers. If the card
//! does not give something back, the loan stops the card, and the memory is kept until its reset.
//!
//! # Lock order
//!
//! 0. The PCI device's lock; devlink's lock, or a sysfs file of a port's type; the supervisor's mutex;
//!    the watchdog's mutex, or RTNL and then the core's GID table or the mutex of a netdev's port.
//!    No verb takes them.
//! 1. The mutex of a verbs object, a port's cache, the multicast table, a context or a record pool.
//! 2. The mutex of a pool, a context table, a port's table of addresses, or an interrupt's line.
//! 3. The mutex for stopping the card; the engine's mutex for posting.
//! 4. The spinlock of the directory of CQs, and then an event handle, under which the object's owner runs.
//! 5. The spinlock of a send queue, a receive queue or a CQ.
//! 6. An SRQ's spinlock; a registry's or the command slots' spinlock.
//!
//! Nothing is taken under the command journal's mutexes, or that of the ports' types.

mod cmd;
mod debugfs;
#[cfg(ethernet)]
mod en;
mod hw;
mod ib;
mod icm;
mod params;
mod pci;
mod prelude;
mod queue;
mod supervisor;
mod util;

use hw::{
    mlx4::{Generation, Mlx4},
    mlx5::Mlx5,
    mthca::{Chip, MemFree, Mthca, Tavor},
};
use kernel::{
    device::Core,
    driver::Registration,
    pci::{Device, DeviceId, IdTable, Vendor},
    prelude::*,
};
use kext::driver::{Adapter, Lifecycle};
use rdma::client::Client;
use supervisor::{supervise, Supervised};

/// A folder in debugfs, whose open files keep this module loaded.
type Folder = kext::debugfs::Folder<DriverModule>;

fn this_module() -> &'static ThisModule {
    kernel::module::this_module::<DriverModule>()
}

/// What a PCI id says of a card.
#[derive(Clone, Copy)]
enum Model {
    InfiniHost(Chip),
    ConnectX(Generation),
    Mlx5,
}

/// Declares PCI id tables, and [`IDS`] with the entries of them all.
macro_rules! id_tables {
    ($($table:ident: [$(($vendor:ident, $device:literal, $model:expr),)*])*) => {
        $(kernel::pci_device_table!(
            $table,
            (),
            [$((DeviceId::from_id(Vendor::$vendor, $device), ()),)*]
        );)*

        const IDS: &[(Vendor, u16, Model)] = &[$($((Vendor::$vendor, $device, $model),)*)*];
    };
}

id_tables! {
    INFINIHOST_TABLE: [
        (MELLANOX, 0x5a44, Model::InfiniHost(Chip::Tavor)),
        (TOPSPIN, 0x5a44, Model::InfiniHost(Chip::Tavor)),
        (MELLANOX, 0x6278, Model::InfiniHost(Chip::ArbelCompat)),
        (TOPSPIN, 0x6278, Model::InfiniHost(Chip::ArbelCompat)),
        (MELLANOX, 0x6282, Model::InfiniHost(Chip::Arbel)),
        (TOPSPIN, 0x6282, Model::InfiniHost(Chip::Arbel)),
        (MELLANOX, 0x6274, Model::InfiniHost(Chip::Sinai)),
        (TOPSPIN, 0x6274, Model::InfiniHost(Chip::Sinai)),
        (MELLANOX, 0x5e8c, Model::InfiniHost(Chip::Sinai)),
        (TOPSPIN, 0x5e8c, Model::InfiniHost(Chip::Sinai)),
    ]
    // The virtual functions are left to mlx4_core.
    CONNECTX_TABLE: [
        (MELLANOX, 0x6340, Model::ConnectX(Generation::Early)),
        (MELLANOX, 0x634a, Model::ConnectX(Generation::Early)),
        (MELLANOX, 0x6354, Model::ConnectX(Generation::Early)),
        (MELLANOX, 0x6732, Model::ConnectX(Generation::Early)),
        (MELLANOX, 0x673c, Model::ConnectX(Generation::Early)),
        (MELLANOX, 0x6746, Model::ConnectX(Generation::Early)),
        (MELLANOX, 0x6368, Model::ConnectX(Generation::Early)),
        (MELLANOX, 0x6372, Model::ConnectX(Generation::Early)),
        (MELLANOX, 0x6750, Model::ConnectX(Generation::Early)),
        (MELLANOX, 0x675a, Model::ConnectX(Generation::Early)),
        (MELLANOX, 0x6764, Model::ConnectX(Generation::Early)),
        (MELLANOX, 0x676e, Model::ConnectX(Generation::Early)),
        (MELLANOX, 0x1003, Model::ConnectX(Generation::Third)),
        (MELLANOX, 0x1007, Model::ConnectX(Generation::Third)),
    ]
}

/// ConnectX-4, -4 Lx, -5 and -5 Ex. They are in no table, so that `mlx5_core` keeps these cards unless
/// `driver_override` says otherwise.
const OVERRIDE_ONLY_IDS: &[(Vendor, u16, Model)] = &[
    (Vendor::MELLANOX, 0x1013, Model::Mlx5),
    (Vendor::MELLANOX, 0x1015, Model::Mlx5),
    (Vendor::MELLANOX, 0x1017, Model::Mlx5),
    (Vendor::MELLANOX, 0x1019, Model::Mlx5),
];

impl Supervised for Mthca<Tavor> {}
impl Supervised for Mthca<MemFree> {}
impl Supervised for Mlx5 {}
impl Supervised for Mlx4 {
    #[cfg(ethernet)]
    fn start_netdevs(
        hw: &kernel::sync::Arc<Self>,
        interrupts: &Self::Interrupts,
        devlink_port: impl Fn(u8) -> Option<net::devlink::Port>,
    ) -> Result<en::Netdevs> {
        en::Netdevs::start(hw, interrupts.owners(), devlink_port)
    }
}

/// Starts any card that the module can drive. `driver_override` gives a PCI driver devices that are
/// not in its own table.
fn bind(device: &Device<Core<'_>>) -> Result<KBox<dyn Lifecycle>> {
    let mut ids = Iterator::chain(IDS.iter(), OVERRIDE_ONLY_IDS);
    let id = ids.find(|id| (id.0, id.1) == (device.vendor_id(), device.device_id()));
    let &(_, _, model) = id.ok_or(ENODEV)?;
    let name = <DriverModule as kernel::ModuleMetadata>::NAME;
    // SAFETY: Nothing is mapped for DMA yet. The supervisor releases the function if it cannot start
    // and in `unbind`, and before that ends all that makes buffers: its work, and the device's verbs.
    let function = unsafe { kext::pci::Function::enable(device, name) }?;
    match model {
        Model::InfiniHost(chip @ (Chip::Tavor | Chip::ArbelCompat)) => {
            supervise::<Mthca<Tavor>>(function, chip)
        }
        Model::InfiniHost(chip @ (Chip::Arbel | Chip::Sinai)) => {
            supervise::<Mthca<MemFree>>(function, chip)
        }
        Model::ConnectX(generation) => supervise::<Mlx4>(function, generation),
        Model::Mlx5 => supervise::<Mlx5>(function, ()),
    }
}

/// One of the two PCI drivers, which differ only in their name and their table.
struct Driver<const CONNECTX: bool>;

impl<const CONNECTX: bool> kernel::pci::Driver for Driver<CONNECTX> {
    type IdInfo = ();
    type Data<'bound> = KBox<dyn Lifecycle>;
    const ID_TABLE: IdTable<()> = if CONNECTX {
        &CONNECTX_TABLE
    } else {
        &INFINIHOST_TABLE
    };

    fn probe<'bound>(
        device: &'bound Device<Core<'_>>,
        _: Option<&'bound ()>,
    ) -> impl PinInit<KBox<dyn Lifecycle>, Error> + 'bound {
        bind(device)
    }

    /// The PCI core may power the function down before it drops the supervisor.
    fn unbind<'bound>(_: &'bound Device<Core<'_>>, supervisor: Pin<&KBox<dyn Lifecycle>>) {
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
    description: "Mellanox InfiniHost and ConnectX driver",
    license: "GPL",
}
