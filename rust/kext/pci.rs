// SPDX-License-Identifier: GPL-2.0

//! An enabled PCI function, and resets that the PCI core does not know of.

use crate::{bindings, dma::Pool};
use kernel::{
    device::{self, Bound, Core},
    dma::{Device as _, DmaMask},
    error::to_result,
    pci,
    prelude::*,
    sync::{aref::ARef, new_mutex, Arc, Mutex},
};

/// Where a memory BAR lies. One that is absent has size 0.
#[derive(Clone, Copy, Default)]
pub struct Bar {
    /// The physical address.
    pub start: u64,
    /// The size in bytes.
    pub size: u64,
}

/// An entry of a [`KeptList`].
struct Kept<T: ?Sized> {
    next: Option<KBox<Kept<dyn Send>>>,
    _memory: T,
}

/// It may grow to all of a job's regions, so it needs no large allocation and no deep recursion.
#[derive(Default)]
struct KeptList(Option<KBox<Kept<dyn Send>>>);

impl KeptList {
    /// If there is no room to list `memory`, it is leaked.
    fn push<T: Send + 'static>(&mut self, memory: T) {
        // Reclaiming memory could wait for storage that lies behind this very device.
        let Ok(room) = KBox::<Kept<T>>::new_uninit(GFP_ATOMIC | __GFP_NOWARN) else {
            return core::mem::forget(memory);
        };
        let entry = Kept {
            next: self.0.take(),
            _memory: memory,
        };
        let entry: KBox<Kept<T>> = KBox::write(room, entry);
        self.0 = Some(entry);
    }

    /// Dropping the list otherwise leaks what it holds.
    fn free(mut self) {
        while let Some(mut entry) = self.0.take() {
            self.0 = entry.next.take();
        }
    }
}

impl Drop for KeptList {
    fn drop(&mut self) {
        core::mem::forget(self.0.take());
    }
}

/// What becomes of DMA memory that its owner has finished with.
enum Disposal {
    Free,
    /// The device may still have its address.
    Keep(KeptList),
    /// The function has been released, and its mappings may be another driver's.
    Leak,
}

/// A PCI function that is enabled, with its BARs claimed and 64-bit DMA set up.
///
/// # Invariants
///
/// Unless `disposal` is `Leak`, the device is bound and enabled, and its regions are requested.
#[pin_data(PinnedDrop)]
pub struct Function {
    device: ARef<pci::Device>,
    /// It has pages only while buffers do, so `disposal` rules those too.
    pub(crate) pool: Arc<Pool>,
    #[pin]
    disposal: Mutex<Disposal>,
}

fn as_raw(device: &pci::Device) -> *mut bindings::pci_dev {
    // CAST: `pci::Device` is a transparent wrapper of `Opaque<pci_dev>`.
    core::ptr::from_ref(device).cast_mut().cast()
}

impl Function {
    /// Enables `device`, with bus mastering off.
    ///
    /// # Safety
    ///
    /// The device has no DMA mapping yet. The result is released or dropped before the device is
    /// unbound, and not while a [`Buffer`](crate::dma::Buffer) is being made for it.
    pub unsafe fn enable(device: &pci::Device<Core<'_>>, name: &'static CStr) -> Result<Arc<Self>> {
        let memory = kernel::sync::UniqueArc::new_uninit(GFP_KERNEL)?;
        let pool = Pool::new()?;
        // SAFETY: By the safety requirement, no mapping is being made.
        unsafe {
            device.dma_set_mask_and_coherent(DmaMask::new::<64>())?;
            device.dma_set_max_seg_size(1 << 30);
        }
        device.enable_device_mem()?;
        let raw = as_raw(device);
        // SAFETY: The device is valid, and `name` is static.
        let claimed = unsafe { bindings::pci_request_regions(raw, name.as_char_ptr()) };
        if let Err(error) = to_result(claimed) {
            // SAFETY: The device was enabled above.
            unsafe { bindings::pci_disable_device(raw) };
            return Err(error);
        }
        let Ok(function) = memory.pin_init_with(pin_init!(Self {
            device: device.into(),
            pool,
            disposal <- new_mutex!(Disposal::Free),
        }));
        function.set_master(false);
        Ok(function.into())
    }

