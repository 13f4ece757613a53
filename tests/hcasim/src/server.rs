// SPDX-License-Identifier: GPL-2.0

//! The threads and sockets around a [`Fabric`].
//!
//! One lock covers the fabric. Each card has a thread that serves its registers, which only notes
//! what there is to do. The engine thread runs firmware and moves data, gives the lock up between
//! short steps, and sleeps when there is no work.

use crate::{
    card::Card,
    control,
    fabric::{Fabric, Next},
    profile::Profile,
};
use anyhow::{Context, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::os::unix::fs::FileTypeExt;
use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Instant,
};
use vfio_bindings::bindings::vfio::*;
use vfio_user::{DmaMapFlags, DmaUnmapFlags, IrqInfo, ServerBackend, ServerRegion};

struct Shared {
    fabric: Mutex<Fabric>,
    work: Condvar,
}

impl Shared {
    /// Runs `change` on the fabric, and wakes the engine if that left work.
    fn with<T>(&self, change: impl FnOnce(&mut Fabric) -> T) -> T {
        let mut fabric = self.fabric.lock();
        fabric.set_time(Instant::now());
        let before = fabric.next();
        let result = change(&mut fabric);
        let changed = fabric.next() != before;
        drop(fabric);
        if changed {
            self.work.notify_one();
        }
        result
    }

    fn run_engine(&self) {
        let mut fabric = self.fabric.lock();
        loop {
            fabric.set_time(Instant::now());
            fabric.step();
            match fabric.next() {
                Next::Now => MutexGuard::bump(&mut fabric),
                Next::At(time) => drop(self.work.wait_until(&mut fabric, time)),
                Next::Idle => self.work.wait(&mut fabric),
            }
        }
    }

    fn serve_control(&self, mut stream: &UnixStream) -> io::Result<()> {
        let mut requests = BufReader::new(stream);
        loop {
            let mut line = Vec::new();
            if (&mut requests)
                .take(control::MAX_REQUEST as u64)
                .read_until(b'\n', &mut line)?
                == 0
            {
                return Ok(());
            }
            let reply = self.with(|fabric| control::answer(fabric, &line));
            stream.write_all((serde_json::to_string(&reply)? + "\n").as_bytes())?;
        }
    }
}

/// One card, as a vfio-user device.
struct Device {
    shared: Arc<Shared>,
    index: usize,
}

impl Device {
    fn with<T>(&self, change: impl FnOnce(&mut Card) -> T) -> io::Result<T> {
        self.shared.with(|fabric| {
            fabric
                .card(self.index)
                .map(change)
                .map_err(io::Error::other)
        })
    }
}

impl ServerBackend for Device {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        self.with(|card| match region {
            VFIO_PCI_CONFIG_REGION_INDEX => card.read_config(offset, data),
            bar => card.read_bar(bar, offset, data),
        })
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        self.with(|card| match region {
            VFIO_PCI_CONFIG_REGION_INDEX => card.write_config(offset, data),
            bar => card.write_bar(bar, offset, data),
        })
    }

    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        // ROMs come with no file, and no driver sends a card there.
        let Some(file) = file else { return Ok(()) };
        let writable = flags.contains(DmaMapFlags::WRITE);
        self.with(|card| {
            card.memory()
                .map_file(address, size, file, offset, writable)
        })?
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        self.with(|card| match flags.contains(DmaUnmapFlags::UNMAP_ALL) {
            true => card.memory().unmap(0, u64::MAX),
            false => card.memory().unmap(address, size),
        })
    }

    fn reset(&mut self) -> io::Result<()> {
        self.with(Card::power_on)
    }

    fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        start: u32,
        count: u32,
        files: Vec<File>,
    ) -> io::Result<()> {
        let mut files = files.into_iter();
        self.with(|card| {
            let vectors = usize::from(card.profile().pci.msix_vectors);
            let interrupts = card.interrupts();
            match (index, flags & VFIO_IRQ_SET_ACTION_TYPE_MASK) {
                (VFIO_PCI_INTX_IRQ_INDEX, VFIO_IRQ_SET_ACTION_TRIGGER) => {
                    interrupts.connect_line(files.next())
                }
                (VFIO_PCI_INTX_IRQ_INDEX, action) => {
                    interrupts.mask_line(action == VFIO_IRQ_SET_ACTION_MASK)
                }
                (VFIO_PCI_MSIX_IRQ_INDEX, VFIO_IRQ_SET_ACTION_TRIGGER) => {
                    // A count of 0 disconnects them all.
                    let count = if count == 0 { vectors } else { count as usize };
                    for vector in (start as usize..vectors).take(count) {
                        interrupts.connect_vector(vector, files.next());
                    }
                }
                _ => {}
            }
        })
    }
}

