// SPDX-License-Identifier: GPL-2.0

//! Devices: what every driver implements, and registration.

use crate::{
    attr::{DeviceAttr, Guid, PortAttr, PortChange},
    bindings::{self, ib_device, ib_device_ops},
    context::{self, Udata},
    event::DeviceHandle,
    macros::ops,
    mad::TrapAgents,
    mmap::MmapEntries,
    name::{Name, Place, Provider},
    object::Object,
    removal, sysfs,
};
use core::{fmt, ptr::NonNull};
use kernel::{
    error::{from_result, to_result},
    pci,
    prelude::*,
    static_lock_class,
    str::NullTerminatedFormatter,
    sync::{aref::ARef, Arc},
    time::Delta,
};
use kext::work::{Task, Work};

/// A node's description: text, padded with zeros.
pub type NodeDesc = [u8; bindings::IB_DEVICE_NODE_DESC_MAX as usize];

/// A piece of text that identifies a device in sysfs.
#[derive(Clone, Copy)]
pub enum Label {
    /// `fw_ver`.
    FwVer,
    /// `hca_type`.
    HcaType,
    /// `hw_rev`.
    HwRev,
    /// `board_id`.
    BoardId,
}

/// What every device can do. Ports are numbered from 1.
pub trait Driver: Send + Sync + Sized + 'static {
    /// The driver's part of a process's open device.
    type Context: Send + Sync;

    /// Reports the device's attributes. `user` is there for the extended command only.
    fn query_device(&self, user: Option<Udata<'_>>) -> Result<DeviceAttr>;

    /// What a port runs. That must not change while the device is registered.
    fn protocol(&self, port: u8) -> Protocol;

    /// Reports a port's attributes.
    fn query_port(&self, port: u8) -> Result<PortAttr>;

    /// Reads an entry of a port's GID table.
    fn query_gid(&self, _port: u8, _index: u16) -> Result<[u8; 16]> {
        Err(EOPNOTSUPP)
    }

    /// Reads an entry of a port's P_Key table.
    fn query_pkey(&self, port: u8, index: u16) -> Result<u16>;

    /// Changes a port's attributes.
    fn modify_port(&self, _port: u8, _change: PortChange) -> Result {
        Err(EOPNOTSUPP)
    }

    /// Changes the node's description.
    fn set_node_desc(&self, _desc: &NodeDesc) -> Result {
        Err(EOPNOTSUPP)
    }

    /// Writes a label, with no line end.
    fn label(&self, label: Label, out: &mut dyn fmt::Write) -> fmt::Result;

    /// Opens the device for a process, and offers the `pages` that it may map.
    fn alloc_context(&self, data: Udata<'_>, pages: &mut MmapEntries<'_>) -> Result<Self::Context>;

    /// The offset of the offered page that a process gets now for the page offset `asked`. A driver
    /// that has called [`DeviceHandle::revoke_mappings`] must refuse.
    fn mmap_offset(&self, asked: usize) -> Result<usize>;
}

/// What a port runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    /// InfiniBand.
    InfiniBand,
    /// Ethernet, with only raw packet queue pairs.
    RawEthernet,
    /// Those, and RoCE v1.
    RoceV1,
    /// Those, and both versions of RoCE.
    RoceV1V2,
}

impl Protocol {
    /// Whether it has either version of RoCE.
    pub fn is_roce(self) -> bool {
        matches!(self, Self::RoceV1 | Self::RoceV1V2)
    }
}

/// What the core must know before it registers a channel adapter.
pub struct Identity {
    /// The user-space provider.
    pub provider: &'static Provider,
    /// The version of the provider's ABI.
    pub abi_version: u32,
    /// The node's GUID.
    pub node_guid: Guid,
    /// The node's description.
    pub node_desc: NodeDesc,
    /// The number of ports.
    pub ports: u8,
    /// The number of completion vectors.
    pub comp_vectors: u16,
    /// The L_Key that covers all DMA addresses, if the attributes say that there is one.
    pub local_dma_lkey: u32,
}

