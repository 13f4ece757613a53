// SPDX-License-Identifier: GPL-2.0

//! Open devices and protection domains.

use crate::handle::{readable, status, Handle, PATIENCE};
use crate::sys::*;
use anyhow::{anyhow, ensure, Context as _, Result};
use std::ffi::CStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// An open device.
#[derive(Clone)]
pub struct Context(pub(crate) Rc<Handle<ibv_context>>);

impl Context {
    /// Opens the device `name`, or the first one.
    pub fn open(name: Option<&str>) -> Result<Self> {
        let mut count = 0;
        // SAFETY: `count` is writable.
        let list = unsafe { ibv_get_device_list(&mut count) };
        ensure!(
            !list.is_null(),
            "cannot list the RDMA devices: {}",
            io::Error::last_os_error()
        );
        // SAFETY: The list holds `count` devices, and is freed below, after its last use.
        let devices = unsafe { std::slice::from_raw_parts(list, count as usize) };
        let name_of = |&device| {
            // SAFETY: A device's name is a C string that lives as long as the list.
            unsafe { CStr::from_ptr(ibv_get_device_name(device)) }.to_string_lossy()
        };
        let names: Vec<_> = devices.iter().map(name_of).collect();
        let opened = match names
            .iter()
            .position(|found| name.is_none_or(|name| name == found))
        {
            // SAFETY: The device is from the live list; a context outlives that list.
            Some(at) => unsafe { Handle::new(ibv_open_device(devices[at]), ibv_close_device, &[]) }
                .with_context(|| format!("cannot open {}", names[at])),
            None if names.is_empty() => Err(anyhow!("there is no RDMA device")),
            None => Err(anyhow!(
                "no device '{}'; the choices are {}",
                name.unwrap_or_default(),
                names.join(", ")
            )),
        };
        // SAFETY: Nothing that borrows from the list is used after this.
        unsafe { ibv_free_device_list(list) };
        opened.map(Self)
    }

    /// The device's attributes.
    pub fn attributes(&self) -> io::Result<ibv_device_attr_ex> {
        let mut attributes = Default::default();
        // SAFETY: The context is live, and the input may be null.
        status(unsafe { ibv_query_device_ex(self.0.raw(), std::ptr::null(), &mut attributes) })?;
        Ok(attributes)
    }

    /// Those of an mlx5 device's own attributes that `comp_mask` asks for.
    pub fn mlx5_attributes(&self, comp_mask: u64) -> io::Result<mlx5dv_context> {
        let mut attributes = mlx5dv_context {
            comp_mask,
            ..Default::default()
        };
        // SAFETY: The context is live, and libmlx5 refuses another provider's.
        status(unsafe { mlx5dv_query_device(self.0.raw(), &mut attributes) })?;
        Ok(attributes)
    }

    /// A port's attributes.
    pub fn port(&self, port: u8) -> io::Result<ibv_port_attr> {
        let mut attributes = Default::default();
        // SAFETY: The context is live.
        status(unsafe { ___ibv_query_port(self.0.raw(), port, &mut attributes) })?;
        Ok(attributes)
    }

    /// An entry of a port's GID table.
    pub fn gid(&self, port: u8, index: i32) -> io::Result<[u8; 16]> {
        let mut gid = ibv_gid::default();
        // SAFETY: The context is live.
        status(unsafe { ibv_query_gid(self.0.raw(), port, index, &mut gid) })?;
        // SAFETY: Every view of a GID is plain bytes.
        Ok(unsafe { gid.raw })
    }

    /// The number of completion vectors.
    pub fn vectors(&self) -> i32 {
        self.0.get(|context| context.num_comp_vectors)
    }

    /// The card's clock, in cycles.
    pub fn clock(&self) -> io::Result<u64> {
        let mut values = ibv_values_ex {
            comp_mask: IBV_VALUES_MASK_RAW_CLOCK,
            ..Default::default()
        };
        // SAFETY: The context is live.
        status(unsafe { ibv_query_rt_values_ex(self.0.raw(), &mut values) })?;
        Ok(values.raw_clock.tv_nsec as u64)
    }

    /// The type of the next asynchronous event, if one comes within `limit`.
    pub fn next_event(&self, limit: Duration) -> io::Result<Option<ibv_event_type>> {
        // SAFETY: The descriptor is open as long as the context.
        let fd = unsafe { BorrowedFd::borrow_raw(self.0.get(|context| context.async_fd)) };
        if !readable(fd, limit)? {
            return Ok(None);
        }
        let mut event = ibv_async_event::default();
        // SAFETY: The context is live.
        status(unsafe { ibv_get_async_event(self.0.raw(), &mut event) })?;
        // SAFETY: The event was just read, and is acknowledged once.
        unsafe { ibv_ack_async_event(&mut event) };
        Ok(Some(event.event_type))
    }

    /// Waits for an asynchronous event of type `wanted`, passing over others.
    pub fn expect_event(&self, wanted: ibv_event_type) -> Result<()> {
        // SAFETY: Any number gives a static C string.
        let name = |kind| unsafe { CStr::from_ptr(ibv_event_type_str(kind)) };
        let (deadline, mut others) = (Instant::now() + PATIENCE, Vec::new());
        while let Some(kind) =
            self.next_event(deadline.saturating_duration_since(Instant::now()))?
        {
            if kind == wanted {
                return Ok(());
            }
            others.push(name(kind));
        }
        Err(anyhow!(
            "no event {:?}; those that came are {others:?}",
            name(wanted)
        ))
    }
}

/// A protection domain.
#[derive(Clone)]
pub struct Pd(pub(crate) Rc<Handle<ibv_pd>>);

impl Pd {
    /// Allocates one.
    pub fn new(context: &Context) -> io::Result<Self> {
        // SAFETY: The context is live, and is kept so.
        unsafe {
            Handle::new(
                ibv_alloc_pd(context.0.raw()),
                ibv_dealloc_pd,
                &[context.0.clone()],
            )
        }
        .map(Self)
    }
}
