// SPDX-License-Identifier: GPL-2.0

//! Ownership of libibverbs objects, and its ways of reporting errors.

use rustix::event::{poll, PollFd, PollFlags, Timespec};
use std::any::Any;
use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::rc::Rc;
use std::time::Duration;

/// The longest wait for something that must happen.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

type Destroy<T> = unsafe extern "C" fn(*mut T) -> c_int;

/// Owns an object, and keeps alive those that it was made from.
///
/// # Invariants
///
/// `object` is live, and `destroy` is its destructor.
pub(crate) struct Handle<T> {
    object: NonNull<T>,
    destroy: Destroy<T>,
    _parents: Vec<Rc<dyn Any>>,
}

impl<T> Handle<T> {
    /// Takes what a constructor returned; null is an error in `errno`.
    ///
    /// # Safety
    ///
    /// `object` must be null, or a new object that `destroy` destroys and that stays valid while
    /// `parents` live.
    pub(crate) unsafe fn new(
        object: *mut T,
        destroy: Destroy<T>,
        parents: &[Rc<dyn Any>],
    ) -> io::Result<Rc<Self>> {
        let object = NonNull::new(object).ok_or_else(io::Error::last_os_error)?;
        Ok(Rc::new(Self {
            object,
            destroy,
            _parents: parents.into(),
        }))
    }

    /// The object, which is live as long as `self`.
    pub(crate) fn raw(&self) -> *mut T {
        self.object.as_ptr()
    }

    /// Reads from the object.
    pub(crate) fn get<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        // SAFETY: The object is live, and an `Rc` keeps it to this thread.
        read(unsafe { self.object.as_ref() })
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariants; nothing uses the object afterwards.
        if let Err(error) = status(unsafe { (self.destroy)(self.raw()) }) {
            let kind = std::any::type_name::<T>();
            assert!(
                std::thread::panicking(),
                "cannot destroy an {kind}: {error}"
            );
        }
    }
}

/// Most calls return an errno, but some providers return -1 for a refused work request.
pub(crate) fn status(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(code)),
        _ => Err(io::Error::other(format!("libibverbs returned {code}"))),
    }
}

/// Whether `fd` becomes readable within `limit`.
pub(crate) fn readable(fd: BorrowedFd<'_>, limit: Duration) -> io::Result<bool> {
    let limit = Timespec::try_from(limit).map_err(io::Error::other)?;
    Ok(poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&limit))? > 0)
}
