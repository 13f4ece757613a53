// SPDX-License-Identifier: GPL-2.0

//! The pages of a device that a process may map. Each is an `rdma_user_mmap_entry` of its context.

use crate::{
    bindings::{self, ib_ucontext, rdma_user_mmap_entry},
    device::{shared, Driver},
};
use core::{marker::PhantomData, ptr::NonNull};
use kernel::{
    error::{from_result, to_result},
    mm::virt::VmaNew,
    page::{PAGE_SHIFT, PAGE_SIZE},
    pci,
    prelude::*,
    types::{Opaque, ScopeGuard},
};

/// How a page of device memory is mapped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MapMode {
    /// Uncached.
    Uncached,
    /// Write-combining.
    WriteCombining,
    /// Uncached, and never writable or executable.
    ReadOnly,
}

/// A page of device memory.
#[derive(Clone, Copy)]
pub struct IoPage {
    /// The PCI BAR of the device's parent that holds the page.
    pub bar: u32,
    /// An offset in that BAR which lies in the page.
    pub offset: u64,
    /// How to map it.
    pub mode: MapMode,
}

/// The core counts the references to `core`, and [`free`] frees the box after the last.
#[repr(C)]
struct Entry {
    core: Opaque<rdma_user_mmap_entry>,
    page: IoPage,
}

/// An entry that is in its context's table. Dropping it lets no further mapping find it.
///
/// # Invariants
///
/// The pointer is to the `core` of an inserted [`Entry`], whose first reference this value owns. Its
/// context outlives this value.
pub(crate) struct Offered(NonNull<rdma_user_mmap_entry>);

// SAFETY: An entry can be removed from any thread.
unsafe impl Send for Offered {}

// SAFETY: A shared reference gives access to nothing.
unsafe impl Sync for Offered {}

impl Drop for Offered {
    fn drop(&mut self) {
        // SAFETY: By the type invariant.
        unsafe { bindings::rdma_user_mmap_entry_remove(self.0.as_ptr()) };
    }
}

/// The pages of a context that is being opened. They stay on offer until it is closed.
///
/// # Invariants
///
/// `context` is being allocated during `'a`, and its device has [`free`] as its `mmap_free`.
pub struct MmapEntries<'a> {
    context: *mut ib_ucontext,
    offered: KVec<Offered>,
    _call: PhantomData<&'a ()>,
}

impl MmapEntries<'_> {
    /// # Safety
    ///
    /// The type invariant holds, and `context` outlives what [`Self::into_offered`] returns.
    pub(crate) unsafe fn new(context: *mut ib_ucontext) -> Self {
        Self {
            context,
            offered: KVec::new(),
            _call: PhantomData,
        }
    }

    pub(crate) fn into_offered(self) -> KVec<Offered> {
        self.offered
    }

    /// Lets the process map `page` at the page offset `index`, which must be free.
    pub fn offer(&mut self, index: usize, page: IoPage) -> Result {
        let index = index.try_into()?;
        let core = Opaque::zeroed();
        let entry = KBox::into_raw(KBox::new(Entry { core, page }, GFP_KERNEL)?).cast();
        // SAFETY: By the type invariant, and `entry` is new.
        let inserted = to_result(unsafe {
            bindings::rdma_user_mmap_entry_insert_range(
                self.context,
                entry,
                PAGE_SIZE,
                index,
                index,
            )
        });
        // SAFETY: After a failure the core has no reference to the entry.
        inserted.inspect_err(|_| unsafe { free(entry) })?;
        // INVARIANT: It was inserted just now.
        let offered = Offered(NonNull::new(entry).ok_or(EINVAL)?);
        Ok(self.offered.push(offered, GFP_KERNEL)?)
    }
}

/// # Safety
///
/// `entry` came from [`MmapEntries::offer`], and nothing refers to it any more.
pub(crate) unsafe extern "C" fn free(entry: *mut rdma_user_mmap_entry) {
    // SAFETY: By the safety requirement, it is the first member of a boxed `Entry`.
    drop(unsafe { KBox::from_raw(entry.cast::<Entry>()) });
}

/// The number of the page frame that is `page` of `parent`.
fn frame(parent: &pci::Device, page: IoPage) -> Result<usize> {
    if page.offset >= parent.resource_len(page.bar)? {
        return Err(EINVAL);
    }
    Ok(((parent.resource_start(page.bar)? + page.offset) >> PAGE_SHIFT).try_into()?)
}

/// # Safety
///
/// The callback contract.
pub(crate) unsafe extern "C" fn mmap<T: Driver>(
    context: *mut ib_ucontext,
    vma: *mut bindings::vm_area_struct,
) -> c_int {
    // SAFETY: By the callback contract, and the area is still being set up.
    let (shared, area, asked) = unsafe {
        (
            shared::<T>((*context).device),
            VmaNew::from_raw(vma),
            (*vma).vm_pgoff,
        )
    };
    from_result(|| {
        // SAFETY: This is the mmap operation.
        if !unsafe { shared.common.handle.mappings().admit() } {
            return Err(EIO);
        }
        let index = shared.driver.mmap_offset(asked)?;
        // SAFETY: By the callback contract. The call takes any offset.
        let entry = unsafe { bindings::rdma_user_mmap_entry_get_pgoff(context, index) };
        let entry = NonNull::new(entry).ok_or(EINVAL)?.as_ptr();
        // SAFETY: The call above took this reference.
        let _reference = ScopeGuard::new(|| unsafe { bindings::rdma_user_mmap_entry_put(entry) });
        // SAFETY: Only `offer` inserts entries in a context of ours, and `page` never changes.
        let page = unsafe { (*entry.cast::<Entry>()).page };

        let frame = frame(&shared.common.parent, page)?;
        if page.mode == MapMode::ReadOnly {
            area.try_clear_maywrite()
                .and(area.try_clear_mayexec())
                .map_err(|_| EPERM)?;
        }
        let combine = page.mode == MapMode::WriteCombining;
        // SAFETY: This is the context's mmap operation, and the frame lies in its device's BAR. The
        // mapping takes a reference of its own to the entry.
        to_result(unsafe { bindings::rdma_user_mmap_page(context, vma, frame, combine, entry) })?;
        Ok(0)
    })
}
