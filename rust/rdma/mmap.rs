// SPDX-License-Identifier: GPL-2.0

//! The pages of a device that a process may map. Each is an `rdma_user_mmap_entry` of its context.

use crate::{
    bindings::{self, ib_ucontext, rdma_user_mmap_entry},
    device::{shared, Driver},
};
use core::{marker::PhantomData, ptr::NonNull};
use kernel::{
    alloc::flags::__GFP_ZERO,
    error::{from_result, to_result},
    mm::virt::{flags, VmaNew},
    page::{Page, PAGE_SHIFT, PAGE_SIZE},
    pci,
    prelude::*,
    sync::{
        barrier::{smp_mb, Write},
        new_mutex, Arc, Mutex,
    },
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

/// A page of RAM that the driver writes, and that processes may read.
#[pin_data]
pub struct InfoPage {
    page: Page,
    #[pin]
    writing: Mutex<()>,
}

impl InfoPage {
    /// Makes a page of zeros.
    pub fn new() -> Result<Arc<Self>> {
        let page = Page::alloc_page(GFP_KERNEL | __GFP_ZERO)?;
        Arc::pin_init(
            pin_init!(Self { page, writing <- new_mutex!(()) }),
            GFP_KERNEL,
        )
    }

    /// Writes `bytes` at `offset`. Processes see that after all earlier writes.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result {
        let _guard = self.writing.lock();
        smp_mb(Write);
        // SAFETY: `bytes` is valid for its length. The lock keeps other writers out, and no Rust
        // code reads the page. A process that does must expect it to change.
        unsafe { self.page.write_raw(bytes.as_ptr(), offset, bytes.len()) }
    }
}

/// What an entry shows.
enum Shown {
    Io(IoPage),
    Info(Arc<InfoPage>),
}

/// The core counts the references to `core`, and [`free`] frees the box after the last.
#[repr(C)]
struct Entry {
    core: Opaque<rdma_user_mmap_entry>,
    page: Shown,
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
        self.insert(index, Shown::Io(page))
    }

    /// The same for a page of RAM. A process keeps its mapping when the device is removed.
    pub fn offer_info(&mut self, index: usize, page: Arc<InfoPage>) -> Result {
        self.insert(index, Shown::Info(page))
    }

    fn insert(&mut self, index: usize, page: Shown) -> Result {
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
/// `entry` came from [`MmapEntries::insert`], and nothing refers to it any more.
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

fn make_read_only(area: &VmaNew) -> Result {
    area.try_clear_maywrite()
        .and(area.try_clear_mayexec())
        .map_err(|_| EPERM)
}

fn map_info(area: &VmaNew, info: &InfoPage) -> Result {
    // A shared mapping of a file that was opened for reading lacks `SHARED`.
    if area.end() - area.start() != PAGE_SIZE || area.flags() & flags::MAYSHARE == 0 {
        return Err(EINVAL);
    }
    make_read_only(area)?;
    area.set_dontexpand();
    area.set_mixedmap().vm_insert_page(area.start(), &info.page)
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
        // SAFETY: Only `insert` puts entries in a context of ours, `page` never changes, and we hold a
        // reference to the entry.
        let page = match unsafe { &(*entry.cast::<Entry>()).page } {
            Shown::Io(page) => *page,
            Shown::Info(info) => return map_info(area, info).map(|()| 0),
        };
        let frame = frame(&shared.common.parent, page)?;
        if page.mode == MapMode::ReadOnly {
            make_read_only(area)?;
        }
        let combine = page.mode == MapMode::WriteCombining;
        // SAFETY: This is the context's mmap operation, and the frame lies in its device's BAR. The
        // mapping takes a reference of its own to the entry.
        to_result(unsafe { bindings::rdma_user_mmap_page(context, vma, frame, combine, entry) })?;
        Ok(0)
    })
}
