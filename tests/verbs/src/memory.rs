// SPDX-License-Identifier: GPL-2.0

//! Memory that a card may write at any time, and its regions and windows.

use crate::device::Pd;
use crate::handle::{status, Handle};
use crate::sys::*;
use rustix::mm::{mmap_anonymous, munmap, MapFlags, ProtFlags};
use std::io;
use std::ops::Range;
use std::rc::Rc;

/// The size of an ordinary page.
pub fn page_size() -> usize {
    rustix::param::page_size()
}

/// Whole pages, reached only by copying.
///
/// # Invariants
///
/// `start` is a writable mapping of `length` bytes that this value owns.
pub struct Buffer {
    start: *mut u8,
    length: usize,
}

impl Buffer {
    fn map(length: usize, flags: MapFlags) -> io::Result<Rc<Self>> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: The kernel picks the address, so nothing is replaced.
        let start = unsafe { mmap_anonymous(std::ptr::null_mut(), length, protection, flags) }?;
        Ok(Rc::new(Self {
            start: start.cast(),
            length,
        }))
    }

    /// Zeroed ordinary pages.
    pub fn new(length: usize) -> io::Result<Rc<Self>> {
        Self::map(length, MapFlags::PRIVATE)
    }

    /// Zeroed huge pages of 2 MiB.
    pub fn huge(length: usize) -> io::Result<Rc<Self>> {
        Self::map(
            length,
            MapFlags::PRIVATE | MapFlags::HUGETLB | MapFlags::HUGE_2MB,
        )
    }

    /// The address of its first byte.
    pub fn address(&self) -> u64 {
        self.start as u64
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.length
    }

    fn at(&self, range: &Range<usize>) -> *mut u8 {
        assert!(
            range.start <= range.end && range.end <= self.length,
            "{range:?} is outside the buffer"
        );
        self.start.wrapping_add(range.start)
    }

    /// Copies `bytes` in.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let to = self.at(&(offset..offset + bytes.len()));
        // SAFETY: `at` checked the range, and no slice of the mapping exists to overlap it.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    /// Copies `range` out.
    pub fn read(&self, range: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        // SAFETY: `at` checked the range, and `bytes` is as long.
        unsafe {
            self.at(&range)
                .copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len())
        };
        bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: By the invariants.
        unsafe { munmap(self.start.cast(), self.length) }.expect("the mapping is whole");
    }
}

/// A memory region.
pub struct Mr {
    pub(crate) handle: Rc<Handle<ibv_mr>>,
    /// The address by which the card knows the region's first byte.
    pub iova: u64,
    /// What a re-registration made it depend on.
    later_parents: Vec<(Pd, Rc<Buffer>)>,
}

impl Mr {
    /// Registers all of `buffer` under its own address.
    pub fn new(pd: &Pd, buffer: &Rc<Buffer>, access: u32) -> io::Result<Self> {
        Self::at(pd, buffer, 0..buffer.length, buffer.address(), access)
    }

    /// Registers `range` of `buffer` under the address `iova`.
    pub fn at(
        pd: &Pd,
        buffer: &Rc<Buffer>,
        range: Range<usize>,
        iova: u64,
        access: u32,
    ) -> io::Result<Self> {
        // SAFETY: The domain and the range are live, and are kept so.
        let handle = unsafe {
            let mr = ibv_reg_mr_iova2(
                pd.0.raw(),
                buffer.at(&range).cast(),
                range.len(),
                iova,
                access,
            );
            Handle::new(mr, ibv_dereg_mr, &[pd.0.clone(), buffer.clone()])
        }?;
        Ok(Self {
            handle,
            iova,
            later_parents: Vec::new(),
        })
    }

    /// Changes those of the region's domain, memory and access rights that `flags` names.
    pub fn reregister(
        &mut self,
        flags: u32,
        pd: &Pd,
        buffer: &Rc<Buffer>,
        access: u32,
    ) -> io::Result<()> {
        self.later_parents.push((pd.clone(), buffer.clone()));
        let access = if flags & IBV_REREG_MR_CHANGE_ACCESS == 0 {
            0
        } else {
            access as i32
        };
        let (mr, start) = (self.handle.raw(), buffer.start.cast());
        // SAFETY: The region, the domain and the buffer are live, and are kept so.
        status(unsafe { ibv_rereg_mr(mr, flags as i32, pd.0.raw(), start, buffer.length, access) })
            .map_err(|_| io::Error::last_os_error())?;
        if flags & IBV_REREG_MR_CHANGE_TRANSLATION != 0 {
            self.iova = buffer.address();
        }
        Ok(())
    }

    /// A scatter entry for `range` of the region, which need not lie within it.
    pub fn sge(&self, range: Range<usize>) -> ibv_sge {
        let addr = self.iova.wrapping_add(range.start as u64);
        ibv_sge {
            addr,
            length: range.len() as u32,
            lkey: self.handle.get(|mr| mr.lkey),
        }
    }

    /// The address and key by which a peer reaches `offset` in the region.
    pub fn remote(&self, offset: usize) -> (u64, u32) {
        (
            self.iova.wrapping_add(offset as u64),
            self.handle.get(|mr| mr.rkey),
        )
    }
}

/// A memory window.
pub struct Mw(pub(crate) Rc<Handle<ibv_mw>>);

impl Mw {
    /// Allocates one of type `kind`.
    pub fn new(pd: &Pd, kind: ibv_mw_type) -> io::Result<Self> {
        // SAFETY: The domain is live, and is kept so.
        unsafe {
            Handle::new(
                ibv_alloc_mw(pd.0.raw(), kind),
                ibv_dealloc_mw,
                &[pd.0.clone()],
            )
        }
        .map(Self)
    }

    /// Its key, which binding a type 1 window changes.
    pub fn rkey(&self) -> u32 {
        self.0.get(|mw| mw.rkey)
    }
}
