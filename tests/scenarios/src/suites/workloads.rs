// SPDX-License-Identifier: GPL-2.0

//! Real software between two guests: Open MPI, and the kernel's storage clients. The first guest is
//! the client. Its peer serves, on the C driver.

use super::{sleep, MLX5};
use crate::check::{find, has};
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, Tier, ADDRESSES};
use anyhow::{ensure, Result};
use std::time::{Duration, Instant};

const STORAGE_SERVER: &str = include_str!("../../guest/storage-server");
const STORAGE_CLIENT: &str = include_str!("../../guest/storage-client");

const PACKAGES: &[&str] = &[
    "e2fsprogs",
    "nfs-kernel-server",
    "open-iscsi",
    "openmpi-bin",
    "srptools",
];

const OWN: &str = ADDRESSES[0];
const PEER: &str = ADDRESSES[1];
const FILE_BYTES: u64 = 8 << 20;
/// How soon a card that has died must be back.
const RECOVERY_TIME: Duration = Duration::from_secs(60);

/// The bytes that the port has received, and those of them that were for IPoIB.
fn received(t: &mut Session<'_>) -> Result<(u64, u64)> {
    let text = t.sh(
        "cat /sys/class/infiniband/*/ports/1/counters/port_rcv_data \
        /sys/class/net/ib0/statistics/rx_bytes",
    )?;
    let words: u64 = find(&text, r"\A\d+")?.parse()?;
    Ok((4 * words, find(&text, r"\n(\d+)")?.parse()?))
}

/// Runs `script`, during which at least `bytes` must arrive by RDMA: not over IP, nor from a cache.
fn receiving(t: &mut Session<'_>, bytes: u64, script: &str) -> Result<String> {
    let before = received(t)?;
    let output = t.sh(script)?;
    let after = received(t)?;
    let (all, ip) = (after.0 - before.0, after.1 - before.1);
    ensure!(
        all >= bytes + ip,
        "of {all} bytes received, {ip} were IP; {bytes} should have come by RDMA\n{output}"
    );
    Ok(output)
}

/// Two ranks on each guest pass data round a ring. `options` are for `mpirun`.
fn mpi(t: &mut Session<'_>, options: &str) -> Result<()> {
    // Debian's file turns UCX off for every card. Without it, Open MPI's own defaults hold.
    let unset = "rm -f /etc/openmpi/openmpi-mca-params.conf";
    t.sh(&format!("{unset}; guest-run guest2 {unset}"))?;
    // Each guest has one processor for its ranks. The last setting makes Open MPI say what it chooses.
    let mpirun = format!(
        "mpirun --host guest1:2,guest2:2 --bind-to none --mca mpi_yield_when_idle 1 \
         --mca pml_base_verbose 10 {options} \
         sh -c 'echo rank $OMPI_COMM_WORLD_RANK on $(hostname); exec mpi-test --seed {}' 2>&1",
        t.seed
    );
    let output = receiving(t, 4_000_000, &mpirun)?;
    for (rank, guest) in ["guest1", "guest1", "guest2", "guest2"].iter().enumerate() {
        has(
            &output,
            &[
                &format!("^rank {rank} on {guest}$"),
                &format!(r"^\[{guest}:\d+\] select: component ucx selected"),
                &format!("^rank {rank} of 4 checked [1-9]"),
            ],
        )?;
    }
    Ok(())
}

/// A file on the peer's storage.
struct RemoteFile {
    protocol: &'static str,
    checksum: String,
}

impl RemoteFile {
    /// Mounts the storage, and writes random data to the file.
    fn write(t: &mut Session<'_>, protocol: &'static str) -> Result<Self> {
        let guid = t.sh("cut -d: -f5- /sys/class/infiniband/*/ports/1/gids/0 | tr -d :")?;
        t.peer()
            .script(STORAGE_SERVER, &[protocol, PEER, guid.trim()])?;
        t.script(STORAGE_CLIENT, &[protocol, PEER, "attach"])?;
        let checksum = t.sh(&format!(
            "head -c {FILE_BYTES} /dev/urandom >/tmp/data; cksum </tmp/data
            dd if=/tmp/data of=/mnt/{protocol}/file bs=1M conv=fsync status=none"
        ))?;
        Ok(Self { protocol, checksum })
    }

    /// The command that prints the file, past the page cache.
    fn reader(&self) -> String {
        let protocol = self.protocol;
        format!("dd if=/mnt/{protocol}/file bs=1M iflag=direct status=none")
    }