/// What a device has whatever its driver is.
#[pin_data]
pub(crate) struct Common {
    pub(crate) parent: ARef<pci::Device>,
    pub(crate) handle: Arc<DeviceHandle>,
    #[pin]
    pub(crate) traps: TrapAgents,
    move_watch: Pin<KBox<Work<MoveWatch>>>,
}

#[pin_data]
#[repr(C)]
pub(crate) struct Shared<T> {
    /// It comes first, so that it can be found without knowing `T`.
    #[pin]
    pub(crate) common: Common,
    pub(crate) driver: T,
}

/// The `ib_device` can outlive the registration, so it holds only a pointer to the rest.
type DeviceObject<T> = Object<ib_device, *const Shared<T>>;

/// Whether a [`Builder`] of this module made `device`.
///
/// # Safety
///
/// `device` is registered.
pub(crate) unsafe fn is_ours(device: *mut ib_device) -> bool {
    // SAFETY: By the safety requirement. The operations do not change.
    let operation = unsafe { (*device).ops.enable_driver };
    operation.is_some_and(|operation| operation as usize == enable as usize)
}

/// # Safety
///
/// A [`Builder`] made `device`, which is being registered or is registered during `'a`.
pub(crate) unsafe fn common<'a>(device: *mut ib_device) -> &'a Common {
    // SAFETY: The builder stored a pointer to a `Shared`, which starts with a `Common` and outlives
    // the registration.
    unsafe { &**Object::<ib_device, *const Common>::data(device) }
}

/// # Safety
///
/// A `Builder<T>` made `device`, which is being registered or is registered during `'a`.
pub(crate) unsafe fn shared<'a, T>(device: *mut ib_device) -> &'a Shared<T> {
    // SAFETY: The builder stored the pointer, and what it points to outlives the registration.
    unsafe { &**DeviceObject::<T>::data(device) }
}

/// # Safety
///
/// As for [`shared`].
pub(crate) unsafe fn driver<'a, T>(device: *mut ib_device) -> &'a T {
    // SAFETY: By the safety requirement.
    &unsafe { shared::<T>(device) }.driver
}

/// The `struct device` inside `device`.
pub(crate) fn generic(device: *mut ib_device) -> *mut bindings::device {
    // CAST: Both members of the union start with it.
    device
        .wrapping_byte_add(core::mem::offset_of!(ib_device, __bindgen_anon_1))
        .cast()
}

/// A device that is not registered yet. Each group of verbs adds a method that installs it.
///
/// # Invariants
///
/// `raw` is a `DeviceObject<T>` from `ib_alloc_device` that points to `shared`.
pub struct Builder<T: Driver> {
    raw: NonNull<ib_device>,
    provider: &'static Provider,
    shared: Pin<KBox<Shared<T>>>,
}

// SAFETY: An `ib_device` belongs to no thread, and `T` is `Send`.
unsafe impl<T: Driver> Send for Builder<T> {}

