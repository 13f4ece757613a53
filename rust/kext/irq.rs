// SPDX-License-Identifier: GPL-2.0

//! Interrupt vectors that own their handlers.
//!
//! `kernel::irq::Registration` borrows the vectors that it serves, so one value cannot hold both.
//! A driver that falls back from MSI-X to INTx needs to drop them as one.

mod directory;

pub use directory::{Directory, Entry};

use crate::{bindings, lock::ReadSection, pci::Function};
use core::marker::PhantomData;
use kernel::{
    error::to_result,
    fmt,
    irq::IrqReturn,
    prelude::*,
    str::CString,
    sync::{new_mutex, Arc, Mutex},
};

/// One vector's interrupt. It has at most one handler, which never runs twice at once. That can use data
/// with no lock, if whoever frees the data first hides it and then calls [`Line::synchronize`].
///
/// # Invariants
///
/// While the handler can run, `irq` has its number. A number that it has is allocated.
#[pin_data]
pub struct Line {
    #[pin]
    irq: Mutex<Option<u32>>,
}

impl Line {
    /// Sleeps until a handler that runs now has returned. The next sees all that came before this call.
    pub fn synchronize(&self) {
        let held = self.irq.lock();
        if let Some(irq) = *held {
            // SAFETY: By the type invariant.
            unsafe { bindings::wait_for_irq_handler(irq) };
        }
    }
}

/// Shows that its holder is the handler of a [`Line`], which has not returned during `'a`.
#[derive(Clone, Copy)]
pub struct Running<'a>(&'a Line, PhantomData<*mut ()>);

impl<'a> Running<'a> {
    /// Whether it is the handler of `line`.
    #[inline(always)]
    pub fn is_of(self, line: *const Line) -> bool {
        core::ptr::eq(self.0, line)
    }

    /// A handler runs with interrupts disabled, or as a thread with bottom halves disabled.
    #[inline(always)]
    pub fn section(self) -> ReadSection<'a> {
        ReadSection::assume()
    }
}

/// What serves a vector, in hard interrupt context.
pub trait Handler: Send + Sync + 'static {
    /// Returns whether the interrupt was its device's.
    fn handle(&self, running: Running<'_>) -> IrqReturn;
}

struct Action<H> {
    irq: u32,
    line: Arc<Line>,
    name: CString,
    handler: H,
}

impl<H> Action<H> {
    fn cookie(&self) -> *mut c_void {
        core::ptr::from_ref(self).cast_mut().cast()
    }
}

/// A PCI function's interrupt vectors.
///
/// # Invariants
///
/// The function's vectors are allocated and belong to this value. Each of `actions` is requested,
/// with its own address as the cookie.
pub struct Vectors<H> {
    function: Arc<Function>,
    shared: bool,
    lines: KVec<Arc<Line>>,
    actions: KVec<KBox<Action<H>>>,
}

impl<H: Handler> Vectors<H> {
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
        let mut this = Self {
            function: function.clone(),
            shared: kind == bindings::PCI_IRQ_INTX,
            lines: KVec::new(),
            actions: KVec::new(),
        };
        for _ in 0..count {
            let line = Arc::pin_init(pin_init!(Line { irq <- new_mutex!(None) }), GFP_KERNEL)?;
            this.lines.push(line, GFP_KERNEL)?;
        }
        Ok(this)
    }

    /// The interrupt of `vector`.
    pub fn line(&self, vector: u32) -> Result<Arc<Line>> {
        self.lines.get(vector as usize).cloned().ok_or(EINVAL)
    }

    /// How many vectors there are.
    pub fn count(&self) -> u32 {
        self.lines.len() as u32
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

        let line = self.line(vector)?;
        if line.irq.lock().replace(irq).is_some() {
            return Err(EBUSY);
        }
        let action = KBox::new(
            Action {
                irq,
                line,
                name,
                handler,
            },
            GFP_KERNEL,
        )?;
        self.actions.push(action, GFP_KERNEL)?;
        let action = self.actions.last().ok_or(EINVAL)?;
        // SAFETY: The cookie and the name stay in their box until `drop` has freed the interrupt.
        let result = to_result(unsafe {
            bindings::request_irq(
                irq,
                Some(Self::handle),
                flags,
                action.name.as_char_ptr(),
                action.cookie(),
            )
        });
        if result.is_err() {
            // INVARIANT: Only requested actions stay.
            self.actions.pop();
        }
        result
    }

    /// # Safety
    ///
    /// `cookie` points to a live `Action<H>`.
    unsafe extern "C" fn handle(_irq: c_int, cookie: *mut c_void) -> bindings::irqreturn_t {
        // SAFETY: By the safety requirement.
        let Action { line, handler, .. } = unsafe { &*cookie.cast::<Action<H>>() };
        kernel::bindings::irqreturn(handler.handle(Running(line, PhantomData)) as u32)
    }
}

impl<H> Drop for Vectors<H> {
    fn drop(&mut self) {
        // Each handler goes while the earlier ones still run, and while the function has its vectors.
        while let Some(action) = self.actions.pop() {
            // SAFETY: By the type invariant. The call waits for a running handler.
            unsafe { bindings::free_irq(action.irq, action.cookie()) };
        }
        self.lines.iter().for_each(|line| *line.irq.lock() = None);
        // SAFETY: The vectors are ours, and none is requested any more.
        unsafe { bindings::pci_free_irq_vectors(self.function.as_raw()) };
    }
}