    /// Turns bus mastering off and gives the function up, whoever still refers to it. Memory that is
    /// still kept is leaked, as the next driver may allow DMA before it resets the device.
    pub fn release(&self) {
        let mut disposal = self.disposal.lock();
        if let Disposal::Leak = *disposal {
            return;
        }
        self.set_master(false);
        *disposal = Disposal::Leak;
        // SAFETY: By the type invariant.
        unsafe {
            bindings::pci_release_regions(self.as_raw());
            bindings::pci_disable_device(self.as_raw());
        }
    }

    /// Makes [`Self::dispose`] keep all memory, until [`Self::free_kept_memory`].
    pub fn keep_memory(&self) {
        let mut disposal = self.disposal.lock();
        if let Disposal::Free = *disposal {
            *disposal = Disposal::Keep(KeptList::default());
        }
    }

    /// Whether memory is being kept.
    pub fn keeps_memory(&self) -> bool {
        matches!(*self.disposal.lock(), Disposal::Keep(_))
    }

    /// Frees what has been kept, and keeps no more.
    pub fn free_kept_memory(&self) {
        let mut disposal = self.disposal.lock();
        if let Disposal::Keep(kept) = &mut *disposal {
            let kept = core::mem::take(kept);
            *disposal = Disposal::Free;
            drop(disposal);
            kept.free();
        }
    }

    /// Drops `memory`, which is mapped for this function's DMA, as soon as that is allowed.
    pub fn dispose<T: Send + 'static>(&self, memory: T) {
        let mut disposal = self.disposal.lock();
        match &mut *disposal {
            Disposal::Free => {
                drop(disposal);
                drop(memory);
            }
            Disposal::Keep(kept) => kept.push(memory),
            Disposal::Leak => core::mem::forget(memory),
        }
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::pci_dev {
        as_raw(&self.device)
    }

    /// The PCI device.
    pub fn pci(&self) -> &pci::Device {
        &self.device
    }

    /// The generic device.
    pub fn device(&self) -> &device::Device {
        self.pci().as_ref()
    }

    /// The generic device, for making DMA memory. It is refused while memory is kept, or a caller
    /// that kept failing would pile it up.
    pub(crate) fn for_allocating(&self) -> Result<&device::Device<Bound>> {
        let Disposal::Free = *self.disposal.lock() else {
            return Err(EIO);
        };
        // SAFETY: By the type invariant, and the promise to `enable` that the release does not come
        // while a buffer is made.
        Ok(unsafe { self.device().as_bound() })
    }

    /// Memory BAR `index`.
    pub fn bar(&self, index: u32) -> Bar {
        // SAFETY: The device is valid, and its resources do not change while it is bound.
        let resources = unsafe { &(*self.as_raw()).resource };
        match resources.get(index as usize) {
            Some(bar) if bar.flags & bindings::IORESOURCE_MEM as usize != 0 => Bar {
                start: bar.start,
                size: self.device.resource_len(index).unwrap_or(0),
            },
            _ => Bar::default(),
        }
    }

    /// Allows or forbids DMA. Writes that the function has begun arrive before this returns.
    pub fn set_master(&self, on: bool) {
        let set = if on {
            bindings::pci_set_master
        } else {
            bindings::pci_clear_master
        };
        let mut command = 0;
        // SAFETY: The device is valid, and so is `command`.
        unsafe {
            set(self.as_raw());
            // The answer to a read cannot overtake them.
            bindings::pci_read_config_word(
                self.as_raw(),
                bindings::PCI_COMMAND as c_int,
                &mut command,
            );
        }
    }

    /// Resets the function by FLR, and waits until it answers. Its configuration is lost.
    pub fn reset(&self) -> Result {
        // SAFETY: The device is valid. The call checks that it has FLR.
        to_result(unsafe { bindings::pcie_reset_flr(self.as_raw(), false) })
    }