impl<T: Driver> Builder<T> {
    /// Makes a device for `driver`, in the namespace of `place`. `handle` delivers events while the
    /// device is registered. The module must have a [`Client`](crate::client::Client).
    pub fn new(
        module: &'static ThisModule,
        parent: &pci::Device,
        identity: &Identity,
        place: &Place,
        handle: Arc<DeviceHandle>,
        driver: T,
    ) -> Result<Self> {
        let move_watch = Work::new(MoveWatch(handle.clone()), static_lock_class!())?;
        let common = pin_init!(Common {
            parent: parent.into(),
            handle,
            traps <- TrapAgents::new(),
            move_watch,
        });
        let shared = KBox::pin_init(pin_init!(Shared { common <- common, driver }), GFP_KERNEL)?;
        // SAFETY: The size is at least that of an `ib_device`, and `place` holds the namespace.
        let raw = unsafe { bindings::ib_alloc_device(DeviceObject::<T>::SIZE, place.namespace()) };
        let builder = Self {
            raw: NonNull::new(raw).ok_or(ENOMEM)?,
            provider: identity.provider,
            shared,
        };

        let parent: &kernel::device::Device = builder.shared.common.parent.as_ref();
        // SAFETY: The device is new, and nobody else knows of it. `kernel::device::Device` is a
        // transparent wrapper of `struct device`, and `shared` keeps the parent alive.
        let device = unsafe {
            DeviceObject::<T>::init(raw, &*builder.shared)?;
            (*generic(raw)).parent = core::ptr::from_ref(parent).cast_mut().cast();
            &mut *raw
        };
        device.node_type = bindings::RDMA_NODE_IB_CA as u8;
        device.node_guid = identity.node_guid.into();
        device.node_desc = identity.node_desc;
        device.phys_port_cnt = identity.ports.into();
        device.num_comp_vectors = identity.comp_vectors.into();
        device.local_dma_lkey = identity.local_dma_lkey;
        device.ops.owner = module.as_ptr();
        device.ops.driver_id = identity.provider.driver_id;
        device.ops.uverbs_abi_ver = identity.abi_version;
        device.ops.device_group = sysfs::Group::<T>::GROUP;
        device
            .ops
            .set_uverbs_no_driver_id_binding(identity.provider.is_matched_by_pci_id.into());

        Ok(builder.install(true, context::table::<T>()).install(
            true,
            ops! {
                enable_driver: enable,
                query_device: query_device::<T>,
                query_port: query_port::<T>,
                query_gid: query_gid::<T>,
                query_pkey: query_pkey::<T>,
                get_port_immutable: port_immutable::<T>,
                get_link_layer: link_layer::<T>,
                get_dev_fw_str: firmware_version::<T>,
                modify_device: modify_device::<T>,
                modify_port: modify_port::<T>,
            },
        ))
    }

    pub(crate) fn as_raw(&self) -> *mut ib_device {
        self.raw.as_ptr()
    }

    pub(crate) fn install(self, supported: bool, table: &'static ib_device_ops) -> Self {
        if supported {
            // SAFETY: The device is not registered, and the table's operations are those of `T`.
            unsafe { bindings::ib_set_device_ops(self.raw.as_ptr(), table) };
        }
        self
    }

    /// Registers the device, under the name that it last had in `place` if that is free. The core and
    /// its clients call verbs before this returns.
    pub fn register(self, place: &mut Place) -> Result<Registration<T>> {
        let raw = self.raw.as_ptr();
        // SAFETY: The device is set up, and its parent does its DMA. The core refuses a name that is
        // in use before it does anything else, and stores any other. So it is called again only if
        // it has done nothing.
        place.settle(self.provider, |name| unsafe {
            let parent = (*generic(raw)).parent;
            match to_result(bindings::ib_register_device(
                raw,
                name.as_char_ptr(),
                parent,
            )) {
                Err(ENFILE) if Name::of(raw).text().is_empty() => Ok(false),
                result => result.map(|()| true),
            }
        })?;
        let registration = Registration {
            #[cfg(ethernet)]
            devlink_ports: KVec::new(),
            builder: self,
        };
        let common = &registration.builder.shared.common;
        common.traps.started()?;
        common.handle.clients_added();
        Ok(registration)
    }
}

impl<T: Driver> Drop for Builder<T> {
    fn drop(&mut self) {
        self.shared.common.handle.detach();
        self.shared.common.handle.mappings().reset(false);
        // SAFETY: By the type invariant, and the device is not registered. A registration that
        // failed late may have left event work, which holds no reference to the device.
        unsafe {
            bindings::__flush_workqueue(bindings::ib_wq);
            bindings::ib_dealloc_device(self.raw.as_ptr());
        }
    }
}

/// A registered device. Dropping it destroys every object, also those of running processes.
///
/// # Invariants
///
/// The builder's device is registered.
pub struct Registration<T: Driver> {
    #[cfg(ethernet)]
    devlink_ports: KVec<net::devlink::InfiniBandPort>,
    builder: Builder<T>,
}