    fn client(&self, t: &mut Session<'_>, step: &str) -> Result<()> {
        t.script(STORAGE_CLIENT, &[self.protocol, PEER, step])
            .map(drop)
    }

    /// Reads the file back, and unmounts the storage.
    fn check(self, t: &mut Session<'_>) -> Result<()> {
        let read = receiving(t, FILE_BYTES, &format!("{} | cksum", self.reader()))?;
        ensure!(read == self.checksum, "wrote {}read {read}", self.checksum);
        self.client(t, "detach")
    }
}

/// The client's card dies with the storage mounted, and if `busy`, while the file is being read.
fn catastrophe(t: &mut Session<'_>, protocol: &'static str, busy: bool) -> Result<()> {
    let file = RemoteFile::write(t, protocol)?;
    let device = t.device(0)?;
    let mut reader = None;
    if busy {
        t.sh("rm -f /tmp/reading /tmp/enough")?;
        let read = file.reader();
        reader = Some(t.spawn(&format!(
            "while [[ ! -e /tmp/enough ]] && {read} >/dev/null; do : >/tmp/reading; done"
        )));
        t.until("ls /tmp/reading")?;
    }

    let (position, start) = (t.guest.log_position()?, Instant::now());
    t.guest.model.fault(0, "catastrophic")?;
    let registered = format!(": {device}: firmware");
    if let Err(error) = t.guest.wait_for_log(position, &registered, RECOVERY_TIME) {
        return Err(t.guest.give_up(error));
    }
    println!("     back in {:.1} s", start.elapsed().as_secs_f64());
    has(&t.log()?, &["catastrophic error"])?;

    t.guest.start_sm(&[])?;
    t.guest.start_ipoib(&format!("{OWN}/24"))?;
    if let Some(reader) = reader {
        t.sh(": >/tmp/enough")?;
        t.join(&reader, "the reader")?;
    }
    file.client(t, "reattach")?;
    file.check(t)
}

/// SRP's removal flushes the disk, which must not be suspended yet.
fn sleep_with_srp(t: &mut Session<'_>) -> Result<()> {
    RemoteFile::write(t, "srp")?;
    t.sh("echo unsynced >/mnt/srp/note")?;
    let device = t.device(0)?;
    t.until_logged(&format!(": {device}: firmware"), sleep::hibernate)
}

fn two_guests(card: &'static str) -> Suite {
    let machine = Machine {
        peer: Some(card),
        packages: PACKAGES,
        arguments: sleep::ARGUMENTS,
        ..Machine::new(&[card], Stage::Ip)
    };
    Suite::in_guest("workloads", machine)
}

/// UCX may send only by `rc_mlx5`, which writes its own WQEs. It needs datagrams to connect.
fn mlx5() -> Suite {
    let mut suite = two_guests(MLX5);
    suite
        .add(format!("mpi/{MLX5}"), |t| {
            mpi(t, "-x UCX_TLS=rc_mlx5,ud_mlx5:aux,self")
        })
        .tier(Tier::Soak)
        .minutes(5);
    suite
}

fn healthy() -> Suite {
    let mut suite = two_guests("connectx3");
    suite
        .add("mpi/connectx3", |t| mpi(t, ""))
        .tier(Tier::Soak)
        .minutes(5);
    for protocol in ["nfs", "srp", "iser"] {
        suite
            .add(format!("{protocol}/connectx3"), move |t| {
                RemoteFile::write(t, protocol)?.check(t)
            })
            .tier(Tier::Soak)
            .minutes(3);
    }
    suite
        .add("sleep-srp/connectx3", sleep_with_srp)
        .rust_only()
        .tier(Tier::Soak)
        .minutes(3);
    suite
}

/// The driver gives a card up after five restarts in a row, so each four have their own guests.
fn catastrophes(busy: bool) -> Suite {
    let mut suite = two_guests("connectx3");
    let state = if busy { "busy" } else { "idle" };
    for protocol in ["nfs", "srp", "iser", "nvme"] {
        let name = format!("catastrophe-{protocol}-{state}/connectx3");
        suite
            .add(name, move |t| catastrophe(t, protocol, busy))
            .rust_only()
            .tier(Tier::Soak)
            .minutes(5);
    }
    suite
}

pub fn suites() -> [Suite; 4] {
    [healthy(), mlx5(), catastrophes(false), catastrophes(true)]
}