fn listen(profile: &Profile, path: &Path) -> Result<vfio_user::Server> {
    let pci = &profile.pci;
    let regions = (0..VFIO_PCI_NUM_REGIONS).map(|index| {
        let size = match index {
            VFIO_PCI_BAR0_REGION_INDEX => pci.register_bar_size(),
            VFIO_PCI_BAR2_REGION_INDEX => u64::from(pci.uar_bar_mib) << 20,
            VFIO_PCI_BAR4_REGION_INDEX if pci.memory_bar => profile.memory.bytes(),
            VFIO_PCI_CONFIG_REGION_INDEX => pci.config_size(),
            _ => 0,
        };
        let region_info = vfio_region_info {
            argsz: size_of::<vfio_region_info>() as u32,
            flags: if size > 0 {
                VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE
            } else {
                0
            },
            index,
            size,
            ..Default::default()
        };
        // No BAR is backed by a file: QEMU would then wait for every write to the card.
        ServerRegion {
            region_info,
            sparse_areas: Vec::new(),
            mmap_fd: None,
        }
    });
    let irqs = (0..VFIO_PCI_NUM_IRQS).map(|index| {
        let (count, flags) = match index {
            VFIO_PCI_INTX_IRQ_INDEX => (1, VFIO_IRQ_INFO_MASKABLE | VFIO_IRQ_INFO_AUTOMASKED),
            VFIO_PCI_MSIX_IRQ_INDEX => (pci.msix_vectors.into(), 0),
            _ => (0, 0),
        };
        IrqInfo {
            index,
            flags: flags | VFIO_IRQ_INFO_EVENTFD,
            count,
        }
    });
    let listener = bind(path)?;
    Ok(vfio_user::Server::from_owned_fd(
        listener.into(),
        true,
        irqs.collect(),
        regions.collect(),
    ))
}

/// Listens at `path`, in place of a socket that an earlier model has left.
fn bind(path: &Path) -> Result<UnixListener> {
    if fs::metadata(path).is_ok_and(|file| file.file_type().is_socket()) {
        fs::remove_file(path)?;
    }
    UnixListener::bind(path).with_context(|| format!("cannot listen on {}", path.display()))
}

/// Where card `index` is served.
pub fn socket(dir: &Path, index: usize) -> PathBuf {
    dir.join(format!("card{index}.sock"))
}

fn control_socket(dir: &Path) -> PathBuf {
    dir.join("control.sock")
}

/// Removes the sockets that [`start`] made for so many `cards`.
pub fn remove_sockets(dir: &Path, cards: usize) {
    for path in (0..cards)
        .map(|index| socket(dir, index))
        .chain([control_socket(dir)])
    {
        // Whoever started the model may have removed it.
        let _ = fs::remove_file(path);
    }
}

/// Starts the threads that serve `fabric`, which was made from `profiles`, on sockets in `dir`.
pub fn start(fabric: Fabric, profiles: &[Profile], dir: &Path) -> Result<()> {
    let control = control_socket(dir);
    anyhow::ensure!(
        UnixStream::connect(&control).is_err(),
        "another hcasim serves {}",
        dir.display()
    );
    let shared = Arc::new(Shared {
        fabric: Mutex::new(fabric),
        work: Condvar::new(),
    });
    for (index, profile) in profiles.iter().enumerate() {
        let listener = listen(profile, &socket(dir, index))?;
        let mut device = Device {
            shared: shared.clone(),
            index,
        };
        thread::Builder::new()
            .name(format!("card{index}"))
            .spawn(move || loop {
                match listener.run(&mut device) {
                    Err(error @ vfio_user::Error::SocketAccept(_)) => {
                        panic!("card{index}: {error}")
                    }
                    Err(error) => log!("card{index}: {error}"),
                    Ok(()) => {}
                }
                // The machine is gone. Another may take its place.
                let _ = device.with(|card| {
                    card.power_on();
                    *card.memory() = Default::default();
                });
            })?;
    }

    let listener = bind(&control)?;
    let engine = shared.clone();
    thread::Builder::new()
        .name("engine".into())
        .spawn(move || engine.run_engine())?;
    thread::Builder::new()
        .name("control".into())
        .spawn(move || {
            for stream in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || shared.serve_control(&stream));
            }
        })?;
    Ok(())
}
