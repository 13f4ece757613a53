// SPDX-License-Identifier: GPL-2.0

//! Interrupt vectors that own their handlers.
//!
//! `kernel::irq::Registration` borrows the vectors that it serves, so one value cannot hold both.
//! A driver that falls back from MSI-X to INTx needs to drop them as one.

use crate::{bindings, pci::Function};
use kernel::{error::to_result, fmt, irq::Handler, prelude::*, str::CString, sync::Arc};

struct Line<H> {
    irq: u32,
    name: CString,
    handler: H,
}

impl<H> Line<H> {
    fn cookie(&self) -> *mut c_void {
        core::ptr::from_ref(self).cast_mut().cast()
    }
}

/// A PCI function's interrupt vectors.
///
/// # Invariants
///
/// The function's vectors are allocated and belong to this value. Each of `lines` is requested,
/// with its own address as the cookie.
pub struct Vectors<H> {
    function: Arc<Function>,
    count: u32,
    shared: bool,
    lines: KVec<KBox<Line<H>>>,
}

impl<H: Handler + Send + 'static> Vectors<H> {
    /// Allocates from `min` to `max` MSI-X vectors.
    pub fn msi_x(function: &Arc<Function>, min: u32, max: u32) -> Result<Self> {
        Self::allocate(function, min, max, bindings::PCI_IRQ_MSIX)
    }

    /// Takes the shared INTx line as the only vector.
    pub fn intx(function: &Arc<Function>) -> Result<Self> {
        Self::allocate(function, 1, 1, bindings::PCI_IRQ_INTX)
    }

    fn allocate(function: &Arc<Function>, min: u32, max: u32, kind: u32) -> Result<Self> {
        // SAFETY: The device is valid and enabled.
        let count = unsafe { bindings::pci_alloc_irq_vectors(function.as_raw(), min, max, kind) };
        to_result(count)?;
        Ok(Self {
            function: function.clone(),
            count: count.unsigned_abs(),
            shared: kind == bindings::PCI_IRQ_INTX,
            lines: KVec::new(),
        })
    }

    /// How many vectors there are.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// Whether this is the INTx line.
    pub fn is_intx(&self) -> bool {
        self.shared
    }

    /// Runs `handler` in hard interrupt context for `vector`, until `self` is dropped.
    pub fn request(&mut self, vector: u32, name: fmt::Arguments<'_>, handler: H) -> Result {
        // SAFETY: The device is valid. The call checks `vector`.
        let irq = unsafe { bindings::pci_irq_vector(self.function.as_raw(), vector) };
        to_result(irq)?;
        let (irq, name) = (irq.unsigned_abs(), CString::try_from_fmt(name)?);
        let flags = if self.shared {
            bindings::IRQF_SHARED as usize
        } else {
            0
        };

        self.lines.push(
            KBox::new(Line { irq, name, handler }, GFP_KERNEL)?,
            GFP_KERNEL,
        )?;
        let line = self.lines.last().ok_or(EINVAL)?;
        // SAFETY: The cookie and the name stay in their box until `drop` has freed the interrupt.
        let result = to_result(unsafe {
            bindings::request_irq(
                irq,
                Some(Self::handle),
                flags,
                line.name.as_char_ptr(),
                line.cookie(),
            )
        });
        if result.is_err() {
            // INVARIANT: Only requested lines stay.
            self.lines.pop();
        }
        result
    }

    /// # Safety
    ///
    /// `cookie` points to a live `Line<H>`.
    unsafe extern "C" fn handle(_irq: c_int, cookie: *mut c_void) -> bindings::irqreturn_t {
        // SAFETY: By the safety requirement.
        let line = unsafe { &*cookie.cast::<Line<H>>() };
        kernel::bindings::irqreturn(line.handler.handle() as u32)
    }
}

impl<H> Drop for Vectors<H> {
    fn drop(&mut self) {
        // Each handler goes while the earlier ones still run, and while the function has its vectors.
        while let Some(line) = self.lines.pop() {
            // SAFETY: By the type invariant. The call waits for a running handler.
            unsafe { bindings::free_irq(line.irq, line.cookie()) };
        }
        // SAFETY: The vectors are ours, and none is requested any more.
        unsafe { bindings::pci_free_irq_vectors(self.function.as_raw()) };
    }
}
