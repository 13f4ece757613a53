// SPDX-License-Identifier: GPL-2.0

//! Read-only files in debugfs that keep their module loaded while they are open.
//!
//! Those of `kernel::debugfs` name no owner. Closing one after its module has gone would call through
//! a table that has been freed.

use crate::bindings;
use core::{fmt, marker::PhantomData};
use kernel::{prelude::*, seq_file::SeqFile, ModuleMetadata};

/// Only root may read a file.
const MODE: u16 = 0o400;

/// What a file shows.
struct Content<T> {
    data: T,
    show: fn(&T, &mut fmt::Formatter<'_>) -> fmt::Result,
}

impl<T> fmt::Display for Content<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.show)(&self.data, f)
    }
}

/// The operations of a file of module `M` whose private data is a `Content<T>`.
struct Operations<M, T>(PhantomData<(M, T)>);

impl<M: ModuleMetadata, T> Operations<M, T> {
    const TABLE: &'static bindings::file_operations = &bindings::file_operations {
        owner: kernel::module::this_module::<M>().as_ptr(),
        open: Some(Self::open),
        read: Some(bindings::seq_read),
        llseek: Some(bindings::seq_lseek),
        release: Some(bindings::single_release),
        ..pin_init::zeroed()
    };

    /// # Safety
    ///
    /// debugfs calls it to open a file that has this table.
    unsafe extern "C" fn open(inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: By the safety requirement both are valid, and the data is what `show` expects.
        unsafe { bindings::single_open(file, Some(Self::show), (*inode).i_private) }
    }

    /// # Safety
    ///
    /// `file` was opened by [`Self::open`], and debugfs is serving a read or a seek on it.
    unsafe extern "C" fn show(file: *mut bindings::seq_file, _: *mut c_void) -> c_int {
        // SAFETY: By the safety requirement. Removing the file waits for that call, and lets no other
        // begin. Only then is the content freed.
        let (out, content) = unsafe {
            (
                SeqFile::from_raw(file),
                &*(*file).private.cast::<Content<T>>(),
            )
        };
        out.call_printf(format_args!("{content}"));
        0
    }
}

/// A folder at the top of debugfs, which belongs to module `M`. Dropping it waits for its readers.
///
/// As with all of debugfs, a folder or a file that cannot be made is no error.
///
/// # Invariants
///
/// `dentry` came from `debugfs_create_dir`. `contents` has the private data of all files in it.
pub struct Folder<M> {
    dentry: *mut bindings::dentry,
    contents: KVec<KBox<dyn Send + Sync>>,
    _module: PhantomData<fn(M)>,
}

// SAFETY: A folder can be removed from any thread, and its contents are `Send`.
unsafe impl<M> Send for Folder<M> {}

impl<M: ModuleMetadata> Folder<M> {
    /// Makes an empty folder.
    pub fn new(name: &CStr) -> Self {
        Self {
            // SAFETY: `name` is a C string, which the call copies.
            dentry: unsafe { bindings::debugfs_new_folder(name.as_char_ptr()) },
            contents: KVec::new(),
            _module: PhantomData,
        }
    }

    /// Adds a file that has what `show` writes of `data`.
    pub fn file<T: Send + Sync + 'static>(
        &mut self,
        name: &CStr,
        data: T,
        show: fn(&T, &mut fmt::Formatter<'_>) -> fmt::Result,
    ) -> Result {
        self.contents
            .push(KBox::new(Content { data, show }, GFP_KERNEL)?, GFP_KERNEL)?;
        let content = core::ptr::from_ref(&**self.contents.last().ok_or(EINVAL)?);
        let (name, table) = (name.as_char_ptr(), Operations::<M, T>::TABLE);
        // SAFETY: The call takes any result of `debugfs_create_dir` for a parent. The table expects a
        // `Content<T>`, and this one stays in its box until the folder has been removed.
        unsafe {
            bindings::debugfs_new_file(name, MODE, self.dentry, content.cast_mut().cast(), table)
        };
        Ok(())
    }
}

impl<M> Drop for Folder<M> {
    fn drop(&mut self) {
        // SAFETY: By the type invariant.
        unsafe { bindings::debugfs_remove_folder(self.dentry) };
    }
}
