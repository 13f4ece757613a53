// SPDX-License-Identifier: GPL-2.0

//! An MPI job in which each rank sends seeded data to the next, and checks what it receives.
//!
//! It opens Open MPI's library when it runs, so that building it needs no MPI.

use anyhow::{ensure, Context, Result};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use std::ffi::{c_int, c_void};
use std::process::ExitCode;
use std::ptr::null_mut;

/// From what fits in a WQE to what goes by rendezvous. None is a round number.
const LENGTHS: [usize; 6] = [1, 61, 2_001, 9_001, 300_007, 4_000_037];

/// In Open MPI, a communicator or a data type is the address of one of the library's variables.
type Handle = *mut c_void;
type Init = unsafe extern "C" fn(*mut c_int, *mut c_void) -> c_int;
type Finalize = unsafe extern "C" fn() -> c_int;
type Query = unsafe extern "C" fn(Handle, *mut c_int) -> c_int;
#[rustfmt::skip]
type SendReceive = unsafe extern "C" fn(
    *const u8, c_int, Handle, c_int, c_int,
    *mut u8, c_int, Handle, c_int, c_int,
    Handle, *mut c_void,
) -> c_int;

/// Run it under mpirun. Each rank prints how many bytes it has checked.
#[derive(clap::Parser)]
#[command(name = "mpi-test")]
struct Options {
    /// Chooses the data
    #[arg(long, value_name = "N", default_value = "1")]
    seed: u64,
}

/// An initialised Open MPI. Its default error handler ends the job, so no call returns an error.
struct Mpi(Library);

impl Mpi {
    fn init() -> Result<Self> {
        // SAFETY: The library's constructors ask nothing of this program.
        let library = unsafe { Library::open(Some("libmpi.so.40"), RTLD_LAZY | RTLD_GLOBAL) };
        let library = library.context("add the package openmpi-bin")?;
        // SAFETY: This is the function's type, and both arguments may be null.
        unsafe { library.get::<Init>(b"MPI_Init")?(null_mut(), null_mut()) };
        Ok(Self(library))
    }

    fn handle(&self, name: &[u8]) -> Result<Handle> {
        // SAFETY: Only the variable's address is taken.
        Ok(unsafe { self.0.get::<Handle>(name) }?.into_raw())
    }

    /// This process's rank, and the number of ranks.
    fn place(&self) -> Result<(c_int, c_int)> {
        let (world, mut rank, mut size) = (self.handle(b"ompi_mpi_comm_world")?, 0, 0);
        // SAFETY: Both functions have this type, and each writes one integer.
        unsafe {
            self.0.get::<Query>(b"MPI_Comm_rank")?(world, &mut rank);
            self.0.get::<Query>(b"MPI_Comm_size")?(world, &mut size);
        }
        Ok((rank, size))
    }

    /// Sends `data` to the rank `to`, and receives as much from the rank `from`.
    fn exchange(&self, data: &[u8], to: c_int, from: c_int) -> Result<Vec<u8>> {
        let world = self.handle(b"ompi_mpi_comm_world")?;
        let byte = self.handle(b"ompi_mpi_byte")?;
        let (length, tag) = (c_int::try_from(data.len())?, 0);
        let mut received = vec![0; data.len()];
        // SAFETY: This is the function's type, both buffers have `length` bytes, and a null status
        // is `MPI_STATUS_IGNORE`.
        unsafe {
            self.0.get::<SendReceive>(b"MPI_Sendrecv")?(
                data.as_ptr(),
                length,
                byte,
                to,
                tag,
                received.as_mut_ptr(),
                length,
                byte,
                from,
                tag,
                world,
                null_mut(),
            )
        };
        Ok(received)
    }

    fn finalize(self) -> Result<()> {
        // SAFETY: This is the function's type, and no request is outstanding.
        unsafe { self.0.get::<Finalize>(b"MPI_Finalize")?() };
        // The library's exit handlers and threads need it to stay loaded.
        std::mem::forget(self);
        Ok(())
    }
}

/// The message of `length` bytes that `rank` sends.
fn message(seed: u64, rank: c_int, length: usize) -> Vec<u8> {
    let mut data = vec![0; length];
    fastrand::Rng::with_seed(seed ^ ((rank as u64) << 32) ^ length as u64).fill(&mut data);
    data
}

fn run(Options { seed }: Options) -> Result<()> {
    let mpi = Mpi::init()?;
    let (rank, size) = mpi.place()?;
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    for length in LENGTHS {
        let received = mpi.exchange(&message(seed, rank, length), next, previous)?;
        ensure!(
            received == message(seed, previous, length),
            "rank {rank} got other bytes than the {length} that rank {previous} sent"
        );
    }
    let total: usize = LENGTHS.iter().sum();
    println!("rank {rank} of {size} checked {total} bytes");
    mpi.finalize()
}

fn main() -> ExitCode {
    rhca_cli::run(run)
}
