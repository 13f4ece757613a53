// SPDX-License-Identifier: GPL-2.0

//! Commands sent straight to a uverbs device, with lengths and driver data that libibverbs would
//! never send.

use crate::abi::*;
use anyhow::{Context, Result};
use rustix::mm::{mmap, munmap, MapFlags, ProtFlags};
use std::fs::{self, File};
use std::io::{self, Write};
use std::marker::PhantomData;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A structure of the ABI.
///
/// # Safety
///
/// It has no padding, and any bytes are a value of it.
pub unsafe trait Plain: Default {
    /// Its bytes.
    fn bytes(&self) -> &[u8] {
        // SAFETY: Without padding, every byte is initialised.
        unsafe { std::slice::from_raw_parts((&raw const *self).cast(), size_of::<Self>()) }
    }

    /// The value that starts with `bytes`, and is zero beyond them.
    fn from_prefix(bytes: &[u8]) -> Self {
        let mut value = Self::default();
        let length = bytes.len().min(size_of::<Self>());
        // SAFETY: Both hold `length` bytes, and any bytes are a value.
        unsafe {
            bytes
                .as_ptr()
                .copy_to_nonoverlapping((&raw mut value).cast(), length)
        };
        value
    }
}

macro_rules! plain {
    ($($name:ident)*) => {$(
        // SAFETY: The uverbs ABI is made of integers, and spells out its padding.
        unsafe impl Plain for $name {}
    )*};
}

plain! {
    u32 u64 ib_uverbs_attr ib_uverbs_ioctl_hdr ib_uverbs_cmd_hdr ib_uverbs_ex_cmd_hdr
    ib_uverbs_get_context ib_uverbs_get_context_resp ib_uverbs_query_device
    ib_uverbs_query_device_resp ib_uverbs_ex_query_device ib_uverbs_ex_query_device_resp
    ib_uverbs_alloc_pd ib_uverbs_alloc_pd_resp ib_uverbs_reg_mr ib_uverbs_reg_mr_resp
    ib_uverbs_create_cq ib_uverbs_create_cq_resp ib_uverbs_resize_cq ib_uverbs_resize_cq_resp
    ib_uverbs_create_qp ib_uverbs_create_qp_resp ib_uverbs_create_srq ib_uverbs_create_srq_resp
    mthca_alloc_ucontext_resp mthca_reg_mr mthca_create_cq mthca_resize_cq mthca_create_qp
    mthca_create_srq mlx4_ib_create_cq mlx4_ib_create_qp mlx4_ib_create_srq
    mlx4_uverbs_ex_query_device_resp mlx5_ib_alloc_ucontext_req_v2 mlx5_ib_query_device_resp
    ib_uverbs_rereg_mr ib_uverbs_alloc_mw ib_uverbs_modify_qp ib_uverbs_modify_srq
    ib_uverbs_attach_mcast ib_uverbs_open_xrcd ib_uverbs_qp_cap ib_uverbs_create_xsrq
    mlx5_ib_create_cq mlx5_ib_resize_cq mlx5_ib_create_qp mlx5_ib_create_srq
}

/// The driver-specific ABI that a device speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// InfiniHost with its own memory, or in that mode.
    Tavor,
    /// InfiniHost with doorbell records.
    MemFree,
    /// ConnectX.
    Mlx4,
    /// The mlx5 generation.
    Mlx5,
}

impl Dialect {
    /// Whether it is libmthca's.
    pub fn is_infinihost(self) -> bool {
        matches!(self, Self::Tavor | Self::MemFree)
    }
}

/// An open uverbs device with a user context.
pub struct Uverbs {
    file: File,
    /// Its ABI.
    pub dialect: Dialect,
    /// The driver's reply to the creation of the context.
    pub context_reply: Vec<u8>,
    _events: Option<OwnedFd>,
}

/// The uverbs device of the RDMA device `name`.
pub fn device_node(name: &str) -> Result<PathBuf> {
    let mut devices = fs::read_dir("/sys/class/infiniband_verbs")?.flatten();
    let found = devices.find(|device| {
        fs::read_to_string(device.path().join("ibdev")).is_ok_and(|found| found.trim() == name)
    });
    Ok(Path::new("/dev/infiniband").join(
        found
            .with_context(|| format!("no device '{name}'"))?
            .file_name(),
    ))
}

fn words(bytes: usize, unit: usize) -> u16 {
    assert!(bytes % unit == 0, "{bytes} bytes are no whole words");
    (bytes / unit)
        .try_into()
        .expect("a length that the header can hold")
}

/// An argument of an ioctl. It borrows the buffer that it names.
pub struct Attribute<'a>(ib_uverbs_attr, PhantomData<&'a [u8]>);