impl<T: Driver> Registration<T> {
    /// The device's name.
    pub fn name(&self) -> Name {
        // SAFETY: The builder holds a reference to the device.
        unsafe { Name::of(self.builder.raw.as_ptr()) }
    }

    /// Notes the device's name and namespace, so that its next registration can have them.
    pub fn note_place(&self, place: &mut Place) {
        // SAFETY: By the type invariant.
        unsafe { place.note(self.builder.raw.as_ptr(), self.builder.provider) };
    }

    /// Has devlink show `port` as an InfiniBand port of this device.
    #[cfg(ethernet)]
    pub fn show_in(&mut self, port: &net::devlink::Port) -> Result {
        // SAFETY: The result is dropped before the builder, which holds a reference to the device.
        let shown = unsafe { port.show_infiniband(self.builder.raw.as_ptr().cast()) };
        Ok(self.devlink_ports.push(shown, GFP_KERNEL)?)
    }
}

impl<T: Driver> Drop for Registration<T> {
    fn drop(&mut self) {
        let common = &self.builder.shared.common;
        // The core flushes its event work while it unregisters, so no event may come after.
        common.handle.detach();
        // SAFETY: By the type invariant.
        removal::watch(&common.parent, || unsafe {
            bindings::ib_unregister_device(self.builder.raw.as_ptr())
        });
    }
}

/// Tells the handle when a move to another namespace is over, for which the core has no callback.
struct MoveWatch(Arc<DeviceHandle>);

const MOVE_POLL: Delta = Delta::from_millis(100);

impl Task for MoveWatch {
    fn run(&self) -> Option<Delta> {
        if self.0.is_moving() {
            return Some(MOVE_POLL);
        }
        self.0.clients_added();
        None
    }
}