    /// Whether the device has other functions.
    pub fn has_siblings(&self) -> bool {
        // SAFETY: The device is valid.
        unsafe { bindings::pci_has_siblings(self.as_raw()) }
    }

    /// Raises the size of DMA reads to the most that PCI-X or PCI Express allows.
    pub fn maximise_reads(&self) -> Result {
        let raw = self.as_raw();
        // SAFETY: The device is valid, and each call checks its value.
        to_result(unsafe {
            match bindings::pcix_get_max_mmrbc(raw) {
                size @ 1.. => bindings::pcix_set_mmrbc(raw, size),
                _ => bindings::pcie_set_readrq(raw, 4096),
            }
        })
    }

    /// Saves the function's configuration space.
    pub fn save_config(&self) -> Result<SavedConfig> {
        SavedConfig::new(&self.device)
    }

    /// Saves the configuration space of the bridge above, if it has this vendor and `device_id`.
    pub fn save_bridge_config(&self, device_id: u16) -> Result<Option<SavedConfig>> {
        // SAFETY: The device is valid. A bridge outlives the devices below it, and `pci::Device`
        // is a transparent wrapper of `pci_dev`.
        let bridge = unsafe {
            bindings::pci_upstream_bridge(self.as_raw())
                .cast::<pci::Device>()
                .as_ref()
        };
        bridge
            .filter(|bridge| {
                bridge.vendor_id() == self.device.vendor_id() && bridge.device_id() == device_id
            })
            .map(SavedConfig::new)
            .transpose()
    }
}

#[pinned_drop]
impl PinnedDrop for Function {
    fn drop(self: Pin<&mut Self>) {
        self.release();
    }
}

/// A device's configuration space, kept across a reset.
pub struct SavedConfig {
    device: ARef<pci::Device>,
    /// The offset and value of each word that is written back whatever it reads as: the header
    /// after the command register, and a PCI-X bridge's split transaction controls. The PCI core
    /// skips a word that looks right, and a hypervisor shows its own copy of the BARs.
    words: KVec<(c_int, u32)>,
}

impl SavedConfig {
    fn new(device: &pci::Device) -> Result<Self> {
        let raw = as_raw(device);
        let mut saved = Self {
            device: device.into(),
            words: KVec::new(),
        };
        // SAFETY: The device is valid.
        let (is_bridge, pcix) = unsafe {
            to_result(bindings::pci_save_state(raw))?;
            (
                !(*raw).subordinate.is_null(),
                c_int::from(bindings::pci_find_capability(
                    raw,
                    bindings::PCI_CAP_ID_PCIX as c_int,
                )),
            )
        };
        let split_controls = (pcix + 8..pcix + 16).filter(|_| is_bridge && pcix != 0);
        for offset in Iterator::chain(split_controls, 8..64).step_by(4) {
            saved.words.push((offset, saved.read(offset)), GFP_KERNEL)?;
        }
        Ok(saved)
    }

    /// Reads a word. A failed read gives all ones.
    fn read(&self, offset: c_int) -> u32 {
        let mut value = u32::MAX;
        // SAFETY: The device is valid, and so is `value`.
        unsafe { bindings::pci_read_config_dword(as_raw(&self.device), offset, &mut value) };
        value
    }

    /// Whether the device answers configuration reads.
    pub fn is_present(&self) -> bool {
        self.read(0) != u32::MAX
    }

    /// Writes the saved state back if memory decoding is off, as it is after a reset.
    pub fn restore_if_cleared(&self) {
        if self.read(bindings::PCI_COMMAND as c_int) & bindings::PCI_COMMAND_MEMORY == 0 {
            self.restore();
        }
    }

    /// Writes the saved state back.
    pub fn restore(&self) {
        let raw = as_raw(&self.device);
        for &(offset, value) in &self.words {
            // SAFETY: The device is valid, and the value is the one that the register had.
            unsafe { bindings::pci_write_config_dword(raw, offset, value) };
        }
        // SAFETY: The device is valid, and `new` saved its state.
        unsafe { bindings::pci_restore_state(raw) };
    }
}