impl<'a> Attribute<'a> {
    fn new(id: u32, length: usize, data: u64) -> Self {
        let mut attribute = ib_uverbs_attr {
            attr_id: id as u16,
            len: words(length, 1),
            ..Default::default()
        };
        attribute.__bindgen_anon_1.data = data;
        Self(attribute, PhantomData)
    }

    /// Bytes for the kernel. Those that fit the attribute are carried in it.
    pub fn input(id: u32, bytes: &'a [u8]) -> Self {
        let data = match bytes.len() {
            ..=8 => u64::from_prefix(bytes),
            _ => bytes.as_ptr() as u64,
        };
        Self::new(id, bytes.len(), data)
    }

    /// Room for bytes from the kernel.
    pub fn output(id: u32, bytes: &'a mut [u8]) -> Self {
        Self::new(id, bytes.len(), bytes.as_mut_ptr() as u64)
    }

    /// An object's handle, or the place for that of a new one.
    pub fn handle(id: u32, handle: u32) -> Self {
        Self::new(id, 0, handle.into())
    }
}

impl Uverbs {
    /// Opens `node`, and creates a context.
    pub fn open(node: &Path) -> Result<Self> {
        let file = File::options().read(true).write(true).open(node);
        let file = file.with_context(|| format!("cannot open {}", node.display()))?;
        let number = file.metadata()?.rdev();
        let sysfs = format!(
            "/sys/dev/char/{}:{}",
            rustix::fs::major(number),
            rustix::fs::minor(number)
        );
        let read = |file| {
            let text = fs::read_to_string(format!("{sysfs}/{file}"));
            text.with_context(|| format!("{} is not a card's uverbs device", node.display()))
        };
        let name = read("ibdev")?;
        let dialect = match read("device/device")?.trim() {
            _ if name.starts_with("mlx5") => Dialect::Mlx5,
            "0x5a44" | "0x6278" => Dialect::Tavor,
            "0x6282" | "0x6274" | "0x5e8c" => Dialect::MemFree,
            _ => Dialect::Mlx4,
        };
        let mut device = Self {
            file,
            dialect,
            context_reply: Vec::new(),
            _events: None,
        };
        // The context gets one UAR, and its CQEs name queues by the process's indexes.
        let mlx5_request = mlx5_ib_alloc_ucontext_req_v2 {
            total_num_bfregs: 2,
            max_cqe_version: 1,
            lib_caps: MLX5_LIB_CAP_4K_UAR.into(),
            ..Default::default()
        };
        let (request, room) = match dialect {
            Dialect::Tavor | Dialect::MemFree => (&[][..], size_of::<mthca_alloc_ucontext_resp>()),
            Dialect::Mlx4 => (&[][..], 16),
            Dialect::Mlx5 => (
                mlx5_request.bytes(),
                size_of::<mlx5_ib_alloc_ucontext_resp>(),
            ),
        };
        let (reply, driver_reply): (ib_uverbs_get_context_resp, _) = device
            .command(
                IB_USER_VERBS_CMD_GET_CONTEXT,
                &ib_uverbs_get_context::default(),
                request,
                room,
            )
            .context("cannot create a user context")?;
        // SAFETY: The kernel has just opened this descriptor for us.
        device._events = Some(unsafe { OwnedFd::from_raw_fd(reply.async_fd as i32) });
        device.context_reply = driver_reply;
        Ok(device)
    }

    /// Sends a legacy command that has a reply; `request` starts with the reply's address, which
    /// is filled in. Returns the core's reply, and `room` bytes of the driver's.
    pub fn command<R: Plain>(
        &self,
        command: u32,
        request: &impl Plain,
        driver_data: &[u8],
        room: usize,
    ) -> io::Result<(R, Vec<u8>)> {
        let mut reply = vec![0; size_of::<R>() + room];
        let address = reply.as_mut_ptr() as u64;
        let body = [
            address.bytes(),
            &request.bytes()[size_of::<u64>()..],
            driver_data,
        ]
        .concat();
        self.write_legacy(command, &body, reply.len())?;
        Ok((R::from_prefix(&reply), reply.split_off(size_of::<R>())))
    }

    /// Sends a legacy command. If it has a reply, `body` starts with the address of `room` bytes.
    pub fn write_legacy(&self, command: u32, body: &[u8], room: usize) -> io::Result<()> {
        let header = ib_uverbs_cmd_hdr {
            command,
            in_words: words(size_of::<ib_uverbs_cmd_hdr>() + body.len(), 4),
            out_words: words(room, 4),
        };
        (&self.file).write_all(&[header.bytes(), body].concat())
    }