/// Runs when the caches are set up and before any client is added, and so again after each move to
/// another namespace. Its address marks the devices of this module.
///
/// # Safety
///
/// The callback contract.
#[inline(never)]
unsafe extern "C" fn enable(device: *mut ib_device) -> c_int {
    // SAFETY: By the callback contract.
    let common = unsafe { common(device) };
    common.handle.mappings().reset(true);
    // SAFETY: The builder detaches the handle before the device goes.
    if !unsafe { common.handle.adding_clients(device) } {
        common.move_watch.schedule(MOVE_POLL);
    }
    0
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn query_device<T: Driver>(
    device: *mut ib_device,
    attr: *mut bindings::ib_device_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: By the callback contract.
    let (driver, attr, user) = unsafe { (driver::<T>(device), &mut *attr, Udata::from_raw(udata)) };
    from_result(|| {
        *attr = Default::default();
        driver.query_device(user)?.store(attr);
        Ok(0)
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn query_port<T: Driver>(
    device: *mut ib_device,
    port: u32,
    attr: *mut bindings::ib_port_attr,
) -> c_int {
    // SAFETY: By the callback contract.
    let (driver, attr) = unsafe { (driver::<T>(device), &mut *attr) };
    from_result(|| {
        let port = port.try_into()?;
        driver.query_port(port)?.store(attr);
        attr.set_ip_gids(driver.protocol(port).is_roce().into());
        Ok(0)
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn query_gid<T: Driver>(
    device: *mut ib_device,
    port: u32,
    index: c_int,
    gid: *mut bindings::ib_gid,
) -> c_int {
    // SAFETY: By the callback contract.
    from_result(|| unsafe {
        (*gid).raw = driver::<T>(device).query_gid(port.try_into()?, index.try_into()?)?;
        Ok(0)
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn query_pkey<T: Driver>(
    device: *mut ib_device,
    port: u32,
    index: u16,
    pkey: *mut u16,
) -> c_int {
    // SAFETY: By the callback contract.
    from_result(|| unsafe {
        *pkey = driver::<T>(device).query_pkey(port.try_into()?, index)?;
        Ok(0)
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn port_immutable<T: Driver>(
    device: *mut ib_device,
    port: u32,
    immutable: *mut bindings::ib_port_immutable,
) -> c_int {
    // SAFETY: By the callback contract.
    let (driver, immutable) = unsafe { (driver::<T>(device), &mut *immutable) };
    from_result(|| {
        let port = port.try_into()?;
        let attr = driver.query_port(port)?;
        let (raw, mad_size) = (
            bindings::RDMA_CORE_PORT_RAW_PACKET,
            bindings::IB_MGMT_MAD_SIZE,
        );
        let v1 = raw | bindings::RDMA_CORE_PORT_IBA_ROCE;
        let (core_cap_flags, max_mad_size) = match driver.protocol(port) {
            Protocol::InfiniBand => (bindings::RDMA_CORE_PORT_IBA_IB, mad_size),
            Protocol::RawEthernet => (raw, 0),
            Protocol::RoceV1 => (v1, mad_size),
            Protocol::RoceV1V2 => (v1 | bindings::RDMA_CORE_PORT_IBA_ROCE_UDP_ENCAP, mad_size),
        };
        *immutable = bindings::ib_port_immutable {
            pkey_tbl_len: attr.pkey_tbl_len.into(),
            gid_tbl_len: attr.gid_tbl_len.into(),
            core_cap_flags,
            max_mad_size,
        };
        Ok(0)
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn link_layer<T: Driver>(
    device: *mut ib_device,
    port: u32,
) -> bindings::rdma_link_layer {
    // SAFETY: By the callback contract.
    let driver = unsafe { driver::<T>(device) };
    match port.try_into().map(|port| driver.protocol(port)) {
        Ok(Protocol::InfiniBand) => bindings::IB_LINK_LAYER_INFINIBAND,
        Ok(_) => bindings::IB_LINK_LAYER_ETHERNET,
        Err(_) => bindings::IB_LINK_LAYER_UNSPECIFIED,
    }
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn firmware_version<T: Driver>(device: *mut ib_device, text: *mut c_char) {
    const LEN: usize = bindings::IB_FW_VERSION_NAME_MAX as usize;
    let mut buffer = [0; LEN];
    if let Some(mut out) = NullTerminatedFormatter::new(&mut buffer) {
        // SAFETY: By the callback contract.
        let driver = unsafe { driver::<T>(device) };
        // A version that is too long is shown as far as it fits.
        let _ = driver.label(Label::FwVer, &mut out);
    }
    // SAFETY: By the callback contract, `text` has room for `LEN` bytes.
    unsafe { text.cast::<[u8; LEN]>().write(buffer) };
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn modify_device<T: Driver>(
    device: *mut ib_device,
    mask: c_int,
    change: *mut bindings::ib_device_modify,
) -> c_int {
    from_result(|| match mask as u32 {
        0 => Ok(0),
        // SAFETY: By the callback contract. The core leaves `node_desc` to the driver, and reads
        // it with a bound, so a racing reader sees a mixture of two texts at worst.
        bindings::IB_DEVICE_MODIFY_NODE_DESC => unsafe {
            driver::<T>(device).set_node_desc(&(*change).node_desc)?;
            (&raw mut (*device).node_desc).write_volatile((*change).node_desc);
            Ok(0)
        },
        _ => Err(EOPNOTSUPP),
    })
}

/// # Safety
///
/// The callback contract.
unsafe extern "C" fn modify_port<T: Driver>(
    device: *mut ib_device,
    port: u32,
    mask: c_int,
    change: *mut bindings::ib_port_modify,
) -> c_int {
    // SAFETY: By the callback contract.
    let (driver, change) = unsafe { (driver::<T>(device), &*change) };
    let change = PortChange {
        set_caps: change.set_port_cap_mask,
        clear_caps: change.clr_port_cap_mask,
        reset_qkey_counter: mask as u32 & bindings::IB_PORT_RESET_QKEY_CNTR != 0,
    };
    from_result(|| driver.modify_port(port.try_into()?, change).map(|()| 0))
}