    /// Sends an extended command by `write`, which counts lengths in units of 8 bytes. The core
    /// replies in the first `core_length` bytes of `reply`, and the driver in the rest.
    pub fn write_extended(
        &self,
        command: u32,
        request: &[u8],
        driver_data: &[u8],
        reply: &mut [u8],
        core_length: usize,
    ) -> io::Result<()> {
        let header = ib_uverbs_cmd_hdr {
            command: command | IB_USER_VERBS_CMD_FLAG_EXTENDED,
            in_words: words(request.len(), 8),
            out_words: words(core_length, 8),
        };
        let extension = ib_uverbs_ex_cmd_hdr {
            response: if reply.is_empty() {
                0
            } else {
                reply.as_mut_ptr() as u64
            },
            provider_in_words: words(driver_data.len(), 8),
            provider_out_words: words(reply.len() - core_length, 8),
            cmd_hdr_reserved: 0,
        };
        (&self.file).write_all(&[header.bytes(), extension.bytes(), request, driver_data].concat())
    }

    /// Sends an extended command by `ioctl`, which counts lengths in bytes.
    pub fn ioctl_extended(
        &self,
        command: u32,
        request: &[u8],
        driver_data: &[u8],
        core_reply: &mut [u8],
        driver_reply: &mut [u8],
    ) -> io::Result<()> {
        let command = u64::from(command | IB_USER_VERBS_CMD_FLAG_EXTENDED);
        let attributes = [
            Attribute::input(UVERBS_ATTR_WRITE_CMD, command.bytes()),
            Attribute::input(UVERBS_ATTR_CORE_IN, request),
            Attribute::output(UVERBS_ATTR_CORE_OUT, core_reply),
            Attribute::input(UVERBS_ATTR_UHW_IN, driver_data),
            Attribute::output(UVERBS_ATTR_UHW_OUT, driver_reply),
        ];
        let given = attributes
            .into_iter()
            .filter(|attribute| attribute.0.len > 0);
        self.ioctl(
            UVERBS_OBJECT_DEVICE,
            UVERBS_METHOD_INVOKE_WRITE,
            given.collect(),
        )
    }

    /// Calls a `method` of an `object`.
    pub fn ioctl(
        &self,
        object: u32,
        method: u32,
        attributes: Vec<Attribute<'_>>,
    ) -> io::Result<()> {
        let attributes = Vec::from_iter(attributes.iter().map(|attribute| attribute.0));
        let header = ib_uverbs_ioctl_hdr {
            length: words(
                size_of::<ib_uverbs_ioctl_hdr>() + size_of_val(&*attributes),
                1,
            ),
            object_id: object as u16,
            method_id: method as u16,
            num_attrs: attributes.len() as u16,
            driver_id: match self.dialect {
                Dialect::Tavor | Dialect::MemFree => RDMA_DRIVER_MTHCA,
                Dialect::Mlx4 => RDMA_DRIVER_MLX4,
                Dialect::Mlx5 => RDMA_DRIVER_MLX5,
            },
            ..Default::default()
        };
        let mut message = header.bytes().to_vec();
        message.extend(attributes.iter().flat_map(Plain::bytes));
        const VERBS: rustix::ioctl::Opcode =
            rustix::ioctl::opcode::read_write::<ib_uverbs_ioctl_hdr>(RDMA_IOCTL_MAGIC as u8, 1);
        // SAFETY: The message is as long as its header says, and each attribute names a buffer
        // that is borrowed for this call, mutably if the kernel writes it.
        unsafe {
            rustix::ioctl::ioctl(
                &self.file,
                rustix::ioctl::IntegerSetter::<VERBS>::new_pointer(message.as_mut_ptr().cast()),
            )
        }?;
        Ok(())
    }

    /// Maps `pages` of the device from page `first`, tries to give them the rights `then`, and
    /// unmaps them.
    pub fn try_map(
        &self,
        first: u64,
        pages: usize,
        rights: ProtFlags,
        then: Option<rustix::mm::MprotectFlags>,
    ) -> io::Result<()> {
        let (offset, length) = (
            first * crate::page_size() as u64,
            pages * crate::page_size(),
        );
        // SAFETY: The kernel picks the address, and the mapping is never read or written.
        unsafe {
            let start = mmap(
                std::ptr::null_mut(),
                length,
                rights,
                MapFlags::SHARED,
                &self.file,
                offset,
            )?;
            let changed = then.map_or(Ok(()), |rights| rustix::mm::mprotect(start, length, rights));
            munmap(start, length)?;
            Ok(changed?)
        }
    }
}
